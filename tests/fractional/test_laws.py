"""Each model's law. A `bias` is the error of the grid, which halving the step reduces."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from support.checks import assert_mean
from support.closed_forms import black_scholes_call, cir_moments, heston_call, tensors
from support.programs import run
from support.rough_forms import (
    fbm_covariance,
    fgn_covariance,
    implied_volatility,
    power_law_covariance,
    relaxation,
    rl_variance,
    rough_heston_transform,
)

from torch_tensor0 import processes as p
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._family import trace
from torch_tensor0.engine.tracing._laws import inverse_gaussian, stable

M = 2**16


@pytest.fixture
def on(device, dtype):
    return {"device": device, "dtype": dtype, "seed": 11}


def products(x, y):
    return x.unsqueeze(-1) * y.unsqueeze(-2)


def toeplitz(hurst, n, t):
    lags = abs(np.arange(n)[:, None] - np.arange(n))
    return torch.tensor(fgn_covariance(hurst, range(n))[lags] * (t / n) ** (2 * hurst))


@pytest.mark.parametrize("hurst", [0.05, 0.5, 0.95])
def test_fgn_and_the_two_paths_of_one_transform(on, hurst):
    x = p.Fgn(hurst, 7, 2.0, **on).sample_par(M)
    assert_mean(products(x, x), toeplitz(hurst, 7, 2.0))
    assert_mean(products(x[0::2], x[1::2]), 0.0)
    assert_mean(x.sum(-1) ** 2, 2 ** (2 * hurst))


def test_cfgns(on):
    x, y = p.Cfgns(0.2, -0.6, 5, 2.0, **on).sample_par(M)
    for left, right, share in ((x, x, 1), (y, y, 1), (x, y, -0.6)):
        assert_mean(products(left, right), share * toeplitz(0.2, 5, 2.0))


@pytest.mark.parametrize("hurst", [0.1, 0.5, 0.8])
def test_fbm_and_cfbms(on, hurst):
    at = [0, 1, 30, 100]
    t = torch.tensor(at).double() * 0.03
    expected = fbm_covariance(hurst, t[:, None], t)
    b = p.Fbm(hurst, 101, 3.0, **on).sample_par(M, at=at)
    x, y = p.Cfbms(hurst, 0.4, 101, 3.0, **on).sample_par(M, at=at)
    for left, right, share in ((b, b, 1), (x, x, 1), (y, y, 1), (x, y, 0.4)):
        assert_mean(products(left, right), share * expected)


@pytest.mark.parametrize("hurst", [0.3, 0.7])
@pytest.mark.parametrize("scheme", ["exponential", "euler"])
def test_fou(on, hurst, scheme):
    x = p.Fou(hurst, 2.0, 0.5, 0.4, 513, -1.0, 4.0, scheme=scheme, **on).sample_par(M // 4, at=[64, -1])
    assert_mean(x[:, 0], 0.5 - 1.5 * math.exp(-1), bias=0.005 * (scheme == "euler"))
    assert_mean((x[:, 1] - 0.5) ** 2, 0.16 * hurst * math.gamma(2 * hurst) / 2 ** (2 * hurst))
    free = p.Fou(hurst, 0.0, 0.5, 0.4, 5, t=4.0, scheme=scheme, **on).sample_par(M)
    assert_mean(free[:, -1] ** 2, 0.16 * 4 ** (2 * hurst))


def test_fvasicek_bond_without_reversion(on):
    rates = p.FVasicek(0.7, 0.0, 0.0, 0.2, 65, 0.03, 2.0, **on).sample_par(M)
    assert_mean(torch.exp(-torch.trapezoid(rates, dx=2 / 64)), math.exp(-0.06 + 0.04 * 2**3.4 / 6.8))


def test_cfou(on):
    g = 1.5 - 4j
    x = p.Cfou(0.3, 1.5, 4.0, 0.8, 513, 1.0, -0.5, 4.0, **on).sample_par(M // 4, at=[64, -1])
    assert_mean(torch.view_as_real(x[:, 0] - (1 - 0.5j) * np.exp(-g / 2)), 0.0)
    assert_mean(x[:, 1].abs() ** 2, 0.8 * 0.3 * math.gamma(0.6) * (g**0.4).real / 1.5)
    still = p.Cfou(0.3, 1.5, 0.0, 0.8, 33, 1.0, **on).sample_par(M, key=1)
    torch.testing.assert_close(still.real, p.Fou(0.3, 1.5, 0.0, 0.4**0.5, 33, 1.0, **on).sample_par(M, key=1))
    assert_mean(still.real[:, -1] * still.imag[:, -1], 0.0)


@pytest.mark.parametrize("n", [3, 257])
def test_fgbm_does_not_collapse_on_a_fine_grid(on, n):
    plain, wick = (
        p.Fgbm(0.3, 0.1, 0.5, n, 2.0, 1.5, wick, **on).sample_par(M, at=-1) for wick in (False, True)
    )
    assert_mean(((plain / 2).log() - 0.15) ** 2, 0.25 * 1.5**0.6)
    assert_mean(plain, 2 * math.exp(0.15 + 0.125 * 1.5**0.6))
    assert_mean(wick, 2 * math.exp(0.15))


def test_fcir(on):
    b = p.Fbm(0.3, 33, **on).sample_par(99, key=1)
    torch.testing.assert_close(
        p.Fcir(0.3, 0, 0, 0.4, 33, 4.0, **on).sample_par(99, key=1), (2 + 0.2 * b) ** 2
    )
    x = p.Fcir(0.5, 1.5, 0.4, 0.6, 257, 1.0, **on).sample_par(M, at=-1)
    mean, variance = cir_moments(*tensors(1.5, 0.4 + 0.36 / 6, 0.6, 1.0, 1.0))
    assert_mean(x, mean, bias=0.001)
    assert_mean((x - mean.item()) ** 2, variance, bias=0.001)
    coarse, fine = (p.Fcir(0.3, 1, 1, 0.5, n, 1, **on).sample_par(M // 8, at=-1) for n in (65, 1025))
    assert_mean(coarse - fine, 0.0)
    smooth = [
        p.Fcir(0.9, 1, 1, 0.5, 257, 1, scheme=s, **on).sample_par(99, key=1) for s in ("implicit", "euler")
    ]
    torch.testing.assert_close(*smooth, rtol=0, atol=0.02)


def test_fjacobi(on):
    x = p.FJacobi(0.5, 1.0, 4.0, 0.8, 129, 0.9, 0.5, **on).sample_par(M, at=-1)
    level, speed = (1 + 0.16) / (4 + 0.32), 4 + 0.32
    assert_mean(x, level + (0.9 - level) * math.exp(-speed / 2))
    paths = p.FJacobi(0.2, 0.5, 1.0, 2.0, 33, 0.5, **on).sample_par(M)
    assert 0 < paths.min() <= paths.max() < 1
    assert_mean((paths[:, -1:] - 0.5) ** torch.tensor([1, 3]).to(paths), 0.0)


@pytest.mark.parametrize(("alpha", "hurst"), [(1.5, 0.8), (2.0, 0.8)])
def test_lfsm_has_its_past(on, alpha, hurst):
    d = hurst - 1 / alpha
    constant = (
        1 / (alpha * hurst)
        + integrate.quad(lambda y: ((1 + y) ** d - y**d) ** alpha, 0, np.inf, limit=200)[0]
    )
    assert constant == pytest.approx(
        1.0537 if alpha < 2 else math.gamma(1.3) ** 2 / (math.gamma(2.6) * math.sin(0.8 * math.pi)), abs=1e-4
    )
    x = p.Lfsm(alpha, 0.0, hurst, 0.7, 65, 1.0, 2.0, **on).sample_par(M // 2, at=[0, 32, 64])
    for change, t in ((x[:, 2] - 1, 2), (x[:, 1] - x[:, 0], 1), (x[:, 2] - x[:, 1], 1)):
        assert_mean(torch.cos(0.8 * change), math.exp(-constant * 0.56**alpha * t ** (alpha * hurst)))


def draws_of(law, values, m, device, dtype):
    def declare(family, **parameters):
        return {"x": family.holding(law(family, **parameters))}

    return run(
        trace(declare, [Port("param", name) for name in values]), list(values.values()), m, 2, device, dtype
    )[0][..., 1]


@pytest.mark.parametrize(("alpha", "beta"), [(1.1, 1.0), (1.5, -0.6), (1.9, -1.0), (2.0, 0.5)])
def test_stable_draws_have_their_characteristic_function(device, dtype, alpha, beta):
    x = draws_of(
        stable,
        dict(zip(("alpha", "beta"), tensors(alpha, beta, device=device), strict=True)),
        2**19,
        device,
        dtype,
    )
    assert x.isfinite().all()
    expected = np.exp(-(0.7**alpha) * (1 - 1j * beta * math.tan(math.pi * alpha / 2)))
    assert_mean(
        torch.stack([torch.cos(0.7 * x) - expected.real, torch.sin(0.7 * x) - expected.imag], -1), 0.0
    )


@pytest.mark.parametrize("spread", [0.1, 1.0, 30.0])
def test_inverse_gaussian_draws_and_their_slope_at_a_fixed_quantile(device, spread):
    def law(s):
        return stats.invgauss(s * s, scale=1 / (s * s))

    def draw(s):
        return draws_of(
            lambda family, s: inverse_gaussian(family, s)[0], {"s": s}, 20_000, device, torch.float64
        )

    y, slope = (
        part.cpu().numpy()
        for part in torch.func.jvp(draw, *[tuple(tensors(v, device=device)) for v in (spread, 1.0)])
    )
    assert stats.kstest(y, law(spread).cdf).pvalue > 1e-4
    step = 1e-5 * spread
    expected = (law(spread + step).sf(y) - law(spread - step).sf(y)) / (2 * step) / law(spread).pdf(y)
    np.testing.assert_allclose(slope, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("scheme", ["lift", "convolution"])
def test_the_riemann_liouville_family(on, scheme):
    x = p.RlFBm(0.1, 65, 2.0, scheme=scheme, **on).sample_par(M, key=1, at=[1, 32, 64])
    assert_mean(x**2, rl_variance(0.1, torch.tensor([1 / 32, 1, 2])))
    assert_mean(x[:, 1] * x[:, 2], power_law_covariance(0.1, 1, 2) / math.gamma(0.6) ** 2)
    assert_mean(x[:, 2:] * p.Bm(65, 2.0, **on).sample_par(M, key=1, at=-1), 2**0.6 / math.gamma(1.6))
    assert_mean(
        p.RlFOU(0.1, 1.5, 0.5, 0.3, 9, 2.0, scheme=scheme, **on).sample_par(M, at=-1),
        0.5 + 1.5 * (1 - 1.5 / 8) ** 8,
    )
    assert_mean(
        p.RlFOU(0.1, 0.0, 0.5, 0.3, 9, scheme=scheme, **on).sample_par(M, at=-1) ** 2,
        0.09 * rl_variance(0.1, 1),
    )
    s = p.RlBlackScholes(0.1, 2.0, 0.05, 0.3, 17, 1.5, scheme=scheme, **on).sample_par(M, at=-1)
    assert_mean(s, 2 * math.exp(0.075))
    volatility = 0.3 * (rl_variance(0.1, 1.5).item() / 1.5) ** 0.5
    assert_mean(
        math.exp(-0.075) * (s - 2.1).relu(), black_scholes_call(2.1, *tensors(0.05, volatility, 2.0, 1.5))
    )


def test_a_lift_of_hundreds_of_nodes_follows_the_convolution_on_a_long_grid(device):
    lift, convolution = (
        p.RlFBm(0.1, 3001, device=device, **options).sample_par(9, key=1)
        for options in ({"degree": 300}, {"scheme": "convolution"})
    )
    torch.testing.assert_close(lift, convolution, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "param", "variance"),
    [
        ("fbm", 0.1, rl_variance(0.1, 2)),
        ("fbm", 0.8, rl_variance(0.8, 2)),
        ("power_law", -0.4, 5 * 2**0.2),
        ("power_law", 2.0, 6.4),
        ("exponential", 0.7, -math.expm1(-2.8) / 1.4),
    ],
)
def test_volterra(on, kernel, param, variance):
    assert_mean(p.Volterra(kernel, param, 65, 2.0, **on).sample_par(M, at=-1) ** 2, variance)


def test_volterra_at_power_zero_is_brownian_motion(on):
    torch.testing.assert_close(
        p.Volterra("power_law", 0.0, 50, **on).sample_par(9), p.Bm(50, **on).sample_par(9)
    )


def test_volterra_sde(on):
    x = (
        p.VolterraSde(p.RlKernel(0.2), 0.5, 0.3, 33, 1.0, 2.0, **on).sample_par(M, at=-1)
        - 1
        - 0.5 * 2**0.7 / math.gamma(1.7)
    )
    assert_mean(x, 0.0)
    assert_mean(x**2, 0.09 * rl_variance(0.2, 2))
    relaxing = p.VolterraSde(p.RlKernel(0.2), lambda t, x: -1.5 * x, 0.2, 257, 2.0, **on).sample_par(
        M // 4, at=-1
    )
    assert_mean(relaxing, 2 * relaxation(0.2, 1.5, 1.0), bias=0.002)
    diffusion = (
        p.VolterraSde(p.ExponentialKernel(2.0, 1.5), 0.4, 0.3, 3, 1.0, **on).sample_par(M, at=-1)
        - 1.3
        + 0.3 * math.exp(-2)
    )
    assert_mean(diffusion, 0.0)
    assert_mean(diffusion**2, 0.45**2 * -math.expm1(-4) / 4)


def test_volterra_square_root(on):
    v = p.VolterraSquareRoot(p.RlKernel(0.1), 1.0, 0.06, 0.3, 65, 0.03, **on).sample_par(M)
    assert v.min() >= 0
    assert_mean(v[:, -1], 0.06 - 0.03 * relaxation(0.1, 1.0, 1.0))
    assert_mean(
        p.VolterraSquareRoot(p.GammaKernel(0.2, 1.0), 2.0, 0.05, 0.4, 17, **on).sample_par(M, at=-1), 0.05
    )
    markov = p.VolterraSquareRoot(p.ExponentialKernel(1.0, 0.5), 2.0, 0.1, 0.6, 257, 0.04, **on).sample_par(
        M, at=-1
    )
    mean, variance = cir_moments(*tensors(2.0, 0.07, 0.3, 0.04, 1.0))
    assert_mean(markov, mean)
    assert_mean((markov - mean.item()) ** 2, variance, bias=0.005 * variance)


def test_gaussian_polynomial_volatility(on):
    kernel, s = p.ExponentialKernel(1.0, 0.6), 0.36 * -math.expm1(-2) / 2
    sigma = p.GaussianPolynomialVolatility(kernel, [0.1, 1, 0.5, 0, 0.2], 3, **on).sample_par(M)
    assert (sigma[:, 0] == 0.1).all()
    assert_mean(sigma[:, -1], 0.1 + 0.5 * s + 0.6 * s * s)
    a0, a1, a3, a5 = 0.1, 1.0, 0.3, 0.1
    square = (
        a0**2
        + a1**2 * s
        + 6 * a1 * a3 * s**2
        + (15 * a3**2 + 30 * a1 * a5) * s**3
        + 210 * a3 * a5 * s**4
        + 945 * a5**2 * s**5
    )
    assert_mean(
        p.GaussianPolynomialVolatility.quintic(kernel, a0, a1, a3, a5, 3, **on).sample_par(M, at=-1) ** 2,
        square,
    )
    torch.testing.assert_close(
        p.GaussianPolynomialVolatility(p.RlKernel(0.2), [0, 1], 9, **on).sample(),
        p.RlFBm(0.2, 9, **on).sample(),
    )


@pytest.mark.parametrize("hurst", [0.3, 0.9])
def test_fbs_is_gaussian_with_its_variogram(on, hurst):
    x = p.Fbs(hurst, 4, 6, 2.0, **on).sample_par(M // 2)
    assert (x[:, 0, 0] == 0).all()
    for change, distance in (
        (x[:, 1, 2] - x[:, 2, 2], 2 / 3),
        (x[:, 3, 4] - x[:, 3, 5], 0.4),
        (x[:, 3, 5], 8**0.5),
        (x[:, 0, 5] - x[:, 3, 0], 8**0.5),
    ):
        z = change / math.sqrt(2 * distance ** (2 * hurst))
        assert_mean(torch.stack([z**2 - 1, z**4 - 3], -1), 0.0)


def test_rough_bergomi_moments(on):
    s, v = p.RoughBergomi(0.1, 1.0, 0.05, -0.7, 65, 0.2, **on).sample_par(M, at=[32, 64])
    assert_mean(v, 0.04)
    assert_mean(s[:, 1], 100 * math.exp(0.05))
    y = (v / 0.04).log() + torch.tensor([0.5**0.2, 1]).to(v) / 2
    assert_mean(y[:, 1] ** 2, 1.0)
    assert_mean(y[:, 0] * y[:, 1], 0.2 * power_law_covariance(0.1, 0.5, 1))
    smooth = p.RoughBergomi(0.5, 0.8, 0.0, 0.0, 9, 0.2, **on).sample(key=1).v
    brownian = p.Bm(9, **on)
    torch.testing.assert_close(smooth, 0.04 * torch.exp(0.8 * brownian.sample(key=1) - 0.32 * brownian.times))


def test_rough_bergomi_gives_the_published_smile(device):
    """McCrickerd and Pakkanen (2018). Theirs is a Monte Carlo estimate too, and gets 0.08 points."""
    published = {-0.1787: 0.2961, 0.0: 0.2061, 0.1041: 0.1576}
    process = p.RoughBergomi(0.07, 1.9, 0.0, -0.9, 313, 0.235, 1.0, 0.25, seed=1, device=device)
    s = process.sample_par(2**22 if device == "cuda" else 2**18, at=-1).s.double()
    for log_strike, volatility in published.items():
        strike = math.exp(log_strike)
        put = (strike - s).relu() if strike <= 1 else (s - strike).relu() + strike - 1
        low, high = (
            implied_volatility((put.mean() + k * put.std() / len(s) ** 0.5).item(), strike, 0.25)
            for k in (-4, 4)
        )
        assert low - 0.0008 < volatility < high + 0.0008


def test_rough_heston_gives_the_published_prices(on):
    """From QuantLib's tests."""
    process = p.RoughHeston(0.1, 0.04, 0.3, 0.4, 129, 0.2, mu=0.03, s0=100, rho=-0.7, **on)
    s = process.sample_par(2**21 if on["device"] == "cuda" else 2**17, at=-1).s
    calls = math.exp(-0.03) * (s - torch.tensor([75, 100, 130]).to(s)).relu()
    assert_mean(calls, torch.tensor([28.39410, 8.33663, 0.20230]), bias=0.005)


