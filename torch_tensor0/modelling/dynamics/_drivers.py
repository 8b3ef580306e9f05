"""The Brownian motions behind the normals of a step, which are called its drivers.

A scheme says of each normal how it is made from its model's drivers: z is the sum over them of the integral
of a weight times dW / sqrt(h). That gives the covariance of any two normals from the correlations of the
drivers, whatever the schemes. Nothing is recorded unless the family tracks drivers, as that of a Joint does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._family import Driven, Family, Weight, add_driven, tracks_drivers

# A weight as a scheme states it: even over the step, or a function of the place in it, from 0 to 1.
Profile: TypeAlias = float | Weight | Callable[[float], Expr]
# The rule of Gauss and Legendre on a step. It keeps 1e-7 of a weight that decays by exp(-5) over it.
_PLACES, _SHARES = ((part / 2).tolist() for part in np.polynomial.legendre.leggauss(8))
# The inverse of a root is written out entry by entry, so a wider array of normals has no drivers.
MOST_FACTORED = 32


def brownian(family: Family, profile: Profile = 1.0) -> Expr:
    """Draw the normal of a driver of its own. Any part that ``profile`` leaves of it is other noise."""
    z = family.normal()
    if tracks_drivers(family) and z.size == 1:
        add_driven(family, Driven(z, {z: _weight(profile)}))
    return z


def orthogonal(family: Family, first: Expr | None, rho: Expr) -> Expr:
    """Draw the normal that a further driver has apart from ``rho`` times the increment ``first``.

    ``first`` is None if the scheme has no normal for that earlier driver.
    """
    z = family.normal()
    if tracks_drivers(family) and z.size == 1:
        scale = 1 / ((1 - rho) * (1 + rho)).sqrt()
        add_driven(family, Driven(z, {z: scale} if first is None else {z: scale, first: -rho * scale}))
    return z


def factored(
    family: Family,
    draws: Sequence[Expr],
    root: Sequence[Expr] | None,
    noises: Sequence[str | Mapping[str, Profile]],
) -> None:
    """Record that the lower triangular ``root`` times the normals in ``draws`` gives these ``noises``.

    ``draws`` are scalars or arrays, and ``root`` lies row by row, or is None for the identity. Each noise is
    the name of a driver whose increment it is, or has the profiles of the drivers in it by their names.
    """
    if not tracks_drivers(family) or len(noises) > MOST_FACTORED:
        return
    entries = [(z, draw) for draw in draws for z in Entries(draw)]
    rows: list[dict[Expr | str, Weight]] = []
    for i, ((z, draw), noise) in enumerate(zip(entries, noises, strict=True)):
        profiles = {noise: 1.0} if isinstance(noise, str) else noise
        row: dict[Expr | str, Weight] = {name: _weight(profile) for name, profile in profiles.items()}
        if root is not None:
            *earlier, diagonal = root[i * len(noises) : i * len(noises) + i + 1]
            for entry, other in zip(earlier, rows, strict=True):
                row |= {key: _combined(row.get(key, lift(0.0)), -entry, other[key]) for key in other}
            # A normal that no noise has can follow any driver, or none.
            inverse = (diagonal == 0).where(0.0, 1 / diagonal)
            row = {key: _combined(lift(0.0), inverse, weight) for key, weight in row.items()}
        rows.append(row)
        add_driven(family, Driven(z, row, array=draw if draw.size > 1 else None))


def numbered(name: str, count: int) -> list[str]:
    """The names of the drivers of the ``count`` rows of the result ``name``."""
    return [f"{name}[{number}]" for number in range(count)]


def when_correlated(family: Family, z: Expr, replacements: Callable[[], Mapping[Expr, Expr]]) -> None:
    """Have the step make these ``replacements``, if another model's noise follows the normal ``z``."""
    if tracks_drivers(family):
        add_driven(family, Driven(z, {}, replacements()))


def mean_product(f: Weight, g: Weight) -> Expr:
    """The mean of the product of two weights over a step."""
    if isinstance(f, Expr) and isinstance(g, Expr):
        return f * g
    terms = zip(_SHARES, _at_places(f), _at_places(g), strict=True)
    return sum((share * a * b for share, a, b in terms), lift(0.0))


def orthonormal(*profiles: Profile) -> list[Weight]:
    """The weights of the normals from which a Cholesky factor makes the integrals against ``profiles``."""
    found: list[Weight] = []
    for weight in map(_weight, profiles):
        for earlier in found:
            weight = _combined(weight, -mean_product(weight, earlier), earlier)
        found.append(_combined(lift(0.0), 1 / mean_product(weight, weight).sqrt(), weight))
    return found


def _weight(profile: Profile) -> Weight:
    if isinstance(profile, tuple):
        return profile
    if isinstance(profile, Expr | float | int):
        return lift(profile)
    return tuple(profile(place + 0.5) for place in _PLACES)


def _at_places(weight: Weight) -> tuple[Expr, ...]:
    return (weight,) * len(_PLACES) if isinstance(weight, Expr) else weight


def _combined(first: Weight, factor: Expr, second: Weight) -> Weight:
    """``first + factor * second``."""
    if isinstance(first, Expr) and isinstance(second, Expr):
        return first + factor * second
    return tuple(a + factor * b for a, b in zip(_at_places(first), _at_places(second), strict=True))
