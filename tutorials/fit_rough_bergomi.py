"""Fits the roughness H and the volatility of volatility of rough Bergomi to smiles, by gradient descent.

The target is the model's own smiles at known parameters, on other noise. One maturity says little about H,
which shows in how the skew fades with time, so there are three.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torch_tensor0 import finance
from torch_tensor0.processes import RoughBergomi

TRUE_HURST, TRUE_NU, RHO, VOLATILITY = 0.1, 1.9, -0.9, 0.235
HORIZON, STEPS, MATURITY_POINTS = 1.0, 96, [8, 24, 96]
DEVIATIONS = [-1.5, -1.0, -0.5, 0.0, 0.5, 1.0]  # Where the strikes lie, in standard deviations.


def smiles(hurst: Tensor | float, nu: Tensor | float, m: int, key: int, device: str) -> Tensor:
    """Implied volatilities, with a row for each maturity."""
    process = RoughBergomi(hurst, nu, 0.0, RHO, STEPS + 1, VOLATILITY, 1.0, HORIZON, device=device)
    t = process.times[MATURITY_POINTS, None].detach()
    strikes = (VOLATILITY * t.sqrt() * torch.tensor(DEVIATIONS, device=device)).exp()
    s = process.sample_par(m, at=MATURITY_POINTS, key=key).s.unsqueeze(-1)
    # Below the spot a put has less variance, and parity gives the call.
    time_values = torch.where(strikes < 1, strikes - s, s - strikes).relu().mean(0)
    return finance.implied_volatility(time_values + (1 - strikes).relu(), 1.0, strikes, t)


def fit(target: Tensor, m: int, iterations: int, device: str) -> Tensor:
    """The parameters after each iteration. Each takes fresh noise, so this is stochastic gradient descent."""
    # Unconstrained coordinates keep H within (0, 1/2) and nu above 0.
    free = torch.tensor([0.8, 0.0], device=device, requires_grad=True)
    optimiser = torch.optim.Adam([free], lr=0.15, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
    history = []
    for iteration in range(iterations):
        hurst, nu = free[0].sigmoid() / 2, free[1].exp()
        loss = (100 * (smiles(hurst, nu, m, iteration + 1, device) - target)).square().mean()
        history.append(torch.stack([hurst, nu, loss.sqrt()]).detach())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return torch.stack(history).cpu()


def plot(target: Tensor, first: Tensor, last: Tensor, history: Tensor, file: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    upper, lower = figure.subplots(2, 3)
    for row, axes in enumerate(upper):
        axes.plot(DEVIATIONS, 100 * first[row].cpu(), ":", color="grey", label="start")
        axes.plot(DEVIATIONS, 100 * last[row].cpu(), label="fit")
        axes.plot(DEVIATIONS, 100 * target[row].cpu(), "o", color="black", markersize=4, label="target")
        months = 12 * HORIZON * MATURITY_POINTS[row] / STEPS
        axes.set(title=f"{months:.0f}-month smile", xlabel="Log strike, in deviations")
    upper[0].set(ylabel="Implied volatility, %")
    upper[0].legend()
    for axes, values, title in zip(lower, history.T, ("H", "nu", "Error, in volatility points"), strict=True):
        axes.plot(values)
        axes.set(title=title, xlabel="Iteration")
    for axes, truth in ((lower[0], TRUE_HURST), (lower[1], TRUE_NU)):
        axes.axhline(truth, linestyle="--", color="black", linewidth=0.8)
    lower[2].set(yscale="log")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda")
    )
    parser.add_argument("--paths", type=int, default=2**16, help="for each iteration")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "rough_bergomi.png")
    options = parser.parse_args()
    target = smiles(TRUE_HURST, TRUE_NU, 16 * options.paths, 0, options.device)
    history = fit(target, options.paths, options.iterations, options.device)
    for name, (hurst, nu, error) in (("start", history[0]), ("fit", history[-1])):
        print(f"{name:6}H {hurst:.3f}  nu {nu:.3f}  error {error:.2f} points")
    print(f"{'true':6}H {TRUE_HURST:.3f}  nu {TRUE_NU:.3f}")
    first, last = (
        smiles(*history[row, :2].tolist(), 16 * options.paths, -1, options.device) for row in (0, -1)
    )
    plot(target, first, last, history, options.plot)
    print(f"Saved the plots to {options.plot}")


if __name__ == "__main__":
    main()
