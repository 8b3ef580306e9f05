"""Plans a tensor network as moves of legs and block products."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._planning._plans import Plan, composing, moving_legs, tracing_legs
from torch_tensor0.tensor._planning._structure import structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace, hom_factors, hom_from_factors, permuted_space
from torch_tensor0.tensor._spaces._vector_spaces import reduced_dim
from torch_tensor0.tensor._symmetry._sectors import Trivial, parity_places

Labels = tuple[Hashable, ...]
# A tuple of labels, the name of a strategy of opt_einsum, or None to fold from left to right.
Order = Labels | str | None
_MAX_OPERANDS = 4096


class Move(NamedTuple):
    slot: int
    plan: Plan


class Product(NamedTuple):
    """A step that multiplies the blocks of two slots. Its result takes the slot of ``left``."""

    left: int
    right: int
    products: str


@dataclass(frozen=True, eq=False)
class NetworkPlan:
    """The steps that contract a network, the slot in which they leave the result, and its space.

    At first slot i holds the packed array of operand i, conjugated if that was asked for.
    """

    steps: list[Move | Product] = field(repr=False)
    slot: int
    space: HomSpace

    def step_by_step(self, slots: list[Any], move: Callable[..., Any], multiply: Callable[..., Any]) -> Any:
        """Runs the steps. It empties ``slots`` as it goes, so each array is freed after its last use."""
        for step in self.steps:
            if isinstance(step, Move):
                slots[step.slot] = move(step.plan, slots[step.slot])
            else:
                slots[step.left] = multiply(step.products, slots[step.left], slots[step.right])
                slots[step.right] = None
        return slots[self.slot]


class _Node(NamedTuple):
    slot: int
    space: HomSpace
    labels: Labels
    is_turned: bool = False  # It is an adjoint whose blocks have not been transposed yet.

    @property
    def size(self) -> int:
        return structure_of(self.space).size

    def legs(self, labels: Labels) -> tuple[int, ...]:
        return tuple([self.labels.index(label) for label in labels])

    def stored_as(self, rows: Labels, columns: Labels) -> bool | None:
        """Whether its blocks are turned if it is read with these legs, or None if that needs a move."""
        if self.space.sector_spec != Trivial:
            return self.is_turned if (self.labels, self.space.numout) == (rows + columns, len(rows)) else None
        return False if self.labels == rows + columns else True if self.labels == columns + rows else None

    def cost(self, rows: Labels, columns: Labels) -> float:
        """The cost of the move to these legs, which is less if the fastest leg stays the fastest."""
        if self.stored_as(rows, columns) is not None:
            return 0
        return self.size * (1 if (rows + columns)[-1] == self.labels[-1] else 1.5)


def _operand(slot: int, space: HomSpace, labels: Labels, is_adjoint: bool) -> _Node:
    if not is_adjoint:
        return _Node(slot, space, labels)
    if space.sector_spec == Trivial:
        duals = [factor.dual() for factor in hom_factors(space)]
        return _Node(slot, hom_from_factors(space.sector_spec, duals, space.numout), labels)
    return _Node(
        slot, HomSpace(space.domain, space.codomain), labels[space.numout :] + labels[: space.numout], True
    )


class _Planner:
    def __init__(self) -> None:
        self.steps: list[Move | Product] = []

    def moved(self, node: _Node, rows: Labels, columns: Labels, twisted: Labels = ()) -> _Node:
        legs = node.legs(rows), node.legs(columns), node.legs(twisted)
        space, plan = moving_legs(node.space, *legs, is_turned=node.is_turned)
        if plan:
            self.steps.append(Move(node.slot, plan))
        return _Node(node.slot, space, rows + columns)

    def traced(self, node: _Node) -> _Node:
        labels, legs = node.labels, node.space.visible_legs
        firsts = tuple(leg for leg, label in enumerate(labels) if label in labels[leg + 1 :])
        if not firsts:
            return node
        seconds = tuple(labels.index(labels[leg], leg + 1) for leg in firsts)
        kept = tuple(leg for leg in range(len(labels)) if leg not in firsts + seconds)
        twisted = tuple(leg for leg in firsts if not legs[leg].is_dual)
        moved = self.moved(node._replace(labels=tuple(range(len(labels)))), kept + firsts, seconds, twisted)
        space, plan = tracing_legs(moved.space, len(firsts))
        self.steps.append(Move(node.slot, plan))
        return _Node(node.slot, space, tuple(labels[leg] for leg in kept))

    def _factor(self, node: _Node, rows: Labels, columns: Labels, twisted: Labels) -> _Node:
        is_turned = node.stored_as(rows, columns)
        if twisted or is_turned is None:
            return self.moved(node, rows, columns, twisted)
        space = permuted_space(node.space, node.legs(rows), node.legs(columns))
        return _Node(node.slot, space, rows + columns, is_turned)

    def joined(self, first: _Node, second: _Node, output: tuple[Labels, Labels] | None) -> _Node:
        """Contracts two nodes. Either may be the left factor, or give the order of the joined legs."""
        shared = set(first.labels) & set(second.labels)
        orders = [tuple([label for label in node.labels if label in shared]) for node in (first, second)]
        ours, theirs = (
            tuple([label for label in node.labels if label not in shared]) for node in (first, second)
        )
        options = [(first, second, ours, inner, theirs) for inner in orders]
        options += [(second, first, theirs, inner, ours) for inner in orders]

        def cost(option: tuple[_Node, _Node, Labels, Labels, Labels]) -> tuple[float, bool]:
            left, right, rows, inner, columns = option
            return left.cost(rows, inner) + right.cost(inner, columns), (rows, columns) != output

        left, right, rows, inner, columns = min(options, key=cost)
        twisted: Labels = ()
        if parity_places(left.space.sector_spec):
            twisted = tuple(label for label in inner if right.space[right.labels.index(label)].is_dual)
        # A twist costs nothing on a factor that moves anyway.
        twists_left = left.cost(rows, inner) > 0 or (
            not right.cost(inner, columns) and left.size < right.size
        )
        left = self._factor(left, rows, inner, twisted if twists_left else ())
        right = self._factor(right, inner, columns, () if twists_left else twisted)
        space, products = composing(left.space, right.space, (left.is_turned, right.is_turned))
        self.steps.append(Product(left.slot, right.slot, products))
        return _Node(left.slot, space, rows + columns)


def _ends(
    caller: str, spaces: Sequence[HomSpace], labels: Sequence[Labels], adjoints: Sequence[bool]
) -> dict[Hashable, list[tuple[int, int]]]:
    """The operand and the leg at each end of each label. Joined legs are checked against each other."""
    if not 1 <= len(spaces) <= _MAX_OPERANDS:
        raise ValueError(f"{caller}: there must be between 1 and {_MAX_OPERANDS} tensors, got {len(spaces)}.")
    ends = defaultdict(list)
    for operand, (space, names) in enumerate(zip(spaces, labels, strict=True)):
        if space.sector_spec != spaces[0].sector_spec:
            raise ValueError(
                f"{caller}: tensor {operand} has the symmetry {space.sector_spec!r}, but tensor 0 has "
                f"{spaces[0].sector_spec!r}. Use one for all."
            )
        if len(names) != space.numind:
            raise ValueError(
                f"{caller}: tensor {operand} has {space.numind} legs, but the labels {names}. "
                "Give one for each."
            )
        for leg, name in enumerate(names):
            ends[name].append((operand, leg))
    for name, places in ends.items():
        if len(places) > 2:
            raise ValueError(f"{caller}: label {name!r} occurs {len(places)} times. A label joins two legs.")
        legs = [spaces[i][leg].dual() if adjoints[i] else spaces[i][leg] for i, leg in places]
        if len(legs) == 2 and legs[0].dual() != legs[1]:
            first, second = (
                f"leg {leg} of tensor {i}{', conjugated,' * adjoints[i]} is {space!r}"
                for (i, leg), space in zip(places, legs, strict=True)
            )
            raise ValueError(f"{caller}: {first} and {second}. Joined legs must be each other's duals.")
    return ends


def _searched(caller: str, strategy: str, nodes: list[_Node], output: Labels) -> Iterator[tuple[int, int]]:
    try:
        import opt_einsum  # type: ignore[import-untyped]
    except ImportError:
        raise ImportError(
            f"{caller}: order={strategy!r} needs opt_einsum. Run `pip install opt_einsum`."
        ) from None
    symbols: dict[Hashable, str] = defaultdict(lambda: opt_einsum.get_symbol(len(symbols)))
    *inputs, result = (
        "".join(symbols[name] for name in names) for names in (*(n.labels for n in nodes), output)
    )
    shapes = [[max(reduced_dim(leg), 2) for leg in node.space] for node in nodes]
    try:
        path, _ = opt_einsum.contract_path(
            f"{','.join(inputs)}->{result}", *shapes, shapes=True, optimize=strategy
        )
    except KeyError:
        raise ValueError(
            f"{caller}: order must list labels or name a strategy of opt_einsum, such as 'auto', got "
            f"{strategy!r}."
        ) from None
    waiting = list(range(len(nodes)))
    for group in path:
        first, *others = (waiting.pop(place) for place in sorted(group, reverse=True))
        yield from ((first, other) for other in others)
        waiting.append(first)


@cached(512)
def plan_network(
    caller: str,
    spaces: tuple[HomSpace, ...],
    labels: tuple[Labels, ...],
    adjoints: tuple[bool, ...],
    order: Order,
    output: tuple[Labels, Labels],
) -> NetworkPlan:
    """The plan that joins the legs that share a label, and leaves the codomain and domain ``output``."""
    ends = _ends(caller, spaces, labels, adjoints)
    planner = _Planner()
    once, twice = ([name for name, places in ends.items() if len(places) == count] for count in (1, 2))
    for argument, given, expected in (("output", output[0] + output[1], once), ("order", order, twice)):
        if isinstance(given, tuple) and (len(given) != len(expected) or set(given) != set(expected)):
            raise ValueError(f"{caller}: {argument} must name each of {tuple(expected)} once, got {given}.")
    operands = zip(spaces, labels, adjoints, strict=True)
    nodes = [planner.traced(_operand(slot, *operand)) for slot, operand in enumerate(operands)]
    if isinstance(order, str):
        joins = list(_searched(caller, order, nodes, output[0] + output[1]))
    else:
        joins = [(ends[name][0][0], ends[name][1][0]) for name in order or ()]
    groups = [[operand] for operand in range(len(nodes))]
    for first, second in joins + [(0, other) for other in range(1, len(nodes))]:
        if groups[first] is not groups[second]:
            members = groups[first] + groups[second]
            node = planner.joined(nodes[first], nodes[second], output if len(members) == len(nodes) else None)
            for member in members:
                groups[member], nodes[member] = members, node
    result = planner.moved(nodes[0], *output)
    return NetworkPlan(planner.steps, result.slot, result.space)
