"""Reductions, scans and products over small arrays of expressions, by the names of torch's operators.

A rule gives the entries of its result in order, and its caller knows the shape.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._functions import dot

Row = Sequence[Expr]


def array_of(entries: Iterable[Any], shape: Sequence[int]) -> np.ndarray:
    """An array of expressions with this ``shape``. Numbers among the ``entries`` become constants."""
    return np.fromiter(map(lift, entries), object).reshape(shape)


def entrywise(function: Callable[..., Any], *args: Any, **keywords: Any) -> list[Any]:
    """``function`` at each entry of the arrays among ``args``, which broadcast."""
    shape = np.broadcast_shapes(*[arg.shape for arg in args if isinstance(arg, np.ndarray)])
    count = math.prod(shape)
    columns = [
        np.broadcast_to(arg, shape).flat if isinstance(arg, np.ndarray) else [arg] * count for arg in args
    ]
    return [function(lift(first), *rest, **keywords) for first, *rest in zip(*columns, strict=True)]


def _rows(x: np.ndarray, dim: int | Sequence[int] | None) -> np.ndarray:
    """``x`` as a matrix, whose rows run over the axes ``dim``, or over all if it names none."""
    axes = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(math.prod(moved.shape[: -len(axes)]), math.prod(moved.shape[-len(axes) :]))


def _sum(row: Iterable[Expr]) -> Expr:
    return sum(row, lift(0.0))


def _largest(row: Iterable[Expr]) -> Expr:
    return reduce(Expr.max, row)


def _variance(row: Row, correction: float | None) -> Expr:
    mean = _sum(row) * (1 / len(row))
    squares = _sum((entry - mean) ** 2 for entry in row)
    return squares / lift(max(len(row) - (1 if correction is None else correction), 0))


def _norm(row: Row, order: float) -> Expr:
    if order == 2:
        return dot(row, row).sqrt()
    sizes = [abs(entry) for entry in row]
    if math.isinf(order):
        return reduce(Expr.max if order > 0 else Expr.min, sizes)
    return (
        _sum(size != 0 for size in sizes)
        if order == 0
        else _sum(size**order for size in sizes) ** (1 / order)
    )


def _log_sum_exp(row: Row) -> Expr:
    largest = _largest(row)
    return largest + _sum((entry - largest).exp() for entry in row).ln()


def _softmax(row: Row) -> list[Expr]:
    largest = _largest(row)
    weights = [(entry - largest).exp() for entry in row]
    share = 1 / _sum(weights)
    return [weight * share for weight in weights]


def _log_softmax(row: Row) -> list[Expr]:
    total = _log_sum_exp(row)
    return [entry - total for entry in row]


def _reduction(of_row: Callable[[Row], Expr]) -> Callable[..., list[Expr]]:
    return lambda x, dim=None, keepdim=False, dtype=None: [of_row(row) for row in _rows(x, dim)]


def _scan(of_row: Callable[[Row], Iterable[Expr]]) -> Callable[..., Iterable[Expr]]:
    def rule(x: np.ndarray, dim: int, half_to_float: bool = False, dtype: Any = None) -> Iterable[Expr]:
        scanned = array_of(
            [entry for row in _rows(x, dim) for entry in of_row(row)], np.moveaxis(x, dim, -1).shape
        )
        return np.moveaxis(scanned, -1, dim).flat

    return rule


def _vector_norm(
    x: np.ndarray, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> list[Expr]:
    return [_norm(row, ord) for row in _rows(x, dim)]


def _variances(
    x: np.ndarray, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Expr]:
    return [_variance(row, correction) for row in _rows(x, dim)]


def _product(a: np.ndarray, b: np.ndarray) -> list[Expr]:
    """The entries of ``a @ b``, for vectors and matrices."""
    columns = b.T if b.ndim == 2 else b[None]
    return [dot(row, column) for row in np.atleast_2d(a) for column in columns]


def _affine(bias: np.ndarray, a: np.ndarray, b: np.ndarray, beta: float = 1, alpha: float = 1) -> list[Expr]:
    product = array_of(_product(a, b), a.shape[:-1] + b.shape[1:])
    return entrywise(lambda first, second: alpha * second + (beta * first if beta else 0.0), bias, product)


# The operators that combine the entries along some axes of their first argument.
ALONG_AXES: dict[str, Callable[..., Iterable[Expr]]] = {
    "sum": _reduction(_sum),
    "mean": _reduction(lambda row: _sum(row) / len(row)),
    "prod": _reduction(lambda row: math.prod(row, start=lift(1.0))),
    "amax": _reduction(_largest),
    "amin": _reduction(lambda row: reduce(Expr.min, row)),
    "max": lambda x: [_largest(x.flat)],
    "min": lambda x: [reduce(Expr.min, x.flat)],
    "any": _reduction(lambda row: _sum(entry != 0 for entry in row) > 0),
    "all": _reduction(lambda row: _sum(entry == 0 for entry in row) == 0),
    "logsumexp": _reduction(_log_sum_exp),
    "linalg_vector_norm": _vector_norm,
    "var": _variances,
    "std": lambda *args, **keywords: [variance.sqrt() for variance in _variances(*args, **keywords)],
    "cumsum": _scan(accumulate),
    "cumprod": _scan(lambda row: accumulate(row, operator.mul)),
    "_softmax": _scan(_softmax),
    "_log_softmax": _scan(_log_softmax),
}
PRODUCTS: dict[str, Callable[..., Iterable[Expr]]] = {
    "dot": _product,
    "mv": _product,
    "mm": _product,
    "bmm": lambda a, b: [entry for pair in zip(a, b, strict=True) for entry in _product(*pair)],
    "addmv": _affine,
    "addmm": _affine,
}
