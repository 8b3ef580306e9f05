"""Renewal processes, and self-exciting ones."""

import math
from dataclasses import KW_ONLY
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._domain import Condition, increasing, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, Outputs, discrete
from torch_tensor0.modelling._arguments import parameter
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._matrices import identity_like, rows_of
from torch_tensor0.modelling.dynamics._self_excitation import excited_wait, hawkes_step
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
    """Times from 0, padded with infinity, and the number of events after that origin."""

    times: Tensor
    count: Tensor  # type: ignore[assignment]


def _renewals(family: Family, waits: LawSpec, sizes: LawSpec, entries: Entries, **inputs: Any) -> Outputs:
    return event_outputs(family, next_renewal(family, waits, sizes, inputs), entries, inputs)


class Poisson(Process):
    r"""The arrival times of a Poisson process of rate ``lambda_``, from the origin 0.

    .. math:: T_k = T_{k-1} + E_k / \lambda

    With ``n`` it gives that many entries. With ``t_max`` it gives ``(times, count)``: every event up to then.
    """

    lambda_: Value = parameter("TODO", positive)
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _prepare = staticmethod(prepare_events)
    _sources = staticmethod(event_sources)
    _result = staticmethod(event_result(None, Events))
    _declare = staticmethod(_renewals)


class CustomJt(Process):
    r"""The arrival times of a renewal process (Cox 1962) whose waits W have the law ``distribution``.

    .. math:: T_k = T_{k-1} + W_k, \qquad W_k > 0

    See :class:`Poisson`.
    """

    distribution: Law = law_argument("TODO", "waits")
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _prepare = staticmethod(prepare_events)
    _sources = staticmethod(event_sources)
    _result = staticmethod(event_result(None, Events))
    _declare = staticmethod(_renewals)


class CompoundPaths(NamedTuple):
    """Arrival times, the running sum of the sizes, and the sizes. Each starts with 0."""

    times: Tensor
    sums: Tensor
    sizes: Tensor


class CompoundEvents(NamedTuple):
    """The same up to a horizon.

    Past ``count``, times are infinite, sizes are 0, and sums stay as they are.
    """

    times: Tensor
    sums: Tensor
    sizes: Tensor
    count: Tensor  # type: ignore[assignment]


class CompoundPoisson(Process):
    r""":class:`Poisson` arrivals with independent sizes Y from ``distribution``.

    .. math:: T_k = T_{k-1} + E_k / \lambda, \qquad X_k = X_{k-1} + Y_k

    It gives ``(times, sums, sizes)``, and with ``t_max`` also ``count``.
    """

    distribution: Law = law_argument("TODO")
    lambda_: Value = parameter("TODO", positive)
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _prepare = staticmethod(prepare_events)
    _sources = staticmethod(event_sources)
    _result = staticmethod(event_result(CompoundPaths, CompoundEvents))
    _declare = staticmethod(_renewals)


class CompoundCustom(Process):
    r"""A renewal-reward process: :class:`CompoundPoisson` with waits W from ``jump_times_distribution``.

    .. math:: T_k = T_{k-1} + W_k, \qquad X_k = X_{k-1} + Y_k
    """

    jumps_distribution: Law = law_argument("TODO")
    jump_times_distribution: Law = law_argument("TODO", "waits")
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _prepare = staticmethod(prepare_events)
    _sources = staticmethod(event_sources)
    _result = staticmethod(event_result(CompoundPaths, CompoundEvents))
    _declare = staticmethod(_renewals)


