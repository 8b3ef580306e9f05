"""First derivatives across the jumps inside a kernel, and in rates of 0, for payoffs in PyTorch."""

import math

import pytest
import torch
from support.models import on_stored_paths
from torch.distributions import Normal, Weibull

from torch_tensor0 import processes as p

M = 1 << 14
ROUTES = pytest.mark.parametrize("route", [lambda f: f, on_stored_paths], ids=["kernel", "stored"])


def leaf(value, device="cpu"):
    return torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True)


def assert_covers(estimate, truth, error_of_truth=0.0):
    error = math.hypot(estimate.stderr.item(), error_of_truth)
    assert abs(estimate.mean.item() - truth) <= 4 * error
    assert error < abs(truth) / 12


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def last(x):
    return x[..., -1]


@pytest.mark.parametrize("sampler", ["independent", "antithetic"])
def test_a_rate_of_zero(sampler, device):
    rate = leaf(0.0, device)
    levy = p.LevyDiffusion(0.0, 0.1, Normal(0.5, 0.1), rate, 5, sampler=sampler)
    _, (slope,) = levy.greeks(on_stored_paths(lambda x: x.mean(1)), M, [rate], key=1)
    assert_covers(slope, 0.25)


def test_the_second_derivative_at_a_rate_of_zero_counts_two_events_in_a_step(device):
    rate = leaf(0.0, device)
    levy = p.LevyDiffusion(0.0, 0.1, Normal(0.5, 0.1), rate, 3)
    _, _, ((curvature,),) = levy.greeks(lambda x: last(x) ** 2, M, [rate], order=2, key=1)
    assert_covers(curvature, 2 * 0.5**2)
    by_torch = p.LevyDiffusion(0.0, 0.1, Weibull(rate.new_tensor(1.0), 2.0), rate, 3)
    with pytest.raises(NotImplementedError, match="rate of 0"):
        by_torch.greeks(last, 256, [rate], order=2, key=1)


@ROUTES
def test_a_speed_of_zero_that_is_a_rate_too(route, device):
    speed = leaf(0.0, device)
    bns = p.Bns(0.04, speed, 0.0, 2.0, 2.0, 5, jump_rate=20.0, rho=-1.0)
    _, (slope,) = bns.greeks(route(lambda q: last(q.s).log()), M, [speed], key=1)
    # The compensator, the jumps, and half the integral of a variance that sets out for 0.2.
    assert_covers(slope, -2 * ((20 / 21) ** 2 - 1) - 0.2 - (0.2 - 0.04) / 4)


@ROUTES
def test_a_rate_of_zero_with_sizes_that_torch_draws(route, device):
    rate = leaf(0.0, device)
    levy = p.LevyDiffusion(0.0, 0.1, Weibull(rate.new_tensor(1.0), 2.0), rate, 5)
    price, (slope,) = levy.greeks(route(last), 4096, [rate], key=1)
    assert_covers(slope, math.gamma(1.5))
    torch.testing.assert_close(price.mean, last(levy.sample_par(4096, key=1)).mean().detach())


@ROUTES
@pytest.mark.parametrize("scheme", ["grid", "exact"])
def test_a_rate_of_zero_between_regimes(scheme, route, device):
    def generator(rate):
        pattern = rate.new_tensor([[-1, 1, 0], [2, -2, 0], [0.5, 0, -0.5]])
        return pattern + rate * rate.new_tensor([[0, 0, 0], [0, -1, 1], [0, 0, 0]])

    rate = leaf(0.0, device)
    chain = p.RegimeSwitchingDiffusion(0.0, generator(rate), [0.1, 0.2, 0.3], 0, 3, scheme=scheme)
    _, (slope,) = chain.greeks(route(lambda q: last(q.regime)), M, [rate], key=1)
    truth = torch.linalg.matrix_exp(generator(rate))[0] @ rate.new_tensor([0, 1, 2])
    assert_covers(slope, torch.autograd.grad(truth, rate)[0].item())


def test_a_rate_of_zero_that_cannot_be_read_has_a_nan_slope():
    def mean(rate, drift):
        return p.LevyDiffusion(drift, 0.1, Normal(0.5, 0.1), rate, 3).expectation(last, 4096, key=1).mean

    traced = compiled(mean)
    for value in (0.0, 1.0):
        rate, drift = leaf(value), leaf(0.0)
        in_rate, in_drift = torch.autograd.grad(traced(rate, drift), [rate, drift])
        assert in_drift.item() == pytest.approx(1.0)
        assert in_rate.item() == pytest.approx(0.5 if value else math.nan, abs=0.06, nan_ok=True)


@pytest.mark.parametrize("scheme", ["grid", "exact"])
def test_a_second_derivative_in_a_rate_between_regimes_is_refused_only_at_zero(scheme, device):
    def curvature(rate):
        generator = rate * rate.new_tensor([[-1, 1], [1, -1]])
        chain = p.RegimeSwitchingDiffusion(0.0, generator, [0.1, 0.2], 0, 3, scheme=scheme)
        return chain.greeks(lambda q: last(q.regime), M, [rate], order=2, key=1)[2][0][0]

    with pytest.raises(NotImplementedError, match="q_matrix, which has a rate of 0"):
        curvature(leaf(0.0, device))
    # The mean is (1 - exp(-2 r)) / 2.
    mean, stderr = curvature(leaf(0.5, device))
    assert abs(mean + 2 * math.exp(-1)) < 4 * stderr < 0.2


