"""A user's own recursion, declared as ours are."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import torch

from torch_tensor0.engine.ir._expr import Expr, lift, operands_first
from torch_tensor0.engine.ir._loop import DRAWING
from torch_tensor0.engine.tracing._coefficient import refusing_tensors
from torch_tensor0.engine.tracing._domain import positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling._variation import check_name, named_parameters
from torch_tensor0.processes._process import Common, Process
from torch_tensor0.processes._result_class import result_class


class Recursion(Process):
    """The model that ``declare(family, t, **params)`` describes, on ``n`` points over ``[0, t]``.

    ``declare`` gets a :class:`Family` and an :class:`Expr` for the horizon and for each parameter. It makes
    states, draws and steps, and returns what to store at each point: one value, or a dict of them by name. A
    list is a result with rows. It runs in the kernels, like the models that come with the library.
    """

    _domain = positive("t")

    def __init__(
        self,
        declare: Callable[..., Any],
        n: int,
        t: Value | None = 1.0,
        *,
        params: Mapping[str, Any] | None = None,
        **common: Unpack[Common],
    ) -> None:
        if not callable(declare):
            raise TypeError(
                f"Recursion: declare must be a function of (family, t, **params), got {declare!r}."
            )
        # Next time it may capture other numbers, so it must not find the program that it had before.
        fresh = declare if torch.compiler.is_compiling() else partial(declare)
        super().__init__(
            n, named_parameters(type(self), params) | {"t": default(t, 1.0)}, {"declare": fresh}, **common
        )
        self._fields = tuple([name for name, _ in self._outline(self._variant)[0]])

    @staticmethod
    def _declare(family: Family, declare: Callable[..., Any], *, t: Expr, **params: Expr) -> Outputs:
        with refusing_tensors():
            results = declare(family, t, **params)
        named = results if isinstance(results, Mapping) else {"x": results}
        for name, value in named.items():
            check_name("a result", name, ())
            rows = map(lift, value if isinstance(value, Sequence) else [value])
            if any(part.op in DRAWING for part in operands_first(rows)):
                raise ValueError(
                    f"the result {name} holds a draw, which belongs to a step. Use family.holding."
                )
        return named

    def _pack(self, outputs: list[torch.Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else result_class(self._fields[: len(outputs)])(*outputs)
