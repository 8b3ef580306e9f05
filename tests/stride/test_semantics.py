"""What each primitive promises about bits, types, coefficients and aliasing."""

import math
from random import Random

import numpy as np
import pytest
import torch
from support.checks import assert_same_bits
from support.layouts import ARITHMETIC, block_matrix, permutation, permutation_layout, whole_numbers, widened

from torch_tensor0 import stride
from torch_tensor0.stride import Layout, Record

NAN, INF = math.nan, math.inf
EVERY_DTYPE = [
    *ARITHMETIC,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.complex32,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e8m0fnu,
]
# Small records and large ones take different kernels.
both_sizes = pytest.mark.parametrize("size", [4, 20_000])


def identity(size, count=1):
    return Layout([Record((size,), (1,), 0, (1,), 0)] * count, size, size)


def total(size):
    return Layout([Record((size,), (1,), 0, (0,), 0, (0,))], size, 1)


def filled(value, size, device, dtype=torch.float32):
    return torch.full((size,), value, dtype=dtype, device=device)


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_copy_takes_every_dtype_and_keeps_every_bit(device, dtype):
    raw = torch.randint(2 if dtype == torch.bool else 256, (90, 70, dtype.itemsize), dtype=torch.uint8)
    if dtype != torch.bool:
        raw[0, :, -2:], raw[1], raw[1, :, -1] = 255, 0, 128  # NaN payloads, and negative zeros.
    x = raw.to(device).flatten().view(dtype)
    out = stride.copy(x, Layout([permutation((90, 70), (1, 0), dst_offset=2)], 6300, 6303))
    expected = torch.nn.functional.pad(raw.transpose(0, 1).flatten(), (2 * dtype.itemsize, dtype.itemsize))
    assert out.dtype == dtype
    assert torch.equal(out.view(torch.uint8).cpu(), expected)


@pytest.mark.parametrize("dst_size", [2, 9])
@pytest.mark.parametrize("dtype", [torch.float16, "float64", np.complex64, torch.int32], ids=str)
def test_copy_converts(device, dst_size, dtype):
    x = torch.tensor([0.1, 1.7, -2.6], device=device)
    out = stride.copy(x, Layout([Record((2,), (-1,), 2, (1,), 0)], 3, dst_size), dtype=dtype)
    assert str(out.dtype).split(".")[1] in str(dtype)
    assert_same_bits(out, torch.nn.functional.pad(x[[2, 1]], (0, dst_size - 2)).to(out.dtype))


def test_a_copy_is_fresh_even_when_nothing_moves(device):
    x = torch.ones(5, device=device)
    assert (
        stride.copy(x, identity(5)).data_ptr()
        != x.data_ptr()
        != stride.update(x, x, identity(5), 0, 1).data_ptr()
    )


