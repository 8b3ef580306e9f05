"""How calls run: their Python work, and on CUDA their launches, streams, graphs and memory safety."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from support.checks import ROOT, assert_same_bits
from support.layouts import block_matrix, permutation
from torch.profiler import ProfilerActivity, profile

from torch_tensor0 import stride
from torch_tensor0.stride import Layout, Record


class Workload:
    """Every primitive, over large and small records, with fibres and with both kinds of overlap."""

    def __init__(self, blocks, device, seed=0):
        records, size = block_matrix(Random(seed), blocks, blocks)
        records.append(permutation((290, 170), (1, 0), size, size))
        size += 290 * 170
        sums = [Record((2, 3000), (1, 2), 0, (1, 0), 0), Record((40,), (1,), 0, (1,), 1)]
        self.disjoint, self.overlapping = (
            Layout(records, size, size + 1),
            Layout(records + records[:-1:2] + sums, size, size + 1),
        )
        self.x, self.y = torch.randn(2, size, device=device), torch.randn(2, size + 1, device=device)
        self.numbers = [0.5] * len(self.overlapping)
        self.factors = torch.rand(len(self.overlapping), device=device)

    def __call__(self, x=None):
        x, y = self.x if x is None else x, self.y
        return (
            stride.copy(x, self.disjoint),
            stride.update(x, y, self.disjoint, 2, self.factors[0]),
            stride.update_(x, y * 2, self.disjoint, 2, 3),
            stride.accumulate(x, self.overlapping, self.factors),
            stride.reduce(x, self.disjoint, self.numbers[: len(self.disjoint)]),
            stride.dot(x, y, self.overlapping),
        )


def test_python_work_does_not_grow_with_the_records(device):
    def lines_run(work):
        work()
        lines = []
        sys.settrace(tracer := lambda frame, event, argument: lines.append(event) or tracer)
        try:
            work()
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(Workload(60, device)) == lines_run(Workload(20, device))


def test_threads_may_share_a_layout_that_is_still_being_planned(device):
    work = Workload(20, device, seed=1)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: work(), range(12)):
            assert_same_bits(results, work())


def test_launches_do_not_grow_with_the_records_and_nothing_is_uploaded_or_awaited(cuda):
    def device_events(work):
        work()
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            with torch.profiler.record_function("work"):
                work()
            torch.cuda.synchronize()
        (region,) = [
            event for event in profiler.events() if event.name == "work" and event.device_type.name == "CPU"
        ]
        during = [
            event.name
            for event in profiler.events()
            if region.time_range.start < event.time_range.start < region.time_range.end
        ]
        assert not [name for name in during if "Synchronize" in name or "cudaMalloc" in name]
        return sorted(event.name for event in profiler.events() if event.device_type.name == "CUDA")

    few, many = device_events(Workload(8, cuda)), device_events(Workload(60, cuda))
    assert any("map_tiles" in name for name in few)
    assert not [name for name in many if "HtoD" in name or "DtoH" in name or "unpack" in name]
    assert len(many) <= len(few) + 1 <= 26  # A longer Dot may need one more level of its tree.


def test_work_is_ordered_on_a_side_stream(cuda):
    work = Workload(10, cuda, seed=2)
    expected, x, side = work(), torch.zeros_like(work.x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(2):  # With the tables' upload, and without.
            x.zero_()
            torch.cuda._sleep(200_000_000)
            x.copy_(work.x)
            found = work(x)
            assert not side.query()
            assert_same_bits(found, expected)


@pytest.mark.parametrize("warm", [True, False])
def test_graph_capture_and_replay(cuda, warm):
    Workload(3, cuda)()
    work, graph = Workload(10, cuda, seed=3 + warm), torch.cuda.CUDAGraph()
    if warm:
        work()
    with torch.cuda.graph(graph):
        captured = work()
    for _ in range(2):
        work.x.normal_(), work.factors.uniform_()
        expected = work()
        # Enough layouts to push this one, and its tables, out of the cache.
        for size in range(1, 4200):
            stride.copy(torch.empty(size), Layout([], size, 1))
        litter = [torch.full((size,), -1, dtype=torch.int8, device=cuda) for size in range(512, 40_000, 512)]
        graph.replay()
        assert_same_bits(captured, expected)
        del litter


def test_compile_with_its_own_cuda_graphs(cuda, fresh_compiler):
    work = Workload(5, cuda, seed=5)
    compiled = torch.compile(lambda x: [out.sin() for out in work(x)], mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn_like(work.x)
        torch.testing.assert_close([out.clone() for out in compiled(x)], [out.sin() for out in work(x)])


def test_tensors_on_two_devices_are_refused(cuda):
    work = Workload(2, cuda)
    with pytest.raises(ValueError, match="base is on cpu, but src is on cuda:0"):
        stride.update(work.x, work.y.cpu(), work.disjoint)
    with pytest.raises(ValueError, match="coefficients is on cuda:0, but src is on cpu"):
        stride.accumulate(work.x.cpu(), work.overlapping, work.factors)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(cuda, tool, monkeypatch):
    sanitizer = shutil.which("compute-sanitizer")
    assert sanitizer, "compute-sanitizer, from the CUDA toolkit, is not on the path"
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # Each tensor then has bounds of its own.
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    command = [
        sanitizer,
        f"--tool={tool}",
        "--error-exitcode=1",
        "--kernel-name",
        "kns=tensor0",
        sys.executable,
        "-m",
        "support.every_kernel",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert "ran every kernel" in done.stdout
    assert "0 errors" in done.stdout
