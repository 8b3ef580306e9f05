"""The public class of volatility surfaces. It lives below the models, which take it apart."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._domain import positive
from torch_tensor0.modelling._curve_reading import call_on_times
from torch_tensor0.modelling._holder import copied
from torch_tensor0.modelling._market_data import MarketData, as_quoted
from torch_tensor0.modelling._parameters import (
    Value,
    check_domain,
    device_of,
    dtype_of,
    tensors_in,
)
from torch_tensor0.modelling.sources._dupire import refuse_quoted_arbitrage
from torch_tensor0.modelling.sources._forwards import Forward
from torch_tensor0.modelling.sources._smiles import (
    QUOTE_PARTS,
    QuotedSmiles,
    quote_conditions,
    quote_shapes,
    quoted_smiles,
)

_OWNER = "VolSurface"
ForwardPrice: TypeAlias = float | Tensor | Callable[[Tensor], Any]


class VolSurface(MarketData):
    """Black volatilities on a grid of expiries and strikes, and a smooth surface through them.

    The total variance of each expiry is a cubic spline in the log strike. Beyond the strikes, a wing that
    rises goes on straight and one that falls levels off. Between expiries, it is linear in time at a fixed
    ratio of strike to forward. Before the first and after the last, the volatility at that ratio is constant.

    Whether quotes have arbitrage depends on the forward. So :meth:`check` tells, and so does a model that is
    built on them. A surface is an ``nn.Module``, and reads the tensors that it was given at each call.

    Args:
        strikes: Rising strikes: one row for all expiries, or a row for each.
        times: Rising expiries, above 0.
        volatilities: A row for each expiry and a column for each strike. Any axes before those are a batch.

    Example:
        >>> from torch_tensor0.finance import VolSurface
        >>> surface = VolSurface([80, 100, 120], [0.5, 1.0], [[0.26, 0.2, 0.18], [0.25, 0.21, 0.19]])
        >>> surface.volatility([80, 90, 100], 1.0)
        tensor([0.2500, 0.2278, 0.2100])
    """

    strikes: Tensor
    times: Tensor
    volatilities: Tensor

    def __init__(self, strikes: Value, times: Value, volatilities: Value) -> None:
        parts = dict(zip(QUOTE_PARTS, (strikes, times, volatilities), strict=True))
        quote_shapes(_OWNER, strikes, times, volatilities)
        tensors = {name: as_quoted(_OWNER, name, part) for name, part in parts.items()}
        check_domain(_OWNER, quote_conditions(*QUOTE_PARTS), tensors)
        given = tensors_in(list(parts.values()))
        like = torch.empty(0, dtype=dtype_of(tensors_in(volatilities)), device=device_of(given))
        self._hold(parts, like)

    def volatility(self, strike: Value, t: Value, forward: ForwardPrice = 1.0) -> Tensor:
        """The Black volatility at each strike and time, which broadcast. The axes of any batch come first.

        ``forward`` is a function that gives the forward price at a tensor of times. It matters only away from
        the quoted expiries, and by default it is constant.
        """
        given = tensors_in([strike, t])
        device = device_of([*given, self._like])
        points = {"strike": as_quoted(_OWNER, "strike", strike), "t": as_quoted(_OWNER, "t", t)}
        check_domain(_OWNER, positive(*points), points)
        strikes, times = torch.broadcast_tensors(*[x.to(device, torch.float64) for x in points.values()])
        own, smiles = self._smiles(forward, device)
        y = (strikes.flatten() / own.split(times.flatten())[0]).log()
        variances = (smiles.weights(times.flatten()).mT * smiles.at_expiries(y)[0]).sum(-2)
        found = (variances / times.flatten()).sqrt().reshape((*variances.shape[:-1], *times.shape))
        return found.to(dtype_of([*given, self._like]))

    def check(self, forward: ForwardPrice) -> None:
        """Raise a ``ValueError`` that names the strike and the time of any calendar or butterfly arbitrage.

        ``forward`` is the forward price: a number, or a function of a tensor of times. The check covers the
        quoted strikes, within five standard deviations of it.
        """
        with torch.no_grad():
            own, smiles = self._smiles(forward, self._like.device)
            refuse_quoted_arbitrage(f"This {_OWNER}", own, smiles, self.strikes.to(smiles.times))

    def forward(self, *arguments: Any) -> NoReturn:
        """Refuse to be called, so that a surface never passes for a function of time or of price."""
        raise TypeError(
            f"A {_OWNER} is no function. Read it with volatility(strike, t), or pass it to LocalVol or to "
            "HestonSlv.from_surface."
        )

    def _smiles(self, forward: ForwardPrice, device: torch.device) -> tuple[Forward, QuotedSmiles]:
        def prices(t: Tensor) -> Tensor:
            found = (
                call_on_times("forward", forward, t)
                if callable(forward)
                else as_quoted(_OWNER, "forward", forward)
            )
            check_domain(_OWNER, positive("forward"), {"forward": found})
            return found.to(t).expand(t.shape)

        strikes, times, volatilities = (getattr(self, name).to(device, torch.float64) for name in QUOTE_PARTS)
        own = Forward(times.new_ones(1), prices)
        return own, quoted_smiles(own, strikes, times, volatilities)

    def extra_repr(self) -> str:
        """The shape of the volatilities, as ``repr`` shows it."""
        return f"volatilities=<{'x'.join(map(str, self.volatilities.shape))}>"


def quotes_of(surface: VolSurface) -> dict[str, Any]:
    """The strikes, times and volatilities, as arguments that follow the same tensors."""
    return {name: copied(surface, name) for name in QUOTE_PARTS}


# Pickles name the public module, so that this one may move.
VolSurface.__module__ = "torch_tensor0.finance"
torch.serialization.add_safe_globals([VolSurface])
