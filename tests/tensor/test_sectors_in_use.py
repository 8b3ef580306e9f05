"""Anyons and SU(3) as a user meets them: published energies, knots, random braids and dense arrays."""

import cmath
import math
import random
from functools import reduce

import pytest
import torch
from support.rules import Regauged
from support.tensors import assert_same, normal, with_visible_legs

from torch_tensor0 import tensor as t0
from torch_tensor0.tensor._symmetry._anyons import Fibonacci, Ising
from torch_tensor0.tensor._symmetry._su3 import SU3

COMPLEX = torch.complex128
TIGHT = {"rtol": 0, "atol": 1e-11}
# Each family with the labels that its random legs choose from.
ANYONS = [
    (t0.FibonacciAnyon, [0, 1]),
    (t0.IsingAnyon, [0, 1, 2]),
    (t0.SectorType([Regauged(Ising())]), [0, 1, 2]),
    (t0.FibonacciAnyon @ t0.FermionParity @ t0.SU2Irrep, [(0, 0, 0), (1, 1, 1), (1, 0, 2)]),
    (t0.SectorType([Regauged(Fibonacci()), Regauged(SU3())]), [(0, 0, 0), (1, 1, 0), (1, 0, 1)]),
]
GROUPS = [
    (t0.SU3Irrep, [(1, 0), (0, 1), (1, 1)]),
    (t0.SectorType([Regauged(SU3())]), [(1, 0), (0, 1), (1, 1)]),
    (t0.SU2Irrep @ t0.SU3Irrep, [(0, 0, 0), (1, 1, 0), (1, 0, 1)]),
]


def each_of(cases):
    return pytest.mark.parametrize(("family", "labels"), cases, ids=[str(case[0]) for case in cases])


def applied(gate, place, states):
    """``states``, whose domain is one leg, after a gate has acted on two neighbours in its codomain."""
    count = states.numout
    legs = [-1 - leg for leg in range(count + 1)]
    inner = [*legs[:place], 1, 2, *legs[place + 2 :]]
    return t0.ncon([gate, states], [[*legs[place : place + 2], 1, 2], inner], planar=True)


def invariant_states(site, count, device):
    """An orthonormal basis of the states of ``count`` sites that have the trivial charge."""
    sites = t0.hom([site] * count, [], sector_type=site.sector_spec)
    ((unit, _),) = t0.unit_space(site.sector_spec).sectors
    basis = t0.space(site.sector_spec, {unit: t0.storage_dim(sites)})
    return t0.isometry([site] * count, [basis], dtype=torch.float64, device=device)


def open_chain(bond, states):
    return states.adjoint() @ reduce(t0.add, [applied(bond, k, states) for k in range(states.numout - 1)])


def identity_on(legs, dtype, device):
    return t0.isomorphism(legs, legs, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("family", "energy"), [(t0.FibonacciAnyon, -5.5488865942), (t0.IsingAnyon, -5.8793852416)], ids=str
)
def test_a_chain_of_eight_anyons_has_its_published_energy(family, energy, device):
    site = t0.space(family, {1: 1})
    values = torch.tensor([-1.0, 0.0], dtype=torch.float64, device=device)  # The unit comes first.
    hamiltonian = open_chain(
        t0.TensorMap(t0.hom([site, site], [site, site]), values), invariant_states(site, 8, device)
    )
    assert hamiltonian.dtype == torch.float64
    assert t0.eigh_vals(hamiltonian).block(0).min().item() == pytest.approx(energy, abs=1e-9)


def test_the_su3_chain_and_ring_have_their_published_energies(device):
    site = t0.space(t0.SU3Irrep, {(1, 0): 1})
    swap = identity_on([site] * 2, torch.float64, device).permute(((1, 0), (2, 3)))
    singlets = invariant_states(site, 6, device)
    chain, ends = (
        open_chain(swap, singlets),
        singlets.adjoint() @ singlets.permute(((5, 1, 2, 3, 4, 0), (6,))),
    )
    for hamiltonian, energy in ((chain, -4.0697841388), (chain + ends, -4.6055512755)):
        assert t0.eigh_vals(hamiltonian).storage.data.min().item() == pytest.approx(energy, abs=1e-9)


