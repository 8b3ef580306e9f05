"""Calling our operators, and registering their rules with torch's dispatcher.

``torch.library.register_autograd`` has no forward mode: under it ``torch.func.jvp`` silently returns zeros
and ``torch.func.grad`` raises. So derivatives are registered the way torch's own operators get them, as a
kernel on the Autograd key that records one level of differentiation and redispatches.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias

import torch
from torch.utils.checkpoint import CheckpointPolicy

from torch_tensor0.ops._dtensor import is_dtensor, prepare_for_dtensors
from torch_tensor0.ops._errors import NATIVE_ERRORS, reraise_typed
from torch_tensor0.ops._library import LIBRARY
from torch_tensor0.ops._modes import (
    DERIVATIVES,
    EVERY_CALL,
    REAL_TYPES,
    forward_mode_on,
    get_proxy_mode,
    is_differentiated,
    may_differentiate,
)
from torch_tensor0.ops._private import needs, private
from torch_tensor0.ops._randomness import keep_keys_for_backward
from torch_tensor0.ops._watching import signature_of

Operator: TypeAlias = "torch._ops.OpOverload[..., Any]"

_WRITES = "operators that write in place"
_SkipAutograd = private("torch._C._AutoDispatchBelowAutograd", EVERY_CALL)
_SkipVersionCount = private("torch._C._AutoDispatchBelowADInplaceOrView", _WRITES)
_increment_version = private("torch._C._increment_version", _WRITES)
_OneLevelFunction = private("torch.autograd.function._SingleLevelFunction", DERIVATIVES)
_one_level_allowed = private("torch._functorch.utils.enable_single_level_autograd_function", DERIVATIVES)
_current_transform = private("torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter", "vmap")
_is_compiling = torch.compiler.is_compiling  # In a tiny call, each attribute of a module shows.


def call(operator: Operator, tensors: Iterable[torch.Tensor | None], *args: Any) -> Any:
    """``operator(*args)``, sparing it the trip through Python's Autograd kernel if ``tensors`` allow."""
    if _is_compiling():
        return operator(*args)
    try:
        if may_differentiate(tensors):
            # Inference mode skips the Autograd kernel, which otherwise does this and types the errors.
            if torch.is_inference_mode_enabled():
                prepare_for_dtensors(args)
            return operator(*args)
        with _SkipAutograd():
            return operator._op(*args)
    except NATIVE_ERRORS as error:
        reraise_typed(error)


def call_bare(operator: Operator, *args: Any) -> Any:
    """``operator(*args)`` below autograd. Nothing may be compiling, and ``may_differentiate`` said no."""
    try:
        with _SkipAutograd():
            return operator._op(*args)
    except NATIVE_ERRORS as error:
        reraise_typed(error)


def call_in_place(
    operator: Operator, written: torch.Tensor, tensors: Iterable[torch.Tensor | None], *args: Any
) -> None:
    """``call`` for an operator that writes, which is also spared the kernel that counts the write."""
    if _is_compiling():
        operator(*args)
        return
    try:
        if may_differentiate(tensors) or written.is_inference():
            operator(*args)
            return
        with _SkipVersionCount():
            operator._op(*args)
    except NATIVE_ERRORS as error:
        reraise_typed(error)
    _increment_version((written,))


def sum_of_tangents(*terms: torch.Tensor | None) -> torch.Tensor:
    present = [term for term in terms if term is not None]
    with forward_mode_on():
        return sum(present[1:], present[0])


class Derivatives(_OneLevelFunction):  # type: ignore[misc, valid-type]
    """The derivative rules of one operator: subclasses add ``setup_context``, ``backward`` and ``jvp``.

    The rules see the operator's arguments as ``flatten`` arranges them, after a first that is the dispatch
    key set. A result that is a list reaches them as a tuple.
    """

    operator: ClassVar[Operator]

    @staticmethod
    def flatten(*args: Any) -> Sequence[Any]:
        """Autograd only follows tensors that are arguments themselves, not those inside a list."""
        return args

    @staticmethod
    def unflatten(*flat: Any) -> Sequence[Any]:
        return flat


@needs("torch._C._after_autograd_keyset", feature=DERIVATIVES)
def _below_autograd(operator: Operator, keyset: Any, args: Sequence[Any]) -> Any:
    try:
        with _SkipAutograd():
            return operator.redispatch(keyset & torch._C._after_autograd_keyset, *args)
    except NATIVE_ERRORS as error:
        reraise_typed(error)


