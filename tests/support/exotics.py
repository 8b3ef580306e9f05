"""Prices of exotics under geometric Brownian motion, by closed forms and by quadrature.

All are smooth functions of float64 tensors, so autograd gives their Greeks.
"""

import math

import numpy as np
import torch
from torch.special import ndtr


def chance_above(level, mu, sigma, s0, t):
    return ndtr(((s0 / level).log() + (mu - sigma**2 / 2) * t) / (sigma * t**0.5))


def chance_of_geometric_average_above(level, mu, sigma, s0, times):
    spread = sigma * torch.minimum(times, times[:, None]).mean().sqrt()
    return ndtr(((s0 / level).log() + (mu - sigma**2 / 2) * times.mean()) / spread)


def integral(f, lower, upper):
    """By Gauss and Legendre. `f` is given all the nodes at once."""
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(48))
    half = (upper - lower) / 2
    return half * weights @ f(lower + half * (nodes + 1))


class Densities:
    """Densities of the logarithms of prices over 100, as Fourier series with an axis for each asset.

    A step multiplies a series by the characteristic function, and keeping the paths in a box is an exact
    matrix on each axis. So the error falls exponentially with `reach`, the standard deviations that the
    period covers on either side, and that the frequencies cover of one step.
    """

    def __init__(self, mu, sigma, rho, s0, t, steps, reach):
        self.edges = (reach * sigma * t**0.5 + (s0 / 100).log().abs()).detach()
        terms = math.ceil(reach * (self.edges / sigma).max().item() * (steps / t) ** 0.5 / math.pi)
        self._orders = torch.arange(-terms, terms + 1, dtype=torch.float64)
        axes = [self._orders * math.pi / edge for edge in self.edges]
        waves = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        variance = ((waves * sigma) @ rho * (waves * sigma)).sum(-1)
        self.step = (-t / steps * (variance / 2 + 1j * (waves @ (mu - sigma**2 / 2)))).exp()
        self.start = (-1j * (waves @ (s0 / 100).log())).exp()

    def _window(self, orders, edge, lower, upper):
        """The Fourier coefficients of the indicator of an interval of prices. None leaves a side open."""
        low, high = (
            side * torch.ones_like(edge)
            if price is None
            else (torch.as_tensor(price, dtype=torch.float64) / 100).log().div(edge).clamp(-1, 1)
            for side, price in ((-1, lower), (1, upper))
        )
        angles = math.pi * orders.where(orders != 0, 1.0)
        waves = ((-1j * angles * low).exp() - (-1j * angles * high).exp()) / (2j * angles)
        return waves.where(orders != 0, (high - low) / 2 + 0j)

    def inside(self, series, lower=None, upper=None):
        """The density of the paths whose prices all lie in the interval."""
        for edge in self.edges:
            window = self._window(self._orders - self._orders[:, None], edge, lower, upper)
            series = torch.tensordot(series, window, ([0], [0]))
        return series

    def mass(self, series, lower=None, upper=None):
        """The mass of those paths, for each entry of the bounds."""
        bounds = [
            x if x is None else torch.as_tensor(x, dtype=torch.float64).view(-1, 1) for x in (lower, upper)
        ]
        first, *others = (torch.atleast_2d(self._window(-self._orders, edge, *bounds)) for edge in self.edges)
        masses = torch.tensordot(first, series, 1)
        for window in others:
            masses = torch.einsum("bk...,bk->b...", masses, window)
        return masses.real.squeeze(0)


def barrier_call(is_up, is_out, barrier, strike, rebate, rate, sigma, s0, t, dates):
    """A knock-out pays its rebate when it is hit, and a knock-in at the end if it never is."""
    densities = Densities(rate, sigma[None], torch.ones(1, 1).double(), s0[None], t, dates, reach=7)
    safe = (None, barrier) if is_up else (barrier, None)
    alive, rebates = densities.start, 0.0
    for date in range(1, dates + 1):
        arriving = alive * densities.step
        alive = densities.inside(arriving, *safe)
        hit = densities.mass(arriving) - densities.mass(alive)
        rebates = rebates + rebate * math.exp(-rate * t * date / dates) * hit

    def call(series, upper=None):
        """For a barrier below the strike, or an `upper` one above it."""
        top = 100 * densities.edges[0].exp() if upper is None else upper
        return integral(lambda level: densities.mass(series, level, upper), strike, top)

    discount, surviving = math.exp(-rate * t), call(arriving, safe[1])
    if is_out:
        return discount * surviving + rebates
    vanilla = call(densities.start * densities.step**dates)
    return discount * (vanilla - surviving + rebate * densities.mass(alive))


def autocallable_note(rate, sigma, rho, s0, quarters, reach=5):
    """The note of the exotics tutorial: it is called at 100, pays 2.5 at 80, and knocks in below 60."""
    densities = Densities(rate, sigma, rho, s0, quarters / 4, quarters, reach)
    # The paths not yet called, those of them not knocked in, and the first weighted by the coupons owed.
    alive, safe, owed, value = densities.start, densities.start, 0.0, 0.0
    for quarter in range(1, quarters + 1):
        alive, safe = alive * densities.step, safe * densities.step
        owed = owed * densities.step + 2.5 * alive
        discount = math.exp(-rate * quarter / 4)
        redeemed = densities.mass(alive, 100.0 if quarter < quarters else None)
        value = value + discount * (densities.mass(owed, 80.0) + 100 * redeemed)
        if quarter < quarters:
            owed = owed - densities.inside(owed, 80.0)
            alive = alive - densities.inside(alive, 100.0)
            safe = densities.inside(safe, 60.0) - densities.inside(safe, 100.0)
    loss = integral(lambda level: densities.mass(alive) - densities.mass(alive, level), 0.0, 100.0)
    spared = integral(lambda level: densities.mass(safe, 60.0) - densities.mass(safe, level), 60.0, 100.0)
    return value - discount * (loss - spared)
