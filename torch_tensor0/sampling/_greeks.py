"""The derivatives of an expectation with their errors, from independent batches of its paths."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.modelling._compiled import programs_for
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.sampling._averaging import Averaging, Run
from torch_tensor0.sampling._calls import Call, chunks_of
from torch_tensor0.sampling._estimates import (
    MULTIPLES,
    TORCH,
    Estimate,
    Moments,
    check_multiple,
    even_shares,
)
from torch_tensor0.sampling._expectation import PATHS_PER_RUN, check_shares, expectation_of, progress_bar
from torch_tensor0.sampling._jacobians import jacobians
from torch_tensor0.sampling._kinks import refusing_kinks
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._replicates import estimate_from_replicates

# The paths whose mean is the baseline of a likelihood ratio. Its noise adds one part in this many to that.
_PILOT_PATHS = 256


class Derivatives(NamedTuple):
    """The derivatives that a call asks for. A payoff's list of them has the first, then the second."""

    wrt: list[Tensor]
    order: int
    is_jacobian: bool  # Each entry of a payoff has its own. Otherwise they are those of the entries' sum.

    def of(self, means: Sequence[Tensor]) -> list[list[Tensor]]:
        """The list for each of ``means``, from their graph."""
        if any(mean.is_complex() for mean in means):
            raise TypeError("greeks: f must be real. Return its two parts, as torch.view_as_real does.")
        results = [mean if self.is_jacobian or mean.dim() == 0 else mean.sum() for mean in means]
        blocks = jacobians(results, self.wrt, create_graph=self.order == 2)
        for place in range(len(self.wrt)):
            if all(row[place] is None for row in blocks):
                raise ValueError(
                    f"greeks: no gradient of f reaches wrt[{place}]. Pass the very tensor that the process "
                    "or f was given, and do not detach or round the result."
                )
        found = self._filled(results, blocks)
        if self.order == 2:
            slopes = [slope for row in found for slope in row]
            curvatures = iter(self._filled(slopes, jacobians(slopes, self.wrt)))
            found = [[*row, *[each for _ in self.wrt for each in next(curvatures)]] for row in found]
        return [[each.detach() for each in row] for row in found]

    def _filled(self, results: Sequence[Tensor], blocks: Any) -> list[list[Tensor]]:
        return [
            [
                tensor.new_zeros((*result.shape, *tensor.shape)) if block is None else block
                for tensor, block in zip(self.wrt, row, strict=True)
            ]
            for result, row in zip(results, blocks, strict=True)
        ]

    def arranged(self, question: Question, prices: list[Estimate], lists: list[list[Estimate]]) -> Any:
        """What a user gets for the ``prices`` of the payoffs and the ``lists`` of their derivatives."""
        count = len(self.wrt)
        named = [question.structured(column) for column in zip(*lists, strict=True)]
        first, *second = (tuple(named[start : start + count]) for start in range(0, len(named), count))
        price = question.structured(prices)
        return (price, first) if self.order == 1 else (price, first, tuple(second))


def derivatives_from(wrt: Any, order: Any, jacobian: Any) -> Derivatives:
    """The arguments of ``greeks``, checked."""
    tensors = [wrt] if isinstance(wrt, Tensor) else list(wrt)
    if not tensors or not all(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors):
        raise ValueError(f"greeks: wrt must list tensors that require a gradient, got {wrt!r}.")
    order = as_int_within("greeks: order", order, 1, 2)
    if jacobian not in (True, False):
        raise TypeError(f"greeks: jacobian must be True or False, got {jacobian!r}.")
    if order == 2 and any(tensor.is_complex() for tensor in tensors):
        raise TypeError("greeks: order=2 needs real tensors in wrt. Build a complex one from its two parts.")
    return Derivatives(tensors, order, bool(jacobian))


class Route(NamedTuple):
    """A way to the moments of a question, with their graph, for at most ``longest`` paths at a time."""

    summarise: Callable[[int, int], Run]  # It takes the number of paths, and the first of them.
    longest: int


class _Batch(NamedTuple):
    run: Run
    derivatives: list[list[Tensor]]  # Over a mesh, this rank's share of them.


