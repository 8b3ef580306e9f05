"""The eigendecomposition of a general block: its order, its normalisation and its derivative.

Equal values get a mixing, as in [Mixing] in _matrices.py. A defective value has no derivative. The rule gives
it a finite one, which its caller refuses only if a truncation keeps that value.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch_tensor0.tensor._backends._backend import Array, Backend, Factorisation, Refusal
from torch_tensor0.tensor._backends._couplings import (
    ROUNDING,
    Pairs,
    close_gap,
    has_blurred_pair,
    is_values_alone,
    is_whole,
    turn_and_mixing,
)

EIG_METHODS = ("eig", "eig_values")
DEFECTIVE = Refusal(
    "A derivative was taken through the eigendecomposition of a block that is defective, or so near to it "
    "that its eigenvectors are dependent to rounding, and it has none there. Keep only the other eigenvalues "
    "with eig_trunc, or find them with eigsolve.",
    is_sure=False,
)
_SECOND_DERIVATIVE = Refusal(
    "A second derivative was taken through eig_full, eig_vals or eig_trunc where two eigenvalues of a block "
    "are equal, or nearly. Only first derivatives are available there. Take differences of gradients, or "
    "move the values apart.",
    is_sure=True,
)


class Solver(NamedTuple):
    """What an array library supplies. ``take(array, places)`` gathers along the last axis, and broadcasts."""

    eig: Callable[[Array], tuple[Array, Array]]
    eigvals: Callable[[Array], Array]
    take: Callable[[Array, Array], Array]
    # ``if_any(flags, compute, otherwise)`` is ``compute()`` wherever a flag of the batch may be set.
    if_any: Callable[[Array, Callable[[], tuple[Array, ...]], tuple[Array, ...]], tuple[Array, ...]]


def _order(backend: Backend, solver: Solver, values: Array) -> Array:
    """Places by falling modulus. Among moduli that are equal to rounding, by real and then imaginary part."""
    xp, eps, moduli = backend.xp, backend.eps(values), abs(values)
    by_modulus = xp.argsort(-moduli, stable=True)
    moduli, values = solver.take(moduli, by_modulus), solver.take(values, by_modulus)
    previous = xp.concatenate([moduli[..., :1], moduli[..., :-1]], -1)
    groups = (previous - moduli > 2 * ROUNDING * eps * (moduli[..., :1] + previous)).cumsum(-1)
    by_direction = xp.argsort(-values.real - eps**0.5 * values.imag, stable=True)
    by_group = xp.argsort(solver.take(groups, by_direction), stable=True)
    return solver.take(by_modulus, solver.take(by_direction, by_group))


def _at_pivots(backend: Backend, vectors: Array, matrix: Array) -> Array:
    """The entry of each column of ``matrix`` where that of ``vectors`` is first at its largest."""
    moduli = abs(backend.detach(vectors))
    is_largest = moduli >= (1 - backend.eps(moduli) ** 0.5) * backend.largest(moduli.mT)[..., None, :]
    return backend.xp.where(is_largest & (is_largest.cumsum(-2) == 1), matrix, 0).sum(-2)


def _shifted(backend: Backend, matrix: Array, shift: Array) -> Array:
    rows = matrix.shape[-1]
    return matrix + shift[..., None] * backend.eye(rows, rows, matrix)


def _independent_eig(backend: Backend, solver: Solver, matrix: Array) -> tuple[Array, ...]:
    """The values and vectors, found again from a shifted matrix if those of a repeated 0 come out dependent.

    LAPACK parts equal values by eps of their own size. At 0 that is nothing, and so it gives parallel vectors
    even for a matrix that is not defective, such as one of ones.
    """
    xp = backend.xp
    values, vectors = solver.eig(matrix)
    radius = backend.largest(values)[..., None]
    zeros = (abs(values) <= backend.eps(values) ** (2 / 3) * radius).sum(-1)
    pivots = abs(xp.linalg.diagonal(xp.linalg.qr(vectors)[1]))
    is_dependent = (zeros > 1) & (pivots < 0.1).any(-1)

    def again() -> tuple[Array, ...]:
        new_values, new_vectors = solver.eig(_shifted(backend, matrix, 2 * radius))
        return (
            xp.where(is_dependent[..., None], new_values - 2 * radius, values),
            xp.where(is_dependent[..., None, None], new_vectors, vectors),
        )

    return solver.if_any(is_dependent, again, (values, vectors))


def eig_of_block(backend: Backend, solver: Solver, method: str, matrix: Array) -> tuple[Array, ...]:
    """The factors that ``Backend.factors`` describes for ``"eig"`` or ``"eig_values"``, of one matrix."""
    xp = backend.xp
    is_finite = xp.isfinite(matrix).all(-1).all(-1)[..., None]
    matrix = xp.where(is_finite[..., None], matrix, 0)
    largest = backend.largest(backend.largest(matrix))[..., None]
    unit = backend.unit(largest, 4)
    # MKL fails to converge on many matrices of rank 1, unless their zeros are moved by a rounding or so.
    nudge = 4 * backend.eps(matrix) * (largest / unit)
    scaled = _shifted(backend, matrix / unit[..., None], nudge)

    def ordered(nudged: Array) -> tuple[Array, Array]:
        values = nudged - nudge
        order = _order(backend, solver, values)
        return xp.where(is_finite, solver.take(values, order) * unit, float("nan")), order

    if method == "eig_values":
        return ordered(solver.eigvals(scaled))[:1]
    values, vectors = _independent_eig(backend, solver, scaled)
    values, order = ordered(values)
    vectors = solver.take(vectors, order[..., None, :])
    pivots = _at_pivots(backend, vectors, vectors)
    scales = pivots.conj() / (abs(pivots) * backend.unscaled_norm(vectors.mT, 2))
    return values, vectors * xp.where(is_finite, scales, float("nan"))[..., None, :]


class _Sensitivity(NamedTuple):
    """How far rounding can move the eigenvalues of a block."""

    inverse: Array  # Of the vectors, or 0 where they have none that can be used.
    pairs: Pairs  # Of the values, as in [Close values] in _couplings.py.
    is_near: Array  # Whether two values are too near for a second derivative.
    is_blurred: Array  # Whether two kept values are blurred.
    is_defective: Array  # Which values have no derivative.


def _sensitivity(backend: Backend, values: Array, vectors: Array, kept: Array | None = None) -> _Sensitivity:
    xp, eps, rows = backend.xp, backend.eps(values), values.shape[-1]
    eye = backend.eye(rows, rows, vectors)
    inverse = backend.solve(vectors, eye)
    # Every derivative errs by eps times the largest entry of the inverse.
    is_singular = ~(abs(inverse) < eps**-0.6).all(-1).all(-1)[..., None]
    inverse = xp.where(is_singular[..., None], 0, inverse)

    differences = values[..., None, :] - values[..., None]
    values, vectors, left = backend.detach(values), backend.detach(vectors), backend.detach(inverse)
    conditions, moduli = backend.unscaled_norm(left, 2), abs(values)
    entries = backend.largest(backend.largest((vectors * values[..., None, :]) @ left))
    scale = xp.maximum(entries, backend.largest(values))[..., None, None]

    def mean_of_pairs(array: Array) -> Array:
        return array[..., None] / 2 + array[..., None, :] / 2

    gaps = abs(backend.detach(differences))
    noise = 4 * ROUNDING * eps * scale * mean_of_pairs(conditions)  # A shift may have tripled the scale.
    is_tied = (gaps <= noise + eps ** (2 / 3) * mean_of_pairs(moduli)) & (eye == 0)
    conditioned_scale = scale * mean_of_pairs(conditions)
    is_apart = ~is_tied & (gaps != 0)
    pairs = Pairs(differences, is_apart, is_apart & (gaps <= close_gap(backend, conditioned_scale)), is_tied)
    is_blurred = has_blurred_pair(backend, pairs, conditioned_scale, kept)
    sizes = scale if kept is None else xp.where(is_whole(kept)[..., None], scale, mean_of_pairs(moduli))
    is_near = ((gaps <= noise + eps**0.4 * sizes) & (eye == 0)).any(-1)
    is_near = (is_near | (pairs.is_close.any(-1) & is_values_alone(kept))).any(-1)
    # Rounding splits a Jordan block into near values, whose gap times their condition is its coupling.
    is_coupled = (gaps <= 4 * noise) & (gaps * conditions[..., None] > eps**0.4 * scale)
    # A mixing errs by eps times the square of the condition.
    is_skewed = is_tied & (conditions[..., None] > eps ** (-1 / 3))
    is_defective = is_singular | (is_coupled | is_skewed).any(-1)
    return _Sensitivity(inverse, pairs, is_near | is_blurred, is_blurred, is_defective)


def defective_values(backend: Backend, values: Array, vectors: Array) -> Array:
    """Which eigenvalues of a block have no derivative, or none that rounding leaves."""
    found = backend.in_full_precision(
        lambda *factors: (_sensitivity(backend, *factors).is_defective,),
        backend.detach(values),
        backend.detach(vectors),
    )
    return found[0]


def _tangents(backend: Backend, change: Array, values: Array, vectors: Array) -> tuple[Array, ...]:
    xp, sensitivity = backend.xp, _sensitivity(backend, values, vectors)
    inner = sensitivity.inverse @ (change + xp.zeros_like(vectors)) @ vectors
    inner_turn, mixing = turn_and_mixing(backend, inner, sensitivity.pairs, 0)
    turn = vectors @ inner_turn
    # Each vector keeps its length, and its pivot stays real.
    stretch = (vectors.conj() * turn).real.sum(-2)
    phase = _at_pivots(backend, vectors, turn).imag / _at_pivots(backend, vectors, vectors).real
    d_vectors = turn - vectors * (stretch + 1j * phase)[..., None, :]
    return xp.linalg.diagonal(inner), d_vectors, mixing


def _guarded(backend: Backend, kept: Array | None, values: Array, vectors: Array) -> tuple[Array, ...]:
    is_near = _sensitivity(backend, backend.detach(values), backend.detach(vectors), kept).is_near
    return values, backend.refusing_derivative(vectors, is_near, _SECOND_DERIVATIVE)


def _is_blurred(backend: Backend, kept: Array | None, values: Array, vectors: Array) -> Array:
    return _sensitivity(backend, backend.detach(values), backend.detach(vectors), kept).is_blurred


EIG = Factorisation("eig", ("k", "rk", "kk"), _tangents, _guarded, _is_blurred)
