"""Running out of memory, and running for long."""

import ctypes
import gc
import sys

import pytest
import torch
from support.checks import assert_same_bits
from support.layouts import permutation_layout
from support.models import heston

from robustness.work import mixed_work
from torch_tensor0 import processes, stride
from torch_tensor0 import tensor as t0


@pytest.mark.parametrize(
    "too_much",
    [
        lambda device: heston(1000, device=device).sample_par(10**10),
        lambda device: processes.Fgn(0.3, 1000, device=device).sample_par(10**10),
        lambda device: stride.copy(torch.ones(1, device=device), stride.Layout([], 1, 2**43)),
    ],
)
def test_a_smaller_call_works_after_running_out_of_device_memory(cuda, too_much):
    expected = mixed_work(1, cuda)
    with pytest.raises(torch.OutOfMemoryError, match="could not allocate"):
        too_much(cuda)
    assert_same_bits(mixed_work(1, cuda), expected)


def test_a_backward_pass_works_after_its_tape_did_not_fit(cuda):
    sigma = torch.tensor(0.3, device=cuda, requires_grad=True)

    def gradient(budget):
        s = heston(20_000, sigma=sigma, batch_budget=budget).sample_par(2**14, at=[-1], key=1).s
        return torch.autograd.grad(s.sum(), sigma)

    expected = gradient(1 << 28)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (1 << 29)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match="Lower the batch budget"):
            gradient(1 << 34)
        assert_same_bits(gradient(1 << 28), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def bytes_in_use(device):
    """On the host, what malloc has handed out, and at least 16 bytes for each of Python's own blocks."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    counts = mallinfo().counts
    host = counts[4] + counts[7] + 16 * sys.getallocatedblocks()
    return torch.tensor([host, torch.cuda.memory_allocated() if device == "cuda" else 0])


@pytest.fixture
def small_caches():
    t0.clear_caches()
    limit = t0.set_cache_limit(1 << 21)
    yield
    t0.set_cache_limit(limit)


def test_a_hundred_thousand_calls_with_changing_shapes_leak_nothing(device, small_caches):
    torch.set_num_threads(1)
    sigma, x = torch.tensor(0.3, device=device, requires_grad=True), torch.ones(99, 36, device=device)
    fixed, learnable = heston(5, device=device), heston(5, sigma=sigma)
    noise, key = processes.Fgn(0.3, 9, device=device), torch.tensor([1, 2], device=device)
    layout, leg = permutation_layout((6, 6), (1, 0)), t0.space(t0.SU2Irrep, {0: 1, 1: 1})
    a = t0.random_normal(0, t0.hom([leg, leg], [leg]), device=device)

    def run(rounds):
        for number in rounds:  # Eleven calls each, and a gradient now and then.
            m = 1 + number % 97
            rows, fresh = x[:m], f"tensor0-layout 1 36 {10_000 + number} 1 1;0 0 0 0 1 9 2 1"
            fixed.sample_par(m)
            noise.sample_par(m % 7, key=key)
            torch.ops.tensor0.copy(x[0], fresh)
            stride.update(rows, stride.accumulate(rows, layout), layout, 2, 3)
            stride.dot(rows, stride.reduce(rows, layout), layout)
            torch.ops.tensor0.convolve(rows[None], x[None, :1], False, 1 << 20)
            torch.ops.tensor0.block_matmul(rows, rows, "tensor0-products 1 36 36 36 0 0 1;6 6 6 0 0 0")
            a.permute(((1, 2), (0,)))
            torch.ops.tensor0.network(
                [rows], f"tensor0-network 1 1 36 1 2 2|copy 0|{layout.descriptor}|add 0 1"
            )
            if number % 20 == 0:
                torch.autograd.grad(learnable.sample_par(m, at=[number % 5]).s.sum(), sigma)

    for size in range(5000, 9200):  # The cache of layouts is full from here on.
        torch.ops.tensor0.copy(x[0], f"tensor0-layout 1 36 {size} 1 1;0 0 0 0 1 9 2 1")
    run(range(-100, 100))
    before = bytes_in_use(device)
    run(range(100, 10_100))
    # The smallest block that one of the ten could lose each time would make 160,000 bytes.
    on_host, on_device = (bytes_in_use(device) - before).tolist()
    assert on_host < 100_000
    # Tables come in slabs of 256 KiB. The cached ones may straddle one more than before, and those that stay
    # in use hold another. Losing a table in each round would make ten slabs.
    assert on_device <= 2 * (256 << 10)
