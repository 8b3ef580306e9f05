"""Leg operations on sectors that rules describe: against built-in ones, dense arrays and identities."""

import cmath
import math
import random

import pytest
import torch
from support.rules import COMPLEX_CLOCK, COMPLEX_SU3, PARITY, SPINS, Z3
from support.tensors import assert_same, every_dtype, normal, random_map, with_visible_legs

from torch_tensor0 import tensor as t0

GOLDEN = (1 + math.sqrt(5)) / 2
TAU = t0.space(t0.FibonacciAnyon, {1: 1})
SU3_LABELS = [(1, 0), (0, 1), (1, 1)]
ANYONS = {
    t0.FibonacciAnyon: [0, 1],
    t0.IsingAnyon: [0, 1, 2],
    COMPLEX_CLOCK: [0, 1, 2],
    t0.FibonacciAnyon @ t0.FermionParity @ t0.SU2Irrep: [(0, 0, 0), (1, 1, 1), (1, 0, 1)],
    t0.U1Irrep @ COMPLEX_CLOCK @ t0.IsingAnyon: [(0, 0, 0), (1, 1, 1), (-1, 2, 1)],
    COMPLEX_SU3 @ t0.FibonacciAnyon: [(0, 0, 0), (1, 1, 1)],
}
every_anyon = pytest.mark.parametrize("family", ANYONS, ids=str)


def random_legs(generator, family, labels, count):
    tables = [{label: generator.randint(1, 2) for label in labels} for _ in range(count)]
    return [t0.space(family, table, dual=generator.random() < 0.5) for table in tables]


def anyonic_map(family, numout, numind, device="cpu", seed=0):
    legs = random_legs(random.Random(seed), family, ANYONS[family], numind)
    return with_visible_legs(legs, numout, family, torch.complex128, device)


def random_sides(generator, count):
    legs, split = generator.sample(range(count), count), generator.randint(0, count)
    return legs[:split], legs[split:]


def turned_sides(generator, tensor):
    legs = [*tensor.codomainind, *tensor.domainind[::-1]]
    turn, split = generator.randint(0, len(legs)), generator.randint(0, len(legs))
    legs = legs[turn:] + legs[:turn]
    return legs[:split], legs[split:][::-1]


def crossed(tensor, place, is_first_over=True):
    """``tensor`` with the legs ``place`` and ``place + 1`` of its codomain exchanged."""
    out, levels = list(tensor.codomainind), list(tensor.allind)
    out[place : place + 2] = place + 1, place
    return tensor.braid((out, tensor.domainind), levels if is_first_over else levels[::-1])


@pytest.mark.parametrize(
    ("built_in", "ruled", "ranges"),
    [
        (t0.SU2Irrep, SPINS, [range(4)]),
        (t0.Z3Irrep, Z3, [range(3)]),
        (t0.FermionParity, PARITY, [range(2)]),
        (t0.FermionParityU1SU2Irrep, PARITY @ t0.U1Irrep @ SPINS, [range(2), range(-1, 2), range(3)]),
        (t0.SU2Irrep @ t0.SU2Irrep, SPINS @ t0.SU2Irrep, [range(3), range(2)]),
    ],
    ids=["SU2", "Z3", "parity", "Hubbard", "SU2xSU2"],
)
def test_rules_give_what_the_built_in_sectors_give(device, built_in, ruled, ranges):
    def results(family, seed):
        generator = random.Random(seed)
        torch.manual_seed(seed)
        tensor = random_map(generator, family, ranges, torch.float64, device)
        out, into = random_sides(generator, tensor.numind)
        square = tensor.adjoint() @ tensor if tensor.numin < 3 else tensor @ tensor.adjoint()
        yield from (tensor.permute((out, into)), tensor.transpose(turned_sides(generator, tensor)))
        yield from (tensor.twist(out), tensor.flip(out), tensor.flip(into, inv=True), square)
        if count := square.numout:
            yield t0.tensortrace(
                square, axes=([0], [count]), output=(range(1, count), range(count + 1, 2 * count))
            )

    for seed in range(6):
        for found, expected in zip(list(results(ruled, seed)), list(results(built_in, seed)), strict=True):
            assert found.fusiontrees == expected.fusiontrees
            torch.testing.assert_close(found.storage.data, expected.storage.data, atol=1e-12, rtol=1e-12)
            torch.testing.assert_close(found.norm(), expected.norm())
            if found.numind <= 3:
                torch.testing.assert_close(found.to_dense(), expected.to_dense())


