"""Calibrates Heston to a surface of call prices by gradient descent through the paths.

The market is Heston's own Fourier formula at known parameters, so the fit can be checked. The key is fixed,
which makes the loss a smooth function of the parameters, and lets L-BFGS work.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from torch_tensor0.processes import Heston

TRUE = {"kappa": 1.5, "theta": 0.06, "sigma": 0.4, "rho": -0.6, "v0": 0.03}
START = {"kappa": 1.0, "theta": 0.03, "sigma": 0.2, "rho": -0.1, "v0": 0.06}
STRIKES = np.linspace(0.75, 1.25, 7)
# The grid is fine where maturities are short. Every eighth point is one of them.
TIMES = np.interp(np.arange(33), [0, 8, 16, 24, 32], [0, 0.25, 0.5, 1, 2])
MATURITIES = [8, 16, 24, 32]


def market(kappa: float, theta: float, sigma: float, rho: float, v0: float) -> np.ndarray:
    """(maturity, strike), by Lewis's integral of the characteristic function."""
    u, t = (np.arange(4000) + 0.5) / 20, TIMES[MATURITIES, None, None]
    b = kappa - rho * sigma * (0.5 + 1j * u)
    d = np.sqrt(b * b + sigma**2 * (u * u + 0.25))
    g, decay = (b - d) / (b + d), np.exp(-d * t)
    exponent = kappa * theta * ((b - d) * t - 2 * np.log((1 - g * decay) / (1 - g))) + v0 * (b - d) * (
        1 - decay
    ) / (1 - g * decay)
    waves = np.exp(exponent / sigma**2 - 1j * u * np.log(STRIKES)[:, None]).real / (u * u + 0.25)
    return 1 - np.sqrt(STRIKES) / np.pi * waves.sum(-1) / 20


def constrained(free: Tensor) -> dict[str, Tensor]:
    return {name: x.tanh() if name == "rho" else x.exp() for name, x in zip(START, free, strict=True)}


def surface(free: Tensor, paths: int) -> Tensor:
    heston, strikes = (
        Heston(**constrained(free), mu=0.0, n=len(TIMES), times=TIMES, sampler="sobol"),
        free.new_tensor(STRIKES),
    )
    # Below the spot a put has less variance, and parity gives the call.
    signs = torch.where(strikes < 1, -1.0, 1.0)
    options = heston.expectation(
        lambda q: (signs * (q.s[..., None] - strikes)).relu(), paths, at=MATURITIES, key=1
    )
    return options.mean + (1 - strikes).relu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--paths", type=int, default=2**15)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "heston.png")
    options = parser.parse_args()
    start = [np.arctanh(value) if name == "rho" else np.log(value) for name, value in START.items()]
    free, losses = torch.tensor(start, device=options.device, requires_grad=True), []
    target = free.new_tensor(market(**TRUE))
    optimiser = torch.optim.LBFGS([free], max_iter=options.iterations, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = (100 * (surface(free, options.paths) - target)).square().mean()
        value.backward()
        losses.append(100 * value.item() ** 0.5)
        return value.detach()

    optimiser.step(loss)
    for name, value in constrained(free.detach()).items():
        print(f"{name:6} fit {value:7.3f}   true {TRUE[name]:7.3f}")
    print(f"error {losses[-1]:.2f} basis points of the spot")

    figure = Figure(figsize=(10, 4), layout="constrained")
    prices, descent = figure.subplots(1, 2)
    fitted, intrinsic = surface(free.detach(), options.paths).cpu().numpy(), np.maximum(1 - STRIKES, 0)
    for row, point in enumerate(MATURITIES):
        prices.plot(STRIKES, fitted[row] - intrinsic, label=f"T = {TIMES[point]:g}")
        prices.plot(STRIKES, target[row].cpu().numpy() - intrinsic, "k.")
    prices.set(xlabel="Strike", title="Time value: the fit, and the market as dots")
    prices.legend()
    descent.semilogy(losses)
    descent.set(xlabel="Gradient", title="Error, in basis points")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
