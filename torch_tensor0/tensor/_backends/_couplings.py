"""Shares what couples two values of a block between a turn of their vectors and the mixing.

[Close values] A turn is the coupling over the gap. A loss such as V @ f(D) @ V.adjoint() cancels nearly all
of it again, and so errs by eps over the gap. By way of the mixing, of [Mixing] in _matrices.py, that loss is
exact at any gap, but a loss on one of the two vectors sees nothing. So where a gap is small and yet more than
rounding, the better way depends on the loss.

Reverse mode has the loss's gradient by both ways. If they agree to within the rounding of the turn's, it
takes the mixing's, and otherwise the turn's.

Forward mode cannot know the loss. It mixes the pairs whose vectors rounding has blurred, and turns the rest,
at an error of about 1 / BLUR at most. A truncation would lose the mixing of a value that it drops, so such a
value turns however blurred it is.
"""

from functools import partial
from typing import NamedTuple

from torch_tensor0.tensor._backends._backend import Array, Backend

# Rounding alone parts equal values by up to this many eps of the largest.
ROUNDING = 16
# Two close values that are within this many eps of the largest have vectors that are uncertain by over 0.1%.
BLUR = 1024


class Pairs(NamedTuple):
    """A matrix of facts about each pair of values of a block."""

    gaps: Array  # What a turn divides their coupling by.
    is_apart: Array  # Whether that is more than rounding, so that their vectors can turn.
    is_close: Array  # Whether they are apart, but a turn could lose two thirds of the digits.
    is_tied: Array  # Whether only the mixing can couple them.
    is_mixed: Array  # Whether they are close, and forward mode gives them to the mixing.


def close_gap(backend: Backend, scale: Array) -> Array:
    """The gap up to which two values of a block of this ``scale`` are close."""
    return backend.eps(scale) ** (2 / 3) * scale


def is_whole(kept: Array | None) -> Array:
    """Whether all the values of a block stay. The answer has an axis of length 1 in their place.

    A function of them all, such as exp, may be as large at the small ones as anywhere. Its second derivative
    then errs by eps / gap^2 in units of the largest value. After a cut, the true one is as large.
    """
    return True if kept is None else (kept != 0).all(-1)[..., None]


def blurred_gap(backend: Backend, scale: Array, kept: Array | None) -> Array:
    """The gap up to which forward mode mixes each close pair. It is 0 unless both values are ``kept``."""
    gap = BLUR * backend.eps(scale) * scale
    return gap if kept is None else gap * kept[..., None] * kept[..., None, :]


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
    of_turn, of_mixing, gaps, is_close, is_mixed = arrays
    rounding = _rounding_of_turns(backend, symmetry, backend.detach(of_turn), is_close)
    if symmetry:
        # The turn is anti-Hermitian. The rest of its gradient must go before a small gap magnifies it.
        of_turn = (of_turn - backend.adjoint(of_turn)) / 2
        of_mixing = (of_mixing + symmetry * backend.adjoint(of_mixing)) / 2
    by_turn = backend.steepest_ascent(of_turn) * backend.reciprocal(gaps, is_close).conj()
    excess = backend.detach(by_turn - backend.steepest_ascent(of_mixing))
    is_rounding = abs(excess * gaps) < rounding
    is_moved = is_close & (is_rounding != is_mixed)
    gain = backend.xp.where(is_moved, backend.xp.where(is_mixed, excess, -excess), 0)
    return backend.steepest_ascent(gain), of_turn


def turn_and_mixing(backend: Backend, coupling: Array, pairs: Pairs, symmetry: int) -> tuple[Array, Array]:
    """The turn of the vectors and the tangent of the mixing, which share ``coupling`` between them.

    Args:
        coupling: The change of a block, in the basis of its vectors.
        symmetry: 1 if ``coupling`` is Hermitian, -1 if it is anti-Hermitian, and otherwise 0.
    """
    gaps, is_apart, is_close, is_tied, is_mixed = pairs
    turn = coupling * backend.reciprocal(gaps, is_apart & ~is_mixed)
    mixing = backend.xp.where(is_tied | is_mixed, coupling, 0)
    correction, facts = partial(_corrected, backend, symmetry), (backend.detach(gaps), is_close, is_mixed)
    return backend.correcting_gradient(correction, coupling, turn, mixing, *facts)
