"""Between torch and JAX, through DLPack."""

from typing import Any

import jax
import torch

from torch_tensor0 import stride as torch_stride
from torch_tensor0.jax import stride
from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._backend import JAX
from torch_tensor0.tensor._backends._backend import Backend
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._maps._packed import Packed, data_of, with_arrays

# On a GPU, XLA imports a buffer at any address, and then refuses to compute with one that is not aligned.
_ALIGNMENT = 16


def _converted(tree: Any, array_to: Any, backend: Backend, view: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Packed):
            return with_arrays(leaf, backend, array_to(data_of(leaf)))
        if isinstance(leaf, torch_stride.StridedView):
            return view(array_to(leaf.data), leaf.sizes, leaf.strides, leaf.offset)
        return array_to(leaf)

    return jax.tree.map(
        convert, tree, is_leaf=lambda leaf: isinstance(leaf, (Packed, torch_stride.StridedView))
    )


def array_to_jax(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.requires_grad:
        raise ValueError("to_jax: the tensor requires a gradient, which JAX cannot give it. Detach it first.")
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return jax.dlpack.from_dlpack(dense.clone() if dense.data_ptr() % _ALIGNMENT else dense)


def array_from_jax(array: Any) -> Any:
    if not isinstance(array, jax.Array):
        return array
    if is_traced(array):
        raise TypeError(
            "from_jax: the array is being traced, so it has no memory. Call it outside jit, grad and vmap."
        )
    if len(array.devices()) > 1:
        raise ValueError(
            f"from_jax: the array lies on {len(array.devices())} devices. Move it to one with jax.device_put."
        )
    return torch.utils.dlpack.from_dlpack(array)


def to_jax(value: Any) -> Any:
    """Converts torch tensors, maps, sector vectors and views to their JAX forms, on the same device.

    ``value`` is one of those, or nested lists, tuples and dicts of them, whose other leaves stay as they are.
    A tensor that requires a gradient is refused. The result shares its memory where it can (see docs/jax.md),
    so do not change the original afterwards.

    Example:
        >>> import torch
        >>> from torch_tensor0.jax import from_jax, to_jax
        >>> from_jax(2 * to_jax(torch.arange(3.0)))
        tensor([0., 2., 4.])
    """
    return _converted(value, array_to_jax, JAX, stride.StridedView)


def from_jax(value: Any) -> Any:
    """Converts JAX arrays, maps, sector vectors and views to their torch forms, on the same device.

    ``value`` is one of those, or nested lists, tuples and dicts of them, whose other leaves stay as they are.
    Each array must lie on one device, and not be traced. Nothing is copied, so do not change the result, or
    donate the original.
    """
    return _converted(value, array_from_jax, TORCH, torch_stride.StridedView)
