"""Every private name of torch that we use. tests/test_torch_internals.py notices when one changes.

``torch.library.register_autograd`` has no forward mode: under it ``torch.func.jvp`` silently returns zeros
and ``torch.func.grad`` raises. So derivatives are registered the way torch's own operators get them, as a
kernel on the Autograd key that records one level of differentiation and redispatches.
"""

import operator as builtin_operators
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch._C import _functorch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
    temporarily_clear_interpreter_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import (
    GetAttrKey,
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from torch.utils.checkpoint import CheckpointPolicy

from torch_tensor0.ops._errors import reraise_typed
from torch_tensor0.ops._library import LIBRARY
from torch_tensor0.ops._torch_randomness import keep_keys_for_backward

__all__ = [
    "GetAttrKey",
    "register_pytree_node",
    "set_eval_frame",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]

Operator = torch._ops.OpOverload
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset

transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
outside_transforms = temporarily_clear_interpreter_stack
# Looked up once: in a tiny call, each attribute of a module shows.
_is_compiling, _is_recording = torch.compiler.is_compiling, torch.is_grad_enabled
_SkipAutograd = torch._C._AutoDispatchBelowAutograd
_SkipVersionCount = torch._C._AutoDispatchBelowADInplaceOrView
_any_requires_grad = torch._C._any_requires_grad
_increment_version = torch._C._increment_version


def _may_differentiate(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Quick, and errs towards yes: every tensor that is being traced counts."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or (tensor.requires_grad and _is_recording())):
            return True
    return forward_ad._current_level >= 0 or transforms_active()


def may_differentiate_plain(tensors: Sequence[torch.Tensor]) -> bool:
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
        or _may_differentiate(tensors)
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
        nullcontext() if all(type(tensor) in _PLAIN for tensor in tensors) else disable_proxy_modes_tracing()
    ):
        return any(torch._unpack_dual(tensor, 0)[1] is not None for tensor in tensors)


def has_derivative(tensor: torch.Tensor) -> bool:
    """Whether this very tensor is being differentiated, rather than just met inside a transform."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return has_tangent(tensor)


def has_tangent(tensor: torch.Tensor) -> bool:
    return torch._C._is_fwd_grad_enabled() and torch._unpack_dual(tensor, 0)[1] is not None


def call(operator: Operator, tensors: Iterable[torch.Tensor | None], *args: Any) -> Any:
    """``operator(*args)``, sparing it the trip through Python's Autograd kernel if ``tensors`` allow."""
    if _is_compiling() or _may_differentiate(tensors):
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
    if _is_compiling() or _may_differentiate(tensors) or written.is_inference():
        operator(*args)
        return
    try:
        with _SkipVersionCount():
            operator._op(*args)
    except RuntimeError as error:
        reraise_typed(error)
    _increment_version((written,))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is real data, and not a stand-in of a trace or a transform."""
    if torch.compiler.is_compiling() or type(tensor) not in _PLAIN or tensor.is_meta:
        return False
    return not _functorch.is_functorch_wrapped_tensor(tensor)


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the values of ``tensor`` now, without breaking a trace or a capture."""
    return is_plain(tensor) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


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


def sum_of_tangents(*terms: torch.Tensor | None) -> torch.Tensor:
    present = [term for term in terms if term is not None]
    with forward_mode_on():
        return sum(present[1:], present[0])


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that ``tensor`` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def operand_behind(result: torch.Tensor, step: str, place: int = 0) -> torch.Tensor | None:
    """The operand at ``place`` of the ``step``, such as ``"Mul"``, that autograd recorded for ``result``.

    None unless that operand needs a gradient, and is a leaf or was taken from one by indexing.
    """
    if not is_plain(result) or result.grad_fn is None or result.grad_fn.name() != f"{step}Backward0":
        return None
    with torch.enable_grad():
        return _indexed_leaf(*result.grad_fn.next_functions[place])


def _indexed_leaf(node: Any, output: int) -> torch.Tensor | None:
    def signed(index: int) -> int:
        return index - 2**64 if index >= 2**63 else index

    if hasattr(node, "variable"):
        return node.variable
    kind = "" if node is None else node.name().removesuffix("Backward0")
    source = _indexed_leaf(*node.next_functions[0]) if kind in ("Select", "Unbind", "Slice") else None
    if source is None:
        return None
    axis = signed(node._saved_dim)
    if kind == "Slice":
        return torch.ops.aten.slice(
            source, axis, signed(node._saved_start), signed(node._saved_end), node._saved_step
        )
    return source.select(axis, signed(node._saved_index) if kind == "Select" else output)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def key_sharding_by_every_argument(operator: Operator, first: int) -> None:
    """DTensor would remember a result's shape by the tensors and integers of a call, not by its strings."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[operator] = RuntimeSchemaInfo(
        first, needs_pytree=True
    )


def teach_dynamo_operators(kind: type) -> None:
    """Has Dynamo call the methods of ``kind`` for its arithmetic. All other operands go the way they did.

    It reads ``a @ b`` for no class of a user's, and takes any arithmetic with a tensor for a tensor's own.
    """
    usual, methods = BuiltinVariable.call_function, {builtin_operators.neg: "neg"}
    for name in ("add", "sub", "mul", "truediv", "matmul"):
        methods |= {getattr(builtin_operators, name): name, getattr(builtin_operators, f"i{name}"): name}

    def is_ours(variable: Any) -> bool:
        # isinstance would make a lazy variable real, and so add a guard. Dynamo calls again once it is.
        return issubclass(type(variable), UserDefinedObjectVariable) and isinstance(variable.value, kind)

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if name := methods.get(self.fn):
            if is_ours(args[0]):
                return args[0].call_method(tx, f"__{name}__", list(args[1:]), {})
            if name == "mul" and is_ours(args[1]):
                return args[1].call_method(tx, "__rmul__", [args[0]], {})
        return usual(self, tx, args, kwargs)

    BuiltinVariable.call_function = call_function  # type: ignore[method-assign]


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
        if not (_may_differentiate(tensors) or is_differentiated(tensors)):
            return _below_autograd(operator, keyset, args)
        if operator_takes_key and type(tensors[0]) not in _PLAIN:  # It is being traced.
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
