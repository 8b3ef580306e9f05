"""A quench by two-site TDVP: fermions fill the left half of a chain, and are let go.

They hop freely, so the density is known exactly. The time step reuses the planar diagrams of dmrg.py, with
``exponentiate`` in the place of ``eigsolve``.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from dmrg import Dmrg, Map, nearest_neighbours
from matplotlib.figure import Figure

from torch_tensor0 import tensor as t0

# A label is the number of fermions and its parity.
SITE = t0.space(t0.FermionNumber, {(0, 0): 1, (1, 1): 1})
# -c+(1) c(2) - c+(2) c(1), in the basis (00, 01, 10, 11).
HOPPING = -np.array([[0, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
SMALLEST_VALUE = 1e-8


def evolved(hamiltonian: Callable[[Map], Map], time: float, tensor: Map) -> Map:
    return t0.exponentiate(hamiltonian, -1j * time, tensor, hermitian=True)[0]


class Tdvp(Dmrg):
    """A matrix product state that moves in time."""

    def _split_after(self, time: float, i: int, bond: int) -> tuple[Map, Map, Map]:
        pair = evolved(partial(self._apply, i), time, self._pair(i))
        u, s, vh, _ = t0.svd_trunc(pair, trunc=t0.truncrank(bond) & t0.trunctol(atol=SMALLEST_VALUE))
        return u, s / s.norm(), vh

    def _go_right(self, time: float, i: int, bond: int) -> None:
        u, s, vh = self._split_after(time, i, bond)
        self.state[i : i + 2] = u, evolved(lambda x: u.adjoint() @ self._apply(i, u @ x), -time, s @ vh)
        self._grow_left(i)

    def _go_left(self, time: float, i: int, bond: int) -> None:
        u, s, vh = self._split_after(time, i, bond)
        self.state[i : i + 2] = evolved(lambda x: self._apply(i, x @ vh) @ vh.adjoint(), -time, u @ s), vh
        self._grow_right(i + 1)

    def _turn_round(self, time: float, i: int, bond: int) -> None:
        u, s, vh = self._split_after(time, i, bond)
        self.state[i : i + 2] = u, s @ vh

    def step(self, time: float, bond: int) -> None:
        """Advances by ``time``, to second order: half on the way to the right end, and half on the way back.

        Each pair of sites moves forwards, and the site that it shares with the next pair moves back again.
        """
        half, last = time / 2, len(self.state) - 2
        for i in range(last):
            self._go_right(half, i, bond)
        self._turn_round(half, last, bond)
        for i in range(last, 0, -1):
            self._go_left(half, i, bond)
        self._turn_round(half, 0, bond)


def exact_densities(filled: np.ndarray, time: float) -> np.ndarray:
    """Each fermion spreads from its site as if it were alone."""
    energies, modes = np.linalg.eigh(-np.eye(len(filled), k=1) - np.eye(len(filled), k=-1))
    return abs(modes * np.exp(-1j * energies * time) @ modes.T) ** 2 @ filled


def plot(path: Path, times: np.ndarray, densities: np.ndarray, exact: np.ndarray) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    cone, cuts = figure.subplots(1, 2)
    sites = np.arange(densities.shape[1])
    figure.colorbar(cone.pcolormesh(sites, times, densities), label="density")
    cone.set(xlabel="site", ylabel="time", title="A domain wall melts")
    for k in (len(times) // 4, len(times) // 2, -1):
        (dots,) = cuts.plot(sites, densities[k], "o", label=f"time {times[k]:.1f}")
        cuts.plot(sites, exact[k], color=dots.get_color())
    cuts.set(xlabel="site", ylabel="density", title="TDVP (dots) and exact (lines)")
    cuts.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--sites", type=int, default=24)
    parser.add_argument("--bond", type=int, default=32)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--dt", type=float, default=0.1)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "quench.png")
    options = parser.parse_args()
    array = partial(torch.tensor, dtype=torch.complex128, device=options.device)
    hopping = t0.from_dense(t0.hom([SITE, SITE], [SITE, SITE]), array(HOPPING))
    number = t0.from_dense(t0.hom([SITE], [SITE]), array([[0, 0], [0, 1]]))

    # A bond that holds one state, the charge of the sites on its left, makes a product state.
    filled = np.arange(options.sites) < options.sites // 2
    bonds = [t0.space(t0.FermionNumber, {(n, n % 2): 1}) for n in [0, *filled.cumsum().tolist()]]
    chain = Tdvp(t0, array, nearest_neighbours(t0, hopping), bonds)
    densities = [chain.profile(number)]
    for _ in range(options.steps):
        chain.step(options.dt, options.bond)
        densities.append(chain.profile(number))

    times = options.dt * np.arange(options.steps + 1)
    exact = np.array([exact_densities(filled, time) for time in times])
    print(f"fermions that crossed {sum(densities[-1][options.sites // 2 :]):.6f} by time {times[-1]:g}")
    print(f"largest error of a density {abs(densities - exact).max():.1e}")
    plot(options.plot, times, np.array(densities), exact)
    print(f"The densities are drawn in {options.plot}.")


if __name__ == "__main__":
    main()
