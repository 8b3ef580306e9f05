"""The Heath-Jarrow-Morton model with one driver and a deterministic volatility."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._arguments import argument, grid_points, horizon, parameter, schemes
from torch_tensor0.modelling._curve_reading import (
    MIDDLES,
    UNREAD,
    call_on_times,
    read_curve,
    traced_if_possible,
)
from torch_tensor0.modelling._draft import Draft, another_function
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._rates import refuse_discount_curve
from torch_tensor0.modelling._source import Options, Source, Walk
from torch_tensor0.modelling._term_structure import TermStructure
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.sources._curve_integrals import integral_of_function
from torch_tensor0.modelling.sources._curves import (
    Curve,
    CurveOnGrid,
    interpolate,
    tabulate_curves,
    take_curve,
)
from torch_tensor0.processes._process import Process

Surface: TypeAlias = Value | Expr | Callable[[Any, Any], Any]

# The model keeps matrices of n x n numbers.
_MOST_POINTS = 8192
_BLOCK_PATHS = 64
_FREE = ("a", "b", "p", "q", "v", "alpha")
_OF_MATURITY = ("p", "q", "v", "alpha", "sigma")


class HjmPaths(NamedTuple):
    """``r`` is the short rate, ``p`` the price of the bond that matures at the horizon, and ``f`` the
    instantaneous forward rate for that maturity.
    """

    r: Tensor
    p: Tensor
    f: Tensor


def _arbitrage_free(n: int, curve: Any, surface: Any, /, *, t: Tensor, **given: Tensor) -> Tables:
    """The tables of the model that is free of arbitrage.

    Forward j at point i is a fixed number, plus ``volatility[k, j]`` times dW_k for each k < i. The short
    rate needs a matrix of loadings. The bond and the last forward take one from each step.
    """
    h, points = (t / max(n - 1, 1)).unsqueeze(-1), counting(0, n, t)
    # A forward starts at the mean of the curve over its step, so that bonds start at the curve's own prices.
    if curve is None:
        initial = interpolate(given["f0"].unsqueeze(-2), points + 0.5)
    elif isinstance(curve, TermStructure):
        initial = curve.mean_rates(h * counting(0, n + 1, t))
    else:
        read = partial(call_on_times, "f0", curve)
        initial = integral_of_function("Hjm: f0", read, h * points, h * (points + 1)) / h
    is_ahead = points > points[:-1, None]
    if surface is None:
        volatility = given["sigma"].expand(*given["sigma"].shape[:-2], n, n)[..., :-1, :]
    else:
        # A function is never asked about a maturity that has passed.
        times, maturities = torch.broadcast_tensors(points[:-1, None], points.maximum(points[:-1, None] + 1))
        volatility = call_on_times("sigma", surface, h.unsqueeze(-1) * times, h.unsqueeze(-1) * maturities)
    cell = volatility * is_ahead * h.unsqueeze(-1)
    drift = cell * (cell.cumsum(-1) - cell / 2)
    loadings = volatility * is_ahead * h.sqrt().unsqueeze(-1)
    return {
        "rates": initial + drift.sum(-2),
        "loadings": loadings.flatten(-2),
        "starts": torch.stack(
            torch.broadcast_tensors(initial[..., 0], -(h * initial[..., :-1]).sum(-1), initial[..., -1]), -1
        ),
        "bond_drift": -h * drift[..., :-1].sum(-1),
        "bond_loading": -h * loadings[..., :-1].sum(-1),
        "forward_drift": drift[..., -1],
        "forward_loading": loadings[..., -1],
    }


def _to_the_horizon(name: str, reading: str, n: int, function: Any, /, **given: Tensor) -> Tables:
    """The table of a function of time and maturity, in the middle of each step and for the last maturity."""
    if function is None:
        return read_curve(name, reading, n, None, **given)
    t = given["t"]
    times = t.unsqueeze(-1) * (counting(0, n - 1, t) + 0.5) / max(n - 1, 1)
    return {name: call_on_times(name, function, times, t.unsqueeze(-1).expand_as(times))}


class _ArbitrageFree(Source):
    """The short rate of the model without arbitrage, and the drifts and loadings of its bond and forward."""

    ports = (
        Port("param", "starts", 3),
        Port("stream", "rate"),
        *[Port("curve", f"{part}_{term}") for part in ("bond", "forward") for term in ("drift", "loading")],
    )
    most_points = _MOST_POINTS

    def __init__(self) -> None:
        self.widths = {"sigma": 0}

    def tables(self, values: Values) -> Tables:
        return tabulate_curves(values, _arbitrage_free, (values.n,), ("f0", "sigma"), "t")

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        # In float64, so that torch's setting for float32 products has no say.
        loadings = walk.inputs["loadings"].unflatten(-1, (walk.n - 1, walk.n))[..., 1:].double()
        # A product of whole, aligned blocks adds in the same order, whichever paths are asked for.
        skipped = draw.first_path % _BLOCK_PATHS
        padding = -(draw.m + skipped) % _BLOCK_PATHS
        blocks = draw._replace(first_path=draw.first_path - skipped, m=skipped + draw.m + padding)
        noise = (blocks.normals(walk.n - 1).double() @ loadings)[..., skipped : skipped + draw.m, :]
        return {"rate": noise.to(draw.dtype) + walk.inputs["rates"][..., None, 1:]}

    def scratch(self, walk: Walk) -> int:
        return 8 * walk.n


class Hjm(Process):
    r"""The forward rates of Heath, Jarrow and Morton (1992), with one driver and a deterministic volatility.

    .. math:: df(s, T) = \sigma(s, T) \int_s^T \sigma(s, u)\,du\,ds + \sigma(s, T)\,dW

    Give ``sigma``, ``n`` and ``f0``. The scheme is Euler with the drift of Glasserman (2003, section 3.6):
    discounted bonds are martingales.

    The free form, given all of ``a``, ``b``, ``p``, ``q``, ``v`` and ``alpha``, runs
    :math:`dr = a\,dt + b\,dW`, :math:`dP = p\,(q\,dt + v\,dW)` and :math:`df = \alpha\,dt + \sigma\,dW` on
    one W instead, which need not be free of arbitrage. There a tensor among the coefficients is a curve. A
    function takes time alone for ``a`` and ``b``, and time and maturity for the others.
    """

    a: Curve | None = argument("In the free form, the drift of the short rate.", default=None)
    b: Curve | None = argument("In the free form, the volatility of the short rate.", default=None)
    p: Surface | None = argument("In the free form, the scale of the bond price's changes.", default=None)
    q: Surface | None = argument("In the free form, the drift of the bond price, over p.", default=None)
    v: Surface | None = argument("In the free form, the volatility of the bond price, over p.", default=None)
    alpha: Surface | None = argument("In the free form, the drift of the forward rate.", default=None)
    sigma: Surface | None = argument(
        "The volatility of the forward rates, which is required: a number, an ``(n, n)`` tensor over time and"
        " maturity, or a function of the two.",
        default=None,
    )
    n: int | None = grid_points("The number of grid points, time 0 among them. It is required.", default=None)
    r0: Value | None = parameter("The free form's short rate at time 0; None is 0.", finite, default=None)
    p0: Value | None = parameter("The free form's bond price at time 0; None is 0.", finite, default=None)
    f0: Curve | None = argument(
        "The forward curve at time 0, or a ``DiscountCurve``; in the free form, one number.", default=0.0
    )
    t: Value | None = horizon("The time of the last grid point, and the maturity of the bond.")
    _: KW_ONLY
    scheme: str | None = schemes("euler")

    @staticmethod
    def _domain(options: Options) -> tuple[Condition, ...]:
        return throughout(finite("sigma"), axes=2) if options["implied"] else finite("f0")

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        if options["implied"]:
            return [CurveOnGrid("f0", UNREAD), _ArbitrageFree()]
        of_maturity = [CurveOnGrid(name, MIDDLES, _to_the_horizon) for name in _OF_MATURITY]
        return [CurveOnGrid("a", MIDDLES), CurveOnGrid("b", MIDDLES), *of_maturity]

    _result = HjmPaths

    @staticmethod
    def _prepare(draft: Draft) -> None:
        given = draft.given
        if given["sigma"] is None or given["n"] is None:
            raise TypeError(
                f"{draft.owner} needs sigma and n, got sigma={given['sigma']!r} and n={given['n']!r}."
            )
        missing = [name for name in _FREE if given[name] is None]
        draft.options["implied"] = bool(missing)
        if not missing:
            for name in (*_FREE, "sigma"):
                take_curve(draft, name, MIDDLES, 2 if name in _OF_MATURITY else 1)
            refuse_discount_curve(draft, "f0", given["f0"])
            draft.parameters = {"r0": 0.0, "p0": 0.0, "f0": given["f0"]} | draft.parameters
            return
        if len(missing) < len(_FREE) or given["r0"] is not None or given["p0"] is not None:
            raise ValueError(
                f"{draft.owner}: {', '.join(missing)} are missing. Give all of a, b, p, q, v and alpha, or "
                "leave them out, with r0 and p0, for the model that is free of arbitrage."
            )
        take_curve(draft, "f0", UNREAD, is_rate=True)
        refuse_discount_curve(draft, "sigma", given["sigma"])
        if callable(given["sigma"]):
            draft.keep("sigma", traced_if_possible(draft.owner, "sigma", given["sigma"], 2), another_function)
        else:
            draft.parameters["sigma"] = given["sigma"]
            side = 1 if draft.length_of("sigma", most=_MOST_POINTS) == 1 else draft.n
            draft.set_shape((side, side), "sigma")

    @staticmethod
    def _declare(family: Family, implied: bool, *, t: Expr, **given: Any) -> Outputs:
        h, z = family.step_size(t), family.normal()
        if not implied:
            dw = h.sqrt() * z
            return {
                "r": given["r0"] + family.running_sum(given["a"] * h + given["b"] * dw),
                "p": given["p0"] + family.running_sum(given["p"] * (given["q"] * h + given["v"] * dw)),
                "f": given["f0"] + family.running_sum(given["alpha"] * h + given["sigma"] * dw),
            }
        r, log_bond, f = (family.state(start) for start in given["starts"])
        bond, forward = (
            given[f"{part}_drift"] + given[f"{part}_loading"] * z for part in ("bond", "forward")
        )
        is_last = family.index + 1 == family.steps
        moved = [is_last.where(0.0, log_bond + (h * r + bond)), is_last.where(given["rate"], f + forward)]
        family.advance_all([r, log_bond, f], [given["rate"], *moved])
        return {"r": r, "p": log_bond.exp(), "f": f}
