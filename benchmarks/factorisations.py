"""Factorisations of a map with nine blocks, beside torch's own in turn."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import beside, duration, race, table
from torch_tensor0 import tensor as t0

# The sides of the blocks as shares of the largest, much as in a spin chain.
SHARES = 1, 0.85, 0.85, 0.5, 0.5, 0.2, 0.2, 0.05, 0.05
LARGEST = {"cpu": (12, 60, 320), "cuda": (60, 320, 1200)}


def block_of(side: int, device: str) -> Tensor:
    """Its singular values fall evenly over eight decades."""
    u, v = torch.linalg.qr(torch.randn(2, side, side, dtype=torch.float64, device=device))[0]
    return (u * torch.logspace(0, -8, side, dtype=torch.float64, device=device)) @ v


def truncated_in_turn(blocks: list[Tensor], bond: int) -> Tensor:
    """It only finds the values that stay, and is spared cutting the factors."""
    values = [torch.linalg.svd(block, full_matrices=False)[1] for block in blocks]
    return torch.cat(values).cpu().topk(bond).values


def map_of(largest: int, device: str) -> tuple[list[Tensor], t0.TensorMap]:
    """Nine blocks, and the map that they make."""
    blocks = [block_of(max(round(share * largest), 1), device) for share in SHARES]
    leg = t0.space(t0.U1Irrep, {label: len(block) for label, block in enumerate(blocks)})
    return blocks, t0.from_blocks(t0.hom(leg, leg), dict(enumerate(blocks)))


def rows(device: str) -> Iterator[list[str]]:
    torch.manual_seed(0)
    for largest in LARGEST[device]:
        blocks, a = map_of(largest, device)
        bond = t0.dim(a.domain)
        half, tenth = (partial(t0.svd_trunc, a, trunc=t0.truncrank(bond // k)) for k in (2, 10))
        in_turn = partial(truncated_in_turn, blocks, bond // 2)
        torch.testing.assert_close(half()[1].storage.data.cpu().sort(descending=True).values, in_turn())
        pairs = [
            (half, in_turn),
            (partial(t0.qr_compact, a), lambda blocks=blocks: list(map(torch.linalg.qr, blocks))),
            (partial(t0.eigh_full, a), lambda blocks=blocks: list(map(torch.linalg.eigh, blocks))),
            (partial(tenth, alg="randomized"), tenth),
        ]
        races = [race({"ours": ours, "peer": peer}, device, rounds=3) for ours, peer in pairs]
        yield [
            str(largest),
            *[cell for times in races for cell in (duration(times["ours"]), beside(times, "peer"))],
        ]


def run(device: str) -> None:
    header = ["Largest block", "SVD that keeps half", "In turn", "QR", "In turn", "`eigh`", "In turn"]
    table(
        "Factorisations, float64",
        [*header, "Randomised SVD that keeps a tenth", "Our full one"],
        rows(device),
    )
