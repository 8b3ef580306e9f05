"""From quotes to the vega of an autocallable in every one of them.

The note is that of ``exotics.py``. Here its three assets have local volatility, and one call of ``greeks``
differentiates the price through the barriers, Dupire's formula and the splines, back to the quotes.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torch_tensor0.finance import VolSurface
from torch_tensor0.processes import LocalVol

try:
    from tutorials.exotics import DATES, RATE, autocallable
except ImportError:  # It runs as a script, beside that file.
    from exotics import DATES, RATE, autocallable  # type: ignore[no-redef, import-not-found]

STRIKES, EXPIRIES = [40.0, 60.0, 80.0, 100.0, 120.0, 150.0], [0.25, 0.5, 1.0, 2.0, 3.0]
# Black volatilities in percent. The other two assets are 3 and 6 points higher.
QUOTES = [
    [43.5, 34.4, 26.3, 19.3, 16.1, 17.0],
    [39.0, 31.5, 25.2, 19.9, 16.8, 16.4],
    [35.0, 29.0, 24.2, 20.4, 17.8, 16.4],
    [31.6, 27.0, 23.6, 21.0, 19.0, 17.2],
    [30.0, 26.2, 23.4, 21.3, 19.7, 18.0],
]
YIELDS = [0.01, 0.02, 0.0]
CORRELATIONS = [[1.0, 0.5, 0.4], [0.5, 1.0, 0.6], [0.4, 0.6, 1.0]]
STEPS_A_QUARTER = 13


def market_quotes(device: str) -> Tensor:
    """Volatilities of shape (assets, expiries, strikes)."""
    return torch.stack([torch.tensor(QUOTES, device=device) + shift for shift in (0, 3, 6)]) / 100


def basket(quotes: Tensor) -> LocalVol:
    surfaces = [VolSurface(STRIKES, EXPIRIES, own) for own in quotes]
    n = len(DATES) * STEPS_A_QUARTER + 1
    return LocalVol(surfaces, s0=100.0, r=RATE, q=YIELDS, rho=CORRELATIONS, n=n, t=DATES[-1])


def plot(vegas: Tensor, errors: Tensor) -> Figure:
    figure, most = Figure(figsize=(12, 4), layout="constrained"), vegas.abs().max().item()
    for asset, ax in enumerate(figure.subplots(1, 3)):
        image = ax.imshow(vegas[asset], cmap="RdBu", vmin=-1.5 * most, vmax=1.5 * most, aspect="auto")
        for row, column in (vegas[asset].abs() > 3 * errors[asset] + 0.0005).nonzero().tolist():
            ax.text(column, row, f"{vegas[asset, row, column]:.3f}", ha="center", va="center", fontsize=9)
        ax.set_xticks(range(len(STRIKES)), [f"{strike:g}" for strike in STRIKES])
        ax.set_yticks(range(len(EXPIRIES)), [f"{expiry:g}" for expiry in EXPIRIES])
        ax.set(title=f"Asset {asset + 1}", xlabel="Strike", ylabel="Expiry")
    figure.colorbar(image, ax=figure.axes)
    figure.suptitle("What the note gains if one quote rises by a point of volatility")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--paths", type=int, default=2**19)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "bucketed_vega.png")
    options = parser.parse_args()

    quotes = market_quotes(options.device).requires_grad_()
    shift = torch.zeros((), device=options.device, requires_grad=True)
    dates = {"at_times": [0.0, *DATES], "key": 1}
    price, (buckets, total) = basket(quotes + shift).greeks(
        autocallable, options.paths, [quotes, shift], **dates
    )
    print(f"price             {price.mean:8.3f} +- {price.stderr:.3f}")
    print(f"vega of all       {total.mean / 100:8.3f} +- {total.stderr / 100:.3f}")
    up, down = (
        basket(quotes.detach() + bump).expectation(autocallable, options.paths, **dates).mean
        for bump in (0.01, -0.01)
    )
    print(f"by a point's bump {(up - down) / 2:8.3f}")

    options.plot.parent.mkdir(parents=True, exist_ok=True)
    plot(buckets.mean.cpu() / 100, buckets.stderr.cpu() / 100).savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
