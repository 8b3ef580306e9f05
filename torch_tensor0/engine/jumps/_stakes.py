"""How much is at stake at each edge, as a pilot measures it. A coupon is then offered less than a knock-in.

Where the outcome of an edge waits in a state for the end, the pilot turns it over, and sees how far the
results move. Like a hint, a stake only scales the weights of offers, so a wrong one adds noise and no bias.
"""

import math
from collections.abc import Sequence

from torch_tensor0.engine.ir._arrays import filled, folded, positions, take
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, rewrite
from torch_tensor0.engine.ir._marks import COMPARISONS
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._edges import Edge

# A small jump may be all that the derivative in its own level has, so it keeps this share of its weight.
_LEAST_STAKE = 1 / 6
# The pilot computes the end once more for each flag, unless that takes over so many operations.
_MOST_WORK = 1 << 16


class Stakes:
    """The stakes of the ``edges`` of ``program``, for the derivatives of its ``results``.

    Attributes:
        terms: What the pilot adds up. For each result, its squared change with each flag, and then whether it
            has changed. How often an edge matters is left to the hints.
    """

    def __init__(
        self, program: Program, edges: Sequence[Edge], results: Sequence[Expr], dates: Dates
    ) -> None:
        self._flags = _flags_fed_by(edges, program, dates)
        numbers = dict.fromkeys(number for own in self._flags for number in own)
        self._places = {number: place for place, number in enumerate(numbers)}
        squares = self._squared_changes(results) if len(numbers) > 1 else []
        self.terms = [term for square in squares for term in (square, square > 0)]

    def _squared_changes(self, results: Sequence[Expr]) -> list[Expr]:
        places, values = self._places, operands_first(results)
        has_arrays = any(x.varies and (x.size > 1 or OPCODES[x.op].crosses or x.op == "loop") for x in values)
        if has_arrays or len(values) * len(places) > _MOST_WORK:
            return []

        def turned(value: Expr) -> Expr | None:
            if value.op != "get" or value.fields[0] not in places:
                return None
            return node("where", positions(len(places)) == places[value.fields[0]], 1 - value, value)

        pairs = zip(rewrite(list(results), turned), results, strict=True)
        squares = [(new - old) * (new - old) for new, old in pairs if new is not old]
        return [node("where", square < math.inf, square, 0.0) for square in squares]

    def read(self, number: int, pilot: Program | None) -> list[Expr]:
        """The stake of each edge, from the results of the ``pilot``. An edge has one for each of its windows.

        A stake is at most 1, and is 1 where none was measured. The pilot's output is the input ``number``,
        and its last rows are the sums of the ``terms``.
        """
        if not (pilot and self.terms):
            return [lift(1.0) for _ in self._flags]
        size = len(self._places)
        rows = range(pilot.outputs[0].rows - size * len(self.terms), pilot.outputs[0].rows, size)
        sums = [node("param", fields=(number, row), size=size) for row in rows]
        stakes = filled(_LEAST_STAKE, size)
        for squares, changes in zip(sums[::2], sums[1::2], strict=True):
            jumps = (squares / changes.max(1)).sqrt()
            stakes = stakes.max(node("where", changes > 0, jumps / folded(jumps, Expr.max), 0.0))
        # A flag that no path of the pilot has needed may guard a large, rare payment.
        stakes = node("where", sum(sums[1::2], lift(0.0)) > 0, stakes, 1.0)
        return [
            take(stakes, [self._places[each] for each in own]) if own else lift(1.0) for own in self._flags
        ]


def _flags_fed_by(edges: Sequence[Edge], program: Program, dates: Dates) -> list[list[int]]:
    """For each window of each edge, the one state in which its outcome waits. An edge may have none."""
    fed: dict[Expr, list[int]] = {edge.flag: [] for edge in edges}
    flags = set()
    for number, change in (*program.updated.items(), *program.noted.items()):
        values = operands_first([change])
        if _is_flag(values, number):
            flags.add(number)
        for value in fed.keys() & values:
            fed[value].append(number)

    def of(edge: Edge) -> list[int]:
        own = sorted(fed[edge.flag], key=dates.last_change)
        is_one_each = tuple(map(dates.last_change, own)) == edge.columns if edge.columns else len(own) == 1
        return own if is_one_each and flags.issuperset(own) and not edge.is_chance else []

    return list(map(of, edges))


def _is_flag(values: list[Expr], number: int) -> bool:
    """Whether the last of these ordered ``values`` is a scalar of 0 or 1, if the state ``number`` is."""
    flags: set[Expr] = set()
    for value in values:
        if (
            value.op in (*COMPARISONS, "eq")
            or (value.op == "constant" and value.fields[0] in (0, 1))
            or (value.op == "get" and value.fields[0] == number)
            or (value.op == "where" and flags.issuperset(value.operands[1:]))
        ):
            flags.add(value)
    return values[-1] in flags and values[-1].size == 1
