"""Seeded random layouts, and each class of large record, against index arithmetic."""

import math
from random import Random

import pytest
import torch
from support.checks import assert_same_bits, run_python
from support.layouts import (
    ARITHMETIC,
    block_matrix,
    dot_by_index,
    permutation,
    permutation_layout,
    random_records,
    row_major,
    sum_by_index,
    update_by_index,
    whole_numbers,
    widened,
)

from torch_tensor0 import stride
from torch_tensor0.ops._library import native
from torch_tensor0.stride import Layout, Record

PRIMITIVES = ["copy", "update", "update_", "accumulate", "reduce", "dot"]
BATCHES = [(), (), (1,), (3,), (2, 3), (0,)]


def problem(primitive, records, src_size, dst_size, batch, dtype, device, per_member=True):
    """Our function, the same by indexing, and their arguments."""
    layout = Layout(records, src_size, dst_size)
    src, dst = (whole_numbers((*batch, size), dtype, device) for size in (src_size, dst_size))
    members = batch if per_member else ()
    if primitive == "copy":
        return lambda x: stride.copy(x, layout), lambda x: sum_by_index(x, records, dst_size), [src]
    if primitive == "dot":
        return (
            lambda x, y: stride.dotc(x, y, layout),
            lambda x, y: dot_by_index(x.conj(), y, records),
            [src, dst],
        )
    if primitive in ("accumulate", "reduce"):
        arguments = [src, whole_numbers((*members, len(records)), dtype, device, 2)]
        return (
            lambda x, c: getattr(stride, primitive)(x, layout, c),
            lambda x, c: sum_by_index(x, records, dst_size, c),
            arguments,
        )
    return (
        lambda x, y, a, b: getattr(stride, primitive)(x, y.clone(), layout, a, b),
        lambda x, y, a, b: update_by_index(x, y, records, a, b),
        [src, dst, *(whole_numbers(members, dtype, device, 2) for _ in range(2))],
    )


def assert_matches(ours, reference, arguments, context=None):
    expected = reference(*map(widened, arguments)).to(arguments[0].dtype)
    assert torch.equal(ours(*arguments).cpu(), expected), context


def random_problem(seed, primitive, volume, dtypes, device):
    random = Random(seed)
    batch = random.choice(BATCHES if volume > 100 else [*BATCHES, (70,)])
    return problem(
        primitive,
        *random_records(random, primitive, volume),
        batch,
        random.choice(dtypes),
        device,
        random.random() < 0.5,
    )


@pytest.mark.parametrize(("volume", "cases"), [(12, 150), (700, 100), (60_000, 50)])
@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_values_of_random_layouts(device, primitive, volume, cases):
    for seed in range(cases):
        assert_matches(*random_problem(seed, primitive, volume, ARITHMETIC, device), seed)


@pytest.mark.parametrize(("volume", "cases"), [(40, 80), (20_000, 12)])
@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_derivatives_of_random_layouts(device, primitive, volume, cases):
    for seed in range(cases):
        ours, reference, arguments = random_problem(
            seed, primitive, volume, [torch.float64, torch.complex128], device
        )
        tangents = [whole_numbers(argument.shape, argument.dtype, device) for argument in arguments]
        found = []
        for function, place in ((ours, device), (reference, "cpu")):
            primals, directions = (
                tuple(tensor.to(place) for tensor in tensors) for tensors in (arguments, tangents)
            )
            out, pull_back = torch.func.vjp(function, *primals)
            found.append([*pull_back(out + 1), torch.func.jvp(function, primals, directions)[1]])
        torch.testing.assert_close(*found, check_device=False, rtol=1e-13, atol=0, msg=f"seed {seed}")


