"""Brownian motion and the one-factor diffusions."""

from typing import Unpack

from torch_tensor0.engine._domain import Condition, finite, nonnegative, positive
from torch_tensor0.engine._expr import Expr
from torch_tensor0.engine._family import Family, Outputs
from torch_tensor0.processes._blocks import SquareRoot, ou_step, square_root_scheme
from torch_tensor0.processes._parameters import Value, choose, default
from torch_tensor0.processes._process import Common, Process


class Bm(Process):
    """Standard Brownian motion on ``n`` points over ``[0, t]``, starting at 0.

    Independent normal increments are exact, so ``scheme="exact"`` and ``"euler"`` are the same.
    """

    _domain = positive("t")

    def __init__(
        self,
        n: int,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        choose("Bm", "scheme", scheme, ("exact", "euler"))
        super().__init__(n, {"t": default(t, 1.0)}, {}, **common)

    @staticmethod
    def _declare(family: Family, *, t: Expr) -> Outputs:
        return {"x": family.running_sum(family.step_size(t).sqrt() * family.normal())}


class Gbm(Process):
    r"""Geometric Brownian motion on ``n`` points over ``[0, t]``.

    .. math:: dX = \mu X\,dt + \sigma X\,dW, \qquad \sigma \ge 0,\ X_0 > 0

    ``scheme="exact"`` sums normal increments of :math:`\ln X`. ``"euler"`` steps the level, which can turn
    negative on a coarse grid.
    """

    _domain = finite("mu") + nonnegative("sigma") + positive("x0", "t")

    def __init__(
        self,
        mu: Value,
        sigma: Value,
        n: int,
        x0: Value | None = 1.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"mu": mu, "sigma": sigma, "x0": default(x0, 1.0), "t": default(t, 1.0)}
        options = {"scheme": choose("Gbm", "scheme", scheme, ("exact", "euler"))}
        super().__init__(n, parameters, options, **common)

    @staticmethod
    def _declare(family: Family, scheme: str, *, mu: Expr, sigma: Expr, x0: Expr, t: Expr) -> Outputs:
        h = family.step_size(t)
        noise = sigma * h.sqrt() * family.normal()
        if scheme == "euler":
            x = family.state(x0)
            family.advance(x, x + x * (mu * h + noise))
            return {"x": x}
        log_growth = family.running_sum((mu - sigma * sigma / 2) * h + noise)
        return {"x": x0 * log_growth.exp()}


class Ou(Process):
    r"""The Ornstein-Uhlenbeck process (Uhlenbeck and Ornstein 1930) on ``n`` points over ``[0, t]``.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma\,dW, \qquad \sigma \ge 0

    ``theta`` is the speed, which may be zero or negative, and ``mu`` the level. ``scheme="exact"`` draws
    the Gaussian transition; ``"euler"`` is the alternative.
    """

    _domain = finite("theta", "mu", "x0") + nonnegative("sigma") + positive("t")

    def __init__(
        self,
        theta: Value,
        mu: Value,
        sigma: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "exact",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"theta": theta, "mu": mu, "sigma": sigma, "x0": default(x0, 0.0), "t": default(t, 1.0)}
        options = {"scheme": choose("Ou", "scheme", scheme, ("exact", "euler"))}
        super().__init__(n, parameters, options, **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, mu: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        h, x = family.step_size(t), family.state(x0)
        if scheme == "euler":
            family.advance(x, x + (theta * h * (mu - x) + sigma * h.sqrt() * family.normal()))
        else:
            family.advance(x, ou_step(family, x, theta * mu, theta, sigma, h))
        return {"x": x}


class Cir(Process):
    r"""The square-root process of Cox, Ingersoll and Ross (1985) on ``n`` points over ``[0, t]``.

    .. math:: dX = \theta (\mu - X)\,dt + \sigma \sqrt{X}\,dW, \qquad \theta\mu,\ \sigma,\ X_0 \ge 0

    ``theta`` is the speed and ``mu`` the level. The Feller condition is not required.

    ``scheme="exact"``, the default, draws the non-central chi-square transition. ``"qe"`` is Andersen's
    (2008) quadratic-exponential step, and ``"euler"`` is full truncation. ``use_sym=True`` selects reflected
    Euler, the most biased choice.
    """

    _domain = (
        *finite("theta", "mu"),
        *nonnegative("sigma", "x0"),
        *positive("t"),
        Condition(("theta", "mu"), "must not have opposite signs", lambda theta, mu: theta * mu >= 0),
    )

    def __init__(
        self,
        theta: Value,
        mu: Value,
        sigma: Value,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        use_sym: bool | None = False,
        *,
        scheme: str | None = None,
        **common: Unpack[Common],
    ) -> None:
        parameters = {"theta": theta, "mu": mu, "sigma": sigma, "x0": default(x0, 0.0), "t": default(t, 1.0)}
        options = {"scheme": square_root_scheme("Cir", scheme, use_sym, ("exact", "qe", "euler"))}
        super().__init__(n, parameters, options, **common)

    @staticmethod
    def _declare(
        family: Family, scheme: str, *, theta: Expr, mu: Expr, sigma: Expr, x0: Expr, t: Expr
    ) -> Outputs:
        block = SquareRoot(theta * mu, theta, sigma, family.step_size(t))
        if scheme not in ("exact", "qe"):
            return {"x": block.euler(family, x0, scheme).level}
        x = family.state(x0)
        step = (
            block.exact(family, x) if scheme == "exact" else block.quadratic_exponential(family, x).transition
        )
        family.advance(x, step.value)
        return {"x": x}
