"""The law of each diffusion. An Euler scheme is allowed a bias of the order of its step."""

import math

import numpy as np
import pytest
import torch
from scipy import linalg, special, stats
from support.checks import assert_mean
from support.laws import (
    assert_close,
    assert_law,
    assert_moments,
    assert_transform,
    final,
    phi,
    stationary,
    whole,
)

from catalogue.diffusions import CORRELATION, GENERATOR
from torch_tensor0 import processes as p


def test_the_lognormal_family_is_gbm_on_the_same_noise(device):
    common = {"n": 9, "device": device, "dtype": "f64"}
    gbm = whole(p.Gbm(0.03, 0.4, **common), 50)
    for drift in ({"mu": 0.03}, {"b": 0.03}, {"r": 0.05, "r_f": 0.02}):
        assert_close(whole(p.GbmLog(**drift, sigma=0.4, **common), 50), gbm)
    assert_close(whole(p.GbmIh(0.03, 0.4, **common), 50), gbm)
    assert_close(whole(p.DisplacedDiffusion(0.03, 0.4, 0.0, **common), 50), gbm)
    assert_close(whole(p.LinearSDE(0.0, 0.03, 0.4, x0=1.0, **common), 50), gbm)


def test_gbm_stays_positive_on_a_coarse_grid(device):
    assert (whole(p.Gbm(0.0, 1.0, 3, device=device)) > 0).all()


def test_gbm_with_a_volatility_for_each_step(device):
    sigmas = [0.1, 0.5, 0.2, 0.4]
    variance = 0.5 * sum(sigma**2 for sigma in sigmas)
    x = final(p.GbmIh(0.05, 9.0, 5, 2.0, 2.0, sigmas, device=device))
    assert_law((x / 2).log(), stats.norm(0.1 - variance / 2, variance**0.5))


def test_displaced_diffusion(device):
    x = final(p.DisplacedDiffusion(0.1, 0.8, 0.5, 5, device=device))
    assert_mean(x, 1.5 * math.exp(0.1) - 0.5)
    assert -0.5 < x.min() < 0


@pytest.mark.parametrize("rank", [20, 3])
def test_twenty_correlated_assets(device, rank):
    loadings = torch.nn.functional.normalize(
        torch.randn(20, rank) + 0.5
    )  # In float32, so not quite semidefinite.
    rho, sigma, mu = loadings @ loadings.T, torch.linspace(0.1, 0.5, 20), torch.linspace(-0.1, 0.1, 20)
    process = p.MultiGbm(mu, sigma, rho, 4, 1.0, 2.0, device=device)
    assert process.device_ready()
    x = final(process, 2**15).log() - 2 * (mu - sigma**2 / 2)
    assert_mean(x, 0.0)
    assert_mean(x[:, :, None] * x[:, None], 2 * rho * sigma * sigma[:, None])


def test_perfectly_correlated_assets_are_equal(device):
    x = whole(p.MultiGbm(0.0, 0.3, [[1, 1], [1, 1]], 9, 1.0, device=device, dtype="f64"), 100)
    assert_close(x[:, 0], x[:, 1])


@pytest.mark.parametrize(("scheme", "n", "bias"), [("exact", 3, 0.0), ("grid", 201, 0.003)])
@pytest.mark.parametrize("regimes", [3, 8])
def test_regime_switching(device, regimes, scheme, n, bias):
    q = np.array(GENERATOR) if regimes == 3 else np.random.default_rng(0).uniform(0, 0.5, (8, 8))
    np.fill_diagonal(q, 0)
    np.fill_diagonal(q, -q.sum(1))
    vols = np.linspace(0.1, 0.8, regimes)
    s, regime = final(p.RegimeSwitchingDiffusion(0.05, q, vols, 1, n, scheme=scheme, device=device))
    assert_mean(regime[:, None] == torch.arange(regimes), torch.tensor(linalg.expm(q)[1]))
    assert_mean(s, math.exp(0.05))
    assert_transform(s.log(), 3, linalg.expm(q + np.diag(3j * 0.05 - (3j + 9) * vols**2 / 2))[1].sum(), bias)


