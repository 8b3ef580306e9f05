"""The law of each stochastic volatility and correlation model."""

import cmath
import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from support.checks import assert_mean, assert_same_bits
from support.closed_forms import heston_characteristic, tensors
from support.laws import assert_close, assert_law, assert_moments, assert_transform, final, phi, whole

from catalogue.jumps import shifted_lognormal
from catalogue.markets import FOUR_DRIVERS
from models.test_rates import gaussian_bond
from torch_tensor0 import Expr
from torch_tensor0 import processes as p

# Far from the Feller condition, where flooring the carried variance gives a mean of 0.068.
HARD = {"kappa": 0.5, "theta": 0.04, "sigma": 1.0, "rho": -0.9, "v0": 0.04}


def heston_cf(u, kappa, theta, sigma, rho, v0, t=1.0):
    return complex(heston_characteristic(*tensors(u, kappa, theta, sigma, rho, v0, t)))


def hard_variances(device):
    kappa, theta, sigma, rho, v0 = HARD.values()
    common = {"n": 101, "device": device}
    return {
        "HestonLog": lambda: p.HestonLog(0.0, kappa=kappa, theta=theta, xi=sigma, rho=rho, **common),
        "DoubleHeston": lambda: p.DoubleHeston(kappa, theta, sigma, rho, 1, 0, 0, 0, 0.0, **common),
        "Heston2D": lambda: p.Heston2D(0, v0, 0, theta, kappa, sigma, [0, rho, 0, 0, 0, 0], **common),
        "HestonSlv": lambda: p.HestonSlv(kappa, theta, sigma, rho, 0.0, 1.0, 1.0, **common),
        "BatesSvj": lambda: p.BatesSvj(1, 0, 0.1, kappa * theta, kappa, sigma, rho, mu=0, **common),
        "Bates1996": lambda: p.Bates1996(1, None, kappa * theta, kappa, sigma, rho, -0.1, mu=0, **common),
        "Hkde": lambda: p.Hkde(0, kappa, theta, sigma, rho, v0, 1, 0.4, 10, 5, **common),
    }


@pytest.mark.parametrize("model", list(hard_variances("cpu")))
def test_no_relative_of_heston_floors_its_variance(device, model):
    assert_mean(final(hard_variances(device)[model](), 2**15)[1], 0.04)


def test_heston_log(device):
    common = {"n": 9, "device": device}
    assert_same_bits(
        whole(p.HestonLog(b=0.03, kappa=2, theta=0.04, xi=0.5, rho=-0.5, **common), 99),
        whole(p.Heston(2, 0.04, 0.5, -0.5, 0.03, **common), 99),
    )
    s = final(p.HestonLog(b=0.03, kappa=2, theta=0.04, xi=0, rho=-0.5, **common)).s
    assert_law(s.log(), stats.norm(0.01, 0.2))


def test_two_factors_that_share_their_dynamics_are_one(device):
    s = final(
        p.DoubleHeston(1.5, 0.03, 0.6, -0.7, 1.5, 0.05, 0.6, -0.7, 0.05, 33, 1.0, 0.02, 0.06, device=device)
    ).s
    assert_transform(s.log(), 4, cmath.exp(0.2j) * heston_cf(4, 1.5, 0.08, 0.6, -0.7, 0.08))


@pytest.mark.parametrize(("scheme", "n"), [("qe", 33), ("euler", 129)])
def test_four_heston_factors(device, scheme, n):
    factors = {
        "kappa": [0.5, 1, 2, 4],
        "theta": [0.04, 0.02, 0.03, 0.01],
        "sigma": [0.4, 0.3, 0.5, 0.2],
        "rho": [-0.9, 0.3, -0.5, 0],
        "v0": [0.02, 0.03, 0.01, 0.04],
    }
    s, v = final(p.MultifactorHeston(**factors, mu=0.05, n=n, scheme=scheme, device=device), 2**15)
    rows = list(zip(*factors.values(), strict=True))
    assert_transform(s.log(), 4, cmath.exp(0.2j) * math.prod(heston_cf(4, *row) for row in rows))
    assert_mean(v, torch.tensor([theta + (v0 - theta) * math.exp(-kappa) for kappa, theta, _, _, v0 in rows]))


