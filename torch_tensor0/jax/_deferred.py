"""An object of ours in torch, kept as its class and its arguments, and built wherever it is used.

The JAX arrays among the arguments are its leaves. The rest is a hashable recipe, which is static.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.tracing._domain import unchecked_tensors
from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._closures import Closure, closure_of
from torch_tensor0.jax._torch_function import CPU, TorchFunction, tried
from torch_tensor0.modelling._parameters import refuse_missing
from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.processes import Process

_NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64, torch.int64: torch.int32}


@dataclass(frozen=True)
class Leaf:
    """The place of a JAX array in a recipe."""


@dataclass(frozen=True)
class Numbers:
    """A NumPy array in a hashable form."""

    content: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape).copy()


@dataclass(frozen=True)
class Recipe:
    """The call ``function(*args, **keywords)``, with a ``Leaf`` in place of each JAX array."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


def _split(name: str, value: Any, leaves: list[jax.Array]) -> Any:
    if isinstance(value, Deferred):
        leaves += value._leaves
        return value._recipe
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return Recipe(dict, (_split(name, list(value.items()), leaves),), ())
    if isinstance(value, dict):
        return Recipe(dict, (), tuple((key, _split(key, item, leaves)) for key, item in value.items()))
    if isinstance(value, (list, tuple, range)):
        return tuple(_split(name, item, leaves) for item in value)
    if isinstance(value, jax.Array):
        if not (is_traced(value) or jnp.issubdtype(value.dtype, jnp.inexact)):
            return _split(name, value.tolist(), leaves)
        leaves.append(value if jnp.issubdtype(value.dtype, jnp.inexact) else value.astype(float))
        return Leaf()
    if isinstance(value, FunctionType):
        return closure_of(value)
    if isinstance(value, (Tensor, torch.nn.Module)):
        raise TypeError(
            f"{name} is a {type(value).__name__} of torch. Use to_jax, or the classes of torch_tensor0.jax."
        )
    if hasattr(type(value), "__array__") and not isinstance(value, np.generic):  # NumPy's, or one of pandas.
        refuse_missing("torch_tensor0.jax", name, value)
        array = np.asarray(value)
        if array.dtype.hasobject:  # Its bytes are addresses.
            return _split(name, array.tolist(), leaves)
        return Numbers(array.tobytes(), array.dtype, array.shape)
    return value


def recipe_of(
    function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Recipe, list[jax.Array]]:
    leaves: list[jax.Array] = []
    positional = tuple(_split(f"argument {place}", value, leaves) for place, value in enumerate(args))
    named = tuple((name, _split(name, value, leaves)) for name, value in keywords.items())
    return Recipe(function, positional, named), leaves


