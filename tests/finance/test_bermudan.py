"""Early exercise, against published values and a backward induction on a grid."""

import math

import numpy as np
import pytest
import torch
from scipy.signal import fftconvolve

from torch_tensor0 import finance
from torch_tensor0 import processes as p

F64 = torch.float64


def put(s):
    return 40 - s


def on_a_grid(s0, sigma=0.2, rate=0.06, dates=10, payoff=put):
    """A Bermudan on a lognormal price over a year, by convolution in the log price."""
    spacing, step = 2e-4, 1 / dates
    prices = 40 * np.exp((np.arange(-10_000, 10_000) + 0.5) * spacing)
    moves = np.arange(-4000, 4001) * spacing
    kernel = np.exp(-0.5 * (moves + (rate - sigma**2 / 2) * step) ** 2 / (sigma**2 * step))
    value = np.zeros_like(prices)
    for _ in range(dates):
        value = fftconvolve(np.maximum(value, payoff(prices)), kernel / kernel.sum(), "same")
        value *= math.exp(-rate * step)
    return np.interp(s0, prices, value)


def assert_near(estimate, truth, errors=3.5):
    assert abs(estimate.mean.item() - truth) < errors * estimate.stderr.item(), (estimate, truth)


def small_put(device="cpu", m=4096, payoff=put, **keywords):
    model = {name: keywords.pop(name) for name in ("batch_budget", "sampler", "seed") if name in keywords}
    process = p.Gbm(0.06, 0.2, 11, 36.0, dtype=F64, device=device, **model)
    return finance.bermudan(process, payoff, m, **{"at": range(1, 11), "discount": 0.06, "key": 1} | keywords)


def leaves(device, *values):
    return [torch.tensor(value, dtype=F64, device=device, requires_grad=True) for value in values]


# Longstaff and Schwartz (2001), recomputed.
@pytest.mark.parametrize(("s0", "value"), [(36.0, 4.4778), (40.0, 2.3141), (44.0, 1.1099)])
def test_the_put_of_longstaff_and_schwartz(device, s0, value):
    assert on_a_grid(s0, dates=50) == pytest.approx(value, abs=1e-4)
    process = p.Gbm(0.06, 0.2, 51, s0, device=device, sampler="antithetic")
    price = finance.bermudan(process, put, 100_000, at=range(1, 51), discount=0.06, key=1)
    assert price.mean.dtype == torch.float32
    assert price.mean.device.type == device
    assert price.stderr < 0.007
    assert_near(price, value)


# Andersen and Broadie (2004).
@pytest.mark.parametrize(("s0", "value"), [(90.0, 8.075), (100.0, 13.902), (110.0, 21.345)])
def test_the_call_on_the_best_of_two(device, s0, value):
    process = p.MultiGbm(-0.05, 0.2, torch.eye(2), 10, s0, t=3.0, device=device, sampler="antithetic")
    price = finance.bermudan(process, lambda s: s.amax(1) - 100, 150_000, discount=0.05, key=1)
    assert price.stderr < 0.04
    assert_near(price, value)


# Ikonen and Toivanen. Exercise on 50 dates is worth about 0.001 less than at any time.
@pytest.mark.parametrize(("s0", "value"), [(9.0, 1.10763), (10.0, 0.520038), (11.0, 0.213681)])
def test_the_american_put_under_heston(device, s0, value):
    process = p.Heston(5.0, 0.16, 0.9, 0.1, 0.1, 51, s0, 0.0625, 0.25, device=device)
    price = finance.bermudan(process, lambda paths: 10 - paths.s, 50_000, discount=0.1, key=1)
    assert price.stderr < 0.004
    assert_near(price, value)


def test_a_call_on_ten_assets_without_dividends_is_worth_the_european(device):
    process = p.MultiGbm(0.05, 0.3, torch.eye(10) * 0.7 + 0.3, 7, 100.0, device=device, dtype=F64)
    price = finance.bermudan(process, lambda s: s.amax(1) - 100, 20_000, discount=0.05, key=1)
    european = process.expectation(lambda s: (s[..., -1].amax(1) - 100).relu(), 20_000, key=1)
    assert price.mean.item() == pytest.approx(european.mean.item() * math.exp(-0.05), rel=0.003)


def test_the_policy_is_valued_on_paths_that_it_has_not_seen():
    """With many features and few paths, a fit sees the future of its own. That would beat the true price."""

    def noisy(s):
        return torch.sin(s[:, None] * torch.arange(1, 41)[:, None] * 50)

    prices = torch.stack([small_put(m=200, basis=noisy, key=key).mean for key in range(20)])
    assert prices.mean() < on_a_grid(36.0) + 0.05