def assert_characteristic_function(s, u, expected):
    angle = u * s.log()
    assert_mean(torch.cat([angle.cos() - expected.real, angle.sin() - expected.imag], -1), 0.0)


def test_rough_heston_and_its_jumps_have_their_characteristic_function(on):
    expected = rough_heston_transform(
        torch.tensor(5j, dtype=torch.complex128), 0.1, 0.09, 2.0, 0.04, 0.4, -0.7, 1.0
    ).item()
    assert expected == pytest.approx(0.524 + 0.060j, abs=1e-3)
    s, v = p.RoughHeston(0.1, 0.04, 2.0, 0.4, 129, 0.3, rho=-0.7, **on).sample_par(M, at=-1)
    assert_characteristic_function(s, 5, expected)
    assert_mean(v, 0.05178)
    s = (
        p.FBatesSvj(0.1, 0.0, 1.0, 0.09, 0.04, 2.0, 0.4, -0.7, 1.5, -0.1, 0.15, 129, **on)
        .sample_par(M, at=-1)
        .s
    )
    jumps = np.exp(1.5 * (np.exp(-0.5j - 12.5 * 0.15**2) - 1 - 5j * math.expm1(-0.1 + 0.15**2 / 2)))
    assert_characteristic_function(s, 5, expected * jumps)
    assert_mean(s, 1.0)


def test_rl_heston_reference_case(on):
    s, v = p.RlHeston(0.1, None, 0.03, 1.0, 0.06, 0.3, -0.7, 0.0, 65, **on).sample_par(M)
    assert_mean(s[:, -1], 1.0)
    assert_mean(v[:, -1], 0.0476)
    assert_mean(v[:, 1:].mean(-1), 0.0429, bias=0.0002)
    assert_mean((s[:, -1] - 1).relu(), 0.0763)


@pytest.mark.parametrize("scheme", ["implicit", "euler"])
def test_rough_heston_at_one_half_is_heston(on, scheme):
    s = p.RoughHeston(0.5, 0.06, 2.0, 0.3, 129, 0.2, rho=-0.6, scheme=scheme, **on).sample_par(M, at=-1).s
    assert_mean((s - 1.05).relu(), heston_call(1.05, *tensors(2.0, 0.06, 0.3, -0.6, 0.0, 1.0, 0.04, 1.0)))
