"""Any symmetry in a random complex gauge, which stresses the protocol."""

from functools import cache

import numpy as np

from torch_tensor0.tensor._symmetry._rules import SectorRules


class Regauged(SectorRules):
    """``rules`` with each vertex turned by a unitary of its own. No symbol is then real or symmetric."""

    def __init__(self, rules):
        self.rules, self.name = rules, f"Turned{rules.name}"
        self.unit, self.braiding = rules.unit, rules.braiding
        self.turn = cache(self.turn)

    def turn(self, a, b, c):
        count = self.fuse(a, b)[c]
        if self.unit in (a, b):
            return np.eye(count)
        real, imaginary = np.random.default_rng([*a, *b, *c]).normal(size=(2, count, count))
        return np.linalg.qr(real + 1j * imaginary)[0]

    def is_label(self, a):
        return self.rules.is_label(a)

    def dual(self, a):
        return self.rules.dual(a)

    def fuse(self, a, b):
        return self.rules.fuse(a, b)

    def dim(self, a):
        return self.rules.dim(a)

    def f_symbol(self, a, b, c, d, e, f):
        left = np.kron(self.turn(a, b, e), self.turn(e, c, d))
        right = np.kron(self.turn(b, c, f), self.turn(a, f, d))
        symbol = np.reshape(self.rules.f_symbol(a, b, c, d, e, f), (len(left), len(right)))
        shape = len(self.turn(a, b, e)), len(self.turn(e, c, d)), len(self.turn(b, c, f)), -1
        return (left @ symbol @ right.conj().T).reshape(shape)

    def r_symbol(self, a, b, c):
        return self.turn(a, b, c) @ np.atleast_2d(self.rules.r_symbol(a, b, c)) @ self.turn(b, a, c).conj().T

    def twist(self, a):
        return self.rules.twist(a)

    def fusion_tensor(self, a, b, c):
        tensor = self.rules.fusion_tensor(a, b, c)
        return None if tensor is None else tensor @ self.turn(a, b, c).T
