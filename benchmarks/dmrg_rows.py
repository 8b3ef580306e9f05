"""The rows of the DMRG benchmark, and what a contender reports. The peers import this without torch."""

import time
from collections.abc import Callable
from typing import NamedTuple

LANCZOS_STEPS = 8
# H = -sum of (HOPPING c+(i) c(i+1) + NEXT_HOPPING c+(i) c(i+2) + h.c.) + REPULSION sum of n(up) n(down).
HOPPING, NEXT_HOPPING, REPULSION = 1.0, -0.25, 8.0
# Where each code stops by its own rule, both drop the singular values below this.
SMALLEST_VALUE = 1e-10
# Open chains. TeNPy and block2 agree on the first, and the second is from arXiv:2607.28369.
HEISENBERG_32, SPIN_ONE_100 = -13.9973156182244, -138.940086166525


class Row(NamedTuple):
    title: str
    model: str  # "U1" and "SU2" are the spin-1/2 Heisenberg chain. The others are "spin 1" and "Hubbard".
    sites: int
    bond: int  # The dense dimension.
    sweeps: int | None  # To the right end and back. None leaves them to each code's own stopping rule.
    peer: str | None
    tolerance: float  # Of each energy from ``energy``, or without that, of one energy from the other.
    energy: float | None = None
    times_last_sweep: bool = False  # Otherwise the whole run is timed, from its first state.
    # block2 counts a multiplet as one state. It gets as many as ``bond`` holds in the middle of the chain.
    multiplets: int | None = None
    residual: float | None = None  # Both eigensolvers stop at this, and not after LANCZOS_STEPS.


def _su2(multiplets: int, bond: int, residual: float | None = None) -> Row:
    title = f"Heisenberg, SU2, {multiplets} multiplets, last sweep"
    title += f", to a residual of {residual}" if residual else ""
    return Row(title, "SU2", 32, bond, 6, "block2", 1e-9, HEISENBERG_32, True, multiplets, residual)


def _spin_one(bond: int) -> Row:
    return Row(f"Spin 1, 100 sites, bond {bond}", "spin 1", 100, bond, 1, None, 1e-6, SPIN_ONE_100, True)


CPU_ROWS = {
    "u1-64": Row("Heisenberg, U1, bond 64", "U1", 32, 64, 6, "tenpy", 1e-7, HEISENBERG_32),
    "u1-256": Row("Heisenberg, U1, bond 256", "U1", 32, 256, 6, "tenpy", 1e-9, HEISENBERG_32),
    "u1-256-own": Row("The same, own stopping rules", "U1", 32, 256, None, "tenpy", 1e-9, HEISENBERG_32),
    "hubbard-128": Row("Hubbard, 32 sites, bond 128", "Hubbard", 32, 128, 4, "tenpy", 1e-4),
    "hubbard-16": Row("Hubbard, 160 sites, bond 16", "Hubbard", 160, 16, 4, "tenpy", 1e-2),
    "su2-64": _su2(64, 256),
    "su2-256": _su2(256, 1200),
    "su2-64-residual": _su2(64, 256, 1e-5),
    "su2-256-residual": _su2(256, 1200, 1e-5),
}
GPU_ROWS = {
    "u1-1024": Row("Heisenberg, U1, 32 sites, bond 1024", "U1", 32, 1024, 1, None, 1e-9, HEISENBERG_32, True),
    "spin1-1024": _spin_one(1024),
    "spin1-2048": _spin_one(2048),
}
ROWS = CPU_ROWS | GPU_ROWS


class Result(NamedTuple):
    """The seconds, sweeps and applications of the effective Hamiltonian are those of the timed part."""

    seconds: float
    energy: float
    sweeps: int
    applications: int
    bond: int  # In the middle of the chain. Under SU2 it counts multiplets.


def clock_for(threads: int, device: str = "cpu") -> Callable[[], float]:
    """Processor time for one thread, since other programs disturb it less. Otherwise the wall clock."""
    return time.process_time if (threads, device) == (1, "cpu") else time.perf_counter


def occupations(row: Row) -> list[str]:
    """The product state that a run starts from: alternating spins, with a hole in every eight for Hubbard."""
    spins = iter(["up", "down"] * row.sites)
    return ["empty" if row.model == "Hubbard" and i % 8 == 4 else next(spins) for i in range(row.sites)]
