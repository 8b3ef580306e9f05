"""Plans a tensor network as moves of legs and block products."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch_tensor0.ops._caches import cached
from torch_tensor0.stride._matmul import parse_products, products_text
from torch_tensor0.stride._network import Move, Network, Product, Step
from torch_tensor0.tensor._planning._planar import (
    Labels,
    OtherEnd,
    crossing,
    cycle_of,
    next_trace,
    with_distinct_ends,
)
from torch_tensor0.tensor._planning._plans import Plan, composing, moving_legs, tracing_legs
from torch_tensor0.tensor._planning._schedule import Factor, Form, Freedom, Legs, legs_of, scheduled
from torch_tensor0.tensor._planning._structure import structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace, hom_factors, hom_from_factors, permuted_space
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, dual_of, reduced_dim
from torch_tensor0.tensor._symmetry._sectors import (
    SectorType,
    Trivial,
    dual_label,
    is_abelian,
    is_anyonic,
    ruled_names,
    twists_matter,
)

# A tuple of labels, the name of a strategy of opt_einsum, or None to fold from left to right.
Order = Labels | str | None
Joins = tuple[tuple[int, int], ...]
_MAX_OPERANDS = 4096


class NetworkPlan(NamedTuple):
    """The network that contracts some maps, and the space of its one result.

    Its operands are their packed arrays, conjugated where that was asked for. If it is None, the one operand
    is the result.
    """

    network: Network | None
    space: HomSpace


class _Node(NamedTuple):
    value: int
    space: HomSpace
    is_turned: bool = False  # Its blocks are stored column by column.
    stored: HomSpace | None = (
        None  # If it is a transpose that has not moved, the space that orders its blocks.
    )


def _is_dual(space: HomSpace, leg: int) -> bool:
    return hom_factors(space)[leg].is_dual != (leg >= space.numout)


def _stored_offsets(node: _Node) -> dict[int, int]:
    """Where each block of ``node`` really lies, by its offset in the packed order of its space."""
    blocks = structure_of(node.space).blocks
    if node.stored is None:
        return {block.offset: block.offset for block in blocks.values()}
    stored, family = structure_of(node.stored).blocks, node.space.sector_spec
    return {block.offset: stored[dual_label(family, c)].offset for c, block in blocks.items()}


def _freedom(family: SectorType, is_planar: bool) -> Freedom:
    """How freely a schedule may arrange the legs.

    For built-in charges, spins and parities, a planar diagram is the contraction of the dense forms with no
    sign. So it may take any order of legs, and is as quick as a bosonic one. With charges alone and no signs,
    the blocks of a transpose are the transposes of the dual sectors' blocks.
    """
    if family == Trivial:
        return "dense"
    if is_planar and ruled_names(family):
        return "cyclic"
    has_signs = twists_matter(family) and not is_planar
    return "transposes" if is_abelian(family) and not has_signs else "none"


class _Planner:
    """Turns a schedule into steps, for the spaces at hand."""

    def __init__(self, operands: int, family: SectorType, is_planar: bool) -> None:
        self.operands, self.is_signed = operands, not is_planar
        self.has_twists = self.is_signed and twists_matter(family)
        self.freedom = _freedom(family, is_planar)
        self.is_dense = self.freedom == "dense"
        self.steps: list[Step] = []

    def _after(self, step: Step, space: HomSpace) -> _Node:
        self.steps.append(step)
        return _Node(self.operands + len(self.steps) - 1, space)

    def _applied(self, node: _Node, space: HomSpace, plan: Plan | None) -> _Node:
        if plan is None:
            return _Node(node.value, space)
        return self._after(Move(node.value, plan.layout, plan.coefficients, plan.is_copy), space)

    def operand(self, value: int, space: HomSpace, labels: Labels, is_adjoint: bool) -> tuple[_Node, Form]:
        node = _Node(value, space)
        if is_adjoint and self.is_dense:
            duals = [dual_of(factor) for factor in hom_factors(space)]
            node = _Node(value, hom_from_factors(space.sector_spec, duals, space.numout))
        elif is_adjoint:
            node = _Node(value, HomSpace(space.domain, space.codomain), is_turned=True)
            labels = labels[space.numout :] + labels[: space.numout]
        if self.freedom == "cyclic":
            labels, numout = with_distinct_ends(labels), node.space.numout
            return self.without_loops(node, Form(labels[:numout], labels[numout:], node.is_turned))
        if len(set(labels)) < len(labels):
            node, labels = self._traced(node, labels)
        return node, Form(labels[: node.space.numout], labels[node.space.numout :], node.is_turned)

    def _traced(self, node: _Node, labels: Labels) -> tuple[_Node, Labels]:
        firsts = tuple(leg for leg, label in enumerate(labels) if label in labels[leg + 1 :])
        seconds = tuple(labels.index(labels[leg], leg + 1) for leg in firsts)
        kept = tuple(leg for leg in range(len(labels)) if leg not in firsts + seconds)
        twisted = tuple(leg for leg in firsts if self.has_twists and not _is_dual(node.space, leg))
        moved = self.moved(node, kept + firsts, seconds, twisted)
        return self._applied(moved, *tracing_legs(moved.space, len(firsts))), tuple(
            labels[leg] for leg in kept
        )

    def without_loops(self, node: _Node, form: Form) -> tuple[_Node, Form]:
        """Closes the loops of a node that can be closed in the plane."""
        while trace := next_trace(form.rows, form.columns):
            rows, columns = trace.rows + trace.firsts, trace.columns + trace.seconds
            moved = self.moved(node, legs_of(form, rows), legs_of(form, columns))
            node = self._applied(moved, *tracing_legs(moved.space, len(trace.firsts)))
            form = Form(trace.rows, trace.columns)
        return node, form

    def moved(self, node: _Node, rows: Legs, columns: Legs, twisted: Legs = ()) -> _Node:
        return self._applied(
            node, *moving_legs(node.space, rows, columns, twisted, self.is_signed, node.is_turned)
        )

    def arranged(self, node: _Node, rows: Legs, columns: Legs) -> _Node:
        """The result of the network. A product that has its legs in order is not even planned as a move."""
        is_ready = not node.is_turned and len(rows) == node.space.numout
        if is_ready and rows + columns == tuple(range(node.space.numind)):
            return node
        return self.moved(node, rows, columns)

    def _factor(self, node: _Node, factor: Factor, twisted: Legs) -> _Node:
        _, rows, columns, reading = factor
        if twisted or reading == "moved":
            return self.moved(node, rows, columns, twisted)
        if reading == "transposed":
            space = permuted_space(node.space, rows, columns)
            return _Node(node.value, space, not node.is_turned, None if self.is_dense else node.space)
        return _Node(node.value, permuted_space(node.space, rows, columns)) if self.is_dense else node

    def _twists(self, left: _Node, first: Factor, right: _Node, second: Factor) -> tuple[Legs, Legs]:
        """The legs of each factor to twist. A twist costs nothing on a factor that moves anyway."""
        places = [place for place, leg in enumerate(second.rows) if _is_dual(right.space, leg)]
        if first.reading == "moved" or (
            second.reading != "moved" and structure_of(left.space).size < structure_of(right.space).size
        ):
            return tuple([first.columns[place] for place in places]), ()
        return (), tuple([second.rows[place] for place in places])

    def multiplied(self, left: _Node, first: Factor, right: _Node, second: Factor) -> _Node:
        twists = self._twists(left, first, right, second) if self.has_twists else ((), ())
        left, right = self._factor(left, first, twists[0]), self._factor(right, second, twists[1])
        space, products = composing(left.space, right.space, (left.is_turned, right.is_turned))
        if left.stored is not None or right.stored is not None:
            sizes, turns, blocks = parse_products(products)
            lefts, rights = _stored_offsets(left), _stored_offsets(right)
            products = products_text(
                sizes, turns, [(*b[:3], lefts[b[3]], rights[b[4]], b[5]) for b in blocks], 2
            )
        return self._after(Product(left.value, right.value, products), space)


def _check_operands(caller: str, spaces: Sequence[HomSpace], labels: Sequence[Labels]) -> None:
    if not 1 <= len(spaces) <= _MAX_OPERANDS:
        raise ValueError(f"{caller}: there must be between 1 and {_MAX_OPERANDS} tensors, got {len(spaces)}.")
    family = spaces[0].sector_spec
    for operand, (space, names) in enumerate(zip(spaces, labels, strict=True)):
        if space.sector_spec is not family and space.sector_spec != family:
            raise ValueError(
                f"{caller}: tensor {operand} has the symmetry {space.sector_spec!r}, but tensor 0 has "
                f"{family!r}. Use one for all."
            )
        if len(names) != space.numind:
            raise ValueError(
                f"{caller}: tensor {operand} has {space.numind} legs, but the labels {names}. "
                "Give one for each."
            )


class _Wiring(NamedTuple):
    """What the labels alone say about a network."""

    ends: dict[Hashable, list[tuple[int, int]]]  # The operand and the leg at each end of each label.
    joins: Joins  # Unless a strategy is to search for them.


def _as_nodes(pairs: Iterable[tuple[int, int]], operands: int) -> Joins:
    """The joins that put each pair of operands in one node, and then all. Each makes the next node."""
    parents, joins = list(range(operands)), list[tuple[int, int]]()

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for pair in (*pairs, *((0, other) for other in range(1, operands))):
        first, second = map(root, pair)
        if first != second:
            joins.append((first, second))
            parents[first] = parents[second] = len(parents)
            parents.append(len(parents))
    return tuple(joins)


@cached
def _wiring(caller: str, labels: tuple[Labels, ...], order: Order, output: tuple[Labels, Labels]) -> _Wiring:
    ends: dict[Hashable, list[tuple[int, int]]] = {}
    for operand, names in enumerate(labels):
        for leg, name in enumerate(names):
            ends.setdefault(name, []).append((operand, leg))
    for name, places in ends.items():
        if len(places) > 2:
            raise ValueError(f"{caller}: label {name!r} occurs {len(places)} times. A label joins two legs.")
    once, twice = ([name for name, places in ends.items() if len(places) == count] for count in (1, 2))
    for argument, given, expected in (("output", output[0] + output[1], once), ("order", order, twice)):
        if isinstance(given, tuple) and (len(given) != len(expected) or set(given) != set(expected)):
            raise ValueError(f"{caller}: {argument} must name each of {tuple(expected)} once, got {given}.")
    pairs = [] if isinstance(order, str) else [(ends[name][0][0], ends[name][1][0]) for name in order or ()]
    return _Wiring(ends, _as_nodes(pairs, len(labels)))


def _checked_legs(
    caller: str, spaces: Sequence[HomSpace], adjoints: Sequence[bool], wiring: _Wiring
) -> dict[Hashable, ElementarySpace]:
    """The leg at the first end of each label. Joined legs are checked against each other."""
    factors, found = [hom_factors(space) for space in spaces], {}

    def seen(operand: int, leg: int) -> ElementarySpace:
        factor = factors[operand][leg]
        return dual_of(factor) if (leg >= spaces[operand].numout) != adjoints[operand] else factor

    for name, places in wiring.ends.items():
        leg = found[name] = seen(*places[0])
        if len(places) == 2 and (other := dual_of(seen(*places[1]))) is not leg and other != leg:
            first, second = (
                f"leg {leg} of tensor {i}{', conjugated,' * adjoints[i]} is {seen(i, leg)!r}"
                for i, leg in places
            )
            raise ValueError(f"{caller}: {first} and {second}. Joined legs must be each other's duals.")
    return found


def _require_planar(
    caller: str,
    spaces: Sequence[HomSpace],
    labels: Sequence[Labels],
    adjoints: Sequence[bool],
    output: tuple[Labels, Labels],
) -> None:
    cycles = [
        cycle_of(names[: space.numout], names[space.numout :])[:: -1 if is_adjoint else 1]
        for space, names, is_adjoint in zip(spaces, labels, adjoints, strict=True)
    ]
    if crossed := crossing(tuple(cycles), cycle_of(*output)):
        raise ValueError(
            f"{caller}: the diagram is not planar, since the legs {crossed[0]!r} and {crossed[1]!r} cross. "
            "Around each tensor, and around the output, the legs run through the codomain and then backwards "
            "through the domain. Reorder them, or make the crossing with braid."
        )


def _scale(leg: ElementarySpace) -> tuple[int, int]:
    """The binary logarithms of its length and of its largest degeneracy, rounded up."""
    counts = [count for _, count in leg.sectors] or [1]
    return (sum(counts) - 1).bit_length(), (max(counts) - 1).bit_length()


def _searched(
    caller: str, strategy: str, forms: Sequence[Form], legs: dict[Hashable, ElementarySpace], output: Labels
) -> Iterator[tuple[int, int]]:
    try:
        import opt_einsum  # type: ignore[import-untyped]
    except ImportError:
        raise ImportError(
            f"{caller}: order={strategy!r} needs opt_einsum. Run `pip install opt_einsum`."
        ) from None
    symbols: dict[Hashable, str] = defaultdict(lambda: opt_einsum.get_symbol(len(symbols)))
    labels = [form.rows + form.columns for form in forms]
    *inputs, result = ("".join(symbols[name] for name in names) for names in (*labels, output))
    shapes = [[max(reduced_dim(legs[name]), 2) for name in names] for names in labels]
    try:
        path, _ = opt_einsum.contract_path(
            f"{','.join(inputs)}->{result}", *shapes, shapes=True, optimize=strategy
        )
    except KeyError:
        raise ValueError(
            f"{caller}: order must list labels or name a strategy of opt_einsum, such as 'auto', got "
            f"{strategy!r}."
        ) from None
    waiting = list(range(len(forms)))
    for group in path:
        first, *others = (waiting.pop(place) for place in sorted(group, reverse=True))
        yield from ((first, other) for other in others)
        waiting.append(first)


def plan_network(
    caller: str,
    spaces: tuple[HomSpace, ...],
    labels: tuple[Labels, ...],
    adjoints: tuple[bool, ...],
    order: Order,
    output: tuple[Labels, Labels],
    is_planar: bool,
) -> NetworkPlan:
    """The plan that joins the legs that share a label, and leaves the codomain and domain ``output``."""
    _check_operands(caller, spaces, labels)
    wiring, family = _wiring(caller, labels, order, output), spaces[0].sector_spec
    legs = _checked_legs(caller, spaces, adjoints, wiring)
    if is_planar:
        _require_planar(caller, spaces, labels, adjoints, output)
    elif is_anyonic(family):
        raise ValueError(
            f"{caller}: {family!r} is anyonic, so it matters how legs cross, and labels do not say. "
            "Pass planar=True, and make any crossing with braid."
        )
    planner = _Planner(len(spaces), family, is_planar)
    operands, forms = zip(*map(planner.operand, range(len(spaces)), spaces, labels, adjoints), strict=True)
    if planner.freedom == "cyclic":
        legs |= {
            end: legs[end.label]
            for form in forms
            for end in form.rows + form.columns
            if isinstance(end, OtherEnd)
        }
    joins = wiring.joins
    if isinstance(order, str):
        joins = _as_nodes(_searched(caller, order, forms, legs, output[0] + output[1]), len(spaces))
    scales = tuple([(name, _scale(leg)) for name, leg in legs.items()])
    schedule = scheduled(forms, joins, output, planner.freedom, scales)
    nodes = list(operands)
    for first, second, form in schedule.products:
        product = planner.multiplied(nodes[first.node], first, nodes[second.node], second)
        nodes.append(planner.without_loops(product, form)[0] if planner.freedom == "cyclic" else product)
    result = planner.arranged(nodes[-1], *schedule.output)
    sizes = [structure_of(space).size for space in spaces]
    return NetworkPlan(Network(sizes, planner.steps, [result.value]) if planner.steps else None, result.space)
