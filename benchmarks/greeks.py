"""Prices and their Greeks with errors: ``python -m benchmarks.greeks --device cpu|cuda [--only GROUP ...]``.

Each group of rows has a process of its own for each dtype, so that a crash costs only those rows. On CUDA
they all compile at once, and are then timed one at a time while the others sleep.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection

import torch

from benchmarks.greeks_work import GROUPS, Row, Setting
from benchmarks.harness import Work, duration, peak_bytes, table

DTYPES = ("f32", "f64")
POWERS = {"cuda": 20, "cpu": 16}
TURN_SECONDS = 0.01
# A call is not repeated once it has taken this long in all.
ENOUGH_SECONDS = {"cuda": 0.1, "cpu": 2.0}
Cells = list[list[str]]


class Group:
    """The rows of one group in one dtype. Its public methods are the stages of the benchmark."""

    def __init__(self, name: str, setting: Setting) -> None:
        self.name, self.setting = name, setting
        self.rows: list[Row] = []
        self.first: dict[Work, float] = {}
        self.peaks: dict[Work, int] = {}

    def warm(self) -> Cells:
        self.rows = GROUPS[self.name](self.setting)
        for row in self.rows:
            for work in filter(None, (row.baseline, row.work, row.stored)):
                if work not in self.first:
                    self.first[work] = self._seconds(work)
            if row.shows_memory:
                self.peaks |= {work: peak_bytes(work, self.setting.device) for work in (row.work, row.stored)}
        return [[self._label(row), note] for row in self.rows if (note := row.note())]

    def whole_calls(self) -> Cells:
        """Calls take turns, and each is waited for, so that no work of the host hides behind the device."""
        samples: dict[Work, list[float]] = {work: [] for work in self.first}
        for _ in range(5):
            for work, seconds in samples.items():
                end = time.perf_counter() + TURN_SECONDS
                while time.perf_counter() < end and sum(seconds) < ENOUGH_SECONDS[self.setting.device]:
                    seconds.append(self._seconds(work))
        times = {work: statistics.median(seconds) for work, seconds in samples.items()}
        return [[*self._compared(row, times), *self._other_costs(row, times)] for row in self.rows]

    def start_profiler(self) -> Cells:
        """Its first use takes seconds, and slows later launches, so it comes after the whole calls."""
        _on_the_device(lambda: torch.ones(1, device="cuda"))
        return []

    def device_times(self) -> Cells:
        works = dict.fromkeys(work for row in self.rows for work in (row.work, row.baseline))
        spans = {work: _on_the_device(work) for work in works}
        times = {work: sum(seconds) for work, seconds in spans.items()}
        return [
            [*self._compared(row, times), duration(max(spans[row.work])), str(len(spans[row.work]))]
            for row in self.rows
        ]

    def _seconds(self, work: Work) -> float:
        start = time.perf_counter()
        work()
        if self.setting.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _label(self, row: Row) -> str:
        return f"{row.name}, {self.setting.dtype}"

    def _compared(self, row: Row, times: dict[Work, float]) -> list[str]:
        ours, baseline = times[row.work], times[row.baseline]
        ratio = f"{ours / baseline:.2f}" if baseline else "-"
        return [self._label(row), duration(ours), f"{row.against}, {duration(baseline)}", ratio]

    def _other_costs(self, row: Row, times: dict[Work, float]) -> list[str]:
        peaks = [f"{self.peaks[work] / 2**20:.1f}" for work in (row.work, row.stored) if work in self.peaks]
        return [duration(times.get(row.stored)), duration(self.first[row.work]), " and ".join(peaks) or "-"]


def _on_the_device(work: Work) -> list[float]:
    """The seconds of each kernel and copy of a call, whichever library launched it."""
    # Each profile here has one cycle, so no event is lost.
    warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle", UserWarning)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [event.time_range.elapsed_us() / 1e6 for event in events] or [0.0]


def _serve(group: Group, cache: str, pipe: Connection) -> None:
    # With empty caches a first call compiles. NVRTC has a cache of its own.
    os.environ.update(TENSOR0_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    while True:
        pipe.send(getattr(group, pipe.recv())())


class Worker:
    """A group in its process. One that fails or hangs is ended, and gives no more rows."""

    def __init__(self, group: Group, caches: str, patience: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.label, self.patience = f"{group.name}, {group.setting.dtype}", patience
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(group, tempfile.mkdtemp(dir=caches), theirs))
        self.process.start()
        theirs.close()
        self.deadline = 0.0

    def begin(self, stage: str) -> None:
        self.deadline = time.monotonic() + self.patience
        with suppress(OSError):
            self.pipe.send(stage)

    def result(self) -> Cells:
        if self.pipe.closed:
            return []
        with suppress(EOFError, OSError):
            if self.pipe.poll(max(self.deadline - time.monotonic(), 0)):
                return self.pipe.recv()
        print(f"{self.label}: failed, or took over {self.patience:g} s", file=sys.stderr, flush=True)
        self.close()
        return []

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def together(workers: Sequence[Worker], stage: str) -> Cells:
    for worker in workers:
        worker.begin(stage)
    return [cells for worker in workers for cells in worker.result()]


def in_turn(workers: Sequence[Worker], stage: str) -> Iterator[list[str]]:
    for worker in workers:
        yield from together([worker], stage)


def run(
    device: str,
    only: Sequence[str] = (*GROUPS,),
    dtypes: Sequence[str] = DTYPES,
    patience: float | None = None,
) -> None:
    setting = partial(Setting, device, m=2 ** POWERS[device])
    groups = [Group(name, setting(dtype)) for dtype in dtypes for name in only]
    patience = patience or (45 if device == "cuda" else 600)
    title, compared = f"2^{POWERS[device]} paths of 256 steps", ["Work", "Ours", "Beside", "Ours over that"]
    if find_spec("drjit") is None:
        groups = [group for group in groups if not group.name.startswith("drjit")]
    header = [*compared, "On stored paths", "First call", "Peak MiB, and on stored paths"]
    notes: Cells = []
    with tempfile.TemporaryDirectory() as caches, ExitStack() as stack:

        def started(group: Group) -> Worker:
            return stack.enter_context(closing(Worker(group, caches, patience)))

        def one_by_one() -> Iterator[list[str]]:
            for group in groups:
                with closing(started(group)) as worker:
                    notes.extend(together([worker], "warm"))
                    yield from together([worker], "whole_calls")

        if device == "cpu":
            table(f"Whole calls, {title}", header, one_by_one())
        else:
            workers = [started(group) for group in groups]
            notes.extend(together(workers, "warm"))
            table(f"Whole calls, {title}", header, in_turn(workers, "whole_calls"))
            together(workers, "start_profiler")
            header = [*compared, "Longest kernel", "Kernels and copies"]
            table(f"Time on the device alone, {title}", header, in_turn(workers, "device_times"))
    print("", *(f"- {label}: {note}" for label, note in notes), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=[*GROUPS], help="groups of rows")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--patience", type=float, help="the seconds that a group may take over a stage")
    options = parser.parse_args()
    run(options.device, options.only, options.dtype, options.patience)


if __name__ == "__main__":
    main()
