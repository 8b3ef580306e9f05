"""Factorisations of one block by XLA. Each is compiled by its own shape, which outlives a change of bond."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from torch_tensor0.tensor._backends._backend import Backend, Factorisation
from torch_tensor0.tensor._backends._matrices import flattened


def _sturdy_svd(matrix: Array, values_only: bool) -> Any:
    """An SVD that, where JAX's default gives NaN, tries again by the slower and surer QR iteration."""

    def attempt(algorithm: Any) -> Any:
        return jax.lax.linalg.svd(
            matrix, full_matrices=False, compute_uv=not values_only, algorithm=algorithm
        )

    def has_failed(state: Any) -> Array:
        factors, is_retry = state
        return ~is_retry & jnp.isnan(factors if values_only else factors[1]).any()

    # Under vmap a cond would always take both branches, and a loop does not.
    first = attempt(None), jnp.array(False)
    return jax.lax.while_loop(
        has_failed, lambda _: (attempt(jax.lax.linalg.SvdAlgorithm.QR), jnp.array(True)), first
    )[0]


@partial(jax.jit, static_argnums=(0, 1))
def factors_of_block(backend: Backend, method: str, matrix: Array) -> tuple[Array, ...]:
    """The factors that ``Backend.factors`` describes, of one matrix and not packed."""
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
def with_derivative(backend: Backend, rule: Factorisation) -> Callable[[Array], tuple[Array, ...]]:
    """The factors of a matrix, with the derivative of ``rule``.

    The guard stays outside the two compiled parts, so that it can read values wherever the caller can.
    """
    compiled_tangents = jax.jit(partial(backend.in_full_precision, partial(rule.tangents, backend)))

    @jax.jit
    def compiled_factors(matrix: Array) -> tuple[Array, ...]:
        array, shapes = flattened(matrix)
        return rule.by_block(backend, rule.factors(backend, array, shapes), shapes)[0]

    @jax.custom_jvp
    def factors(matrix: Array) -> tuple[Array, ...]:
        return compiled_factors(matrix)

    @factors.defjvp
    def tangents(primals: Any, changes: Any) -> Any:
        found = factors(*primals)
        return found, compiled_tangents(*changes, *rule.guarded(backend, *found))

    return factors