def built(recipe: Any, device: torch.device, tensors: Sequence[Tensor]) -> Any:
    """What ``recipe`` makes on ``device``, with ``tensors`` for its leaves."""
    remaining = iter(tensors)

    def build(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple([build(item) for item in part])
        if isinstance(part, Leaf):
            return next(remaining)
        if isinstance(part, Numbers):
            return part.array()
        if isinstance(part, Closure):
            return part.bound()
        if not isinstance(part, Recipe):
            return part
        args, keywords = build(part.args), {name: build(value) for name, value in part.keywords}
        if isinstance(part.function, type) and issubclass(part.function, Process):
            keywords["device"] = device
        return part.function(*args, **keywords)

    return build(recipe)


def process_on(recipe: Recipe, device: torch.device, tensors: Sequence[Tensor]) -> Any:
    """``built`` for a process. One without leaves is built once for each CUDA stream, to keep its tables."""
    if tensors:
        return built(recipe, device, tensors)
    cuda_stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    return _fixed_process(recipe, device, cuda_stream)


@lru_cache(maxsize=64)
def _fixed_process(recipe: Recipe, device: torch.device, cuda_stream: int) -> Any:
    return built(recipe, device, ())


def stand_ins(leaves: Sequence[jax.Array]) -> list[Tensor]:
    """A tensor on the CPU for each of ``leaves``: NaN for a traced array, and for any other its values."""
    return [
        torch.full(leaf.shape, torch.nan, dtype=as_dtype(leaf.dtype))
        if is_traced(leaf)
        else torch.tensor(leaf.tolist(), dtype=as_dtype(leaf.dtype)).reshape(leaf.shape)
        for leaf in leaves
    ]


def on_cpu(recipe: Recipe, leaves: Sequence[jax.Array]) -> Any:
    """What ``recipe`` makes of stand-ins. Building it checks whatever is known of the arguments."""
    if not any(map(is_traced, leaves)):
        return built(recipe, CPU, stand_ins(leaves))
    try:
        with unchecked_tensors():
            return built(recipe, CPU, stand_ins(leaves))
    except (TypeError, ValueError) as error:
        error.add_note(
            "A traced argument shows as nan. One that fixes a shape or a grid must be a plain number."
        )
        raise


@dataclass(frozen=True)
class Example:
    """Arrays as the key of a cache, which is the same for any values."""

    types: tuple[tuple[tuple[int, ...], Any], ...]
    leaves: list[jax.Array] = field(compare=False)

    @classmethod
    def of(cls, leaves: Sequence[jax.Array]) -> "Example":
        return cls(tuple((leaf.shape, leaf.dtype) for leaf in leaves), list(leaves))

    def take(self) -> list[Tensor]:
        """The stand-ins for the arrays, which are let go, as a cache must not keep a tracer."""
        tensors = stand_ins(self.leaves)
        self.leaves.clear()
        return tensors


def narrowed(result: Any, is_wide: bool) -> list[Tensor]:
    """The tensors of ``result``, in 32 bits unless JAX has 64."""
    narrow = {} if is_wide else _NARROW
    return [tensor.to(narrow.get(tensor.dtype, tensor.dtype)) for tensor in jax.tree.leaves(result)]


def shape_of(tensor: Tensor, shape: Sequence[int] | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        tuple(tensor.shape if shape is None else shape), str(tensor.dtype).removeprefix("torch.")
    )


@lru_cache(maxsize=256)
def _evaluator(recipe: Recipe, example: Example, is_wide: bool) -> tuple[TorchFunction, Any]:
    structures: list[Any] = []

    def code(device: torch.device, *tensors: Tensor) -> list[Tensor]:
        with unchecked_tensors():
            result = built(recipe, device, tensors)
        structures[:] = [jax.tree.structure(result)]
        return narrowed(result, is_wide)

    trial = tried(code, example.take())
    outputs = list(map(shape_of, trial.outputs))
    return TorchFunction(recipe.function.__name__, code, outputs, trial), structures[0]


def evaluated(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """``function`` of torch objects, called on their JAX counterparts."""
    recipe, leaves = recipe_of(function, args, keywords)
    torch_function, structure = _evaluator(recipe, Example.of(leaves), jax.enable_x64.value)
    return jax.tree.unflatten(structure, torch_function(*leaves))


class Deferred:
    """An object of ours in JAX. Its attributes and methods are the torch class's, and give JAX arrays."""

    _torch_class: ClassVar[Any]
    _recipe: Recipe
    _leaves: list[jax.Array]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._recipe, self._leaves = recipe_of(self._torch_class, args, keywords)
        self._on_cpu()

    def _on_cpu(self) -> Any:
        return on_cpu(self._recipe, self._leaves)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("sample", "rsample") or hasattr(torch.nn.Module, name):
            raise AttributeError(f"{type(self).__name__} of torch_tensor0.jax has no attribute {name!r}.")
        value = getattr(self._on_cpu(), name)
        if inspect.ismethod(value):
            return partial(evaluated, value.__func__, self)
        return evaluated(getattr, self, name) if isinstance(value, Tensor) else value

    def __repr__(self) -> str:
        def shown(part: Any) -> str:
            if isinstance(part, Recipe):
                named = [f"{name}={shown(value)}" for name, value in part.keywords]
                return f"{part.function.__name__}({', '.join([*map(shown, part.args), *named])})"
            return "<array>" if isinstance(part, (Leaf, Numbers)) else repr(part)

        return shown(self._recipe)


class DeferredKernel(Deferred):
    """The base of the kernels K of Volterra equations, such as ``RlKernel``, on JAX arrays."""

    def __call__(self, t: Any) -> jax.Array:
        """K at the times ``t``."""
        return evaluated(self._torch_class.__call__, self, t)


def deferred_class(torch_class: Any, base: type[Deferred], module: str) -> type[Deferred]:
    """The JAX counterpart of ``torch_class``."""
    refused = r"\1Refused in JAX, where the key of each call decides the draw and its device."
    members = {
        "_torch_class": staticmethod(torch_class),
        "__doc__": re.sub(r"(\n    (?:seed|device): ).*(\n {8}.*)*", refused, torch_class.__doc__),
        "__module__": module,
        "__signature__": inspect.signature(torch_class),
    }
    cls: Any = type(torch_class.__name__, (base,), members)

    def unflatten(recipe: Recipe, leaves: Any) -> Any:
        deferred = object.__new__(cls)
        deferred._recipe, deferred._leaves = recipe, list(leaves)
        return deferred

    jax.tree_util.register_pytree_node(cls, lambda deferred: (deferred._leaves, deferred._recipe), unflatten)
    return cls
