"""The Heston model with a local leverage function."""

from dataclasses import KW_ONLY
from typing import Any, Self

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.operators._keys import key_from
from torch_tensor0.engine.tracing._domain import (
    correlation,
    finite,
    nonnegative,
    positive,
    probability,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value, default, device_of, dtype_of, tensors_in
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling.dynamics._blocks import correlated_pair
from torch_tensor0.modelling.dynamics._heston_factor import Drivers, HestonFactor, HestonPaths
from torch_tensor0.modelling.sources._coefficient_tables import (
    from_table,
    table_sources,
    take_coefficient_or_table,
)
from torch_tensor0.modelling.sources._coefficients import Coefficient
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._dupire import LocalVol, Surface
from torch_tensor0.processes._particles import fitted_leverage
from torch_tensor0.processes._process import Process, definition_of, values_of

# The table has a row for each step.
_FEWEST_PARTICLES, _MOST_FITTED_STEPS = 1000, 4096


class HestonSlv(Process):
    r"""The Heston stochastic local volatility model (van der Stoep, Grzelak and Oosterlee 2014).

    .. math:: dS = \mu S\,dt + L(t, S) \sqrt{v}\,S\,dW_1, \qquad
        dv = \kappa (\theta - v)\,dt + \eta \sigma \sqrt{v}\,dW_2, \qquad dW_1\,dW_2 = \rho\,dt

    ``scheme="qe"`` is the step of :class:`Heston`, and ``"euler"`` is full truncation. Both take L at the
    start of each step, and keep the mean price at the forward. :meth:`from_surface` fits L to vanillas.

    Example:
        >>> from torch_tensor0.processes import HestonSlv
        >>> slv = HestonSlv(2.0, 0.04, 0.3, -0.7, 0.0, eta=0.8, leverage=lambda t, s: s**-0.2, n=13, seed=0)
        >>> slv.sample_par(1000).s.shape
        torch.Size([1000, 13])
    """

    kappa: Value = parameter("The speed at which v reverts to theta.", nonnegative)
    theta: Value = parameter("The long-run variance.", nonnegative)
    sigma: Value = parameter("The volatility of variance, before eta scales it.", nonnegative)
    rho: Value = parameter("The correlation of the drivers of the price and its variance.", correlation)
    mu: Rate = parameter("The drift of the price, not of its logarithm.", finite, is_rate=True)
    eta: Value = parameter("The mixing fraction: the share of sigma that drives v.", probability)
    leverage: Coefficient | tuple[Value, Value, Value] = argument(
        "The factor L on the volatility: a number, an ``Expr``, a function of ``(t, s)``, or a table "
        "``(spots, times, values)`` with values of shape ``(times, spots)``, bilinear inside and flat "
        "outside."
    )
    n: int = grid_points()
    s0: Value | None = parameter("The price at time 0.", positive, default=1.0)
    v0: Value | None = parameter(
        "The variance at time 0. None means theta.", nonnegative, default=None, same_as="theta"
    )
    t: Value | None = horizon()
    _: KW_ONLY
    scheme: str | None = schemes("qe", "euler")

    @classmethod
    def from_surface(
        cls,
        surface: Surface,
        kappa: Value,
        theta: Value,
        sigma: Value,
        rho: Value,
        mu: Rate,
        eta: Value,
        n: int,
        s0: Value,
        v0: Value | None = None,
        t: Value | None = None,
        *,
        particles: int = 50_000,
        key: int | Tensor = 0,
        scheme: str = "euler",
        **keywords: Any,
    ) -> Self:
        """The model whose leverage reprices ``surface``, by particles (Guyon and Henry-Labordere 2012).

        The leverage is a table for this grid and scheme. It has gradients in the surface and in every
        parameter, but is computed once: after a change to any of them, call this again.

        Args:
            surface: The Black volatilities, as :class:`LocalVol` takes those of one asset.
            particles: The number of paths on which E[v | S] is estimated at each step.
            key: An int or a key tensor, which fixes their noise.
            scheme: ``"euler"`` reprices as closely as :class:`LocalVol`. A step of ``"qe"`` has a skew of its
                own, which no leverage at its start can offset, so it needs a finer grid.
            keywords: Those that every model takes. The other arguments are the class's own.

        Example:
            >>> from torch_tensor0.processes import HestonSlv
            >>> skew = lambda strike, t: 0.2 * (strike / 100) ** -0.3
            >>> slv = HestonSlv.from_surface(skew, 2.0, 0.04, 0.3, -0.7, 0.0, 1.0, 13, 100.0, particles=5000)
            >>> slv.leverage_values.shape
            torch.Size([12, 128])
        """
        owner = f"{cls.__name__}.from_surface"
        particles = as_int_within(f"{owner}: particles", particles, _FEWEST_PARTICLES, 1 << 30)
        n = as_int_within(f"{owner}: n", n, 2, _MOST_FITTED_STEPS + 1)
        shared = {name: keywords.get(name) for name in ("times", "device", "dtype", "batch_budget")}
        local = LocalVol(surface, s0=s0, r=mu, n=n, t=t, **shared)
        given = [*tensors_in([kappa, theta, sigma, rho, eta, v0]), values_of(local).like]
        shared["device"] = default(shared["device"], device_of(given))
        shared["dtype"] = default(shared["dtype"], dtype_of(given))

        def model_with(leverage: Any, **more: Any) -> Any:
            more |= shared | {"scheme": scheme}
            return cls(kappa, theta, sigma, rho, mu, eta, leverage, n, s0, v0, t, **more)

        plain = model_with(1.0, **keywords)
        if local.batch_shape or plain.batch_shape or definition_of(plain).variant.per_path:
            raise ValueError(f"{owner}: it fits one model, with no batch and no PerPath. Fit each in turn.")
        if {"kappa", "theta", "v0"} & set(definition_of(plain).variant.per_step):
            raise ValueError(f"{owner}: kappa, theta and v0 cannot change with time. Let eta or rho do so.")
        if local.device != plain.device:
            local = LocalVol(surface, s0=s0, r=mu, n=n, t=t, **shared)
        table = fitted_leverage(local, model_with, particles, key_from("key", key, plain.device))
        return model_with(table, **keywords)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return table_sources("leverage", options)

    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        take_coefficient_or_table(draft, "leverage", draft.given["leverage"])

    @staticmethod
    def _declare(
        family: Family, scheme: str, leverage: Formula | None, *, kappa: Expr, **given: Any
    ) -> Outputs:
        h, log_growth = family.step_size(given["t"]), family.state(0.0)
        s = given["s0"] * log_growth.exp()
        if leverage is None:
            factor = from_table("leverage", given, s)
        else:
            # A leverage with no bound at 0 can take the price there, and then it stays.
            factor = (s == 0).where(0.0, *leverage.at(family.time(given["t"]), [s]))
        sigma = given["eta"] * given["sigma"]
        variance = HestonFactor(kappa, kappa * given["theta"], sigma, given["rho"], given["v0"], h, factor)
        # Normals alone drive it, since they are all that a step in PyTorch can draw.
        drivers = Drivers(*correlated_pair(family, given["rho"]))
        step = variance.square_root(family, scheme, drivers=drivers)
        family.advance(log_growth, log_growth + (given["mu"] * h + step.log_return))
        return {"s": s, "v": step.variance}
