"""The Krylov solvers' engines for ``jax.Array``.

Concrete arrays are solved by loops in Python, which need no compiling for each new function. Under a trace
the same loops are XLA's, and the host's decisions are callbacks. Arrays keep one shape throughout, so the
rows of a basis that are not yet in use are zero.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_tensor0.jax import _krylov_derivatives
from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._backend import JAX
from torch_tensor0.jax._krylov_host import call_now, call_staged
from torch_tensor0.tensor._krylov._engine import Arrays, Engine, Inverter, Operator, Problem, State

_product = partial(jnp.matmul, precision="highest")


class _Basis(NamedTuple):
    rows: Array
    table: Array


@partial(jax.jit, static_argnums=0)
def _new_basis(steps: int, start: Array) -> _Basis:
    return _Basis(jnp.pad(start[None], ((0, steps), (0, 0))), jnp.zeros((steps, steps + 1), start.dtype))


def _removed(rows: Array, vector: Array) -> tuple[Array, Array]:
    """One run of classical Gram-Schmidt: the overlaps, and the remainder."""
    overlaps = _product(rows, vector.conj()).conj()
    return overlaps, vector - _product(overlaps, rows)


@partial(jax.jit, donate_argnums=0)
def _appended(basis: _Basis, last: Array, vector: Array, is_local: Array) -> _Basis:
    rows, table = basis

    def locally() -> tuple[Array, Array]:
        overlaps, remainder = _removed(lax.dynamic_slice_in_dim(rows, last - 1, 2), vector)
        return lax.dynamic_update_slice_in_dim(jnp.zeros_like(table[0]), overlaps, last - 1, 0), remainder

    first, remainder = lax.cond(is_local, locally, lambda: _removed(rows, vector))
    second, remainder = _removed(rows, remainder)
    norm = JAX.unscaled_norm(remainder, 2)
    unit = remainder / jnp.maximum(norm, float(jnp.finfo(norm.dtype).tiny) ** 0.5)
    coefficients = (first + second).at[last + 1].set(norm)
    return _Basis(rows.at[last + 1].set(unit), table.at[last].set(coefficients))


class _EagerEngine(Engine):
    backend = JAX

    def require_readable(self, caller: str, array: Array) -> None:
        """A callback reads any array."""

    def on_host(self, function: Callable[..., State], like: State, *arguments: Any) -> State:
        return call_now(function, like, arguments)

    def number(self, value: Any, like: Array) -> Array:
        return jnp.asarray(value, jnp.finfo(like.dtype).dtype)

    def from_host(self, values: Any, dtype: Any, like: Array) -> Array:
        return JAX.filled(1, 0.0, like).real.astype(dtype) + jnp.asarray(values).astype(dtype)

    def scalar(self, array: Array) -> Array:
        return array

    def random(self, seed: Any, like: Array) -> Array:
        return jax.random.normal(jax.random.key(seed), like.shape, like.real.dtype).astype(like.dtype)

    def new_basis(self, steps: int, start: Array) -> _Basis:
        return _new_basis(steps, start)

    def vector(self, basis: _Basis, index: Any) -> Array:
        return lax.dynamic_index_in_dim(basis.rows, index, keepdims=False)

    def appended(self, basis: _Basis, last: Any, vector: Array, is_local: Any) -> _Basis:
        return _appended(basis, last, vector, is_local)

    def table(self, basis: _Basis) -> Array:
        return basis.table

    def combined(self, weights: Any, basis: _Basis) -> Array:
        return _product(jnp.asarray(weights, basis.rows.dtype), basis.rows)

    def restarted(self, weights: Any, basis: _Basis) -> _Basis:
        return basis._replace(rows=self.combined(weights, basis))

    def solved(self, problem: Problem, apply: Operator, inputs: Arrays, image: Array) -> tuple[Arrays, Any]:
        if any(map(is_traced, (image, *inputs))):
            return _krylov_derivatives.solved(_engine_for, _STAGED, problem, apply, inputs)
        results, report = problem.solve(self, apply, inputs)
        return results, jax.tree.map(jnp.asarray, report)

    def inverse(self, invert: Inverter, apply: Operator, change: Array, may_go_unused: bool = False) -> Array:
        return lax.custom_linear_solve(
            apply,
            change,
            solve=lambda operator, side: invert(_STAGED, operator, side, may_go_unused),
            transpose_solve=lambda operator, side: invert(_STAGED, operator, side, False),
        )


class _StagedEngine(_EagerEngine):
    def loop(self, goes_on: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
        return lax.while_loop(goes_on, step, state)

    def count(self, start: Any, stop: Any, step: Callable[[Any, State], State], state: State) -> State:
        return lax.fori_loop(start, stop, step, state)

    def when(self, condition: Any, step: Callable[[State], State], state: State) -> State:
        return lax.cond(condition, step, lambda state: state, state)

    def repeat(self, times: Any, most: int, step: Callable[[State], State], state: State) -> State:
        return _krylov_derivatives.repeated(times, most, step, state)

    def on_host(self, function: Callable[..., State], like: State, *arguments: Any) -> State:
        return call_staged(function, like, arguments)


JAX_ENGINE, _STAGED = _EagerEngine(), _StagedEngine()


def _engine_for(*arrays: Array) -> Engine:
    """The engine for a problem of these arrays. Inside ``jit``, even a new constant is traced."""
    return _STAGED if any(map(is_traced, (*arrays, jnp.zeros(()) + 0))) else JAX_ENGINE
