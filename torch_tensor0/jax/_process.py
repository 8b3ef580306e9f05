"""Sampling a deferred process from a JAX key."""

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
from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.jax._arguments import as_jax_dtype, is_traced
from torch_tensor0.jax._conversion import array_from_jax, array_to_jax
from torch_tensor0.jax._deferred import Deferred, Example, Recipe, built, narrowed, recipe_of, shape_of
from torch_tensor0.jax._function_arguments import with_staged_functions
from torch_tensor0.jax._torch_function import CPU, TorchFunction, tried
from torch_tensor0.modelling._definition import has_open_width
from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.processes._process import definition_of, sampler_of, values_of
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._calls import chunks_of, drawn, path_range
from torch_tensor0.sampling._estimates import Arrays, check_multiple
from torch_tensor0.sampling._payoffs import result_by_path
from torch_tensor0.sampling._points import point_numbers, point_times, selection_of
from torch_tensor0.sampling._question import Question

_JAX = Arrays(
    jnp,
    detach=jax.lax.stop_gradient,
    moveaxis=jnp.moveaxis,
    cast=jnp.astype,
    converted=lambda values, like: jnp.asarray(values, like.dtype),
    is_inexact=lambda values: jnp.issubdtype(values.dtype, jnp.inexact),
)


@jax.jit
def _words(data: jax.Array) -> jax.Array:
    """The key of JAX's ``data`` as ours: two int64 in four int32, low word first. Its key 7 is our 7."""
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
    at: tuple[int, ...] | None
    at_times: tuple[float, ...] | None  # Only for a traced grid. Any other has turned them into ``at``.
    is_scored: bool = False  # The paths come with the logarithms of their likelihood ratios.
    is_chunk: bool = False  # An array then says how many times m paths come before these.


class _Traced(NamedTuple):
    function: TorchFunction
    structure: Any
    axis: int  # The axis of the paths.


def _paths(process: Any, request: _Request, words: Tensor, chunk: Tensor | None = None) -> Any:
    first = request.first_path + (0 if chunk is None else int(chunk) * request.m)
    sampler = sampler_of(process)
    draw = sampler.draw(words.contiguous().view(torch.int64).to(process.device), request.m, first)
    columns = selection_of(sampler.definition, sampler.values, request.at, request.at_times)
    return drawn(sampler, draw._replace(is_scored=request.is_scored), columns)


@lru_cache(maxsize=64)
def _fixed_process(recipe: Recipe, device: torch.device, cuda_stream: int) -> Any:
    """The process of a ``recipe`` without leaves, built once for each CUDA stream to keep its tables."""
    return built(recipe, device, ())


@lru_cache(maxsize=256)
def _traced(recipe: Recipe, example: Example, request: _Request, is_wide: bool) -> _Traced | None:
    """The draw of ``request`` as a function of JAX arrays; None if only a draw can tell its shapes."""
    leaves = example.take()
    count = len(leaves)
    structures: list[Any] = []

    def coded(request: _Request) -> Callable[..., list[Tensor]]:
        def code(device: torch.device, *tensors: Tensor) -> list[Tensor]:
            cuda_stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
            with unchecked_tensors():
                if count:
                    process = built(recipe, device, tensors[:count])
                else:
                    process = _fixed_process(recipe, device, cuda_stream)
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


