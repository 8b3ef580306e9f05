"""The Heston model, and the factor that its relatives share."""

from typing import Any, NamedTuple, Unpack

from torch import Tensor

from torch_tensor0.engine._domain import Condition, correlation, finite, nonnegative, positive
from torch_tensor0.engine._expr import Expr
from torch_tensor0.engine._family import Family, Outputs
from torch_tensor0.processes._blocks import (
    EulerStep,
    QuadraticExponential,
    SquareRoot,
    complement,
    phi,
    square_root_scheme,
    truncated_euler,
)
from torch_tensor0.processes._parameters import Value, choose, default
from torch_tensor0.processes._process import Common, Process


class HestonPaths(NamedTuple):
    """The price and its variance."""

    s: Tensor
    v: Tensor


class FactorStep(NamedTuple):
    variance: Expr
    log_return: Expr  # Of one step, without the drift mu h.


class HestonFactor(NamedTuple):
    """A variance v, and the dx = -v/2 dt + sqrt(v) dW that it adds to a log price.

    The schemes that draw v' directly recover the variance's Brownian part from it. Andersen (2008) writes
    that with constants K0, K1, K2 that divide by sigma. Here it is a multiple of (v' - E v') / sigma, which
    has a limit at sigma = 0. The two differ only by the trapezoid rule's error on the mean path, over sigma:
    a term that the martingale correction cancels, and that is left out when there is no correction.
    """

    kappa: Expr
    theta: Expr
    sigma: Expr
    rho: Expr
    v0: Expr
    h: Expr

    def square_root(self, family: Family, scheme: str, corrected: bool) -> FactorStep:
        kappa, theta, sigma, rho, v0, h = self
        block = SquareRoot(kappa * theta, kappa, sigma, h)
        if scheme not in ("qe", "exact"):
            return self._euler(family, block.euler(family, v0, scheme))
        v = family.state(v0)
        # Without noise in v, the second form makes the price exactly lognormal at v = theta.
        loading = rho * (sigma == 0).where((h / phi(2 * kappa, h)).sqrt(), 1 + kappa * h / 2)
        qe = block.quadratic_exponential(family, v) if scheme == "qe" else None
        step = block.exact(family, v) if qe is None else qe.transition
        family.advance(v, step.value)
        integral = h / 2 * (v + step.value)
        log_return = loading * step.surprise + self._uncorrelated(family, integral)
        if qe is not None and corrected:
            log_return = log_return + self._martingale_correction(qe, v, loading)
        return FactorStep(v, log_return)

    def three_halves(self, family: Family, scheme: str) -> FactorStep:
        kappa, theta, sigma, rho, v0, h = self
        if scheme != "exact":

            def change(v: Expr, noise: Expr) -> Expr:
                return v * (kappa * h * (theta - v) + sigma * h.sqrt() * noise)

            return self._euler(family, truncated_euler(family, v0, scheme, change))
        v = family.state(v0)
        reciprocal = SquareRoot(kappa + sigma * sigma, kappa * theta, sigma, h).exact(family, 1 / v)
        updated = 1 / reciprocal.value
        family.advance(v, updated)
        # Ito's formula for ln v gives the integral of sqrt(v) dW from v' and the integral of v.
        relative = reciprocal.surprise / reciprocal.mean
        log_surprise = (sigma == 0).where(
            relative - sigma / 2 * relative * relative, (sigma * relative).log1p() * (1 / sigma)
        )
        noise = (
            -log_surprise
            - (kappa + sigma * sigma / 2) * h / 2 * relative * updated
            - sigma * h / 4 * (v + 1 / reciprocal.mean)
        )
        return FactorStep(v, rho * noise + self._uncorrelated(family, h / 2 * (v + updated)))

    def _euler(self, family: Family, step: EulerStep) -> FactorStep:
        rho, h = self.rho, self.h
        own = ((1 - rho) * (1 + rho) * h).sqrt() * (step.root * family.normal())
        return FactorStep(step.level, -h / 2 * step.level + rho * h.sqrt() * step.noise + own)

    def _uncorrelated(self, family: Family, integral: Expr) -> Expr:
        """The convexity term, and the price's own noise, given the integral of v over the step."""
        return -0.5 * integral + complement(self.rho) * integral.sqrt() * family.normal()

    def _martingale_correction(self, qe: QuadraticExponential, v: Expr, loading: Expr) -> Expr:
        """What to add to dx so that E exp(dx) = 1; nothing where that expectation does not exist."""
        sigma, convexity, mean = self.sigma, self.rho * self.rho * self.h / 4, qe.transition.mean
        # Given v', the price's own noise averages out and leaves exp(exponent (v' - mean) / sigma).
        exponent = loading - sigma * convexity
        scaled = exponent * qe.scale * qe.scale
        pole = qe.is_quadratic.where(2 * sigma * scaled, exponent / sigma * qe.positive_mean)
        growth = 1 / (1 - pole)
        logarithm = qe.is_quadratic.where(-pole, qe.positive_share * pole * growth).log1p()
        quadratic = 2 * exponent * scaled * qe.centre * growth - 0.5 * (logarithm + pole)
        log_moment = qe.is_quadratic.where(quadratic, logarithm - exponent / sigma * mean)
        return (pole < 1).where(convexity * (v + mean) - log_moment, 0.0)


