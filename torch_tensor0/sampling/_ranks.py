"""Sharing a draw among the ranks of ``torch.distributed``. Every rank makes the same calls."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_tensor0.ops._graphs import steps_behind
from torch_tensor0.ops._modes import has_tangent, transforms_active
from torch_tensor0.ops._pytrees import tree_flatten, tree_unflatten
from torch_tensor0.sampling._estimates import Estimate, Moments
from torch_tensor0.sampling._stopping import Deviations

Summary = TypeVar("Summary", Moments, Deviations)


def _leaves_of(results: Sequence[Tensor]) -> list[Tensor]:
    """The leaves of the graph of ``results``.

    Their order does not depend on how many chunks a rank has, since each chunk repeats the first.
    """
    return [step.variable for step in steps_behind(results) if hasattr(step, "variable")]


class _Total(torch.autograd.Function):
    """The identity on results, whose gradient in each leaf is summed over the ranks."""

    @staticmethod
    def forward(ctx: Any, ranks: "Ranks", results: list[Tensor], *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks, ctx.results, ctx.leaves = ranks, results, leaves
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        used = [(result, grad) for result, grad in zip(ctx.results, grads, strict=True) if grad is not None]
        own = torch.autograd.grad(
            [result for result, _ in used],
            ctx.leaves,
            [grad for _, grad in used],
            retain_graph=True,
            materialize_grads=True,
        )
        return None, None, *map(ctx.ranks.total, own)


class Ranks:
    """The ranks of a mesh with one axis, as the present one sees them."""

    def __init__(self, mesh: Any, device: torch.device) -> None:
        if not isinstance(mesh, dist.device_mesh.DeviceMesh) or mesh.ndim != 1:
            raise TypeError(f"mesh must be a DeviceMesh with one axis, from init_device_mesh; got {mesh!r}.")
        if mesh.device_type != device.type:
            raise ValueError(
                f"The mesh is of {mesh.device_type} devices, but the process is on {device}. Move it."
            )
        if transforms_active():
            raise NotImplementedError(
                "A draw over a mesh cannot run under torch.func. Use backward or autograd.grad."
            )
        self.mesh = mesh
        self.device = device
        self.group = mesh.get_group()
        self.rank = mesh.get_local_rank()
        self.size = mesh.size()

    def shared(self, key: Tensor) -> Tensor:
        """Broadcast rank 0's key."""
        copy = key.clone()
        dist.broadcast(copy, group=self.group, group_src=0)
        return copy

    def share(self, m: int) -> tuple[int, int]:
        """How many of ``m`` paths this rank draws, and how many come before them, as DTensor splits."""
        most = -(-m // self.size)
        before = min(most * self.rank, m)
        return min(most, m - before), before

    def gathered(self, own: Summary, shares: list[int]) -> list[Summary]:
        """Every rank's summary of its paths. Only this rank's can be differentiated here."""
        return list(map(type(own), shares, *map(self._of_each_rank, own[1:])))

    def summed(self, own: Tensor) -> Tensor:
        """The sum of every rank's tensor. Only this rank's can be differentiated here."""
        return torch.stack(self._of_each_rank(own)).sum(0)

    def _of_each_rank(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty(own.shape, dtype=own.dtype, device=own.device) for _ in range(self.size)]
        dist.all_gather(parts, own.detach().contiguous(), self.group)
        return [*parts[: self.rank], own, *parts[self.rank + 1 :]]

    def gathered_runs(self, own: list[Moments], shares: list[int]) -> list[list[Moments]]:
        """Every rank's moments of each array of a question."""
        return [list(run) for run in zip(*[self.gathered(each, shares) for each in own], strict=True)]

    def total(self, own: Tensor) -> Tensor:
        """The sum of every rank's tensor."""
        total = own.to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total.to(own.device)

    def with_total_gradients(self, results: Sequence[Tensor]) -> list[Tensor]:
        if any(map(has_tangent, results)):
            raise NotImplementedError(
                "A draw over a mesh has no forward mode. Use backward or autograd.grad."
            )
        moving = [result for result in results if result.grad_fn is not None]
        totals = iter(_Total.apply(self, moving, *_leaves_of(moving)) if moving else ())
        return [result if result.grad_fn is None else next(totals) for result in results]

    def estimates_with_total_gradients(self, estimates: Sequence[Estimate]) -> list[Estimate]:
        """``estimates``, whose means and errors have gradients that are summed over the ranks."""
        totals = self.with_total_gradients([part for estimate in estimates for part in estimate])
        return list(map(Estimate, totals[::2], totals[1::2]))

    def distributed(self, local: Any, axis: int, m: int) -> Any:
        """Each tensor of ``local`` as this rank's shard of one with ``m`` entries on ``axis``."""
        from torch.distributed.tensor import DTensor, Shard

        tensors, structure = tree_flatten(local)
        whole = []
        for tensor in self.with_total_gradients(tensors):
            like = torch.empty((*tensor.shape[:axis], m, *tensor.shape[axis + 1 :]), device="meta")
            layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
            whole.append(DTensor.from_local(tensor.contiguous(), self.mesh, [Shard(axis)], **layout))
        return tree_unflatten(whole, structure)
