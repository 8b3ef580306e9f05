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
    # The bonds of the untimed sweeps that come first. Without them, the time counts from the first state.
    warm_up: tuple[int, ...] = ()
    form: str = "folded"  # How we contract: a key of FORMS in dmrg_ours.py.
    # The bond of block2, which counts a multiplet as one state. ``bond`` is set to hold a few more than that.
    multiplets: int | None = None
    residual: float = 0.0  # Both eigensolvers stop early at this.


def _u1(title: str, bond: int, sweeps: int | None, form: str) -> Row:
    tolerance = 1e-9 if bond < 256 else 1e-12
    return Row(
        f"Heisenberg, U1, {title}", "U1", 32, bond, sweeps, "tenpy", tolerance, HEISENBERG_32, form=form
    )


def _su2(multiplets: int, bond: int, form: str, residual: float = 0.0) -> Row:
    title = f"Heisenberg, SU2, {multiplets} multiplets, last sweep"
    title += f", to a residual of {residual}" if residual else ""
    row = Row(title, "SU2", 32, bond, 1, "block2", 1e-10, HEISENBERG_32)
    return row._replace(warm_up=(bond,) * 6, form=form, multiplets=multiplets, residual=residual)


def _large(title: str, model: str, sites: int, energy: float, warm_up: tuple[int, ...]) -> Row:
    """A sweep multiplies a bond by the square of a site's dimension, so only the last warm-up is costly."""
    bond = warm_up[-1]
    # The four lowest states of the spin-1 chain differ by less than its tolerance, and a run mixes them.
    tolerance = 1e-6 if model == "spin 1" else 1e-9
    return Row(f"{title}, bond {bond}", model, sites, bond, 1, None, tolerance, energy, warm_up, "joined")


CPU_ROWS = {
    "u1-64": _u1("bond 64", 64, 6, "folded"),
    "u1-256": _u1("bond 256", 256, 6, "joined"),
    "u1-256-own": _u1("bond 256, own stopping rules", 256, None, "joined"),
    "hubbard-128": Row("Hubbard, 32 sites, bond 128", "Hubbard", 32, 128, 4, "tenpy", 1e-6),
    "hubbard-16": Row("Hubbard, 160 sites, bond 16", "Hubbard", 160, 16, 4, "tenpy", 1e-6),
    "su2-64": _su2(64, 216, "folded"),
    "su2-256": _su2(256, 950, "joined"),
    "su2-64-residual": _su2(64, 216, "folded", 1e-5),
    "su2-256-residual": _su2(256, 950, "joined", 1e-5),
}
GPU_ROWS = {
    "u1-1024": _large("Heisenberg, U1, 32 sites", "U1", 32, HEISENBERG_32, (4, 16, 64, 256, 1024)),
    "spin1-1024": _large("Spin 1, 100 sites", "spin 1", 100, SPIN_ONE_100, (9, 32, 144, 1024)),
    "spin1-2048": _large("Spin 1, 100 sites", "spin 1", 100, SPIN_ONE_100, (9, 48, 288, 2048)),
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
