"""Symbolic real values."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from torch_tensor0.engine.ir._opcodes import OPCODES

Operand: TypeAlias = "Expr | float"

_MAX_DEPTH = 1 << 16


class Expr:
    """A real-valued formula, built with arithmetic operators and methods and evaluated inside a kernel.

    ``Expr.t()`` and ``Expr.x()`` stand for the time and the state, and calling an expression fills them
    in. ``torch.exp(x)``, ``numpy.exp(x)`` and their kin work too. Comparisons give 1 or 0, and combine
    with ``&``, ``|`` and ``~``. It has no value in Python, so use :meth:`where` in place of ``if``.

    Example:
        >>> from torch_tensor0 import Expr
        >>> 0.3 * (1 + Expr.x() * Expr.x()).sqrt()
        Expr(mul(0.3, sqrt(fma(x, x, 1.0))))
    """

    __slots__ = ("_depth", "_fields", "_op", "_operands", "_size", "_varies")

    _op: str
    _operands: tuple[Expr, ...]
    _fields: tuple[Any, ...]
    _size: int
    _varies: bool
    _depth: int

    def __init__(self) -> None:
        raise TypeError("Build an Expr from Expr.t(), Expr.x() or Expr.lit(c).")

    @property
    def op(self) -> str:
        """The opcode of the outermost operation, such as ``"add"`` (docs/programs.md)."""
        return self._op

    @property
    def operands(self) -> tuple[Expr, ...]:
        """The expressions that the outermost operation takes."""
        return self._operands

    @property
    def fields(self) -> tuple[Any, ...]:
        """The outermost operation's arguments that are not expressions, such as a constant's value."""
        return self._fields

    @property
    def size(self) -> int:
        """The number of entries. It is 1 for a scalar, and more for an array (docs/programs.md)."""
        return self._size

    @property
    def varies(self) -> bool:
        """Whether the value can differ between paths or steps. If not, a kernel computes it once."""
        return self._varies

    @staticmethod
    def t() -> Expr:
        """The time, as an argument of a formula."""
        return node("t")

    @staticmethod
    def x() -> Expr:
        """The state of the process, as an argument of a formula."""
        return node("x")

    @staticmethod
    def lit(c: float) -> Expr:
        """The constant expression with the value ``c``."""
        return lift(c)

    def __call__(self, t: Operand, x: Operand) -> Expr:
        """This expression with ``t`` and ``x`` in place of ``Expr.t()`` and ``Expr.x()``."""
        given = {"t": lift(t), "x": lift(x)}
        return rewrite([self], lambda leaf: given.get(leaf._op))[0]

    def __add__(self, other: Operand) -> Expr:
        return _add(self, lift(other))

    def __radd__(self, other: Operand) -> Expr:
        return _add(lift(other), self)

    def __sub__(self, other: Operand) -> Expr:
        return _subtract(self, lift(other))

    def __rsub__(self, other: Operand) -> Expr:
        return _subtract(lift(other), self)

    def __mul__(self, other: Operand) -> Expr:
        return _multiply(self, lift(other))

    def __rmul__(self, other: Operand) -> Expr:
        return _multiply(lift(other), self)

    def __truediv__(self, other: Operand) -> Expr:
        return node("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return node("div", other, self)

    def __pow__(self, other: Operand) -> Expr:
        return self.powf(other)

    def __rpow__(self, other: Operand) -> Expr:
        return lift(other).powf(self)

    def __neg__(self) -> Expr:
        return self._operands[0] if self._op == "neg" else node("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return self.abs()

    def __lt__(self, other: Operand) -> Expr:
        return node("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return node("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return node("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return node("le", other, self)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return node("eq", self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Operand) -> Expr:
        return node("where", self, other, 0.0)

    def __or__(self, other: Operand) -> Expr:
        return node("where", self, 1.0, other)

    def __invert__(self) -> Expr:
        return self == 0.0

    __rand__, __ror__ = __and__, __or__
    # By identity. A dict finds its own key by identity too, and so never reaches the symbolic ``==``.
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "An Expr has no truth value until it runs. Use Expr.where(condition, a, b), not `if`."
        )

    def __float__(self) -> NoReturn:
        raise TypeError("An Expr has no value until it runs. Use its methods, such as x.exp(), not `math`.")

    def sqrt(self) -> Expr:
        """The square root. Its derivative at 0 is taken to be 0."""
        return node("sqrt", self)

    def exp(self) -> Expr:
        """The exponential, ``e ** self``."""
        return node("exp", self)

    def expm1(self) -> Expr:
        """``exp(self) - 1``, accurate near 0."""
        return node("expm1", self)

    def ln(self) -> Expr:
        """The natural logarithm. ``log`` is another name for it."""
        return node("log", self)

    def log1p(self) -> Expr:
        """``ln(1 + self)``, accurate near 0."""
        return node("log1p", self)

    def abs(self) -> Expr:
        """The absolute value. Its derivative at 0 is taken to be 1."""
        return node("abs", self)

    def floor(self) -> Expr:
        """The largest whole number that is at most ``self``. Its derivative is taken to be 0."""
        return node("floor", self)

    def sin(self) -> Expr:
        """The sine of an angle in radians."""
        return node("sin", self)

    def cos(self) -> Expr:
        """The cosine of an angle in radians."""
        return node("cos", self)

    def atan(self) -> Expr:
        """The inverse tangent, in radians."""
        return node("atan", self)

    def tanh(self) -> Expr:
        """The hyperbolic tangent."""
        return node("tanh", self)

    def powf(self, exponent: Operand) -> Expr:
        """``self ** exponent``. ``pow`` is another name for it."""
        exponent = lift(exponent)
        if is_constant(exponent, 1.0):
            return self
        if is_constant(exponent, 2.0):
            return self * self
        return self.sqrt() if is_constant(exponent, 0.5) else node("pow", self, exponent)

    def max(self, other: Operand) -> Expr:
        """The larger of ``self`` and ``other``. NaN spreads, and a tie has the derivative of ``self``."""
        return node("max", self, other)

    def min(self, other: Operand) -> Expr:
        """The smaller of ``self`` and ``other``. NaN spreads, and a tie has the derivative of ``self``."""
        return node("min", self, other)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Expr:
        """``self`` raised to ``min`` and then lowered to ``max``. A bound of None does not apply."""
        raised = self if min is None else self.max(min)
        return raised if max is None else raised.min(max)

    def where(self, if_true: Operand, if_false: Operand) -> Expr:
        """``if_true`` where ``self`` is not 0, else ``if_false``. The branch not taken may be NaN.

        If the first argument is a comparison and ``self`` is none, it has the order of ``Tensor.where``:
        ``x.where(x > 0, 0.0)`` is ``x`` where that is positive.
        """
        if isinstance(if_true, Expr) and _is_comparison(if_true) and not _is_comparison(self):
            return node("where", if_true, self, if_false)
        return node("where", self, if_true, if_false)

    log, pow = ln, powf

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Expr:
        return _apply_named(function.__name__, args, kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Expr:
        return _apply_named(ufunc.__name__ if method == "__call__" else method, args, kwargs)

    def __repr__(self) -> str:
        return f"Expr({_describe(self, depth=5)})"


def node(op: str, *operands: Operand, fields: tuple[Any, ...] = (), size: int | None = None) -> Expr:
    """One instruction, exactly as given. Without a ``size``, it acts on its operands entry by entry."""
    # Building a large program is mostly this function, so it passes over the operands once.
    lifted, depth, any_varies, has_arrays = [], 0, False, False
    for operand in operands:
        value = operand if isinstance(operand, Expr) else lift(operand)
        lifted.append(value)
        if value._depth > depth:
            depth = value._depth
        any_varies |= value._varies
        has_arrays |= value._size != 1
    if depth >= _MAX_DEPTH:
        raise ValueError(
            f"An expression is more than {_MAX_DEPTH} operations deep. Repeat work with Family.loop, or "
            "as steps."
        )
    varies = OPCODES[op].varies
    made = object.__new__(Expr)
    made._op = op
    made._fields = fields
    made._operands = tuple(lifted)
    made._depth = depth + 1
    made._varies = (any_varies or not lifted) if varies is None else varies
    made._size = size or (_common_size(lifted[:1] if op == "discrete" else lifted) if has_arrays else 1)
    return made


def _common_size(operands: Sequence[Expr]) -> int:
    size = 1
    for operand in operands:
        if operand._size not in (1, size) and size != 1:
            raise ValueError(f"Arrays of {size} and {operand._size} entries cannot combine entry by entry.")
        size = max(size, operand._size)
    return size


def with_operands(value: Expr, operands: Sequence[Expr]) -> Expr:
    """The instruction of ``value`` on other ``operands``."""
    if all(map(operator.is_, operands, value._operands)):
        return value
    size = value._size if OPCODES[value._op].crosses else None
    return node(value._op, *operands, fields=value._fields, size=size)


def lift(value: Any) -> Expr:
    """``value`` as an expression, if it is one already or a real number."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Real):
        return node("constant", fields=(float(value),))
    # Freezing a tensor into a constant would silently cut it off from its gradient and its updates.
    raise TypeError(
        f"An Expr combines with numbers and other Exprs, not with {type(value).__name__}. "
        "Pass a tensor as a parameter of the process."
    )


