"""The backend of ``jax.Array`` for symmetric tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_tensor0.jax import _block_rules
from torch_tensor0.jax._arguments import as_jax_array, as_jax_device, as_jax_dtype, is_traced
from torch_tensor0.jax._block_refusals import refusing_derivative
from torch_tensor0.jax._factorisations import factors_of_block, with_derivative
from torch_tensor0.jax._matmul_rules import block_matmul
from torch_tensor0.jax._network_rules import contract
from torch_tensor0.jax._primitives import bind, matched
from torch_tensor0.jax._stride_rules import accumulate_p, copy_p
from torch_tensor0.stride._network import Network
from torch_tensor0.tensor._backends._backend import (
    Backend,
    Factorisation,
    Refusal,
    Shapes,
    is_one,
    kept_by_block,
)
from torch_tensor0.tensor._planning._plans import Plan

_DTYPES = (jnp.float32, jnp.float64, jnp.complex64, jnp.complex128)
# JAX's exponential squares once too seldom, so we bring each norm down to this, where it needs no squaring.
_PADE_NORM = 3.0
_MOST_SQUARINGS = 48  # A norm that needs more gives NaN.


@partial(jax.jit, static_argnums=1)
def _unscaled_norm(array: Array, p: float) -> Array:
    return abs(array).max(-1, initial=0) if p == np.inf else JAX.root_of_powers(array, p)


@partial(jax.jit, static_argnums=1)
def _vector_norm(array: Array, p: float) -> Array:
    return Backend.vector_norm(JAX, array, p)


@jax.jit
@partial(jnp.vectorize, signature="(n,n)->(n,n)")
def _exponential(matrix: Array) -> Array:
    norm = abs(jax.lax.stop_gradient(matrix)).sum(0).max()
    _, exponent = jnp.frexp(norm / _PADE_NORM)
    squarings = jnp.maximum(exponent, 0)
    shrunk = matrix * jnp.ldexp(jnp.ones_like(norm), -squarings)

    def square(step: Array, power: Array) -> Array:
        return jax.lax.cond(
            step < squarings, lambda x: jnp.matmul(x, x, precision="highest"), lambda x: x, power
        )

    power = jax.lax.fori_loop(0, _MOST_SQUARINGS, square, jax.scipy.linalg.expm(shrunk, max_squarings=1))
    return jnp.where(squarings <= _MOST_SQUARINGS, power, jnp.nan)


class _Jax(Backend):
    name, xp = "JAX", jnp

    def is_array(self, value: Any) -> bool:
        return isinstance(value, Array)

    def is_complex(self, array: Array) -> bool:
        return jnp.iscomplexobj(array)

    def as_array(self, values: Any, dtype: Any = None, device: Any = None) -> Array:
        array = as_jax_array("storage", values)
        if dtype is not None:
            wanted = as_jax_dtype(dtype)
        else:
            wanted = array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else jnp.result_type(float)
        self.check_conversion(array, wanted, wanted in _DTYPES, jnp.issubdtype(wanted, jnp.complexfloating))
        if array.dtype != wanted or jax.typeof(array).weak_type:
            array = array.astype(wanted)
        return array if device is None else jax.device_put(array, as_jax_device(device))

    def converted(self, array: Array, *args: Any, **kwargs: Any) -> Array:
        for value in args:
            is_device = isinstance(value, (jax.Device, jax.sharding.Sharding)) or str(value).startswith(
                ("cpu", "cuda", "gpu")
            )
            kwargs["device" if is_device else "dtype"] = value
        return self.as_array(array, **kwargs)

    def is_readable(self, array: Array) -> bool:
        return not is_traced(self.detach(array))

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array, np.float64)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def conj(self, array: Array) -> Array:
        return array.conj()

    def filled(self, size: int, value: float, like: Array) -> Array:
        is_placed = not is_traced(like) and like.committed and len(like.devices()) == 1
        return jnp.full(size, value, like.dtype, device=next(iter(like.devices())) if is_placed else None)

    def normal(self, key: Any, size: int, dtype: Any, device: Any) -> Array:
        key = jax.random.key(key) if isinstance(key, (int, np.integer)) else key
        return self.as_array(jax.random.normal(key, (size,), self.as_array(0.0, dtype).dtype), device=device)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]:
        return jax.lax.split(array, lengths, array.ndim - 1)

    def move(self, plan: Plan | None, array: Array) -> Array:
        if plan is None:
            return array
        if plan.is_complex:
            array = array.astype(jnp.promote_types(array.dtype, jnp.complex64))
        dtype = array.dtype if plan.is_complex else jnp.finfo(array.dtype).dtype
        factors = () if plan.coefficients is None else (plan.coefficients.astype(dtype),)
        return bind(copy_p if plan.is_copy else accumulate_p, array, *factors, layout=plan.layout)

    def multiply(self, products: str, left: Array, right: Array) -> Array:
        left, right = matched("@", left, right)
        return block_matmul(left, right, products)

    def contract(self, network: Network, operands: list[Any]) -> Array:
        return contract(self, network, operands)

    def inner(self, left: Array, right: Array, weighting: Plan | None = None) -> Array:
        return (self.move(weighting, left).conj() * right).sum(-1)

    def combination(self, left: Array, alpha: Any, right: Array, beta: Any) -> Array:
        first = left if is_one(alpha) else left * alpha
        if type(beta) is int and beta == -1:
            return first - right
        return first + (right if is_one(beta) else right * beta)

    def divide(self, array: Array, divisor: Any) -> Array:
        # JAX, unlike torch, squares the divisor even here.
        is_inexact = self.is_array(divisor) and jnp.issubdtype(divisor.dtype, jnp.inexact)
        return self.quotient(array, divisor) if is_inexact else array / divisor

    def unit(self, largest: Array, p: float) -> Array:
        # It is a quotient, which XLA would merge with the division by it, and so leave range after all.
        return jax.lax.optimization_barrier(super().unit(largest, p))

    def unscaled_norm(self, array: Array, p: float) -> Array:
        return _unscaled_norm(array, p)

    def norm_if_in_range(self, array: Array, p: float, weighting: Plan | None = None) -> None:
        return None

    def in_full_precision(
        self, function: Callable[..., tuple[Array, ...]], *arrays: Array
    ) -> Sequence[Array]:
        with jax.default_matmul_precision("highest"):
            return function(*arrays)

    def vector_norm(self, array: Array, p: float) -> Array:
        return _vector_norm(array, p)

    def factors(self, method: str, array: Array, shapes: Shapes) -> tuple[Array, ...]:
        blocks = [factors_of_block(self, method, matrix) for matrix in self.unpacked(array, shapes)]
        return self.packed_factors(blocks, array)

    def solve(self, matrix: Array, right_side: Array) -> Array:
        return jnp.linalg.solve(matrix, right_side)

    def divide_by_upper(self, matrix: Array, upper: Array) -> Array:
        return jax.lax.linalg.triangular_solve(upper, matrix)

    def matrix_exp(self, matrix: Array) -> Array:
        return _exponential(matrix)

    def repeat(self, step: Callable[[Any], Any], state: Any, times: int) -> Any:
        return jax.lax.fori_loop(0, times, lambda _, state: step(state), state)

    def detach(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def may_differentiate(self, array: Array) -> bool:
        return is_traced(array)

    def refusing_derivative(self, matrix: Array, is_refused: Array, refusal: Refusal) -> Array:
        return refusing_derivative(matrix, is_refused, refusal)

    def correcting_gradient(
        self, correction: Callable[..., Any], coupling: Array, turn: Array, mixing: Array, *pairs: Array
    ) -> tuple[Array, Array]:
        return _block_rules.correcting_gradient(correction, coupling, turn, mixing, *pairs)

    def sylvester(self, matrix: Array, right_side: Array, over_sums: Array) -> Array:
        return _block_rules.sylvester(matrix, right_side, over_sums)

    def implicit(
        self, tangents: Callable[..., tuple[Array, ...]], matrix: Array, constant: Array, *solutions: Array
    ) -> tuple[Array, ...]:
        return _block_rules.implicit(tangents, matrix, constant, *solutions)

    # A factor has the same leaves whether it is traced or not, as the carry of a loop must.
    def wants_mixing(self, array: Array) -> bool:
        return True

    def may_omit_mixing(self, values: Array) -> bool:
        return False

    def factorise(
        self, rule: Factorisation, array: Array, shapes: Shapes, *known: Array
    ) -> tuple[Array, ...]:
        matrices = self.unpacked(array, shapes)
        kept = kept_by_block(self, known[0] if known else None, shapes)
        found = zip(*rule.by_block(self, known[1:], shapes), strict=True)
        blocks = [with_derivative(self, rule)(*each) for each in zip(matrices, kept, *found, strict=True)]
        return self.packed_factors(blocks, array)

    def value_and_grad(
        self, function: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool, allow_int: bool
    ) -> Callable[..., Any]:
        return jax.value_and_grad(function, argnums, has_aux, holomorphic, allow_int)

    def steepest_ascent(self, gradient: Array) -> Array:
        return gradient.conj()

    def map_containers(self, function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
        return jax.tree.map(
            lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf,
            tree,
            is_leaf=lambda x: isinstance(x, kind),
        )


JAX = _Jax()
