"""The Brownian motions behind the normals of a step, and the mixing that correlates those of several models.

A scheme says of each normal how it is made from its model's Brownian motions: z is the sum over them of the
integral of a weight times dW / sqrt(h). That gives the covariance of any two normals from the correlations
of the motions, whatever the schemes. A motion is known by the normal that brings it in.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import numpy as np

from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.engine.tracing._family import Driven, Family, Weight, add_driven, rewrite_steps
from torch_tensor0.modelling.dynamics._root_slopes import without_slope

# A pivot within this of 0 is that of a singular matrix, whose entries may have been rounded to float32.
SINGULAR_PIVOT = 2e-6
_NODES = 8


def brownian(family: Family, weight: Weight | None = None) -> Expr:
    """Draw the normal of a Brownian motion of its own: its increment, or its integral against ``weight``."""
    z = family.normal()
    add_driven(family, Driven(z, {z: lift(1.0) if weight is None else weight}))
    return z


def orthogonal(family: Family, first: Expr | None, rho: Expr) -> Expr:
    """Draw the normal that a further Brownian motion has apart from ``rho`` times the increment ``first``.

    ``first`` is None if the scheme has no normal for that earlier motion.
    """
    z, scale = family.normal(), 1 / ((1 - rho) * (1 + rho)).sqrt()
    add_driven(family, Driven(z, {z: scale} if first is None else {z: scale, first: -rho * scale}))
    return z


def orthonormal(shapes: Sequence[Callable[[float], Expr]]) -> list[Weight]:
    """The weights that Gram and Schmidt make of ``shapes``, after the constant weight of an increment."""
    weights: list[Weight] = [lift(1.0)]

    def made_of(shape: Callable[[float], Expr], earlier: Sequence[Weight]) -> Weight:
        @cache
        def rest(place: float) -> Expr:
            along = [_mean_product(shape, each) * _at(each, place) for each in earlier]
            return shape(place) - sum(along, lift(0.0))

        return cache(lambda place: rest(place) / _mean_product(rest, rest).sqrt())

    for shape in shapes:
        weights.append(made_of(cache(shape), tuple(weights)))
    return weights[1:]


def further_normal(family: Family, weight: Weight, mix: Mapping[Expr, Expr]) -> Expr:
    """Draw the integral against ``weight`` of a sum of earlier Brownian motions by the factors ``mix``."""

    def scaled(factor: Expr) -> Weight:
        return lambda place: factor * _at(weight, place)

    z = family.normal()
    add_driven(family, Driven(z, {motion: scaled(factor) for motion, factor in mix.items()}))
    return z


def driver_names(driven: Sequence[Driven], moved: Mapping[str, Expr]) -> dict[str, Expr]:
    """The Brownian motions of one model, named after the results that they drive.

    ``moved`` has each result after a step. Of the results that a motion moves, it drives the one that the
    fewest normals move: a variance, and not its price. Motions that drive the same result are numbered.
    """
    normals = [each.normal for each in driven]
    moving = {name: set(normals) & set(operands_first([value])) for name, value in moved.items()}
    by_result: dict[str, list[Expr]] = {}
    for z in [each.normal for each in driven if each.normal in each.weights]:
        reached = [name for name in moved if z in moving[name]]
        if reached:
            name = min(reached, key=lambda name: (len(moving[name]), name in by_result))
            by_result.setdefault(name, []).append(z)
    return {
        name if len(motions) == 1 else f"{name}[{number}]": z
        for name, motions in by_result.items()
        for number, z in enumerate(motions)
    }


def correlate(
    family: Family, driven: Sequence[Driven], correlations: Mapping[tuple[Expr, Expr], Expr]
) -> Expr:
    """Mix the normals ``driven`` of the steps so far, so that pairs of motions have these ``correlations``.

    The pairs are of different models, whose own normals stay independent. The result is the least pivot of
    the factorisation. Where it shows that no such motions exist, the mixed normals are NaN.
    """
    both_ways = {**correlations, **{(b, a): rho for (a, b), rho in correlations.items()}}
    involved = [each for each in driven if _has_any(each.weights, {a for a, _ in both_ways})]
    root: list[dict[int, Expr]] = []  # The rows of the Cholesky factor, without its known zeros.
    inverse_diagonal: list[Expr] = []
    least = lift(1.0)
    for each in involved:
        row: dict[int, Expr] = {}
        for j, earlier in enumerate(involved[: len(root)]):
            terms = _covariance_terms(each, earlier, both_ways)
            terms += [-(row[k] * root[j][k]) for k in row if k in root[j]]
            if terms:
                rest = sum(terms, lift(0.0))
                row[j] = rest * inverse_diagonal[j]
                # Nothing may be left to correlate with a direction that the matrix lacks.
                least = least.min((inverse_diagonal[j] == 0).where(-(rest * rest), 1.0))
        pivot = 1 - sum((entry * entry for entry in row.values()), lift(0.0))
        least = least.min(pivot)
        is_singular = pivot < SINGULAR_PIVOT
        diagonal = without_slope(is_singular.where(0.0, pivot.sqrt()), pivot, is_singular)
        inverse_diagonal.append(is_singular.where(0.0, 1 / diagonal) if row else lift(1.0))
        root.append(row | {len(root): diagonal if row else lift(1.0)})

    valid = node("detach", least) >= -SINGULAR_PIVOT
    mixed = {
        each.normal: sum((node("guard", row[j], valid) * involved[j].normal for j in row), lift(0.0))
        for each, row in zip(involved, root, strict=True)
    }
    rewrite_steps(family, {old: new for each in involved for old, new in each.when_correlated.items()})
    rewrite_steps(family, mixed)
    return least


def _has_any(weights: Mapping[Expr, Weight], motions: Collection[Expr]) -> bool:
    return any(motion in motions for motion in weights)


def _covariance_terms(
    first: Driven, second: Driven, correlations: Mapping[tuple[Expr, Expr], Expr]
) -> list[Expr]:
    # Expr's == is symbolic, but a tuple compares by identity first, and only equal hashes are compared.
    return [
        correlations[a, b] * _mean_product(f, g)
        for a, f in first.weights.items()
        for b, g in second.weights.items()
        if (a, b) in correlations
    ]


def _mean_product(f: Weight, g: Weight) -> Expr:
    """The mean of ``f g`` over a step."""
    if isinstance(f, Expr) and isinstance(g, Expr):
        return f * g
    return sum((share * _at(f, place) * _at(g, place) for place, share in _legendre_rule()), lift(0.0))


def _at(weight: Weight, place: float) -> Expr:
    return weight if isinstance(weight, Expr) else weight(place)


@cache
def _legendre_rule() -> list[tuple[float, float]]:
    places, shares = np.polynomial.legendre.leggauss(_NODES)
    return list(zip(((places + 1) / 2).tolist(), (shares / 2).tolist(), strict=True))