def is_constant(value: Expr, number: float) -> bool:
    return value._op == "constant" and value._size == 1 and value._fields[0] == number


def evaluated_operands(value: Expr) -> Sequence[Expr]:
    """The operands that the value itself depends on. The others direct its derivatives."""
    return value.operands[:1] if OPCODES[value.op].is_marker else value.operands


def operands_first(roots: Iterable[Expr]) -> list[Expr]:
    """Every node under ``roots``, once, each after its operands. Any depth works."""
    ordered: list[Expr] = []
    seen: set[Expr] = set()
    # The nodes on the way down, and what is left to visit of the roots and of each one's operands.
    descent: list[Expr] = []
    unvisited = [iter(roots)]
    while unvisited:
        for value in unvisited[-1]:
            if value not in seen:
                seen.add(value)
                descent.append(value)
                unvisited.append(iter(value._operands))
                break
        else:
            unvisited.pop()
            if descent:
                ordered.append(descent.pop())
    return ordered


def rewrite(roots: list[Expr], replace: Callable[[Expr], Expr | None]) -> list[Expr]:
    """``roots`` with every node for which ``replace`` gives a value swapped for that value."""
    new: dict[Expr, Expr] = {}
    for value in operands_first(roots):
        replacement = replace(value)
        if replacement is None:
            replacement = with_operands(value, [new[operand] for operand in value._operands])
        new[value] = replacement
    return [new[root] for root in roots]


