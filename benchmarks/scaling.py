"""What a CPU gains from wider vectors and from more threads."""

import os
from functools import partial

import torch

from benchmarks.harness import Work, duration, in_fresh_process, race, table
from benchmarks.paths import HESTON, N
from torch_tensor0 import processes, stride
from torch_tensor0.ops._library import native

THREADS = (1, 2, 4, 8, 16)


def jobs(m: int) -> dict[str, Work]:
    def heston(scheme: str, dtype: str) -> processes.Heston:
        return processes.Heston(*HESTON[:5], N, *HESTON[5:], scheme=scheme, dtype=dtype)

    square = stride.StridedView.from_dense(torch.rand(m // 256, 256 * N).view(-1, 4096))
    return {
        "Heston euler, f32, last point": partial(heston("euler", "f32").sample_par, m, at=[-1]),
        "Heston euler, f64, last point": partial(heston("euler", "f64").sample_par, m, at=[-1]),
        "Heston qe, f32, last point": partial(heston("qe", "f32").sample_par, m, at=[-1]),
        "Heston euler, f32, stored": partial(heston("euler", "f32").sample_par, m),
        "`Fgn`, f32": partial(processes.Fgn(0.3, N).sample_par, m),
        "Transposing as many values": square.permute(1, 0).materialize,
    }


def on_one_thread() -> list[float]:
    torch.set_num_threads(1)
    return list(race(jobs(2**14), "cpu", rounds=3).values())


def with_threads(count: int, work: Work) -> object:
    torch.set_num_threads(count)
    return work()


def speed_ups(name: str, times: list[float]) -> list[str]:
    return [name, duration(times[0]), *(f"{times[0] / seconds:.1f}x" for seconds in times[1:])]


def run(device: str) -> None:
    if device != "cpu":
        return
    sets, work = native.available_cpu_isas(), jobs(2**17)
    columns = [in_fresh_process(on_one_thread, TENSOR0_CPU_ISA=name) for name in sets]
    rows = (speed_ups(name, times) for name, *times in zip(work, *columns, strict=True))
    table("Instruction sets, 2^14 paths on one thread", ["Work", *sets], rows)

    usual, counts = torch.get_num_threads(), [n for n in THREADS if n <= len(os.sched_getaffinity(0))]
    # What the machine allows: two threads of one core gain nothing on a product.
    work["For comparison, `torch.mm`"] = partial(torch.mm, *torch.rand(2, 2048, 2048))
    races = {name: {str(n): partial(with_threads, n, job) for n in counts} for name, job in work.items()}
    rows = (speed_ups(name, list(race(each, "cpu", rounds=3).values())) for name, each in races.items())
    table("Threads, 2^17 paths", ["Work", *map(str, counts)], rows)
    torch.set_num_threads(usual)
