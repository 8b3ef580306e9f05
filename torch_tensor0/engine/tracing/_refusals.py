"""Refuses the calls of an operator that mean another thing to torch than to its rule.

A program holds every value as a real number, so it neither wraps integers round nor converts them unasked.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._indexing import MOVING
from torch_tensor0.engine.tracing._record import Untraceable
from torch_tensor0.engine.tracing._reductions import ALONG_AXES
from torch_tensor0.engine.tracing._rules import COPYING, ENTRYWISE, is_whole

# Ordinary arithmetic leaves the range of these.
_NARROW = (torch.int8, torch.int16, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Each entry that these give is 0, 1 or an entry of an operand.
_CHOOSING = {
    *COPYING,
    *MOVING,
    *_COMPARISONS,
    *("where", "masked_fill", "maximum", "minimum", "clamp", "clamp_min", "clamp_max"),
    *("max", "min", "amax", "amin", "aminmax", "cummax", "cummin", "any", "all"),
    *("sort", "topk", "kthvalue", "median"),
}
_FILLING = ("masked_fill", "constant_pad_nd")


def refuse_other_meaning(
    name: str, args: Sequence[Any], keywords: Mapping[str, Any], dtype: torch.dtype
) -> None:
    """Refuse a call, whose result has ``dtype``, if the rule for ``name`` would give other values."""
    if name in ("any", "all") and args[1:] and args[1] in ([], ()):
        raise Untraceable(f"It calls {name} along no axis. Compare the tensor with 0 instead.")
    _refuse_hidden_conversion(name, args, keywords, dtype)
    _refuse_wrapping(name, args, torch.result_type(*args) if name in _COMPARISONS else dtype)


def _refuse_hidden_conversion(
    name: str, args: Sequence[Any], keywords: Mapping[str, Any], dtype: torch.dtype
) -> None:
    """Refuse a call in which torch turns numbers into integers or booleans."""
    asked = keywords.get("dtype") if name in ALONG_AXES else None
    if asked == torch.bool or (asked is not None and is_whole(asked) and not is_whole(args[0].dtype)):
        raise Untraceable(f"It calls {name} with dtype={asked}. Convert the tensor first.")
    filler = args[2] if name in _FILLING and len(args) > 2 else None
    if isinstance(filler, (int, float)) and is_whole(dtype) and not _fits(filler, dtype):
        raise Untraceable(f"It puts {filler} into a tensor of {dtype}, by {name}.")
    if "out" in keywords and dtype != torch.bool:
        given = {arg.dtype for arg in args if isinstance(arg, Tensor)}
        if given and given <= {torch.bool, *_NARROW} - {dtype}:
            raise Untraceable(f"It calls {name} with an out of {dtype}. Convert the operands first.")


def _refuse_wrapping(name: str, args: Sequence[Any], dtype: torch.dtype) -> None:
    """Refuse a call that computes in a narrow ``dtype``, unless it only chooses among values that fit."""
    if dtype not in _NARROW:
        return
    operands = [arg for arg in args if arg is not None] if name in ENTRYWISE else []
    if name not in _CHOOSING or not all(_fits(operand, dtype) for operand in operands):
        raise Untraceable(f"It calls {name} in {dtype}, which may wrap round. Use torch.int64 or a float.")


def _fits(value: Tensor | float, dtype: torch.dtype) -> bool:
    """Whether a ``dtype`` of integers or booleans is sure to hold ``value``."""
    if isinstance(value, Tensor):
        return value.dtype in (torch.bool, dtype)
    if dtype == torch.bool:
        return value in (0, 1)
    limits = torch.iinfo(dtype)
    return limits.min <= value <= limits.max and value == int(value)