class Hawkes(Process):
    r"""The event times of a Hawkes (1971) process, exactly and without rejection. See :class:`Poisson`.

    .. math:: \lambda(t) = \mu + \sum_{T_k < t} \alpha\,e^{-\beta (t - T_k)}, \qquad 0 \le \alpha < \beta

    ``alpha`` is the jump of the intensity, so the branching ratio is ``alpha / beta``.
    """

    mu: Value = parameter("TODO", positive)
    alpha: Value = parameter("TODO", nonnegative)
    beta: Value = parameter("TODO", positive)
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _domain = increasing("alpha", "beta")
    _prepare = staticmethod(prepare_events)
    _sources = staticmethod(event_sources)
    _result = staticmethod(event_result(None, Events))

    @staticmethod
    def _declare(family: Family, entries: Entries, **inputs: Expr) -> Outputs:
        mu, alpha, beta, excess = inputs["mu"], inputs["alpha"], inputs["beta"], family.state(0.0)
        wait, updated = hawkes_step(family, mu, alpha, beta, excess)
        family.advance(excess, updated)
        # At alpha = 0 no excited wait wins, so none can carry the derivative in alpha. It comes from the wait
        # w as the root of mu w + excess (1 - exp(-beta w)) / beta = E instead. That is right to first order
        # in the excess, and the NaN stands for the second.
        slope = node("steer", (-beta * wait).expm1() * (1 / (beta * mu)), excess, math.nan)
        wait = node("steer", wait, (alpha == 0).where(node("scale", excess, slope), 0.0), 1.0)
        return event_outputs(family, Event(wait), entries, inputs)


class LabelledPaths(NamedTuple):
    """The times of all events, and the component of each. The origin has the label -1."""

    times: Tensor
    labels: Tensor


class LabelledEvents(NamedTuple):
    """The same up to a horizon. Past ``count``, times are infinite and labels are -1."""

    times: Tensor
    labels: Tensor
    count: Tensor  # type: ignore[assignment]


def _is_subcritical(alpha: Tensor, beta: Tensor) -> Tensor:
    """A matrix B >= 0 has a spectral radius below 1 just when (I - B) x = 1 has a positive solution."""
    solution = torch.linalg.inv_ex(identity_like(alpha) - (alpha / beta).nan_to_num(2.0)).inverse.sum(-1)
    return ((solution > 0) & solution.isfinite()).all(-1)


class MultivariateHawkes(Process):
    r"""D Hawkes (1971) processes that excite each other, exactly, with a decay for each pair.

    .. math:: \lambda_i(t) = \mu_i + \sum_j \sum_{T \text{ of } j} \alpha_{ij}\,e^{-\beta_{ij} (t - T)}

    A row is the component that is excited. ``sample_par`` gives ``(times, labels)`` for all components
    together, and with ``t_max`` also ``count``. ``sample`` gives a list of D vectors of times, each from 0,
    unless the parameters are a batch or ``at`` is given.
    """

    mu: Value = parameter("TODO", positive)
    alpha: Value = parameter("TODO", nonnegative)
    beta: Value = parameter("TODO", positive)
    n: int | None = event_count()
    t_max: Value | None = event_horizon()
    _: KW_ONLY
    max_events: int | None = most_events()

    _domain = (
        Condition(
            ("alpha", "beta"),
            "must give alpha / beta a spectral radius below 1",
            _is_subcritical,
            is_whole=True,
        ),
    )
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
        events = super().sample(at=at, at_times=at_times, key=key)
        if self.batch_shape or at is not None:
            return events
        return [
            torch.cat([events.times[:1], events.times[events.labels == i]])
            for i in range(definition_of(self).shapes["mu"][0])
        ]

    @staticmethod
    def _declare(family: Family, entries: Entries, **inputs: list[Expr]) -> Outputs:
        size = len(inputs["mu"])
        excess = [family.state(0.0) for _ in inputs["beta"]]
        clocks = rows_of(
            [excited_wait(family, *pair) for pair in zip(excess, inputs["beta"], strict=True)], size
        )
        wait, label = lift(math.inf), lift(0.0)
        for i, mu in enumerate(inputs["mu"]):
            earliest = reduce(Expr.min, clocks[i], family.exponential() * (1 / mu))
            wait, label = wait.min(earliest), (earliest < wait).where(i, label)
        label = discrete(label, wait)
        jumps = [(label == pair % size) * alpha for pair, alpha in enumerate(inputs["alpha"])]
        rows = zip(excess, inputs["beta"], jumps, strict=True)
        family.advance_all(excess, [old * (-beta * wait).exp() + jump for old, beta, jump in rows])
        return event_outputs(family, Event(wait, label=label), entries, inputs)
