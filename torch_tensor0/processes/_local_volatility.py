"""The Heston model with a local leverage function."""

from collections.abc import Sequence
from typing import Any, Unpack

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._coefficient import Coefficient, Formula, expression_of
from torch_tensor0.engine.tracing._domain import finite, probability, rising, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import look_up, search
from torch_tensor0.modelling._parameters import Value, default, vector_length
from torch_tensor0.modelling.dynamics._blocks import correlated_pair
from torch_tensor0.modelling.dynamics._heston_factor import Drivers, HestonFactor, HestonPaths
from torch_tensor0.processes._coefficients import Coefficients, WithCoefficients
from torch_tensor0.processes._curves import at_every_step, interpolate
from torch_tensor0.processes._heston import Heston
from torch_tensor0.processes._process import Common

# The gradient of a table takes a sum over paths for each spot and step.
_MAX_KNOTS = 4096


def _leverage_curves(n: int, *, leverage_times: Tensor, leverage_values: Tensor, t: Tensor) -> Tables:
    """The table's row for the start of each step, with the spots first."""
    starts = (t.unsqueeze(-1) * counting(0, n - 1, t) / max(n - 1, 1)).unsqueeze(-1)
    knots = leverage_times.unsqueeze(-2)
    position = ((starts - knots[..., :-1]) / knots.diff()).clamp(0, 1).sum(-1)
    return {
        "leverage_values": interpolate(leverage_values.mT.unsqueeze(-2), position.unsqueeze(-2)).flatten(-2)
    }


def _along_spots(spots: Sequence[Expr], values: Sequence[Expr], s: Expr) -> Expr:
    if len(spots) == 1:
        return values[0]
    left = search(spots, s, 1, len(spots) - 2)
    (low, high), (first, second) = ([look_up(table, left + k) for k in (0, 1)] for table in (spots, values))
    return first + ((s - low) / (high - low)).clamp(0, 1) * (second - first)


class HestonSlv(WithCoefficients):
    r"""The Heston stochastic local volatility model (van der Stoep, Grzelak and Oosterlee 2014).

    .. math:: dS = \mu S\,dt + L(t, S) \sqrt{v}\,S\,dW_1, \qquad
        dv = \kappa (\theta - v)\,dt + \eta \sigma \sqrt{v}\,dW_2, \qquad dW_1\,dW_2 = \rho\,dt

    Gives ``(s, v)``. ``eta`` is the mixing fraction, and ``v0`` a variance that defaults to ``theta``.
    ``leverage`` is a number, an :class:`Expr`, a function of ``(t, s)``, or a table
    ``(spots, times, values)`` with values of shape ``(times, spots)``, which is bilinear inside and flat
    outside.

    ``scheme="qe"``, the default, is the step of :class:`Heston`, and ``"euler"`` is full truncation. Both
    take L at the start of each step, and keep the mean price at the forward.
    """

    _domain = (
        *Heston._domain,
        *probability("eta"),
        *rising("leverage_spots", "leverage_times"),
        *throughout(finite("leverage_values"), axes=2),
    )
    _result = HestonPaths

    def __init__(
        self,
        kappa: Value,
        theta: Value,
        sigma: Value,
        rho: Value,
        mu: Value,
        eta: Value,
        leverage: Coefficient | tuple[Value, Value, Value],
        n: int,
        s0: Value | None = 1.0,
        v0: Value | None = None,
        t: Value | None = 1.0,
        *,
        scheme: str | None = "qe",
        **common: Unpack[Common],
    ) -> None:
        parameters = {"kappa": kappa, "theta": theta, "sigma": sigma, "rho": rho, "mu": mu, "eta": eta}
        parameters |= {"s0": default(s0, 1.0), "v0": default(v0, theta), "t": default(t, 1.0)}
        options = self._scheme(scheme, "qe", "euler")
        if not isinstance(leverage, tuple | list):
            given = Coefficients("HestonSlv", leverage=leverage)
            super().__init__(n, parameters, options | {"spots": 0} | given.options, **common)
            self._adopt(given)
            return
        if len(leverage) != 3:
            raise ValueError(
                f"HestonSlv: leverage has {len(leverage)} parts. A table is (spots, times, values)."
            )
        table = dict(zip(("leverage_spots", "leverage_times", "leverage_values"), leverage, strict=True))
        spots, times = (
            vector_length("HestonSlv", {name: table[name]}, _MAX_KNOTS) for name in list(table)[:2]
        )
        shapes = {"leverage_spots": (spots,), "leverage_times": (times,), "leverage_values": (times, spots)}
        super().__init__(n, parameters | table, options | {"spots": spots, "leverage": ()}, shapes, **common)

    def _width(self, name: str) -> int | None:
        return 1 if name == "leverage_values" else super()._width(name)

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        return tuple(
            Port("curve", name, options[1]) for name in ("leverage_spots", "leverage_values") if options[1]
        )

    def _tables(self) -> Tables:
        if not self._options["spots"]:
            return {}
        curves = self._tabulate(_leverage_curves, (self.n,), "leverage_times", "leverage_values", "t")
        return {**curves, "leverage_spots": self._value("leverage_spots").to(self.dtype)}

    def _sample(self, inputs: Tables, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        if self._options["spots"]:
            values = inputs["leverage_values"].unflatten(-1, (self._options["spots"], self.n - 1))
            inputs = {
                **inputs,
                "leverage_spots": at_every_step(inputs["leverage_spots"], self.n),
                "leverage_values": values,
            }
        return super()._sample(inputs, draw, columns)

    @staticmethod
    def _declare(
        family: Family, scheme: str, spots: int, formula: Formula | str, *, kappa: Expr, **given: Any
    ) -> Outputs:
        h, log_growth = family.step_size(given["t"]), family.state(0.0)
        s = given["s0"] * log_growth.exp()
        if spots:
            leverage = _along_spots(given["leverage_spots"], given["leverage_values"], s)
        else:
            # A leverage with no bound at 0 can take the price there, and then it stays.
            leverage = (s == 0).where(0.0, expression_of(formula)(family.time(given["t"]), s))
        sigma = given["eta"] * given["sigma"]
        factor = HestonFactor(kappa, kappa * given["theta"], sigma, given["rho"], given["v0"], h, leverage)
        # Normals alone drive it, since they are all that a step in PyTorch can draw.
        drivers = Drivers(*correlated_pair(family, given["rho"]))
        step = factor.square_root(family, scheme, drivers=drivers)
        family.advance(log_growth, log_growth + (given["mu"] * h + step.log_return))
        return {"s": s, "v": step.variance}
