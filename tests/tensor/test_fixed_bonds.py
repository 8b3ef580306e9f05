"""Truncation to a fixed bond, under torch's transforms and compilers."""

import numpy as np
import pytest
import torch
from support.tensors import assert_same, every_dtype, normal

from torch_tensor0 import tensor as t0

LEG = t0.space(t0.SU2Irrep, {0: 4, 1: 3, 2: 2, 3: 1})
SPACE = t0.hom(LEG, LEG)
# It cuts two sectors, asks too much of one, leaves one out, and names one that the map lacks.
BOND = t0.space(t0.SU2Irrep, {0: 2, 1: 2, 2: 5, 4: 1})
RULES = {
    "largest": t0.truncspace(BOND),
    "smallest": t0.truncspace(BOND, rev=False),
    "by": t0.truncspace(BOND, by=lambda x: -abs(x - x.mean())),
    "lowest": t0.trunclowest(BOND),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def truncations(a, rule):
    """What does not depend on the phases of the vectors."""
    u, s, vh, error = t0.svd_trunc(a, trunc=rule)
    d, v = t0.eigh_trunc(a + a.adjoint(), trunc=rule)
    return u @ s @ vh * error + v @ d @ v.adjoint()


@every_rule
@every_dtype
def test_a_fixed_bond_keeps_what_the_host_would_choose(device, scalars, rule):
    a = normal(SPACE, scalars, device)
    for factorise in (t0.svd_trunc, t0.eigh_trunc):
        found, expected = factorise(a, trunc=rule), factorise(a, trunc=rule & t0.notrunc())
        for ours, theirs in zip(found, expected, strict=True):
            (torch.testing.assert_close if isinstance(ours, torch.Tensor) else assert_same)(ours, theirs)


def test_the_largest_moduli_of_eigh_come_from_both_ends(device):
    leg = t0.Vect(5)
    a = t0.diagm(leg, leg, {(): [1.0, -4.0, 3.0, -2.0, 0.5]}, device=device)
    for rule, kept in [
        (t0.truncspace(t0.Vect(3)), [-4, -2, 3]),
        (t0.truncspace(t0.Vect(2), rev=False), [0.5, 1]),
        (t0.truncspace(t0.Vect(1), by=lambda x: np.array(x.tolist()) % 4), [3]),
        (t0.truncspace(t0.Vect(1), by=lambda x: x == 2), [-2]),
        (t0.trunclowest(t0.Vect(3)), [-4, -2, 0.5]),
        (t0.truncspace(t0.Vect(0)), []),
    ]:
        d, v = t0.eigh_trunc(a, trunc=rule)
        assert d.storage.data.tolist() == pytest.approx(kept)
        assert_same(a @ v, v @ d)


@every_rule
def test_each_member_of_a_batch_keeps_its_own_values(device, rule):
    def loss(data):
        return truncations(t0.TensorMap(SPACE, data), rule).norm()

    data = torch.randn(3, t0.storage_dim(SPACE), dtype=torch.float64, device=device)
    expected = torch.stack([truncations(t0.TensorMap(SPACE, row), rule).storage.data for row in data])
    batch = torch.vmap(lambda row: t0.TensorMap(SPACE, row))(data)
    torch.testing.assert_close(torch.vmap(truncations, (0, None))(batch, rule).storage.data, expected)
    torch.testing.assert_close(truncations(batch, rule).storage.data, expected)
    direction = torch.randn_like(data)
    slopes = (torch.vmap(torch.func.grad(loss))(data) * direction).sum(-1)
    ahead, behind = (torch.vmap(loss)(data + step * direction) for step in (1e-6, -1e-6))
    torch.testing.assert_close(slopes, (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-7)


def test_equal_values_that_stay_keep_their_coupling(device):
    leg, rule = t0.Vect(5), t0.truncspace(t0.Vect(3), by=lambda x: x)
    q = t0.random_isometry(0, leg, leg, dtype="complex128", device=device)
    a = q @ t0.diagm(leg, leg, {(): [-3.0, -3.0, 0.5, 1.0, 2.0]}, device=device) @ q.adjoint()
    direction = normal(a.space, a.dtype, device)
    ahead, behind = (truncations(a + step * direction, rule) for step in (1e-6, -1e-6))
    tangent = torch.func.jvp(lambda x: truncations(x, rule), (a,), (direction,))[1]
    assert_same(tangent, (ahead - behind) / 2e-6, rtol=0, atol=1e-6)


def test_a_fixed_bond_is_one_graph_with_its_gradient(device, fresh_compiler):
    leg, bond = t0.space(t0.SU2Irrep, {1: 4}), t0.space(t0.SU2Irrep, {1: 2})

    def function(a, target):
        left, right = t0.right_orth(a, trunc=t0.truncspace(bond, by=lambda x: abs(x - target), rev=False))
        return left @ right

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for target in torch.tensor([0.0, 9.0], device=device):
        a = normal(t0.hom(leg, leg), device=device)
        a.storage.data.requires_grad_()
        found, expected = compiled(a, target), function(a, target)
        assert_same(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(x.norm(), a.storage.data) for x in (found, expected))
        )


class Truncating(torch.nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def forward(self, a):
        return truncations(a, self.rule)


def test_an_exported_truncation_chooses_anew(device):
    space, module = t0.hom(t0.Vect(6), t0.Vect(6)), Truncating(t0.truncspace(t0.Vect(3)))
    exported = torch.export.export(module, (normal(space, device=device),)).module()
    for a in (normal(space, device=device) for _ in range(3)):
        assert_same(exported(a), module(a))


def test_a_randomised_svd_to_a_fixed_bond_runs_under_vmap(device):
    space, rule = t0.hom(t0.Vect(20), t0.Vect(20)), t0.truncspace(t0.Vect(2))
    columns = torch.randn(3, 20, 5, dtype=torch.float64, device=device)
    matrices = columns @ columns.mT

    def error(matrix):
        return t0.svd_trunc(t0.TensorMap(space, matrix.flatten()), trunc=rule, alg="randomized")[3]

    expected = torch.linalg.svdvals(matrices)[:, 2:].norm(dim=-1)
    torch.testing.assert_close(torch.vmap(error, randomness="same")(matrices), expected)


def test_a_bond_that_depends_on_values_is_refused(fresh_compiler):
    a = normal(SPACE)
    for rule in (t0.trunclowest(2), t0.truncmultiplets(RULES["largest"]), RULES["by"] & t0.trunctol(atol=1)):
        with pytest.raises(ValueError, match="Fix the bond with truncspace"):
            torch.vmap(lambda x, rule=rule: t0.eigh_trunc(x * a, trunc=rule))(torch.ones(2))
    with pytest.raises(Exception, match="Fix the bond with truncspace"):
        torch.compile(lambda x: t0.svd_trunc(x, trunc=t0.truncrank(2)), fullgraph=True, backend="eager")(a)
    with pytest.raises(ValueError, match="the map's symmetry is"):
        t0.svd_trunc(a, trunc=t0.truncspace(t0.Vect(2)))
    with pytest.raises(ValueError, match="one key for each value"):
        t0.eigh_trunc(a, trunc=t0.truncspace(BOND, by=torch.sum))


@pytest.mark.parametrize("factorise", [t0.eigh_trunc, t0.eig_trunc])
def test_notrunc_keeps_the_whole_bond_and_so_runs_under_vmap(device, factorise):
    a = t0.from_dense(t0.hom(t0.Vect(2), t0.Vect(2)), [[2.0, 1.0], [1.0, 3.0]], device=device)
    traces = torch.vmap(lambda x: factorise(a * x, trunc=t0.notrunc())[0].tr().real)
    assert traces(torch.tensor([1.0, 2.0], device=device)).tolist() == pytest.approx([5, 10], rel=1e-5)
