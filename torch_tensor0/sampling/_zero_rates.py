"""Rates of events that are 0. No path has such an event to weigh, so only twins give their derivative."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._calculus import ports_that_move
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._marks import has_mark
from torch_tensor0.engine.ir._program import behind
from torch_tensor0.modelling._compiled import ProgramKey, programs_for
from torch_tensor0.modelling._variant import JUMPS, Variant
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._modes import is_readable, unwrapped
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._model_jumps import (
    ORDERS,
    Hidden,
    inputs_for,
    marked_opcode,
    may_move,
    ports_among,
)
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling.windows._refusals import refusal_saying, with_nan_slopes

# The operands of which one must be 0 for the result to be.
_FACTORS = {
    **dict.fromkeys(("constant", "param", "load", "exp"), ()),
    **dict.fromkeys(("chance", "div", "pow", "sqrt", "guard", "opaque", "gather", "slice"), (0,)),
    "mul": (0, 1),
    "where": (1, 2),
}


class Rates(NamedTuple):
    """The differentiated inputs that can make the chance of an event 0."""

    zero: list[str]  # Those with an entry that is 0.
    unread: list[str]  # Those whose values are not known, as in a trace.
    needs_twins: bool  # Twins are needed, though no rate is known to be 0.

    def hidden(self, sampler: Sampler) -> list[Hidden]:
        """The second derivatives that twins on stored paths do not give."""
        place = f", a rate of 0 in {sampler.values.owner}, with a payoff that stays in PyTorch"
        return [Hidden(2, name, place, None, tuple(sampler.inputs)) for name in self.zero]


class _Ports(NamedTuple):
    """The names of a program's inputs, by their part in the chances of its events."""

    factors: tuple[str, ...]  # A chance is 0 if one of these is.
    behind_other_factors: tuple[str, ...]
    behind_breaks: tuple[str, ...]  # They move a jump or a kink at which a chance may come to 0.
    behind_scores: tuple[str, ...]
    single_factors: tuple[str, ...]  # The ``factors``, if no twin can have two events in one step.


def _ports_of(sampler: Sampler) -> _Ports:
    key = sampler.definition.key
    variant = Variant(statistics=key.variant.statistics, extras=key.variant.extras, is_scored=True)
    return _Ports(*_constant_for(key.model, key.widths, key.options, tuple(variant)))


def moves_scores(sampler: Sampler) -> bool:
    """Whether a differentiated input has a share in the likelihood ratio."""
    return any([may_move(tensor) for tensor in inputs_for(_ports_of(sampler).behind_scores, sampler.inputs)])


def rates_of(sampler: Sampler) -> Rates:
    ports, inputs = _ports_of(sampler), sampler.inputs
    moving = [name for name in ports.factors if name in inputs and may_move(inputs[name])]
    zero, unread = [], []
    for name in moving:
        if torch.compiler.is_compiling() or not is_readable(unwrapped(inputs[name])):
            unread.append(name)
        elif (inputs[name] == 0).any():
            zero.append(name)
    # A matrix of rates often has zeros by design, and a NaN for one of them would spread to the others.
    has_unread_array = any([len(sampler.definition.shapes.get(name, ())) > 1 for name in unread])
    has_other_factor = any([may_move(inputs[name]) for name in ports.behind_other_factors if name in inputs])
    return Rates(zero, unread, has_unread_array or has_other_factor)


@constant_under_compile
def _constant_for(model: type, widths: Any, options: Any, variant: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_ports(ProgramKey(model, widths, options, Variant(*variant))))


@lru_cache(maxsize=1024)
def _ports(key: ProgramKey) -> _Ports:
    program = programs_for(key).main
    values = behind(program, sum(program.observed, ()))
    chances = [value for value in values if value.op == "chance"]
    # An event may choose a branch, and not add to a count. And a stream holds one size for a step.
    is_single = any(value.op == "where" and has_mark(value.operands[0], "chance") for value in values)
    is_single |= any(port.name == JUMPS for port in program.inputs)
    factors = _factors_of(chances)
    # A scheme whose intensity is ``discrete`` draws candidates for a series, and no events of the model.
    is_series = any(factor.op == "discrete" for factor in factors)
    others = [] if is_series else [factor for factor in factors if factor.op not in _FACTORS]
    conditions = [factor.operands[0] for factor in factors if factor.op == "where"]
    gaps = [
        operand
        for value in behind(program, others + conditions)
        if any(marked_opcode(value, mark) for mark in ORDERS)
        for operand in value.operands
    ]
    return _Ports(
        ports_among(program, factors),
        ports_among(program, behind(program, others)),
        ports_that_move(program, gaps),
        ports_that_move(program, program.observed[-1]),
        ports_among(program, factors) if is_single else (),
    )


def _factors_of(products: list[Expr]) -> list[Expr]:
    found = list(products)
    for value in found:
        found += [value.operands[place] for place in _FACTORS.get(value.op, ())]
    return found


def without_slopes_at_zero(chunks: Chunks, sampler: Sampler, rates: Rates) -> Chunks:
    """Scored ``chunks`` without twins. A derivative in a rate of 0 is refused, or if that is unread, NaN."""
    if not (rates.zero or rates.unread):
        return chunks

    def zeros() -> list[Tensor]:
        unread = [sampler.inputs[name] for name in rates.unread]
        refused = [_refused(sampler, name) for name in rates.zero]
        return refused + [with_nan_slopes(rate, rate == 0).sum() for rate in unread]

    return _with_weights_plus(chunks, zeros)


def without_curvature_at_zero(chunks: Chunks, sampler: Sampler) -> Chunks:
    """Scored ``chunks``, which refuse the second derivatives that need events which no path and no twin has.

    Those are events on the boundary where an intensity such as ``relu(x)`` ends, and in some models two
    events in one step at a rate of 0.
    """
    ports, inputs = _ports_of(sampler), sampler.inputs
    moving = [x for x in inputs_for(ports.behind_breaks, inputs) if may_move(x)]
    rates = [name for name in ports.single_factors if name in inputs and may_move(inputs[name])]
    cannot = f"{sampler.values.owner}: cannot take the second derivative of this mean"

    def zeros() -> list[Tensor]:
        at_a_break = (
            f"{cannot}, since the mean of a `poisson` has a kink or a jump at which it may come to 0. "
            "Make it smooth, as with softplus or exp."
        )
        found = [refusal_saying(at_a_break, moving, 2)] if moving else []
        for name in rates:
            at_zero = (
                f"{cannot} in {name}, which has a rate of 0. Make that small and positive, or detach it."
            )
            found.append(refusal_saying(at_zero, [inputs[name]], 2, inputs[name] == 0))
        return found

    return _with_weights_plus(chunks, zeros) if moving or rates else chunks


def _with_weights_plus(chunks: Chunks, zeros: Callable[[], list[Tensor]]) -> Chunks:
    def draw(count: int, first: int) -> list[Any]:
        *results, log_weight = chunks.draw(count, first)
        return [*results, log_weight + torch.stack([zero.to(log_weight.dtype) for zero in zeros()]).sum()]

    return chunks._replace(draw=draw)


def _refused(sampler: Sampler, name: str) -> Tensor:
    message = (
        f"{sampler.values.owner}: cannot take the derivative of this mean in {name} where that is 0, since "
        "no path has an event to weigh, and the kernel cannot try one (device_fallback(f) says why). "
        f"Give {name} a small positive value, or detach it."
    )
    return refusal_saying(message, [sampler.inputs[name]], order=1)
