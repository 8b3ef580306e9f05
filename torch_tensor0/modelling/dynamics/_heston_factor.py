"""The variance factor that the Heston model and its relatives share."""

from typing import NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, Operand
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import polynomial
from torch_tensor0.modelling.dynamics._blocks import complement, phi, reciprocal
from torch_tensor0.modelling.dynamics._drivers import orthogonal
from torch_tensor0.modelling.dynamics._root_slopes import PASSIVE_SHARE, bounded_root, with_slopes
from torch_tensor0.modelling.dynamics._square_root_steps import EulerStep, QuadraticExponential, SquareRoot
from torch_tensor0.modelling.dynamics._three_halves import three_halves_log_return

HESTON_SCHEMES = ("qe", "euler", "exact")
# The mean of a step's growth has a factor like 1 / (1 - pole), and is infinite from a pole of 1 on.
_HIGHEST_POLE = 0.95
# Below this, the powers of a pole past its sixth add less than 1e-17 to a cumulant.
_SERIES_POLE = 0.005


class HestonPaths(NamedTuple):
    """The paths of a price ``s`` and of its variance ``v``."""

    s: Tensor
    v: Tensor


class FactorStep(NamedTuple):
    variance: Expr
    log_return: Expr  # Of one step, without the drift mu h.


class Drivers(NamedTuple):
    """The normals of one step of a factor whose noise is correlated with that of other factors."""

    variance: Expr
    price: Expr  # Its correlation with ``variance`` is the factor's ``rho``.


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

    def square_root(
        self, family: Family, scheme: str, corrected: bool = True, drivers: Drivers | None = None
    ) -> FactorStep:
        """Declare the variance. It draws its own noise, unless it is given ``drivers`` under QE or Euler."""
        kappa, pull, sigma, rho, v0, h, leverage = self
        block = SquareRoot(pull, kappa, sigma, h)
        z = drivers.variance if drivers else None
        if scheme not in ("qe", "exact"):
            return self._euler(family, block.euler(family, v0, scheme, z), drivers)
        v = family.state(v0)
        qe = block.quadratic_exponential(family, v, z) if scheme == "qe" else None
        step = block.exact(family, v) if qe is None else qe.transition
        ends = v + block.advance(family, v, step)  # The integral of the variance is h / 2 times this.
        # QE can land just above 0 with a slope that does not vanish there. The exact step cannot.
        floor = 2 * PASSIVE_SHARE * block.edge().euler_layer(h)
        root = ends.sqrt() if qe is None else bounded_root(ends, floor)
        scale = (h / 2).sqrt() * leverage
        if drivers:
            own = scale * (root * (drivers.price - rho * drivers.variance))
        else:
            own = complement(rho) * scale * (root * orthogonal(family, None if qe is None else qe.z, rho))
        loading = self._loading(corrected)
        log_return = own + -h / 4 * leverage * leverage * ends + loading * step.surprise
        if corrected:
            # Given v', the price's own noise averages out and leaves exp(exponent surprise) to be cancelled.
            exponent = loading - sigma * self._convexity()
            log_mean = self._exact_cumulant(v, exponent) if qe is None else self._qe_cumulant(qe, exponent)
            log_return = log_return + self._convexity() * (v + step.mean) - log_mean
        return FactorStep(v, log_return)

    def three_halves(self, family: Family, scheme: str) -> FactorStep:
        """Declare the variance of the 3/2 model: dv = v (pull - kappa v) dt + sigma v^(3/2) dW."""
        kappa, pull, sigma, rho, v0, h, _ = self
        block = SquareRoot(kappa + sigma * sigma, pull, sigma, h)
        if scheme != "exact":
            return self._euler(family, block.reciprocal_euler(family, v0, scheme), None)
        v = family.state(v0)
        x = 1 / v
        step = block.exact(family, x)
        following = 1 / step.value
        change = -v * following * ((block.a - pull * x) * phi(pull, h) + sigma * step.surprise)
        family.advance(v, following, change=change)
        return FactorStep(v, three_halves_log_return(block, rho, x, step, family.normal()))

    def _euler(self, family: Family, step: EulerStep, drivers: Drivers | None) -> FactorStep:
        rho, h, leverage = self.rho, self.h, self.leverage
        convexity = -h / 2 * leverage * leverage * step.level
        if drivers:
            return FactorStep(step.level, convexity + h.sqrt() * leverage * (step.root * drivers.price))
        own = complement(rho) * h.sqrt() * leverage * (step.root * orthogonal(family, step.z, rho))
        return FactorStep(step.level, convexity + rho * h.sqrt() * leverage * step.noise + own)

    def _convexity(self) -> Expr:
        """The factor on v + v' in half the variance of the part of dx that follows the variance's noise."""
        return (self.leverage * self.rho) ** 2 * self.h / 4

    def _pole_per_exponent(self) -> Expr:
        """The largest pole that a drawn step of either scheme can have, for an exponent of 1."""
        return 5 / 6 * self.sigma * phi(self.kappa, self.h)

    def _loading(self, corrected: bool) -> Expr:
        """The multiple of the variance's surprise that goes into dx."""
        kappa, _, sigma, rho, _, h, leverage = self
        # Without noise in v, the second form makes the price exactly lognormal at v = theta.
        loading = leverage * rho * (sigma == 0).where((h / phi(2 * kappa, h)).sqrt(), 1 + kappa * h / 2)
        if not corrected:
            return loading
        # With rho sigma h above about 1 the price would have no mean, so the loading is cut to keep one.
        pole_per_exponent = self._pole_per_exponent()
        is_cut = (loading - sigma * self._convexity()) * pole_per_exponent > _HIGHEST_POLE
        highest = _HIGHEST_POLE * reciprocal(pole_per_exponent) + sigma * self._convexity()
        return is_cut.where(highest, loading)

    def _qe_cumulant(self, qe: QuadraticExponential, exponent: Expr) -> Expr:
        """ln E exp(exponent surprise) for a QE step."""
        doubled = 2 * exponent
        is_small = abs(exponent) * self._pole_per_exponent() < _SERIES_POLE
        quadratic = _quadratic_cumulant(doubled * qe.width, qe.bend, is_small)
        exponential = _mixed_cumulant(0.5 * (doubled * qe.reach), qe.positive_share, is_small)
        return qe.is_quadratic.where(quadratic, exponential)

    def _exact_cumulant(self, v: Expr, exponent: Expr) -> Expr:
        """ln E exp(exponent surprise) for an exact step from ``v``."""
        f = phi(self.kappa, self.h)
        pole = self.sigma * f / 2 * exponent
        series = polynomial([1 / (power + 2) for power in range(8)], pole)
        remainder = (abs(pole) < 0.01).where(series, (-(-pole).log1p() - pole) / (pole * pole))
        scale = f * exponent * exponent / 2
        return scale * self.pull * f * remainder + scale * (-self.kappa * self.h).exp() / (1 - pole) * v


