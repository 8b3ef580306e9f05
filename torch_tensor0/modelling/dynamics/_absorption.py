"""Steps of a price that zero absorbs, and their derivatives.

Cutting an Euler step off at 0 adds to its mean, and the slope of what is left misses the paths that were
barely absorbed. The steps here limit a rise just as they limit a fall, so by the symmetry of the normal law
their mean is exact at any step size. They also meet 0 smoothly, so absorption makes neither a jump nor a
kink, and pathwise derivatives of the first and second order count it.
"""

from collections.abc import Sequence

from torch_tensor0.engine.ir._expr import Expr, Operand, lift
from torch_tensor0.engine.tracing._family import Family, add_score, is_scored, log_ratio
from torch_tensor0.engine.tracing._functions import detached, dot
from torch_tensor0.modelling.dynamics._drivers import when_correlated

# A return is left alone up to this size.
_FREE_RETURN = 0.75
# From there, what a fall leaves of the price fades as a fourth power, over this much more of the return.
# Up to a cube, the second derivative of a path would have no finite variance.
_FADE = 4 * (1 - _FREE_RETURN)
# These keep a step and its derivatives within float32 as the price nears 0.
_LEAST_PRICE, _MOST_DEVIATION = 1e-30, 1e6
# Zero is in reach of a path within this many standard deviations of the time that is left.
_REACH = 3.0


def return_deviation(price: Expr, scale: Expr, elasticity: Expr) -> Expr:
    """The deviation of a step's return, if that of its change is ``scale * price ** elasticity``."""
    return (scale * ((elasticity - 1) * price.max(_LEAST_PRICE).ln()).exp()).min(_MOST_DEVIATION)


def _limited_growth(gain: Expr) -> Expr:
    """1 + ``gain``, bent into [0, 2] so that its mean is 1 if ``gain`` has a symmetric law."""
    size = abs(gain)
    room = (size * (-1 / _FADE) + (1 + _FREE_RETURN / _FADE)).max(0)
    left = (1 - _FREE_RETURN) * (room * room) ** 2
    return (size <= _FREE_RETURN).where(1 + gain, (gain < 0).where(left, 2 - left))


def euler_step(price: Expr, shock: Expr, drift: Operand = 0.0) -> Expr:
    """``price * (1 + drift + shock)``, with the shock limited so that the result is not negative."""
    centre = (1 + lift(drift)).max(0)
    gain = shock * (1 / centre.max(_LEAST_PRICE))
    # The drift joins the shock first, since float32 would lose a small one beside 1.
    free = price + price * (drift + shock)
    return ((centre > 0) & (abs(gain) <= _FREE_RETURN)).where(free, price * centre * _limited_growth(gain))


def skewed_step(price: Expr, deviation: Expr, elasticity: Expr, z: Expr) -> Expr:
    """A driftless step with the skew of ``elasticity``, from the deviation of its return and a normal ``z``.

    Part of the deviation goes into a lognormal factor: none at an elasticity of 0, all at 1, and between them
    about as much as gives the skew of Milstein's step. That factor is the density of a shift of ``z``, so the
    mean stays exact if the rest is limited around the shifted centre.
    """
    share = elasticity * elasticity
    linear = (1 - share) * deviation
    # Near 0 the deviation has no bound, and a lognormal factor would keep its mean in paths never drawn.
    shift = share * deviation / (1 + 0.125 * linear * linear)
    return price * (shift * (z - 0.5 * shift)).exp() * _limited_growth(linear * (z - shift))


def steadied(
    family: Family,
    normals: Sequence[Expr],
    *,
    loadings: Sequence[Expr],
    deviation: Expr,
    elasticity: Expr,
    can_be_absorbed: Expr,
    steps_left: Expr,
) -> Sequence[Expr]:
    """The independent ``normals`` of a step, with derivatives that keep those of a mean from heavy tails.

    Of two nearby paths zero may absorb only one, so a pathwise derivative rests on the few paths that come
    back from near 0, and on fewer as the steps shrink. Where ``expectation`` takes a likelihood ratio, and
    zero is in reach, the normals of the moved path are shifted instead, to bring the ``deviation`` of its
    return back to that of the drawn path. The two are then absorbed together. The ratio pays for the shift,
    so no derivative of any order is biased. ``loadings`` are the slopes of ln(deviation) in the normals.
    """
    if not is_scored(family):
        return normals
    is_near = can_be_absorbed & ((1 - elasticity) * abs(deviation) * steps_left.sqrt() > 1 / _REACH)
    gap = log_ratio(is_near.where(deviation, 1.0))
    # Left alone, the gap grows in mean square at 1 / (1 - elasticity) + 1/2 times the squared loadings.
    rate = 1 / (1 - elasticity) + 1.5
    pull = rate / (1 + rate * dot(loadings, loadings))
    shifts = [detached(is_near.where(-pull * loading, 0.0)) * gap for loading in loadings]
    for z, shift in zip(normals, shifts, strict=True):
        add_score(family, -shift * (z + 0.5 * shift))
        # That ratio holds only for a normal that nothing else follows.
        when_correlated(family, z, lambda: dict.fromkeys(shifts, lift(0.0)))
    return [z + shift for z, shift in zip(normals, shifts, strict=True)]
