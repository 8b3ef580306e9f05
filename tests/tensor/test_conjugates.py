"""The complex conjugate of a map, and the Python number of a map without legs."""

import random

import pytest
import torch
from support.tensors import assert_same, every_dtype, every_family, exchange_signs, normal, random_map

from torch_tensor0 import tensor as t0

V = t0.space(t0.SU2Irrep, {0: 1, 1: 2})


@every_family
@every_dtype
def test_the_dense_form_is_conjugated_and_the_legs_are_dual(device, family, ranges, parity, scalars):
    generator = random.Random(str(scalars))
    for _ in range(4):
        a = random_map(generator, family, ranges, scalars, device)
        found, legs = t0.conj(a), list(a.allind)
        assert (list(found.space), found.numout) == ([leg.dual() for leg in a.space], a.numout)
        signs = exchange_signs(list(a.space), legs, legs[::-1], parity).to(device)
        torch.testing.assert_close(found.to_dense(), a.to_dense().conj() * signs)
        assert_same(found.conj(), a)


def test_su3_with_multiplicities(device):
    leg, octet = t0.space(t0.SU3Irrep, {(1, 0): 1, (1, 1): 2}), t0.space(t0.SU3Irrep, {(1, 1): 1})
    a = normal(t0.hom([leg, octet.dual()], [leg]), torch.complex128, device)
    torch.testing.assert_close(a.conj().to_dense(), a.to_dense().conj())


def test_fermionic_networks_commute_with_it(device):
    leg = t0.space(t0.FermionParitySU2Irrep, {(0, 0): 2, (1, 1): 1, (1, 0): 1})
    a = normal(t0.hom([leg, leg.dual()], [leg]), torch.complex128, device)
    b = normal(t0.hom([leg], [leg.dual(), leg]), torch.complex128, device)
    overlap = [[1, -1, 2], [1, -2, 2]]
    assert_same(
        t0.ncon([a.conj(), a], overlap, output=((-1,), (-2,))),
        t0.ncon([a, a], overlap, conjugate=[True, False], output=((-1,), (-2,))),
    )
    labels = [[-1, 1, 2], [2, 1, -2]]
    assert_same(t0.ncon([a.conj(), b.conj()], labels), t0.ncon([a, b], labels).conj())


def test_anyons_are_refused_with_a_way_out():
    tau = t0.space(t0.FibonacciAnyon, {0: 1, 1: 2})
    a = normal(t0.hom([tau, tau], [tau]), torch.complex128)
    with pytest.raises(TypeError, match=r"^conj: FibonacciAnyon is anyonic.*adjoint\(\).transpose\(\)"):
        a.conj()
    assert a.adjoint().transpose().space == t0.hom([tau.dual()] * 2, [tau.dual()])


def test_derivatives_and_compiling(device):
    def conjugated(x):
        return t0.TensorMap(t0.hom([V, V], V), x).conj().storage.data

    x = normal(t0.hom([V, V], V), torch.complex128, device).storage.data.requires_grad_()
    assert torch.autograd.gradcheck(conjugated, [x], check_forward_ad=True, fast_mode=True)
    compiled = torch.compile(conjugated, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), torch.vmap(conjugated)(x[None])[0])


def test_a_diagonal_map_keeps_the_derivative_of_equal_values(device):
    def rebuilt(x):
        u, s, vh = t0.svd_compact(x)
        return u.conj() @ s.conj() @ vh.conj()

    direction = normal(t0.hom(V, V), torch.complex128, device)
    eye = t0.identity(V, dtype=torch.complex128, device=device)
    assert_same(torch.func.jvp(rebuilt, (eye,), (direction,))[1], direction.conj())


@every_dtype
def test_a_map_without_legs_is_a_number(device, scalars):
    eye = t0.identity(V, dtype=scalars, device=device)
    loop = t0.ncon([eye], [[1, 1]])
    assert (float(loop.real()), complex(loop), complex(loop * 1j)) == (5, 5, 5j)
    batch = torch.vmap(loop.scale)(torch.ones(2, device=device))
    for bad, message in ((eye, "has 2 legs"), (batch, r"batch \(2,\)"), (loop * 1j, r"Use complex\(t\)")):
        with pytest.raises(TypeError, match=message):
            float(bad)
