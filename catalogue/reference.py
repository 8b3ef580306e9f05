"""Writes docs/models.md from the classes: ``python -m catalogue.reference``."""

import inspect
import re
import textwrap
from pathlib import Path

from catalogue.example import Example
from catalogue.table import DEFAULTS, GROUPS

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
_WIDTH = 120
_SHARED = ("seed", "device", "dtype", "batch_budget", "times", "statistics", "sampler")
_INTRODUCTION = """# Model reference

`python -m catalogue.reference` writes this page from the classes in `torch_tensor0.processes`. Each also
takes the [common keywords](processes.md#arguments-that-every-process-takes), and `None` for any default. The
first scheme is the default. Derivatives are those of the configuration in
[the table of examples](../catalogue/table.py), whose laws and kernels add parameters of their own.
[Gradients](gradients.md) says why `sample_par` refuses some; `expectation` gives those in rates of jumps and
regimes. A citation names the usual source of a model, and has
not been checked against that paper; the tests check each law against a closed form or a special case.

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
        return re.sub(r"^ {4}(\w+):", r"- `\1`:", text.removeprefix("Args:\n"), flags=re.MULTILINE).replace(
            " " * 8, "  "
        )
    return text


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
        *filter(None, map(_markdown, inspect.cleandoc(example.model.__doc__).split("\n\n"))),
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
