"""Chooses the factors of each product of a network, and the order of their legs, so that little must move.

It sees labels and rough sizes but no spaces, so one choice serves all the sites of a chain.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._planning._planar import (
    Labels,
    after_traces,
    cycle_of,
    planar_joins,
    side_by_side,
    splits,
)

Legs = tuple[int, ...]
# What a product can read without a move: any split of a dense array, transposed blocks, or nothing else.
# "cyclic" is like "none", and its moves can only rotate the legs.
Freedom = Literal["dense", "transposes", "none", "cyclic"]

# Costs are in copies of one element. A product packs a transposed factor, and its right one unless the left
# has few rows. Few columns waste its vectors.
_TURNED_COST, _PACKING_COST, _NARROW_COST = 0.7, 0.5, 1.0
_FEW_LINES = 32
_SHORT_RUN_COST = 1.5
_FORMS_KEPT = 2


class Form(NamedTuple):
    """How a value is stored: the labels of its rows and its columns, and whether it is column by column."""

    rows: Labels
    columns: Labels
    is_turned: bool = False


class Factor(NamedTuple):
    """One factor of a product: the legs of a node that are its rows and its columns."""

    node: int
    rows: Legs
    columns: Legs
    reading: Literal["stored", "transposed", "moved"]


class Schedule(NamedTuple):
    """The nodes are the operands and then the products. ``output`` arranges the last of them.

    A product has two factors and a form. Its node is what remains when the loops that it frees are closed.
    """

    products: list[tuple[Factor, Factor, Form]]
    output: tuple[Legs, Legs]


class _Choice(NamedTuple):
    """One way to compute a node, and the cost of all that leads to it."""

    cost: float
    node: int
    form: Form
    factors: tuple[tuple["_Choice", Labels, Labels], ...] = ()


class _Search:
    def __init__(
        self, freedom: Freedom, scales: dict[Hashable, tuple[int, int]], ranks: dict[Hashable, int]
    ) -> None:
        self.freedom, self.ranks = freedom, ranks
        self.lengths = {label: 2.0**length for label, (length, _) in scales.items()}
        self.runs = {label: 2.0**run for label, (_, run) in scales.items()}

    def size(self, labels: Labels) -> float:
        return min(math.prod([self.lengths[label] for label in labels]), 1e100)

    def reading(self, form: Form, rows: Labels, columns: Labels) -> Literal["stored", "transposed", "moved"]:
        if self.freedom == "dense":
            labels = form.rows + form.columns
            return (
                "stored"
                if labels == rows + columns
                else "transposed"
                if labels == columns + rows
                else "moved"
            )
        if form.rows == rows and form.columns == columns:
            return "stored"
        is_transpose = self.freedom == "transposes" and form.rows == columns and form.columns == rows
        return "transposed" if is_transpose else "moved"

    def _fastest_legs(self, rows: Labels, columns: Labels) -> list[Hashable]:
        """The legs along which a subblock is contiguous, from the fastest."""
        legs = rows + columns if self.freedom == "dense" else columns or rows
        return [label for label in reversed(legs) if self.runs[label] > 1]

    def move_cost(self, form: Form, rows: Labels, columns: Labels) -> float:
        """The cost of moving one element to this arrangement. It is less in long contiguous runs."""
        read = self._fastest_legs(*((form.columns, form.rows) if form.is_turned else form[:2]))
        run = 1.0
        for label, written in zip(read, self._fastest_legs(rows, columns), strict=False):
            if label != written:
                break
            run *= self.runs[label]
        return 1 + _SHORT_RUN_COST / math.sqrt(run)

    def factor_cost(self, form: Form, rows: Labels, columns: Labels) -> float:
        reading = self.reading(form, rows, columns)
        if reading == "moved":
            return self.move_cost(form, rows, columns)
        return _TURNED_COST * (form.is_turned != (reading == "transposed"))

    def _orders(self, labels: Labels) -> Iterator[Labels]:
        """Orders of the open legs of a factor: as they are, and as later products or the output want them."""
        yield labels
        if (wanted := tuple(sorted(labels, key=self.ranks.__getitem__))) != labels:
            yield wanted

    def _arrangements(
        self, left: Form, right: Form
    ) -> Iterator[tuple[Iterable[Labels], Labels, Iterable[Labels]]]:
        """Each order of the inner labels of a product, between the orders of its rows and of its columns."""
        ours, theirs = left.rows + left.columns, right.rows + right.columns
        rows = tuple([label for label in ours if label not in theirs])
        columns = tuple([label for label in theirs if label not in ours])
        inners = [tuple([label for label in a if label in b]) for a, b in ((ours, theirs), (theirs, ours))]
        for inner in dict.fromkeys(inners):
            yield self._orders(rows), inner, self._orders(columns)

    def _product_form(self, rows: Labels, columns: Labels) -> Form:
        return Form(rows, columns)

    def _products(self, left: _Choice, right: _Choice, node: int) -> Iterator[_Choice]:
        ours, theirs = left.form.rows + left.form.columns, right.form.rows + right.form.columns
        open_rows = tuple([label for label in ours if label not in theirs])
        open_columns = tuple([label for label in theirs if label not in ours])
        left_size, right_size, width = self.size(ours), self.size(theirs), self.size(open_columns)
        before = left.cost + right.cost
        height = self.size(open_rows)
        if height >= _FEW_LINES:
            before += _PACKING_COST * right_size
        if width < min(_FEW_LINES, height):
            before += _NARROW_COST * left_size
        for row_orders, inner, column_orders in self._arrangements(left.form, right.form):
            for_columns = [
                (right_size * self.factor_cost(right.form, inner, columns), columns)
                for columns in column_orders
            ]
            for rows in row_orders:
                so_far = before + left_size * self.factor_cost(left.form, rows, inner)
                for cost, columns in for_columns:
                    factors = (left, rows, inner), (right, inner, columns)
                    yield _Choice(so_far + cost, node, self._product_form(rows, columns), factors)

    def joined(self, firsts: list[_Choice], seconds: list[_Choice], node: int) -> list[_Choice]:
        """The cheapest way to each form of the product of two nodes, in order of cost."""
        found = [
            choice
            for first in firsts
            for second in seconds
            for pair in ((first, second), (second, first))
            for choice in self._products(*pair, node)
        ]
        cheapest: dict[Form, _Choice] = {}
        for choice in sorted(found, key=lambda choice: choice.cost):
            cheapest.setdefault(choice.form, choice)
        return list(cheapest.values())

    def promising(self, choices: list[_Choice], next_inner: set[Hashable]) -> list[_Choice]:
        """The few that look best, given the labels that the next product joins."""

        def outlook(choice: _Choice) -> float:
            labels = choice.form.rows + choice.form.columns
            inner = tuple([label for label in labels if label in next_inner])
            rest = tuple([label for label in labels if label not in next_inner])
            least = min(
                self.factor_cost(choice.form, rest, inner), self.factor_cost(choice.form, inner, rest)
            )
            return choice.cost + least * self.size(labels)

        return sorted(choices, key=outlook)[:_FORMS_KEPT] if len(choices) > _FORMS_KEPT else choices

    def finished(self, choices: list[_Choice], output: tuple[Labels, Labels]) -> _Choice:
        def total(choice: _Choice) -> float:
            is_ready = self.reading(choice.form, *output) == "stored"
            last = 0 if is_ready else self.move_cost(choice.form, *output) * self.size(output[0] + output[1])
            return choice.cost + last

        return min(choices, key=total)


class _CyclicSearch(_Search):
    """The search among rotations. ``ranks`` is not needed, since the cycles fix the order of all legs."""

    def __init__(self, scales: dict[Hashable, tuple[int, int]], output: Labels) -> None:
        super().__init__("cyclic", scales, {})
        self.output = output

    def _arrangements(
        self, left: Form, right: Form
    ) -> Iterator[tuple[Iterable[Labels], Labels, Iterable[Labels]]]:
        ours, theirs = cycle_of(left.rows, left.columns), cycle_of(right.rows, right.columns)
        if set(ours).isdisjoint(theirs):
            rows, columns = side_by_side(ours, theirs, self.output)
            yield [rows], (), [columns]
        for rows, inner, columns in splits(ours, theirs):
            yield [rows], inner, [columns]

    def _product_form(self, rows: Labels, columns: Labels) -> Form:
        return Form(*after_traces(rows, columns))


def legs_of(form: Form, labels: Labels) -> Legs:
    return tuple(map((form.rows + form.columns).index, labels))


def _ranks(
    forms: tuple[Form, ...], joins: tuple[tuple[int, int], ...], output: Labels
) -> dict[Hashable, int]:
    """The labels in the order in which they are used up. Those of one product are then neighbours."""
    open_labels, used = [form.rows + form.columns for form in forms], list[Hashable]()
    for first, second in joins:
        ours, theirs = open_labels[first], open_labels[second]
        used += [label for label in ours if label in theirs]
        open_labels.append(tuple([label for label in ours + theirs if (label in ours) != (label in theirs)]))
    return {label: rank for rank, label in enumerate([*used, *output])}


@cached
def scheduled(
    forms: tuple[Form, ...],
    joins: tuple[tuple[int, int], ...],
    output: tuple[Labels, Labels],
    freedom: Freedom,
    scales: tuple[tuple[Hashable, tuple[int, int]], ...],
) -> Schedule:
    """The schedule that joins these pairs of nodes in turn, or as nearly so as a "cyclic" freedom allows.

    ``scales`` has for each label the binary logarithms of its length and of its largest degeneracy.
    """
    ranks = _ranks(forms, joins, output[0] + output[1])
    if freedom == "cyclic":
        search: _Search = _CyclicSearch(dict(scales), cycle_of(*output))
        cycles = [cycle_of(form.rows, form.columns) for form in forms]
        joins = tuple(planar_joins(cycles, ranks, cycle_of(*output)))
    else:
        search = _Search(freedom, dict(scales), ranks)
    nodes = [[_Choice(0, node, form)] for node, form in enumerate(forms)]
    for first, second in joins:
        ours, theirs = (set(nodes[n][0].form.rows + nodes[n][0].form.columns) for n in (first, second))
        firsts, seconds = (search.promising(nodes[n], ours & theirs) for n in (first, second))
        nodes.append(search.joined(firsts, seconds, len(nodes)))
    best = search.finished(nodes[-1], output)
    products, waiting = {}, [best]
    while waiting:
        choice = waiting.pop()
        if choice.factors:
            waiting += [source for source, _, _ in choice.factors]
            left, right = (
                Factor(node, legs_of(form, rows), legs_of(form, columns), search.reading(form, rows, columns))
                for (_, node, form, _), rows, columns in choice.factors
            )
            products[choice.node] = left, right, Form(choice.factors[0][1], choice.factors[1][2])
    arranged = legs_of(best.form, output[0]), legs_of(best.form, output[1])
    return Schedule([products[node] for node in sorted(products)], arranged)
