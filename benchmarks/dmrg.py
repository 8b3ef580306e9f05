"""Whole DMRG runs: on a CPU beside TeNPy and block2, and on a GPU at large bonds.

``python -m benchmarks.dmrg [row ...]`` picks rows. Every run starts in a fresh process, so nothing is cached.
With ``--only ours`` it runs in this one, where a profiler sees it.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.dmrg_ours import FORMS, with_ours
from benchmarks.dmrg_rows import CPU_ROWS, GPU_ROWS, ROWS, Result, Row
from benchmarks.harness import table

# block2 brings its own MKL, so the peers may live in another environment.
PEER_PYTHON = os.environ.get("DMRG_PEER_PYTHON", sys.executable)
PEER_NAMES = {"tenpy": "TeNPy", "block2": "block2"}
HEADER = ["Run", "Code", "Time", "Ours is faster by", "Sweeps", "Applications", "Bond", "Energy", "Error"]


class Options(NamedTuple):
    threads: int = 1
    only: str | None = None
    form: str | None = None
    repeats: int = 1


DEFAULTS = Options()


def in_process(python: str, module: str, name: str, threads: int, *arguments: str) -> Result:
    command = [python, "-m", f"benchmarks.{module}", name, str(threads), *arguments]
    limits = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    printed = subprocess.check_output(command, env=os.environ | limits, text=True)
    return Result(*json.loads(printed.splitlines()[-1]))


def is_installed(peer: str | None) -> bool:
    code = f"import importlib.util; exit(importlib.util.find_spec({peer!r}) is None)"
    return peer is not None and subprocess.run([PEER_PYTHON, "-c", code]).returncode == 0


def line(row: Row, code: str, results: Mapping[str, Result]) -> list[object]:
    """A line of the table. Its error is from the row's known energy, or else from ours."""
    result, ours = results[code], results.get("Ours")
    beside_ours = ours is not None and ours is not result
    reference = ours.energy if row.energy is None and beside_ours else row.energy
    return [
        row.title,
        code,
        f"{result.seconds:.3g} s",
        f"{result.seconds / ours.seconds:.2f}x" if beside_ours else "",
        result.sweeps,
        result.applications,
        result.bond,
        f"{result.energy:.12f}",
        "" if reference is None else f"{result.energy - reference:.1e}",
    ]


def faults(row: Row, results: Mapping[str, Result]) -> Iterator[str]:
    first, *_ = results.values()
    reference = first.energy if row.energy is None else row.energy
    for code, result in results.items():
        if not abs(result.energy - reference) <= row.tolerance:
            yield f"{row.title}: the energy of {code} is not within {row.tolerance} of {reference}."
        # The codes differ only at the ends of the chain, where a space is soon exhausted and a step is cheap.
        is_equal = math.isclose(result.applications, first.applications, rel_tol=0.1)
        if row.sweeps and not row.residual and not (is_equal and result.sweeps == first.sweeps):
            yield f"{row.title}: the work is not equal."


def measured(name: str, device: str, options: Options) -> dict[str, Result]:
    """The fastest run of each code. They take turns, so that a change in the load falls on all alike."""
    row, threads = ROWS[name], options.threads
    form = options.form or row.form
    runs: dict[str, Callable[[], Result]] = {}
    if options.only == "ours" or device == "cuda":
        runs["Ours"] = partial(with_ours, row._replace(form=form), device, threads)
    else:
        if options.only is None:
            runs["Ours"] = partial(in_process, sys.executable, "dmrg_ours", name, threads, form)
        if is_installed(row.peer):
            runs[PEER_NAMES[row.peer]] = partial(in_process, PEER_PYTHON, "dmrg_peers", name, threads)
    turns = [{code: once() for code, once in runs.items()} for _ in range(options.repeats)]
    return {code: min(turn[code] for turn in turns) for code in runs}


def run(device: str, names: Sequence[str] = (), options: Options = DEFAULTS) -> None:
    """A failed check ends the program only after the last row, since a row can take minutes."""
    found: list[str] = []

    def lines() -> Iterator[list[object]]:
        for name in names or (GPU_ROWS if device == "cuda" else CPU_ROWS):
            if results := measured(name, device, options):
                yield from (line(ROWS[name], code, results) for code in results)
                found.extend(faults(ROWS[name], results))

    threads = f"{options.threads} thread{'s' * (options.threads > 1)}"
    table(f"Two-site DMRG, float64, {'one sweep' if device == 'cuda' else threads}", HEADER, lines())
    if found:
        raise SystemExit("\n".join(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--only", choices=("ours", "peer"), help="one contender alone")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="one thread is timed in processor time")
    parser.add_argument("--form", choices=FORMS, help="how we contract; by default the faster for the row")
    parser.add_argument("--repeats", type=int, default=1, help="the fastest of this many runs counts")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row called {unknown.pop()}")
    if min(options.threads, options.repeats) < 1:
        parser.error("--threads and --repeats must be at least 1")
    torch.set_num_threads(options.threads)
    run(options.device, options.rows, Options(options.threads, options.only, options.form, options.repeats))


if __name__ == "__main__":
    main()
