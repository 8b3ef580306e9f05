"""The Heath-Jarrow-Morton model with one driver and a deterministic volatility."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, Unpack

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, positive, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._curve_reading import (
    MIDDLES,
    UNREAD,
    call_on_times,
    read_curve,
    traced_if_possible,
)
from torch_tensor0.modelling._parameters import Value, default, vector_length
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._curve_integrals import integral_of_function
from torch_tensor0.processes._curves import Curve, WithCurves, interpolate
from torch_tensor0.processes._pipeline import Pipeline
from torch_tensor0.processes._process import Common

Surface: TypeAlias = Value | Expr | Callable[[Any, Any], Any]

# The model keeps matrices of n x n numbers.
_MOST_POINTS = 8192
_BLOCK_PATHS = 64
_OF_MATURITY = ("p", "q", "v", "alpha", "sigma")


class HjmPaths(NamedTuple):
    """The short rate, and the price and the forward rate of the bond that matures at the horizon."""

    r: Tensor
    p: Tensor
    f: Tensor


def _arbitrage_free(n: int, curve: Any, surface: Any, /, *, t: Tensor, **given: Tensor) -> Tables:
    """Forward j at point i is a fixed number, plus ``volatility[k, j]`` times dW_k for each k < i.

    The short rate needs a matrix of loadings. The bond and the last forward take one from each step.
    """
    h, points = (t / max(n - 1, 1)).unsqueeze(-1), counting(0, n, t)
    # A forward starts at the mean of the curve over its step, so that bonds start at the curve's own prices.
    if curve is None:
        initial = interpolate(given["f0"].unsqueeze(-2), points + 0.5)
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


def _to_the_horizon(name: str, n: int, function: Any, /, *, t: Tensor, **given: Tensor) -> Tables:
    if function is None:
        return read_curve(name, MIDDLES, n, None, t=t, **given)
    times = t.unsqueeze(-1) * (counting(0, n - 1, t) + 0.5) / max(n - 1, 1)
    return {name: call_on_times(name, function, times, t.unsqueeze(-1).expand_as(times))}


class Hjm(WithCurves, Pipeline):
    r"""Forward rates after Heath, Jarrow and Morton (1992). Gives ``(r, p, f)``, for the maturity ``t``.

    .. math:: df(s, T) = \sigma(s, T) \int_s^T \sigma(s, u)\,du\,ds + \sigma(s, T)\,dW

    ``sigma`` is a number, an ``(n, n)`` tensor or a function of time and maturity, and ``f0`` the initial
    curve. The scheme is Euler with the drift of Glasserman (2003, section 3.6): discounted bonds are
    martingales.

    ``a``, ``b``, ``p``, ``q``, ``v``, ``alpha``, ``r0`` and ``p0`` follow from those, so leave them out.
    Given all of the first six, it runs :math:`dr = a\,dt + b\,dW`, :math:`dP = p\,(q\,dt + v\,dW)` and
    :math:`df = \alpha\,dt + \sigma\,dW` on one W instead, which need not be free of arbitrage. Then a tensor
    among them is a curve, and ``f0`` a number.
    """

    _domain = finite("r0", "p0") + positive("t")

    _result = HjmPaths

    def __init__(
        self,
        a: Curve | None = None,
        b: Curve | None = None,
        p: Surface | None = None,
        q: Surface | None = None,
        v: Surface | None = None,
        alpha: Surface | None = None,
        sigma: Surface | None = None,
        n: int | None = None,
        r0: Value | None = None,
        p0: Value | None = None,
        f0: Curve | None = 0.0,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "euler",
        **common: Unpack[Common],
    ) -> None:
        self._scheme(scheme, "euler")
        if sigma is None or n is None:
            raise TypeError(f"Hjm needs sigma and n, got sigma={sigma!r} and n={n!r}.")
        free = {"a": a, "b": b, "p": p, "q": q, "v": v, "alpha": alpha}
        missing = [name for name, value in free.items() if value is None]
        parameters, shapes = {"sigma": sigma, "f0": default(f0, 0.0), "t": default(t, 1.0)}, {}
        if not missing:
            parameters |= {**free, "r0": default(r0, 0.0), "p0": default(p0, 0.0)}
        elif len(missing) < len(free) or r0 is not None or p0 is not None:
            raise ValueError(
                f"Hjm: {', '.join(missing)} are missing. Give all of a, b, p, q, v and alpha, or leave them "
                "out, "
                "with r0 and p0, for the model that is free of arbitrage."
            )
        else:
            n = as_int_within("Hjm: n", n, 1, _MOST_POINTS)
            if callable(sigma):
                del parameters["sigma"]
            else:
                side = 1 if vector_length("Hjm", {"sigma": sigma}, _MOST_POINTS) == 1 else n
                shapes["sigma"] = (side, side)
        super().__init__(n, parameters, {"implied": bool(missing)}, shapes, **common)
        if missing and callable(sigma):
            self.sigma = traced_if_possible("Hjm", "sigma", sigma, 2)

    @classmethod
    def _readings(cls, *options: Any) -> dict[str, str]:
        return {"f0": UNREAD} if options[0] else {name: MIDDLES for name in ("a", "b", *_OF_MATURITY)}

    @classmethod
    def _arguments_of(cls, name: str) -> int:
        return 2 if name in _OF_MATURITY else 1

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return super()._conditions(*options) + (
            throughout(finite("sigma"), axes=2) if options[0] else finite("f0")
        )

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        if not options[0]:
            return super()._ports(*options)
        curves = [
            Port("curve", f"{part}_{term}") for part in ("bond", "forward") for term in ("drift", "loading")
        ]
        return Port("param", "starts", 3), Port("stream", "rate"), *curves

    def _width(self, name: str) -> int | None:
        return 0 if name == "sigma" and self._options["implied"] else super()._width(name)

    def _tables(self) -> Tables:
        if self._options["implied"]:
            return self._tabulate_with(_arbitrage_free, (self.n,), ("f0", "sigma"), "t")
        tables: Tables = {}
        for name in ("a", "b"):
            tables.update(self._tabulate_with(read_curve, (name, MIDDLES, self.n), (name,), "t"))
        for name in _OF_MATURITY:
            tables.update(self._tabulate_with(_to_the_horizon, (name, self.n), (name,), "t"))
        return tables

    def _streams(self, inputs: Tables, draw: Draw) -> Tables:
        if not self._options["implied"]:
            return {}
        # In float64, so that torch's setting for float32 products has no say.
        loadings = inputs["loadings"].unflatten(-1, (self.n - 1, self.n))[..., 1:].double()
        # A product of whole, aligned blocks adds in the same order, whichever paths are asked for.
        skipped = draw.first_path % _BLOCK_PATHS
        whole = draw._replace(
            first_path=draw.first_path - skipped, m=draw.m + skipped + -(draw.m + skipped) % _BLOCK_PATHS
        )
        noise = (whole.normals(self.n - 1).double() @ loadings)[..., skipped : skipped + draw.m, :].to(
            self.dtype
        )
        return {"rate": noise + inputs["rates"][..., None, 1:]}

    def _scratch_values(self, columns: list[int] | None) -> int:
        return 8 * self.n * self._options["implied"]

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
