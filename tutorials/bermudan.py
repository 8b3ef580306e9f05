"""Prices a Bermudan call on the better of two assets, with its deltas and an upper bound.

The contract is that of Andersen and Broadie (2004): a strike of 100, and nine dates over three years.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torch_tensor0 import finance
from torch_tensor0.processes import MultiGbm

RATE, DIVIDEND, VOLATILITY, STRIKE, YEARS = 0.05, 0.1, 0.2, 100.0, 3.0
PUBLISHED = {90.0: 8.075, 100.0: 13.902, 110.0: 21.345}
TERMS = {"at": range(1, 10), "discount": RATE, "key": 1}


def assets(spots: Tensor) -> MultiGbm:
    independent = torch.eye(2, device=spots.device)
    return MultiGbm(RATE - DIVIDEND, VOLATILITY, independent, 10, spots, t=YEARS, sampler="antithetic")


def best_of(prices: Tensor) -> Tensor:
    """What exercise pays on each date, from prices of shape (paths, assets, dates)."""
    return prices.amax(1) - STRIKE


def european(prices: Tensor) -> Tensor:
    return math.exp(-RATE * YEARS) * best_of(prices)[:, -1].relu()


def print_bounds(device: str, paths: int) -> None:
    for spot, published in PUBLISHED.items():
        process = assets(torch.full((2,), spot, device=device))
        lower, _, gap = finance.bermudan_bounds(process, best_of, paths, outer=paths // 1024 * 2, **TERMS)
        print(
            f"spots {spot:3.0f}  lower {lower.mean:6.3f} +- {lower.stderr:.3f}  published {published:6.3f}  "
            f"gap to the upper bound {gap.mean:.3f} +- {gap.stderr:.3f}"
        )


def plot_ladder(device: str, paths: int, count: int) -> Figure:
    """The price and the deltas as the first asset moves, with the second at 100."""
    ladder = torch.linspace(70, 150, count).tolist()
    prices, europeans, deltas = [], [], []
    for first in ladder:
        spots = torch.tensor([first, 100.0], device=device, requires_grad=True)
        price, (delta,) = finance.bermudan(assets(spots), best_of, paths, wrt=[spots], **TERMS)
        prices.append(price.mean.item())
        deltas.append(delta.mean.tolist())
        europeans.append(assets(spots).expectation(european, paths, key=1).mean.item())

    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(ladder, prices, label="Bermudan")
    left.plot(ladder, europeans, label="European")
    left.plot(ladder, [max(first - STRIKE, 0) for first in ladder], ":", color="grey", label="payoff today")
    right.plot(ladder, deltas, label=["in the first asset", "in the second"])
    for ax, name in ((left, "Price"), (right, "Delta")):
        ax.set(xlabel="Spot of the first asset", ylabel=name)
        ax.legend()
    figure.suptitle("A call on the better of two assets, with the second at 100")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument(
        "--paths", type=int, default=2**17, help="each point of a curve takes a quarter of them"
    )
    parser.add_argument("--spots", type=int, default=17, help="the points of each curve")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "bermudan.png")
    options = parser.parse_args()
    print_bounds(options.device, options.paths)
    figure = plot_ladder(options.device, options.paths // 8 * 2, options.spots)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
