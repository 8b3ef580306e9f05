"""Renewal processes, and self-exciting ones."""

import math
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.ir._arrays import filled, folded, gather, pattern, positions
from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._domain import Condition, finite, increasing, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs, discrete, side_by_side
from torch_tensor0.modelling._arguments import parameter
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._matrices import identity_like
from torch_tensor0.modelling.dynamics._root_slopes import without_slope
from torch_tensor0.modelling.dynamics._self_excitation import excited_wait, signed_wait
from torch_tensor0.modelling.sources._event_rates import (
    CHANGING_RATE,
    ChangingRate,
    Pieces,
    sources_with_rate,
    take_event_rate,
)
from torch_tensor0.modelling.sources._events import (
    Entries,
    Event,
    event_count,
    event_horizon,
    event_outputs,
    event_result,
    event_sources,
    most_events,
    next_renewal,
    prepare_events,
)
from torch_tensor0.modelling.sources._kernel_laws import LawSpec
from torch_tensor0.modelling.sources._law_arguments import Law, law_argument
from torch_tensor0.processes._process import Key, Points, Process, definition_of

# Each pair of components has a state and a clock.
_MAX_COMPONENTS = 64


class Events(NamedTuple):
    """Event times from the origin 0, padded with infinity, and the number of events after the origin."""

    times: Tensor
    count: Tensor  # type: ignore[assignment]


class _Renewal(Process):
    _sources = staticmethod(event_sources)
    _prepare = staticmethod(prepare_events)

    @staticmethod
    def _declare(family: Family, waits: LawSpec, sizes: LawSpec, entries: Entries, **inputs: Any) -> Outputs:
        return event_outputs(family, next_renewal(family, waits, sizes, inputs), entries, inputs)


class Poisson(Process):
    r"""The arrival times of a Poisson process. :class:`PoissonSubordinator` gives its counts on a grid.

    .. math:: T_k = T_{k-1} + E_k / \lambda, \qquad E_k \sim \mathrm{Exp}(1)

    Returns:
        With ``n``, ``sample_par(m)`` gives times of shape ``(m, n)``, the first of them 0. With ``t_max`` it
        gives ``Events(times, count)``: rows padded with infinity, and the number of events in each.

    Example:
        >>> from torch_tensor0.processes import Poisson
        >>> times, count = Poisson(3.0, t_max=2.0, seed=0).sample_par(100_000)
        >>> round(count.double().mean().item(), 1)
        6.0
        >>> round(Poisson(lambda t: 4 * t, t_max=2.0, seed=0).sample_par(10_000).count.double().mean().item())
        8
    """

    lambda_: Value = parameter("The rate of events, per unit of time." + CHANGING_RATE, positive)
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _sources = staticmethod(sources_with_rate)
    _result = staticmethod(event_result(None, Events))

    @staticmethod
    def _prepare(draft: Draft) -> None:
        prepare_events(draft)
        take_event_rate(draft, "lambda_")

    @staticmethod
    def _declare(
        family: Family, waits: LawSpec, entries: Entries, pieces: Pieces | None, **inputs: Any
    ) -> Outputs:
        if pieces is None:
            return event_outputs(family, next_renewal(family, waits, (), inputs), entries, inputs)
        rate = ChangingRate(family, pieces, inputs)
        wait = rate.wait()
        return rate.finished(wait, event_outputs(family, Event(wait), entries, inputs))


class CustomJt(_Renewal):
    r"""The arrival times of a renewal process (Cox 1962), whose waits are independent and have any law.

    .. math:: T_k = T_{k-1} + W_k, \qquad W_k > 0

    Returns:
        With ``n``, ``sample_par(m)`` gives times of shape ``(m, n)``, the first of them 0. With ``t_max`` it
        gives ``Events(times, count)``: rows padded with infinity, and the number of events in each.
    """

    distribution: Law = law_argument("The law of a wait W between events.", "waits")
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _result = staticmethod(event_result(None, Events))


class CompoundPaths(NamedTuple):
    """Arrival times, the running sum of the sizes, and the sizes. Each starts with 0."""

    times: Tensor
    sums: Tensor
    sizes: Tensor


class CompoundEvents(NamedTuple):
    """Arrival times up to a horizon, the running sum of the sizes, the sizes, and the number of events.

    Past ``count``, times are infinite, sizes are 0, and sums stay as they are.
    """

    times: Tensor
    sums: Tensor
    sizes: Tensor
    count: Tensor  # type: ignore[assignment]


