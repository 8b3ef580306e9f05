"""The Greeks of payoffs that jump, and their errors, against closed forms and quadrature."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch
from support import exotics as exact

from torch_tensor0 import processes as p
from tutorials import exotics as note

RATE, DATES = 0.05, 10
TIMES = torch.arange(1, DATES + 1, dtype=torch.float64) / DATES


class Case(NamedTuple):
    """`setup` gives a model and a payoff, and `price` their mean. Both take `values` as tensors, by name.

    `spreads` bounds each standard error times the root of the number of paths, so that no error can cover the
    truth by being useless.
    """

    setup: Callable
    price: Callable
    values: dict[str, float | list[float]]
    spreads: list[float]


def gbm(s0, sigma):
    return p.Gbm(RATE, sigma, DATES + 1, s0)


def digital(s0, sigma, strike):
    return gbm(s0, sigma), lambda x: (x[:, -1] > strike).to(x.dtype)


def digital_price(s0, sigma, strike):
    return exact.chance_above(strike, RATE, sigma, s0, 1.0)


def asset_or_nothing(s0, sigma, strike):
    return gbm(s0, sigma), lambda x: torch.where(x[:, -1] > strike, x[:, -1], 0.0)


def asset_or_nothing_price(s0, sigma, strike):
    return s0 * math.exp(RATE) * exact.chance_above(strike, RATE + sigma**2, sigma, s0, 1.0)


def range_accrual(s0, sigma, lower, upper):
    return gbm(s0, sigma), lambda x: ((lower < x[:, 1:]) & (x[:, 1:] < upper)).sum(1) / DATES


def range_accrual_price(s0, sigma, lower, upper):
    above_lower, above_upper = (exact.chance_above(level, RATE, sigma, s0, TIMES) for level in (lower, upper))
    return (above_lower - above_upper).mean()


def average_digital(s0, sigma, strike):
    return gbm(s0, sigma), lambda x: (x[:, 1:].log().mean(1).exp() > strike).to(x.dtype)


def average_digital_price(s0, sigma, strike):
    return exact.chance_of_geometric_average_above(strike, RATE, sigma, s0, TIMES)


def barrier_case(is_up, is_out, spreads):
    """A call at 100 with a rebate of 3, which a knock-out pays when it is hit."""

    def setup(s0, sigma, barrier):
        discounts = (-RATE * TIMES).exp().to(s0)

        def knock_out(x):
            alive = (x < barrier if is_up else x > barrier).to(x.dtype).cumprod(1)
            return discounts[-1] * (x[:, -1] - 100).relu() * alive[:, -1] - 3 * alive.diff() @ discounts

        def knock_in(x):
            is_hit = x.amax(1) >= barrier if is_up else (x <= barrier).any(1)
            return discounts[-1] * torch.where(is_hit, (x[:, -1] - 100).relu(), 3.0)

        return gbm(s0, sigma), knock_out if is_out else knock_in

    def price(s0, sigma, barrier):
        return exact.barrier_call(is_up, is_out, barrier, 100.0, 3.0, RATE, sigma, s0, 1.0, DATES)

    return Case(setup, price, {**SPOT, "barrier": 130.0 if is_up else 92.0}, spreads)


def autocallable(s0, sigma, correlations):
    return note.basket(s0, sigma, correlations), note.autocallable


def autocallable_price(s0, sigma, correlations):
    rho = note.correlation_matrix(correlations)
    return exact.autocallable_note(note.RATE, sigma, rho, s0, len(note.DATES))


SPOT = {"s0": 100.0, "sigma": 0.25}
STRUCK = {**SPOT, "strike": 105.0}
CASES = {
    "digital": Case(digital, digital_price, STRUCK, [0.025, 0.35, 0.025]),
    "far digital": Case(digital, digital_price, {**SPOT, "strike": 170.0}, [0.012, 2, 0.007]),
    "asset or nothing": Case(asset_or_nothing, asset_or_nothing_price, STRUCK, [3, 130, 2.5]),
    "range accrual": Case(
        range_accrual, range_accrual_price, {**SPOT, "lower": 95.0, "upper": 120.0}, [0.05, 1, 0.025, 0.025]
    ),
    "average digital": Case(average_digital, average_digital_price, STRUCK, [0.13, 0.22, 0.13]),
    "down and out": barrier_case(False, True, [2, 100, 1.6]),
    "down and in": barrier_case(False, False, [1.4, 75, 1.4]),
    "up and out": barrier_case(True, True, [1.1, 85, 0.9]),
    "up and in": barrier_case(True, False, [1.4, 140, 0.85]),
    "autocallable": Case(
        autocallable,
        autocallable_price,
        dict(zip(("s0", "sigma", "correlations"), note.MARKET, strict=True)),
        [7, 800, 180],
    ),
}


def leaves(values, device="cpu", dtype=torch.float64):
    return {
        name: torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for name, x in values.items()
    }


@cache
def true_greeks(name):
    wrt = leaves(CASES[name].values)
    return torch.autograd.grad(CASES[name].price(**wrt), [*wrt.values()])


def over_keys(case, m, keys, device):
    """For each tensor, the estimates of its gradient in float32, stacked by key."""
    wrt = leaves(case.values, device, torch.float32)
    model, payoff = case.setup(**wrt)
    assert model.device_fallback(payoff) is None
    calls = [model.greeks(payoff, m, [*wrt.values()], key=key)[1] for key in range(keys)]
    for estimates in zip(*calls, strict=True):
        yield [torch.stack(part).double().cpu() for part in zip(*estimates, strict=True)]


def check_coverage(name, m, keys, device):
    """Errors from 32 batches cover 94.6%. So 90% is four deviations away in 400 trials."""
    case = CASES[name]
    found = over_keys(case, m, keys, device)
    for label, (means, errors), truth, spread in zip(
        case.values, found, true_greeks(name), case.spreads, strict=True
    ):
        typical_error = errors.square().mean(0).sqrt()
        assert ((means - truth).abs() <= 2 * errors).double().mean() >= 0.9, label
        assert ((means.mean(0) - truth).abs() <= 4 * typical_error / keys**0.5).all(), label
        assert (typical_error * m**0.5 <= spread).all(), label


def assert_near(estimate, truth, useful):
    """Within four standard errors, the largest of which is at most `useful` of the largest true value."""
    mean, error = (part.double().cpu() for part in estimate)
    assert ((mean - truth).abs() <= 4 * error + 1e-12).all(), f"{mean} +- {error}, expected {truth}"
    assert error.max() <= useful * truth.abs().max()


@pytest.mark.parametrize("name", CASES)
def test_two_errors_cover_the_truth_at_ten_thousand_paths(device, name):
    # Each key of the autocallable is three trials, one for each asset.
    check_coverage(name, 10**4, 134 if name == "autocallable" else 400, device)


@pytest.mark.parametrize("name", CASES)
def test_two_errors_cover_the_truth_at_a_million_paths(cuda, name):
    check_coverage(name, 10**6, 400, cuda)


@pytest.mark.parametrize("name", [name for name in CASES if name != "autocallable"])
def test_gamma_and_the_other_second_derivatives(device, name):
    case, m = CASES[name], 2**19 if name == "average digital" else 2**17
    wrt = leaves(case.values, device)
    model, payoff = case.setup(**wrt)
    _, _, second = model.greeks(payoff, m, [*wrt.values()], order=2, key=1)
    truths = torch.autograd.functional.hessian(case.price, (*leaves(case.values).values(),))
    # In units of each value, the entries have like sizes.
    values = torch.tensor([*case.values.values()])
    units = values.outer(values)
    means, errors = (
        torch.tensor([[getattr(entry, part).item() for entry in row] for row in second])
        for part in ("mean", "stderr")
    )
    assert_near((means * units, errors * units), torch.tensor(truths) * units, 0.3)


def test_a_digital_after_one_step_is_exact(device, dtype):
    wrt, reference = leaves(STRUCK, device, dtype), leaves(STRUCK)
    s0, sigma, strike = wrt.values()
    model = p.Gbm(RATE, sigma, 2, s0)
    _, first, second = model.greeks(lambda x: x[:, -1] > strike, 1024, [s0, sigma, strike], order=2, key=1)
    hessian = torch.autograd.functional.hessian(digital_price, (*reference.values(),))
    rounding = 1e-4 if dtype == torch.float32 else 1e-11
    for estimates, truths in zip((first, *second), (true_greeks("digital"), *hessian), strict=True):
        for (mean, error), truth in zip(estimates, truths, strict=True):
            assert mean.item() == pytest.approx(truth.item(), rel=rounding)
            assert error <= rounding * abs(truth.item())


def test_a_digital_on_an_arithmetic_average_agrees_with_differences_of_means(device):
    def payoff(x):
        return (x[:, 1:].mean(1) > 105).to(x.dtype)

    wrt = leaves(SPOT, device)
    _, slopes = gbm(**wrt).greeks(payoff, 2**18, [*wrt.values()], key=1)
    for (name, step), slope in zip({"s0": 1.0, "sigma": 0.01}.items(), slopes, strict=True):
        moved = leaves(SPOT | {name: [SPOT[name] + step, SPOT[name] - step]}, device)
        with torch.no_grad():
            up, down = (payoff(paths) for paths in gbm(**moved).sample_par(2**19, key=2))
        quotients = (up - down) / (2 * step)
        error = (quotients.var() / len(quotients) + slope.stderr**2).sqrt()
        assert abs(slope.mean - quotients.mean()) < 4 * error < 0.3 * abs(slope.mean)


@pytest.mark.parametrize("name", CASES)
def test_prices_agree_with_their_references(device, name):
    case = CASES[name]
    with torch.no_grad():
        model, payoff = case.setup(**leaves(case.values, device))
        assert_near(model.expectation(payoff, 2**18, key=1), case.price(**leaves(case.values)), 0.02)


def test_the_cross_gammas_of_a_digital_on_the_worst_of_two(device):
    values = {"s0": [70.0, 66.0], "sigma": [0.25, 0.3]}
    s0, sigma = leaves(values).values()
    truth = torch.autograd.functional.hessian(
        lambda s: exact.chance_above(60, RATE, sigma, s, 0.25).prod(), s0
    )
    s0, sigma = leaves(values, device).values()
    model = p.MultiGbm(RATE, sigma, [[1.0, 0.0], [0.0, 1.0]], 2, s0, 0.25)
    _, _, ((gammas,),) = model.greeks(lambda x: x[..., -1].amin(1) > 60, 2**17, [s0], order=2, key=1)
    assert_near(gammas, truth, 0.05)


@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_the_gammas_of_an_autocallable_near_its_knock_in(device, correlation):
    values = {"s0": [70.0, 66.0], "sigma": [0.25, 0.3], "rho": [[1.0, correlation], [correlation, 1.0]]}
    s0, sigma, rho = leaves(values).values()
    truth = torch.autograd.functional.hessian(
        partial(exact.autocallable_note, note.RATE, sigma, rho, quarters=2), s0
    )
    s0 = leaves(values, device)["s0"]
    model = p.MultiGbm(note.RATE, values["sigma"], values["rho"], 3, s0, 0.5)
    payoff = partial(note.autocallable, dates=note.DATES[:2])
    _, _, ((gammas,),) = model.greeks(payoff, 2**19, [s0], order=2, key=1)
    assert_near(gammas, truth, 0.03)
