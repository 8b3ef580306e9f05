"""Drawing the paths of a deferred process from a JAX key."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.operators._keys import key_from
from torch_tensor0.engine.tracing._domain import unchecked_tensors
from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._conversion import array_from_jax, array_to_jax
from torch_tensor0.jax._deferred import (
    Example,
    Recipe,
    built,
    narrowed,
    on_cpu,
    process_on,
    shape_of,
)
from torch_tensor0.jax._torch_function import CPU, TorchFunction, tried
from torch_tensor0.modelling._definition import has_open_width
from torch_tensor0.processes._process import definition_of, sampler_of, values_of
from torch_tensor0.sampling._calls import chunks_of, drawn
from torch_tensor0.sampling._differences import meet_approximations
from torch_tensor0.sampling._payoffs import result_by_path
from torch_tensor0.sampling._points import point_numbers, point_times, selection_of


@jax.jit
def _words(data: jax.Array) -> jax.Array:
    """The key of JAX's ``data`` as ours: two int64 in four int32, low word first. Its key 7 is our 7."""
    halves = jnp.pad(data, (0, 4 - len(data))).reshape(2, 2)[:, ::-1]
    return jax.lax.bitcast_convert_type(halves.reshape(4), jnp.int32)


def key_words(key: Any) -> jax.Array:
    if isinstance(key, (int, np.integer)):
        return _words(np.array(divmod(int(key) % 2**64, 2**32), np.uint32))
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(key) if is_typed else key
    if getattr(data, "dtype", None) != jnp.uint32 or data.shape not in ((2,), (4,)):
        raise TypeError(
            f"key must be one JAX key, such as jax.random.key(0), got {key!r}. For several, use vmap."
        )
    return _words(data)


class Request(NamedTuple):
    m: int
    first_path: int
    at: tuple[int, ...] | None
    at_times: tuple[float, ...] | None  # Only for a traced grid. Any other has turned them into ``at``.
    is_scored: bool = False  # The paths come with the logarithms of their likelihood ratios.
    is_chunk: bool = False  # An array then says how many times m paths come before these.
    is_watched: bool = False  # In place of each path comes whether its derivative is ever a stand-in.


class _Traced(NamedTuple):
    function: TorchFunction
    structure: Any
    axis: int  # The axis of the paths.


def _paths(process: Any, request: Request, words: Tensor, chunk: Tensor | None = None) -> Any:
    first = request.first_path + (0 if chunk is None else int(chunk) * request.m)
    sampler = sampler_of(process)
    draw = sampler.draw(words.contiguous().view(torch.int64).to(process.device), request.m, first)
    if request.is_watched:
        return [meet_approximations(sampler, draw)]
    columns = selection_of(sampler.definition, sampler.values, request.at, request.at_times)
    return drawn(sampler, draw._replace(is_scored=request.is_scored), columns)


@lru_cache(maxsize=256)
def _traced(recipe: Recipe, example: Example, request: Request, is_wide: bool) -> _Traced | None:
    """The draw of ``request`` as a function of JAX arrays; None if only a draw can tell its shapes."""
    leaves = example.take()
    count = len(leaves)
    structures: list[Any] = []

    def coded(request: Request) -> Callable[..., list[Tensor]]:
        def code(device: torch.device, *tensors: Tensor) -> list[Tensor]:
            with unchecked_tensors():
                process = process_on(recipe, device, tensors[:count])
                paths = _paths(process, request, *tensors[count:])
            structures[:] = [jax.tree.structure(paths)]
            return narrowed(paths, is_wide)

        return code

    with unchecked_tensors():
        process = built(recipe, CPU, leaves)
    if has_open_width(definition_of(process), values_of(process)):
        return None
    extras = [torch.zeros(4, dtype=torch.int32), *[torch.zeros((), dtype=torch.int32)] * request.is_chunk]
    trial = tried(coded(request._replace(m=1)), leaves + extras)
    axis = len(process.batch_shape)
    outputs = [shape_of(x, (*x.shape[:axis], request.m, *x.shape[axis + 1 :])) for x in trial.outputs]
    function = TorchFunction(recipe.function.__name__, coded(request), outputs, trial)
    return _Traced(function, structures[0], axis)


