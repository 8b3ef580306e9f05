"""JAX's primitives as torch's operators, by JAX's names.

A rule takes the operands by position, and as keywords those of the primitive's parameters that it names. Its
caller converts the result to the right dtype.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from jax import lax
from torch import Tensor

from torch_tensor0.engine.tracing._seams import seam
from torch_tensor0.jax._functions._indexing import Axes, positions, put, put_at, search, take

Rule = Callable[..., Tensor]


def _is_whole(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode="trunc" if _is_whole(a) else None)


def _integer_power(x: Tensor, *, y: int) -> Tensor:
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    if y < 2:
        return x if y else torch.ones_like(x)
    half = _integer_power(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def _round(x: Tensor, *, rounding_method: Any) -> Tensor:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return x.round()
    return (x + 0.5 * x.sign()).trunc().where(x.frac().abs() == 0.5, x.round())


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    return (a + b).where(seam(a - b).isnan(), torch.logaddexp(a, b))


def _select(which: Tensor, *cases: Tensor) -> Tensor:
    """The case with the number ``which``, or the nearest. A truth value chooses the second of two."""
    if which.dtype == torch.bool:
        return cases[-1].where(which, cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = case.where(which >= number, chosen)
    return chosen


def _broadcast(x: Tensor, *, shape: Axes, broadcast_dimensions: Axes) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _iota(*, shape: Axes, dimension: int) -> Tensor:
    numbers = torch.arange(shape[dimension], device="cpu")  # It has no operands, so it runs while staging.
    return _broadcast(numbers, shape=shape, broadcast_dimensions=(dimension,))


def _reshape(x: Tensor, *, new_sizes: Axes, dimensions: Axes | None = None) -> Tensor:
    return (x if dimensions is None else x.permute(dimensions)).reshape(new_sizes)


def _slice(x: Tensor, *, start_indices: Axes, limit_indices: Axes, strides: Axes | None = None) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.dim()))]


def _pad(x: Tensor, fill: Tensor, *, padding_config: tuple[Axes, ...]) -> Tensor:
    for axis, (low, high, between) in enumerate(padding_config):
        if low or high or between:
            length = x.shape[axis]
            sources = {low + entry * (between + 1): entry for entry in range(length)}
            total = low + length + max(length - 1, 0) * between + high
            chosen = [sources.get(place, length) for place in range(total)]
            extended = torch.cat([x, fill.expand(*x.shape[:axis], 1, *x.shape[axis + 1 :])], axis)
            x = extended.index_select(axis, torch.tensor(chosen, dtype=torch.int64, device=x.device))
    return x


def _reduction(along: Callable[[Tensor, int], Tensor]) -> Rule:
    def rule(x: Tensor, *, axes: Axes) -> Tensor:
        if not x.dim():  # The tracer has to see this, as it refuses a sum that was meant to span the paths.
            return along(x, 0)
        for axis in sorted(axes, reverse=True):
            x = along(x, axis)
        return x

    return rule


def _place_of(find: Callable[[Tensor, int], Tensor]) -> Rule:
    return _reduction(lambda x, axis: find(x.long() if x.dtype == torch.bool else x, axis))


def _scan(along: Callable[[Tensor, int], Tensor]) -> Rule:
    return lambda x, *, axis, reverse: along(x.flip(axis), axis).flip(axis) if reverse else along(x, axis)


def _dot(a: Tensor, b: Tensor, *, dimension_numbers: tuple[tuple[Axes, Axes], tuple[Axes, Axes]]) -> Tensor:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.dim()) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.dim()) if axis not in (*b_summed, *b_batch)]
    shape = [a.shape[axis] for axis in (*a_batch, *a_free)] + [b.shape[axis] for axis in b_free]

    def grouped(x: Tensor, *groups: Any) -> Tensor:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.permute([axis for group in groups for axis in group]).reshape(sizes)

    left, right = grouped(a, a_batch, a_free, a_summed), grouped(b, b_batch, b_summed, b_free)
    if _is_whole(left) or left.dtype != right.dtype:  # Torch's products do not take these.
        return (left.unsqueeze(-1) * right.unsqueeze(1)).sum(2).reshape(shape)
    return (left @ right if a_batch else left[0] @ right[0]).reshape(shape)


def _convolve(
    x: Tensor,
    weights: Tensor,
    *,
    dimension_numbers: tuple[Axes, Axes, Axes],
    window_strides: Axes,
    padding: tuple[Axes, ...],
    lhs_dilation: Axes,
    rhs_dilation: Axes,
    feature_group_count: int,
    batch_group_count: int,
) -> Tensor:
    """A convolution as one matrix product for each place in the window."""
    of_x, of_weights, of_result = dimension_numbers
    edges = [(low, high, dilation - 1) for (low, high), dilation in zip(padding, lhs_dilation, strict=True)]
    x = _pad(x.permute(of_x), x.new_zeros(()), padding_config=((0, 0, 0), (0, 0, 0), *edges))
    weights = weights.permute(of_weights)
    axes = list(zip(x.shape[2:], weights.shape[2:], rhs_dilation, window_strides, strict=True))
    groups = feature_group_count * batch_group_count
    x = x.unflatten(0, (groups, -1)) if batch_group_count > 1 else x.unflatten(1, (groups, -1)).movedim(1, 0)
    terms = []
    for place in itertools.product(*map(range, weights.shape[2:])):
        cuts = [
            slice(i * gap, max(length - (width - 1 - i) * gap, 0), stride)
            for i, (length, width, gap, stride) in zip(place, axes, strict=True)
        ]
        entry: tuple[Any, ...] = (..., *place)
        window: tuple[Any, ...] = (..., *cuts)
        factor = weights[entry].unflatten(0, (groups, -1))
        terms.append(torch.einsum("goi,gni...->ngo...", factor, x[window]).flatten(1, 2))
    return sum(terms[1:], terms[0]).movedim(tuple(range(len(of_result))), of_result)


def _cholesky(x: Tensor) -> Tensor:
    root, failures = torch.linalg.cholesky_ex(x)
    return root.where(failures[..., None, None] == 0, math.nan)


def _log_ndtr(x: Tensor) -> Tensor:
    """Each of three formulas sees only its own range, where it neither cancels nor underflows."""
    is_far, is_positive = seam(x) < -10, seam(x) > 0
    far, near = x.where(is_far, -10.0), x.where(~is_far, 0.0)
    # The asymptotic series of Mills' ratio, whose 16 terms reach double precision at -10.
    terms = [(-1) ** k * float(math.prod(range(1, 2 * k, 2))) for k in range(16)]
    tail = (_polynomial(far**-2, *terms) / -far).log() - (far * far + math.log(2 * math.pi)) / 2
    smaller = (near.where(is_positive, -near) * 0.5**0.5).erfc() / 2
    middle = (-smaller).log1p().where(is_positive, smaller.where(~is_positive, 1.0).log())
    return tail.where(is_far, middle)


def _polynomial(x: Tensor, *coefficients: Tensor | float) -> Tensor:
    """By Horner's rule. The constant coefficient comes first."""
    total = torch.zeros_like(x) + coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _same(x: Tensor) -> Tensor:
    return x


