"""New values for blocks and subblocks, and the flag of autograd."""

import numpy as np
import pytest
import torch
from support.tensors import assert_same, every_dtype, normal

from torch_tensor0 import tensor as t0

U, V = t0.space(t0.U1Irrep, {0: 2, 1: 1, -1: 3}), t0.space(t0.SU2Irrep, {0: 2, 1: 3})
SPACE = t0.hom([U, U.dual()], [U])


@every_dtype
def test_assigning_a_subblock_changes_that_part_of_the_dense_form(device, scalars):
    a = normal(SPACE, scalars, device)
    before, expected = a.copy(), a.to_dense()
    values = torch.randn(3, 3, 2, dtype=scalars, device=device)
    expected[3:6, 3:6, 0:2] = values
    torch.testing.assert_close(a.with_subblock((-1, 1, 0), values).to_dense(), expected)
    assert t0.equal(a, before)
    a[-1, 1, 0] = values
    torch.testing.assert_close(a.to_dense(), expected)


@pytest.mark.parametrize(
    "leg", [V, t0.space(t0.FibonacciAnyon, {0: 1, 1: 2}), t0.space(t0.SU3Irrep, {(1, 1): 2})], ids=str
)
def test_every_piece_can_be_assigned(device, leg):
    source = normal(t0.hom([leg, leg], [leg, leg.dual()]), device=device)
    by_block, by_subblock, rebuilt = (source.zero_like() for _ in range(3))
    for coupled, block in source.blocks():
        assert by_block.set_block_(coupled, block.cpu().numpy()) is by_block
    for pair, subblock in source.subblocks():
        by_subblock[pair] = subblock.tolist()
        rebuilt = rebuilt.with_subblock(pair, subblock)
    assert all(t0.equal(found, source) for found in (by_block, by_subblock, rebuilt))


def test_values_broadcast_and_may_overlap(device):
    a = normal(t0.hom(U, U), device=device)
    turned = a.block(-1).T.clone()
    a.set_block_(-1, a.block(-1).T)
    a[0, 0] = 0.1
    a[0, 0] += 1
    a[1, -1] = 3
    assert (a.block(0).tolist(), a.block(1).tolist()) == ([[1.1, 1.1]] * 2, [[3]])
    assert torch.equal(a.block(-1), turned)

    batch = torch.vmap(lambda x: a.with_block(0, x))(torch.tensor([1.0, 2.0], device=device))
    batch[1, -1] = np.array([5, 6]).reshape(2, 1, 1)
    assert (batch.block(0)[:, 1, 0].tolist(), batch.block(1).flatten().tolist()) == ([1, 2], [5, 6])


def test_derivatives_and_compiling(device):
    def assigned(x, values):
        a = t0.TensorMap(SPACE, x).with_block(1, values[0, 0])
        a[-1, 1, 0] = values
        return a.set_block_(-1, 2.0).storage.data

    arrays = normal(SPACE, device=device).storage.data, torch.randn(3, 2, dtype=torch.float64, device=device)
    arrays = [array.requires_grad_() for array in arrays]
    assert torch.autograd.gradcheck(assigned, arrays, check_forward_ad=True, fast_mode=True)
    compiled = torch.compile(assigned, fullgraph=True, backend="aot_eager")
    found, expected = (torch.autograd.grad(f(*arrays).norm(), arrays) for f in (compiled, assigned))
    torch.testing.assert_close(found, expected)


def test_a_compiled_write_takes_a_new_number_each_time(device):
    a = normal(t0.hom(U, U), device=device)
    write = torch.compile(lambda a, x: a.set_block_(1, x).norm(), fullgraph=True, backend="aot_eager")
    for number in (0.1, 0.2, 0.3):
        write(a, number)
        assert a.block(1).item() == number


def test_a_new_block_keeps_the_derivative_of_equal_values_in_the_others(device):
    def rebuilt(x):
        u, s, vh = t0.svd_compact(x)
        return u @ s.with_block(0, 0) @ vh

    direction = normal(t0.hom(V, V), torch.complex128, device)
    eye = t0.identity(V, dtype=torch.complex128, device=device)
    assert_same(torch.func.jvp(rebuilt, (eye,), (direction,))[1], direction.with_block(0, 0))


def test_requires_grad(device):
    a = normal(SPACE, device=device)
    assert not a.requires_grad
    assert a.requires_grad_() is a
    (a.norm() ** 2).backward()
    torch.testing.assert_close(a.storage.data.grad, 2 * a.storage.data)
    with pytest.raises(RuntimeError, match="is a leaf"):
        a.set_block_(0, 1)
    with torch.no_grad():
        a.set_block_(0, 1)
    assert a.requires_grad
    assert not a.requires_grad_(False).requires_grad
    assert not t0.TensorMapParameter(a).requires_grad_(False).requires_grad


@pytest.mark.parametrize(
    ("coupled", "values", "message"),
    [
        (7, 1.0, "there is no block 7"),
        (0, [1, 2, 3], r"shape \(3,\), which does not broadcast to \(2, 2\)"),
        (0, torch.ones(2, 2, 2), "does not broadcast"),
        (0, 1j, "imaginary part"),
        (0, "1", "must be numbers or an array"),
    ],
)
def test_a_bad_assignment_writes_nothing(coupled, values, message):
    a = t0.identity(U)
    for method in (a.set_block_, a.with_block):
        with pytest.raises((KeyError, ValueError, TypeError), match=message):
            method(coupled, values)
    assert t0.equal(a, t0.identity(U))


def test_a_diagonal_map_has_no_blocks_to_overwrite():
    s = t0.DiagonalTensorMap(V, torch.ones(5))
    with pytest.raises(TypeError, match=r"diag\(\)\[label\]"):
        s.set_block_(0, 2.0)
    s.diag()[0][:] = 2.0
    assert s.block(0).tolist() == [[2, 0], [0, 2]]