@pytest.mark.parametrize(
    ("family", "labels", "count"),
    [
        (t0.SU3Irrep, [(1, 1)], 4),
        (t0.SU3Irrep, SU3_LABELS, 3),
        (COMPLEX_SU3, SU3_LABELS, 3),
        (COMPLEX_SU3, [(1, 1)], 4),
        (t0.SU3Irrep @ t0.SU2Irrep @ Z3, [(1, 1, 0, 0), (1, 0, 1, 1), (0, 1, 1, 2)], 3),
    ],
    ids=["octets", "SU3", "complex", "complex octets", "product"],
)
def test_su3_moves_as_its_dense_form(device, family, labels, count):
    generator = random.Random(1)
    for _ in range(2):
        legs = random_legs(generator, family, labels, count)
        tensor = with_visible_legs(legs, generator.randint(0, count), family, torch.complex128, device)
        dense = tensor.to_dense()
        torch.testing.assert_close(tensor.norm(), torch.linalg.vector_norm(dense))
        assert_same(t0.from_dense(tensor.space, dense), tensor)
        for move, (out, into) in (
            (tensor.permute, random_sides(generator, count)),
            (tensor.transpose, turned_sides(generator, tensor)),
        ):
            torch.testing.assert_close(move((out, into)).to_dense(), dense.permute(out + into))


@pytest.mark.parametrize("family", [t0.SU3Irrep, COMPLEX_SU3], ids=str)
def test_su3_traces_and_units_are_those_of_the_dense_form(device, family):
    mixed, octet = t0.space(family, {(1, 0): 2, (1, 1): 1}), t0.space(family, {(1, 1): 1})
    for leg in (mixed, mixed.dual()):
        tensor = normal(t0.hom([octet, leg], [octet, leg]), torch.complex128, device)
        dense, square = tensor.to_dense(), tensor @ tensor.adjoint()
        for axes, output, formula in (([1], [3]), ([0], [2]), "aibi"), (([0], [2]), ([3], [1]), "ibia"):
            traced = t0.tensortrace(tensor, axes=axes, output=output)
            torch.testing.assert_close(traced.to_dense(), torch.einsum(formula, dense))
        torch.testing.assert_close(square.to_dense(), torch.einsum("abij,cdij", dense, dense.conj()))
        torch.testing.assert_close(tensor.tr(), torch.einsum("ijij", dense))
        torch.testing.assert_close(tensor.insertleftunit(1, dual=True).to_dense(), dense.unsqueeze(1))


def test_the_multiplicities_of_two_components_stay_apart():
    leg = t0.space(t0.SU3Irrep @ COMPLEX_SU3, {(1, 1, 1, 1): 1})
    vertex = normal(t0.hom([leg, leg], [leg]), torch.complex128)
    assert [row.vertices for row, _ in vertex.fusiontrees] == [(0,), (1,), (2,), (3,)]
    torch.testing.assert_close(vertex.permute(((1, 0), (2,))).to_dense(), vertex.to_dense().transpose(0, 1))


def test_two_octets_fuse_to_the_octet_twice():
    octet = t0.space(t0.SU3Irrep, {(1, 1): 1})
    assert dict(t0.fuse([octet, octet]).sectors) == {(0, 0): 1, (1, 1): 2, (0, 3): 1, (3, 0): 1, (2, 2): 1}
    vertex = t0.TensorMap(t0.hom([octet, octet], [octet]), [1.0, 2.0])
    found = [(row.vertices, block.item()) for (row, _), block in vertex.subblocks()]
    assert found == [((0,), 1), ((1,), 2)]
    with pytest.raises(TypeError, match="do not fix one"):
        vertex[(1, 1), (1, 1), (1, 1)]


@every_anyon
def test_braids_obey_yang_baxter_and_have_inverses(device, family):
    tensor = anyonic_map(family, 3, 4, device)
    for is_over in (True, False):
        left = crossed(crossed(crossed(tensor, 0, is_over), 1, is_over), 0, is_over)
        assert_same(left, crossed(crossed(crossed(tensor, 1, is_over), 0, is_over), 1, is_over))
        assert_same(left, tensor.braid(((2, 1, 0), (3,)), (0, 1, 2, 3) if is_over else (2, 1, 0, 3)))
        assert_same(crossed(crossed(tensor, 1, is_over), 1, not is_over), tensor)
    assert (crossed(tensor, 0) - crossed(tensor, 0, is_first_over=False)).norm() > 0.1
    generator = random.Random(2)
    for _ in range(3):
        (out, into), levels = random_sides(generator, 4), generator.sample(range(4), 4)
        back = [(out + into).index(leg) for leg in range(4)]
        braided = tensor.braid((out, into), levels)
        assert_same(braided.braid((back[:3], back[3:]), [levels[leg] for leg in out + into]), tensor)
        torch.testing.assert_close(braided.norm(), tensor.norm())


