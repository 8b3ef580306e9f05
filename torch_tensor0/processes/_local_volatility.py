"""The Heston model with a local leverage function."""

from dataclasses import KW_ONLY
from typing import Any

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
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
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options, Source, Table
from torch_tensor0.modelling.dynamics._blocks import correlated_pair
from torch_tensor0.modelling.dynamics._heston_factor import Drivers, HestonFactor, HestonPaths
from torch_tensor0.modelling.sources._coefficients import Coefficient, take_coefficient
from torch_tensor0.processes._process import Process

_MAX_KNOTS = 4096
# A gradient names the table a dozen times, and the entries of a program have a limit.
_MAX_ENTRIES = 1 << 21


def _places_in_time(n: int, *, leverage_times: Tensor, t: Tensor) -> Tables:
    """For the start of each step, the table's row before it, and its share of the way to the next row."""
    starts = (t.unsqueeze(-1) * counting(0, n - 1, t) / max(n - 1, 1)).unsqueeze(-1)
    knots = leverage_times.unsqueeze(-2)
    position = ((starts - knots[..., :-1]) / knots.diff()).clamp(0, 1).sum(-1)
    row = position.detach().nan_to_num().floor().clamp(max=max(knots.shape[-1] - 2, 0))
    return {"leverage_row": row, "leverage_share": position - row}


def _between(first: Expr, second: Expr, share: Expr) -> Expr:
    return first + share * (second - first)


def _from_table(spots: Entries, values: Entries, row: Expr, share: Expr, s: Expr) -> Expr:
    """The leverage at the price ``s``, this ``share`` of the way from ``row`` of ``values`` to the next."""
    width = len(spots)

    def at_spot(column: Expr | float) -> Expr:
        place = row * width + column
        earlier = look_up(values, place)
        return earlier if len(values) == width else _between(earlier, look_up(values, place + width), share)

    if width == 1:
        return at_spot(0.0)
    left = search(spots, s, 1, width - 2)
    low, high = look_up(spots, left), look_up(spots, left + 1)
    return _between(at_spot(left), at_spot(left + 1), ((s - low) / (high - low)).clamp(0, 1))


def _table_source() -> Source:
    ports = Port("curve", "leverage_row"), Port("curve", "leverage_share")
    source = Table(_places_in_time, ("leverage_times", "t"), *ports)
    source.conditions = rising("leverage_spots", "leverage_times")
    source.conditions += throughout(finite("leverage_values"), axes=2)
    return source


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

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [_table_source()] if options["spots"] else []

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
        if times * spots > _MAX_ENTRIES:
            raise ValueError(
                f"{draft.owner}: leverage has {times} x {spots} values, but a table holds at most "
                f"{_MAX_ENTRIES}. Use fewer times or spots."
            )
        draft.shapes |= {
            "leverage_spots": (spots,),
            "leverage_times": (times,),
            "leverage_values": (times, spots),
        }
        draft.options |= {"spots": spots, "leverage": None}

    @staticmethod
    def _declare(family: Family, scheme: str, leverage: Formula, *, kappa: Expr, **given: Any) -> Outputs:
        h, log_growth = family.step_size(given["t"]), family.state(0.0)
        s = given["s0"] * log_growth.exp()
        if "leverage_values" in given:
            spots, values, row, share = (given[f"leverage_{x}"] for x in ("spots", "values", "row", "share"))
            factor = _from_table(spots, values, row, share, s)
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
