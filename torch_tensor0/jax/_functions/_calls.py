"""The calls in a jaxpr, and which of them are functions of JAX that a kernel has in a better form.

A function that is not recognised keeps its meaning, and is only slower or refused. A name is never
enough: ``grad``, ``vmap`` and a user's ``custom_jvp`` all make other functions that bear it.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.scipy import special

from torch_tensor0.jax._functions._indexing import search

CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# The formulas of these have a kink at 0 or at a tie, where only their rules give JAX's slope.
_ELEMENTWISE = {"relu": 1, "relu6": 1, "logaddexp": 2}  # With the number of their operands.
# The custom rules of these give the derivative of their formulas.
_PLAIN = ("logit", "log_ndtr", "log1mexp", "_softmax", "_logsumexp_impl", "_det_2x2", "_det_3x3")
# These stop the gradient of a shift which cancels anyway.
_SHIFTING = ("softmax", "_softmax", "_softmax_deprecated", "log_softmax", "logsumexp", "_logsumexp_impl")
# These are smooth wherever they are finite. Their comparisons only choose among formulas.
_SMOOTH = (
    *_SHIFTING,
    *("ndtr", "log_ndtr", "ndtri", "log1mexp", "logaddexp", "logaddexp2", "xlogy", "xlog1py", "entr"),
    *("hypot", "sinc", "i0", "i1", "isnan", "isinf", "_isposneginf", "nan_to_num"),
    *("det", "slogdet", "solve", "inv", "expm"),
)
# JAX writes these with comparisons whose branches meet.
BENT: dict[str, Any] = {
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "hard_tanh": jax.nn.hard_tanh,
    "soft_sign": jax.nn.soft_sign,
    "fmax": jnp.fmax,
    "fmin": jnp.fmin,
}
# It writes these with several comparisons and stairs for one jump.
_STEPPED: dict[str, Any] = {"remainder": jnp.remainder, "floor_divide": jnp.floor_divide}
# It writes these with operations on the bits of a float.
_BY_BITS: dict[str, Any] = {"ndtr": special.ndtr, "log_ndtr": special.log_ndtr}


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


def carry_range(scan: Any) -> tuple[int, int]:
    """Where the carry begins and ends among the operands of the equation ``scan``."""
    # JAX's releases count the operands in different ways, but only a scanned value loses an axis.
    body = opened(body_of(scan))
    last = _with_equal_ranks(scan.invars, body.invars)
    return last - _with_equal_ranks(scan.outvars, body.outvars), last


def _with_equal_ranks(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of the variables ``outer`` have as many axes as their counterparts in ``inner``."""
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def elementwise_rule(call: Any) -> str | None:
    """The rule for a call of one of ``_ELEMENTWISE`` on real arrays whose axes match; else None."""
    name = name_of(call)
    if _ELEMENTWISE.get(name) != len(call.invars) or not _has_rule_of_jax(call):
        return None
    moves_axes = not {"transpose", "broadcast_in_dim"}.isdisjoint(_primitives_in(call))
    is_real = all(np.issubdtype(atom.aval.dtype, np.floating) for atom in call.invars)
    return name if is_real and not moves_axes else None


def rule_as_a_whole(call: Any) -> str | None:
    """The rule for a call of ``BENT``, ``_STEPPED`` or ``_BY_BITS`` on real arrays, as JAX wrote it, or None.

    Its derivative bears the same name, and there the comparisons are jumps.
    """
    name, avals = name_of(call), [atom.aval for atom in call.invars]
    function = BENT.get(name) or _STEPPED.get(name) or _BY_BITS.get(name)
    if function is None or not _is_written_in_jax(call):
        return None
    if [aval.dtype.kind for aval in avals] not in (["f"], ["f", "f"], ["f", "i"]):
        return None
    try:
        original = jax.make_jaxpr(lambda *args: function(*args))(*avals).eqns[-1]
    except (TypeError, ValueError):  # A transformation has given it other arguments.
        return None
    is_same = original.primitive is call.primitive and str(body_of(original)) == str(body_of(call))
    return name if is_same else None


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
    return any(name in _SHIFTING for name in _makers_of(equation))


def stops_what_cancels(equation: Any) -> bool:
    """Whether this ``stop_gradient`` holds a shift or a scale that drops out of its function's result."""
    return is_in_a_shift(equation) or "_interp" in _makers_of(equation)


def is_smooth_by_design(equation: Any) -> bool:
    """Whether ``equation`` is a call of one of ``_SMOOTH`` or a part of it, whatever transformed that."""
    is_call = equation.primitive.name in (*CALLS, *CUSTOM_CALLS)
    if is_call and name_of(equation) in _SMOOTH and _is_written_in_jax(equation):
        return True
    return any(name in _SMOOTH for name in _makers_of(equation))


def _makers_of(equation: Any) -> list[str]:
    """The functions of JAX that made ``equation``. A trace is cached, so those that began it do not count."""

    def is_maker(frame: Any) -> bool:
        return frame.file_name.startswith(_JAX_FOLDER) and not frame.function_name.startswith(
            "trace_to_jaxpr"
        )

    frames = getattr(equation.source_info.traceback, "frames", ())
    return [frame.function_name for frame in takewhile(is_maker, frames)]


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
