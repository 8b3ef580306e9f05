"""Prices a worst-of autocallable on three assets, and takes its Greeks across its barriers.

The payoff is written as its term sheet reads, with plain comparisons. ``greeks`` differentiates the price,
jumps included, so there is nothing to smooth and no bump to choose.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torch_tensor0.processes import MultiGbm

RATE, COUPON = 0.03, 2.5
CALL_LEVEL, COUPON_LEVEL, KNOCK_IN_LEVEL = 100.0, 80.0, 60.0
DATES = [quarter / 4 for quarter in range(1, 13)]
# Spots, volatilities, and the correlations of assets 1 and 2, 1 and 3, and 2 and 3.
MARKET = [100.0, 100.0, 100.0], [0.2, 0.25, 0.3], [0.5, 0.4, 0.6]


def autocallable(prices: Tensor, dates: Sequence[float] = DATES) -> Tensor:
    """The discounted payments of a note of 100, from prices of shape (paths, assets, today and the dates).

    On each date the worst asset decides. From the coupon level up, the note pays its coupon and any that it
    missed. From the call level up, it also repays 100 and ends. If it is never called, it repays 100 on the
    last date, or only the worst price if that was below the knock-in level on any date.
    """
    worst = prices[..., 1:].amin(-2)
    value, owed, alive = 0.0, 0.0, 1.0
    for index, date in enumerate(dates):
        level, discount = worst[..., index], math.exp(-RATE * date)
        owed = owed + COUPON
        pays, called = level >= COUPON_LEVEL, level >= CALL_LEVEL
        value = value + alive * discount * (owed * pays + 100 * called)
        owed = torch.where(pays, 0.0, owed)
        alive = alive * ~called
    knocked_in = worst.amin(-1) < KNOCK_IN_LEVEL
    return value + alive * discount * torch.where(knocked_in, level, 100.0)


def correlation_matrix(correlations: Tensor) -> Tensor:
    a, b, c = correlations.unbind(-1)
    one = torch.ones_like(a)
    return torch.stack([one, a, b, a, one, c, b, c, one], -1).unflatten(-1, (3, 3))


def basket(
    spots: Tensor, volatilities: Tensor, correlations: Tensor, dates: Sequence[float] = DATES
) -> MultiGbm:
    rho = correlation_matrix(correlations)
    return MultiGbm(RATE, volatilities, rho, len(dates) + 1, spots, times=[0.0, *dates])


def print_greeks(device: str, paths: int) -> None:
    market = [torch.tensor(values, device=device, requires_grad=True) for values in MARKET]
    price, greeks = basket(*market).greeks(autocallable, paths, market, key=1)
    print(f"price        {price.mean:8.3f} +- {price.stderr:.3f}")
    for name, (means, errors) in zip(("deltas", "vegas", "correlations"), greeks, strict=True):
        print(
            f"{name:12}", *(f"{mean:8.3f} +- {error:.3f}" for mean, error in zip(means, errors, strict=True))
        )


def plot_ladder(device: str, paths: int, spots: int) -> Figure:
    """The Greeks in the third asset, with the others at 115, two weeks before the last date but one."""
    dates = [2 / 52, 2 / 52 + 0.25]
    payoff = partial(autocallable, dates=dates)
    _, volatilities, correlations = (torch.tensor(values, device=device) for values in MARKET)
    ladder = torch.linspace(45, 115, spots, device=device)

    def moved(shift: Tensor) -> MultiGbm:
        """A batch of models, one for each spot of the ladder."""
        third = ladder + shift
        others = torch.full_like(third, 115.0)
        return basket(torch.stack([others, others, third], -1), volatilities, correlations, dates)

    shift = torch.zeros((), device=device, requires_grad=True)
    _, (delta,), ((gamma,),) = moved(shift).greeks(payoff, paths, [shift], jacobian=True, order=2, key=1)

    bump = ladder / 100
    down, middle, up = (moved(side * bump).expectation(payoff, paths, key=1).mean for side in (-1, 0, 1))
    by_bumps = (up - down) / (2 * bump), (up - 2 * middle + down) / bump**2

    figure, x = Figure(figsize=(11, 4), layout="constrained"), ladder.cpu()
    for ax, name, greek, bumped in zip(
        figure.subplots(1, 2), ("Delta", "Gamma"), (delta, gamma), by_bumps, strict=True
    ):
        mean, error = greek.mean.cpu(), greek.stderr.cpu()
        ax.plot(x, mean, label="greeks")
        ax.fill_between(x, mean - 2 * error, mean + 2 * error, alpha=0.3, label="two standard errors")
        ax.plot(x, bumped.cpu(), ".", color="C1", label="bumps of 1% on the same paths")
        for label, level in (("knock-in", KNOCK_IN_LEVEL), ("coupon", COUPON_LEVEL), ("call", CALL_LEVEL)):
            ax.axvline(level, color="grey", linestyle=":")
            ax.text(level, 1.01, label, ha="center", transform=ax.get_xaxis_transform())
        ax.set(xlabel="Spot of the third asset", ylabel=name)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle("The autocallable, two weeks before its last date but one")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--paths", type=int, default=2**18, help="each point of a curve takes a 16th of them")
    parser.add_argument("--spots", type=int, default=57, help="the points of each curve")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "exotics.png")
    options = parser.parse_args()
    print_greeks(options.device, options.paths)
    figure = plot_ladder(options.device, options.paths // 16, options.spots)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
