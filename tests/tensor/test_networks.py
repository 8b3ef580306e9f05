"""Contractions against dense arrays whose fermionic signs are written out."""

import itertools
import random

import numpy as np
import pytest
import torch
from support.rules import PARITY
from support.tensors import (
    FAMILIES,
    assert_same,
    every_dtype,
    every_family,
    is_odd,
    matrix_of,
    normal,
    random_leg,
    random_map,
    with_visible_legs,
)

from benchmarks.tensor_work import CASES, contraction, spaces_of, values_of
from torch_tensor0 import tensor as t0
from torch_tensor0.stride._layout import layout_from_table
from torch_tensor0.stride._network import Move, Network, network_of
from torch_tensor0.stride._network_rules import run_network


def dense_network(tensors, labels, flags, output, parity):
    """Lays all legs in a row, moves each joined pair to its end as (dual, plain), and sums over the pairs."""
    names = sorted({name for row in labels for name in row})
    operands, row_of_legs, spaces = [], [], {}
    for tensor, row, flag in zip(tensors, labels, flags, strict=True):
        operands += [
            tensor.to_dense().cpu().conj() if flag else tensor.to_dense().cpu(),
            [names.index(n) for n in row],
        ]
        planar = [*tensor.codomainind, *tensor.domainind[::-1]]
        for leg in planar[::-1] if flag else planar:
            spaces[row[leg]] = space = tensor.space[leg].dual() if flag else tensor.space[leg]
            row_of_legs.append((row[leg], row[leg] > 0 and space.is_dual))
    wanted = [(name, False) for name in (*output[0], *output[1][::-1])]
    wanted += [(name, is_dual) for name in names if name > 0 for is_dual in (True, False)]
    for first, second in itertools.combinations(row_of_legs, 2):
        if wanted.index(first) > wanted.index(second):
            pair = [spaces[first[0]], spaces[second[0]]]
            signs = 1 - 2 * is_odd(pair, 0, parity) * is_odd(pair, 1, parity)
            operands += [signs.to(operands[0].dtype), [names.index(first[0]), names.index(second[0])]]
    every = torch.ones([t0.dim(spaces[name]) for name in names], dtype=operands[0].dtype)
    for array, axes in zip(operands[::2], operands[1::2], strict=True):
        every = torch.einsum(every, list(range(len(names))), array, axes, list(range(len(names))))
    return torch.einsum(
        every, list(range(len(names))), [names.index(name) for name in (*output[0], *output[1])]
    )


def random_network(generator, family, ranges, labels, dtype, device):
    legs, tensors, flags = {}, [], [generator.random() < 0.4 for _ in labels]
    for row, flag in zip(labels, flags, strict=True):
        seen = []
        for name in row:
            legs[name] = legs[name].dual() if name in legs else random_leg(generator, family, ranges)
            seen.append(legs[name].dual() if flag else legs[name])
        tensors.append(with_visible_legs(seen, generator.randint(0, len(row)), family, dtype, device))
    return tensors, flags


@every_dtype
@pytest.mark.parametrize(
    ("family", "ranges", "parity"), [*FAMILIES, (PARITY @ t0.SU2Irrep, [range(2), range(3)], 0)], ids=str
)
def test_random_networks_are_their_dense_contractions(device, scalars, family, ranges, parity):
    generator = random.Random(str(scalars))
    for _ in range(6):
        joined, outer = generator.randint(0, 3), generator.randint(0, 3)
        ends = [*range(1, joined + 1), *range(1, joined + 1), *range(-outer, 0)]
        generator.shuffle(ends)
        cuts = sorted(generator.randint(0, len(ends)) for _ in range(generator.randint(1, 2)))
        labels = [ends[a:b] for a, b in itertools.pairwise([0, *cuts, len(ends)])]
        if max(map(len, labels)) > 5:
            labels = [ends[:3], ends[3:6], ends[6:]]
        tensors, flags = random_network(generator, family, ranges, labels, scalars, device)
        opens, split = generator.sample(range(-outer, 0), outer), generator.randint(0, outer)
        output = opens[:split], opens[split:]
        found = t0.ncon(tensors, labels, conjugate=flags, output=output).to_dense().cpu()
        expected = dense_network(tensors, labels, flags, output, parity)
        allowed = 100 * torch.finfo(scalars).eps * max(1, expected.abs().max().item())
        torch.testing.assert_close(found, expected, rtol=0, atol=allowed)


@pytest.mark.parametrize("family", [t0.FermionParity, t0.FermionParitySU2Irrep, PARITY], ids=str)
def test_a_fermionic_network_has_one_value_in_every_order(device, family):
    generator, labels = random.Random(16), [[1, 2, -1], [3, 1, 4], [2, -2, 5], [5, 4, 3]]
    tensors, flags = random_network(
        generator,
        family,
        [range(2)] * len(t0.unit_space(family).sectors[0][0]),
        labels,
        torch.complex128,
        device,
    )
    expected = dense_network(tensors, labels, flags, ([-2], [-1]), 0)
    assert (expected - dense_network(tensors, labels, flags, ([-2], [-1]), None)).abs().max() > 0.1
    for order in [*itertools.permutations(range(1, 6)), "auto", "greedy", "optimal", "dp"]:
        found = t0.ncon(tensors, labels, conjugate=flags, order=order, output=([-2], [-1]))
        torch.testing.assert_close(found.to_dense().cpu(), expected)


