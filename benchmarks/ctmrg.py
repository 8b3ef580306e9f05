"""One step of the iPEPS tutorial's CTMRG and its gradient: eager and compiled, in torch and from JAX.

Each contender has a process of its own. On a GPU they all compile at once, and take turns to be timed.
"""

import multiprocessing
import queue
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Work, duration, race, table
from torch_tensor0 import tensor as t0
from tutorials.ipeps import closed, ctmrg_step, double_layer, leg


class Size(NamedTuple):
    bond: int
    chi: int


SIZES = {"cpu": (Size(2, 16), Size(4, 64)), "cuda": (Size(2, 16), Size(5, 100))}
SECONDS_ALLOWED = {"cpu": 900, "cuda": 38}  # For the contenders that run together.
WORKS = "Step and gradient", "Step"


def inputs(size: Size, device: str, seed: int = 0) -> list[Any]:
    """A site with the square's symmetry, a corner and an edge, all random."""
    generator, chi = torch.Generator().manual_seed(seed), leg(size.chi)
    normal = partial(t0.random_normal, generator, dtype="float64")
    site = closed(double_layer(normal(t0.hom([leg(size.bond)] * 4, [leg(2)]))))
    corner = t0.DiagonalTensorMap(chi, torch.randn(size.chi, generator=generator, dtype=torch.float64))
    edge = normal(t0.hom([chi, site.codomain[0]], [chi]))
    return [tensor.to(device) for tensor in (site, corner, edge)]


def loss(site: Any, corner: Any, edge: Any) -> Any:
    """A number from the new corner and edge, which the signs of the eigenvectors do not change."""
    corner, edge = ctmrg_step(site, corner, edge, corner.index_space)
    return (edge @ corner).norm()


def dense_loss(site: Tensor, corner: Tensor, edge: Tensor, size: Size) -> Tensor:
    """The same number from dense arrays. A leg lists its even states first."""
    grown = torch.einsum("albu,uldr->adbr", torch.einsum("alm,bum->albu", edge @ corner, edge), site)
    grown = grown.flatten(2).flatten(0, 1)
    evens, odds = (count for _, count in leg(size.bond).sectors)
    is_odd_outside = torch.arange(size.chi, device=site.device) >= size.chi - size.chi // 2
    is_odd_inside = torch.arange(len(site), device=site.device) >= evens**2 + odds**2
    is_odd = (is_odd_outside[:, None] ^ is_odd_inside).flatten()
    values, vectors = [], []
    for (parity,), count in leg(size.chi).sectors:
        basis = torch.eye(len(grown), dtype=site.dtype, device=site.device)[:, is_odd == parity]
        levels, states = torch.linalg.eigh(basis.T @ grown @ basis)
        kept = levels.abs().topk(count).indices
        values.append(levels[kept])
        vectors.append(basis @ states[:, kept])
    diagonal, isometry = torch.cat(values), torch.cat(vectors, 1).reshape(size.chi, len(site), size.chi)
    absorbed = torch.einsum("aluy,uldr->adry", torch.einsum("alb,buy->aluy", edge, isometry), site)
    edge = torch.einsum("adry,adx->xry", absorbed, isometry)
    edge = edge + edge.permute(2, 1, 0)
    return (edge * diagonal).norm() / (edge.norm() * diagonal.norm())


def dense_summary(size: Size, device: str) -> list[float]:
    """The loss, and its slope towards a second set of inputs, from dense arrays."""
    arrays = [tensor.to_dense().requires_grad_() for tensor in inputs(size, device)]
    site, corner, edge = arrays
    value = dense_loss(site, corner, edge, size)
    pairs = zip(torch.autograd.grad(value, arrays), inputs(size, device, seed=1), strict=True)
    return [value.item(), sum((part * direction.to_dense()).sum().item() for part, direction in pairs)]


def summary(size: Size, value: Any, *gradients: Any) -> list[float]:
    """The loss and that slope, from the gradients of the packed arrays."""
    pairs = zip(gradients, inputs(size, "cpu", seed=1), strict=False)
    slopes = [np.dot(part.tolist(), direction.storage.data.numpy()) for part, direction in pairs]
    return [value.item(), float(sum(slopes))] if gradients else [value.item()]


