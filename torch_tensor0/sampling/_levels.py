"""The levels of a multilevel estimate: a payoff on one grid, and its changes between coupled finer ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._refinement import refined
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import COARSE, FINE
from torch_tensor0.sampling._calls import Call, chunks_of
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._derivatives import Derivatives
from torch_tensor0.sampling._estimates import MULTIPLES, TORCH, Estimate, Moments, merged
from torch_tensor0.sampling._greeks import derivatives_by_replicate
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling._replicates import estimate_from_replicates
from torch_tensor0.sampling._sampler import Sampler

# A level has a multiple of this many paths, so that single paths and pairs fill any replicates evenly.
ROUND = 512
# The keys of neighbouring levels lie this far apart along the stream, past all that a call derives from one.
_KEY_SPACING = 1 << 55
_VALUES_PER_RUN = 1 << 20


class Problem(NamedTuple):
    """A ``question`` about these ``points`` of a process, whose own grid is level 0."""

    definition: Definition
    values: Values
    question: Question
    points: list[int]
    key: Tensor
    derivatives: Derivatives | None

    def steps(self, level: int) -> int:
        """The steps of the finer grid of a ``level``."""
        return (self.definition.n - 1) << level

    def cost(self, level: int) -> int:
        """The steps that one path of a ``level`` takes on both its grids."""
        return self.steps(level) + (self.steps(level - 1) if level else 0)

    def calls(self, level: int, m: int) -> list[Call]:
        """``m`` paths on the finer grid of a ``level`` and, unless that is 0, on its coarser one."""
        key = self.key + torch.arange(2, device=self.key.device) * (level * _KEY_SPACING)
        sides = [(1 << level, FINE), (1 << level - 1, COARSE)] if level else [(1, None)]
        return [
            Call(
                Sampler(*refined(self.definition, self.values, parts, coupling)),
                m,
                0,
                [point * parts for point in self.points],
                lambda: key,
            )
            for parts, coupling in sides
        ]


class LevelSample:
    """The paths of one level so far. Its tensors are in float64, with the entries of all payoffs in a row.

    The *term* of a path is its payoff at level 0, and else its payoff on the finer grid less that on the
    coarser. An antithetic pair has the mean of its two terms.

    Attributes:
        paths: How many have been drawn.
        largest: The furthest that a path has moved the sum of the terms, beyond their mean.
        shapes, dtypes: Those of each payoff's mean.
    """

    def __init__(self, problem: Problem, level: int) -> None:
        self._problem, self._level = problem, level
        self._unit = MULTIPLES[problem.definition.variant.sampler]
        self._runs: list[Moments] = []
        with torch.no_grad():
            self._sides = [self._chunks(call) for call in problem.calls(level, ROUND)]
        self._greeks: list[Estimate] | None = None
        self.paths = 0
        self.largest = problem.values.like.new_zeros((), dtype=torch.float64)
        self.shapes: list[tuple[int, ...]] = []
        self.dtypes: list[torch.dtype] = []

    @property
    def mean(self) -> Tensor:
        mean: Tensor = self._runs[0].mean
        return mean

    @property
    def variance(self) -> Tensor:
        """The variance of the mean, times the number of paths."""
        spread: Tensor = self._runs[0].spread
        return spread.square() * (self._unit * self.paths / (self.paths - self._unit))

    def extend_to(self, paths: int) -> None:
        """Draw more paths, until there are so many."""
        while self.paths < paths:
            entries = sum(map(math.prod, self.shapes))
            longest = max(_VALUES_PER_RUN // entries // ROUND, 1) * ROUND if entries else ROUND
            self._run(min(paths - self.paths, longest))
            self._runs = [merged(TORCH, self._runs)]

    def greeks(self) -> list[Estimate]:
        """The derivatives of the mean on the paths so far: for each payoff in turn, one for each tensor."""
        if self._greeks is None:
            derivatives = self._problem.derivatives
            self._greeks = [] if derivatives is None else self._differentiated(derivatives)
        return self._greeks

    def _differentiated(self, derivatives: Derivatives) -> list[Estimate]:
        with torch.inference_mode(False), torch.enable_grad():
            fine, *coarse = [
                derivatives_by_replicate(call, self._problem.question, derivatives)
                for call in self._problem.calls(self._level, self.paths)
            ]
        terms = list(map(_difference, fine, *coarse)) if coarse else fine
        terms = [each.detach().to(self.largest) for each in terms]
        return [estimate_from_replicates(TORCH, each, [1] * each.shape[-1]) for each in terms]

    def _chunks(self, call: Call) -> Chunks:
        whole, _ = call.begin()
        return chunks_of(call.sampler, call.function_for(self._problem.question), whole, call.columns)

    @torch.no_grad()
    def _run(self, count: int) -> None:
        fine, *coarse = [self._payoffs(chunks, count) for chunks in self._sides]
        terms = fine - coarse[0] if coarse else fine
        if self._unit > 1:
            terms = terms.unflatten(-1, (-1, self._unit)).mean(-1)
        mean = terms.mean(-1)
        deviations = terms - mean.unsqueeze(-1)
        spread = torch.linalg.vector_norm(deviations, dim=-1) / math.sqrt(terms.shape[-1])
        self._runs.append(Moments(count, mean, spread))
        self.largest = self.largest.maximum(deviations.abs_().amax(-1) * self._unit)
        self.paths += count
        self._greeks = None  # A window across a jump narrows with more paths, so all are drawn again.

    def _payoffs(self, chunks: Chunks, count: int) -> Tensor:
        """The payoffs of the next ``count`` paths, of shape (entries, paths)."""
        question = self._problem.question
        payoffs = question.flattened(chunks.map(count, self.paths, count)[0])
        if any(each.is_complex() for each in payoffs):
            raise TypeError(f"{question.call}: f must be real. Return its two parts, as view_as_real does.")
        if not any(each.numel() for each in payoffs):
            raise ValueError(f"{question.call}: f gave no entries, so there is nothing to estimate.")
        payoffs = [each.movedim(chunks.axis, -1) for each in payoffs]
        self.shapes = [tuple(each.shape[:-1]) for each in payoffs]
        own = self._problem.values.dtype
        self.dtypes = [torch.promote_types(each.dtype, own) for each in payoffs]
        return torch.cat([each.reshape(-1, count).double() for each in payoffs])


def _difference(fine: Tensor, coarse: Tensor) -> Tensor:
    """``fine - coarse`` by replicate. Unit j is in replicate j mod R, so more of them fold into fewer."""
    count = min(fine.shape[-1], coarse.shape[-1])
    fine, coarse = (each.double().unflatten(-1, (-1, count)).mean(-2) for each in (fine, coarse))
    return fine - coarse
