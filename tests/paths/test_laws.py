"""Each model against its closed forms and published prices."""

import math

import pytest
import torch
from scipy import stats
from support.checks import assert_mean, assert_paths_agree
from support.closed_forms import cir_laplace, cir_moments, heston_call, heston_characteristic, phi, tensors
from support.noise import Noise

from catalogue.diffusions import CIR, GBM, OU
from catalogue.markets import HESTON
from torch_tensor0.processes import Bm, Cir, Gbm, Heston, Ou

PATHS = 2**17
# Andersen (2008), case I; Broadie and Kaya (2006). Both break the Feller condition.
ANDERSEN = {
    "kappa": 0.5,
    "theta": 0.04,
    "sigma": 1.0,
    "rho": -0.9,
    "mu": 0.0,
    "s0": 100.0,
    "v0": 0.04,
    "t": 10.0,
}
ANDERSEN_CALLS = {70.0: 35.8497697, 100.0: 13.0846701, 140.0: 0.2957744}
BROADIE_KAYA = {
    "kappa": 2.0,
    "theta": 0.09,
    "sigma": 1.0,
    "rho": -0.3,
    "mu": 0.05,
    "s0": 100.0,
    "v0": 0.09,
    "t": 5.0,
}
BROADIE_KAYA_CALLS = {100.0: 34.9997584}
BROKEN_FELLER = {"theta": 0.5, "mu": 0.04, "sigma": 1.0, "x0": 0.09, "t": 1.5}


@pytest.fixture
def place(device, dtype):
    return {"device": device, "dtype": dtype, "seed": 11}


def assert_normal(x, mean, variance):
    assert stats.kstest(x.double().cpu(), stats.norm(float(mean), math.sqrt(variance)).cdf).pvalue > 1e-6
    assert_moments(x, mean, variance)


def assert_moments(x, mean, variance):
    assert_mean(x, mean)
    assert_mean((x.double() - float(mean)) ** 2, variance)


def test_brownian_covariance_is_the_lesser_time(place):
    process = Bm(6, t=2.5, **place)
    x, times = process.sample_par(PATHS), process.times.cpu()
    assert_mean(x[:, :, None] * x[:, None, :], torch.minimum(times[:, None], times[None, :]))
    assert_normal(x[:, -1], 0.0, 2.5)


@pytest.mark.parametrize("n", [2, 50])
def test_exact_gbm_is_lognormal_on_any_grid(place, n):
    mu, sigma, x0, t = GBM.values()
    x = Gbm(n=n, **GBM, **place).sample_par(PATHS)
    assert (x[:, 0] == x0).all()
    assert_normal((x[:, -1] / x0).log(), (mu - sigma**2 / 2) * t, sigma**2 * t)


def test_euler_gbm_has_the_moments_of_its_recursion(place):
    mu, sigma, x0, t = 0.8, 0.25, 2.0, 1.5
    x, h = Gbm(mu, sigma, 4, x0, t, scheme="euler", **place).sample_par(PATHS)[:, -1], t / 3
    assert_mean(x, x0 * (1 + mu * h) ** 3)
    assert_mean(x * x, x0**2 * ((1 + mu * h) ** 2 + sigma**2 * h) ** 3)


@pytest.mark.parametrize("theta", [1.5, 1e-9, -0.7])
def test_exact_ou_has_its_gaussian_law(place, theta):
    speed, mu, sigma, x0, t = tensors(*(OU | {"theta": theta}).values())
    x = Ou(n=3, **OU | {"theta": theta}, **place).sample_par(PATHS)
    middle, end = (mu + (x0 - mu) * torch.exp(-speed * time) for time in (t / 2, t))
    assert_normal(x[:, 2], end, sigma**2 * phi(2 * speed, t))
    assert_mean(
        (x[:, 1] - middle) * (x[:, 2] - end), torch.exp(-speed * t / 2) * sigma**2 * phi(2 * speed, t / 2)
    )


def test_euler_ou_has_the_law_of_its_recursion(place):
    theta, mu, sigma, x0, t = OU.values()
    x, decay = Ou(n=4, **OU, scheme="euler", **place).sample_par(PATHS)[:, -1], 1 - theta * t / 3
    assert_normal(x, mu + (x0 - mu) * decay**3, sigma**2 * t / 3 * (1 + decay**2 + decay**4))


@pytest.mark.parametrize(
    "values", [CIR, BROKEN_FELLER, CIR | {"x0": 0.0}, CIR | {"theta": -0.4, "mu": -0.2}], ids=str
)
def test_exact_cir_is_a_scaled_noncentral_chi_square(place, values):
    theta, mu, sigma, x0, t = tensors(*values.values())
    x = Cir(n=5, **values, **place).sample_par(PATHS)[:, -1].double().cpu()
    c = sigma**2 * phi(theta, t) / 4
    law = stats.ncx2(4 * theta * mu / sigma**2, x0 * torch.exp(-theta * t) / c, scale=c)
    for level in (1e-20, 1e-3, 0.05, 0.2, 0.4):
        assert_mean(x < level, law.cdf(level), bias=1 / PATHS)
    assert_mean(torch.exp(-5 * x), cir_laplace(5, theta, mu, sigma, x0, t))


