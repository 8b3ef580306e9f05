"""Planar networks, against composition, dense arrays and Euler's formula."""

import itertools
import random

import numpy as np
import pytest
import torch
from support.diagrams import random_diagram
from support.rules import COMPLEX_CLOCK, COMPLEX_SU3, PARITY
from support.tensors import assert_same, every_dtype, normal, with_visible_legs

from torch_tensor0 import tensor as t0

GROUPS = [
    t0.Vect(2),
    t0.space(t0.FermionNumber, {(0, 0): 1, (1, 1): 2, (-1, 1): 1}),
    t0.space(t0.FermionParitySU2Irrep, {(0, 0): 1, (1, 1): 1}),
    t0.space(t0.SU3Irrep, {(0, 0): 1, (1, 0): 1}),
    t0.space(PARITY @ t0.SU2Irrep, {(0, 0): 1, (1, 1): 1}),
]
ANYONS = [
    t0.space(t0.FibonacciAnyon, {0: 1, 1: 2}),
    t0.space(t0.IsingAnyon @ t0.FermionParity, {(0, 0): 1, (1, 1): 1, (2, 0): 1}),
]
# Their F symbols are complex.
COMPLEX = [t0.space(COMPLEX_CLOCK, {0: 1, 1: 2}), t0.space(COMPLEX_SU3, {(0, 0): 1, (1, 0): 1})]


def for_legs(legs):
    return pytest.mark.parametrize("leg", legs, ids=lambda leg: str(leg.sector_spec))


def assert_near(found, expected):
    data = expected.storage.data
    if found.space.sector_spec in (
        COMPLEX_CLOCK,
        COMPLEX_SU3,
    ):  # Whether they are complex depends on the moves.
        found, expected = (tensor.astype(torch.complex128) for tensor in (found, expected))
    assert_same(found, expected, rtol=0, atol=200 * torch.finfo(data.dtype).eps * max(1, data.norm().item()))


def orders_of(generator, joined):
    return None, generator.sample(joined, len(joined)), "greedy"


@every_dtype
@for_legs(GROUPS + ANYONS + COMPLEX)
def test_random_diagrams_are_their_compositions_in_any_order(device, scalars, leg):
    generator = random.Random(0)  # The dtypes share their diagrams, and so their plans.
    for count in (2, 4, 6):
        diagram = random_diagram(generator, leg, scalars, device, count)
        for order in orders_of(generator, diagram.joined()):
            assert_near(diagram.contracted(order=order, planar=True), diagram.value)


def is_planar(cycles):
    """Whether each connected part has V - E + F = 2."""
    ends = [(node, place) for node, cycle in enumerate(cycles) for place in range(len(cycle))]
    across = {a: b for a, b in itertools.permutations(ends, 2) if cycles[a[0]][a[1]] == cycles[b[0]][b[1]]}
    along = {(node, place): (node, (place + 1) % len(cycles[node])) for node, place in ends}

    def orbits(*steps):
        classes = {end: frozenset([end]) for end in ends}
        for end, step in itertools.product(ends, steps):
            merged = classes[end] | classes[step(end)]
            classes.update(dict.fromkeys(merged, merged))
        return len(set(classes.values()))

    faces = orbits(lambda end: along[across[end]])
    return orbits(along.get) - len(ends) // 2 + faces == 2 * orbits(along.get, across.get)


def with_cycles(generator, leg, cycles, device):
    """Tensors whose labels run around them as ``cycles``, and the labels of their legs."""
    seen, tensors, labels = {}, [], []
    for cycle in cycles:
        numout, legs = generator.randint(0, len(cycle)), []
        labels.append([*cycle[:numout], *cycle[numout:][::-1]])
        for name in labels[-1]:
            seen[name] = seen[name].dual() if name in seen else generator.choice([leg, leg.dual()])
            legs.append(seen[name])
        tensors.append(with_visible_legs(legs, numout, leg.sector_spec, torch.complex128, device))
    return tensors, labels


def dense_contraction(tensors, labels, opens):
    """The contraction of the dense forms, with no sign."""
    operands = [
        (t.to_dense().cpu().numpy(), [n + 20 for n in row]) for t, row in zip(tensors, labels, strict=True)
    ]
    return np.einsum(*itertools.chain(*operands), [name + 20 for name in opens], optimize=("greedy", 2**20))


