"""The coefficients of a time series, one for each lag."""

from collections.abc import Sequence

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.modelling._draft import Draft

MAX_LAG = 4096


def set_lags(draft: Draft, *names: str) -> None:
    """Make each of these parameters a vector of coefficients, of any length."""
    for name in names:
        draft.set_shape((draft.length_of(name, most=MAX_LAG, fewest=0),), name)


def padded(coefficients: Sequence[Expr], length: int) -> list[Expr | None]:
    return [*coefficients, *[None] * (length - len(coefficients))]


def weighted(*terms: tuple[Expr | None, Expr]) -> Expr:
    """The sum of the terms that have a coefficient."""
    return sum((weight * value for weight, value in terms if weight is not None), lift(0.0))