class Heston(Process):
    r"""The stochastic volatility model of Heston (1993) on ``n`` points over ``[0, t]``. Gives ``(s, v)``.

    .. math::

        dS = \mu S\,dt + \sqrt{v}\,S\,dW_1, \qquad
        dv = \kappa (\theta - v)\,dt + \sigma \sqrt{v}\,dW_2, \qquad dW_1\,dW_2 = \rho\,dt

    ``v0`` and ``theta`` are variances, and ``v0`` defaults to ``theta``. ``kappa``, ``theta``, ``sigma`` and
    ``v0`` are at least 0; the Feller condition is not required. Every scheme steps :math:`\ln S`.

    Args:
        pow: ``"sqrt"``, or ``"3/2"`` (also ``"three_halves"``) for
            :math:`dv = \kappa v (\theta - v)\,dt + \sigma v^{3/2}\,dW_2` with ``v0`` above 0.
        use_sym: Selects reflected Euler, the most biased choice.
        scheme: ``"qe"``, the default, is Andersen's (2008) quadratic-exponential step. ``"exact"`` draws the
            variance exactly. ``"euler"`` is full truncation; it has no branch, and the fastest gradients.
            The 3/2 model has ``"exact"``, its default, and ``"euler"``, which can overflow at a large v.
        martingale_correction: Under ``"qe"``, makes :math:`E\,S_t = S_0 e^{\mu t}` at any step size.
    """

    _domain = (
        nonnegative("kappa", "theta", "sigma", "v0") + correlation("rho") + finite("mu") + positive("s0", "t")
    )
    _result, _components = HestonPaths, 2

    def __init__(
        self,
        kappa: Value,
        theta: Value,
        sigma: Value,
        rho: Value,
        mu: Value,
        n: int,
        s0: Value | None = 1.0,
        v0: Value | None = None,
        t: Value | None = 1.0,
        pow: str | None = "sqrt",
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        martingale_correction: bool = True,
        **common: Unpack[Common],
    ) -> None:
        power = "sqrt" if choose("Heston", "pow", pow, ("sqrt", "3/2", "three_halves")) == "sqrt" else "3/2"
        schemes = ("qe", "euler", "exact") if power == "sqrt" else ("exact", "euler")
        options = {
            "pow": power,
            "scheme": square_root_scheme("Heston", scheme, use_sym, schemes),
            "martingale_correction": bool(martingale_correction),
        }
        parameters = {"kappa": kappa, "theta": theta, "sigma": sigma, "rho": rho, "mu": mu}
        parameters |= {"s0": default(s0, 1.0), "v0": default(v0, theta), "t": default(t, 1.0)}
        super().__init__(n, parameters, options, **common)

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return cls._domain + (positive("v0") if options[0] == "3/2" else ())

    @staticmethod
    def _declare(
        family: Family,
        power: str,
        scheme: str,
        corrected: bool,
        *,
        kappa: Expr,
        theta: Expr,
        sigma: Expr,
        rho: Expr,
        mu: Expr,
        s0: Expr,
        v0: Expr,
        t: Expr,
    ) -> Outputs:
        h = family.step_size(t)
        factor = HestonFactor(kappa, theta, sigma, rho, v0, h)
        step = (
            factor.square_root(family, scheme, corrected)
            if power == "sqrt"
            else factor.three_halves(family, scheme)
        )
        log_growth = family.running_sum(mu * h + step.log_return)
        return {"s": s0 * log_growth.exp(), "v": step.variance}
