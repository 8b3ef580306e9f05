"""The one sweep of the DMRG tutorial, on spins, fermions and anyons.

The energies written out here are from exact diagonalisation of open chains with no total charge. TeNPy agrees
on that of the Heisenberg chain.
"""

from functools import partial, reduce

import numpy as np
import pytest
import torch

from benchmarks.dmrg_models import ELECTRON_STATES, ELECTRONS, hubbard_chain, product_bonds
from benchmarks.dmrg_ours import FORMS
from benchmarks.dmrg_rows import HOPPING, NEXT_HOPPING, REPULSION
from torch_tensor0 import tensor as t0
from tutorials.dmrg import Dmrg, nearest_neighbours

FILLINGS = {"even": "up down empty up down", "odd": "up both up down both"}


@pytest.fixture
def array(device):
    return partial(torch.tensor, dtype=torch.float64, device=device)


def lowest_energy(chain, bond, sweeps):
    """Of all the steps, so that one below the ground state fails a test too."""
    return min(energy for _ in range(sweeps) for energy in chain.sweep(bond))


def chain_of(array, form, site, levels, charges):
    """``levels`` has the energy of each charge of two neighbours, and ``charges`` the first state's bonds."""
    blocks = {charge: array([[level]]) for charge, level in levels.items()}
    term = t0.from_blocks(t0.hom([site, site], [site, site]), blocks)
    bonds = [t0.space(site.sector_spec, {charge: 1}) for charge in charges]
    return FORMS[form](t0, array, nearest_neighbours(t0, term), bonds)


def test_the_heisenberg_chain(array):
    chain = chain_of(array, "folded", t0.space(t0.SU2Irrep, {1: 1}), {0: -0.75, 2: 0.25}, [0, *[1, 0] * 10])
    assert lowest_energy(chain, 160, 4) == pytest.approx(-8.682473334399, rel=0, abs=1e-10)


@pytest.mark.parametrize(
    ("family", "other_charge", "sites", "form", "energy"),
    [
        ("FibonacciAnyon", 1, 8, "joined", -5.5488865942),
        ("FibonacciAnyon", 1, 20, "folded", -14.7060794707),
        ("IsingAnyon", 2, 8, "joined", -5.8793852416),
        ("IsingAnyon", 2, 20, "folded", -15.6907449998),
    ],
)
def test_anyon_chains(array, family, other_charge, sites, form, energy):
    site = t0.space(getattr(t0, family), {1: 1})
    chain = chain_of(array, form, site, {0: -1, other_charge: 0}, [0, *[1, 0] * (sites // 2)])
    assert lowest_energy(chain, 80, 5) == pytest.approx(energy, rel=0, abs=1e-10)


@pytest.mark.parametrize("form", FORMS)
def test_the_su3_chain_of_swaps(array, form):
    site, charges = t0.space(t0.SU3Irrep, {(1, 0): 1}), [(0, 0), *[(1, 0), (0, 1), (0, 0)] * 2]
    chain = chain_of(array, form, site, {(2, 0): 1, (0, 1): -1}, charges)
    assert lowest_energy(chain, 27, 4) == pytest.approx(-4.0697841388, rel=0, abs=1e-10)


def exact_hubbard(start, next_hopping):
    """The energy, and the density on each site.

    Each spin hops among its own Jordan-Wigner modes, and the two meet only in the repulsion.
    """
    sites, sign, lowering = len(start), np.diag([1, -1]), np.array([[0, 1], [0, 0]])
    c = [reduce(np.kron, [sign] * i + [lowering] + [np.eye(2)] * (sites - i - 1)) for i in range(sites)]
    forward = sum(
        -t * c[i].T @ c[i + d] for d, t in [(1, HOPPING), (2, next_hopping)] for i in range(sites - d)
    )
    occupied = np.array([np.diag(mode.T @ mode) for mode in c]).T
    up, down = (occupied.sum(1) == start.count(spin) + start.count("both") for spin in ("up", "down"))
    hop_up, hop_down = ((forward + forward.T)[np.ix_(kept, kept)] for kept in (up, down))
    kinetic = np.kron(hop_up, np.eye(down.sum())) + np.kron(np.eye(up.sum()), hop_down)
    energies, states = np.linalg.eigh(
        kinetic + REPULSION * np.diag((occupied[up] @ occupied[down].T).ravel())
    )
    weights = states[:, 0].reshape(up.sum(), down.sum()) ** 2
    return energies[0], weights.sum(1) @ occupied[up] + weights.sum(0) @ occupied[down]


@pytest.mark.parametrize("filling", FILLINGS)
def test_the_hubbard_chain_from_its_two_site_term(array, filling):
    site = t0.space(ELECTRONS, dict.fromkeys(ELECTRON_STATES.values(), 1))
    # The dense order of that space is (empty, up, both, down).
    (up, down), parity = np.zeros((2, 4, 4)), np.diag([1, -1, 1, -1])
    up[0, 1], up[3, 2], down[0, 3], down[1, 2] = 1, 1, 1, -1
    leftward = -HOPPING * sum(np.kron(c.T @ parity, c) for c in (up, down))
    hopping = t0.from_dense(t0.hom([site, site], [site, site]), array(leftward + leftward.T))
    repulsion, number = (
        t0.from_dense(t0.hom([site], [site]), array(np.diag(values)))
        for values in ([0, 0, REPULSION, 0], [0, 1, 2, 1])
    )
    start = FILLINGS[filling].split()
    chain = Dmrg(t0, array, nearest_neighbours(t0, hopping, repulsion), product_bonds("Hubbard", start))
    energy, densities = exact_hubbard(start, next_hopping=0)
    assert lowest_energy(chain, 16, 30) == pytest.approx(energy, rel=0, abs=1e-10)
    assert chain.profile(number) == pytest.approx(densities, abs=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("filling", FILLINGS)
def test_the_hubbard_chain_with_hops_past_a_site(array, filling, form):
    start = FILLINGS[filling].split()
    chain = FORMS[form](t0, array, hubbard_chain(array), product_bonds("Hubbard", start))
    energy, _ = exact_hubbard(start, NEXT_HOPPING)
    assert lowest_energy(chain, 16, 30) == pytest.approx(energy, rel=0, abs=1e-10)
