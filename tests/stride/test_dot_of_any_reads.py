"""Dot only reads, so either side may meet an address any number of times."""

from random import Random

import pytest
import torch
from support.layouts import ARITHMETIC, dot_by_index, whole_numbers, widened

from torch_tensor0 import stride
from torch_tensor0.stride import Layout, Record, StridedView

# Windows on the right, an empty record, and windows on both sides with a reversal and a broadcast.
WINDOWS = [
    Record((2, 3), (3, 1), 0, (1, 1), 0),
    Record((0, 2, 2), (1, 1, 1), 0, (1, 1, 1), 0),
    Record((3, 2, 2), (1, 1, 0), 1, (-1, 2, 1), 2),
]
LAYOUT = Layout(WINDOWS, 6, 7)


def placed(shape, strides):
    """The offset that puts the lowest address at 0, and the size that holds the highest."""
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1


def record_and_sizes(shape, src_strides, dst_strides):
    (src_offset, src_size), (dst_offset, dst_size) = placed(shape, src_strides), placed(shape, dst_strides)
    return Record(shape, src_strides, src_offset, dst_strides, dst_offset), src_size, dst_size


def assert_matches_a_gather(records, src_size, dst_size, dtype, conjugate, device):
    layout = Layout(records, src_size, dst_size)
    pair = [whole_numbers((2, size), dtype, device) for size in (src_size, dst_size)]

    def ours(left, right):
        return stride.dot(left, right, layout, conjugate)

    def gathered(left, right):
        return dot_by_index(left.conj() if conjugate else left, right, records)

    assert torch.equal(ours(*pair).cpu(), gathered(*map(widened, pair)).to(dtype)), records
    if dtype in (torch.float64, torch.complex128):
        weights = whole_numbers((2,), dtype, device)
        found, expected = (torch.func.vjp(function, *pair)[1](weights) for function in (ours, gathered))
        assert all(map(torch.equal, found, expected)), records


def test_random_strides(device):
    for seed in range(100):
        random, parts = Random(seed), []
        for _ in range(random.randint(1, 3)):
            shape = [random.choice([1, 2, 3, 5, 9]) for _ in range(random.randint(2, 4))]
            strides = ([random.randint(-4, 4) for _ in shape] for _ in range(2))
            parts.append(record_and_sizes(shape, *strides))
        records, src_sizes, dst_sizes = zip(*parts, strict=True)
        dtype, conjugate = random.choice(ARITHMETIC), random.random() < 0.5
        assert_matches_a_gather(records, max(src_sizes), max(dst_sizes), dtype, conjugate, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize(
    "geometry",
    [
        ((300, 257), (257, 1), (1, 1)),
        ((300, 257), (1, 300), (1, -1)),
        ((300, 257), (1, 1), (3, 2)),
        ((7, 9000), (1, 7), (1, 1)),
        ((41, 37, 48), (0, 5, -1), (2, 0, 1)),
    ],
    ids=str,
)
def test_records_that_are_cut_into_tiles(device, geometry, dtype):
    record, src_size, dst_size = record_and_sizes(*geometry)
    assert_matches_a_gather([record], src_size, dst_size, dtype, True, device)


def raw_dots(left, right):
    """Conjugated, and then plain with one result for each record."""
    dot = torch.ops.tensor0.dot
    return dot(left, right, LAYOUT.descriptor, True), dot(left, right, LAYOUT.descriptor, False, True)


def gathered_dots(left, right):
    by_record = [dot_by_index(left, right, [record]) for record in WINDOWS]
    return dot_by_index(left.conj(), right, WINDOWS), torch.stack(by_record, -1)


def loss_of(dots):
    def loss(parts):
        whole, by_record = dots(*torch.complex(parts[0], parts[1]).split([6, 7]))
        return (whole * by_record[0] * by_record[2]).real

    return loss


TRANSFORMS = {
    "vmap of grad": lambda f: lambda x: torch.vmap(torch.func.grad(f))(torch.stack([x, x.flip(1)])),
    "forward": torch.func.jacfwd,
    "forward of reverse": torch.func.hessian,
    "reverse of forward": lambda f: torch.func.jacrev(torch.func.jacfwd(f)),
    "third order": lambda f: torch.func.jacrev(torch.func.jacrev(torch.func.grad(f))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_of_the_raw_operator(device, name):
    parts = torch.randn(2, 13, dtype=torch.float64, device=device)
    torch.testing.assert_close(
        *(TRANSFORMS[name](loss_of(dots))(parts) for dots in (raw_dots, gathered_dots))
    )


def test_compiled_with_its_gradient(device, fresh_compiler):
    pair = [
        torch.randn(3, size, dtype=torch.complex128, device=device, requires_grad=True) for size in (6, 7)
    ]
    compiled = torch.compile(lambda x, y: stride.dotc(x, y, LAYOUT), fullgraph=True, backend="aot_eager")
    outputs = compiled(*pair), gathered_dots(*pair)[0]
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.abs().sum(), pair)) for out in outputs))


def test_a_view_of_windows_is_read_where_it_lies(device):
    x = torch.arange(6.0, device=device)
    windows = StridedView(x, (4, 3), (1, 1))
    assert windows.dotu(windows) == x.unfold(0, 3, 1).square().sum()


@pytest.mark.parametrize("batch", [(), (0,)])
def test_the_primitives_that_write_refuse_such_a_layout(device, batch):
    x, base, ops = (
        torch.ones(*batch, 6, device=device),
        torch.zeros(*batch, 7, device=device),
        torch.ops.tensor0,
    )
    calls = [
        (ops.copy, x),
        (ops.accumulate, x),
        (ops.reduce, x),
        (ops.update, x, base),
        (ops.update_, x, base),
    ]
    for operator, *tensors in calls:
        with pytest.raises(ValueError, match=r"record 0 may write one element twice.* strides \(1, 1\)"):
            operator(*tensors, LAYOUT.descriptor)
    assert not base.any()


def test_a_gradient_that_needs_too_many_records_is_refused(device):
    right = torch.ones(25, device=device, requires_grad=True)
    layout = Layout([Record((2,) * 24, (0,) * 24, 0, (1,) * 24, 0)], 1, 25)
    total = stride.dot(right[:1].detach(), right, layout)
    assert total == 2**24
    with pytest.raises(ValueError, match="its gradient needs 8388608 records"):
        total.backward()
