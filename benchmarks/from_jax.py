"""Our operators called from JAX, beside the same calls from torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import jax
import torch

from benchmarks import paths, tensors
from benchmarks.harness import beside, duration, race, table
from benchmarks.tensor_work import CASES
from torch_tensor0 import processes, stride, tensor
from torch_tensor0.jax import processes as jax_processes
from torch_tensor0.jax import stride as jax_stride
from torch_tensor0.jax import to_jax


def transposing(side: int) -> stride.Layout:
    return stride.Layout([stride.Record((side, side), (1, side), 0, (side, 1), 0)], side**2, side**2)


def jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    compiled = jax.jit(function)
    return lambda: compiled(*arguments)


def row(
    name: str, from_torch: Callable[[], Any], from_jax: Callable[[], Any], device: str, scan: Any = None
) -> list[str]:
    times = race({"torch": from_torch, "ours": from_jax, "scan": scan}, device)
    return [name, duration(times["ours"]), beside(times, "torch"), beside(times, "scan")]


def large_rows(device: str) -> Iterator[list[str]]:
    side, m = (16384, 2**20) if device == "cuda" else (4096, 2**16)
    layout, pair = transposing(side), [torch.randn(side**2, device=device) for _ in range(2)]
    for name, call in {
        "copy": lambda ops, x, y: ops.copy(x, layout),
        "update": lambda ops, x, y: ops.update(x, y, layout, 2.0, 3.0),
        "accumulate": lambda ops, x, y: ops.accumulate(x, layout, [2.0]),
        "dot": lambda ops, x, y: ops.dot(x, y, layout),
    }.items():
        ours = jitted(lambda x, y, call=call: call(jax_stride, x, y), *to_jax(pair))
        yield row(
            f"`{name}`, transposed, {side}^2 float32", lambda call=call: call(stride, *pair), ours, device
        )

    leg = tensor.space(tensor.U1Irrep, dict.fromkeys(range(4), side // 8))
    a = tensor.random_normal(0, tensor.hom(leg, leg), dtype="f64", device=device)
    with jax.enable_x64(True):
        product = jitted(lambda x: (x @ x).storage.data, to_jax(a))
        yield row(f"`@`, four blocks of {side // 8}^2 float64", lambda: a @ a, product, device)

    key, arguments = jax.random.key(0), (*paths.HESTON[:5], paths.N, *paths.HESTON[5:])
    heston, scan = (
        processes.Heston(*arguments, scheme="euler", device=device),
        paths.heston_forms("euler", m, store=True),
    )
    ours = jitted(lambda key: jax_processes.Heston(*arguments, scheme="euler").sample_par(m, key=key), key)
    yield row(
        f"Heston euler, {m} paths",
        lambda: heston.sample_par(m),
        ours,
        device,
        paths.fastest_jax(scan, paths.HESTON, device, "f32"),
    )

    values = torch.tensor(paths.HESTON, device=device)
    ours = jitted(
        lambda p, key: jax_processes.Heston(*p[:5], paths.N, *p[5:], scheme="euler").sample_par(m, key=key),
        to_jax(values),
        key,
    )
    yield row(
        "The same, with eight traced parameters", lambda: paths.heston(values).sample_par(m), ours, device
    )


def fixed_rows(device: str) -> Iterator[list[str]]:
    layout, x, chain = transposing(2), jax.numpy.ones(4), 100
    gbm, key = jax_processes.Gbm(0.0, 0.2, 4), jax.random.key(0)

    def copies(x: jax.Array) -> jax.Array:
        for _ in range(chain):
            x = jax_stride.copy(x, layout)
        return x

    calls = {
        "A copy, among others in one `jit`": jitted(copies, x),
        "A copy, alone in a `jit`": jitted(lambda x: jax_stride.copy(x, layout), x),
        "A copy, eager": lambda: jax_stride.copy(x, layout),
        "One short path, alone in a `jit`": jitted(gbm.sample, key),
        "The same, with traced parameters": jitted(
            lambda p, key: jax_processes.Gbm(*p[:2], 4).sample(key), x, key
        ),
    }
    for number, (name, seconds) in enumerate(race(calls, device).items()):
        yield [name, duration(seconds / (1 if number else chain))]


def network_rows() -> Iterator[list[str]]:
    with ExitStack() as stack:
        servers, colds, warms = tensors.clients(stack, "jax"), [], []
        for number, case in enumerate(CASES):
            colds.append(cold := tensors.first_call(servers, ("network", number), case.value))
            warms.append(warm := tensors.warm(servers))
            yield [
                case.name,
                duration(warm["ours"]),
                beside(warm, "tensor0"),
                duration(cold["ours"]),
                beside(cold, "tensor0"),
            ]
    yield [
        "Geometric mean",
        "",
        tensors.mean_ratio(warms, "tensor0"),
        "",
        tensors.mean_ratio(colds, "tensor0"),
    ]


def run(device: str) -> None:
    with jax.default_device(jax.devices(device)[0]):
        table(
            "Large calls from JAX", ["Call", "From JAX", "From torch", "A jitted `scan`"], large_rows(device)
        )
        table("The fixed cost of a call from JAX", ["Call", "Time"], fixed_rows(device))
    if device == "cpu":
        table(
            "Networks from JAX, jitted",
            ["Network", "Warm", "Tensor0", "First call", "Tensor0"],
            network_rows(),
        )
