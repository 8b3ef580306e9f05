"""Torch's functions that jump, each as decisions ``gap > 0``.

A rule takes ``decide``, the true result, and the arguments of the call under torch's names. It gives the
result that goes with the decisions. ``decide(gap, outcome)`` takes the true outcome, which is True where the
gap is positive, and gives the outcome to use. Its keywords are fields of ``Gap``.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._arguments import is_inexact
from torch_tensor0.sampling.windows._contests import knockout, pairs_of, reduced_last, running

Decide = Callable[..., Tensor]
# With fewer floating-point numbers from one stair to the next, each of them looks like an atom.
_FEWEST_ON_A_STAIR = 256


def _greater(decide: Decide, result: Tensor, input: Any, other: Any) -> Tensor:
    return decide(input - other, result != 0).to(result.dtype)


def _less(decide: Decide, result: Tensor, input: Any, other: Any) -> Tensor:
    return _greater(decide, result, other, input)


def _equal(decide: Decide, result: Tensor, input: Any, other: Any) -> Tensor:
    return decide(-abs(input - other), result != 0, needs_atom=True).to(result.dtype)


def _unequal(decide: Decide, result: Tensor, input: Any, other: Any) -> Tensor:
    return decide(abs(input - other), result != 0, needs_atom=True).to(result.dtype)


def _sign(decide: Decide, result: Tensor, input: Tensor) -> Tensor:
    return decide(input, input > 0).to(result.dtype) - decide(-input, input < 0).to(result.dtype)


def _copysign(decide: Decide, result: Tensor, input: Tensor, other: Any) -> Tensor:
    if not isinstance(other, Tensor):
        return result
    return result.where(_change(decide, other, ~other.signbit()) == 0, -result)


def _heaviside(decide: Decide, result: Tensor, input: Tensor, values: Tensor) -> Tensor:
    return torch.where(decide(input, input > 0), 1, torch.where(decide(-input, input < 0), 0, values))


def _threshold(decide: Decide, result: Tensor, input: Tensor, threshold: Any, value: Any, **_: Any) -> Tensor:
    return input.where(decide(input - threshold, input > threshold), value)


def _hardshrink(decide: Decide, result: Tensor, input: Tensor, lambd: float = 0.5) -> Tensor:
    return input.where(decide(input - lambd, input > lambd) | decide(-input - lambd, input < -lambd), 0)


def _atan2(decide: Decide, result: Tensor, input: Tensor, other: Tensor) -> Tensor:
    return result + 2 * math.pi * _change(decide, input.where(other < 0, math.inf), result >= 0)


def _change(decide: Decide, gap: Tensor, outcome: Tensor, **hints: Any) -> Tensor:
    """1 where the outcome becomes True, -1 where it becomes False, and else 0."""
    return decide(gap, outcome, **hints).to(gap.dtype) - outcome.to(gap.dtype)


def _stairs(decide: Decide, x: Tensor, rounding: str) -> Tensor:
    """The change in ``x`` rounded to a whole number, from the decision at its nearest stair."""
    fixed = x.detach()
    stair = fixed.floor() + 0.5 if rounding == "round" else fixed.round()
    level = getattr(fixed, rounding)()
    gap, outcome = x - stair, level >= stair if rounding == "floor" else level > stair
    if rounding == "trunc":
        gap, outcome = gap.where(stair != 0, math.inf), torch.where(stair >= 0, level >= stair, outcome)
    is_coarse = fixed.isfinite() & (fixed.abs() * torch.finfo(x.dtype).eps > 1 / _FEWEST_ON_A_STAIR)
    return _change(decide, gap, outcome, is_coarse=is_coarse)


def _rounded(rounding: str, decide: Decide, result: Tensor, input: Tensor, decimals: int = 0) -> Tensor:
    return result + _stairs(decide, input * 10.0**decimals, rounding) / 10.0**decimals


def _frac(decide: Decide, result: Tensor, input: Tensor) -> Tensor:
    return result - _stairs(decide, input, "trunc")


def _quotient(decide: Decide, result: Tensor, input: Any, other: Any, rounding_mode: str = "floor") -> Tensor:
    return result + _stairs(decide, input / other, rounding_mode)


def _remainder(rounding: str, decide: Decide, result: Tensor, input: Any, other: Any) -> Tensor:
    return result - other * _stairs(decide, input / other, rounding)


def _reflected(rule: Callable[..., Tensor], decide: Decide, result: Tensor, other: Any, input: Any) -> Tensor:
    return rule(decide, result, input, other)


def _cast(decide: Decide, result: Tensor, input: Tensor, *_: Any, **__: Any) -> Tensor:
    x = input.to(result.device)
    if result.dtype == torch.bool:
        return _unequal(decide, result, x, 0)
    return result + _stairs(decide, x, "trunc").to(result.dtype)


def _searchsorted(
    decide: Decide,
    result: Tensor,
    sorted_sequence: Tensor,
    input: Any,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    out_int32: bool = False,
) -> Tensor:
    """A binary search. Each round decides whether the place is at least ``reach`` further on."""
    edges = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    count = int(edges.shape[-1])
    place = torch.zeros_like(result, dtype=torch.int64)
    for power in reversed(range(count.bit_length())):
        reach = 1 << power
        index = (place + reach).clamp(max=count) - 1
        edge = edges[index] if edges.dim() == 1 else edges.gather(-1, index)
        gap = (input - edge).where(place + reach <= count, -math.inf)
        place = place + reach * decide(gap, ~(gap < 0) if right or side == "right" else ~(gap <= 0))
    return place.to(result.dtype)


def _bucketize(decide: Decide, result: Tensor, input: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return _searchsorted(decide, result, boundaries, input, **options)


def _contest(
    decide: Decide, takes_last: bool, earlier: Tensor, later: Tensor, first: Tensor, second: Tensor
) -> tuple[Tensor, Tensor]:
    is_later = decide(later - earlier, later >= earlier if takes_last else later > earlier)
    return later.where(is_later, earlier), second.where(is_later, first)


def _places(values: Tensor) -> Tensor:
    return torch.arange(values.shape[-1], device=values.device).expand(values.shape)


def _place_of_extreme(
    sign: int, decide: Decide, result: Tensor, input: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    values = sign * reduced_last(input, dim)
    return knockout(partial(_contest, decide, False), values, _places(values)).reshape(result.shape)


def _places_of_extremes(sign: int, decide: Decide, result: Tensor, input: Tensor, dim: int) -> Tensor:
    values = sign * input.movedim(dim, -1)
    return running(partial(_contest, decide, True), values, _places(values)).movedim(-1, dim)


def _order(
    decide: Decide, result: Tensor, input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> Tensor:
    values = (-input if descending else input).movedim(dim, -1)
    earlier, later = pairs_of(values)
    first, second = values[..., earlier], values[..., later]
    is_swapped = decide(first - second, first > second).long()
    ranks = torch.zeros_like(values, dtype=torch.int64)
    ranks = ranks.index_add(-1, earlier, is_swapped).index_add(-1, later, 1 - is_swapped)
    return ranks.argsort(dim=-1, stable=True).movedim(-1, dim)


def _top(
    decide: Decide,
    result: Tensor,
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Tensor:
    if not sorted:
        raise NotImplementedError(" with sorted=False")
    return _order(decide, result, input, dim, largest).narrow(dim, 0, k)


def _kth(
    decide: Decide, result: Tensor, input: Tensor, k: int, dim: int = -1, keepdim: bool = False
) -> Tensor:
    return _order(decide, result, input, dim).select(dim, k - 1).reshape(result.shape)


def _median(decide: Decide, result: Tensor, input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return _kth(decide, result, input, (input.shape[dim] + 1) // 2, dim)


def without_rule(*_: Any, **__: Any) -> Any:
    raise NotImplementedError("")


def _named(names: str, rule: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    return dict.fromkeys(names.split(), rule)


# Their results are constant between the jumps. Torch has no derivative at all for some of them.
STAIRS: dict[str, Callable[..., Tensor]] = {
    **_named("sign sgn", _sign),
    **_named("floor_divide floordiv", _quotient),
    **_named("trunc fix", partial(_rounded, "trunc")),
    **{name: partial(_rounded, name) for name in ("floor", "ceil", "round")},
    "rfloordiv": partial(_reflected, _quotient),
    "heaviside": _heaviside,
}
# A function with a whole or boolean result counts only when it has one. The rule is then for that result.
_WHOLE_RESULTS: dict[str, Callable[..., Tensor]] = {
    **_named("gt ge greater greater_equal", _greater),
    **_named("lt le less less_equal", _less),
    **_named("ne not_equal", _unequal),
    **_named("to to_copy type type_as bool byte char short int long", _cast),
    **_named("sort argsort", _order),
    **_named("max argmax", partial(_place_of_extreme, 1)),
    **_named("min argmin", partial(_place_of_extreme, -1)),
    "eq": _equal,
    "signbit": partial(_less, other=0),
    "cummax": partial(_places_of_extremes, 1),
    "cummin": partial(_places_of_extremes, -1),
    "topk": _top,
    "kthvalue": _kth,
    "median": _median,
    "searchsorted": _searchsorted,
    "bucketize": _bucketize,
    **_named("logical_and logical_or logical_xor", without_rule),
}
# They jump whatever their dtype.
_ALWAYS: dict[str, Callable[..., Tensor]] = {
    **STAIRS,
    **{name: _WHOLE_RESULTS[name] for name in ("gt", "ge", "lt", "le", "eq", "ne")},
    **_named("remainder mod", partial(_remainder, "floor")),
    **_named("atan2 arctan2", _atan2),
    "rmod": partial(_reflected, partial(_remainder, "floor")),
    "fmod": partial(_remainder, "trunc"),
    "frac": _frac,
    "copysign": _copysign,
    "threshold": _threshold,
    "hardshrink": _hardshrink,
    **_named("angle bernoulli binomial poisson histc histogram histogramdd unique", without_rule),
    **_named("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine", without_rule),
}
# Their results say nothing of where a moving value lies.
_HARMLESS = frozenset(["isnan", "isinf", "isfinite", "isposinf", "isneginf", "isreal"])


def jump_rule(
    name: str, keywords: dict[str, Any], operands: list[Tensor], results: list[Tensor]
) -> Callable[..., Tensor] | None:
    """The rule for the last of the ``results`` of the function ``name``, or None if it has no jump."""
    is_whole = bool(results) and not is_inexact(results[-1])
    if (rule := listed_jump_rule(name, keywords, is_whole)) or not is_whole:
        return rule
    is_harmless = name in _HARMLESS or name.endswith("_like") or name.startswith("new_")
    return None if is_harmless or not all(map(is_inexact, operands)) else without_rule


def listed_jump_rule(name: str, keywords: dict[str, Any], is_whole: bool) -> Callable[..., Tensor] | None:
    """The rule of a function that is known to jump. Its last result ``is_whole``, or else inexact."""
    if name in _ALWAYS:
        return _ALWAYS[name]
    if keywords.get("rounding_mode") is not None:
        return _quotient
    return _WHOLE_RESULTS.get(name) if is_whole else None


def is_graph_with_jumps(value: Any) -> bool:
    """Whether ``value`` is traced code that jumps, as a branch of ``torch.cond`` can be."""
    if not isinstance(value, torch.fx.GraphModule):
        return False
    nodes = [
        node
        for part in value.modules()
        if isinstance(part, torch.fx.GraphModule)
        for node in part.graph.nodes
    ]
    targets = [node.target for node in nodes if node.op in ("call_function", "call_method")]
    names = {str(getattr(target, "__name__", target)).partition(".")[0].strip("_") for target in targets}
    return not names.isdisjoint(
        {*_ALWAYS, *_WHOLE_RESULTS} - {"to", "to_copy", "type", "type_as", "max", "min"}
    )