def test_a_regime_that_is_never_left(device):
    for scheme in ("grid", "exact"):
        process = p.RegimeSwitchingDiffusion(
            0.0, [[-5, 5], [0, 0]], [0.1, 0.2], 0, 9, t=9, scheme=scheme, device=device
        )
        assert (whole(process, 500).regime.diff() >= 0).all()


def test_linear_sde(device):
    assert_mean(
        final(p.LinearSDE(0.3, -0.5, 0.4, 33, 1.0, device=device)), math.exp(-0.5) + 0.3 * phi(0.5, 1)
    )
    assert_law(
        1 / final(p.LinearSDE(0.3, -0.5, 0.8, 401, 1.0, 20, device=device), 2**14),
        stats.gamma(1 + 1 / 0.64, scale=0.64 / 0.6),
    )


def cev_terms(mu, sigma, gamma, x0, t=1.0):
    power = 2 * (1 - gamma)
    return power, x0**power * math.exp(power * mu * t) / (power**2 * sigma**2 * phi(-power * mu, t) / 4)


@pytest.mark.parametrize(
    ("scheme", "n", "bias"), [("exact", 2, 0.0), ("exact", 17, 0.0), ("euler", 513, 0.015)]
)
def test_cev_is_absorbed_and_never_nan(device, dtype, scheme, n, bias):
    x = final(p.Cev(0.0, 1.0, 0.5, n, 0.5, scheme=scheme, device=device, dtype=dtype), 2**15)
    assert_mean(x == 0, math.exp(-1), bias)
    assert_mean(x, 0.5, bias)


@pytest.mark.parametrize("gamma", [0.0, 0.3, 1.5, 3.0])
def test_cev_for_every_elasticity(device, gamma):
    x, (power, centrality) = (
        final(p.Cev(0.1, 0.7, gamma, 9, 1.2, device=device)),
        cev_terms(0.1, 0.7, gamma, 1.2),
    )
    assert_mean(x == 0, special.gammaincc(1 / power, centrality / 2) if gamma < 1 else 0.0)
    assert_mean(x, 1.2 * math.exp(0.1) * (1 if gamma < 1 else special.gammainc(-1 / power, centrality / 2)))


@pytest.mark.parametrize("gamma", [0.9999, 1.0, 1.0001])
def test_cev_is_gbm_near_an_elasticity_of_one_in_float32(device, gamma):
    assert_law(final(p.Cev(0.1, 0.7, gamma, 9, device=device)).log(), stats.norm(0.1 - 0.245, 0.7))


def test_cev_gradients_count_the_paths_that_are_barely_absorbed(device):
    def slopes(values):
        return torch.func.jacfwd(lambda v: p.Cev(*v[:3], 3, *v[3:]).sample_par(2**16, at=-1, key=1)[:, 0])(
            values
        )

    # The mean is x0 exp(mu t) for any sigma and gamma below 1, although a third of these paths are absorbed.
    found = slopes(torch.tensor([0.1, 1.0, 0.4, 0.5, 1.0], dtype=torch.float64, device=device))
    assert_mean(found, math.exp(0.1) * torch.tensor([0.5, 0, 0, 1, 0.05]))


def test_the_fast_factor_of_fouque_is_stable_on_a_coarse_grid(device):
    x, y = final(p.FouqueOU2D(1.5, 0.3, 0.001, -0.2, 101, device=device))
    assert_law(y, stats.norm(-0.2, 0.5**0.5))
    assert_law(x, stats.norm(0.3 * 1.5 * phi(1.5, 1), 0.001 * phi(3, 1) ** 0.5))


@pytest.mark.parametrize("delta", [0.0, 0.5, 3.0])
def test_bessel_processes(device, delta):
    x = final(p.SquaredBessel(delta, 5, 1.5, 2.0, device=device))
    assert_moments(x, 1.5 + 2 * delta, 12 + 8 * delta)
    assert_mean(x == 0, 0.0 if delta else math.exp(-1.5 / 4))
    assert_mean(final(p.Bessel(delta, 5, 1.5, 2.0, device=device)) ** 2, 2.25 + 2 * delta)
    assert_mean(final(p.Bessel(delta, 5, t=2.0, device=device)), 2 * special.poch(delta / 2, 0.5))


def test_a_bessel_process_of_dimension_one_is_reflected_brownian_motion(device):
    assert_law(final(p.Bessel(1.0, 9, 0.5, device=device)), stats.foldnorm(0.5))


