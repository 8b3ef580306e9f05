"""Timing and reporting."""

import ctypes
import gc
import importlib
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

Work = Callable[[], Any]
# Makes the work at a multiple of its usual size.
Job = Callable[[int], Work]
TURN_SECONDS = 0.025


def optional(name: str) -> ModuleType | None:
    """A peer that is not installed leaves a dash in the table."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def in_fresh_process(function: Callable[[], Iterable[float]], **environment: str) -> list[float]:
    code = f"from {function.__module__} import {function.__name__} as function; print(*function())"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)
    return [float(word) for word in printed.split()]


def race(contenders: Mapping[str, Work | None], device: str, *, rounds: int = 5) -> dict[str, float]:
    """The median wall-clock seconds of a call, allocation included, after a warm-up.

    Contenders take turns, so that a change in the machine's load falls on all alike. A turn is enough calls
    to last about 25 ms and then one wait for the device, which spreads that wait as a real program would.
    """

    def turn(work: Work, calls: int) -> float:
        start, result = time.perf_counter(), None
        for _ in range(calls):
            result = None
            result = work()
        for part in result if isinstance(result, tuple) else (result,):
            getattr(part, "block_until_ready", lambda: None)()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    present = {name: work for name, work in contenders.items() if work is not None}
    calls = {
        name: math.ceil(TURN_SECONDS / min(turn(work, 1), turn(work, 1))) for name, work in present.items()
    }

    def steady_turn(name: str) -> float:
        # A virtual machine gives back memory that has lain free for seconds, and is slow to get it again.
        if device == "cpu":
            turn(present[name], 1)
        return turn(present[name], calls[name])

    turns = [{name: steady_turn(name) for name in present} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in turns) for name in present}


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(work: Work, device: str) -> int:
    """Beyond what was in use before the call, its result included."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes("VmRSS")
    work()
    return max(resident_bytes("VmHWM") - before, 0)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    value, unit = (seconds * 1e6, "us") if seconds < 1e-4 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"


def beside(times: Mapping[str, float], peer: str) -> str:
    """The peer's time, and how many times faster we are."""
    if peer not in times:
        return "-"
    ratio = times[peer] / times["ours"]
    return f"{duration(times[peer])} ({ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}x)"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
