"""The maps, spaces and rules in the fixtures of release 0.2.0."""

import torch
from support.rules import SPINS, Z3

from stored.tensor_content import filled
from torch_tensor0 import tensor as t0

LEGS = {
    "Fibonacci": t0.space(t0.FibonacciAnyon, {0: 1, 1: 2}),
    "Ising": t0.space(t0.IsingAnyon, {0: 1, 1: 1, 2: 1}),
    "SU3": t0.space(t0.SU3Irrep, {(1, 1): 1}),
    "U1 and SU3": t0.space(t0.U1Irrep @ t0.SU3Irrep, {(0, 0, 0): 1, (1, 1, 0): 1, (-1, 0, 1): 1}),
    "own spins": t0.space(SPINS, {0: 1, 1: 1, 2: 1}),
    "own clock": t0.space(Z3, {0: 1, 1: 2, 2: 1}),
}
ANYONS = ("Fibonacci", "Ising")


def a_map(leg):
    return filled(t0.hom([leg, leg.dual()], [leg]))


def meaning(name, a):
    """What fixes the sense of a packed array: the dense form, or for anyons a braid and a turn of it."""
    if name not in ANYONS:
        return t0.to_dense(a)
    moved = t0.braid(a, ((1, 0), (2,)), (0, 1, 2)), a.transpose(((2, 0), (1,)))
    return [each.storage.data for each in moved]


def maps():
    """For each symmetry: a map, its singular values, the state_dict of a parameter, and its meaning."""
    found = {name: a_map(leg) for name, leg in LEGS.items()}
    return {
        name: (a, t0.svd_compact(a)[1], t0.TensorMapParameter(a).state_dict(), meaning(name, a))
        for name, a in found.items()
    }


def rules():
    """Each with the eigenvalues that it keeps of ``a_hamiltonian``."""
    lowest = t0.trunclowest(2)
    return [
        (lowest, [-3, 1]),
        (t0.trunclowest(t0.space(t0.U1Irrep, {0: 1})), [-3]),
        (t0.truncmultiplets(lowest), [-3]),
        (t0.truncmultiplets(lowest & t0.notrunc(), grow=True, atol=1e-3), [-3, 1, 1]),
        (t0.truncrank(2.5), [-3, 5]),
    ]


def a_hamiltonian():
    leg = t0.space(t0.U1Irrep, {0: 2, 1: 1, -1: 1})
    return t0.diagm(leg, leg, {0: [-3.0, 5.0], 1: [1.0], -1: [1.0]})


def trees():
    """Two of these differ only in which copy of the octet they fuse to."""
    return a_map(LEGS["SU3"]).fusiontrees


def solver_info():
    return t0.linsolve(lambda x: 2 * x, torch.ones(3, dtype=torch.float64))[1]
