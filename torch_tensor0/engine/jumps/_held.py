"""The states in which a path keeps its choice, from one section to the next.

A path makes offers at every step, and only one term is wanted in the end. So it may keep the few values that
the terms of a step are computed from, such as its states and its draws, and put off the work on them. That
spares their derivatives too.
"""

import math
from collections.abc import Collection, Iterator, Sequence

from torch_tensor0.engine.autodiff._tape import cost_of
from torch_tensor0.engine.ir._expr import Expr, lift, operands_first, rewrite
from torch_tensor0.engine.ir._marks import has_mark
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import state
from torch_tensor0.engine.jumps._candidates import NO_MOVE, Crossing, Term, either, either_of
from torch_tensor0.engine.jumps._choices import Choice

# To keep a value, with its slopes and its register, is worth about so many instructions.
_COST_OF_KEEPING = 6


class HeldChoice:
    """Keeps a choice in states that take these ``numbers``.

    Attributes:
        blanks: The value of each of those states before any offer.
    """

    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers
        self.blanks: dict[int, Expr] = {}
        self._whole = self._new_state(0.0)
        self._weight, self._section = self._new_state(math.nan), self._new_state(math.nan)
        self._crossing = Crossing(*(self._new_state(math.nan) for _ in Crossing._fields))
        self._terms: list[Term] = []  # For each section with offers: that of its choice, from the states.

    def before(self, section: str, lot: Expr) -> Choice:
        """The choice as ``section`` finds it."""
        held = [self._read(each, section) for each in (self._whole, self._weight, *self._crossing)]
        whole, weight, *crossing = held
        return Choice(whole, weight, Crossing(*crossing), NO_MOVE, lift(0.0), lot)

    def keep(self, section: str, choice: Choice) -> dict[int, Expr]:
        """The new values of the states, if ``section`` ends with ``choice``."""
        if not choice.offers:
            return {}
        term = list(choice.term)
        states = dict(zip(choice.crossing, self._crossing, strict=True))
        new = {held: value for value, held in states.items()}
        new |= {self._whole: choice.whole, self._weight: choice.weight}
        # A 1 keeps quotients and logarithms finite.
        sources = {value: self._new_state(1.0) for value in _values_to_keep(term, states)}
        for value, held in [*sources.items(), (lift(len(self._terms)), self._section)]:
            new[held] = either(choice.is_new, value, self._read(held, section))
        self._terms.append(Term(*rewrite(term, (states | sources).get)))
        return {held.fields[0]: value for held, value in new.items()}

    def final_term(self, choice: Choice) -> Term:
        """The term of ``choice``, in the section that gives the results, over its chance."""
        term, *others = self._terms or [Term(lift(0.0), lift(0.0))]
        for number, other in enumerate(others, start=1):
            term = either_of(self._section == number, other, term)
        if choice.offers:
            term = either_of(choice.is_new, choice.term, term)
        push = either(choice.whole > 0, term.push, lift(0.0))  # The blanks may give it any slope.
        return Term(term.gain * (choice.whole / choice.weight), push)

    def _new_state(self, blank: float) -> Expr:
        number = next(self._numbers)
        self.blanks[number] = lift(blank)
        return state(number)

    def _read(self, held: Expr, section: str) -> Expr:
        return self.blanks[held.fields[0]] if section == "start" else held


def _values_to_keep(roots: Sequence[Expr], given: Collection[Expr]) -> list[Expr]:
    """What a path should keep, to have ``roots`` later on. The values ``given`` are kept in any case."""
    reached, sources, spared = set(roots), [], 0
    for value in reversed(operands_first(roots)):
        if value not in reached or not value.varies or value in given:
            continue
        if _can_wait(value):
            reached.update(value.operands)
            spared += cost_of(value)
        else:
            sources.append(value)
    return sources if spared > _COST_OF_KEEPING * len(sources) else list(roots)


def _can_wait(value: Expr) -> bool:
    """Whether ``value`` is a formula in scalars. A jump or a kink must stay where its boundary is met."""
    opcode = OPCODES[value.op]
    if not value.operands or opcode.draws or opcode.reads_input or value.op in ("result", "standard"):
        return False
    is_marked = any(has_mark(value, mark) for mark in ("edge", "kink", "chance"))
    return not is_marked and not any(operand.varies and operand.size > 1 for operand in value.operands)
