"""The documented noise, written again in NumPy from the papers' plain formulas."""

import copy

import numpy as np
from scipy import special, stats

MASK = np.uint64(0xFFFFFFFF)


def philox(counter, key):
    c = [np.asarray(word, dtype=np.uint64) for word in counter]
    k0, k1 = (int(word) for word in key)
    for _ in range(10):
        left, right = c[0] * np.uint64(0xD2511F53), c[2] * np.uint64(0xCD9E8D57)
        c = [
            (right >> 32) ^ c[1] ^ np.uint64(k0),
            right & MASK,
            (left >> 32) ^ c[3] ^ np.uint64(k1),
            left & MASK,
        ]
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c


class Noise:
    def __init__(self, seed, m, first_path=0, position=0):
        self.key = philox([position % 2**32, position >> 32, 0, 0], [seed % 2**32, seed >> 32])[:2]
        self.paths = np.arange(first_path, first_path + m, dtype=np.uint64)

    def in_loop(self, index, is_nested=False):
        inner = copy.copy(self)
        inner.key = [
            (int(word) + (index + 1) * (half == is_nested)) % 2**32 for half, word in enumerate(self.key)
        ]
        return inner

    def block(self, site, position, attempt=0):
        low, high = self.paths & MASK, self.paths >> 32 | np.uint64(site << 16)
        upper, lower = (philox([low, high, position, 2 * attempt + half], self.key) for half in (0, 1))
        return [((a << 20 | b >> 12) + 0.5) / 2.0**52 for a, b in zip(upper, lower, strict=True)]

    def uniform(self, site, step):
        return self.block(site, step // 4)[step % 4]

    def exponential(self, site, step):
        return -np.log(self.uniform(site, step))

    def normal(self, site, step):
        first = step % 4 // 2 * 2
        return box_muller(*self.block(site, step // 4)[first : first + 2])[step % 2]

    def gamma(self, site, step, shape):
        d = np.where(shape < 1, shape + 1, shape) - 1 / 3
        value = np.full(len(self.paths), np.nan)
        for attempt in range(16):
            u = self.block(site, step, attempt)
            z = box_muller(u[0], u[1])[0]
            v = (1 + z / np.sqrt(9 * d)) ** 3
            with np.errstate(invalid="ignore"):
                accepted = np.isnan(value) & (np.log(u[2]) < z * z / 2 + d - d * v + d * np.log(v))
            value = np.where(accepted, d * v * np.where(shape < 1, u[3] ** (1 / shape), 1), value)
        return value

    def poisson(self, site, step, mean):
        value = np.where(mean < 10, stats.poisson.isf(self.uniform(site, step), mean), np.nan)
        b = 0.931 + 2.53 * np.sqrt(np.maximum(mean, 10))
        a = -0.059 + 0.02483 * b
        for trial in range(24):
            u, v = self.block(site, step, 1 + trial // 2)[trial % 2 * 2 :][:2]
            edge = 0.5 - np.abs(u - 0.5)
            k = np.floor((2 * a / edge + b) * (u - 0.5) + mean + 0.43)
            hat = np.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b))
            accepted = np.isnan(value) & (k >= 0) & (hat <= k * np.log(mean) - mean - special.gammaln(k + 1))
            value = np.where(accepted, k, value)
        return value


def circulant_noise(seed, amplitudes, m, first_path, n, site):
    half, rows = len(amplitudes) - 1, []
    for path in range(first_path, first_path + m):
        u = Noise(seed, 1, path // 2).block(site, np.arange(half), attempt=64)
        re, im = np.concatenate([box_muller(*u[:2]), box_muller(*u[2:])], 1)
        pair = np.fft.fft(np.concatenate([amplitudes, amplitudes[-2:0:-1]]) * (re + 1j * im))[:n]
        rows.append(pair.imag if path % 2 else pair.real)
    return np.stack(rows)


def box_muller(u, v):
    radius, angle = np.sqrt(-2 * np.log(u)), 2 * np.pi * (v - 0.5)
    return radius * np.cos(angle), radius * np.sin(angle)


def gamma_slope(shape, x):
    """dx/dshape at a fixed quantile, by a five-point difference of SciPy's distribution function."""
    step = 1e-3 * np.minimum(np.sqrt(shape), shape / (1 + np.abs(np.log(x))))

    def lesser_tail(shift):
        moved = shape + shift * step
        return np.where(x < shape, special.gammainc(moved, x), -special.gammaincc(moved, x))

    difference = 8 * (lesser_tail(1) - lesser_tail(-1)) - (lesser_tail(2) - lesser_tail(-2))
    return -difference / (12 * step) / stats.gamma.pdf(x, shape)
