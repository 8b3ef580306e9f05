"""Statistics of samples beside their exact values."""

import math

import numpy as np
import torch
from scipy import integrate, stats

from support.checks import assert_mean

PATHS = 2**16


def final(process, m=PATHS, key=1):
    """The last point of each path, in float64 on the CPU."""
    drawn = process.sample_par(m, at=-1, key=key)
    if isinstance(drawn, tuple):
        return type(drawn)(*(part[..., 0].double().cpu() for part in drawn))
    return drawn[..., 0].double().cpu()


def whole(process, m=PATHS, key=1):
    drawn = process.sample_par(m, key=key)
    return (
        type(drawn)(*(part.double().cpu() for part in drawn))
        if isinstance(drawn, tuple)
        else drawn.double().cpu()
    )


def phi(k, t):
    return -math.expm1(-k * t) / k if k else t


def assert_moments(x, mean, variance, bias=0.0):
    """`bias` is relative."""
    assert_mean(x, mean, bias * abs(mean))
    assert_mean((x - mean) ** 2, variance, bias * variance)


def assert_cumulants(x, *cumulants):
    """The first three or four."""
    central = [0.0, *cumulants[1:3], *(fourth + 3 * cumulants[1] ** 2 for fourth in cumulants[3:])]
    for order, moment in enumerate(central, start=1):
        assert_mean((x - cumulants[0]) ** order, moment)


def assert_law(x, law, bias=0.0):
    """A right law is this far from its sample under once in a million."""
    distance = stats.kstest(x.numpy(), law if callable(law) else law.cdf).statistic
    assert distance < 2.7 / len(x) ** 0.5 + bias


def assert_transform(x, u, expected, bias=0.0):
    """The characteristic function at `u`."""
    assert_mean(torch.cos(u * x), complex(expected).real, bias)
    assert_mean(torch.sin(u * x), complex(expected).imag, bias)


def stationary(drift, variance, low, high):
    """The distribution function of a scalar diffusion's stationary law, by quadrature."""
    x = np.linspace(low, high, 20_001)
    exponent = integrate.cumulative_trapezoid(2 * drift(x) / variance(x), x, initial=0)
    mass = integrate.cumulative_trapezoid(np.exp(exponent - exponent.max()) / variance(x), x, initial=0)
    return lambda points: np.interp(points, x, mass / mass[-1])


def assert_close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
