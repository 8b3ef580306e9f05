"""DMRG of the open Hubbard chain, H = -sum of (c+(i) c(i+1) + h.c.) + U sum of n(up) n(down).

The sweep is that of dmrg.py, unchanged: this file gives only the site and the terms. It conserves the number
of electrons, their total spin and their parity. The ends of the chain make ripples in the density. Repulsion
halves their wavelength, from that of free electrons to that of free fermions without spin.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from dmrg import Dmrg, ToArray, nearest_neighbours
from matplotlib.figure import Figure

from torch_tensor0 import tensor as t0

# A label is the number of electrons, twice their spin, and their parity.
ELECTRONS = t0.U1Irrep @ t0.SU2Irrep @ t0.FermionParity
SITE = t0.space(ELECTRONS, {(0, 0, 0): 1, (1, 1, 1): 1, (2, 0, 0): 1})
# Matrices in the site's basis (empty, up, down, both).
NUMBER, DOUBLE, PARITY = np.diag([0.0, 1, 1, 2]), np.diag([0.0, 0, 0, 1]), np.diag([1.0, -1, -1, 1])
UP, DOWN = np.diag([1.0, 0, 1], k=1), np.diag([1.0, -1], k=2)
# An electron of the second site passes those of the first. No other sign is ever needed.
LEFTWARD = sum(np.kron(c.T @ PARITY, c) for c in (UP, DOWN))


def hubbard_chain(array: ToArray, sites: int, electrons: int, repulsion: float) -> Dmrg:
    """A chain with the lowest total spin, whose electrons are at first spread evenly."""
    hopping = t0.from_dense(t0.hom([SITE, SITE], [SITE, SITE]), array(-LEFTWARD - LEFTWARD.T))
    on_site = t0.from_dense(t0.hom([SITE], [SITE]), array(repulsion * DOUBLE))
    counts = [i * electrons // sites for i in range(sites + 1)]
    bonds = [t0.space(ELECTRONS, {(n, n % 2, n % 2): 1}) for n in counts]
    return Dmrg(t0, array, nearest_neighbours(t0, hopping, on_site), bonds)


def free_fermions(sites: int, count: int) -> tuple[float, np.ndarray]:
    """The energy and the densities of ``count`` free fermions without spin."""
    energies, modes = np.linalg.eigh(-np.eye(sites, k=1) - np.eye(sites, k=-1))
    return energies[:count].sum(), (modes[:, :count] ** 2).sum(1)


def plot(path: Path, densities: dict[float, list[float]], limits: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, values), style in zip(limits.items(), ("-", "--"), strict=True):
        axes.plot(values, style, color="grey", label=f"{name}, exact")
    for repulsion, values in densities.items():
        axes.plot(values, "o", label=f"U = {repulsion:g}")
    axes.set(xlabel="site", ylabel="density", title="Friedel oscillations of the Hubbard chain")
    figure.legend(loc="outside right center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--sites", type=int, default=24)
    parser.add_argument("--electrons", type=int, default=6)
    parser.add_argument("--repulsions", type=float, nargs="+", default=[0.0, 4.0, 40.0])
    parser.add_argument("--bond", type=int, default=128, help="the dense dimension of a bond")
    parser.add_argument("--sweeps", type=int, default=8)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "hubbard.png")
    options = parser.parse_args()
    sites, electrons = options.sites, options.electrons
    if not 0 < electrons <= sites:
        parser.error(f"--electrons must be between 1 and the {sites} sites, got {electrons}")
    array = partial(torch.tensor, device=options.device)
    number, densities = t0.from_dense(t0.hom([SITE], [SITE]), array(NUMBER)), {}
    for repulsion in options.repulsions:
        chain = hubbard_chain(array, sites, electrons, repulsion)
        *_, energy = (energy for _ in range(options.sweeps) for energy in chain.sweep(options.bond))
        densities[repulsion] = chain.profile(number)
        print(f"U = {repulsion:<4g} energy {energy:.10f}")

    ups, downs = (free_fermions(sites, count) for count in (electrons // 2, electrons - electrons // 2))
    limits = {"U = 0": (ups[0] + downs[0], ups[1] + downs[1]), "U = ∞": free_fermions(sites, electrons)}
    for name, (energy, _) in limits.items():
        print(f"{name:8} exact  {energy:.10f}")
    plot(options.plot, densities, {name: values for name, (_, values) in limits.items()})
    print(f"The densities are drawn in {options.plot}.")


if __name__ == "__main__":
    main()
