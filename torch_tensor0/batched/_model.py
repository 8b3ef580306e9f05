"""The ``Sde`` that takes the steps of a leg. It brings the schemes, the noise and the derivatives."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.batched._inputs import ports_of
from torch_tensor0.batched._legs import Leg
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._source import Options, Source, Walk
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID, PerPath
from torch_tensor0.ops._modes import outside_traces
from torch_tensor0.processes._process import definition_of, values_of
from torch_tensor0.processes._sde import Sde
from torch_tensor0.sampling._sampler import Sampler


class Setting(NamedTuple):
    """What decides the ``Sde`` of a leg, apart from its functions and its length."""

    scheme: str
    calculus: str
    stages: tuple[float, ...]  # The fractions of a step at which the scheme calls the functions.
    shape: tuple[int, ...]  # Of the batch of states.
    device: torch.device
    dtype: torch.dtype  # Of the steps, which may be wider than what the functions see.


class Model(NamedTuple):
    """An ``Sde`` taken apart, so that each call can put in its own tensors without building another."""

    definition: Definition
    values: Values

    def holding(self, **values: Any) -> "Model":
        """This model with other fields of its ``Values``."""
        return self._replace(values=self.values._replace(**values))

    def walk(self, leg: Leg, start: Tensor, key: Tensor, normals: Tensor | None) -> Tensor:
        """The states at the wanted points of ``leg`` and at its end, along the first axis."""
        tensors = {"x0": start, GRID: leg.grid.to(start.device, non_blocking=True)}
        sampler = Sampler(self.definition, self.values._replace(tensors=tensors))
        draw = sampler.draw(key, len(start))._replace(noise=normals)
        points: Tensor = sampler.result(sampler.run(draw, sorted({*leg.wanted, leg.steps})))
        return points.transpose(0, 1)


class _Given(Source):
    """Inputs that a ``Model`` holds ready, among its attributes."""

    def __init__(self, ports: tuple[Port, ...]) -> None:
        self.ports = ports

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        return {port.name: walk.values.attributes[port.name] for port in self.ports}


class _SdeOfALeg(Sde):
    """An ``Sde`` whose formulas read inputs that are given, and which checks no values.

    A mask may hold infinities, and one path that has blown up before a leg must not make the others NaN.
    """

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return ()

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [*Sde._sources(options), _Given(ports_of(options["drift"]))]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        scheme = draft.given["scheme"]  # It need not be among those that a user can name.
        draft.given["scheme"] = None
        Sde._prepare(draft)
        draft.options["scheme"] = scheme


_SdeOfALeg.__name__ = "sdeint"  # Errors begin with it.


@lru_cache(maxsize=1024)
def model_of(drift: Formula, diffusion: Formula, setting: Setting, steps: int) -> Model:
    """The model of a leg of so many ``steps``."""
    with outside_traces(), torch.inference_mode(False):
        sde = _SdeOfALeg(
            drift,
            diffusion,
            PerPath(torch.zeros((), dtype=setting.dtype, device=setting.device).expand(setting.shape)),
            steps + 1,
            times=list(range(steps + 1)),
            scheme=setting.scheme,
            calculus=setting.calculus,
            device=setting.device,
            dtype=setting.dtype,
        )
    definition = definition_of(sde)._replace(conditions=())
    return Model(definition, values_of(sde)._replace(tensors={}))
