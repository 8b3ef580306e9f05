"""Sampling a deferred process from a JAX key."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine._domain import unchecked_tensors
from torch_tensor0.jax._arguments import as_jax_dtype, is_traced
from torch_tensor0.jax._conversion import array_from_jax, array_to_jax
from torch_tensor0.jax._deferred import Deferred, Example, Recipe, built, narrowed, recipe_of, shape_of
from torch_tensor0.jax._torch_function import CPU, TorchFunction, tried
from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.processes import Estimate
from torch_tensor0.processes._chunks import check_one_value, check_path_axis
from torch_tensor0.processes._process import path_range
from torch_tensor0.tensor._caches import frozen


@jax.jit
def _words(data: jax.Array) -> jax.Array:
    """Our key of two int64, as int32 with the low word first.

    ``jax.random.key(7)`` is our key 7.
    """
    halves = jnp.pad(data, (0, 4 - len(data))).reshape(2, 2)[:, ::-1]
    return jax.lax.bitcast_convert_type(halves.reshape(4), jnp.int32)


def _key_words(key: Any) -> jax.Array:
    if isinstance(key, (int, np.integer)):
        return _words(np.array(divmod(int(key) % 2**64, 2**32), np.uint32))
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(key) if is_typed else key
    if getattr(data, "dtype", None) != jnp.uint32 or data.shape not in ((2,), (4,)):
        raise TypeError(
            f"key must be one JAX key, such as jax.random.key(0), got {key!r}. For several, use vmap."
        )
    return _words(data)


class _Request(NamedTuple):
    m: int
    first_path: int
    at: Any
    is_chunk: bool = False  # An array then says how many times m paths come before these.


class _Sampler(NamedTuple):
    function: TorchFunction
    structure: Any
    axis: int  # That of the paths.


def _paths(process: Any, request: _Request, words: Tensor, chunk: Tensor | None = None) -> Any:
    first = request.first_path + (0 if chunk is None else int(chunk) * request.m)
    return process.sample_par(
        request.m, at=request.at, key=words.contiguous().view(torch.int64), first_path=first
    )


def _has_open_width(process: Any) -> bool:
    return hasattr(process, "t_max") and process.max_events is None


@lru_cache(maxsize=64)
def _fixed_process(recipe: Recipe, device: torch.device, stream: int) -> Any:
    """One without leaves is built once for each stream, and so keeps its tables."""
    return built(recipe, device, ())


@lru_cache(maxsize=256)
def _sampler(recipe: Recipe, example: Example, request: _Request, is_wide: bool) -> _Sampler | None:
    """None if only a draw can tell the shapes."""
    count, leaves, structures = len(example.types), example.take(), list[Any]()

    def coded(request: _Request) -> Callable[..., list[Tensor]]:
        def code(device: torch.device, *tensors: Tensor) -> list[Tensor]:
            stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
            with unchecked_tensors():
                process = (
                    built(recipe, device, tensors[:count])
                    if count
                    else _fixed_process(recipe, device, stream)
                )
                paths = _paths(process, request, *tensors[count:])
            structures[:] = [jax.tree.structure(paths)]
            return narrowed(paths, is_wide)

        return code

    with unchecked_tensors():
        process = built(recipe, CPU, leaves)
    if _has_open_width(process):
        return None
    extras = [torch.zeros(4, dtype=torch.int32), *[torch.zeros((), dtype=torch.int32)] * request.is_chunk]
    trial, axis = tried(coded(request._replace(m=1)), leaves + extras), len(process.batch_shape)
    outputs = [shape_of(x, (*x.shape[:axis], request.m, *x.shape[axis + 1 :])) for x in trial.outputs]
    return _Sampler(
        TorchFunction(recipe.function.__name__, coded(request), outputs, trial), structures[0], axis
    )


class Process(Deferred):
    """A process of ``torch_tensor0.processes`` on JAX arrays. It is a pytree, whose leaves are its arrays.

    It has no stream of its own, so every draw takes a key. It samples on the device of its key and arrays.
    """

    def __init__(self, *args: Any, dtype: Any = None, device: Any = None, **keywords: Any) -> None:
        if keywords.get("seed") is not None:
            raise TypeError(f"{type(self).__name__}: a JAX process takes no seed. Pass key= to each call.")
        if device is not None:
            raise TypeError(
                f"{type(self).__name__}: a JAX process takes no device. Move its key with jax.device_put."
            )
        if dtype is None:
            given = [*args, *keywords.values()]
            firm = [
                leaf.dtype for leaf in recipe_of(type(self), given, {})[1] if not jax.typeof(leaf).weak_type
            ]
            dtype = jnp.result_type(
                *firm, *[part.dtype for part in given if isinstance(part, Process)], float
            )
        super().__init__(*args, **keywords, dtype=as_dtype(as_jax_dtype(dtype)))

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(str(dict(self._recipe.keywords)["dtype"]).removeprefix("torch."))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self._on_cpu().batch_shape)

    def device_ready(self) -> bool:
        return self._on_cpu().device_ready()

    def device_fallback(self) -> str | None:
        return self._on_cpu().device_fallback()

    def sample(self, key: Any, *, at: Any = None) -> Any:
        """One path: shape ``(*B, n)``, or a named tuple of such."""
        paths, axis = self._draw(_Request(1, 0, frozen(at)), _key_words(key))
        return jax.tree.map(lambda array: array.squeeze(axis), paths)

    def sample_par(self, m: int, *, key: Any, at: Any = None, first_path: int = 0) -> Any:
        """``m`` paths from ``first_path`` on, at the grid points ``at``: ``(*B, m, n)``, or a named tuple of
        such.
        """
        return self._draw(_Request(*path_range(m, first_path, 0), frozen(at)), _key_words(key))[0]

    def sample_map(
        self, m: int, f: Callable[[Any], Any], *, key: Any, at: Any = None, first_path: int = 0
    ) -> Any:
        """``f(self.sample_par(m))``, over chunks that fit the batch budget.

        A gradient draws each chunk again.
        """
        (m, first_path), words, points = path_range(m, first_path, 0), _key_words(key), frozen(at)
        with unchecked_tensors():
            process = self._on_cpu()
            chunks = process._chunks(f, points, 0)

        def apply(request: _Request, *chunk: jax.Array) -> Any:
            results = f(self._draw(request, words, *chunk)[0])
            return jax.tree.map(
                lambda result: check_path_axis(result, jax.Array, chunks.axis, request.m), results
            )

        if m <= chunks.size or _has_open_width(process):
            return apply(_Request(m, first_path, points))
        (whole, rest), axis = divmod(m, chunks.size), chunks.axis
        stacked = jax.lax.map(
            jax.checkpoint(lambda chunk: apply(_Request(chunks.size, first_path, points, True), chunk)),
            jnp.arange(whole, dtype=jnp.int32),
        )
        pieces = [jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2), stacked)]
        if rest:
            pieces.append(apply(_Request(rest, first_path + m - rest, points)))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *pieces)

    def expectation(
        self, f: Callable[[Any], jax.Array], m: int, *, key: Any, at: Any = None, first_path: int = 0
    ) -> Estimate:
        """The mean of ``f`` over ``m`` paths, with its standard error."""
        if not callable(f):
            raise TypeError(f"expectation takes the function first and then m, but f is {f!r}.")
        m, first_path = path_range(m, first_path, 1)
        values = check_one_value(self.sample_map(m, f, key=key, at=at, first_path=first_path), jax.Array)
        values, axis = (
            values if jnp.issubdtype(values.dtype, jnp.inexact) else values.astype(self.dtype),
            len(self.batch_shape),
        )
        return Estimate(values.mean(axis), values.std(axis, ddof=1) / m**0.5)

    def _draw(self, request: _Request, *extras: jax.Array) -> tuple[Any, int]:
        sampler = _sampler(self._recipe, Example.of(self._leaves), request, jax.enable_x64.value)
        if sampler is None:
            return self._draw_now(request, extras[0]), len(self.batch_shape)
        return jax.tree.unflatten(sampler.structure, sampler.function(*self._leaves, *extras)), sampler.axis

    def _draw_now(self, request: _Request, words: jax.Array) -> Any:
        if any(map(is_traced, (words, *self._leaves))):
            raise ValueError(
                f"{type(self).__name__}: with t_max, the width of the result is that of the longest path, "
                "which "
                "JAX cannot trace. Give max_events."
            )
        *tensors, key = map(array_from_jax, (*self._leaves, words))
        paths = _paths(built(self._recipe, key.device, tensors), request, key)
        if key.is_cuda:  # JAX may reuse the memory of the inputs as soon as we let go of them.
            torch.cuda.current_stream(key.device).synchronize()
        return jax.tree.map(array_to_jax, paths)
