"""Registers the fake rules of operators whose kernels need all their tensors on one device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._library import LIBRARY
from torch_tensor0.ops._rules import Operator
from torch_tensor0.ops._watching import signature_of


def register_fake_on_one_device(operator: Operator, fake: Callable[..., Any]) -> None:
    """Make ``fake`` the rule of ``operator``, behind the check of devices that its kernels make.

    One meta tensor sends a whole call to the rule, whose result would else be blank memory on a real device.
    """

    def checked(*args: Any) -> Any:
        _require_one_device(operator, args)
        return fake(*args)

    torch.library.register_fake(operator, checked, lib=LIBRARY)


def _require_one_device(operator: Operator, args: Sequence[Any]) -> None:
    devices: dict[str, torch.device] = {}
    for name, value in zip(signature_of(operator), args, strict=False):
        if isinstance(value, Tensor):
            devices[name] = value.device
        elif isinstance(value, (list, tuple)):
            devices |= {
                f"{name}[{i}]": item.device for i, item in enumerate(value) if isinstance(item, Tensor)
            }
    leader = next(iter(devices), "")
    for name, device in devices.items():
        if _identity(device) != _identity(devices[leader]):
            raise ValueError(
                f"{operator.overloadpacket.__name__}: {name} is on {device}, but {leader} is on "
                f"{devices[leader]}. Move them to one device."
            )


def _identity(device: torch.device) -> torch.device:
    """A fake tensor may be on ``cpu:0``, which a real one calls ``cpu``."""
    return device if device.type == "cuda" else torch.device(device.type)