@pytest.mark.parametrize("scheme", ["exact", "qe"])
@pytest.mark.parametrize("values", [CIR, BROKEN_FELLER, CIR | {"mu": 0.0}, CIR | {"sigma": 1e-3}], ids=str)
def test_cir_has_two_exact_moments_on_a_coarse_grid(place, scheme, values):
    x = Cir(n=4, **values, scheme=scheme, **place).sample_par(PATHS)
    assert x.min() >= 0
    assert_moments(x[:, -1], *cir_moments(*tensors(*values.values())))


@pytest.mark.parametrize("scheme", ["exact", "qe"])
def test_cir_without_noise_follows_its_ode(place, scheme):
    process = Cir(n=9, **CIR | {"sigma": 0.0}, scheme=scheme, **place)
    expected = CIR["mu"] + (CIR["x0"] - CIR["mu"]) * torch.exp(-CIR["theta"] * process.times)
    torch.testing.assert_close(process.sample(), expected)


# Each allowance is for the step: the trapezoid rule, and for Euler a first-order bias too.
@pytest.mark.parametrize(
    ("scheme", "n", "bias"), [("exact", 101, 1e-4), ("qe", 101, 1e-4), ("euler", 1001, 1e-3)]
)
def test_cir_bond_with_the_feller_condition_broken(place, scheme, n, bias):
    process = Cir(0.1, 0.1, 0.5, n, x0=0.1, t=10.0, scheme=scheme, **place)
    assert_mean(
        process.sample_map(2**16, lambda r: torch.exp(-torch.trapezoid(r, dx=10 / (n - 1)))), 0.6401495, bias
    )


PUBLISHED = pytest.mark.parametrize(
    ("values", "calls"),
    [(ANDERSEN, ANDERSEN_CALLS), (BROADIE_KAYA, BROADIE_KAYA_CALLS)],
    ids=["andersen", "broadie-kaya"],
)


@PUBLISHED
def test_the_closed_form_oracle_gives_the_published_prices(values, calls):
    for strike, price in calls.items():
        assert heston_call(strike, *tensors(*values.values())).item() == pytest.approx(price, abs=1e-5)


@PUBLISHED
@pytest.mark.parametrize(
    ("scheme", "n", "bias"), [("qe", 161, 0.0), ("exact", 161, 0.0), ("euler", 2001, 0.05)]
)
def test_heston_gives_the_published_prices(place, values, calls, scheme, n, bias):
    s = Heston(n=n, **values, scheme=scheme, **place).sample_par(PATHS, at=[-1]).s.double().cpu()
    strikes, prices = tensors(list(calls), list(calls.values()))
    discount = math.exp(-values["mu"] * values["t"])
    # By parity, from the put: it is bounded, so its standard error can be trusted.
    assert_mean(discount * (strikes - s).relu() + values["s0"] - discount * strikes, prices, bias)


@pytest.mark.parametrize(
    "values", [ANDERSEN, ANDERSEN | {"mu": 0.04, "v0": 0.3}, HESTON | {"rho": 0.5, "t": 10.0}], ids=str
)
def test_qe_mean_spot_is_the_forward_at_one_step_a_year(place, values):
    process = Heston(n=11, **values, **place)
    assert_mean(
        process.sample_par(2**20).s,
        values["s0"] * torch.exp(values["mu"] * process.times.double().cpu()),
        bias=1e-9,
    )


def test_qe_misses_the_forward_without_its_correction(device):
    process = Heston(n=11, **ANDERSEN, martingale_correction=False, device=device, seed=11)
    mean, stderr = process.expectation(lambda paths: paths.s[:, 0], 2**22, at=[-1])
    assert abs(mean - 100) > 8 * stderr


@pytest.mark.parametrize("scheme", ["qe", "exact"])
def test_heston_characteristic_function_far_from_feller(place, scheme):
    x = (
        Heston(n=51, **ANDERSEN | {"t": 1.0, "s0": 1.0}, scheme=scheme, **place)
        .sample_par(PATHS, at=[-1])
        .s.log()
    )
    assert_mean(torch.cat([torch.cos(4 * x), torch.sin(4 * x)], 1), torch.tensor([0.87929, 0.08732]))
    assert heston_characteristic(4.0, *tensors(0.5, 0.04, 1.0, -0.9, 0.04, 1.0)).item() == pytest.approx(
        0.87929 + 0.08732j, abs=1e-5
    )


