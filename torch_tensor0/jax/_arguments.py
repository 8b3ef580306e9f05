"""Conversions of what people pass, to JAX's types."""

from typing import Any

import jax
import jax.numpy as jnp
import torch

from torch_tensor0.ops._arguments import as_dtype


def as_jax_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a torch.Tensor. Convert it with torch_tensor0.jax.to_jax.")
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array or a number, got {value!r}.") from None


def as_jax_dtype(value: Any) -> Any:
    """``value`` as a dtype of JAX. With x64 off, JAX warns of a 64-bit one and gives the 32-bit one."""
    if isinstance(value, (str, torch.dtype)):
        value = jnp.dtype(str(as_dtype(value)).removeprefix("torch."))
    usable = jax.dtypes.canonicalize_dtype(value)
    return usable if usable == jnp.dtype(value) else jnp.zeros((), value).dtype


def as_jax_device(value: Any) -> Any:
    """``value`` as a device of JAX, if it is a name such as ``"cuda:1"`` or torch's. Else it is kept."""
    if not isinstance(value, (str, torch.device)):
        return value
    backend, _, index = str(value).partition(":")
    try:
        return jax.devices(backend)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        raise ValueError(f"JAX has no device {str(value)!r}. Its default ones are {jax.devices()}.") from None


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
