"""The law of each jump diffusion, Levy process and subordinator."""

import cmath
import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from support.checks import assert_mean
from support.laws import (
    assert_close,
    assert_cumulants,
    assert_law,
    assert_moments,
    assert_transform,
    final,
    whole,
)
from torch import distributions as d

from models.test_events import hawkes_count
from torch_tensor0 import processes as p

KOU = p.DoubleExponential(0.4, 10.0, 5.0)


def assert_price(log_prices, strike, rate, t, published):
    assert_mean(math.exp(-rate * t) * (log_prices.exp() - strike).relu(), published)


@pytest.mark.parametrize("n", [2, 9])
def test_published_prices(device, dtype, n):
    common, start = {"device": device, "dtype": dtype}, math.log(100)
    merton = p.Merton(0.08, 0.25 * 0.75**0.5, 1, None, d.Normal(-0.0078125, 0.125), n, start, 0.5, **common)
    assert_price(final(merton, 2**19), 100, 0.08, 0.5, 8.954195)
    price = p.MjdLog(
        0.08, sigma=0.25 * 0.75**0.5, lambda_=1, nu=-0.0078125, omega=0.125, n=n, s0=100, t=0.5, **common
    )
    assert_price(final(price, 2**19).log(), 100, 0.08, 0.5, 8.954195)
    assert_price(
        final(p.Kou(0.05, 0.16, 1, None, KOU, n, start, 0.5, **common), 2**19), 98, 0.05, 0.5, 9.147317
    )
    forward = start + 0.1 + math.log(1 + 0.14 * 0.2 - 0.0144 * 0.1) / 0.2
    assert_price(final(p.Vg(-0.14, 0.12, 0.2, n, forward, **common), 2**19), 90, 0.1, 1, 19.099355)


@pytest.mark.parametrize(
    ("model", "law", "moments"),
    [
        (p.Merton, d.Normal(-0.1, 0.2), [-0.1, 0.05, -0.013]),
        (p.Kou, KOU, [math.factorial(r) * (0.4 / 10**r + (-1) ** r * 0.6 / 5**r) for r in (1, 2, 3)]),
    ],
)
def test_jump_diffusion_cumulants(device, model, law, moments):
    x = final(model(0.05, 0.2, 3, 0.1, law, 2, 0.3, 2, device=device))
    assert_cumulants(x, 0.3 + 2 * (0.03 - 0.3 + 3 * moments[0]), 2 * (0.04 + 3 * moments[1]), 6 * moments[2])


@pytest.mark.parametrize(
    "law",
    [
        d.Normal(0.1, 0.4),
        d.Exponential(6.0),
        d.Gamma(1.5, 8.0),
        KOU,
        p.Rademacher(0.3),
        p.TemperedStable(0.6, 0.2, 6.0),
        0.2,
    ],
    ids=lambda law: type(law).__name__,
)
def test_theta_none_makes_the_price_grow_at_alpha(device, law):
    assert_mean(final(p.Merton(0.05, 0.2, 2, None, law, 5, device=device)).exp(), math.exp(0.05))


def stable_cf(u, alpha, beta):
    skew = -2 / math.pi * math.log(u) if alpha == 1 else math.tan(math.pi * alpha / 2)
    return cmath.exp(-(u**alpha) * (1 - 1j * beta * skew))


