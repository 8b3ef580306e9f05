"""Tells an assignment that a process would ignore from one that it reads."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch_tensor0.ops._dynamo import constant_under_compile

_COMMON = ("device", "dtype", "times", "statistics", "sampler", "n")


@constant_under_compile
def arguments_of(model: type) -> tuple[str, ...]:
    """The names that our constructor of ``model`` takes. A user's subclass decides about its own."""
    ours = next(kind for kind in model.__mro__ if kind.__module__.startswith("torch_tensor0."))
    return *(name for name in inspect.signature(ours).parameters if name != "common"), *_COMMON


def marking_construction(constructor: Callable[..., None]) -> Callable[..., None]:
    """A constructor, ours or a user's, may keep any argument as an attribute."""

    @wraps(constructor)
    def construct(self: Any, /, *args: Any, **keywords: Any) -> None:
        is_nested = self._is_under_construction
        object.__setattr__(self, "_is_under_construction", True)
        constructor(self, *args, **keywords)
        object.__setattr__(self, "_is_under_construction", is_nested)

    return construct


def fixed_error(owner: str, name: str, value: Any) -> AttributeError:
    remedy = f"Use .to({name}=...)." if name in ("device", "dtype") else f"Build another {owner} with it."
    return AttributeError(f"{owner}: {name} cannot become {value!r} once it is built. {remedy}")