def in_torch(size: Size, device: str, is_compiled: bool) -> tuple[Work, Work]:
    """The step, and the step with its gradient. Each gives a tuple that starts with the loss."""
    function = torch.compile(loss, fullgraph=True, dynamic=False) if is_compiled else loss
    constants, variables = inputs(size, device), inputs(size, device)
    leaves = [tensor.storage.data.requires_grad_() for tensor in variables]

    def with_gradient() -> tuple[Tensor, ...]:
        value = function(*variables)
        return value.detach(), *torch.autograd.grad(value, leaves)

    return lambda: (function(*constants),), with_gradient


def from_jax(size: Size, device: str, is_compiled: bool) -> tuple[Work, Work]:
    """As ``in_torch``. It sets JAX's defaults for the whole process."""
    import jax

    from torch_tensor0.jax import to_jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_device", jax.devices(device)[0])

    def with_gradient(*maps: Any) -> tuple[Any, ...]:
        value, gradients = jax.value_and_grad(loss, (0, 1, 2))(*maps)
        return value, *[gradient.storage.data for gradient in gradients]

    maps, prepare = to_jax(inputs(size, device)), jax.jit if is_compiled else lambda function: function
    return partial(prepare(lambda *maps: (loss(*maps),)), *maps), partial(prepare(with_gradient), *maps)


CONTENDERS = {
    "torch, eager": partial(in_torch, is_compiled=False),
    "`torch.compile`": partial(in_torch, is_compiled=True),
    "JAX, eager": partial(from_jax, is_compiled=False),
    "`jax.jit`": partial(from_jax, is_compiled=True),
}


def measure(size: Size, name: str, device: str, results: Any, turn: Any) -> None:
    """Puts the times and the summary of each work in the queue ``results``. ``turn`` is a lock."""
    if device == "cuda":
        torch.set_num_threads(1)  # The other contenders need the other cores.
    for title, work in zip(WORKS, reversed(CONTENDERS[name](size, device)), strict=True):
        start = time.perf_counter()
        result = work()
        result[-1].sum().item()  # This waits for the device.
        first_call = time.perf_counter() - start
        with turn:
            seconds = race({name: work}, device, rounds=3)[name]
        results.put((size, name, title, seconds, first_call, summary(size, *result)))


def rows_of(jobs: Sequence[tuple[Size, str]], device: str) -> Iterator[list[str]]:
    """The rows of contenders that run together, in the order in which they finish."""
    deadline, context = time.monotonic() + SECONDS_ALLOWED[device], multiprocessing.get_context("spawn")
    results, turn = context.Queue(), context.Lock()
    workers = [context.Process(target=measure, args=(*job, device, results, turn)) for job in jobs]
    missing = [(*job, title) for job in jobs for title in WORKS]
    for worker in workers:
        worker.start()
    try:
        expected = {size: dense_summary(size, device) for size in {size for size, _ in jobs}}
        while missing and time.monotonic() < deadline:
            is_running = any(worker.is_alive() for worker in workers)
            try:
                size, name, title, seconds, first_call, found = results.get(timeout=0.2)
            except queue.Empty:
                if not is_running:
                    raise RuntimeError(f"A contender failed before it timed {missing}.") from None
                continue
            np.testing.assert_allclose(found, expected[size][: len(found)], rtol=1e-7, err_msg=name)
            missing.remove((size, name, title))
            yield [*map(str, size), name, title, duration(seconds), f"{first_call:.2g} s"]
    finally:
        for worker in workers:
            worker.kill()
    for size, name, title in missing:
        yield [*map(str, size), name, title, "-", f"Not ready in {SECONDS_ALLOWED[device]} s"]


def run(device: str) -> None:
    jobs = list(product(SIZES[device], CONTENDERS))
    groups = [jobs] if device == "cuda" else [[job] for job in jobs]
    table(
        "One step of a C4v CTMRG under Z2, float64",
        ["D", "chi", "Contender", "Work", "Time", "First call"],
        (row for group in groups for row in rows_of(group, device)),
    )