def test_one_and_two_factors_are_the_named_models(device):
    common = {"n": 9, "device": device, "dtype": "f64"}
    assert_close(
        whole(p.MultifactorHeston([0.05], 2, 0.04, 0.5, -0.5, 0.03, **common), 99).s,
        whole(p.Heston(2, 0.04, 0.5, -0.5, 0.03, v0=0.05, **common), 99).s,
    )
    two = p.MultifactorHeston([0.04, 0.09], [2, 1], [0.04, 0.09], 0.5, [-0.5, 0.2], 0.03, **common)
    assert_close(
        whole(two, 99).s, whole(p.DoubleHeston(2, 0.04, 0.5, -0.5, 1, 0.09, 0.5, 0.2, 0.03, **common), 99).s
    )


def test_each_of_two_assets_is_heston(device):
    rho = [0.2, -0.7, 0.1, -0.1, 0.4, 0.3]
    x1, _, x2, _ = final(
        p.Heston2D([0, 1], [0.04, 0.09], 0, [0.06, 0.05], [1, 2], [0.5, 0.6], rho, 129, device=device), 2**15
    )
    assert_transform(x1, 4, heston_cf(4, 1, 0.06, 0.5, -0.7, 0.04))
    assert_transform(x2 - 1, 4, heston_cf(4, 2, 0.05, 0.6, 0.4, 0.09))
    x1, _, x2, _ = final(p.Heston2D(0, 1, 0.5, 1, 1, 0, rho, 3, device=device))
    assert_mean(x1 * x2, 0.3)


def test_stochastic_local_volatility(device):
    common = {"n": 33, "device": device, "dtype": "f64"}
    assert_close(
        whole(p.HestonSlv(2, 0.04, 0.5, -0.5, 0.03, 0.6, 1, scheme="euler", **common), 99),
        whole(p.Heston(2, 0.04, 0.3, -0.5, 0.03, scheme="euler", **common), 99),
        1e-8,
    )
    assert_mean(
        final(
            p.HestonSlv(2, 0.04, 0.5, -0.5, 0.03, 1, 1.5 - (Expr.x() + Expr.t()).tanh(), 9, device=device)
        ).s,
        math.exp(0.03),
    )
    local = p.HestonSlv(2, 0.04, 0.5, -0.5, 0.03, 0, lambda t, s: s**-0.5, 129, device=device)
    assert local.device_ready()
    assert (
        stats.ks_2samp(final(local, 2**15).s, final(p.Cev(0.03, 0.2, 0.5, 2, device=device), key=2)).pvalue
        > 1e-6
    )


@pytest.mark.parametrize("spots", [1, 2, 7, 40])
def test_a_leverage_table_is_bilinear_inside_and_flat_outside(device, spots):
    knots, times = (
        0.7 + 0.7 * torch.linspace(0, 1, spots, dtype=torch.float64) ** 2,
        torch.tensor([0.2, 0.3, 0.75]).double(),
    )
    values = (0.5 + torch.rand(3, spots, dtype=torch.float64)).requires_grad_()

    def hats(axis, x):
        return torch.from_numpy(
            np.stack([np.interp(x.detach().cpu(), axis, unit) for unit in np.eye(len(axis))], -1)
        )

    def in_torch(t, s):
        left = torch.searchsorted(knots, s.detach().cpu().contiguous()).clamp(1, max(spots - 1, 1)) - 1
        row, right = hats(times, t) @ values, (left + 1).clamp(max=spots - 1)
        share = ((s.cpu() - knots[left]) / (knots[right] - knots[left]).clamp(min=1e-9)).clamp(0, 1)
        return (row[left] + share * (row[right] - row[left])).to(device)

    tabled, stepped = (
        p.HestonSlv(2, 0.09, 0.2, -0.5, 0.03, 1, leverage, 12, device=device, dtype="f64")
        for leverage in ((knots, times, values), in_torch)
    )
    assert (tabled.device_ready(), stepped.device_ready()) == (True, False)
    prices = [process.sample_par(300, key=1).s for process in (tabled, stepped)]
    assert_close(*prices, 1e-9)
    assert_close(*(torch.autograd.grad(s.square().sum(), values)[0] for s in prices), 1e-7)


def test_heston_under_stochastic_rates(device):
    process = p.HestonHullWhite2F(
        1, 0.06, 0.5, 0.03, 0.5, 0.05, 0.04, 0.2, FOUR_DRIVERS, 129, 2.0, 0.04, 0.02, device=device
    )
    s, _, _, _, integral = final(process, 2**15)
    discounted = s * (-integral).exp()
    assert_mean(discounted, 2.0)
    assert_transform((discounted / 2).log(), 4, heston_cf(4, 1, 0.06, 0.5, -0.6, 0.04))
    assert_mean((-integral).exp(), gaussian_bond(0.03, 0.5, 0.05, 0.04, -0.4, 0.2, 0.02, 1.0))


