"""Noises, Brownian motions and time series."""

import math

import numpy as np
import pytest
import torch
from scipy import signal, stats
from support.checks import assert_mean
from support.laws import assert_close, assert_cumulants, assert_law, whole

from catalogue.diffusions import CORRELATION
from torch_tensor0 import processes as p


def assert_covariance(x, expected):
    x = x.flatten(1)
    assert_mean(x[:, :, None] * x[:, None], torch.as_tensor(expected), 1e-7)


def test_white_noise(device):
    x = whole(p.Wn(6, 0.3, 0.5, device=device))
    assert_cumulants(x.flatten(), 0.3, 0.25, 0.0, 0.0)
    assert_covariance(x.view(-1, 12) - 0.3, 0.25 * torch.eye(12))  # Two paths side by side.


def test_increments(device):
    x = whole(p.Gn(5, 2.0, device=device))
    assert_law(x.sum(1), stats.norm(0, 2**0.5))
    assert_covariance(x, 0.4 * torch.eye(5))
    assert_covariance(
        whole(p.Mcgns(CORRELATION, 4, 2.0, device=device), 2**15), np.kron(CORRELATION, 0.5 * np.eye(4))
    )
    common = {"n": 4, "device": device, "dtype": "f64"}
    assert_close(
        torch.stack(whole(p.Cgns(-0.6, **common), 9), 1), whole(p.Mcgns([[1, -0.6], [-0.6, 1]], **common), 9)
    )
    assert torch.equal(*whole(p.Cgns(1.0, **common), 9))


def test_correlated_brownian_motions(device):
    times = np.linspace(0, 2, 4)
    assert_covariance(
        torch.stack(whole(p.Cbms(-0.6, 4, 2.0, device=device)), 1),
        np.kron([[1, -0.6], [-0.6, 1]], np.minimum.outer(times, times)),
    )


def test_the_bridge(device):
    x, s = whole(p.BrownianBridge(0.5, 6, 0.25, 1.5, 2.0, device=device)), np.linspace(0, 2, 6)
    assert (x[:, [0, -1]] == torch.tensor([0.25, 1.5])).all()
    assert_covariance(
        x - torch.tensor(0.25 + 0.625 * s), 0.25 * np.minimum.outer(s, s) * (2 - np.maximum.outer(s, s)) / 2
    )


def lags(coefficients, sign, period=1):
    polynomial = np.zeros(len(coefficients) * period + 1)
    polynomial[::period] = [1, *(sign * np.array(coefficients))]
    return polynomial


def product(*polynomials):
    return math.prod(
        (np.polynomial.Polynomial(factor) for factor in polynomials), start=np.polynomial.Polynomial([1])
    ).coef


