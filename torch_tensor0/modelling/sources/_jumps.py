"""Compound jumps on a grid: the events in each step, and what their sizes add up to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, Operand, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, turn_limit
from torch_tensor0.engine.tracing._family import Family, discrete, drawing_from_site, is_scored
from torch_tensor0.modelling._source import Options, Walk
from torch_tensor0.modelling._variant import JUMPS
from torch_tensor0.modelling.sources._horizon import extend_until_past, largest
from torch_tensor0.modelling.sources._kernel_laws import KERNEL_LAWS, KernelLaw, LawSpec, law_of
from torch_tensor0.modelling.sources._law_arguments import STREAM_SITE, Laws, by_torch, pilot
from torch_tensor0.ops._dynamo import never_compiled


def count_events(family: Family, h: Expr, following: Callable[..., Sequence[Expr]], *memory: Operand) -> Expr:
    """Declare the number of events in each step of length ``h``.

    ``following(*memory)`` draws the wait until the next event, and gives it with the new memory.
    """
    states = [family.state(value) for value in following(*map(lift, memory))]

    def turn(_: Expr, count: Expr, wait: Expr, *memory: Expr) -> list[Expr]:
        further, *updated = following(*memory)
        return [wait + further <= h, count + 1, wait + further, *updated]

    count, wait, *updated = family.loop([states[0] <= h, 0.0, *states], turn)
    family.advance_all(states, [wait - h, *updated])
    return discrete(count, h, wait)


@dataclass(frozen=True)
class _Counts:
    waits: LawSpec

    def __call__(self, family: Family, *, h: Expr, **inputs: Any) -> Expr:
        if self.waits[0] == "exponential":
            return family.poisson(inputs[self.waits[1]] * h)
        law = law_of(self.waits, inputs)
        return count_events(family, h, lambda: [law.draw(family)])


def jump_sum(
    family: Family,
    waits: LawSpec,
    sizes: LawSpec,
    h: Expr,
    inputs: Mapping[str, Any],
    is_relative: bool = False,
) -> Expr:
    """The sum of the sizes Y in a step, or if they are relative, of ln(1 + Y)."""
    if by_torch(sizes) and waits[0] == "exponential" and is_scored(family):
        with drawing_from_site(family, STREAM_SITE + 2):  # These are the counts behind the stream.
            count = family.poisson(inputs[waits[1]] * h)
        # At a rate of 0 the stream holds a size for the one event of a twin.
        return ((inputs[waits[1]] == 0) & (count == 0)).where(0.0, inputs[JUMPS])
    of_waits = {} if by_torch(waits) else {name: inputs[name] for name in waits[1:]}
    if by_torch(sizes):
        return discrete(inputs[JUMPS], h, *of_waits.values())
    count = discrete(inputs[JUMPS], h) if by_torch(waits) else _Counts(waits)(family, h=h, **of_waits)
    law = law_of(sizes, inputs)
    if is_relative:
        return family.sums(count, lambda: [law.draw(family).log1p()])[0]
    return law.total(family, count)


def compensated_jumps(family: Family, law: KernelLaw, rate: Expr, h: Expr) -> Expr:
    """The exact step of a log price under Poisson jumps, less what they would add to the mean price."""
    return law.total(family, family.poisson(rate * h)) - rate * h * law.growth()


class Jumps(Laws):
    """The source for ``jump_sum``. Where torch draws a law, a stream has each step's sum or count."""

    def __init__(self, options: Options, is_relative: bool = False) -> None:
        super().__init__(options)
        self.is_relative = is_relative
        self.ports = (Port("stream", JUMPS),) if self.fallback else ()

    def limits(self, n: int) -> tuple[Condition, ...]:
        kind, *names = self.waits
        if by_torch(self.waits):
            return ()
        if kind != "exponential":
            law = KERNEL_LAWS[kind]
            return (turn_limit(("t", *names), lambda t, *fields: t / law(*fields).typical(), n),)
        is_looped = (
            by_torch(self.sizes) or self.is_relative or KERNEL_LAWS[self.sizes[0]].total is KernelLaw.total
        )
        return (turn_limit((*names, "t"), lambda rate, t: rate * t, n),) if is_looped else ()

    def scratch(self, walk: Walk) -> int:
        return 16 * (walk.n + 2 * largest(self._ends(walk, pilot(walk.values)))) if self.ports else 0

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        if not self.ports:
            return {}
        ends = self._ends(walk, draw)
        if not by_torch(self.sizes):
            return {JUMPS: ends.diff().to(draw.dtype)}
        has_spare = draw.is_scored and self.waits[0] == "exponential"
        sizes = self.draw_sizes(walk.values, draw, max(largest(ends), int(has_spare)))
        sizes = sizes.log1p() if self.is_relative else sizes
        steps = draw.running_sums(sizes).expand(*ends.shape[:-1], -1).gather(-1, ends).diff()
        if has_spare:
            steps = steps.where(walk.inputs[self.waits[1]][..., None, None] != 0, sizes[..., :1])
        return {JUMPS: steps.to(draw.dtype)}

    @never_compiled
    def _ends(self, walk: Walk, draw: Draw) -> Tensor:
        """The number of events up to each grid point. The host reads it, so no graph can hold this."""
        t, n = walk.inputs["t"].detach().double(), walk.n
        if not by_torch(self.waits):
            if varying := [name for name in self.waits[1:] if name in walk.values.variant.varying]:
                raise ValueError(
                    f"{walk.values.owner}: {varying[0]} cannot change with time or by path, since torch "
                    "draws the sizes of the jumps. Give it one value, or choose sizes that the kernel draws."
                )
            given = {name: walk.inputs[name].detach() for name in self.waits[1:]} | {"h": t / max(n - 1, 1)}
            counts = draw.independent(_Counts(self.waits), given, n - 1, STREAM_SITE + 2)
            return torch.nn.functional.pad(counts.nan_to_num(0.0, 0.0).long().cumsum(-1), (1, 0))
        t = t.nan_to_num(0.0, 0.0)

        def scan(count: int) -> tuple[Tensor, Tensor]:
            epochs = draw.running_sums(self.draw_waits(walk.values, draw, count, is_counted=True).detach())
            return epochs[:, 1:], epochs[:, -1] / t.unsqueeze(-1)

        epochs = extend_until_past(scan).expand(*t.shape, -1, -1).contiguous()
        points = t[..., None, None] * (counting(0, n, t) / max(n - 1, 1))
        return torch.searchsorted(epochs, points.expand(*t.shape, draw.m, n).contiguous(), right=True)
