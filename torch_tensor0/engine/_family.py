"""Tracing: a few lines of Python over symbolic values become a program."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from torch_tensor0.engine._domain import Condition
from torch_tensor0.engine._expr import Expr, Operand, lift, node
from torch_tensor0.engine._program import Port, Program, parse, state

Outputs = Mapping[str, Expr | float | Sequence[Expr | float]]


class Family:
    """The states and draws of a model, collected while its declaration runs.

    Every draw is independent of the others, and is made afresh at each step that uses it.
    """

    def __init__(self) -> None:
        self._initial: dict[int, Expr] = {}
        self._updated: dict[int, Expr] = {}
        self._sites = 0

    @property
    def index(self) -> Expr:
        """The number of the grid point; within a step, of the point that the step leaves."""
        return node("index")

    def step_size(self, horizon: Expr) -> Expr:
        """The spacing of an even grid over ``horizon``."""
        return horizon / node("steps").max(1)

    def time_to_the(self, power: Expr, horizon: Expr, ahead: int = 0) -> Expr:
        """A positive power of the time, ``ahead`` steps on."""
        steps = self.index + ahead
        value = (power * steps.max(1).ln() + power * self.step_size(horizon).ln()).exp()
        return value if ahead else (steps > 0) * value

    def state(self, initial: Operand) -> Expr:
        """A new state. It keeps its value from step to step unless it is advanced."""
        self._initial[len(self._initial)] = lift(initial)
        return state(len(self._initial) - 1)

    def advance(self, current: Expr, updated: Operand) -> None:
        """Give ``current``, a state, its value after a step. All states change at once."""
        if current._op != "get" or current._fields[0] in self._updated:
            raise ValueError(f"advance takes each state once, but got {current!r}.")
        self._updated[current._fields[0]] = lift(updated)

    def advance_all(self, states: Sequence[Expr], updated: Sequence[Operand]) -> None:
        for current, value in zip(states, updated, strict=True):
            self.advance(current, value)

    def holding(self, latest: Operand) -> Expr:
        """A state that starts at 0, and then holds what the last step computed."""
        current = self.state(0.0)
        self.advance(current, latest)
        return current

    def running_sum(self, change: Operand) -> Expr:
        current = self.state(0.0)
        self.advance(current, current + change)
        return current

    def uniform(self) -> Expr:
        return self._draw("uniform")

    def normal(self) -> Expr:
        return self._draw("normal")

    def exponential(self) -> Expr:
        return self._draw("exponential")

    def gamma(self, shape: Operand) -> Expr:
        """Gamma with unit scale; 0 at shape 0."""
        return self._draw("gamma", shape)

    def poisson(self, mean: Operand) -> Expr:
        """A count. Differentiating with respect to anything that ``mean`` depends on is an error."""
        return self._draw("poisson", mean)

    def poisson_gamma(self, shape: Expr, mean: Expr) -> Expr:
        """G = Gamma(shape + N) with N ~ Poisson(mean), with unbiased first derivatives in both.

        For k = shape + N, E f(Gamma(k + 1)) - E f(Gamma(k)) = E[f'(G) G / k]. So G / k stands in for
        dG/dmean, although G itself jumps as the mean moves.
        """
        total = shape + self.poisson(node("detach", mean))
        value = self.gamma(total)
        return node("steer", value, mean, value / total)

    def skip_sites(self, count: int) -> None:
        """Leave the next ``count`` draws to another program that shares this one's noise."""
        self._sites += count

    def _draw(self, op: str, *operands: Operand) -> Expr:
        self._sites += 1
        return node(op, *operands, fields=(self._sites - 1,))


def trace(declare: Callable[..., Outputs], inputs: Sequence[Port], domain: Sequence[Condition] = ()) -> str:
    """The program of ``declare(family, **inputs)``.

    An input with a width arrives as a list, and an output that is a list gets one. Outside ``domain``, every
    output and every gradient is NaN.
    """
    rows = {
        port.name: [port.read(index, row) for row in range(port.rows)] for index, port in enumerate(inputs)
    }
    checks = [
        condition.holds(*values)
        for condition in domain
        for values in zip(*(rows[name] for name in condition.names), strict=True)
    ]

    valid = reduce(Expr.__and__, checks) if checks else None

    def guarded(value: Operand) -> Expr:
        return lift(value) if valid is None else node("guard", value, valid)

    arguments = {}
    for port in inputs:
        values = [guarded(value) if port.kind == "param" else value for value in rows[port.name]]
        arguments[port.name] = values if port.width else values[0]
    family = Family()
    results = declare(family, **arguments)
    outputs = tuple(
        Port("path", name, len(value) if isinstance(value, Sequence) else 0)
        for name, value in results.items()
    )
    observed = tuple(
        tuple(map(guarded, value if isinstance(value, Sequence) else [value])) for value in results.values()
    )
    text = Program(tuple(inputs), outputs, family._initial, family._updated, observed).text
    parse(text)
    return text
