"""Closed forms in float64 PyTorch, so that autograd gives their derivatives."""

import numpy as np
import torch


def tensors(*values, device="cpu", requires_grad=False):
    return [
        torch.tensor(value, dtype=torch.float64, device=device, requires_grad=requires_grad)
        for value in values
    ]


def phi(k, t):
    return -torch.expm1(-k * t) / k


def cir_moments(theta, mu, sigma, x0, t):
    decayed, f = x0 * torch.exp(-theta * t), phi(theta, t)
    return decayed + theta * mu * f, sigma**2 * f * (decayed + theta * mu * f / 2)


def cir_laplace(u, theta, mu, sigma, x0, t):
    spread = 1 + u * sigma**2 * phi(theta, t) / 2
    return spread ** (-2 * theta * mu / sigma**2) * torch.exp(-u * x0 * torch.exp(-theta * t) / spread)


def heston_characteristic(u, kappa, theta, sigma, rho, v0, t):
    b = kappa - 1j * u * rho * sigma
    d = torch.sqrt(b * b + sigma**2 * (u * u + 1j * u))
    g, e = (b - d) / (b + d), torch.exp(-d * t)
    level = kappa * theta * ((b - d) * t - 2 * torch.log((1 - g * e) / (1 - g)))
    return torch.exp((level + v0 * (b - d) * (1 - e) / (1 - g * e)) / sigma**2)


def heston_call(strike, kappa, theta, sigma, rho, mu, s0, v0, t):
    """Discounted at mu, by Lewis's integral."""
    nodes, weights = (torch.from_numpy(array) for array in np.polynomial.legendre.leggauss(1000))
    u, weights = 100 * (nodes + 1), 100 * weights
    moneyness = torch.log(s0 / strike) + mu * t
    wave = torch.exp(1j * u * moneyness) * heston_characteristic(u - 0.5j, kappa, theta, sigma, rho, v0, t)
    return (
        s0
        - torch.sqrt(s0 * strike)
        * torch.exp(-mu * t / 2)
        / torch.pi
        * (weights * wave.real / (u * u + 0.25)).sum()
    )


def black_scholes_call(strike, mu, sigma, s0, t):
    width = sigma * torch.sqrt(t)
    d1 = (torch.log(s0 / strike) + mu * t) / width + width / 2
    return s0 * torch.special.ndtr(d1) - strike * torch.exp(-mu * t) * torch.special.ndtr(d1 - width)
