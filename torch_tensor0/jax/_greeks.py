"""The Greeks of a payoff that stays in JAX, from the Jacobian of its replicates' means."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._estimates import Estimate, Replicates, even_shares, moments_of
from torch_tensor0.sampling._replicates import estimate_from_replicates


def greeks_in_jax(
    values_at: Callable[..., tuple[list[jax.Array], Any]],
    point: Sequence[jax.Array],
    averaging: Averaging,
    is_jacobian: bool,
    order: int,
) -> list[Estimate]:
    """The estimate of each payoff, and then those of their derivatives in each array of ``point`` in turn.

    At ``order`` 2, those in each pair of arrays follow. ``values_at(*point)`` gives the question's arrays
    for all the paths, and their log weights or None.
    """
    arrays, question, sampler, axis = averaging.arrays, averaging.question, averaging.sampler, averaging.axis
    units = averaging.m // (2 if sampler == "antithetic" else 1)
    counts = even_shares(units, min(REPLICATES, units), 1)
    replicates = None if sampler == "sobol" else Replicates(len(counts), 0)

    def means_at(*moved: jax.Array) -> tuple[list[jax.Array], Any]:
        values, log_weights = values_at(*moved)
        prices = averaging.estimates([averaging.run(values, log_weights, averaging.first_path)])
        means = []
        for each in values:
            mean = moments_of(
                arrays, sampler, axis, averaging.averageable(each), log_weights, replicates
            ).mean
            means.append(mean * jnp.asarray([units / len(counts) / count for count in counts], mean.dtype))
        payoffs = means[: question.payoff_count]
        results = payoffs if is_jacobian else [mean.sum(range(mean.ndim - 1)) for mean in payoffs]
        return results, (prices, means[question.payoff_count :])

    def slopes_at(*moved: jax.Array) -> tuple[list[jax.Array], Any]:
        blocks, others = _with_jacobians(means_at, moved)
        slopes = [block for column in zip(*blocks, strict=True) for block in column]
        return slopes, (slopes, others)

    if order == 1:
        _, (slopes, (prices, control_means)) = slopes_at(*point)
    else:
        blocks, (slopes, (prices, control_means)) = _with_jacobians(slopes_at, point)
        rows = [blocks[start : start + len(prices)] for start in range(0, len(blocks), len(prices))]
        slopes = slopes + [block for row in rows for column in zip(*row, strict=True) for block in column]
    controls = averaging.controls(control_means, counts, is_pooled=not is_jacobian)
    return [*prices, *[estimate_from_replicates(arrays, slope, counts, controls) for slope in slopes]]


def _with_jacobians(
    function: Callable[..., tuple[list[jax.Array], Any]], point: Sequence[jax.Array]
) -> tuple[list[list[jax.Array]], Any]:
    """The derivative of each array that ``function(*point)`` gives first, and what it gives second.

    The last axis of such an array stays last, after the axes of the argument. Rows or columns, whichever are
    fewer, are taken one at a time, so that each pass keeps to the batch budget.
    """
    if any(map(jnp.iscomplexobj, point)):
        raise TypeError("greeks: a payoff that stays in JAX takes only real arguments in wrt.")
    flat, unravel = ravel_pytree(list(point))
    shapes: list[tuple[int, ...]] = []

    def flattened(vector: jax.Array) -> tuple[jax.Array, Any]:
        results, others = function(*unravel(vector))
        if any(map(jnp.iscomplexobj, results)):
            raise TypeError("greeks: f must be real. Stack its two parts.")
        shapes[:] = [result.shape for result in results]
        return jnp.concatenate([result.ravel() for result in results]), others

    def unit(like: jax.Array, place: jax.Array) -> jax.Array:
        return jnp.zeros_like(like).at[place].set(1)

    def column(place: jax.Array) -> jax.Array:
        return jax.jvp(flattened, (flat,), (unit(flat, place),), has_aux=True)[1]

    values, pull_back, others = jax.vjp(flattened, flat, has_aux=True)
    matrix = None
    if flat.size < values.size:
        with suppress(TypeError):  # A custom_vjp has no forward mode.
            matrix = jax.lax.map(column, jnp.arange(flat.size)).T
    if matrix is None:
        matrix = jax.lax.map(lambda place: pull_back(unit(values, place))[0], jnp.arange(values.size))

    blocks = []
    for shape, rows in zip(
        shapes, jax.lax.split(matrix, [math.prod(shape) for shape in shapes], 0), strict=True
    ):
        parts = zip(point, jax.lax.split(rows, [x.size for x in point], 1), strict=True)
        blocks.append([jnp.moveaxis(part.reshape(*shape, *x.shape), len(shape) - 1, -1) for x, part in parts])
    return blocks, others
