"""The time of a model's first CUDA call."""

import tempfile
import time

import torch

from benchmarks.harness import duration, in_fresh_process, table
from torch_tensor0.processes import Gbm, Heston


def first_calls() -> list[float]:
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
    if device != "cuda":
        return
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a cache of its own, which would hide the compilation.
        cold, cached = (
            in_fresh_process(first_calls, TENSOR0_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1") for _ in range(2)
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
