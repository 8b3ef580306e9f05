"""Operators that are neither torch's nor ours, and how to watch what their kernels call."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._private import needs
from torch_tensor0.ops._watching import effects_of

_JUMPS = "derivatives of a mean across jumps and kinks"


@needs("torch._ops.OpOverload", "torch._ops.OpOverloadPacket", feature=_JUMPS)
def is_custom_operator(function: Any) -> bool:
    """Whether ``function`` is an operator of another library, or the packet of its overloads."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    return isinstance(function, torch._ops.OpOverload) and not effects_of(function).is_known


@needs("torch._C.DispatchKeySet", "torch._C._dispatch_key_for_device", feature=_JUMPS)
def run_body(operator: Any, operands: list[Tensor], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Run the kernel of ``operator`` for the device of its ``operands``. Modes see only what that calls."""
    device = next((operand.device.type for operand in operands if not operand.is_cpu), "cpu")
    key = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device))
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **keywords)
