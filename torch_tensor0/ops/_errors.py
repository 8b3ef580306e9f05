"""Errors of a device, and their recovery from the text that native code raises."""

import re
from typing import Any, NoReturn

import torch

_TAG = re.compile(r"\[tensor0:(\w+)\] (.*)", re.DOTALL)


class DeviceError(RuntimeError):
    """A device is missing or has failed.

    Attributes:
        kind: ``"unavailable"`` if the device is not there, ``"compile"`` if a kernel did not compile for it,
            or ``"launch"`` if one did not run.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, str(self))


def reraise_typed(error: RuntimeError) -> NoReturn:
    """Raise ``error`` as the type that its tag names (see ``csrc/core/error.h``), or else as it is."""
    tagged = _TAG.match(str(error))
    if tagged is None:
        raise error
    kind, message = tagged.groups()
    raise (torch.OutOfMemoryError(message) if kind == "memory" else DeviceError(kind, message)) from None
