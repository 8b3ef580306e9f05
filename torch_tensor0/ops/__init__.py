"""The door to native code and to torch: loading, devices, errors, and every private name of torch."""

from torch_tensor0.ops._device import DeviceInfo, probe_device
from torch_tensor0.ops._errors import DeviceError, Refusal
from torch_tensor0.ops._hardware import Hardware, HardwareProperties

__all__ = ["DeviceError", "DeviceInfo", "Hardware", "HardwareProperties", "Refusal", "probe_device"]
