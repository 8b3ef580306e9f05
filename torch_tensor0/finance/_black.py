"""The prices of Black and Bachelier, and their implied volatilities.

A price is its intrinsic value plus the price of the option that is out of the money, its time value.
With the deviation s = volatility sqrt(t), the distance x of the strike from the forward, a = x / s and the
Mills ratio R, that time value is

    Black:      min(forward, strike) phi(a - s/2) [R(a - s/2) - R(a + s/2)],   x = |log(forward / strike)|
    Bachelier:  phi(a) s [1 - a R(a)],                                         x = |forward - strike|

The density phi is the slope in s, and holds all that can underflow. Both sides of each ``where`` are kept
finite, since a derivative passes through both.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.finance._terms import (
    broadcast_terms,
    intrinsic_value,
    is_call,
    nan_unless,
    require,
    require_finite,
    require_not_negative,
)

ROOT_TWO_PI = math.sqrt(2 * math.pi)
# This many deviations from the money, no forward is large enough to lift the time value above 0.
FARTHEST = 60.0
# Below this deviation two Mills ratios would cancel, so the slope between them is integrated.
NARROW = 0.1
GAUSS_LEGENDRE = ((0.3399810435848563, 0.6521451548625461), (0.8611363115940526, 0.3478548451374539))
# Newton's steps from the bounds below. Two more follow, which carry the derivatives.
SEARCH_STEPS = 5


def black_price(forward: Any, strike: Any, t: Any, volatility: Any, kind: str = "call") -> Tensor:
    """The undiscounted price of a European option on a lognormal forward, by Black's formula.

    The arguments are numbers, arrays or tensors, and broadcast. The price keeps its relative accuracy far
    from the money. At ``t = 0`` or ``volatility = 0`` it is the payoff.

    Args:
        forward: The mean of the underlying at expiry, at least 0.
        strike: The strike, at least 0.
        t: The time to expiry.
        volatility: The volatility of the logarithm, such as 0.2 for 20%.
        kind: ``"call"`` or ``"put"``.

    Returns:
        A tensor with the dtype and device of the tensors among the arguments, or else float64 on the CPU.

    Example:
        >>> from torch_tensor0 import finance
        >>> finance.black_price(100, [90, 100, 110], 1.0, 0.2)
        tensor([13.5891,  7.9656,  4.2920], dtype=torch.float64)
    """
    owner = "black_price"
    call = is_call(owner, kind)
    terms, dtype = broadcast_terms(owner, forward=forward, strike=strike, t=t, volatility=volatility)
    forward, strike, t, volatility = terms
    is_valid = require_not_negative(owner, forward=forward, strike=strike, t=t, volatility=volatility)
    time_value = black_time_value(forward, strike, volatility * safe_root(t))
    return nan_unless(is_valid, intrinsic_value(forward, strike, call) + time_value).to(dtype)


def bachelier_price(forward: Any, strike: Any, t: Any, volatility: Any, kind: str = "call") -> Tensor:
    """The undiscounted price of a European option on a normal forward, by Bachelier's formula.

    The arguments are numbers, arrays or tensors, and broadcast. The price keeps its relative accuracy far
    from the money. At ``t = 0`` or ``volatility = 0`` it is the payoff.

    Args:
        forward: The mean of the underlying at expiry, of either sign.
        strike: The strike, of either sign.
        t: The time to expiry.
        volatility: The volatility in the units of the forward, such as 0.01 for a rate's 100 basis points.
        kind: ``"call"`` or ``"put"``.

    Returns:
        A tensor with the dtype and device of the tensors among the arguments, or else float64 on the CPU.

    Example:
        >>> from torch_tensor0 import finance
        >>> finance.bachelier_price(-0.005, 0.0, 4.0, 0.01)
        tensor(0.0057, dtype=torch.float64)
    """
    owner = "bachelier_price"
    call = is_call(owner, kind)
    terms, dtype = broadcast_terms(owner, forward=forward, strike=strike, t=t, volatility=volatility)
    forward, strike, t, volatility = terms
    is_valid = require_finite(owner, forward=forward, strike=strike)
    is_valid = is_valid & require_not_negative(owner, t=t, volatility=volatility)
    low, high = _ordered(forward, strike)
    distance, deviation = high - low, volatility * safe_root(t)
    is_near = distance < FARTHEST * deviation
    z, ratio = _bachelier_parts(distance.where(is_near, 0.0), deviation.where(is_near, 1.0))
    time_value = _times_density(ratio, z).where(is_near, _vanishing_time_value(distance, deviation))
    return nan_unless(is_valid, intrinsic_value(forward, strike, call) + time_value).to(dtype)


def implied_volatility(
    price: Any, forward: Any, strike: Any, t: Any, kind: str = "call", *, model: str = "black"
) -> Tensor:
    """The volatility at which ``black_price`` or ``bachelier_price`` gives ``price``.

    The arguments are numbers, arrays or tensors, and broadcast. Derivatives are those of the exact inverse,
    to the third order. A price at its intrinsic value gives 0. Deep in the money a price has few digits of
    time value, so pass the option that is out of the money if you have it.

    Args:
        price: The undiscounted price.
        forward: The mean of the underlying at expiry.
        strike: The strike.
        t: The time to expiry, above 0.
        kind: ``"call"`` or ``"put"``.
        model: ``"black"`` or ``"bachelier"``.

    Returns:
        A tensor with the dtype and device of the tensors among the arguments, or else float64 on the CPU.

    Raises:
        ValueError: No volatility gives some price. The message names its entry. Where values cannot be read,
            as under ``torch.compile`` and ``vmap``, that entry is NaN.

    Example:
        >>> from torch_tensor0 import finance
        >>> finance.implied_volatility([7.9656, 1e-100], 100, [100, 200], 1.0)
        tensor([0.2000, 0.0327], dtype=torch.float64)
    """
    owner = "implied_volatility"
    call = is_call(owner, kind)
    if model not in ("black", "bachelier"):
        raise ValueError(f"{owner}: model must be 'black' or 'bachelier', got {model!r}.")
    rounding = max([_rounding_of(value) for value in (price, forward, strike)])
    terms, dtype = broadcast_terms(owner, price=price, forward=forward, strike=strike, t=t)
    price, forward, strike, t = terms
    is_valid = require_finite(owner, price=price, forward=forward, strike=strike, t=t)
    is_valid = is_valid & require(owner, t > 0, "t must be above 0", t=t)
    low, high = _ordered(forward, strike)
    if model == "black":
        rule = "Black's forward and strike must be above 0 (model='bachelier' takes any)"
        is_valid = is_valid & require(owner, low > 0, rule, forward=forward, strike=strike)

    shown = {"price": price, "forward": forward, "strike": strike}
    intrinsic = intrinsic_value(forward, strike, call)
    slack = (rounding * (forward.abs() + strike.abs())).minimum(intrinsic)
    rule = f"the undiscounted price of a {kind} must be at least its intrinsic value"
    is_valid = is_valid & require(owner, price >= intrinsic - slack, rule, **shown)
    time_value = price - intrinsic
    if model == "black":
        headroom = (forward if call else strike) - price
        rule = f"the price of a {kind} must be below the {'forward' if call else 'strike'}"
        is_valid = is_valid & require(owner, headroom > 0, rule, **shown)

    is_solved = is_valid & (time_value > 0)
    time_value, low, high = [x.where(is_solved, 1.0) for x in (time_value, low, high)]
    if model == "black":
        deviation = _black_deviation(time_value, headroom.where(is_solved, 1.0), low, high)
    else:
        deviation = _bachelier_deviation(time_value, high - low)
    return nan_unless(is_valid, deviation.where(is_solved, 0.0) / t.sqrt()).to(dtype)


def safe_root(x: Tensor) -> Tensor:
    """The square root, with a slope of 0 at 0."""
    is_positive = x > 0
    return x.where(is_positive, 1.0).sqrt().where(is_positive, 0.0)


def black_time_value(forward: Tensor, strike: Tensor, deviation: Tensor) -> Tensor:
    """What Black's price adds to ``intrinsic_value``, for float64 tensors that have been checked."""
    low, high = _ordered(forward, strike)
    is_positive = low > 0
    distance = _log_ratio(high.where(is_positive, 1.0), low.where(is_positive, 1.0))
    is_near = distance < deviation * (FARTHEST + deviation / 2)
    near_distance, near_deviation = distance.where(is_near, 0.0), deviation.where(is_near, 1.0)
    is_high = (near_deviation > 1) & (near_deviation.square() > 2 * near_distance)
    z, ratio = _black_parts(near_distance, near_deviation, is_high)
    part = _times_density(low * ratio, z)
    time_value = (low - part).where(is_high, part)
    time_value = time_value.where(is_near, low * _vanishing_time_value(distance, deviation))
    return time_value.where(is_positive, 0.0)


