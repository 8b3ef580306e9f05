"""Runs each CUDA kernel at awkward sizes, for compute-sanitizer."""

from random import Random

import torch

from support.layouts import ARITHMETIC, permutation_layout, random_records
from support.programs import LOOPS, PROBE, loop_inputs, probe_inputs, run
from torch_tensor0 import processes, stride
from torch_tensor0 import tensor as t0


def run_payoffs(device):
    """Sums of payoffs with carried slopes, across a jump and on arrays, and the gradient of a table."""
    sigma = torch.tensor(0.2, device=device, requires_grad=True)
    strikes = torch.linspace(0.8, 1.2, 9, device=device)
    narrow = processes.Gbm(0.1, sigma, 7)
    for m in (45, 20_001):
        narrow.greeks(lambda x: (x[:, -1, None] - strikes).relu(), m, [sigma], key=1, jacobian=True)
        narrow.greeks(lambda x: x[:, -1] * (x.amin(1) > 0.9), m, [sigma], key=1)
    correlations = torch.eye(37, device=device) / 2 + 0.5
    wide = processes.MultiGbm(0.1, sigma.expand(37), correlations, 5, 1.0, scheme="euler")
    wide.greeks(lambda x: x.mean((1, 2)), 77, [sigma], key=1)
    table = torch.rand(301, device=device, requires_grad=True)
    looking_up = processes.Sde(lambda t, x: table[(40 * t).long()] * x, 0.2, 1.0, 7, device=device)
    looking_up.sample_par(77, key=1).sum().backward()


def run_maps(device):
    """A network with its gradient, and factorisations of small blocks beside a large one."""
    leg, sides = t0.space(t0.SU2Irrep, {0: 3, 1: 2}), t0.space(t0.U1Irrep, {0: 1, 1: 7, 2: 33, 3: 101})
    for dtype in (torch.float32, torch.complex128):
        a = t0.random_normal(0, t0.hom([leg, leg], [leg]), dtype=dtype, device=device).requires_grad_()
        t0.ncon([a, a], [[1, -1, 2], [2, -2, 1]]).norm().backward()
        square = t0.random_normal(0, t0.hom([sides], [sides]), dtype=dtype, device=device)
        for factorise in (t0.qr_compact, t0.svd_compact, t0.eigh_full):
            factorise(square)


def main():
    for seed in range(40):
        random = Random(seed)
        for primitive in ("copy", "update", "accumulate", "reduce", "dot"):
            layout = stride.Layout(*random_records(random, primitive, random.choice([10, 9000, 70_000])))
            dtype, batch = random.choice(ARITHMETIC), random.choice([1, 3])
            tensors = [
                torch.ones(batch, size, dtype=dtype).cuda() for size in (layout.src_size, layout.dst_size)
            ]
            getattr(stride, primitive)(*tensors[: 1 + (primitive in ("update", "dot"))], layout)
    for shape, order in (((531, 267), (1, 0)), ((99, 131, 48), (1, 0, 2))):
        layout = permutation_layout(shape, order)
        for dtype in (torch.uint8, torch.float16, torch.float32, torch.complex128):
            stride.copy(torch.ones(layout.src_size, dtype=dtype).cuda(), layout)
    for m, n, at in ((45, 38, None), (64, 64, None), (37, 99, None), (33, 38, [1, 2, 20])):
        inputs = [
            tensor.requires_grad_(index != 2)
            for index, tensor in enumerate(probe_inputs(m, n, "cuda", torch.float32))
        ]
        outputs = run(PROBE, inputs, m, n, "cuda", torch.float32, at=at)
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        a, rate, table = loop_inputs(n, "cuda", torch.float32)
        (x,) = run(
            LOOPS, [a.requires_grad_(), rate, table.requires_grad_()], m, n, "cuda", torch.float32, at=at
        )
        x.sum().backward()
    key = torch.tensor([1, 2]).cuda()
    for length in (64, 2048, 16384):
        amplitudes, x = torch.ones(length // 2 + 1).cuda(), torch.ones(2, 3, length - 5).cuda()
        torch.ops.tensor0.circulant_noise(key, amplitudes, 4, 1, length // 2 + 3, 0, 1 << 18)
        torch.ops.tensor0.convolve(x, x[:, :1], True, 1 << 20)
    run_payoffs("cuda")
    run_maps("cuda")
    torch.cuda.synchronize()
    print("ran every kernel")


if __name__ == "__main__":
    main()
