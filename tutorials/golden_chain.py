"""DMRG of the golden chain: Fibonacci anyons, with an energy of -1 for two neighbours that fuse to no charge.

The sweep is that of dmrg.py, unchanged: this file gives only the site and the term. The chain is critical,
and its entanglement shows the central charge of the tricritical Ising model, 7/10.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from dmrg import Dmrg, ToArray, nearest_neighbours
from matplotlib.figure import Figure

from torch_tensor0 import tensor as t0

# The scaling dimension of the field that alternates from bond to bond.
ALTERNATING_DIMENSION = 7 / 8


def golden_chain(array: ToArray, sites: int) -> Dmrg:
    """An even number of anyons, which together have no charge."""
    site, unit = t0.space(t0.FibonacciAnyon, {1: 1}), t0.unit_space(t0.FibonacciAnyon)
    # Anyons have no dense form. The term has a block for each charge that two fuse to, the trivial one first.
    term = t0.TensorMap(t0.hom([site, site], [site, site]), array([-1.0, 0.0]))
    return Dmrg(t0, array, nearest_neighbours(t0, term), [unit, *[site, unit] * (sites // 2)])


class Fit(NamedTuple):
    residual: float
    central_charge: float
    chords: np.ndarray
    smooth: np.ndarray  # The entropies without their alternating part.


def fit(entropies: np.ndarray, margin: float) -> Fit:
    """Fits S = c / 6 log(chord) + a constant + a part that alternates, on the middle half of the bonds.

    The ends of the field theory lie ``margin`` sites beyond those of the chain.
    """
    sites = len(entropies) + 1
    bonds, length = np.arange(1, sites), sites + 2 * margin
    chords = length / np.pi * np.sin(np.pi * (bonds + margin) / length)
    alternating = (-1) ** bonds * chords**-ALTERNATING_DIMENSION
    terms = np.stack([np.log(chords) / 6, np.ones(sites - 1), alternating], axis=1)
    middle = abs(bonds - sites / 2) <= sites / 4
    (charge, _, amplitude), (residual,), *_ = np.linalg.lstsq(terms[middle], entropies[middle], rcond=None)
    return Fit(residual, charge, chords, entropies - amplitude * alternating)


def plot(path: Path, entropies: np.ndarray, best: Fit) -> None:
    _, charge, chords, smooth = best
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(chords, entropies, ".", color="grey", label="DMRG")
    axes.semilogx(chords, smooth, "o", label=f"without the alternating part: c = {charge:.3f}")
    axes.semilogx(chords, smooth[chords.argmax()] + 0.7 / 6 * np.log(chords / chords.max()), label="c = 7/10")
    axes.set(xlabel="chord, L sin(π x / L) / π", ylabel="entropy", title="Entanglement of the golden chain")
    ticks = [2**power for power in range(1, int(np.log2(chords.max())) + 1)]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--sites", type=int, default=64)
    parser.add_argument("--bond", type=int, default=60, help="the quantum dimension of a bond")
    parser.add_argument("--sweeps", type=int, default=6)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "golden_chain.png")
    options = parser.parse_args()
    if options.sites < 16 or options.sites % 2:
        parser.error(f"--sites must be even and at least 16, got {options.sites}")
    array = partial(torch.tensor, dtype=torch.float64, device=options.device)
    chain = golden_chain(array, options.sites)
    *_, energy = (energy for _ in range(options.sweeps) for energy in chain.sweep(options.bond))
    *centres, _ = chain.centres()
    entropies = np.array([float(t0.entropy(t0.svd_vals(centre))) for centre in centres])
    best = min((fit(entropies, margin) for margin in np.linspace(0, 2, 201)), key=lambda f: f.residual)
    print(f"energy {energy:.10f}")
    print(f"central charge {best.central_charge:.4f}  exact 0.7")
    plot(options.plot, entropies, best)
    print(f"The entropies are drawn in {options.plot}.")


if __name__ == "__main__":
    main()
