"""Gives a function that PyTorch calls a slope of 0 at the zero of a root, as a program has it.

Torch's slope there is infinite or NaN, and would spoil every path of a scheme that needs it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._calls import watching_calls

# Every function below has a finite slope at this argument.
_HARMLESS = 0.5


def _of_power(base: Tensor, exponent: Any) -> Tensor | None:
    if isinstance(exponent, Tensor):
        return (base == 0) & (exponent.real < 1)
    return base == 0 if isinstance(exponent, Real) and float(exponent) < 1 else None


# Where each of torch's functions is infinitely steep, or None if nowhere. The names of arguments are torch's.
_STEEP_POINTS: dict[str, Callable[..., Tensor | None]] = {
    "sqrt": lambda x: x == 0,
    "pow": _of_power,
    "float_power": _of_power,
    "hypot": lambda x, other: (x == 0) & (other == 0),
    **dict.fromkeys(("asin", "arcsin", "acos", "arccos"), lambda x: (x == 1) | (x == -1)),
}


def flat_at_steep_points() -> AbstractContextManager[None]:
    """A context in which torch's functions keep their values, and have no slope where they are steep."""
    return watching_calls(_called)


def _called(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    given_name = getattr(function, "__name__", "")
    name = "pow_" if given_name == "__ipow__" else given_name.removeprefix("__").removesuffix("__")
    pure_name = name.removesuffix("_")
    if pure_name not in _STEEP_POINTS or "out" in keywords:
        return function(*args, **keywords)
    others = dict(keywords)
    x, *rest = args or (others.pop("input", None),)
    is_steep = _STEEP_POINTS[pure_name](x, *rest, **others) if isinstance(x, Tensor) else None
    if is_steep is None or not (x.is_floating_point() or x.is_complex()):
        return function(*args, **keywords)
    pure = getattr(torch, pure_name)
    away = pure(x.where(~is_steep, _HARMLESS), *rest, **others)
    result = away.where(~is_steep, pure(x, *rest, **others).detach())
    return result if name == pure_name else x.copy_(result)
