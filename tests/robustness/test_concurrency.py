"""Threads, forks and other processes."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from random import Random

import pytest
import torch
from support.checks import assert_same_bits
from support.layouts import block_matrix

from robustness.work import Work, mixed_work
from torch_tensor0 import processes, stride
from torch_tensor0 import tensor as t0

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")


def test_many_threads_get_what_one_gets(device):
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return [tensor.cpu() for tensor in mixed_work(number % 24, device)]

    t0.clear_caches()
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(work, range(72)))
    for number in range(24):
        expected = mixed_work(number, device)
        for results in found[number::24]:
            assert_same_bits(results, expected)


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_data_loader_workers(method, workers):
    dataset = Work()
    expected = [dataset[number] for number in range(len(dataset))]
    options = {"num_workers": workers, "multiprocessing_context": method, "timeout": 120}
    found = list(torch.utils.data.DataLoader(dataset, batch_size=None, **options))
    for item, wanted in zip(found, expected, strict=True):
        assert_same_bits(item[1:], wanted[1:])
    assert len({item[0][-1].item() for item in found}) == len(dataset)


def test_a_fork_inherits_no_lock_from_a_busy_thread():
    torch.set_num_threads(1)
    records, size = block_matrix(Random(0), 60, 60, largest=2)
    process, x, layouts, stop = processes.Fgn(0.3, 5, seed=1), torch.ones(size), [], threading.Event()

    def use():
        process.sample()
        return torch.ops.tensor0.accumulate(x, layouts[-1]).sum() == size

    def keep_busy():
        while not stop.is_set():
            layouts.append(stride.Layout(records, size, size + len(layouts)).descriptor)
            use()

    layouts.append(stride.Layout(records, size, size).descriptor)
    assert use()
    with ThreadPoolExecutor(1) as pool:
        busy, statuses = pool.submit(keep_busy), []
        while len(statuses) < 12 and not any(statuses):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(20)
                    os._exit(0 if use() else 1)
                finally:
                    os._exit(2)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        busy.result()
    assert not any(statuses)
