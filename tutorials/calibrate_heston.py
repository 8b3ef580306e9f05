"""Calibrates Heston to a surface of call prices by Gauss-Newton steps, and gives the errors of the fit.

One call of ``greeks`` gives all 28 prices and their Jacobian in the five parameters. The market is
``finance.vanilla`` at known parameters, so the fit can be checked. The standard errors say how far other
paths would move the fit. They leave out the bias of the time grid.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from torch_tensor0 import finance
from torch_tensor0.processes import Heston

# The Feller condition needs sigma^2 <= 2 kappa theta, which is 0.18. Fits to real markets seldom meet it.
TRUE = {"kappa": 1.5, "theta": 0.06, "sigma": 0.9, "rho": -0.7, "v0": 0.03}
START = {"kappa": 1.0, "theta": 0.03, "sigma": 0.2, "rho": -0.1, "v0": 0.06}
STRIKES = np.linspace(0.75, 1.25, 7)
# The grid is fine where maturities are short. Every eighth point is one of them.
TIMES = np.interp(np.arange(33), [0, 8, 16, 24, 32], [0, 0.25, 0.5, 1, 2])
MATURITIES = [8, 16, 24, 32]


def heston(parameters: Tensor) -> Heston:
    named = dict(zip(START, parameters, strict=True))
    return Heston(**named, mu=0.0, n=len(TIMES), times=TIMES, sampler="sobol")


def calls(paths: Any) -> Tensor:
    """(path, option). Below the spot a put has less variance, and parity gives the call."""
    s, strikes = paths.s[..., None], paths.s.new_tensor(STRIKES)
    return torch.where(strikes < 1, (strikes - s).relu() + 1 - strikes, (s - strikes).relu()).flatten(1)


class Step(NamedTuple):
    """The prices at some parameters, the Gauss-Newton change of those, and its standard errors."""

    prices: Tensor
    change: Tensor
    stderr: Tensor


def gauss_newton(parameters: Tensor, target: Tensor, paths: int, key: int) -> Step:
    parameters = parameters.detach().requires_grad_()
    model, options = heston(parameters), {"at": MATURITIES, "key": key}
    prices, (jacobian,) = model.greeks(calls, paths, [parameters], jacobian=True, **options)
    inverse = torch.linalg.pinv(jacobian.mean)
    # The prices share their paths, so their errors do not add in squares. But each row of the inverse is a
    # portfolio of the options, and the error of its price is the error of one parameter.
    with torch.no_grad():
        portfolios = model.expectation(lambda q: calls(q) @ inverse.T, paths, **options)
    return Step(prices.mean, inverse @ (target - prices.mean), portfolios.stderr)


def shortened(change: Tensor, parameters: Tensor) -> Tensor:
    """``change``, scaled so that no parameter moves by over half its distance from the edge of its domain."""
    room = torch.stack(
        [1 - x.abs() if name == "rho" else x for name, x in zip(START, parameters, strict=True)]
    )
    return change / (2 * change.abs() / room).max().clamp(min=1)


def calibrate(target: Tensor, paths: int, key: int, iterations: int) -> tuple[Tensor, list[Step]]:
    """The fitted parameters, and the steps to them. It stops once a step is no more than noise."""
    parameters, steps = target.new_tensor(list(START.values())), []
    for _ in range(iterations):
        steps.append(step := gauss_newton(parameters, target, paths, key))
        parameters = parameters + shortened(step.change, parameters)
        if (step.change.abs() < 2 * step.stderr).all():
            return parameters, steps
    raise RuntimeError(f"The fit has not settled after {iterations} steps.")


def plot(fitted: Tensor, target: Tensor, errors: list[float], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    prices, descent = figure.subplots(1, 2)
    intrinsic = np.maximum(1 - STRIKES, 0)
    ours, theirs = (x.view(len(MATURITIES), -1).cpu().numpy() - intrinsic for x in (fitted, target))
    for row, point in enumerate(MATURITIES):
        prices.plot(STRIKES, ours[row], label=f"T = {TIMES[point]:g}")
        prices.plot(STRIKES, theirs[row], "k.")
    prices.set(xlabel="Strike", title="Time value: the fit, and the market as dots")
    prices.legend()
    descent.semilogy(errors, "o-")
    descent.set(xlabel="Step", title="Error, in basis points")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--paths", type=int, default=2**16)
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--key", type=int, default=1)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "heston.png")
    options = parser.parse_args()
    paths, key = options.paths, options.key
    market = Heston(**TRUE, mu=0.0, n=2, device=options.device)
    target = finance.vanilla(market, STRIKES, TIMES[MATURITIES, None]).flatten().float()

    parameters, steps = calibrate(target, paths, key, options.iterations)
    for name, value, stderr in zip(START, parameters.tolist(), steps[-1].stderr.tolist(), strict=True):
        print(f"{name:6} fit {value:7.4f} +- {stderr:.4f}   true {TRUE[name]:7.4f}")
    fitted = heston(parameters).expectation(calls, paths, at=MATURITIES, key=key).mean
    surfaces = torch.stack([*(step.prices for step in steps), fitted])
    errors = (1e4 * (surfaces - target)).square().mean(1).sqrt().tolist()
    print(f"error {errors[-1]:.2f} basis points of the spot, after {len(steps)} steps")
    plot(fitted, target, errors, options.plot)


if __name__ == "__main__":
    main()
