"""Shares what couples two values of a block between a turn of their vectors and the mixing.

[Close values] A turn is the coupling over the gap. A loss such as V @ f(D) @ V.adjoint() cancels nearly all
of it again, and so errs by eps over the gap. By way of the mixing, of [Mixing] in _matrices.py, that loss is
exact at any gap, but a loss on one of the two vectors sees nothing. So where a gap is small and yet more than
rounding, the better way depends on the loss.

Reverse mode has the loss's gradient by both ways. If they agree to within the rounding of the turn's, it
takes the mixing's, and otherwise the turn's.

Forward mode cannot know the loss. It turns every pair that is apart, at an error of about 1 / BLUR at most,
and is refused where the gap of two kept values is smaller still. Those are blurred. A value that a truncation
drops does not count: no loss can cancel a turn towards it.
"""

from functools import partial
from typing import NamedTuple

from torch_tensor0.tensor._backends._backend import Array, Backend, Refusal

# Rounding alone parts equal values by up to this many eps of the largest.
ROUNDING = 16
# Two close values that are within this many eps of the largest have vectors that are uncertain by over 0.1%.
BLUR = 1024
BLURRED = Refusal(
    "A forward-mode or second derivative was taken through an SVD or an eigendecomposition that keeps two "
    "values whose gap is barely more than rounding, and it cannot be accurate there. Take a first derivative "
    "in reverse mode, drop those values with a rule such as trunctol, call svd_vals, eigh_vals or eig_vals "
    "if you need no vectors, or work in float64.",
    is_sure=True,
)


class Pairs(NamedTuple):
    """A matrix of facts about each pair of values of a block."""

    gaps: Array  # What a turn divides their coupling by.
    is_apart: Array  # Whether that is more than rounding, so that their vectors can turn.
    is_close: Array  # Whether they are apart, but a turn could lose two thirds of the digits.
    is_tied: Array  # Whether only the mixing can couple them.


def close_gap(backend: Backend, scale: Array) -> Array:
    """The gap up to which two values of a block of this ``scale`` are close."""
    return backend.eps(scale) ** (2 / 3) * scale


def is_whole(kept: Array | None) -> Array:
    """Whether all the values of a block stay. The answer has an axis of length 1 in their place.

    A function of them all, such as exp, may be as large at the small ones as anywhere. Its second derivative
    then errs by eps / gap^2 in units of the largest value. After a cut, the true one is as large.
    """
    return True if kept is None else (kept != 0).all(-1)[..., None]


def is_values_alone(kept: Array | None) -> Array:
    """Whether no vector of a block stays. The answer has an axis of length 1 in the place of the values.

    The second derivative of the values turns the vectors and has no part by way of the mixing. Reverse mode
    would take such a turn of a close pair for rounding, and drop it.
    """
    return False if kept is None else (kept == 0).all(-1)[..., None]


def has_blurred_pair(backend: Backend, pairs: Pairs, scale: Array, kept: Array | None) -> Array:
    """Whether a block of this ``scale`` has a blurred pair among its ``kept`` values, by default all."""
    is_blurred = pairs.is_close & (abs(pairs.gaps) <= BLUR * backend.eps(scale) * scale)
    if kept is not None:
        is_blurred = is_blurred & (kept[..., None] * kept[..., None, :] != 0)
    return is_blurred.any(-1).any(-1)


def _rounding_of_turns(backend: Backend, symmetry: int, gradient: Array, is_close: Array) -> Array:
    """How far rounding may have moved each entry of the ``gradient`` of a turn."""
    sizes, rows = abs(gradient), gradient.shape[-1]
    if not symmetry:  # The loss may have inverted the vectors, which spreads rounding over all of them.
        largest = backend.largest(backend.largest(sizes))[..., None, None]
        return ROUNDING**2 * backend.eps(sizes) * largest
    is_neighbour = is_close | (backend.eye(rows, rows, sizes) != 0)
    nearby = backend.largest(backend.xp.where(is_neighbour, sizes + sizes.mT, 0))
    return ROUNDING * backend.eps(sizes) * (nearby[..., None] + nearby[..., None, :])


def _corrected(backend: Backend, symmetry: int, *arrays: Array) -> tuple[Array, Array]:
    """The gradients of a coupling and its turn that send each close pair the way that suits the loss."""
    of_turn, of_mixing, gaps, is_close = arrays
    rounding = _rounding_of_turns(backend, symmetry, backend.detach(of_turn), is_close)
    if symmetry:
        # The turn is anti-Hermitian. The rest of its gradient must go before a small gap magnifies it.
        of_turn = (of_turn - backend.adjoint(of_turn)) / 2
        of_mixing = (of_mixing + symmetry * backend.adjoint(of_mixing)) / 2
    by_turn = backend.steepest_ascent(of_turn) * backend.reciprocal(gaps, is_close).conj()
    excess = backend.detach(by_turn - backend.steepest_ascent(of_mixing))
    is_rounding = is_close & (abs(excess * gaps) < rounding)
    return backend.steepest_ascent(backend.xp.where(is_rounding, -excess, 0)), of_turn


def turn_and_mixing(backend: Backend, coupling: Array, pairs: Pairs, symmetry: int) -> tuple[Array, Array]:
    """The turn of the vectors and the tangent of the mixing, which share ``coupling`` between them.

    Args:
        coupling: The change of a block, in the basis of its vectors.
        symmetry: 1 if ``coupling`` is Hermitian, -1 if it is anti-Hermitian, and otherwise 0.
    """
    turn = coupling * backend.reciprocal(pairs.gaps, pairs.is_apart)
    mixing = backend.xp.where(pairs.is_tied, coupling, 0)
    correction, gaps = partial(_corrected, backend, symmetry), backend.detach(pairs.gaps)
    return backend.correcting_gradient(correction, coupling, turn, mixing, gaps, pairs.is_close)
