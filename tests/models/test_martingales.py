"""Prices, forwards and deflated bonds keep their means, on coarse grids and at stressed parameters.

Each row gives values whose mean is 1. The rows stop short of tails that a sample of this size cannot see,
where a mean looks low although the scheme has no bias.
"""

import math

import numpy as np
import pytest
import torch
from scipy import special
from support.checks import assert_mean, parts
from torch.distributions import Normal

from torch_tensor0 import Expr
from torch_tensor0 import processes as p
from torch_tensor0.processes._process import definition_of

ROWS = {}


def rows(label, model, arguments, ratios, *schemes, **options):
    """`ratios(process, paths)` has the mean 1. There is a row for each scheme."""
    for scheme in schemes or [None]:
        chosen = options | ({"scheme": scheme} if scheme else {})
        ROWS["-".join(filter(None, [model.__name__, label, scheme]))] = (model, arguments, chosen, ratios)


def grows(start, rate=0.0, price=lambda x: x):
    """A price whose mean grows at `rate`. Euler steps compound it once a step."""

    def ratios(process, paths):
        times, steps = process.times.double(), torch.arange(process.n, device=process.device)
        is_euler = definition_of(process).options.get("scheme") == "euler" and not isinstance(
            process, p.Bergomi
        )
        growth = (1 + rate * times[1]) ** steps if is_euler else (rate * times).exp()
        return price(parts(paths)[0].double()) / (start * growth)

    return ratios


LOGNORMAL = ("exact", "euler")
rows("", p.Gbm, (0.2, 0.7, 3, 2.0, 3.0), grows(2.0, 0.2), *LOGNORMAL)
rows("", p.GbmLog, (), grows(1.0, 0.15), *LOGNORMAL, r=0.2, r_f=0.05, sigma=0.7, n=3, t=3.0)
rows("", p.GbmIh, (0.2, 0.0, 3, 2.0, 3.0, [0.9, 0.2]), grows(2.0, 0.2), *LOGNORMAL)
rows("", p.DisplacedDiffusion, (0.2, 0.7, 3.0, 3, -1.0, 3.0), grows(2.0, 0.2, lambda x: x + 3), *LOGNORMAL)
rows("", p.MultiGbm, (0.2, [0.7, 0.4], [[1, -1], [-1, 1]], 3, 2.0, 3.0), grows(2.0, 0.2), *LOGNORMAL)
rows("", p.LinearSDE, (0.0, 0.2, 0.7, 3, 2.0, 3.0), grows(2.0, 0.2), "splitting", "euler")
for gamma in (0.0, 0.3, 0.8, 1.0):
    rows(f"gamma {gamma}", p.Cev, (0.1, 0.7, gamma, 5, 0.5, 3.0), grows(0.5, 0.1), *LOGNORMAL)

SABR = ("lognormal", "euler")
for beta, v0 in ((0.0, 0.01), (0.1, 0.02), (0.5, 0.1), (0.9, 0.2), (1.0, 0.3)):
    rows(f"beta {beta}", p.Sabr, (0.3, beta, -0.6, 6, 0.02, v0, 10.0), grows(0.02), *SABR)
rows("one step", p.Sabr, (0.5, 0.3, 0.9, 2, 1.0, 3.0), grows(1.0), *SABR)
rows("", p.MultifactorSabr, ([1.0, 2.5], [0.0, 1.0, 0.4], -0.5, 0.4, 5, 1.0, 0.7, 4.0), grows(1.0), *SABR)

BERGOMI = (1.5, 0.1, -0.9, 4, 0.4, 2.0, 3.0, 0.9)
rows("", p.Bergomi, BERGOMI, grows(2.0, 0.1), *LOGNORMAL)
rows("variance", p.Bergomi, BERGOMI, lambda _, paths: paths.v / 0.16, *LOGNORMAL)
rows("", p.RoughBergomi, (0.05, 1.5, 0.1, -0.9, 4, 0.3, 2.0, 3.0), grows(2.0, 0.1))
rows("variance", p.RoughBergomi, (0.1, 1.5, 0.1, -0.9, 4, 0.3), lambda _, paths: paths.v / 0.09)
rows("", p.RlBlackScholes, (0.05, 2.0, 0.1, 0.4, 4, 3.0), grows(2.0, 0.1), "lift", "convolution")
rows("three nodes", p.RlBlackScholes, (0.1, 2.0, 0.1, 0.5, 13, 3.0, 3), grows(2.0, 0.1))
for hurst in (0.1, 0.9):
    rows(f"H {hurst}", p.Fgbm, (hurst, 0.1, 0.5, 4, 2.0, 2.0, True), grows(2.0, 0.1))

rows("", p.Merton, (0.1, 0.3, 3.0, None, Normal(-0.2, 0.3), 3, 0.0, 3.0), grows(1.0, 0.1, torch.exp))
KOU = p.DoubleExponential(0.4, 6.0, 2.0)
rows("", p.Kou, (0.1, 0.3, 3.0, None, KOU, 3, 0.0, 3.0), grows(1.0, 0.1, torch.exp))
rows("", p.MjdLog, (0.1,), grows(1.0, 0.1), sigma=0.3, lambda_=3.0, nu=-0.2, omega=0.3, n=3, t=3.0)
# Nothing compensates its jumps, so they are given a mean factor of 1.
rows("", p.HawkesJD, (0.1, 0.3, 1.0, 2.0, 3.0, -0.045, 0.3, 3, 0.0, 3.0), grows(1.0, 0.1, torch.exp))
REGIMES = (0.1, [[-3, 3], [1, -1]], [0.1, 0.7], 0, 3, 2.0, 3.0)
rows("", p.RegimeSwitchingDiffusion, REGIMES, grows(2.0, 0.1), "grid", "exact", "euler")

