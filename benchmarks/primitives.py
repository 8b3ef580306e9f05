"""Dot, Reduce and Update on large storage; thousands of small records; the cost of a tiny call."""

import random
from collections.abc import Iterator

import torch

from benchmarks.harness import beside, duration, race, table
from torch_tensor0 import stride
from torch_tensor0.stride import Layout, Record


def large_rows(device: str) -> Iterator[list[str]]:
    side, dtype = (16384, torch.float32) if device == "cuda" else (4096, torch.float64)
    size = side * side
    x, y = (torch.rand(size, dtype=dtype, device=device) for _ in range(2))
    straight, crossed = (
        Layout([Record((side, side), strides, 0, (side, 1), 0)], size, size)
        for strides in ((side, 1), (1, side))
    )

    def summing(rows: int, axes: tuple[int, ...]) -> tuple[object, object]:
        shape = (rows, size // rows)
        kept = [length for axis, length in enumerate(shape) if axis not in axes] or [1]
        layout = Layout([Record(shape, (shape[1], 1), 0, (1, 1), 0, axes)], size, kept[0])
        return lambda: stride.reduce(x, layout), lambda: x.view(shape).sum(axes)

    cases = {
        "Dot": (lambda: stride.dot(x, y, straight), lambda: torch.dot(x, y)),
        "Dot, `left` transposed": (lambda: stride.dot(x, y, crossed), lambda: torch.dot(x, y)),
        "Reduce everything": summing(side, (0, 1)),
        "Reduce each row": summing(side, (1,)),
        "Reduce each column": summing(side, (0,)),
        "Reduce rows of 8": summing(size // 8, (1,)),
        "Reduce columns of 8": summing(8, (0,)),
        "Update": (lambda: stride.update(x, y, straight, 0.5, 1), lambda: torch.add(y, x, alpha=0.5)),
        "Update, `src` transposed": (
            lambda: stride.update(x, y, crossed, 0.5, 1),
            lambda: torch.add(y, x, alpha=0.5),
        ),
        "Update in place": (lambda: stride.update_(x, y, straight, 0.5, 1), lambda: y.add_(x, alpha=0.5)),
        "Update in place, `src` transposed": (
            lambda: stride.update_(x, y, crossed, 0.5, 1),
            lambda: y.add_(x, alpha=0.5),
        ),
    }
    for name, (ours, theirs) in cases.items():
        times = race({"ours": ours, "torch": theirs}, device, rounds=7)
        yield [name, duration(times["ours"]), beside(times, "torch")]


def small_blocks(longest: int) -> tuple[list[Record], int]:
    """2,000 blocks of rank 3, each permuted at random."""
    generator, records, size = random.Random(0), [], 0
    for _ in range(2000):
        a, b, c = shape = [generator.randint(1, longest) for _ in range(3)]
        order = generator.sample(range(3), 3)
        permuted = [shape[axis] for axis in order]
        records.append(
            Record(
                permuted,
                [(b * c, c, 1)[axis] for axis in order],
                size,
                (permuted[1] * permuted[2], permuted[2], 1),
                size,
            )
        )
        size += a * b * c
    return records, size


def small_row(longest: int, device: str) -> list[str]:
    records, size = small_blocks(longest)
    layout, x = Layout(records, size, size), torch.rand(size, dtype=torch.float64, device=device)
    index = stride.copy(torch.arange(size, dtype=torch.int32, device=device), layout)

    def loop() -> torch.Tensor:
        out = torch.empty_like(x)
        for shape, src_strides, src_offset, dst_strides, dst_offset, _ in records:
            out.as_strided(shape, dst_strides, dst_offset).copy_(x.as_strided(shape, src_strides, src_offset))
        return out

    assert torch.equal(stride.copy(x, layout), loop())
    long_index = index.long()
    gathers = {
        "select": lambda: x.index_select(0, index),
        "index": lambda: x[index],
        "gather": lambda: x.gather(0, long_index),
    }
    times = race({"ours": lambda: stride.copy(x, layout), **gathers}, device) | race({"loop": loop}, device)
    times["best"] = min(times[name] for name in gathers)
    return [f"1 to {longest}", size, duration(times["ours"]), beside(times, "loop"), beside(times, "best")]


def tiny_rows(device: str) -> Iterator[list[str]]:
    x, y = torch.rand(6, device=device), torch.rand(6, device=device)
    layout = Layout([Record((2, 3), (3, 1), 0, (1, 2), 0)], 6, 6)
    calls = {
        "copy": lambda: stride.copy(x, layout),
        "update": lambda: stride.update(x, y, layout, 2, 1),
        "update_": lambda: stride.update_(x, y, layout, 2, 0),
        "accumulate": lambda: stride.accumulate(x, layout),
        "reduce": lambda: stride.reduce(x, layout),
        "dot": lambda: stride.dot(x, y, layout),
    }
    times = race({"add": lambda: torch.add(x, y), **calls}, device, rounds=15)
    yield ["`torch.add`", duration(times["add"]), "1.0"]
    for name in calls:
        yield [f"`{name}`", duration(times[name]), f"{times[name] / times['add']:.1f}"]


def run(device: str) -> None:
    size = "1 GiB of float32" if device == "cuda" else "128 MiB of float64"
    table(f"Arithmetic on {size}", ["Work", "Ours", "torch, all contiguous"], large_rows(device))
    header = ["Lengths", "Elements", "Ours", "Loop of torch calls", "Precomputed gather index"]
    table(
        "Copying 2,000 uneven records of float64",
        header,
        (small_row(longest, device) for longest in (4, 12, 24)),
    )
    table("A tiny call", ["Call", "Time", "In `torch.add`s"], tiny_rows(device))
