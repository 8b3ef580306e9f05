"""A neural drift learns a double well from sample paths alone.

The network is traced into the kernel, and its weights are inputs of that.
The loss compares sorted values at each time, which is the Wasserstein distance of the marginals.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from torch_tensor0.processes import PerPath, Sde

POINTS, PATHS, NOISE = 21, 1024, 0.5


def double_well(t: Tensor, x: Tensor) -> Tensor:
    return 2 * x * (1 - x * x)


class Drift(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 1))

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return self.layers(2 * x.unsqueeze(-1)).squeeze(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "neural_sde.png")
    options = parser.parse_args()
    torch.manual_seed(0)
    starts = PerPath(torch.linspace(-1.6, 1.6, PATHS, device=options.device))
    data = Sde(double_well, NOISE, starts, POINTS).sample_par(PATHS)
    model = Sde(Drift().to(options.device), NOISE, starts, POINTS)
    assert model.device_ready(), model.device_fallback()
    optimiser, target = torch.optim.Adam(model.parameters(), 0.03), data.sort(0).values
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, options.iterations)
    for _ in range(options.iterations):
        optimiser.zero_grad()
        (model.sample_par(PATHS).sort(0).values - target).abs().mean().backward()
        optimiser.step()
        schedule.step()

    x, figure = (
        torch.linspace(-1.3, 1.3, 100, device=options.device),
        Figure(figsize=(10, 4), layout="constrained"),
    )
    learnt, true = model.drift(0, x).detach(), double_well(x, x)
    print(f"drift error {(learnt - true).square().mean().sqrt():.3f}, of {true.square().mean().sqrt():.3f}")
    drifts, ends = figure.subplots(1, 2)
    for name, drift, paths in (("data", true, data), ("model", learnt, model.sample_par(PATHS))):
        drifts.plot(x.tolist(), drift.tolist(), label=name)
        ends.hist(paths[:, -1].tolist(), bins=32, range=(-1.6, 1.6), histtype="step", linewidth=1.5)
    drifts.set(xlabel="x", title="Drift")
    drifts.legend()
    ends.set(xlabel="x", ylabel="Paths", title="Where the paths end, from an even start")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
