"""The named tuples that hold results, and the names under which they are saved."""

from collections import namedtuple
from functools import lru_cache
from typing import Any

import torch


@lru_cache(maxsize=256)
def _result_class(fields: tuple[str, ...]) -> Any:
    make: Any = namedtuple
    result = make("Paths", fields)
    result.__reduce__ = lambda self: (_rebuilt_result, (fields, tuple(self)))
    return result


# Saved files name this function and its module.
def _rebuilt_result(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _result_class(fields)(*values)


def make_loadable(exported: list[type]) -> None:
    """Saved results name the public module, and open under ``torch.load``'s default ``weights_only``."""
    results = [kind for kind in exported if issubclass(kind, tuple)]
    for kind in results:
        kind.__module__ = "torch_tensor0.processes"
    torch.serialization.add_safe_globals([*results, _rebuilt_result])


def result_class(fields: tuple[str, ...]) -> Any:
    """For fields that a user has chosen."""
    # Dynamo can make a named tuple's class, but not look one up.
    return namedtuple("Paths", fields) if torch.compiler.is_dynamo_compiling() else _result_class(fields)