@pytest.mark.parametrize("scheme", ["qe", "exact", "euler"])
@pytest.mark.parametrize(("sigma", "n"), [(0.0, 2), (1e-7, 101)])
def test_heston_with_constant_variance_is_lognormal(place, scheme, sigma, n):
    s, v = Heston(2.0, 0.09, sigma, -0.9, 0.05, n, scheme=scheme, **place).sample_par(PATHS, at=[-1])
    torch.testing.assert_close(v, torch.full_like(v, 0.09), rtol=1e-4, atol=0)
    assert_normal(s[:, 0].log(), 0.05 - 0.045, 0.09)


def test_three_halves_has_a_square_root_reciprocal_and_agrees_with_fine_euler(place):
    values = {"kappa": 20.0, "theta": 0.06, "sigma": 2.5, "rho": -0.7, "mu": 0.03, "v0": 0.09, "t": 0.5}
    s, v = Heston(n=41, **values, pow="3/2", **place).sample_par(PATHS, at=[-1])
    speed, constant = 20.0 * 0.06, 20.0 + 2.5**2
    assert_moments(1 / v[:, 0], *cir_moments(*tensors(speed, constant / speed, 2.5, 1 / 0.09, 0.5)))
    assert_mean(s, math.exp(0.03 * 0.5))
    fine = Heston(n=501, **values, pow="three_halves", scheme="euler", **place).sample_par(
        PATHS, at=[-1], key=5
    )
    assert_mean(
        torch.cat([(1 - s).relu() - (1 - fine.s).relu(), s.log() * v - fine.s.log() * fine.v], 1), 0.0
    )


def normals(site, m, steps):
    return [torch.from_numpy(Noise(4, m).normal(site, step)) for step in range(steps)]


@pytest.mark.parametrize("use_sym", [False, True])
def test_euler_heston_is_full_truncation_or_reflection(device, use_sym):
    kappa, theta, sigma, rho, mu, s0, v0, t = (values := ANDERSEN | {"t": 1.0, "mu": 0.05}).values()
    h, x, hidden = t / 12, torch.zeros(200, dtype=torch.float64), torch.full((200,), v0, dtype=torch.float64)
    for z2, z1 in zip(normals(0, 200, 12), normals(1, 200, 12), strict=True):
        v = hidden.relu()
        x = x + (mu - v / 2) * h + torch.sqrt(v * h) * (rho * z2 + math.sqrt(1 - rho**2) * z1)
        hidden = hidden + kappa * (theta - v) * h + sigma * torch.sqrt(v * h) * z2
        hidden = hidden.abs() if use_sym else hidden
    process = Heston(n=13, **values, scheme="euler", use_sym=use_sym, device=device, dtype="f64")
    expected = torch.stack([s0 * x.exp(), hidden.relu()], 1)
    assert_paths_agree(torch.cat(process.sample_par(200, at=[-1], key=4), 1), expected, torch.float64)


@pytest.mark.parametrize("sigma", [0.3, 1.0])
def test_qe_step_is_andersens(device, sigma):
    kappa, theta, _, rho, mu, s0, v, h = (
        values := ANDERSEN | {"sigma": sigma, "v0": 0.09, "t": 0.5}
    ).values()
    m, w = cir_moments(*tensors(kappa, theta, sigma, v, h))
    psi, (zv,), (zx,) = w / m**2, normals(0, 500, 1), normals(2, 500, 1)
    k2, k3 = h / 2 * (kappa * rho / sigma - 0.5) + rho / sigma, h * (1 - rho**2) / 2
    a = k2 + k3 / 2
    assert (psi <= 1.5) == (sigma == 0.3)
    if psi <= 1.5:
        b2 = 2 / psi - 1 + torch.sqrt(2 / psi * (2 / psi - 1))
        g = m / (1 + b2)
        updated, moment = (
            g * (b2.sqrt() + zv) ** 2,
            torch.exp(a * b2 * g / (1 - 2 * a * g)) / torch.sqrt(1 - 2 * a * g),
        )
    else:
        p, u = (psi - 1) / (psi + 1), 1 - torch.from_numpy(Noise(4, 500).uniform(1, 0))
        beta = (1 - p) / m
        updated, moment = (
            torch.where(u <= p, 0, torch.log((1 - p) / (1 - u)) / beta),
            p + beta * (1 - p) / (beta - a),
        )
    x = mu * h - moment.log() - k3 * v / 2 + k2 * updated + torch.sqrt(k3 * (v + updated)) * zx
    paths = Heston(n=2, **values, device=device, dtype="f64").sample_par(500, at=[1], key=4)
    assert_paths_agree(torch.cat(paths, 1), torch.stack([s0 * x.exp(), updated], 1), torch.float64)
