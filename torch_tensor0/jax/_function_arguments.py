"""Finds the functions among the arguments of a process, and stages those that JAX can trace.

This has to happen when the process is built, since what a function captures may be a tracer. The torch class
knows what each function takes, so it is built once with probes in their place. A function that is written for
torch, NumPy or ``Expr`` stays as it is.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import unchecked_tensors
from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.jax._closures import Closure, needs_jax
from torch_tensor0.jax._deferred import Leaf, Recipe, built, shape_of, stand_ins
from torch_tensor0.jax._functions._staged import InTorch, Staged
from torch_tensor0.jax._functions._staging import Unsupported, graph_of
from torch_tensor0.jax._torch_function import CPU

Arguments: TypeAlias = tuple[tuple[Tensor, ...], dict[str, Tensor]]


class _Probe:
    """Stands for a function, and notes the tensors of its first call, which are those of one path."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.arguments: Arguments | None = None
        self.shape: tuple[int, ...] = ()

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if self.arguments is None and args and all(isinstance(arg, Tensor) for arg in args):
            self.arguments = args, keywords
            if _is_time_alone(self.arguments):  # A vector or a matrix may decide the width of the model.
                with suppress(Exception):  # Staging tries again, and reports it.
                    self.shape = _jaxpr_of(self.function, self.arguments).out_avals[0].shape
        return args[0].new_zeros(self.shape) if self.shape else 0.0


def _is_time_alone(arguments: Arguments) -> bool:
    args, keywords = arguments
    return len(args) == 1 and not args[0].dim() and not keywords


def _is_function(part: Any) -> bool:
    return isinstance(part, Closure) or (callable(part) and not isinstance(part, (Expr, type)))


def replaced(name: str, part: Any, replacement: Callable[[str, Any], Any]) -> Any:
    """``part`` of a recipe, with the ``replacement`` of each thing in it, in the order of the leaves."""
    if isinstance(part, tuple):
        return tuple(replaced(name, item, replacement) for item in part)
    if not isinstance(part, Recipe):
        return replacement(name, part)
    args = replaced(name, part.args, replacement)
    keywords = tuple(
        (key, replaced(f"{name}[{key!r}]" if part.function is dict else name, value, replacement))
        for key, value in part.keywords
    )
    return replace(part, args=args, keywords=keywords)


def _with_arguments_replaced(recipe: Recipe, replacement: Callable[[str, Any], Any]) -> Recipe:
    names: Iterator[str] = iter(inspect.signature(recipe.function).parameters)
    args = tuple(replaced(next(names, "an argument"), part, replacement) for part in recipe.args)
    keywords = tuple((name, replaced(name, part, replacement)) for name, part in recipe.keywords)
    return Recipe(recipe.function, args, keywords)


def with_staged_functions(
    recipe: Recipe, leaves: list[jax.Array]
) -> tuple[Recipe, list[jax.Array], list[str]]:
    """The recipe of a process with its functions staged, its leaves, and notes on the other functions.

    The arrays that a function captures become leaves. The notes explain why PyTorch gets a function as it is,
    in case that fails.
    """
    calls = _calls_in(recipe, leaves)
    if not calls:
        return recipe, leaves, []
    owner, remaining_leaves, remaining_calls = recipe.function.__name__, iter(leaves), iter(calls)
    all_leaves, notes = [], []

    def staged(name: str, part: Any) -> Any:
        if isinstance(part, Leaf):
            all_leaves.append(next(remaining_leaves))
        if not _is_function(part):
            return part
        function = part.bound() if isinstance(part, Closure) else part
        arguments = next(remaining_calls)
        if arguments is None:
            if needs_jax(function):
                notes.append(
                    f"{owner}: {name} uses JAX, as only a drift, diffusion, coefficient or curve may."
                )
            return part
        try:
            closed = _jaxpr_of(function, arguments)
        except Exception as error:  # Any library may raise its own kind when it gets a tracer.
            reason = f"{owner}: JAX cannot trace {name}. {type(error).__name__}: {str(error).strip()}"
            if needs_jax(function):
                raise TypeError(reason) from error
            notes.append(reason.partition("\n")[0])
            return part
        try:
            graph, captured = graph_of(closed, name)
        except Unsupported as error:
            raise TypeError(
                f"{owner}: {name} {error}, so it cannot run in a process. docs/jax.md lists what can."
            ) from None
        if not captured and not needs_jax(function) and _takes_the_paths_last(function, arguments, closed):
            return part
        all_leaves.extend(x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float) for x in captured)
        shapes = tuple(tuple(aval.shape) for aval in closed.in_avals)
        return Recipe(
            InTorch, (Staged(graph, jax.tree.structure(arguments), shapes), *[Leaf()] * len(captured)), ()
        )

    return _with_arguments_replaced(recipe, staged), all_leaves, notes


def _calls_in(recipe: Recipe, leaves: list[jax.Array]) -> list[Arguments | None]:
    """For each function in ``recipe``, the tensors that it gets on one path; None if it gets other things."""
    probes: list[_Probe] = []

    def probed(name: str, part: Any) -> Any:
        if not _is_function(part):
            return part
        probes.append(_Probe(part.bound() if isinstance(part, Closure) else part))
        return probes[-1]

    trial = _with_arguments_replaced(recipe, probed)
    if probes:
        with suppress(*UNSUITED), unchecked_tensors():  # A true fault shows again when the process is built.
            built(trial, CPU, stand_ins(leaves))
    return [probe.arguments for probe in probes]


def _takes_the_paths_last(function: Callable[..., Any], arguments: Arguments, closed: Any) -> bool:
    """Whether ``function``, whose jaxpr on one path is ``closed``, is written for a state of shape (d, m).

    Such a one, as ``x * w[:, None]``, gives a matrix on one path, but only a vector for each of many.
    """
    (*others, state), keywords = arguments
    if state.dim() != 1 or closed.out_avals[0].ndim != 2:
        return False
    many = state.new_empty(len(state), 1 + max(closed.out_avals[0].shape))
    try:
        found = jax.eval_shape(
            lambda args, named: jnp.asarray(function(*args, **named)),
            *jax.tree.map(_like, ((*others, many), keywords)),
        )
    except UNSUITED:
        return False
    return bool(found.shape == many.shape)


def _like(tensor: Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(shape_of(tensor).dtype))


def _jaxpr_of(function: Callable[..., Any], arguments: Arguments) -> Any:
    """The closed jaxpr of ``function`` for arguments like these tensors. Its result is one array."""
    state = tuple(arguments[0][-1].shape)

    # JAX finds a trace by the identity of its function, and this one is new each time.
    def call(args: Any, keywords: Any) -> jax.Array:
        value = jnp.asarray(function(*args, **keywords))
        if value.size != 1 and _is_time_alone(arguments):
            return value
        if not state and value.size != 1:
            raise ValueError(f"It takes single numbers and must give one, but gave shape {value.shape}.")
        if state and value.shape[:1] not in ((), state):
            raise ValueError(f"It gave shape {value.shape}, for a state of {state[0]} components.")
        return value if state else value.reshape(())

    return jax.make_jaxpr(call)(*jax.tree.map(_like, arguments))