def test_greeks_agree_with_the_grid_and_with_backward(device):
    wrt = s0, sigma, rate, strike = leaves(device, 36.0, 0.2, 0.06, 40.0)
    process = p.Gbm(rate, sigma, 11, s0, batch_budget=1 << 22)
    arguments = {"at": range(1, 11), "discount": rate, "key": 1}
    price, greeks = finance.bermudan(process, lambda s: strike - s, 100_000, wrt=wrt, **arguments)
    truths = [
        (on_a_grid(36.05) - on_a_grid(35.95)) / 0.1,
        (on_a_grid(36.0, sigma=0.201) - on_a_grid(36.0, sigma=0.199)) / 0.002,
        (on_a_grid(36.0, rate=0.061) - on_a_grid(36.0, rate=0.059)) / 0.002,
        (on_a_grid(36.0, payoff=lambda s: 40.05 - s) - on_a_grid(36.0, payoff=lambda s: 39.95 - s)) / 0.1,
    ]
    # The error of the policy enters at first order, and is not in the standard errors.
    assert [greek.mean.item() for greek in greeks] == pytest.approx(truths, rel=0.015)
    assert all(0 < greek.stderr < 0.005 * greek.mean.abs() for greek in greeks)
    plain = finance.bermudan(process, lambda s: strike - s, 100_000, **arguments)
    torch.testing.assert_close(plain, price)
    torch.testing.assert_close(torch.autograd.grad(plain.mean, wrt), [greek.mean for greek in greeks])


def test_the_delta_of_a_payoff_that_jumps(device):
    (s0,) = leaves(device, 44.0)
    process = p.Gbm(0.06, 0.2, 11, s0)
    _, (delta,) = finance.bermudan(process, lambda s: s < 40, 50_000, discount=0.06, key=1, wrt=[s0])
    up, down = (on_a_grid(s, payoff=lambda s: 1.0 * (s < 40)) for s in (44.05, 43.95))
    assert delta.stderr < 0.002
    assert_near(delta, (up - down) / 0.1)


def test_a_policy_that_reads_the_variance_has_the_greeks_of_a_european_where_it_waits(device):
    wrt = s0, sigma, rho = leaves(device, 100.0, 0.3, 0.3)
    members = {name: p.Heston(2.0, 0.04, sigma, -0.5, 0.0, 5, s0) for name in "ab"}
    process = p.Joint(members, {("a.s", "b.s"): rho}, batch_budget=1 << 22)
    growth = 100.0 ** torch.arange(-3, 1, dtype=F64, device=device)

    def best(paths):
        return torch.maximum(paths.a.s, paths.b.s) * growth

    price = finance.bermudan(process, best, 8000, at=range(1, 5), key=1)
    european = best(process.sample_par(8000, at=[-1], key=1))[:, -1].mean()
    torch.testing.assert_close(torch.autograd.grad(price.mean, wrt), torch.autograd.grad(european, wrt))


def test_greeks_under_qe_with_as_many_paths_in_a_batch_as_dates(device):
    wrt = sigma, rate = leaves(device, 0.6, 0.06)
    process = p.Heston(2.0, 0.04, sigma, -0.5, 0.06, 8, 36.0)
    arguments = process, lambda paths: put(paths.s), 32 * 8
    _, greeks = finance.bermudan(*arguments, discount=rate, key=1, wrt=wrt)
    expected = torch.autograd.grad(finance.bermudan(*arguments, discount=rate, key=1).mean, wrt)
    torch.testing.assert_close([greek.mean for greek in greeks], expected)


