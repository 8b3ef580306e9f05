"""Diagrams in the plane, which are known by the order of the labels around each tensor."""

from collections.abc import Hashable, Iterator, Sequence

from torch_tensor0.ops._caches import cached

Labels = tuple[Hashable, ...]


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
                    waiting += (cycles[node][place + 1 :] + cycles[node][:place])[::-1]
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
