"""Calls of a NumPy function on small arrays, directly or as a step of XLA's."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _types_of(tree: Any) -> Any:
    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf))

    return jax.tree.map(type_of, tree)


def _plain(leaf: Any) -> Any:
    array = np.asarray(leaf)
    return array if array.ndim else array.item()


def _padded_results(function: Callable[..., Any], types: Any, arguments: Any) -> Any:
    def padded(leaf: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        array = np.zeros(like.shape, like.dtype)
        with np.errstate(over="ignore"):  # The solvers report an overflow themselves.
            array[tuple(map(slice, np.shape(leaf)))] = leaf
        return array

    return jax.tree.map(padded, function(*jax.tree.map(_plain, arguments)), types)


def call_now(function: Callable[..., Any], like: Any, arguments: Any) -> Any:
    """``function(*arguments)``, with its arrays padded to the shapes of ``like``."""
    return jax.tree.map(_plain, _padded_results(function, _types_of(like), arguments))


def _stored_dtype(like: Any) -> np.dtype:
    return np.dtype(np.int32 if like.dtype == bool else like.dtype)


def _word_count(like: Any) -> int:
    return math.prod(like.shape) * _stored_dtype(like).itemsize // 4


def _as_words(array: Array) -> Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    return lax.bitcast_convert_type(array.astype(_stored_dtype(array)), jnp.uint32).ravel()


def _from_words(words: Any, types: Any) -> Any:
    """The arrays of ``types`` that lie back to back in ``words``, an array of NumPy or of JAX."""
    leaves, tree = jax.tree.flatten(types)
    arrays, start = [], 0
    for like in leaves:
        run = words[start : start + _word_count(like)]
        start += len(run)
        if isinstance(run, Array) and jnp.issubdtype(like.dtype, jnp.complexfloating):
            parts = run.view(jnp.finfo(like.dtype).dtype)
            array = lax.complex(parts[::2], parts[1::2])
        else:
            array = run.view(_stored_dtype(like))
        arrays.append(array.astype(like.dtype).reshape(like.shape))
    return jax.tree.unflatten(tree, arrays)


def call_staged(function: Callable[..., Any], like: Any, arguments: Any) -> Any:
    """``call_now`` as a callback, which is not differentiated.

    All goes each way as one array of 32-bit words. That is one transfer, and JAX cannot narrow it, as it does
    64-bit values on a thread that is outside the caller's ``enable_x64``.
    """
    argument_types, types = _types_of(arguments), _types_of(like)

    def callback(words: Array) -> np.ndarray:
        results = _padded_results(function, types, _from_words(np.array(words), argument_types))
        runs = [leaf.astype(_stored_dtype(leaf)).ravel().view(np.uint32) for leaf in jax.tree.leaves(results)]
        return np.concatenate(runs)

    leaves = [lax.stop_gradient(jnp.asarray(leaf)) for leaf in jax.tree.leaves(arguments)]
    result = jax.ShapeDtypeStruct((sum(map(_word_count, jax.tree.leaves(types))),), jnp.uint32)
    words = jnp.concatenate(list(map(_as_words, leaves)))
    return _from_words(jax.pure_callback(callback, result, words, vmap_method="sequential"), types)