@pytest.mark.parametrize(
    ("family", "variable"),
    [(t0.FibonacciAnyon, cmath.exp(-3j * math.pi / 5)), (t0.IsingAnyon, cmath.exp(3j * math.pi / 8))],
    ids=str,
)
def test_closed_braids_give_the_kauffman_brackets_of_their_knots(family, variable, device):
    """A crossing is A + U / A, with A the variable, so that a loop is -A^2 - A^-2."""
    site = t0.space(family, {1: 1})
    over = t0.braid(identity_on([site] * 2, COMPLEX, device), ((1, 0), (2, 3)), (0, 1, 2, 3))
    one = identity_on([site], COMPLEX, device)
    first, second = t0.tensor_product(over, one), t0.tensor_product(one, over.adjoint())
    loop = -(variable**2) - variable**-2
    trefoil = variable**-7 - variable**-3 - variable**5
    figure_of_eight = sum((-1) ** k * variable ** (4 * k) for k in range(-2, 3))
    assert t0.tr(over @ over @ over).item() == pytest.approx(loop * trefoil, abs=1e-12)
    assert t0.tr(first @ second @ first @ second).item() == pytest.approx(loop * figure_of_eight, abs=1e-12)


def random_legs(generator, family, labels, count):
    tables = [{label: generator.randint(1, 2) for label in generator.sample(labels, 2)} for _ in range(count)]
    return [t0.space(family, table, dual=generator.random() < 0.5) for table in tables]


def random_map(generator, family, labels, count, device, dtype=COMPLEX):
    while True:
        legs = random_legs(generator, family, labels, count)
        tensor = with_visible_legs(legs, generator.randint(0, count), family, dtype, device)
        if tensor.dim:
            return tensor


def random_split(generator, count):
    order, numout = generator.sample(range(count), count), generator.randint(0, count)
    return tuple(order[:numout]), tuple(order[numout:])


@each_of(ANYONS)
def test_a_braid_is_the_same_in_one_move_and_in_two(family, labels, device):
    """Each leg keeps its level, so the legs never link, whatever the order in between."""
    generator = random.Random(0)
    for _ in range(4):
        tensor = random_map(generator, family, labels, 4, device)
        levels, between, target = (
            generator.sample(range(4), 4),
            *(random_split(generator, 4) for _ in range(2)),
        )
        order = between[0] + between[1]
        rest = tuple(tuple(map(order.index, side)) for side in target)
        in_two = t0.braid(t0.braid(tensor, between, levels), rest, [levels[leg] for leg in order])
        assert_same(in_two, t0.braid(tensor, target, levels), **TIGHT)
        torch.testing.assert_close(in_two.norm(), tensor.norm())


@each_of(ANYONS)
def test_a_braid_is_the_product_of_its_crossings_in_any_order(family, labels, device):
    generator = random.Random(1)
    for _ in range(2):
        legs = random_legs(generator, family, labels, 3)
        state = normal(t0.hom(legs, [t0.fuse(t0.hom(legs, []).codomain)]), COMPLEX, device)
        levels, target = generator.sample(range(4), 4), [2, 1, 0]
        found, order = state, [0, 1, 2]
        while places := [k for k in range(2) if target.index(order[k]) > target.index(order[k + 1])]:
            k = generator.choice(places)
            pair = identity_on([legs[leg] for leg in order[k : k + 2]], COMPLEX, device)
            crossing = t0.braid(pair, ((1, 0), (2, 3)), (levels[order[k]], levels[order[k + 1]], 5, 6))
            found = applied(crossing, k, found)
            order[k : k + 2] = order[k + 1], order[k]
        assert_same(found, t0.braid(state, (tuple(target), (3,)), levels), **TIGHT)


@each_of(ANYONS)
def test_a_leg_that_goes_round_passes_over_the_others_with_a_twist(family, labels, device):
    generator = random.Random(2)
    for _ in range(3):
        state = t0.repartition(random_map(generator, family, labels, 4, device), 4)
        step = ((1, 2, 3, 0), ())
        assert_same(t0.transpose(state, step), t0.braid(t0.twist(state, [0]), step, (0, 1, 2, 3)), **TIGHT)
        assert_same(reduce(t0.transpose, [step] * 4, state), state, **TIGHT)


@each_of(GROUPS)
def test_moves_and_contractions_are_those_of_dense_arrays(family, labels, device):
    generator = random.Random(3)
    for _ in range(3):
        tensor = random_map(generator, family, labels, 4, device)
        dense, (out, into) = tensor.to_dense(), random_split(generator, 4)
        assert_same(t0.from_dense(tensor.space, dense), tensor, **TIGHT)
        torch.testing.assert_close(tensor.permute((out, into)).to_dense(), dense.permute(out + into), **TIGHT)
        found = t0.contract((tensor, "a,x,b,y"), (tensor, "c,x,d,y", True), output="d,a,c;b")
        expected = torch.einsum("axby,cxdy->dacb", dense, dense.conj())
        torch.testing.assert_close(found.to_dense(), expected, **TIGHT)
        traced = t0.contract((found, "x,a,c,x"), output="c;a")
        torch.testing.assert_close(traced.to_dense(), torch.einsum("xacx->ca", expected), **TIGHT)