VIEWS = {
    "transposed": lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "batch transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "offset": lambda x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "conjugated": lambda x: x.conj_physical().conj(),
    "negated": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_same_bits_as_their_plain_copies(device, dtype, view):
    x, y = (torch.randn(2, 3, 9600, dtype=dtype, device=device) for _ in range(2))
    c, shuffle = torch.randn(2, 3, 1, dtype=dtype, device=device), permutation_layout((8, 30, 40), (1, 0, 2))

    def results(x, y, c):
        out = [
            stride.copy(x, shuffle),
            stride.dotc(x, y, shuffle),
            stride.reduce(x, total(9600), c),
            stride.accumulate(x, shuffle, c),
        ]
        return [*out, stride.update(x, y, shuffle, c[..., 0], 3), stride.update_(x, y, shuffle, 2, c[..., 0])]

    viewed = results(*map(VIEWS[view], (x, y.clone(), c)))
    assert_same_bits(viewed, results(x, y, c))


def test_expanded_and_misaligned_storage(device):
    row = torch.randn(6, device=device)
    assert_same_bits(stride.copy(row.expand(3, 2, 6), identity(6)), row.expand(3, 2, 6))
    assert_same_bits(stride.copy(row[0].expand(6), identity(6)), row[0].expand(6))
    odd = torch.from_numpy(np.arange(13.0)[1:].view(np.complex128)).to(device)
    assert_same_bits(
        stride.update(odd, odd, identity(6), 1, 1), torch.arange(2.0, 26, 2).double().view(torch.complex128)
    )


@both_sizes
@pytest.mark.parametrize("update", [stride.update, stride.update_])
def test_update_leaves_exactly_base_elsewhere(device, size, update):
    base = torch.randint(-(2**31), 2**31, (2 * size,), dtype=torch.int32, device=device)
    base[1], base[3] = -1, -(2**31)
    out = update(
        filled(2, size, device),
        base.clone().view(torch.float32),
        Layout([Record((size,), (1,), 0, (2,), 0)], size, 2 * size),
        3,
    )
    assert (out[::2] == 6).all()
    assert torch.equal(out.view(torch.int32)[1::2], base[1::2])


def test_update_in_place_returns_base_and_counts_as_a_write(device):
    base, weight = torch.ones(3, device=device), torch.ones(3, device=device, requires_grad=True)
    loss = (weight * base).sum()
    assert stride.update_(base, base, identity(3), 2, 3) is base
    assert base.tolist() == [5, 5, 5]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("differentiated", [False, True])
def test_update_in_place_refuses_unsafe_aliasing_before_writing(device, differentiated):
    memory = torch.arange(12.0, device=device).requires_grad_(differentiated).clone()
    base, other = memory[:6], torch.ones(6, device=device)
    refused = [
        (
            lambda: stride.update_(base, base, permutation_layout((2, 3), (1, 0)), 0, 0),
            "each element maps to itself",
        ),
        (lambda: stride.update_(memory[5:11], base, identity(6)), "src overlaps base"),
        (lambda: stride.update_(memory[::2], base, identity(6)), "src overlaps base"),
        (lambda: stride.update_(other, base, identity(6), memory[5]), "alpha lies inside base"),
        (lambda: stride.update_(other, base, identity(6), 1, memory[:1]), "beta lies inside base"),
        (lambda: stride.update_(other, base.expand(2, 6), identity(6)), "elements of base may share memory"),
    ]
    for call, message in refused:
        with pytest.raises(ValueError, match=message):
            call()
    assert memory.tolist() == list(range(12))


def test_update_in_place_allows_neighbours_that_do_not_overlap(device):
    memory = torch.arange(8.0, device=device).view(2, 4)
    stride.update_(memory[:, 2:], memory[:, :2], identity(2), memory[0, 3], 1)
    assert memory.tolist() == [[6, 10, 2, 3], [22, 26, 6, 7]]


@both_sizes
@pytest.mark.parametrize("shifted", [False, True])
def test_accumulate_adds_in_record_order_from_positive_zero(device, size, shifted):
    records = [Record((size - shifted * number,), (0,), number, (1,), 0) for number in range(3)]
    layout = Layout(records, 3, size)
    for values, expected in (([1e8, 1.0, -1e8], 0.0), ([1e8, -1e8, 1.0], 1.0), ([-0.0] * 3, 0.0)):
        assert_same_bits(
            stride.accumulate(torch.tensor(values, device=device), layout)[:2], filled(expected, 2, device)
        )
    assert_same_bits(stride.accumulate(filled(-0.0, size, device), identity(size)), filled(0.0, size, device))


def test_a_zero_destination_stride_sums_in_accumulate_but_reduce_never_guesses(device):
    x, summing = torch.arange(6.0, device=device), Record((2, 3), (3, 1), 0, (1, 0), 0)
    assert stride.accumulate(x, Layout([summing], 6, 2)).tolist() == [3, 12]
    with pytest.raises(ValueError, match="Name it in reduce_axes"):
        stride.reduce(x, Layout([summing], 6, 2))
    named = Layout([summing._replace(dst_strides=(1, 10**12), reduce_axes=(1,))], 6, 2)
    assert stride.reduce(x, named).tolist() == [3, 12]
    with pytest.raises(ValueError, match="has reduce_axes"):
        stride.accumulate(x, named)


def test_empty_sums_give_positive_zero(device):
    x = filled(NAN, 3, device)
    assert_same_bits(
        stride.reduce(x, Layout([Record((3, 0), (1, 1), 0, (1, 1), 0, (1,))], 3, 3)), filled(0.0, 3, device)
    )
    for layout in (Layout([], 3, 3), Layout([Record((0,), (1,), 0, (1,), 0)], 3, 3)):
        assert_same_bits(stride.dot(x, x, layout), torch.zeros((), device=device))


def test_dot_conjugates_only_left_and_its_inputs_may_alias(device):
    z, w = torch.tensor([3 + 4j], device=device), torch.tensor([1j], device=device)
    assert (stride.dotc(z, z, identity(1)), stride.dotu(z, z, identity(1))) == (25, -7 + 24j)
    assert (stride.dot(z, w, identity(1), conjugate_left=True), stride.dot(z, w, identity(1))) == (
        4 + 3j,
        -4 + 3j,
    )


def test_sums_are_the_same_bits_on_every_run_and_thread_count(device):
    records, size = block_matrix(Random(0), 6, 6, largest=200)
    x, y = (torch.randn(2, size, device=device) for _ in range(2))
    overlapping = Layout(records + records[::2] + [Record((size - 9,), (1,), 0, (1,), 5)], size, size)
    columns = Layout([Record((size // 100, 100), (100, 1), 0, (0, 1), 0, (0,))], size, 100)

    def sums():
        return (
            stride.accumulate(x, overlapping),
            stride.dot(x, y, overlapping),
            stride.reduce(x, columns),
            stride.reduce(x, total(size)),
        )

    expected = sums()
    for threads in (1, 3, 8):
        torch.set_num_threads(threads)
        assert_same_bits(sums(), expected)


def test_a_long_fibre_is_summed_by_a_tree(device):
    size = 2**24 + 2**22
    x = filled(0.1, size, device)
    columns = Layout([Record((size // 64, 64), (64, 1), 0, (0, 1), 0, (0,))], size, 64)
    # Adding one by one in float32 would be off by over 10% here.
    for found in (
        stride.reduce(x, total(size)),
        stride.dot(x, torch.ones_like(x), identity(size)),
        64 * stride.reduce(x, columns)[0],
    ):
        assert found.item() == pytest.approx(0.1 * size, rel=1e-5)


@pytest.mark.parametrize("dtype", ARITHMETIC, ids=str)
def test_cpu_and_cuda_agree_to_rounding(cuda, dtype):
    records, size = block_matrix(Random(1), 4, 4, largest=120)
    layout, twice = Layout(records, size, size), Layout(records * 2, size, size)
    x, y = (torch.rand(3, size, dtype=dtype) for _ in range(2))

    def results(x, y):
        return (
            stride.update(x, y, layout, 0.3, 0.7),
            stride.accumulate(x, twice, 0.3),
            stride.dotc(x, y, layout),
            stride.reduce(x, total(size), 0.3),
        )

    torch.testing.assert_close(results(x.to(cuda), y.to(cuda)), results(x, y), check_device=False)


@both_sizes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_computes_in_float32(device, size, dtype):
    layout = Layout([Record((size,), (0,), number, (1,), 0) for number in range(3)], 3, size)
    assert (stride.accumulate(torch.tensor([4096, 1, -4096], dtype=dtype, device=device), layout) == 1).all()
    big = filled(60_000, size, device, dtype)
    assert torch.equal(stride.update(big, big, identity(size), 3, -2), big)
    assert stride.reduce(filled(1, 4096, device, dtype), total(4096)) == 4096


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_every_value_as_torch_does(device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    for alpha in (-1.0, 0.3, 1.5, 1000.0, 2.0**-9):
        torch.testing.assert_close(
            stride.update(x, x, identity(len(x)), alpha),
            (x.float() * alpha).to(dtype),
            rtol=0,
            atol=0,
            equal_nan=True,
        )


def test_every_form_of_coefficient(device):
    x = whole_numbers((2, 3, 4), torch.float32, device)
    members = torch.arange(6.0, device=device).view(2, 3)
    shared = [
        2,
        2.0,
        np.float64(2),
        np.int8(2),
        np.array(2.0),
        torch.tensor(2),
        torch.tensor(2.0).half(),
        torch.tensor([2.0], device=device),
    ]
    for form, scale in [
        *((form, 2) for form in shared),
        (members, members[..., None]),
        (members.T.contiguous().T.long(), members[..., None]),
    ]:
        assert torch.equal(stride.update(x, x, identity(4), form, form), 2 * scale * x)
        assert torch.equal(stride.accumulate(x, identity(4, 2), [form, None]), (scale + 1) * x)
        assert torch.equal(stride.reduce(x, identity(4, 2), form), 2 * scale * x)
    for form in (
        (1, 2),
        np.array([1.0, 2.0]),
        torch.tensor([1, 2], device=device),
        torch.tensor([[1.0, 2.0]], device=device),
    ):
        assert torch.equal(stride.accumulate(x, identity(4, 2), form), 3 * x)
    assert torch.equal(
        stride.reduce(x, identity(4, 2), torch.stack([members, members + 1], -1)),
        (2 * members[..., None] + 1) * x,
    )


@both_sizes
def test_numbers_and_integers_take_the_storage_precision_and_wider_tensors_keep_theirs(device, size):
    def scaled(x, coefficient):
        results = [
            stride.update(x, x, identity(size), coefficient),
            stride.accumulate(x, identity(size), [coefficient]),
        ]
        results += [
            stride.reduce(x, Layout([Record((size, 1), (1, 1), 0, (1, 1), 0, (1,))], size, size), coefficient)
        ]
        assert_same_bits(results[1:], results[:2])
        assert results[0].dtype == x.dtype
        return results[0]

    x = torch.randn(size, device=device)
    assert torch.equal(scaled(x, 0.1), x * torch.tensor(0.1))
    assert torch.equal(scaled(x.double(), 0.1), x.double() * 0.1)
    assert torch.equal(scaled(x, torch.tensor(2**24 + 1)), x * 2.0**24)
    assert torch.equal(scaled(x, torch.tensor(0.1, dtype=torch.float64)), (x.double() * 0.1).float())
    # Narrowed first, this coefficient would be 0.
    for dtype, value in ((torch.float32, 2.0**100), (torch.complex64, 2.0**100), (torch.bfloat16, 2.0**120)):
        assert (
            scaled(filled(value, size, device, dtype), torch.tensor(2.0**-200, dtype=torch.float64))
            == value * 2.0**-200
        ).all()


@both_sizes
@pytest.mark.parametrize("dtype", ARITHMETIC, ids=str)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_zero_skips_its_term(device, size, dtype, as_tensor):
    zero, two = (torch.tensor(value, device=device) if as_tensor else value for value in (-0.0, 2.0))
    bad, good, layout = filled(NAN, size, device, dtype), filled(3, size, device, dtype), identity(size)
    assert torch.equal(stride.update(bad, good, layout, zero, two), 2 * good)
    assert torch.equal(stride.update(good, bad, layout, two, zero), 2 * good)
    for out in (
        stride.update(bad, bad, layout, zero, zero),
        stride.accumulate(bad, layout, [zero]),
        stride.reduce(bad, total(size), [zero]),
    ):
        assert_same_bits(out, torch.zeros_like(out))
    halves = Layout([Record((size,), (1,), start, (1,), 0) for start in (0, size)], 2 * size, size)
    assert torch.equal(stride.accumulate(torch.cat([bad, good]), halves, [zero, two]), 2 * good)


@both_sizes
def test_one_skips_the_multiplication_and_a_real_coefficient_stays_real(device, size):
    x, layout = filled(complex(INF, 1), size, device, torch.complex64), identity(size)
    for coefficient in (1, 1 + 0j, 2, torch.tensor(2.0), torch.tensor(1 + 0j)):
        expected = filled(complex(INF, abs(coefficient)), size, device, torch.complex64)
        assert_same_bits(stride.update(x, x, layout, coefficient), expected)
        assert_same_bits(stride.accumulate(x, identity(size, 2), [coefficient, 0j]), expected)
        assert stride.reduce(x, total(size), coefficient).item() == complex(INF, size * abs(coefficient))
    signalling = torch.full((size,), 0x7F800123, dtype=torch.int32, device=device).view(torch.float32)
    assert_same_bits(stride.update(signalling, signalling, layout), signalling)


@both_sizes
def test_each_term_is_multiplied_before_it_is_added(device, size):
    huge = filled(2.0**127, size, device)
    assert stride.reduce(huge, total(size), 2.0**-120) == 128 * size
    assert (stride.accumulate(huge, identity(size, 2), 0.25) == 2.0**126).all()
    # A fused multiply-add would keep the rounding error of one product.
    x = torch.randn(size, device=device)
    assert not stride.update(x, x, identity(size), 0.1, -0.1).any()


def test_dtypes_promote_and_batches_broadcast(device):
    x, z = whole_numbers((2, 1, 4), torch.float32, device), whole_numbers((3, 4), torch.complex128, device)
    assert torch.equal(stride.update(x, z, identity(4), 1j, 2), 1j * x + 2 * z)
    assert torch.equal(stride.dot(x, z, identity(4)).cpu(), (widened(x) * widened(z)).sum(-1))
    assert torch.equal(stride.update_(x[0, 0], z.clone(), identity(4), 1, 1), x[0, 0] + z)


BAD_CALLS = [
    (
        lambda x: stride.update(x, x, identity(4), 1j),
        ValueError,
        r"alpha is complex, but the storage is torch\.float32",
    ),
    (lambda x: stride.accumulate(x, identity(4), [torch.tensor(0j)]), ValueError, "coefficients is complex"),
    (
        lambda x: stride.update(x, x, identity(4), 1, x[0]),
        ValueError,
        r"beta has shape \(4,\).* batch shape \(2,\)",
    ),
    (lambda x: stride.update(x, x, identity(4), "2"), TypeError, "alpha must be a number or a tensor"),
    (lambda x: stride.accumulate(x, identity(4), [1, 2]), ValueError, "2 coefficients for 1 records"),
    (lambda x: stride.accumulate(x, identity(4), [x[0]]), ValueError, r"coefficient 0 has shape \(4,\)"),
    (lambda x: stride.reduce(x, identity(4), x), ValueError, "followed by an axis for the 1 records"),
    (
        lambda x: stride.accumulate(x.long(), identity(4)),
        ValueError,
        r"src is torch\.int64, but arithmetic needs",
    ),
    (
        lambda x: stride.copy(x[0, 0], identity(4)),
        ValueError,
        r"src has shape \(\), but the layout has src_size=4",
    ),
    (
        lambda x: stride.dot(x, x[:, :3], identity(4)),
        ValueError,
        r"right has shape \(2, 3\), but the layout has dst_size=4",
    ),
    (lambda x: stride.dot(x, x.repeat(2, 1), identity(4)), ValueError, "do not broadcast"),
    (lambda x: stride.update_(x.double(), x, identity(4)), ValueError, "does not fit in base"),
    (lambda x: stride.update_(x, x[0].clone(), identity(4)), ValueError, "does not fit in base"),
    (lambda x: stride.copy(x.tolist(), identity(4)), TypeError, "src must be a tensor, got list"),
    (lambda x: stride.copy(x, identity(4).records), TypeError, "layout must be a Layout"),
    (lambda x: stride.copy(x, Layout([], 4, 2**45)), torch.OutOfMemoryError, "could not allocate"),
    (
        lambda x: stride.dot(*[x[0].expand(2**50, 4)] * 2, identity(4)),
        ValueError,
        r"more than 2\^48 elements",
    ),
    (
        lambda x: torch.ops.tensor0.dot(x, x.double(), identity(4).descriptor),
        ValueError,
        r"right is torch\.float64, but left is",
    ),
    (
        lambda x: torch.ops.tensor0.update(x, x[0], identity(4).descriptor),
        ValueError,
        r"the batch of src is \(2,\)",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[case[2] for case in BAD_CALLS])
def test_bad_calls_say_what_is_wrong(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 4, device=device))


def test_a_tensor_without_its_data_is_refused(device):
    x, hollow = torch.ones(4, device=device), torch.ones(4, device=device)
    hollow.untyped_storage().resize_(4)
    calls = [
        (stride.copy, hollow),
        (stride.dot, x, hollow),
        (stride.update, x, hollow),
        (stride.update_, x, hollow),
    ]
    for primitive, *tensors in calls:
        with pytest.raises(ValueError, match="storage holds only 4 bytes"):
            primitive(*tensors, identity(4))


def test_a_list_of_coefficients_is_not_taken_for_an_equal_one_of_another_type(device):
    halves = Layout([Record((2,), (1,), start, (1,), 0) for start in (0, 2)], 4, 2)
    x = torch.arange(4.0, device=device)
    for _ in range(2):
        with pytest.raises(ValueError, match="is complex"):
            stride.accumulate(x, halves, [5 + 0j, 7])
        assert stride.accumulate(x, halves, [5, 7]).tolist() == [14, 26]


def test_errors_in_inference_mode_are_the_usual_ones(device):
    layout = Layout([Record((2,), (1,), 0, (1,), 0)], 4, 2)
    with torch.inference_mode():
        x = torch.ones(2, 3, device=device)
        with pytest.raises(ValueError, match=r"^update: "):
            stride.update_(torch.ones(2, 4, device=device), x, layout)
        with pytest.raises(ValueError, match=r"^copy: src has shape"):
            torch.vmap(lambda row: stride.copy(row, layout))(x)
