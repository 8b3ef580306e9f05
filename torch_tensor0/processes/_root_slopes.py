"""Derivatives of paths that come close to the zero of a root.

A step multiplies the derivative of its state by about 1 + s sqrt(h / x) Z / 2. Where the Feller condition is
broken, paths linger near x = 0, and the product of those factors has so heavy a tail that no sample mean of
it settles. So inside a thin *layer* next to zero, a derivative takes factors with the same mean and less
spread. Values never change. The price is a bias in proportion to the layer, which docs/gradients.md measures.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_tensor0.engine._expr import Expr, Operand, lift, node, operands_first, rewrite
from torch_tensor0.engine._functions import dot, power
from torch_tensor0.engine._tangent import push_forward

# A root that drives another state, as a variance drives its price, compounds nothing. This share of the layer
# is enough for it.
PASSIVE_SHARE = 1 / 16


def detached(value: Operand) -> Expr:
    """``value``, with no derivative."""
    return node("detach", value)


def with_slopes_of(value: Expr, surrogate: Expr) -> Expr:
    """``value``, with the derivatives of ``surrogate``. Only derivative programs compute the surrogate."""
    return node("steer", detached(value), surrogate, 1.0)


def without_slope(value: Expr, parameter: Expr, is_singular: Expr) -> Expr:
    """``value``, whose derivative in ``parameter`` is NaN where ``is_singular``.

    It marks the end of a domain at which the derivative of a mean has a part that no single path shows.
    """
    return node("steer", value, parameter, is_singular.where(math.nan, 0.0))


def first_order_only(value: Expr, x: Expr, is_inside: Expr) -> Expr:
    """``value``, whose second derivative in ``x`` is NaN where ``is_inside`` a layer, which has none."""
    zero = with_slopes_of(lift(0.0), node("scale", x, is_inside.where(math.nan, 0.0)))
    return node("steer", value, x, zero)


def damped(value: Expr, share: Expr, mean: Operand = 0.0) -> Expr:
    """``value``, of whose slope only ``share`` is kept, apart from the slope of its ``mean``."""
    surrogate = (share == 1).where(value, mean + detached(share) * (value - mean))
    return first_order_only(with_slopes_of(value, surrogate), value, share != 1)


def bounded_root(x: Expr, floor: Operand) -> Expr:
    """sqrt(x), with the slope that it has at max(x, floor)."""
    return with_slopes_of(x.sqrt(), with_slopes_of(x.max(floor), x).sqrt())


def feedback_noise(noise: Expr, x: Expr, layer: Expr, shock: Expr) -> Expr:
    """``noise``, which is sqrt(x) shock, with the slopes for the step of ``x`` itself."""
    return first_order_only(with_slopes_of(noise, bounded_root(x, layer) * shock), x, x < layer)


def visible_power(base: Expr, exponent: Expr) -> Expr:
    """The engine's fast ``power``, in a form that :func:`with_bounded_roots` knows for a power."""
    return with_slopes_of(power(base, exponent), node("pow", base.max(0), exponent))


def compounding_time(speed: Operand, h: Expr) -> Expr:
    """How long the factors of a derivative compound: the steps after the first, less what decay forgets."""
    horizon = h * (node("steps") - 1).max(0)
    return horizon / (1 + lift(speed).max(0) * horizon)


def euler_crossing_time(speed: Operand, h: Expr) -> Expr:
    """The time in which noise carries an Euler path through its layer, whose width is s^2 times this.

    Both terms are fitted, to be about the least that keep the spread of a derivative near that of a 5% bump:
    the first on coarse grids, and the second on fine ones.
    """
    compounding = compounding_time(speed, h)
    return (h * (compounding / h) ** 0.6 / 26).max(compounding / 200)


class Edge(NamedTuple):
    """How a quantity moves near its zero: dw = (pull - speed w) dt + sqrt(variance w) dW."""

    pull: Operand
    speed: Operand
    variance: Expr

    def euler_layer(self, h: Expr) -> Expr:
        """The width of the layer for Euler steps of size ``h``. It is 0 where the Feller condition holds."""
        is_reached = 2 * self.pull < self.variance
        return is_reached.where(self.variance * euler_crossing_time(self.speed, h), 0.0)

    def scaled_in_layer(self, value: Expr, drawn: Expr, mean: Expr, h: Expr) -> Expr:
        """``value``, which moves one for one with ``drawn``, the end of a step whose mean is ``mean``.

        It is for steps that draw their end, and so come far closer to 0 than Euler's do. With d below 1
        degrees of freedom, a share 1 - d of the derivative in the layer is that of a draw that only scales
        with its mean. Then it still vanishes with the state, so roots and logarithms of a path stay tame.
        """
        is_heavy = 4 * self.pull < self.variance
        share = 1 - 4 * self.pull / is_heavy.where(self.variance, 1.0)
        # Fitted like Euler's. A coarse grid has too few steps to need a layer.
        layer = is_heavy.where(self.variance * (compounding_time(self.speed, h) / 60 - h / 4), 0.0)
        is_inside = (mean > 0) & (mean < layer)
        scaled = detached(drawn / is_inside.where(mean, 1.0)) * mean
        steadied = with_slopes_of(value, value + is_inside.where(detached(share) * (scaled - drawn), 0.0))
        return first_order_only(steadied, mean, is_inside)


