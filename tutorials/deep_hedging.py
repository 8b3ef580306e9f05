"""A network learns to hedge a call, with sampling and the loss compiled into one graph.

Without trading costs it should find the delta of Black and Scholes, which it is never shown.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from torch_tensor0 import finance
from torch_tensor0.processes import Gbm

SIGMA, DATES = 0.2, 20


def delta(spot: Tensor, left: Tensor) -> Tensor:
    return torch.func.grad(lambda x: finance.black_price(x, 1.0, left, SIGMA).sum())(spot)


def profit(paths: Tensor, holdings: Tensor) -> Tensor:
    """Of the hedge, less what the call pays."""
    return (holdings * paths.diff()).sum(-1) - (paths[:, -1] - 1).relu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--iterations", type=int, default=600)
    parser.add_argument("--backend", default="inductor", help="that of torch.compile")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "hedging.png")
    options = parser.parse_args()
    torch.manual_seed(0)
    market = Gbm(0.0, SIGMA, DATES + 1, seed=1, device=options.device)
    network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).to(
        options.device
    )
    left = 1 - market.times[:-1]

    def policy(spot: Tensor, left: Tensor) -> Tensor:
        return (
            network(torch.stack(torch.broadcast_tensors(spot.log() / SIGMA, left), -1)).squeeze(-1).sigmoid()
        )

    # The seeded stream moves on inside the graph, so every call has fresh paths.
    @torch.compile(fullgraph=True, backend=options.backend)
    def risk() -> Tensor:
        paths = market.sample_par(1024)
        return profit(paths, policy(paths[:, :-1], left)).std()

    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(options.iterations):
        optimiser.zero_grad()
        risk().backward()
        optimiser.step()

    figure, paths = Figure(figsize=(10, 4), layout="constrained"), market.sample_par(20_000)
    (holdings, outcomes), spots = figure.subplots(1, 2), torch.linspace(0.7, 1.4, 100, device=options.device)
    with torch.no_grad():
        for name, rule in (
            ("network", policy),
            ("Black-Scholes", delta),
            ("no hedge", lambda spot, _: 0 * spot),
        ):
            result = profit(paths, rule(paths[:, :-1], left)).cpu()
            print(f"{name:14} risk {result.std():.4f}")
            holdings.plot(spots.tolist(), rule(spots, left[DATES // 2]).tolist(), label=name)
            outcomes.hist(result.numpy(), bins=80, range=(-0.25, 0.02), histtype="step", log=True)
    holdings.set(xlabel="Spot", title="Holding at half time")
    holdings.legend()
    outcomes.set(xlabel="Profit before the premium", title="Outcomes")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
