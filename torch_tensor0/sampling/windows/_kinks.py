"""Torch's functions with kinks, each as a sum of hinges ``relu(gap)`` and a smooth part.

A rule takes ``bend`` and the arguments of the call under torch's names. It gives the curvature that the
result lacks, as a term whose value and slope are 0. ``bend(gap)`` is that term for one hinge.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.sampling.windows._contests import knockout, pairs_of, reduced_last, running
from torch_tensor0.sampling.windows._jumps import without_rule

Bend = Callable[[Tensor], Tensor]
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _at_zero(change: float, bend: Bend, input: Tensor, inplace: bool = False) -> Tensor:
    """A function whose slope rises by ``change`` at 0."""
    if input.is_complex():
        return torch.zeros_like(input.real)
    return change * bend(input)


def _leaky(bend: Bend, input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _at_zero(1 - negative_slope, bend, input)


def _elu(bend: Bend, input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _at_zero(1 - alpha, bend, input)


def _prelu(bend: Bend, input: Tensor, weight: Tensor) -> Tensor:
    return (1 - weight.reshape(-1, *[1] * (input.dim() - 2))) * bend(input)


def _clamp(bend: Bend, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if max is None:
        return bend(input - min)
    if min is None:
        return -bend(input - max)
    return (bend(input - min) - bend(input - max)) * (min < max) - _crossed_bounds(bend, input, min, max)


def _crossed_bounds(bend: Bend, input: Tensor, low: Any, high: Any) -> Any:
    """The kink where the bounds cross, and the upper one takes over."""
    if not (isinstance(low, Tensor) or isinstance(high, Tensor)):
        return 0
    return bend(low - high + torch.zeros_like(input)) * (input < high)


def _clamp_max(bend: Bend, input: Tensor, max: Any) -> Tensor:
    return _clamp(bend, input, None, max)


def _hardtanh(
    bend: Bend, input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    return _clamp(bend, input, min_val, max_val)


def _hardsigmoid(bend: Bend, input: Tensor, inplace: bool = False) -> Tensor:
    return _clamp(bend, input, -3, 3) / 6


def _hardswish(bend: Bend, input: Tensor, inplace: bool = False) -> Tensor:
    return -(bend(input + 3) + bend(input - 3)) / 2


def _softshrink(bend: Bend, input: Tensor, lambd: float = 0.5) -> Tensor:
    return bend(input - lambd) - bend(input + lambd)


def _copysign(bend: Bend, input: Tensor, other: Any) -> Tensor:
    return 2 * bend(input) * torch.ones_like(input).copysign(other).detach()


def _of_two(sign: int, bend: Bend, input: Tensor, other: Tensor) -> Tensor:
    return sign * bend(input - other)


def _contest(
    bend: Bend, earlier: Tensor, later: Tensor, first: Tensor, second: Tensor
) -> tuple[Tensor, Tensor]:
    is_later = later > earlier
    return later.where(is_later, earlier), second.where(is_later, first) + bend(later - earlier)


def _extreme(
    sign: int, bend: Bend, input: Tensor, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Tensor:
    if isinstance(dim, Tensor) or other is not None:
        return _of_two(sign, bend, input, dim if other is None else other)
    values = sign * reduced_last(input, dim)
    return sign * knockout(partial(_contest, bend), values, torch.zeros_like(values))


def _extremes(sign: int, bend: Bend, input: Tensor, dim: int) -> Tensor:
    values = sign * input.movedim(dim, -1)
    return sign * running(partial(_contest, bend), values, torch.zeros_like(values)).movedim(-1, dim)


def _sort(bend: Bend, input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Tensor:
    """The larger of each pair bends up, and the smaller down."""
    values = input.movedim(dim, -1)
    earlier, later = pairs_of(values)
    gap = values[..., earlier] - values[..., later]
    term = bend(gap) * gap.detach().sign()
    by_entry = torch.zeros_like(values).index_add(-1, earlier, term).index_add(-1, later, -term)
    return by_entry.gather(-1, values.argsort(-1, descending)).movedim(-1, dim)


def _top(
    bend: Bend, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Tensor:
    if not sorted:
        raise NotImplementedError(" with sorted=False")
    return _sort(bend, input, dim, largest).narrow(dim, 0, k)


def _kth(bend: Bend, input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Tensor:
    return _sort(bend, input, dim).select(dim, k - 1)


def _median(bend: Bend, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    values = reduced_last(input, dim)
    return _kth(bend, values, (values.shape[-1] + 1) // 2)


_WITHOUT_RULES = """
    aminmax msort nanmedian quantile nanquantile mode renorm rrelu scatter_reduce index_reduce grid_sample
    grid_sampler l1_loss max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d hinge_embedding_loss margin_ranking_loss multi_margin_loss triplet_margin_loss
"""
_KINKS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(_WITHOUT_RULES.split(), without_rule),
    **dict.fromkeys(("abs", "absolute"), partial(_at_zero, 2)),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("maximum", "fmax"), partial(_of_two, 1)),
    **dict.fromkeys(("minimum", "fmin"), partial(_of_two, -1)),
    **dict.fromkeys(("max", "amax"), partial(_extreme, 1)),
    **dict.fromkeys(("min", "amin"), partial(_extreme, -1)),
    "relu": partial(_at_zero, 1),
    "selu": partial(_at_zero, _SELU_SCALE * (1 - _SELU_ALPHA)),
    "relu6": partial(_hardtanh, min_val=0.0, max_val=6.0),
    "leaky_relu": _leaky,
    "elu": _elu,
    "prelu": _prelu,
    "clamp_max": _clamp_max,
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
    "softshrink": _softshrink,
    "copysign": _copysign,
    "cummax": partial(_extremes, 1),
    "cummin": partial(_extremes, -1),
    "sort": _sort,
    "topk": _top,
    "kthvalue": _kth,
    "median": _median,
}
# The place of the exponent among the arguments of each norm. One of 1 or less, or of infinity, has kinks.
_EXPONENTS = {"norm": 1, "linalg_norm": 1, "linalg_vector_norm": 1, "normalize": 1, "dist": 2, "cdist": 2}


def kink_rule(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[..., Tensor] | None:
    """The rule for this call of the function ``name``, or None if it has no kink."""
    if name not in _EXPONENTS:
        return _KINKS.get(name)
    place = _EXPONENTS[name]
    exponent = args[place] if place < len(args) else keywords.get("p", keywords.get("ord"))
    is_kinked = isinstance(exponent, (int, float)) and not 1 < exponent < torch.inf
    return without_rule if is_kinked else None
