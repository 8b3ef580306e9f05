"""The operator block_matmul, against a loop of dense products."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from support.tensors import every_dtype

from torch_tensor0.ops._library import native
from torch_tensor0.stride._matmul import products_text

MATMUL = torch.ops.tensor0.block_matmul
TURNS = list(itertools.product([False, True], repeat=2))
# Around the edges of tiles and panels, and past the point at which torch takes a block over.
SHAPES = [
    (1, 1, 1),
    (5, 3, 2),
    (6, 8, 17),
    (7, 33, 129),
    (65, 63, 257),
    (400, 150, 530),
    (1, 40, 300),
    (3, 2, 5000),
    (2000, 5, 3),
]


def whole_numbers(*shape, dtype):
    """Small enough for every sum of products to be exact."""
    parts = torch.randint(-99, 100, (*shape, 2), dtype=torch.float64)
    return (torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0]).to(dtype)


def problem(shapes, turns, batch, dtype, device, gap=0, draw=torch.randn):
    products, ends = [], [gap] * 3
    for m, n, k in shapes:
        products.append((m, n, k, *ends))
        ends = [end + length + gap for end, length in zip(ends, (m * k, k * n, m * n), strict=True)]
    left, right = (draw(*batch, size, dtype=dtype).to(device) for size in ends[:2])
    wide = torch.promote_types(dtype, torch.float64)
    expected = torch.zeros(*batch, ends[2], dtype=wide, device=device)

    def matrix(data, at, rows, columns, is_turned):
        run = data[..., at : at + rows * columns].to(wide)
        return run.unflatten(-1, (columns, rows)).mT if is_turned else run.unflatten(-1, (rows, columns))

    for m, n, k, a, b, c in products:
        expected[..., c : c + m * n] = (
            matrix(left, a, m, k, turns[0]) @ matrix(right, b, k, n, turns[1])
        ).flatten(-2)
    return left, right, products_text(ends, turns, products), expected


@every_dtype
@pytest.mark.parametrize("turns", TURNS, ids=str)
@pytest.mark.parametrize(("batch", "gap"), [((), 0), ((2, 1), 3)])
def test_products_are_those_of_dense_matrices(device, scalars, turns, batch, gap):
    left, right, text, expected = problem(SHAPES, turns, batch, scalars, device, gap)
    # Adding k unit terms in turn has a rounding error of about 0.2 k eps, and here k is up to 5000.
    allowed = 5000 * torch.finfo(scalars).eps
    torch.testing.assert_close(MATMUL(left, right, text).to(expected.dtype), expected, rtol=0, atol=allowed)


@every_dtype
@pytest.mark.parametrize("turns", TURNS[::2], ids=str)
def test_a_few_rows_of_little_depth(device, scalars, turns):
    shapes = [(rows, columns, rows + 4) for rows in (1, 5, 6, 7, 12) for columns in (3, 4, 9, 16, 17, 45)]
    left, right, text, expected = problem(shapes, turns, (2,), scalars, device, gap=1, draw=whole_numbers)
    assert torch.equal(MATMUL(left, right, text).to(expected.dtype), expected)


@pytest.mark.parametrize("isa", [isa for isa in native.available_cpu_isas() if isa != native.cpu_isa()])
def test_the_other_instruction_sets_agree(isa):
    arguments = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not cuda",
        f"{__file__}::test_products_are_those_of_dense_matrices",
    ]
    run = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"TENSOR0_CPU_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout


@every_dtype
@pytest.mark.parametrize("turns", TURNS[::2], ids=str)
def test_small_matrices_times_very_wide_ones(cuda, scalars, turns):
    shapes = [(1, 2**16, 1), (8, 2**16 + 1, 9), (13, 70_001, 26), (32, 2**16, 32)]
    left, right, text, expected = problem(shapes, turns, (2,), scalars, cuda, gap=1, draw=whole_numbers)
    assert torch.equal(MATMUL(left, right, text).to(expected.dtype), expected)


def test_views_broadcasts_and_empty_inputs(device):
    left, right, text, expected = problem(SHAPES[:4], (False, False), (), torch.complex128, device)
    strided = torch.stack([left.conj().resolve_conj()] * 2, -1)[:, 0].conj()
    torch.testing.assert_close(
        MATMUL(strided.expand(3, -1), right.expand(3, -1), text), expected.expand(3, -1)
    )
    assert MATMUL(left.expand(0, -1), right.expand(0, -1), text).shape == (0, len(expected))
    assert MATMUL(left[:0], right[:0], products_text((0, 0, 2), (False, False), [])).tolist() == [0, 0]


@pytest.mark.parametrize("turns", TURNS, ids=str)
def test_derivatives_of_every_order(device, turns):
    left, right, text, _ = problem([(2, 3, 4), (1, 2, 3)], turns, (), torch.complex128, device, gap=1)
    inputs = left.requires_grad_(), right.requires_grad_()
    options = {"check_batched_grad": False, "fast_mode": True}
    assert torch.autograd.gradcheck(lambda a, b: MATMUL(a, b, text), inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(
        lambda a, b: MATMUL(a, b, text), inputs, check_fwd_over_rev=True, **options
    )


def test_opcheck(device):
    left, right, text, _ = problem(SHAPES[:3], (True, False), (2,), torch.float64, device)
    assert set(torch.library.opcheck(MATMUL.default, (left.requires_grad_(), right, text)).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tensor0-products 3 4 4 4 0 0 0", "format version 3"),
        ("tensor0-products 2 4 4 4 0 0 2;1 2 1 1 2 1;1 2 1 0 0 0", "overlaps another"),
        ("tensor0-products 1 4 4 4 0 0 1;2 2 3 0 0 0", "ends past 4"),
        ("tensor0-products 1 4 4 4 0 0 1;2 2 2 0 -1 0", "right_offset is -1"),
        ("tensor0-products 1 4 4 4 0 0 1;0 2 2 0 0 0", "a length is 0"),
        (f"tensor0-products 1 4 4 4 0 0 1;{2**32} 1 {2**32} 0 0 0", "ends past 4"),
        ("tensor0-products 1 4 4 4 0 0 2;1 1 1 0 0 0;1 1 1 1 1 0", "out_offset is 0"),
        ("tensor0-products 1 4 4 4 0 0 2;1 1 1 0 0 0", "it ends where"),
        ("tensor0-products 1 5 4 4 0 0 0", r"must be \(\*batch, 5\)"),
    ],
)
def test_bad_products_are_refused(device, text, message):
    with pytest.raises(ValueError, match=message):
        MATMUL(torch.ones(4, device=device), torch.ones(4, device=device), text)


@pytest.mark.parametrize(
    "right", [torch.ones(4).double(), torch.ones(4).int(), torch.ones(2, 4), torch.ones(())]
)
def test_bad_factors_are_refused(device, right):
    with pytest.raises(ValueError, match="block_matmul: left"):
        MATMUL(torch.ones(4, device=device), right.to(device), "tensor0-products 1 4 4 4 0 0 1;2 2 2 0 0 0")
