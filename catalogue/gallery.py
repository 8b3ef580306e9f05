"""Draws docs/gallery.png, with a few paths of every model: ``python -m catalogue.gallery``."""

import math
import re
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from catalogue.example import Example
from catalogue.table import DEFAULTS, EVENTS, GROUPS
from torch_tensor0 import processes

PICTURE = Path(__file__).parent.parent / "docs" / "gallery.png"
_COLUMNS, _POINTS, _EVENTS = 8, 200, 25
_PANEL_WIDTH, _PANEL_HEIGHT, _HEADING_HEIGHT = 1.4, 0.9, 0.35  # In inches.


def _panel(axes: Axes, example: Example, colour: str, key: int) -> None:
    is_by_event = example.model is not processes.Ctrw and any(example is other for other in EVENTS)
    drawn = example.build(
        _EVENTS if is_by_event else _POINTS, **({"m": _POINTS // 2} if "m" in example.options else {})
    ).sample_par(3, key=key)
    first = (drawn[0] if isinstance(drawn, tuple) else drawn).real
    if example.model is processes.Fbs:
        axes.imshow(first[0], aspect="auto", cmap="Greys")
    elif is_by_event:
        heights = getattr(drawn, "sums", torch.arange(_EVENTS).expand(3, -1))
        for times, height in zip(first, heights, strict=True):
            axes.step(times, height, where="post", color=colour, linewidth=0.7)
    else:
        # Of a model with rows, the rows of one path.
        lines = (
            first[0].flatten(1).T
            if example.model is processes.Wishart
            else first[0, :3]
            if first.dim() == 3
            else first
        )
        if lines.diff().std() > lines.std():  # Several paths of a noise would hide each other.
            lines = lines[:1]
        for line, opacity in zip(lines, (1.0, 0.6, 0.35, 0.6), strict=False):
            axes.plot(line, color=colour, alpha=opacity, linewidth=0.6)
    name = example.model.__name__
    if len(name) > 19:
        name = re.sub(r"(?<=.)(?=[A-Z][a-z]+$)", "\n", name)
    axes.set_title(name, fontsize=9, pad=2, linespacing=0.9)


def draw(file: Path, examples: list[Example]) -> None:
    groups = {
        title: members
        for title, group in GROUPS.items()
        if (members := [each for each in examples if any(each is other for other in group)])
    }
    rows = [math.ceil(len(members) / _COLUMNS) for members in groups.values()]
    width, height = _PANEL_WIDTH * _COLUMNS, _PANEL_HEIGHT * sum(rows) + _HEADING_HEIGHT * len(groups)
    figure, top, key = Figure(figsize=(width, height)), height, 0
    for index, (title, members) in enumerate(groups.items()):
        top -= _HEADING_HEIGHT
        figure.text(0.005, (top + 0.08) / height, title, color=f"C{index}", fontsize=12, weight="bold")
        for place, example in enumerate(members):
            row, column = divmod(place, _COLUMNS)
            left, bottom = _PANEL_WIDTH * (column + 0.05), top - _PANEL_HEIGHT * (row + 1)
            # The top third of a panel is for its name.
            box = left / width, bottom / height, 0.9 / _COLUMNS, 0.66 * _PANEL_HEIGHT / height
            axes = figure.add_axes(box)
            axes.set_axis_off()
            key += 1
            _panel(axes, example, f"C{index}", key)
        top -= _PANEL_HEIGHT * rows[index]
    figure.savefig(file, dpi=100)
    Image.open(file).convert("RGB").quantize(96, Image.Quantize.MAXCOVERAGE).save(file, optimize=True)


if __name__ == "__main__":
    draw(PICTURE, DEFAULTS)