class CompoundPoisson(_Renewal):
    r"""A compound Poisson process, event by event: Poisson arrivals T with independent sizes Y.

    .. math:: T_k = T_{k-1} + E_k / \lambda, \qquad X_k = X_{k-1} + Y_k

    Returns:
        With ``n``, ``sample_par(m)`` gives ``CompoundPaths(times, sums, sizes)``: T, X and Y, each of shape
        ``(m, n)`` and starting with 0. With ``t_max``, ``CompoundEvents`` has padded rows and adds ``count``.
    """

    distribution: Law = law_argument("The law of a size Y.")
    lambda_: Value = parameter("The rate of events, per unit of time.", positive)
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _result = staticmethod(event_result(CompoundPaths, CompoundEvents))


class CompoundCustom(_Renewal):
    r"""A renewal-reward process, event by event: independent waits W and sizes Y, each of any law.

    .. math:: T_k = T_{k-1} + W_k, \qquad X_k = X_{k-1} + Y_k

    Returns:
        With ``n``, ``sample_par(m)`` gives ``CompoundPaths(times, sums, sizes)``: T, X and Y, each of shape
        ``(m, n)`` and starting with 0. With ``t_max``, ``CompoundEvents`` has padded rows and adds ``count``.
    """

    jumps_distribution: Law = law_argument("The law of a size Y.")
    jump_times_distribution: Law = law_argument("The law of a wait W between events.", "waits")
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _result = staticmethod(event_result(CompoundPaths, CompoundEvents))


class Hawkes(Process):
    r"""The event times of a self-exciting Hawkes (1971) process, exactly.

    .. math:: \lambda(t) = \max\Big(0,\; \mu + (\lambda_0 - \mu)\,e^{-\beta t}
        + \sum_{T_k < t} \alpha\,e^{-\beta (t - T_k)}\Big), \qquad \alpha < \beta

    If ``mu`` changes with time, the second term has its value at time 0. At a ``mu`` of 0 the events die out:
    times that never come are infinite, and derivatives are NaN.

    Returns:
        With ``n``, ``sample_par(m)`` gives times of shape ``(m, n)``, the first of them 0. With ``t_max`` it
        gives ``Events(times, count)``: rows padded with infinity, and the number of events in each.

    Example:
        >>> from torch_tensor0.processes import Hawkes
        >>> times, count = Hawkes(mu=1.0, alpha=1.0, beta=2.0, t_max=10.0, seed=0).sample_par(10_000)
        >>> round(count.double().mean().item())  # The baseline alone would give 10.
        19
    """

    mu: Value = parameter("The baseline intensity, in events per unit of time." + CHANGING_RATE, nonnegative)
    alpha: Value = parameter(
        "The jump of the intensity. The branching ratio is alpha / beta, and below 0 events inhibit.", finite
    )
    beta: Value = parameter("The speed at which the intensity decays to its baseline.", positive)
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()
    lambda0: Value | None = parameter("The intensity at time 0. None means mu.", nonnegative, default=None)

    _domain = increasing("alpha", "beta")
    _sources = staticmethod(sources_with_rate)
    _result = staticmethod(event_result(None, Events))

    @staticmethod
    def _prepare(draft: Draft) -> None:
        prepare_events(draft)
        take_event_rate(draft, "mu")

    @staticmethod
    def _declare(family: Family, entries: Entries, pieces: Pieces | None, **inputs: Any) -> Outputs:
        alpha, beta = inputs["alpha"], inputs["beta"]
        rate = None if pieces is None else ChangingRate(family, pieces, inputs)
        baseline = inputs["mu"] if rate is None else rate.start
        excess = family.state(inputs["lambda0"] - baseline if "lambda0" in inputs else 0.0)
        if rate is None:
            wait = _wait_at_one_baseline(family, excess, inputs)
        else:
            arrival = rate.wait(inhibition=lambda s: excess.min(0) * (-beta * s).exp())
            wait = arrival.min(excited_wait(family, excess.max(0), beta))
        family.advance(excess, excess * (-beta * wait).exp() + alpha)
        if rate is None and "lambda0" not in inputs:
            wait = _with_slope_at_zero(wait, excess, baseline, alpha, beta)
        outputs = event_outputs(family, Event(wait), entries, inputs)
        return outputs if rate is None else rate.finished(wait, outputs)


def _wait_at_one_baseline(family: Family, excess: Expr, inputs: dict[str, Expr]) -> Expr:
    """The wait of a Hawkes process whose intensity, before its floor, is ``excess`` above a constant mu."""
    mu, alpha, beta = inputs["mu"], inputs["alpha"], inputs["beta"]
    level = family.exponential()
    # The first of two clocks (Dassios and Zhao 2013), which serves unless the excess can be below 0.
    earliest = (mu > 0).where(level * (1 / mu), math.inf).min(excited_wait(family, excess.max(0), beta))
    is_signed = (mu > 0) & (lift(1.0) if "lambda0" in inputs else alpha < 0)
    wait = is_signed.where(signed_wait(level, mu, beta, excess, earliest), earliest)
    # Without a baseline, a mean also moves with the chance that an event comes at all.
    return without_slope(wait, mu + alpha + beta + inputs.get("lambda0", 0.0), mu == 0)


