"""The derivative of each opcode, and which values depend on the inputs being differentiated."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch_tensor0.engine.ir._expr import Expr, Operand, is_constant, lift, node, operands_first
from torch_tensor0.engine.ir._loop import Body
from torch_tensor0.engine.ir._opcodes import MARKS, OPCODES
from torch_tensor0.engine.ir._program import Program

# A partial derivative is a linear map of one real, so forward and reverse mode share it.
Partial = Callable[[Expr], Expr]

_OTHER_SCHEME = "Detach it, or choose a scheme without that draw, such as scheme='euler'."
_MISSES = "so a pathwise derivative would miss part of the answer. Detach it."
_REFUSALS = {
    "poisson": f"it sets the mean of a Poisson draw, {_MISSES}",
    "discrete": f"it decides a count or a choice, {_MISSES}",
    "opaque": f"it steers a draw whose derivative of this order is not available. {_OTHER_SCHEME}",
    "gamma_slope": f"it sets the shape of a gamma draw, which has first derivatives only. {_OTHER_SCHEME}",
}
_TABLE_IN_LOOP = "it is a table that a loop reads, which has no derivative. Detach it."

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
    "steer": lambda y, value, x, slope: (1, _steering_slope(slope)),
}

_MAPS: dict[str, Callable[..., Sequence[Partial]]] = {
    "sub": lambda a, b: (lambda d: d, lambda d: -d),
    **dict.fromkeys(MARKS, lambda a: (lambda d: d,)),
    "neg": lambda a: (lambda d: -d,),
    "discrete": lambda a, x: (lambda d: d,),
    "abs": lambda a: (lambda d: (a < 0).where(-d, d),),
    "guard": lambda a, valid: (lambda d: node("guard", d, valid),),
    "scale": lambda a, b: (lambda d: node("scale", d, b), lambda d: node("scale", a, d)),
}


def _steering_slope(slope: Expr) -> Expr:
    """A derivative of the slope is refused, unless the slope is itself steered."""
    return slope if slope.op == "steer" or is_constant(slope, 1.0) else node("opaque", slope)


def choice_of(value: Expr) -> tuple[Expr, Expr, Expr]:
    """A condition, the operand whose slope ``value`` selects if that holds, and the other."""
    if value.op == "where":
        condition, if_true, if_false = value.operands
        return condition, if_true, if_false
    first, second = value.operands
    return first < second if value.op == "max" else second < first, second, first


def smooth_operands(value: Expr) -> list[Expr]:
    positions = OPCODES[value.op].smooth
    return list(value.operands) if positions is None else [value.operands[i] for i in positions]


def partials(value: Expr, zero_wins: bool) -> list[tuple[Expr, Partial]]:
    """Each smooth operand of ``value`` with its partial derivative.

    With ``zero_wins``, a zero stays zero through an infinite or NaN slope. That costs a comparison, so it is
    for derivatives that may come from a branch not taken, and for those computed once.
    """

    def times(slope: Expr) -> Partial:
        return lambda d: node("scale", d, slope) if zero_wins and slope.op != "constant" else d * slope

    if OPCODES[value.op].selects:
        condition, if_true, if_false = choice_of(value)
        return [
            (if_true, lambda d: node("where", condition, d, 0.0)),
            (if_false, lambda d: node("where", condition, 0.0, d)),
        ]
    if value.op == "scale" and zero_wins:
        maps: Sequence[Partial] = [times(operand) for operand in reversed(value.operands)]
    elif value.op in _MAPS:
        maps = _MAPS[value.op](*value.operands)
    else:
        maps = [times(lift(slope)) for slope in _SLOPES[value.op](value, *value.operands)]
    return list(zip(smooth_operands(value), maps, strict=True))


def following_inputs(program: Program, wrt: Sequence[int]) -> set[Expr]:
    """The values of ``program`` that move with the inputs numbered in ``wrt``, whether or not they may."""
    return Activity(program, wrt, may_refuse=False).values


def ports_that_move(program: Program, values: Sequence[Expr]) -> tuple[str, ...]:
    """The names of the inputs in which any of these ``values`` has a derivative."""
    ports = enumerate(program.inputs if values else ())
    return tuple(
        port.name for place, port in ports if not following_inputs(program, [place]).isdisjoint(values)
    )


class Activity:
    """The values and states of ``program`` that move with the inputs numbered in ``wrt``."""

    def __init__(self, program: Program, wrt: Sequence[int], may_refuse: bool = True) -> None:
        self._program = program
        self._followers: dict[Expr, list[Expr]] = defaultdict(list)
        values = self._link(program.roots())
        # Each value maps to the set of inputs that it follows, one bit an input.
        self._sources: dict[Expr, int] = defaultdict(int)
        pending = [value for value in values if OPCODES[value.op].reads_input and value.fields[0] in wrt]
        self._sources.update((value, 1 << value.fields[0]) for value in pending)
        while pending:
            value = pending.pop()
            for follower in self._followers[value]:
                if self._sources[value] & ~self._sources[follower]:
                    self._sources[follower] |= self._sources[value]
                    pending.append(follower)
        self.states = [
            number for number in program.initial if any(value in self for value in self._feeding(number))
        ]
        self.values = {value for value in values if value in self}
        if may_refuse:
            self._refuse_what_has_no_derivative(values)

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Expr) and bool(self._sources[value])

    def useful_states(self) -> list[int]:
        """The moving states whose derivatives reach an output."""
        seen: set[Expr] = set()
        useful: set[int] = set()
        pending = [store.value for store in self._program.stores()]
        while pending:
            value = pending.pop()
            if value in seen or value not in self:
                continue
            seen.add(value)
            if value.op == "get":
                useful.add(value.fields[0])
                pending += self._feeding(value.fields[0])
            pending += value.operands[0].operands if value.op == "result" else smooth_operands(value)
        return [number for number in self.states if number in useful]

    def _feeding(self, number: int) -> tuple[Expr, ...]:
        start = self._program.initial[number]
        return start, self._program.updated.get(number, start), self._program.noted.get(number, start)

    def _link(self, roots: Sequence[Expr]) -> list[Expr]:
        """Record who follows whom, and give every value, those inside loops too."""
        values = operands_first(roots)
        for value in list(values):
            links = [(operand, value) for operand in smooth_operands(value)]
            if value.op == "get":
                links = [(source, value) for source in self._feeding(value.fields[0])]
            elif value.op == "result":
                links = [(value.operands[0].fields[0].carried[value.fields[0]], value)]
            elif value.op == "loop":
                body: Body = value.fields[0]
                values += self._link(body.updated)
                links = [*zip(value.operands, body.locals, strict=True)]
                links += zip(body.updated, body.carried, strict=True)
            for source, follower in links:
                self._followers[source].append(follower)
        return values

    def _refuse_what_has_no_derivative(self, values: list[Expr]) -> None:
        found: dict[str, int] = defaultdict(int)
        for value in values:
            if value.op in _REFUSALS:
                steering = value.operands[1] if value.op == "discrete" else value
                found[_REFUSALS[value.op]] |= self._sources[steering]
            elif value.op == "loop":
                for inner in operands_first(value.fields[0].updated):
                    found[_TABLE_IN_LOOP] |= self._sources[inner] if inner.op == "lookup" else 0
        named, sentences = 0, []
        for reason in (*_REFUSALS.values(), _TABLE_IN_LOOP):
            sources, named = found[reason] & ~named, named | found[reason]
            if names := [
                port.name for index, port in enumerate(self._program.inputs) if sources >> index & 1
            ]:
                sentences.append(f"Cannot differentiate with respect to {', '.join(names)}: {reason}")
        if sentences:
            raise NotImplementedError(" ".join(sentences))
