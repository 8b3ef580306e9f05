"""The named tuples that hold results, and the names under which they are saved."""

from collections import namedtuple
from functools import lru_cache
from typing import Any

import torch


@lru_cache(maxsize=256)
def _result_class(fields: tuple[str, ...]) -> Any:
    make: Any = namedtuple
    result = make("Paths", fields)
    result.__reduce__ = lambda self: (rebuilt_result, (fields, tuple(self)))
    return result


def rebuilt_result(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """A result whose fields a user chose, as a file holds it."""
    return _result_class(fields)(*values)


def make_public(exported: list[type]) -> None:
    """Have files name these classes by their public module. Results open under ``weights_only`` too."""
    for kind in (*exported, rebuilt_result):
        kind.__module__ = "torch_tensor0.processes"
    results = [kind for kind in exported if issubclass(kind, tuple)]
    torch.serialization.add_safe_globals([*results, rebuilt_result])


def result_class(fields: tuple[str, ...]) -> Any:
    """The named tuple for fields that a user has chosen."""
    # Dynamo can make a named tuple's class, but not look one up.
    return namedtuple("Paths", fields) if torch.compiler.is_dynamo_compiling() else _result_class(fields)