def test_radial_ou_leaves_zero_gently(device):
    x = whole(p.RadialOU(0.1, 0.8, 9, device=device))
    assert_mean(x[:, 1:] ** 2, 0.42 * -torch.expm1(-torch.arange(1, 9) / 4))
    assert x.min() >= 0


def test_three_half(device):
    assert_mean(
        1 / final(p.ThreeHalf(1.5, 0.4, 0.8, 4, 0.6, device=device)),
        math.exp(-0.6) / 0.6 + 2.14 * phi(0.6, 1),
    )
    assert_mean(final(p.ThreeHalf(1.5, 0.4, 0.8, 4, t=40, device=device)), 1.2 / 3.64)


@pytest.mark.parametrize(("scheme", "n"), [("exact", 3), ("euler", 513)])
def test_feller_root_is_the_reciprocal_of_cir(device, scheme, n):
    x = final(p.FellerRoot(0.8, 1.2, 0.5, n, 0.5, scheme=scheme, device=device), 2**15)
    assert_mean(1 / x, 1.2 + 0.8 * math.exp(-0.8))


@pytest.mark.parametrize("theta4", [0.0, 0.5, 0.75, 1.0])
def test_ckls_mean_and_sign(device, theta4):
    x = final(p.Ckls(0.3, -1.0, 0.7, theta4, 257, 0.2, device=device), 2**15)
    assert_mean(x, 0.2 * math.exp(-1) + 0.3 * phi(1, 1))
    assert (x.min() < 0) == (theta4 == 0)


def test_ckls_holds_the_classic_models_and_cannot_overflow(device):
    common = {"n": 33, "x0": 0.2, "scheme": "euler", "device": device, "dtype": "f64"}
    others = {
        0: p.Ou(1.0, 0.3, 0.3, **common),
        0.5: p.Cir(1.0, 0.3, 0.3, **common),
        1: p.LinearSDE(0.3, -1.0, 0.3, **common),
    }
    for theta4, other in others.items():
        assert_close(whole(p.Ckls(0.3, -1.0, 0.3, theta4, **common), 100), whole(other, 100), 1e-8)
    assert final(p.Ckls(0.3, -1.0, 3.0, 2.5, 33, 2.0, device=device)).isfinite().all()


@pytest.mark.parametrize(("scheme", "n", "bias"), [("beta", 2, 0.0), ("beta", 6, 0.0), ("euler", 257, 0.005)])
def test_jacobi_moments(device, scheme, n, bias):
    x, spread = final(p.Jacobi(0.6, 2.0, 1.0, n, 0.9, 0.5, scheme=scheme, device=device), 2**15), 5.0
    assert_mean(x, 0.3 + 0.6 * math.exp(-1), bias)
    assert_mean(
        x * x,
        0.81 * math.exp(-spread / 2) + 2.2 * (0.3 * phi(spread, 0.5) + 0.6 * math.exp(-1) * phi(3, 0.5)),
        bias,
    )


@pytest.mark.parametrize("scheme", ["euler", "beta"])
def test_jacobi_ends_reflect(device, scheme):
    x = final(p.Jacobi(1.0, 2.0, 1.0, 501, t=5.0, scheme=scheme, device=device), 2**13)
    assert_law(x, stats.beta(2, 2))
    assert_mean((x - 0.5) ** 2, 0.05)
    assert_mean(final(p.Jacobi(0.6, 2.0, 20.0, 9, t=9.0, scheme="beta", device=device)), 0.3)


def test_kimura(device):
    x = final(p.Kimura(0.5, 1.0, 2001, 0.3, 10.0, device=device), 2**13)
    assert_mean(x == 1, math.expm1(-0.3) / math.expm1(-1), 0.005)
    x = final(p.Kimura(0.0, 0.8, 257, 0.3, device=device), 2**15)
    assert_mean(x * (1 - x), 0.21 * math.exp(-0.64))


def test_feller_logistic(device):
    x = final(p.FellerLogistic(0.0, 1.0, 1.0, 513, 0.5, device=device), 2**14)
    assert_mean(x == 0, math.exp(-1), 0.015)
    assert_mean(x, 0.5)
    assert final(p.FellerLogistic(0.0, 1.0, 1.0, 65, 0.5, use_sym=True, device=device)).min() > 0
    assert final(p.FellerLogistic(0.8, 1.5, 0.0, 2001, 0.2, device=device), 1).item() == pytest.approx(
        1.5 / (1 + 6.5 * math.exp(-1.2)), 1e-3
    )


