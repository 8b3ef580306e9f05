"""Cumulant functions, ``log E exp(z X)``, of the independent parts that a log price is a sum of.

A part is a tuple of float64 tensors that broadcast against ``z``, with the time already among them. Its
``cumulant`` is analytic off the real axis, and on that axis wherever ``has_moment`` holds.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torch_tensor0.ops._modes import can_read

# Below this size, four terms of a series are exact in float64, and a quotient would lose its derivatives.
SMALL = 1e-4


def _parts(w: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts, contiguous: real functions of those are several times faster."""
    return w.real.contiguous(), w.imag.contiguous()


def _expm1(w: Tensor) -> Tensor:
    x, y = _parts(w)
    size = x.exp()
    return torch.complex(x.expm1() - 2 * size * (y / 2).sin().square(), size * y.sin())


def _log1p(w: Tensor) -> Tensor:
    x, y = _parts(w)
    shifted, y_squared = 1 + x, y.square()
    is_near_one = x > -0.5
    near_one = (x * (1 + shifted) + y_squared).where(is_near_one, 0.0).log1p()
    return torch.complex(
        near_one.where(is_near_one, (shifted.square() + y_squared).log()) / 2, y.atan2(shifted)
    )


def _is_below(w: Tensor, size: float) -> Tensor:
    return w.real.abs() + w.imag.abs() < size


def _may_hold(mask: Tensor) -> bool:
    return not can_read(mask) or bool(mask.any())


def _over_argument(function: Callable[[Tensor], Tensor], w: Tensor, series: tuple[float, ...]) -> Tensor:
    """``function(w) / w``, which near 0 is 1 plus the ``series`` in w, w^2 and w^3."""
    is_small = _is_below(w, SMALL)
    if not _may_hold(is_small):
        return function(w) / w
    small, large = w.where(is_small, 0.0), w.where(~is_small, 1.0)
    near_zero = 1 + small * (series[0] + small * (series[1] + small * series[2]))
    return near_zero.where(is_small, function(large) / large)


def _relative_expm1(w: Tensor) -> Tensor:
    return _over_argument(_expm1, w, (1 / 2, 1 / 6, 1 / 24))


def _relative_log1p(w: Tensor) -> Tensor:
    return _over_argument(_log1p, w, (-1 / 2, 1 / 3, -1 / 4))


class Diffusion(NamedTuple):
    """A normal variable of mean 0."""

    variance: Tensor

    def cumulant(self, z: Tensor) -> Tensor:
        return self.variance / 2 * z * z

    def has_moment(self, x: Tensor) -> Tensor:
        return x.isfinite()


class StochasticVariance(NamedTuple):
    """The log of a martingale whose variance follows ``dv = (inflow - kappa v) dt + sigma sqrt(v) dW``."""

    t: Tensor
    v0: Tensor
    inflow: Tensor
    kappa: Tensor
    sigma: Tensor
    rho: Tensor

    def cumulant(self, z: Tensor) -> Tensor:
        """v0 B + inflow * integral of B, where B' = q / 2 - b B + sigma^2 B^2 / 2 and B(0) = 0."""
        q, b = z * (z - 1), self.kappa - self.rho * self.sigma * z
        # The solution does not feel the root of the discriminant near 0, but the closed form divides by it.
        is_early = (b.abs() + self.sigma * q.abs().sqrt()) * self.t < 0.01
        if not _may_hold(is_early):
            return self._closed_form(q, b, self._discriminant(z))
        late = self._closed_form(q, b.where(~is_early, 1.0), self._discriminant(z).where(~is_early, 1.0))
        return self._taylor_series(q.where(is_early, 0.0), b.where(is_early, 0.0)).where(is_early, late)

    def has_moment(self, x: Tensor) -> Tensor:
        """Whether B has not blown up by the time t."""
        b, squared = self.kappa - self.rho * self.sigma * x, self._discriminant(x)
        d = squared.abs().sqrt().clamp(min=1e-100)
        angle = d * self.t / 2
        has_not_blown_up = (d + b * angle.tanh() > 0).where(squared >= 0, angle < d.atan2(-b))
        return has_not_blown_up | ((x >= 0) & (x <= 1)) | (self.v0 + self.inflow == 0)

    def _discriminant(self, z: Tensor) -> Tensor:
        """``b^2 - sigma^2 q``, by powers of z, since the squares cancel at a correlation of -1 or 1."""
        kappa, sigma, rho = self.kappa, self.sigma, self.rho
        return kappa * kappa + z * (sigma * (sigma - 2 * kappa * rho) + sigma * sigma * (rho * rho - 1) * z)

    def _closed_form(self, q: Tensor, b: Tensor, discriminant: Tensor) -> Tensor:
        """The form whose logarithm stays on its principal branch, arranged to hold at a sigma of 0."""
        d, squared_sigma = (discriminant + 1e-100).sqrt(), self.sigma.square()
        # The level at which B settles, as whichever of two equal quotients does not cancel.
        is_reverting = b.real >= 0
        level = q.where(is_reverting, b - d) / (b + d).where(is_reverting, squared_sigma.to(b.dtype))
        span = -_expm1(d * -self.t) / d
        w = squared_sigma / 2 * level * span
        is_cancelled = ~is_reverting & _is_below(1 + w, 0.01)
        if _may_hold(is_cancelled):  # Near z = 1, at long times, if kappa < rho sigma.
            exact = (d * -self.t).exp() + q / level.where(is_cancelled, 1.0) * span / 2
            divisor = exact.where(is_cancelled, 1 + w)
            near_minus_one = divisor.log() / w.where(is_cancelled, 1.0)
            log_over_w = near_minus_one.where(is_cancelled, _relative_log1p(w.where(~is_cancelled, 0.0)))
        else:
            divisor, log_over_w = 1 + w, _relative_log1p(w)
        return self.v0 / 2 * q * span / divisor + self.inflow * level * (self.t - span * log_over_w)

    def _taylor_series(self, q: Tensor, b: Tensor) -> Tensor:
        decay, growth = b * self.t, (self.sigma * self.t / 2).square() * q
        terms = [torch.ones_like(decay)]
        for n in range(1, 7):
            square = sum([terms[i] * terms[n - 2 - i] for i in range(n - 1)])
            terms.append((growth * square - decay * terms[-1]) / (n + 1))
        weighted = [term * (self.v0 + self.inflow * self.t / (n + 2)) for n, term in enumerate(terms)]
        return q * self.t / 2 * sum(weighted)


