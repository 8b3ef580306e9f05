"""The chains of the DMRG benchmark, as Hamiltonians and starting bonds for the tutorial's sweep."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.dmrg_rows import HOPPING, NEXT_HOPPING, REPULSION, Row, occupations
from torch_tensor0 import tensor as t0
from tutorials.dmrg import Hamiltonian, ToArray, heisenberg

Label = tuple[int, ...]
# The number of electrons, twice Sz, and the parity.
ELECTRONS = t0.U1Irrep @ t0.U1Irrep @ t0.FermionParity
ELECTRON_STATES = {"empty": (0, 0, 0), "up": (1, 1, 1), "down": (1, -1, 1), "both": (2, 0, 0)}


def _leg(sector_type: Any, labels: Sequence[Label]) -> tuple[Any, list[int]]:
    """The space with one state for each label, and the indices of those states in its dense order."""
    leg = t0.space(sector_type, Counter(labels))
    return leg, [i for sector, _ in leg.sectors for i, label in enumerate(labels) if label == sector]


def _from_matrices(
    array: ToArray, sector_type: Any, states: Sequence[Label], channels: Sequence[Label], matrices: np.ndarray
) -> Hamiltonian:
    """``matrices[v, w]`` acts on a site between channels v and w. Terms run from the first to the last."""
    site, site_order = _leg(sector_type, states)
    bond, bond_order = _leg(sector_type, channels)
    dense = matrices[np.ix_(bond_order, bond_order, site_order, site_order)].transpose(0, 2, 3, 1)
    operator = t0.from_dense(t0.hom([bond, site], [site, bond]), array(dense))
    ends = np.eye(len(channels))[[0, -1]][:, bond_order]
    return Hamiltonian(operator, *(t0.from_dense(t0.hom([bond], []), array(end)) for end in ends))


def spin_chain(array: ToArray, twice_spin: int) -> Hamiltonian:
    """The Heisenberg chain of any spin, under U1. A label is twice Sz."""
    spin = twice_spin / 2
    sz = np.arange(-spin, spin + 1)
    raising = np.diag(np.sqrt(spin * (spin + 1) - sz[:-1] * sz[1:]), -1)
    matrices = np.zeros((5, 5, len(sz), len(sz)))
    matrices[0, 0] = matrices[-1, -1] = np.eye(len(sz))
    for channel, opening in enumerate([np.diag(sz), raising / 2**0.5, raising.T / 2**0.5], start=1):
        matrices[0, channel], matrices[channel, -1] = opening, opening.T
    states = [(round(2 * value),) for value in sz]
    return _from_matrices(array, t0.U1Irrep, states, [(0,), (0,), (2,), (-2,), (0,)], matrices)


def hubbard_chain(array: ToArray) -> Hamiltonian:
    """The t-t' Hubbard chain. A hop to the next neighbour crosses a site, whose parity is that sign."""
    lowering, sign = np.array([[0.0, 1], [0, 0]]), np.diag([1.0, -1])
    up, down, parity = np.kron(np.eye(2), lowering), np.kron(lowering, sign), np.kron(sign, sign)
    openings = {(1, 1, 1): up.T, (1, -1, 1): down.T, (-1, -1, 1): up, (-1, 1, 1): down}
    matrices = np.zeros((10, 10, 4, 4))
    matrices[0, 0] = matrices[-1, -1] = np.eye(4)
    matrices[0, -1] = REPULSION * up.T @ up @ down.T @ down
    for near, ((electrons, _, _), opening) in enumerate(openings.items(), start=1):
        far = near + len(openings)
        matrices[0, near] = electrons * opening @ parity
        matrices[near, far] = parity
        matrices[near, -1] = -HOPPING * opening.T
        matrices[far, -1] = -NEXT_HOPPING * opening.T
    channels = [(0, 0, 0), *openings, *openings, (0, 0, 0)]
    return _from_matrices(array, ELECTRONS, list(ELECTRON_STATES.values()), channels, matrices)


def product_bonds(model: str, states: Sequence[str]) -> list[Any]:
    """The bonds of a product state. Each holds the total charge of the sites on its left."""
    if model == "Hubbard":
        totals = np.cumsum([(0, 0, 0), *(ELECTRON_STATES[name] for name in states)], axis=0).tolist()
        return [t0.space(ELECTRONS, {(count, spin, count % 2): 1}) for count, spin, _ in totals]
    twice_spin = 2 if model == "spin 1" else 1
    totals = np.cumsum([0, *(twice_spin if name == "up" else -twice_spin for name in states)]).tolist()
    return [t0.space(t0.U1Irrep, {spin: 1}) for spin in totals]


def problem_of(row: Row, array: ToArray) -> tuple[Hamiltonian, list[Any]]:
    """The Hamiltonian of a row, and the bonds of its first state."""
    if row.model == "SU2":
        site, unit = t0.space(t0.SU2Irrep, {1: 1}), t0.unit_space(t0.SU2Irrep)
        return heisenberg(t0, array, site), [unit, *[site, unit] * (row.sites // 2)]
    bonds = product_bonds(row.model, occupations(row))
    if row.model == "Hubbard":
        return hubbard_chain(array), bonds
    return spin_chain(array, twice_spin=2 if row.model == "spin 1" else 1), bonds
