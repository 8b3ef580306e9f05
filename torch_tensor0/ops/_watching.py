"""The private names of torch that it takes to watch operators run, and to run them again.

tests/monte_carlo/test_replay.py notices when one changes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tensor0.ops._locks import lasting_lock
from torch_tensor0.ops._modes import is_real_tensor, outside_traces
from torch_tensor0.ops._rules import Operator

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
def effects_of(operator: Any) -> Effects:
    if not isinstance(operator, Operator):
        return Effects()
    arguments = enumerate(operator._schema.arguments)
    return Effects(
        is_known=operator.namespace in ("aten", "prims", "tensor0"),
        is_view=operator.is_view,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_blank=operator.overloadpacket.__name__ in _LEAVE_MEMORY_BLANK,
        written=tuple((i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write),
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether a storage, a dtype, a shape and strides are all there is to ``tensor``."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    return is_real_tensor(tensor) and tensor.layout == torch.strided and not is_special


def with_lazy_signs(tensor: Tensor, is_conj: bool, is_neg: bool) -> Tensor:
    tensor = tensor.conj() if is_conj else tensor
    return torch._neg_view(tensor) if is_neg else tensor


def in_custom_function() -> bool:
    """Whether this is the ``forward`` of an ``autograd.Function``, which turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled()


def is_making_fx_graph() -> bool:
    return get_proxy_mode() is not None


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo would otherwise give up for good on any function that it meets under this mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """It is off already, and turning it off again would cost as much as a small operator."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watcher(operator, args, kwargs or {})


class _Uncompiled:
    """Compiled functions run eagerly while any thread is inside. Torch has one stance for all threads."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = lasting_lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_uncompiled = _Uncompiled()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Every operator of this thread goes through ``watcher``, after autograd and autocast have seen it."""
    with _uncompiled:  # A compiled kernel is no operator.
        # Entering the mode itself would also set flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(_Mode(watcher))
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def bare_operators() -> Iterator[None]:
    """Operators run as a watcher saw them: no autograd, autocast, transform or mode steps in."""
    with outside_traces(), torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        yield