def _slope(value: Expr, leaf: Expr) -> Expr:
    return push_forward([value], {leaf: lift(1.0)}).get(value, lift(0.0))


def _without_noise(values: Sequence[Expr]) -> list[Expr]:
    return rewrite(list(values), lambda value: lift(0.0) if value._op == "normal" else None)


def _can_vanish(radicand: Expr) -> bool:
    """False for a square plus a positive number, the usual way to keep a root from 0."""
    if radicand._op != "fma":
        return True
    left, right, added = radicand._operands
    return not (left is right and added._op == "constant" and added._fields[0] > 0)


class _RootSlope(NamedTuple):
    excess: Expr  # How many times steeper it is than a layer allows. 0 if its zero is not reached.
    threshold: Expr  # The layer is where the excess is above this.
    states: set[int]  # The numbers of those under the root.

    def share(self, number: int) -> Expr:
        """How much of its slope the root keeps in the step of the state ``number``."""
        excess = self.excess if number in self.states else self.excess * PASSIVE_SHARE**0.5
        return (excess > self.threshold).where(1 / excess, 1.0)


class _EulerSteps:
    """The drift and the noise of some states over one step, read from their changes."""

    def __init__(self, states: Sequence[Expr], changes: Sequence[Expr], h: Expr) -> None:
        self.states, self.h = states, h
        self.drifts = _without_noise(changes)
        # For each normal, how much of it each state takes.
        self.loadings = []
        for normal in (value for value in operands_first(changes) if value._op == "normal"):
            slopes = push_forward(changes, {normal: lift(1.0)})
            self.loadings.append(_without_noise([slopes.get(change, lift(0.0)) for change in changes]))

    def slope_of(self, root: Expr) -> _RootSlope:
        radicand = root._operands[0]
        exponent = lift(0.5) if root._op == "sqrt" else root._operands[1]
        under = set(operands_first([radicand]))
        slopes = {number: _slope(radicand, x) for number, x in enumerate(self.states) if x in under}

        def radicand_change(changes: Sequence[Expr]) -> Expr:
            return dot(list(slopes.values()), [changes[number] for number in slopes])

        moves = [radicand_change(loadings) for loadings in self.loadings]
        variance = dot(moves, moves)
        decay = lift(0.0)
        for number in slopes:
            decay = decay.max(-_slope(self.drifts[number], self.states[number]))
        breaks_feller = 2 * radicand_change(self.drifts) * radicand < variance
        is_reached = (exponent < 0.5) | ((exponent < 1) & breaks_feller)
        crossing_steps = euler_crossing_time(decay / self.h, self.h) / self.h
        excess = 2 * exponent * (variance * crossing_steps).sqrt() / radicand
        # A low power rises mostly next to 0. A wider layer gives back the slope that it loses there.
        return _RootSlope(is_reached.where(excess, 0.0), (2 * exponent).min(1), set(slopes))


def with_bounded_roots(states: Sequence[Expr], changes: Sequence[Expr], h: Expr) -> list[Expr]:
    """The ``changes`` of ``states`` over a step, with a layer for each root or power below 1 in their noise.

    It gives the slopes of :func:`bounded_root` to any equation. Each root finds its own :class:`Edge`, at
    each point, from the drift and the noise of what is under it.
    """
    roots = [
        value
        for value in operands_first(changes)
        if value._varies and value._op in ("sqrt", "pow") and _can_vanish(value._operands[0])
    ]
    if not roots:
        return list(changes)
    steps = _EulerSteps(states, changes, h)
    slopes = {root: steps.slope_of(root) for root in roots}

    def bounded(number: int, change: Expr) -> Expr:
        shares = {root: slope.share(number) for root, slope in slopes.items()}
        (whole,) = rewrite([change], lambda value: damped(value, shares[value]) if value in shares else None)
        if whole is change:
            return change
        # The drift keeps its whole slope.
        return with_slopes_of(change, whole + (steps.drifts[number] - _without_noise([whole])[0]))

    return [bounded(number, change) for number, change in enumerate(changes)]