_SAME_IN_TORCH = (
    "abs acos acosh add asin asinh atan atan2 atanh ceil complex cos cosh digamma eq erf erfc exp exp2 expm1 "
    "floor ge gt imag le lgamma log log1p log2 lt mul ne neg pow real rsqrt sin sinh sqrt square sub tan tanh"
)
# These say where a value lies, or what it is called.
_LEAVE_THE_VALUE = "copy device_put name pvary relayout reshard sharding_constraint stage"

RULES: dict[str, Rule] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    **dict.fromkeys(_LEAVE_THE_VALUE.split(), _same),
    # Elementwise.
    "add_any": torch.add,
    "div": _divide,
    "rem": torch.fmod,
    "max": torch.maximum,
    "min": torch.minimum,
    "clamp": lambda low, x, high: x.maximum(low).minimum(high),
    "integer_pow": _integer_power,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": _polynomial,
    **dict.fromkeys(("fma", "fmuladd"), lambda a, b, c: a * b + c),
    "cbrt": lambda x: seam(x).sign() * x.abs() ** (1 / 3),
    "sign": torch.sgn,
    "round": _round,
    "logistic": torch.sigmoid,
    "erf_inv": torch.erfinv,
    "bessel_i0e": torch.special.i0e,
    "bessel_i1e": torch.special.i1e,
    "conj": torch.conj_physical,
    "is_finite": lambda x: (seam(x) < math.inf) & (seam(x) > -math.inf),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "xor": lambda a, b: a != b if a.dtype == torch.bool else a ^ b,
    "select_n": _select,
    "convert_element_type": _same,
    "stop_gradient": Tensor.detach,
    # Moving entries.
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.permute(permutation),
    "rev": lambda x, *, dimensions: x.flip(dimensions),
    "slice": _slice,
    "pad": _pad,
    "tile": lambda x, *, reps: x.repeat(reps),
    "concatenate": lambda *parts, dimension: torch.cat(parts, dimension),
    "stack": lambda *parts, axis: torch.stack(parts, axis),
    # Along axes.
    "reduce_sum": _reduction(torch.sum),
    "reduce_prod": _reduction(torch.prod),
    "reduce_max": _reduction(torch.amax),
    "reduce_min": _reduction(torch.amin),
    "reduce_and": _reduction(torch.all),
    "reduce_or": _reduction(torch.any),
    "argmax": _place_of(torch.argmax),
    "argmin": _place_of(torch.argmin),
    "cumsum": _scan(torch.cumsum),
    "cumprod": _scan(torch.cumprod),
    "cummax": _scan(lambda x, axis: x.cummax(axis).values),
    "cummin": _scan(lambda x, axis: x.cummin(axis).values),
    "cumlogsumexp": _scan(torch.logcumsumexp),
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "cholesky": _cholesky,
    # No primitives, but what the staging makes of some.
    "relu": torch.relu,
    "relu6": lambda x: torch.nn.functional.hardtanh(x, 0.0, 6.0),
    "leaky_relu": lambda x, slope=0.01: x.clamp(min=0) - slope * (-x).relu(),
    "elu": lambda x, alpha=1.0: x.relu() + alpha * x.clamp(max=0).expm1(),
    "hard_tanh": lambda x: x.clamp(-1, 1),
    "soft_sign": lambda x: x / (1 + x.abs()),
    "fmax": lambda a, b: torch.fmax(b, a),  # At a tie, JAX gives the slope to the second.
    "fmin": lambda a, b: torch.fmin(b, a),
    "remainder": torch.remainder,
    "floor_divide": torch.floor_divide,
    "seam": seam,
    "abs_at_a_seam": lambda x: (-x).where(seam(x) < 0, x),
    "ndtr": lambda x: (-x * 0.5**0.5).erfc() / 2,
    "log_ndtr": _log_ndtr,
    "logaddexp": _log_add_exp,
    "searchsorted": search,
    "positions": positions,
    "take": take,
    "take_by_path": lambda x, places: x.reshape(-1).gather(0, places.reshape(-1)).reshape(places.shape),
    "put": put,
    "put_at": put_at,
    "part": lambda x, *, axis, number: x.select(axis, number),
    "range": lambda x, *, axis, first, size: x.narrow(axis, first, size),
    "sorted": lambda x, *, axis: x.sort(dim=axis, stable=True).values,
    "argsort": lambda x, *, axis: x.argsort(dim=axis, stable=True),
    "take_along": lambda x, order, *, axis: x.gather(axis, order),
}
