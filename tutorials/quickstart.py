"""A tour of torch-tensor0: a price, its Greeks, a block permutation, and a plot of paths.

It runs on the GPU if there is one. `make demo` sets everything up and runs it.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from torch_tensor0 import probe_device, stride
from torch_tensor0.processes import Heston


def timed(work: Callable[[], Any], device: str) -> tuple[Any, float]:
    """The result, and the milliseconds of a second call. A first call on a GPU compiles its kernel."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    work()
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return result, 1e3 * (time.perf_counter() - start)


def compare(ours: float, plain: float) -> None:
    print(f"  torch-tensor0 {ours:.2f} ms, plain PyTorch {plain:.2f} ms: {plain / ours:.0f}x")


def price_andersens_case(device: str, m: int) -> None:
    print(f"\n1. Andersen's (2008) case I: ten-year calls far from the Feller condition, {m:,} paths")
    published = {70.0: 35.8497697, 100.0: 13.0846701, 140.0: 0.2957744}
    strikes = torch.tensor(list(published), device=device)
    process = Heston(
        kappa=0.5, theta=0.04, sigma=1.0, rho=-0.9, mu=0.0, n=161, s0=100.0, t=10.0, seed=1, device=device
    )
    # at=[-1] stores the last point alone, so paths.s has shape (m, 1) and broadcasts against the strikes.
    means, errors = process.expectation(lambda paths: (paths.s - strikes).relu(), m, at=[-1])
    for (strike, value), mean, error in zip(published.items(), means, errors, strict=True):
        print(f"  strike {strike:3.0f}: {mean:7.4f} +- {error:.4f}   published {value:7.4f}")


def greeks(device: str, m: int) -> None:
    print(f"\n2. Every first-order Greek of a Heston call from one backward pass, {m:,} paths of 252 steps")
    start = {
        "kappa": 2.0,
        "theta": 0.04,
        "sigma": 0.3,
        "rho": -0.7,
        "mu": 0.05,
        "s0": 100.0,
        "v0": 0.04,
        "t": 1.0,
    }
    p = {name: torch.tensor(value, device=device, requires_grad=True) for name, value in start.items()}

    def with_gradients(final_price: torch.Tensor) -> list[torch.Tensor]:
        call = torch.exp(-p["mu"] * p["t"]) * (final_price - 100).relu().mean()
        return [call.detach(), *torch.autograd.grad(call, list(p.values()))]

    def fused() -> list[torch.Tensor]:
        return with_gradients(Heston(n=253, **p, scheme="euler").sample_par(m, at=[-1]).s)

    def plain() -> list[torch.Tensor]:
        h, x, hidden = p["t"] / 252, torch.zeros(m, device=device), p["v0"]
        for _ in range(252):
            v, (z1, z2) = hidden.clamp(min=1e-12), torch.randn(2, m, device=device)
            root = torch.sqrt(v * h)
            x = x + (p["mu"] - v / 2) * h + root * (p["rho"] * z1 + torch.sqrt(1 - p["rho"] ** 2) * z2)
            hidden = hidden + p["kappa"] * h * (p["theta"] - v) + p["sigma"] * root * z1
        return with_gradients(p["s0"] * x.exp())

    (ours, our_time), (theirs, their_time) = timed(fused, device), timed(plain, device)
    print(f"  {'':10}{'ours':>10}{'plain PyTorch, on other noise':>32}")
    for name, left, right in zip(["price", *(f"d/d {name}" for name in p)], ours, theirs, strict=True):
        print(f"  {name:10}{left:10.4f}{right:13.4f}")
    compare(our_time, their_time)


def permute_blocks(device: str) -> None:
    print("\n3. Permute each of 1,000 uneven blocks from (a, b, c) to (c, a, b), and differentiate")
    shapes = torch.randint(2, 12, (1000, 3)).tolist()
    records, size = [], 0
    for a, b, c in shapes:
        records.append(
            stride.Record(
                (a, b, c),
                src_strides=(b * c, c, 1),
                src_offset=size,
                dst_strides=(b, 1, a * b),
                dst_offset=size,
            )
        )
        size += a * b * c
    layout = stride.Layout(records, src_size=size, dst_size=size)
    x, weights = torch.randn(size, device=device, requires_grad=True), torch.randn(size, device=device)

    def plain() -> torch.Tensor:
        blocks = x.split([math.prod(shape) for shape in shapes])
        return torch.cat(
            [
                block.view(shape).permute(2, 0, 1).flatten()
                for block, shape in zip(blocks, shapes, strict=True)
            ]
        )

    ours, our_time = timed(lambda: torch.autograd.grad(stride.copy(x, layout) @ weights, x)[0], device)
    theirs, their_time = timed(lambda: torch.autograd.grad(plain() @ weights, x)[0], device)
    print(
        f"  same values: {torch.equal(stride.copy(x, layout), plain())}, same gradient: "
        f"{torch.equal(ours, theirs)}"
    )
    compare(our_time, their_time)


def plot_paths(device: str, file: Path) -> None:
    process = Heston(2.0, 0.04, 0.3, -0.7, 0.05, 253, s0=100.0, seed=7, device=device)
    s, v = process.sample_par(5)
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    upper.plot(process.times.cpu(), s.T.cpu(), linewidth=0.9)
    lower.plot(process.times.cpu(), 100 * v.T.sqrt().cpu(), linewidth=0.9)
    upper.set(title="Five Heston paths: volatility tends to rise as the price falls", ylabel="Price")
    lower.set(xlabel="Years", ylabel="Volatility, %", xlim=(0, 1))
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
    print(f"\n4. Saved a plot of paths to {file}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda")
    )
    parser.add_argument("--paths", type=int, help="for the Greeks; the price takes 16 times as many")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "heston_paths.png")
    options = parser.parse_args()
    m = options.paths or (2**19 if options.device == "cuda" else 2**15)
    torch.manual_seed(0)
    print(f"Running on {probe_device(options.device).name}")
    price_andersens_case(options.device, 16 * m)
    greeks(options.device, m)
    permute_blocks(options.device)
    plot_paths(options.device, options.plot)


if __name__ == "__main__":
    main()