def test_gamma_is_refused(device):
    (s0,) = leaves(device, 36.0)
    price = finance.bermudan(p.Gbm(0.06, 0.2, 5, s0), lambda s: (40 - s).relu(), 1000, discount=0.06, key=1)
    (delta,) = torch.autograd.grad(price.mean, s0, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(delta, s0)


def test_each_form_of_discount_and_of_dates_gives_one_price(device):
    times = torch.linspace(0.1, 1, 10, dtype=F64)
    factors = torch.exp(-0.06 * times)
    expected = small_put(device)
    for discount in (
        torch.tensor(0.06, dtype=F64),
        factors,
        factors.tolist(),
        factors.numpy(),
        finance.DiscountCurve([2.0], [math.exp(-0.12)]),
        lambda s: factors.to(device).expand_as(s),
    ):
        torch.testing.assert_close(small_put(device, discount=discount), expected)
    torch.testing.assert_close(small_put(device, at=None, at_times=times), expected)
    torch.testing.assert_close(
        small_put(device, discount=None, payoff=lambda s: put(s) * factors.to(device)), expected
    )


def test_a_random_discount_factor_enters_the_policy(device):
    """In the measure of the share, the drift is 0.06 + 0.2^2 and the factor is s0 / s."""
    process = p.Gbm(0.1, 0.2, 11, 36.0, device=device)
    price = finance.bermudan(process, put, 100_000, at=range(1, 11), discount=lambda s: 36 / s, key=1)
    assert_near(price, on_a_grid(36.0))


@pytest.mark.parametrize("basis", [None, lambda s: [s, s**2]], ids=["default", "own"])
def test_the_budget_changes_no_price(device, basis):
    tight = small_put(device, basis=basis, batch_budget=200_000)
    torch.testing.assert_close(tight, small_put(device, basis=basis))


def test_constant_and_collinear_features_change_nothing(device):
    def redundant(s):
        return [s, 3 * s + 1, torch.stack([s**2, s * (s - 7)], 1), torch.ones_like(s), 0 * s, put(s)]

    expected = small_put(device, basis=lambda s: [s, s**2])
    torch.testing.assert_close(small_put(device, basis=redundant), expected)
    torch.testing.assert_close(small_put(device, basis=lambda s: [1e-9 * s + 1e-3, 1e12 * s**2]), expected)


def test_dates_and_trades_with_no_path_in_the_money(device):
    assert small_put(device, payoff=lambda s: -s) == (0, 0)
    is_last = torch.arange(10, device=device) == 9
    torch.testing.assert_close(small_put(device, payoff=lambda s: put(s) * is_last), small_put(device, at=-1))
    assert small_put(device, m=1).stderr.isnan()


def test_a_model_without_noise_exercises_on_the_best_date(device):
    process = p.Gbm(0.5, 0.0, 11, 1.0, dtype=F64, device=device)
    price = finance.bermudan(process, lambda s: 1 - (s - 1.3) ** 2, 100, key=1)
    assert price.mean.item() == pytest.approx(1 - (math.exp(0.25) - 1.3) ** 2)


def test_a_deep_put_is_exercised_today(device):
    price = finance.bermudan(p.Gbm(0.06, 0.2, 11, 20.0, device=device), put, 4096, discount=0.06, key=1)
    assert price == (20, 0)


def test_statistics_join_the_basis_even_while_they_are_infinite(device):
    process = p.Gbm(0.06, 0.2, 11, 36.0, device=device, statistics={"hit": p.FirstPassage(level=40.0)})
    price = finance.bermudan(
        process, lambda paths: put(paths.x), 20_000, at=range(1, 11), discount=0.06, key=1
    )
    assert_near(price, on_a_grid(36.0))


def test_nan_shows_in_the_price(device):
    assert small_put(device, payoff=lambda s: (s - 30).sqrt()).mean.isnan()
    assert small_put(device, basis=lambda s: (s - 30).sqrt()).mean.isnan()


def test_sobol_points_lower_the_error(device):
    price = small_put(device, m=2**15, sampler="sobol")
    assert price.stderr < 0.6 * small_put(device, m=2**15).stderr
    assert_near(price, on_a_grid(36.0))


def test_a_call_takes_one_key_from_the_stream():
    process = p.Gbm(0.06, 0.2, 5, 36.0, seed=7)
    first, second = (finance.bermudan(process, put, 500) for _ in range(2))
    assert first == finance.bermudan(process, put, 500, key=7) != second
    assert process.stream.tolist() == [7, 2]


def test_it_runs_under_no_grad_inference_mode_and_compile():
    (s0,) = leaves("cpu", 36.0)
    process = p.Gbm(0.06, 0.2, 5, s0)

    def price(**keywords):
        return finance.bermudan(process, put, 500, discount=0.06, key=1, **keywords)

    with torch.no_grad():
        assert not price().mean.requires_grad
    with torch.inference_mode():
        assert price(wrt=[s0])[1][0].mean < 0
    assert torch.compile(price, backend="eager")() == price()


def test_neither_the_price_nor_its_gradient_waits_for_the_device(cuda):
    (s0,) = leaves(cuda, 36.0)
    process = p.Heston(2.0, 0.04, 0.3, -0.7, 0.06, 11, s0)

    def delta():
        price = finance.bermudan(process, lambda paths: put(paths.s), 4096, discount=0.06, key=1)
        return torch.autograd.grad(price.mean, s0)

    expected = delta()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = delta()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"payoff": lambda s: s[:, -1]}, r"payoff must give .* shape \(4096, 10\); got .* \(4096,\)"),
        ({"payoff": 3}, "payoff must be a function"),
        ({"basis": lambda s: s[..., None]}, "basis must give"),
        ({"basis": [1]}, "basis must be a function"),
        ({"discount": [0.9, 0.8]}, "a factor for each of the 10 dates"),
        ({"discount": [0.0] * 10}, "must be above 0"),
        ({"discount": lambda s: 0.9}, "discount must give"),
        ({"discount": finance.DiscountCurve([1.0], [[0.9], [0.8]])}, "batch of curves"),
        ({"at": [3, 2]}, "rising order"),
        ({"at": []}, "one date or more"),
        ({"m": 0}, "number of paths"),
        ({"m": 3, "sampler": "antithetic"}, "multiples of 2"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small_put(**keywords)


def test_more_paths_than_memory_holds_are_refused_at_once():
    with pytest.raises(torch.OutOfMemoryError, match="Use fewer"):
        small_put(m=10**13)


def test_unsuited_processes_are_refused():
    for process, message in [
        (p.Gbm(0.0, [0.1, 0.2], 5), "batch of parameters"),
        (p.Gbm(0.0, 0.2, 5, p.PerPath([1.0, 2.0])), "PerPath"),
        (p.Poisson(1.0, 5), "events at random times"),
        (p.Gbm, "must be a model"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            finance.bermudan(process, put, 2)
