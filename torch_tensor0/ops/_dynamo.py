"""What we tell Dynamo, the tracer of ``torch.compile``, about our code.

Dynamo takes seconds to import, so nothing here imports it. Torch's own decorators would, and ours leave the
same marks without it.
"""

import operator
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any, cast

import torch

from torch_tensor0.ops._private import Function, do_nothing, needs, private

_DYNAMO = "torch._dynamo"
_COMPILED_MAPS = "torch.compile of maps"

# It sets the callback through which Dynamo sees each frame of this thread, and returns the one before.
set_eval_frame = private("torch._C._dynamo.eval_frame.set_eval_frame", _COMPILED_MAPS, do_nothing)


class _AfterDynamoImport:
    """An entry of ``sys.meta_path`` that finds Dynamo as usual, and runs ``actions`` when it has loaded."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], None]] = []

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _DYNAMO:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            load(module)
            while self.actions:
                self.actions.pop()()

        spec.loader.exec_module = load_and_act
        return spec


_after_import = _AfterDynamoImport()


def once_dynamo_is_imported(action: Callable[[], None]) -> None:
    """Run ``action`` now if Dynamo is loaded, and otherwise as soon as something imports it."""
    if _DYNAMO in sys.modules:
        action()
        return
    _after_import.actions.append(action)
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)


def constant_under_compile(function: Function) -> Function:
    """Has Dynamo call ``function`` once while it traces, and keep the result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled(function: Function) -> Function:
    """Has ``function``, and all that it calls, run eagerly even under ``torch.compile``."""

    @wraps(function)
    def eager(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(eager)["_torchdynamo_disable"] = True  # A traced caller breaks its graph here.
    wrapper = cast(Function, eager)
    skip_frames(wrapper.__code__)
    return wrapper


@needs(
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame._FrameAction.SKIP",
    feature="torch.compile of code that breaks the graph",
    otherwise=do_nothing,
)
def skip_frames(code: CodeType) -> None:
    """Has Dynamo pass over each frame of ``code``, and the frames below it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


@cache
def teach_dynamo_operators(kind: type) -> None:
    """Has Dynamo call the methods of ``kind`` for its arithmetic, now or once something else imports it."""

    def patch() -> None:
        checked = needs(  # Not a decorator, since looking these names up imports Dynamo.
            "torch._dynamo.variables.BuiltinVariable.call_function",
            "torch._dynamo.variables.UserDefinedObjectVariable",
            feature=_COMPILED_MAPS,
            otherwise=do_nothing,
        )
        checked(_patch_operators)(kind)

    once_dynamo_is_imported(patch)


def _misread_operators() -> dict[Callable[..., Any], str]:
    """The operators that this release of Dynamo cannot apply to a user's class, with the method for each."""
    names = ["mul", "truediv", "pow"]  # It takes any arithmetic with a tensor for the tensor's own.
    if torch.__version__ < "2.14":
        names += ["matmul", "add", "sub"]  # It has no rule for @, and 2.11 has none for +=.
    return {getattr(operator, prefix + name): f"__{name}__" for name in names for prefix in ("", "i")}


def _patch_operators(kind: type) -> None:
    """Wrap Dynamo's rule for operators. Operands that are not of ``kind`` go the way they did."""
    variables = torch._dynamo.variables
    usual = variables.BuiltinVariable.call_function
    methods = _misread_operators()

    def is_ours(variable: Any) -> bool:
        # isinstance would make a lazy variable real, and so add a guard. Dynamo calls again once it is.
        is_object = issubclass(type(variable), variables.UserDefinedObjectVariable)
        return is_object and isinstance(variable.value, kind)

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        method = methods.get(self.fn)
        if method and is_ours(args[0]):
            return args[0].call_method(tx, method, list(args[1:]), {})
        if method == "__mul__" and is_ours(args[1]):
            return args[1].call_method(tx, "__rmul__", [args[0]], {})
        return usual(self, tx, args, kwargs)

    variables.BuiltinVariable.call_function = call_function  # type: ignore[method-assign]
