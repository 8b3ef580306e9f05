"""Renewal processes, and self-exciting ones."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._domain import Condition, increasing, nonnegative, positive
from torch_tensor0.engine.tracing._family import Family, discrete
from torch_tensor0.modelling._parameters import Value, vector_length
from torch_tensor0.modelling.dynamics._matrices import identity_like, rows_of
from torch_tensor0.modelling.sources._kernel_laws import LawSpec
from torch_tensor0.processes._events import Event, EventProcess
from torch_tensor0.processes._law_arguments import Law, law_argument
from torch_tensor0.processes._model import Key
from torch_tensor0.processes._process import Common, Points

# Each pair of components has a state and a clock.
_MAX_COMPONENTS = 64


class Poisson(EventProcess):
    r"""The arrival times of a Poisson process of rate ``lambda_``, from the origin 0.

    .. math:: T_k = T_{k-1} + E_k / \lambda

    With ``n`` it gives that many entries. With ``t_max`` it gives ``(times, count)``: every event up to then.
    """

    _domain = positive("lambda_")
    _next_event = staticmethod(EventProcess._next_renewal)

    def __init__(
        self,
        lambda_: Value,
        n: int | None = None,
        t_max: Value | None = None,
        *,
        max_events: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(n, t_max, max_events, {"lambda_": lambda_}, common)


class CustomJt(EventProcess):
    r"""The arrival times of a renewal process (Cox 1962) whose waits W have the law ``distribution``.

    .. math:: T_k = T_{k-1} + W_k, \qquad W_k > 0

    See :class:`Poisson`.
    """

    _domain = ()
    _next_event = staticmethod(EventProcess._next_renewal)

    def __init__(
        self,
        distribution: Law,
        n: int | None = None,
        t_max: Value | None = None,
        *,
        max_events: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            n,
            t_max,
            max_events,
            {},
            common,
            law_argument("CustomJt", "distribution", distribution, is_wait=True),
        )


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


class CompoundPoisson(EventProcess):
    r""":class:`Poisson` arrivals with independent sizes Y from ``distribution``.

    .. math:: T_k = T_{k-1} + E_k / \lambda, \qquad X_k = X_{k-1} + Y_k

    It gives ``(times, sums, sizes)``, and with ``t_max`` also ``count``.
    """

    _domain = positive("lambda_")
    _next_event = staticmethod(EventProcess._next_renewal)
    _results = CompoundPaths, CompoundEvents

    def __init__(
        self,
        distribution: Law,
        lambda_: Value,
        n: int | None = None,
        t_max: Value | None = None,
        *,
        max_events: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        sizes = law_argument("CompoundPoisson", "distribution", distribution)
        super().__init__(n, t_max, max_events, {"lambda_": lambda_}, common, sizes=sizes)


class CompoundCustom(EventProcess):
    r"""A renewal-reward process: :class:`CompoundPoisson` with waits W from ``jump_times_distribution``.

    .. math:: T_k = T_{k-1} + W_k, \qquad X_k = X_{k-1} + Y_k
    """

    _domain = ()
    _next_event = staticmethod(EventProcess._next_renewal)
    _results = CompoundPaths, CompoundEvents

    def __init__(
        self,
        jumps_distribution: Law,
        jump_times_distribution: Law,
        n: int | None = None,
        t_max: Value | None = None,
        *,
        max_events: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        sizes = law_argument("CompoundCustom", "jumps_distribution", jumps_distribution)
        waits = law_argument(
            "CompoundCustom", "jump_times_distribution", jump_times_distribution, is_wait=True
        )
        super().__init__(n, t_max, max_events, {}, common, waits, sizes)


def _excited_wait(family: Family, excess: Expr, beta: Expr) -> Expr:
    """Until the first event of an intensity that decays from ``excess``, which may never come."""
    share = beta * family.exponential() / excess
    return (share < 1).where((-share).log1p() * (-1 / beta), math.inf)


def hawkes_step(family: Family, mu: Expr, alpha: Expr, beta: Expr, excess: Expr) -> list[Expr]:
    """The next wait, and the intensity above ``mu`` just after it (Dassios and Zhao 2013)."""
    wait = (family.exponential() * (1 / mu)).min(_excited_wait(family, excess, beta))
    return [wait, excess * (-beta * wait).exp() + alpha]


class Hawkes(EventProcess):
    r"""The event times of a Hawkes (1971) process, exactly and without rejection. See :class:`Poisson`.

    .. math:: \lambda(t) = \mu + \sum_{T_k < t} \alpha\,e^{-\beta (t - T_k)}, \qquad 0 \le \alpha < \beta

    ``alpha`` is the jump of the intensity, so the branching ratio is ``alpha / beta``.
    """

    _domain = positive("mu", "beta") + nonnegative("alpha") + increasing("alpha", "beta")

    def __init__(
        self,
        mu: Value,
        alpha: Value,
        beta: Value,
        n: int | None = None,
        t_max: Value | None = None,
        *,
        max_events: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(n, t_max, max_events, {"mu": mu, "alpha": alpha, "beta": beta}, common)

    @staticmethod
    def _next_event(family: Family, waits: LawSpec, sizes: LawSpec, inputs: Mapping[str, Expr]) -> Event:
        mu, alpha, beta, excess = inputs["mu"], inputs["alpha"], inputs["beta"], family.state(0.0)
        wait, updated = hawkes_step(family, mu, alpha, beta, excess)
        family.advance(excess, updated)
        # At alpha = 0 no excited wait wins, so none can carry the derivative in alpha. It comes from the wait
        # w as the root of mu w + excess (1 - exp(-beta w)) / beta = E instead. That is right to first order
        # in the excess, and the NaN stands for the second.
        slope = node("steer", (-beta * wait).expm1() * (1 / (beta * mu)), excess, math.nan)
        return Event(node("steer", wait, (alpha == 0).where(node("scale", excess, slope), 0.0), 1.0))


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


class MultivariateHawkes(EventProcess):
    r"""D Hawkes (1971) processes that excite each other, exactly, with a decay for each pair.

    .. math:: \lambda_i(t) = \mu_i + \sum_j \sum_{T \text{ of } j} \alpha_{ij}\,e^{-\beta_{ij} (t - T)}

    A row is the component that is excited. ``sample_par`` gives ``(times, labels)`` for all components
    together, and with ``t_max`` also ``count``. ``sample`` gives a list of D vectors of times, each from 0,
    unless the parameters are a batch or ``at`` is given.
    """

    _domain = (
        *positive("mu", "beta"),
        *nonnegative("alpha"),
        Condition(
            ("alpha", "beta"),
            "must give alpha / beta a spectral radius below 1",
            _is_subcritical,
            is_whole=True,
        ),
    )
    _results = LabelledPaths, LabelledEvents

    def __init__(
        self,
        mu: Value,
        alpha: Value,
        beta: Value,
        n: int | None = None,
        t_max: Value | None = None,
        *,
        max_events: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        parameters = {"mu": mu, "alpha": alpha, "beta": beta}
        size = vector_length("MultivariateHawkes", parameters, _MAX_COMPONENTS)
        shapes = {"mu": (size,), "alpha": (size, size), "beta": (size, size)}
        super().__init__(n, t_max, max_events, parameters, common, shapes=shapes)

    def sample(
        self, *, at: Points | None = None, at_times: Value | None = None, key: Key | None = None
    ) -> Any:
        events = super().sample(at=at, at_times=at_times, key=key)
        if self.batch_shape or at is not None:
            return events
        return [
            torch.cat([events.times[:1], events.times[events.labels == i]])
            for i in range(self._shapes["mu"][0])
        ]

    @staticmethod
    def _next_event(
        family: Family, waits: LawSpec, sizes: LawSpec, inputs: Mapping[str, list[Expr]]
    ) -> Event:
        size = len(inputs["mu"])
        excess = [family.state(0.0) for _ in inputs["beta"]]
        clocks = rows_of(
            [_excited_wait(family, *pair) for pair in zip(excess, inputs["beta"], strict=True)], size
        )
        wait, label = lift(math.inf), lift(0.0)
        for i, mu in enumerate(inputs["mu"]):
            earliest = reduce(Expr.min, clocks[i], family.exponential() * (1 / mu))
            wait, label = wait.min(earliest), (earliest < wait).where(i, label)
        label = discrete(label, wait)
        jumps = [(label == pair % size) * alpha for pair, alpha in enumerate(inputs["alpha"])]
        rows = zip(excess, inputs["beta"], jumps, strict=True)
        family.advance_all(excess, [old * (-beta * wait).exp() + jump for old, beta, jump in rows])
        return Event(wait, label=label)
