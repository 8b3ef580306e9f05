"""What torch is doing around a call: tracing, transforming or differentiating it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._private import needs, private

REAL_TYPES = (torch.Tensor, torch.nn.Parameter)
# The features that a lost name is reported for.
EVERY_CALL = "every call of its operators"
DERIVATIVES = "derivatives"
TRACING = "torch.compile, torch.export and make_fx"
_QUICK_CALLS = "the speed of small calls"
_KEPT_TENSORS = "tensors that it keeps between calls, such as Sobol directions and the plans of maps"

transforms_active: Callable[[], bool] = private("torch._C._are_functorch_transforms_active", EVERY_CALL)
is_forward_mode_on: Callable[[], bool] = private("torch._C._is_fwd_grad_enabled", EVERY_CALL)
outside_transforms = private(
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack", _KEPT_TENSORS
)
get_proxy_mode = private("torch.fx.experimental.proxy_tensor.get_proxy_mode", TRACING)
outside_proxy_modes = private("torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing", TRACING)
_outside_modes = private("torch.utils._python_dispatch._disable_current_modes", _KEPT_TENSORS)
_set_forward_mode = private("torch.autograd.forward_ad._set_fwd_grad_enabled", DERIVATIVES)
_unpack_dual = private("torch._unpack_dual", EVERY_CALL)
_is_wrapped = private("torch._C._functorch.is_functorch_wrapped_tensor", EVERY_CALL)
_any_requires_grad = private("torch._C._any_requires_grad", _QUICK_CALLS)
# Looked up once: in a tiny call, each attribute of a module shows.
_is_compiling = torch.compiler.is_compiling
_is_recording = torch.is_grad_enabled

# The short routes to an operator are taken only after a "no" from a function with this decorator. Without
# one of their names the answer is always "yes", and the general route gives the same results.
_opens_short_routes = needs(
    "torch.autograd.forward_ad._current_level",
    "torch._C._any_requires_grad",
    "torch._C._increment_version",
    "torch.ops.aten.alias.default._op",
    feature=_QUICK_CALLS,
    otherwise=lambda tensors: True,
)


@_opens_short_routes
def may_differentiate(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether a call on ``tensors`` may need derivatives. It is quick, and any traced tensor means yes."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in REAL_TYPES or (tensor.requires_grad and _is_recording())
        ):
            return True
    return forward_ad._current_level >= 0 or transforms_active()


@_opens_short_routes
def may_differentiate_real(tensors: Sequence[torch.Tensor]) -> bool:
    """A quicker ``may_differentiate``, for tensors that are known to be real data."""
    return (
        (_any_requires_grad(*tensors) and _is_recording())
        or forward_ad._current_level >= 0
        or transforms_active()
    )


@needs(
    "torch._C._len_torch_dispatch_stack",
    "torch._C._len_torch_function_stack",
    "torch._C._is_tracing",
    feature=_QUICK_CALLS,
    otherwise=lambda tensors: False,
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
    """Whether a transform is active, or a tensor among ``values`` has a gradient or a tangent."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if transforms_active() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return True
    if not is_forward_mode_on():
        return False
    # A traced graph enters forward mode without telling forward_ad, so only the tensors know.
    are_real = all(type(tensor) in REAL_TYPES for tensor in tensors)
    with nullcontext() if are_real else outside_proxy_modes():
        return any(_unpack_dual(tensor, 0)[1] is not None for tensor in tensors)


@needs("torch.autograd.forward_ad._current_level", feature=DERIVATIVES)
def may_take_derivatives() -> bool:
    """Whether any tensor at all could be differentiated now, such as one that a user's function captures."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0 or transforms_active()


# It is a constant, since Dynamo 2.11 always says yes if it traces the question.
@constant_under_compile
def may_be_differentiated_later() -> bool:
    """Whether ``torch.export`` is at work. Its program has derivatives even if it was made under no_grad."""
    return torch.compiler.is_exporting()


def has_derivative(tensor: torch.Tensor) -> bool:
    """Whether this very tensor is being differentiated, rather than just met inside a transform."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor)


def has_tangent(tensor: torch.Tensor) -> bool:
    return is_forward_mode_on() and _unpack_dual(tensor, 0)[1] is not None


def is_real_tensor(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is real data, and not a stand-in of a trace or a transform."""
    return not _is_compiling() and holds_data(tensor)


def holds_data(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` has data of its own, even while a compiler is tracing the caller."""
    return type(tensor) in REAL_TYPES and not tensor.is_meta and not _is_wrapped(tensor)


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the values of ``tensor`` now, without breaking a trace or a capture."""
    return is_real_tensor(tensor) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


@needs(
    "torch._C._functorch.is_gradtrackingtensor",
    "torch._C._functorch.get_unwrapped",
    feature="checks of values that torch.func may have wrapped",
)
def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor`` without the wrappers of ``torch.func.grad`` and ``jvp``. A wrapper of ``vmap`` stays."""
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


@contextmanager
def outside_traces() -> Iterator[None]:
    """Tensors made here are real data, whatever is tracing or transforming the caller."""
    with _outside_modes(), outside_transforms():
        yield


def forward_mode_on() -> Any:
    """A context with forward mode on. A function's ``jvp`` runs without, hidden from an outer ``jvp``."""
    return _set_forward_mode(True)


@needs(
    "torch._C._functorch.is_batchedtensor",
    "torch._C._functorch.maybe_get_level",
    "torch._C._functorch._unwrap_batched",
    "torch._C._functorch._add_batch_dim",
    feature=DERIVATIVES,
)
def primal_of(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor`` without its tangent. An outer ``jvp`` still sees it move."""
    if torch._C._functorch.is_batchedtensor(tensor):  # Torch has no rule for vmap here.
        level = torch._C._functorch.maybe_get_level(tensor)
        members, axis = torch._C._functorch._unwrap_batched(tensor, level)
        assert axis is not None
        return torch._C._functorch._add_batch_dim(primal_of(members), axis, level)
    primal: torch.Tensor = _unpack_dual(tensor, 0)[0]
    return primal


def can_read(tensor: torch.Tensor) -> bool:
    """Whether Python may branch on the values of ``tensor``, which a transform may have wrapped."""
    return not torch.compiler.is_compiling() and is_readable(unwrapped(tensor))
