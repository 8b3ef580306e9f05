"""Closed forms and quadratures for processes with memory."""

import math

import mpmath
import numpy as np
import torch
from scipy import optimize, special


def fgn_covariance(hurst, lags):
    """The three powers, with enough digits to survive their cancellation."""
    with mpmath.workdps(40):
        a = 2 * mpmath.mpf(hurst)
        return np.array(
            [
                float((abs(k + 1) ** a - 2 * k**a + abs(k - 1) ** a) / 2)
                for k in map(mpmath.mpf, map(int, lags))
            ]
        )


def fbm_covariance(hurst, s, t):
    return (s ** (2 * hurst) + t ** (2 * hurst) - abs(t - s) ** (2 * hurst)) / 2


def rl_variance(hurst, t):
    hurst = torch.as_tensor(hurst, dtype=torch.float64)
    return t ** (2 * hurst) / (2 * hurst * torch.lgamma(hurst + 0.5).exp() ** 2)


def power_law_covariance(hurst, s, t):
    """Of the integral of (t - u)^(H - 1/2) dW, for s <= t."""
    a = hurst + 0.5
    return s**a * t ** (a - 1) / a * special.hyp2f1(1, 1 - a, 1 + a, s / t)


def relaxation(hurst, rate, t):
    """The Mittag-Leffler function of order H + 1/2 at -rate t^(H + 1/2)."""
    a, k = hurst + 0.5, torch.arange(120, dtype=torch.float64)
    return (
        (-1) ** k
        * (k * torch.as_tensor(rate * t**a, dtype=torch.float64).log() - torch.lgamma(1 + a * k)).exp()
    ).sum()


def rough_heston_transform(z, hurst, v0, kappa, theta, nu, rho, t, steps=400):
    """E exp(z ln(S_t / s0)) without drift, from the fractional Riccati equation, solved implicitly."""
    a, h, k = hurst + 0.5, t / steps, torch.arange(1, steps + 1, dtype=torch.float64)
    weights = (
        torch.nn.functional.pad((k * h) ** a, (1, 0)).diff()
        / torch.lgamma(torch.as_tensor(a + 1.0, dtype=torch.float64)).exp()
    )
    c0, c1, c2 = (z * z - z) / 2, z * rho * nu - kappa, nu * nu / 2
    rates, total = [], 0
    for index in range(steps):
        past = (
            c0 * weights[0] + (torch.stack(rates) * weights[1 : index + 1].flip(0)).sum()
            if rates
            else c0 * weights[0]
        )
        b = 1 - weights[0] * c1
        p = 2 * past / (b + (b * b - 4 * weights[0] * c2 * past).sqrt())
        rates.append(c0 + c1 * p + c2 * p * p)
        total = total + h * (kappa * theta * p + v0 * rates[-1])
    return total.exp()


def implied_volatility(put, strike, t):
    """For a forward of 1."""

    def black(sigma):
        d = -math.log(strike) / (sigma * math.sqrt(t)) + sigma * math.sqrt(t) / 2
        return strike * special.ndtr(sigma * math.sqrt(t) - d) - special.ndtr(-d)

    return optimize.brentq(lambda sigma: black(sigma) - put, 0.01, 2)
