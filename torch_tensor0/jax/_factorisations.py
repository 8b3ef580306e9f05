"""Factorisations of one block by XLA. Each is compiled by its own shape, which outlives a change of bond."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from torch_tensor0.jax._block_refusals import refusing_tangent
from torch_tensor0.tensor._backends._backend import Backend, Factorisation
from torch_tensor0.tensor._backends._couplings import BLURRED
from torch_tensor0.tensor._backends._eigenvectors import EIG_METHODS, Solver, eig_of_block
from torch_tensor0.tensor._backends._matrices import flattened


def _if_any(flags: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    # Under vmap a cond would always take both branches, and a loop does not.
    first = otherwise, flags.any()
    return jax.lax.while_loop(lambda state: state[1], lambda _: (compute(), jnp.array(False)), first)[0]


def _sturdy_svd(matrix: Array, values_only: bool) -> Any:
    """An SVD that, where JAX's default gives NaN, tries again by the slower and surer QR iteration."""

    def attempt(algorithm: Any) -> Any:
        return jax.lax.linalg.svd(
            matrix, full_matrices=False, compute_uv=not values_only, algorithm=algorithm
        )

    first = attempt(None)
    has_failed = jnp.isnan(first if values_only else first[1])
    return _if_any(has_failed, lambda: attempt(jax.lax.linalg.SvdAlgorithm.QR), first)


_SOLVER = Solver(jnp.linalg.eig, jnp.linalg.eigvals, partial(jnp.take_along_axis, axis=-1), _if_any)


@partial(jax.jit, static_argnums=(0, 1))
def factors_of_block(backend: Backend, method: str, matrix: Array) -> tuple[Array, ...]:
    """The factors that ``Backend.factors`` describes, of one matrix and not packed."""
    if method in EIG_METHODS:
        return eig_of_block(backend, _SOLVER, method, matrix)
    read = jnp.tril(matrix) if method.startswith("eigh") else matrix
    # The solvers of a GPU do not scale a matrix whose squares are out of range.
    unit = backend.unit(backend.largest(backend.largest(read)), 4)[..., None]
    scaled = matrix / unit[..., None]
    if method == "svd":
        u, values, vh = _sturdy_svd(scaled, values_only=False)
        return u, values * unit, vh
    if method == "svd_values":
        return (_sturdy_svd(scaled, values_only=True) * unit,)
    if method == "qr":
        q, r = jnp.linalg.qr(scaled)
        # Householder's diagonal is already real, so only signs are mended.
        is_negative = jnp.linalg.diagonal(r).real < 0
        r = r * unit[..., None]
        return jnp.where(is_negative[..., None, :], -q, q), jnp.where(is_negative[..., None], -r, r)
    values, vectors = jnp.linalg.eigh(scaled, symmetrize_input=False)
    return (values * unit, vectors) if method == "eigh" else (values * unit,)


@cache
def with_derivative(backend: Backend, rule: Factorisation) -> Callable[..., tuple[Array, ...]]:
    """``Backend.factorise`` as a function of one matrix and what is known of it, none of them packed.

    The refusals stay outside the compiled parts, so that they can read values wherever the caller can.
    """
    compiled_tangents = jax.jit(partial(backend.in_full_precision, partial(rule.tangents, backend)))
    compiled_is_blurred = rule.is_blurred and jax.jit(partial(rule.is_blurred, backend))

    @jax.jit
    def compiled_factors(matrix: Array, *found: Array) -> tuple[Array, ...]:
        array, shapes = flattened(matrix)
        packed = [backend.packed([factor], array) for factor in found]
        return rule.by_block(backend, rule.factors(backend, array, shapes, *packed), shapes)[0]

    @jax.custom_jvp
    def factors(matrix: Array, kept: Array | None, *found: Array) -> tuple[Array, ...]:
        return compiled_factors(matrix, *found)

    @factors.defjvp
    def factors_jvp(primals: Any, changes: Any) -> Any:
        results, kept = factors(*primals), backend.detach(primals[1])
        found = results[: rule.count]
        tangents = list(compiled_tangents(changes[0], *rule.guarded(backend, kept, *found)))
        if compiled_is_blurred is not None:
            is_blurred = compiled_is_blurred(kept, *backend.detach(found))
            for place in rule.vectors:
                tangents[place] = refusing_tangent(tangents[place], is_blurred, BLURRED)
        return results, tuple(tangents)

    return factors
