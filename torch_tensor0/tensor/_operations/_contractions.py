"""Four ways to write a tensor network. Each becomes labels, and then a NetworkPlan."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_tensor0.ops._arguments import as_int, frozen
from torch_tensor0.tensor._caches import cached
from torch_tensor0.tensor._compiling import operation, portable
from torch_tensor0.tensor._maps._block_vector import BlockMap, as_map
from torch_tensor0.tensor._maps._tensor_map import TensorMap
from torch_tensor0.tensor._planning._networks import Labels, NetworkPlan, plan_network
from torch_tensor0.tensor._spaces._hom import HomSpace, as_legs

Pair = tuple[Sequence[Any], Sequence[Any]]


def _operands(name: str, tensors: Sequence[Any]) -> tuple[list[TensorMap], tuple[HomSpace, ...]]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}: tensors must be a list of maps, got {type(tensors).__name__}.")
    full = [as_map(name, tensor, tensors[0]).to_tensor_map() for tensor in tensors]
    return full, tuple([tensor._space for tensor in full])


def _run(network: NetworkPlan, tensors: list[TensorMap], adjoints: Sequence[bool]) -> TensorMap:
    backend = tensors[0]._backend
    slots = [
        backend.conj(t._whole()) if is_adjoint else t._whole()
        for t, is_adjoint in zip(tensors, adjoints, strict=True)
    ]
    return tensors[0]._result(network.space, backend.contract(network, slots), *tensors[1:])


def _pair(name: str, value: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    if not (isinstance(value, tuple) and len(value) == 2 and all(isinstance(side, tuple) for side in value)):
        raise TypeError(f"{name} must be a pair of sequences, got {value!r}.")
    return value


def _flags(name: str, conjugate: Any, count: int) -> tuple[bool, ...]:
    flags = (False,) * count if conjugate is None else frozen(conjugate)
    if not isinstance(flags, tuple) or len(flags) != count:
        raise ValueError(
            f"{name}: conjugate must have a flag for each of the {count} tensors, got {conjugate!r}."
        )
    return tuple([bool(flag) for flag in flags])


def _joined_labels(name: str, spaces: Sequence[HomSpace], axes: Any) -> list[list[tuple[int, int]]]:
    """Leg i of operand k has the label (k, i), unless it is the second of a joined pair."""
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


@cached(512)
def _pairwise_network(
    spaces: tuple[HomSpace, ...], axes: Any, output: Any, adjoints: tuple[bool, ...]
) -> NetworkPlan:
    labels = tuple(map(tuple, _joined_labels("tensorcontract", spaces, axes)))
    return plan_network(
        "tensorcontract", spaces, labels, adjoints, None, _pair("tensorcontract: output", output)
    )


@operation
def tensorcontract(
    left: BlockMap, right: BlockMap, *, axes: Pair, output: Pair, conjugate: Sequence[bool] = (False, False)
) -> TensorMap:
    """Joins the legs ``axes[0]`` of ``left`` to ``axes[1]`` of ``right``.

    ``output`` lists the codomain and the domain, each leg as (0 or 1 for its tensor, its number there).
    """
    (tensors, spaces), adjoints = (
        _operands("tensorcontract", (left, right)),
        _flags("tensorcontract", conjugate, 2),
    )
    return _run(_pairwise_network(spaces, frozen(axes), frozen(output), adjoints), tensors, adjoints)


@operation
def tensortrace(tensor: BlockMap, *, axes: Pair, output: Pair, conjugate: bool = False) -> TensorMap:
    """Joins the legs ``axes[0]`` to the legs ``axes[1]``. ``output`` lists the codomain and the domain."""
    (tensors, spaces), adjoints = _operands("tensortrace", (tensor,)), (bool(conjugate),)
    labels = tuple(leg for _, leg in _joined_labels("tensortrace", spaces, frozen(axes))[0])
    return _run(
        plan_network(
            "tensortrace", spaces, (labels,), adjoints, None, _pair("tensortrace: output", frozen(output))
        ),
        tensors,
        adjoints,
    )


@operation
def tensor_product(left: BlockMap, right: BlockMap) -> TensorMap:
    """The codomains side by side, and the domains likewise."""
    (tensors, spaces), adjoints = _operands("tensor_product", (left, right)), (False, False)
    first, second = left.allind, tuple(left.numind + leg for leg in right.allind)
    output = first[: left.numout] + second[: right.numout], first[left.numout :] + second[right.numout :]
    return _run(
        plan_network("tensor_product", spaces, (first, second), adjoints, None, output), tensors, adjoints
    )


@cached(512)
def _numbered_network(
    spaces: tuple[HomSpace, ...], given: Any, adjoints: tuple[bool, ...], order: Any, output: Any
) -> NetworkPlan:
    if (
        not isinstance(given, tuple)
        or len(given) != len(spaces)
        or not all(isinstance(row, tuple) for row in given)
    ):
        raise ValueError(
            f"ncon: labels must have a list for each of the {len(spaces)} tensors, got {given!r}."
        )
    labels = tuple(tuple(as_int("ncon: each label", label) for label in row) for row in given)
    counts = Counter(label for row in labels for label in row)
    for label, count in counts.items():
        if label == 0 or count != 1 + (label > 0):
            raise ValueError(
                f"ncon: label {label} occurs {count} time(s). "
                "A positive label must occur twice, a negative one "
                "once, and 0 never."
            )
    if output is None:
        sides: tuple[list[int], list[int]] = [], []
        for space, row, is_adjoint in zip(spaces, labels, adjoints, strict=True):
            for leg, label in enumerate(row):
                sides[(leg >= space.numout) != is_adjoint].extend([label] * (label < 0))
        output = tuple(tuple(sorted(side, reverse=True)) for side in sides)
    ascending = tuple(sorted(label for label in counts if label > 0))
    return plan_network(
        "ncon", spaces, labels, adjoints, ascending if order is None else order, _pair("ncon: output", output)
    )


@operation
def ncon(
    tensors: Sequence[BlockMap],
    labels: Sequence[Sequence[int]],
    *,
    conjugate: Sequence[bool] | None = None,
    order: Sequence[int] | str | None = None,
    output: Pair | None = None,
) -> TensorMap:
    """Joins the legs that share a positive label. Negative labels stay open, on their side, from -1 down.

    ``order`` lists the positive labels, by default ascending, or names a strategy of opt_einsum: "auto",
    "greedy", "optimal", "dp" and so on. A tensor whose flag in ``conjugate`` is set enters as its adjoint.
    """
    (operands, spaces), adjoints = _operands("ncon", tensors), _flags("ncon", conjugate, len(tensors))
    return _run(
        _numbered_network(spaces, frozen(labels), adjoints, frozen(order), frozen(output)), operands, adjoints
    )


@portable
class Indexed(NamedTuple):
    tensor: BlockMap
    labels: str | Sequence[str]
    conjugate: bool = False


def idx(tensor: BlockMap, labels: str | Sequence[str], *, conjugate: bool = False) -> Indexed:
    """An operand of :func:`contract`."""
    return Indexed(tensor, labels, conjugate)


def _names(text: Any) -> Labels:
    if isinstance(text, str):
        text = tuple(name.strip() for name in text.split(",")) if text.strip() else ()
    if not isinstance(text, tuple) or not all(
        isinstance(name, str) and re.fullmatch(r"[^,;\s]+", name) for name in text
    ):
        raise ValueError(f"contract: labels are names between commas, such as 'a,b,c', got {text!r}.")
    return text


@cached(512)
def _named_network(
    spaces: tuple[HomSpace, ...], labels: Any, adjoints: tuple[bool, ...], order: Any, output: Any
) -> NetworkPlan:
    sides = output.split(";") if isinstance(output, str) else output
    if not isinstance(sides, (list, tuple)) or len(sides) != 2:
        raise ValueError(
            f"contract: output must be like 'a,b;c' or ('a,b', 'c'), and ';' for a scalar, got {output!r}."
        )
    return plan_network(
        "contract", spaces, tuple(map(_names, labels)), adjoints, order, (_names(sides[0]), _names(sides[1]))
    )


@operation
def contract(*operands: Any, output: str | Pair, order: Sequence[str] | str | None = None) -> TensorMap:
    """Joins the legs that share a name. An operand is ``idx(...)`` or ``(tensor, "a,b,c"[, conjugate])``.

    ``order`` is as for :func:`ncon`. Without it, the operands are joined from left to right.
    """
    for operand in operands:
        if not isinstance(operand, (tuple, list)) or len(operand) not in (2, 3):
            raise TypeError(
                f"contract: an operand is (tensor, labels) or idx(tensor, labels), got {operand!r}."
            )
    tensors, spaces = _operands("contract", [operand[0] for operand in operands])
    labels = frozen([operand[1] for operand in operands])
    adjoints = tuple([len(operand) == 3 and bool(operand[2]) for operand in operands])
    return _run(_named_network(spaces, labels, adjoints, frozen(order), frozen(output)), tensors, adjoints)
