"""The one table of what a user's function may call: each of torch's operators, as a rule on real arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._arrays import Array, entrywise
from torch_tensor0.engine.tracing._elementwise import ELEMENTWISE, finite, truncated
from torch_tensor0.engine.tracing._indexing import MOVING, SEARCHES, moved
from torch_tensor0.engine.tracing._ordering import FIRST_RESULTS
from torch_tensor0.engine.tracing._record import Call, Place, ReducesOneValue, Untraceable
from torch_tensor0.engine.tracing._reductions import ALONG_AXES, PRODUCTS

# Operators that copy an argument, with its position.
COPYING = {"clone": 0, "_to_copy": 0, "copy": 1, "fill": 1}
# Operators that give or take complex values, and have no rule on real ones.
_COMPLEX_ONLY = ("complex", "polar", "angle", "vdot", "conj_physical", "_conj_physical")
_OF_TRUTH_VALUES: dict[str, Callable[..., Expr]] = {
    "bitwise_and": Expr.__and__,
    "bitwise_or": Expr.__or__,
    "bitwise_xor": Expr.__ne__,
    "bitwise_not": Expr.__invert__,
    "add": lambda a, b, alpha=True: a | b if alpha else a,
}
_OF_ARRAYS = ALONG_AXES | PRODUCTS | SEARCHES
# The operators that treat each entry of their operands on its own.
ENTRYWISE = {*COPYING, *_OF_TRUTH_VALUES, *ELEMENTWISE, "nan_to_num"} - set(ALONG_AXES)
_NAMES = {*ENTRYWISE, *MOVING, *_OF_ARRAYS, *FIRST_RESULTS, *_COMPLEX_ONLY}


def has_rule(name: str) -> bool:
    return name in _NAMES


def is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def real_result(call: Call, args: Sequence[Any]) -> Array:
    """The entries of the result of ``call``, in order. ``args`` has an array for each tensor."""
    name, keywords = call.name, dict(call.keywords)
    if name in COPYING:
        return _converted(args[COPYING[name]], call.args[COPYING[name]], call.result.dtype)
    if name in MOVING:
        return moved(call, args)
    if name in _OF_TRUTH_VALUES and call.result.dtype == torch.bool:
        return entrywise(_OF_TRUTH_VALUES[name], *args, **keywords)
    if name in ALONG_AXES and not args[0].shape:
        raise ReducesOneValue(f"It takes the {name} of one value.")
    if name in _OF_ARRAYS:
        return _OF_ARRAYS[name](*args, **keywords)
    if name == "nan_to_num":
        dtype = call.result.dtype
        return (
            entrywise(partial(finite, torch.finfo(dtype).max), *args) if dtype.is_floating_point else args[0]
        )
    if name in ELEMENTWISE:
        return entrywise(ELEMENTWISE[name], *args, **keywords)
    raise Untraceable(f"It calls {name} for a result of {call.result.dtype}, which no kernel has.")


def _converted(value: Any, given: Any, dtype: torch.dtype) -> Array:
    array = value if isinstance(value, Array) else Array.of(value)
    old = given.dtype if isinstance(given, Place) else torch.float64
    if dtype == torch.bool and old != torch.bool:
        return entrywise(Expr.__ne__, array, 0)
    return entrywise(truncated, array) if is_whole(dtype) and old.is_floating_point else array
