"""Reductions, scans and products over arrays, by the names of torch's operators.

A reduction keeps its axes, with one entry on each. The caller knows the shape that torch gives.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from torch_tensor0.engine.ir._arrays import folded, scanned
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.ir._marks import bending
from torch_tensor0.engine.tracing._arrays import Array, entrywise, matrix_product
from torch_tensor0.engine.tracing._elementwise import ELEMENTWISE
from torch_tensor0.engine.tracing._functions import with_slopes_of
from torch_tensor0.engine.tracing._ordering import ORDERING

# The axes to combine. None and an empty list mean all.
Axes: TypeAlias = int | Sequence[int] | None
Combine: TypeAlias = Callable[[Expr, Expr], Expr]


def _as_rows(x: Array, dim: Axes) -> tuple[Array, tuple[int, ...]]:
    """``x`` as a matrix whose columns run over the axes ``dim``, and the shape of one entry for each."""
    rank = len(x.shape)
    axes = sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank)))
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return x.moved(np.moveaxis, axes, range(len(axes))).moved(np.reshape, (-1, math.prod(kept))), kept


def _count(x: Array, dim: Axes) -> int:
    return _as_rows(x, dim)[0].shape[0]


def _sum(x: Array, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Array:
    rows, kept = _as_rows(x, dim)
    return matrix_product(Array.of(1.0, rows.shape[:1]), rows).moved(np.reshape, kept)


def _mean(x: Array, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return entrywise(operator.truediv, _sum(x, dim), _count(x, dim))


def _fold(combine: Combine, x: Array, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Array:
    rows, kept = _as_rows(x, dim)
    return Array.of(folded(rows.flat(), combine, rows.shape[1]), kept)


def _scan(combine: Combine, x: Array, dim: int, dtype: Any = None) -> Array:
    rows = x.moved(np.moveaxis, dim, 0)
    found = scanned(rows.flat(), combine, math.prod(rows.shape[1:]))
    return Array.of(found, rows.shape).moved(np.moveaxis, 0, dim)


def _shared_extreme(pick: Combine, x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    """The largest or the smallest entry. Those that tie share its slope."""
    extreme = _fold(pick, x, dim)
    ties = entrywise(lambda entry, top: bending(entry) == top, x, extreme)
    chosen = entrywise(lambda is_tie, entry: node("where", is_tie, entry, 0.0), ties, x)

    def shared(top: Expr, total: Expr, count: Expr) -> Expr:
        return with_slopes_of(top, node("where", count > 1, total / count, top))

    return entrywise(shared, extreme, _sum(chosen, dim), _sum(ties, dim))


def _extreme(pick: Combine, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """``max`` or ``min``. Along an axis, the first of the entries that tie has all of the slope."""
    if dim is None:
        return _shared_extreme(pick, x)
    return _scan(pick, x, dim).moved(np.take, [-1], dim)


def _any(x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    return entrywise(operator.gt, _sum(entrywise(operator.ne, x, 0), dim), 0)


def _all(x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    return entrywise(operator.eq, _sum(entrywise(operator.eq, x, 0), dim), 0)


def _variance(x: Array, dim: Axes = None, *, correction: Any = None, keepdim: bool = False) -> Array:
    squares = _sum(entrywise(lambda entry, mean: (entry - mean) ** 2, x, _mean(x, dim)), dim)
    freedom = max(_count(x, dim) - (1 if correction is None else correction), 0)
    return entrywise(operator.truediv, squares, freedom)


def _norm(x: Array, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Array:
    size = ELEMENTWISE["abs"]
    if math.isinf(ord):
        return _shared_extreme(Expr.max if ord > 0 else Expr.min, entrywise(size, x), dim)
    if ord == 0:
        return _sum(entrywise(operator.ne, x, 0), dim)
    powers = entrywise(lambda entry: entry * entry if ord == 2 else size(entry) ** ord, x)
    return entrywise(operator.pow, _sum(powers, dim), 1 / ord)


def _weights(x: Array, dim: Axes) -> tuple[Array, Array]:
    """exp(x - shift), which cannot overflow, and the shift. It cancels, so it needs no derivative."""
    largest = _fold(Expr.max, x, dim)
    shift = entrywise(lambda top: node("detach", (abs(top) == math.inf).where(0.0, top)), largest)
    return entrywise(lambda entry, top: (entry - top).exp(), x, shift), shift


def _log_sum_exp(x: Array, dim: Axes, keepdim: bool = False) -> Array:
    weights, shift = _weights(x, dim)
    return entrywise(lambda top, total: top + total.ln(), shift, _sum(weights, dim))


def _softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights, _ = _weights(x, dim)
    return entrywise(operator.mul, weights, entrywise(lambda total: 1 / total, _sum(weights, dim)))


def _layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Array:
    axes = range(-len(shape), 0)
    scale = entrywise(lambda variance: 1 / (variance + eps).sqrt(), _variance(x, axes, correction=0))
    normed = entrywise(lambda entry, mean, factor: (entry - mean) * factor, x, _mean(x, axes), scale)
    return entrywise(lambda entry, gain, shift: entry * gain + shift, normed, weight or 1.0, bias or 0.0)


def _affine(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    def combined(shift: Expr, product: Expr) -> Expr:
        return alpha * product + (beta * shift if beta else lift(0.0))

    return entrywise(combined, bias, matrix_product(a, b))


def _products(a: Array, b: Array) -> Array:
    if a.shape[0] == 1:
        return matrix_product(a.moved(np.squeeze, 0), b.moved(np.squeeze, 0))
    return _sum(entrywise(operator.mul, a.moved(np.expand_dims, 3), b.moved(np.expand_dims, 1)), 2)


# The operators that combine the entries along some axes of their first argument.
ALONG_AXES: dict[str, Callable[..., Array]] = ORDERING | {
    "sum": _sum,
    "mean": _mean,
    "prod": partial(_fold, operator.mul),
    "amax": partial(_shared_extreme, Expr.max),
    "amin": partial(_shared_extreme, Expr.min),
    "max": partial(_extreme, Expr.max),
    "min": partial(_extreme, Expr.min),
    "any": _any,
    "all": _all,
    "count_nonzero": lambda x, dim=None: _sum(entrywise(operator.ne, x, 0), dim),
    "logsumexp": _log_sum_exp,
    "linalg_vector_norm": _norm,
    "var": _variance,
    "std": lambda *args, **keywords: entrywise(Expr.sqrt, _variance(*args, **keywords)),
    "cumsum": partial(_scan, operator.add),
    "cumprod": partial(_scan, operator.mul),
    "cummax": partial(_scan, lambda earlier, later: later.max(earlier)),
    "cummin": partial(_scan, lambda earlier, later: later.min(earlier)),
    "logcumsumexp": partial(_scan, ELEMENTWISE["logaddexp"]),
    "_softmax": _softmax,
    "_log_softmax": lambda x, dim, half_to_float: entrywise(operator.sub, x, _log_sum_exp(x, dim)),
    "native_layer_norm": _layer_norm,
}
PRODUCTS: dict[str, Callable[..., Array]] = {
    "dot": matrix_product,
    "mv": matrix_product,
    "mm": matrix_product,
    "bmm": _products,
    "addmv": _affine,
    "addmm": _affine,
}