def _with_slope_at_zero(wait: Expr, excess: Expr, mu: Expr, alpha: Expr, beta: Expr) -> Expr:
    """The first of two clocks, with its derivative at alpha = 0, where no excited wait wins to carry it.

    That comes from the wait w as the root of mu w + excess (1 - exp(-beta w)) / beta = E. It is right to
    first order in the excess, and the NaN stands for the second.
    """
    slope = node("steer", (-beta * wait).expm1() * (1 / (beta * mu)), excess, math.nan)
    return node("steer", wait, (alpha == 0).where(node("scale", excess, slope), 0.0), 1.0)


class LabelledPaths(NamedTuple):
    """The times of all events, and the component of each. The origin has the label -1."""

    times: Tensor
    labels: Tensor


class LabelledEvents(NamedTuple):
    """Event times up to a horizon, the component of each, and the number of events after the origin.

    Past ``count``, times are infinite. Labels are -1 there and at the origin.
    """

    times: Tensor
    labels: Tensor
    count: Tensor  # type: ignore[assignment]


def _is_subcritical(alpha: Tensor, beta: Tensor) -> Tensor:
    """A matrix B >= 0 has a spectral radius below 1 just when (I - B) x = 1 has a positive solution."""
    solution = torch.linalg.inv_ex(identity_like(alpha) - (alpha / beta).nan_to_num(2.0)).inverse.sum(-1)
    return ((solution > 0) & solution.isfinite()).all(-1)


_SUBCRITICAL = Condition(
    ("alpha", "beta"), "must give alpha / beta a spectral radius below 1", _is_subcritical, is_whole=True
)


class MultivariateHawkes(Process):
    r"""D Hawkes (1971) processes that excite each other, exactly, with a decay for each pair.

    .. math:: \lambda_i(t) = \mu_i + \sum_j \sum_{T \text{ of } j} \alpha_{ij}\,e^{-\beta_{ij} (t - T)}

    Row i is the component that is excited, and column j the one whose event excites it. The spectral radius
    of ``alpha / beta`` is below 1.

    Returns:
        With ``n``, ``sample_par(m)`` gives ``LabelledPaths(times, labels)``, each of shape ``(m, n)``: the
        events of all components in order, after the origin 0 with the label -1. With ``t_max``,
        ``LabelledEvents`` has padded rows and adds ``count``. :meth:`sample` splits one path by component.
    """

    mu: Value = parameter("The baseline intensity of each component, of length D.", positive)
    alpha: Value = parameter("The jumps of the intensities, a D x D matrix.", nonnegative)
    beta: Value = parameter("The speeds at which those jumps decay, a D x D matrix.", positive)
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _domain = (_SUBCRITICAL,)
    _sources = staticmethod(event_sources)
    _result = staticmethod(event_result(LabelledPaths, LabelledEvents))

    @staticmethod
    def _prepare(draft: Draft) -> None:
        prepare_events(draft)
        size = draft.length_of("mu", "alpha", "beta", most=_MAX_COMPONENTS)
        draft.set_shape((size,), "mu")
        draft.set_shape((size, size), "alpha", "beta")

    def sample(
        self, *, at: Points | None = None, at_times: Value | None = None, key: Key | None = None
    ) -> Any:
        """One path, as a list with a vector of event times for each component. Each vector starts with 0.

        If the parameters are a batch or ``at`` is given, the result is a named tuple, as in ``sample_par``.
        """
        events = super().sample(at=at, at_times=at_times, key=key)
        if self.batch_shape or at is not None:
            return events
        return [
            torch.cat([events.times[:1], events.times[events.labels == i]])
            for i in range(definition_of(self).shapes["mu"][0])
        ]

    @staticmethod
    def _declare(family: Family, entries: Entries, **inputs: Any) -> Outputs:
        mu, alpha, beta = (inputs[name].array for name in ("mu", "alpha", "beta"))
        size, pairs = mu.size, beta.size
        excess = family.state(filled(0.0, pairs))
        clocks = side_by_side(family, pairs, lambda each: excited_wait(each, excess, beta))
        baselines = side_by_side(family, size, Family.exponential) * (1 / mu)
        transposed = pattern(pairs, lambda place: place * size - np.floor(place / size) * (pairs - 1))
        earliest = baselines.min(folded(gather(clocks, transposed), Expr.min, size))
        wait = folded(earliest, Expr.min)
        label = discrete(folded((earliest == wait).where(positions(size), size - 1), Expr.min), wait)
        columns = pattern(pairs, lambda place: place - np.floor(place / size) * size)
        family.advance(excess, excess * (-beta * wait).exp() + (label == columns) * alpha)
        return event_outputs(family, Event(wait, label=label), entries, inputs)
