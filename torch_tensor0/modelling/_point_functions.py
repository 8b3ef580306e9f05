"""Calls the function of a statistic on grid points: on expressions, or else as PyTorch on one path."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, TypeAlias

import torch

from torch_tensor0.engine.ir._arrays import Entries, join
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._complex import ComplexArray
from torch_tensor0.engine.tracing._formula import UNSUITED, Formula, instructions_of
from torch_tensor0.engine.tracing._lowering import lowered
from torch_tensor0.engine.tracing._record import Untraceable
from torch_tensor0.engine.tracing._recording import Recording
from torch_tensor0.engine.tracing._tracer import refusing_tensors
from torch_tensor0.ops._modes import outside_traces

# The results, the parameters and the time at a grid point, by name.
Point: TypeAlias = Mapping[str, Expr | Entries]


class _Rows(Sequence[Any]):
    """A vector of expressions. Unlike a tuple it has no operators, which would repeat or join it."""

    def __init__(self, entries: Sequence[Expr]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        return _Rows(self._entries[index]) if isinstance(index, slice) else self._entries[index]

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("A vector of expressions cannot be compared as a whole.")


def value_at(name: str, function: Callable[..., Any], *arguments: Expr | Point) -> Expr:
    """What ``function``, of the statistic ``name``, gives. It is an array if it has several values."""
    try:
        with refusing_tensors():
            value = function(*_converted(arguments, lambda x: _Rows(x) if isinstance(x, Entries) else x))
        return join(value) if isinstance(value, _Rows) else lift(value)
    except UNSUITED as error:
        on_expressions = error
    # A program serves both dtypes. The finer keeps all digits, but a product needs that of its other factor.
    for dtype in (torch.float64, torch.float32):
        try:
            return _recorded(name, function, arguments, dtype)
        except UNSUITED as error:
            on_tensors = error
    raise ValueError(
        f"The statistic {name} cannot be traced.\nOn tensors: {on_tensors}\nOn expressions: {on_expressions}"
    ) from on_tensors


def _converted(arguments: Sequence[Expr | Point], convert: Callable[[Expr | Entries], Any]) -> list[Any]:
    return [
        convert(argument)
        if isinstance(argument, Expr)
        else SimpleNamespace(**{name: convert(value) for name, value in argument.items()})
        for argument in arguments
    ]


def _recorded(
    name: str, function: Callable[..., Any], arguments: Sequence[Expr | Point], dtype: torch.dtype
) -> Expr:
    with outside_traces():
        recording = Recording(torch.ones((), dtype=dtype, device="cpu"))
    given: list[Expr] = []

    def stand_in(value: Expr | Entries) -> torch.Tensor:
        first = sum(earlier.size for earlier in given)
        given.append(value.array if isinstance(value, Entries) else value)
        return recording.argument(first, (len(value),) if isinstance(value, Entries) else ())

    tensors = _converted(arguments, stand_in)
    _, record = recording.run(lambda: function(*tensors))
    if recording.captures:
        raise Untraceable(
            "It uses a tensor that it captured. Make that a parameter of the process, or make it from "
            "numbers inside the function."
        )
    parts = []
    for result in lowered(record):
        if isinstance(result, ComplexArray):
            raise Untraceable("It gives a complex value.")
        parts.append(result.flat())
    first, *others = given
    return join(Formula(name, instructions_of(parts)).at(first, others))