def test_an_absorbing_regime_keeps_its_slopes_under_vmap():
    def mean(rate):
        generator = rate * rate.new_tensor([[-1, 1], [0, 0]])
        chain = p.RegimeSwitchingDiffusion(0.0, generator, [0.1, 0.2], 0, 3)
        return chain.expectation(on_stored_paths(lambda q: last(q.regime)), M, key=1).mean

    rates = torch.tensor([0.0, 1.0], dtype=torch.float64)
    slopes = torch.func.vmap(torch.func.grad(mean))(rates)
    torch.testing.assert_close(slopes, (-rates).exp(), rtol=0.05, atol=0)


def test_a_rate_of_zero_without_twins_is_refused():
    rate, drift = leaf(0.0), leaf(0.0)
    levy = p.LevyDiffusion(drift, 0.1, Normal(0.5, 0.1), rate, 3, x0=p.PerPath(torch.zeros(64)))
    mean = levy.expectation(on_stored_paths(last), 64, key=1).mean
    assert torch.autograd.grad(mean, drift, retain_graph=True)[0].item() == pytest.approx(1.0)
    with pytest.raises(NotImplementedError, match="small positive value"):
        torch.autograd.grad(mean, rate)


def watched(spot):
    return p.Gbm(0.0, 0.2, 5, spot, statistics={"hit": p.FirstPassage(level=90.0, direction="down")})


def drifting(spot):
    return p.Sde(lambda t, x: torch.where(x > 100, 20.0, -20.0), 20.0, spot, 5)


def survives(q):
    return last(q.hit).isinf()


def survives_twice(q):
    return survives(q) & (q.x > 90.0).all(1)


def difference(build, payoff, device):
    spots = torch.tensor([102.0, 100.0], dtype=torch.float64, device=device)
    high, low = (build(spot + 1).sample_map(8 * M, payoff, key=2).double() for spot in spots)
    slopes = (high - low) / 2
    return slopes.mean().item(), slopes.std().item() / math.sqrt(8 * M)


@pytest.mark.parametrize(
    ("build", "payoff"),
    [(watched, survives), (watched, survives_twice), (drifting, lambda x: x.mean(1) - x[:, 0])],
)
def test_a_jump_in_the_kernel(build, payoff, device):
    spot = leaf(102.0, device)
    _, (slope,) = build(spot).greeks(on_stored_paths(payoff), M, [spot], key=1)
    assert_covers(slope, *difference(build, payoff, device))
    plain = build(spot.detach()).expectation(on_stored_paths(payoff), M, key=1).mean
    assert build(spot).expectation(on_stored_paths(payoff), M, key=1).mean == plain


def test_what_twins_cannot_give_is_refused():
    spot = leaf(102.0)
    one_sided = on_stored_paths(lambda q: survives(q) & ((q.x.amin(1) - 90).relu() > 0))
    with pytest.raises(NotImplementedError, match="atom at its boundary"):
        watched(spot).greeks(one_sided, 4096, [spot], key=1)
    mean = watched(spot).expectation(on_stored_paths(survives), 64, key=1).mean
    (slope,) = torch.autograd.grad(mean, spot, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"second derivative .* statistic 'hit'"):
        torch.autograd.grad(slope, spot)


def test_a_payoff_that_ignores_the_jump_keeps_its_second_derivative():
    def mean(spot):
        return watched(spot).expectation(on_stored_paths(lambda q: last(q.x) ** 2), 64, key=1).mean

    spot = leaf(102.0)
    torch.testing.assert_close(torch.func.hessian(mean)(spot), 2 * mean(spot) / spot**2)


def test_a_jump_in_the_kernel_under_compile(device):
    spot = leaf(102.0, device)
    process = watched(spot)
    mean = compiled(lambda: process.expectation(survives, M, key=1).mean)()
    assert mean == watched(spot.detach()).expectation(on_stored_paths(survives), M, key=1).mean
    truth, _ = difference(watched, survives, device)
    assert torch.autograd.grad(mean, spot)[0].item() == pytest.approx(truth, rel=0.1)


@ROUTES
def test_an_intensity_that_comes_to_zero_has_a_first_derivative_and_no_second(route):
    def mean(intensity, level):
        def declare(family, t, level):
            return family.running_sum(family.poisson(intensity(family.normal() - level)))

        return p.Recursion(declare, 2, params={"level": level}).expectation(route(last), M, key=1).mean

    level = leaf(0.0)
    (slope,) = torch.autograd.grad(mean(torch.relu, level), level, create_graph=True)
    assert slope.item() == pytest.approx(-0.5, abs=0.03)
    with pytest.raises(NotImplementedError, match="second derivative"):
        slope.backward()
    (slope,) = torch.autograd.grad(mean(lambda x: (0.2 * x).exp(), level), level, create_graph=True)
    assert torch.autograd.grad(slope, level)[0].item() == pytest.approx(0.04 * math.exp(0.02), rel=0.15)