def _growth(pole: Expr, is_small: Expr) -> Expr:
    """1 / (1 - pole). It is a series if every pole ``is_small``, as on a fine grid."""
    square, first_terms = pole * pole, 1 + pole
    growth = is_small.where(first_terms + first_terms * (square + square * square), 1 / (1 - pole))
    return with_slopes(growth, (pole, growth * growth))


def _log_series(pole: Expr) -> Expr:
    """-ln(1 - pole) - pole, for a small pole."""
    return pole * pole * polynomial([1 / (power + 2) for power in range(5)], pole)


def _quadratic_cumulant(swing: Expr, bend: Expr, is_small: Expr) -> Expr:
    """ln E exp(swing (Z + bend (Z^2 - 1) / 2))."""
    pole = bend * swing
    growth = _growth(pole, is_small)
    remainder = is_small.where(_log_series(pole), -(-pole).log1p() - pole)
    return 0.5 * (with_slopes(remainder, (pole, pole * growth)) + swing * growth * swing)


def _mixed_cumulant(pole: Expr, share: Expr, is_small: Expr) -> Expr:
    """ln E exp(X - E X), where X is 0 or, with the chance ``share``, an exponential of mean ``pole``."""
    mean = share * pole
    rest, growth = pole - mean, _growth(pole, is_small)
    value = is_small.where(_log_series(pole) - _log_series(rest), (mean * growth).log1p() - mean)
    # Taken term by term, the slope in the pole would cancel where the share is tiny.
    rest_growth = _growth(rest, is_small)
    in_pole = mean * growth * rest_growth * (2 - share - rest)
    return with_slopes(value, (pole, in_pole), (share, pole * rest * rest_growth))


def heston_paths(family: Family, s0: Expr, drift: Expr, step: FactorStep) -> Outputs:
    """The price and the variance of ``step``. ``drift`` is what else a step adds to the log price."""
    return {"s": s0 * family.running_sum(drift + step.log_return).exp(), "v": step.variance}
