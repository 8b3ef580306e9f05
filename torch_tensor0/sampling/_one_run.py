"""A price and its first derivatives from one run of a kernel, replicate by replicate."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._one_pass import in_one_port, is_moving, with_gradient, with_jacobian
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.sampling._calls import chunk_room
from torch_tensor0.sampling._chain import Chain
from torch_tensor0.sampling._derivatives import Derivatives, unreached_error
from torch_tensor0.sampling._differences import Differences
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
    """Means over each replicate, in float64, as the rows of one table, so that few launches estimate all.

    First come the arrays of the question, then their squares, and then the derivatives. Each of these
    *blocks* has its entries in the order of the tensor that a user gets.
    """

    counts: list[int]
    table: Tensor  # (rows, replicates).
    places: Sequence[int]  # For each payoff, for each tensor in wrt: its block among those of derivatives.


class OneRun:
    """The run for the derivatives of ``fused`` in the tensors ``wrt``, over the paths of ``whole``.

    An *objective* is what has a gradient of its own: each payoff's sum, or in a Jacobian each entry. With
    discrete draws their likelihood ratio is one more, and comes first. Any ``differences`` take further runs.
    """

    def __init__(
        self,
        sampler: Sampler,
        fused: Fused,
        whole: Draw,
        derivatives: Derivatives,
        differences: Differences | None,
    ) -> None:
        wrt, _, is_jacobian = derivatives
        sampler = sampler if differences is None else differences.held
        self._differences = differences
        self._sampler, self._fused, self._wrt, self._is_jacobian = sampler, fused, wrt, is_jacobian
        self._unit, self._members = unit_of(sampler), sampler.batch.numel()
        self._has_streams = sampler.has_streams(whole)
        self._longest, budget = whole.m, whole.budget
        if self._has_streams:
            budget, self._longest = chunk_room(sampler, whole, sampler.scratch())
        self._whole = whole._replace(is_scored=sampler.definition.can_be_scored(), budget=budget)
        self._sample = fused.launch(sampler, self._whole._replace(m=self._unit), is_summed=True)
        self._chain = Chain(self._sample.operands, wrt)
        self._ratios = int(self._whole.is_scored)
        self._sizes = fused.sizes
        self._payoffs = tuple(self._sizes[: fused.question.payoff_count])
        self._lengths = (1,) * sum(self._payoffs) if is_jacobian else self._payoffs
        ports, operands, moving = self._sample.ports, self._sample.operands, self._chain.moving
        self._moves_streams = any([ports[index].is_per_path for index in moving])
        self._batched = {index for index in moving if operands[index].dim() > ports[index].rank}
        self._entries = [
            operands[index].numel() // (self._members if index in self._batched else 1) for index in moving
        ]

    @property
    def is_possible(self) -> bool:
        """A stream's gradient is one for each path, and PyTorch would add those up over all replicates."""
        is_reached = bool(self._chain.moving) or self._differences is not None
        return is_reached and sum(self._payoffs) > 0 and (self._is_jacobian or not self._moves_streams)

    def __call__(self, ranks: Ranks | None, report: Report) -> ByReplicate:
        texts = self._texts()
        dealing = self._dealing(ranks)

        def sums_of(part: Draw) -> list[Tensor]:
            launch = self._launch_for(part)
            if texts:
                return [self._from_kernels(launch, texts, dealing.replicates).mT]
            return [self._by_columns(launch, dealing.replicates).mT]

        (table,) = dealing.means(sums_of, report)
        # For speed: with one member and one objective, the kernel's rows may be the blocks already.
        is_single = len(texts) == len(self._payoffs) == len(self._lengths) == self._members == 1
        if is_single and not (self._ratios or self._differences) and (places := self._chain.places()):
            return ByReplicate(dealing.counts, table.flatten(0, -2), places)
        return self._in_blocks(table.reshape(self._members, -1, dealing.replicates), len(texts), dealing)

    def _in_blocks(self, table: Tensor, programs: int, dealing: Dealing) -> ByReplicate:
        """The result from the ``table`` of so many ``programs``, which is (members, rows, replicates)."""
        rows, counts = self._ratios + sum(self._sizes), dealing.counts
        means, squares = table[:, self._ratios : rows], table[:, rows + self._ratios : 2 * rows]
        by_tensor = self._by_tensor(table[:, 2 * rows :], programs, means, counts)
        if self._differences is not None:
            by_tensor = self._with_differences(by_tensor, self._differences, means, dealing)
        lengths = self._payoffs if self._is_jacobian else [1] * len(self._payoffs)
        by_payoff = zip(*[slopes.split_with_sizes(lengths, 1) for slopes in by_tensor], strict=True)
        blocks = [*means.split_with_sizes(self._sizes, 1), *squares.split_with_sizes(self._sizes, 1)]
        blocks += [block for own in by_payoff for block in own]
        table = torch.cat([block.flatten(0, -2) for block in blocks])
        return ByReplicate(counts, table, range(len(lengths) * len(by_tensor)))

    def _by_tensor(self, slopes: Tensor, programs: int, means: Tensor, counts: list[int]) -> list[Tensor]:
        """The derivatives in each tensor of ``wrt``, as (members, objectives, entries, replicates).

        They have one member unless they are a Jacobian.
        """
        if not self._chain.moving:
            leading = (self._members if self._is_jacobian else 1, len(self._lengths), len(counts))
            return [each.mT for each in self._all_reached([None] * len(self._wrt), leading)]
        sizes = [tensor.numel() for tensor in self._wrt]
        entries = sum(self._entries if programs else sizes)
        if programs == 1:
            slopes = slopes.unflatten(1, (entries, -1)).transpose(1, 2)
        else:
            slopes = slopes.unflatten(1, (-1, entries))
        if slopes.shape[1] > len(self._lengths):  # The first objective is the likelihood ratio.
            slopes = slopes[:, 1:] - self._baselines(means, counts).unsqueeze(2) * slopes[:, :1]
        return self._pulled_back(slopes) if programs else list(slopes.split_with_sizes(sizes, 2))

    def _with_differences(
        self, by_tensor: list[Tensor], differences: Differences, means: Tensor, dealing: Dealing
    ) -> list[Tensor]:
        """``by_tensor``, plus the derivatives through what the ``differences`` hold still."""
        rows = sum(self._payoffs)
        shape = (*self._sampler.batch, rows, dealing.replicates)

        def means_of(sampler: Sampler) -> list[Tensor]:
            def sums_of(part: Draw) -> list[Tensor]:
                launch = self._fused.launch(sampler, part, is_summed=True).in_its_form()
                return [
                    launch.sums(launch.text, launch.replicated(dealing.replicates), dealing.replicates)[0].mT
                ]

            with torch.no_grad():
                (found,) = dealing.means(sums_of, None)
            return [found.narrow(-2, self._ratios, rows).reshape(shape)]

        (terms,) = differences.terms(means_of, [means[:, :rows].reshape(shape)])
        terms = terms.reshape(self._members, rows, dealing.replicates)
        if not self._is_jacobian:
            terms = torch.stack([run.sum((0, 1)) for run in terms.split(self._payoffs, 1)]).unsqueeze(0)
        (blocks,) = jacobians([terms], self._wrt)
        return [
            own if block is None else own + block.reshape(*terms.shape, -1).mT.to(own)
            for own, block in zip(by_tensor, blocks, strict=True)
        ]

    def _all_reached(self, derivatives: Sequence[Tensor | None], leading: Sequence[int]) -> list[Tensor]:
        """The ``derivatives`` in each tensor of ``wrt``, in float64 and as ``(*leading, entries)``."""
        held = self._differences.moving if self._differences else []
        found = []
        for place, (each, tensor) in enumerate(zip(derivatives, self._wrt, strict=True)):
            if each is None and not Chain(held, [tensor]).moving:
                raise unreached_error(place)
            shape, device = (*leading, tensor.numel()), self._whole.key.device
            zeros = partial(torch.zeros, shape, dtype=torch.float64, device=device)
            found.append(zeros() if each is None else each.to(device, torch.float64).reshape(shape))
        return found

    def _texts(self) -> list[str]:
        """One program for all objectives if there is one, or else one for each. None means by columns."""
        moving = self._chain.moving
        text = self._sample.in_its_form().surrogate(moving)
        if not moving:  # Differences give all the derivatives.
            return [text]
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
        """By any member and by replicate: the sums, the squares, and the slopes in the moving operands."""
        with torch.no_grad():
            launch = launch.with_jumps(self._chain.moving)
            operands = launch.replicated(replicates)
            runs = [launch.sums(in_one_port(text), operands, replicates) for text in texts]
        if len(runs) == len(runs[0]) == 1:
            return runs[0][0]
        rows = 2 * (self._ratios + sum(self._sizes))
        outputs = list(runs[0])
        for run in runs[1:]:  # Each repeats the sums and the squares.
            outputs += [run[0][..., rows:]] if len(run) == 1 else run[2:]
        return torch.cat([output.view(self._members, replicates, -1) for output in outputs], -1)

    def _by_columns(self, launch: Launch, replicates: int) -> Tensor:
        """Each replicate's results and derivatives in ``wrt``, from one run for each entry of ``wrt``."""
        sums, squares = launch.sums(launch.text, launch.replicated(replicates), replicates)
        objectives = sums[..., : self._ratios + len(self._lengths)]
        (blocks,) = jacobians([objectives], self._wrt)
        columns = self._all_reached(blocks, objectives.shape)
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

    def _pulled_back(self, slopes: Tensor) -> list[Tensor]:
        """The derivatives in ``wrt`` from those in the moving operands, both as in ``_by_tensor``."""
        members, objectives, _, replicates = slopes.shape
        parts = slopes.mT.flatten(1, 2).split(self._entries, -1)
        gradients = []
        for index, part in zip(self._chain.moving, parts, strict=True):
            if members == 1:
                gradients.append(part[0])
            elif index not in self._batched:
                gradients.append(part.flatten(0, 1) if self._is_jacobian else part.sum(0))
            elif self._is_jacobian:
                gradients.append(part.movedim(0, -1).diag_embed(dim1=0, dim2=2).flatten(2).flatten(0, 1))
            else:
                gradients.append(part.transpose(0, 1).flatten(1))
        leading = (members if self._is_jacobian else 1, objectives, replicates)
        return [each.mT for each in self._all_reached(self._chain.pulled_back(gradients), leading)]
