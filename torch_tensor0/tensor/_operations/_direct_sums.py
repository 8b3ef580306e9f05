"""Maps on direct sums of spaces. In each sector of a sum, the summands follow one another in order."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import Any

from torch_tensor0.ops._caches import cached
from torch_tensor0.stride._primitives import common_batch
from torch_tensor0.tensor._backends._backend import Backend
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import as_map
from torch_tensor0.tensor._maps._packed import backend_of, new_container
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap, map_from_whole, whole_of
from torch_tensor0.tensor._planning._plans import Plan, plan_from_table
from torch_tensor0.tensor._planning._structure import structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace, hom, require_same_legs
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, as_spaces, direct_sum
from torch_tensor0.tensor._symmetry._sectors import Label


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands, which a user gave as separate arguments or as one list."""
    is_list = len(arguments) == 1 and isinstance(arguments[0], Iterable)
    return tuple(arguments[0]) if is_list else arguments


def _sum_of(caller: str, legs: tuple[ElementarySpace, ...]) -> ElementarySpace:
    for leg in legs[1:]:
        if leg.is_dual != legs[0].is_dual:
            raise ValueError(f"{caller}: only one of {legs[0]!r} and {leg!r} is dual. Use flip on it.")
    return direct_sum(legs)


def _joined_space(joined: str, spaces: tuple[HomSpace, ...]) -> HomSpace:
    """The space in which the side ``joined``, ``"domain"`` or ``"codomain"``, is the sum of those given."""
    caller, shared = f"cat{joined}", "codomain" if joined == "domain" else "domain"
    common = getattr(spaces[0], shared)
    for number, space in enumerate(spaces):
        if (count := len(getattr(space, joined))) != 1:
            raise ValueError(
                f"{caller}: the {joined} of map {number} has {count} legs, but must have one. "
                "Use repartition or permute to leave there only the leg to be summed."
            )
        names = f"the {shared} of map 0", f"map {number}"
        require_same_legs(caller, common, getattr(space, shared), names)
    total = _sum_of(caller, tuple([getattr(space, joined)[0] for space in spaces]))
    return hom(common, total) if joined == "domain" else hom(total, common)


@cached
def _joining(joined: str, spaces: tuple[HomSpace, ...]) -> tuple[HomSpace, Plan]:
    """The space of the concatenation, and the plan to it from the packed arrays laid end to end."""
    target = _joined_space(joined, spaces)
    structure = structure_of(target)
    filled = Counter[Label]()  # How far into each block of the target the next piece starts.
    table, start = [], 0
    for part in map(structure_of, spaces):
        for coupled, (offset, rows, columns) in part.blocks.items():
            block = structure.blocks[coupled]
            corner = block.offset + filled[coupled]
            table.append((start + offset, corner, rows, columns, columns, 1, block.columns, 1))
            filled[coupled] += columns if joined == "domain" else rows * columns
        start += part.size
    return target, plan_from_table(table, None, (start, structure.size))


def _concatenated(joined: str, arguments: tuple[Any, ...]) -> TensorMap:
    caller, tensors = f"cat{joined}", _listed(arguments)
    if not tensors:
        raise ValueError(f"{caller} needs at least one map.")
    backend = backend_of(as_map(caller, tensors[0]))
    spaces = tuple([as_map(caller, tensor, tensors[0]).space for tensor in tensors])
    target, plan = _joining(joined, spaces)

    xp, arrays = backend.xp, [whole_of(tensor) for tensor in tensors]
    dtype = reduce(xp.promote_types, [array.dtype for array in arrays])
    arrays = [backend.cast(array, dtype) for array in arrays]
    if any(array.ndim > 1 for array in arrays):
        batch = common_batch(caller, *[array.shape[:-1] for array in arrays])
        arrays = [xp.broadcast_to(array, (*batch, array.shape[-1])) for array in arrays]
    return map_from_whole(target, backend.move(plan, xp.concatenate(arrays, -1)), *tensors)


@operation
def catdomain(*tensors: BlockMap | Iterable[BlockMap]) -> TensorMap:
    """The maps side by side, as one map from the :func:`direct_sum` of their domains.

    The maps are separate arguments, or one list. They have the same codomain, and one leg each as a domain.
    The result times the i-th of the :func:`injections` of those legs is the i-th map.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> v = t0.space(t0.U1Irrep, {0: 1, 1: 2})
        >>> t0.catdomain(t0.identity(v), 2 * t0.identity(v)).block(1)
        tensor([[1., 0., 2., 0.],
                [0., 1., 0., 2.]])
    """
    return _concatenated("domain", tensors)


@operation
def catcodomain(*tensors: BlockMap | Iterable[BlockMap]) -> TensorMap:
    """The maps one above another, as one map to the :func:`direct_sum` of their codomains.

    The maps are separate arguments, or one list. They have the same domain, and one leg each as a codomain.
    The adjoint of the i-th of the :func:`injections` of those legs times the result is the i-th map.
    """
    return _concatenated("codomain", tensors)


@cached
def _injecting(summands: tuple[ElementarySpace, ...]) -> tuple[tuple[HomSpace, Plan], ...]:
    """The space of each injection, and the plan that copies one value to its shifted diagonals."""
    total = _sum_of("injections", summands)
    first_rows, injecting = Counter[Label](), []
    for summand in summands:
        space, table = hom(total, summand), []
        structure = structure_of(space)
        for coupled, (offset, _, columns) in structure.blocks.items():
            table.append((0, offset + first_rows[coupled] * columns, columns, 0, columns + 1))
            first_rows[coupled] += columns
        injecting.append((space, plan_from_table(table, None, (1, structure.size))))
    return tuple(injecting)


def injections_in(backend: Backend, spaces: tuple[Any, ...], dtype: Any, device: Any) -> tuple[Any, ...]:
    summands = as_spaces("injections", _listed(spaces))
    one = backend.filled(1, 1.0, backend.as_array(0.0, dtype, device))
    return tuple(
        new_container(backend, "TensorMap", space, backend.move(plan, one))
        for space, plan in _injecting(summands)
    )


@operation
def injections(
    *spaces: ElementarySpace | Iterable[ElementarySpace], dtype: Any = None, device: Any = None
) -> tuple[TensorMap, ...]:
    """The isometry from each of the ``spaces`` into their :func:`direct_sum`. Its adjoint projects back.

    The spaces are separate arguments, or one list. In each sector they follow one another in that order.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> first, second = t0.injections(t0.Vect(2), t0.Vect(1))
        >>> second.to_dense().flatten()
        tensor([0., 0., 1.])
    """
    return injections_in(TORCH, spaces, dtype, device)
