"""Tells an assignment that a process would ignore from one that it reads."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch_tensor0.ops._dynamo import skip_frames


def marking_construction(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wraps a constructor, which may keep any argument as an attribute while it runs."""

    @wraps(constructor)
    def construct(self: Any, /, *args: Any, **keywords: Any) -> None:
        is_nested = self._is_under_construction
        object.__setattr__(self, "_is_under_construction", True)
        constructor(self, *args, **keywords)
        object.__setattr__(self, "_is_under_construction", is_nested)

    # Dynamo may inline it, but fails on a half-built module if it starts a graph in there.
    marked: Callable[..., None] = construct
    skip_frames(marked.__code__)
    return marked


def fixed_error(owner: str, name: str, value: Any) -> AttributeError:
    remedy = f"Use .to({name}=...)." if name in ("device", "dtype") else f"Build another {owner} with it."
    return AttributeError(f"{owner}: {name} cannot become {value!r} once it is built. {remedy}")
