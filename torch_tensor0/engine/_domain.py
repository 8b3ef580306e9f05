"""Conditions on parameters. One predicate serves numbers, tensors and the kernel's own check."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Condition(NamedTuple):
    """``holds`` takes the values of ``names``, and may only use operators that ``Expr`` has too."""

    names: tuple[str, ...]
    requirement: str
    holds: Callable[..., Any]


def _each(requirement: str, holds: Callable[[Any], Any]) -> Callable[..., tuple[Condition, ...]]:
    return lambda *names: tuple(Condition((name,), requirement, holds) for name in names)


finite = _each("must be finite", lambda x: abs(x) < math.inf)
nonnegative = _each("must be finite and at least 0", lambda x: (x >= 0) & (x < math.inf))
positive = _each("must be finite and above 0", lambda x: (x > 0) & (x < math.inf))
correlation = _each("must be between -1 and 1", lambda x: abs(x) <= 1)
fraction = _each("must be above 0 and below 1", lambda x: (x > 0) & (x < 1))
below_half = _each("must be above 0 and below 1/2", lambda x: (x > 0) & (x < 0.5))
up_to_half = _each("must be above 0 and at most 1/2", lambda x: (x > 0) & (x <= 0.5))