def test_logistic_growth_is_not_clamped_by_default(device):
    x = final(p.Verhulst(1.0, 1.0, 0.5, 301, t=15, device=device), 2**14)
    assert_law(x, stats.gamma(7, scale=1 / 8))
    assert_mean(x, 0.875)
    assert final(p.Verhulst(1.0, 1.0, 0.5, 31, t=15, clamp=True, device=device)).max() == 1
    assert_close(final(p.Logistic(0.5, 0.5, 301, 2.0, 15, device=device), 2**14), 2 * x, 1e-5)


def test_gompertz(device):
    x = final(p.Gompertz(0.5, 0.8, 0.3, 3, 0.5, device=device))
    assert_law(
        x.log(), stats.norm(math.log(0.5) * math.exp(-0.8) + 0.455 * phi(0.8, 1), 0.3 * phi(1.6, 1) ** 0.5)
    )


def test_quadratic(device):
    x = final(p.Quadratic(0.2, 0.3, -0.5, 0.6, 401, t=20, device=device), 2**14)
    order, a, b = 0.6 / 0.36 - 1, 2 / 0.36, 0.8 / 0.36
    assert_law(x, stats.geninvgauss(order, (a * b) ** 0.5, scale=(b / a) ** 0.5))
    common = {"n": 9, "device": device, "dtype": "f64"}
    assert_close(
        whole(p.Quadratic(0.2, 0.3, 0.0, 0.6, **common), 9), whole(p.LinearSDE(0.2, 0.3, 0.6, **common), 9)
    )
    assert_close(
        whole(p.Quadratic(-0.2, 0.3, 0.0, 0.6, **common), 9),
        whole(p.LinearSDE(-0.2, 0.3, 0.6, scheme="euler", **common), 9),
    )


def test_pearson(device):
    assert_mean(
        final(p.Pearson(1.0, 0.3, 0.1, 0.02, 0.05, 129, 1.0, device=device)), 0.3 + 0.7 * math.exp(-1), 0.002
    )
    assert_moments(
        final(p.Pearson(1.0, 0.3, 0.1, 0.02, 0.05, 601, t=6, device=device), 2**14), 0.3, 0.065 / 0.9, 0.01
    )
    common = {"n": 33, "scheme": "euler", "device": device, "dtype": "f64"}
    assert_close(
        whole(p.Pearson(1.0, 0.3, 0, 0, 0.08, **common), 99), whole(p.Ou(1.0, 0.3, 0.4, **common), 99)
    )
    assert_close(
        whole(p.Pearson(1.0, 0.3, 0, 0.5, 0, **common), 99), whole(p.Cir(1.0, 0.3, 1.0, **common), 99), 1e-8
    )
    bounded = whole(p.Pearson(1.0, 0.3, -2.0, 2.0, 0.0, 33, device=device), 999)
    assert (bounded.min(), bounded.max()) == (0, 1)


def test_modified_cir(device):
    assert_mean(final(p.ModifiedCIR(1.0, 0.6, 257, -2.0, device=device), 2**15), -2 * math.exp(-1))
    assert_law(3**0.5 * final(p.ModifiedCIR(1.0, 1.0, 501, t=8, device=device), 2**14), stats.t(3))


def test_hyperbolic(device):
    x = final(p.Hyperbolic(1.5, 1.0, 601, t=12, device=device), 2**14)
    assert_moments(x, 0.0, special.kv(2, 3) / (3 * special.kv(1, 3)), 0.015)


def test_hyperbolic_with_a_location(device):
    x = final(p.Hyperbolic2(0.8, 3.0, 0.7, 5.0, 1.0, 601, 5.0, 12, device=device), 2**14)
    assert_law(x, stationary(lambda x: (0.8 - 3 * (x - 5) / np.hypot(0.7, x - 5)) / 2, np.ones_like, -5, 15))
    steepness = (9 - 0.64) ** 0.5
    assert_mean(x, 5 + 0.56 * special.kv(2, 0.7 * steepness) / (steepness * special.kv(1, 0.7 * steepness)))


