"""The fake and vmap rules of the stride operators. Under vmap, the mapped axis is one more batch axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._fakes import register_fake_on_one_device
from torch_tensor0.ops._library import LIBRARY, native
from torch_tensor0.ops._rules import Operator, with_defaults
from torch_tensor0.stride._operators import ACCUMULATE, COPY, DOT, REDUCE, UPDATE, UPDATE_IN_PLACE


def checked_sizes(primitive: str, layout: str, src: Any, dst: Any = None) -> tuple[int, int]:
    """The destination's size and the number of coefficients. A bad layout is refused while tracing."""
    src_size, dst_size, coefficients = native.layout_sizes(layout)
    if objection := native.layout_objection(layout, primitive):
        raise ValueError(f"{primitive}: {objection}")
    for tensor, field, size in ((src, "src_size", src_size), (dst, "dst_size", dst_size)):
        if tensor is not None and (tensor.ndim == 0 or tensor.shape[-1] != size):
            raise ValueError(
                f"{primitive}: a storage has shape {tuple(tensor.shape)}, but the layout has {field}={size}."
            )
    return dst_size, coefficients


def _fake_copy(src: Tensor, layout: str, dtype: torch.dtype | None = None) -> Tensor:
    return src.new_empty(*src.shape[:-1], checked_sizes("copy", layout, src)[0], dtype=dtype)


def _fake_update(src: Tensor, base: Tensor, layout: str, *coefficients: Any) -> Tensor:
    return src.new_empty(*src.shape[:-1], checked_sizes("update", layout, src, base)[0])


def _fake_update_in_place(src: Tensor, base: Tensor, layout: str, *coefficients: Any) -> None:
    checked_sizes("update", layout, src, base)


def _fake_sum(primitive: str, src: Tensor, layout: str, coefficients: Tensor | None = None) -> Tensor:
    return src.new_empty(*src.shape[:-1], checked_sizes(primitive, layout, src)[0])


def _fake_dot(
    left: Tensor, right: Tensor, layout: str, conjugate_left: bool = False, per_record: bool = False
) -> Tensor:
    _, coefficients = checked_sizes("dot", layout, left, right)
    return left.new_empty((*left.shape[:-1], *[coefficients] * per_record))


def storage_in_front(storage: Tensor, dim: int | None, members: int) -> Tensor:
    if storage.dim() == (dim is not None):
        raise ValueError(
            "A stride primitive got a storage that is 0-d under vmap. It needs a last axis of its own."
        )
    return storage.expand(members, *storage.shape) if dim is None else storage.movedim(dim, 0)


def _coefficient_in_front(tensor: Tensor, dim: int | None, batch: torch.Size, per_record: bool) -> Tensor:
    """A coefficient under vmap, with its mapped axis first. ``batch`` starts with that axis too."""
    stacked = tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)
    records = stacked.shape[1:][-1:] or (1,) if per_record else ()
    leading = stacked.shape[1:][: -1 if per_record else None]
    if leading in ((), (1,)):
        if dim is None:
            return tensor
        stacked = stacked.reshape(stacked.shape[0], *[1] * (len(batch) - 1), *records)
    elif leading != batch[1:]:
        raise ValueError(
            f"A coefficient has shape {tuple(stacked.shape[1:])}, which does not match the batch shape "
            f"{tuple(batch[1:])}."
        )
    return stacked.expand(*batch, *records)


def _vmap(
    operator: Operator, storages: int, info: Any, in_dims: tuple[Any, ...], *given: Any
) -> tuple[Tensor | None, int | None]:
    """The vmap rule. The first ``storages`` arguments are storages, and later tensors are coefficients."""
    args = list(with_defaults(operator)(given))
    if operator is UPDATE_IN_PLACE and in_dims[1] is None:
        raise ValueError(
            "update_: under vmap, base must be mapped too, to hold a result for each member. "
            "Use update instead."
        )
    for index, (arg, dim) in enumerate(zip(given, in_dims, strict=True)):
        if index < storages:
            args[index] = storage_in_front(arg, dim, info.batch_size)
        elif isinstance(arg, Tensor):
            args[index] = _coefficient_in_front(
                arg, dim, args[0].shape[:-1], operator in (ACCUMULATE, REDUCE)
            )
    result = operator(*args)
    return result, None if result is None else 0


def _register(operator: Operator, storages: int, fake: Callable[..., Any]) -> None:
    register_fake_on_one_device(operator, fake)
    torch.library.register_vmap(operator, partial(_vmap, operator, storages), lib=LIBRARY)


_register(COPY, 1, _fake_copy)
_register(UPDATE, 2, _fake_update)
_register(UPDATE_IN_PLACE, 2, _fake_update_in_place)
_register(ACCUMULATE, 1, partial(_fake_sum, "accumulate"))
_register(REDUCE, 1, partial(_fake_sum, "reduce"))
_register(DOT, 2, _fake_dot)
