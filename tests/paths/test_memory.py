"""Gradients take the outputs plus at most the batch budget, however many steps or paths there are."""

import pytest
import torch
from support.checks import run_python
from support.models import heston

BUDGET = 8 << 20
# (m, n, at). Keeping every state of any of these would take over 100 MiB.
JOBS = [(2**15, 1000, [-1]), (2**15 // 10, 10_000, [-1]), (2**15 * 10, 100, [-1]), (2**15, 1000, None)]


def price_and_gradient(m, n, at, device):
    sigma = torch.tensor(0.2, device=device, requires_grad=True)
    process = heston(n, sigma=sigma, batch_budget=BUDGET)
    process.expectation(lambda paths: paths.s[:, -1].square(), m, at=at).mean.backward()


def allowance(m):
    return BUDGET + 2 * 4 * m


@pytest.mark.parametrize(("m", "n", "at"), JOBS)
def test_device_memory_of_price_and_gradient(cuda, m, n, at):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    price_and_gradient(m, n, at, cuda)
    assert torch.cuda.max_memory_allocated() - before <= allowance(m)


def test_host_memory_of_price_and_gradient():
    code = """
import re
from paths.test_memory import *
def resident(field): return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
price_and_gradient(2000, 1000, None, "cpu")
before = resident("VmHWM")
for job in JOBS:
    price_and_gradient(*job, "cpu")
    print(resident("VmHWM") - before)
"""
    # A fixed threshold makes the allocator return large blocks, so the peak shows what was alive at once.
    growths = run_python(code, MALLOC_MMAP_THRESHOLD_="65536").split()
    assert max(map(int, growths)) <= allowance(max(m for m, _, _ in JOBS))
