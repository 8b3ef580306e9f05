"""Greeks from autograd, for one independent batch of the paths after another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.modelling._compiled import programs_for
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.sampling._averaging import Averaging, Run
from torch_tensor0.sampling._calls import Call, chunks_for_mean, chunks_of
from torch_tensor0.sampling._derivatives import Derivatives, Estimator
from torch_tensor0.sampling._differences import differences_for
from torch_tensor0.sampling._estimates import (
    MULTIPLES,
    Estimate,
    Moments,
    even_shares,
)
from torch_tensor0.sampling._expectation import PATHS_PER_RUN, expectation_of
from torch_tensor0.sampling._fused import Fused
from torch_tensor0.sampling._question import Function, Question
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._sums import Report
from torch_tensor0.sampling.windows._generators import repeater

# The paths whose mean is the baseline of a likelihood ratio. Its noise adds one part in this many to that.
_PILOT_PATHS = 256


class Route(NamedTuple):
    """A way to the moments of a question, with their graph, for at most ``longest`` paths at a time."""

    summarise: Callable[[int, int], Run]  # It takes the number of paths, and the first of them.
    longest: int


class _Batch(NamedTuple):
    run: Run
    derivatives: list[list[Tensor]]  # Over a mesh, this rank's share of them.


def greeks_in_batches(
    call: Call,
    question: Question,
    f: Function | Fused,
    whole: Draw,
    derivatives: Derivatives,
    ranks: Ranks | None,
    report: Report,
) -> Any:
    """The result of ``greeks``, for any payoff and any order. ``f`` answers the ``question``."""
    definition, averaging = call.sampler.definition, call.averaging(question)
    kind, per_path = definition.variant.sampler, definition.variant.per_path
    members = 1 if ranks is None else ranks.size
    prices = None
    if per_path or (kind == "sobol" and _draws_beside_sobol_points(definition)):
        with torch.no_grad():
            chunks = chunks_of(call.sampler, f, whole, call.columns)
            prices, _ = expectation_of(chunks, averaging, None, ranks)
    start = call.sampler.start
    if kind == "sobol" and start and start.state.branched_at != start.state.point:
        raise ValueError(
            "greeks: these derivatives deal the Sobol points anew, so they cannot go on with those of start. "
            "Pass start.branch(1)."
        )
    if per_path and not start:  # A state belongs to its path's own values.
        call, whole = _dealt(call, whole)
    if kind == "sobol":
        # Each batch is one replicate, and only a whole batch is independent of the others.
        whole = whole._replace(replicate_span=(call.first_path, call.m // REPLICATES))
        averaging = averaging._replace(sampler="independent")
    unit = MULTIPLES[averaging.sampler]
    counts = even_shares(call.m, min(REPLICATES, call.m // (unit * members)), unit)

    route = _route(call, f, whole, averaging, derivatives, report)
    batches = _batches(route, averaging, derivatives, counts, ranks)

    by_batch = [averaging.means(batch.run) for batch in batches]
    means = [torch.stack(column, -1) for column in zip(*by_batch, strict=True)]
    payoffs, control_means = means[: question.payoff_count], means[question.payoff_count :]
    estimator = Estimator(averaging, control_means, counts, call.sampler.batch)
    if prices is None and kind == "sobol":
        prices = list(map(estimator, payoffs))
    elif prices is None:
        prices = averaging.estimates([batch.run for batch in batches])

    def estimate(parts: Sequence[Tensor]) -> Estimate:
        stacked = torch.stack(list(parts), -1)
        return estimator(stacked if ranks is None else ranks.total(stacked))

    by_payoff = zip(*[batch.derivatives for batch in batches], strict=True)
    lists = [[estimate(parts) for parts in zip(*rows, strict=True)] for rows in by_payoff]
    return derivatives.arranged(question, prices, lists)


def derivatives_by_batch(
    call: Call, question: Question, f: Function | Fused, whole: Draw, derivatives: Derivatives
) -> list[Tensor]:
    """For each payoff in turn, its derivatives on equal batches of independent units, which come last."""
    averaging = call.averaging(question)
    counts = even_shares(call.m, REPLICATES, MULTIPLES[averaging.sampler])
    route = _route(call, f, whole, averaging, derivatives, None)
    batches = _batches(route, averaging, derivatives, counts, None)
    by_batch = [[part for row in batch.derivatives for part in row] for batch in batches]
    return [torch.stack(parts, -1) for parts in zip(*by_batch, strict=True)]


def _batches(
    route: Route, averaging: Averaging, derivatives: Derivatives, counts: list[int], ranks: Ranks | None
) -> list[_Batch]:
    return [
        _batch(route, averaging, derivatives, count, averaging.first_path + sum(counts[:number]), ranks)
        for number, count in enumerate(counts)
    ]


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


def _route(
    call: Call,
    f: Function | Fused,
    whole: Draw,
    averaging: Averaging,
    derivatives: Derivatives,
    report: Report,
) -> Route:
    """The route that answers the question for each path of a chunk, with any differences that it needs."""
    differences = differences_for(call.sampler, f, whole, call.columns, whole.m, derivatives)
    if differences is None:
        return _pathwise_route(call, f, whole, averaging, derivatives, report)
    held = _pathwise_route(call._replace(sampler=differences.held), f, whole, averaging, derivatives, report)
    question = averaging.question

    def means_of(count: int, first: int, sampler: Sampler) -> list[Tensor]:
        with torch.set_grad_enabled(derivatives.order == 2 and torch.is_grad_enabled()):
            route = _pathwise_route(call._replace(sampler=sampler), f, whole, averaging, derivatives, None)
            return [each.mean for each in route.summarise(count, first)[: question.payoff_count]]

    def summarise(count: int, first: int) -> Run:
        repeating = repeater(whole.key.device)
        run = held.summarise(count, first)
        own, controls = run[: question.payoff_count], run[question.payoff_count :]
        means = [each.mean for each in own]
        terms = differences.terms(repeating(partial(means_of, count, first)), means, derivatives.order)
        return [
            each._replace(mean=each.mean + term) for each, term in zip(own, terms, strict=True)
        ] + controls

    return held._replace(summarise=summarise)


def _pathwise_route(
    call: Call,
    f: Function | Fused,
    whole: Draw,
    averaging: Averaging,
    derivatives: Derivatives,
    report: Report,
) -> Route:
    """The route whose derivatives come from the paths, with their jumps and likelihood ratios."""
    sampler, question = call.sampler, averaging.question
    baselines = None
    if sampler.definition.can_be_scored() and torch.is_grad_enabled():
        # A baseline adds no bias if it is independent of the path, which no other Sobol point of a batch is.
        count = min(_PILOT_PATHS, whole.m)
        pilot = whole._replace(key=_key_apart(whole.key, 1), m=count, noise=None, replicate_span=None)
        with torch.no_grad():
            chunks = chunks_of(sampler, f, pilot, call.columns)
            values = question.flattened(chunks.map(count, whole.first_path, count)[0])
            means = [averaging.averageable(each).mean(averaging.axis) for each in values]
            baselines = [mean.nan_to_num(0.0, 0.0, 0.0) for mean in means]

    chunks = chunks_for_mean(sampler, f, whole, call.columns, whole.m, derivatives.order, report)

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
    sampler, inputs = call.sampler, dict(call.sampler.inputs)
    for name in sampler.definition.variant.per_path:
        values = inputs[name].unflatten(-1, (sampler.definition.shapes[name][0], -1))
        parts = [values[..., :first, :], values.index_select(-2, first + order), values[..., end:, :]]
        inputs[name] = torch.cat(parts, -2).flatten(-2)
    noise = None if whole.noise is None else whole.noise.index_select(0, order)
    return call._replace(sampler=sampler.with_inputs(inputs)), whole._replace(noise=noise)
