"""Asks NVIDIA's driver what it can run, and which cards it sees."""

import ctypes
from dataclasses import dataclass

# From CUdevice_attribute in cuda.h.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]  # The newest release of CUDA that it supports.
    cards: tuple[tuple[int, int], ...]  # The compute capability of each visible card.


def find_driver(library: str = "libcuda.so.1") -> Driver | None:
    """The driver of this machine, or None if it has no driver or no visible card."""
    try:
        cuda = ctypes.CDLL(library)
    except OSError:
        return None
    if cuda.cuInit(0) != 0:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := getattr(cuda, function)(ctypes.byref(answer), *arguments):
            raise SystemExit(
                f"NVIDIA's driver failed in {function}, with error {status}. "
                "Set CUDA_VISIBLE_DEVICES to an empty string to build without asking it."
            )
        return answer.value

    def capability(device: int) -> tuple[int, int]:
        major = ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        return major, ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)

    version = ask("cuDriverGetVersion")
    cards = tuple(capability(ask("cuDeviceGet", ordinal)) for ordinal in range(ask("cuDeviceGetCount")))
    return Driver((version // 1000, version % 1000 // 10), cards) if cards else None
