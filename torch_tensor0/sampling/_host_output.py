"""Draws more paths than a device holds, into tensors on the host."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.ops._modes import is_differentiated
from torch_tensor0.ops._pytrees import tree_flatten, tree_leaves, tree_unflatten
from torch_tensor0.sampling._chunks import Chunks


def _checked(out: Any, sample: Any, axis: int, m: int) -> list[Tensor]:
    targets, parts = tree_leaves(out), tree_leaves(sample)
    wanted = [((*part.shape[:axis], m, *part.shape[axis + 1 :]), part.dtype) for part in parts]
    given = [
        (tuple(target.shape), target.dtype) if isinstance(target, Tensor) else target for target in targets
    ]
    if given != wanted or not all(target.is_cpu for target in targets):
        raise ValueError(f"out must be tensors on the host with the shapes and dtypes {wanted}, got {given}.")
    if is_differentiated(parts + targets):
        raise ValueError("out cannot carry gradients. Call this under torch.no_grad(), or use expectation.")
    return targets


class _Courier:
    """Copies chunks through two sets of pinned buffers, on a CUDA stream of its own.

    While the device computes one chunk, that stream copies the one before, and the host unpacks the one
    before that. A target that is pinned and contiguous takes its copy directly.
    """

    def __init__(self, device: torch.device) -> None:
        self.computing, self.copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        self.buffers: dict[tuple[int, int], Tensor] = {}
        self.under_way: list[tuple[Any, list[Tensor], list[tuple[Tensor, Tensor]]]] = []
        self.sent = 0

    def send(self, parts: list[Tensor], targets: list[Tensor]) -> None:
        self.copying.wait_stream(self.computing)
        staged = []
        with torch.cuda.stream(self.copying):
            for number, (part, target) in enumerate(zip(parts, targets, strict=True)):
                if target.is_pinned() and target.is_contiguous():
                    target.copy_(part, non_blocking=True)
                    continue
                if (slot := (self.sent % 2, number)) not in self.buffers:
                    self.buffers[slot] = torch.empty(
                        part.numel(), dtype=part.dtype, device="cpu", pin_memory=True
                    )
                buffer = self.buffers[slot][: part.numel()].view(part.shape)
                staged.append((target, buffer.copy_(part, non_blocking=True)))
        # Holding the parts keeps the allocator from handing out their memory before they are copied.
        self.under_way.append((self.copying.record_event(), parts, staged))
        self.sent += 1
        self.unpack(keep=1)

    def unpack(self, keep: int) -> None:
        while len(self.under_way) > keep:
            copied, _, staged = self.under_way[0]
            copied.synchronize()
            del self.under_way[0]
            for target, buffer in staged:
                target.copy_(buffer)


def draw_into(out: Any, chunks: Chunks, whole: Draw) -> Any:
    """Fill ``out`` with the paths of ``whole``, a chunk at a time, and give it as the model's named tuple."""
    (empty,) = chunks.draw(0, whole.first_path)
    targets = _checked(out, empty, chunks.axis, whole.m)
    courier = _Courier(whole.key.device) if whole.key.is_cuda else None
    try:
        for done in range(0, whole.m, chunks.size):
            count = min(chunks.size, whole.m - done)
            parts = tree_leaves(chunks.draw(count, whole.first_path + done))
            places = [target.narrow(chunks.axis, done, count) for target in targets]
            if courier:
                courier.send(parts, places)
            else:
                for place, part in zip(places, parts, strict=True):
                    place.copy_(part)
            del parts
    finally:
        if courier:
            courier.unpack(keep=0)
    return tree_unflatten(targets, tree_flatten(empty)[1])
