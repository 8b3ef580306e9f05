"""Multilevel Monte Carlo (Giles 2008): a mean in continuous time, from a sum over ever finer grids."""

import math
import numbers
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.finance._allocation import bias_of, is_too_large, paths_for_belief, paths_for_error
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._refinement import most_points, obstacle_to_coupling
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._library import native
from torch_tensor0.ops._modes import is_readable, transforms_active
from torch_tensor0.processes._process import Key, Payoff, Points, Process, definition_of, key_of, values_of
from torch_tensor0.sampling._derivatives import Derivatives, derivatives_from
from torch_tensor0.sampling._estimates import Estimate
from torch_tensor0.sampling._levels import ROUND, LevelSample, Problem
from torch_tensor0.sampling._points import Located, selection_of
from torch_tensor0.sampling._question import Question

# A bias is told from the fall of the means, which takes two corrections.
_FIRST_FINEST = 2
_HIGHEST_LEVEL = 30
# The paths from which a level's variance is first estimated.
_PILOT_PATHS = 2048
# Derivatives are drawn anew whenever a level grows, so it grows by this factor more than they ask for.
_MARGIN = 1.25


class Level(NamedTuple):
    """One term of a multilevel estimate: the payoff at level 0, and later its change as the steps double.

    Attributes:
        steps: The number of steps of its finer grid.
        paths: The number of paths that it used.
        mean: The mean of the term.
        variance: The variance of the term on one path. For antithetic paths, twice that of a pair's mean.
        greeks: For each tensor of ``wrt``, an :class:`~torch_tensor0.Estimate` of the mean's derivative.
    """

    steps: int
    paths: int
    mean: Any
    variance: Any
    greeks: tuple[Any, ...]


class MultilevelEstimate(NamedTuple):
    """The result of :func:`multilevel` and of :func:`fixed_levels`.

    If the payoff returns a dict, each estimate or tensor here is a dict of them.

    Attributes:
        estimate: The mean on the finest grid with its standard error, as an :class:`~torch_tensor0.Estimate`.
        bias: The estimated distance from the mean on the finest grid to that in continuous time.
        greeks: For each tensor of ``wrt``, an estimate of the derivative on the finest grid.
        greek_biases: For each of those, the estimated distance to the derivative in continuous time.
        levels: The :class:`Level` of each term, from the coarsest on.
    """

    estimate: Any
    bias: Any
    greeks: tuple[Any, ...]
    greek_biases: tuple[Any, ...]
    levels: tuple[Level, ...]


class _Goal(NamedTuple):
    """The root mean square errors to reach, and the work that may be spent on it."""

    error: float
    greek_errors: list[float]  # For each tensor of wrt, or empty.
    max_level: int
    max_steps: float


class _Aim(NamedTuple):
    """Estimates that have to meet targets."""

    name: str
    terms: Estimate  # With a row for each level.
    targets: Tensor | float
    fewest: Tensor  # The paths of each level, whatever its variance.
    margin: float  # The factor on the paths of a level that has too few.


