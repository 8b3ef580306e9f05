"""What one call of a user's function did. A record holds no tensor, and equal calls give equal records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

# In place of an operator's name: the tensor is an argument, is captured, or holds numbers that are known.
ARGUMENT, CAPTURED, LITERAL = "an argument", "a captured tensor", "a literal"
# The two inputs of a program that hold what a function captures. Only the first needs a gradient.
GROUPS = ("trained", "fixed")
# Asking whether a value is a tensor is slow when it is none.
_NEVER_TENSORS = {int, float, slice}


class Untraceable(ValueError):
    """A function does something that a program cannot hold. The message says what."""


class Detaches(Untraceable):
    """A function steers autograd, which its value alone does not show."""


class ReducesOneValue(Untraceable):
    """A function sums, or otherwise combines, the entries of a value that has no components."""


class CombinesPaths(Untraceable):
    """A function of many paths is shown to compute with several of them at once."""


@dataclass(unsafe_hash=True, slots=True)  # Never changed. A frozen one takes five times as long to make.
class Place:
    """A tensor, as where its entries lie in a numbered storage of ``length`` real numbers."""

    storage: int
    length: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool


class Call(NamedTuple):
    """One operator, with a ``Place`` for each tensor and a tuple for each list."""

    name: str
    operator: Any
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    result: Place  # The first, if it has several.


class Record(NamedTuple):
    calls: tuple[Call, ...]
    results: tuple[Place | complex, ...]  # The entries of the function's value, one part after another.


def mapped(kind: Any, function: Callable[[Any], Any], value: Any) -> Any:
    """``value`` with ``function`` applied to each instance of ``kind`` in it, and with tuples for lists."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple, torch.Size):
        return tuple([mapped(kind, function, item) for item in value])
    return value


def leaves(value: Any) -> list[Any]:
    """What nested lists and tuples hold, in order."""
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, (list, tuple)) else [value]


def tensors_among(value: Any) -> list[torch.Tensor]:
    """The tensors that nested lists and tuples hold, in order."""
    found = []
    for item in value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(item, (list, tuple)):
            found += tensors_among(item)
        elif type(item) not in _NEVER_TENSORS and isinstance(item, torch.Tensor):
            found.append(item)
    return found
