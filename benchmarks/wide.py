"""The first call of a wide model, and the gradient in every entry of a table of leverages."""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from benchmarks.harness import Work, duration, in_fresh_process, race, table
from catalogue.example import Example
from catalogue.markets import HESTON
from catalogue.wide import leverage_table, wide_example
from torch_tensor0.processes import HestonSlv

# The example, its width and its grid points.
FIRST_CALLS = {
    "`MultiGbm`, 30 assets": ("MultiGbm-exact", 30, 53),
    "`MultiGbm`, 100 assets": ("MultiGbm-exact", 100, 53),
    "`Lmm`, 80 forwards": ("Lmm-tenor-predictor_corrector", 80, 81),
    "`ARp`, 1,024 lags": ("ARp", 1024, 2048),
}
TABLES = ((2, 10), (20, 100), (200, 1000))
SLV_POINTS = 253


def leaves_of(values: dict[str, Any], device: str) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(value, device=device, requires_grad=True) for name, value in values.items()}


def last_value(process: Any, m: int) -> torch.Tensor:
    paths = process.sample_par(m, at=[-1])
    return (paths[0] if isinstance(paths, tuple) else paths).square().mean()


def with_gradients(example: Example, n: int, m: int, device: str) -> Work:
    """Builds the process now. The work is a mean over its paths, and the gradient in every parameter."""
    leaves = leaves_of(example.values, device)
    wrt = [leaf for name, leaf in leaves.items() if name not in example.refused.split()]
    process = example.build(n, **leaves)
    if not wrt:
        return partial(last_value, process, m)
    return lambda: torch.autograd.grad(last_value(process, m), wrt)


def first_calls() -> Iterator[float]:
    device = os.environ["BENCHMARK_DEVICE"]
    # Torch loads its own kernels and libraries on their first use, whatever the model.
    matrix = torch.eye(40, dtype=torch.float64, device=device, requires_grad=True)
    torch.autograd.grad(torch.linalg.cholesky(matrix).square().mean(), matrix)[0].cpu()
    for name, width, n in FIRST_CALLS.values():
        example, marks = wide_example(name, width), [time.perf_counter()]
        work = with_gradients(example, n, 1024, device)
        for _ in range(2):
            marks.append(time.perf_counter())
            work()[0].cpu()
        marks.append(time.perf_counter())
        yield from (later - earlier for earlier, later in pairwise(marks))


def first_call_rows(device: str) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a cache of its own, which would hide the compilation.
        environment = {"TENSOR0_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1", "BENCHMARK_DEVICE": device}
        times = iter(in_fresh_process(first_calls, **environment))
    for name in FIRST_CALLS:
        yield [name, *(duration(next(times)) for _ in range(3))]


def table_row(times: int, spots: int, m: int, device: str) -> list[str]:
    knots, dates, values = (torch.tensor(x, device=device) for x in leverage_table(times, spots).values())
    model = HestonSlv(**HESTON, eta=0.7, leverage=(knots, dates, values.requires_grad_()), n=SLV_POINTS)

    def price() -> torch.Tensor:
        return (model.sample_par(m, at=[-1]).s - HESTON["s0"]).relu().mean()

    work = {"price": torch.no_grad()(price), "both": lambda: torch.autograd.grad(price(), values)}
    alone, both = race(work, device).values()
    return [f"{times} x {spots}", duration(alone), duration(both), f"{both / alone:.1f}"]


def run(device: str) -> None:
    header = ["Model", "Building", "First call", "Second call"]
    table("1,024 paths and every gradient, with nothing compiled yet", header, first_call_rows(device))
    m = 2**20 if device == "cuda" else 2**15
    table(
        f"A call under `HestonSlv`, {m} paths of {SLV_POINTS - 1} steps, float32",
        ["Times x spots", "Price", "Price and the gradient in every entry", "In prices"],
        (table_row(*shape, m, device) for shape in TABLES),
    )