def _ordered(forward: Tensor, strike: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the higher. A tie takes the side of ``intrinsic_value``, so that their kinks cancel."""
    is_above = forward >= strike
    return strike.where(is_above, forward), forward.where(is_above, strike)


def _log_ratio(high: Tensor, low: Tensor) -> Tensor:
    return ((high - low) / low).log1p()


def _rounding_of(value: Any) -> float:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return torch.finfo(value.dtype if is_float else torch.float64).eps


def _mills_ratio(z: Tensor) -> Tensor:
    ratio: Tensor = torch.special.erfcx(z * math.sqrt(0.5)) * (ROOT_TWO_PI / 2)
    return ratio


def _mills_decline(z: Tensor) -> Tensor:
    """Minus the slope of the Mills ratio."""
    return 1 - z * _mills_ratio(z)


def _times_density(factor: Tensor, z: Tensor) -> Tensor:
    """``factor * phi(z)``, even where ``phi(z)`` alone would underflow."""
    root = (z.square() / -4).exp()
    return factor / ROOT_TWO_PI * root * root


def _vanishing_time_value(distance: Tensor, deviation: Tensor) -> Tensor:
    """Zero, with the slopes that the time value has at the money as the deviation falls to 0."""
    return (deviation / ROOT_TWO_PI - distance / 2).where(distance == 0, 0.0)


def _black_parts(distance: Tensor, deviation: Tensor, is_high: Tensor) -> tuple[Tensor, Tensor]:
    """``z`` and ``ratio``, where ``phi(z) ratio`` is the time value as a share of its upper bound.

    Where ``is_high`` it is the rest of that bound, which is then the smaller of the two.
    """
    centre, half = distance / deviation, deviation / 2
    z = centre - half
    near, far = _mills_ratio((-z).where(is_high, z)), _mills_ratio(centre + half)
    is_narrow = deviation < NARROW
    half = half.where(is_narrow, 0.0)
    integral = half * sum(
        [
            weight * (_mills_decline(centre - node * half) + _mills_decline(centre + node * half))
            for node, weight in GAUSS_LEGENDRE
        ]
    )
    return z, (near + far).where(is_high, integral.where(is_narrow, near - far))


def _bachelier_parts(distance: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """``z`` and ``ratio``, where ``phi(z) ratio`` is the time value."""
    z = distance / deviation
    return z, deviation * _mills_decline(z)


def _newton_step(z: Tensor, ratio: Tensor, log_target: Tensor) -> Tensor:
    """The step in the deviation that takes ``log(phi(z) ratio)``, of slope ``1 / ratio``, to the target."""
    return (log_target + z.square() / 2 - (ratio / ROOT_TWO_PI).log()) * ratio


def _solve(step: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Newton's method. The logarithm of a time value is concave, so steps from a bound never overshoot."""
    deviation = start.detach()
    for _ in range(SEARCH_STEPS):
        deviation = (deviation + step(deviation)).detach()
    # At the root, one step has the first derivatives of the inverse function, and two have three orders.
    for _ in range(2):
        deviation = deviation + step(deviation)
    return deviation


def _least_normal_deviation(log_time_value: Tensor, distance: Tensor) -> Tensor:
    """A bound on Bachelier's deviation, as the time value is below s phi(0), and x phi(a) if a > 0.6."""
    squared = 2 * ((distance / ROOT_TWO_PI).log() - log_time_value)
    return (log_time_value.exp() * ROOT_TWO_PI).maximum(distance / squared.clamp(min=0.36).sqrt())


def _bachelier_deviation(time_value: Tensor, distance: Tensor) -> Tensor:
    log_target = time_value.log()
    start = _least_normal_deviation(log_target, distance)
    return _solve(lambda deviation: _newton_step(*_bachelier_parts(distance, deviation), log_target), start)


def _black_deviation(time_value: Tensor, headroom: Tensor, low: Tensor, high: Tensor) -> Tensor:
    distance, is_high = _log_ratio(high, low), headroom <= time_value
    log_target = headroom.where(is_high, time_value).log() - low.log()
    # The share is below Phi(-z), and its rest is below 2 Phi(z). Each bounds z, and so the deviation.
    share = log_target.exp()
    z = torch.special.ndtri(share / 2).where(is_high, -torch.special.ndtri(share))
    z = z.where(z.isfinite(), (-2 * log_target).sqrt())
    root = (z.square() + 2 * distance).sqrt()
    bound = (2 * distance / (root + z)).where(z > 0, root - z)
    start = bound.where(is_high, bound.maximum(_least_normal_deviation(log_target - distance / 2, distance)))

    def step(deviation: Tensor) -> Tensor:
        change = _newton_step(*_black_parts(distance, deviation, is_high), log_target)
        return (-change).where(is_high, change)

    return _solve(step, start)