class Process(Deferred):
    """The base class of the stochastic processes on JAX arrays. It is a pytree, whose leaves are its arrays.

    Each model takes the arguments of its class in ``torch_tensor0.processes``, without ``seed`` and
    ``device``: every draw takes a key, and runs on the device of that key and of the arrays.

    Example:
        >>> import jax
        >>> from torch_tensor0.jax.processes import Gbm
        >>> def price(x0):
        ...     return Gbm(0.0, 0.2, 13, x0=x0).sample_par(10_000, key=jax.random.key(1), at=[-1]).mean()
        >>> round(float(jax.grad(price)(100.0)), 1)
        1.0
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
            _, leaves = recipe_of(type(self), given, {})
            firm = [leaf.dtype for leaf in leaves if not jax.typeof(leaf).weak_type]
            of_parts = [part.dtype for part in given if isinstance(part, Process)]
            dtype = jnp.finfo(jnp.result_type(*firm, *of_parts, float)).dtype  # Real, for a complex x0.
        plain = recipe_of(self._torch_class, args, keywords | {"dtype": as_dtype(as_jax_dtype(dtype))})
        self._recipe, self._leaves, notes = with_staged_functions(*plain)
        try:
            process = self._on_cpu()
            if notes:
                process.device_fallback()  # This calls the functions that a model only needs for its program.
        except UNSUITED as error:
            for note in notes:
                error.add_note(note)
            raise

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the paths."""
        return jnp.dtype(str(dict(self._recipe.keywords)["dtype"]).removeprefix("torch."))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape ``B`` to which the parameters broadcast. It comes first in every result."""
        return tuple(self._on_cpu().batch_shape)

    def device_ready(self) -> bool:
        """Whether the whole process runs in kernels on its device."""
        return self._on_cpu().device_ready()

    def device_fallback(self) -> str | None:
        """Why part of the process runs in PyTorch and not in a kernel; None if no part does."""
        return self._on_cpu().device_fallback()

    def sample(self, key: Any, *, at: Any = None, at_times: Any = None) -> Any:
        """One path: an array of shape ``(*B, n)``, or a named tuple of such. See :meth:`sample_par`."""
        (paths,), axis = self._draw(self._request(1, 0, at, at_times), _key_words(key))
        return jax.tree.map(lambda array: array.squeeze(axis), paths)

    def sample_par(
        self, m: int, *, key: Any, at: Any = None, at_times: Any = None, first_path: int = 0
    ) -> Any:
        """``m`` paths: an array of shape ``(*B, m, n)``, or a named tuple of such.

        Args:
            m: The number of paths.
            key: A JAX key or an int. ``jax.random.key(7)`` draws the paths of torch's ``key=7``.
            at: The numbers of the grid points to store, which cannot be traced. All by default.
            at_times: The times of those points, in place of ``at``.
            first_path: Give paths ``first_path`` to ``first_path + m - 1`` of the draw.
        """
        return self._draw(self._request(*path_range(m, first_path, 0), at, at_times), _key_words(key))[0][0]

    def sample_map(
        self,
        m: int,
        f: Callable[[Any], Any],
        *,
        key: Any,
        at: Any = None,
        at_times: Any = None,
        first_path: int = 0,
    ) -> Any:
        """``f(self.sample_par(m))``, computed over chunks of paths that fit the batch budget.

        ``f`` returns arrays with one entry for each path on axis ``len(B)``. A gradient draws each chunk
        again. The keywords are as in :meth:`sample_par`.
        """
        return self._mapped(f, self._request(*path_range(m, first_path, 0), at, at_times), key)[0]

    def expectation(
        self,
        f: Callable[[Any], Any],
        m: int,
        *,
        key: Any,
        at: Any = None,
        at_times: Any = None,
        first_path: int = 0,
        control: Any = None,
    ) -> Any:
        """The mean of ``f`` over ``m`` paths with its standard error, as ``Estimate(mean, stderr)``.

        ``f`` takes a chunk of paths, and returns an array with one entry for each on axis ``len(B)``, or a
        dict of such, which gives a dict of estimates. ``control`` is a pair ``(g, known_mean)`` of a control
        variate and its exact mean, or a list of such. The other keywords are as in :meth:`sample_par`.
        """
        question = Question("expectation", f, control, jax.Array)
        process = self._on_cpu()
        span = path_range(m, first_path, 1)
        definition = definition_of(process)
        sampler = definition.variant.sampler
        check_multiple("expectation", sampler, *span)
        request = self._request(*span, at, at_times)
        is_scored = any(map(is_traced, self._leaves)) and definition.can_be_scored()
        has_points = () not in (request.at, request.at_times)
        request = request._replace(is_scored=is_scored and has_points)
        answers, *weights = self._mapped(question.answers, request, key)
        averaging = Averaging(_JAX, question, sampler, len(process.batch_shape), self.dtype, *span)
        run = averaging.run(question.flattened(answers), weights[0] if weights else None, request.first_path)
        return question.structured(averaging.estimates([run]))

    def _request(self, m: int, first_path: int, at: Any, at_times: Any) -> _Request:
        """A request with checked points, since a cache would take 1.0 or True for the 1 that it knows."""
        for name, points in (("at", at), ("at_times", at_times)):
            if any(map(is_traced, jax.tree.leaves(points))):
                raise TypeError(
                    f"{name} fixes which points are stored, so it cannot be traced. Pass numbers."
                )
        if at_times is None:
            return _Request(m, first_path, None if at is None else tuple(point_numbers(at)), None)
        process = self._on_cpu()
        times = tuple(point_times(at_times))
        definition = definition_of(process)
        if at is None and not definition.grid.counts_events and process.times.isnan().any():
            return _Request(m, first_path, None, times)
        columns = selection_of(definition, values_of(process), at, times)
        return _Request(m, first_path, tuple(columns), None)  # type: ignore[arg-type]

    def _mapped(self, f: Callable[[Any], Any], whole: _Request, key: Any) -> list[Any]:
        with unchecked_tensors():
            sampler = sampler_of(self._on_cpu())
            words = _key_words(key)
            columns = selection_of(sampler.definition, sampler.values, whole.at, None)
            _, _, size, axis = chunks_of(sampler, f, sampler.draw(key_from("key", 0, CPU), whole.m), columns)

        def apply(request: _Request, *chunk: jax.Array) -> list[Any]:
            paths, *others = self._draw(request, words, *chunk)[0]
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

    def _draw(self, request: _Request, *extras: jax.Array) -> tuple[Any, int]:
        traced = _traced(self._recipe, Example.of(self._leaves), request, jax.enable_x64.value)
        if traced is None:
            return self._draw_now(request, extras[0]), len(self.batch_shape)
        return jax.tree.unflatten(traced.structure, traced.function(*self._leaves, *extras)), traced.axis

    def _draw_now(self, request: _Request, words: jax.Array) -> Any:
        if any(map(is_traced, (words, *self._leaves))):
            raise ValueError(
                f"{type(self).__name__}: with t_max, the width of the result is that of the longest path, "
                "which JAX cannot trace. Give max_events."
            )
        *tensors, key = map(array_from_jax, (*self._leaves, words))
        paths = _paths(built(self._recipe, key.device, tensors), request, key)
        if key.is_cuda:  # JAX may reuse the memory of the inputs as soon as we let go of them.
            torch.cuda.current_stream(key.device).synchronize()
        return jax.tree.map(array_to_jax, paths)
