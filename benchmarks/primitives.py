"""Dot, Reduce, Accumulate and Update on large storage; thousands of small records; the cost of a tiny call.

Each result is checked before it is timed. Arithmetic is on small whole numbers of both signs, so that sums
are exact in any order and can be compared for equality.
"""

import random
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import Work, beside, duration, race, table
from torch_tensor0 import stride
from torch_tensor0.stride import Layout, Record


class Case(NamedTuple):
    name: str
    ours: Work
    contiguous: Work  # Torch, on as many elements with nothing transposed.
    expected: Tensor


def whole_numbers(size: int, dtype: torch.dtype, device: str) -> Tensor:
    return torch.randint(-3, 4, (size,), dtype=dtype, device=device)


def check(name: str, found: Tensor, expected: Tensor) -> None:
    if not torch.equal(found.flatten(), expected.flatten()):
        raise AssertionError(f"The result of {name} is wrong.")


def readings(x: Tensor, columns: int, name: str) -> Iterator[tuple[str, Record, Tensor]]:
    """Straight and then transposed: an ending for a row's name, a record, and the elements that it reads."""
    shape = (len(x) // columns, columns)
    for ending, strides in (("", (columns, 1)), (f", {name} transposed", (1, shape[0]))):
        yield ending, Record(shape, strides, 0, (columns, 1), 0), x.as_strided(shape, strides).flatten()


def dot_cases(name: str, x: Tensor, y: Tensor, side: int) -> Iterator[Case]:
    ours, theirs = (stride.dotc, torch.vdot) if x.is_complex() else (stride.dot, torch.dot)
    for ending, record, read in readings(x, side, "`left`"):
        layout = Layout([record], len(x), len(y))
        yield Case(name + ending, partial(ours, x, y, layout), partial(theirs, x, y), theirs(read, y))


def reduce_cases(x: Tensor, side: int) -> Iterator[Case]:
    for ending, rows, axes in (
        ("everything", side, (0, 1)),
        ("each row", side, (1,)),
        ("each column", side, (0,)),
        ("rows of 8", len(x) // 8, (1,)),
        ("columns of 8", 8, (0,)),
    ):
        matrix = x.view(rows, -1)
        expected = matrix.sum(axes)
        layout = Layout([Record(matrix.shape, matrix.stride(), 0, (1, 1), 0, axes)], len(x), expected.numel())
        yield Case(f"Reduce {ending}", partial(stride.reduce, x, layout), partial(matrix.sum, axes), expected)


def accumulate_cases(x: Tensor, side: int) -> Iterator[Case]:
    """The two halves of ``x`` are added into one destination."""
    first, second = x.chunk(2)
    half = len(first)
    for ending, record, read in readings(second, side, "one"):
        layout = Layout([Record((half,), (1,), 0, (1,), 0), record._replace(src_offset=half)], len(x), half)
        yield Case(
            f"Accumulate two records{ending}",
            partial(stride.accumulate, x, layout, [1, 0.5]),
            partial(torch.add, first, second, alpha=0.5),
            torch.add(first, read, alpha=0.5),
        )


def update_cases(x: Tensor, y: Tensor, side: int) -> Iterator[Case]:
    """Each expected value is made just before its check, since the rows in place keep changing ``y``."""
    for name, ours, theirs in (
        ("Update", stride.update, Tensor.add),
        ("Update in place", stride.update_, Tensor.add_),
    ):
        for ending, record, read in readings(x, side, "`src`"):
            yield Case(
                name + ending,
                partial(ours, x, y, Layout([record], len(x), len(y)), 0.5, 1),
                partial(theirs, y, x, alpha=0.5),
                torch.add(y, read, alpha=0.5),
            )


def large_rows(side: int, dtype: torch.dtype, device: str) -> Iterator[list[str]]:
    x, y = (whole_numbers(side * side, dtype, device) for _ in range(2))
    complex_x, complex_y = x.view(dtype.to_complex()), y.view(dtype.to_complex())
    for case in chain(
        dot_cases("Dot", x, y, side),
        dot_cases("Dot, complex and conjugated", complex_x, complex_y, side),
        reduce_cases(x, side),
        accumulate_cases(x, side),
        update_cases(x, y, side),
    ):
        check(case.name, case.ours(), case.expected)
        times = race({"ours": case.ours, "torch": case.contiguous}, device, rounds=7)
        yield [case.name, duration(times["ours"]), beside(times, "torch")]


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

    long_index = index.long()
    gathers = {
        "select": lambda: x.index_select(0, index),
        "index": lambda: x[index],
        "gather": lambda: x.gather(0, long_index),
    }
    copies = {"ours": lambda: stride.copy(x, layout), **gathers}
    for name, work in copies.items():
        check(f"copying small records by {name!r}", work(), loop())
    times = race(copies, device) | race({"loop": loop}, device)
    times["best"] = min(times[name] for name in gathers)
    return [f"1 to {longest}", size, duration(times["ours"]), beside(times, "loop"), beside(times, "best")]


def tiny_rows(device: str) -> Iterator[list[str]]:
    x, y = (whole_numbers(6, torch.float32, device) for _ in range(2))
    layout = Layout([Record((2, 3), (3, 1), 0, (1, 2), 0)], 6, 6)
    read, base = x.view(2, 3).T.flatten(), y.clone()
    cases = {
        "copy": (lambda: stride.copy(x, layout), read),
        "update": (lambda: stride.update(x, y, layout, 2, 1), 2 * read + y),
        "update_": (lambda: stride.update_(x, base, layout, 2, 0), 2 * read),
        "accumulate": (lambda: stride.accumulate(x, layout), read),
        "reduce": (lambda: stride.reduce(x, layout), read),
        "dot": (lambda: stride.dot(x, y, layout), read @ y),
    }
    for name, (work, expected) in cases.items():
        check(f"a tiny {name}", work(), expected)
    calls = {name: work for name, (work, _) in cases.items()}
    times = race({"add": lambda: torch.add(x, y), **calls}, device, rounds=15)
    yield ["`torch.add`", duration(times["add"]), "1.0"]
    for name in calls:
        yield [f"`{name}`", duration(times[name]), f"{times[name] / times['add']:.1f}"]


def run(device: str) -> None:
    size = "1 GiB of float32" if device == "cuda" else "128 MiB of float64"
    side, dtype = (16384, torch.float32) if device == "cuda" else (4096, torch.float64)
    table(f"Arithmetic on {size}", ["Work", "Ours", "torch, all contiguous"], large_rows(side, dtype, device))
    header = ["Lengths", "Elements", "Ours", "Loop of torch calls", "Precomputed gather index"]
    table(
        "Copying 2,000 uneven records of float64",
        header,
        (small_row(longest, device) for longest in (4, 12, 24)),
    )
    table("A tiny call", ["Call", "Time", "In `torch.add`s"], tiny_rows(device))
