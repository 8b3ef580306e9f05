"""The bounded caches of plans."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_CACHES: dict[str, Any] = {}


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


def cached(entries: int) -> Callable[[_Function], _Function]:
    """An ``lru_cache`` of this many entries, which ``cache_info`` and ``clear_caches`` know of."""

    def decorate(function: _Function) -> _Function:
        memo = _CACHES[function.__name__.lstrip("_")] = lru_cache(maxsize=entries)(function)
        return cast(_Function, memo)

    return decorate


def cache_info() -> dict[str, CacheInfo]:
    """The ``(hits, misses, maxsize, currsize)`` of each cache of plans and recoupling data, by name."""
    return {name: CacheInfo(*cache.cache_info()) for name, cache in _CACHES.items()}


def clear_caches() -> None:
    """Empties the caches of plans and recoupling data, which fill again as they are needed."""
    for cache in _CACHES.values():
        cache.cache_clear()
