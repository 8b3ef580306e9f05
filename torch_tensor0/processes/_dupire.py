"""The local volatility model."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, TypeAlias

import torch

from torch_tensor0.engine.ir._arrays import Entries, gather, positions, spread
from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.tracing._domain import Condition, may_check, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import Rate
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import PerPath, PerStep
from torch_tensor0.modelling.dynamics._drivers import brownian, numbered
from torch_tensor0.modelling.dynamics._matrices import (
    MAX_DIMENSION,
    correlated_normals,
    correlation_matrix,
    root_source,
)
from torch_tensor0.modelling.sources._dupire import NODES, place_among_nodes
from torch_tensor0.modelling.sources._local_tables import LocalTables, steps_in_a_row
from torch_tensor0.modelling.sources._market_arguments import take_dividends, take_rates, take_surfaces
from torch_tensor0.modelling.sources._vol_surface import VolSurface
from torch_tensor0.processes._process import Process

Surface: TypeAlias = VolSurface | tuple[Value, Value, Value] | Callable[[Any, Any], Any]
# The forward has an entry for each asset and point, and a gradient names it several times.
_MOST_LEVELS = 1 << 20


def _refuse_flaws(tables: LocalTables, _: object, values: Values) -> None:
    if not torch.compiler.is_compiling() and all(map(may_check, (values.like, *values.tensors.values()))):
        with torch.no_grad():
            tables.market(values).refuse_flaws(values.owner)


class LocalVol(Process):
    r"""Prices whose volatility follows time and price, and so match a surface of vanillas (Dupire 1994).

    .. math:: S_t = (F_t - D_t) X_t + D_t, \qquad dX = \sigma(t, X) X\,dW, \qquad X_0 = 1

    F is the forward, and D the value of the cash dividends to come (Buehler 2010). Without those,
    dS = (r - q) S dt + sigma S dW. Each step is lognormal, with sigma read from a table at its start, so the
    mean price is the forward on any grid. A surface with arbitrage raises an error that says where.

    Returns:
        ``sample_par(m)`` gives the prices as a tensor of shape ``(m, n)``, or with ``rho`` ``(m, k, n)``.

    Example:
        >>> from torch_tensor0.finance import VolSurface
        >>> from torch_tensor0.processes import LocalVol
        >>> surface = VolSurface([80, 100, 120], [0.5, 1.0], [[0.26, 0.2, 0.18], [0.25, 0.21, 0.19]])
        >>> LocalVol(surface, s0=100.0, r=0.03, n=53, seed=1).sample_par(1000).shape
        torch.Size([1000, 53])
    """

    surface: Surface | Sequence[Surface] | None = argument(
        "The Black volatilities: a ``VolSurface``, the tuple of its three arguments, or a function of "
        "``(strike, t)``. With ``rho``, one for all assets or a list.",
        default=None,
    )
    _: KW_ONLY
    s0: Value = parameter("The price at time 0, or with ``rho`` the k prices.", positive)
    n: int = grid_points()
    t: Value | None = horizon()
    r: Rate | None = argument("The interest rate: a number or a ``DiscountCurve``.", default=0.0)
    q: Rate | Sequence[Rate] | None = argument(
        "The dividend yield or the foreign rate, like r. With ``rho``, one for all assets or a list.",
        default=0.0,
    )
    dividends: tuple[Value, Value] | None = argument(
        "Cash dividends as ``(times, amounts)``. With ``rho``, the amounts have a row for each asset.",
        default=None,
    )
    rho: Value | None = parameter(
        "The k x k correlation matrix of several assets. None means one asset.", default=None
    )
    local_volatility: Callable[[Any, Any], Any] | Sequence[Callable[[Any, Any], Any]] | None = argument(
        "In place of ``surface``, sigma itself as a function of ``(t, s)``, or a list of such.", default=None
    )

    _domain = (
        *correlation_matrix("rho"),
        # It gives the program the flag with which the tables report flaws in the market data.
        Condition(("s0",), "must be finite", lambda s0: s0.isfinite(), is_whole=True, is_tabulated=True),
    )

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        roots = [root_source("rho", options["assets"])] if options["assets"] else []
        return [LocalTables(options), *roots]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        if callable(draft.given["s0"]) or isinstance(draft.given["s0"], PerPath | PerStep):
            raise TypeError(f"{draft.owner}: s0 sets the forward of every quote, so it cannot vary.")
        assets = draft.length_of("rho", most=MAX_DIMENSION) if "rho" in draft.parameters else 0
        if max(assets, 1) * draft.n > _MOST_LEVELS:
            raise ValueError(
                f"{draft.owner}: n is {draft.n}, but n times the assets is at most {_MOST_LEVELS}. Use fewer "
                "points."
            )
        draft.options |= {
            "assets": assets,
            "surfaces": take_surfaces(draft, assets),
            "rates": take_rates(draft, assets),
            "has_dividends": take_dividends(draft, assets),
            "points": draft.n,
            "stride": steps_in_a_row(draft.n, assets),
        }
        if assets:
            draft.set_shape((assets, assets), "rho")
            draft.set_shape((assets,), "s0")
        draft.inspections.append(partial(_refuse_flaws, LocalTables(draft.options)))

    @staticmethod
    def _declare(family: Family, assets: int, stride: int, *, t: Expr, **given: Entries) -> Outputs:
        count, h, point = max(assets, 1), family.step_size(t), node("index")
        table, scales = given["volatilities"].array, given["scales"].array
        y = family.state(spread(0.0, count))
        place = place_among_nodes(y, given["width"][0])
        left = node("floor", place).min(NODES - 2)
        row = point if stride == 1 else node("floor", (point + 0.5) / stride)
        entry = left + (row * NODES + positions(count) * (table.size // count))
        low, high = gather(table, entry), gather(table, entry + 1)
        deviation = (low + (place - left) * (high - low)) * h.sqrt()
        z = (
            correlated_normals(family, given["root"], count, numbered("s", count)).array
            if assets
            else brownian(family)
        )
        family.advance(y, y + deviation * (z - 0.5 * deviation))
        level = point + positions(count) * (scales.size // count)
        s = gather(scales, level) * y.exp()
        if "floors" in given:
            s = s + gather(given["floors"].array, level)
        return {"s": [s] if assets else s}