@pytest.mark.parametrize("duals", list(itertools.product([False, True], repeat=2)), ids=str)
def test_the_exponential_of_a_zero_fermionic_operator_changes_nothing(device, duals):
    legs = [t0.space(t0.FermionNumber, {(0, 0): 1, (1, 1): 2, (2, 0): 1}, dual=dual) for dual in duals]
    gate = t0.exp(t0.zeros(t0.hom(legs, legs), torch.float64, device=device))
    state = normal(t0.hom(legs, legs[:1]), device=device)
    assert_same(gate @ state, state)
    assert_same(gate.permute(((1, 0), (3, 2))), t0.identity(legs[::-1], dtype="f64", device=device))
    # A network twists a dual leg that it joins, whatever is at the other end.
    joined = t0.ncon([gate, state], [[-1, -2, 1, 2], [1, 2, -3]])
    assert_same(joined, state.twist([leg for leg in (0, 1) if duals[leg]]))


@every_family
def test_composition_and_the_tensor_product_are_those_of_matrices(device, family, ranges, parity):
    generator = random.Random(0)
    for _ in range(4):
        a = random_map(generator, family, ranges, torch.float64, device)
        b = normal(t0.hom(a.domain, [random_leg(generator, family, ranges)]), torch.complex128, device)
        torch.testing.assert_close(matrix_of(a @ b), matrix_of(a).cdouble() @ matrix_of(b))
        c = normal(t0.hom(b.domain, b.domain), device=device)
        torch.testing.assert_close(matrix_of(t0.tensor_product(a, c)), torch.kron(matrix_of(a), matrix_of(c)))


def test_every_way_to_write_a_network_agrees_and_takes_diagonal_maps_and_numpy(device):
    v = t0.space(t0.U1Irrep, {0: 2, 1: 1, -1: 3}, dual=True)
    a = normal(t0.hom([v, v], [v]), device=device)
    d = t0.DiagonalTensorMap(v, torch.randn(6, dtype=torch.float64, device=device))
    torch.testing.assert_close(d.to_dense(), d.storage.data.diag())
    for found in (
        a @ d,
        t0.ncon((a, d), [np.array([-1, -2, 1]), [np.int64(1), -3]]),
        t0.contract(t0.idx(a, "i, j, k"), (d, ["k", "l"]), output=("i,j", "l"), order="auto"),
        t0.contract((a, "i,j,k"), (d, "l,k", True), output="i,j;l", order=["k"]),
        t0.tensorcontract(a, d, axes=[[2], np.array([0])], output=[[[0, 0], [0, 1]], [[1, 1]]]),
        (d @ a.adjoint()).adjoint(),
    ):
        torch.testing.assert_close(found.to_dense(), a.to_dense() * d.storage.data)
    torch.testing.assert_close(
        t0.tensortrace(d, axes=([0], [1]), output=([], [])).scalar(), d.storage.data.sum()
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_benchmark_networks_have_their_published_values(device, case):
    tensors = [t0.TensorMap(s, values_of(t0.storage_dim(s))).to(device) for s in spaces_of(t0, case)]
    assert contraction(t0, case)(tensors).item() == pytest.approx(case.value, rel=1e-10)


def test_a_network_with_complex_coefficients_runs_from_its_text_and_refuses_real_operands(device):
    layout = layout_from_table([(0, 2, 2, 1, 1), (2, 0, 2, 1, 1)], 4, 4)
    steps = [Move(0, layout, np.array([2.0, 3.0]), False), Move(1, layout, np.array([1j, 0.5 - 2j]), False)]
    network = Network([4], [*steps, steps[0]._replace(source=2)], [3])
    assert network_of(network.text).text == network.text
    for dtype in (torch.complex64, torch.complex128):
        x = torch.randn(4, dtype=dtype, device=device)
        expected = torch.cat([9j * x[2:], (2 - 8j) * x[:2]])
        for text in (network.text, network.alias):
            torch.testing.assert_close(torch.ops.tensor0.network([x], text)[0], expected)
    assert torch.autograd.gradcheck(lambda x: run_network(network, [x])[0], x.requires_grad_())
    with pytest.raises(ValueError, match="complex coefficients, but the operands are"):
        torch.ops.tensor0.network([x.real.detach()], network.text)
    with pytest.raises(ValueError, match="3 numbers, but its layout takes two for each of 2"):
        torch.ops.tensor0.network([x.detach()], network.text.replace(" 0.5 ", " "))
