"""Operators on complex tensors, as rules on their real and imaginary parts."""

import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node
from torch_tensor0.engine.tracing._arrays import Array, entrywise
from torch_tensor0.engine.tracing._elementwise import ELEMENTWISE, angle_of
from torch_tensor0.engine.tracing._indexing import MOVING
from torch_tensor0.engine.tracing._record import Call, Untraceable, mapped
from torch_tensor0.engine.tracing._reductions import PRODUCTS
from torch_tensor0.engine.tracing._rules import COPYING, real_result

# A whole power up to this is repeated multiplication, which is exact at 0.
_MOST_MULTIPLIED = 8


@dataclass(frozen=True, eq=False)
class ComplexArray:
    real: Array
    imag: Array


def _times(a: Expr, b: Expr) -> Expr:
    return lift(0.0) if is_constant(a, 0.0) or is_constant(b, 0.0) else a * b


@dataclass(frozen=True, eq=False)
class _Number:
    """A complex expression."""

    real: Expr
    imag: Expr

    @staticmethod
    def of(value: Any) -> "_Number":
        return value if isinstance(value, _Number) else _Number(lift(value.real), lift(value.imag))

    def __add__(self, other: "_Number") -> "_Number":
        return _Number(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "_Number") -> "_Number":
        return _Number(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "_Number") -> "_Number":
        real = _times(self.real, other.real) - _times(self.imag, other.imag)
        return _Number(real, _times(self.real, other.imag) + _times(self.imag, other.real))

    def __truediv__(self, other: "_Number") -> "_Number":
        if is_constant(other.imag, 0.0):
            return _Number(self.real / other.real, self.imag / other.real)
        size = other.size()
        return self * _Number(other.real / size / size, -other.imag / size / size)

    def size(self) -> Expr:
        return (self.real * self.real + self.imag * self.imag).sqrt()

    def angle(self) -> Expr:
        """The angle in (-pi, pi]. Skipped products leave a zero with any sign, so that plays no part."""
        return angle_of(self.imag, self.real, self.imag < 0, self.real < 0)

    def exp(self) -> "_Number":
        return _polar(self.real.exp(), self.imag)

    def log(self) -> "_Number":
        return _Number(self.size().ln(), self.angle())


_ONE, _I = _Number.of(1), _Number.of(1j)


def _polar(size: Expr, angle: Expr) -> _Number:
    return _Number(size * angle.cos(), size * angle.sin())


def _power(base: _Number, exponent: _Number) -> _Number:
    if not is_constant(exponent.imag, 0.0):
        return (exponent * base.log()).exp()
    for count in range(1, _MOST_MULTIPLIED + 1):
        if is_constant(exponent.real, count):
            return reduce(operator.mul, [base] * count)
    return _polar(base.size() ** exponent.real, exponent.real * base.angle())


def _sin(z: _Number) -> _Number:
    return _Number(z.real.sin() * ELEMENTWISE["cosh"](z.imag), z.real.cos() * ELEMENTWISE["sinh"](z.imag))


def _cos(z: _Number) -> _Number:
    return _Number(z.real.cos() * ELEMENTWISE["cosh"](z.imag), -z.real.sin() * ELEMENTWISE["sinh"](z.imag))


def _where(condition: _Number, a: _Number, b: _Number) -> _Number:
    return _Number(
        node("where", condition.real, a.real, b.real), node("where", condition.real, a.imag, b.imag)
    )


