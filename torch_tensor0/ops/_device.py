"""Finds out whether a device can run our kernels."""

from typing import NamedTuple

import torch

from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._errors import DeviceError, reraise_typed
from torch_tensor0.ops._library import native

DeviceLike = str | int | torch.device


class DeviceInfo(NamedTuple):
    """What :func:`probe_device` found. ``backend`` is ``"cpu"`` or ``"cuda"``."""

    name: str
    backend: str
    precisions: tuple[str, ...]


@constant_under_compile
def _cuda_devices() -> tuple[int, int]:
    """The number of CUDA devices, and the index of the current one."""
    return (torch.cuda.device_count(), torch.cuda.current_device()) if torch.cuda.is_available() else (0, 0)


def resolve_device(device: DeviceLike) -> torch.device:
    """``device`` with its index filled in, once it is known to exist."""
    if not isinstance(device, str | int | torch.device):
        raise TypeError(f"device must be a string such as 'cuda:0' or a torch.device, got {device!r}.")
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    backend, colon, index = name.partition(":")
    if backend not in ("cpu", "cuda"):
        raise ValueError(f"device {name!r}: torch-tensor0 has no {backend!r} backend. Use 'cpu' or 'cuda'.")
    if colon and not index.isdecimal():
        raise ValueError(f"device {name!r} has no valid index. Write it like '{backend}:0'.")
    if backend == "cpu":
        return torch.device("cpu")
    if not native.WITH_CUDA:
        raise ValueError(
            f"device {name!r}: this build of torch-tensor0 has no CUDA kernels. "
            "Reinstall it with nvcc on the path and TENSOR0_CUDA=1."
        )
    count, current = _cuda_devices()
    if int(index or 0) >= count:
        remedy = "Choose one of them" if count else "Check the driver and that torch is a CUDA build"
        raise DeviceError(
            "unavailable",
            f"{name} is not available: torch sees {count} CUDA device(s). {remedy}, or use 'cpu'.",
        )
    return torch.device("cuda", int(index) if index else current)


def native_hardware(device: DeviceLike) -> native.Hardware:
    resolved = resolve_device(device)
    if resolved.type == "cpu":
        return native.cpu_hardware(torch.get_num_threads())
    try:
        return native.cuda_hardware(resolved.index)
    except RuntimeError as error:
        reraise_typed(error)


def probe_device(device: DeviceLike = "cpu") -> DeviceInfo:
    """Describe ``device``.

    Raises:
        DeviceError: With ``kind == "unavailable"``, if the device is not there.
        ValueError: If the backend does not exist or is not in this build.
    """
    properties = native_hardware(device).properties()
    return DeviceInfo(properties["name"], properties["backend"], ("f32", "f64"))