@never_compiled
def multilevel(
    process: Process,
    f: Payoff,
    target_error: float,
    *,
    wrt: Sequence[Tensor] = (),
    greek_errors: float | Sequence[float] | None = None,
    jacobian: bool = False,
    at: Points | None = None,
    at_times: Value | None = None,
    key: Key | None = None,
    max_level: int = 16,
    max_steps: float = 1e12,
) -> MultilevelEstimate:
    """The mean of ``f`` in continuous time, to a root mean square error, by multilevel Monte Carlo.

    The grid of ``process`` is level 0, and each further level halves the steps. ``f`` always sees the points
    of level 0, whereas running statistics see every step. Paths and levels are added until the standard
    error and the estimated bias together meet the target. The results have no derivatives of their own.

    Args:
        process: A model that draws its noise step by step.
        f: The payoff: a function of a chunk of paths with a result for each, as in ``Process.expectation``.
        target_error: The root mean square error that each entry of the mean may have.
        wrt: Tensors in which to take derivatives, as in ``Process.greeks``.
        greek_errors: The root mean square error that each entry of a derivative may have: one number, or one
            for each tensor of ``wrt``. By default they have the errors that the paths of the mean give them.
        jacobian: Give each entry of the mean its own derivatives, and not those of the entries' sum.
        at: The indices of the points of level 0 that ``f`` sees. All by default.
        at_times: The times of those points, in place of ``at``.
        key: An int or a key tensor that fixes the paths.
        max_level: The most times that the steps may be halved.
        max_steps: The most steps that all paths together may take.

    Returns:
        A :class:`MultilevelEstimate`, with the mean, its standard error and bias, and any Greeks.

    Raises:
        ValueError: If a target cannot be met within ``max_level`` and ``max_steps``.

    Example:
        >>> from torch_tensor0 import finance
        >>> from torch_tensor0.processes import Gbm
        >>> euler = Gbm(0.0, 0.2, n=2, x0=100.0, scheme="euler")
        >>> call = finance.multilevel(euler, lambda s: (s[:, -1] - 100).relu(), 0.02, key=1)
        >>> bool(abs(call.estimate.mean - 7.966) < 0.06)
        True
    """
    derivatives = _derivatives(wrt, jacobian)
    goal = _Goal(
        _positive("target_error", target_error),
        _greek_errors(greek_errors, len(derivatives.wrt) if derivatives else 0),
        as_int_within("multilevel: max_level", max_level, _FIRST_FINEST, _HIGHEST_LEVEL),
        _positive("max_steps", max_steps),
    )
    problem = _problem("multilevel", process, f, at, at_times, key, derivatives)
    samples: list[LevelSample] = []
    while wanted := _paths_wanted(problem, samples, goal):
        _check_work(problem, wanted, goal)
        samples += [_sample(problem, level) for level in range(len(samples), len(wanted))]
        for paths, sample in zip(wanted, samples, strict=True):
            sample.extend_to(_rounded(paths))
    return _result(problem, samples)


@never_compiled
def fixed_levels(
    process: Process,
    f: Payoff,
    paths: Sequence[int],
    *,
    wrt: Sequence[Tensor] = (),
    jacobian: bool = False,
    at: Points | None = None,
    at_times: Value | None = None,
    key: Key | None = None,
) -> MultilevelEstimate:
    """A multilevel Monte Carlo estimate of the mean of ``f``, with a given number of paths on each level.

    Unlike :func:`multilevel`, it has no target. Use it to measure rates of convergence, or to repeat a run.

    Args:
        process: A model that draws its noise step by step. Its grid is level 0, and each further level halves
            the steps.
        f: The payoff: a function of a chunk of paths with a result for each, as in ``Process.expectation``.
        paths: The number of paths of each level, for at least three levels. Each is rounded up to a multiple
            of 512.
        wrt: Tensors in which to take derivatives, as in ``Process.greeks``.
        jacobian: Give each entry of the mean its own derivatives, and not those of the entries' sum.
        at: The indices of the points of level 0 that ``f`` sees. All by default.
        at_times: The times of those points, in place of ``at``.
        key: An int or a key tensor that fixes the paths.

    Returns:
        A :class:`MultilevelEstimate`, whose ``levels`` have the mean and the variance of each level.

    Example:
        >>> from torch_tensor0 import finance
        >>> from torch_tensor0.processes import Gbm
        >>> euler = Gbm(0.0, 0.2, n=9, scheme="euler")
        >>> levels = finance.fixed_levels(euler, lambda s: s[:, -1], [20_000] * 3, key=1).levels
        >>> [level.steps for level in levels], round(float(levels[1].variance / levels[2].variance))
        ([8, 16, 32], 2)
    """
    counts = paths.tolist() if hasattr(paths, "tolist") else paths
    if not isinstance(counts, Sequence) or not _FIRST_FINEST < len(counts) <= _HIGHEST_LEVEL + 1:
        raise ValueError(
            f"fixed_levels: paths must list a number for each of {_FIRST_FINEST + 1} to "
            f"{_HIGHEST_LEVEL + 1} levels, got {paths!r}."
        )
    counts = [as_int_within("fixed_levels: each of paths", each, 1, native.MAX_PATH_INDEX) for each in counts]
    derivatives = _derivatives(wrt, jacobian)
    problem = _problem("fixed_levels", process, f, at, at_times, key, derivatives)
    _check_grid(problem, len(counts) - 1)
    samples = [_sample(problem, level) for level in range(len(counts))]
    for count, sample in zip(counts, samples, strict=True):
        sample.extend_to(_rounded(count))
    return _result(problem, samples)


