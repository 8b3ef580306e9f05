"""The particle method of Guyon and Henry-Labordere (2012), which fits a leverage table to a surface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.modelling.sources._dupire import NODES, nodes, place_among_nodes
from torch_tensor0.modelling.sources._local_tables import LocalTables
from torch_tensor0.processes._dupire import LocalVol
from torch_tensor0.processes._process import Process, definition_of, values_of

LeverageTable = tuple[Tensor, Tensor, Tensor]
# Where hardly any particle is near, the mean variance of all takes over. It weighs so many particles.
_PRIOR_PARTICLES = 1.0
# It bounds the leverage of a variance that stays at 0.
_LEAST_VARIANCE = 1e-8


def fitted_leverage(
    local: LocalVol, model_with: Callable[[LeverageTable], Process], particles: int, key: Tensor
) -> LeverageTable:
    """The table L, with a row for each step, for which L^2 E[v | S] is the local variance of ``local``.

    ``model_with`` builds the ``HestonSlv`` of a table, on the grid and with the forward of ``local``.
    """
    definition = definition_of(local)
    market = LocalTables(definition.options).market(values_of(local))
    grid, width = market.grid[0], market.width[0]
    forwards = market.forward(slice(None)).split(market.grid)[0][0]
    y = nodes(width)
    (volatilities,), (is_sound,) = market.volatilities(*next(market.groups()))
    steps = torch.arange(len(grid) - 1, device=grid.device)
    volatilities = volatilities[steps // definition.options["stride"]]
    # The table of LocalVol follows the forward, but that of HestonSlv has the same spots in each row.
    targets = _read(volatilities, place_among_nodes(y + (forwards[0] / forwards[:-1, None]).log(), width))
    spots = forwards[0] * y.exp()

    model = model_with((spots, grid[:1].detach(), torch.ones_like(y)[None]))
    levels, shares = _step_variance(model, grid.diff())
    variance, state = values_of(model).tensors["v0"].to(y), None
    rows: list[Tensor] = []
    for step, target in enumerate(targets):
        if step:
            model.leverage_values = rows[-1][None]
            # A state skips the steps before it only if it has just branched.
            draw: dict[str, Any] = {"key": key} if state is None else {"start": state.branch(1, key=key)}
            s, v = model.sample_par(particles, at=[step], **draw)
            state = model.sample_state(particles, at=step, **draw)
            variance = _conditional_mean(v[:, 0], (s[:, 0] / forwards[0]).log(), width)
        rows.append(target * (levels[step] + shares[step] * variance).clamp(min=_LEAST_VARIANCE).rsqrt())
    return spots, grid[:-1], torch.stack(rows).where(is_sound, torch.nan)


def _step_variance(model: Process, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The a and b of each step, if a + b v is the mean variance that it gives the price from v."""
    if definition_of(model).options["scheme"] != "qe":
        return torch.zeros_like(lengths), torch.ones_like(lengths)
    kappa, theta = (values_of(model).tensors[name].to(lengths) for name in ("kappa", "theta"))
    pulled = -(-kappa * lengths).expm1() / 2  # QE takes the mean of the variances at both ends.
    return theta * pulled, 1 - pulled


def _neighbours(place: Tensor) -> tuple[Tensor, Tensor]:
    """The node to the left of each ``place``, and its share of the way to the next."""
    left = place.detach().nan_to_num().floor().clamp(max=NODES - 2)
    return left.long(), place - left


def _read(table: Tensor, place: Tensor) -> Tensor:
    left, share = _neighbours(place)
    return table.gather(-1, left).lerp(table.gather(-1, left + 1), share)


def _conditional_mean(v: Tensor, log_prices: Tensor, width: Tensor) -> Tensor:
    """E[v | log price] at the nodes, by a Gaussian kernel that widens in the tails.

    Each particle is first shared between its two nodes, which keeps the result continuous in it.
    """
    left, share = _neighbours(place_among_nodes(log_prices, width.to(v)))
    weights = torch.stack([1 - share, share], -1)
    amounts = torch.cat([weights, weights * v[:, None]], -1).double()
    # Unlike index_add, this adds in a fixed order on a GPU too.
    sums = amounts.new_zeros(NODES - 1, 4).index_put((left,), amounts, accumulate=True)
    pad = torch.nn.functional.pad
    binned = pad(sums[:, 0::2], (0, 0, 0, 1)) + pad(sums[:, 1::2], (0, 0, 1, 0))

    y, (spread, centre) = nodes(width), torch.var_mean(log_prices.double())
    bandwidths = (spread + (y - centre).square() / 4 + _LEAST_VARIANCE) * len(v) ** -0.4
    count, total = ((-(y[:, None] - y).square() / (2 * bandwidths[:, None])).exp() @ binned).unbind(-1)
    return (total + _PRIOR_PARTICLES * binned[:, 1].sum() / len(v)) / (count + _PRIOR_PARTICLES)