class NormalJumps(NamedTuple):
    """A Poisson sum of normal jumps, of which there are ``events`` on average."""

    events: Tensor
    mean: Tensor
    deviation: Tensor

    def cumulant(self, z: Tensor) -> Tensor:
        return self.events * _expm1(self._of_one_jump(z))

    def has_moment(self, x: Tensor) -> Tensor:
        return x.isfinite()

    def envelope(self, z: Tensor) -> Tensor:
        """A bound on the real part of the cumulant without its waves, which sparse probes could miss."""
        return self.events * self._of_one_jump(z).real.expm1()

    def _of_one_jump(self, z: Tensor) -> Tensor:
        return z * (self.mean + self.deviation.square() / 2 * z)


class ExponentialJumps(NamedTuple):
    """A Poisson sum of exponential jumps, which are downward if their ``rate`` is negative."""

    events: Tensor
    rate: Tensor

    def cumulant(self, z: Tensor) -> Tensor:
        return self.events * z / (self.rate - z)

    def has_moment(self, x: Tensor) -> Tensor:
        return x / self.rate < 1


class GammaClock(NamedTuple):
    """A Brownian motion with drift, at a gamma time of mean ``t`` and variance ``nu t``."""

    t: Tensor
    drift: Tensor
    sigma: Tensor
    nu: Tensor

    def cumulant(self, z: Tensor) -> Tensor:
        return -self.t / self.nu * _log1p(-self.nu * _brownian_rate(self, z))

    def has_moment(self, x: Tensor) -> Tensor:
        return self.nu * _brownian_rate(self, x) < 1


class InverseGaussianClock(NamedTuple):
    """A Brownian motion with drift, at an inverse Gaussian time of mean ``t`` and variance ``kappa t``."""

    t: Tensor
    drift: Tensor
    sigma: Tensor
    kappa: Tensor

    def cumulant(self, z: Tensor) -> Tensor:
        rate = _brownian_rate(self, z)
        return 2 * self.t * rate / (1 + (1 - 2 * self.kappa * rate).sqrt())

    def has_moment(self, x: Tensor) -> Tensor:
        return 2 * self.kappa * _brownian_rate(self, x) < 1


def _brownian_rate(clock: GammaClock | InverseGaussianClock, z: Tensor) -> Tensor:
    return z * (clock.drift + clock.sigma.square() / 2 * z)


class TemperedJumps(NamedTuple):
    """Jumps on the side of ``rate`` with density ``weight exp(-rate x) |x|^(-1-alpha)``, less their mean."""

    weight: Tensor
    rate: Tensor
    alpha: Tensor

    def cumulant(self, z: Tensor) -> Tensor:
        alpha, x = self.alpha, -z / self.rate
        log = _log1p(x)
        # Both quotients are ((1 + x)^alpha - 1 - alpha x) / (alpha (alpha - 1)), and each lacks one pole.
        is_low = alpha < 0.5
        power = log * _relative_expm1(alpha.where(is_low, alpha - 1) * log)
        shape = (power.where(is_low, (1 + x) * power) - x) / (alpha - 1).where(is_low, alpha)
        return self.weight * ((2 - alpha).lgamma() + alpha * self.rate.abs().log()).exp() * shape

    def has_moment(self, x: Tensor) -> Tensor:
        return x / self.rate < 1


Part: TypeAlias = (
    Diffusion
    | StochasticVariance
    | NormalJumps
    | ExponentialJumps
    | GammaClock
    | InverseGaussianClock
    | TemperedJumps
)


class Law(NamedTuple):
    """The law of a sum of independent ``parts``."""

    parts: tuple[Part, ...]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Law":
        """This law with ``change`` of each of its tensors."""
        return Law(tuple([type(part)(*[change(field) for field in part]) for part in self.parts]))

    def cumulant(self, z: Tensor) -> Tensor:
        return _total([part.cumulant(z) for part in self.parts])

    def envelope(self, z: Tensor) -> Tensor:
        """A smooth bound on the real part of the cumulant."""
        return _total(
            [
                part.envelope(z) if isinstance(part, NormalJumps) else part.cumulant(z).real
                for part in self.parts
            ]
        )

    def has_moment(self, x: Tensor) -> Tensor:
        """Whether ``E exp(x X)`` is finite, for a real ``x``."""
        return _total([~part.has_moment(x) for part in self.parts]) == 0

    def growth(self, like: Tensor) -> Tensor:
        """``log E exp(X)``, on the device of ``like``."""
        one = like.new_ones((), dtype=torch.complex128)
        growing = [part.cumulant(one).real for part in self.parts if not isinstance(part, StochasticVariance)]
        return _total([like.new_zeros(()), *growing])


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
