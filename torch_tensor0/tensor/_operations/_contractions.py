"""Four ways to write a tensor network. Each becomes labels, and then a NetworkPlan."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch_tensor0.ops._arguments import as_int, frozen
from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._compiling import operation, portable
from torch_tensor0.tensor._maps._block_vector import as_map
from torch_tensor0.tensor._maps._packed import backend_of, new_container, space_of
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap, map_from_whole, whole_of
from torch_tensor0.tensor._planning._networks import NetworkPlan, plan_network
from torch_tensor0.tensor._planning._planar import Labels
from torch_tensor0.tensor._spaces._hom import HomSpace, as_legs

Pair = tuple[Sequence[Any], Sequence[Any]]


def _operands(name: str, tensors: Sequence[Any]) -> tuple[list[TensorMap], tuple[HomSpace, ...]]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}: tensors must be a list of maps, got {type(tensors).__name__}.")
    full = list(tensors)
    if len(set(map(type, full))) != 1 or not isinstance(full[0], TensorMap):
        full = [as_map(name, tensor, tensors[0]).to_tensor_map() for tensor in tensors]
    return full, tuple(map(space_of, full))


def _run(plan: NetworkPlan, tensors: list[TensorMap], adjoints: Sequence[bool]) -> TensorMap:
    backend, arrays = backend_of(tensors[0]), list(map(whole_of, tensors))
    for place in compress(range(len(arrays)), adjoints):
        arrays[place] = backend.conj(arrays[place])
    if plan.network is None:
        return map_from_whole(plan.space, arrays[0], *tensors)
    if plan.network.is_complex:
        xp = backend.xp
        arrays = [backend.cast(array, xp.promote_types(array.dtype, xp.complex64)) for array in arrays]
        return new_container(backend, "TensorMap", plan.space, backend.contract(plan.network, arrays))
    return map_from_whole(plan.space, backend.contract(plan.network, arrays), *tensors)


def _pair(name: str, value: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    if not (isinstance(value, tuple) and len(value) == 2 and all(isinstance(side, tuple) for side in value)):
        raise TypeError(f"{name} must be a pair of sequences, got {value!r}.")
    return value


def _flags(name: str, conjugate: Any, count: int) -> tuple[bool, ...]:
    if conjugate is None:
        return (False,) * count
    flags = conjugate if isinstance(conjugate, (tuple, list)) else frozen(conjugate)
    if not isinstance(flags, (tuple, list)) or len(flags) != count:
        raise ValueError(
            f"{name}: conjugate must have a flag for each of the {count} tensors, got {conjugate!r}."
        )
    return tuple(map(bool, flags))


def _joined_labels(name: str, spaces: Sequence[HomSpace], axes: Any) -> list[list[tuple[int, int]]]:
    """The labels of each operand: (k, i) for leg i of operand k, or that of the leg that it joins."""
    first, second = (
        as_legs(name, "axes", space, side)
        for space, side in zip((spaces[0], spaces[-1]), _pair(f"{name}: axes", axes), strict=True)
    )
    if len(first) != len(second) or (len(spaces) == 1 and set(first) & set(second)):
        raise ValueError(f"{name}: axes must be two lists of one length that name no leg twice, got {axes}.")
    labels: list[list[tuple[int, int]]] = [
        [(k, leg) for leg in range(space.numind)] for k, space in enumerate(spaces)
    ]
    for leg, other in zip(first, second, strict=True):
        labels[-1][other] = labels[0][leg]
    return labels


@cached
def _pairwise_network(
    spaces: tuple[HomSpace, ...], axes: Any, output: Any, adjoints: tuple[bool, ...], is_planar: bool
) -> NetworkPlan:
    labels = tuple(map(tuple, _joined_labels("tensorcontract", spaces, axes)))
    sides = _pair("tensorcontract: output", output)
    return plan_network("tensorcontract", spaces, labels, adjoints, None, sides, is_planar)


@operation
def tensorcontract(
    left: BlockMap,
    right: BlockMap,
    *,
    axes: Pair,
    output: Pair,
    conjugate: Sequence[bool] = (False, False),
    planar: bool = False,
) -> TensorMap:
    """The map that results from joining legs of two maps.

    Args:
        left, right: The maps.
        axes: Two lists of legs. Leg ``axes[0][i]`` of ``left`` joins leg ``axes[1][i]`` of ``right``.
        output: The codomain and the domain of the result. Each open leg is written ``(0, leg)`` if it is one
            of ``left``, and ``(1, leg)`` if of ``right``.
        conjugate: For each map, whether it enters as its adjoint. Its legs keep their numbers.
        planar: Whether to draw the diagram in the plane, with no twist and no braiding. Legs that cross are
            then refused. Anyons need it. See docs/planar.md.

    Returns:
        A :class:`TensorMap` with the legs of ``output``.
    """
    tensors, spaces = _operands("tensorcontract", (left, right))
    adjoints = _flags("tensorcontract", conjugate, 2)
    network = _pairwise_network(spaces, frozen(axes), frozen(output), adjoints, bool(planar))
    return _run(network, tensors, adjoints)


@cached
def _traced_network(
    spaces: tuple[HomSpace, ...], axes: Any, output: Any, adjoints: tuple[bool, ...], is_planar: bool
) -> NetworkPlan:
    labels = tuple(leg for _, leg in _joined_labels("tensortrace", spaces, axes)[0])
    return plan_network(
        "tensortrace", spaces, (labels,), adjoints, None, _pair("tensortrace: output", output), is_planar
    )


@operation
def tensortrace(
    tensor: BlockMap, *, axes: Pair, output: Pair, conjugate: bool = False, planar: bool = False
) -> TensorMap:
    """The partial trace of a map, in which leg ``axes[0][i]`` joins leg ``axes[1][i]``.

    ``output`` lists the other legs as the codomain and the domain of the result. With ``conjugate``, the map
    enters as its adjoint, and its legs keep their numbers. With ``planar``, there is no twist and no
    braiding, and legs that cross are refused: see docs/planar.md.
    """
    tensors, spaces = _operands("tensortrace", (tensor,))
    adjoints = (bool(conjugate),)
    network = _traced_network(spaces, frozen(axes), frozen(output), adjoints, bool(planar))
    return _run(network, tensors, adjoints)


@cached
def _outer_network(spaces: tuple[HomSpace, ...]) -> NetworkPlan:
    left, right = spaces
    first, second = tuple(range(left.numind)), tuple(range(left.numind, left.numind + right.numind))
    output = first[: left.numout] + second[: right.numout], first[left.numout :] + second[right.numout :]
    return plan_network(
        "tensor_product", spaces, (first, second), (False, False), None, output, is_planar=True
    )


@operation
def tensor_product(left: BlockMap, right: BlockMap) -> TensorMap:
    """The tensor product of two maps. On each side it has the legs of ``left``, and then of ``right``."""
    tensors, spaces = _operands("tensor_product", (left, right))
    return _run(_outer_network(spaces), tensors, (False, False))


@cached
def _numbered_labels(
    numouts: tuple[int, ...], given: Any, adjoints: tuple[bool, ...], order: Any, output: Any
) -> tuple[tuple[Labels, ...], Any, tuple[Labels, Labels]]:
    """The labels, the order and the output of ``ncon``, checked and with their defaults."""
    if (
        not isinstance(given, tuple)
        or len(given) != len(numouts)
        or not all(isinstance(row, tuple) for row in given)
    ):
        raise ValueError(
            f"ncon: labels must have a list for each of the {len(numouts)} tensors, got {given!r}."
        )
    labels = tuple(tuple(as_int("ncon: each label", label) for label in row) for row in given)
    counts = Counter(label for row in labels for label in row)
    for label, count in counts.items():
        if label == 0 or count != 1 + (label > 0):
            raise ValueError(
                f"ncon: label {label} occurs {count} time(s). "
                "A positive label must occur twice, a negative one once, and 0 never."
            )
    if output is None:
        sides: tuple[list[int], list[int]] = [], []
        for numout, row, is_adjoint in zip(numouts, labels, adjoints, strict=True):
            for leg, label in enumerate(row):
                sides[(leg >= numout) != is_adjoint].extend([label] * (label < 0))
        output = tuple(tuple(sorted(side, reverse=True)) for side in sides)
    ascending = tuple(sorted(label for label in counts if label > 0))
    return labels, ascending if order is None else order, _pair("ncon: output", output)


@cached
def _numbered_network(
    spaces: tuple[HomSpace, ...],
    given: Any,
    adjoints: tuple[bool, ...],
    order: Any,
    output: Any,
    is_planar: bool,
) -> NetworkPlan:
    numouts = tuple([space.numout for space in spaces])
    labels, order, output = _numbered_labels(numouts, given, adjoints, order, output)
    return plan_network("ncon", spaces, labels, adjoints, order, output, is_planar)


@operation
def ncon(
    tensors: Sequence[BlockMap],
    labels: Sequence[Sequence[int]],
    *,
    conjugate: Sequence[bool] | None = None,
    order: Sequence[int] | str | None = None,
    output: Pair | None = None,
    planar: bool = False,
) -> TensorMap:
    """Contracts a network of maps whose legs are labelled by integers, and returns the resulting map.

    Args:
        tensors: The maps.
        labels: For each map, an integer for each leg. A positive label joins two legs, which must be each
            other's duals. A negative one stays open.
        conjugate: For each map, whether it enters as its adjoint. Its legs keep their labels.
        order: The positive labels in the order of joining, by default ascending. Or a strategy of opt_einsum,
            such as "auto", "greedy" or "optimal". The value does not depend on it.
        output: The negative labels of the result's codomain and domain. By default each open leg stays on its
            side, from -1 down.
        planar: Whether to draw the diagram in the plane, with no twist and no braiding. Legs that cross are
            then refused. Anyons need it. See docs/planar.md.

    Returns:
        A :class:`TensorMap` with the open legs. If there are none, :func:`scalar` gives its value.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> v = t0.space(t0.U1Irrep, {0: 2, 1: 3})
        >>> a = t0.random_normal(0, t0.hom([v, v], [v]), dtype="float64")
        >>> gram = t0.ncon([a, a], [[1, 2, -1], [1, 2, -2]], conjugate=[True, False])
        >>> bool(t0.allclose(gram, a.adjoint() @ a, rtol=1e-12, atol=0))
        True
    """
    operands, spaces = _operands("ncon", tensors)
    adjoints = _flags("ncon", conjugate, len(tensors))
    network = _numbered_network(spaces, frozen(labels), adjoints, frozen(order), frozen(output), bool(planar))
    return _run(network, operands, adjoints)


@portable
class Indexed(NamedTuple):
    tensor: BlockMap
    labels: str | Sequence[str]
    conjugate: bool = False


def idx(tensor: BlockMap, labels: str | Sequence[str], *, conjugate: bool = False) -> Indexed:
    """An operand of :func:`contract`: a map, and a name for each leg, as ``"a,b,c"`` or a sequence.

    With ``conjugate``, the map enters as its adjoint, and its legs keep their names.
    """
    return Indexed(tensor, labels, conjugate)


def _names(text: Any) -> Labels:
    if isinstance(text, str):
        text = tuple(name.strip() for name in text.split(",")) if text.strip() else ()
    if not isinstance(text, tuple) or not all(
        isinstance(name, str) and re.fullmatch(r"[^,;\s]+", name) for name in text
    ):
        raise ValueError(f"contract: labels are names between commas, such as 'a,b,c', got {text!r}.")
    return text


@cached
def _named_network(
    spaces: tuple[HomSpace, ...],
    labels: Any,
    adjoints: tuple[bool, ...],
    order: Any,
    output: Any,
    is_planar: bool,
) -> NetworkPlan:
    sides = output.split(";") if isinstance(output, str) else output
    if not isinstance(sides, (list, tuple)) or len(sides) != 2:
        raise ValueError(
            f"contract: output must be like 'a,b;c' or ('a,b', 'c'), and ';' for a scalar, got {output!r}."
        )
    output = _names(sides[0]), _names(sides[1])
    return plan_network("contract", spaces, tuple(map(_names, labels)), adjoints, order, output, is_planar)


@operation
def contract(
    *operands: Any, output: str | Pair, order: Sequence[str] | str | None = None, planar: bool = False
) -> TensorMap:
    """Contracts a network of maps whose legs have names, and returns the resulting map.

    Args:
        operands: Each is ``(tensor, "a,b,c")``, ``(tensor, "a,b,c", conjugate)`` or an :func:`idx`. A name
            that occurs twice joins two legs, which must be each other's duals.
        output: The open names, as the codomain and the domain: ``"a,b;c"`` or ``("a,b", "c")``.
        order: The joined names in the order of joining, or a strategy of opt_einsum such as "auto". By
            default the operands are joined from left to right.
        planar: Whether to draw the diagram in the plane, with no twist and no braiding. Legs that cross are
            then refused. Anyons need it. See docs/planar.md.

    Returns:
        A :class:`TensorMap` with the legs of ``output``. If there are none, :func:`scalar` gives its value.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> eye = t0.identity(t0.Vect(3))
        >>> t0.contract((eye, "i,j"), (eye, "j,i"), output=";").scalar()
        tensor(3.)
    """
    for operand in operands:
        if not isinstance(operand, (tuple, list)) or len(operand) not in (2, 3):
            raise TypeError(
                f"contract: an operand is (tensor, labels) or idx(tensor, labels), got {operand!r}."
            )
    tensors, spaces = _operands("contract", [operand[0] for operand in operands])
    labels = frozen([operand[1] for operand in operands])
    adjoints = tuple([len(operand) == 3 and bool(operand[2]) for operand in operands])
    network = _named_network(spaces, labels, adjoints, frozen(order), frozen(output), bool(planar))
    return _run(network, tensors, adjoints)
