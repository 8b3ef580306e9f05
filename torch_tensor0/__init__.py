"""Differentiable stochastic processes and symmetric tensors for PyTorch, on CPU and CUDA.

``processes`` has the models, ``tensor`` the symmetric tensors, and ``stride`` the block primitives under
those. ``torch_tensor0.jax`` offers all three to JAX. ``sdeint`` solves the SDE objects of torchsde.
``finance`` has market data, closed forms and early exercise.

Example:
    >>> from torch_tensor0.processes import Gbm
    >>> Gbm(mu=0.05, sigma=0.2, n=253, seed=1).sample_par(100).shape
    torch.Size([100, 253])
"""

# The two private modules register, on import, the names that old and new files hold.
from torch_tensor0 import _migration, _stored_names, finance, processes, stride, tensor  # noqa: F401
from torch_tensor0._plot import plot
from torch_tensor0.batched import sdeint, sdeint_fallback
from torch_tensor0.engine import Expr, Family, discrete
from torch_tensor0.ops import DeviceError, DeviceInfo, Hardware, HardwareProperties, Refusal, probe_device

__version__ = "0.2.0"
__all__ = [
    "DeviceError",
    "DeviceInfo",
    "Expr",
    "Family",
    "Hardware",
    "HardwareProperties",
    "Refusal",
    "discrete",
    "finance",
    "plot",
    "probe_device",
    "processes",
    "sdeint",
    "sdeint_fallback",
    "stride",
    "tensor",
]