class Model(NamedTuple):
    """A process as its recipe and its leaves."""

    recipe: Recipe
    leaves: list[jax.Array]

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(str(dict(self.recipe.keywords)["dtype"]).removeprefix("torch."))

    def on_cpu(self) -> Any:
        return on_cpu(self.recipe, self.leaves)

    def one_path(self, request: Request) -> tuple[Any, int] | None:
        """The shapes of one path, and the axis of the paths; None if only a draw can tell them."""
        single = request._replace(m=1, first_path=0)
        traced = _traced(self.recipe, Example.of(self.leaves), single, jax.enable_x64.value)
        return traced and (jax.tree.unflatten(traced.structure, traced.function.outputs)[0], traced.axis)

    def request(self, m: int, first_path: int, at: Any, at_times: Any) -> Request:
        """A request with checked points, since a cache would take 1.0 or True for the 1 that it knows."""
        for name, points in (("at", at), ("at_times", at_times)):
            if any(map(is_traced, jax.tree.leaves(points))):
                raise TypeError(
                    f"{name} fixes which points are stored, so it cannot be traced. Pass numbers."
                )
        if at_times is None:
            return Request(m, first_path, None if at is None else tuple(point_numbers(at)), None)
        process = self.on_cpu()
        times = tuple(point_times(at_times))
        definition = definition_of(process)
        if at is None and not definition.grid.counts_events and process.times.isnan().any():
            return Request(m, first_path, None, times)
        columns = selection_of(definition, values_of(process), at, times)
        return Request(m, first_path, tuple(columns), None)  # type: ignore[arg-type]

    def mapped(self, f: Callable[[Any], Any], whole: Request, words: jax.Array) -> list[Any]:
        """``f`` of the paths, computed by JAX in chunks, and then any log likelihood ratios."""
        with unchecked_tensors():
            sampler = sampler_of(self.on_cpu())
            columns = selection_of(sampler.definition, sampler.values, whole.at, None)
            chunks = chunks_of(sampler, f, sampler.draw(key_from("key", 0, CPU), whole.m), columns)
        size, axis = chunks.size, chunks.axis

        def apply(request: Request, *chunk: jax.Array) -> list[Any]:
            paths, *others = self.draw(request, words, *chunk)[0]
            return [result_by_path(f, paths, axis, request.m, jax.Array, jax.tree.leaves), *others]

        if whole.m <= size or has_open_width(sampler.definition, sampler.values):
            return apply(whole)
        count, rest = divmod(whole.m, size)
        each = jax.checkpoint(lambda chunk: apply(whole._replace(m=size, is_chunk=True), chunk))
        stacked = jax.lax.map(each, jnp.arange(count, dtype=jnp.int32))
        pieces = [jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2), stacked)]
        if rest:
            pieces.append(apply(whole._replace(m=rest, first_path=whole.first_path + whole.m - rest)))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *pieces)

    def draw(self, request: Request, *extras: jax.Array) -> tuple[Any, int]:
        """A list of the paths and any log likelihood ratios, and the axis of the paths."""
        traced = _traced(self.recipe, Example.of(self.leaves), request, jax.enable_x64.value)
        if traced is None:
            return self._draw_now(request, extras[0]), len(self.on_cpu().batch_shape)
        return jax.tree.unflatten(traced.structure, traced.function(*self.leaves, *extras)), traced.axis

    def _draw_now(self, request: Request, words: jax.Array) -> Any:
        if any(map(is_traced, (words, *self.leaves))):
            raise ValueError(
                f"{self.recipe.function.__name__}: with t_max, the width of the result is that of the "
                "longest path, which JAX cannot trace. Give max_events."
            )
        *tensors, key = map(array_from_jax, (*self.leaves, words))
        paths = _paths(built(self.recipe, key.device, tensors), request, key)
        if key.is_cuda:  # JAX may reuse the memory of the inputs as soon as we let go of them.
            torch.cuda.current_stream(key.device).synchronize()
        return jax.tree.map(array_to_jax, paths)
