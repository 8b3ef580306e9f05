"""Tracing: a few lines of Python over symbolic values become a program."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple, TypeVar

from torch_tensor0.engine.ir._arrays import Entries, join, part, spread, total
from torch_tensor0.engine.ir._compensation import is_small_change
from torch_tensor0.engine.ir._expr import Expr, Operand, lift, node, operands_first, rewrite
from torch_tensor0.engine.ir._loop import DRAWING, local, make_loop
from torch_tensor0.engine.ir._marks import marked
from torch_tensor0.engine.ir._program import Port, Program, check_length, parse, state
from torch_tensor0.engine.ir._rewrites import after_step
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.ops._library import native

Outputs = Mapping[str, Expr | float | Sequence[Expr | float]]
Declared = TypeVar("Declared")


class _Copies(NamedTuple):
    """Independent copies of a declaration, each of which takes ``stride`` sites, from site ``first`` on."""

    entries: int
    first: int
    stride: int


# How a normal weighs the increments of a Brownian motion: evenly, or as it does at a few places in the step.
Weight = Expr | tuple[Expr, ...]


class Driven(NamedTuple):
    """A ``normal`` of a step, as a sum of integrals of the model's Brownian motions against ``weights``.

    A motion is known by its name, or by the normal that brings it in.
    """

    normal: Expr
    weights: Mapping[Expr | str, Weight]
    when_correlated: Mapping[Expr, Expr] = {}  # What the step replaces, if other noise follows the normal.
    array: Expr | None = None  # The draw of which the normal is an entry.


class Family:
    """The states and draws of a model, collected while its declaration runs.

    A declaration, such as the function given to ``Recursion``, receives one as its first argument. It runs
    once, on :class:`Expr` values, and describes one step. Every draw is independent of the others, and is
    made afresh at each step that uses it.

    Example:
        >>> from torch_tensor0.processes import Recursion
        >>> def autoregression(family, t, phi):
        ...     x = family.state(0.0)
        ...     family.advance(x, phi * x + family.normal())
        ...     return x
        >>> Recursion(autoregression, 50, params={"phi": 0.9}, seed=1).sample_par(8).shape
        torch.Size([8, 50])
    """

    def __init__(self, *, is_scored: bool = False, marks_variances: bool = False) -> None:
        """With ``is_scored``, discrete draws record the likelihood ratios that ``expectation`` uses.

        With ``marks_variances``, a QE step marks its two laws, for comparisons with its variance.
        """
        self._initial: dict[int, Expr] = {}
        self._updated: dict[int, Expr] = {}
        self._sites = 0
        self._draws: list[Expr] = []
        self._steps_first = False
        self._counts_steps = False
        self._grid: tuple[Expr, Expr, Expr] | None = None  # If uneven: a step, the time, the horizon.
        self._is_scored = is_scored
        self._scores: list[Expr] = []
        self._marks_variances = marks_variances
        self._variances: set[Expr] = set()
        self._loop_depth = 0
        self._copies: _Copies | None = None
        self._driven: list[Driven] | None = None

    @property
    def index(self) -> Expr:
        """The number of the grid point; within a step, of the point that the step leaves."""
        self._counts_steps = True
        return node("index")

    @property
    def steps(self) -> Expr:
        """The number of steps of the grid, ``n - 1``."""
        self._counts_steps = True
        return node("steps")

    def step_size(self, horizon: Expr) -> Expr:
        """The length of a step of the grid over ``horizon``."""
        return self._stretched(0, horizon) if self._grid else horizon / node("steps").max(1)

    def time(self, horizon: Expr) -> Expr:
        """The time of the grid point, on a grid over ``horizon``. Within a step, the time at its start."""
        return self._stretched(1, horizon) if self._grid else node("index") * self.step_size(horizon)

    def step_before_the_first_point(self) -> None:
        """Take one step before point 0, for a series that starts with a draw. In it ``index`` is -1."""
        self._steps_first = True

    def state(self, initial: Operand) -> Expr:
        """A new state that starts at ``initial``. It keeps its value from step to step unless advanced."""
        number = len(self._initial)
        self._initial[number] = lift(initial)
        return state(number, self._initial[number].size)

    def advance(self, current: Expr, updated: Operand, *, change: Expr | float | None = None) -> None:
        """Give ``current``, a state, its value after a step. All states change at once.

        On a long grid in float32, a state that is added to or multiplied keeps its rounding error, so that it
        does not drift. For a step of another form, give ``change``: ``updated - current``, with the same
        derivatives, written so that it does not cancel. It serves only on such a grid, and only where it is
        less than half of the state, so the state has the sign of ``updated`` and reaches 0 when that does.
        """
        if not isinstance(current, Expr) or current.op != "get" or current.fields[0] in self._updated:
            raise ValueError(f"advance takes each state once, but got {current!r}.")
        if change is not None:
            as_increment = is_small_change(current, lift(change)).where(current + change, updated)
            updated = node("forms", updated, as_increment)
        self._updated[current.fields[0]] = spread(updated, current.size)

    def advance_all(self, states: Sequence[Expr], updated: Sequence[Operand]) -> None:
        """Give each of ``states`` its entry of ``updated`` as its value after a step."""
        for current, value in zip(states, updated, strict=True):
            self.advance(current, value)

    def holding(self, latest: Operand) -> Expr:
        """A new state that starts at 0, and then holds the value that ``latest`` had in the last step."""
        current = self.state(spread(0.0, lift(latest).size))
        self.advance(current, latest)
        return current

    def running_sum(self, change: Operand) -> Expr:
        """A new state that starts at 0, and grows by ``change`` at each step."""
        current = self.state(spread(0.0, lift(change).size))
        self.advance(current, current + change)
        return current

    def lag_buffer(self, pending: Expr | Sequence[Operand]) -> "LagBuffer":
        """A delay line, in which ``pending[k]`` falls due at step k.

        Read ``due`` from the result, and add to later steps with its ``post(amounts)``.
        """
        return LagBuffer(self, None if (amounts := _as_array(pending)) is None else self.state(amounts))

    def loop(self, initial: Sequence[Operand], turn: Callable[..., Sequence[Operand]]) -> list[Expr]:
        """Replace values by ``turn(*values)`` while the first is above 0, and give the others.

        Each turn draws afresh. The results are NaN if ``MAX_TURNS`` were not enough. Derivatives hold the
        number of turns fixed, so mark with :func:`discrete` whatever makes the results jump by changing it.
        """
        carried, earlier = [local() for _ in initial], len(self._draws)
        self._loop_depth += 1
        updated = [lift(value) for value in turn(*carried)]
        self._loop_depth -= 1
        going, *results = make_loop(list(map(lift, initial)), carried, updated, set(self._draws[earlier:]))
        self._draws.append(going.operands[0])
        return [node("guard", result, going <= 0) for result in results]

    def sums(self, count: Expr, terms: Callable[[], Sequence[Expr]], width: int = 1) -> list[Expr]:
        """The sums of ``count`` independent draws of ``terms()``, which gives ``width`` values each time."""
        return self.loop(
            [(count <= native.MAX_TURNS).where(count, math.nan), *[0.0] * width],
            lambda left, *sums: [left - 1, *(sum + term for sum, term in zip(sums, terms(), strict=True))],
        )

    def uniform(self) -> Expr:
        """A draw from the uniform law between 0 and 1."""
        return self._draw("uniform")

    def normal(self) -> Expr:
        """A draw from the normal law with mean 0 and variance 1."""
        return self._draw("normal")

    def exponential(self) -> Expr:
        """A draw from the exponential law with mean 1."""
        return self._draw("exponential")

    def gamma(self, shape: Operand) -> Expr:
        """A draw from the gamma law with this ``shape`` and scale 1. It is 0 at shape 0."""
        return self._draw("gamma", shape)

    def poisson(self, mean: Operand) -> Expr:
        """A draw from the Poisson law with this ``mean``.

        Only ``expectation`` has a derivative in what ``mean`` depends on, and not inside a loop.
        """
        if not self._is_scored or self._loop_depth or self._steps_first:
            return unscored_poisson(self, mean)
        fixed = node("detach", mean)
        count = unscored_poisson(self, fixed)
        # At a mean of 0 no path has an event to weigh, so one is tried on a twin of the path instead.
        is_zero = node("detach", mean) == 0
        add_score(self, count * log_ratio((count > 0).where(mean, 1.0)) - is_zero.where(0.0, mean - fixed))
        return count + (node("chance", mean) < 0)

    def _stretched(self, part: int, horizon: Expr) -> Expr:
        """A ``part`` of the uneven grid, scaled to ``horizon``."""
        assert self._grid
        return self._grid[part] if horizon is self._grid[2] else self._grid[part] * (horizon / self._grid[2])

    def _draw(self, op: str, *operands: Operand, size: int = 1) -> Expr:
        copies, site = self._copies, self._sites
        is_strided = copies and copies.stride > 1
        fields = (site, copies.stride, site - copies.first) if copies and is_strided else (site,)
        self._draws.append(node(op, *operands, fields=fields, size=copies.entries if copies else size))
        self._sites += size
        return self._draws[-1]

    def _start(self) -> dict[int, Expr]:
        """The value of each state at point 0."""
        if not self._steps_first:
            return self._initial

        def at_start(value: Expr) -> Expr | None:
            if value.op in DRAWING:
                if value.operands:
                    raise ValueError(f"The step before the first point cannot hold a {value.op}.")
                return node(value.op, fields=(self._sites + value.fields[0],), size=value.size)
            if value.op == "get":
                return self._initial[value.fields[0]]
            return lift(-1.0) if value.op == "index" else None

        moved = rewrite(list(self._updated.values()), at_start)
        return self._initial | dict(zip(self._updated, moved, strict=True))


def normals(family: Family, size: int) -> Expr:
    """An array of the draws that ``size`` calls of ``family.normal()`` would give."""
    return family._draw("normal", size=size)


def side_by_side(family: Family, count: int, declare: Callable[[Family], Declared]) -> Declared:
    """What ``count`` calls of ``declare(family)`` would give, as arrays with an entry for each call.

    ``declare`` runs on arrays of parameters. It may draw normals, uniforms and exponentials in its step.
    """
    alone = Family()
    declare(alone)
    first, stride = family._sites, alone._sites
    family._copies = _Copies(count, first, stride) if count > 1 else None
    declared = declare(family)
    family._copies, family._sites = None, first + count * stride
    return declared


def with_marks(family: Family, results: Sequence[Expr], given: Sequence[Expr]) -> list[Expr]:
    """Mark the jumps and kinks that a user declared on the values ``given``, and give the ``results``."""
    initial, updated = family._initial, family._updated
    roots = [*initial.values(), *updated.values(), *family._scores, *results]
    check_length(roots)
    found = iter(marked(roots, set(operands_first(given))))
    family._initial, family._updated = ({number: next(found) for number in own} for own in (initial, updated))
    family._scores = [next(found) for _ in family._scores]
    return list(found)


@contextmanager
def tracking_drivers(family: Family) -> Iterator[list[Driven]]:
    """Give the list to which the declarations inside add how their normals follow Brownian motions."""
    family._driven = []
    yield family._driven
    family._driven = None


def tracks_drivers(family: Family) -> bool:
    """Whether ``add_driven`` may be called."""
    return family._driven is not None


def add_driven(family: Family, driven: Driven) -> None:
    """Record how a normal follows the model's Brownian motions."""
    assert family._driven is not None
    family._driven.append(driven)


