"""Writes docs/models.md from the classes: ``python -m catalogue.reference``."""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from catalogue.example import Example
from catalogue.table import DEFAULTS, GROUPS
from torch_tensor0 import processes
from torch_tensor0.modelling._arguments import grid_points, horizon
from torch_tensor0.modelling._documentation import ABOUT_PARAMETERS, ONE_TENSOR

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
_WIDTH, _CODE_WIDTH = 120, 100
_SHARED = ("seed", "device", "dtype", "batch_budget", "times", "statistics", "sampler")
_USUAL_MEANINGS = (grid_points().meaning, horizon().meaning, "How a step is taken")
_INTRODUCTION = """# Model reference

This page has the equation and the arguments of every model in `torch_tensor0.processes`. To find one by what
it describes, see [Choosing a model and a scheme](choosing.md), or [the gallery](#gallery) of their paths.

- Every model also takes the [common keywords](processes.md#arguments-that-every-process-takes), and `None`
  for any default.
- Unless its entry says otherwise, a model has `n` grid points from time 0 to `t`, and `sample_par(m)` gives
  a tensor of shape `(m, n)`.
- **Schemes** are the values of `scheme=`. The first is the default.
- **Derivatives** are the parameters in which paths can be differentiated, for the model's entry in
  [the table of examples](../catalogue/table.py). A law or a kernel adds parameters of its own.
- **Refused** are those in which `sample_par` has no derivative, and [Gradients](gradients.md) says why.
  `expectation` does have those in the rates of jumps and regimes.
- A citation names the usual source of a model, and has not been checked against that paper. The tests check
  each law against a closed form or a special case.

`python -m catalogue.reference` writes this page from the classes."""


def schemes_of(example: Example) -> list[str]:
    """As the constructor lists them when it refuses another."""
    if "scheme" not in inspect.signature(example.model).parameters:
        return []
    try:
        example.build(scheme="")
    except ValueError as error:
        return re.findall(r"'(\w+)'", str(error))
    raise AssertionError(f"{example} takes any scheme.")


def _signature(name: str, function: Callable) -> str:
    own = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name not in (*_SHARED, "self")
    ]
    call = textwrap.fill(f"{name}{inspect.Signature(own)}", _CODE_WIDTH, subsequent_indent="    ")
    return f"```text\n{call}\n```"


def _markdown(paragraph: str) -> str:
    if paragraph.startswith((".. math::", "    ")):
        formula = " ".join(paragraph.removeprefix(".. math::").split())
        return f"```math\n{formula}\n```" if formula else ""
    text = re.sub(r":math:`(.*?)`", r"$`\1`$", paragraph, flags=re.DOTALL)
    text = re.sub(r":(?:class|meth|func):`", "`", text).replace("``", "`")
    if text.startswith("Args:"):
        entries = [" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n {4}(?! )", text)[1:]]
        return "\n".join(f"- `{name}`: {words}" for name, words in entries if _is_own(name, words))
    if text.startswith("Returns:"):
        returns = " ".join(text.split()[1:])
        return "" if returns == ONE_TENSOR.replace("``", "`") else textwrap.fill(returns, _WIDTH)
    return text


def _is_own(name: str, meaning: str) -> bool:
    """Whether an argument says more than the introduction and the list of schemes do."""
    return name not in _SHARED and not meaning.startswith(_USUAL_MEANINGS)


def _description(name: str, function: Callable) -> list[str]:
    """The signature and the docstring of a model or a method, as blocks of Markdown."""
    paragraphs = inspect.getdoc(function).partition("\n\nExample:")[0].split("\n\n")
    blocks = [_markdown(paragraph) for paragraph in paragraphs if paragraph != ABOUT_PARAMETERS]
    return [_signature(name, function), *filter(None, blocks)]


def _methods(model: type) -> list[str]:
    """The descriptions of the methods that a model adds to those of every process."""
    return [
        block
        for name, method in inspect.getmembers(model, inspect.isroutine)
        if not name.startswith("_") and not hasattr(processes.Process, name)
        for block in _description(f"{model.__name__}.{name}", method)
    ]


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _entry(example: Example) -> list[str]:
    refused, schemes = example.refused.split(), schemes_of(example)
    facts = {
        "Schemes": schemes,
        "Derivatives": [n for n in example.values if n not in refused],
        "Refused": refused,
    }
    return [
        f"### {example.model.__name__}",
        *_description(example.model.__name__, example.model),
        textwrap.fill(
            " ".join(f"**{label}:** {_listed(names)}." for label, names in facts.items() if names), _WIDTH
        ),
        *_methods(example.model),
    ]


def page() -> str:
    groups = {
        title: [e for e in DEFAULTS if any(e is member for member in group)]
        for title, group in GROUPS.items()
    }
    links = {
        title: ", ".join(f"[{e.model.__name__}](#{e.model.__name__.lower()})" for e in group)
        for title, group in groups.items()
    }
    links["Models that you assemble"] = "[Joint](#joint), [Recursion](#recursion)"
    blocks = [
        _INTRODUCTION,
        "\n".join(["| Group | Models |", "|---|---|", *(f"| {t} | {row} |" for t, row in links.items())]),
    ]
    for title, group in groups.items():
        blocks += [f"## {title}", *(block for example in group for block in _entry(example))]
    blocks.append("## Models that you assemble")
    for model in (processes.Joint, processes.Recursion):
        blocks += [f"### {model.__name__}", *_description(model.__name__, model), *_methods(model)]
    blocks += ["## Gallery", "![Sample paths of every model](gallery.png)"]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
