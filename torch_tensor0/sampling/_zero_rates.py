"""Rates of events that are 0. No path has such an event to weigh, so only twins give their derivative."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.modelling._compiled import ProgramKey, programs_for
from torch_tensor0.modelling._variant import Variant
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._modes import is_readable, unwrapped
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._model_jumps import Hidden, behind, may_move, ports_among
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


def rates_of(sampler: Sampler) -> Rates:
    key, inputs = sampler.definition.key, sampler.inputs
    variant = Variant(statistics=key.variant.statistics, extras=key.variant.extras, is_scored=True)
    names, others = _constant_for(key.model, key.widths, key.options, tuple(variant))
    moving = [name for name in names if name in inputs and may_move(inputs[name])]
    zero, unread = [], []
    for name in moving:
        if torch.compiler.is_compiling() or not is_readable(unwrapped(inputs[name])):
            unread.append(name)
        elif (inputs[name] == 0).any():
            zero.append(name)
    # A matrix of rates often has zeros by design, and a NaN for one of them would spread to the others.
    has_unread_array = any([len(sampler.definition.shapes.get(name, ())) > 1 for name in unread])
    has_other_factor = any([may_move(inputs[name]) for name in others if name in inputs])
    return Rates(zero, unread, has_unread_array or has_other_factor)


@constant_under_compile
def _constant_for(model: type, widths: Any, options: Any, variant: tuple[Any, ...]) -> tuple[Any, ...]:
    return _rates(ProgramKey(model, widths, options, Variant(*variant)))


@lru_cache(maxsize=1024)
def _rates(key: ProgramKey) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The ports that are factors of the chances of a program, and those behind any other factors."""
    program = programs_for(key).main
    chances = [value for value in behind(program, sum(program.observed, ())) if value.op == "chance"]
    factors = _factors_of(chances)
    # A scheme whose intensity is ``discrete`` draws candidates for a series, and no events of the model.
    is_series = any(factor.op == "discrete" for factor in factors)
    others = [] if is_series else [factor for factor in factors if factor.op not in _FACTORS]
    return ports_among(program, factors), ports_among(program, behind(program, others))


def _factors_of(products: list[Expr]) -> list[Expr]:
    found = list(products)
    for value in found:
        found += [value.operands[place] for place in _FACTORS.get(value.op, ())]
    return found


def without_slopes_at_zero(chunks: Chunks, sampler: Sampler, rates: Rates) -> Chunks:
    """Scored ``chunks`` without twins. A derivative in a rate of 0 is refused, or if that is unread, NaN."""
    if not (rates.zero or rates.unread):
        return chunks

    def draw(count: int, first: int) -> list[Any]:
        results, log_weight = chunks.draw(count, first)
        zeros = [_refused(sampler, name) for name in rates.zero]
        unread = [sampler.inputs[name] for name in rates.unread]
        zeros += [with_nan_slopes(rate, rate == 0).sum() for rate in unread]
        return [results, log_weight + torch.stack([zero.to(log_weight.dtype) for zero in zeros]).sum()]

    return chunks._replace(draw=draw)


def _refused(sampler: Sampler, name: str) -> Tensor:
    message = (
        f"{sampler.values.owner}: cannot take the derivative of this mean in {name} where that is 0, since "
        "no path has an event to weigh, and the kernel cannot try one (device_fallback(f) says why). "
        f"Give {name} a small positive value, or detach it."
    )
    return refusal_saying(message, [sampler.inputs[name]], order=1)
