"""A MkDocs hook that draws formulas as MathML and Mermaid diagrams as SVG, so that neither needs a script.

The notation is that of repository hosts: ``math`` and ``mermaid`` fences, and $`x`$ within a line.
"""

import html
import re

from latex2mathml.converter import convert
from merm import render_diagram
from mkdocs.config.defaults import MkDocsConfig

_INLINE_FORMULA = re.compile(r"\$<code>(.*?)</code>\$", re.DOTALL)


def _formula(source: str, *_: object, **__: object) -> str:
    return f'<div class="formula">{convert(source, display="block")}</div>'


def _diagram(source: str, *_: object, **__: object) -> str:
    return f'<div class="diagram">{render_diagram(source)}</div>'


def on_config(config: MkDocsConfig) -> None:
    config.mdx_configs["pymdownx.superfences"] = {
        "custom_fences": [
            {"name": "math", "class": "formula", "format": _formula},
            {"name": "mermaid", "class": "diagram", "format": _diagram},
        ]
    }


def on_page_content(content: str, **_: object) -> str:
    return _INLINE_FORMULA.sub(lambda match: convert(html.unescape(match[1])), content)
