"""Between torch and JAX, through DLPack."""

from typing import Any

import jax
import torch

from torch_tensor0 import stride as torch_stride
from torch_tensor0.jax import stride
from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._backend import JAX
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._maps._packed import Packed

# On a GPU, XLA imports a buffer at any address, and then refuses to compute with one that is not aligned.
_ALIGNMENT = 16


def _converted(tree: Any, array_to: Any, classes: dict[str, Any], view: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Packed):
            return classes[leaf._kind]._of(leaf._space, array_to(leaf._data))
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
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return jax.dlpack.from_dlpack(plain.clone() if plain.data_ptr() % _ALIGNMENT else plain)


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
    """A tensor, a map, a view, or nested lists, tuples and dicts of them, in JAX and on the same device.

    The result shares its memory where it can (see docs/jax.md), so do not change the original afterwards.
    """
    return _converted(value, array_to_jax, JAX.classes, stride.StridedView)


def from_jax(value: Any) -> Any:
    """The inverse of :func:`to_jax`. It never copies, so do not change the result, or donate the original."""
    return _converted(value, array_from_jax, TORCH.classes, torch_stride.StridedView)