TENOR, RATE = np.arange(7.0), 0.05
CORRELATION = np.exp(-0.02 * abs(TENOR[1:, None] - TENOR[1:]))


def deflated_bonds(_, paths):
    """Over their prices today. A rate that has reset stands for a period of the rolled-over account."""
    return ((1 + RATE) / (1 + paths[:, :6].double())).cumprod(1)


rows("", p.Lmm, (TENOR, RATE, 0.4, 7), deflated_bonds, corr=CORRELATION)
rows("", p.Lmm, (TENOR, RATE, 0.3, 7), deflated_bonds, "euler", corr=CORRELATION)
rows("tenor", p.Bgm, (0.4, RATE, 6, 7, 6.0, TENOR, CORRELATION), deflated_bonds)
rows("", p.Bgm, ([0.7, 0.2], RATE, 2, 3, 3.0), grows(RATE), "predictor_corrector", "log_euler", "euler")
WU_ZHANG = (1.0, 0.5, 2.0, 0.4, RATE, 1.0)
rows("", p.WuZhangD, (*WU_ZHANG, 2, 4, 6.0, -0.7), grows(RATE, price=lambda x: x[:, :2]), "qe", "euler")
rows("tenor", p.WuZhangD, (*WU_ZHANG, 6, 13, 6.0, -0.6, TENOR, CORRELATION), deflated_bonds, "qe", "euler")


def hjm_bond(_, paths):
    """In steps of 2, on a flat curve of 3%."""
    return (0.3 - 2 * paths.r[:, :-1].double().cumsum(1)).exp() * paths.p[:, 1:]


def discounted(process, rates):
    """To the horizon, over a flat curve of 3%."""
    return (-torch.trapezoid(rates.double() - 0.03, process.times)).exp()


def cheyette_bond(process, paths):
    x, y = paths
    bond = process.zero_bond(4.0, 10.0, x[:, -1], y[:, -1])
    return discounted(process, process.short_rate(process.times, x)) * bond * math.exp(0.18)


rows("", p.Hjm, (), hjm_bond, sigma=lambda s, maturity: 0.1 / (1 + maturity - s), n=6, f0=0.03, t=10.0)
# A discount factor is an integral of the short rate, which needs a grid that resolves it.
rows("", p.HoLee, (0.05, 21, 0.03, None, 10.0), discounted)
rows("", p.Cheyette, (0.03, 0.2, 0.05 + 0.03 * (10 * Expr.x()).tanh(), 17, 4.0), cheyette_bond)


@pytest.mark.parametrize(("model", "arguments", "options", "ratios"), ROWS.values(), ids=ROWS)
def test_the_mean_is_kept_at_every_point(device, model, arguments, options, ratios):
    process = model(*arguments, **options, device=device)
    assert_mean(ratios(process, process.sample_par(2**17, key=1)), 1.0, 1e-6)


def test_the_drift_of_deflated_bonds_is_small_by_default_and_falls_with_the_step(device):
    """No step of positive rates keeps these means exactly, and Sobol points show what is left."""

    def drift(n, **scheme):
        process = p.Lmm(TENOR, RATE, 0.4, n, corr=CORRELATION, **scheme, sampler="sobol", device=device)
        mean, _ = process.expectation(lambda rates: deflated_bonds(None, rates)[:, -1], 2**16, at=[-1], key=1)
        return abs(mean.item() - 1)

    assert drift(7) < 1e-4
    assert drift(25, scheme="log_euler") < 0.4 * drift(7, scheme="log_euler") < 4e-4


@pytest.mark.parametrize("options", [{"scheme": "convolution"}, {}, {"degree": 3}], ids=str)
def test_a_rough_exponential_is_compensated_by_the_variance_that_was_drawn(device, options):
    common = {"n": 40, "t": 3.0, "device": device, "dtype": "f64", **options}
    driver = p.RlFBm(0.1, **common).sample_par(100, key=1)
    price = p.RlBlackScholes(0.1, 1.0, 0.0, 1.0, **common).sample_par(100, key=1)
    # The process is linear in two normals a step, which are those of Brownian motions with the same key.
    noise = p.Cgns(0.0, 40, 40.0, device=device, dtype="f64").sample_par(100, key=1)
    normals = torch.cat([part[:, 1:] for part in noise], 1).cpu()
    loadings = torch.linalg.lstsq(normals, driver.cpu()).solution
    torch.testing.assert_close(normals @ loadings, driver.cpu())
    torch.testing.assert_close((driver - price.log()).cpu(), loadings.square().sum(0).expand(100, -1) / 2)


def test_a_strict_local_martingale_loses_what_the_model_loses(device):
    """Above an elasticity of 1 the fall of the mean is the model's own, and has a closed form."""
    x = p.Cev(0.0, 1.0, 2.0, 5, 1.0, 3.0, device=device).sample_par(2**17, at=[-1], key=1)
    assert_mean(x, special.gammainc(0.5, 1 / 6))