@every_anyon
def test_turns_agree_with_braids_and_twists(device, family):
    for seed in range(2):
        tensor = turned = anyonic_map(family, 3, 3, device, seed)
        for _ in range(3):
            turned = turned.transpose(((1, 2, 0), ()))
        assert_same(turned, tensor)
        # To carry a leg over all others is to carry it round them with a twist.
        turned = tensor.transpose(((1, 2, 0), ()))
        assert_same(tensor.twist(0).braid(((1, 2, 0), ()), (0, 1, 2)), turned)
        assert_same(tensor.twist(0, inv=True).braid(((1, 2, 0), ()), (2, 1, 0)), turned)
        assert_same(turned.transpose(((2, 0, 1), ())), tensor)
        vertex = tensor.repartition(2)
        assert_same(crossed(crossed(vertex, 0), 0).twist((0, 1)), vertex.twist(2))


@every_anyon
def test_transposes_reverse_products_and_flips_undo_themselves(device, family):
    left = anyonic_map(family, 1, 3, device)
    right = normal(t0.hom(left.domain, left.codomain[0].dual()), torch.complex128, device)
    assert_same((left @ right).transpose(), right.transpose() @ left.transpose())
    assert_same(left.adjoint().transpose(), left.transpose().adjoint())
    for legs in (0, 1, (0, 1, 2)):
        assert_same(left.flip(legs).flip(legs, inv=True), left)
        assert_same(left.flip(legs, inv=True).flip(legs), left)
    for leg in range(3):
        assert_same(left.flip(leg).repartition(3), left.repartition(3).flip((0, 2, 1)[leg]))


@every_dtype
def test_fibonacci_anyons_have_their_known_numbers(device, scalars):
    pair = t0.identity([TAU, TAU], dtype=scalars, device=device)
    assert t0.dim(TAU) == pytest.approx(GOLDEN)
    assert (pair.tr().item(), pair.norm().item()) == pytest.approx((GOLDEN**2, GOLDEN), rel=1e-6)
    assert pair.transpose(((1, 3), (0, 2))).dtype == scalars
    crossing = crossed(pair, 0)
    assert crossing.dtype == torch.promote_types(scalars, torch.complex64)
    # The closure of three crossings is the trefoil. Its two channels give R^3 times their dimension.
    phases = crossing.storage.data.tolist()
    assert [abs(cmath.phase(phase)) / math.pi for phase in phases] == pytest.approx([4 / 5, 3 / 5], rel=1e-6)
    trefoil = (crossing @ crossing @ crossing).tr().item()
    assert trefoil == pytest.approx(phases[0] ** 3 + GOLDEN * phases[1] ** 3, rel=1e-5)


@pytest.mark.parametrize("scalars", [torch.float64, torch.complex128], ids=str)
def test_a_braid_has_the_right_derivatives(device, scalars):
    space = t0.hom([TAU, TAU.dual(), TAU], [TAU, TAU])

    def braided(data):
        return t0.TensorMap(space, data).braid(((2, 0), (3, 1, 4)), (3, 1, 0, 2, 4)).storage.data

    data = normal(space, scalars, device).storage.data.requires_grad_()
    assert torch.autograd.gradcheck(braided, data, check_forward_ad=True)
    torch.testing.assert_close(torch.func.vmap(braided)(torch.stack([data, 2 * data]))[1], 2 * braided(data))


def test_a_braid_compiles(device, fresh_compiler):
    def loss(tensor):
        return (tensor.adjoint() @ tensor.braid(((1, 0), (2, 3)), [0, 1, 2, 3])).tr().imag

    tensor = normal(t0.hom([TAU, TAU], [TAU, TAU]), device=device)
    data = tensor.storage.data.requires_grad_()
    found, expected = torch.compile(loss, fullgraph=True, backend="aot_eager")(tensor), loss(tensor)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, data), torch.autograd.grad(expected, data))


def test_what_anyons_lack_is_refused():
    pair = t0.identity([TAU, TAU])
    assert_same(pair.permute(((0, 1, 3), (2,))), pair.repartition(3))
    with pytest.raises(ValueError, match=r"^permute: .* Use braid"):
        pair.permute(((1, 0), (2, 3)))
    with pytest.raises(ValueError, match=r"^braid: legs 0 and 1 cross"):
        pair.braid(((1, 0), (2, 3)), (0, 0, 1, 2))
    with pytest.raises(TypeError, match=r"^to_dense: .* no dense form"):
        pair.to_dense()
    with pytest.raises(TypeError, match=r"^from_dense: .* no dense form"):
        t0.from_dense(pair.space, torch.eye(2))
    with pytest.raises(ValueError, match=r"^space: \(2,\) is not a label of FibonacciAnyon"):
        t0.space(t0.FibonacciAnyon, {2: 1})
