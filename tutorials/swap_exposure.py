"""The exposure of a ten-year payer swap under Hull and White, its CVA, and that CVA's risk in the curve.

Only the cash flows are written down. A regression finds the swap's value on each path and date.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torch_tensor0 import finance
from torch_tensor0.processes import HullWhite

PILLARS, ZERO_RATES = [1.0, 2.0, 5.0, 10.0], [0.03, 0.031, 0.034, 0.036]
NOTIONAL, YEARS, DATES_A_YEAR = 100.0, 10, 4
HAZARD, LOSS_GIVEN_DEFAULT = 0.02, 0.6


def swap_exposure(zero_rates: Tensor, paths: int) -> finance.Exposure:
    """The swap is at par. Each year it pays a fixed rate, and gets the rate that was set a year before."""
    device = zero_rates.device
    curve = finance.DiscountCurve(PILLARS, torch.exp(-zero_rates * zero_rates.new_tensor(PILLARS)))
    rates = HullWhite.from_curve(curve, alpha=0.1, sigma=0.01, n=YEARS * DATES_A_YEAR + 1, t=YEARS)
    years = torch.arange(YEARS + 1, dtype=zero_rates.dtype, device=device)
    bonds = curve.discount(years[1:]).detach()
    fixed = (1 - bonds[-1]) / bonds.sum()
    dates = torch.arange(rates.n, device=device)
    is_payment = (dates % DATES_A_YEAR == 0) & (dates > 0)

    def coupons(paths: Any) -> Tensor:
        """The net payment that is set at the start of each year."""
        bond = rates.zero_bond(years, years + 1, paths.r[:, ::DATES_A_YEAR])
        return NOTIONAL * (1 / bond - 1 - fixed)

    def payments(paths: Any) -> Tensor:
        return coupons(paths)[:, dates // DATES_A_YEAR - 1] * is_payment

    def basis(paths: Any) -> list[Tensor]:
        """Between two payments, the value also depends on the coupon that is already set."""
        return [paths.r, paths.r**2, paths.r**3, coupons(paths)[:, dates // DATES_A_YEAR]]

    return finance.exposure(rates, payments, paths, discount=lambda paths: paths.discount, basis=basis, key=1)


def cva_of(exposure: finance.Exposure) -> Tensor:
    defaults = -torch.exp(-HAZARD * exposure.times).diff()
    return LOSS_GIVEN_DEFAULT * (defaults * exposure.positive.mean[:-1]).sum()


def plot_profiles(exposure: finance.Exposure) -> Figure:
    figure, times = Figure(figsize=(11, 4), layout="constrained"), exposure.times.cpu()
    left, right = figure.subplots(1, 2)
    left.plot(times, exposure.values[:30].T.cpu(), color="grey", linewidth=0.5)
    left.fill_between(times, *exposure.quantile([0.025, 0.975]).cpu(), alpha=0.3, label="95% of the paths")
    for label, estimate in (("positive", exposure.positive), ("negative", exposure.negative)):
        mean, error = (each.detach().cpu() for each in estimate)
        right.plot(times, mean, label=label)
        right.fill_between(times, mean - 2 * error, mean + 2 * error, alpha=0.3)
    for ax, name in ((left, "Value"), (right, "Discounted expected exposure")):
        ax.set(xlabel="Years", ylabel=name)
        ax.legend()
    figure.suptitle("A ten-year payer swap on 100")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--paths", type=int, default=2**16)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output" / "swap_exposure.png")
    options = parser.parse_args()
    zero_rates = torch.tensor(ZERO_RATES, dtype=torch.float64, device=options.device, requires_grad=True)
    exposure = swap_exposure(zero_rates, options.paths)
    cva = cva_of(exposure)
    today, peak = exposure.values[0, 0], exposure.positive.mean.max()
    print(f"value today {today:.3f}  peak exposure {peak:.3f}  CVA {cva:.4f}")
    for pillar, slope in zip(PILLARS, torch.autograd.grad(cva, zero_rates)[0], strict=True):
        print(f"CVA for 1% on the zero rate at {pillar:2.0f} years {slope / 100:+.4f}")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    plot_profiles(exposure).savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
