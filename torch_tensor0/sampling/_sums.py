"""Estimates from the sums that a kernel takes over its paths, replicate by replicate."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.autodiff._one_pass import in_one_port, with_cheap_gradient
from torch_tensor0.engine.ir._program import parse
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.ops._modes import has_tangent, is_readable, is_real_tensor, transforms_active
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._estimates import MULTIPLES, TORCH, Estimate, even_shares, root
from torch_tensor0.sampling._fused import Fused, Launch
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._replicates import Controls, estimate_from_replicates, replicates_for
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._slices import Pace, steady_slice

# A variance is a difference of sums in float64. Below this share of the mean square, it has lost its digits.
_LEAST_VARIANCE = 1e-11

Report = Callable[[int], Any] | None


class Dealing(NamedTuple):
    """How the paths of ``whole`` are dealt among replicates, ranks and launches."""

    whole: Draw
    unit: int  # The paths that the kernel adds up as one: 2 for an antithetic pair, and else 1.
    replicates: int
    longest: int  # The paths of a launch.
    ranks: Ranks | None

    @property
    def counts(self) -> list[int]:
        """The units in each replicate."""
        each, spare = divmod(self.whole.m // self.unit, self.replicates)
        return [each + 1] * spare + [each] * (self.replicates - spare)

    def means(self, sums_of: Callable[[Draw], Sequence[Tensor]], report: Report) -> list[Tensor]:
        """The mean over each replicate, from ``sums_of`` parts of the draw, which have those last."""
        whole, ranks = self.whole, self.ranks
        shares = [whole.m] if ranks is None else even_shares(whole.m, ranks.size, self.unit)
        rank = 0 if ranks is None else ranks.rank
        start, length = sum(shares[:rank]), max(self.longest // self.unit, 1) * self.unit
        is_paced = shares[rank] > length and whole.key.is_cuda and is_readable(whole.key)
        pace = Pace(whole.key.device) if is_paced else None
        totals: list[Tensor] = []
        for done in range(start, start + shares[rank], length):
            if pace:
                pace.wait()
            count = min(length, start + shares[rank] - done)
            found = sums_of(whole._replace(m=count, first_path=whole.first_path + done))
            if shift := done // self.unit % self.replicates:
                found = [sums.roll(shift, -1) for sums in found]
            totals = list(map(torch.add, totals, found)) if totals else list(found)
            if report:
                report(count)
        if ranks is not None:
            totals = [ranks.summed(own) for own in totals]
        counts = self.counts
        divisor = counts[0] if counts[0] == counts[-1] else TORCH.converted(counts, totals[0])
        return [total / divisor for total in totals]


def unit_of(sampler: Sampler) -> int:
    return MULTIPLES["antithetic"] if sampler.definition.variant.sampler == "antithetic" else 1


def arrays_in(rows: Tensor, fused: Fused, batch: torch.Size, last: Sequence[int] = ()) -> list[Tensor]:
    """The arrays of a question, whose entries lie along the axis of ``rows`` before the axes ``last``."""
    arrays, first, axis = [], 0, -1 - len(last)
    for shape, size in zip(fused.ending.shapes, fused.sizes, strict=True):
        own = rows if size == rows.shape[axis] else rows.narrow(axis, first, size)
        arrays.append(own.reshape((*batch, *shape, *last)))
        first += size
    return arrays


def has_single_units(averaging: Averaging, counts: list[int]) -> bool:
    """Whether the replicates are made of independent units, which tell an error more closely than they do."""
    return averaging.sampler != "sobol" and sum(counts) > 1


def error_from_units(mean: Tensor, square: Tensor, units: int, otherwise: Tensor) -> Tensor:
    """The error of a ``mean`` of so many ``units``, from their mean ``square``, unless they hardly vary."""
    variance = torch.addcmul(square, mean, mean, value=-1)
    is_resolved = variance > _LEAST_VARIANCE * square
    if variance.requires_grad or transforms_active():
        spread = root(torch, torch.where(is_resolved, variance, 0))
    else:
        spread = variance.sqrt()
    return torch.where(is_resolved, spread / (units - 1) ** 0.5, otherwise)


def prices_from(
    means: Tensor, squares: Tensor, counts: list[int], fused: Fused, averaging: Averaging, batch: torch.Size
) -> list[Estimate]:
    """The estimate of each payoff, from the means of its entries and of their squares over the replicates."""
    payoffs, dtypes = fused.question.payoff_count, fused.dtypes(averaging.dtype)
    if fused.question.controls:
        arrays = arrays_in(means, fused, batch, [len(counts)])
        controls: Controls | None = averaging.controls(arrays[payoffs:], counts)
        found = [estimate_from_replicates(TORCH, each, counts, controls) for each in arrays[:payoffs]]
        return list(map(in_dtype, found, dtypes))
    mean, stderr = estimate_from_replicates(TORCH, means, counts)
    if has_single_units(averaging, counts):
        is_even = counts[0] == counts[-1]
        square = squares.mean(-1) if is_even else estimate_from_replicates(TORCH, squares, counts).mean
        stderr = error_from_units(mean, square, sum(counts), stderr)
    widest = reduce(torch.promote_types, dtypes)
    found = list(map(Estimate, *[arrays_in(part.to(widest), fused, batch) for part in (mean, stderr)]))
    return list(map(in_dtype, found, dtypes))


def in_dtype(estimate: Estimate, dtype: torch.dtype) -> Estimate:
    mean, stderr = estimate
    return estimate if mean.dtype == dtype else Estimate(mean.to(dtype), stderr.to(dtype))


def summed_expectation(
    sampler: Sampler, fused: Fused, averaging: Averaging, whole: Draw, ranks: Ranks | None, report: Report
) -> list[Estimate] | None:
    """The mean of each payoff, for a draw without streams. None if its launches have no steady length."""
    launch = fused.launch(sampler, whole, is_summed=True)
    longest = steady_slice(launch.text, launch.draw, sampler.batch.numel(), launch.at)
    if longest is None:
        return None
    # Controls need all the replicates that there can be. Otherwise a few serve, which have fewer tables.
    most = replicates_for(averaging.sampler, whole.m)
    replicates = most if fused.question.controls else min(most, REPLICATES)
    dealing = Dealing(whole, unit_of(sampler), replicates, longest * unit_of(sampler), ranks)
    launch = launch.in_its_form().with_copies()

    def sums_of(part: Draw) -> list[Tensor]:
        return [
            sums.mT for sums in _differentiable_sums(launch.for_part(part, dealing.unit), dealing.replicates)
        ]

    means, squares = dealing.means(sums_of, report)
    estimates = prices_from(means, squares, dealing.counts, fused, averaging, sampler.batch)
    return estimates if ranks is None else ranks.estimates_with_total_gradients(estimates)


def _differentiable_sums(launch: Launch, replicates: int) -> Sequence[Tensor]:
    """The sums of ``launch``. If one run can give their gradient for little more, it does so at once."""
    operands = launch.replicated(replicates)
    wrt = tuple([index for index, x in enumerate(operands) if x.requires_grad and torch.is_grad_enabled()])
    is_plain = (
        wrt and not transforms_active() and all([is_real_tensor(x) and not has_tangent(x) for x in operands])
    )
    if is_plain and launch.surrogate(wrt) == launch.text and (text := with_cheap_gradient(launch.text, wrt)):
        sums: Sequence[Tensor] = _WithGradient.apply(launch, replicates, text, wrt, *operands)
        return sums
    return launch.sums(launch.text, operands, replicates)


def _outputs_by_one_port(launch: Launch, text: str, operands: list[Tensor], replicates: int) -> list[Tensor]:
    """The outputs of ``text``, from the kernel that ``greeks`` runs too, so that only one is compiled."""
    outputs, ports = launch.sums(in_one_port(text), operands, replicates), parse(text).outputs
    if len(outputs) == len(ports):
        return outputs
    parts = outputs[0].split_with_sizes([port.rows for port in ports], -1)
    return [part if port.width else part.squeeze(-1) for part, port in zip(parts, ports, strict=True)]


class _WithGradient(torch.autograd.Function):
    """The sums of one value and of its squares. The backward pass of the first needs no further launch."""

    @staticmethod
    def forward(
        ctx: Any, launch: Launch, replicates: int, text: str, wrt: tuple[int, ...], *operands: Tensor
    ) -> tuple[Tensor, Tensor]:
        sums, squares, *gradients = _outputs_by_one_port(launch, text, list(operands), replicates)
        ctx.launch, ctx.replicates, ctx.wrt = launch._replace(operands=[]), replicates, wrt
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(launch.draw.key, *operands, *gradients)
        return sums, squares

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _, *saved = ctx.saved_tensors
        operands, gradients = saved[: -len(ctx.wrt)], saved[-len(ctx.wrt) :]
        moving = [operands[index] for index in ctx.wrt]
        of_sums, of_squares = cotangents
        found: Sequence[Tensor | None] = [None] * len(moving)
        if of_sums is not None and of_squares is None and not torch.is_grad_enabled():
            scaled = [
                each * (of_sums if each.dim() == of_sums.dim() else of_sums[..., 0]) for each in gradients
            ]
            found = [each.sum_to_size(operand.shape) for each, operand in zip(scaled, moving, strict=True)]
        elif given := [(place, each) for place, each in enumerate(cotangents) if each is not None]:
            is_differentiated_again = torch.is_grad_enabled()
            with torch.enable_grad():
                sums = ctx.launch.sums(ctx.launch.text, operands, ctx.replicates)
            outputs, grads = zip(*[(sums[place], each) for place, each in given], strict=True)
            found = torch.autograd.grad(outputs, moving, grads, create_graph=is_differentiated_again)
        by_index = dict(zip(ctx.wrt, found, strict=True))
        return None, None, None, None, *(by_index.get(index) for index in range(len(operands)))
