"""Permuting a dense array: 128 MiB of float64 on a CPU, 1 GiB of float32 and of float64 on a GPU."""

import math
import statistics
from collections.abc import Iterator, Sequence

import torch

from benchmarks.harness import beside, duration, optional, race, table
from torch_tensor0.stride import StridedView

jax = optional("jax")
tensor0 = optional("tensor0._stride")

# Each has about 2^24 elements. Larger runs lengthen the axes in turn, longest first.
CASES = [
    ((4096, 4096), (1, 0)),
    ((4099, 4093), (1, 0)),
    ((5592405, 3), (1, 0)),
    ((256, 256, 256), (2, 1, 0)),
    ((256, 256, 256), (1, 0, 2)),
    ((255, 257, 255), (0, 2, 1)),
    ((255, 257, 255), (2, 0, 1)),
    ((64, 64, 64, 64), (3, 2, 1, 0)),
    ((64, 64, 64, 64), (0, 3, 1, 2)),
    ((63, 65, 61, 67), (2, 0, 3, 1)),
    ((1183, 3, 1575, 3), (2, 1, 0, 3)),
    ((32, 32, 32, 32, 16), (4, 2, 0, 3, 1)),
    ((27, 29, 25, 31, 27), (1, 3, 0, 4, 2)),
    ((27, 29, 25, 31, 27), (3, 1, 2, 0, 4)),
    ((16,) * 6, (5, 4, 3, 2, 1, 0)),
    ((16,) * 6, (0, 3, 1, 4, 2, 5)),
    ((15, 17, 13, 19, 15, 17), (4, 1, 5, 0, 3, 2)),
    ((16, 8, 16, 8, 16, 8, 8), (6, 0, 5, 1, 4, 2, 3)),
    ((11, 9, 13, 11, 9, 11, 13), (2, 6, 4, 0, 5, 3, 1)),
    ((8,) * 8, (7, 6, 5, 4, 3, 2, 1, 0)),
    ((8,) * 8, (1, 0, 3, 2, 5, 4, 7, 6)),
    ((7, 9, 7, 9, 7, 9, 7, 9), (5, 2, 7, 0, 3, 6, 1, 4)),
]


def enlarged(shape: Sequence[int], doublings: int) -> list[int]:
    """Odd lengths stay odd, and those of 3 stay 3."""
    grown = list(shape)
    axes = sorted((axis for axis, size in enumerate(shape) if size > 3), key=lambda axis: -shape[axis])
    for turn in range(doublings):
        axis = axes[turn % len(axes)]
        grown[axis] = 2 * grown[axis] - grown[axis] % 2
    return grown


def measure(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: str) -> dict[str, float]:
    x = torch.rand(math.prod(shape), dtype=dtype, device=device)
    view = StridedView.from_dense(x.view(shape)).permute(order)
    contenders = {
        "ours": view.materialize,
        "clone": x.clone,
        "torch": x.view(shape).permute(order).contiguous,
    }
    assert torch.equal(view.materialize(), contenders["torch"]())
    if jax is None:
        return race(contenders, device, rounds=3)
    with jax.enable_x64(True):
        dense = jax.numpy.array(jax.dlpack.from_dlpack(x.view(shape)))
        transpose = jax.jit(lambda array: array.transpose(order))
        contenders["jax"] = lambda: transpose(dense)
        if tensor0 and device == "cpu":
            flat = dense.reshape(-1)
            materialize = jax.jit(
                lambda data: tensor0.materialize(tensor0.StridedView(data, view.sizes, view.strides, 0))
            )
            contenders["tensor0"] = lambda: materialize(flat)
        return race(contenders, device, rounds=3)


def rows(dtype: torch.dtype, doublings: int, device: str, peers: list[str]) -> Iterator[list[str]]:
    results = []
    for small, order in CASES:
        shape = enlarged(small, doublings)
        results.append(times := measure(shape, order, dtype, device))
        times["best"] = min(seconds for name, seconds in times.items() if name not in ("ours", "clone"))
        yield [
            "x".join(map(str, shape)),
            "".join(map(str, order)),
            duration(times["ours"]),
            *(beside(times, peer) for peer in peers),
        ]
    for name, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
        ratios = [
            f"{summary([t[peer] / t['ours'] for t in results]):.2f}x" if peer in results[0] else "-"
            for peer in peers
        ]
        yield [f"**{name}**", "", "", *ratios]


def run(device: str) -> None:
    peers = {
        "clone": "`clone`",
        "torch": "torch",
        "jax": "JAX",
        **({"tensor0": "Tensor0"} if device == "cpu" else {}),
        "best": "Best peer",
    }
    for dtype, doublings in (
        [(torch.float64, 0)] if device == "cpu" else [(torch.float32, 4), (torch.float64, 3)]
    ):
        title = (
            f"Permuting about {dtype.itemsize << 4 + doublings} MiB of {str(dtype).removeprefix('torch.')}"
        )
        table(title, ["Shape", "Order", "Ours", *peers.values()], rows(dtype, doublings, device, list(peers)))
