"""A user's function together with the variables that it read when a process was given it.

XLA calls back long after that, and caches go by the function's identity. Either would otherwise see a loop's
variable at a value that it had some other time.
"""

import dis
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from torch_tensor0.jax._arguments import is_traced


@dataclass(frozen=True, eq=False)
class _Value:
    """A variable's value, which compares and hashes by its ``identity``."""

    value: Any
    identity: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Value) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)


@dataclass(frozen=True)
class Closure:
    """A function, with the values that the variables which it reads had at one time."""

    function: FunctionType
    variables: tuple[tuple[str, "_Value | Closure"], ...]

    def __repr__(self) -> str:
        return repr(self.function)

    def bound(self) -> FunctionType:
        """A copy of the function that reads these variables."""
        function, code = self.function, self.function.__code__
        values = {
            name: held.bound() if isinstance(held, Closure) else held.value for name, held in self.variables
        }
        cells = [
            CellType(values.pop(name)) if name in values else cell
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        copy = FunctionType(code, function.__globals__ | values, None, function.__defaults__, tuple(cells))
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__dict__.update(function.__dict__)
        return copy


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return tuple(chain(names, *inner))


def _variables_of(function: FunctionType) -> dict[str, Any]:
    known = function.__globals__
    variables = {name: known[name] for name in _global_names(function.__code__) if name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            variables.pop(name, None)
    return variables


def _held(value: Any, callers: tuple[FunctionType, ...]) -> _Value | Closure:
    if isinstance(value, FunctionType) and value not in callers:
        is_own = value.__globals__ is callers[0].__globals__  # A library's variables are its own affair.
        if is_own and isinstance(closure := closure_of(value, callers), Closure):
            return closure
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _Value(value.copy(), (value.dtype, value.shape, value.tobytes()))
    if isinstance(value, (int, float, str, np.number)):
        return _Value(value, (type(value), repr(value)))
    return _Value(value, id(value))


def closure_of(function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> Closure | FunctionType:
    """``function`` with its variables as they are now, or itself if it reads none."""
    variables = tuple(
        (name, _held(value, (*callers, function)))
        for name, value in _variables_of(function).items()
        if not isinstance(value, (ModuleType, type, BuiltinFunctionType))
    )
    return Closure(function, variables) if variables else function


def needs_jax(value: Any, callers: tuple[FunctionType, ...] = ()) -> bool:
    """Whether a function is seen to use JAX or to hold a tracer, so that only JAX can call it."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_code = callable(value) or isinstance(value, ModuleType)
    if is_code and str(module).partition(".")[0] in ("jax", "jaxlib"):
        return True
    if isinstance(value, partial):
        return any(needs_jax(part, callers) for part in (value.func, *value.args, *value.keywords.values()))
    if isinstance(value, FunctionType) and value not in callers:
        is_own = not callers or value.__globals__ is callers[0].__globals__
        return is_own and any(needs_jax(part, (*callers, value)) for part in _variables_of(value).values())
    return any(map(is_traced, jax.tree.leaves(value)))
