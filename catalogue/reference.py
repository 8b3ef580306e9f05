"""Writes docs/models.md from the classes: ``python -m catalogue.reference``."""

import inspect
import re
import textwrap
from pathlib import Path

from catalogue.example import Example
from catalogue.table import DEFAULTS, GROUPS
from torch_tensor0.modelling._arguments import grid_points, horizon
from torch_tensor0.modelling._documentation import ABOUT_PARAMETERS, ONE_TENSOR

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
_WIDTH = 120
_SHARED = ("seed", "device", "dtype", "batch_budget", "times", "statistics", "sampler")
_USUAL_MEANINGS = (grid_points().meaning, horizon().meaning, "How a step is taken")
_INTRODUCTION = """# Model reference

`python -m catalogue.reference` writes this page from the classes in `torch_tensor0.processes`. Each also
takes the [common keywords](processes.md#arguments-that-every-process-takes), and `None` for any default.
Unless it says otherwise, a model has `n` grid points from time 0 to `t`, and `sample_par(m)` gives a tensor
of shape `(m, n)`. The first scheme is the default. Derivatives are those of the configuration in [the table
of examples](../catalogue/table.py), whose laws and kernels add parameters of their own.
[Gradients](gradients.md) says why `sample_par` refuses some; `expectation` gives those in rates of jumps
and regimes. A citation names the usual source of a model, and has not been checked against that paper; the
tests check each law against a closed form or a special case.

![Sample paths of every model](gallery.png)"""


def schemes_of(example: Example) -> list[str]:
    """As the constructor lists them when it refuses another."""
    if "scheme" not in inspect.signature(example.model).parameters:
        return []
    try:
        example.build(scheme="")
    except ValueError as error:
        return re.findall(r"'(\w+)'", str(error))
    raise AssertionError(f"{example} takes any scheme.")


def _signature(model: type) -> str:
    own = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(model).parameters.values()
        if p.name not in _SHARED
    ]
    return textwrap.fill(f"{model.__name__}{inspect.Signature(own)}", _WIDTH, subsequent_indent="    ")


def _markdown(paragraph: str) -> str:
    if paragraph.startswith((".. math::", "    ")):
        formula = " ".join(paragraph.removeprefix(".. math::").split())
        return f"```math\n{formula}\n```" if formula else ""
    text = re.sub(r":math:`(.*?)`", r"$`\1`$", paragraph, flags=re.DOTALL)
    text = re.sub(r":(?:class|meth):`", "`", text).replace("``", "`")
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


def _paragraphs(model: type) -> list[str]:
    description = model.__doc__.partition("\n\nExample:")[0]
    return [paragraph for paragraph in description.split("\n\n") if paragraph != ABOUT_PARAMETERS]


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
        f"```text\n{_signature(example.model)}\n```",
        *filter(None, map(_markdown, _paragraphs(example.model))),
        textwrap.fill(
            " ".join(f"**{label}:** {_listed(names)}." for label, names in facts.items() if names), _WIDTH
        ),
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
    blocks = [
        _INTRODUCTION,
        "\n".join(["| Group | Models |", "|---|---|", *(f"| {t} | {row} |" for t, row in links.items())]),
    ]
    for title, group in groups.items():
        blocks += [f"## {title}", *(block for example in group for block in _entry(example))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
