"""The variance factor that the Heston model and its relatives share."""

from typing import NamedTuple

from torch import Tensor

from torch_tensor0.engine._expr import Expr, Operand
from torch_tensor0.engine._family import Family, Outputs
from torch_tensor0.processes._blocks import EulerStep, QuadraticExponential, SquareRoot, complement, phi

HESTON_SCHEMES = ("qe", "euler", "exact")


class HestonPaths(NamedTuple):
    """The price and its variance."""

    s: Tensor
    v: Tensor


class FactorStep(NamedTuple):
    variance: Expr
    log_return: Expr  # Of one step, without the drift mu h.


class HestonFactor(NamedTuple):
    """A variance with drift ``pull - kappa v``. It adds dx = -L^2 v/2 dt + L sqrt(v) dW to a log price.

    The schemes that draw v' directly recover the variance's Brownian part from it. Andersen (2008) writes
    that with constants K0, K1, K2 that divide by sigma. Here it is a multiple of (v' - E v') / sigma, which
    has a limit at sigma = 0. The two differ only by the trapezoid rule's error on the mean path, over sigma:
    a term that the martingale correction cancels, and that is left out when there is no correction.
    """

    kappa: Expr
    pull: Expr
    sigma: Expr
    rho: Expr
    v0: Expr
    h: Expr
    leverage: Operand = 1.0  # L

    def square_root(self, family: Family, scheme: str, corrected: bool = True) -> FactorStep:
        kappa, pull, sigma, rho, v0, h, leverage = self
        block = SquareRoot(pull, kappa, sigma, h)
        if scheme not in ("qe", "exact"):
            return self._euler(family, block.euler(family, v0, scheme))
        v = family.state(v0)
        # Without noise in v, the second form makes the price exactly lognormal at v = theta.
        loading = leverage * rho * (sigma == 0).where((h / phi(2 * kappa, h)).sqrt(), 1 + kappa * h / 2)
        qe = block.quadratic_exponential(family, v) if scheme == "qe" else None
        step = block.exact(family, v) if qe is None else qe.transition
        family.advance(v, step.value)
        integral = leverage * leverage * h / 2 * (v + step.value)
        log_return = loading * step.surprise + self._uncorrelated(family, integral)
        if qe is not None and corrected:
            log_return = log_return + self._martingale_correction(qe, v, loading)
        return FactorStep(v, log_return)

    def three_halves(self, family: Family, scheme: str) -> FactorStep:
        kappa, pull, sigma, rho, v0, h, _ = self
        block = SquareRoot(kappa + sigma * sigma, pull, sigma, h)
        if scheme != "exact":
            return self._euler(family, block.reciprocal_euler(family, v0, scheme))
        v = family.state(v0)
        reciprocal = block.exact(family, 1 / v)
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
        rho, h, leverage = self.rho, self.h, self.leverage
        own = ((1 - rho) * (1 + rho) * h).sqrt() * leverage * (step.root * family.normal())
        return FactorStep(
            step.level,
            -h / 2 * leverage * leverage * step.level + rho * h.sqrt() * leverage * step.noise + own,
        )

    def _uncorrelated(self, family: Family, integral: Expr) -> Expr:
        """The convexity term, and the price's own noise, given the integral of v over the step."""
        return -0.5 * integral + complement(self.rho) * integral.sqrt() * family.normal()

    def _martingale_correction(self, qe: QuadraticExponential, v: Expr, loading: Expr) -> Expr:
        """What to add to dx so that E exp(dx) = 1; nothing where that expectation does not exist."""
        sigma, convexity, mean = self.sigma, (self.leverage * self.rho) ** 2 * self.h / 4, qe.transition.mean
        # Given v', the price's own noise averages out and leaves exp(exponent (v' - mean) / sigma).
        exponent = loading - sigma * convexity
        scaled = exponent * qe.scale * qe.scale
        pole = qe.is_quadratic.where(2 * sigma * scaled, exponent / sigma * qe.positive_mean)
        growth = 1 / (1 - pole)
        logarithm = qe.is_quadratic.where(-pole, qe.positive_share * pole * growth).log1p()
        quadratic = 2 * exponent * scaled * qe.centre * growth - 0.5 * (logarithm + pole)
        log_moment = qe.is_quadratic.where(quadratic, logarithm - exponent / sigma * mean)
        return (pole < 1).where(convexity * (v + mean) - log_moment, 0.0)


def euler_log_return(step: EulerStep, h: Expr, z: Expr) -> Expr:
    """For a price whose normal ``z`` is correlated with more than its own variance."""
    return -h / 2 * step.level + h.sqrt() * (step.root * z)


def heston_paths(family: Family, s0: Expr, drift: Expr, step: FactorStep) -> Outputs:
    """``drift`` is what else a step adds to the log price."""
    return {"s": s0 * family.running_sum(drift + step.log_return).exp(), "v": step.variance}
