"""A user's own recursion, declared as ours are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import torch

from torch_tensor0.engine.ir._expr import Expr, lift, operands_first
from torch_tensor0.engine.ir._loop import DRAWING
from torch_tensor0.engine.tracing._family import Family, Outputs, with_marks
from torch_tensor0.engine.tracing._tracer import refusing_tensors
from torch_tensor0.modelling._arguments import argument, grid_points, horizon
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._variant_reading import check_name, params_argument
from torch_tensor0.processes._process import Process


class Recursion(Process):
    """A model that you declare step by step. It runs in the kernels, like those that come with the library.

    ``declare`` gets a :class:`Family` and an :class:`Expr` for the horizon and for each parameter. It makes
    states, draws and steps, and returns what to store at each point: one value, or a dict of them by name.

    Returns:
        ``sample_par(m)`` gives a tensor of shape ``(m, n)``, or a named tuple of them for a dict of several.
        A list of k values has the shape ``(m, k, n)``.

    Example:
        >>> from torch_tensor0.processes import Recursion
        >>> def walk(family, t, sigma):
        ...     return family.running_sum(sigma * family.step_size(t).sqrt() * family.normal())
        >>> Recursion(walk, n=101, params={"sigma": 0.2}, seed=1).sample_par(1000).shape
        torch.Size([1000, 101])
    """

    declare: Callable[..., Any] = argument("The function of (family, t, **params) that describes the model.")
    n: int = grid_points()
    t: Value | None = horizon()
    _: KW_ONLY
    params: Mapping[str, Any] | None = params_argument("The parameters that declare takes, by name.")

    @staticmethod
    def _prepare(draft: Draft) -> None:
        declare = draft.given["declare"]
        if not callable(declare):
            raise TypeError(
                f"{draft.owner}: declare must be a function of (family, t, **params), got {declare!r}."
            )
        # Next time it may capture other numbers, so it must not find the program that it had before.
        draft.options["declare"] = declare if torch.compiler.is_compiling() else partial(declare)
        draft.is_traced_now = True

    @staticmethod
    def _declare(family: Family, declare: Callable[..., Any], /, *, t: Expr, **params: Expr) -> Outputs:
        with refusing_tensors():
            results = declare(family, t, **params)
        named = results if isinstance(results, Mapping) else {"x": results}
        rows = {name: [*map(lift, x if isinstance(x, Sequence) else [x])] for name, x in named.items()}
        for name, own in rows.items():
            check_name("a result", name, ())
            if any(part.op in DRAWING for part in operands_first(own)):
                raise ValueError(
                    f"the result {name} holds a draw, which belongs to a step. Use family.holding."
                )
        found = iter(with_marks(family, [row for own in rows.values() for row in own], [t]))
        return {
            name: [next(found) for _ in own] if isinstance(named[name], Sequence) else next(found)
            for name, own in rows.items()
        }
