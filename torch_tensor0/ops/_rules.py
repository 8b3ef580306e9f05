"""Calling our operators, and registering their rules with torch's dispatcher.

``torch.library.register_autograd`` has no forward mode: under it ``torch.func.jvp`` silently returns zeros
and ``torch.func.grad`` raises. So derivatives are registered the way torch's own operators get them, as a
kernel on the Autograd key that records one level of differentiation and redispatches.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from torch_tensor0.ops._errors import reraise_typed
from torch_tensor0.ops._library import LIBRARY
from torch_tensor0.ops._modes import REAL_TYPES, forward_mode_on, is_differentiated, may_differentiate
from torch_tensor0.ops._randomness import keep_keys_for_backward

Operator = torch._ops.OpOverload
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset

# Looked up once: in a tiny call, each attribute of a module shows.
_is_compiling = torch.compiler.is_compiling
_SkipAutograd = torch._C._AutoDispatchBelowAutograd
_SkipVersionCount = torch._C._AutoDispatchBelowADInplaceOrView
_increment_version = torch._C._increment_version


def call(operator: Operator, tensors: Iterable[torch.Tensor | None], *args: Any) -> Any:
    """``operator(*args)``, sparing it the trip through Python's Autograd kernel if ``tensors`` allow."""
    if _is_compiling() or may_differentiate(tensors):
        return operator(*args)
    try:
        with _SkipAutograd():
            return operator._op(*args)
    except RuntimeError as error:
        reraise_typed(error)


def call_bare(operator: Operator, *args: Any) -> Any:
    """``call`` for one who knows that nothing is compiled or differentiated."""
    try:
        with _SkipAutograd():
            return operator._op(*args)
    except RuntimeError as error:
        reraise_typed(error)


def call_in_place(
    operator: Operator, written: torch.Tensor, tensors: Iterable[torch.Tensor | None], *args: Any
) -> None:
    """The same for an operator that writes, which is also spared the kernel that counts the write."""
    if _is_compiling() or may_differentiate(tensors) or written.is_inference():
        operator(*args)
        return
    try:
        with _SkipVersionCount():
            operator._op(*args)
    except RuntimeError as error:
        reraise_typed(error)
    _increment_version((written,))


def sum_of_tangents(*terms: torch.Tensor | None) -> torch.Tensor:
    present = [term for term in terms if term is not None]
    with forward_mode_on():
        return sum(present[1:], present[0])


def key_sharding_by_every_argument(operator: Operator, first: int) -> None:
    """DTensor would remember a result's shape by the tensors and integers of a call, not by its strings."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[operator] = RuntimeSchemaInfo(
        first, needs_pytree=True
    )


class Derivatives(_SingleLevelFunction):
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


def _below_autograd(operator: Operator, keyset: Any, args: Sequence[Any]) -> Any:
    try:
        with _SkipAutograd():
            return operator.redispatch(keyset & _BELOW_AUTOGRAD, *args)
    except RuntimeError as error:
        reraise_typed(error)


def with_defaults(operator: Operator) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Restores the trailing arguments that the dispatcher leaves out when they equal their defaults."""
    defaults = tuple(argument.default_value for argument in operator._schema.arguments)
    return lambda args: args + defaults[len(args) :]


def register_in_place(operator: Operator, written: int, differentiable: Callable[..., None]) -> None:
    """``operator`` writes argument ``written``. Under autograd, ``differentiable`` stands in for it."""
    complete = with_defaults(operator)

    def kernel(keyset: Any, *args: Any) -> None:
        # DTensor has no rules for an operator that returns nothing.
        if is_differentiated(args) or hasattr(args[written], "device_mesh"):
            differentiable(*complete(args))
        else:
            _below_autograd(operator, keyset, args)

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
    operator = rules.operator
    complete = with_defaults(operator)
    operator_takes_key = any(argument.name == "key" for argument in operator._schema.arguments)

    def forward(keyset: Any, *flat: Any) -> Any:
        # Applying a function turns both modes off, but outer torch.func levels still have to record.
        with torch.enable_grad(), forward_mode_on():
            result = _below_autograd(operator, keyset, rules.unflatten(*flat))
        return tuple(result) if isinstance(result, list) else result

    def kernel(keyset: Any, *args: Any) -> Any:
        args = complete(args)
        flat = rules.flatten(*args)
        tensors = [value for value in flat if isinstance(value, torch.Tensor)]
        if not (may_differentiate(tensors) or is_differentiated(tensors)):
            return _below_autograd(operator, keyset, args)
        if operator_takes_key and type(tensors[0]) not in REAL_TYPES:  # It is being traced.
            keep_keys_for_backward()
        with enable_single_level_autograd_function():
            result = rules.apply(keyset, *flat)  # type: ignore[attr-defined]
        return list(result) if isinstance(result, tuple) else result

    rules.forward = staticmethod(forward)  # type: ignore[method-assign]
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

    def kernel(*args: torch.Tensor) -> Any:
        level: Any = retrieve_current_functorch_interpreter()
        mode = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("FuncTorchVmapMode"))  # type: ignore[arg-type]
        batched = any(_functorch.maybe_get_level(tensor) == level.level() for tensor in args)
        with torch._C._ExcludeDispatchKeyGuard(mode):
            if batched or level.randomness() != "different":
                return operator(*args)
        with level.lower():
            result = different(level.batch_size(), *args)
        return _functorch._add_batch_dim(result, 0, level.level())

    LIBRARY.impl(operator, kernel, "FuncTorchVmapMode")
