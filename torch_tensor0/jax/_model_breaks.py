"""What moves inside a model when some of its leaves do, which its stored paths no longer show."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._calculus import following_inputs
from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.operators._keys import key_from
from torch_tensor0.engine.tracing._domain import unchecked_tensors
from torch_tensor0.jax._deferred import Recipe, built
from torch_tensor0.jax._functions._breaks import JUMP, KINK
from torch_tensor0.jax._torch_function import CPU, Places
from torch_tensor0.modelling._compiled import programs_for
from torch_tensor0.modelling._hooks import has_program
from torch_tensor0.modelling._statistics import StatisticSpec
from torch_tensor0.processes._process import sampler_of
from torch_tensor0.sampling._event_counts import events_that_never_come, moving_counts
from torch_tensor0.sampling._model_jumps import hidden_in
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._zero_rates import moves_scores
from torch_tensor0.sampling.windows._stepped import watching_steps
from torch_tensor0.sampling.windows._watcher import Site, Watcher


class InModel(NamedTuple):
    """A jump or a kink that moves."""

    order: int
    place: str
    part: int | None  # The statistic that rests on it, counted from the end of the paths. None for all parts.


class Motion(NamedTuple):
    """The effects of moving some leaves of a model."""

    moves_paths: bool  # Counts stay as they are, and their likelihood ratio has the whole derivative.
    breaks: list[InModel]
    rates: Places  # Those of the leaves that set a rate of jumps.
    moves_scores: bool = False  # A likelihood ratio has a share in the derivative.
    endless: str | None = None  # The place of a jump that is there only if some times of events are infinite.


def motion_of(recipe: Recipe, stand_ins: Sequence[Tensor], moving: Places) -> Motion:
    """What moves with the leaves at the places ``moving``."""
    leaves = [tensor.detach().requires_grad_(place in moving) for place, tensor in enumerate(stand_ins)]
    with unchecked_tensors(), torch.enable_grad():
        sampler = sampler_of(built(recipe, CPU, leaves))
        definition = sampler.definition
        if not has_program(definition.model):
            return Motion(True, [], ())
        # A port that is no input is made from them, such as a stream.
        fixed = {name for name, tensor in sampler.inputs.items() if not tensor.requires_grad}
        hidden = [each for each in hidden_in(definition) if not fixed.issuperset(each.inputs)]
        statistics = definition.variant.statistics
        breaks = [_in_model(each.order, each.opcode, each.part, statistics) for each in hidden]
        breaks += [InModel(JUMP, f"`{each.opcode}`{each.place}", None) for each in moving_counts(sampler)]
        breaks += _in_steps(sampler) if definition.untraced else []
        if not definition.can_be_scored():
            moved = [each for each in events_that_never_come(sampler) if not fixed.issuperset(each.inputs)]
            return Motion(True, breaks, (), endless=f"`{moved[0].opcode}`{moved[0].place}" if moved else None)
        program = programs_for(definition.key_for(sampler="independent", is_scored=True)).main
        ports = [number for number, port in enumerate(program.inputs) if port.name not in fixed]
        paths = [value for own in program.observed[:-1] for value in own]
        moves_paths = not following_inputs(program, ports).isdisjoint(paths)
        return Motion(
            moves_paths, breaks, _rates(program, ports, sampler, leaves, moving), moves_scores(sampler)
        )


def _in_model(
    order: int, name: str, part: int | None = None, statistics: Sequence[StatisticSpec] = ()
) -> InModel:
    owner = "the model's functions" if part is None else f"the statistic {statistics[part].name!r}"
    return InModel(order, f"`{name}` of {owner}", part)


def _rates(
    program: Program, ports: list[int], sampler: Sampler, leaves: list[Tensor], moving: Places
) -> Places:
    """The ``moving`` leaves that reach a chance of ``program``, through one of these ``ports``."""
    chances = [value for value in operands_first(program.roots()) if value.op == "chance"]
    names = [
        program.inputs[port].name
        for port in ports
        if not following_inputs(program, [port]).isdisjoint(chances)
    ]
    if not sampler.inputs.keys() >= set(names):
        return moving
    if not names:
        return ()
    sums = [sampler.inputs[name].sum() for name in names]
    slopes = torch.autograd.grad(sums, [leaves[place] for place in moving], allow_unused=True)
    return tuple(place for place, slope in zip(moving, slopes, strict=True) if slope is not None)


class _Noting(Watcher):
    """Notes the jumps and kinks of values with a gradient."""

    def __init__(self) -> None:
        super().__init__(1)
        self.found: dict[InModel, None] = {}

    def at_jump(self, site: Site, result: Tensor) -> Tensor:
        return self._note(JUMP, site, result)

    def at_kink(self, site: Site, result: Tensor) -> Tensor:
        return self._note(KINK, site, result)

    def _note(self, order: int, site: Site, result: Tensor) -> Tensor:
        if any(operand.requires_grad for operand in site.operands):
            self.found[_in_model(order, site.key[0])] = None
        return result


def _in_steps(sampler: Sampler) -> list[InModel]:
    """The breaks of the functions that are stepped in PyTorch, which only a draw can show."""
    watcher = _Noting()
    with watching_steps(watcher):
        sampler.run(sampler.draw(key_from("key", 0, CPU), 1), None)
    return list(watcher.found)
