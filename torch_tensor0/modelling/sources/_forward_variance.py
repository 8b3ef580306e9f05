"""The forward variance curve of Bergomi's models, which takes the place of their ``v0``."""

from collections.abc import Mapping
from typing import Any

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.modelling._curve_reading import POINTS
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling.sources._curves import curve_argument


def forward_variance_argument(*, default: None) -> Any:
    """The argument ``xi0``."""
    return curve_argument(
        "The forward variance: the mean of v, in place of v0 ** 2.", POINTS, default=default
    )


def require_one_level(draft: Draft) -> None:
    """Refuse both ``xi0`` and ``v0``, and leave out the default of ``v0`` if there is ``xi0``."""
    if draft.given["xi0"] is None:
        return
    v0 = draft.parameters.pop("v0")
    if not (isinstance(v0, int | float) and v0 == 1):
        raise ValueError(f"{draft.owner}: v starts at xi0(0), so v0={v0!r} conflicts with xi0. Drop one.")


def forward_volatilities(inputs: Mapping[str, Any]) -> tuple[Expr, Expr]:
    """The root of the forward variance at time 0, and at the point that the step reaches."""
    if "xi0" in inputs:
        return inputs["xi0_start"][0].sqrt(), inputs["xi0"].sqrt()
    return inputs["v0"], inputs["v0"]
