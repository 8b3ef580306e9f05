"""Draws docs/gallery.png, with a few paths of every model: ``python -m catalogue.gallery``."""

import math
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from catalogue.example import Example
from catalogue.table import DEFAULTS, EVENTS, GROUPS
from torch_tensor0 import processes

PICTURE = Path(__file__).parent.parent / "docs" / "gallery.png"
_COLUMNS, _POINTS, _EVENTS = 10, 200, 25


def _panel(axes: Axes, example: Example, colour: str, key: int) -> None:
    is_by_event = example.model is not processes.Ctrw and any(example is other for other in EVENTS)
    drawn = example.build(
        _EVENTS if is_by_event else _POINTS, **({"m": _POINTS // 2} if "m" in example.options else {})
    ).sample_par(3, key=key)
    first = (drawn[0] if isinstance(drawn, tuple) else drawn).real
    if example.model is processes.Fbs:
        axes.imshow(first[0], aspect="auto", cmap="cividis")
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
        for line, opacity in zip(lines, (1.0, 0.6, 0.35, 0.6), strict=False):
            axes.plot(line, color=colour, alpha=opacity, linewidth=0.6)
    axes.set_title(example.model.__name__, fontsize=7 if len(example.model.__name__) < 24 else 6, pad=2)


def draw(file: Path, examples: list[Example]) -> None:
    rows = math.ceil(len(examples) / _COLUMNS)
    figure = Figure(figsize=(1.45 * _COLUMNS, 0.95 * rows))
    figure.subplots_adjust(0.005, 0.01 / rows, 0.995, 1 - 0.2 / rows, 0.1, 0.35)
    for place, example in enumerate(examples, start=1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        axes.set_axis_off()
        group = next(
            i for i, members in enumerate(GROUPS.values()) if any(example is other for other in members)
        )
        _panel(axes, example, f"C{group}", place)
    figure.savefig(file, dpi=110)
    Image.open(file).convert("RGB").quantize(64).save(file, optimize=True)


if __name__ == "__main__":
    draw(PICTURE, DEFAULTS)
