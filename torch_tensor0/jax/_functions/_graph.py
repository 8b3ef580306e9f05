"""A function of JAX arrays as a list of steps, which compares by value and runs on torch tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.jax._functions._rules import RULES


class Step(NamedTuple):
    """One value. Besides the names in ``RULES``, a rule is "input", "constant", "custom" or "result"."""

    rule: str
    kind: str  # "b", "i", "f" or "c", as in NumPy. The width follows the process.
    operands: tuple[int, ...] = ()  # The numbers of earlier steps.
    params: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Graph:
    """The steps of a function, whose inputs are its arguments and then the arrays that it captured."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.results))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<{len(self.steps)} steps>"


def kind_of(tensor: Tensor) -> str:
    if tensor.is_floating_point() or tensor.is_complex():
        return "c" if tensor.is_complex() else "f"
    return "b" if tensor.dtype == torch.bool else "i"


def as_kind(tensor: Tensor, kind: str, real: torch.dtype) -> Tensor:
    """``tensor`` in the dtype of that ``kind``, where real numbers have the dtype ``real``."""
    tensor = tensor.real if tensor.is_complex() and kind in "fi" else tensor
    return tensor.to(_dtype(kind, real))


def _dtype(kind: str, real: torch.dtype) -> torch.dtype:
    return {"b": torch.bool, "i": torch.int64, "f": real, "c": real.to_complex()}[kind]


def constant_step(tensor: Tensor) -> Step:
    """The step that gives the values of ``tensor``. As bytes, a NaN equals itself."""
    array = tensor.contiguous().numpy()
    params = ("content", array.tobytes()), ("dtype", array.dtype), ("shape", array.shape)
    return Step("constant", kind_of(tensor), (), params)


def _constant(kind: str, like: Tensor, *, content: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> Tensor:
    numbers = np.frombuffer(content, dtype).reshape(shape)
    if numbers.size == 1:  # This needs no copy to the device.
        return torch.full(shape, numbers.item(), dtype=_dtype(kind, like.dtype), device=like.device)
    return torch.tensor(numbers, dtype=_dtype(kind, like.dtype), device=like.device)


def evaluate(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The results of ``graph``, on the device of the first input and in its precision."""
    precise = next((tensor for tensor in inputs if kind_of(tensor) in "fc"), None)
    real = torch.float64 if precise is None else precise.dtype.to_real()
    like = torch.empty(0, dtype=real, device=inputs[0].device)
    values: list[Any] = []
    for rule, kind, numbers, pairs in graph.steps:
        operands, params = [values[number] for number in numbers], dict(pairs)
        if rule == "custom":
            values.append(params["function"](*operands))
            continue
        if rule == "input":
            value = inputs[params["place"]].to(like.device)
        elif rule == "constant":
            value = _constant(kind, like, **params)
        elif rule == "result":
            value = operands[0][params["place"]]
        else:
            value = RULES[rule](*operands, **params)
        values.append(as_kind(value, kind, real))
    return [values[number] for number in graph.results]
