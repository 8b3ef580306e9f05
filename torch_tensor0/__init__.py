"""Differentiable stochastic processes and strided block primitives for PyTorch, on CPU and CUDA."""

from torch_tensor0 import _migration, processes, stride, tensor  # noqa: F401  (_migration opens old files)
from torch_tensor0._plot import plot
from torch_tensor0.engine import Expr, Family, discrete
from torch_tensor0.ops import DeviceError, DeviceInfo, Hardware, HardwareProperties, Refusal, probe_device

__version__ = "0.1.0"
__all__ = [
    "DeviceError",
    "DeviceInfo",
    "Expr",
    "Family",
    "Hardware",
    "HardwareProperties",
    "Refusal",
    "discrete",
    "plot",
    "probe_device",
    "processes",
    "stride",
    "tensor",
]
