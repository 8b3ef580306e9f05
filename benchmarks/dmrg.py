"""Whole DMRG runs: on a CPU beside TeNPy and block2, and on a GPU at large bonds.

``python -m benchmarks.dmrg [row ...]`` picks rows. Every run starts in a fresh process, so nothing is cached.
With ``--only ours`` it runs in this one, where a profiler sees it.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

import torch

from benchmarks.dmrg_ours import with_ours
from benchmarks.dmrg_rows import CPU_ROWS, GPU_ROWS, ROWS, Result, Row
from benchmarks.harness import table

# block2 brings its own MKL, so the peers may live in another environment.
PEER_PYTHON = os.environ.get("DMRG_PEER_PYTHON", sys.executable)
PEER_NAMES = {"tenpy": "TeNPy", "block2": "block2"}
HEADER = ["Run", "Code", "Time", "Ours is faster by", "Sweeps", "Applications", "Bond", "Energy", "Error"]


def in_process(command: list[str], threads: int) -> Result:
    limits = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    printed = subprocess.check_output(command, env=os.environ | limits, text=True)
    return Result(*json.loads(printed.splitlines()[-1]))


def is_installed(peer: str | None) -> bool:
    code = f"import importlib.util; exit(importlib.util.find_spec({peer!r}) is None)"
    return peer is not None and subprocess.run([PEER_PYTHON, "-c", code]).returncode == 0


def line(row: Row, code: str, result: Result, ours: Result | None) -> list[object]:
    """A line of the table. Its error is from the row's known energy, or else from ours."""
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


def check(row: Row, results: Sequence[Result]) -> None:
    reference = results[0].energy if row.energy is None else row.energy
    for result in results:
        assert abs(result.energy - reference) <= row.tolerance, (row, results)
    if row.sweeps is not None and row.residual is None:
        # An eigensolver stops early where it has exhausted a small space, and codes judge that differently.
        counts = [result.applications for result in results]
        assert min(counts) >= 0.9 * max(counts), (row, results)


def lines(name: str, device: str, threads: int, only: str | None, repeats: int) -> Iterator[list[object]]:
    row, commands = ROWS[name], {}
    if only == "ours" or device == "cuda":
        result = min(with_ours(row, device, threads) for _ in range(repeats))
        yield line(row, "Ours", result, result)
        return check(row, [result])
    if only is None:
        commands["Ours"] = [sys.executable, "-m", "benchmarks.dmrg_ours", name, str(threads)]
    if is_installed(row.peer):
        commands[PEER_NAMES[row.peer]] = [PEER_PYTHON, "-m", "benchmarks.dmrg_peers", name, str(threads)]
    turns = [
        {code: in_process(command, threads) for code, command in commands.items()} for _ in range(repeats)
    ]
    results = {code: min(turn[code] for turn in turns) for code in commands}
    for code, result in results.items():
        yield line(row, code, result, results.get("Ours"))
    if results:
        check(row, list(results.values()))


def run(
    device: str, names: Sequence[str] = (), threads: int = 1, only: str | None = None, repeats: int = 1
) -> None:
    names = names or list(GPU_ROWS if device == "cuda" else CPU_ROWS)
    where = "one sweep on the GPU" if device == "cuda" else f"{threads} thread{'s' * (threads > 1)}"
    rows = (cells for name in names for cells in lines(name, device, threads, only, repeats))
    table(f"Two-site DMRG, float64, {where}", HEADER, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--only", choices=("ours", "peer"), help="one contender alone")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="one thread is timed in processor time")
    parser.add_argument("--repeats", type=int, default=1, help="the fastest of this many runs counts")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row called {unknown.pop()}")
    if min(options.threads, options.repeats) < 1:
        parser.error("--threads and --repeats must be at least 1")
    torch.set_num_threads(options.threads)
    run(options.device, options.rows, options.threads, options.only, options.repeats)


if __name__ == "__main__":
    main()