def starts_of(family: Family) -> list[Expr]:
    """The initial values of the states so far."""
    return list(family._initial.values())


def steps_first(family: Family) -> bool:
    """Whether a step comes before point 0."""
    return family._steps_first


def stepped(family: Family, values: Sequence[Expr]) -> list[Expr]:
    """What observed ``values`` are at the point that the step reaches, by the updates so far."""
    return after_step(Program((), (), family._initial, family._updated, ()), values)


def rewrite_steps(family: Family, replacements: Mapping[Expr, Expr]) -> None:
    """Make these ``replacements`` in the updates and the scores so far."""
    found = iter(rewrite([*family._updated.values(), *family._scores], replacements.get))
    family._updated = {number: next(found) for number in family._updated}
    family._scores = list(found)


def is_scored(family: Family) -> bool:
    """Whether discrete draws get their derivatives from a likelihood ratio, as ``expectation`` asks."""
    return family._is_scored


def add_variance(family: Family, current: Expr) -> bool:
    """Record that the state ``current`` takes QE steps. Give whether to mark their two laws."""
    family._variances.add(current)
    return family._marks_variances


def variance_states(family: Family) -> set[int]:
    """The numbers of the states that take QE steps."""
    return {current.fields[0] for current in family._variances}


def log_ratio(chance: Expr) -> Expr:
    """A likelihood ratio term: it is 0, and has the derivatives of ln(chance)."""
    return (chance / node("detach", chance)).ln()