@for_legs([GROUPS[1], GROUPS[4]])
def test_a_random_wiring_is_refused_or_has_no_sign_as_eulers_formula_says(device, leg):
    generator, served = random.Random(0), 0
    for _ in range(80):
        joined, opens = range(1, generator.randint(1, 6)), list(range(-generator.randint(0, 4), 0))
        ends = generator.sample([*joined, *joined, *opens], 2 * len(joined) + len(opens))
        count = len(ends) // 4 + generator.randint(1, 2)
        cycles = [ends[node::count] for node in range(count)]
        tensors, labels = with_cycles(generator, leg, cycles, device)
        if is_planar([*cycles, opens[::-1]]):
            found = t0.ncon(tensors, labels, output=(opens, []), planar=True).to_dense().cpu()
            np.testing.assert_allclose(found, dense_contraction(tensors, labels, opens), atol=1e-11)
            served += 1
        else:
            with pytest.raises(ValueError, match=r"legs -?\d and -?\d cross"):
                t0.ncon(tensors, labels, output=(opens, []), planar=True)
    assert 20 < served < 60


# The labels around each tensor. The open ones are -1, -2, ... around the output.
ENCLOSURES = {
    "two enclose a third": [[-1, 1, 2, 3], [3, 4, 1, -2], [2, 4]],
    "and nothing is open": [[5, 1, 2, 3], [3, 4, 1, 6], [2, 4], [5, 6]],
    "a gap on each": [[1, 2, 3], [1, -1, 3], [2]],
    "a loop encloses a tensor": [[-1, 1, 2, 3, 1], [3, 2]],
    "a loop encloses on both sides": [[1, 2, 1, 3], [2], [3, 4, 4]],
    "loops within loops": [[1, 2, 1, -1], [2, 3, 4, 3], [4]],
    "parts within parts": [[-1, -4], [], [-2, 1], [-5], [1, -3], [2, 2]],
}


@for_legs(GROUPS[3:] + ANYONS[:1] + COMPLEX[:1])
@pytest.mark.parametrize("name", ENCLOSURES)
def test_what_is_enclosed_is_joined_first_whatever_the_order(device, name, leg):
    generator, cycles = random.Random(name), ENCLOSURES[name]
    names = sorted({name for cycle in cycles for name in cycle}, key=abs)
    joined, opens = [name for name in names if name > 0], [name for name in names if name < 0]
    tensors, labels = with_cycles(generator, leg, cycles, device)
    expected = t0.ncon(tensors, labels, output=(opens, []), planar=True)
    assert expected.norm() > 1e-3
    if leg in GROUPS:
        dense = dense_contraction(tensors, labels, opens)
        np.testing.assert_allclose(expected.to_dense().cpu(), dense, atol=1e-11)
    for start in range(len(joined)):
        order = joined[start:] + joined[:start]
        assert_near(
            t0.ncon(tensors[::-1], labels[::-1], order=order, output=(opens, []), planar=True), expected
        )


@for_legs(GROUPS + ANYONS + COMPLEX)
@pytest.mark.parametrize("is_dual", [False, True])
def test_loops_are_dimensions_and_closed_diagrams_are_traces(device, leg, is_dual):
    leg = leg.dual() if is_dual else leg
    eye = t0.identity(leg, dtype=torch.float64, device=device)
    for loop in (
        t0.tensortrace(eye, axes=([0], [1]), output=([], []), planar=True),
        t0.tensorcontract(eye, eye, axes=([0, 1], [1, 0]), output=([], []), planar=True),
    ):
        assert loop.scalar().item() == pytest.approx(t0.dim(leg))
    a, gate = (normal(t0.hom([leg, leg], [leg] * count), torch.complex128, device) for count in (1, 2))
    found = t0.contract((a, "i,j,k", True), (gate, "i,j,m,n"), (a, "m,n,k"), output=";", planar=True)
    torch.testing.assert_close(found.scalar(), t0.inner(a, gate @ a))
    for axes in (([1], [3]), ([0], [2])):
        output = [[leg for leg in side if leg not in axes[0] + axes[1]] for side in ([0, 1], [2, 3])]
        torch.testing.assert_close(
            t0.tensortrace(gate, axes=axes, output=output, planar=True).tr(), gate.tr()
        )


