"""What torch is doing around a call: tracing, transforming or differentiating it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import (
    temporarily_clear_interpreter_stack,
)
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import _disable_current_modes

REAL_TYPES = (torch.Tensor, torch.nn.Parameter)

transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
outside_transforms = temporarily_clear_interpreter_stack
# Looked up once: in a tiny call, each attribute of a module shows.
_is_compiling, _is_recording = torch.compiler.is_compiling, torch.is_grad_enabled
_any_requires_grad = torch._C._any_requires_grad


def may_differentiate(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Quick, and errs towards yes: every tensor that is being traced counts."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in REAL_TYPES or (tensor.requires_grad and _is_recording())
        ):
            return True
    return forward_ad._current_level >= 0 or transforms_active()


def may_differentiate_real(tensors: Sequence[torch.Tensor]) -> bool:
    """The same, and quicker still, for tensors that are known to be plain."""
    return (
        (_any_requires_grad(*tensors) and _is_recording())
        or forward_ad._current_level >= 0
        or transforms_active()
    )


def is_unrecorded(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether the arguments of a call on ``tensors`` are sure to be forgotten once it returns."""
    return not (
        _is_compiling()
        or may_differentiate(tensors)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._is_tracing()
    )


def is_differentiated(values: Iterable[Any]) -> bool:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if transforms_active() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return True
    if not torch._C._is_fwd_grad_enabled():
        return False
    # A traced graph enters forward mode without telling forward_ad, so only the tensors know.
    with (
        nullcontext()
        if all(type(tensor) in REAL_TYPES for tensor in tensors)
        else disable_proxy_modes_tracing()
    ):
        return any(torch._unpack_dual(tensor, 0)[1] is not None for tensor in tensors)


def has_derivative(tensor: torch.Tensor) -> bool:
    """Whether this very tensor is being differentiated, rather than just met inside a transform."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return has_tangent(tensor)


def has_tangent(tensor: torch.Tensor) -> bool:
    return torch._C._is_fwd_grad_enabled() and torch._unpack_dual(tensor, 0)[1] is not None


def is_real_tensor(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is real data, and not a stand-in of a trace or a transform."""
    if torch.compiler.is_compiling() or type(tensor) not in REAL_TYPES or tensor.is_meta:
        return False
    return not _functorch.is_functorch_wrapped_tensor(tensor)


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the values of ``tensor`` now, without breaking a trace or a capture."""
    return is_real_tensor(tensor) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrappers of ``torch.func.grad`` and ``jvp``. That of ``vmap`` stays."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


@contextmanager
def outside_traces() -> Iterator[None]:
    """Tensors made here are real and plain, whatever is tracing or transforming the caller."""
    with _disable_current_modes(), outside_transforms():
        yield


def forward_mode_on() -> Any:
    """The ``jvp`` of a function runs with it off, which hides its steps from an outer ``jvp``."""
    return forward_ad._set_fwd_grad_enabled(True)
