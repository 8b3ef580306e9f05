"""Diagrams in the plane, which are known by the order of the labels around each tensor."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch_tensor0.ops._caches import cached

Labels = tuple[Hashable, ...]


def _rotated(cycle: Labels, start: int) -> Labels:
    return cycle[start:] + cycle[:start]


def cycle_of(rows: Labels, columns: Labels) -> Labels:
    """The labels in their order around a map: the codomain, and then the domain backwards."""
    return rows + columns[::-1]


def _labels_around_trees(cycles: Sequence[Labels]) -> Iterator[Hashable]:
    """Walks around a spanning tree of each connected part, and gives both ends of each label outside it."""
    ends: dict[Hashable, list[tuple[int, int]]] = {}
    for node, cycle in enumerate(cycles):
        for place, label in enumerate(cycle):
            ends.setdefault(label, []).append((node, place))
    visited: set[int] = set()
    for root, cycle in enumerate(cycles):
        waiting = [] if root in visited else list(cycle[::-1])
        visited.add(root)
        while waiting:
            label = waiting.pop()
            for node, place in ends[label]:
                if node not in visited:
                    visited.add(node)
                    waiting += _rotated(cycles[node], place)[:0:-1]
                    break
            else:
                yield label


@cached
def crossing(cycles: tuple[Labels, ...], output: Labels) -> tuple[Hashable, Hashable] | None:
    """Two labels that cross, or None if the diagram can be drawn in the plane.

    The output is one more tensor, which surrounds the others and so is seen from inside. Shrinking a spanning
    tree leaves one point with loops, and those are planar if they nest like brackets.
    """
    begun: dict[Hashable, None] = {}
    for label in _labels_around_trees((*cycles, output[::-1])):
        if label not in begun:
            begun[label] = None
        elif (innermost := begun.popitem()[0]) != label:
            return label, innermost
    return None


class OtherEnd(NamedTuple):
    """The second end of a loop, which is a label that occurs twice on one tensor."""

    label: Hashable


class Trace(NamedTuple):
    """Nested loops to close. With them last on both sides, the other legs are ``rows`` and ``columns``."""

    rows: Labels
    columns: Labels
    firsts: Labels
    seconds: Labels


def with_distinct_ends(labels: Labels) -> Labels:
    return tuple([OtherEnd(label) if label in labels[:leg] else label for leg, label in enumerate(labels)])


def _is_loop(first: Hashable, second: Hashable) -> bool:
    return first == OtherEnd(second) or second == OtherEnd(first)


def next_trace(rows: Labels, columns: Labels) -> Trace | None:
    """Loops of one tensor that enclose no other leg, if it has any. The others must wait for a product."""
    cycle = cycle_of(rows, columns)
    for start in (*range(len(rows), len(cycle)), *range(len(rows))):
        around, count = _rotated(cycle, start), 0
        while 2 * count < len(cycle) and _is_loop(around[count], around[-1 - count]):
            count += 1
        if count:
            kept = around[count:-count]
            numin = sum(label in columns for label in kept)
            return Trace(kept[numin:], kept[:numin][::-1], around[-count:], around[:count][::-1])
    return None


def after_traces(rows: Labels, columns: Labels) -> tuple[Labels, Labels]:
    while trace := next_trace(rows, columns):
        rows, columns = trace.rows, trace.columns
    return rows, columns


def splits(left: Labels, right: Labels) -> Iterator[tuple[Labels, Labels, Labels]]:
    """The rows, inner labels and columns of each way to compose rotations of two cycles that share labels.

    There is none if some of the shared labels have other legs between them on both sides.
    """
    count = sum(label in right for label in left)
    for start, label in enumerate(right):
        if label in left:
            ours, theirs = _rotated(left, left.index(label) + 1), _rotated(right, start)
            if ours[-count:] == theirs[:count][::-1]:
                yield ours[:-count], theirs[:count], theirs[count:][::-1]


def side_by_side(left: Labels, right: Labels, output: Labels) -> tuple[Labels, Labels]:
    """The rows and columns of the outer product of two cycles of labels from the cycle ``output``."""
    both = tuple([label for label in output if label in left or label in right])
    starts = [place for place, label in enumerate(both) if label in left and both[place - 1] in right]
    both = _rotated(both, starts[0] if starts else 0)
    return both[: len(left)], both[len(left) :][::-1]


class _Drawing:
    """A planar diagram whose nodes are being joined. Each join makes the next node."""

    def __init__(self, cycles: Sequence[Labels]) -> None:
        self.cycles = list(cycles)
        self.joins: list[tuple[int, int]] = []
        self.owners: dict[Hashable, list[int]] = {}  # The nodes at the ends of each label.
        for node, cycle in enumerate(cycles):
            for label in cycle:
                self.owners.setdefault(label, []).append(node)

    def _neighbours(self, node: int) -> list[int]:
        return [other for label in self.cycles[node] for other in self.owners[label] if other != node]

    def _try_join(self, first: int, second: int) -> bool:
        split = next(splits(self.cycles[first], self.cycles[second]), None)
        if split is None:
            return False
        rows, _, columns = split
        cycle = cycle_of(*after_traces(rows, columns))
        for node in (first, second):
            for label in self.cycles[node]:
                self.owners[label].remove(node)
        for label in cycle:
            self.owners[label].append(len(self.cycles))
        self.cycles.append(cycle)
        self.joins.append((first, second))
        return True

    def _enclosed(self, first: int, second: int, output: Labels) -> list[int]:
        """The nodes that two nodes cut off from the output or, in a closed diagram, from its largest part."""
        seen, parts = {first, second}, list[list[int]]()
        for start in self._neighbours(first) + self._neighbours(second):
            part = [] if start in seen else [start]
            seen.add(start)
            for node in part:
                found = set(self._neighbours(node)) - seen
                seen |= found
                part += sorted(found)
            parts.append(part)
        outer = {node for label in output for node in self.owners[label]}
        if outer.isdisjoint(seen):
            parts.remove(max(parts, key=len))
        return [node for part in parts if outer.isdisjoint(part) for node in part]

    def use_up(self, label: Hashable, output: Labels) -> None:
        """Joins the nodes at the ends of ``label``, and before that whatever they enclose."""
        while len(self.owners[label]) == 2:
            first, second = self.owners[label]
            if not self._try_join(first, second):
                enclosed = self._enclosed(first, second, output)
                # The innermost enclosure holds a pair that encloses nothing.
                is_joined = any(self._try_join(n, other) for n in enclosed for other in self._neighbours(n))
                assert is_joined


def planar_joins(
    cycles: Sequence[Labels], order: Iterable[Hashable], output: Labels
) -> list[tuple[int, int]]:
    """Pairs of nodes that can be joined in turn in the plane, as nearly as may be in ``order`` of the labels.

    Each join makes the next node. Parts that share no label come last, as neighbours along the cycle
    ``output``, and then the scalars.
    """
    drawing = _Drawing(cycles)
    for label in order:
        drawing.use_up(label, output)
    used = {node for join in drawing.joins for node in join}
    parts = [drawing.owners[label][0] for label in output]
    parts += [node for node in range(len(drawing.cycles)) if node not in used]
    whole, *others = dict.fromkeys(parts)
    for node, other in enumerate(others, len(drawing.cycles)):
        drawing.joins.append((whole, other))
        whole = node
    return drawing.joins