@pytest.mark.parametrize(("model", "power"), [(p.AitSahalia, 1), (p.NonLinearSDE, 2)])
def test_non_linear_drifts_have_their_stationary_laws(device, model, power):
    x = final(model(0.2, -0.3, 0.5, -1.0, 0.1, 0.2, 0.1, 1.5, 601, t=6, device=device), 2**14)
    assert x.min() > 0
    assert_law(
        x,
        stationary(
            lambda x: 0.2 / x - 0.3 + 0.5 * x - x * x,
            lambda x: (0.1 + 0.2 * x + 0.1 * x**1.5) ** power,
            1e-3,
            8,
        ),
    )


def test_non_linear_drifts_hold_the_classic_models(device):
    common = {"n": 33, "x0": 0.0, "device": device, "dtype": "f64"}
    pairs = [
        (p.AitSahalia(0, 0.6, -1, 0, 0, 0.04, 0, 1, **common), p.Cir(1, 0.6, 0.2, scheme="euler", **common)),
        (
            p.NonLinearSDE(0, 0.6, -1, 0, 0, 0.3, 0, 1, **common),
            p.LinearSDE(0.6, -1, 0.3, scheme="euler", **common),
        ),
        (p.NonLinearSDE(0, 0.6, -1, 0, 0.3, 0, 0, 1, **common), p.Ou(1, 0.6, 0.3, scheme="euler", **common)),
    ]
    for general, special_case in pairs:
        assert_close(whole(general, 99), whole(special_case, 99))
    radial = final(p.AitSahalia(0.5, 0, -1, 0, 0.25, 0, 0, 1, 257, device=device), 2**14)
    assert_mean(radial**2, math.exp(-2) + 0.625 * -math.expm1(-2))


def wishart_flow(b, a, t):
    d = len(b)
    flow = linalg.expm(t * np.block([[b, a.T @ a], [np.zeros((d, d)), -b.T]]))
    return flow[:d, :d], flow[:d, d:] @ flow[:d, :d].T


DRIFT = np.array([[-0.8, 0.2, 0.0], [-0.1, -0.5, 0.3], [0.2, 0.0, -0.3]])
LOADING = np.array([[0.5, 0.1, 0.0], [0.05, 0.4, -0.2], [0.0, 0.1, 0.3]])
WISHARTS = {
    "definite": (4.5, DRIFT, LOADING, np.array(CORRELATION), "exact", 3),
    "least degrees": (2.0, DRIFT, LOADING, np.array(CORRELATION), "exact", 4),
    "singular start": (2.3, DRIFT, LOADING, np.outer([1, -1, 0.5], [1, -1, 0.5]), "exact", 3),
    "from zero": (2.0, DRIFT, LOADING, np.zeros((3, 3)), "exact", 3),
    "singular noise": (
        2.5,
        -0.5 * np.eye(3),
        np.outer([1, 0, 0], [0.0, 0.5, -0.3]),
        np.array(CORRELATION),
        "exact",
        3,
    ),
    "scalar": (0.5, np.array([[-0.5]]), np.array([[0.4]]), np.array([[0.3]]), "exact", 3),
    "euler": (4.5, DRIFT, LOADING, np.array(CORRELATION), "euler", 129),
}


@pytest.mark.parametrize("case", WISHARTS)
def test_wishart(device, dtype, case):
    alpha, b, a, x0, scheme, n = WISHARTS[case]
    process = p.Wishart(alpha, b, a, x0, n, scheme=scheme, device=device, dtype=dtype)
    x, (m, q), d = (
        process.sample_par(2**14, at=-1, key=1)[:, 0].double().cpu(),
        wishart_flow(b, a, 1.0),
        len(b),
    )
    assert torch.equal(x, x.mT)
    assert torch.linalg.eigvalsh(x).min() > -1e-5
    assert_mean(x, torch.tensor(m @ x0 @ m.T + alpha * q), 1e-6)
    v = np.array(CORRELATION)[:d, :d] * 0.7
    spread = np.eye(d) + 2 * q @ v
    transform = np.exp(-np.trace(v @ np.linalg.solve(spread, m @ x0 @ m.T))) / np.linalg.det(spread) ** (
        alpha / 2
    )
    assert_mean((-(x * torch.tensor(v)).sum((1, 2))).exp(), transform)
