"""Symmetric tensors: on a CPU beside Tensor0 and symmray, and on a GPU beside a loop over blocks."""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks.harness import TURN_SECONDS, beside, duration, race, table
from benchmarks.tensor_peers import block_loop, with_symmray
from benchmarks.tensor_work import CASES, SMALL, Case, contraction, spaces_of, values_of
from torch_tensor0 import tensor as t0

# Tensor0 pins its JAX, so it may live in another environment.
PEER_PYTHON = os.environ.get("TENSOR0_PEER_PYTHON", sys.executable)


class Client:
    def __init__(self, library: str, stack: ExitStack) -> None:
        command = [
            PEER_PYTHON if library == "tensor0" else sys.executable,
            "-m",
            "benchmarks.tensor_work",
            library,
        ]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def clients(stack: ExitStack, library: str = "ours") -> dict[str, Client]:
    has_peer = subprocess.run([PEER_PYTHON, "-c", "import tensor0"], capture_output=True).returncode == 0
    return {"ours": Client(library, stack)} | ({"tensor0": Client("tensor0", stack)} if has_peer else {})


def first_call(
    servers: dict[str, Client], request: tuple[Any, ...], expected: float | None
) -> dict[str, float]:
    times = {}
    for server in servers.values():
        server.ask(*request)
    for name, server in servers.items():
        times[name], value = server.ask("time", 1)
        expected = value if expected is None else expected
        assert math.isclose(value, expected, rel_tol=1e-9), (name, request, value, expected)
    return times


def warm(servers: dict[str, Client]) -> dict[str, float]:
    """Like ``race``, across processes. The pause lets the other's threads stop spinning."""
    calls = {name: math.ceil(2 * TURN_SECONDS / server.ask("time", 2)[0]) for name, server in servers.items()}

    def turn(name: str) -> float:
        time.sleep(0.02)
        servers[name].ask("time", 1)
        return servers[name].ask("time", calls[name])[0]

    turns = [{name: turn(name) for name in servers} for _ in range(7)]
    return {name: statistics.median(times[name] for times in turns) for name in servers}


def mean_ratio(results: list[dict[str, float]], peer: str) -> str:
    ratios = [times[peer] / times["ours"] for times in results if peer in times]
    return f"{statistics.geometric_mean(ratios):.3g}x" if ratios else "-"


def tensors_of(case: Case, device: str) -> list[t0.TensorMap]:
    return [
        t0.TensorMap(s, torch.from_numpy(values_of(t0.storage_dim(s))).to(device))
        for s in spaces_of(t0, case)
    ]


def network_rows(servers: dict[str, Client]) -> Iterator[list[str]]:
    colds, warms = [], []
    for number, case in enumerate(CASES):
        colds.append(cold := first_call(servers, ("network", number), case.value))
        warms.append(times := warm(servers))
        times |= race(with_symmray(case, tensors_of(case, "cpu")), "cpu", rounds=3)
        if modes := [seconds for name, seconds in times.items() if name.startswith("symmray")]:
            times["symmray"] = min(modes)
        yield [
            case.name,
            duration(times["ours"]),
            beside(times, "tensor0"),
            beside(times, "symmray"),
            duration(cold["ours"]),
            beside(cold, "tensor0"),
        ]
    yield [
        "Geometric mean",
        "",
        mean_ratio(warms, "tensor0"),
        mean_ratio(warms, "symmray"),
        "",
        mean_ratio(colds, "tensor0"),
    ]


def small_rows(servers: dict[str, Client]) -> Iterator[list[Any]]:
    for family in SMALL:
        for operation in ("permute", "@", "norm"):
            first_call(servers, request := ("small", family, operation), None)
            times = warm(servers)
            yield [
                f"{family} `{operation}`",
                servers["ours"].ask(*request),
                duration(times["ours"]),
                beside(times, "tensor0"),
            ]


def bell(peak: int, labels: int) -> list[int]:
    return [math.ceil(peak * math.exp(-2 * (label / labels) ** 2)) for label in range(labels)]


GPU_CASES = {
    "many small": [
        Case("MPO", "U1", {"V": bell(160, 100), "W": [2, 1, 1], "P": [1, 1]}),
        Case("MPO", "SU2", {"V": bell(160, 100), "W": [2, 1, 1], "P": [1, 1, 1]}),
        Case("PEPO", "U1", {"D": [2, 1], "W": [2, 1], "P": [1, 1], "E": bell(32, 12)}),
        Case("PEPO", "SU2", {"D": [2, 1], "W": [2, 1], "P": [1, 1], "E": bell(48, 12)}),
    ],
    "few large": [
        Case("MPO", "U1", {"V": [4096, 3072], "W": [2, 1], "P": [1, 1]}),
        Case("MPO", "SU2", {"V": [4096, 4096, 2048], "W": [2, 1], "P": [1, 1]}),
        Case("PEPO", "U1", {"D": [3, 1], "W": [2], "P": [2], "E": [384, 256]}),
        Case("PEPO", "SU2", {"D": [3, 2], "W": [2], "P": [2], "E": [384, 256]}),
    ],
}


def gpu_rows() -> Iterator[list[Any]]:
    for kind, cases in GPU_CASES.items():
        for case in cases:
            tensors, function = tensors_of(case, "cuda"), contraction(t0, case)
            loop, calls = block_loop(case, tensors)
            torch.cuda.reset_peak_memory_stats()
            value, peak = function(tensors), torch.cuda.max_memory_allocated() / 2**30
            torch.testing.assert_close(value, loop(), rtol=1e-9, atol=0)
            times = race({"ours": lambda f=function, x=tensors: f(x), "loop": loop}, "cuda", rounds=3)
            yield [case.name, kind, calls, f"{peak:.1f} GiB", duration(times["ours"]), beside(times, "loop")]
            torch.cuda.empty_cache()


def run(device: str) -> None:
    if device == "cuda":
        return table(
            "Networks, float64",
            ["Network", "Blocks", "Calls of the loop", "Peak", "Ours", "Loop"],
            gpu_rows(),
        )
    with ExitStack() as stack:
        servers = clients(stack)
        header = ["Network", "Warm", "Jitted Tensor0", "symmray", "First call", "Tensor0"]
        table("Networks, float64", header, network_rows(servers))
        table("Small eager calls", ["Call", "Entries", "Ours", "Eager Tensor0"], small_rows(servers))
