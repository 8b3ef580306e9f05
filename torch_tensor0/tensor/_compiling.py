"""Each public operation is one step to ``torch.compile``.

Dynamo cannot read planning code. It sees only that the arguments are taken apart into tensors and a recipe
of plain values, on which it guards, and that the result is put together again. The compiler's next stage
runs the operation itself, and so records the operators that it calls.
"""

import operator
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

import torch

from torch_tensor0.ops._dynamo import (
    constant_under_compile,
    never_compiled,
    set_eval_frame,
    teach_dynamo_operators,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPERATIONS: dict[str, Callable[..., Any]] = {}
_KINDS: dict[str, Any] = {}
is_dynamo_reading = torch.compiler.is_dynamo_compiling


class _State(threading.local):
    is_in_graph = False
    last_recipe: Any = None


_state = _State()


class Portable:
    """An object that operations may take and give. ``_of(*x._parts())`` is ``x``."""

    _kind: ClassVar[str]
    _of: ClassVar[Callable[..., Any]]

    def _parts(self) -> tuple[Any, ...]:
        raise NotImplementedError


_Class = TypeVar("_Class", bound=type)


def portable(cls: _Class) -> _Class:
    """Lets operations take and give instances of ``cls``, which is a ``Portable`` or a named tuple.

    Pickles then name the public module, so that the private one may move.
    """
    _KINDS[cls.__name__] = cls
    cls._kind, cls.__module__ = cls.__name__, "torch_tensor0.tensor"  # type: ignore[attr-defined]
    return cls


def expect_maps() -> None:
    """Have Dynamo read the arithmetic of maps. Each space calls this, so only users of maps meet the rule."""
    teach_dynamo_operators(Portable)


def _recipe(value: Any, tensors: list[torch.Tensor]) -> tuple[str, Any]:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if isinstance(value, Portable):
        return value._kind, tuple([_recipe(part, tensors) for part in value._parts()])
    if isinstance(value, dict):
        return "dict", tuple([_recipe(item, tensors) for item in value.items()])
    if isinstance(value, (tuple, list, range)):
        kind = type(value).__name__
        return kind if kind in _KINDS else "tuple", tuple([_recipe(item, tensors) for item in value])
    if isinstance(value, type) and issubclass(value, Portable):
        return "class", value._kind
    if isinstance(value, int) and not isinstance(value, bool):
        return "plain", operator.index(value)  # A plan needs the number itself, and not a symbol for it.
    return "plain", value


def _rebuilt(recipe: tuple[str, Any], tensors: tuple[torch.Tensor, ...]) -> Any:
    kind, content = recipe
    if kind == "plain":
        return content
    if kind == "tensor":
        return tensors[content]
    if kind == "class":
        return _KINDS[content]
    parts = tuple([_rebuilt(part, tensors) for part in content])
    if kind in ("tuple", "dict"):
        return parts if kind == "tuple" else dict(parts)
    return _KINDS[kind]._of(*parts) if issubclass(_KINDS[kind], Portable) else _KINDS[kind](*parts)


def _run(name: str, recipe: tuple[str, Any], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    args, kwargs = _rebuilt(recipe, tensors)
    results: list[torch.Tensor] = []
    _state.is_in_graph = True
    try:
        _state.last_recipe = _recipe(_OPERATIONS[name](*args, **kwargs), results)
    finally:
        _state.is_in_graph = False
    return tuple(results)


@constant_under_compile
def _allow_run_in_graph() -> bool:
    """Dynamo calls this as it reads an operation. Any earlier, ``allow_in_graph`` would import it."""
    torch.compiler.allow_in_graph(_run)
    return True


@constant_under_compile
def _last_recipe() -> Any:
    """Dynamo has just called ``_run``, to learn the shapes of its results."""
    return _state.last_recipe


def is_in_graph() -> bool:
    """Whether an operation is running as a step of a compiled graph.

    If so, the form of a result must not depend on whether it is differentiated: the graph has one form.
    """
    return _state.is_in_graph


def breaks_graph(reason: str) -> Callable[[_Function], _Function]:
    """Has a function run eagerly under ``torch.compile``. With ``fullgraph``, the error gives ``reason``."""

    def decorate(function: _Function) -> _Function:
        eager = never_compiled(function)
        vars(eager)["_torchdynamo_disable_msg"] = reason
        return eager

    return decorate


def operation(function: _Function) -> _Function:
    name = function.__qualname__
    if _OPERATIONS.setdefault(name, function).__module__ != function.__module__:
        raise RuntimeError(f"Two operations are called {name}.")

    @wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_reading():
            # Dynamo may have passed over this frame and still be watching for others.
            watcher = set_eval_frame(None)
            try:
                return function(*args, **kwargs)
            finally:
                set_eval_frame(watcher)
        tensors: list[torch.Tensor] = []
        recipe = _recipe((args, kwargs), tensors)
        _allow_run_in_graph()
        results = _run(name, recipe, *tensors)
        return _rebuilt(_last_recipe(), results)

    # Dynamo counts recompilations by code object, and all operations would share this one.
    named = cast(_Function, step)
    named.__code__ = named.__code__.replace(co_name=function.__name__)
    return named
