"""The laws of jumps and waits that are drawn inside the kernel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._domain import (
    Condition,
    correlation,
    finite,
    fraction,
    nonnegative,
    positive,
    probability,
    renamed,
)
from torch_tensor0.engine.tracing._family import Family, discrete
from torch_tensor0.engine.tracing._functions import log_gamma, power
from torch_tensor0.engine.tracing._laws import inverse_gaussian, log_positive_stable, skewed_cauchy, stable
from torch_tensor0.modelling.dynamics._root_slopes import without_slope
from torch_tensor0.ops._library import native

# A kind's name, then the names of the process's parameters that hold its fields.
LawSpec: TypeAlias = tuple[str, ...]
# A tempered stable draw is a sum of pieces, and each takes about e turns of a loop.
_MOST_PIECES = native.MAX_TURNS // 4


class KernelLaw(ABC):
    """A law that the kernel draws: a dataclass of its parameters, which its conditions name."""

    domain: ClassVar[tuple[Condition, ...]]
    # When all its values are above 0; None if they never are.
    as_wait: ClassVar[tuple[Condition, ...] | None] = None
    # When `growth` and `mean` exist; None if there is no formula.
    with_growth: ClassVar[tuple[Condition, ...] | None] = None
    with_mean: ClassVar[tuple[Condition, ...]] = ()

    @abstractmethod
    def draw(self, family: Family) -> Expr: ...

    @abstractmethod
    def mean(self) -> Expr: ...

    def total(self, family: Family, count: Expr) -> Expr:
        """The sum of ``count`` draws."""
        return family.sums(count, lambda: [self.draw(family)])[0]

    def growth(self) -> Expr:
        """E exp(Y) - 1."""
        raise NotImplementedError

    def typical(self) -> Any:
        """The rough size of a wait, from fields that may be floats."""
        return self.mean()


class _Divisible(KernelLaw):
    """A law whose sums are one draw from the same family, and so cost the same for any count."""

    @abstractmethod
    def total(self, family: Family, count: Expr) -> Expr: ...

    def draw(self, family: Family) -> Expr:
        return self.total(family, lift(1.0))


def _above_one(name: str) -> tuple[Condition]:
    return (
        Condition((name,), "must be above 1, or a mean that the model needs is infinite", lambda x: x > 1),
    )


@dataclass
class _Constant(_Divisible):
    value: Expr
    domain = finite("value")
    as_wait = positive("value")
    with_growth = ()

    def total(self, family: Family, count: Expr) -> Expr:
        return count * self.value

    def mean(self) -> Expr:
        return self.value

    def growth(self) -> Expr:
        return self.value.expm1()


@dataclass
class NormalLaw(_Divisible):
    loc: Expr
    scale: Expr
    domain = finite("loc") + nonnegative("scale")
    with_growth = ()

    def total(self, family: Family, count: Expr) -> Expr:
        return self.loc * count + self.scale * count.sqrt() * family.normal()

    def mean(self) -> Expr:
        return self.loc

    def growth(self) -> Expr:
        return (self.loc + self.scale * self.scale / 2).expm1()


@dataclass
class _LogNormal(KernelLaw):
    loc: Expr
    scale: Expr
    domain = NormalLaw.domain
    as_wait: ClassVar[tuple[Condition, ...] | None] = ()

    def draw(self, family: Family) -> Expr:
        return (self.loc + self.scale * family.normal()).exp()

    def mean(self) -> Expr:
        return (self.loc + self.scale * self.scale / 2).exp()

    def typical(self) -> Any:
        return np.exp(self.loc)


@dataclass
class _ShiftedLogNormal(_LogNormal):
    shift: Expr
    factor: Expr
    domain = NormalLaw.domain + finite("shift", "factor")
    as_wait = nonnegative("shift") + positive("factor")

    def draw(self, family: Family) -> Expr:
        return self.shift + self.factor * super().draw(family)

    def mean(self) -> Expr:
        return self.shift + self.factor * super().mean()

    def typical(self) -> Any:
        return self.shift + self.factor * super().typical()


@dataclass
class _Exponential(KernelLaw):
    rate: Expr
    domain = positive("rate")
    as_wait = ()
    with_growth = _above_one("rate")

    def draw(self, family: Family) -> Expr:
        return family.exponential() * (1 / self.rate)

    def total(self, family: Family, count: Expr) -> Expr:
        return family.gamma(count) * (1 / self.rate)

    def mean(self) -> Expr:
        return 1 / self.rate

    def growth(self) -> Expr:
        return 1 / (self.rate - 1)


@dataclass
class GammaLaw(_Divisible):
    concentration: Expr
    rate: Expr
    domain = positive("concentration", "rate")
    as_wait = ()
    with_growth = _above_one("rate")

    def total(self, family: Family, count: Expr) -> Expr:
        # A shape of 0 has no slope to give.
        return (count == 0).where(0.0, family.gamma(count * self.concentration) * (1 / self.rate))

    def mean(self) -> Expr:
        return self.concentration / self.rate

    def growth(self) -> Expr:
        return (-self.concentration * (-1 / self.rate).log1p()).expm1()


@dataclass
class DoubleExponentialLaw(KernelLaw):
    p: Expr
    eta1: Expr
    eta2: Expr
    domain = probability("p") + positive("eta1", "eta2")
    with_growth = _above_one("eta1")

    def draw(self, family: Family) -> Expr:
        # The quantile function is continuous in p, which therefore has a pathwise derivative.
        # At 0 or 1 the side that is never drawn cannot give its part of that, so the derivative is NaN.
        p = without_slope(self.p, self.p, ~((self.p > 0) & (self.p < 1)))
        u = family.uniform()
        is_up = u < p
        return is_up.where(u / p, (1 - u) / (1 - p)).ln() * is_up.where(-1 / self.eta1, 1 / self.eta2)

    def mean(self) -> Expr:
        return self.p / self.eta1 - (1 - self.p) / self.eta2

    def growth(self) -> Expr:
        return self.p / (self.eta1 - 1) - (1 - self.p) / (self.eta2 + 1)


@dataclass
class _Rademacher(KernelLaw):
    size: Expr
    domain = (Condition(("size",), "must be finite and not 0", lambda x: (abs(x) > 0) & (abs(x) < math.inf)),)
    with_growth = ()

    def draw(self, family: Family) -> Expr:
        return (family.uniform() < 0.5).where(-self.size, self.size)

    def mean(self) -> Expr:
        return lift(0.0)

    def growth(self) -> Expr:
        return (self.size.expm1() + (-self.size).expm1()) / 2


_STABLE_DOMAIN = (
    Condition(("alpha",), "must be above 0 and at most 2", lambda a: (a > 0) & (a <= 2)),
    *positive("scale"),
)


@dataclass
class _SymmetricStable(_Divisible):
    alpha: Expr
    scale: Expr
    domain = _STABLE_DOMAIN
    with_mean = _above_one("alpha")

    def total(self, family: Family, count: Expr) -> Expr:
        return (count == 0).where(
            0.0, self.scale * power(count, 1 / self.alpha) * stable(family, self.alpha, 0.0)
        )

    def mean(self) -> Expr:
        return lift(0.0)


@dataclass
class _Stable(_SymmetricStable):
    beta: Expr
    domain = _STABLE_DOMAIN + correlation("beta")
    as_wait = (
        *fraction("alpha"),
        Condition(("beta",), "must be 1, so that waits are positive", lambda b: b == 1),
    )

    def total(self, family: Family, count: Expr) -> Expr:
        cauchy = count * (skewed_cauchy(family, self.beta) + 2 / math.pi * self.beta * count.ln())
        # A skewed law jumps at alpha = 1.
        cauchy = node("steer", cauchy, self.alpha, math.nan)
        value = (self.alpha == 1).where(
            cauchy, power(count, 1 / self.alpha) * stable(family, self.alpha, self.beta)
        )
        return (count == 0).where(0.0, self.scale * value)

    def typical(self) -> Any:
        return self.scale


@dataclass
class _PositiveStable(KernelLaw):
    alpha: Expr
    scale: Expr
    domain = fraction("alpha") + positive("scale")
    as_wait = ()

    def draw(self, family: Family) -> Expr:
        return self.scale * log_positive_stable(family, self.alpha).exp()

    def mean(self) -> Expr:
        return lift(math.inf)

    def typical(self) -> Any:
        return self.scale


@dataclass
class InverseGaussianLaw(KernelLaw):
    loc: Expr
    shape: Expr
    domain = positive("loc", "shape")
    as_wait = ()

    def draw(self, family: Family) -> Expr:
        return self.loc * inverse_gaussian(family, (self.loc / self.shape).sqrt())[0]

    def mean(self) -> Expr:
        return self.loc


@dataclass
class _TemperedStable(_Divisible):
    alpha: Expr
    c: Expr
    mu: Expr
    domain = (
        *fraction("alpha"),
        *positive("c", "mu"),
        Condition(
            ("alpha", "c", "mu"),
            f"must have c mu^alpha / (alpha (1 - alpha)) at most {_MOST_PIECES}, the pieces of one draw",
            lambda alpha, c, mu: c * abs(mu) ** alpha <= _MOST_PIECES * alpha * (1 - alpha),
        ),
    )
    as_wait = ()
    with_growth = _above_one("mu")

    def _exponent(self) -> Expr:
        """The factor K in -ln E exp(-s Y) = K ((1 + s / mu)^alpha - 1)."""
        return self.c / self.alpha * (log_gamma(1 - self.alpha) + self.alpha * self.mu.ln()).exp()

    def total(self, family: Family, count: Expr) -> Expr:
        """A sum of stable pieces that survive their tempering, each small enough to do so one time in e."""
        weight = discrete(count * self._exponent())
        pieces = -(-weight).floor()
        log_scale = (weight / pieces).ln() * (1 / self.alpha)

        def propose(left: Expr, total: Expr) -> list[Expr]:
            piece = (log_scale + log_positive_stable(family, self.alpha)).exp()
            survives = piece < family.exponential()
            return [left - survives, total + survives.where(piece, 0.0)]

        turns = (pieces <= _MOST_PIECES).where(pieces, math.nan)
        return family.loop([turns, 0.0], propose)[0] * (1 / self.mu)

    def mean(self) -> Expr:
        return self._exponent() * self.alpha / self.mu

    def growth(self) -> Expr:
        return (-self._exponent() * (self.alpha * (-1 / self.mu).log1p()).expm1()).expm1()

    def typical(self) -> Any:
        return self.c * self.mu ** (self.alpha - 1) / (1 - self.alpha)


# A process records its laws by these names, which stored processes hold.
KERNEL_LAWS: dict[str, Any] = {
    "constant": _Constant,
    "normal": NormalLaw,
    "lognormal": _LogNormal,
    "shifted_lognormal": _ShiftedLogNormal,
    "exponential": _Exponential,
    "gamma": GammaLaw,
    "double_exponential": DoubleExponentialLaw,
    "rademacher": _Rademacher,
    "symmetric_stable": _SymmetricStable,
    "stable": _Stable,
    "positive_stable": _PositiveStable,
    "inverse_gaussian": InverseGaussianLaw,
    "tempered_stable": _TemperedStable,
}


def law_of(spec: LawSpec, inputs: Mapping[str, Any]) -> KernelLaw:
    return KERNEL_LAWS[spec[0]](*[inputs[name] for name in spec[1:]])


def law_conditions(spec: LawSpec, *groups: str) -> tuple[Condition, ...]:
    """The conditions of a law's domain and of its attributes ``groups``, in the process's names.

    A law that torch draws has none.
    """
    if spec[0] not in KERNEL_LAWS:
        return ()
    kind = KERNEL_LAWS[spec[0]]
    conditions = tuple(condition for group in ("domain", *groups) for condition in getattr(kind, group))
    return renamed(conditions, dict(zip(kind.__match_args__, spec[1:], strict=True)))
