"""The counts and labels of a point process, whose jumps no estimator serves.

They are integers, so autograd takes them for constants. So it does the width of the padded rows, and which
of their entries are finite. The refusal therefore lies on each result of the payoff, whatever that reads.
"""

from functools import lru_cache
from typing import Any

from torch_tensor0.engine.autodiff._calculus import ports_that_move
from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.modelling._compiled import ProgramKey, programs_for
from torch_tensor0.modelling._variant import Variant
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.sampling._model_jumps import Hidden, may_move
from torch_tensor0.sampling._sampler import Sampler


def moving_counts(sampler: Sampler) -> list[Hidden]:
    """A jump behind the whole result for each differentiated input that decides which events it holds."""
    definition = sampler.definition
    if not definition.grid.counts_events:
        return []
    key, field = definition.key, "count" if definition.grid.has_horizon else "labels"
    ports, _ = _constant_for(key.model, key.widths, key.options, tuple(key.variant))
    # A stream of waits is no input of the sampler. It is refused where it is drawn.
    moving = [name for name in ports if name in sampler.inputs and may_move(sampler.inputs[name])]
    return [
        Hidden(1, field, f" with respect to {name}: it decides a count or a choice", None, (name,))
        for name in moving
    ]


def events_that_never_come(sampler: Sampler) -> list[Hidden]:
    """The jump behind a fixed number of events, if some have infinite times: a parameter moves how many."""
    definition = sampler.definition
    if not definition.grid.counts_events or definition.grid.has_horizon:
        return []
    key = definition.key
    _, ports = _constant_for(key.model, key.widths, key.options, tuple(key.variant))
    place = (
        f" of {sampler.values.owner}, since some events never come, as at a baseline rate of 0 (a small "
        "positive rate avoids that)"
    )
    return [Hidden(1, "times", place, None, ports, needs_infinity=True)]


@constant_under_compile
def _constant_for(model: type, widths: Any, options: Any, variant: tuple[Any, ...]) -> tuple[Any, ...]:
    return _ports(ProgramKey(model, widths, options, Variant(*variant)))


@lru_cache(maxsize=1024)
def _ports(key: ProgramKey) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The inputs that move a count or a choice of the program, and those that move its times."""
    program = programs_for(key).main
    deciding = [value.operands[1] for value in operands_first(program.roots()) if value.op == "discrete"]
    return ports_that_move(program, deciding), ports_that_move(program, program.observed[0])
