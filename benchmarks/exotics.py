"""Greeks of payoffs that jump, beside bumps: ``python -m benchmarks.exotics --device cpu|cuda``.

A spread per path is a standard error times the root of the number of paths. The time to reach a given error
is in proportion to the time of a call times the square of that spread.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Work, duration, race, table
from torch_tensor0.processes import Gbm, MultiGbm
from tutorials.exotics import MARKET, autocallable, basket

DTYPES = {"f32": torch.float32, "f64": torch.float64}
POWERS = {"cuda": 22, "cpu": 17}
# One call's errors come from 32 batches, so they are good to 13%. This many calls make that 3%.
KEYS = 16
GREEKS = [
    *(f"{greek} {asset}" for greek in ("delta", "vega") for asset in (1, 2, 3)),
    *(f"correlation {pair}" for pair in ("1, 2", "1, 3", "2, 3")),
]


def knock_out(prices: Tensor) -> Tensor:
    return math.exp(-0.02) * (prices[:, -1] - 100).relu() * (prices.amin(1) > 95)


def model_of(market: Tensor) -> MultiGbm:
    """The model of the nine values of ``MARKET``, which may have batch axes in front."""
    return basket(*market.split(3, -1))


def measured(greeks: Callable[..., tuple], m: int) -> tuple[Tensor, Tensor]:
    """The means of the derivatives over ``KEYS`` calls, and their spreads per path."""
    calls = [greeks(key=key)[1] for key in range(KEYS)]
    means, errors = (
        torch.stack([torch.cat([getattr(each, part).flatten() for each in call]) for call in calls]).double()
        for part in ("mean", "stderr")
    )
    return means.mean(0), (m * errors.square().mean(0)).sqrt()


def with_error(mean: Tensor, spread: Tensor, m: int) -> str:
    error = spread.item() / math.sqrt(m)
    digits = max(1 - math.floor(math.log10(error)), 0)
    return f"{mean:.{digits}f} +- {error:.{digits}f}"


def knock_out_calls(device: str, dtype: str, m: int) -> tuple[Work, Callable[..., tuple]]:
    """The price, and its Greeks, in the case of Broadie, Glasserman and Kou (1997)."""
    wrt = [torch.tensor(x, dtype=DTYPES[dtype], device=device, requires_grad=True) for x in (100.0, 0.3)]
    model = Gbm(0.1, wrt[1], 51, wrt[0], 0.2)
    assert model.device_fallback(knock_out) is None
    return torch.no_grad()(partial(model.expectation, knock_out, m)), partial(model.greeks, knock_out, m, wrt)


def knock_out_rows(device: str, dtype: str, m: int) -> Iterator[list[str]]:
    """The truths are from quadrature."""
    price, greeks = knock_out_calls(device, dtype, m)
    means, spreads = measured(greeks, m)
    times = race({"greeks": greeks, "price": price}, device)
    costs = [duration(times["greeks"]), duration(times["price"]), f"{times['greeks'] / times['price']:.2f}"]
    for name, truth, mean, spread in zip(("delta", "vega"), (0.797814, 6.28121), means, spreads, strict=True):
        yield [f"{name}, {dtype}", with_error(mean, spread, KEYS * m), str(truth), f"{spread:.3g}", *costs]


def bumped(market: Tensor, steps: Tensor) -> Tensor:
    """The markets of central differences, of shape (up or down, the value bumped, the values)."""
    return torch.stack([market + steps.diag(), market - steps.diag()])


def central_differences(market: Tensor, steps: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """The means of the difference quotients and their spreads, from each path's own. This is not timed."""
    model, chunk = model_of(bumped(market, steps)), m // 32
    quotients = []
    for key in range(32):
        up, down = autocallable(model.sample_par(chunk, key=key))
        quotients.append((up - down) / (2 * steps[:, None]))
    spreads, means = torch.std_mean(torch.cat(quotients, 1).double(), 1)
    return means, spreads


def ways_to_bump(markets: Tensor, m: int) -> dict[str, Work]:
    """Prices alone, in the kernel and on common noise, from models that are already built."""
    batch, singles = model_of(markets), [model_of(market) for market in markets.flatten(0, 1)]
    assert batch.device_fallback(autocallable) is None
    return {
        "18 prices in a batch": partial(batch.expectation, autocallable, m, key=1),
        "18 prices in turn": lambda: [model.expectation(autocallable, m, key=1) for model in singles],
    }


def market_on(device: str, dtype: str) -> Tensor:
    return torch.tensor(MARKET, dtype=DTYPES[dtype], device=device).flatten()


def autocallable_calls(device: str, dtype: str, m: int) -> tuple[Work, Callable[..., tuple]]:
    """The price, and its nine Greeks."""
    leaf = market_on(device, dtype).requires_grad_()
    model = model_of(leaf)
    assert model.device_fallback(autocallable) is None
    price = partial(model_of(leaf.detach()).expectation, autocallable, m)
    return price, partial(model.greeks, autocallable, m, [leaf])


def autocallable_tables(device: str, dtype: str, m: int) -> None:
    market = market_on(device, dtype)
    price, greeks = autocallable_calls(device, dtype, m)
    means, spreads = measured(greeks, m)

    bumps = ways_to_bump(bumped(market, market / 100), m)
    times = race({"The price": price, "`greeks`": greeks, **bumps}, device, rounds=3)
    rows = [
        [name, duration(seconds), f"{seconds / times['The price']:.1f}"] for name, seconds in times.items()
    ]
    table(f"The autocallable, {dtype}: times", ["Call", "Time", "Over the price's"], rows)

    cost = times["`greeks`"] / min(times[name] for name in bumps)
    points = torch.cat([market[:3] / 100, torch.full_like(market[3:], 0.01)])
    for title, steps in (
        ("1% of each value", market / 100),
        ("1% of a spot, and 0.01 of the others", points),
    ):
        their_means, their_spreads = central_differences(market, steps, m)
        gains = (their_spreads / spreads).square() / cost
        rows = [
            [
                name,
                with_error(means[i], spreads[i], KEYS * m),
                with_error(their_means[i], their_spreads[i], m),
                f"{spreads[i]:.3g}",
                f"{their_spreads[i]:.3g}",
                f"{gains[i]:.2f}",
            ]
            for i, name in enumerate(GREEKS)
        ]
        rows.append(["The worst", *["-"] * 4, f"{gains.min():.2f}"])
        header = ["Greek", "Ours", "Bumps", "Our spread", "Theirs", "Their time over ours, at equal errors"]
        table(f"The autocallable, {dtype}: beside bumps of {title}", header, rows)


def run(device: str, dtypes: Sequence[str] = (*DTYPES,), power: int | None = None) -> None:
    power = power or POWERS[device]
    header = ["Greek", "Ours", "Truth", "Spread per path", "Both Greeks", "The price", "Greeks over price"]
    rows = (row for dtype in dtypes for row in knock_out_rows(device, dtype, 2**power))
    table(f"The knock-out call on 50 dates, 2^{power} paths a call", header, rows)
    for dtype in dtypes:
        autocallable_tables(device, dtype, 2**power)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=[*DTYPES])
    parser.add_argument("--power", type=int, help="a call has 2^POWER paths")
    options = parser.parse_args()
    run(options.device, options.dtype, options.power)


if __name__ == "__main__":
    main()
