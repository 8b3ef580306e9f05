"""Sums, inner products and in-place forms of maps, against their dense forms."""

import pytest
import torch
from support.tensors import every_dtype, normal

from torch_tensor0 import tensor as t0

V = t0.space(t0.SU2Irrep, {0: 2, 1: 3})
SQUARE = t0.hom(V, V)

# Each write to `a`, with what it gives for dense arrays. `c` is a number or a 0-d tensor.
WRITES = {
    "add_": (lambda a, b, c: a.add_(b, beta=c), lambda a, b, c: a + c * b),
    "add_ with two factors": (lambda a, b, c: a.add_(b, c, -0.5), lambda a, b, c: c * a - b / 2),
    "add_ of itself": (lambda a, b, c: a.add_(a, 2, c), lambda a, b, c: (2 + c) * a),
    "scale_": (lambda a, b, c: a.scale_(c), lambda a, b, c: c * a),
    "scale_ by its entry": (lambda a, b, c: a.scale_(a.storage.data[0]), lambda a, b, c: a[0, 0] * a),
    "normalize_": (lambda a, b, c: a.normalize_(), lambda a, b, c: a / a.norm()),
    "copy_": (lambda a, b, c: a.copy_(b), lambda a, b, c: b + 0 * a),
    "zero_": (lambda a, b, c: a.zero_(), lambda a, b, c: 0 * a),
}


@every_dtype
@pytest.mark.parametrize("degeneracy", [2, 70, 100])
def test_sums_and_inner_products_match_the_dense_form(device, scalars, degeneracy):
    leg = t0.space(t0.SU2Irrep, {0: degeneracy, 2: degeneracy})
    a, b = (normal(t0.hom(leg, leg), scalars, device) for _ in range(2))
    b = b + a
    x, y = (tensor.to_dense().flatten().to(torch.complex128) for tensor in (a, b))
    allowed = 100 * torch.finfo(scalars).eps
    for left, dense in ((a, x), (t0.TensorMap(a.space, a.storage.data.conj()), x.conj())):
        assert left.inner(b).item() == pytest.approx(dense.vdot(y).item(), abs=allowed * len(x) / 4)
        assert left.norm().item() == pytest.approx(x.norm().item(), rel=allowed)
    for alpha in (1, 0.5, 2j):
        for beta in (1, -1, 3, 0.25, 1j, torch.tensor(0.25), torch.tensor(2, dtype=scalars, device=device)):
            found = a.add(b, alpha, beta).to_dense().flatten().to(x.dtype)
            torch.testing.assert_close(found, alpha * x + beta * y, rtol=allowed, atol=allowed)


def test_a_factor_beyond_the_dtype_gives_infinities(device):
    a = t0.ones(SQUARE, torch.float32, device=device)
    assert a.add(a, 1, 1e300).storage.data.isinf().all()


@every_dtype
@pytest.mark.parametrize("name", WRITES)
def test_a_write_changes_the_array_itself(device, scalars, name):
    write, expected = WRITES[name]
    for factor in (0.75, torch.tensor(0.75, dtype=scalars, device=device)):
        a, b = (normal(SQUARE, scalars, device) for _ in range(2))
        alias, wanted = a.detach(), expected(a.to_dense(), b.to_dense(), factor)
        assert write(a, b, factor) is a
        torch.testing.assert_close(alias.to_dense(), wanted)


@pytest.mark.parametrize("name", WRITES)
def test_derivatives_and_batches_pass_through_a_write(device, name):
    def written(x, y, c):
        a = t0.TensorMap(SQUARE, x.clone())
        WRITES[name][0](a, t0.TensorMap(SQUARE, y), c)
        return a.storage.data

    inputs = [torch.randn(3, *shape, dtype=torch.float64, device=device) for shape in ([13], [13], [])]
    members = list(zip(*inputs, strict=True))
    torch.testing.assert_close(torch.vmap(written)(*inputs), torch.stack([written(*m) for m in members]))
    leaves = [x.clone().requires_grad_() for x in members[0]]
    if name in ("add_ of itself", "scale_ by its entry"):  # The write destroys a factor of a product.
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            written(*leaves).sum().backward()
    else:
        assert torch.autograd.gradcheck(written, leaves, check_forward_ad=True, fast_mode=True)


def test_compiled_writes_reach_the_argument(device, fresh_compiler):
    def step(a, b):
        return a.add_(b, 0.5, a.inner(b)).normalize_().scale_(3).inner(b)

    a, b = (normal(SQUARE, device=device) for _ in range(2))
    expected = 3 * a.add(b, 0.5, a.inner(b)).normalize()
    found = torch.compile(step, fullgraph=True, backend="aot_eager")(a, b)
    torch.testing.assert_close((a.to_dense(), found), (expected.to_dense(), expected.inner(b)))


def test_normalize_in_place_reaches_both_ends_of_the_range(device):
    ones, limits = t0.ones(SQUARE, torch.float32, device=device), torch.finfo(torch.float32)
    scales = torch.tensor([limits.max / 2, limits.tiny], device=device)
    for a in (ones * scales[0], ones * scales[1], torch.vmap(ones.scale)(scales)):
        torch.testing.assert_close(a.normalize_().storage.data, torch.full_like(a.storage.data, 22**-0.5))


def test_augmented_assignment_makes_a_new_map():
    a = original = t0.ones(SQUARE)
    a += a
    a *= 2
    assert t0.equal(original, t0.ones(SQUARE))
    assert t0.equal(a, 4 * original)


def test_a_refused_write_changes_nothing(device):
    a = normal(SQUARE, device=device)
    before, diagonal = a.copy(), t0.svd_compact(a)[1]
    batch = torch.vmap(a.scale)(torch.ones(2, device=device))
    for write, error, message in (
        (lambda: a.scale_(1j), ValueError, "imaginary part"),
        (lambda: a.add_(before.complex(), 2), ValueError, "imaginary part"),
        (lambda: a.add_(before, 2, 1j), ValueError, "imaginary part"),
        (lambda: a.add_(before, 2, "1"), TypeError, "beta must be a number"),
        (lambda: a.add_(batch, 2), ValueError, "batch"),
        (lambda: a.copy_(a.flip(0)), ValueError, "must be equal"),
        (lambda: a.copy_(a.storage.data), TypeError, "takes a TensorMap"),
        (lambda: diagonal.add_(a), TypeError, "cannot hold"),
    ):
        with pytest.raises(error, match=message):
            write()
    assert t0.equal(a, before)
    torch.testing.assert_close(a.add_(diagonal).to_dense(), before.to_dense() + diagonal.to_dense())


def test_writes_follow_the_rules_of_autograd(device):
    weight = t0.TensorMapParameter(t0.identity(V, device=device))
    with pytest.raises(RuntimeError, match="no_grad"):
        weight.scale_(2)
    with pytest.raises(ValueError, match="equal singular values"):
        t0.svd_compact(weight)[1].normalize_()
    loss = (weight @ weight).tr()
    with torch.no_grad():
        assert weight.add_(t0.identity(V, device=device)).tr() == 16
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", WRITES)
def test_jax_arrays_refuse_writes(name):
    pytest.importorskip("jax")
    from torch_tensor0.jax import tensor as j0

    with pytest.raises(TypeError, match="immutable"):
        WRITES[name][0](j0.ones(SQUARE), j0.ones(SQUARE), 2.0)