def test_bates_models(device):
    growth = math.expm1(-0.1 + 0.02)
    expected = heston_cf(4, 2, 0.06, 0.5, -0.7, 0.06) * cmath.exp(
        0.12j + 3 * (cmath.exp(-0.4j - 0.32) - 1 - 4j * growth)
    )
    sizes = shifted_lognormal(-0.1, 0.2, -1.0, 1.0, validate_args=True)
    relative = p.Bates1996(3, None, 0.12, 2, 0.5, -0.7, sizes, 129, b=0.03, device=device)
    assert relative.device_ready()
    for process in (p.BatesSvj(3, -0.1, 0.2, 0.12, 2, 0.5, -0.7, 33, b=0.03, device=device), relative):
        s, v = final(process, 2**15)
        assert_mean(s, math.exp(0.03))
        assert_mean(v, 0.06)
        assert_transform(s.log(), 4, expected)
    common = {"n": 9, "device": device, "dtype": "f64"}
    assert_close(
        whole(p.BatesSvj(0, -0.1, 0.2, 0.12, 2, 0.5, -0.7, mu=0.03, **common), 9),
        whole(p.Heston(2, 0.06, 0.5, -0.7, 0.03, **common), 9),
    )
    assert_close(
        whole(p.Bates1996(0, None, 0.12, 2, 0.5, -0.7, sizes, mu=0.03, **common), 9),
        whole(p.Heston(2, 0.06, 0.5, -0.7, 0.03, **common), 9),
    )


def test_the_compensator_of_bates_follows_its_law(device):
    s = final(p.Bates1996(2, None, 0.12, 2, 0.5, -0.7, -0.1, 3, mu=0.05, device=device)).s
    assert_mean(s, math.exp(0.05))
    assert s.min() > 0


def test_heston_with_double_exponential_jumps(device):
    s = final(p.Hkde(0.03, 2, 0.06, 0.5, -0.7, 0.04, 3, 0.4, 10, 5, 33, device=device)).s
    growth = 4 / 9 + 3 / 6 - 1
    assert_mean(s, math.exp(0.03))
    assert_transform(
        s.log(),
        4,
        heston_cf(4, 2, 0.06, 0.5, -0.7, 0.04)
        * cmath.exp(0.12j + 3 * (4 / (10 - 4j) + 3 / (5 + 4j) - 1 - 4j * growth)),
    )


@pytest.mark.parametrize(("scheme", "n"), [("exact", 2), ("exact", 9), ("midpoint", 65), ("euler", 257)])
def test_bns(device, scheme, n):
    s, v = final(p.Bns(0.05, 1.5, 0.03, 2, 1.5, n, jump_rate=30, rho=-2, scheme=scheme, device=device), 2**15)
    assert_mean(s, math.exp(0.03))
    assert_mean(v, 0.05 * math.exp(-1.5) - 0.1 * math.expm1(-1.5))


def test_bns_decays_its_jumps_within_a_step(device):
    assert_law(
        final(p.Bns(0.05, 2.0, 0.0, 1.5, 1.0, 6, t=10, jump_rate=20, device=device)).v,
        stats.gamma(1.5, scale=1 / 20),
    )


@pytest.mark.parametrize("zeta", [0.5, 3.0], ids=["feller", "below one degree of freedom"])
@pytest.mark.parametrize(("alpha", "j"), [(1.5, 64), (1.0, 8), (0.4, 256)])
def test_svcgmy_moments(device, alpha, j, zeta):
    x, v = final(p.Svcgmy(2, 6, alpha, 1.5, 0.5, zeta, 0.0, 33, j, v0=1.0, device=device), 2**15)
    assert_moments(x, 0.0, 0.5 + 0.5 * phi(1.5, 1))
    assert_mean(v, 0.5 + 0.5 * math.exp(-1.5))
    loaded = final(p.Svcgmy(2, 6, alpha, 1.5, 0.5, zeta, -0.4, 33, j, 0.3, 1.0, device=device), 99).x
    assert_close(loaded, 0.3 + x[:99] - 0.4 * (v[:99] - 1), 1e-5)