def add_score(family: Family, term: Expr) -> None:
    """Record ``term``, which is 0 and has the derivatives of the log chance of a step's discrete draws."""
    family._scores.append(term)


def log_weight_of(family: Family) -> Expr | None:
    """A new state that sums the scores along a path, or None if nothing was scored. Call it once."""
    return family.running_sum(sum(family._scores, lift(0.0))) if family._scores else None


def unscored_poisson(family: Family, mean: Operand) -> Expr:
    """A Poisson count that adds no score. It shares its site with the uniform that it inverts."""
    quantile = family.uniform()
    family._sites -= 1
    return family._draw("poisson", mean, quantile)


def counts_steps(family: Family) -> bool:
    """Whether the declaration has read ``index`` or ``steps``, and so needs an even grid."""
    return family._counts_steps


def use_uneven_grid(family: Family, origin: Expr, step: Expr, reached: Expr, horizon: Expr) -> None:
    """Have ``step_size`` give ``step``, and ``time`` the ``origin`` or what the last step ``reached``."""
    time = family.state(origin)
    family.advance(time, reached)
    family._grid = step, time, horizon


def skip_sites(family: Family, count: int) -> None:
    """Leave the next ``count`` draws to another program that shares this one's noise."""
    family._sites += count


@contextmanager
def drawing_from_site(family: Family, site: int) -> Iterator[None]:
    """Number the draws inside from ``site`` on, so that they repeat those of another program."""
    own = family._sites
    family._sites = site
    yield
    family._sites = own