def _positive(name: str, value: Any) -> float:
    number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 < float(number) < math.inf:
        raise ValueError(f"multilevel: {name} must be a finite number above 0, got {value!r}.")
    return float(number)


def _greek_errors(given: Any, count: int) -> list[float]:
    if given is None:
        return []
    listed = given.tolist() if hasattr(given, "tolist") else given
    errors = listed if isinstance(listed, (list, tuple)) else [listed] * count
    if not count or len(errors) != count:
        raise ValueError(
            f"multilevel: greek_errors is {given!r}, but wrt has {count} tensors. Give wrt, and one number "
            "or one for each."
        )
    return [_positive("each of greek_errors", error) for error in errors]


def _derivatives(wrt: Any, jacobian: Any) -> Derivatives | None:
    tensors = [wrt] if isinstance(wrt, Tensor) else list(wrt)
    if any(isinstance(tensor, Tensor) and tensor.is_complex() for tensor in tensors):
        raise TypeError("wrt must list real tensors. Build a complex one from its two parts.")
    return derivatives_from(tensors, 1, jacobian) if tensors else None


def _problem(
    call: str,
    process: Process,
    f: Payoff,
    at: Any,
    at_times: Any,
    key: Key | None,
    derivatives: Derivatives | None,
) -> Problem:
    if not isinstance(process, Process):
        raise TypeError(f"{call}: process must be a model from torch_tensor0.processes, got {process!r}.")
    if not callable(f):
        raise TypeError(f"{call}: f must be a function of the paths, got {f!r}.")
    definition = definition_of(process)
    with torch.inference_mode(False), torch.enable_grad():  # A list of tensors is put together here.
        values = values_of(process)
    if obstacle := obstacle_to_coupling(definition):
        raise ValueError(f"{call}: this {values.owner} {obstacle}")
    columns = selection_of(definition, values, at, at_times)
    if isinstance(columns, Located) or transforms_active() or not is_readable(values.like):
        raise RuntimeError(
            f"{call} reads its results as it goes, so it cannot be traced, captured or transformed. Call it "
            "outside, and pass wrt for derivatives."
        )
    points = list(range(definition.n)) if columns is None else columns
    question = Question(call, f, None, Tensor)
    return Problem(definition, values, question, points, key_of(process, key), derivatives)


def _check_grid(problem: Problem, level: int) -> None:
    if problem.steps(level) >= (most := most_points(problem.definition)):
        raise ValueError(
            f"{problem.question.call}: level {level} would have {problem.steps(level)} steps, but "
            f"{problem.values.owner} takes at most {most} points."
        )


def _rounded(paths: float) -> int:
    return math.ceil(paths / ROUND) * ROUND


def _sample(problem: Problem, level: int) -> LevelSample:
    _check_grid(problem, level)
    return LevelSample(problem, level)


def _paths_wanted(problem: Problem, samples: list[LevelSample], goal: _Goal) -> list[float] | None:
    """The paths that each level should have next, perhaps with a new level. None once the goal is met."""
    if not samples:
        return [_PILOT_PATHS] * (_FIRST_FINEST + 1)
    drawn: list[float] = [sample.paths for sample in samples]
    costs = [problem.cost(level) for level in range(len(samples))]
    for name, terms, targets, fewest, margin in _aims(samples, goal, costs):
        if not all(are_finite := terms.stderr.isfinite().all(-1).tolist()):
            raise ValueError(
                f"multilevel: {name} is not finite on some paths of level {are_finite.index(False)}. If the "
                "scheme fails on so coarse a grid, give the process more points."
            )
        variances = terms.stderr.square() * terms.stderr.new_tensor(drawn).unsqueeze(-1)
        needed = paths_for_error(variances, costs, targets).clamp(min=fewest).tolist()
        wanted = [paths * margin if paths > own else own for paths, own in zip(needed, drawn, strict=True)]
        if wanted != drawn:
            return wanted
        bias = bias_of(*terms)
        if (is_over := is_too_large(bias, targets)).any():
            if len(samples) <= goal.max_level:
                return [*drawn, _PILOT_PATHS]
            raise ValueError(
                f"multilevel: at max_level = {goal.max_level}, with {problem.steps(goal.max_level)} steps, "
                f"the bias of {name} is still about {bias[is_over].max().item():.3g}, which is over half its "
                "target. Raise one of the two, or check that f has a limit on finer grids."
            )
    return None


