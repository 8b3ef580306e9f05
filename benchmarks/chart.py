"""Draws the ratios of docs/performance.md: ``python -m benchmarks.chart``."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
# Each line of the chart, and the headers of the columns that it shows.
LINES = {
    "Paths, against JAX": ("JAX",),
    "Gradients, against JAX": ("JAX `value_and_grad`",),
    "Models, against stochastic-rs": ("CPU float32", "CPU float64"),
    "Fractional noise, against torch.fft": ("`torch.fft` pipeline",),
    "Rough Bergomi, against PyTorch": ("PyTorch, by FFT", "PyTorch, by matrix product"),
    "Your own Sde, against diffrax": ("diffrax",),
    "Baskets, against the best JAX scan": ("The best JAX `scan`",),
    "A best-of Bermudan, against JAX": ("Jitted JAX",),
    "Neural SDEs, against jitted diffrax": ("Jitted diffrax",),
    "Permutations, against the best peer": ("CPU, best peer", "GPU f32, best peer", "GPU f64, best peer"),
    "Arithmetic, against contiguous torch": ("CPU, torch", "GPU, torch"),
    "Small records, against a gather": ("Precomputed gather index",),
    "Networks, against jitted Tensor0": ("Jitted Tensor0",),
    "Their first call": ("First call of Tensor0",),
    "Networks from JAX, against Tensor0": ("Tensor0, warm",),
    "Networks, against a PyTorch loop": ("GPU, loop",),
}
MARKS = {"CPU": ("#0072B2", "o", -0.15), "GPU": ("#D55E00", "D", 0.15)}


def ratios(page: str, columns: Collection[str]) -> Iterator[tuple[str, float]]:
    """With the device of each: the GPU if its column or its row starts with that word."""
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows:
            for column, cell in zip(header, row, strict=True):
                found = re.search(r"([\d.]+)x\)?$", cell)
                if found and column in columns and row[0].strip("*") not in ("Geometric mean", "Worst"):
                    yield "GPU" if "GPU" in (column[:3], row[0]) else "CPU", float(found[1])


def draw(path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes, page = figure.subplots(), PAGE.read_text()
    found = [list(ratios(page, columns)) for columns in LINES.values()]
    for device, (colour, marker, shift) in MARKS.items():
        points = [(ratio, k + shift) for k, line in enumerate(found) for on, ratio in line if on == device]
        x, y = zip(*points, strict=True)
        axes.scatter(x, y, s=18, color=colour, marker=marker, alpha=0.6, linewidths=0, label=device)
    ticks = (0.3, 1, 3, 10, 30, 100, 300)
    axes.set(xscale="log", xlim=(0.18, 320), xlabel="Times faster than the peer. In the grey we lose.")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(LINES)), list(LINES))
    axes.invert_yaxis()
    axes.axvspan(0.18, 1, color="0.92", zorder=0)
    axes.grid(axis="y", linewidth=0.3)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    draw(PAGE.with_suffix(".png"))
