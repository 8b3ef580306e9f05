"""Asian, lookback and barrier calls under Heston, with Greeks and error bars.

The kernel keeps each path's statistics as it goes, so only the last point of a path is ever stored.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from torch_tensor0 import Expr, plot
from torch_tensor0.processes import Accumulator, Heston, RunningMax, RunningMean

RATE, STRIKE, BARRIER = 0.03, 100.0, 130.0
DISCOUNT = torch.e**-RATE


def survive(chance: Expr, before: Any, after: Any) -> Expr:
    """The chance of not having touched the barrier, between the grid points too.

    Unlike a test it is smooth.
    """
    gaps = [(point.barrier / point.s).ln().max(0) for point in (before, after)]
    return chance * -(-2 * gaps[0] * gaps[1] / (before.v.max(1e-12) * (after.t - before.t))).expm1()


PAYOFFS = {
    "European": lambda paths: (paths.s - STRIKE).relu(),
    "Asian": lambda paths: (paths.average - STRIKE).relu(),
    "lookback": lambda paths: (paths.high - STRIKE).relu(),
    "up-and-out": lambda paths: paths.alive * (paths.s - STRIKE).relu(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--paths", type=int, default=2**18)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "exotics.png")
    options = parser.parse_args()
    s0, v0 = (torch.tensor(value, device=options.device, requires_grad=True) for value in (100.0, 0.04))
    statistics = {
        "average": RunningMean("s"),
        "high": RunningMax("s"),
        "alive": Accumulator(survive, 1.0, params={"barrier": BARRIER}),
    }
    heston = Heston(
        2.0,
        0.04,
        0.3,
        -0.7,
        RATE,
        65,
        s0,
        v0,
        scheme="euler",
        statistics=statistics,
        sampler="antithetic",
        seed=1,
    )

    figure = Figure(figsize=(10, 4), layout="constrained")
    fan, bars = figure.subplots(1, 2)
    for name, payoff in PAYOFFS.items():
        price, (delta, vega) = heston.greeks(
            lambda paths, payoff=payoff: DISCOUNT * payoff(paths)[:, 0], options.paths, [s0, v0], at=[-1]
        )
        shown = [
            f"{label} {mean:.3f} +- {error:.3f}"
            for label, (mean, error) in (("price", price), ("delta", delta), ("slope in v0", vega))
        ]
        print(f"{name:11}", *shown, sep="   ")
        bars.bar(name, delta.mean.item(), yerr=2 * delta.stderr.item(), color="C0")
    paths = heston.sample_par(4000)
    plot(paths.s, heston.times, ax=fan, label="price")
    plot(paths.average, heston.times, ax=fan, lines=0, label="its average so far")
    fan.axhline(BARRIER, color="black", linestyle="--", label="barrier")
    fan.set(xlabel="Time", title="Medians, with 50% and 90% of the paths")
    fan.legend(loc="lower left")
    bars.set(title="Delta, with two standard errors")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
