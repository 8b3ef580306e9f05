"""The waits of a Hawkes process."""

import math

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._family import Family


def excited_wait(family: Family, excess: Expr, beta: Expr) -> Expr:
    """The wait until the first event of an intensity that decays from ``excess``, which may never come."""
    share = beta * family.exponential() / excess
    return (share < 1).where((-share).log1p() * (-1 / beta), math.inf)


def hawkes_step(family: Family, mu: Expr, alpha: Expr, beta: Expr, excess: Expr) -> list[Expr]:
    """The next wait, and the intensity above ``mu`` just after it (Dassios and Zhao 2013)."""
    wait = (family.exponential() * (1 / mu)).min(excited_wait(family, excess, beta))
    return [wait, excess * (-beta * wait).exp() + alpha]
