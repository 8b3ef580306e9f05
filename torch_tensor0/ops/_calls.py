"""Watching torch's functions as they are called, above autograd and the transforms of ``torch.func``."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._history import base_of
from torch_tensor0.ops._modes import REAL_TYPES, has_tangent, outside_proxy_modes
from torch_tensor0.ops._private import do_nothing, needs, private
from torch_tensor0.ops._watching import Watcher, uncompiled

_JUMPS = "derivatives of a mean across jumps and kinks"
_level_of = private("torch._C._functorch.maybe_get_level", _JUMPS)
_unwrapped_once = private("torch._C._functorch.get_unwrapped", _JUMPS)
_interpreters = private("torch._C._functorch.get_interpreter_stack", f"{_JUMPS}, and of Krylov solvers")
# The mode that sees the next call of a torch function first, or None.
innermost_mode = private("torch.overrides._get_current_function_mode", "payoffs in jax.numpy")
# The derivatives that are no transforms. Those that are have their level, from 1 on.
BACKWARD, FORWARD = 0, -1


class _Mode(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watcher(function, args, kwargs or {})


@contextmanager
def watching_calls(watcher: Watcher) -> Iterator[None]:
    """Every function of torch that this thread calls goes through ``watcher``. Compiled ones run eagerly."""
    with nullcontext() if torch.compiler.is_compiling() else uncompiled(), _Mode(watcher):
        yield


def transform_level() -> int:
    """How many transforms of ``torch.func`` are active."""
    return len(_interpreters() or ())


def at_level(tensor: Tensor, level: int) -> Tensor:
    """``tensor`` without the wrappers of the transforms inside ``level``."""
    while _level_of(tensor) > level:
        tensor = _unwrapped_once(tensor)
    return tensor


def has_only_vmaps_inside(level: int) -> bool:
    return all(each.key().name == "Vmap" for each in (_interpreters() or ())[level:])


@needs("torch._C._functorch._unwrap_batched", "torch._C._functorch._add_batch_dim", feature=_JUMPS)
def outside_vmaps(tensor: Tensor, level: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """``tensor`` with the axes of the vmaps inside ``level`` in front, and the way back for one like it."""
    levels = []
    while (own := _level_of(tensor)) > level:
        tensor, axis = torch._C._functorch._unwrap_batched(tensor, own)
        assert axis is not None
        tensor = tensor.movedim(axis, 0)
        levels.append(own)

    def back(like: Tensor) -> Tensor:
        for own in reversed(levels):
            like = torch._C._functorch._add_batch_dim(like, 0, own)
        return like

    return tensor, back


def owner_of(tensor: Tensor) -> Tensor:
    """The tensor whose memory ``tensor`` views or wraps, which may be itself."""
    return base_of(at_level(tensor, 0))


def derivatives_of(tensors: Iterable[Tensor]) -> set[int]:
    """The derivatives that may be taken of what is now made from ``tensors``."""
    found = set()
    is_recording = torch.is_grad_enabled()
    for tensor in tensors:
        while (level := _level_of(tensor)) > 0:
            is_forward = _interpreters()[level - 1].key().name == "Jvp"
            if is_forward or (is_recording and tensor.requires_grad):
                found.add(level)
            tensor = _unwrapped_once(tensor)
        if is_recording and tensor.requires_grad:
            found.add(BACKWARD)
        with nullcontext() if type(tensor) in REAL_TYPES else outside_proxy_modes():
            if not _interpreters() and has_tangent(tensor):
                found.add(FORWARD)
    return found


def call_past_dynamo(
    wrapper: Callable[..., Any], options: dict[str, Any], function: Callable[..., Any], *args: Tensor
) -> Any:
    """``wrapper(function, **options)(*args)``, of which Dynamo traces ``function`` alone.

    The wrapper is plain Python. It runs when the graph does, or is traced for its derivatives, and then gets
    the graph of ``function``. That takes ``args`` and what it captures, and gives a flat tuple.
    """
    _require_dynamo_names()
    with_effects = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    bypass = torch._higher_order_ops.wrap.dynamo_bypassing_wrapper
    return bypass(partial(wrapper, **options), lambda *given: with_effects(function, *given), *args)


@constant_under_compile
def _require_dynamo_names() -> None:
    """Not a decorator, since looking these names up imports Dynamo."""
    checked = needs(
        "torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer",
        "torch._higher_order_ops.wrap.dynamo_bypassing_wrapper",
        feature="torch.compile of an expectation",
    )
    checked(do_nothing)()
