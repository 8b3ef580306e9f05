"""The memory of a gradient, and the time of a first CUDA call. Each is measured in a fresh process."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.harness import duration, table


def fresh(call: str, **environment: str) -> list[float]:
    code = f"from benchmarks.path_costs import *; print(*{call})"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)
    return [float(word) for word in printed.split()]


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def gradient_memory(device: str, sizes: list[tuple[int, int]]) -> list[int]:
    """The peak so far after each size, so they must come in ascending order of need on a CPU."""
    from benchmarks.paths import HESTON, heston, price

    p = torch.tensor(HESTON, device=device, requires_grad=True)
    price(heston(p), 1).backward()
    before, peaks = _peak_bytes(device), []
    for m, n in sizes:
        price(heston(p, n), m).backward()
        peaks.append(_peak_bytes(device) - before)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
    return peaks


def first_calls() -> list[float]:
    from torch_tensor0.processes import Gbm, Heston

    sigma = torch.ones((), device="cuda", requires_grad=True)
    torch.randint(9, (2,), device="cuda")
    torch.autograd.grad(sigma.double().expand(2).sum(), sigma)
    times = []
    for build in (
        lambda: Heston(2.0, 0.04, sigma, -0.7, 0.05, 256, scheme="euler"),
        lambda: Heston(2.0, 0.04, sigma, -0.7, 0.05, 256),
        lambda: Gbm(0.05, sigma, 256),
    ):
        process = build()
        torch.cuda.synchronize()
        start = time.perf_counter()
        paths = process.sample_par(1000)
        torch.cuda.synchronize()
        middle = time.perf_counter()
        torch.autograd.grad((paths[0] if isinstance(paths, tuple) else paths).sum(), sigma)
        torch.cuda.synchronize()
        times += [middle - start, time.perf_counter() - middle]
    return times


def run(device: str) -> None:
    m = 2**20 if device == "cuda" else 2**16
    sizes = [(m, 256), (m, 2560), (10 * m, 256)]
    peaks = fresh(f"gradient_memory({device!r}, {sizes})")
    rows = (
        [m, n, f"{8 * m / 2**20:.1f} MiB", f"{peak / 2**20:.1f} MiB"]
        for (m, n), peak in zip(sizes, peaks, strict=True)
    )
    table(
        "Peak memory of price and gradient with `at=[-1]`, budget 1 GiB",
        ["Paths", "Points", "Outputs", "Peak"],
        rows,
    )
    if device != "cuda":
        return
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a cache of its own, which would hide the compilation.
        cold, cached = (
            fresh("first_calls()", TENSOR0_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1") for _ in range(2)
        )
    names = [
        f"{model}, {work}"
        for model in ("Heston euler", "Heston qe", "Gbm")
        for work in ("sample", "gradient")
    ]
    rows = (
        [name, duration(first), duration(second)]
        for name, first, second in zip(names, cold, cached, strict=True)
    )
    table("First call in a process, in this order", ["Call", "Compiling", "From the disk cache"], rows)
