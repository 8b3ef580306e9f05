"""JAX's side of the derivatives that the formulas on blocks state for themselves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from torch_tensor0.jax._primitives import bind


def correcting_gradient(correction: Callable[..., Any], *arrays: Array) -> tuple[Array, Array]:
    """``Backend.correcting_gradient``. It is a primitive since only those may choose their transpose."""
    turn, mixing = bind(_correcting_p, *jnp.broadcast_arrays(*arrays), correction=correction)
    return turn, mixing


def _turn_and_mixing(*arrays: Any, correction: Any) -> list[Any]:
    return list(arrays[1:3])


def _jvp(primals: Any, tangents: Any, *, correction: Any) -> tuple[Any, Any]:
    return correcting_gradient(correction, *primals), tangents[1:3]


def _transpose(cotangents: Any, *arrays: Any, correction: Any) -> list[Array | None]:
    of_turn, of_mixing = map(ad.instantiate_zeros, cotangents)
    return [*correction(of_turn, of_mixing, *arrays[3:]), of_mixing, *[None] * len(arrays[3:])]


def _batched(arrays: Sequence[Array], dims: Sequence[int | None], *, correction: Any) -> tuple[Any, Any]:
    fronted = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims, strict=True)]
    return correcting_gradient(correction, *fronted), (0, 0)


_correcting_p = Primitive("tensor0_correcting_gradient")
_correcting_p.multiple_results = True
_correcting_p.def_impl(_turn_and_mixing)
_correcting_p.def_abstract_eval(_turn_and_mixing)
mlir.register_lowering(_correcting_p, mlir.lower_fun(_turn_and_mixing, multiple_results=True))
ad.primitive_jvps[_correcting_p] = _jvp
ad.primitive_transposes[_correcting_p] = _transpose
batching.primitive_batchers[_correcting_p] = _batched


def sylvester(matrix: Array, right_side: Array, over_sums: Array) -> Array:
    """``Backend.sylvester``."""

    def solve(_: Any, side: Array) -> Array:
        return side * over_sums

    return jax.lax.custom_linear_solve(lambda x: matrix @ x + x @ matrix, right_side, solve, solve)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(tangents: Callable[..., Any], matrix: Array, constant: Array, *solutions: Array) -> Any:
    """``Backend.implicit``."""
    return solutions


@implicit.defjvp
def _implicit_jvp(tangents: Callable[..., Any], primals: Any, changes: Any) -> tuple[Any, Any]:
    solutions = implicit(tangents, *primals)
    with jax.default_matmul_precision("highest"):
        return solutions, tangents(changes[0], primals[1], *solutions)
