"""Random layouts, and the five primitives as plain index arithmetic."""

import math

import torch

from torch_tensor0.stride import Layout, Record

ARITHMETIC = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


def addresses(shape, strides, offset, device="cpu"):
    index = torch.tensor(offset, device=device)
    for size, stride in zip(shape, strides, strict=True):
        index = index[..., None] + stride * torch.arange(size, device=device)
    return index.flatten()


def sides(record, device="cpu"):
    summed = [axis % len(record.shape) for axis in record.reduce_axes]
    dst_strides = [0 if axis in summed else stride for axis, stride in enumerate(record.dst_strides)]
    return addresses(record.shape, record.src_strides, record.src_offset, device), addresses(
        record.shape, dst_strides, record.dst_offset, device
    )


def sum_by_index(src, records, dst_size, coefficients=None):
    out = src.new_zeros(*src.shape[:-1], dst_size)
    for number, record in enumerate(records):
        read, written = sides(record, src.device)
        out = out.index_add(
            -1, written, src[..., read] * (1 if coefficients is None else coefficients[..., number, None])
        )
    return out


def update_by_index(src, base, records, alpha, beta):
    alpha, beta = (value[..., None] if isinstance(value, torch.Tensor) else value for value in (alpha, beta))
    for read, written in (sides(record, src.device) for record in records):
        base = base.index_copy(-1, written, alpha * src[..., read] + beta * base[..., written])
    return base


def dot_by_index(left, right, records):
    total = left.new_zeros(left.shape[:-1])
    for read, written in (sides(record, left.device) for record in records):
        total = total + (left[..., read] * right[..., written]).sum(-1)
    return total


def row_major(shape):
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def permutation(shape, order, src_offset=0, dst_offset=0):
    """The record of `x.view(shape).permute(order).contiguous()`."""
    permuted = [shape[axis] for axis in order]
    return Record(
        permuted, [row_major(shape)[axis] for axis in order], src_offset, row_major(permuted), dst_offset
    )


def permutation_layout(shape, order):
    return Layout([permutation(shape, order)], math.prod(shape), math.prod(shape))


def whole_numbers(shape, dtype, device, bound=3):
    """Every sum of a few of these is exact in any order, so results can be compared for equality."""
    parts = torch.randint(-bound, bound + 1, (2, *shape), dtype=torch.float64)
    return (torch.complex(*parts) if dtype.is_complex else parts[0]).to(device, dtype)


def widened(tensor):
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _shape(random, volume):
    shape = [random.choice([1, 2, 2, 3, 4, 5, 8, 17, 32, 45, 130]) for _ in range(random.randint(0, 5))]
    while math.prod(shape) > volume:
        shape[shape.index(max(shape))] //= 2
    if shape and random.random() < 0.3:
        shape[0] *= volume // math.prod(shape)
    if shape and random.random() < 0.05:
        shape[-1] = 0
    return shape


def _nested_strides(random, shape, ordered=False):
    strides, step = [0] * len(shape), random.choice([1, 1, 1, 1, 2, 3])
    for axis in reversed(range(len(shape))) if ordered else random.sample(range(len(shape)), len(shape)):
        strides[axis] = step * random.choice([1, 1, 1, 1, -1])
        step = step * max(shape[axis], 1) + random.choice([0, 0, 0, 1, 4])
    return strides


def _placed(shape, strides, start):
    """The offset that puts the lowest address at `start`, and the end of the range."""
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    return start - sum(min(reach, 0) for reach in reaches), start + sum(map(abs, reaches)) + 1


def random_records(random, primitive, volume):
    """Records of up to `volume` elements that `primitive` accepts, with the two storage sizes."""
    records, src_size, dst_size = [], random.randint(0, 2), 0
    sums = primitive in ("accumulate", "reduce", "dot")
    for _ in range(random.choice([0, 1, 1, 2, 3, 6])):
        repeats = sums and records and random.random() < 0.3
        shape = list(records[-1].shape) if repeats else _shape(random, volume)
        ordered = random.random() < 0.3
        src_strides = _nested_strides(random, shape, ordered)
        for axis, size in enumerate(shape):
            if random.random() < 0.12:
                src_strides[axis] = random.choice([0, 1, -2]) if size < 6 else 0
        src_offset, src_end = _placed(shape, src_strides, random.randint(0, src_size))
        src_size = max(src_size, src_end)
        if repeats:
            records.append(records[-1]._replace(src_strides=src_strides, src_offset=src_offset))
            continue
        summed = [axis for axis in range(len(shape)) if sums and random.random() < 0.3]
        kept = [1 if axis in summed else size for axis, size in enumerate(shape)]
        dst_strides = _nested_strides(random, kept, ordered)
        start = (
            random.randint(0, dst_size)
            if sums and random.random() < 0.5
            else dst_size + random.choice([0, 0, 3])
        )
        dst_offset, dst_end = _placed(kept, dst_strides, start)
        dst_size = max(dst_size, dst_end)
        for axis in summed:
            dst_strides[axis] = random.choice([0, 1, 10**9]) if primitive == "reduce" else 0
        records.append(
            Record(
                shape,
                src_strides,
                src_offset,
                dst_strides,
                dst_offset,
                summed if primitive == "reduce" else (),
            )
        )
    if not sums:
        random.shuffle(records)
    return records, src_size, dst_size + random.choice([0, 0, 2])


def block_matrix(random, rows, columns, largest=9):
    """Uneven blocks of one matrix, each read transposed from a place of its own."""
    heights, widths = ([random.randint(1, largest) for _ in range(count)] for count in (rows, columns))
    records, size, pitch = [], 0, sum(widths)
    for row, height in enumerate(heights):
        for column, width in enumerate(widths):
            records.append(
                Record(
                    (height, width),
                    (1, height),
                    size,
                    (pitch, 1),
                    sum(heights[:row]) * pitch + sum(widths[:column]),
                )
            )
            size += height * width
    return records, size
