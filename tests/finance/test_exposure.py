"""Exposure profiles, against closed forms."""

import math

import pytest
import torch

from finance.test_bermudan import F64, leaves, on_a_grid, put
from torch_tensor0 import finance
from torch_tensor0 import processes as p

FIXED, ALPHA, SIGMA, YEARS = 0.035, 0.1, 0.012, 5


def assert_all_near(estimate, truth):
    assert ((estimate.mean - truth).abs() <= 4 * estimate.stderr + 1e-12).all(), (estimate, truth)


def forward_exposure(process, m=50_000, **keywords):
    is_last = torch.arange(5, device=process.device) == 4
    return finance.exposure(process, lambda s: (s - 100) * is_last, m, discount=0.05, key=1, **keywords)


def forward_calls(s0, sigma):
    """The discounted positive exposure of a forward on each date before its last."""
    times = torch.arange(4, dtype=F64, device=s0.device) / 4
    return math.exp(-0.05) * finance.black_price(s0 * math.exp(0.05), 100.0, times, sigma)


def test_a_forward_has_the_exposure_of_calls_and_puts(device):
    s0, sigma = leaves(device, 100.0, 0.2)
    process = p.Gbm(0.05, sigma, 5, s0)
    found = forward_exposure(process)
    calls = torch.cat([forward_calls(s0, sigma), s0.new_zeros(1)])
    assert_all_near(found.positive, calls)
    assert_all_near(found.negative, (s0 - 100 * math.exp(-0.05) - calls) * (found.times < 1))

    values = process.sample_par(50_000, key=1).detach() - 100 * torch.exp(-0.05 * (1 - found.times))
    values[:, -1] = 0
    assert (found.values - values).square().mean().sqrt() < 0.2
    levels = torch.tensor([0.05, 0.95], dtype=F64, device=device)
    torch.testing.assert_close(found.quantile([0.05, 0.95]), values.quantile(levels, 0), atol=0.5, rtol=0)
    assert found.quantile(0.5).shape == (5,)

    slopes = torch.autograd.grad(found.positive.mean[2], [s0, sigma], create_graph=True)
    torch.testing.assert_close(slopes, torch.autograd.grad(calls[2], [s0, sigma]), rtol=0.04, atol=0)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(slopes[0], s0)


def test_the_budget_changes_no_exposure(device):
    tight, wide = (
        p.Gbm(0.05, 0.2, 5, 100.0, dtype=F64, device=device, batch_budget=b) for b in (80_000, None)
    )
    torch.testing.assert_close(forward_exposure(tight, 2000), forward_exposure(wide, 2000))


def swap_value(rates, date, r):
    """A payer swap with yearly payments, just after that of ``date``."""
    bonds = [rates.zero_bond(float(date), float(year), r) for year in range(date + 1, YEARS + 1)]
    return 1 - bonds[-1] - FIXED * sum(bonds)


def payer_swaption(curve, rates, expiry):
    """Jamshidian's sum of puts on bonds, struck at their prices where the swap is worth 0."""
    low, high = -0.5, 0.5
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if swap_value(rates, expiry, middle) < 0 else (low, middle)
    spread = SIGMA * math.sqrt(-math.expm1(-2 * ALPHA * expiry) / (2 * ALPHA))
    total, near = 0.0, curve.discount(float(expiry)).item()
    for year in range(expiry + 1, YEARS + 1):
        volatility = spread * -math.expm1(-ALPHA * (year - expiry)) / ALPHA
        strike, forward = (
            rates.zero_bond(float(expiry), float(year), low).item(),
            curve.discount(float(year)).item() / near,
        )
        total += (
            (FIXED + (year == YEARS))
            * near
            * finance.black_price(forward, strike, 1.0, volatility, "put").item()
        )
    return total


def test_a_swap_has_the_exposure_of_swaptions(device):
    curve = finance.DiscountCurve([1.0, 3.0, 5.0], [0.975, 0.91, 0.84])
    rates = p.HullWhite.from_curve(curve, ALPHA, SIGMA, YEARS + 1, float(YEARS), dtype=F64, device=device)
    starts = rates.times[:-1]

    def payments(paths):
        floating = 1 / rates.zero_bond(starts, starts + 1, paths.r[:, :-1]) - 1
        return torch.nn.functional.pad(floating - FIXED, (1, 0))

    found = finance.exposure(rates, payments, 50_000, discount=lambda paths: paths.discount, key=1)
    r = rates.sample_par(50_000, key=1).r
    for date in range(1, YEARS):
        value = swap_value(rates, date, r[:, date])
        assert (found.values[:, date] - value).square().mean().sqrt() < 0.04 * value.std()
        mean, stderr = (each[date].item() for each in found.positive)
        assert abs(mean - payer_swaption(curve, rates, date)) < 4 * stderr < 0.05 * mean


def test_a_bermudan_swaption_is_worth_more_than_each_european_and_is_tightly_bounded(device):
    curve = finance.DiscountCurve([1.0, 3.0, 5.0], [0.975, 0.91, 0.84])
    rates = p.HullWhite.from_curve(curve, ALPHA, SIGMA, YEARS + 1, float(YEARS), dtype=F64, device=device)

    def swaps(paths):
        return torch.stack([swap_value(rates, date, paths.r[:, date - 1]) for date in range(1, YEARS)], 1)

    lower, _, gap = finance.bermudan_bounds(
        rates,
        swaps,
        20_000,
        at=range(1, YEARS),
        discount=lambda paths: paths.discount,
        key=1,
        outer=64,
        inner=256,
    )
    europeans = [payer_swaption(curve, rates, date) for date in range(1, YEARS)]
    assert max(europeans) + 5 * lower.stderr < lower.mean < sum(europeans)
    assert gap.mean < 0.01 * lower.mean


def test_a_bermudan_is_worth_its_price_until_it_is_exercised(device):
    (s0,) = leaves(device, 40.0)
    process = p.Gbm(0.06, 0.2, 11, s0)
    found = finance.exposure(process, put, 50_000, discount=0.06, key=1, early_exercise=True)
    assert abs(found.positive.mean[0] - on_a_grid(40.0)) < 4 * found.positive.stderr[0]
    assert (found.positive.mean.diff() <= 0).all()
    assert found.positive.mean[-1] == 0
    assert not found.negative.mean.any()

    # On the last date but one, what is still held is a European put.
    s = process.sample_par(50_000, key=1).detach()
    european = math.exp(-0.006) * finance.black_price(s[:, 9] * math.exp(0.006), 40.0, 0.1, 0.2, "put")
    is_surely_held = s[:, :10].amin(1) > 38.5
    assert (found.values[:, 9] - european)[is_surely_held].abs().mean() < 0.05
    assert not found.values[s[:, 5] < 32, 5:].any()
    discounted = found.values.mean(0) * torch.exp(-0.06 * found.times)
    assert ((discounted - found.positive.mean).abs() <= 6 * found.positive.stderr).all()
    with pytest.raises(NotImplementedError, match="no derivatives with early_exercise"):
        found.positive.mean.sum().backward()


def test_bad_arguments_are_refused():
    process = p.Gbm(0.05, 0.2, 5, 100.0)
    with pytest.raises(ValueError, match="q must be between 0 and 1"):
        forward_exposure(process, 100).quantile(95)
    with pytest.raises(TypeError, match="early_exercise must be True or False"):
        forward_exposure(process, 100, early_exercise="yes")
