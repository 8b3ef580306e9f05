"""Conditions on parameters. One predicate serves numbers, tensors and the kernel's own check."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.ops._library import native
from torch_tensor0.ops._modes import is_readable


class Condition(NamedTuple):
    """``holds`` takes the values of ``names``, entry by entry, with the operators that ``Expr`` has too.

    If ``is_whole`` it takes float64 tensors instead, and gives one answer for each member of their batch.
    If also ``is_tabulated``, a source finds that answer as it makes its tables, so a call need not ask again.
    """

    names: tuple[str, ...]
    requirement: str
    holds: Callable[..., Any]
    is_whole: bool = False
    is_tabulated: bool = False


def _each(requirement: str, holds: Callable[[Any], Any]) -> Callable[..., tuple[Condition, ...]]:
    return lambda *names: tuple(Condition((name,), requirement, holds) for name in names)


finite = _each("must be finite", lambda x: abs(x) < math.inf)
nonnegative = _each("must be finite and at least 0", lambda x: (x >= 0) & (x < math.inf))
positive = _each("must be finite and above 0", lambda x: (x > 0) & (x < math.inf))
correlation = _each("must be between -1 and 1", lambda x: abs(x) <= 1)
probability = _each("must be between 0 and 1", lambda x: (x >= 0) & (x <= 1))
inside_unit = _each("must be above -1 and below 1", lambda x: abs(x) < 1)
fraction = _each("must be above 0 and below 1", lambda x: (x > 0) & (x < 1))
below_half = _each("must be above 0 and below 1/2", lambda x: (x > 0) & (x < 0.5))
up_to_half = _each("must be above 0 and at most 1/2", lambda x: (x > 0) & (x <= 0.5))


def increasing(low: str, high: str) -> tuple[Condition]:
    return (Condition((low, high), "must be in increasing order", lambda low, high: low < high),)


def rising(*names: str) -> tuple[Condition, ...]:
    def holds(vector: Any) -> Any:
        return (vector.diff() > 0).all(-1) & vector.isfinite().all(-1)

    return tuple(Condition((name,), "must be finite and increasing", holds, is_whole=True) for name in names)


def renamed(conditions: tuple[Condition, ...], names: Mapping[str, str]) -> tuple[Condition, ...]:
    return tuple(old._replace(names=tuple(names.get(name, name) for name in old.names)) for old in conditions)


def same_sign(speed: str, level: str) -> tuple[Condition]:
    return (
        Condition((speed, level), "must not have opposite signs", lambda speed, level: speed * level >= 0),
    )


def throughout(conditions: tuple[Condition, ...], axes: int = 1) -> tuple[Condition, ...]:
    """``conditions`` for arrays with ``axes`` of their own, which the kernel cannot check entry by entry."""
    return tuple(
        Condition(names, requirement, lambda x, holds=holds: holds(x).flatten(-axes).all(-1), is_whole=True)
        for names, requirement, holds, *_ in conditions
    )


def turn_limit(
    names: tuple[str, ...], events: Callable[..., Any], n: int, is_whole: bool = False
) -> Condition:
    """The condition that a loop has turns enough for ``events(*values)`` over a grid of ``n`` points."""
    most = native.MAX_TURNS // 4
    requirement = f"must give at most {most} events in a step (raise n)"
    return Condition(names, requirement, lambda *values: events(*values) <= most * max(n - 1, 1), is_whole)


class _Checks(threading.local):
    read_tensors = True


_checks = _Checks()


@contextmanager
def unchecked_tensors() -> Iterator[None]:
    """Let a tensor out of its domain give NaN, in code where an error could not reach its caller."""
    before, _checks.read_tensors = _checks.read_tensors, False
    try:
        yield
    finally:
        _checks.read_tensors = before


def may_check(tensor: Tensor) -> bool:
    return is_readable(tensor) and _checks.read_tensors
