"""Private names of torch, looked up so that the loss of one costs only the feature that needs it.

A name is checked once, where it is declared. So while torch has it, using it costs nothing more.
"""

import logging
from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def private(path: str, feature: str, otherwise: Callable[..., Any] | None = None) -> Any:
    """The object with the dotted name ``path``, which ``feature`` needs.

    If torch has none, the result raises an ImportError when it is called. Where other features must get past
    that call, give ``otherwise``: it is then the result, and the loss is logged.
    """
    return resolve_name(path) if _exists(path) else _stand_in(path, feature, otherwise)


def needs(
    *paths: str, feature: str, otherwise: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Declares the private names in a function's body. If one is lost, ``private``'s stand-in replaces it."""

    def checked(function: Function) -> Function:
        lost = [path for path in paths if not _exists(path)]
        return _stand_in(lost[0], feature, otherwise) if lost else function

    return checked


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """The ``otherwise`` of a call that only prepares a feature."""


def _exists(path: str) -> bool:
    try:
        resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


@cache
def _stand_in(path: str, feature: str, otherwise: Callable[..., Any] | None) -> Any:
    message = (
        f"torch-tensor0 needs {path} for {feature}, but torch {torch.__version__} does not have that private "
        "name. Upgrade torch-tensor0, or install a release of torch from 2.11 to 2.16."
    )
    if otherwise is not None:
        logging.getLogger("torch_tensor0").warning(message)
        return otherwise

    class Lost:
        """A class, so that it can stand in for a base class too."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise ImportError(message)

    return Lost
