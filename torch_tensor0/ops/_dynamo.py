"""What we tell Dynamo, the tracer of ``torch.compile``, about our code."""

import operator as builtin_operators
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

__all__ = ["set_eval_frame"]

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_under_compile(function: Function) -> Function:
    """Has Dynamo call ``function`` once while it traces, and keep the result as a constant."""
    return torch.compiler.assume_constant_result(function)


def never_compiled(function: Function) -> Function:
    """Has ``function``, and all that it calls, run eagerly even under ``torch.compile``."""
    return torch.compiler.disable(function)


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