PERMUTATIONS = [
    ((70_001,), (0,)),
    ((256, 512), (1, 0)),
    ((333, 257), (1, 0)),
    ((3, 40_000), (1, 0)),
    ((40_000, 3), (1, 0)),
    ((37, 41, 48), (1, 0, 2)),
    ((65, 3, 67, 5), (2, 3, 0, 1)),
    ((5, 7, 3, 11, 2, 9, 4), (6, 2, 0, 5, 1, 4, 3)),
    ((2,) * 17, tuple(reversed(range(17)))),
]


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.float32, torch.float64, torch.complex128], ids=str
)
def test_permutations_of_each_item_size(device, dtype):
    for shape, order in PERMUTATIONS:
        x = torch.randint(256, (2, math.prod(shape) * dtype.itemsize), dtype=torch.uint8).view(dtype)
        expected = x.view(2, *shape).permute(0, *(axis + 1 for axis in order)).reshape(2, -1)
        assert_same_bits(stride.copy(x.to(device), permutation_layout(shape, order)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("primitive", ["update", "accumulate", "dot"])
def test_arithmetic_on_large_permutations(device, primitive, dtype):
    for shape, order in PERMUTATIONS:
        size = math.prod(shape)
        assert_matches(*problem(primitive, [permutation(shape, order)], size, size, (), dtype, device), shape)


FIBRES = [
    ((600_000,), (0,)),
    ((3, 70_001), (1,)),
    ((70_001, 3), (0,)),
    ((70_001, 3), (1,)),
    ((2100, 100), (1,)),
    ((4100, 70), (0,)),
    ((130, 5000), (0,)),
    ((33, 17, 45, 9), (0, 2)),
    ((33, 17, 45, 40), (1, 3)),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64], ids=str)
def test_short_and_long_fibres(device, dtype):
    for shape, summed in FIBRES:
        kept = [1 if axis in summed else size for axis, size in enumerate(shape)]
        record = Record(shape, row_major(shape), 1, row_major(kept[::-1])[::-1], 0, summed)
        assert_matches(
            *problem("reduce", [record], math.prod(shape) + 1, math.prod(kept), (2,), dtype, device), shape
        )


@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_thousands_of_uneven_records(device, primitive):
    records, size = block_matrix(Random(0), 50, 45)
    if primitive in ("accumulate", "reduce"):
        records += records[::3]
    assert_matches(*problem(primitive, records, size, size, (), torch.float32, device))


def test_a_thousand_records_that_overlap_in_part(device):
    records = [Record((2, 150), (150, 1), shift % 7, (400, 2), shift) for shift in range(1000)]
    assert_matches(*problem("accumulate", records, 310, 1700, (2,), torch.float32, device))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_long_chain_of_overlaps_in_any_order(device, batch):
    records = [Record((4, 5), (1, 4), link % 11, (5, 1), 3 + 10 * link) for link in range(3000)]
    records += [Record((7, 3), (3, 1), 0, (4001, 1), 5), Record((30,), (1,), 0, (50,), 30_000)]
    Random(0).shuffle(records)
    assert_matches(*problem("accumulate", records, 30, 31_500, batch, torch.float32, device))


def test_28_axes_of_length_two_reversed(device):
    size, chunk = 2**28, 2**24
    x = torch.empty(size, dtype=torch.int64, device=device)
    torch.arange(size, out=x)
    out = stride.copy(
        x.view(torch.complex64), permutation_layout((2,) * 28, tuple(reversed(range(28))))
    ).view(torch.int64)
    del x
    halves = torch.tensor([int(f"{value:014b}"[::-1], 2) for value in range(2**14)], device=device)
    for part, high in zip(out.split(chunk), halves.split(chunk >> 14), strict=True):
        assert torch.equal(part.view(-1, 2**14), high[:, None] + (halves << 14))


def test_storage_past_two_to_the_31(cuda):
    rows, columns = 2**16 + 3, 2**16 + 1  # Past 2^32 too.
    x = torch.randint(100, (rows * columns,), dtype=torch.uint8, device=cuda)
    assert torch.equal(
        stride.copy(x, permutation_layout((rows, columns), (1, 0))).view(columns, rows),
        x.view(rows, columns).T,
    )
    del x
    size = 2**31 + 4099
    x = torch.zeros(size, dtype=torch.float16, device=cuda)
    x[-4000:], x[:4000] = 0.25, 0.5
    whole = Layout([Record((size,), (1,), 0, (1,), 0)], size, size)
    assert stride.dot(x, x, whole) == 1250
    assert stride.reduce(x, Layout([Record((size,), (1,), 0, (0,), 0, (0,))], size, 1)) == 3000
    ends = Layout([Record((2, 4000), (4000 - size, 1), size - 4000, (size - 4000, 1), 0)] * 2, size, size)
    swapped = stride.accumulate(x, ends)
    assert (swapped[0], swapped[-1], swapped.count_nonzero()) == (0.5, 1.0, 8000)
    stride.update_(swapped, x, whole, 2, 1)
    assert (x[0], x[-1], x.count_nonzero()) == (1.5, 2.25, 8000)


def check_every_kernel():
    for primitive in PRIMITIVES:
        for seed in range(25):
            assert_matches(*random_problem(seed, primitive, 9000, ARITHMETIC, "cpu"), seed)
    for dtype in (torch.uint8, torch.int16, torch.float32, torch.float64, torch.complex128):
        test_permutations_of_each_item_size("cpu", dtype)


@pytest.mark.parametrize("isa", native.available_cpu_isas())
def test_each_instruction_set(isa):
    code = "from stride.test_against_indexing import *; check_every_kernel(); print(native.cpu_isa())"
    assert run_python(code, TENSOR0_CPU_ISA=isa).strip() == isa
