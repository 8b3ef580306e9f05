"""Centred tempered stable processes."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, nonnegative, positive, turn_limit
from torch_tensor0.engine.tracing._family import Family, Outputs, discrete
from torch_tensor0.engine.tracing._in_torch import program_sqrt
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Source, Table
from torch_tensor0.modelling.dynamics._square_root_steps import SquareRoot
from torch_tensor0.modelling.sources._kernels import mean_decay
from torch_tensor0.modelling.sources._tempering import (
    REACH,
    bounded_series_moments,
    bounded_term,
    large_jump_mean,
    log_jump_below_one,
    needs_bounded_series,
    series_moments,
    series_term,
    small_jump_moment,
    standard_scale,
    thinned,
)
from torch_tensor0.processes._process import Process

_INDEX = (Condition(("alpha",), "must be above 0 and below 2", lambda alpha: (alpha > 0) & (alpha < 2)),)
_CLOCK_RUNS = Condition(
    ("v0", "kappa", "eta"), "must not hold the variance at 0", lambda v0, kappa, eta: v0 + kappa * eta > 0
)
# The parameters of Svcgmy that decide how many jumps it has.
_CLOCKED = ("lambda_plus", "lambda_minus", "alpha", "kappa", "eta", "j", "v0", "t")


def _series_tables(is_rapid: bool, /, *, alpha: Tensor, j: Tensor, t: Tensor, **given: Tensor) -> Tables:
    rates = given["lambda_plus"], given["lambda_minus"]
    if "d" in given:
        scales = given["d"] * given["p"], given["d"] * given["q"]
    else:
        scales = (given["c"] if "c" in given else standard_scale(alpha, rates, is_rapid),) * 2
    # Both sides go through at once, along a last axis, and in units of 1 / rate.
    c, rate = (torch.stack(torch.broadcast_tensors(*sides), -1) for sides in (scales, rates))
    alpha, j, t = (value.unsqueeze(-1) for value in (alpha, j, t))
    scale = c * rate**alpha
    draws = j / (2 * scale * t)
    log_cut = -(alpha * draws).log() / alpha
    is_bounded = needs_bounded_series(alpha, draws).any(-1, keepdim=True)
    plain = series_moments(alpha, log_cut.where(~is_bounded, 0.0), is_rapid)
    bounded = bounded_series_moments(alpha, draws, is_rapid)
    mean, variance = (torch.where(is_bounded, *pair) for pair in zip(bounded, plain, strict=True))
    drift = (scale / rate * mean).diff()
    deviation = program_sqrt((scale / rate**2 * variance).sum(-1, keepdim=True))
    limits = draws.where(is_bounded, log_cut - rate.log())
    return {"series": torch.cat([limits, is_bounded.to(drift.dtype), drift, deviation], -1)}


def _shot_noise(
    family: Family, is_rapid: bool, *, series: list[Expr], alpha: Expr, j: Expr, **given: Expr
) -> Outputs:
    h, (*limits, is_bounded, drift, deviation) = family.step_size(given["t"]), series
    rates, count = (given["lambda_plus"], given["lambda_minus"]), family.poisson(family.step_size(j))

    def sum_of(term: Callable[..., Expr], terms: Expr) -> Expr:
        return family.sums(terms, lambda: [term(family, alpha, limits, rates, is_rapid)])[0]

    # Only one of the two loops turns.
    jumps = sum_of(series_term, is_bounded.where(0.0, count))
    change = drift * h + deviation * h.sqrt() * family.normal() + jumps
    change = change + sum_of(bounded_term, is_bounded.where(count, 0.0))
    return {"x": given["x0"] + family.running_sum(change)}


def _limit_terms(draft: Draft) -> None:
    draft.limits.append(turn_limit(("j",), lambda j: j, draft.n))


def _series(*scales: str, is_rapid: bool = False) -> tuple[Source]:
    names = (*scales, "lambda_plus", "lambda_minus", "alpha", "j", "t")
    return (Table(_series_tables, names, Port("param", "series", 5), settings=(is_rapid,), takes_n=False),)


class _ShotNoise(Process):
    _domain = _INDEX
    _prepare = staticmethod(_limit_terms)

    @staticmethod
    def _declare(family: Family, **inputs: Any) -> Outputs:
        return _shot_noise(family, False, **inputs)


class Cgmy(_ShotNoise):
    r"""The centred CGMY process (Carr, Geman, Madan and Yor 2002), a tempered stable Levy process.

    .. math:: \nu(dx) = c\,e^{-\lambda_\pm |x|}\,|x|^{-1-\alpha}\,dx, \qquad 0 < \alpha < 2

    A path has terms of Rosinski's (2007) series, and a normal for the smaller jumps. Its mean and variance
    are exact for any ``j``. Where ``alpha`` is too small for that series to reach the small jumps, the terms
    are of one that does.
    """

    c: Value = parameter("The factor C of the Levy density, which scales the rate of jumps.", positive)
    lambda_plus: Value = parameter("The rate M at which upward jumps are tempered.", positive)
    lambda_minus: Value = parameter("The rate G at which downward jumps are tempered.", positive)
    alpha: Value = parameter("The index of stability, the paper's Y: above 0 and below 2.")
    n: int = grid_points()
    j: Value = parameter("The mean number of terms of the series in a path.", positive)
    x0: Value | None = parameter("The value at time 0, and so the mean.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = _series("c")


class KoBoL(_ShotNoise):
    r"""A centred tempered stable process with a weight for each side, drawn as :class:`Cgmy` is.

    .. math:: \nu(dx) = d\,(p\,1[x > 0] + q\,1[x < 0])\,e^{-\lambda_\pm |x|}\,|x|^{-1-\alpha}\,dx

    See Koponen (1995), and Boyarchenko and Levendorskii (2000).
    """

    d: Value = parameter("The factor of the Levy density, which scales the rate of jumps.", positive)
    p: Value = parameter("The weight of upward jumps.", positive)
    q: Value = parameter("The weight of downward jumps; p + q need not be 1.", positive)
    lambda_plus: Value = parameter("The rate at which upward jumps are tempered.", positive)
    lambda_minus: Value = parameter("The rate at which downward jumps are tempered.", positive)
    alpha: Value = parameter("The index of stability, above 0 and below 2.")
    n: int = grid_points()
    j: Value = parameter("The mean number of terms of the series in a path.", positive)
    x0: Value | None = parameter("The value at time 0, and so the mean.", finite, default=0.0)
    t: Value | None = horizon()

    _sources = _series("d", "p", "q")


class _Standard(_ShotNoise):
    lambda_plus: Value = parameter("The rate at which upward jumps are tempered.", positive)
    lambda_minus: Value = parameter("The rate at which downward jumps are tempered.", positive)
    alpha: Value = parameter("The index of stability, above 0 and below 2.")
    n: int = grid_points()
    j: Value = parameter("The mean number of terms of the series in a path.", positive)
    x0: Value | None = parameter("The value at time 0, and so the mean.", finite, default=0.0)
    t: Value | None = horizon()


class Cts(_Standard):
    r"""The standard classical tempered stable process (Kim and others 2010), centred and with variance t.

    .. math:: c = 1 / \left(\Gamma(2 - \alpha)\,(\lambda_+^{\alpha - 2} + \lambda_-^{\alpha - 2})\right)

    It is :class:`Cgmy` with this c.
    """

    _sources = _series()


class Rdts(_Standard):
    r"""The rapidly decreasing tempered stable process (Kim, Rachev, Bianchi and Fabozzi 2010).

    .. math:: \nu(dx) = c\,e^{-\lambda_\pm^2 x^2 / 2}\,|x|^{-1-\alpha}\,dx

    It is centred with variance t, and drawn as :class:`Cgmy` is.
    """

    _sources = _series(is_rapid=True)

    @staticmethod
    def _declare(family: Family, **inputs: Any) -> Outputs:
        return _shot_noise(family, True, **inputs)


class SvcgmyPaths(NamedTuple):
    """``x`` is the log return, and ``v`` is the variance, which is the speed of its clock."""

    x: Tensor
    v: Tensor


def _clock_tables(**given: Tensor) -> Tables:
    """Svcgmy's candidate jumps; then in unit clock time their number, the drift and the rest's variance.

    Candidates are the jumps above a cut, whose logarithm comes first. If the second entry is not 0, they are
    instead that many of the largest below a bound, whose logarithm comes first.
    """
    lambda_plus, lambda_minus, alpha, kappa, eta, j, v0, t = (value.detach() for value in given.values())
    c = standard_scale(alpha, (lambda_plus, lambda_minus), False)
    clock = t * (eta + (v0 - eta) * mean_decay(kappa * t))
    # In units of a size that the tempering is sure to remove.
    reach = REACH / lambda_plus.minimum(lambda_minus)
    draws = j * reach**alpha / (2 * c * clock)
    is_bounded = needs_bounded_series(alpha, draws)
    log_cut = reach.log() - (alpha * draws).log1p().where(is_bounded, (alpha * draws).log()) / alpha
    cut = log_cut.exp()
    drift = c * (large_jump_mean(alpha, lambda_minus, log_cut) - large_jump_mean(alpha, lambda_plus, log_cut))
    upward, downward = (small_jump_moment(2, alpha, rate, cut) for rate in (lambda_plus, lambda_minus))
    variance = c * (upward + downward)
    terms = reach.log().where(is_bounded, log_cut), draws * is_bounded, j / clock, drift, variance
    return {"thinning": torch.stack(torch.broadcast_tensors(*terms), -1)}


class Svcgmy(Process):
    r"""A tempered stable log return on the clock of a square-root variance (Kim 2021).

    .. math:: L_t = x_0 + X\left(\int_0^t v\,ds\right) + \rho (v_t - v_0), \qquad
        dv = \kappa (\eta - v)\,dt + \zeta \sqrt{v}\,dW

    X is a :class:`Cts`. Its candidate jumps are thinned, and a normal stands for the smaller ones. The
    schemes are those of :class:`Cir`, and step v. ``v0=None`` means ``eta``.
    """

    lambda_plus: Value = parameter("The rate at which upward jumps are tempered.", positive)
    lambda_minus: Value = parameter("The rate at which downward jumps are tempered.", positive)
    alpha: Value = parameter("The index of stability, above 0 and below 2.")
    kappa: Value = parameter("The speed at which v reverts to eta.", nonnegative)
    eta: Value = parameter("The long-run level of the variance v.", nonnegative)
    zeta: Value = parameter("The volatility of the variance v.", nonnegative)
    rho: Value = parameter("The loading of L on v, not a correlation.", finite)
    n: int = grid_points()
    j: Value = parameter("The mean number of candidate jumps in a path.", positive)
    x0: Value | None = parameter("The log return L at time 0.", finite, default=0.0)
    v0: Value | None = parameter("The variance at time 0.", nonnegative, default=None, same_as="eta")
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("exact", "qe", "euler")

    _domain = (*_INDEX, _CLOCK_RUNS)
    _sources = (Table(_clock_tables, _CLOCKED, Port("param", "thinning", 5), takes_n=False),)
    _result = SvcgmyPaths
    _prepare = staticmethod(_limit_terms)

    @staticmethod
    def _declare(family: Family, scheme: str, *, thinning: list[Expr], rho: Expr, **given: Expr) -> Outputs:
        h, (log_limit, draws, intensity, drift, variance) = family.step_size(given["t"]), thinning
        block = SquareRoot(given["kappa"] * given["eta"], given["kappa"], given["zeta"], h)
        v, following = block.path(family, given["v0"], scheme)
        clock = h / 2 * (v + following)

        def candidate() -> list[Expr]:
            is_up = family.uniform() < 0.5
            alpha, u = given["alpha"], family.uniform()
            log_size = log_limit + (draws > 0).where(
                log_jump_below_one(alpha, draws * u), u.ln() * (-1 / alpha)
            )
            size = thinned(family, is_up.where(given["lambda_plus"], given["lambda_minus"]), log_size)
            return [is_up.where(size, -size)]

        count = family.poisson(discrete(intensity, *(given[name] for name in _CLOCKED)) * clock)
        change = (
            drift * clock + (variance * clock).sqrt() * family.normal() + family.sums(count, candidate)[0]
        )
        return {"x": given["x0"] + family.running_sum(change) + rho * (v - given["v0"]), "v": v}
