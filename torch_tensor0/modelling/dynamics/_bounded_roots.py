"""Finds the roots in the noise of any equation, and gives each the layer of ``_root_slopes``."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from torch_tensor0.engine.autodiff._calculus import smooth_operands
from torch_tensor0.engine.autodiff._pull_back import PullBack
from torch_tensor0.engine.autodiff._tangent import push_forward
from torch_tensor0.engine.ir._approximations import approximated
from torch_tensor0.engine.ir._arrays import spread, total
from torch_tensor0.engine.ir._expr import Expr, Operand, lift, node, operands_first, rewrite
from torch_tensor0.engine.tracing._functions import detached, dot, power, with_slopes_of
from torch_tensor0.modelling.dynamics._root_slopes import (
    PASSIVE_SHARE,
    damped,
    euler_crossing_time,
)

# Standard deviations of one step.
_REACH = 3


def visible_power(base: Expr, exponent: Expr) -> Expr:
    """The engine's fast ``power``, in a form that :func:`with_bounded_roots` knows for a power."""
    return with_slopes_of(power(base, exponent), node("pow", base.max(0), exponent))


def _slopes(value: Expr, leaves: Sequence[Expr]) -> dict[Expr, Expr]:
    """The partial derivatives of ``value`` in those of ``leaves`` that it follows."""
    following = set(leaves)
    for inner in operands_first([value]):
        if any(operand in following for operand in smooth_operands(inner)):
            following.add(inner)
    found = PullBack(following, per_path=True)([(value, lift(1.0))])
    return {leaf: cotangent.whole() for leaf, cotangent in found.items()}


def _without_noise(values: Sequence[Expr]) -> list[Expr]:
    return rewrite(list(values), lambda value: lift(0.0) if value.op == "normal" else None)


def _may_be_steep(value: Expr) -> bool:
    """Whether ``value`` is a root or a power whose form does not bound its slope."""
    if not value.varies or value.op not in ("sqrt", "pow"):
        return False
    radicand, *exponent = value.operands
    if exponent and exponent[0].op == "constant" and not 0 < exponent[0].fields[0] < 1:
        return False
    if radicand.op != "fma":
        return True
    # A square plus a positive number is the usual way to keep a root from 0.
    left, right, added = radicand.operands
    return not (left is right and added.op == "constant" and added.fields[0] > 0)


def _near_zero(is_near: Expr, euler: Expr, change: Expr) -> Expr:
    """What has the slopes of a ``change`` of higher order: Euler's step, where it ``is_near`` a zero."""
    return is_near.where(approximated(euler, is_near), change)


class _RootSlope(NamedTuple):
    excess: Expr  # How many times steeper it is than a layer allows. 0 if its zero is not reached.
    threshold: Expr  # The layer is where the excess is above this.
    is_near: Expr  # Whether its zero is reached, and one step's noise could take it there.
    states: set[Expr]  # Those under the root.

    def share(self, state: Expr) -> Expr:
        """How much of its slope the root keeps in the step of ``state``."""
        excess = self.excess if state in self.states else self.excess * PASSIVE_SHARE**0.5
        return (excess > self.threshold).where(1 / excess, 1.0)


class _Motion(NamedTuple):
    """How what is under a root moves in a step."""

    pull: Expr  # Its mean change.
    variance: Expr
    decay: Expr  # The share of a shock that the step forgets.


def _root_slope(root: Expr, motion: _Motion, h: Expr, states: set[Expr]) -> _RootSlope:
    radicand, (pull, variance, decay) = root.operands[0], motion
    exponent = lift(0.5) if root.op == "sqrt" else root.operands[1]
    breaks_feller = 2 * pull * radicand < variance
    is_reached = (exponent < 0.5) | ((exponent < 1) & breaks_feller)
    crossing_steps = euler_crossing_time(decay / h, h) / h
    excess = 2 * exponent * (variance * crossing_steps).sqrt() / radicand
    # A low power rises mostly next to 0. A wider layer gives back the slope that it loses there.
    threshold = (2 * exponent).min(1)
    is_near = is_reached & ((excess > threshold) | (radicand * radicand < _REACH**2 * variance))
    return _RootSlope(is_reached.where(excess, 0.0), threshold, is_near, states)