def test_svcgmy_at_a_constant_variance_is_tempered_stable(device):
    def side(rate, u):
        return special.gamma(-0.7) * ((rate - 1j * u) ** 0.7 - rate**0.7 + 0.7j * u * rate**-0.3)

    scale = 1 / (special.gamma(1.3) * (2**-1.3 + 6**-1.3))
    x = final(p.Svcgmy(2, 6, 0.7, 1.5, 1.0, 0.0, 0.0, 5, 200, device=device)).x
    assert_transform(x, 1.5, cmath.exp(scale * (side(2, 1.5) + side(6, -1.5))))


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_sabr(device, beta):
    f, v = final(p.Sabr(0.5, beta, -0.4, 65, 1.0, 0.3, device=device))
    assert_mean(v * v, 0.09 * math.exp(0.25))
    assert_mean(f, 1.0)
    if beta == 0:
        assert_mean((f - 1) ** 2, 0.09 * math.expm1(0.25) / 0.25)


def test_sabr_is_absorbed_at_zero_like_cev(device):
    f = final(p.Sabr(0.0, 0.5, 0.0, 513, 0.5, device=device), 2**14).f
    assert f.min() == 0
    assert_mean(f == 0, math.exp(-1), 0.015)


def test_sabr_with_knots(device):
    f, v = final(
        p.MultifactorSabr(
            [0.3, 0.7], [0.0, 1.0, 0.5], [-0.3, 0.2, 0.0], [0.2, 0.8, 0.4], 11, v0=0.6, device=device
        )
    )
    variance = 0.3 * 0.04 + 0.4 * 0.64 + 0.3 * 0.16
    assert_law((v / 0.6).log(), stats.norm(-variance / 2, variance**0.5))
    assert f.min() == 0
    assert final(p.MultifactorSabr([0.5], 0.0, 0.0, 0.2, 11, device=device)).f.min() < 0
    common = {"n": 9, "device": device, "dtype": "f64"}
    assert_close(
        whole(p.MultifactorSabr([], [0.5], [-0.3], [0.4], **common), 99),
        whole(p.Sabr(0.4, 0.5, -0.3, **common), 99),
    )


@pytest.mark.parametrize("kappa", [0.0, 3.0])
def test_bergomi(device, kappa):
    s, v = final(p.Bergomi(1.2, 0.03, -0.7, 4, 0.2, kappa=kappa, device=device))
    variance = 1.44 * phi(2 * kappa, 1)
    assert_law((v / 0.04).log(), stats.norm(-variance / 2, variance**0.5))
    assert_mean(s, 100 * math.exp(0.03))
    assert s.min() > 0


def test_bergomi_without_reversion_is_sabr_but_for_a_drift(device):
    common = {"n": 9, "v0": 0.2, "device": device, "dtype": "f64"}
    bergomi, sabr = (
        final(p.Bergomi(1.2, 0.0, -0.7, **common), 99),
        final(p.Sabr(0.6, 1.0, -0.7, **common), 99),
    )
    assert_close(bergomi.v.sqrt(), sabr.v * math.exp(-1.44 / 8))


@pytest.mark.parametrize(
    ("transform", "inverse"), [("tanh", np.arctanh), ("arctan", lambda y: np.tan(np.pi * y / 2) * 2 / np.pi)]
)
def test_transformed_ou(device, transform, inverse):
    rho = final(p.TransformedOU(1.5, 0.4, 0.8, -0.5, transform, 4, device=device))
    assert_law(
        torch.from_numpy(inverse(rho.numpy())),
        stats.norm(0.4 + (inverse(-0.5) - 0.4) * math.exp(-1.5), 0.8 * phi(3, 1) ** 0.5),
    )


@pytest.mark.parametrize("model", [p.VanEmmerich, p.TengSCP])
def test_correlations_settle_to_a_beta_law(device, model):
    rho = final(model(2.0, 0.3, 0.8, -0.5, 501, 5.0, device=device), 2**14)
    assert_law((1 + rho) / 2, stats.beta(2.6 / 0.64, 1.4 / 0.64))


def test_van_emmerich_mean(device):
    assert_mean(
        final(p.VanEmmerich(2.0, 0.3, 0.8, -0.5, 3, scheme="beta", device=device)), 0.3 - 0.8 * math.exp(-2)
    )


def test_a_stochastic_correlation_keeps_the_martingale(device):
    assert_mean(
        final(p.HestonStochCorr(0.03, 1, 0.5, 2, 0.5, 0.3, -0.9, 1, -0.9, 0.3, 0.6, 9, device=device)).s,
        math.exp(0.03),
    )
    common = {"n": 9, "scheme": "euler", "device": device, "dtype": "f64"}
    fixed = whole(p.HestonStochCorr(0.03, 1, 0.04, 2, 0.04, 0.3, -0.6, 1, -0.6, 0, 0, **common), 99)
    assert_close(fixed[:2], tuple(whole(p.Heston(2, 0.04, 0.3, -0.6, 0.03, **common), 99)))
