"""Watching operators as they run, and running them again."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.ops._dynamo import never_compiled, once_dynamo_is_imported
from torch_tensor0.ops._locks import lasting_lock
from torch_tensor0.ops._modes import get_proxy_mode, is_forward_mode_on, is_real_tensor, outside_traces
from torch_tensor0.ops._private import needs, private

_WATCHING = "gradients in chunks, and laws that torch draws"
_REPLAY = "gradients in chunks"
_DispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode", _WATCHING)
_without_function_modes = private("torch._C.DisableTorchFunction", _WATCHING)

# It takes an operator, its arguments and its keywords, and gives the operator's result.
Watcher = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_LEAVE_MEMORY_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Effects(NamedTuple):
    """What an operator's schema says that it does."""

    is_known: bool = False  # It is torch's or ours, so it does nothing else.
    is_view: bool = False
    is_random: bool = False
    is_blank: bool = False  # Its result is memory that nothing has written yet.
    written: tuple[tuple[int, str], ...] = ()  # The positions and names of the arguments that it writes.


@cache
@needs("torch._ops.OpOverload", "torch.ops.aten.alias.default._schema", feature=_REPLAY)
def effects_of(operator: Any) -> Effects:
    if not isinstance(operator, torch._ops.OpOverload):
        return Effects()
    arguments = enumerate(operator._schema.arguments)
    return Effects(
        is_known=operator.namespace in ("aten", "prims", "tensor0"),
        is_view=operator.is_view,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_blank=operator.overloadpacket.__name__ in _LEAVE_MEMORY_BLANK,
        written=tuple((i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write),
    )


@cache
@needs("torch.ops.aten.alias.default._schema", feature="derivatives, traces and sdeint")
def signature_of(operator: Any) -> dict[str, Any]:
    """The names of an operator's arguments in their order, each with its default or None."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


@needs("torch.Tensor._is_zerotensor", feature=_REPLAY)
def is_dense(tensor: Tensor) -> bool:
    """Whether a storage, a dtype, a shape and strides are all there is to ``tensor``."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    return is_real_tensor(tensor) and tensor.layout == torch.strided and not is_special


@needs("torch._neg_view", feature=_REPLAY)
def with_lazy_signs(tensor: Tensor, is_conj: bool, is_neg: bool) -> Tensor:
    tensor = tensor.conj() if is_conj else tensor
    return torch._neg_view(tensor) if is_neg else tensor


def in_custom_function() -> bool:
    """Whether this is the ``forward`` of an ``autograd.Function``, which turns forward mode off."""
    return not is_forward_mode_on()


def is_making_fx_graph() -> bool:
    return get_proxy_mode() is not None


def is_traced() -> bool:
    """Whether operators go into a graph. Some versions of torch say so only while Dynamo is at work."""
    return torch.compiler.is_compiling() or is_making_fx_graph()


class _Mode(_DispatchMode):  # type: ignore[misc, valid-type]
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """On a "no", Dynamo gives up for good on any function that it meets under this mode."""
        return _uncompiled.is_in_force

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would import Dynamo to turn it off, at the cost of a small operator for each call."""
        return False

    @never_compiled
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An operator of TorchScript would else reach the modes of functions, as if Python had called it.
        with _without_function_modes():
            return self.watcher(operator, args, kwargs or {})


class _Uncompiled:
    """Compiled functions run eagerly while any thread is inside. Torch has one stance for all threads."""

    def __init__(self) -> None:
        self._lock = lasting_lock()
        self._users = 0
        self._stance = ExitStack()
        self._has_dynamo = False
        self.is_in_force = False

    def __enter__(self) -> None:
        with self._lock:
            self._enforce()
            self._users += 1

    def notice_dynamo(self) -> None:
        """Setting a stance would import Dynamo, so it waits for this. A watched function may import it."""
        with self._lock:
            self._has_dynamo = True
            if self._users:
                self._enforce()

    def _enforce(self) -> None:
        if self._has_dynamo and not self.is_in_force:
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self.is_in_force = True

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()
                self.is_in_force = False


_uncompiled = _Uncompiled()


@cache
def _follow_dynamo() -> None:
    once_dynamo_is_imported(_uncompiled.notice_dynamo)


def uncompiled() -> AbstractContextManager[None]:
    """A context in which compiled functions run eagerly, and stay compiled for later calls."""
    _follow_dynamo()
    return _uncompiled


@contextmanager
@needs("torch._C._push_on_torch_dispatch_stack", "torch._C._pop_torch_dispatch_stack", feature=_WATCHING)
def intercepting(watcher: Watcher) -> Iterator[None]:
    """Every operator of this thread goes through ``watcher``, after autograd and autocast have seen it."""
    # Entering the mode itself would also set flags that all threads share.
    torch._C._push_on_torch_dispatch_stack(_Mode(watcher))
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """``intercepting``, while compiled functions run eagerly, and stay compiled for later calls."""
    with uncompiled(), intercepting(watcher):  # A compiled kernel is no operator.
        yield


@contextmanager
@needs("torch._C._DisableAutocast", feature=_REPLAY)
def bare_operators() -> Iterator[None]:
    """Operators run as a watcher saw them: no autograd, autocast, transform or mode steps in."""
    with outside_traces(), torch.no_grad(), torch._C._DisableAutocast(), _without_function_modes():
        yield
