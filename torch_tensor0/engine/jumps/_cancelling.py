"""Finds the operations behind some gaps in which noise may cancel. Only they need the origins of values."""

from collections.abc import Callable, Collection, Iterable, Sequence

from torch_tensor0.engine.ir._expr import Expr, operands_first
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._trails import DISCRETE

_OPPOSING = ("sub", "div")
# These cancel too if a weight or a power is negative, which a program does not show.
_COMBINING = ("add", "mul", "fma")


def is_drawn(value: Expr) -> bool:
    """Whether the random ``value`` is new noise."""
    return OPCODES[value.op].draws or value.op == "load"


def driven_steps(program: Program, random: Collection[Expr]) -> set[Expr]:
    """The new values of the states that take noise of their own, and do not just follow other states."""
    steps = set(program.updated.values())
    reached: set[Expr] = set()  # By a draw, and not through the new value of a state.
    for value in operands_first(program.updated.values()):
        if value in random and (
            is_drawn(value) or any(x in reached and x not in steps for x in value.operands)
        ):
            reached.add(value)
    return steps & reached


class Cancelling:
    """The operations of ``program`` that combine two noisy values on the way from the model to ``gaps``.

    That way starts at the new values of the ``driven`` states. Within those lies the model's own step.
    Sums and products count only if a step ``may_stall``, as they are too common to be followed without need.
    """

    def __init__(
        self,
        program: Program,
        dates: Dates,
        random: Collection[Expr],
        driven: Collection[Expr],
        gaps: Sequence[Expr],
        may_stall: bool,
    ) -> None:
        self._dates, self._random = dates, random
        self._ops = (*_OPPOSING, *_COMBINING) if may_stall else _OPPOSING
        # States that hold point 0, as for a performance x / x[0], have no noise that could cancel.
        has_fixed_start = dates.points[0] == 0 and not any(x in random for x in program.initial.values())
        self._quiet = {
            number for number in program.noted if has_fixed_start and not dates.last_change(number)
        }
        self._noisy: dict[Expr, bool] = {}
        on_the_way = _way_to(gaps, program, driven)
        self._of_model = set(operands_first(program.updated.values())) - on_the_way
        self._plain_sums = _plain_sums(program, random, on_the_way)
        self.has_any = any(value in self for value in on_the_way)

    def __contains__(self, value: Expr) -> bool:
        if value.op not in self._ops or self.is_of_model(value):
            return False
        operands = value.operands
        if value.op in _COMBINING:
            operands = tuple(x for x in operands if _state_of(x) not in self._plain_sums)
        return sum(map(self._is_noisy, operands)) > 1

    def opposes(self, gap: Expr) -> bool:
        """Whether ``gap`` holds a difference or a ratio of two noisy values, outside the model's step."""
        parts = _reached([gap], lambda value: [x for x in value.operands if x.op not in DISCRETE])
        return any(value.op in _OPPOSING and value in self for value in parts)

    def is_of_model(self, value: Expr) -> bool:
        """Whether ``value`` is part of a step, and not on the way to a gap."""
        return value in self._of_model

    def _is_noisy(self, root: Expr) -> bool:
        if root not in self._noisy:
            for value in operands_first([root]):
                if value not in self._noisy:
                    self._noisy[value] = self._has_noise(value)
        return self._noisy[root]

    def _has_noise(self, value: Expr) -> bool:
        op, operands = value.op, value.operands
        if op in DISCRETE:
            return False
        if op == "get":
            return value in self._random and value.fields[0] not in self._quiet
        if op != "where":
            return (is_drawn(value) and value in self._random) or any(self._noisy[x] for x in operands)
        condition, if_true, if_false = operands
        if if_false.op == "get" and not self._noisy[if_false]:
            on_dates = self._dates.by_column(condition)
            if on_dates is not None and not on_dates[1:].any():  # It is point 0, as a state is to hold it.
                return False
        return self._noisy[if_true] or self._noisy[if_false]


def _state_of(value: Expr) -> int | None:
    return value.fields[0] if value.op == "get" else None


def _plain_sums(program: Program, random: Collection[Expr], on_the_way: Collection[Expr]) -> set[int]:
    """The states that add up the same term on each date, as for an average. Such terms do not cancel."""

    def parts_of(root: Expr) -> set[Expr]:
        return _reached([root], lambda value: [x for x in value.operands if x in on_the_way])

    return {
        number
        for number, change in (*program.updated.items(), *program.noted.items())
        if change in on_the_way
        for value in parts_of(change)
        if value.op in ("add", "fma")
        and number in map(_state_of, value.operands[2:] or value.operands)
        and not any(part.varies and part not in random for part in parts_of(value))
    }


def _reached(roots: Iterable[Expr], sources: Callable[[Expr], Iterable[Expr]]) -> set[Expr]:
    """``roots``, their ``sources``, the sources of those, and so on."""
    found = set(roots)
    pending = list(found)
    while pending:
        new = set(sources(pending.pop())) - found
        found |= new
        pending += new
    return found


def _way_to(gaps: Sequence[Expr], program: Program, driven: Collection[Expr]) -> set[Expr]:
    """The values whose noise reaches ``gaps``, also through states, back to the ``driven`` ones."""
    sections = (program.initial, program.updated, program.noted)

    def sources(value: Expr) -> list[Expr]:
        held = [section[value.fields[0]] for section in sections if _state_of(value) in section]
        return [x for x in (*value.operands, *held) if x not in driven and x.op not in DISCRETE]

    return _reached(gaps, sources)
