"""Every relative of the Heston model keeps its forward, and has a step that serves on a coarse grid."""

import math

import pytest
import torch
from support.checks import assert_mean
from support.closed_forms import cir_moments, heston_call, tensors
from support.laws import final
from support.programs import elementwise
from torch.distributions import Uniform

from torch_tensor0 import Expr
from torch_tensor0 import processes as p
from torch_tensor0.engine.tracing._laws import exponential_of_normal

KAPPA, THETA, SIGMA, RHO, RATE = 1.0, 0.16, 2.0, -0.8, 0.03
FACTOR = (KAPPA, THETA, SIGMA, RHO)
BATES = (KAPPA * THETA, KAPPA, SIGMA, RHO)
HYBRID = [[1, RHO, 0.3, 0], [RHO, 1, -0.2, 0], [0.3, -0.2, 1, -0.4], [0, 0, -0.4, 1]]
TWO_ASSETS = [0.3, RHO, -0.2, -0.2, RHO, 0.4]
BNS = ("exact", "midpoint", "euler")
DRAWN, CORRELATED, ROUGH = ("qe", "exact", "euler"), ("qe", "euler"), ("implicit", "euler")

MODELS = {
    "Heston": (lambda **k: p.Heston(*FACTOR, RATE, **k), DRAWN),
    "3/2": (lambda **k: p.Heston(22.84, 0.218, 8.56, -0.99, RATE, v0=0.06, pow="3/2", **k), ("exact",)),
    "3/2, slow": (lambda **k: p.Heston(0.0, 0.2, 3.0, -0.7, RATE, v0=0.3, pow="3/2", **k), ("exact",)),
    "3/2, rising": (lambda **k: p.Heston(5.0, 0.1, 2.0, 0.7, RATE, pow="3/2", **k), ("exact",)),
    "HestonLog": (lambda **k: p.HestonLog(RATE, kappa=KAPPA, theta=THETA, xi=SIGMA, rho=RHO, **k), DRAWN),
    "DoubleHeston": (lambda **k: p.DoubleHeston(*FACTOR, 3.0, 0.04, 0.5, 0.4, RATE, **k), DRAWN),
    "MultifactorHeston": (lambda **k: p.MultifactorHeston([0.1, 0.02], *FACTOR, RATE, **k), DRAWN),
    "BatesSvj": (lambda **k: p.BatesSvj(1, -0.1, 0.2, *BATES, mu=RATE, **k), DRAWN),
    "Bates1996": (lambda **k: p.Bates1996(1, None, *BATES, Uniform(-0.3, 0.2), mu=RATE, **k), DRAWN),
    "Hkde": (lambda **k: p.Hkde(RATE, *FACTOR, THETA, 1, 0.4, 10, 5, **k), DRAWN),
    "HestonSlv": (lambda **k: p.HestonSlv(*FACTOR, RATE, 1, 1.2 - 0.5 * Expr.x().tanh(), **k), CORRELATED),
    "Heston2D": (lambda **k: p.Heston2D(0, THETA, RATE, THETA, KAPPA, SIGMA, TWO_ASSETS, **k), CORRELATED),
    "HestonHullWhite2F": (
        lambda **k: p.HestonHullWhite2F(*FACTOR[:3], 0, 0.5, 0.05, 0.02, 0.2, HYBRID, s0=1, v0=THETA, **k),
        CORRELATED,
    ),
    "HestonStochCorr": (
        lambda **k: p.HestonStochCorr(RATE, 1, THETA, *FACTOR[:3], RHO, 1, RHO, 0.5, 0.5, **k),
        CORRELATED,
    ),
    "Bns": (lambda **k: p.Bns(0.1, 1.0, RATE, 0.5, 1.0, jump_rate=5.0, rho=-2.0, **k), BNS),
    "RlHeston": (lambda **k: p.RlHeston(0.1, 1, THETA, KAPPA, THETA, 0.5, RHO, RATE, **k), ROUGH),
    "FBatesSvj": (lambda **k: p.FBatesSvj(0.1, RATE, 1, THETA, THETA, 1, 0.5, RHO, 1, -0.1, 0.2, **k), ROUGH),
}


def discounted(paths, t):
    if hasattr(paths, "integral"):
        return paths.s * (-paths.integral).exp()
    price = paths.s if hasattr(paths, "s") else torch.stack([paths.x1, paths.x2], 1).exp()
    return price * math.exp(-RATE * t)


