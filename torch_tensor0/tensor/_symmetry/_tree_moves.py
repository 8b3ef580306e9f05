"""What leg operations do to the ruled part of a pair of trees. Native code calls these for each pair.

To be reordered, a pair is bent into one straight tree that fuses to the unit, whose legs are in planar order:
the codomain's, and then the domain's from the last.

The cup of a label b is ``sqrt(dim(b))`` times the vertex that fuses b and its dual to the unit. A dual leg
with the label b is tied to the sector b by the cup of b's dual, as in TensorKit. So a domain leg is bent up
by the cup of its label, and gains the conjugate of its Frobenius-Schur phase if it is dual.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._symmetry._rules import Label
from torch_tensor0.tensor._symmetry._symbols import (
    Names,
    ruled_channels,
    ruled_dim,
    ruled_dual,
    ruled_f,
    ruled_indicator,
    ruled_r,
    ruled_twist,
    ruled_unit,
)

# For each leg: its label, what the legs up to it fuse to, and which copy of that sector they give.
Vertex = tuple[Label, Label, int]
Tree = tuple[Vertex, ...]
Term = tuple[Tree, Tree, complex]  # A row tree, a column tree, and their share.
Step = Callable[[Tree, Tree], Iterable[Term]]

# Smaller shares are what rounding leaves of a sum that cancels.
_NEGLIGIBLE = 1e-13


def _line(names: Names, tree: Tree, legs: int) -> Label:
    """What the first ``legs`` legs fuse to."""
    return tree[legs - 1][1] if legs else ruled_unit(names)


def _entries(array: np.ndarray) -> Iterator[tuple[tuple[int, ...], complex]]:
    return ((index, complex(share)) for index, share in np.ndenumerate(array) if abs(share) > _NEGLIGIBLE)


def _after(step: Step, terms: Iterable[Term]) -> list[Term]:
    sums: dict[tuple[Tree, Tree], complex] = defaultdict(complex)
    for row, column, share in terms:
        for new_row, new_column, factor in step(row, column):
            sums[new_row, new_column] += share * factor
    return [(*pair, share) for pair, share in sums.items() if abs(share) > _NEGLIGIBLE]


def _rounded(share: complex) -> complex:
    """``share`` without what rounding adds, which would make a real map complex, or a copy a product."""
    if abs(share.imag) > _NEGLIGIBLE:
        return share
    return math.copysign(1, share.real) if abs(abs(share.real) - 1) < 1e-15 else share.real


@cached
def _bent_vertex(names: Names, a: Label, vertex: Vertex, is_dual: bool) -> tuple[tuple[Vertex, complex], ...]:
    """The last vertex of a column tree, which fuses the line ``a``, as a sum of vertices of a row tree."""
    b, c, copy = vertex
    dual = ruled_dual(names, b)
    factor = math.sqrt(ruled_dim(names, b)) * (ruled_indicator(names, b) if is_dual else 1)
    shares = np.conj(factor * ruled_f(names, a, b, dual, a, c, ruled_unit(names))[copy, :, 0, 0])
    return tuple(((dual, a, new), share) for (new,), share in _entries(shares))


def _bend_up(names: Names, is_dual: bool, row: Tree, column: Tree) -> Iterator[Term]:
    """Moves the last leg of the domain, which ``is_dual`` or not, to the end of the codomain."""
    for vertex, share in _bent_vertex(names, _line(names, column, len(column) - 1), column[-1], is_dual):
        yield (*row, vertex), column[:-1], share


def _bend_down(names: Names, is_dual: bool, row: Tree, column: Tree) -> Iterator[Term]:
    """Moves the last leg of the codomain to the end of the domain: the mirror image of bending up."""
    for new_column, new_row, share in _bend_up(names, is_dual, column, row):
        yield new_row, new_column, share.conjugate()


@cached
def _exchanged_vertices(
    names: Names, a: Label, first: Vertex, second: Vertex, is_first_over: bool
) -> tuple[tuple[Tree, complex], ...]:
    """((a b)e c)d as a sum of the trees ((a c)f b)d, by way of the trees (a (b c)g)d."""
    (b, e, first_copy), (c, d, second_copy) = first, second
    terms = []
    for f, _ in ruled_channels(names, a, c):
        parts = []
        for g, _ in ruled_channels(names, b, c):
            there, back = ruled_f(names, a, b, c, d, e, g), ruled_f(names, a, c, b, d, f, g)
            if there.size and back.size:
                crossing = ruled_r(names, b, c, g) if is_first_over else ruled_r(names, c, b, g).conj().T
                parts.append(np.tensordot(back.conj(), crossing.T @ there[first_copy, second_copy]))
        for (one, other), share in _entries(np.sum(parts, 0)):
            terms.append((((c, f, one), (b, d, other)), share))
    return tuple(terms)


def _exchange(names: Names, place: int, is_first_over: bool, row: Tree, column: Tree) -> Iterator[Term]:
    """Crosses the legs ``place`` and ``place + 1`` of the row tree."""
    line = _line(names, row, place)
    for vertices, share in _exchanged_vertices(names, line, row[place], row[place + 1], is_first_over):
        yield row[:place] + vertices + row[place + 2 :], column, share


@cached
def _f_entries(
    names: Names, a: Label, b: Label, c: Label, d: Label
) -> tuple[tuple[Label, Label, tuple[int, ...], complex], ...]:
    """Each entry of F for the trees from d to a x b x c, unless it is 0: e, f, the copies, and the share."""
    return tuple(
        (e, f, copies, share)
        for e, _ in ruled_channels(names, a, b)
        for f, _ in ruled_channels(names, b, c)
        for copies, share in _entries(ruled_f(names, a, b, c, d, e, f))
    )


@cached
def _first_leg_last(names: Names, tree: Tree) -> tuple[tuple[Tree, complex], ...]:
    """A straight tree whose first leg has been carried round to its end, so that it crossed no other."""
    a = tree[0][0]
    # The other legs are split off one by one. The key is their tree, and the copy in its fusion with a.
    sums: dict[tuple[Tree, int], complex] = {((), 0): ruled_indicator(names, a)}
    for (_, line, _), (c, d, copy) in pairwise(tree):
        longer: dict[tuple[Tree, int], complex] = defaultdict(complex)
        for (rest, joint), share in sums.items():
            for e, f, copies, factor in _f_entries(names, a, _line(names, rest, len(rest)), c, d):
                if e == line and copies[:2] == (joint, copy):
                    longer[(*rest, (c, f, copies[2])), copies[3]] += share * factor
        sums = longer
    return tuple(((*rest, (a, tree[-1][1], 0)), share) for (rest, _), share in sums.items())


@cached
def _last_leg_first(names: Names, tree: Tree) -> tuple[tuple[Tree, complex], ...]:
    """The inverse of ``_first_leg_last``, whose steps it undoes from the last."""
    a, unit, _ = tree[-1]
    # The key is the finished end of the tree, and the sector and the copy that a and the other legs fuse to.
    sums: dict[tuple[Tree, Label, int], complex] = {((), unit, 0): ruled_indicator(names, a).conjugate()}
    for place in reversed(range(len(tree) - 1)):
        b, (c, line, copy) = _line(names, tree, place), tree[place]
        longer: dict[tuple[Tree, Label, int], complex] = defaultdict(complex)
        for (end, d, joint), share in sums.items():
            for e, f, copies, factor in _f_entries(names, a, b, c, d):
                if f == line and copies[2:] == (copy, joint):
                    longer[((c, d, copies[1]), *end), e, copies[0]] += share * factor.conjugate()
        sums = longer
    return tuple((((a, a, 0), *end), share) for (end, _, _), share in sums.items())


def _rotate(names: Names, count: int, row: Tree, column: Tree) -> Iterator[Term]:
    """Carries the first ``count`` legs of a straight tree round to its end.

    They travel as the one line that they fuse to, and are then split off it again. So the work is that of
    writing the result, where leg by leg it would be that of products of full matrices.
    """
    line, unit = row[count - 1][1], row[-1][1]
    opening, closing = (line, line, 0), (ruled_dual(names, line), unit, 0)
    # Turning the legs past a closing line splits them off it, with a phase that the line alone gains too.
    ((_, phase),) = _last_leg_first(names, (opening, closing))
    ends = _last_leg_first(names, (*row[:count], closing))
    for start, share in _first_leg_last(names, (opening, *row[count:])):
        for end, factor in ends:
            yield start[:-1] + end[1:], column, share * factor / phase


def planar_order(legs: tuple[int, ...], numout: int) -> tuple[int, ...]:
    return legs[:numout] + legs[numout:][::-1]


def crossings(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """The exchanges of neighbours that take one order to another: the place and the two legs of each."""
    legs = list(old)
    for end, leg in enumerate(new):
        for place in reversed(range(end, legs.index(leg))):
            yield place, legs[place], leg
            legs[place : place + 2] = leg, legs[place]


@dataclass(frozen=True)
class Rearrangement:
    """Twists some legs, and then puts all in a new order.

    Attributes:
        are_dual: Whether each leg of the source is a dual space.
        numout: The number of legs in the source's codomain.
        out, into: The legs of the new codomain and of the new domain.
        levels: Of two legs that cross, that of the lower level passes over. With None they only turn round.
        twisted, is_inverse: The legs that get a twist, and whether it is the inverse one.
    """

    names: Names
    are_dual: tuple[bool, ...]
    numout: int
    out: tuple[int, ...]
    into: tuple[int, ...]
    levels: tuple[float, ...] | None
    twisted: tuple[int, ...]
    is_inverse: bool

    def __call__(self, row: Tree, column: Tree) -> tuple[Term, ...]:
        return _rearranged_pair(self, row, column)

    def steps(self) -> Iterator[Step]:
        count, names = len(self.are_dual), self.names
        old = planar_order(tuple(range(count)), self.numout)
        new = planar_order(self.out + self.into, len(self.out))
        most_rows = count if new != old else max(self.numout, len(self.out))
        for leg in old[self.numout : most_rows]:
            yield partial(_bend_up, names, self.are_dual[leg])
        if self.levels is not None:
            for place, left, right in crossings(old, new):
                yield partial(_exchange, names, place, self.levels[left] <= self.levels[right])
        elif new != old:
            turns = old.index(new[0])
            assert new == old[turns:] + old[:turns]
            yield partial(_rotate, names, turns)
        for leg in reversed(new[len(self.out) : most_rows]):
            yield partial(_bend_down, names, self.are_dual[leg] != (leg >= self.numout))


@cached
def _rearranged_pair(move: Rearrangement, row: Tree, column: Tree) -> tuple[Term, ...]:
    twist = complex(math.prod([ruled_twist(move.names, (row + column)[leg][0]) for leg in move.twisted]))
    terms = [(row, column, twist.conjugate() if move.is_inverse else twist)]
    for step in move.steps():
        terms = _after(step, terms)
    return tuple((new_row, new_column, _rounded(share)) for new_row, new_column, share in terms)


@dataclass(frozen=True)
class Flip:
    """Gives ``legs`` the opposite ``is_dual``. ``are_dual`` is that of each leg of the source."""

    names: Names
    are_dual: tuple[bool, ...]
    legs: tuple[int, ...]
    is_inverse: bool

    def __call__(self, row: Tree, column: Tree) -> list[Term]:
        share = complex(1)
        for leg in self.legs:
            label = (row + column)[leg][0]
            twist, indicator = ruled_twist(self.names, label), ruled_indicator(self.names, label)
            is_dual = self.are_dual[leg] != self.is_inverse
            if leg < len(row):
                share *= indicator * twist if is_dual else 1
            else:
                share *= indicator.conjugate() if is_dual else twist
        return [(row, column, _rounded(share.conjugate() if self.is_inverse else share))]


@dataclass(frozen=True)
class Trace:
    """Joins the last ``count`` legs of the codomain to those of the domain, round the right-hand side."""

    names: Names
    count: int

    def __call__(self, row: Tree, column: Tree) -> list[Term]:
        kept_row, kept_column = row[: -self.count], column[: -self.count]
        line = _line(self.names, row, len(kept_row))
        if row[-self.count :] != column[-self.count :] or line != _line(self.names, column, len(kept_column)):
            return []
        return [(kept_row, kept_column, ruled_dim(self.names, row[-1][1]) / ruled_dim(self.names, line))]
