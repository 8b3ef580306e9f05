"""Each job at its usual size and at ten times that, in time and in peak memory."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import Work, duration, peak_bytes, race, table
from benchmarks.paths import HESTON, N, heston, price
from torch_tensor0 import processes as p
from torch_tensor0 import stride
from torch_tensor0 import tensor as t0
from tutorials.dmrg import Chain

# Makes the work at a multiple of its usual size.
Job = Callable[[int], Work]


def path_jobs(m: int, device: str) -> dict[str, Job]:
    values = torch.tensor(HESTON, device=device)
    leaves = [value.clone().requires_grad_() for value in values]

    def last_point(model: p.Process, paths: int = m // 8) -> Work:
        return partial(model.sample_par, paths, at=[-1])

    def gradient(paths: int, n: int) -> Work:
        return partial(lambda model: torch.autograd.grad(price(model, paths), leaves), heston(leaves, n))

    def greeks(paths: int) -> Work:
        model = p.Heston(*leaves[:5], N, *leaves[5:], scheme="euler", statistics={"a": p.RunningMean("s")})
        return partial(model.greeks, lambda q: (q.a[:, 0] - 100).relu(), paths, leaves, at=[-1])

    on = {"device": device}
    return {
        "Heston, stored: paths": lambda k: partial(heston(values).sample_par, k * m),
        "Heston, stored: steps": lambda k: partial(heston(values, k * N).sample_par, m),
        "Heston: parameter sets": lambda k: last_point(heston(values[:, None].expand(-1, 64 * k)), m // 64),
        "Price and gradients: paths": lambda k: gradient(k * m, N),
        "Price and gradients: steps": lambda k: gradient(m, k * N),
        "Asian Greeks: paths": lambda k: greeks(k * m),
        "Sobol points: paths": lambda k: last_point(p.Gbm(0.0, 0.2, N, sampler="sobol", **on), k * m // 8),
        "Sobol points: steps": lambda k: last_point(p.Gbm(0.0, 0.2, k * N, sampler="sobol", **on)),
        "`Fbm`: steps": lambda k: last_point(p.Fbm(0.3, 800 * k + 1, **on)),
        "`RoughBergomi`: steps": lambda k: last_point(p.RoughBergomi(0.1, 1.0, 0.0, -0.7, 800 * k + 1, **on)),
        "`RoughHeston`: steps": lambda k: last_point(p.RoughHeston(0.1, 0.04, 0.3, 0.4, 800 * k + 1, **on)),
        "`Hawkes`: horizon": lambda k: partial(
            p.Hawkes(1.0, 0.5, 1.0, t_max=100 * k, **on).sample_par, m // 8
        ),
    }


def block_records(count: int) -> list[stride.Record]:
    return [stride.Record((4, 5), (1, 4), 20 * i, (5, 1), 20 * i) for i in range(count)]


def stride_jobs(elements: int, device: str) -> dict[str, Job]:
    def square(k: int) -> stride.StridedView:
        return stride.StridedView.from_dense(torch.rand(k * elements // 4096, 4096, device=device))

    def first_copy(count: int) -> Work:
        records, x = block_records(count), torch.rand(20 * count, device=device)
        unseen_sizes = iter(range(len(x), 2 * len(x)))
        return lambda: stride.copy(x, stride.Layout(records, len(x), next(unseen_sizes)))

    def overlapping(count: int) -> Work:
        records = [record._replace(dst_offset=record.dst_offset // 2) for record in block_records(count)]
        x = torch.rand(20 * count, device=device)
        return partial(stride.accumulate, x, stride.Layout(records, len(x), len(x)))

    return {
        "Transposing: elements": lambda k: square(k).permute(1, 0).materialize,
        "Summing columns: elements": lambda k: partial(square(k).reduce_sum, 0),
        "A new layout and its first copy: records": lambda k: first_copy(10_000 * k),
        "Overlapping `accumulate`: records": lambda k: overlapping(10_000 * k),
    }


def tensor_jobs(device: str) -> dict[str, Job]:
    def pair(family: t0.SectorType, sectors: int) -> t0.TensorMap:
        bond, site = t0.space(family, dict.fromkeys(range(sectors), 24)), t0.space(family, {0: 1, 1: 1})
        return t0.random_normal(0, t0.hom([bond, site], [bond, site]), dtype="f64", device=device)

    def contract(a: t0.TensorMap) -> t0.TensorMap:
        return t0.ncon([a, a], [[1, -1, -2, 2], [1, -3, -4, 2]], conjugate=[True, False])

    def from_cold(work: Callable[..., object], *arguments: object) -> Work:
        return lambda: (t0.clear_caches(), work(*arguments))

    def ring(length: int) -> Work:
        matrix = t0.identity(t0.space(t0.U1Irrep, {0: 8, 1: 8}), device=device)
        return from_cold(t0.ncon, [matrix] * length, [[i + 1, (i + 1) % length + 1] for i in range(length)])

    def sweep(sites: int) -> object:
        return list(Chain(t0, partial(torch.tensor, device=device), "U1", sites).sweep(16))

    return {
        "A U1 contraction: sectors": lambda k: partial(contract, pair(t0.U1Irrep, 30 * k)),
        "An SU2 contraction from cold: sectors": lambda k: from_cold(contract, pair(t0.SU2Irrep, 10 * k)),
        "A truncated SVD: sectors": lambda k: partial(
            t0.svd_trunc, pair(t0.U1Irrep, 10 * k), trunc=t0.truncrank(100 * k)
        ),
        "A ring from cold: tensors": lambda k: ring(100 * k),
        "A DMRG sweep from cold: sites": lambda k: from_cold(sweep, 6 * k),
    }


def rows(device: str) -> Iterator[list[str]]:
    m, elements = (2**20, 2**28) if device == "cuda" else (2**16, 2**24)
    for name, job in (path_jobs(m, device) | stride_jobs(elements, device) | tensor_jobs(device)).items():
        work = {"usual": job(1), "tenfold": job(10)}
        usual, tenfold = race(work, device, rounds=3).values()
        peaks = [f"{peak_bytes(each, device) / 2**20:.1f}" for each in work.values()]
        yield [name, duration(usual), f"{tenfold / usual:.1f}x", *peaks]
        del work
        torch.cuda.empty_cache()


def run(device: str) -> None:
    header = ["Job: what grows", "Usual time", "At ten times", "Usual peak, MiB", "At ten times"]
    table("Ten times the job, with a budget of 1 GiB", header, rows(device))
