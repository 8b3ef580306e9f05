"""The coefficients of a time series, one for each lag."""

from torch_tensor0.engine.ir._arrays import Entries, filled, join
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.modelling._draft import Draft

MAX_LAG = 4096


def set_lags(draft: Draft, *names: str) -> None:
    """Make each of these parameters a vector of coefficients, of any length."""
    for name in names:
        draft.set_shape((draft.length_of(name, most=MAX_LAG, fewest=0),), name)


def padded(coefficients: Entries, length: int) -> Expr:
    """The array of ``coefficients``, of which there may be none, followed by zeros up to ``length``."""
    given = [coefficients.array] if coefficients else []
    missing = length - len(coefficients)
    return join([*given, filled(0.0, missing)] if missing else given)
