"""Lets a pass see the user's functions that are called while paths are stepped in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from torch_tensor0.sampling.windows._watcher import Watcher

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_steps(watcher: Watcher) -> Iterator[None]:
    """A context in which ``watcher`` sees each ``call_in_step``."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def call_in_step(function: Callable[[], Any], state: Tensor, is_plain: bool) -> Any:
    """``function()``, which reads ``state``. It ``is_plain`` unless the scheme needs its slope too."""
    watcher = _watcher.get()
    if watcher is None:
        return function()
    result = watcher.follow(function, [state], None if is_plain else ", of which the scheme needs a slope")
    watcher.lasting |= watcher.jumps_behind(result)
    return result