def greeks(call: Call, question: Question, derivatives: Derivatives, progress: bool) -> Any:
    """The result of ``Process.greeks``. Gradients must be enabled."""
    definition = call.sampler.definition
    kind, per_path = definition.variant.sampler, definition.variant.per_path
    multiple = MULTIPLES[kind]
    if not per_path and call.noise is None:
        call = call._replace(m=call.m + -call.m % multiple)
    check_multiple("greeks", kind, call.m, call.first_path)
    whole, ranks = call.begin()
    members = check_shares("greeks", call.m, multiple, ranks)
    averaging = call.averaging(question)

    prices = None
    if per_path or (kind == "sobol" and _draws_beside_sobol_points(definition)):
        with torch.no_grad():
            chunks = chunks_of(call.sampler, question.answers, whole, call.columns)
            prices = expectation_of(chunks, averaging, None, ranks)
    if per_path:
        call, whole = _dealt(call, whole)
    if kind == "sobol":
        # Each batch is one replicate, and only a whole batch is independent of the others.
        whole = whole._replace(replicate_span=(call.first_path, call.m // REPLICATES))
        averaging = averaging._replace(sampler="independent")
    unit = MULTIPLES[averaging.sampler]
    counts = even_shares(call.m, min(REPLICATES, call.m // (unit * members)), unit)

    with progress_bar(progress and (ranks is None or ranks.rank == 0), call.m // members) as report:
        route = _on_stored_paths(call, whole, averaging, derivatives, report)
        batches = [
            _batch(route, averaging, derivatives, count, call.first_path + sum(counts[:number]), ranks)
            for number, count in enumerate(counts)
        ]

    by_batch = [averaging.means(batch.run) for batch in batches]
    means = [torch.stack(column, -1) for column in zip(*by_batch, strict=True)]
    payoffs, control_means = means[: question.payoff_count], means[question.payoff_count :]
    controls = pooled = averaging.controls(control_means, counts)
    if averaging.axis and not derivatives.is_jacobian:
        pooled = averaging.controls(control_means, counts, is_pooled=True)
    if prices is None and kind == "sobol":
        prices = [estimate_from_replicates(TORCH, mean, counts, controls) for mean in payoffs]
    elif prices is None:
        prices = averaging.estimates([batch.run for batch in batches])

    def estimate(parts: Sequence[Tensor]) -> Estimate:
        stacked = torch.stack(list(parts), -1)
        stacked = stacked if ranks is None else ranks.total(stacked)
        # Any control is valid for any Greek. One that has the batch's shape is likely to go by its members.
        has_members = parts[0].shape[: averaging.axis] == call.sampler.batch
        return estimate_from_replicates(TORCH, stacked, counts, controls if has_members else pooled)

    by_payoff = zip(*[batch.derivatives for batch in batches], strict=True)
    lists = [[estimate(parts) for parts in zip(*rows, strict=True)] for rows in by_payoff]
    return derivatives.arranged(question, prices, lists)


def _batch(
    route: Route, averaging: Averaging, derivatives: Derivatives, count: int, first: int, ranks: Ranks | None
) -> _Batch:
    """The moments and the derivatives over ``count`` paths. Each run's graph is used and then let go."""
    unit = MULTIPLES[averaging.sampler]
    shares = even_shares(count, 1 if ranks is None else ranks.size, unit)
    rank = 0 if ranks is None else ranks.rank
    start = first + sum(shares[:rank])
    longest = max(route.longest // unit, 1) * unit
    runs: list[Run] = []
    totals: list[list[Tensor]] = []
    for done in range(0, shares[rank], longest):
        length = min(longest, shares[rank] - done)
        run = route.summarise(length, start + done)
        found = derivatives.of(averaging.means(run[: averaging.question.payoff_count]))
        run = [Moments(length, each.mean.detach(), each.spread.detach()) for each in run]
        runs.append(run)
        averaging.check_alike(runs[0], run)
        if length != count:
            found = [[part * (length / count) for part in row] for row in found]
        totals = [list(map(torch.add, *rows)) for rows in zip(totals, found, strict=True)] if done else found
    run = averaging.merged(runs)
    return _Batch(run if ranks is None else averaging.merged(ranks.gathered_runs(run, shares)), totals)


def _on_stored_paths(
    call: Call,
    whole: Draw,
    averaging: Averaging,
    derivatives: Derivatives,
    report: Callable[[int], Any] | None,
) -> Route:
    """The route that stores a chunk of paths, and calls the question on it."""
    sampler, question = call.sampler, averaging.question
    baselines = None
    if sampler.definition.can_be_scored():
        # A baseline adds no bias if it is independent of the path, which no other Sobol point of a batch is.
        count = min(_PILOT_PATHS, whole.m)
        pilot = whole._replace(key=_key_apart(whole.key, 1), m=count, noise=None, replicate_span=None)
        with torch.no_grad():
            chunks = chunks_of(sampler, question.answers, pilot, call.columns)
            values = question.flattened(chunks.map(count, whole.first_path, count)[0])
            means = [averaging.averageable(each).mean(averaging.axis) for each in values]
            baselines = [mean.nan_to_num(0.0, 0.0, 0.0) for mean in means]

    asked = copy.copy(question)
    if derivatives.order == 2:
        asked.f = refusing_kinks(question.f, derivatives.wrt, sampler.definition)
    chunks = chunks_of(sampler, asked.answers, whole, call.columns, may_score=True, report=report)

    def summarise(count: int, first: int) -> Run:
        answers, *weights = chunks.apply(count, first)
        return averaging.run(question.flattened(answers), weights[0] if weights else None, first, baselines)

    return Route(summarise, min(chunks.size, PATHS_PER_RUN))


def _key_apart(key: Tensor, number: int) -> Tensor:
    """A key far along the stream from ``key``."""
    return key + (torch.arange(2, device=key.device) << 40) * number


def _draws_beside_sobol_points(definition: Definition) -> bool:
    """Whether some of the model's draws follow the number of a path, which batches of replicates change."""
    program = programs_for(definition.key).main
    roots = [*program.initial.values(), *program.updated.values(), *sum(program.observed, ())]
    has_streams = any(port.kind == "stream" for source in definition.sources for port in source.ports)
    return has_streams or any(OPCODES[expr.op].draws for expr in operands_first(roots))


def _dealt(call: Call, whole: Draw) -> tuple[Call, Draw]:
    """The call with its ``PerPath`` values in a random order, and any supplied noise along with them.

    The values may be sorted or periodic. Dealt at random, each batch's are a fair sample of them all.
    """
    first, end = call.first_path, call.first_path + call.m
    lots = Draw(_key_apart(whole.key, REPLICATES), call.m, 0, torch.float64, whole.budget).normals(1)
    order = lots.flatten().argsort(stable=True)
    sampler = copy.copy(call.sampler)
    sampler.inputs = dict(sampler.inputs)
    for name in sampler.definition.variant.per_path:
        values = sampler.inputs[name].unflatten(-1, (sampler.definition.shapes[name][0], -1))
        parts = [values[..., :first, :], values.index_select(-2, first + order), values[..., end:, :]]
        sampler.inputs[name] = torch.cat(parts, -2).flatten(-2)
    noise = None if whole.noise is None else whole.noise.index_select(0, order)
    return call._replace(sampler=sampler), whole._replace(noise=noise)
