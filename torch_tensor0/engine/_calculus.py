"""The derivative of each opcode, and which values depend on the inputs being differentiated."""

from collections.abc import Callable, Sequence

from torch_tensor0.engine._expr import Expr, Operand, lift, node, operands_first
from torch_tensor0.engine._program import Program

# A partial derivative is a linear map of one real, so forward and reverse mode share it.
Partial = Callable[[Expr], Expr]

# The operands that an opcode's value follows smoothly. Opcodes that are not listed follow all of theirs.
_SMOOTH_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("floor", "lt", "le", "eq", "detach"), ()),
    "where": (1, 2),
    "guard": (0,),
    "steer": (0, 1),
}

_REFUSALS = {
    "poisson": "it sets the mean of a Poisson draw, so a pathwise derivative would miss part of the answer",
    "opaque": "it steers a draw whose derivative of this order is not available",
    "gamma_slope": "it sets the shape of a gamma draw, which has first derivatives only",
}

_SLOPES: dict[str, Callable[..., Sequence[Operand]]] = {
    "add": lambda y, a, b: (1, 1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -(y * (1 / b))),
    "fma": lambda y, a, b, c: (b, a, 1),
    "sqrt": lambda y, a: ((y == 0).where(0, 0.5 / y),),
    "exp": lambda y, a: (y,),
    "expm1": lambda y, a: (y + 1,),
    "log": lambda y, a: (1 / a,),
    "log1p": lambda y, a: (1 / (1 + a),),
    "pow": lambda y, a, b: (
        ((a == 0) & (b < 1)).where(0, b * node("pow", a, b - 1)),
        (a == 0).where(0, y * a.ln()),
    ),
    "sin": lambda y, a: (a.cos(),),
    "cos": lambda y, a: (-a.sin(),),
    "atan": lambda y, a: (1 / (1 + a * a),),
    "tanh": lambda y, a: (1 - y * y,),
    "gamma": lambda y, a: (node("gamma_slope", a, y),),
    "steer": lambda y, value, x, slope: (1, node("opaque", slope)),
}

_MAPS: dict[str, Callable[..., Sequence[Partial]]] = {
    "sub": lambda a, b: (lambda d: d, lambda d: -d),
    "neg": lambda a: (lambda d: -d,),
    "abs": lambda a: (lambda d: (a < 0).where(-d, d),),
    "guard": lambda a, valid: (lambda d: node("guard", d, valid),),
    "scale": lambda a, b: (lambda d: node("scale", d, b), lambda d: node("scale", a, d)),
    "where": lambda condition, a, b: _either(condition),
    "max": lambda a, b: _either(a < b)[::-1],
    "min": lambda a, b: _either(b < a)[::-1],
}

SELECTING = frozenset({"where", "max", "min"})


def _either(condition: Expr) -> tuple[Partial, Partial]:
    return lambda d: condition.where(d, 0), lambda d: condition.where(0, d)


def _smooth_operands(value: Expr) -> list[Expr]:
    return [value._operands[i] for i in _SMOOTH_OPERANDS.get(value._op, range(len(value._operands)))]


def partials(value: Expr, zero_wins: bool) -> list[tuple[Expr, Partial]]:
    """Each smooth operand of ``value`` with its partial derivative.

    With ``zero_wins``, a zero stays zero through an infinite or NaN slope. That costs a comparison, so it is
    for derivatives that may come from a branch not taken, and for those computed once.
    """

    def times(slope: Expr) -> Partial:
        return lambda d: node("scale", d, slope) if zero_wins and slope._op != "constant" else d * slope

    if value._op == "scale" and zero_wins:
        maps: Sequence[Partial] = [times(operand) for operand in reversed(value._operands)]
    elif value._op in _MAPS:
        maps = _MAPS[value._op](*value._operands)
    else:
        maps = [times(lift(slope)) for slope in _SLOPES[value._op](value, *value._operands)]
    return list(zip(_smooth_operands(value), maps, strict=True))


class Activity:
    """The values and states of ``program`` that move with the inputs numbered in ``wrt``."""

    def __init__(self, program: Program, wrt: Sequence[int]) -> None:
        values = operands_first(program.roots())
        # Each value maps to the set of inputs that it follows, one bit an input.
        self._sources = dict.fromkeys(values, 0)
        state_sources = dict.fromkeys(program.initial, 0)
        while True:
            for value in values:
                self._sources[value] = self._find_sources(value, wrt, state_sources)
            reached = {
                number: self._sources[start] | self._sources[program.updated.get(number, start)]
                for number, start in program.initial.items()
            }
            if reached == state_sources:
                break
            state_sources = reached
        self.states = [number for number, sources in state_sources.items() if sources]
        for value in values:
            if value._op in _REFUSALS and self._sources[value]:
                self._refuse(program, value)

    def __contains__(self, value: Expr) -> bool:
        return bool(self._sources[value])

    def _find_sources(self, value: Expr, wrt: Sequence[int], state_sources: dict[int, int]) -> int:
        if value._op in ("param", "load"):
            return 1 << value._fields[0] if value._fields[0] in wrt else 0
        if value._op == "get":
            return state_sources[value._fields[0]]
        sources = 0
        for operand in _smooth_operands(value):
            sources |= self._sources[operand]
        return sources

    def _refuse(self, program: Program, value: Expr) -> None:
        names = [port.name for index, port in enumerate(program.inputs) if self._sources[value] >> index & 1]
        raise NotImplementedError(
            f"Cannot differentiate with respect to {', '.join(names)}: {_REFUSALS[value._op]}. "
            "Detach it, or choose a scheme without that draw, such as scheme='euler'."
        )
