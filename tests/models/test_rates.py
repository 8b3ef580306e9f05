"""Each model of interest rates against its bond prices. Integrals of paths are by the trapezoid rule."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, linalg, stats
from support.checks import assert_mean
from support.closed_forms import heston_characteristic, tensors
from support.laws import (
    assert_close,
    assert_cumulants,
    assert_law,
    assert_moments,
    assert_transform,
    final,
    phi,
    whole,
)

from catalogue.markets import AFFINE, rising_curve
from torch_tensor0 import Expr
from torch_tensor0 import processes as p


def discounts(rates, t):
    return (-torch.trapezoid(rates, dx=t / (rates.shape[-1] - 1))).exp()


def curve_bond(t):
    """Of `rising_curve`."""
    return math.exp(-0.04 * t + 0.02 * phi(1, t))


def cir_bond(k, level, s, x0, t):
    g = math.sqrt(k * k + 2 * s * s)
    d = (g + k) * math.expm1(g * t) + 2 * g
    return (2 * g * math.exp((k + g) * t / 2) / d) ** (2 * k * level / s**2) * math.exp(
        -2 * x0 * math.expm1(g * t) / d
    )


def affine_bond(matrix, constant, covariance, start, t, slope=(0, 0), level=1.0, jumps=lambda b: 0.0):
    def change(_, y):
        b, half = y[1:], y[1:] @ covariance @ y[1:] / 2
        return [
            np.dot(constant, b) + level * half + jumps(b),
            *(np.transpose(matrix) @ b + half * np.array(slope) - [1, 0]),
        ]

    y = integrate.solve_ivp(change, (0, t), np.zeros(3), rtol=1e-10, atol=1e-12).y[:, -1]
    return math.exp(y[0] + y[1:] @ start)


def covariance_of(sigma1, sigma2, rho):
    return np.array([[sigma1**2, rho * sigma1 * sigma2], [rho * sigma1 * sigma2, sigma2**2]])


def gaussian_bond(k, theta, sigma1, sigma2, rho, b, x0, t):
    return affine_bond([[-theta, 1], [0, -b]], [k, 0], covariance_of(sigma1, sigma2, rho), [x0, 0], t)


def test_vasicek(device):
    variance = 0.01 * (3 - 2 * phi(0.5, 3) + phi(1, 3)) / 0.25
    r = whole(p.Vasicek(0.5, 0.05, 0.1, 33, 0.02, 3, device=device))
    assert_mean(discounts(r, 3), math.exp(-0.15 + 0.03 * phi(0.5, 3) + variance / 2))


def test_ho_lee_reprices_its_curve(device):
    r = whole(p.HoLee(0.05, 33, rising_curve, t=4, device=device))
    assert r[0, 0].item() == pytest.approx(0.02)
    assert_mean(discounts(r, 4), curve_bond(4))
    assert_law(final(p.HoLee(0.05, 3, theta=0.01, t=4, r0=0.02, device=device)), stats.norm(0.06, 0.1))


def test_hull_white_reprices_its_curve(device):
    def theta(t):
        return 0.02 * torch.exp(-t) + 0.8 * rising_curve(t) - 0.01 * torch.expm1(-1.6 * t) / 1.6

    r = whole(p.HullWhite(theta, 0.8, 0.1, 33, 0.02, 4, device=device))
    assert_mean(discounts(r, 4), curve_bond(4))
    assert_moments(r[:, -1], 0.04 - 0.02 * math.exp(-4) + 0.005 * phi(0.8, 4) ** 2, 0.01 * phi(1.6, 4))
    common = {"n": 9, "device": device, "dtype": "f64"}
    assert_close(
        whole(p.HullWhite(0.04, 0.8, 0.1, **common), 9), whole(p.Vasicek(0.8, 0.05, 0.1, **common), 9)
    )


@pytest.mark.parametrize("a", [0.0, 0.8])
def test_black_karasinski(device, a):
    r = final(p.BlackKarasinski(-1.0, a, 0.3, 3, 0.05, device=device))
    assert_law(r.log(), stats.norm(math.log(0.05) * math.exp(-a) - phi(a, 1), 0.3 * phi(2 * a, 1) ** 0.5))


def test_shifted_square_root_rates(device):
    r = whole(p.CirPlusPlus(0.5, 0.06, 0.3, rising_curve, 33, 0.04, 4, device=device), 2**15)
    assert_mean(discounts(r, 4), cir_bond(0.5, 0.06, 0.3, 0.04, 4) * curve_bond(4))
    assert (r >= rising_curve(torch.linspace(0, 4, 33)) - 1e-7).all()
    x = p.Cir(0.5, 0.06, 0.3, 33, 0.04, 4, device=device)
    assert torch.equal(whole(p.CirPlusPlus(0.5, 0.06, 0.3, 0.0, 33, 0.04, 4, device=device), 9), whole(x, 9))
    r = whole(p.Cir2F(x, x, rising_curve), 2**15)
    assert_mean(discounts(r, 4), cir_bond(0.5, 0.06, 0.3, 0.04, 4) ** 2 * curve_bond(4))
    variance = 0.09 * phi(0.5, 4) * (0.04 * math.exp(-2) + 0.015 * phi(0.5, 4))
    assert_moments(r[:, -1], 2 * (0.06 - 0.02 * math.exp(-2)) + 0.04 - 0.02 * math.exp(-4), 2 * variance)


@pytest.mark.parametrize(
    "f0", [rising_curve, rising_curve(torch.linspace(0, 6, 97))], ids=["function", "tensor"]
)
def test_cheyette_reprices_its_curve(device, f0):
    process = p.Cheyette(f0, 0.3, 0.05 + 0.03 * (10 * Expr.x()).tanh(), 97, 6, device=device)
    x, y = (part[:, :49] for part in process.sample_par(2**15, key=1))
    bond = process.zero_bond(3.0, 5.0, x[:, -1], y[:, -1])
    assert_mean(discounts(process.short_rate(process.times[:49], x), 3) * bond, curve_bond(5))
    slope = (
        process.zero_bond(3.0, 4.9, x[:, -1], y[:, -1]) / process.zero_bond(3.0, 5.1, x[:, -1], y[:, -1])
    ).log() / 0.2
    assert_close(process.forward_rate(3.0, 5.0, x[:, -1], y[:, -1]), slope, 1e-4)


def test_cheyette_with_a_constant_volatility_is_hull_white(device):
    x, y = final(p.Cheyette(0.03, 0.3, 0.2, 3, 4, device=device))
    assert y[0].item() == pytest.approx(0.04 * phi(0.6, 4))
    assert_law(x, stats.norm(0.02 * phi(0.3, 4) ** 2, 0.2 * phi(0.6, 4) ** 0.5))


def test_two_factor_hull_white(device):
    theta, b, gap = 0.8, 0.3, 0.5
    own, mixed, other = (phi(z, 4) for z in (2 * theta, theta + b, 2 * b))
    variance = 0.01 * own - 0.8 * 0.005 * (mixed - own) / gap + 0.0025 * (other - 2 * mixed + own) / gap**2
    assert_law(
        final(p.HullWhite2F(0.03, theta, 0.1, 0.05, -0.4, b, 2, 0.02, 4, device=device)).r,
        stats.norm(0.02 * math.exp(-3.2) + 0.03 * phi(theta, 4), variance**0.5),
    )
    r = whole(p.HullWhite2F(0.03, 0.5, 0.1, 0.05, -0.4, 0.5, 33, 0.02, 4, device=device)).r
    assert_mean(discounts(r, 4), gaussian_bond(0.03, 0.5, 0.1, 0.05, -0.4, 0.5, 0.02, 4))
    common = {"n": 9, "device": device, "dtype": "f64"}
    for speed in (0.8, 5000.0):
        assert_close(
            whole(p.HullWhite2F(rising_curve, speed, 0.1, 0, 0, b, **common), 9).r,
            whole(p.HullWhite(rising_curve, speed, 0.1, **common), 9),
        )


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (p.DuffieKan, {}),
        (p.DuffieKan, {"alpha": 0, "beta": 0, "scheme": "exact"}),
        (p.DuffieKanJumpExp, {"beta": 0, "lambda_": 2.0, "jump_scale": 0.5}),
    ],
)
def test_duffie_kan(device, model, changes):
    v = AFFINE | {"sigma1": 0.3, "t": 3.0} | changes
    r, x = whole(model(n=129, **v, device=device), 2**15)
    matrix, constant, start = (
        np.array([[v["a1"], v["b1"]], [v["a2"], v["b2"]]]),
        [v["c1"], v["c2"]],
        [v["r0"], v["x0"]],
    )
    level = -np.linalg.solve(matrix, constant)
    assert_mean(
        torch.stack([r[:, -1], x[:, -1]], 1), torch.tensor(level + linalg.expm(3 * matrix) @ (start - level))
    )

    def jumps(b):
        return v.get("lambda_", 0) * math.expm1(v.get("jump_scale", 0) ** 2 * b[1] ** 2 / 2)

    covariance = covariance_of(v["sigma1"], v["sigma2"], v["rho"])
    assert_mean(
        discounts(r, 3),
        affine_bond(matrix, constant, covariance, start, 3, (v["alpha"], v["beta"]), v["gamma_"], jumps),
    )


def test_duffie_kan_noise_is_the_root_of_w(device):
    r, x = final(p.DuffieKanJumpExp(0, 0, 0.04, 0, 0, 0, 0, 1, 0, 0, 0, 0, 3.0, 0.5, 5, device=device))
    assert_law(r, stats.norm(0, 0.2))
    assert_cumulants(x, 0.0, 0.75, 0.0, 9 * 0.5**4)
    common = {"n": 33, "device": device, "dtype": "f64"}
    affine = p.DuffieKan(1, 0, 0, 0, -1, 0, 0.3, 0.1, 0, 0, 0, 0, r0=0.3, **common)
    assert_close(whole(affine, 99).r, whole(p.Cir(1, 0.3, 0.1, x0=0.3, scheme="euler", **common), 99))


def test_quadratic_gaussian_rates(device):
    process = p.Adg(0.1, 0.8, [0.2, 0.5], rising_curve, 0.3, 0.5, 4, 2, [0.1, -0.2], device=device)
    rows, shift = final(process), 0.04 - 0.02 * math.exp(-1)
    for row, sigma, x0 in zip(rows.T, (0.2, 0.5), (0.1, -0.2), strict=True):
        m, v = x0 * math.exp(-0.8) + 0.1 * phi(0.8, 1), sigma**2 * phi(1.6, 1)
        assert_moments(row, shift + 0.3 * m + 0.5 * (m * m + v), (0.3 + m) ** 2 * v + 0.5 * v * v)
        assert row.min() >= shift - 0.045 - 1e-7
    total = process.short_rate(process.sample_par(9, key=1, at=-1), at=-1)
    assert_close(total.cpu()[:, 0], rows[:9].sum(1) - shift, 1e-6)


def test_hjm_is_free_of_arbitrage_on_any_grid(device):
    r, bond, forward = whole(
        p.Hjm(
            sigma=lambda s, maturity: 0.1 / (1 + s + (maturity - s).sqrt()),
            n=6,
            f0=rising_curve,
            t=5,
            device=device,
        )
    )
    assert bond[0, 0].item() == pytest.approx(curve_bond(5))
    assert_mean((-r[:, :-1].cumsum(1)).exp() * bond[:, 1:], curve_bond(5))
    assert (bond[:, -1] == 1).all()
    assert torch.equal(forward[:, -1], r[:, -1])


def test_hjm_holds_ho_lee_and_hull_white(device):
    common = {"n": 201, "t": 2, "device": device, "dtype": "f64"}
    for sigma in (0.05, torch.full((201, 201), 0.05)):
        assert_close(
            whole(p.Hjm(sigma=sigma, f0=rising_curve, **common), 9).r,
            whole(p.HoLee(0.05, f_T=rising_curve, **common), 9),
            2e-4,
        )
    r = final(p.Hjm(sigma=0.2 * (0.8 * (Expr.t() - Expr.x())).exp(), f0=0.03, **common), 2**14).r
    assert_moments(r, 0.03 + 0.02 * phi(0.8, 2) ** 2, 0.04 * phi(1.6, 2), 0.01)


def test_hjm_with_every_coefficient_has_one_driver(device):
    process = p.Hjm(
        0.01,
        lambda t: 0.02,
        lambda t, maturity: maturity,
        0.03,
        0.1,
        0.005,
        0.04,
        9,
        0.1,
        0.9,
        0.2,
        2.0,
        device=device,
        dtype="f64",
    )
    r, bond, forward = final(process, 99)
    w = (r - 0.12) / 0.02
    assert_close(torch.stack([bond, forward]), torch.stack([0.9 + 2 * (0.06 + 0.1 * w), 0.21 + 0.04 * w]))


def market(count):
    tenor = 0.45 * np.arange(count + 1)
    return (
        tenor,
        np.linspace(0.05, 0.1, count),
        np.linspace(0.4, 0.25, count),
        np.exp(-0.02 * abs(tenor[1:, None] - tenor[1:])),
    )


def assert_reprices_bonds(fixings, l0):
    deflators = (1 / (1 + 0.45 * fixings)).cumprod(1)
    assert_mean(deflators, torch.tensor(np.cumprod(1 / (1 + 0.45 * l0))), 1e-6)
    return deflators


@pytest.mark.parametrize(("scheme", "n"), [("log_euler", 98), ("predictor_corrector", 8)])
def test_twenty_forwards_reprice_bonds_and_caplets(device, scheme, n):
    tenor, l0, sigma, corr = market(20)
    process = p.Lmm(tenor, l0, sigma, n, corr=corr, scheme=scheme, device=device)
    assert process.device_ready()
    fixings = final(process, 2**15)
    deflators, width = assert_reprices_bonds(fixings, l0), (sigma * np.sqrt(tenor[:-1]))[1:]
    black = l0[1:] * (2 * stats.norm.cdf(width / 2) - 1) * np.cumprod(1 / (1 + 0.45 * l0))[1:]
    assert_mean(deflators[:, 1:] * (fixings - torch.tensor(l0))[:, 1:].relu(), torch.tensor(black))


def test_each_rate_stops_at_its_own_date(device):
    rates = whole(p.Lmm([0.0, 0.1, 0.3, 1.0], 1e-4, 0.5, 3, device=device))
    assert torch.equal(rates[..., 1], rates[..., 2])
    assert (rates[:, 0] == rates[0, 0, 0]).all()
    for row, date in ((1, 0.1), (2, 0.3)):
        assert_law((rates[:, row, 2] / 1e-4).log(), stats.norm(-0.125 * date, 0.5 * date**0.5))


def test_bgm(device):
    rates = final(p.Bgm([0.3, 1.5], [0.03, 0.05], 2, 3, 2.0, device=device))
    for row, sigma, x0 in zip(rates.T, (0.3, 1.5), (0.03, 0.05), strict=True):
        assert_law((row / x0).log(), stats.norm(-(sigma**2), sigma * 2**0.5))
    tenor, l0, sigma, corr = market(3)
    assert torch.equal(
        whole(p.Bgm(sigma, l0, 3, 9, 1.0, tenor, corr, device=device), 9),
        whole(p.Lmm(tenor, l0, sigma, 9, 1.0, corr, device=device), 9),
    )


@pytest.mark.parametrize(("scheme", "n"), [("euler", 129), ("qe", 17)])
def test_wu_zhang_pairs_have_skew(device, scheme, n):
    rows = final(
        p.WuZhangD(1.0, [1.0, 2.0], 1.5, [0.3, 0.5], 0.04, 0.8, 2, n, rho=-0.7, scheme=scheme, device=device),
        2**15,
    )
    assert_mean(rows, torch.tensor([0.04, 0.04, 1 - 0.2 * math.exp(-1), 1 - 0.2 * math.exp(-2)]))
    for row, speed, loading in ((0, 1.0, 0.3), (1, 2.0, 0.5)):
        expected = heston_characteristic(
            *tensors(3, speed, loading**2, 1.5 * loading, -0.7, 0.8 * loading**2, 1)
        )
        assert_transform((rows[:, row] / 0.04).log(), 3, expected)


def test_wu_zhang_with_a_tenor(device):
    tenor, l0, sigma, corr = market(4)
    rows = final(
        p.WuZhangD(1.0, 1.0, 1.0, 2 * sigma, l0, 1.0, 4, 50, 1.8, -0.5, tenor, corr, device=device), 2**15
    )
    assert_reprices_bonds(rows[:, :4], l0)
    assert (rows[:, 4:] == rows[:, 4:5]).all()
    assert np.corrcoef(rows[:, 3].log(), rows[:, 4])[0, 1] < -0.1
    still = final(p.WuZhangD(1.0, 1.0, 0.0, sigma, l0, 1.0, 4, 9, 1.8, 0.0, tenor, corr, device=device))
    assert (
        stats.ks_2samp(
            still[:, 3], final(p.Lmm(tenor, l0, sigma, 9, corr=corr, device=device), key=2)[:, 3]
        ).pvalue
        > 1e-6
    )
