"""What every rank checks. It is run by torchrun, with the device as its argument."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from torch_tensor0 import processes as p
from torch_tensor0 import stride


def draws(mesh, device):
    torch.manual_seed(dist.get_rank())
    for sampler in ("independent", "antithetic", "sobol"):
        heston, twin = (
            p.Heston(2.0, [0.04, 0.09], 0.3, -0.7, 0.0, 6, sampler=sampler, seed=5, device=device)
            for _ in range(2)
        )
        for m in (1, 4, 101):
            for part, expected in zip(
                heston.sample_par(m, first_path=3, mesh=mesh), twin.sample_par(m, first_path=3), strict=True
            ):
                assert part.placements == (Shard(1),)
                assert torch.equal(part.full_tensor(), expected)
    bm = p.Bm(4, device=device, batch_budget=256)
    assert torch.equal(
        bm.sample_map(50, torch.neg, key=1, mesh=mesh).full_tensor(), -bm.sample_par(50, key=1)
    )
    assert len(bm.sample_par(7, at=[-1], mesh=mesh).full_tensor().unique()) == 7
    unseeded = [
        bm.sample_par(7, mesh=mesh).full_tensor() if torch.manual_seed(seed) else None
        for seed in (0, dist.get_rank())
    ]
    assert torch.equal(*unseeded)


def gradients(mesh, device):
    x = torch.tensor([0.3, 2.0], dtype=torch.float64, device=device, requires_grad=True)
    strike = torch.tensor(1.0, dtype=torch.float64, device=device, requires_grad=True)
    for sampler, m in (("independent", 1001), ("antithetic", 1006), ("sobol", 32 * 7)):
        found = []
        for options in ({"mesh": mesh}, {}):
            model = p.MjdLog(
                0.0,
                sigma=x[0],
                lambda_=2.0,
                nu=-0.1,
                omega=0.1,
                n=5,
                s0=x[1],
                sampler=sampler,
                batch_budget=4096,
            )
            estimate = model.expectation(lambda s: (s[:, -1] - strike).relu(), m, key=1, **options)
            total = model.sample_par(2, key=1, **options).square().sum()
            total = total.full_tensor() if options else total
            found.append(
                (estimate, torch.autograd.grad(estimate.mean + estimate.stderr + total, [x, strike]))
            )
        torch.testing.assert_close(*found)
    cir, found = p.Cir(1.5, 0.04, x[1], 9, 0.04, scheme="qe"), []  # Its derivatives come from differences.
    for options in ({"mesh": mesh, "key": 1}, {"key": 1}):
        mean = cir.expectation(lambda v: strike * v[:, -1] ** 2, 1001, **options).mean
        greeks = [cir.greeks(lambda v: v[:, -1] ** 2, 1001, x, order=order, **options) for order in (1, 2)]
        found.append((torch.autograd.grad(mean, [x, strike]), greeks))
    torch.testing.assert_close(*found)
    counts = p.PoissonSubordinator(x[1], 3)
    assert (
        counts.expectation(lambda n: n[:, -1], 2**30, key=1, mesh=mesh, target_stderr=0.004).stderr <= 0.004
    )
    (slope,) = counts.greeks(lambda n: n[:, -1], 30_000, [x], key=1, mesh=mesh)[1]
    assert abs(slope.mean[1] - 1) < 5 * slope.stderr[1] < 0.1


def estimates(mesh, device):
    sigma = torch.tensor(0.2, dtype=torch.float64, device=device, requires_grad=True)
    gbm = p.Gbm(0.0, sigma, 3, x0=p.PerPath(torch.linspace(50, 150, 333)), batch_budget=256)
    found = []

    def call(x):
        return (x[:, 0] - strike).relu()

    def first(x):
        return x[:, 0]

    def smooth(x):
        return {"powers": torch.cat([x, x**2, x**3], -1), "root": x[:, 0].sqrt()}

    for options in ({"mesh": mesh}, {}):
        strike, options = 100, {"at_times": [1], "key": 1, **options}
        greeks = gbm.greeks(call, 333, sigma, **options)
        price = gbm.expectation(call, 333, target_stderr=10, **options)
        wide = gbm.greeks(smooth, 333, sigma, jacobian=True, order=2, control=(first, 100), **options)
        named = gbm.expectation(smooth, 333, control=(first, 100), **options)
        strike = 0
        found.append(
            (
                greeks,
                wide,
                named,
                torch.autograd.grad(named["root"].mean, sigma),
                price,
                torch.autograd.grad(price.mean, sigma),
            )
        )
    torch.testing.assert_close(*found)
    rare = p.Bm(2, device=device).expectation(lambda x: x[:, 1] > 4, 2**30, key=1, mesh=mesh, target_stderr=1)
    assert abs(rare.mean - 3.167e-5) < 4 * rare.stderr


def primitives(mesh, device):
    torch.manual_seed(0)
    plain = [
        torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()
        for shape in ((2, 5, 6), (2, 5, 6), (2, 5), (2,))
    ]
    turn = stride.Layout([stride.Record((2, 3), (3, 1), 0, (1, 2), 0)], 6, 6)
    wider = stride.Layout([stride.Record((3,), (1,), start, (2,), 1) for start in (0, 2)], 6, 7)
    summing = stride.Layout([stride.Record((2, 3), (3, 1), 0, (1, 0), 0, (1,))], 6, 2)

    def everything(x, y, members, records):
        z = stride.update_(x, stride.update(stride.copy(x, turn), y, turn, members, 2.0), turn, 0.5, 1.0)
        return [
            z,
            stride.accumulate(z, turn, 3.0),
            stride.accumulate(z, wider, records),
            stride.accumulate(z, wider, [2, 3]),
            stride.reduce(z, summing, members),
            stride.dot(x, z, turn),
        ]

    expected = everything(*plain)
    sharded = [
        distribute_tensor(
            tensor.detach(), mesh, [Shard(1) if tensor.dim() > 1 else Replicate()]
        ).requires_grad_()
        for tensor in plain
    ]
    with CommDebugMode() as traffic:
        found = everything(*sharded)
    assert traffic.get_total_counts() == 0
    assert all(result.placements == (Shard(1),) for result in found) or mesh.size() == 1
    torch.testing.assert_close([result.full_tensor() for result in found], expected)
    with torch.no_grad():
        torch.testing.assert_close(everything(*sharded)[0].full_tensor(), expected[0])
    ours = torch.autograd.grad(sum(result.square().sum().full_tensor() for result in found), sharded)
    torch.testing.assert_close(
        [grad.full_tensor() for grad in ours],
        list(torch.autograd.grad(sum(r.square().sum() for r in expected), plain)),
    )
    along_storage = distribute_tensor(plain[0].detach(), mesh, [Shard(2)])
    assert torch.equal(stride.copy(along_storage, turn).full_tensor(), stride.copy(plain[0], turn))


if __name__ == "__main__":
    dist.init_process_group("nccl" if sys.argv[1] == "cuda" else "gloo")
    for check in (draws, gradients, estimates, primitives):
        check(init_device_mesh(sys.argv[1], (dist.get_world_size(),)), sys.argv[1])
    print(f"rank {dist.get_rank()} agrees", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    # A worker thread of gloo that still frees the last tensors aborts an interpreter that is shutting down.
    os._exit(0)