_ELEMENTWISE: dict[str, Callable[..., _Number | Expr]] = {
    "add": lambda a, b, alpha=1: a + _Number.of(alpha) * b,
    "sub": lambda a, b, alpha=1: a - _Number.of(alpha) * b,
    "rsub": lambda a, b, alpha=1: b - _Number.of(alpha) * a,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": lambda z: _Number(-z.real, -z.imag),
    "reciprocal": lambda z: _ONE / z,
    "pow": _power,
    "sqrt": lambda z: _power(z, _Number.of(0.5)),
    "exp": _Number.exp,
    "log": _Number.log,
    "sin": _sin,
    "cos": _cos,
    "sinh": lambda z: _sin(_I * z) * _Number.of(-1j),
    "cosh": lambda z: _cos(_I * z),
    "abs": _Number.size,
    "angle": _Number.angle,
    "where": _where,
    "complex": lambda a, b: _Number(a.real, b.real),
    "polar": lambda size, angle: _polar(size.real, angle.real),
    **dict.fromkeys(("conj_physical", "_conj_physical"), lambda z: _Number(z.real, -z.imag)),
}
# Operators that act on the two parts alike, with the positions of the arguments in which they are linear.
_LINEAR = (
    MOVING
    | {name: (place,) for name, place in COPYING.items()}
    | dict.fromkeys(("sum", "mean", "cumsum"), (0,))
)


def as_complex(value: Array | ComplexArray | complex) -> ComplexArray:
    if isinstance(value, Array):
        return ComplexArray(value, Array.of(0.0, value.shape))
    return (
        value if isinstance(value, ComplexArray) else ComplexArray(Array.of(value.real), Array.of(value.imag))
    )


def complex_result(call: Call, args: Sequence[Any]) -> Array | ComplexArray:
    """The entries of the result of ``call``, which takes or gives a complex value."""
    name, keywords = call.name, dict(call.keywords)
    if name in _ELEMENTWISE:
        return _entrywise(_ELEMENTWISE[name], args, keywords, call.result.shape)
    if name in _LINEAR and call.result.dtype.is_complex:
        return ComplexArray(
            *(real_result(call, _parts(part, args, _LINEAR[name])) for part in ("real", "imag"))
        )
    if name == "vdot":
        return _product(
            PRODUCTS["dot"],
            _entrywise(_ELEMENTWISE["conj_physical"], args[:1], {}, args[0].real.shape),
            args[1],
        )
    if name in ("addmm", "addmv") and not keywords:
        return _entrywise(operator.add, [args[0], _product(PRODUCTS["mm"], *args[1:])], {}, call.result.shape)
    if name in ("dot", "mv", "mm", "bmm"):
        return _product(PRODUCTS[name], *args)
    if name == "linalg_vector_norm":
        sizes = _entrywise(_Number.size, args[:1], {}, args[0].real.shape)
        return real_result(call, [sizes, *args[1:]])
    raise Untraceable(f"It calls {name} on a complex value, which no kernel has.")


def _parts(part: str, args: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """``args``, with the real or the imaginary ``part`` of those at ``positions``."""

    def taken(value: Any) -> Any:
        return getattr(as_complex(value) if isinstance(value, Array) else value, part)

    kinds = (Array, ComplexArray, numbers.Number)
    return [mapped(kinds, taken, arg) if position in positions else arg for position, arg in enumerate(args)]


def _entrywise(rule: Callable[..., Any], args: Sequence[Any], keywords: Any, shape: tuple[int, ...]) -> Any:
    def number(value: Any) -> _Number:
        array = as_complex(value)
        return _Number(*(part.moved(np.broadcast_to, shape).compact() for part in (array.real, array.imag)))

    found = rule(
        *map(number, args[:2]),
        *[arg if isinstance(arg, numbers.Number) else number(arg) for arg in args[2:]],
        **keywords,
    )
    if isinstance(found, Expr):
        return Array.of(found, shape)
    return ComplexArray(Array.of(found.real, shape), Array.of(found.imag, shape))


def _product(multiply: Callable[..., Array], a: ComplexArray, b: ComplexArray) -> ComplexArray:
    real = entrywise(operator.sub, multiply(a.real, b.real), multiply(a.imag, b.imag))
    return ComplexArray(real, entrywise(operator.add, multiply(a.real, b.imag), multiply(a.imag, b.real)))
