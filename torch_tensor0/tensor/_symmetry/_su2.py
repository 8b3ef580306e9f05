"""The recoupling of SU(2) in Condon-Shortley phases.

Every spin and projection is doubled, so all are whole.
"""

import math
from fractions import Fraction

import numpy as np

from torch_tensor0.ops._caches import cached


def channels(a: int, b: int) -> range:
    """The spins that a and b fuse to."""
    return range(abs(a - b), a + b + 1, 2)


def _factorials(*doubled: int) -> int:
    return math.prod(math.factorial(value // 2) for value in doubled)


def _triangle(a: int, b: int, c: int) -> Fraction:
    return Fraction(_factorials(a + b - c, a - b + c, b + c - a), _factorials(a + b + c + 2))


def _times_root(total: Fraction, square: Fraction) -> float:
    """``total * sqrt(square)``. The sums alternate and cancel, so they are exact until this rounding."""
    return math.copysign(math.sqrt(total * total * square), 1 if total > 0 else -1)


def r_symbol(a: int, b: int, c: int) -> int:
    return -1 if (a + b - c) % 4 else 1


@cached
def f_symbol(a: int, b: int, c: int, d: int, e: int, f: int) -> float:
    """The share of (a (b c)f)d in ((a b)e c)d, by Racah's formula."""
    triads = ((a, b, e), (e, c, d), (b, c, f), (a, f, d))
    if any(z not in channels(x, y) for x, y, z in triads):
        return 0.0
    lows, highs = [sum(triad) for triad in triads], (a + b + c + d, a + c + e + f, b + d + e + f)
    total = Fraction(0)
    for z in range(max(lows), min(highs) + 1, 2):
        below = _factorials(*(z - low for low in lows), *(high - z for high in highs))
        total += Fraction((-1) ** ((z + highs[0]) // 2) * _factorials(z + 2), below)
    return _times_root(
        total, math.prod((_triangle(*triad) for triad in triads), start=Fraction((e + 1) * (f + 1)))
    )


@cached
def clebsch_gordan(a: int, b: int, c: int) -> np.ndarray:
    """The coefficients that couple a and b to c. Index i of an axis of spin j has the projection j - i."""
    table = np.zeros((a + 1, b + 1, c + 1))
    for i, j in np.ndindex(a + 1, b + 1):
        ma, mb = a - 2 * i, b - 2 * j
        if abs(ma + mb) > c:
            continue
        lows, highs = (0, b - c - ma, a - c + mb), (a + b - c, a - ma, b + mb)
        total = Fraction(0)
        for z in range(max(lows), min(highs) + 1, 2):
            total += Fraction(
                (-1) ** (z // 2), _factorials(*(z - low for low in lows), *(high - z for high in highs))
            )
        square = (
            (c + 1)
            * _triangle(a, b, c)
            * _factorials(a + ma, a - ma, b + mb, b - mb, c + ma + mb, c - ma - mb)
        )
        table[i, j, (c - ma - mb) // 2] = _times_root(total, square)
    return table


@cached
def tree_tensor(spins: tuple[int, ...], chain: tuple[int, ...], is_dual: tuple[bool, ...]) -> np.ndarray:
    """The dense form of a fusion tree, with an axis for each leg and a last one for what they fuse to.

    ``chain`` lists what the first 0, 1, 2, ... legs fuse to.
    """
    tensor = np.ones(1)
    for spin, before, after, dual in zip(spins, chain, chain[1:], is_dual, strict=False):
        vertex = clebsch_gordan(before, spin, after)
        tensor = np.tensordot(
            tensor, vertex[:, ::-1] * (-1.0) ** np.arange(spin + 1)[:, None] if dual else vertex, 1
        )
    return tensor


@cached
def exchange(a: int, e: int, d: int, b: int, c: int) -> tuple[tuple[int, float], ...]:
    """((a b)e c)d as a sum of the trees ((a c)f b)d: each f with its share."""
    possible = range(max(abs(a - c), abs(b - d)), min(a + c, b + d) + 1, 2)
    shares = ((f, f_symbol(b, a, c, d, e, f)) for f in possible)
    return tuple((f, r_symbol(a, b, e) * share * r_symbol(b, f, d)) for f, share in shares if share)
