"""Derivatives that a path carries with it, so that a program with an end needs no tape and no way back.

A state keeps its slope in each invariant that its own steps read, such as ``kappa * h``. Those are few, and a
step needs them as they are. They are folded into the parameters once, at the end. The slopes of a step come
from one sweep for each state, so a further invariant costs a state about one multiplication and addition.
"""

from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import TypeAlias

from torch_tensor0.engine.autodiff._calculus import Activity, choice_of
from torch_tensor0.engine.autodiff._pull_back import PullBack
from torch_tensor0.engine.autodiff._tape import work_for
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program, state

# The slopes of one value, by the invariant that each is taken in.
Slopes: TypeAlias = dict[Expr, Expr]

# More slopes than this would not stay in a GPU's registers, and more states would take long to sweep.
_MOST_SLOPES, _MOST_STATES = 112, 64
# The way back draws again, and writes and reads a tape. It costs about this many steps, with the way out.
_ADJOINT_STEPS = 4.5


class _Unsuited(Exception):
    """The program has arrays or tables to differentiate, or too many slopes."""


class Carried:
    """The states that carry the slopes of the states of ``program``.

    Attributes:
        slopes: For each state that has any, the new states that hold its slopes.
        initial, updated, noted: The values of all states, old and new.
    """

    def __init__(self, program: Program, active: Activity) -> None:
        self._active = active
        self._along_a_path, self._in_setup = PullBack(active, True), PullBack(active, False)
        self._local_slopes = cache(self._swept)
        self.slopes: dict[int, Slopes] = {number: {} for number in active.useful_states()}
        self._first_state = max(program.initial, default=-1) + 1
        self._count = 0
        sections = (program.initial, program.updated, program.noted)
        # The model comes first, since what a note keeps of it depends on all of its slopes.
        self._spread(sections[:2])
        found = self._spread(sections)
        self.initial, self.updated, self.noted = (
            {**values, **slopes} for values, slopes in zip(sections, found, strict=True)
        )

    def _spread(self, sections: Sequence[Mapping[int, Expr]]) -> list[dict[int, Expr]]:
        """Pass slopes from each state to those that read it until none is new, and give their values."""
        while True:
            known = self._count
            self._of = cache(self._slopes_of)
            found = [self._all_slopes(values) for values in sections]
            if known == self._count:
                return found

    def _all_slopes(self, values: Mapping[int, Expr]) -> dict[int, Expr]:
        """What the states of the slopes become, when the others become ``values``."""
        found: dict[int, Expr] = {}
        for number, own in self.slopes.items():
            if number not in values:
                continue
            new = self._of(values[number])
            for invariant in new:
                if invariant not in own:
                    own[invariant] = self._new_state()
            found |= {held.fields[0]: new.get(invariant, lift(0.0)) for invariant, held in own.items()}
        return found

    def _new_state(self) -> Expr:
        self._count += 1
        if self._count > _MOST_SLOPES:
            raise _Unsuited
        return state(self._first_state + self._count - 1)

    def _slopes_of(self, value: Expr) -> Slopes:
        if value not in self._active:
            return {}
        if value.varies and value.size == 1 and OPCODES[value.op].selects:
            condition, *sides = choice_of(value)
            sides = list(map(unmarked, sides))
            if any(side.op == "get" for side in sides):
                return self._chosen(condition, sides)
        terms = [
            (invariant, factor, slope)
            for leaf, factor in self._local_slopes(value, True).items()
            for invariant, slope in (
                self.slopes[leaf.fields[0]] if leaf.varies else {leaf: lift(1.0)}
            ).items()
        ]
        return _added(terms)

    def _chosen(self, condition: Expr, sides: list[Expr]) -> Slopes:
        """The slopes of a state that keeps its value or takes a new one. They do the same."""
        is_rare = condition.op == "eq" and all(
            leaf.op == "column" for leaf in operands_first([condition]) if leaf.varies and not leaf.operands
        )
        if_true, if_false = (
            self._folded(self._of(side)) if is_rare and side.op != "get" else self._of(side) for side in sides
        )
        return {
            invariant: node("where", condition, if_true.get(invariant, 0.0), if_false.get(invariant, 0.0))
            for invariant in if_true | if_false
        }

    def _folded(self, slopes: Slopes) -> Slopes:
        """``slopes`` in the parameters themselves, if that makes them fewer."""
        try:
            terms = [
                (parameter, factor, slope)
                for invariant, slope in slopes.items()
                for parameter, factor in self._local_slopes(invariant, False).items()
            ]
        except _Unsuited:
            return slopes
        return min(slopes, _added(terms), key=len)

    def _swept(self, value: Expr, per_path: bool) -> dict[Expr, Expr]:
        """The slope of ``value`` in each of its leaves."""
        leaves = (self._along_a_path if per_path else self._in_setup)([(value, lift(1.0))])
        if any(x.size > 1 or x.op in ("load", "lookup") for x in (value, *leaves)):
            raise _Unsuited
        return {leaf: cotangent.whole() for leaf, cotangent in leaves.items()}


def _added(terms: list[tuple[Expr, Expr, Expr]]) -> Slopes:
    """For each invariant, the sum of the products of the pairs that are listed with it."""
    products: dict[Expr, list[Expr]] = {}
    # A term that needs no product comes first, so that each of the others is one fused instruction.
    for invariant, *pair in sorted(terms, key=lambda term: not any(is_constant(x, 1.0) for x in term[1:])):
        products.setdefault(invariant, []).append(pair[0] * pair[1])
    return {invariant: reduce(Expr.__add__, own) for invariant, own in products.items()}


def carried(program: Program, active: Activity, sweeps: int = 1) -> Carried | None:
    """The slopes of a ``program`` with an end, or None if so many ``sweeps`` back cost less."""
    if not program.has_end or len(active.useful_states()) > _MOST_STATES:
        return None
    try:
        found = Carried(program, active)
    except _Unsuited:
        return None
    plain, with_slopes = (work_for(list(each.updated.values())) for each in (program, found))
    return found if with_slopes <= _ADJOINT_STEPS * sweeps * plain else None
