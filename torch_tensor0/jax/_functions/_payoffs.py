"""A payoff or a control in ``jax.numpy``, staged on one path for torch's ``expectation`` to call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.tracing._recording import Recording
from torch_tensor0.jax._functions._by_path import MANY_PATHS, dependence_on_the_chunk
from torch_tensor0.jax._functions._graph import Graph, Step, evaluate
from torch_tensor0.jax._functions._staging import Unsupported, graph_of
from torch_tensor0.ops._calls import innermost_mode


@dataclass(frozen=True)
class StagedPayoff:
    """A function of the paths that gives a list of arrays, without the values of what else it reads.

    The graph takes one path, with an axis of length 1 in the place of the paths, and then those values.
    """

    graph: Graph
    axis: int  # That of the paths.
    values: int  # How many it takes.
    entries: int  # How many its results have for one path of one member.

    def __call__(self, values: Sequence[Tensor], paths: Any) -> list[Tensor]:
        # Torch's tracer follows no transform, so it gets one function, and sees the operators inside. The
        # estimator for payoffs that stay in PyTorch has to see each call.
        by_path = _as_one_function if isinstance(innermost_mode(), Recording) else _by_path
        return by_path(self, *jax.tree.leaves(paths), *values)


def _by_path(payoff: StagedPayoff, *tensors: Tensor) -> list[Tensor]:
    axis, count = payoff.axis, len(tensors) - payoff.values

    def on_one_path(*parts: Tensor) -> list[Tensor]:
        results = evaluate(payoff.graph, [*[part.unsqueeze(axis) for part in parts], *tensors[count:]])
        return [result.squeeze(axis) for result in results]

    return torch.vmap(on_one_path, axis, axis)(*tensors[:count])


_as_one_function = torch.overrides.wrap_torch_function(lambda payoff, *tensors: tensors)(_by_path)


def staged_payoff(
    function: Callable[..., list[jax.Array]], path: Any, axis: int, dtype: Any, arguments: Sequence[jax.Array]
) -> tuple[StagedPayoff, list[Any]]:
    """``function(paths, *arguments)`` in its staged form, and the values that this takes.

    ``path`` has the shapes of one path. The values are the ``arguments``, the arrays that the function
    captures, and its numbers.

    Raises:
        Unsupported: If the function has to stay in JAX. The message says why.
    """

    def jaxpr_for(count: int) -> Any:
        def resized(like: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*like.shape[:axis], count, *like.shape[axis + 1 :]), like.dtype)

        try:
            # JAX finds a trace by the identity of its function, and this one is new each time.
            closed = jax.make_jaxpr(lambda *args: function(*args))(jax.tree.map(resized, path), *arguments)
        except Exception as error:  # Any library may raise its own kind when it gets a tracer.
            summary = str(error).strip().partition("\n")[0]
            raise Unsupported(f"cannot be traced ({type(error).__name__}: {summary})") from None
        leading = (*jax.tree.leaves(path)[0].shape[:axis], count)
        if any(aval.shape[: axis + 1] != leading for aval in closed.out_avals):
            raise Unsupported("does not give one result for each path")
        return closed

    many, one = jaxpr_for(MANY_PATHS), jaxpr_for(1)
    if reason := dependence_on_the_chunk(many, one):
        raise Unsupported(reason)
    for aval in one.out_avals:
        if jnp.issubdtype(aval.dtype, jnp.inexact) and jnp.finfo(aval.dtype).dtype != dtype:
            raise Unsupported(f"gives {aval.dtype}, and the process computes in {dtype}")
    graph, captured = graph_of(one, "f")
    if any(step.rule == "custom" for step in graph.steps):
        raise Unsupported("calls a function with a custom_jvp or a custom_vjp")
    floats = [x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float) for x in captured]
    graph, numbers = _with_numbers_as_inputs(
        _with_rules_for_payoffs(graph), len(one.in_avals) + len(captured)
    )
    values = [*arguments, *floats, *[array.astype(dtype) for array in numbers]]
    entries = sum(math.prod(aval.shape[axis:]) for aval in one.out_avals)
    return StagedPayoff(graph, axis, len(values), entries), values


def _with_rules_for_payoffs(graph: Graph) -> Graph:
    def rule_of(step: Step) -> str:
        if step.rule == "take" and graph.steps[step.operands[1]].rule != "constant":
            return "take_by_path"  # Under vmap the usual rule indexes the paths too.
        return step.rule

    return Graph(tuple(step._replace(rule=rule_of(step)) for step in graph.steps), graph.results)


def _with_numbers_as_inputs(graph: Graph, first_place: int) -> tuple[Graph, list[np.ndarray]]:
    """``graph`` with further inputs in place of its real constants, so that a new strike leaves it as it is.

    The first of them is a vector of all the single numbers.
    """
    singles: list[float] = []
    arrays: list[np.ndarray] = []
    steps = [Step("input", "f", (), (("place", first_place),))]
    for step in graph.steps:
        params = dict(step.params)
        if (step.rule, step.kind) != ("constant", "f"):
            steps.append(step._replace(operands=tuple(number + 1 for number in step.operands)))
            continue
        array = np.frombuffer(params["content"], params["dtype"]).reshape(params["shape"])
        if array.ndim:
            arrays.append(array)
            steps.append(Step("input", "f", (), (("place", first_place + len(arrays)),)))
        else:
            steps.append(Step("part", "f", (0,), (("axis", 0), ("number", len(singles)))))
            singles.append(array.item())
    results = tuple(number + 1 for number in graph.results)
    return Graph(tuple(steps), results), [np.array(singles or [0.0]), *arrays]
