"""Whether a jaxpr treats each path of a chunk by itself, so that its form for one path stands for all.

It is traced for a number of paths that no other axis is likely to have, so shapes show where the paths are.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from torch_tensor0.jax._functions._calls import opened

MANY_PATHS = 10_007
# These act along the axes that this parameter names, and keep their lengths.
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    "rev": "dimensions",
    "sort": "dimension",
}


def dependence_on_the_chunk(many: Any, one: Any) -> str | None:
    """How a function looks beyond a path, or None. These are its jaxprs for ``MANY_PATHS`` and for one."""
    if any(MANY_PATHS in np.shape(const) for const in many.consts):
        return "makes an array with an entry for each path"
    for equation in _equations_in(many):
        if not _keeps_paths_apart(equation):
            return f"applies {equation.primitive.name} along the axis of the paths"
    return None if _numbers_in(many) == _numbers_in(one) else "uses the number of paths"


def _equations_in(jaxpr: Any) -> Iterator[Any]:
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations_in(inner)


def _numbers_in(jaxpr: Any) -> set[str]:
    atoms = [atom for equation in _equations_in(jaxpr) for atom in equation.invars]
    numbers: list[Any] = [atom for atom in atoms if isinstance(atom, Literal) and not np.shape(atom.val)]
    return {repr(float(atom.val)) for atom in numbers if atom.aval.dtype.kind == "f"}


def _keeps_paths_apart(equation: Any) -> bool:
    name, params = equation.primitive.name, equation.params
    given, made = (
        [getattr(atom.aval, "shape", ()) for atom in atoms] for atoms in (equation.invars, equation.outvars)
    )
    if any(shape.count(MANY_PATHS) > 1 for shape in made):
        return False
    if name == "scan" and params["length"] == MANY_PATHS:
        return False
    if any(True for _ in jaxprs_in_params(params)) and not name.startswith(("scatter", "reduce")):
        return True  # The equations inside decide.
    if not any(MANY_PATHS in shape for shape in given):
        return name == "broadcast_in_dim" or not any(MANY_PATHS in shape for shape in made)
    if not all(MANY_PATHS in shape for shape in made):
        return False
    if MANY_PATHS not in given[0]:
        return True
    axis = given[0].index(MANY_PATHS)
    if name == "reshape":
        before = math.prod(made[0][: made[0].index(MANY_PATHS)])
        return params["dimensions"] is None and math.prod(given[0][:axis]) == before
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name == "gather":
        return axis not in params["dimension_numbers"].start_index_map
    if name.startswith("scatter"):
        return axis not in params["dimension_numbers"].scatter_dims_to_operand_dims
    if name == "conv_general_dilated":
        return bool(axis == params["dimension_numbers"].lhs_spec[0])
    return name not in _ALONG or axis not in np.atleast_1d(params[_ALONG[name]])
