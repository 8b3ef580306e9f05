"""The Heston model with a local leverage function."""

from dataclasses import KW_ONLY
from typing import Any

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import (
    correlation,
    finite,
    nonnegative,
    positive,
    probability,
    rising,
    throughout,
)
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.engine.tracing._functions import look_up, search
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._draft import Composite, Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Options, Source, Walk
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.dynamics._blocks import correlated_pair
from torch_tensor0.modelling.dynamics._heston_factor import Drivers, HestonFactor, HestonPaths
from torch_tensor0.modelling.sources._coefficients import Coefficient, take_coefficient
from torch_tensor0.modelling.sources._curves import at_every_step, interpolate
from torch_tensor0.processes._process import Process

# The gradient of a table takes a sum over paths for each spot and step.
_MAX_KNOTS = 4096


def _leverage_curves(n: int, *, leverage_times: Tensor, leverage_values: Tensor, t: Tensor) -> Tables:
    """The leverage table's row for the start of each step, with the spots first."""
    starts = (t.unsqueeze(-1) * counting(0, n - 1, t) / max(n - 1, 1)).unsqueeze(-1)
    knots = leverage_times.unsqueeze(-2)
    position = ((starts - knots[..., :-1]) / knots.diff()).clamp(0, 1).sum(-1)
    return {
        "leverage_values": interpolate(leverage_values.mT.unsqueeze(-2), position.unsqueeze(-2)).flatten(-2)
    }


def _along_spots(spots: Entries, values: Entries, s: Expr) -> Expr:
    if len(spots) == 1:
        return values[0]
    left = search(spots, s, 1, len(spots) - 2)
    (low, high), (first, second) = ([look_up(table, left + k) for k in (0, 1)] for table in (spots, values))
    return first + ((s - low) / (high - low)).clamp(0, 1) * (second - first)


class _LeverageTable(Source):
    """Gives the kernel the spots of a leverage table, and the table's row for each step."""

    conditions = rising("leverage_spots", "leverage_times") + throughout(finite("leverage_values"), axes=2)

    def __init__(self, spots: int) -> None:
        self.spots = spots
        self.ports = Port("curve", "leverage_spots", spots), Port("curve", "leverage_values", spots)
        self.widths = {"leverage_values": 1}

    def tables(self, values: Values) -> Tables:
        curves = values.tabulate(_leverage_curves, (values.n,), "leverage_times", "leverage_values", "t")
        return {**curves, "leverage_spots": values.tensors["leverage_spots"].to(values.dtype)}

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        return {
            "leverage_spots": at_every_step(walk.inputs["leverage_spots"], walk.n),
            "leverage_values": walk.inputs["leverage_values"].unflatten(-1, (self.spots, walk.n - 1)),
        }


class HestonSlv(Process):
    r"""The Heston stochastic local volatility model (van der Stoep, Grzelak and Oosterlee 2014).

    .. math:: dS = \mu S\,dt + L(t, S) \sqrt{v}\,S\,dW_1, \qquad
        dv = \kappa (\theta - v)\,dt + \eta \sigma \sqrt{v}\,dW_2, \qquad dW_1\,dW_2 = \rho\,dt

    ``scheme="qe"`` is the step of :class:`Heston`, and ``"euler"`` is full truncation. Both take L at the
    start of each step, and keep the mean price at the forward.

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
    mu: Value = parameter("The drift of the price, not of its logarithm.", finite)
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

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [_LeverageTable(options["spots"])] if options["spots"] else []

    _result = HestonPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        leverage = draft.given["leverage"]
        if isinstance(leverage, Formula) or not isinstance(leverage, tuple | list):
            take_coefficient(draft, "leverage", leverage)
            draft.options["spots"] = 0
            return
        if not isinstance(leverage, Composite):
            if len(leverage) != 3:
                raise ValueError(
                    f"{draft.owner}: leverage has {len(leverage)} parts. A table is (spots, times, values)."
                )
            leverage = Composite("table", dict(zip(("spots", "times", "values"), leverage, strict=True)))
        draft.adopt("leverage", leverage, "leverage_")
        spots = draft.length_of("leverage_spots", most=_MAX_KNOTS)
        times = draft.length_of("leverage_times", most=_MAX_KNOTS)
        draft.shapes |= {
            "leverage_spots": (spots,),
            "leverage_times": (times,),
            "leverage_values": (times, spots),
        }
        draft.options |= {"spots": spots, "leverage": None}

    @staticmethod
    def _declare(
        family: Family, scheme: str, spots: int, leverage: Formula, *, kappa: Expr, **given: Any
    ) -> Outputs:
        h, log_growth = family.step_size(given["t"]), family.state(0.0)
        s = given["s0"] * log_growth.exp()
        if spots:
            factor = _along_spots(given["leverage_spots"], given["leverage_values"], s)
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