def _as_array(values: Expr | Sequence[Operand]) -> Expr | None:
    """``values`` as one array, or None if there are none."""
    if isinstance(values, Expr):
        return values
    return values.array if isinstance(values, Entries) else join(values) if len(values) else None


class LagBuffer(NamedTuple):
    """A delay line in a declaration. :meth:`Family.lag_buffer` makes one."""

    family: Family
    waiting: Expr | None
    # The steps from one lag to the next. The state has a row of lags for each, and the first is due now.
    period: int = 1

    @property
    def due(self) -> Expr:
        """The sum of what earlier steps posted to this one."""
        return lift(0.0) if self.waiting is None else part(self.waiting, 0)

    def post(self, amounts: Expr | Sequence[Operand], *more: Expr) -> None:
        """Add ``amounts[k]`` to what falls due ``k + 1`` steps from now, and ``more`` too. Call it once."""
        waiting, posted = self.waiting, _as_array(amounts)
        lags = 0 if waiting is None else waiting.size // self.period
        if (count := 0 if posted is None else posted.size) != lags:
            raise ValueError(f"post takes an amount for each of the {lags} lags, but got {count}.")
        if waiting is None or posted is None:
            return
        later = join([part(waiting, 1, lags - 1), 0.0]) if lags > 1 else lift(0.0)
        other_rows = [part(waiting, lags, waiting.size - lags)] if self.period > 1 else []
        self.family.advance(waiting, join([*other_rows, sum(more, later + posted)]))


def discrete(value: Operand, *deciding: Expr) -> Expr:
    """Mark ``value`` as one that jumps, so that a derivative is refused and not silently partial.

    Args:
        value: A result of a count or a choice.
        *deciding: The expressions whose movement makes it jump. The default is ``value`` itself.

    Returns:
        ``value``. A derivative in any parameter that ``deciding`` follow raises NotImplementedError.

    Example:
        >>> import torch
        >>> from torch_tensor0 import discrete
        >>> from torch_tensor0.processes import Recursion
        >>> def heads(family, t, p):
        ...     return family.running_sum(discrete(family.uniform() < p, p))
        >>> p = torch.tensor(0.5, requires_grad=True)
        >>> Recursion(heads, 10, params={"p": p}, seed=1).sample().sum().backward()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        NotImplementedError: Cannot differentiate with respect to p: it decides a count or a choice, ...
    """
    return node("discrete", value, sum(deciding, lift(0.0)) if deciding else value)


def trace(declare: Callable[..., Outputs], inputs: Sequence[Port], domain: Sequence[Condition] = ()) -> str:
    """The text of :func:`trace_program`, validated."""
    text = trace_program(declare, inputs, domain).text
    parse(text)
    return text


def _throughout(holds: Expr) -> Expr:
    return holds if holds.size == 1 else total(~holds) == 0


def rows_in(result: Expr | float | Sequence[Operand]) -> Sequence[Operand]:
    """The scalars and arrays that make up a ``result`` of a declaration."""
    if isinstance(result, Entries):
        return [result.array]
    return result if isinstance(result, Sequence) else [result]


def trace_program(
    declare: Callable[..., Outputs],
    inputs: Sequence[Port],
    domain: Sequence[Condition],
    *,
    is_scored: bool = False,
    marks_variances: bool = False,
) -> Program:
    """The program of ``declare(family, **inputs)``.

    An input with a width arrives as ``Entries``. An output gets a width if it is an array, or a sequence of
    scalars and arrays. Outside ``domain``, every output and every gradient is NaN.
    """
    reads = {port.name: port.read(index) for index, port in enumerate(inputs)}
    checks = [
        _throughout(lift(condition.holds(*(reads[name] for name in condition.names)))) for condition in domain
    ]
    valid = reduce(Expr.__and__, checks) if checks else None

    def guarded(value: Operand) -> Expr:
        return lift(value) if valid is None else node("guard", value, valid)

    arguments: dict[str, Expr | Entries] = {}
    for port in inputs:
        read = guarded(reads[port.name]) if port.kind == "param" else reads[port.name]
        arguments[port.name] = Entries(read) if port.width else read
    family = Family(is_scored=is_scored, marks_variances=marks_variances)
    results = declare(family, **arguments)
    observed = tuple(tuple(map(guarded, rows_in(result))) for result in results.values())
    rows = [sum(value.size for value in values) for values in observed]
    outputs = tuple(
        Port("path", name, width if width > 1 or isinstance(result, Sequence) else 0)
        for (name, result), width in zip(results.items(), rows, strict=True)
    )
    return Program(tuple(inputs), outputs, family._start(), family._updated, observed)