class _EulerSteps:
    """The drift and the noise of some states over one step, read from their changes.

    ``fading`` is the share of a shock that a step forgets, beyond what the drift shows.
    """

    def __init__(
        self, states: Sequence[Expr], changes: Sequence[Expr], h: Expr, fading: Operand = 0.0
    ) -> None:
        self.states = states
        self.h = h
        self.fading = fading
        self.changes = dict(zip(states, changes, strict=True))
        self.drifts = dict(zip(states, _without_noise(changes), strict=True))
        normals = [value for value in operands_first(changes) if value.op == "normal"]
        # For each state, how much it takes of each normal.
        self.loadings: dict[Expr, dict[Expr, Expr]] = {}
        for state, change in zip(states, changes, strict=True):
            slopes = _slopes(change, normals)
            self.loadings[state] = dict(zip(slopes, _without_noise(list(slopes.values())), strict=True))
        roots = [value for value in operands_first(changes) if _may_be_steep(value)]
        self.slopes = {root: slope for root in roots if (slope := self._slope_of(root)).states}

    def damped(self, state: Expr, value: Expr) -> Expr:
        """``value``, whose roots have the slopes that they keep in the step of ``state``."""
        slopes = self.slopes
        return rewrite([value], lambda x: damped(x, slopes[x].share(state)) if x in slopes else None)[0]

    def bounded(self, state: Expr, change: Expr) -> Expr:
        """``change``, which ``state`` makes by any scheme, with its slopes bounded."""
        euler, slopes = self.changes[state], self.slopes
        whole = self.damped(state, euler)
        if whole is euler:
            return change
        # The drift keeps its whole slope.
        surrogate = whole + (self.drifts[state] - _without_noise([whole])[0])
        if change is not euler:
            nearness = [(x == 0) | slopes[x].is_near for x in operands_first([euler]) if x in slopes]
            surrogate = _near_zero(reduce(Expr.__or__, nearness), surrogate, change)
        return with_slopes_of(change, surrogate)

    def _slope_of(self, root: Expr) -> _RootSlope:
        slopes = _slopes(root.operands[0], self.states)
        pull = dot(list(slopes.values()), [self.drifts[state] for state in slopes])
        decay = lift(0.0)
        moves: dict[Expr, Expr] = defaultdict(lambda: lift(0.0))
        for state, slope in slopes.items():
            decay = decay.max(-_slopes(self.drifts[state], [state]).get(state, lift(0.0)))
            for normal, loading in self.loadings[state].items():
                moves[normal] += slope * loading
        variance = dot(list(moves.values()), list(moves.values()))
        return _root_slope(root, _Motion(pull, variance, decay + self.fading), self.h, set(slopes))


def with_bounded_roots(
    states: Sequence[Expr], changes: Sequence[Expr], h: Expr, euler: Sequence[Expr] | None = None
) -> list[Expr]:
    """The ``changes`` of ``states`` over a step, with a layer for each root or power below 1 in their noise.

    Each root finds how near it is to its zero, and whether the Feller condition holds there, from the drift
    and the noise of what is under it. ``euler`` gives Euler's changes, if these are not: a scheme of higher
    order has no such order next to a zero, and takes its slopes there from them.
    """
    simple = changes if euler is None else euler
    if not any(map(_may_be_steep, operands_first(simple))):
        return list(changes)
    # Every invariant holds the checks of all parameters, which each walk of a step would go through again.
    invariants = [x for x in operands_first([*changes, *simple, h]) if x.operands and not x.varies]
    stand_ins = {value: node("param") for value in invariants}
    *rows, step_size = rewrite([*changes, *simple, h], stand_ins.get)
    steps = _EulerSteps(states, rows[len(states) :], step_size)
    bounded = [steps.bounded(state, change) for state, change in zip(states, rows, strict=False)]
    return rewrite(bounded, {stand_in: value for value, stand_in in stand_ins.items()}.get)


class EulerParts(NamedTuple):
    """The Euler step of an array of components."""

    drift: Expr
    noise: Expr
    spread: Expr  # The standard deviation of each component's noise.
    is_the_scheme: bool


def with_bounded_array_roots(x: Expr, change: Expr, h: Expr, euler: EulerParts) -> Expr:
    """The ``change`` of the array ``x`` in a step, with its slopes bounded near the zero of each root.

    The cost does not grow with the size of ``x``. The layers are those of ``with_bounded_roots`` where each
    entry of a root is of one component, and enters the noise of that one.
    A root of several components takes their noises to be independent if it is one value, and else equal.
    """

    def along(value: Expr, direction: Operand) -> Expr | None:
        return push_forward([value], {x: spread(direction, x.size)}).get(value)

    # What a component pulls back by itself: a sum over others is no part of that.
    (own_drift,) = rewrite([euler.drift], lambda value: detached(value) if value.op == "product" else None)
    own_slope = along(own_drift, 1.0)
    decays = lift(0.0) if own_slope is None else (-own_slope).max(0)
    slopes: dict[Expr, _RootSlope] = {}
    for root in filter(_may_be_steep, operands_first([euler.noise])):
        radicand = root.operands[0]
        pull, move, unit, decay = (along(radicand, d) for d in (euler.drift, euler.spread, 1.0, decays))
        if pull is None or move is None or unit is None or decay is None:
            continue
        variance = (
            total((_slopes(radicand, [x])[x] * euler.spread) ** 2) if radicand.size == 1 else move * move
        )
        motion = _Motion(pull, variance, (unit == 0).where(0.0, decay / unit).max(0))
        slopes[root] = _root_slope(root, motion, h, {x})
    if not slopes:
        return change
    (noise,) = rewrite([euler.noise], lambda y: damped(y, slopes[y].share(x)) if y in slopes else None)
    surrogate = euler.drift + noise
    if not euler.is_the_scheme:
        nearness = [(root == 0) | slope.is_near for root, slope in slopes.items()]
        by_component = [near if near.size == x.size else total(near) > 0 for near in nearness]
        surrogate = _near_zero(reduce(Expr.__or__, by_component), surrogate, change)
    return with_slopes_of(change, surrogate)


def bounded_diffusion(x: Expr, drift: Expr, diffusion: Expr, h: Expr, gain: Expr, fading: Expr) -> Expr:
    """``diffusion`` with a layer for each root, for a state ``x`` with memory.

    A step passes ``gain`` times its drift and noise on to ``x``, and forgets the share ``fading`` of a shock.
    """
    change = gain * (drift * h + diffusion * (h.sqrt() * node("normal")))
    return _EulerSteps([x], [change], h, fading).damped(x, diffusion)
