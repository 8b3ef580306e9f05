"""Compound jumps on a grid: the events in each step, and what their sizes add up to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, Operand, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, turn_limit
from torch_tensor0.engine.tracing._family import Family, discrete, drawing_from_site, is_scored
from torch_tensor0.modelling.sources._horizon import extend_until_past, largest
from torch_tensor0.modelling.sources._kernel_laws import KERNEL_LAWS, KernelLaw, LawSpec, law_of
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.processes._law_arguments import POISSON, STREAM_SITE, LawArgument, WithLaws, by_torch
from torch_tensor0.processes._process import Common


def count_events(family: Family, h: Expr, following: Callable[..., Sequence[Expr]], *memory: Operand) -> Expr:
    """The events in each step.

    ``following(*memory)`` draws the wait until the next, then gives the new memory.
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
            family.poisson(inputs[waits[1]] * h)
        return inputs["jumps"]
    if by_torch(waits) or by_torch(sizes):
        streamed = discrete(
            inputs["jumps"], h, *([] if by_torch(waits) else [inputs[name] for name in waits[1:]])
        )
        if by_torch(sizes):
            return streamed
    count = (
        streamed
        if by_torch(waits)
        else _Counts(waits)(family, h=h, **{name: inputs[name] for name in waits[1:]})
    )
    law = law_of(sizes, inputs)
    return (
        family.sums(count, lambda: [law.draw(family).log1p()])[0] if is_relative else law.total(family, count)
    )


def compensated_jumps(family: Family, law: KernelLaw, rate: Expr, h: Expr) -> Expr:
    """The exact step of a log price under Poisson jumps, less what they would add to the mean price."""
    return law.total(family, family.poisson(rate * h)) - rate * h * law.growth()


class WithJumps(WithLaws):
    """Where torch draws a law, the stream ``jumps`` has each step's sum of sizes, or else its count."""

    _is_relative: ClassVar[bool] = False

    def __init__(
        self,
        n: int,
        parameters: dict[str, Any],
        waits: LawArgument | None,
        sizes: LawArgument,
        options: dict[str, Any],
        common: Common,
    ) -> None:
        specs = {"waits": POISSON if waits is None else waits.spec, "sizes": sizes.spec}
        super().__init__(
            n, parameters | (waits.parameters if waits else {}) | sizes.parameters, specs | options, **common
        )
        self._adopt(waits, sizes)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        streams = (Port("stream", "jumps"),) if by_torch(options[0]) or by_torch(options[1]) else ()
        return super()._ports(*options) + streams

    def _early_checks(self) -> tuple[Condition, ...]:
        waits, sizes = self._options["waits"], self._options["sizes"]
        is_one_draw = (
            not (by_torch(sizes) or self._is_relative) and KERNEL_LAWS[sizes[0]].total is not KernelLaw.total
        )
        if by_torch(waits) or (waits[0] == "exponential" and is_one_draw):
            return ()
        if waits[0] == "exponential":
            return (turn_limit((waits[1], "t"), lambda rate, t: rate * t, self.n),)
        return (
            turn_limit(
                ("t", *waits[1:]), lambda t, *fields: t / KERNEL_LAWS[waits[0]](*fields).typical(), self.n
            ),
        )

    def _scratch_values(self, columns: list[int] | None) -> int:
        if self.device_ready():
            return super()._scratch_values(columns)
        return super()._scratch_values(columns) + 16 * (
            self.n + 2 * largest(self._ends(self._inputs()[0], self._pilot()))
        )

    def _streams(self, inputs: Tables, draw: Draw) -> Tables:
        if self.device_ready():
            return super()._streams(inputs, draw)
        ends = self._ends(inputs, draw)
        if by_torch(self._options["sizes"]):
            sizes = self._torch_sizes(draw, largest(ends))
            sums = draw.running_sums(sizes.log1p() if self._is_relative else sizes)
            ends = sums.expand(*ends.shape[:-1], -1).gather(-1, ends)
        return {**super()._streams(inputs, draw), "jumps": ends.diff().to(self.dtype)}

    @never_compiled
    def _ends(self, inputs: Tables, draw: Draw) -> Tensor:
        """The number of events up to each grid point. The host reads it, so no graph can hold this."""
        waits, t = self._options["waits"], inputs["t"].detach().double()
        if not by_torch(waits):
            values = {name: inputs[name].detach() for name in waits[1:]} | {"h": t / max(self.n - 1, 1)}
            counts = draw.independent(_Counts(waits), values, self.n - 1, STREAM_SITE + 2)
            return torch.nn.functional.pad(counts.nan_to_num(0.0, 0.0).long().cumsum(-1), (1, 0))
        t = t.nan_to_num(0.0, 0.0)

        def scan(count: int) -> tuple[Tensor, Tensor]:
            epochs = draw.running_sums(self._torch_waits(draw, count, is_counted=True).detach())
            return epochs[:, 1:], epochs[:, -1] / t.unsqueeze(-1)

        epochs = extend_until_past(scan)
        points = (t[..., None, None] * (counting(0, self.n, t) / max(self.n - 1, 1))).expand(
            *t.shape, draw.m, self.n
        )
        return torch.searchsorted(
            epochs.expand(*t.shape, -1, -1).contiguous(), points.contiguous(), right=True
        )
