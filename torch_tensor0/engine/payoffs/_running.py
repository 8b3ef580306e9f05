"""Reductions and scans along time, as states that take in one term at each of their dates."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.payoffs._states import State, States, position_among
from torch_tensor0.engine.tracing._elementwise import ELEMENTWISE

# A longer sum carries its rounding error (Kahan 1965), as the steps of a long grid do.
_MOST_PLAIN_TERMS = 2048


class Fold(NamedTuple):
    """A way to combine terms, in which any grouping serves."""

    combine: Callable[[Expr, Expr], Expr]  # It takes the earlier terms first.
    neutral: float

    def running(self, states: States, dates: np.ndarray, term: Expr) -> State:
        total = states.new(term.size, self.neutral)
        if self.combine is not operator.add or len(dates) <= _MOST_PLAIN_TERMS:
            return states.noted(total, dates, self.combine(total, term))
        excess = states.new(term.size)
        # A rounding error has no derivative. The sums of slopes are compensated with the whole program.
        amount = node("sub", term, node("detach", excess))
        grown = node("add", total, amount)
        states.noted(
            excess, dates, node("where", node("detach", abs(grown)) < math.inf, (grown - total) - amount, 0.0)
        )
        return states.noted(total, dates, grown)


_SUM, _PRODUCT = Fold(operator.add, 0.0), Fold(operator.mul, 1.0)
_LARGEST, _SMALLEST = Fold(Expr.max, -math.inf), Fold(Expr.min, math.inf)
_LOG_SUM_EXP = Fold(ELEMENTWISE["logaddexp"], -math.inf)
FOLDS = {
    "sum": _SUM,
    "prod": _PRODUCT,
    "amax": _LARGEST,
    "max": _LARGEST,
    "amin": _SMALLEST,
    "min": _SMALLEST,
    "logsumexp": _LOG_SUM_EXP,
    # Their terms are 0 or 1.
    "any": Fold(Expr.__or__, 0.0),
    "all": Fold(Expr.__and__, 1.0),
}
SCANS = {
    "cumsum": _SUM,
    "cumprod": _PRODUCT,
    "cummax": Fold(lambda earlier, later: later.max(earlier), -math.inf),
    "cummin": Fold(lambda earlier, later: later.min(earlier), math.inf),
    "logcumsumexp": _LOG_SUM_EXP,
}


def _variance(states: States, dates: np.ndarray, term: Expr, correction: Any = None) -> State:
    """Welford's recurrence, on the distances from the first term, so that nothing large is subtracted."""
    first = states.kept(dates[:1], term).after
    mean, squares = states.new(term.size), states.new(term.size)
    gap = (term - first) - mean
    step = gap * (1 / (position_among(dates).max(0) + 1))
    states.noted(mean, dates, mean + step)
    freedom = max(len(dates) - (1 if correction is None else correction), 0)
    return State(*[total / freedom for total in states.noted(squares, dates, squares + gap * (gap - step))])


def _at_extreme(sign: int, states: States, dates: np.ndarray, term: Expr, value: Expr | None = None) -> State:
    """The ``value``, or else the position, at the first largest term, or for a ``sign`` of -1 the smallest.

    NaN beats all.
    """
    best, chosen, position = states.new(term.size), states.new(term.size), position_among(dates)
    is_better = (position == 0) | (~(term <= best if sign > 0 else term >= best) & (best == best))
    states.noted(best, dates, node("where", is_better, term, best))
    return states.noted(chosen, dates, node("where", is_better, position if value is None else value, chosen))


# The reductions that take exactly one term at each date, in the order of their axis.
IN_ORDER: dict[str, Callable[..., State]] = {
    "var": _variance,
    "argmax": partial(_at_extreme, 1),
    "argmin": partial(_at_extreme, -1),
}
