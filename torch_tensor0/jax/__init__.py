"""The stride primitives, symmetric tensors and processes on ``jax.Array``. docs/jax.md is the manual."""

try:
    import jax as _jax  # noqa: F401
except ImportError as error:
    raise ImportError(
        "torch_tensor0.jax needs JAX 0.10 to 0.12. Run `pip install 'jax>=0.10,<0.13'`."
    ) from error

from torch_tensor0.jax import processes, stride, tensor
from torch_tensor0.jax._conversion import from_jax, to_jax

__all__ = ["from_jax", "processes", "stride", "tensor", "to_jax"]

# Pickles name this module, so that the private one may move.
from_jax.__module__ = to_jax.__module__ = __name__
