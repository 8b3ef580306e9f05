"""Finds the arguments of a process that ``greeks`` names, and makes leaves of them."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp

from torch_tensor0.jax._deferred import Leaf, Numbers, Recipe
from torch_tensor0.jax._function_arguments import replaced
from torch_tensor0.processes import PerPath, PerStep


@dataclass
class _Held:
    """A leaf in its place in a recipe."""

    array: jax.Array
    name: str | None = None


def takes(recipe: Recipe, name: str) -> bool:
    """Whether ``name``, up to its first dot, is an argument of the class of ``recipe``."""
    return name.partition(".")[0] in inspect.signature(recipe.function).parameters


def with_named_leaves(
    recipe: Recipe, leaves: Sequence[jax.Array], names: Sequence[str], dtype: Any
) -> tuple[Recipe, list[jax.Array], dict[str, int]]:
    """The recipe with one leaf for each argument in ``names``, its leaves, and the place of each of those.

    A dot leads into an argument, such as a kernel or a law. Plain numbers become arrays of this ``dtype``.
    """
    remaining = iter(leaves)
    filled = replaced("", recipe, lambda _, part: _Held(next(remaining)) if isinstance(part, Leaf) else part)
    for name in names:
        filled = _lifted(filled, name.split("."), name, dtype)
    held: list[_Held] = []

    def emptied(_: str, part: Any) -> Any:
        if not isinstance(part, _Held):
            return part
        held.append(part)
        return Leaf()

    recipe = replaced("", filled, emptied)
    places = {each.name: place for place, each in enumerate(held) if each.name}
    return recipe, [each.array for each in held], places


def _lifted(part: Any, route: list[str], name: str, dtype: Any) -> Any:
    """``part``, in which what lies at the end of ``route`` is one leaf called ``name``."""
    if not route and isinstance(part, Recipe) and part.function in (PerStep, PerPath):
        route = ["values"]
    if not route:
        if isinstance(part, _Held):
            return _Held(part.array, name)
        array = jnp.asarray(_numbers_of(part, name))
        return _Held(array.astype(jnp.result_type(dtype, 1j) if jnp.iscomplexobj(array) else dtype), name)
    parameters = inspect.signature(part.function).parameters if isinstance(part, Recipe) else {}
    if route[0] not in parameters:
        raise ValueError(f"greeks: wrt names {name!r}, but {route[0]!r} is not among {list(parameters)}.")
    args, keywords = list(part.args), dict(part.keywords)
    place = list(parameters).index(route[0])
    if place < len(args):
        args[place] = _lifted(args[place], route[1:], name, dtype)
    else:
        given = keywords.get(route[0], parameters[route[0]].default)
        keywords[route[0]] = _lifted(given, route[1:], name, dtype)
    return Recipe(part.function, tuple(args), tuple(keywords.items()))


def _numbers_of(part: Any, name: str) -> Any:
    if isinstance(part, tuple):
        return [_numbers_of(item, name) for item in part]
    if isinstance(part, _Held):
        return part.array
    if isinstance(part, Numbers):
        return part.array()
    if isinstance(part, Number):
        return part
    raise TypeError(
        f"greeks: wrt names {name!r}, which was not given as numbers. Give it a value, or name an argument "
        f"of a kernel or a law as '{name}.its_name'. For what a function captures, use jax.grad."
    )
