"""Derivatives of paths that come close to the zero of a root.

A step multiplies the derivative of its state by about 1 + s sqrt(h / x) Z / 2. Where the Feller condition is
broken, paths linger near x = 0, and the product of those factors has so heavy a tail that no sample mean of
it settles. So inside a thin *layer* next to zero, a derivative takes factors with the same mean and less
spread. Values never change. The price is a bias in proportion to the layer, so each such place is marked as
``approximated``, and a mean takes differences instead. See docs/gradients.md.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._approximations import approximated
from torch_tensor0.engine.ir._arrays import spread
from torch_tensor0.engine.ir._expr import Expr, Operand, lift, node
from torch_tensor0.engine.tracing._functions import detached, with_slopes_of

# A root that drives another state, as a variance drives its price, compounds nothing. This share of the layer
# is enough for it.
PASSIVE_SHARE = 1 / 16


def without_slope(value: Expr, parameter: Expr, is_singular: Expr) -> Expr:
    """``value``, whose derivative in ``parameter`` is NaN where ``is_singular``.

    It marks the end of a domain at which the derivative of a mean has a part that no single path shows.
    """
    return node("steer", value, parameter, is_singular.where(math.nan, 0.0))


def table_without_slope(value: Tensor, parameter: Tensor, is_singular: Tensor) -> Tensor:
    """:func:`without_slope`, for a value that torch computes."""
    return value + (parameter * torch.where(is_singular, torch.nan, 0.0)).nan_to_num(0.0)


def first_order_only(value: Expr, x: Expr, is_inside: Expr) -> Expr:
    """``value``, whose second derivative in ``x`` is NaN where ``is_inside`` a layer, which has none."""
    zero = with_slopes_of(
        lift(0.0), node("scale", approximated(x, is_inside), is_inside.where(math.nan, 0.0))
    )
    return node("steer", value, x, zero)


def damped(value: Expr, share: Expr, mean: Operand = 0.0) -> Expr:
    """``value``, of whose slope only ``share`` is kept, apart from the slope of its ``mean``."""
    surrogate = (share == 1).where(value, mean + detached(share) * (value - mean))
    return first_order_only(with_slopes_of(value, surrogate), value, share != 1)


def with_slopes(value: Expr, *slopes: tuple[Expr, Expr]) -> Expr:
    """``value``, as a function of some variables alone. ``slopes`` pairs each with the derivative in it."""
    value = detached(spread(value, max(each.size for pair in slopes for each in (value, *pair))))
    for x, slope in slopes:
        # A slope that is steered has derivatives of its own.
        value = node("steer", value, x, with_slopes_of(slope, slope))
    return value


def _root_slope(root: Expr, floor: Expr) -> Expr:
    # The floor comes before the division, as a GPU divides by 0 slowly.
    return (root == 0).where(0.0, 0.5 / root.max(floor.sqrt()))


def bounded_root(x: Expr, floor: Expr) -> Expr:
    """sqrt(x), with the slope that it has at max(x, floor)."""
    root = x.sqrt()
    return with_slopes(root, (approximated(x, x < floor), _root_slope(root, floor)))


def feedback_noise(noise: Expr, x: Expr, layer: Expr, shock: Expr) -> Expr:
    """``noise``, which is sqrt(x) shock, with the slopes for the step of ``x`` itself."""
    root = x.sqrt()
    # This is the slope of `bounded_root(x, layer)`, from the division that a passive root has made already.
    slope = _root_slope(root, PASSIVE_SHARE * layer).min((layer == 0).where(math.inf, 0.5 / layer.sqrt()))
    return first_order_only(with_slopes_of(noise, with_slopes(root, (x, slope)) * shock), x, x < layer)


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
        # Even without one, slopes within a step's reach of 0 have too heavy a tail for a standard error.
        is_near = is_heavy & (node("index") > 0) & (mean < self.variance * h)
        scaled = detached(drawn / is_inside.where(mean, 1.0)) * approximated(mean, is_near)
        # The outer choice is the same for all paths, so that a kernel can skip all the rest.
        shift = is_heavy.where(is_inside.where(detached(share) * (scaled - drawn), 0.0), 0.0)
        steadied = with_slopes_of(value, value + shift)
        return first_order_only(steadied, mean, is_inside)
