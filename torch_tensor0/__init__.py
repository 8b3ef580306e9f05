"""Differentiable stochastic processes and strided block primitives for PyTorch, on CPU and CUDA."""

from torch_tensor0 import processes, stride, tensor
from torch_tensor0.engine import Expr
from torch_tensor0.ops import DeviceError, DeviceInfo, Hardware, HardwareProperties, Refusal, probe_device

__version__ = "0.1.0"
__all__ = [
    "DeviceError",
    "DeviceInfo",
    "Expr",
    "Hardware",
    "HardwareProperties",
    "Refusal",
    "probe_device",
    "processes",
    "stride",
    "tensor",
]
