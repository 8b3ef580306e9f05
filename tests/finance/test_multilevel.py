"""Multilevel Monte Carlo: the rates of its levels, its prices and Greeks, its target and its refusals."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from catalogue.table import DEFAULTS, EXAMPLES
from torch_tensor0 import processes as p
from torch_tensor0.finance import DiscountCurve, fixed_levels, multilevel
from torch_tensor0.modelling._refinement import obstacle_to_coupling, refined
from torch_tensor0.processes._process import definition_of, values_of
from torch_tensor0.sampling._sampler import Sampler

# Black and Scholes at the money, for a spot of 100, a volatility of 0.2, no rate and a year.
DENSITY = math.exp(-0.005) / math.sqrt(2 * math.pi)
DELTA = 0.5 + 0.5 * math.erf(0.1 / math.sqrt(2))
CALL = 100 * (2 * DELTA - 1)


def call(s):
    return (s[..., -1] - 100).relu()


def digital(s):
    return s[..., -1] > 100


def leaves(device, *values):
    return [torch.tensor(value, device=device, requires_grad=True) for value in values]


def euler(n=2, sigma=0.2, spot=100.0, **options):
    return p.Gbm(0.0, sigma, n, spot, scheme="euler", **options)


def milstein(n, **options):
    return p.Sde(lambda t, x: 0.05 * x, lambda t, x: 0.2 * x, 100.0, n, scheme="milstein", **options)


def heston(n, scheme, **options):
    return p.Heston(2.0, 0.04, 0.2, -0.7, 0.0, n, 100.0, scheme=scheme, **options)


def is_near(estimate, truth, most_error, bias=0.0):
    mean, stderr = (each.cpu().double() for each in estimate)
    return bool(
        ((mean - torch.as_tensor(truth)).abs() <= 4 * stderr + bias).all() and (stderr < most_error).all()
    )


def jumping(size):
    """Euler steps of a price with Poisson jumps, whose log sizes in a step add up to ``size``."""

    def declare(family, t, rate):
        x, h = family.state(100.0), family.step_size(t)
        diffused = x * (1 + 0.2 * h.sqrt() * family.normal())
        family.advance(x, diffused * size(family, family.poisson(rate * h)).exp())
        return x

    return lambda n, rate=1.0, **options: p.Recursion(declare, n, params={"rate": rate}, **options)


def by_quantiles(family, t):
    """A walk whose steps are a uniform and an exponential, with equal variances."""
    shock = 12**0.5 * (family.uniform() - 0.5) + (family.exponential() - 1)
    return family.running_sum(family.step_size(t).sqrt() * shock)


normal_jumps = jumping(lambda family, count: 0.2 * count.sqrt() * family.normal() - 0.1 * count)
gamma_jumps = jumping(lambda family, count: -0.2 * family.gamma(count))
looped_jumps = jumping(lambda family, count: family.sums(count, lambda: [0.4 * family.uniform() - 0.3])[0])
AREA = {"area": p.TimeIntegral()}
RATES = {
    "euler": (euler, call, 1.0),
    "milstein": (milstein, call, 2.0),
    "digital": (euler, digital, 0.5),
    "heston": (lambda n, **more: heston(n, "euler", **more), lambda q: call(q.s), 1.0),
    "qe": (lambda n, **more: heston(n, "qe", **more), lambda q: call(q.s), 1.0),
    "asian": (
        lambda n, **more: p.Gbm(0.0, 0.2, n, 100.0, statistics=AREA, **more),
        lambda q: call(q.area),
        2.0,
    ),
    "normal jumps": (normal_jumps, call, 1.0),
    "gamma jumps": (gamma_jumps, call, 1.0),
    "looped jumps": (looped_jumps, call, 1.0),
}


@pytest.mark.parametrize("name", RATES)
def test_the_variances_fall_at_the_rate_of_the_scheme_and_the_payoff(name, device):
    build, f, rate = RATES[name]
    levels = fixed_levels(build(9, device=device), f, [512] + [40_000] * 5, key=1).levels
    assert [level.steps for level in levels] == [8, 16, 32, 64, 128, 256]
    slope = np.polyfit(range(5), [math.log2(level.variance) for level in levels[1:]], 1)[0]
    assert abs(slope + rate) < 0.15


def test_a_level_has_the_mean_and_the_variance_of_coupled_euler_steps(device, dtype):
    # With a = 1 + h / 2, a fine pair of factors is (a + u)(a + v), and the coarse one is 1 + h + u + v.
    process = p.Gbm(1.0, 0.5, 2, scheme="euler", device=device, dtype=dtype)
    level = fixed_levels(process, lambda x: x[:, -1], [512, 200_000, 512], key=1).levels[1]
    assert level.mean.dtype == dtype
    assert level.mean.device == process.device
    assert level.mean.item() == pytest.approx(0.25, abs=3e-3)
    assert level.variance.item() == pytest.approx(2 * 0.25 * 0.125 + 0.125**2, rel=0.02)


def test_uniforms_and_exponentials_keep_their_laws_and_are_coupled(device):
    def powers(x):
        return torch.stack([x[:, -1] ** power for power in (1, 2, 3)], 1)

    levels = fixed_levels(p.Recursion(by_quantiles, 2, device=device), powers, [200_000] * 3, key=1).levels
    level = levels[1]
    # The third moment of n such steps is 2 / sqrt(n).
    assert is_near((level.mean, (level.variance / level.paths).sqrt()), [0, 0, 2**0.5 - 2], 0.03)
    assert level.variance[0] < 0.1 * levels[0].variance[0]


def test_a_call_and_its_greeks_are_those_of_black_and_scholes(device):
    spot, sigma, strike = leaves(device, 100.0, 0.2, 100.0)
    found = multilevel(
        euler(2, sigma, spot),
        lambda s: (s[:, -1] - strike).relu(),
        0.01,
        wrt=[spot, sigma, strike],
        greek_errors=[1e-3, 0.1, 1e-3],
        key=1,
    )
    assert abs(found.estimate.mean - CALL) < 0.03
    assert found.estimate.stderr**2 + found.bias**2 <= 0.01**2
    assert is_near(found.greeks[0], DELTA, 1e-3, bias=5e-4)
    assert is_near(found.greeks[1], 100 * DENSITY, 0.1, bias=0.05)
    assert is_near(found.greeks[2], DELTA - 1, 1e-3, bias=5e-4)
    assert found.greeks[1].stderr ** 2 + found.greek_biases[1] ** 2 <= 0.1**2


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_digital_has_the_greeks_of_its_mean(is_fused, device):
    def f(s):
        return digital(s if is_fused else s + 0 * (s / 1000).erfinv())

    spot, sigma = leaves(device, 100.0, 0.2)
    process = euler(5, sigma, spot)
    assert (process.device_fallback(f) is None) == is_fused
    found = multilevel(process, f, 2e-3, wrt=[spot, sigma], key=1)
    assert abs(found.estimate.mean - (1 - DELTA)) < 6e-3
    assert is_near(found.greeks[0], DENSITY / 20, 8e-4)
    assert is_near(found.greeks[1], -DENSITY / 2, 0.02, bias=0.005)


def test_a_running_minimum_becomes_a_continuous_barrier(device):
    def survival(start, barrier):  # By reflection.
        room, cdf = (start / barrier).log() / 0.2, Normal(0.0, 1.0).cdf
        return cdf(room - 0.1) - start / barrier * cdf(-room - 0.1)

    def survives(paths):
        return paths.low[:, -1] > 85

    (spot,), (start,) = leaves(device, 100.0), leaves("cpu", 100.0)
    process = p.Gbm(0.0, 0.2, 5, spot, statistics={"low": p.RunningMin()})
    found, exact = multilevel(process, survives, 0.01, key=1), survival(start, 85).item()
    assert abs(found.estimate.mean - exact) < 0.025 < found.levels[0].mean - exact
    # On 64 steps the barrier is in effect a little lower (Broadie, Glasserman and Kou 1997).
    (delta,) = torch.autograd.grad(survival(start, 85 * math.exp(-0.5826 * 0.2 / 8)), start)
    assert is_near(fixed_levels(process, survives, [30_000] * 5, wrt=[spot], key=1).greeks[0], delta, 1.5e-3)


def test_the_continuous_asian_call_of_linetsky_2004(device):
    process = p.Gbm(0.05, 0.5, 2, 2.0, statistics=AREA, device=device)
    found = multilevel(process, lambda q: math.exp(-0.05) * (q.area[:, -1] - 2).relu(), 3e-4, key=1)
    assert abs(found.estimate.mean - 0.2464156905) < 9e-4


@pytest.mark.parametrize("scheme", ["euler", "qe"])
def test_the_heston_call_of_broadie_and_kaya_2006(scheme, device):
    process = p.Heston(2.0, 0.09, 1.0, -0.3, 0.05, 11, 100.0, t=5.0, scheme=scheme, device=device)
    found = multilevel(process, lambda q: math.exp(-0.25) * call(q.s), 0.15, at=[-1], key=1)
    assert abs(found.estimate.mean - 34.9997584) < 0.45


@pytest.mark.parametrize("rate", [0.0, 2.0])
@pytest.mark.parametrize(
    ("build", "growth"),
    [
        (normal_jumps, math.expm1(-0.08)),
        (gamma_jumps, -1 / 6),
        (looped_jumps, (math.exp(0.1) - math.exp(-0.3)) / 0.4 - 1),
    ],
    ids=["normal", "gamma", "looped"],
)
def test_coupled_jumps_keep_their_law_and_the_slope_in_their_rate(build, growth, rate, device):
    (moving,) = leaves(device, rate)
    found = fixed_levels(build(2, moving), lambda x: x[:, -1], [100_000] * 3, wrt=[moving], key=1)
    mean = 100 * math.exp(rate * growth)
    assert is_near(found.estimate, mean, 0.2)
    assert is_near(found.greeks[0], growth * mean, 0.2)


def test_the_switch_of_qe_counts_on_both_grids(device):
    def estimates(run, n):
        (sigma,) = leaves(device, 0.5)
        return run(p.Cir(1.5, 0.04, sigma, n, 0.04, scheme="qe"), lambda v: v[:, -1] > 0, [sigma])

    found = estimates(lambda cir, f, wrt: fixed_levels(cir, f, [200_000] * 3, wrt=wrt, key=1), 3)
    _, (slope,) = estimates(lambda cir, f, wrt: cir.greeks(f, 400_000, wrt, key=2), 9)
    assert is_near(found.greeks[0], slope.mean.item(), 0.1, bias=3 * slope.stderr.item())


def test_the_root_mean_square_error_over_keys_meets_the_target():
    process = p.Gbm(0.5, 0.2, 2, scheme="euler")
    runs = [multilevel(process, lambda x: x[:, -1], 4e-3, key=key) for key in range(40)]
    errors = torch.stack([run.estimate.mean - math.exp(0.5) for run in runs])
    assert 2e-3 < errors.square().mean().sqrt() < 4.4e-3  # Forty runs tell it to a tenth.
    for run in runs:
        steps = run.levels[-1].steps
        assert run.bias == pytest.approx(math.exp(0.5) - (1 + 0.5 / steps) ** steps, rel=0.3)


def test_it_takes_a_fraction_of_the_steps_of_one_level():
    found = multilevel(milstein(2), call, 0.01, key=1)
    steps = sum(1.5 * level.steps * level.paths for level in found.levels)
    single = found.levels[-1].steps * found.levels[0].variance / found.estimate.stderr**2
    assert single > 10 * steps


@pytest.mark.parametrize(
    ("drift", "integrals"),
    [
        (lambda t: t * t, [0.25**3 / 3, 1 / 3]),
        (p.PerStep([0.4, -0.2]), [0.1, -0.05]),
        (p.PerStep([0.0, 0.4, -0.8]), [0.05, -0.1]),
    ],
    ids=["function", "by step", "by point"],
)
def test_parameters_that_change_with_time_on_an_uneven_grid(drift, integrals, device):
    process = p.Gbm(drift, 0.0, 3, times=[0.0, 0.25, 1.0], scheme="euler", device=device, dtype=torch.float64)
    found = multilevel(process, lambda x: x, 2e-4, at_times=[0.25, 1.0], key=1)
    assert is_near(found.estimate, np.exp(integrals), 1e-9, bias=2e-4)


def test_a_discount_curve_is_integrated_on_each_grid(device):
    (discounts,) = leaves(device, [0.99, 0.8])
    process = p.Gbm(DiscountCurve([0.3, 1.0], discounts), 0.1, 2, scheme="euler")
    found = multilevel(process, lambda x: x[:, -1], 2e-3, wrt=[discounts], greek_errors=4e-3, key=1)
    assert is_near(found.estimate, 1 / 0.8, 2e-3, bias=1e-3)
    assert is_near(found.greeks[0], [0, -1 / 0.64], 4e-3, bias=2e-3)


def test_vectors_and_correlations_that_change_with_time(device):
    sigma = p.PerStep([[0.1, 0.4], [0.5, 0.2]])
    rho = p.PerStep([[[1.0, 0.9], [0.9, 1.0]], [[1.0, -0.5], [-0.5, 1.0]]])
    process = p.MultiGbm(0.0, sigma, rho, 3, 1.0, device=device)
    found = fixed_levels(process, lambda x: x[..., 1:].prod(1), [50_000, 512, 512], key=1)
    assert is_near(found.estimate, np.exp([0.018, -0.007]), 3e-3)
    assert found.levels[2].variance.max() < 1e-10  # The steps are exact.


def test_a_curve_on_the_grid_has_a_vega_for_each_of_its_steps(device):
    (sigmas,) = leaves(device, [0.1, 0.4])
    process = p.GbmIh(0.0, 0.0, 3, sigmas=sigmas, scheme="euler")
    found = multilevel(process, lambda x: x[:, -1].square(), 1e-3, wrt=sigmas, key=1)
    assert is_near(found.estimate, math.exp(0.085), 1e-3, bias=5e-4)
    assert is_near(found.greeks[0], [0.1 * math.exp(0.085), 0.4 * math.exp(0.085)], 0.01, bias=3e-3)


@pytest.mark.parametrize("sampler", ["independent", "antithetic"])
def test_every_entry_of_a_batch_and_a_dict_meets_the_target(sampler, device):
    spot, sigma = leaves(device, 100.0, [0.1, 0.2])
    found = multilevel(
        euler(3, sigma, spot, sampler=sampler),
        lambda s: {"call": call(s), "prices": s[..., 1:]},
        np.float32(0.05),
        wrt=[spot, sigma],
        jacobian=True,
        key=1,
    )
    assert is_near(found.estimate["call"], [3.98776, CALL], 0.05, bias=0.025)
    assert is_near(found.estimate["prices"], torch.full((2, 2), 100.0), 0.05)
    assert is_near(found.greeks[0]["prices"], torch.ones(2, 2), 1e-3, bias=1e-6)
    assert is_near(found.greeks[1]["call"], [[39.8444, 0], [0, 100 * DENSITY]], 0.5, bias=0.1)
    assert found.bias["prices"].shape == found.levels[1].variance["prices"].shape == (2, 2)


@pytest.mark.parametrize("is_traced", [True, False])
def test_an_sde_that_captures_a_tensor(is_traced, device):
    (speed,) = leaves(device, 1.0)

    def drift(t, x):
        return -speed * x + (0 if is_traced else 0 * (x / 100).erfinv())

    process = p.Sde(drift, lambda t, x: 0.1, [1.0, 2.0], 2, device=device)
    assert process.device_ready() == is_traced
    found = fixed_levels(process, lambda x: x[:, -1].sum(-1), [2048] * 3, wrt=[speed], key=1)
    assert is_near(found.estimate, 3 * 0.75**4, 5e-3)
    assert is_near(found.greeks[0], -3 * 0.75**3, 5e-3)


def flat(paths):
    return torch.cat([each.flatten(1) for each in ([paths] if torch.is_tensor(paths) else paths)], 1)


@pytest.mark.parametrize("example", DEFAULTS, ids=str)
def test_a_refined_model_is_the_one_built_on_that_grid(example):
    process = example.build(3, dtype=torch.float64)
    if not obstacle_to_coupling(definition_of(process)):
        sampler = Sampler(*refined(definition_of(process), values_of(process), 2, None))
        found = sampler.result(sampler.run(sampler.draw(torch.tensor([1, 0]), 4), None))
        torch.testing.assert_close(
            flat(found), flat(example.build(5, dtype=torch.float64).sample_par(4, key=1))
        )


def test_a_rare_payout_is_waited_for():
    found = multilevel(p.Bm(2), lambda x: 1000.0 * (x[:, -1] > 4.2), 5e-3, key=1)
    assert is_near(found.estimate, 500 * math.erfc(4.2 / math.sqrt(2)), 5e-3)


def test_keys_repeat_a_run_and_levels_are_independent():
    process = euler(3, seed=7)
    first, second = multilevel(process, call, 0.1), multilevel(process, call, 0.1)
    assert first.estimate.mean != second.estimate.mean
    with torch.inference_mode():
        again = fixed_levels(process, call, np.array([level.paths for level in first.levels]), key=7)
    torch.testing.assert_close(again.estimate, first.estimate)
    torch.testing.assert_close(
        first.levels[0].mean, process.expectation(call, first.levels[0].paths, key=7).mean
    )
    # On one key, level 2 of a grid would be level 1 of the grid with twice its steps.
    finer = fixed_levels(euler(5), call, [512, first.levels[2].paths, 512], key=7)
    assert abs(finer.levels[1].mean - first.levels[2].mean) > 1e-5


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: p.Garch(0.1, [0.1], [0.8], 9), "part of the model"),
        (lambda: p.Poisson(1.0, 9), "part of the model"),
        (lambda: p.Fbm(0.3, 9), "memory"),
        (lambda: p.RlFBm(0.3, 9, scheme="lift"), "approximates its kernel"),
        (
            lambda: next(
                each for each in EXAMPLES if each.model is p.LevyDiffusion and each.build().device_fallback()
            ).build(),
            "torch draws",
        ),
        (lambda: euler(1), "one point"),
        (lambda: euler(spot=p.PerPath([90.0, 110.0])), "PerPath values of x0"),
        (lambda: euler(sampler="sobol"), "Sobol"),
        (lambda: euler(statistics={"sum": p.RunningSum()}), "Use TimeIntegral"),
    ],
)
def test_what_has_no_coupled_grids_is_refused(build, words):
    process = build()
    with pytest.raises(ValueError, match=words):
        multilevel(process, call, 0.1)


def test_a_target_out_of_reach_and_bad_arguments_are_errors():
    with pytest.raises(ValueError, match=r"max_level = 3, with 8 steps, the bias of f is still about"):
        multilevel(p.Gbm(1.0, 0.0, 2, scheme="euler"), lambda x: x[:, -1], 1e-3, max_level=3)
    for target in (1e-7, 1e-300):
        with pytest.raises(ValueError, match=r"steps or more, but max_steps is 1e\+12"):
            multilevel(euler(), call, target)
    with pytest.raises(ValueError, match="not finite on some paths of level 0"):
        multilevel(euler(sigma=2.0), lambda s: s[:, -1].log(), 0.1)
    for target in (0, math.nan, math.inf, "0.1", [0.1], True):
        with pytest.raises(ValueError, match="target_error must be a finite number above 0"):
            multilevel(euler(), call, target)
    with pytest.raises(ValueError, match=r"greek_errors is 0\.1, but wrt has 0 tensors"):
        multilevel(euler(), call, 0.1, greek_errors=0.1)
    with pytest.raises(ValueError, match="a number for each of 3 to 31 levels"):
        fixed_levels(euler(), call, 1000)
    with pytest.raises(ValueError, match="level 30 would have"):
        fixed_levels(euler(9), call, [1] * 31)
    with pytest.raises(TypeError, match="process must be a model"):
        multilevel(call, euler(), 0.1)
    with pytest.raises(TypeError, match="f must be real"):
        multilevel(euler(), lambda s: 1j * s, 0.1)
    with pytest.raises(RuntimeError, match="pass wrt"):
        torch.func.grad(lambda spot: multilevel(euler(spot=spot), call, 0.1).bias)(torch.tensor(100.0))
