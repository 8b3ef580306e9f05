"""A zero whose derivatives raise an error, so that a price is given where its derivative cannot be.

Only a derivative knows which arrays move, so a judge is asked then. The error waits until the derivative is
computed or transposed: that of a payoff which nothing uses is never refused.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._primitives import bind, is_zero, retyped, total
from torch_tensor0.jax._torch_function import Places


class Verdict(NamedTuple):
    """Why a derivative is refused."""

    message: str
    movers: Places = ()  # The arrays in which it is refused. By default, all that move.
    zeros: Places = ()  # If there are any, it is refused only where one of these arrays has a 0.
    # The result may not be wanted, so forward mode gives NaN in place of an error.
    is_incidental: bool = False


# It takes the places of the arrays that move, and gives None if they may.
Judge = Callable[[Places], Verdict | None]


def refusal(arrays: Sequence[jax.Array], order: int, judge: Judge) -> jax.Array:
    """A zero whose derivative of this ``order`` in ``arrays`` is refused, if ``judge`` says so."""
    return bind(_zero_p, *arrays, order=order, judge=judge)


def _zero(*_: Any, **__: Any) -> jax.Array:
    return jnp.zeros((), jnp.float32)


def _scalar(first: Any, *_: Any, **__: Any) -> Any:
    return retyped(first, (), dtype=jnp.dtype(jnp.float32), weak_type=False)


def _zero_jvp(arrays: Any, tangents: Any, *, order: int, judge: Judge) -> tuple[jax.Array, Any]:
    zero = refusal(arrays, order, judge)
    moving = tuple(place for place, tangent in enumerate(tangents) if not is_zero(tangent))
    verdict = judge(moving)
    if verdict is None:
        return zero, ad.Zero(jax.typeof(zero))
    changes = [tangents[place].sum().real.astype(zero.dtype) for place in verdict.movers or moving]
    if order > 1:
        return zero, refusal(arrays, order - 1, judge) * total(changes)
    if verdict.zeros:
        is_due = jnp.stack([jnp.any(arrays[place] == 0) for place in verdict.zeros]).any()
        if not is_traced(is_due) and is_due:
            _refuse(message=verdict.message)
        return zero, jnp.where(is_due, jnp.nan, zero) * total(changes)  # Compiled code cannot raise an error.
    return zero, bind(
        _lost_p if verdict.is_incidental else _refused_p, total(changes), message=verdict.message
    )


def _refuse(*_: Any, message: str) -> NoReturn:
    raise NotImplementedError(message)


def _refused_transpose(cotangent: Any, _: Any, *, message: str) -> list[None]:
    return [None] if is_zero(cotangent) else _refuse(message=message)


def _scalar_primitive(name: str, implementation: Callable[..., Any]) -> Primitive:
    primitive = Primitive(f"tensor0_{name}")
    primitive.def_impl(implementation)
    primitive.def_abstract_eval(_scalar)
    mlir.register_lowering(primitive, mlir.lower_fun(implementation, multiple_results=False))
    batching.primitive_batchers[primitive] = lambda args, _, **params: (
        bind(primitive, *args, **params),
        None,
    )
    return primitive


_zero_p = _scalar_primitive("zero", _zero)
ad.primitive_jvps[_zero_p] = _zero_jvp
_refused_p = _scalar_primitive("refused", _refuse)
ad.deflinear2(_refused_p, _refused_transpose)
_lost_p = _scalar_primitive("lost", lambda *_, **__: jnp.full((), jnp.nan, jnp.float32))
ad.deflinear2(_lost_p, _refused_transpose)
