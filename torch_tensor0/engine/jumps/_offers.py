"""Decides for each edge of a program where it makes its offers, and by which method.

A gap is solved in the step whose draws reach it. For a note, or for a drift that reads the state, that is the
step before it is compared, so its offer is made one section ahead. Any other edge offers its window in place.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, rewrite
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.ir._sharing import Sharing
from torch_tensor0.engine.jumps._boundary import boundary_of, following
from torch_tensor0.engine.jumps._candidates import (
    Crossing,
    Offer,
    Term,
    Watched,
    Window,
    gated,
    hinted,
    in_window,
    of_chance,
    on_boundary,
)
from torch_tensor0.engine.jumps._choices import Choice
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._density import Densities
from torch_tensor0.engine.jumps._edges import Edge, Gates, random_values
from torch_tensor0.engine.jumps._spreads import all_of

# A window takes over from a solved boundary in a step with hardly any noise. That is just where two prices
# differ by a narrow cluster, so between prices it takes over later and is narrower, by this factor.
_BETWEEN_PRICES = 1 / 16


class Place(NamedTuple):
    """What names the comparison of an edge, as its own section computes it. See ``Crossing``."""

    time: Expr
    number: int


class Offers:
    """The offers of the ``watched`` edges. ``side`` is a draw of the step, for ``on_boundary``.

    Attributes:
        densities: What the windows ask of each path, with the states that this takes.
        places: The place of each edge, by its flag.
        count: How many comparisons have a number.
        solved: The flags of the edges whose boundaries are solved for.
        shifted: The draws that an offer may move.
    """

    def __init__(self, program: Program, watched: Sequence[Watched], dates: Dates, side: Expr) -> None:
        self._program, self._dates, self._side = program, dates, side
        self._is_stored, self._column = dates.reached()
        self._has_random_start = not random_values(program).isdisjoint(program.initial.values())
        self.densities = Densities(
            program, dates, [own.edge.gap for own in watched if not own.edge.is_chance]
        )
        self.places: dict[Expr, Place] = {}
        self.solved: set[Expr] = set()
        self.shifted: set[Expr] = set()
        # By section, and then by whether they wait for a stored point and by their schedule of dates.
        self._groups: dict[str, dict[tuple[bool, tuple[tuple[Expr, bool], ...]], list[Offer]]] = {}
        self._shared = Sharing()
        self._ahead = self._one_section_ahead(watched)
        # At one time, a step's own edges come first, then the notes, and then the drifts of the next step.
        ranked = sorted(watched, key=lambda own: self._rank(own.edge))
        *numbers, self.count = accumulate((own.edge.flag.size for own in ranked), initial=0)
        for own, number in zip(ranked, numbers, strict=True):
            self._add(own, number)

    def has_any(self, section: str) -> bool:
        return section in self._groups

    def chosen(self, section: str, before: Choice) -> Choice:
        """The choice after the offers of ``section``. Those of other dates cost a kernel nothing."""
        choice = before
        for is_dated in (False, True):
            undated = choice
            for (waits, schedule), offers in self._groups.get(section, {}).items():
                if waits == is_dated:
                    choice = choice.after(self._side_by_side(offers)).if_(all_of(dict(schedule)), choice)
            choice = choice.if_(self._is_stored, undated) if is_dated and choice is not undated else choice
        return choice

    def _side_by_side(self, offers: Sequence[Offer]) -> list[Offer]:
        """``offers`` with equal parts shared, in runs of one direction. A choice among them costs less."""
        shared = self._shared
        runs: dict[tuple[int, ...], list[Offer]] = {}
        for weight, crossing, move, term in offers:
            direction = {draw: shared(share) for draw, share in move.direction.items()}
            own = Offer(
                weight,
                Crossing(*map(shared, crossing)),
                move._replace(direction=direction),
                Term(*map(shared, term)),
            )
            runs.setdefault(tuple(map(id, direction.values())), []).append(own)
        return [offer for run in runs.values() for offer in run]

    def _rank(self, edge: Edge) -> int:
        return {"start": 0, "step": 1 + 2 * (edge.flag in self._ahead), "observe": 2, "end": 4}[edge.section]

    def _one_section_ahead(self, watched: Sequence[Watched]) -> dict[Expr, Expr]:
        """The flags, gates, hints and windows that the step before can compute, each as it does so."""
        program = self._program
        roots = [
            root
            for edge, window, hints, stake in watched
            if edge.section in ("step", "observe")
            for root in (edge.flag, *edge.gates, *hints, window.spread, window.sign, window.share, stake)
        ]
        of_steps = set(operands_first(program.updated.values()))
        unknown: set[Expr] = set()
        for value in operands_first(roots):
            is_noted = value.op == "get" and value.fields[0] in program.noted and value in of_steps
            is_fresh = OPCODES[value.op].draws or value.op in ("load", "lookup")
            if is_noted or is_fresh or not unknown.isdisjoint(value.operands):
                unknown.add(value)

        def reached(leaf: Expr) -> Expr | None:
            if leaf.op == "get":
                return program.updated.get(leaf.fields[0])
            return self._column if leaf.op == "column" else leaf + 1 if leaf.op == "index" else None

        known = [root for root in roots if root not in unknown]
        return dict(zip(known, rewrite(known, reached), strict=True))

    def _add(self, watched: Watched, number: int) -> None:
        edge, window, hints, stake = watched
        index, name = node("index"), lift(number)
        time = {"start": lift(-1.0), "step": index + 1, "observe": index, "end": index + 1}[edge.section]
        is_ahead = edge.flag in self._ahead
        flag = self._ahead.get(edge.flag, edge.flag)
        may_solve = flag.size == 1 and not edge.is_chance and (is_ahead or edge.section == "step")
        boundary = boundary_of(*flag.operands) if may_solve else None
        if boundary and is_ahead:
            time = index
        self.places[edge.flag] = Place(time, number)
        if edge.is_chance:
            self._offer(edge.section, edge.gates, of_chance(edge.flag.operands[0], time, name))
        elif boundary is None:
            self._offer(
                edge.section,
                edge.gates,
                hinted(all_of(hints), stake, self._in_window(edge, window, time, name)),
            )
        else:
            self.solved.add(edge.flag)
            self.shifted.update(boundary.direction)
            spread, sign, share = (self._ahead[x] for x in (window.spread, window.sign, window.share))
            ahead = window._replace(spread=spread, sign=sign, share=share)
            most = _BETWEEN_PRICES if self.densities.cancelling.opposes(edge.gap) else 1.0
            unsolved = self._in_window(edge._replace(flag=flag), ahead, index + 1, name, most)
            ahead = ahead._replace(share=share * most)
            offer = on_boundary(boundary, edge._replace(flag=flag), ahead, self._side, unsolved)
            if is_ahead:
                hints = {self._ahead[flag]: side for flag, side in hints.items() if flag in self._ahead}
            # Offers share the hints that they do not move, if those come last.
            moved = following(list(hints), boundary.direction)
            hints = {flag: hints[flag] for flag in sorted(hints, key=lambda flag: flag not in moved)}
            self._offer_in_step(edge, is_ahead, hinted(all_of(hints), self._ahead[stake], offer))
            if is_ahead and self._has_random_start:  # No step leads to point 0.
                self._offer(
                    edge.section, edge.gates | {index: False}, self._in_window(edge, window, time, name)
                )

    def _in_window(self, edge: Edge, window: Window, time: Expr, name: Expr, most: float = 1.0) -> Offer:
        """The offer of a ``window`` that keeps at ``most`` this share of its width."""
        gap = edge.gap
        window = window._replace(share=window.share * self.densities.narrowing(gap, window.spread, most))
        return in_window(edge, window, self.densities.of(gap) > 0, time, name)

    def _is_schedule(self, condition: Expr) -> bool:
        return self._dates.by_column(condition) is not None

    def _offer(self, section: str, gates: Gates, offer: Offer) -> None:
        schedule = tuple((c, side) for c, side in gates.items() if self._is_schedule(c))
        others = {c: side for c, side in gates.items() if not self._is_schedule(c)}
        self._groups.setdefault(section, {}).setdefault((False, schedule), []).append(
            gated(all_of(others), offer)
        )

    def _offer_in_step(self, edge: Edge, is_ahead: bool, offer: Offer) -> None:
        """Add an ``offer`` that moves draws. A gate that they move might be met on the boundary."""
        ahead = self._ahead
        known = {c: ahead[c] if is_ahead else c for c in edge.gates if not is_ahead or c in ahead}
        moved = following(list(known.values()), offer.move.direction)
        schedule = tuple((own, edge.gates[c]) for c, own in known.items() if self._is_schedule(c))
        others = {
            own: edge.gates[c] for c, own in known.items() if not self._is_schedule(c) and own not in moved
        }
        key = (edge.section == "observe", schedule)
        self._groups.setdefault("step", {}).setdefault(key, []).append(gated(all_of(others), offer))
