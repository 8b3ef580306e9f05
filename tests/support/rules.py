"""Symmetries that are written through the protocol, as a user would."""

import cmath
import math

import numpy as np

from torch_tensor0 import tensor as t0
from torch_tensor0.tensor._symmetry import _su2
from torch_tensor0.tensor._symmetry._su3 import SU3


class Spins(t0.SectorRules):
    name = "TestSpins"

    def is_label(self, a):
        return a[0] >= 0

    def dual(self, a):
        return a

    def fuse(self, a, b):
        return {(c,): 1 for c in _su2.channels(*a, *b)}

    def dim(self, a):
        return a[0] + 1

    def f_symbol(self, a, b, c, d, e, f):
        return _su2.f_symbol(*a, *b, *c, *d, *e, *f)

    def r_symbol(self, a, b, c):
        return _su2.r_symbol(*a, *b, *c)

    def fusion_tensor(self, a, b, c):
        return _su2.clebsch_gordan(*a, *b, *c)[..., None]


class Clock(t0.SectorRules):
    """Charges modulo ``order``. An exchange of a and b turns the phase by ``a * b * turn`` full turns."""

    def __init__(self, name, order, turn=0, braiding="bosonic"):
        self.name, self.order, self.turn, self.braiding = name, order, turn, braiding

    def is_label(self, a):
        return 0 <= a[0] < self.order

    def dual(self, a):
        return (-a[0] % self.order,)

    def fuse(self, a, b):
        return {((a[0] + b[0]) % self.order,): 1}

    def dim(self, a):
        return 1

    def f_symbol(self, a, b, c, d, e, f):
        return 1

    def r_symbol(self, a, b, c):
        return cmath.exp(2j * math.pi * self.turn * a[0] * b[0])

    def fusion_tensor(self, a, b, c):
        return 1


class Regauged(t0.SectorRules):
    """The rules ``base`` with a random unitary on each vertex, which makes every symbol complex."""

    def __init__(self, base):
        self.name, self.unit, self.braiding = f"Regauged{base.name}", base.unit, base.braiding
        self.base = base

    def is_label(self, a):
        return self.base.is_label(a)

    def dual(self, a):
        return self.base.dual(a)

    def fuse(self, a, b):
        return self.base.fuse(a, b)

    def dim(self, a):
        return self.base.dim(a)

    def gauge(self, a, b, c):
        if self.unit in (a, b):
            return np.ones((1, 1))
        count = self.fuse(a, b)[c]
        real, imaginary = np.random.default_rng([*a, *b, *c]).normal(size=(2, count, count))
        return np.linalg.qr(real + 1j * imaginary)[0]

    def f_symbol(self, a, b, c, d, e, f):
        gauges = (
            self.gauge(a, b, e),
            self.gauge(e, c, d),
            self.gauge(b, c, f).conj(),
            self.gauge(a, f, d).conj(),
        )
        symbol = np.reshape(self.base.f_symbol(a, b, c, d, e, f), [len(gauge) for gauge in gauges])
        return np.einsum("ijkl,im,jn,ko,lp", symbol, *gauges)

    def r_symbol(self, a, b, c):
        return self.gauge(a, b, c).T @ np.atleast_2d(self.base.r_symbol(a, b, c)) @ self.gauge(b, a, c).conj()

    def fusion_tensor(self, a, b, c):
        return self.base.fusion_tensor(a, b, c) @ self.gauge(a, b, c)


SPINS = t0.SectorType([Spins])
Z3 = t0.SectorType([Clock("TestZ3", 3)])
PARITY = t0.SectorType([Clock("TestParity", 2, 1 / 2, "fermionic")])
COMPLEX_SU3 = t0.SectorType([Regauged(SU3())])
# Anyons that are not their own duals, and whose Frobenius-Schur phases are complex.
COMPLEX_CLOCK = t0.SectorType([Regauged(Clock("Clock", 3, 1 / 3, "anyonic"))])
