"""The caches of plans, which share one bound in bytes: half for those here, and half for the native ones.

When they are full, entries go at random. A sweep along a chain is a cycle, and dropping the least recently
used entry would miss at every step of a cycle that is only a little too long to fit.
"""

import random
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._library import native
from torch_tensor0.ops._locks import lasting_lock

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ENTRY_BYTES = 200  # Its place in a dictionary, and in the list of all entries.
_ABSENT = object()


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


class _Cache:
    __slots__ = ("entries", "hits", "misses", "size")

    def __init__(self) -> None:
        self.entries: dict[Any, Any] = {}
        self.hits = self.misses = self.size = 0


class _Store:
    """All entries of all caches. Looking one up takes no lock."""

    def __init__(self) -> None:
        self.caches: dict[str, _Cache] = {}
        self.limit = native.plan_limit()
        self.size = 0
        self.held: list[tuple[_Cache, Any, int]] = []
        self.chooser = random.Random(0)
        self.lock = lasting_lock()

    def keep(self, cache: _Cache, key: Any, value: Any) -> Any:
        """``value``, or the equal one that another thread has stored meanwhile."""
        size = _ENTRY_BYTES + native.bytes_of((key, value))
        with self.lock:
            if size > self.limit:
                return value
            if self.size + size > self.limit:
                self.shrink_to(self.limit - size)
            count = len(cache.entries)
            value = cache.entries.setdefault(key, value)
            if len(cache.entries) > count:
                self.held.append((cache, key, size))
                cache.size += size
                self.size += size
        return value

    def shrink_to(self, room: int) -> None:
        held = self.held
        while self.size > room and held:
            place = self.chooser.randrange(len(held))
            held[place], held[-1] = held[-1], held[place]
            cache, key, size = held.pop()
            cache.size -= size
            self.size -= size
            del cache.entries[key]


_store = _Store()


def cached(function: _Function) -> _Function:
    """Remembers the results of ``function`` by its arguments, within the bound of ``set_cache_limit``.

    An entry is weighed once, when it is made. A class that holds native memory, or that fills itself later,
    states its bytes by ``__sizeof__`` or ``nbytes``.
    """
    cache = _store.caches[function.__name__.lstrip("_")] = _Cache()
    find = cache.entries.get

    @wraps(function)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        key = (args, _ABSENT, *kwargs.items()) if kwargs else args
        value = find(key, _ABSENT)
        if value is not _ABSENT:
            cache.hits += 1
            return value
        cache.misses += 1
        return _store.keep(cache, key, function(*args, **kwargs))

    return cast(_Function, remembering)


def set_cache_limit(nbytes: int) -> int:
    """Bounds the memory of all caches of plans together, and returns the bound that held before.

    It is 1 GiB at first. What does not fit is dropped at once, and planned again when it is needed, so the
    bound changes speed and never results.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> before = t0.set_cache_limit(4 * 2**30)
        >>> t0.set_cache_limit(before) // 2**30
        4
    """
    limit = as_int_within("set_cache_limit: nbytes", nbytes, 0, 2**62)
    with _store.lock:
        before = _total_limit()
        _store.limit = limit // 2
        _store.shrink_to(_store.limit)
        native.set_plan_limit(limit - _store.limit)
    return before


def _total_limit() -> int:
    return _store.limit + native.plan_limit()


def cache_info() -> dict[str, CacheInfo]:
    """The ``(hits, misses, maxsize, currsize)`` of each cache of plans and recoupling data, by name.

    The sizes are in bytes. The caches share their ``maxsize``: see :func:`set_cache_limit`.
    """
    usage = [(name, cache.hits, cache.misses, cache.size) for name, cache in _store.caches.items()]
    limit, infos = _total_limit(), dict[str, CacheInfo]()
    for name, hits, misses, size in usage + native.plan_usage():
        others = infos.get(name, CacheInfo(0, 0, limit, 0))  # Native caches may share a name.
        infos[name] = CacheInfo(others.hits + hits, others.misses + misses, limit, others.currsize + size)
    return infos


def clear_caches() -> None:
    """Empties the caches of plans and recoupling data, which fill again as they are needed."""
    with _store.lock:
        native.clear_plans()
        _store.held.clear()
        _store.size = 0
        for cache in _store.caches.values():
            cache.entries.clear()
            cache.hits = cache.misses = cache.size = 0
