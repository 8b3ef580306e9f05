"""Fibonacci and Ising anyons. Their F symbols are real, so only braiding needs complex numbers.

These values fix what a packed array means, so they are part of the stored format.
"""

import cmath
import math

from torch_tensor0.tensor._symmetry._rules import Label, SectorRules

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_ONE, _TAU = (0,), (1,)
_SIGMA, _PSI = (1,), (2,)


def _phase(turns: float) -> complex:
    return cmath.exp(2j * math.pi * turns)


class Fibonacci(SectorRules):
    """Fibonacci anyons: 0 is the unit and 1 is tau, with tau x tau = 1 + tau."""

    name = "FibonacciAnyon"
    braiding = "anyonic"

    def is_label(self, a: Label) -> bool:
        return a in (_ONE, _TAU)

    def dual(self, a: Label) -> Label:
        return a

    def fuse(self, a: Label, b: Label) -> dict[Label, int]:
        return {_ONE: 1, _TAU: 1} if a == b == _TAU else {max(a, b): 1}

    def dim(self, a: Label) -> float:
        return _GOLDEN_RATIO if a == _TAU else 1.0

    def f_symbol(self, a: Label, b: Label, c: Label, d: Label, e: Label, f: Label) -> float:
        if not a == b == c == d == _TAU:
            return 1.0
        if e != f:
            return 1 / math.sqrt(_GOLDEN_RATIO)
        return 1 / _GOLDEN_RATIO if e == _ONE else -1 / _GOLDEN_RATIO

    def r_symbol(self, a: Label, b: Label, c: Label) -> complex:
        if not a == b == _TAU:
            return 1.0
        return _phase(2 / 5) if c == _ONE else _phase(-3 / 10)

    def twist(self, a: Label) -> complex:
        return _phase(-2 / 5) if a == _TAU else 1.0


class Ising(SectorRules):
    """Ising anyons: 0 is the unit, 1 is sigma and 2 is psi, with sigma x sigma = 1 + psi."""

    name = "IsingAnyon"
    braiding = "anyonic"

    def is_label(self, a: Label) -> bool:
        return a in (_ONE, _SIGMA, _PSI)

    def dual(self, a: Label) -> Label:
        return a

    def fuse(self, a: Label, b: Label) -> dict[Label, int]:
        if a == b == _SIGMA:
            return {_ONE: 1, _PSI: 1}
        if _SIGMA in (a, b):
            return {_SIGMA: 1}
        return {_ONE if a == b else _PSI: 1}

    def dim(self, a: Label) -> float:
        return math.sqrt(2) if a == _SIGMA else 1.0

    def f_symbol(self, a: Label, b: Label, c: Label, d: Label, e: Label, f: Label) -> float:
        if a == b == c == d == _SIGMA:
            return -math.sqrt(0.5) if e == f == _PSI else math.sqrt(0.5)
        alternate = a == c and b == d and {a, b} == {_SIGMA, _PSI}
        return -1.0 if alternate else 1.0

    def r_symbol(self, a: Label, b: Label, c: Label) -> complex:
        if _ONE in (a, b):
            return 1.0
        if a == b == _SIGMA:
            return _phase(-1 / 16) if c == _ONE else _phase(3 / 16)
        return -1.0 if a == b else -1j

    def twist(self, a: Label) -> complex:
        if a == _SIGMA:
            return _phase(1 / 16)
        return -1.0 if a == _PSI else 1.0
