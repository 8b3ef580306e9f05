"""Carries cotangents through the values of one section, from its results to its leaves.

The cotangent of a branch is 0 where that is not taken, and the slopes there may be NaN. So it travels as a
term and the *gates* under which the term counts, and the gates are applied only where it meets another. Its
arithmetic then needs no test for 0, and an executor can skip it along with its branch.
"""

from collections.abc import Container, Iterable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from torch_tensor0.engine.autodiff._calculus import choice_of, partials, smooth_operands
from torch_tensor0.engine.autodiff._linear import Cotangent, pull_across
from torch_tensor0.engine.autodiff._tangent import push_through_loop
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.engine.ir._opcodes import OPCODES

# Each condition, with whether it has to hold or to fail.
_Gates: TypeAlias = dict[Expr, bool]
_LoopSlopes: TypeAlias = list[tuple[Expr, dict[int, Expr]]]
# A long chain of choices applies its gates whenever it has this many, so that their number stays small.
_MOST_GATES = 4


class _Term(NamedTuple):
    amount: Expr
    gates: _Gates
    may_be_void: bool  # Even inside its gates, it may be the exact 0 of a branch not taken.

    def without(self, conditions: Container[Expr]) -> "_Term":
        return self._replace(gates={c: side for c, side in self.gates.items() if c not in conditions})


def _ungated(terms: Sequence[_Term]) -> _Term:
    """The sum of ``terms``, with all their gates applied."""
    parts = [term for term in terms if not term.gates]
    waiting = [term for term in terms if term.gates]
    while waiting:
        condition = next(iter(waiting[0].gates))
        if_true, if_false = (
            _ungated([term.without({condition}) for term in waiting if term.gates.get(condition) is side])
            for side in (True, False)
        )
        chosen = node("where", condition, if_true.amount, if_false.amount)
        parts.append(_Term(chosen, {}, if_true.may_be_void or if_false.may_be_void))
        waiting = [term for term in waiting if condition not in term.gates]
    amount = reduce(Expr.__add__, [part.amount for part in parts]) if parts else lift(0.0)
    return _Term(amount, {}, all(part.may_be_void for part in parts))


def _merged(terms: Sequence[_Term]) -> _Term:
    """The sum of ``terms``, which keeps the gates that all of them have."""
    shared = {c: side for c, side in terms[0].gates.items() if all(t.gates.get(c) is side for t in terms)}
    if len(shared) >= _MOST_GATES:
        # The gate of a date stays, so that the work behind it is still skipped on the other dates.
        dates = [condition for condition, side in shared.items() if side and _is_date(condition)]
        return _ungated(terms)._replace(gates=dict.fromkeys(dates[-1:], True))
    return _ungated([term.without(shared) for term in terms])._replace(gates=shared)


def _is_date(condition: Expr) -> bool:
    """Whether only the point decides ``condition``. The search ends at the first value of a path."""
    pending, seen = [condition], set()
    while pending:
        value = pending.pop()
        if value.varies and value not in seen:
            if not value.operands and value.op not in ("index", "column"):
                return False
            seen.add(value)
            pending += value.operands
    return True


def _is_scalar_work(value: Expr) -> bool:
    return value.size == 1 and not OPCODES[value.op].crosses


class PullBack:
    """Sweeps through the values that are ``active``. Along a path, an invariant counts as a leaf."""

    def __init__(self, active: Container[Expr], per_path: bool) -> None:
        self._active, self._per_path = active, per_path
        self._loops: dict[Expr, _LoopSlopes] = {}

    def __call__(self, seeds: Iterable[tuple[Expr, Expr]]) -> dict[Expr, Cotangent]:
        """The cotangent of each leaf, from ``seeds``, which pair values with their cotangents."""
        seeds = [(value, cotangent) for value, cotangent in seeds if value in self._active]
        self._terms: dict[Expr, list[_Term]] = {}  # What scalars give.
        self._wholes: dict[Expr, Cotangent] = {}  # What arrays give, which has no gates.
        self._voided: set[Expr] = set()  # The values whose share of the second may be void.
        for value, cotangent in seeds:
            self._give(value, value, _Term(cotangent, {}, False))
        leaves = {}
        for value in reversed(operands_first(value for value, _ in seeds)):
            if value not in self._terms and value not in self._wholes:
                continue
            if not value.operands or value.op == "lookup" or (self._per_path and not value.varies):
                leaves[value] = self._with_gates_applied(value)
            elif _is_scalar_work(value) and value not in self._wholes:
                self._pass_on(value, _merged(self._terms[value]))
            else:
                whole = self._with_gates_applied(value).whole()
                self._pass_on(value, _Term(whole, {}, value in self._voided))
        return leaves

    def _whole_of(self, value: Expr, may_be_void: bool) -> Cotangent:
        if may_be_void:
            self._voided.add(value)
        return self._wholes.setdefault(value, Cotangent(value.size))

    def _with_gates_applied(self, value: Expr) -> Cotangent:
        if value in self._terms:
            term = _ungated(self._terms[value])
            self._whole_of(value, term.may_be_void).add(term.amount, 1)
        return self._wholes[value]

    def _give(self, giver: Expr, operand: Expr, term: _Term) -> None:
        if operand not in self._active:
            return
        if _is_scalar_work(giver):
            self._terms.setdefault(operand, []).append(term)
        else:
            self._whole_of(operand, term.may_be_void).add(term.amount, giver.size)

    def _pass_on(self, value: Expr, term: _Term) -> None:
        cotangent, gates, may_be_void = term
        opcode = OPCODES[value.op]
        if value.op == "result":
            (loop,), (position,) = value.operands, value.fields
            for operand, slopes in self._loop_slopes(loop):
                if position in slopes:
                    self._give(value, operand, _Term(node("scale", cotangent, slopes[position]), gates, True))
        elif value.op == "slice":
            self._whole_of(value.operands[0], may_be_void).pieces.append((value.fields[0], cotangent))
        elif opcode.crosses:
            for position, operand in enumerate(smooth_operands(value)):
                if operand in self._active:
                    self._whole_of(operand, may_be_void).add_crossed(pull_across(value, position, cotangent))
        elif opcode.selects and value.size == 1:
            condition, *sides = choice_of(value)
            for operand, side in zip(sides, (True, False), strict=True):
                if gates.get(condition, side) is side:
                    self._give(value, operand, term._replace(gates=gates | {condition: side}))
        else:
            for operand, apply in partials(value, zero_wins=may_be_void or not self._per_path):
                if operand in self._active:
                    self._give(value, operand, _Term(apply(cotangent), gates, may_be_void or opcode.selects))

    def _loop_slopes(self, loop: Expr) -> _LoopSlopes:
        """Each active operand with the slopes of the results in it. Forward mode needs no tape for them."""
        if loop not in self._loops:
            moving = [position for position, operand in enumerate(loop.operands) if operand in self._active]
            slopes = push_through_loop(loop, [{position: lift(1.0)} for position in moving])
            self._loops[loop] = [(loop.operands[i], found) for i, found in zip(moving, slopes, strict=True)]
        return self._loops[loop]
