"""Runs each CUDA kernel at awkward sizes, for compute-sanitizer."""

from random import Random

import torch

from support.layouts import ARITHMETIC, permutation_layout, random_records
from support.programs import LOOPS, PROBE, loop_inputs, probe_inputs, run
from torch_tensor0 import stride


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
    torch.cuda.synchronize()
    print("ran every kernel")


if __name__ == "__main__":
    main()
