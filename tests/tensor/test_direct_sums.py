"""Sums of many spaces, their injections, and maps joined along them."""

import random

import numpy as np
import pytest
import torch
from support.tensors import assert_same, every_dtype, every_family, matrix_of, normal, random_leg

from torch_tensor0 import tensor as t0

V, W = t0.space(t0.SU2Irrep, {0: 1, 1: 2}), t0.space(t0.SU2Irrep, {1: 1, 2: 1})


def summands_of(generator, family, ranges, is_dual):
    legs = [random_leg(generator, family, ranges) for _ in range(3)] + [t0.zero_space(family)]
    return [leg if leg.is_dual == is_dual else leg.dual() for leg in legs]


def dense_order(legs):
    """Where each state of the sum lies when the dense axes of the summands are laid end to end."""
    labels = [
        label
        for leg in legs
        for label, count in leg.sectors
        for _ in range(count * leg.sector_spec.quantum_dim(label))
    ]
    order = [label for label, _ in t0.direct_sum(legs).sectors]
    return sorted(range(len(labels)), key=lambda state: order.index(labels[state]))


def test_sums_and_fusions_of_lists():
    assert t0.direct_sum(V, W, V) == t0.direct_sum([V, W, V]) == t0.space(t0.SU2Irrep, {0: 2, 1: 5, 2: 1})
    assert t0.direct_sum([V.dual()]) == V.dual()
    half = t0.space(t0.SU2Irrep, {1: 1})
    assert t0.fuse([half] * 4) == t0.space(t0.SU2Irrep, {0: 2, 2: 3, 4: 1})
    assert t0.fuse((V, W.dual())) == t0.fuse(t0.hom([V, W.dual()], []).codomain)


@pytest.mark.parametrize("spin", [0.5, 1.0, np.float32(1), torch.tensor(1.0)], ids=repr)
def test_a_float_is_no_label_of_su2(spin):
    for call in (
        lambda: t0.space(t0.SU2Irrep, {spin: 1}),
        lambda: t0.space(t0.U1SU2Irrep, {(0, spin): 1}),
        lambda: t0.identity(V).block(spin),
    ):
        with pytest.raises((TypeError, ValueError), match="twice the spin"):
            call()


@every_family
@every_dtype
def test_joined_maps_and_injections_have_their_dense_forms(device, family, ranges, parity, scalars):
    generator = random.Random(str(scalars))
    shared = [random_leg(generator, family, ranges) for _ in range(2)]
    legs = summands_of(generator, family, ranges, scalars.is_complex)
    parts = [normal(t0.hom(shared, leg), scalars, device) for leg in legs]
    order = dense_order(legs)

    wide = t0.catdomain(*parts)
    assert wide.space == t0.hom(shared, t0.direct_sum(legs))
    torch.testing.assert_close(matrix_of(wide), torch.cat(list(map(matrix_of, parts)), 1)[:, order])
    assert_same(t0.catcodomain([part.adjoint() for part in parts]), wide.adjoint())

    injections = t0.injections(legs, dtype=scalars, device=device)
    eye = torch.eye(len(order), dtype=scalars, device=device)
    torch.testing.assert_close(torch.cat(list(map(matrix_of, injections)), 1), eye[order])
    for part, injection in zip(parts, injections, strict=True):
        assert_same(wide @ injection, part)


@pytest.mark.parametrize(
    ("family", "labels"), [(t0.FibonacciAnyon, (0, 1)), (t0.SU3Irrep, ((1, 0), (1, 1)))], ids=str
)
def test_anyons_and_multiplicities(device, family, labels):
    first, second = t0.space(family, dict.fromkeys(labels, 2)), t0.space(family, {labels[1]: 1})
    a, b = (normal(t0.hom([first, second], leg), torch.complex128, device) for leg in (first, second))
    left, right = t0.injections(first, second, dtype=torch.float64, device=device)
    assert_same(t0.catdomain(a, b), a @ left.adjoint() + b @ right.adjoint())
    assert_same(t0.catcodomain(a.adjoint(), b.adjoint()), left @ a.adjoint() + right @ b.adjoint())


def test_dtypes_promote_and_batches_broadcast(device):
    a, b = normal(t0.hom(V, W), torch.float32, device), normal(t0.hom(V, V), torch.complex128, device)
    s = t0.svd_compact(b)[1]
    factors = torch.tensor([1.0, 2.0], device=device)
    batch = torch.vmap(lambda x: a * x)(factors)
    joined = t0.catdomain(batch, b, s)
    assert (a.batch_shape, joined.batch_shape, joined.dtype) == ((), (2,), torch.complex128)
    assert_same(joined, torch.vmap(lambda x: t0.catdomain(x, b, s))(batch))
    torch.testing.assert_close(joined.storage.data[1], t0.catdomain(2 * a, b, s).storage.data)


def test_derivatives_and_compiling(device):
    def joined(x, y):
        a, b = t0.TensorMap(t0.hom(V, [V, W]), x), t0.TensorMap(t0.hom(W, [V, W]), y)
        _, second = t0.injections(V, W, dtype=x.dtype, device=x.device)
        return (t0.catcodomain(a, b) + second @ b).storage.data

    arrays = [normal(t0.hom(leg, [V, W]), torch.complex128, device).storage.data for leg in (V, W)]
    arrays = [array.requires_grad_() for array in arrays]
    assert torch.autograd.gradcheck(joined, arrays, check_forward_ad=True, fast_mode=True)
    compiled = torch.compile(joined, fullgraph=True, backend="aot_eager")
    found, expected = (torch.autograd.grad(f(*arrays).norm(), arrays) for f in (compiled, joined))
    torch.testing.assert_close(found, expected)


def test_the_derivative_of_equal_singular_values_passes_through(device):
    def rebuilt(x):
        u, s, vh = t0.svd_compact(x)
        return u @ t0.catdomain(s, s) @ t0.catcodomain(vh, vh)

    direction = normal(t0.hom(V, V), torch.complex128, device)
    eye = t0.identity(V, dtype=torch.complex128, device=device)
    assert_same(torch.func.jvp(rebuilt, (eye,), (direction,))[1], 2 * direction)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (t0.catdomain, "at least one map"),
        (lambda: t0.catdomain(t0.identity(V), torch.eye(5)), "^catdomain takes a TensorMap"),
        (lambda: t0.catdomain(t0.identity(V), t0.identity(W)), "leg 0 of the codomain of map 0"),
        (lambda: t0.catcodomain(t0.identity([V, V])), "the codomain of map 0 has 2 legs"),
        (lambda: t0.catdomain(t0.identity(V), t0.identity(V).flip(1)), "^catdomain: only one .* dual"),
        (lambda: t0.injections(V, W.dual()), "^injections: only one .* dual"),
        (lambda: t0.injections(V, t0.Vect(2)), "^injections: .* different symmetries"),
        (t0.injections, "^injections: there are no spaces"),
    ],
)
def test_bad_calls_say_what_is_wrong(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
