"""A price and its first derivatives from one run of a kernel, replicate by replicate."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._one_pass import is_moving, with_gradient, with_jacobian
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.sampling._calls import chunk_room
from torch_tensor0.sampling._chain import Chain
from torch_tensor0.sampling._estimates import TORCH
from torch_tensor0.sampling._fused import Fused, Launch
from torch_tensor0.sampling._jacobians import jacobians
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._replicates import replicates_for
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._slices import SlicedDraw, steady_slice
from torch_tensor0.sampling._sums import Dealing, Report, unit_of

# A replicate with more derivatives than this costs enough to make do with the fewest replicates.
_MANY_DERIVATIVES = 1 << 12


class ByReplicate(NamedTuple):
    """Means in float64, with the replicates on a last axis. Any batch is flattened to a first axis."""

    counts: list[int]
    means: Tensor  # Of the entries of the question.
    squares: Tensor
    # For each tensor: (members, objectives, entries, replicates), with one member unless it is a Jacobian.
    # None if no derivative reaches it.
    slopes: list[Tensor | None]


class OneRun:
    """The run for the derivatives of ``fused`` in the tensors ``wrt``, over the paths of ``whole``.

    An *objective* is what has a gradient of its own: each payoff's sum, or in a Jacobian each entry. With
    discrete draws their likelihood ratio is one more, and comes first.
    """

    def __init__(
        self, sampler: Sampler, fused: Fused, whole: Draw, wrt: Sequence[Tensor], is_jacobian: bool
    ) -> None:
        self._sampler, self._fused, self._wrt, self._is_jacobian = sampler, fused, wrt, is_jacobian
        self._unit, self._members = unit_of(sampler), sampler.batch.numel()
        self._has_streams = sampler.has_streams(whole)
        share, self._longest = chunk_room(sampler, whole, sampler.scratch())
        budget = share if self._has_streams else whole.budget
        self._whole = whole._replace(is_scored=sampler.definition.can_be_scored(), budget=budget)
        self._sample = fused.launch(sampler, self._whole._replace(m=self._unit), is_summed=True)
        self._chain = Chain(self._sample.operands, wrt)
        self._ratios = int(self._whole.is_scored)
        self._payoffs = tuple(fused.sizes[: fused.question.payoff_count])
        self._lengths = (1,) * sum(self._payoffs) if is_jacobian else self._payoffs
        ports, operands = self._sample.ports, self._sample.operands
        self._moves_streams = any([ports[index].is_per_path for index in self._chain.moving])
        self._entries = [
            operands[index].numel() // (self._members if self._is_batched(index) else 1)
            for index in self._chain.moving
        ]

    @property
    def is_possible(self) -> bool:
        """A stream's gradient is one for each path, and PyTorch would add those up over all replicates."""
        return bool(self._chain.moving and sum(self._payoffs)) and (
            self._is_jacobian or not self._moves_streams
        )

    def __call__(self, ranks: Ranks | None, report: Report) -> ByReplicate:
        texts = self._texts()
        dealing = self._dealing(ranks)
        replicates, rows = dealing.replicates, self._ratios + sum(self._fused.sizes)

        def sums_of(part: Draw) -> list[Tensor]:
            launch = self._launch_for(part)
            if texts:
                return [self._from_kernels(launch, texts, replicates).mT]
            return [self._by_columns(launch, replicates).mT]

        (table,) = dealing.means(sums_of, report)
        means, squares = table.narrow(1, 0, rows), table.narrow(1, rows, rows)
        slopes = table.narrow(1, 2 * rows, table.shape[1] - 2 * rows)
        entries = sum(self._entries) if texts else sum(map(Tensor.numel, self._wrt))
        if len(texts) == 1:
            slopes = slopes.unflatten(1, (entries, -1)).transpose(1, 2)
        else:
            slopes = slopes.unflatten(1, (-1, entries))
        if self._ratios:
            means, squares = means[:, 1:], squares[:, 1:]
        if slopes.shape[1] > len(self._lengths):
            slopes = slopes[:, 1:] - self._baselines(means, dealing.counts).unsqueeze(2) * slopes[:, :1]
        if texts:
            return ByReplicate(dealing.counts, means, squares, self._in_wrt(slopes))
        parts = slopes.split([tensor.numel() for tensor in self._wrt], 2)
        found = [part if is_reached else None for part, is_reached in zip(parts, self._reached, strict=True)]
        return ByReplicate(dealing.counts, means, squares, found)

    def _is_batched(self, index: int) -> bool:
        return self._sample.operands[index].dim() > self._sample.ports[index].rank

    def _texts(self) -> list[str]:
        """One program for all objectives if there is one, or else one for each. None means by columns."""
        text, moving = self._sample.in_its_form().text, self._chain.moving
        if self._moves_streams:
            return []
        lengths = (1,) * self._ratios + self._lengths
        objectives = list(zip(accumulate(lengths, initial=0), lengths, strict=False))
        if self._ratios and not is_moving(text, moving, 0):
            del objectives[0]
        if len(objectives) > 1:
            runs = (1,) * self._ratios + self._payoffs
            if together := with_jacobian(text, moving, runs, self._is_jacobian):
                return [together]
        if self._is_jacobian and len(objectives) > 1 + sum(map(Tensor.numel, self._wrt)):
            return []
        return [with_gradient(text, moving, first, length) for first, length in objectives]

    def _dealing(self, ranks: Ranks | None) -> Dealing:
        whole, (text, operands, draw, n, at) = self._whole, self._sample
        replicates = replicates_for(self._sampler.definition.variant.sampler, whole.m)
        derivatives = sum(self._entries) * len(self._lengths) * self._members
        if self._chain.indirect_entries > REPLICATES or derivatives > _MANY_DERIVATIVES:
            replicates = min(replicates, REPLICATES)
        draw = draw._replace(m=whole.m // self._unit)
        longest = steady_slice(text, draw, self._members, at)
        if longest is None:
            longest = SlicedDraw(*draw).paths_in_a_slice(
                text, operands, n, at, may_count=not self._has_streams
            )
        longest *= self._unit
        return Dealing(
            whole,
            self._unit,
            replicates,
            min(longest, self._longest) if self._has_streams else longest,
            ranks,
        )

    def _launch_for(self, part: Draw) -> Launch:
        if self._has_streams:
            return self._fused.launch(self._sampler, part, is_summed=True).in_its_form()
        return self._sample.for_part(part, self._unit).in_its_form()

    def _from_kernels(self, launch: Launch, texts: list[str], replicates: int) -> Tensor:
        """By member and replicate: the sums, the squares, and the derivatives in the moving operands."""
        with torch.no_grad():
            operands = launch.replicated(replicates)
            runs = [launch.sums(text, operands, replicates) for text in texts]
        outputs = [*runs[0][:2], *[gradient for run in runs for gradient in run[2:]]]
        return torch.cat([output.view(self._members, replicates, -1) for output in outputs], -1)

    def _by_columns(self, launch: Launch, replicates: int) -> Tensor:
        """As ``_from_kernels``, but with the derivatives in ``wrt``, from a run for each of its entries."""
        sums, squares = launch.sums(launch.text, launch.replicated(replicates), replicates)
        objectives = sums[..., : self._ratios + len(self._lengths)]
        (blocks,) = jacobians([objectives], self._wrt)
        self._reached = [block is not None for block in blocks]
        columns = [
            sums.new_zeros((*objectives.shape, x.numel()))
            if block is None
            else block.to(sums).view(*objectives.shape, -1)
            for block, x in zip(blocks, self._wrt, strict=True)
        ]
        table = torch.cat([sums.detach(), squares.detach(), torch.cat(columns, -1).flatten(-2)], -1)
        return table.view(self._members, replicates, -1)

    def _baselines(self, means: Tensor, counts: list[int]) -> Tensor:
        """Each objective's mean over the other replicates, which as a baseline adds no bias."""
        values = means[:, : sum(self._payoffs)]
        if not self._is_jacobian:
            values = torch.stack([run.sum(1) for run in values.split(self._payoffs, 1)], 1)
        units = TORCH.converted(counts, values)
        totals = values * units
        return (totals.sum(-1, keepdim=True) - totals) / (sum(counts) - units).clamp(min=1)

    def _in_wrt(self, slopes: Tensor) -> list[Tensor | None]:
        """The derivatives in ``wrt`` from those in the moving operands, both as in ``ByReplicate``."""
        members, objectives, _, replicates = slopes.shape
        parts = slopes.mT.flatten(1, 2).split(self._entries, -1)
        gradients = []
        for index, part in zip(self._chain.moving, parts, strict=True):
            if members == 1:
                gradients.append(part[0])
            elif not self._is_batched(index):
                gradients.append(part.flatten(0, 1) if self._is_jacobian else part.sum(0))
            elif self._is_jacobian:
                gradients.append(part.movedim(0, -1).diag_embed(dim1=0, dim2=2).flatten(2).flatten(0, 1))
            else:
                gradients.append(part.transpose(0, 1).flatten(1))
        leading = (members if self._is_jacobian else 1, objectives, replicates)
        pairs = zip(self._chain.pulled_back(gradients), self._wrt, strict=True)
        return [None if each is None else each.reshape(*leading, x.numel()).mT for each, x in pairs]