def _is_comparison(value: Expr) -> bool:
    """Whether ``value`` is a comparison, or several that ``&`` and ``|`` have joined."""
    while value._op == "where":
        _, if_true, if_false = value._operands
        if not (is_constant(if_false, 0.0) or is_constant(if_true, 1.0)):
            return False
        value = if_true if is_constant(if_false, 0.0) else if_false
    return value._op in ("lt", "le", "eq")


def _sigmoid(x: Expr) -> Expr:
    """1 / (1 + exp(-x)), in a form that neither overflows nor cancels."""
    is_negative = node("detach", x) < 0  # The two forms are one smooth function.
    small = is_negative.where(x, -x).exp()
    return is_negative.where(small, 1.0) / (1 + small)


def _multiply(left: Expr, right: Expr) -> Expr:
    if is_constant(left, 1.0):
        return right
    return left if is_constant(right, 1.0) else node("mul", left, right)


# Products fuse into sums here and nowhere else, so a program and the programs derived from it round alike.
def _add(left: Expr, right: Expr) -> Expr:
    for product, addend in ((right, left), (left, right)):
        if is_constant(addend, 0.0):
            return product
    for product, addend in ((right, left), (left, right)):
        if product._op == "mul" and product._varies:
            return node("fma", *product._operands, addend)
    return node("add", left, right)


def _subtract(left: Expr, right: Expr) -> Expr:
    return left if is_constant(right, 0.0) else node("sub", left, right)


def _describe(value: Expr, depth: int) -> str:
    if value._op == "constant":
        return repr(value._fields[0])
    if not value._operands:
        return value._op + "".join(f"[{field}]" for field in value._fields)
    inside = ", ".join(_describe(operand, depth - 1) for operand in value._operands) if depth else "..."
    return f"{value._op}({inside})"


_METHODS = "sqrt exp expm1 log log1p abs floor sin cos atan tanh pow clamp max min"
# The functions of torch and NumPy that take an Expr.
NAMED: dict[str, Any] = {name: getattr(Expr, name) for name in _METHODS.split()} | {
    name: function
    for names, function in {
        "add": Expr.__add__,
        "sub subtract": Expr.__sub__,
        "mul multiply": Expr.__mul__,
        "div divide true_divide": Expr.__truediv__,
        "neg negative": Expr.__neg__,
        "lt less": Expr.__lt__,
        "le less_equal": Expr.__le__,
        "gt greater": Expr.__gt__,
        "ge greater_equal": Expr.__ge__,
        "absolute": Expr.abs,
        "arctan": Expr.atan,
        "power": Expr.powf,
        "maximum clamp_min": Expr.max,
        "minimum clamp_max": Expr.min,
        "clip": Expr.clamp,
        "square": lambda x: x * x,
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / x.sqrt(),
        "relu": lambda x: (node("kink", x) <= 0).where(0.0, x),
        "sigmoid": _sigmoid,
        "where": lambda condition, a, b: node("where", condition, a, b),
        "zeros_like": lambda x: lift(0.0),
        "ones_like": lambda x: lift(1.0),
    }.items()
    for name in names.split()
}


def _apply_named(name: str, args: Any, kwargs: dict[str, Any]) -> Expr:
    if name not in NAMED:
        raise TypeError(f"{name}() cannot take an Expr. These can: {', '.join(sorted(NAMED))}.")
    return NAMED[name](lift(args[0]), *args[1:], **kwargs)