@pytest.mark.parametrize(
    ("name", "scheme"), [(name, scheme) for name, (_, schemes) in MODELS.items() for scheme in schemes]
)
def test_the_discounted_price_keeps_its_mean_in_yearly_steps(device, name, scheme):
    process = MODELS[name][0](n=4, t=3.0, scheme=scheme, device=device)
    assert_mean(discounted(final(process, 2**18), 3.0), 1.0)


@pytest.mark.parametrize(("scheme", "spread"), [("qe", 2), ("exact", 20)])
def test_a_step_whose_growth_would_have_no_mean_is_cut(device, scheme, spread):
    s = final(p.Heston(4.0, 0.09, 2.0, 0.9, 0.0, 2, t=3.0, scheme=scheme, device=device)).s
    assert s.std() < spread
    assert_mean(s, 1.0)


@pytest.mark.parametrize(
    "build",
    [
        lambda **k: p.HestonSlv(*FACTOR, RATE, 1.0, 1.0, **k),
        lambda **k: p.Heston2D(0, THETA, RATE, THETA, KAPPA, SIGMA, TWO_ASSETS, **k),
        lambda **k: p.HestonHullWhite2F(*FACTOR[:3], 0, 0, 0, 0, 0, HYBRID, s0=1, v0=THETA, r0=RATE, **k),
        lambda **k: p.HestonStochCorr(RATE, 1, THETA, *FACTOR[:3], RHO, 1, RHO, 0, 0.5, **k),
        lambda **k: p.Bates1996(0, None, *BATES, -0.1, mu=RATE, **k),
    ],
    ids=["HestonSlv", "Heston2D", "HestonHullWhite2F", "HestonStochCorr", "Bates1996"],
)
def test_the_default_prices_a_call_in_monthly_steps_where_euler_cannot(device, build):
    def calls(**scheme):
        paths = final(build(n=13, **scheme, device=device), 2**17)
        return math.exp(-RATE) * ((paths.s if hasattr(paths, "s") else paths.x1.exp()) - 1).relu()

    expected = heston_call(1.0, *tensors(*FACTOR, RATE, 1.0, THETA, 1.0)).item()
    assert_mean(calls(), expected)
    assert calls(scheme="euler").mean() > 1.1 * expected


def test_two_assets_keep_their_covariances_under_qe(device):
    def moments(**options):
        x1, v1, x2, v2 = final(p.Heston2D(0, 0.09, 0, 0.09, 2.0, 0.5, TWO_ASSETS, **options, device=device))
        return torch.stack([x1 * x2, v1 * v2, x1 * v2], 1)

    assert_mean(moments(n=33) - moments(n=257, scheme="euler"), 0.0)


def test_the_three_halves_step_prices_a_put_on_a_coarse_grid(device):
    def puts(n, **scheme):
        process = p.Heston(
            22.84, 0.218, 8.56, -0.99, 0.0, n, v0=0.06, t=0.5, pow="3/2", **scheme, device=device
        )
        return (torch.tensor([0.7, 1.0]) - final(process, key=n).s[:, None]).relu()

    assert_mean(puts(13) - puts(501, scheme="euler"), 0.0)


def test_the_exponential_of_a_normal_has_its_quantile(device):
    z = torch.linspace(-8, 8, 401, dtype=torch.float64, device=device)
    expected = -torch.special.log_ndtr(-z)
    torch.testing.assert_close(elementwise(exponential_of_normal, z), expected, rtol=1e-10, atol=0)


@pytest.mark.parametrize("scheme", ["exact", "qe"])
def test_a_drawn_square_root_step_does_not_drift_in_float32(device, scheme):
    values = (0.2, 0.03, 1e-4, 0.06)
    x = final(p.Cir(*values[:3], 2**18, values[3], scheme=scheme, device=device), 16)
    assert_mean(x, cir_moments(*tensors(*values, 1.0))[0])


@pytest.mark.parametrize("scheme", CORRELATED)
def test_a_price_that_its_leverage_takes_to_zero_stays_there(device, scheme):
    process = p.HestonSlv(
        1.2, 0.1, 0.9, -0.6, 0.0, 1.0, Expr.x() ** -0.3, 33, t=3.0, scheme=scheme, device=device
    )
    s = final(process).s
    assert (s == 0).any()
    assert_mean(s, 1.0)