@for_legs(GROUPS + ANYONS)
def test_legs_that_cross_are_refused_by_name(leg):
    gate = normal(t0.hom([leg, leg], [leg, leg]))
    with pytest.raises(ValueError, match=r"contract: .* legs '[mn]' and '[mn]' cross"):
        t0.contract((gate, "i,j,m,n"), (gate, "n,m,k,l"), output="i,j;k,l", planar=True)
    with pytest.raises(ValueError, match=r"ncon: .* cross"):
        t0.ncon([gate], [[-2, -1, -3, -4]], planar=True)
    with pytest.raises(ValueError, match=r"tensortrace: .* cross"):
        t0.tensortrace(gate, axes=([0], [3]), output=([1], [2]), planar=True)
    with pytest.raises(ValueError, match=r"tensorcontract: .* cross"):
        t0.tensorcontract(gate, gate, axes=([0, 1, 2, 3], [3, 2, 0, 1]), output=([], []), planar=True)


@for_legs([GROUPS[1], ANYONS[0], COMPLEX[0]])
@pytest.mark.parametrize("scalars", [torch.float64, torch.complex128], ids=str)
def test_derivatives_match_finite_differences(device, leg, scalars):
    diagram = random_diagram(random.Random(3), leg, scalars, device, count=3)

    def value(*arrays):
        tensors = [t0.TensorMap(t.space, array) for t, array in zip(diagram.tensors, arrays, strict=True)]
        return diagram.contracted(tensors, planar=True).storage.data

    arrays = [tensor.storage.data.clone().requires_grad_() for tensor in diagram.tensors]
    assert value(*arrays).norm() > 1e-3
    assert torch.autograd.gradcheck(value, arrays, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(value, arrays, fast_mode=True)


def test_su3_networks_with_multiplicities_are_dense_contractions_planar_or_not(device):
    generator, leg = random.Random(1), t0.space(t0.SU3Irrep, {(1, 1): 1})
    tetrahedron = [[1, 2, 3], [1, 4, 5], [2, 5, 6], [3, 6, 4]]
    crossed = [[1, -1, 2], [1, 3, 4], [2, 3, 5], [4, 5, -2]]
    for cycles, opens, ways in ((tetrahedron, [], (False, True)), (crossed, [-1, -2], (False,))):
        tensors, labels = with_cycles(generator, leg, cycles, device)
        expected = dense_contraction(tensors, labels, opens)
        assert abs(expected).max() > 1e-6
        for planar in ways:
            found = t0.ncon(tensors, labels, output=(opens, []), planar=planar)
            np.testing.assert_allclose(found.to_dense().cpu(), expected, atol=1e-11)


def test_anyons_are_refused_by_ordinary_networks_but_have_tensor_products(device):
    leg = ANYONS[0]
    a, b = (normal(t0.hom([leg], [leg]), device=device) for _ in range(2))
    for ordinary in (
        lambda: t0.contract((a, "i,j"), (b, "j,k"), output="i;k"),
        lambda: t0.ncon([a], [[1, 1]]),
        lambda: t0.tensorcontract(a, b, axes=([1], [0]), output=([(0, 0)], [(1, 1)])),
        lambda: t0.tensortrace(a, axes=([0], [1]), output=([], [])),
    ):
        with pytest.raises(ValueError, match=r"anyonic.*planar=True"):
            ordinary()
    product = t0.tensor_product(a, b)
    torch.testing.assert_close(product.tr(), a.tr() * b.tr())
    torch.testing.assert_close(product.block(0)[1:, 1:], torch.kron(a.block(1), b.block(1)))


def test_a_network_with_complex_coefficients_takes_real_maps_batches_and_compiles(device, fresh_compiler):
    diagram = random_diagram(random.Random(3), COMPLEX[0], torch.complex128, device, count=3)
    first, *others = (tensor.real() for tensor in diagram.tensors)

    def value(array):
        return diagram.contracted([t0.TensorMap(first.space, array), *others], planar=True).storage.data

    array = first.storage.data
    expected = value(array.cdouble())
    assert expected.imag.norm() > 1e-3
    torch.testing.assert_close(value(array), expected)
    torch.testing.assert_close(torch.vmap(value)(torch.stack([array, 2 * array]))[1], 2 * expected)
    torch.testing.assert_close(torch.compile(value, fullgraph=True, backend="aot_eager")(array), expected)
