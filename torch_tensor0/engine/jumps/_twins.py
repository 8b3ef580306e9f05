"""Two twins of each path, which leave it at the boundary that it has chosen, one on either side.

They walk in step with the path and share its draws. Whenever it makes a new choice, they start again from its
own states. They have states of their own only for what the choice can change.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import positions, spread
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._marks import has_mark
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program, state
from torch_tensor0.engine.jumps._candidates import Crossing, Term, Watched
from torch_tensor0.engine.jumps._choices import Choice
from torch_tensor0.engine.jumps._edges import downstream, gates_under, sections_of
from torch_tensor0.engine.jumps._held import HeldChoice
from torch_tensor0.engine.jumps._offers import Offers
from torch_tensor0.engine.tracing._functions import detached

# Two gaps are one boundary if their sizes agree within so many margins.
MARGINS_IN_A_TIE = 4
_FIRST_SITE = (1 << 16) - 256
_SIDES = (True, False)
# Where a flag is forced, the branch that it guards may leave its domain. It then stays at the edge of that.
_DOMAIN_EDGES = {"sqrt": 0.0, "pow": 0.0, "log": 1e-30, "log1p": -1 + 1e-7}


class Results(NamedTuple):
    """What the program observes on the two twins, and the term that their difference belongs to."""

    holding: list[Expr]  # On the twin whose flag is set.
    failing: list[Expr]
    is_chosen: Expr  # Whether the path has had any offer.
    time: Expr  # That of its ``Crossing``.
    term: Term  # It is divided by the chance of its choice.


class Twinned:
    """The states and results of ``program``, with those of two twins beside each path.

    Attributes:
        initial, updated, noted: The values of all states.
        results: What the twins observe.
    """

    def __init__(
        self, program: Program, offers: Offers, watched: Sequence[Watched], sites: Iterator[int]
    ) -> None:
        self._program, self._offers = program, offers
        self._windows = {own.edge.flag: own.window for own in watched}
        self._only_chances = all(own.edge.is_chance for own in watched)
        self._sided = downstream(program, self._windows.__contains__)
        self._moved = downstream(program, offers.shifted.__contains__)
        self.initial, self.updated, self.noted = offers.densities.states()
        self._numbers = count(len(self.initial))
        self._sites = sites
        held = HeldChoice(self._numbers)
        self._twins = {number: self._twin_states(number) for number in program.initial}
        lots = {
            "start": self._lot(),
            "step": self._lot(),
            "observe": self._held_lot(),
            "end": self._held_lot(),
        }
        self.updated[lots["observe"].fields[0]] = self._lot()
        changes = {"start": self.initial, "step": self.updated, "observe": self.noted}
        for section, roots in sections_of(program).items():
            choice = offers.chosen(section, held.before(section, lots[section]))
            versions = self._versions(section, roots, choice)
            if section in changes:
                changes[section] |= self._new_states(section, choice, versions) | held.keep(section, choice)
            if section == ("end" if program.has_end else "observe"):
                values = [store.value for store in program.stores()]
                holding, failing = ([own[value] for value in values] for own in versions)
                self.results = Results(
                    holding, failing, choice.whole > 0, choice.crossing.time, held.final_term(choice)
                )
        self.initial = held.blanks | self.initial

    def _lot(self) -> Expr:
        return node("uniform", fields=(next(self._sites),))

    def _held_lot(self) -> Expr:
        """A draw for a section that cannot make its own."""
        number = next(self._numbers)
        self.initial[number] = self._lot()
        return state(number)

    def _twin_states(self, number: int) -> list[Expr] | None:
        """The state of each twin in place of the state ``number``. None if they have that of the path."""
        program = self._program
        values = [
            section[number]
            for section in (program.initial, program.updated, program.noted)
            if number in section
        ]
        size = values[0].size
        if not self._sided.isdisjoint(values):
            return [state(next(self._numbers), size) for _ in _SIDES]
        return None if self._moved.isdisjoint(values) else [state(next(self._numbers), size)] * 2

    def _restarted(self, section: str, number: int, twin: Expr, choice: Choice) -> Expr:
        return (
            node("where", choice.is_new, state(number, twin.size), twin)
            if self._offers.has_any(section)
            else twin
        )

    def _versions(self, section: str, roots: list[Expr], choice: Choice) -> list[dict[Expr, Expr]]:
        """Each value under ``roots``, on each of the twins."""
        gates = gates_under(roots)
        versions: list[dict[Expr, Expr]] = [{}, {}]
        for value in operands_first(roots):
            for side, own in enumerate(versions):
                if side and self._only_chances:  # Without the event, a twin is the path itself.
                    own[value] = value
                elif side and value not in self._sided:
                    own[value] = versions[0][value]
                elif value.op == "get" and (twins := self._twins[value.fields[0]]):
                    own[value] = self._restarted(section, value.fields[0], twins[side], choice)
                elif value in choice.move.direction:
                    own[value] = choice.move.of(value)
                else:
                    own[value] = with_operands(value, [own[operand] for operand in value.operands])
                    if value in self._windows:
                        own[value] = self._forced(value, own[value], _SIDES[side], choice.crossing)
                    elif value.op in _DOMAIN_EDGES and not self._sided.isdisjoint(gates.get(value, ())):
                        own[value] = _within_domain(own[value])
        return versions

    def _forced(self, flag: Expr, natural: Expr, side: bool, crossing: Crossing) -> Expr:
        """The ``flag`` of an edge on a twin, where its sides compare as ``natural``.

        Edges on the same boundary as the chosen one are crossed in their order. Those before it stay on their
        side, and those after it take the other. In a window on one side only, they take the value beyond
        the boundary. Their terms then add up to the whole jump.
        """
        time, first = self._offers.places[flag]
        window = self._windows[flag]
        number = first + positions(flag.size)
        # The number of the chosen comparison, if those of other times went on before and after these.
        chosen = (crossing.time - time) * self._offers.count + crossing.number
        left, right = map(detached, natural.operands)
        size = abs(right - left)
        # Twins keep a margin from their boundary. A gap that is nearer lies on an atom, as x - x does.
        is_tied = (size > window.atom) & (
            abs(size - crossing.distance) < window.margin(natural, MARGINS_IN_A_TIE)
        )
        # A solved boundary is met from both sides, wherever its window lies.
        is_solved = (crossing.distance == 0) if flag in self._offers.solved else lift(0.0)
        is_two_sided = window.is_two_sided | is_solved
        crossed = node("where", is_two_sided, ~natural, window.sign < 0)
        return node(
            "where",
            chosen == number,
            # An event comes on top of any that a twin for a higher derivative has in the same step.
            natural + float(side) if has_mark(flag, "chance") else float(side),
            natural if self._only_chances else node("where", (chosen < number) & is_tied, crossed, natural),
        )

    def _new_states(self, section: str, choice: Choice, versions: list[dict[Expr, Expr]]) -> dict[int, Expr]:
        program, may_choose = self._program, self._offers.has_any(section)
        old: Mapping[int, Expr] = {
            "start": program.initial,
            "step": program.updated,
            "observe": program.noted,
        }[section]
        new = {}
        for number, twins in self._twins.items():
            for twin, own in zip(twins or (), versions, strict=False):
                if number in old:
                    value = own[old[number]]
                    if self._only_chances and section != "start":  # It costs nothing until there is an offer.
                        value = node("where", choice.whole > 0, value, twin)
                    new[twin.fields[0]] = spread(value, twin.size)
                elif may_choose:
                    new[twin.fields[0]] = self._restarted(section, number, twin, choice)
        return new


def _within_domain(value: Expr) -> Expr:
    at_the_edge = node(value.op, _DOMAIN_EDGES[value.op], *value.operands[1:])
    return node("where", value == value, value, at_the_edge)


def free_sites(program: Program) -> Iterator[int]:
    """Sites from which no draw of ``program`` comes, nor any of the streams that are made for it."""
    drawn = [value for value in operands_first(program.roots()) if OPCODES[value.op].is_replaceable]
    taken = {value.fields[0] + entry for value in drawn for entry in range(value.size)}
    return (site for site in range(_FIRST_SITE, 0, -1) if site not in taken)
