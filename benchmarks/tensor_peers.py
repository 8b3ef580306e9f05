"""The benchmark networks in symmray, and as a PyTorch loop over blocks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Work, optional
from benchmarks.tensor_work import NETWORKS, ORDERS, Case
from torch_tensor0 import tensor as t0
from torch_tensor0.stride._matmul import parse_products
from torch_tensor0.tensor._operations._contractions import _numbered_network
from torch_tensor0.tensor._planning._networks import Move


def with_symmray(case: Case, tensors: list[t0.TensorMap]) -> dict[str, Work]:
    """On NumPy, in each of its two ways to contract."""
    symmray = optional("symmray")
    if symmray is None or case.family not in ("Z2", "U1"):
        return {}

    def converted(tensor: t0.TensorMap) -> Any:
        charges = [
            {
                seen: own[0]
                for (seen, _), (own, _) in zip(
                    leg.sectors, (leg.dual() if leg.is_dual else leg).sectors, strict=True
                )
            }
            for leg in tensor.space
        ]
        indices = [
            symmray.BlockIndex({own[c]: n for c, n in leg.sectors}, dual=leg.is_dual)
            for own, leg in zip(charges, tensor.space, strict=True)
        ]
        blocks = {
            tuple(
                own[label] for own, label in zip(charges, row.uncoupled, strict=True)
            ): np.ascontiguousarray(block.numpy())
            for (row, _), block in tensor.subblocks()
        }
        return getattr(symmray, f"{case.family}Array")(indices=indices, charge=0, blocks=blocks)

    operands = [
        (converted(tensor).conj() if flag else converted(tensor), labels)
        for tensor, (_, labels, flag) in zip(tensors, NETWORKS[case.network], strict=True)
    ]
    order = ORDERS.get(case.network) or sorted({label for _, labels in operands for label in labels})

    def contracted(mode: str) -> float:
        nodes = list(operands)
        for label in order:
            if places := [place for place, (_, labels) in enumerate(nodes) if label in labels]:
                (b, right), (a, left) = nodes.pop(places[1]), nodes.pop(places[0])
                axes = [[side.index(name) for name in left if name in right] for side in (left, right)]
                labels = tuple(name for name in left + right if (name in left) != (name in right))
                nodes.append((symmray.tensordot(a, b, axes, mode=mode), labels))
        return float(nodes[0][0])

    modes = {f"symmray {mode}": partial(contracted, mode) for mode in ("fused", "blockwise")}
    assert all(math.isclose(work(), case.value, rel_tol=1e-9) for work in modes.values())
    return modes


def block_loop(case: Case, tensors: list[t0.TensorMap]) -> tuple[Work, int]:
    """Our own plan with one torch call for each record and product, and the number of those calls."""
    _, labels, flags = zip(*NETWORKS[case.network], strict=True)
    network = _numbered_network(
        tuple(t.space for t in tensors), labels, flags, ORDERS.get(case.network), None
    )

    def mover(step: Move) -> tuple[Callable[[list[Any]], None], int]:
        records, shares, seen = step.plan.layout.records, step.plan.coefficients, set()
        terms = []
        for record, share in zip(
            records, [1.0] * len(records) if shares is None else shares.tolist(), strict=True
        ):
            terms.append((*record[:5], share, record.dst_offset in seen))
            seen.add(record.dst_offset)

        def move(slots: list[Any]) -> None:
            src = slots[step.slot]
            slots[step.slot] = dst = torch.empty_like(src)
            for shape, reads, start, writes, end, share, adds in terms:
                read, written = src.as_strided(shape, reads, start), dst.as_strided(shape, writes, end)
                if adds:
                    written.add_(read, alpha=share)
                else:
                    written.copy_(read) if share == 1 else torch.mul(read, share, out=written)

        return move, len(terms)

    def multiplier(step: Any) -> tuple[Callable[[list[Any]], None], int]:
        (_, _, size), (turns_left, turns_right), products = parse_products(step.products)
        is_covered = sum(m * n for m, n, *_ in products) == size

        def multiply(slots: list[Any]) -> None:
            left, right = slots[step.left], slots[step.right]
            slots[step.left], slots[step.right] = (
                (out := (left.new_empty if is_covered else left.new_zeros)(size)),
                None,
            )
            for m, n, k, a, b, c in products:
                first = left.as_strided((m, k), (1, m) if turns_left else (k, 1), a)
                second = right.as_strided((k, n), (1, k) if turns_right else (n, 1), b)
                torch.mm(first, second, out=out.as_strided((m, n), (n, 1), c))

        return multiply, len(products)

    steps = [mover(step) if isinstance(step, Move) else multiplier(step) for step in network.steps]

    def loop() -> torch.Tensor:
        slots = [tensor.storage.data for tensor in tensors]
        for step, _ in steps:
            step(slots)
        return slots[network.slot][0]

    return loop, sum(calls for _, calls in steps)
