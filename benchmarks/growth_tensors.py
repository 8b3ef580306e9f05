"""The jobs of block primitives and symmetric tensors, for benchmarks/growth.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Job, Work
from torch_tensor0 import stride
from torch_tensor0 import tensor as t0
from tutorials.dmrg import Chain, Dmrg, nearest_neighbours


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


def pair_space(family: t0.SectorType, sectors: int, size: int = 24) -> t0.HomSpace:
    """The space of two neighbouring sites of a chain, whose bonds have that many sectors of that size."""
    bond, site = t0.space(family, dict.fromkeys(range(sectors), size)), t0.space(family, {0: 1, 1: 1})
    return t0.hom([bond, site], [bond, site])


def random_map(space: t0.HomSpace, device: str) -> t0.TensorMap:
    return t0.random_normal(0, space, dtype="f64", device=device)


def contract(a: Any, module: Any = t0) -> Any:
    return module.ncon([a, a], [[1, -1, -2, 2], [1, -3, -4, 2]], conjugate=[True, False])


def ring(matrix: Any, length: int, module: Any = t0) -> Any:
    return module.ncon([matrix] * length, [[i + 1, (i + 1) % length + 1] for i in range(length)])


def from_cold(work: Callable[..., object], *arguments: object) -> Work:
    return lambda: (t0.clear_caches(), work(*arguments))


def with_gradient(loss: Callable[[t0.TensorMap], Tensor], a: t0.TensorMap) -> Work:
    packed = a.storage.data.clone().requires_grad_()
    return lambda: torch.autograd.grad(loss(t0.TensorMap(a.space, packed)), packed)


def network_jobs(device: str) -> dict[str, Job]:
    matrix = t0.identity(t0.space(t0.U1Irrep, {0: 32, 1: 32}), device=device)
    array = partial(torch.tensor, dtype=torch.float64, device=device)

    def pair(family: t0.SectorType, sectors: int) -> t0.TensorMap:
        return random_map(pair_space(family, sectors), device)

    def turned(bond: t0.ElementarySpace, site: t0.ElementarySpace) -> Work:
        return from_cold(random_map(t0.hom([bond, site], [bond, site]), device).transpose, ((2, 0), (3, 1)))

    def charged(family: t0.SectorType, bond: tuple[int, ...], site: tuple[int, ...], charges: int) -> Work:
        """Puts two bonds on one side, so all pairs of their sectors fuse. U(1) gives ``family`` many."""
        product = t0.U1Irrep @ family
        labels = [(charge, *label) for charge in range(charges) for label in (bond, site)]
        return turned(t0.space(product, dict.fromkeys(labels, 2)), t0.space(product, {(0, *site): 1}))

    def sweep(sites: int) -> object:
        return list(Chain(t0, array, "U1", sites).sweep(16))

    def planar_sweep(site: t0.ElementarySpace, sites: int) -> object:
        """Neighbours gain energy in the first channel that they fuse to."""
        space, unit = t0.hom([site, site], [site, site]), t0.unit_space(site.sector_spec)
        term = t0.TensorMap(space, array([-1.0] + [0.0] * (t0.storage_dim(space) - 1)))
        cell = [site, unit] if t0.fuse(site.dual()) == site else [site, t0.fuse(site.dual()), unit]
        bonds = [unit, *cell * (sites // len(cell))]
        return list(Dmrg(t0, array, nearest_neighbours(t0, term), bonds).sweep(12))

    tau, quark = t0.space(t0.FibonacciAnyon, {1: 1}), t0.space(t0.SU3Irrep, {(1, 0): 1})
    return {
        "A U1 contraction: sectors": lambda k: partial(contract, pair(t0.U1Irrep, 300 * k)),
        "A ring as one call: tensors": lambda k: partial(ring, matrix, 200 * k),
        "A ring and its gradient: tensors": lambda k: with_gradient(
            lambda a: ring(a, 200 * k).scalar(), matrix
        ),
        "A ring from cold: tensors": lambda k: from_cold(ring, matrix, 100 * k),
        "A ring and its gradient from cold: tensors": lambda k: from_cold(
            with_gradient(lambda a: ring(a, 100 * k).scalar(), matrix)
        ),
        "An SU2 contraction from cold: sectors": lambda k: from_cold(contract, pair(t0.SU2Irrep, 30 * k)),
        "Turning anyons from cold: sectors (square)": lambda k: charged(
            t0.FibonacciAnyon, (0,), (1,), 25 * k
        ),
        "Turning SU3 from cold: sectors (square)": lambda k: charged(t0.SU3Irrep, (1, 1), (1, 0), 25 * k),
        "A DMRG sweep from cold: sites": lambda k: from_cold(sweep, 6 * k),
        "A sweep of anyons from cold: sites": lambda k: from_cold(planar_sweep, tau, 6 * k),
        "A sweep of SU3 from cold: sites": lambda k: from_cold(planar_sweep, quark, 3 * k),
    }


def factorisation_jobs(device: str) -> dict[str, Job]:
    def blocks(count: int, size: int = 6) -> t0.TensorMap:
        return random_map(pair_space(t0.U1Irrep, count, size), device)

    def batched_svd(members: int) -> Work:
        a = blocks(10)
        svd = torch.vmap(lambda packed: t0.svd_compact(t0.TensorMap(a.space, packed)))
        return partial(svd, a.storage.data.repeat(members, 1))

    def compiled_truncation(count: int) -> Work:
        a, rule = blocks(count, 24), t0.truncspace(t0.space(t0.U1Irrep, dict.fromkeys(range(count), 24)))

        def kept(packed: Tensor) -> Tensor:
            u, s, vh, _ = t0.svd_trunc(t0.TensorMap(a.space, packed), trunc=rule)
            return (u @ s @ vh).storage.data

        compiled = torch.compile(kept, backend="aot_eager", fullgraph=True, dynamic=False)
        return partial(compiled, a.storage.data)

    return {
        "A truncated SVD: blocks": lambda k: partial(
            t0.svd_trunc, blocks(200 * k), trunc=t0.truncrank(1000 * k)
        ),
        "A truncated SVD and its gradient: blocks": lambda k: with_gradient(
            lambda a: t0.svd_trunc(a, trunc=t0.truncrank(100 * k))[0].storage.data.pow(4).sum(),
            blocks(20 * k),
        ),
        "An SVD that keeps multiplets: blocks": lambda k: partial(
            t0.svd_trunc, blocks(200 * k), trunc=t0.truncmultiplets(t0.truncrank(1000 * k))
        ),
        "An SVD: members of a batch": lambda k: batched_svd(20 * k),
        "QR: blocks": lambda k: partial(t0.qr_compact, blocks(500 * k)),
        "`eig_full`: blocks": lambda k: partial(t0.eig_full, blocks(20 * k)),
        "`left_polar`: blocks": lambda k: partial(t0.left_polar, blocks(100 * k)),
        "A compiled truncation: blocks": lambda k: compiled_truncation(2 * k),
    }


def krylov_jobs(length: int, device: str) -> dict[str, Job]:
    def problem(size: int) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
        """A particle that hops on a ring, a start vector, and the potential, which needs a gradient."""
        start, potential = torch.rand(2, size, dtype=torch.float64, device=device)
        potential = (potential + 2).index_fill(0, torch.tensor([0], device=device), 0.5).requires_grad_()
        return lambda x: potential * x - 0.5 * (x.roll(1) + x.roll(-1)), start, potential

    def cycles(size: int, count: int, *, hermitian: bool) -> Work:
        operator, start, _ = problem(size)
        options = {"hermitian": hermitian, "tol": 0, "maxiter": count, "must_converge": False}
        return torch.no_grad()(partial(t0.eigsolve, operator, start, 1, "LR", krylovdim=20, **options))

    def differentiated(solve: Callable[[Any, Tensor], Tensor], size: int) -> Work:
        operator, start, potential = problem(size)
        return lambda: torch.autograd.grad(solve(operator, start).pow(4).sum(), potential)

    def ill_conditioned(k: int) -> Work:
        """MINRES takes as many steps as the root of the condition number."""
        diagonal = torch.linspace(1, 25 * k**2, length // 4, dtype=torch.float64, device=device)
        diagonal, b = diagonal.requires_grad_(), torch.ones_like(diagonal)
        solve = partial(t0.linsolve, lambda x: diagonal * x, b, hermitian=True)
        return lambda: torch.autograd.grad(solve()[0].sum(), diagonal)

    return {
        "Lanczos: length": lambda k: cycles(k * length, 2, hermitian=True),
        "Lanczos: cycles": lambda k: cycles(length, 2 * k, hermitian=True),
        "Arnoldi: cycles": lambda k: cycles(length, 2 * k, hermitian=False),
        "An eigenvector and its gradient: length": lambda k: differentiated(
            lambda operator, x: t0.eigsolve(operator, x, hermitian=True)[1][0], k * length // 2
        ),
        "GMRES and its gradient: length": lambda k: differentiated(
            lambda operator, x: t0.linsolve(operator, x)[0], k * length // 2
        ),
        "MINRES and its gradient: iterations": ill_conditioned,
        "`exponentiate` and its gradient: time": lambda k: differentiated(
            lambda operator, x: t0.exponentiate(operator, -1.0 * k, x, hermitian=True)[0], length // 2
        ),
    }


def tensor_jobs(device: str) -> dict[str, Job]:
    elements, length = (2**27, 2**19) if device == "cuda" else (2**23, 2**15)
    return (
        stride_jobs(elements, device)
        | network_jobs(device)
        | factorisation_jobs(device)
        | krylov_jobs(length, device)
    )
