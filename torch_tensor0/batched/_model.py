"""The ``Sde`` that takes the steps of a leg. It brings the schemes, the noise and the derivatives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.batched._legs import Leg
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._definition import Definition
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
        tensors = {**self.values.tensors, "x0": start, GRID: leg.grid.to(start.device, non_blocking=True)}
        sampler = Sampler(self.definition, self.values._replace(tensors=tensors))
        draw = sampler.draw(key, len(start))._replace(noise=normals)
        points: Tensor = sampler.result(sampler.run(draw, sorted({*leg.wanted, leg.steps})))
        return points.transpose(0, 1)


class _Unchecked(Sde):
    """An ``Sde`` whose parameters may hold anything, as a mask with infinities does."""

    _domain = staticmethod(lambda options: ())


def model_of(
    drift: Formula, diffusion: Formula, params: Mapping[str, Any], setting: Setting, steps: int
) -> Model:
    """The model of a leg of so many ``steps``. Only the shapes of ``params`` count."""
    with outside_traces(), torch.inference_mode(False):
        sde = _Unchecked(
            drift,
            diffusion,
            PerPath(torch.zeros((), dtype=setting.dtype, device=setting.device).expand(setting.shape)),
            steps + 1,
            times=list(range(steps + 1)),
            params=params,
            scheme=setting.scheme,
            calculus=setting.calculus,
            device=setting.device,
            dtype=setting.dtype,
        )
    # With its conditions, one path that has blown up before a leg would make all the others NaN too.
    definition = definition_of(sde)._replace(conditions=())
    return Model(definition, values_of(sde)._replace(owner="sdeint", tensors={}))
