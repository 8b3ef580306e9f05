"""A latent SDE learns a noisy oscillator from sequences of its position alone.

The model has a prior drift h, and a posterior drift f that also reads a context: what an encoder has seen of
the rest of each sequence. Both share the diffusion g. Training maximises the evidence lower bound: the
likelihood of the data under the posterior's paths, less their divergence from the prior's. ``sdeint`` gives
both the paths and that divergence. Afterwards the prior alone generates new sequences.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from torch_tensor0 import plot, sdeint, sdeint_fallback
from torch_tensor0.processes import Sde

POINTS, PATHS, LATENT, CONTEXT, HIDDEN = 21, 128, 2, 4, 32
HORIZON, DT, ERROR = 2.0, 0.05, 0.1


def observations(device: str) -> Tensor:
    """Positions with an error of measurement, of shape (POINTS, PATHS, 1)."""
    oscillator = Sde(
        lambda t, x: [3 * x[1], -3 * x[0] - x[1]], [0.0, 0.5], [1.0, 0.0], 201, HORIZON, device=device
    )
    positions = oscillator.sample_par(PATHS, at=range(0, 201, 10))[..., :1].transpose(0, 1)
    return positions + ERROR * torch.randn_like(positions)


def network(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, LATENT))


class LatentSde(nn.Module):
    """The first component of the state is the position. The model has to find a use for the second."""

    noise_type, sde_type = "diagonal", "ito"
    times: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.GRU(1, CONTEXT)
        self.prior, self.correction = network(LATENT), network(LATENT + CONTEXT)
        self.start = nn.Parameter(torch.zeros(LATENT))
        self.log_sigma = nn.Parameter(torch.full((LATENT,), -1.0))
        self.register_buffer("times", torch.linspace(0, HORIZON, POINTS))

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        following = torch.searchsorted(self.times, t, right=True).clamp(max=POINTS - 1)
        return self.h(t, y) + self.correction(torch.cat([y, self.context[following]], 1))

    def h(self, t: Tensor, y: Tensor) -> Tensor:
        return 3 * self.prior(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.log_sigma.exp().expand_as(y)

    def starts(self) -> Tensor:
        return self.start.expand(PATHS, LATENT)

    def loss(self, data: Tensor) -> Tensor:
        """The negative evidence lower bound of a sequence, up to a constant."""
        self.context = self.encoder(data.flip(0))[0].flip(0)  # A row for each time and path.
        ys, divergence = sdeint(self, self.starts(), self.times, dt=DT, logqp=True)
        misfit = ((ys[..., :1] - data) / ERROR).square() / 2
        return (misfit.sum() + divergence.sum()) / PATHS

    @torch.no_grad()
    def generate(self) -> Tensor:
        positions = sdeint(self, self.starts(), self.times, dt=DT, names={"drift": "h"})[..., :1]
        return positions + ERROR * torch.randn_like(positions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "latent_sde.png")
    options = parser.parse_args()
    torch.manual_seed(0)
    data, model = observations(options.device), LatentSde().to(options.device)
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, options.iterations)
    for _ in range(options.iterations):
        optimiser.zero_grad()
        model.loss(data).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimiser.step()
        schedule.step()
    print(sdeint_fallback(model, model.starts(), model.times, dt=DT, logqp=True) or "It ran in one kernel.")

    generated = model.generate()
    error, size = (generated - data).mean(1).square().mean().sqrt(), data.mean(1).square().mean().sqrt()
    print(f"error {error:.3f} in a mean of {size:.3f}")
    print(f"spread {generated.std(1).mean():.3f} for the prior, spread {data.std(1).mean():.3f} for the data")
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = zip(figure.subplots(1, 2, sharey=True), ("Data", "The prior"), (data, generated), strict=True)
    for axes, title, sequences in panels:
        plot(sequences[..., 0].T, model.times, ax=axes)
        axes.set(xlabel="Time", title=title)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
