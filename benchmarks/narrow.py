"""Narrow models as they run, beside the same models with every array turned into scalars.

Scalars are the fastest form of a narrow model, so this shows whether arrays take over at the right width.
"""

from collections.abc import Iterator
from unittest.mock import patch

from benchmarks.harness import beside, duration, race, table
from benchmarks.wide import with_gradients
from catalogue.wide import wide_example
from torch_tensor0.engine.ir import _unrolling

# The widths of each example, which lie on both sides of the change to arrays.
WIDTHS = {
    "MultiGbm-exact": (3, 8, 16),
    "Lmm-tenor-predictor_corrector": (3, 8),
    "WuZhangD-xn-qe": (3,),
    "ARp": (8, 128, 160),
    "VolterraSquareRoot-SumOfExponentials-implicit": (16, 64, 80),
}
POINTS = 129


def row(name: str, width: int, m: int, device: str) -> list[str]:
    example = wide_example(name, width)
    # Programs are cached by class, so a class of its own gets the other form.
    twin = example._replace(model=type(example.model.__name__, (example.model,), {}))
    with patch.object(_unrolling, "_is_better_kept", return_value=False):
        scalars = with_gradients(twin, POINTS, m, device)
        scalars()
    times = race({"ours": with_gradients(example, POINTS, m, device), "scalars": scalars}, device)
    return [f"`{example.model.__name__}`", str(width), duration(times["ours"]), beside(times, "scalars")]


def rows(m: int, device: str) -> Iterator[list[str]]:
    return (row(name, width, m, device) for name, widths in WIDTHS.items() for width in widths)


def run(device: str) -> None:
    m = 2**18 if device == "cuda" else 2**12
    header = ["Model", "Width", "Ours", "In scalars"]
    table(f"A mean and every gradient, {m} paths of {POINTS - 1} steps, float32", header, rows(m, device))