def with_defaults(operator: Operator) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Restores the trailing arguments that the dispatcher leaves out when they equal their defaults."""
    defaults = cache(lambda: tuple(signature_of(operator).values()))
    return lambda args: args + defaults()[len(args) :]


def register_in_place(operator: Operator, written: int, differentiable: Callable[..., None]) -> None:
    """``operator`` writes argument ``written``. Under autograd, ``differentiable`` stands in for it."""
    complete = with_defaults(operator)

    def kernel(keyset: Any, *args: Any) -> None:
        # DTensor has no rules for an operator that returns nothing.
        if is_differentiated(args) or is_dtensor(args[written]):
            differentiable(*complete(args))
        else:
            _below_autograd(operator, keyset, args)

    @needs("torch._C._after_ADInplaceOrView_keyset", feature=_WRITES)
    def count_write(keyset: Any, *args: Any) -> None:
        torch.autograd.graph.increment_version(args[written])
        with _SkipVersionCount():
            operator.redispatch(keyset & torch._C._after_ADInplaceOrView_keyset, *args)

    # Torch's own fallback for lazy views expects an operator that writes to return what it wrote.
    def resolve_views(*args: Any) -> None:
        resolved = [
            arg.resolve_conj().resolve_neg() if isinstance(arg, torch.Tensor) else arg for arg in args
        ]
        operator(*resolved)
        if args[written].is_conj() or args[written].is_neg():
            args[written].copy_(resolved[written])

    LIBRARY.impl(operator, kernel, "Autograd", with_keyset=True)
    LIBRARY.impl(operator, count_write, "ADInplaceOrView", with_keyset=True)
    for key in ("Conjugate", "Negative"):
        LIBRARY.impl(operator, resolve_views, key)


def register_derivatives(rules: type[Derivatives]) -> type[Derivatives]:
    """A class decorator that makes ``rules`` the Autograd kernel of their operator."""
    operator = rules.operator
    complete = with_defaults(operator)

    def forward(keyset: Any, *flat: Any) -> Any:
        # Applying a function turns both modes off, but outer torch.func levels still have to record.
        with torch.enable_grad(), forward_mode_on():
            result = _below_autograd(operator, keyset, rules.unflatten(*flat))
        return tuple(result) if isinstance(result, list) else result

    @needs("torch.autograd.function._SingleLevelFunction", feature=DERIVATIVES)
    def record(keyset: Any, *flat: Any) -> Any:
        with _one_level_allowed():
            return rules.apply(keyset, *flat)

    def kernel(keyset: Any, *args: Any) -> Any:
        args = complete(args)
        flat = rules.flatten(*args)
        tensors = [value for value in flat if isinstance(value, torch.Tensor)]
        if not (may_differentiate(tensors) or is_differentiated(tensors)):
            return _below_autograd(operator, keyset, args)
        if any(type(tensor) not in REAL_TYPES for tensor in tensors):
            prepare_for_dtensors(tensors)
            is_being_compiled = get_proxy_mode() is not None and not torch.compiler.is_exporting()
            if is_being_compiled and "key" in signature_of(operator):
                keep_keys_for_backward()
        result = record(keyset, *flat)
        return list(result) if isinstance(result, tuple) else result

    rules.forward = staticmethod(forward)
    LIBRARY.impl(operator, kernel, "Autograd", with_keyset=True)
    return rules


def register_never_recomputed(operator: Operator) -> None:
    """Have a compiled backward pass keep the result of ``operator``, even inside a checkpointed region.

    The compiler would otherwise call it again, on an argument that the forward pass has changed since.
    """

    def kernel(keyset: Any, *args: Any) -> Any:
        tracer = get_proxy_mode()
        before = len(tracer.tracer.graph.nodes) if tracer else 0
        result = _below_autograd(operator, keyset, args)
        for node in list(tracer.tracer.graph.nodes)[before:] if tracer else ():
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return result

    LIBRARY.impl(operator, kernel, "Autograd", with_keyset=True)


def register_random_vmap(operator: Operator, different: Callable[..., torch.Tensor]) -> None:
    """Under ``vmap(randomness="different")``, ``different(batch_size, *args)`` gives the batched result.

    An ordinary vmap rule is never asked when no argument is batched.
    """

    @needs(
        "torch._C.DispatchKeySet",
        "torch._C._parse_dispatch_key",
        "torch._C._ExcludeDispatchKeyGuard",
        "torch._C._functorch.maybe_get_level",
        "torch._C._functorch._add_batch_dim",
        feature="vmap of a seeded process",
    )
    def kernel(*args: torch.Tensor) -> Any:
        level = _current_transform()
        mode = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("FuncTorchVmapMode"))  # type: ignore[arg-type]
        batched = any(torch._C._functorch.maybe_get_level(tensor) == level.level() for tensor in args)
        with torch._C._ExcludeDispatchKeyGuard(mode):
            if batched or level.randomness() != "different":
                return operator(*args)
        with level.lower():
            result = different(level.batch_size(), *args)
        return torch._C._functorch._add_batch_dim(result, 0, level.level())

    LIBRARY.impl(operator, kernel, "FuncTorchVmapMode")