def _aims(samples: list[LevelSample], goal: _Goal, costs: list[int]) -> Iterator[_Aim]:
    """The mean, and then any derivatives with a target. They cost more, so they wait until it is settled."""
    fewest = paths_for_belief(torch.stack([sample.largest for sample in samples]), costs, goal.error)
    yield _Aim("f", _means(samples), goal.error, fewest, 1.0)
    if goal.greek_errors:
        pairs = zip(samples[0].greeks(), cycle(goal.greek_errors))
        targets = _in_a_row([torch.full_like(each.mean, error) for each, error in pairs])
        yield _Aim("a derivative", _slopes(samples), targets, fewest, _MARGIN)


def _check_work(problem: Problem, paths: Sequence[float], goal: _Goal) -> None:
    steps = sum(count * problem.cost(level) for level, count in enumerate(paths))
    if steps > goal.max_steps:
        raise ValueError(
            f"multilevel: the target needs about {steps:.2g} steps or more, but max_steps is "
            f"{goal.max_steps:g}. Raise that, target_error or any greek_errors."
        )


def _means(samples: list[LevelSample]) -> Estimate:
    """The estimates of the levels, with a row for each."""
    errors = [(sample.variance / sample.paths).sqrt() for sample in samples]
    return Estimate(torch.stack([sample.mean for sample in samples]), torch.stack(errors))


def _slopes(samples: list[LevelSample]) -> Estimate:
    """The derivatives of the levels, with a row for each, which has the entries of all in turn."""
    rows = [[_in_a_row(parts) for parts in zip(*sample.greeks(), strict=True)] for sample in samples]
    return Estimate(*map(torch.stack, zip(*rows, strict=True)))


def _in_a_row(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _total(terms: Estimate) -> Estimate:
    """The sum of independent estimates, which lie along the first axis."""
    return Estimate(terms.mean.sum(0), torch.linalg.vector_norm(terms.stderr, dim=0))


def _result(problem: Problem, samples: list[LevelSample]) -> MultilevelEstimate:
    structured, first = problem.question.structured, samples[0]
    wrt = problem.derivatives.wrt if problem.derivatives else []

    def payoffs(row: Tensor) -> list[Tensor]:
        return [part.to(dtype) for part, dtype in zip(_cut(row, first.shapes), first.dtypes, strict=True)]

    def slopes(row: Tensor) -> list[Tensor]:
        parts = _cut(row, [each.mean.shape for each in first.greeks()])
        return [part.to(tensor) for part, tensor in zip(parts, cycle(wrt))]

    def by_tensor(parts: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(structured(parts[place :: len(wrt)]) for place in range(len(wrt)))

    def greeks(mean: Tensor, stderr: Tensor) -> tuple[Any, ...]:
        return by_tensor(list(map(Estimate, slopes(mean), slopes(stderr))))

    means = _means(samples)
    terms = _slopes(samples) if wrt else Estimate(means.mean[:, :0], means.stderr[:, :0])
    levels = [
        Level(
            problem.steps(level),
            sample.paths,
            structured(payoffs(sample.mean)),
            structured(payoffs(sample.variance)),
            greeks(terms.mean[level], terms.stderr[level]),
        )
        for level, sample in enumerate(samples)
    ]
    return MultilevelEstimate(
        structured(list(map(Estimate, *map(payoffs, _total(means))))),
        structured(payoffs(bias_of(*means))),
        greeks(*_total(terms)),
        by_tensor(slopes(bias_of(*terms))),
        tuple(levels),
    )


def _cut(row: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = row.split([math.prod(shape) for shape in shapes]) if shapes else ()
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
