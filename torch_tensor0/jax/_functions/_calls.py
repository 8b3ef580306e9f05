"""The calls in a jaxpr, and which of them are functions of JAX that a kernel has in a better form.

A function that is not recognised keeps its meaning, and is only slower or refused. A name is never
enough: ``grad``, ``vmap`` and a user's ``custom_jvp`` all make other functions that bear it.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch_tensor0.jax._functions._indexing import search

CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# The formulas of these have a kink at 0 or at a tie, where only their rules give JAX's slope.
_ELEMENTWISE = {"relu": 1, "relu6": 1, "logaddexp": 2}  # With the number of their operands.
# The custom rules of these give the derivative of their formulas.
_PLAIN = ("logit", "log_ndtr", "log1mexp", "_softmax", "_det_2x2", "_det_3x3")
# These stop the gradient of a shift which cancels anyway.
_SHIFTING = ("softmax", "_softmax", "_softmax_deprecated", "log_softmax", "logsumexp")


def bound(equation: Any, arrays: Sequence[Any]) -> list[jax.Array]:
    """The results of ``equation`` for these operands, computed or traced by JAX."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def opened(jaxpr: Any) -> Any:
    """``jaxpr`` without the constants that it may be closed over."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def body_of(call: Any) -> Any:
    """The jaxpr of the function that the equation ``call`` calls."""
    return call.params["jaxpr" if "jaxpr" in call.params else "call_jaxpr"]


def name_of(call: Any) -> str:
    """The name of the function that the equation ``call`` calls."""
    return opened(body_of(call)).debug_info.func_name


def elementwise_rule(call: Any) -> str | None:
    """The rule for a call of one of ``_ELEMENTWISE`` on real arrays whose axes match; else None."""
    name = name_of(call)
    if _ELEMENTWISE.get(name) != len(call.invars) or not _has_rule_of_jax(call):
        return None
    moves_axes = not {"transpose", "broadcast_in_dim"}.isdisjoint(_primitives_in(call))
    is_real = all(np.issubdtype(atom.aval.dtype, np.floating) for atom in call.invars)
    return name if is_real and not moves_axes else None


def has_plain_derivative(call: Any) -> bool:
    """Whether the derivative of ``call`` is that of its body."""
    return call.primitive.name in CALLS or (name_of(call) in _PLAIN and _has_rule_of_jax(call))


def search_side(call: Any) -> str | None:
    """The ``side`` for which the rule ``search`` is this call of ``jnp.searchsorted``; else None.

    Only a trial tells the side, and where ``vmap`` has put its axes.
    """
    if (name_of(call), len(call.invars), len(call.outvars)) != ("searchsorted", 2, 1):
        return None
    rows, sought, result = (atom.aval for atom in (*call.invars, *call.outvars))
    is_batched = rows.ndim == 2 and rows.shape[:1] == result.shape[:1]
    fits = sought.shape == result.shape or (is_batched and sought.shape == result.shape[1:])
    if not (_is_written_in_jax(call) and (rows.ndim == 1 or is_batched) and fits and rows.size):
        return None
    random, length = np.random.default_rng(0), rows.shape[-1]
    table = np.arange(length) + random.integers(length, size=(*rows.shape[:-1], 1))
    values = random.integers(2 * length, size=sought.shape)
    values.flat[:1] = length - 1  # Every row has it, so the sides differ.
    with jax.ensure_compile_time_eval():
        found = np.asarray(bound(call, [table.astype(rows.dtype), values.astype(sought.dtype)])[0])
    for side in ("left", "right"):
        expected = search(torch.from_numpy(table), torch.from_numpy(values), side=side, shape=result.shape)
        if np.array_equal(found, expected.numpy()):
            return side
    return None


def is_in_a_shift(equation: Any) -> bool:
    """Whether ``softmax`` or one of its kin made ``equation``."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return any(
        frame.function_name in _SHIFTING and frame.file_name.startswith(_JAX_FOLDER) for frame in frames
    )


def _is_written_in_jax(call: Any) -> bool:
    return (opened(body_of(call)).debug_info.func_filename or "").startswith(_JAX_FOLDER)


def _has_rule_of_jax(call: Any) -> bool:
    """Whether ``call`` has JAX's own ``custom_jvp``, and not a user's, which would have that one inside."""
    is_custom = call.primitive.name == "custom_jvp_call"
    return is_custom and _is_written_in_jax(call) and "custom_jvp_call" not in _primitives_in(call)


def _primitives_in(call: Any) -> Iterator[str]:
    for equation in opened(body_of(call)).eqns:
        yield equation.primitive.name
        if equation.primitive.name in CALLS:
            yield from _primitives_in(equation)