U = 1.5
TRANSFORMS = {
    "normal": (d.Normal(0.2, 0.5), cmath.exp(0.2j * U - U * U / 8)),
    "exponential": (d.Exponential(2.0), 2 / (2 - 1j * U)),
    "gamma": (d.Gamma(0.3, 0.8), (1 - 1j * U / 0.8) ** -0.3),
    "double exponential": (p.DoubleExponential(0.3, 2.0, 1.0), 0.6 / (2 - 1j * U) + 0.7 / (1 + 1j * U)),
    "rademacher": (p.Rademacher(0.7), math.cos(0.7 * U)),
    "tempered stable": (
        p.TemperedStable(0.6, 0.7, 2.0),
        cmath.exp(0.7 * special.gamma(-0.6) * ((2 - 1j * U) ** 0.6 - 2**0.6)),
    ),
    **{
        f"stable {alpha} {beta}": (p.Stable(alpha, beta, 0.4), stable_cf(0.4 * U, alpha, beta))
        for alpha, beta in ((0.5, 0), (1, 0), (2, 0), (0.6, 1), (0.8, -0.5), (1, 0.7), (1.5, -1))
    },
    "by quantiles": (d.Laplace(0.1, 0.4), cmath.exp(0.1j * U) / (1 + 0.16 * U * U)),
    "by sampling": (d.Binomial(3, 0.2), (0.8 + 0.2 * cmath.exp(1j * U)) ** 3),
    "by a function": (lambda shape: 0.5 * torch.randn(shape), math.exp(-U * U / 8)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_law_summed(device, name):
    law, transform = TRANSFORMS[name]
    process = p.LevyDiffusion(0.1, 0.2, law, 1.5, 3, device=device)
    assert process.device_ready() != name.startswith("by")
    assert_transform(final(process, 2**15), U, cmath.exp(0.1j * U - 0.02 * U * U + 1.5 * (transform - 1)))
    if type(law).__module__.startswith("torch_tensor0"):
        assert_transform(law.sample((2**15,)).double(), U, transform, 1e-7)  # Float32 rounds a fixed size.


@pytest.mark.parametrize(
    "law",
    [
        d.Normal(0.05, 0.1),
        d.Exponential(5.0),
        d.Gamma(1.5, 8.0),
        p.DoubleExponential(0.4, 5.0, 20.0),
        p.Rademacher(0.3),
        p.Stable(2.0, 0, 0.1),
        p.TemperedStable(0.6, 0.2, 6.0),
        d.Uniform(-0.5, 0.2),
    ],
    ids=lambda law: type(law).__name__,
)
def test_each_law_compounded_as_a_product(device, law):
    process = p.Bates1996(3, None, 0, 0, 0, 0, law, 3, mu=0, v0=0, device=device)
    assert process.device_ready() != isinstance(law, d.Uniform)
    square = 0.02 if isinstance(law, p.Stable) else float(law.variance + law.mean**2)
    assert_moments(final(process).s, 1.0, math.expm1(3 * square))


def test_merton_price(device):
    s = final(p.MjdLog(r=0.05, r_f=0.02, sigma=0.2, lambda_=3, nu=-0.1, omega=0.2, n=3, device=device))
    assert_mean(s, math.exp(0.03))
    assert_moments(s.log(), 0.01 - 3 * math.expm1(-0.08) - 0.3, 0.04 + 0.15)
    assert_law(
        final(p.MjdLog(0.03, sigma=0.2, lambda_=0, nu=-0.1, omega=0.2, n=3, device=device)).log(),
        stats.norm(0.01, 0.2),
    )


@pytest.mark.parametrize("n", [2, 40])
def test_hawkes_jumps_cluster_on_any_grid(device, n):
    assert_mean(
        final(p.HawkesJD(0.05, 0.2, 2, 6, 9, -0.1, 0.1, n, t=2, device=device)),
        0.06 - 0.1 * hawkes_count(2, 6, 9, 2),
    )
    assert_cumulants(final(p.HawkesJD(0, 0, 2, 0, 9, 1, 0, n, t=2, device=device)), 4, 4, 4)
    assert (final(p.HawkesJD(0, 0, 0, 6, 9, 1, 0, n, device=device), 9) == 0).all()


def test_fractional_ou_with_jumps(device):
    sizes = d.Normal(0.2, 0.1)
    level = 0.5 + 3 * 0.2 / 1.5
    for process in (
        p.JumpFou(0.3, 1.5, 0.5, 0.2, sizes, 3, 9, device=device),
        p.JumpFOUCustom(0.3, 1.5, 0.5, 0.2, d.Gamma(1.0, 3.0), sizes, 9, device=device),
        p.JumpFOUCustom(0.3, 1.5, 0.5, 0.2, d.Weibull(1 / 3, 1.0), d.Laplace(0.2, 0.1), 9, device=device),
    ):
        assert_mean(final(process, 2**15), level * (1 - (1 - 1.5 / 8) ** 8))
    assert_moments(
        final(p.JumpFou(0.3, 0, 0, 0.5, sizes, 3, 9, t=2, device=device)), 1.2, 0.25 * 2**0.6 + 6 * 0.05
    )
    for waits in (0.375, lambda shape: torch.full(shape, 0.375)):
        steps = p.JumpFOUCustom(0.3, 0, 0, 0, waits, 1.0, 9, 2.0, device=device)
        assert steps.sample().tolist() == [2, 2, 2, 3, 3, 3, 4, 4, 4]


@pytest.mark.parametrize("n", [2, 101])
def test_subordinated_brownian_motions(device, n):
    x = final(p.Vg(-0.3, 0.4, 0.5, n, device=device))
    assert_cumulants(x, -0.3, 0.16 + 0.045, -2 * 0.027 * 0.25 - 3 * 0.16 * 0.15)
    assert_transform(x, 2, (1 + 0.3j + 0.16) ** -2)
    x = final(p.Nig(-0.3, 0.4, 0.5, n, device=device))
    assert_cumulants(x, -0.3, 0.205, -0.45 * 0.205)
    assert_transform(x, 2, cmath.exp(2 * (1 - cmath.sqrt(1 + 0.32 + 0.6j))))


def test_inverse_gaussian_processes_on_a_fine_grid(device):
    x = whole(p.IGSubordinator(0.8, 2.0, 2001, device=device), 2**12)
    assert (x.diff() >= 0).all()
    assert_law(x[:, -1], stats.invgauss(0.4 / 0.64, scale=0.64))
    assert_cumulants(final(p.Ig(1.5, 9, device=device)), 1.5, 1.5, 4.5)
    assert_close(
        whole(p.Ig(1.5, 9, device=device), 9), whole(p.IGSubordinator(1.5, 1, 9, device=device), 9), 1e-6
    )


def test_bilateral_gamma(device):
    cumulants = [math.factorial(r - 1) * (4 / 3**r + (-1) ** r * 3 / 6**r) for r in (1, 2, 3)]
    x = final(p.BilateralGamma(4, 3, 3, 6, 9, device=device))
    assert_cumulants(x, *cumulants)
    assert_transform(x, 2, (1 - 2j / 3) ** -4 * (1 + 2j / 6) ** -3)
    assert_cumulants(
        final(p.BilateralGammaMotion(0.5, 4, 3, 3, 6, 9, device=device)),
        cumulants[0],
        cumulants[1] + 0.25,
        cumulants[2],
    )


def classical(order, alpha, up=1.0, down=1.0):
    return special.gamma(order - alpha) * (
        up * 2 ** (alpha - order) + (-1) ** order * down * 5 ** (alpha - order)
    )


@pytest.mark.parametrize("alpha", [0.3, 1.0, 1.5, 1.8])
@pytest.mark.parametrize("j", [2, 300])
def test_tempered_stable_processes_have_their_mean_and_variance_for_any_series(device, alpha, j):
    assert_moments(final(p.Cgmy(1, 2, 5, alpha, 3, j, device=device), 2**14), 0.0, classical(2, alpha))
    assert_moments(
        final(p.KoBoL(1, 2, 1, 2, 5, alpha, 3, j, 0.5, device=device), 2**14), 0.5, classical(2, alpha, up=2)
    )
    for model in (p.Cts, p.Rdts):
        assert_moments(final(model(2, 5, alpha, 3, j, t=4, device=device), 2**14), 0.0, 4.0)


def test_tempered_stable_processes_have_their_skew(device):
    assert_cumulants(
        final(p.KoBoL(0.5, 2, 1, 2, 5, 0.5, 3, 100, device=device)),
        0,
        *(classical(r, 0.5, 1, 0.5) for r in (2, 3, 4)),
    )
    assert_cumulants(
        final(p.Cts(2, 5, 0.5, 3, 100, t=0.5, device=device)),
        0,
        0.5,
        0.5 * classical(3, 0.5) / classical(2, 0.5),
    )
    scale = 2**0.25 / (special.gamma(0.75) * (2**-1.5 + 5**-1.5))
    third = scale * 2**0.25 * special.gamma(1.25) * (2**-2.5 - 5**-2.5)
    assert_cumulants(final(p.Rdts(2, 5, 0.5, 3, 100, t=0.5, device=device)), 0, 0.5, 0.5 * third)
    assert torch.equal(
        whole(p.KoBoL(0.5, 1, 1, 2, 5, 0.5, 9, 50, device=device), 9),
        whole(p.Cgmy(0.5, 2, 5, 0.5, 9, 50, device=device), 9),
    )


def test_cgmy_on_five_thousand_points(device):
    def side(rate, u):
        return special.gamma(-0.8) * ((rate - 1j * u) ** 0.8 - rate**0.8 + 0.8j * u * rate**-0.2)

    process = p.Cgmy(1, 2, 5, 0.8, 5000, 500, device=device)
    assert process.sample().shape == (5000,)
    assert_transform(final(process, 2**12), 2, cmath.exp(side(2, 2) + side(5, -2)))


@pytest.mark.parametrize("mean", [0.7, 800, 1e10])
@pytest.mark.parametrize("n", [2, 5])
def test_poisson_counts_for_any_mean(device, mean, n):
    x = whole(p.PoissonSubordinator(mean, n, device=device, dtype="f64"))
    assert (x.diff() >= 0).all()
    assert (x == x.round()).all()
    assert_cumulants(x[:, -1], mean, mean, mean)
    assert_mean(x[:, -1] == 0, math.exp(-mean))


@pytest.mark.parametrize("n", [2, 10_001], ids=["shape 1", "shape 1e-4"])
def test_the_gamma_process(device, dtype, n):
    process = p.GammaSubordinator(0.5, 3.0, n, t=2, device=device, dtype=dtype)
    assert (whole(process, 16).diff() >= 0).all()
    assert_law(final(process, 2**11), stats.expon(scale=1 / 3))


@pytest.mark.parametrize("alpha", [0.2, 0.5, 0.95])
def test_the_stable_subordinator(device, alpha):
    x = whole(p.AlphaStableSubordinator(alpha, 0.7, 9, device=device))
    assert (x[:, 1:] >= x[:, :-1]).all()
    assert_mean((-2 * x[:, -1]).exp(), math.exp(-0.7 * 2**alpha))
    if alpha == 0.5:
        assert_law(x[:, -1], lambda x: special.erfc(0.35 / np.sqrt(x)))


@pytest.mark.parametrize("epsilon", [0.1, 0.003])
def test_the_tempered_stable_subordinator_keeps_its_small_jumps(device, epsilon):
    x = whole(p.TemperedStableSubordinator(0.7, 1, 5, epsilon, 5, device=device), 2**15)
    assert (x.diff() >= 0).all()
    assert_cumulants(x[:, -1], *(special.gamma(r - 0.7) * 5 ** (0.7 - r) for r in (1, 2, 3)))
    assert_mean((-x[:, -1]).exp(), math.exp(-special.gamma(0.3) / 0.7 * (6**0.7 - 5**0.7)))


@pytest.mark.parametrize(("alpha", "u_max"), [(0.7, None), (0.5, 0.5)])
def test_the_inverse_subordinator_extends_a_short_table(device, alpha, u_max):
    x = whole(p.InverseAlphaStableSubordinator(alpha, 1.0, 3, 2.0, 256, u_max, device=device), 2**14)
    assert (x.diff() >= 0).all()
    error = (u_max or 7.2) / 255  # One step of the table.
    for column, t in ((1, 1.0), (2, 2.0)):
        assert_mean(x[:, column], t**alpha / special.gamma(1 + alpha), error / 2)
    if alpha == 0.5:
        assert_law(x[:, -1], stats.halfnorm(scale=2))
