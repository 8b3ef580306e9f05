"""Errors of a device, and their recovery from the text that native code raises."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

_TAG = re.compile(r"\[tensor0:(refusal:)?(\w+)\] (.*)", re.DOTALL)


class DeviceError(RuntimeError):
    """The error for a device that is missing, cannot run this build, or has failed.

    Attributes:
        kind: ``"unavailable"`` if the device is not there, its driver is too old or this build has no code
            for it; ``"compile"`` if a kernel did not compile for it; ``"launch"`` if a kernel did not run, or
            an earlier one has left the device unusable.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, str(self))


class Refusal(RuntimeError):
    """The error for a question that a :class:`Hardware` cannot answer, or a kernel that it cannot run.

    Attributes:
        kind: ``"no_plane_ops"`` if the threads of a plane (a warp) cannot exchange values;
            ``"unknown_plane_size"`` if the device does not report the width of a plane;
            ``"plane_size_range"`` if it reports several widths; ``"wrong_plane_size"`` if a kernel needs
            another width; ``"shared_memory"`` if a kernel needs more shared memory.
    """

    kind: str


# What torch may have made of an exception of native code.
NATIVE_ERRORS = (RuntimeError, ValueError)


def reraise_typed(error: Exception) -> NoReturn:
    """Raise ``error`` as the type that its tag names (see ``csrc/core/error.h``), or else as it is."""
    tagged = _TAG.match(str(error))
    if tagged is None:
        raise error
    is_refusal, kind, message = tagged.groups()
    if is_refusal:
        refusal = Refusal(message)
        refusal.kind = kind
        raise refusal from None
    if kind == "value":
        raise ValueError(message) from None
    raise (torch.OutOfMemoryError(message) if kind == "memory" else DeviceError(kind, message)) from None


@contextmanager
def typed_errors() -> Iterator[None]:
    """Give the errors of native code in the block their proper types."""
    try:
        yield
    except NATIVE_ERRORS as error:
        reraise_typed(error)
