"""Each job at its usual size and at ten times that, in time and in peak memory.

``python -m benchmarks.growth [word ...]`` runs the rows whose names contain any of the words. Jobs run in
worker processes, so a row that fails, crashes or hangs costs only itself. Several workers make the first
calls side by side, since those compile. The rows are then timed one at a time.

The work of a row that is marked "square" grows up to a hundredfold. A first call includes tracing, planning
and compiling, unless an earlier call has done them. On a GPU, the peak counts only torch's memory.
"""

import argparse
import gc
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from benchmarks.growth_jax import jax_jobs
from benchmarks.growth_paths import path_jobs
from benchmarks.growth_tensors import tensor_jobs
from benchmarks.harness import Job, Work, duration, peak_bytes, table

HEADER = ("Job: what grows", "Usual time", "At ten times", "Peak, MiB", "First call, s")
# Short work is repeated until it has taken this long, and its quickest call counts.
LEAST_SECONDS = 0.04
# The seconds that a row has for its first calls, and again for its timing.
TIMEOUT = 60.0


class Settings(NamedTuple):
    device: str
    workers: int
    timeout: float = TIMEOUT
    clock: Callable[[], float] = time.perf_counter


def all_jobs(device: str) -> dict[str, Job]:
    return path_jobs(device) | tensor_jobs(device) | jax_jobs(device)


def seconds_of(work: Work, settings: Settings) -> float:
    start = settings.clock()
    work()
    if settings.device == "cuda":
        torch.cuda.synchronize()
    return settings.clock() - start


def time_and_peak(work: Work, settings: Settings) -> tuple[float, float]:
    """The seconds of the quickest call, and the peak memory of one in MiB."""
    times = [seconds_of(work, settings)]
    peak = peak_bytes(lambda: times.append(seconds_of(work, settings)), settings.device)
    while sum(times) < LEAST_SECONDS:
        times.append(seconds_of(work, settings))
    return min(times), peak / 2**20


class Row:
    """A job at both sizes, each of which has been called once."""

    def __init__(self, job: Job, settings: Settings) -> None:
        self.settings = settings
        self.works = [job(1), job(10)]
        self.first_calls = [seconds_of(work, settings) for work in self.works]

    def cells(self) -> list[str]:
        gc.freeze()  # Or the collection before each peak would visit all of torch and JAX.
        (usual, usual_peak), (tenfold, peak) = (time_and_peak(work, self.settings) for work in self.works)
        self.works.clear()
        first_calls = " to ".join(f"{seconds:.2f}" for seconds in self.first_calls)
        return [duration(usual), f"{tenfold / usual:.1f}x", f"{usual_peak:.1f} to {peak:.1f}", first_calls]


def serve(connection: Connection, settings: Settings) -> None:
    """Answers each request with the cells of a row, with none if it is only prepared, or with an error."""
    jobs = all_jobs(settings.device)
    row_of = cache(lambda name: Row(jobs[name], settings))
    while True:
        name, is_timed = connection.recv()
        try:
            row = row_of(name)
            answer: list[str] | str = row.cells() if is_timed else []
            torch.cuda.empty_cache()
        except Exception as error:
            traceback.print_exc()
            answer = repr(error)[:100]
        connection.send(answer)


class Worker:
    """A process that runs jobs. It is replaced after a failure, which may have left its device unusable."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.settings))
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def ask(self, name: str, *, is_timed: bool) -> list[str]:
        """The cells of the row ``name``, which say so if it failed. One that is only prepared has none."""
        try:
            self.connection.send((name, is_timed))
            answer = self.connection.recv() if self.connection.poll(self.settings.timeout) else "too slow"
        except (EOFError, ConnectionError):
            answer = "its process died"
        if isinstance(answer, list):
            return answer
        self.stop()
        self.start()
        return [f"Failed: {answer}", "-", "-", "-"]


def rows(names: Sequence[str], settings: Settings) -> Iterator[list[str]]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    workers = [Worker(settings) for _ in range(min(settings.workers, len(names)))]
    waiting, prepared = iter(names), dict[str, tuple[Worker, list[str]]]()

    def prepare(worker: Worker) -> None:
        for name in waiting:
            prepared[name] = worker, worker.ask(name, is_timed=False)

    try:
        with ThreadPoolExecutor(len(workers)) as threads:
            list(threads.map(prepare, workers))
        for name in names:
            worker, failure = prepared[name]
            yield [name, *(failure or worker.ask(name, is_timed=True))]
    finally:
        for worker in workers:
            worker.stop()


def usual_workers(device: str) -> int:
    """On a CPU one worker takes all the cores, and nothing has to be compiled."""
    return min(os.cpu_count() or 1, 12) if device == "cuda" else 1


def report(names: Sequence[str], settings: Settings) -> None:
    table("Ten times the job, with a budget of 1 GiB", HEADER, rows(names, settings))


def run(device: str) -> None:
    report(list(all_jobs("cpu")), Settings(device, usual_workers(device)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="word", help="part of a row's name; all rows by default")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--workers", type=int, help="by default 1 on a CPU, and up to 12 on a GPU")
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="the seconds after which a row fails")
    parser.add_argument("--processor-time", action="store_true", help="for a machine that is shared")
    options = parser.parse_args()
    words = [word.lower() for word in options.words] or [""]
    names = [name for name in all_jobs("cpu") if any(word in name.lower() for word in words)]
    if not names:
        parser.error(f"no row has any of {options.words} in its name")
    workers = options.workers or usual_workers(options.device)
    clock = time.process_time if options.processor_time else time.perf_counter
    report(names, Settings(options.device, workers, options.timeout, clock))


if __name__ == "__main__":
    main()
