"""Completes the docstring of a model with its arguments and its result."""

import inspect
import textwrap
from typing import Any

from torch_tensor0.modelling._arguments import Argument, Arguments

_WIDTH = 100
ABOUT_PARAMETERS = (
    "A parameter is a number, a list, an array or a tensor. Axes beyond its own are a batch, which comes\n"
    "first in each result. None stands for any default."
)
ONE_TENSOR = "``sample_par(m)`` gives the paths as a tensor of shape ``(m, n)``."


def documented(text: str, arguments: Arguments, result: Any) -> str:
    """``text`` with an ``Args`` section, and with a ``Returns`` section unless it has its own.

    ``result`` is the named tuple that the model gives, or None for one tensor.
    """
    text, _, example = inspect.cleandoc(text).partition("\n\nExample:\n")
    description, _, returns = text.partition("\n\nReturns:\n")
    entries = [_entry(name, argument) for name, argument in arguments.by_name.items()]
    sections = [
        description,
        ABOUT_PARAMETERS,
        "\n".join(["Args:", *entries]),
        f"Returns:\n{returns or _returns(result)}",
    ]
    return "\n\n".join([*sections, f"Example:\n{example}"] if example else sections)


def _entry(name: str, argument: Argument) -> str:
    requirements = [f"It {each.requirement}." for domain in argument.domain for each in domain(name)]
    text = " ".join([f"{name}:", argument.meaning, *requirements])
    return textwrap.fill(text, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)


def _returns(result: Any) -> str:
    text = ONE_TENSOR
    if result is not None:
        summary = inspect.cleandoc(result.__doc__).partition("\n\n")[0]
        fields = ", ".join(result._fields)
        text = f"``sample_par(m)`` gives ``{result.__name__}({fields})``, each of shape ``(m, n)``. {summary}"
    return textwrap.fill(text, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 4)