LONG = np.linspace(0.02, -0.01, 40).tolist()
FILTERS = {
    "AR(2)": (p.ARp, ([0.5, 0.2],), [1], lags([0.5, 0.2], -1)),
    "explosive": (p.ARp, (1.2,), [1], [1, -1.2]),
    "AR(40)": (p.ARp, (LONG,), [1], lags(LONG, -1)),
    "MA(3)": (p.MAq, ([0.5, -0.3, 0.1],), lags([0.5, -0.3, 0.1], 1), [1]),
    "walk": (p.Arima, ([], [], 1), [1], [1, -1]),
    "ARIMA(1,2,2)": (p.Arima, ([0.5], [0.3, 0.1], 2), [1, 0.3, 0.1], product([1, -0.5], [1, -1], [1, -1])),
    "airline": (
        p.Sarima,
        ([], [0.4], [], [-0.6], 1, 1, 12),
        product([1, 0.4], lags([-0.6], 1, 12)),
        product([1, -1], lags([1], -1, 12)),
    ),
    "seasonal": (
        p.Sarima,
        ([0.3], [], [0.4, -0.2], [0.5], 0, 2, 3),
        lags([0.5], 1, 3),
        product([1, -0.3], lags([0.4, -0.2], -1, 3), lags([2, -1], -1, 3)),
    ),
    "no season": (p.Sarima, ([0.5], [0.3], [], [], 1, 0, 4), [1, 0.3], product([1, -0.5], [1, -1])),
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_linear_series_is_its_filter_of_white_noise(device, name):
    model, arguments, numerator, denominator = FILTERS[name]
    shocks = whole(p.Wn(60, 0, 0.5, device=device, dtype="f64"), 9)
    x = whole(model(*arguments, 0.5, 60, device=device, dtype="f64"), 9)
    assert_close(x, torch.from_numpy(signal.lfilter(numerator, denominator, shocks)))


def test_an_autoregression_starts_from_its_first_values(device):
    x = whole(p.ARp([0.5, 0.2], 0.5, 4, [1.0, -0.5], device=device))
    assert (x[:, :2] == torch.tensor([1.0, -0.5])).all()
    assert_mean(x[:, 2:], torch.tensor([-0.05, -0.125]))


ALPHA, BETA, SKEW = [0.1, 0.15], [0.3, 0.2], [0.2, -0.05]


@pytest.mark.parametrize(
    ("model", "arguments", "level"),
    [
        (p.Arch, (0.1, 0.5), 0.2),
        (p.Arch, (0.1, ALPHA), 0.1 / 0.75),
        (p.Garch, (0.25, ALPHA, BETA), 1.0),
        (p.GjrGarch, (0.25, ALPHA, SKEW, BETA), 0.25 / 0.175),
        (p.Agarch, (0.25, ALPHA, [1.0, -0.5], BETA), (0.25 + 0.1375) / 0.25),
    ],
    ids=["ARCH(1)", "ARCH(2)", "GARCH(2,2)", "GJR(2,2)", "AGARCH(2,2)"],
)
def test_a_conditional_variance_starts_and_stays_at_its_level(device, model, arguments, level):
    x = whole(model(*arguments, 6, device=device))
    assert_covariance(x, level * torch.eye(6))


def test_garch_clusters(device):
    x = whole(p.Garch(0.2, 0.15, 0.65, 40, device=device))[:, -3:] ** 2
    kurtosis, first = 3 * 0.36 / (0.36 - 0.045), 0.15 * (1 - 0.0975 - 0.4225) / (1 - 0.195 - 0.4225)
    assert_mean(x[:, 0] ** 2, kurtosis)
    assert_mean((x[:, :1] - 1) * (x[:, 1:] - 1), (kurtosis - 1) * first * torch.tensor([1, 0.8]))
    assert_mean(whole(p.Arch(0.8, 0.2, 20, device=device))[:, -1] ** 4, 3 * 0.96 / 0.88)


def test_arch_without_a_level_starts_at_omega(device):
    assert_mean(whole(p.Arch(0.1, 1.2, 2, device=device)) ** 2, torch.tensor([0.1, 0.22]))


def test_the_two_asymmetries_differ(device):
    x = whole(p.GjrGarch(0.1, 0.1, 0.3, 0.5, 2, device=device))
    assert_mean(x[:, 0] * x[:, 1] ** 2, -0.3 * math.sqrt(2 / math.pi) * 0.4**1.5)
    x = whole(p.Agarch(0.1, 0.3, 0.8, 0.4, 2, device=device))
    assert_mean(x[:, 0] * x[:, 1] ** 2, -2 * 0.3 * 0.8 * 0.292 / 0.3)
    common = {"n": 9, "device": device, "dtype": "f64"}
    for symmetric in (p.GjrGarch(0.1, ALPHA, 0, BETA, **common), p.Agarch(0.1, ALPHA, 0, BETA, **common)):
        assert_close(whole(symmetric, 9), whole(p.Garch(0.1, ALPHA, BETA, **common), 9))
    assert_close(whole(p.Arch(0.1, ALPHA, **common), 9), whole(p.Garch(0.1, ALPHA, [], **common), 9))


def test_egarch_starts_at_its_level(device):
    logs = (whole(p.Egarch(-0.5, 0.6, -0.8, 0.95, 9, device=device)) ** 2).log() + 10 + 1.27036
    shock = 0.36 * (1 - 2 / math.pi) + 0.64
    assert_mean(logs, 0.0)
    assert_mean(logs**2, math.pi**2 / 2 + shock * (1 - 0.95 ** (2 * torch.arange(9))) / (1 - 0.95**2))
