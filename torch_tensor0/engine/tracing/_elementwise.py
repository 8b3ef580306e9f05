"""The elementwise functions that a user's function may call, by torch's names, as expressions."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from torch_tensor0.engine.ir._expr import NAMED, Expr, Operand, lift, node
from torch_tensor0.engine.ir._marks import bending
from torch_tensor0.engine.tracing._functions import atanh, polynomial, with_slopes_of
from torch_tensor0.engine.tracing._seams import SEAM

# Below this, erf is its Taylor series. Above, it is 1 - erfc, which no longer cancels.
_SERIES_END, _SERIES_TERMS = 0.5, 13
# (x + shift) exp(x^2) erfc(x) is smooth in (x - shift) / (x + shift), which maps x >= 0 onto [-1, 1).
_ERFC_SHIFT, _ERFC_DEGREE = 3.0, 24
_ERFC_END = 30.0  # There erfc is 0 even in float64.


@cache
def _erfc_coefficients() -> list[float]:
    def scaled(u: Any) -> Any:
        x = _ERFC_SHIFT * (1 + u) / (1 - u)
        return (x + _ERFC_SHIFT) * torch.special.erfcx(torch.from_numpy(x)).numpy()

    return np.polynomial.chebyshev.cheb2poly(
        np.polynomial.chebyshev.chebinterpolate(scaled, _ERFC_DEGREE)
    ).tolist()


def _seam(x: Expr) -> Expr:
    """``x`` for a comparison that chooses between two formulas for one smooth function."""
    return node("detach", x)


def _erfc(x: Expr) -> Expr:
    size = (_seam(x) < 0).where(-x, x)
    size = (_seam(size) > _ERFC_END).where(_ERFC_END, size)
    share = 1 / (size + _ERFC_SHIFT)
    tail = (-size * size).exp() * share * polynomial(_erfc_coefficients(), (size - _ERFC_SHIFT) * share)
    return (_seam(x) < 0).where(2 - tail, tail)


def _erf(x: Expr) -> Expr:
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(_SERIES_TERMS)
    ]
    return (_seam(abs(x)) < _SERIES_END).where(x * polynomial(terms, x * x), 1 - _erfc(x))


def _sign(x: Expr) -> Expr:
    return (x > 0) - (x < 0)


def _extreme(pick: Callable[[Expr, Operand], Expr]) -> Callable[[Expr, Operand], Expr]:
    """The larger or the smaller of two values, which share the slope at a tie."""
    return lambda a, b: with_slopes_of(pick(a, b), node("where", bending(a) == b, 0.5 * (a + b), pick(a, b)))


def _odd(of_size: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """The odd function that is ``of_size`` from 0 on."""

    def odd(x: Expr) -> Expr:
        is_negative = _seam(x) < 0
        value = of_size(is_negative.where(-x, x))
        return is_negative.where(-value, value)

    return odd


def truncated(x: Expr) -> Expr:
    """``x`` rounded towards 0."""
    return (_seam(x) < 0).where(-(-x).floor(), x.floor())


def _round(x: Expr, decimals: int = 0) -> Expr:
    """The nearest whole number, and at a tie the even one."""
    if decimals:
        return _round(x * 10.0**decimals) / 10.0**decimals
    low = _seam(x).floor()  # Nothing jumps at a whole number.
    rest, is_odd = x - low, low != 2 * (0.5 * low).floor()
    return low + ((rest > 0.5) | ((rest == 0.5) & is_odd))


def _divide(a: Expr, b: Operand, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc":
        return truncated(a / b)
    # The quotient is rounded. A fused product tells on which side of a whole number it lies, as it is exact.
    nearest = _seam(a / b + 0.5).floor()
    return nearest - (node("fma", -nearest, b, a) / b < 0)


def _remainder(a: Expr, b: Operand) -> Expr:
    return node("fma", -_divide(a, b, "floor"), b, a)


def _acos(x: Expr) -> Expr:
    is_negative = _seam(x) < 0
    size = is_negative.where(-x, x)
    angle = 2 * ((1 - size) / (1 + size)).sqrt().atan()
    return is_negative.where(math.pi - angle, angle)


def _has_minus_sign(x: Expr) -> Expr:
    """Whether ``x`` is below 0 or is -0.0."""
    return (x < 0) | ((_seam(x) == 0) & (_seam(1 / x) < 0))


def angle_of(y: Expr, x: Expr, is_below: Expr, is_left: Expr) -> Expr:
    """The angle of the point (x, y). The flags give its quadrant, which on an axis is a convention."""
    side = node("where", is_below, -1.0, 1.0)
    of_the_axis = is_left * side * math.pi
    is_near_the_axis = _seam(abs(y)) <= abs(x)
    angle = is_near_the_axis.where((y / x).atan() + of_the_axis, side * (math.pi / 2) - (x / y).atan())
    is_infinite = (_seam(abs(x)) == math.inf) & (_seam(abs(y)) == math.inf)
    angle = is_infinite.where(side * (math.pi / 4) + of_the_axis / 2, angle)
    return ((_seam(x) == 0) & (_seam(y) == 0)).where(of_the_axis, angle)


def _log_add_exp(a: Expr, b: Operand) -> Expr:
    is_second = _seam(a) < b
    larger, smaller = is_second.where(b, a), is_second.where(a, b)
    return larger + (smaller - larger).exp().log1p()


def finite(largest: float, x: Expr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    """``nan_to_num``, in a dtype with this ``largest`` number."""
    found = node("where", x == math.inf, largest if posinf is None else posinf, x)
    found = node("where", x == -math.inf, -largest if neginf is None else neginf, found)
    return node("where", x == x, found, 0.0 if nan is None else nan)


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    """log(1 + exp(x)) as torch has it. The threshold keeps it from overflowing."""
    is_large = _seam(beta * x) > threshold
    return is_large.where(x, is_large.where(threshold, beta * x).exp().log1p() * (1 / beta))


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return 0.5 * x * _erfc(x * -math.sqrt(0.5))
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return scale * (bending(x) > 0).where(x, alpha * (input_scale * x).expm1())


ELEMENTWISE: dict[str, Callable[..., Any]] = NAMED | {
    SEAM: _seam,
    "add": lambda a, b, alpha=1: a + alpha * lift(b),
    "sub": lambda a, b, alpha=1: a - alpha * lift(b),
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _remainder,
    "fmod": lambda a, b: _odd(lambda size: _remainder(size, abs(b)))(a),
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "abs": lambda x: with_slopes_of(abs(x), x * _sign(bending(x))),
    "maximum": _extreme(Expr.max),
    "minimum": _extreme(Expr.min),
    "fmax": lambda a, b: node("where", (bending(a) >= b) | (b != b), a, b),
    "fmin": lambda a, b: node("where", (bending(a) <= b) | (b != b), a, b),
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda x: -(-x).floor(),
    "trunc": truncated,
    "frac": lambda x: x - truncated(x),
    "round": _round,
    "eq": Expr.__eq__,
    "ne": Expr.__ne__,
    "isnan": lambda x: x != x,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isinf": lambda x: abs(x) == math.inf,
    "heaviside": lambda x, at_zero: node("where", x == 0, at_zero, x > 0),
    "xlogy": lambda x, y: node("where", (_seam(x) == 0) & (_seam(lift(y)) <= 0), 0.0, x * lift(y).ln()),
    "threshold": lambda x, threshold, value: node("where", x <= threshold, value, x),
    "logical_not": Expr.__invert__,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "masked_fill": lambda x, mask, value: node("where", mask, value, x),
    "exp2": lambda x: (math.log(2) * x).exp(),
    "log2": lambda x: x.ln() * (1 / math.log(2)),
    "log10": lambda x: x.ln() * (1 / math.log(10)),
    "logaddexp": lambda a, b: node("where", abs(a.max(b)) == math.inf, a.max(b), _log_add_exp(a, b)),
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "tan": lambda x: x.sin() / x.cos(),
    "asin": lambda x: 2 * (x / (1 + ((1 - x) * (1 + x)).sqrt())).atan(),
    "acos": _acos,
    "atan2": lambda y, x: angle_of(y, x, _has_minus_sign(y), _has_minus_sign(x)),
    "sinh": lambda x: 0.5 * (x.expm1() - (-x).expm1()),
    "cosh": lambda x: 0.5 * (x.exp() + (-x).exp()),
    "asinh": _odd(lambda x: (x + x * (x / (1 + (1 + x * x).sqrt()))).log1p()),
    "acosh": lambda x: ((x - 1) + ((x - 1) * (x + 1)).sqrt()).log1p() + node("guard", 0.0, _seam(x) >= 1),
    "atanh": atanh,
    "erf": _erf,
    "erfc": _erfc,
    "softplus": _softplus,
    "silu": lambda x: x * NAMED["sigmoid"](x),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "mish": lambda x: x * _log_add_exp(x, 0.0).tanh(),
    "log_sigmoid_forward": lambda x: -_log_add_exp(-x, 0.0),
    "_prelu_kernel": lambda x, slope: node("where", bending(x) > 0, x, slope * x),
    "leaky_relu": lambda x, negative_slope=0.01: (bending(x) > 0).where(x, negative_slope * x),
    "hardtanh": lambda x, min_val=-1, max_val=1: node(
        "where", bending(x) <= min_val, min_val, node("where", bending(x) >= max_val, max_val, x)
    ),
}
