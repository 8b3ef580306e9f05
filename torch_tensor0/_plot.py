"""Pictures of sampled paths."""

from typing import Any

import numpy as np
import torch


def _on_host(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def plot(
    paths: Any,
    times: Any = None,
    *,
    lines: int = 10,
    bands: Any = (0.5, 0.9),
    ax: Any = None,
    label: str | None = None,
) -> Any:
    """Draws the first ``lines`` of ``paths``, of shape ``(m, n)``, over a fan chart, and gives the axes.

    The fan is the median and, for each of ``bands``, the central range with that share of the paths. Pass
    ``bands=()`` for paths alone, or ``lines=0`` for the fan alone. It needs matplotlib.
    """
    if hasattr(paths, "_fields"):
        raise TypeError(f"plot draws one result, but got {', '.join(paths._fields)}. Choose one of them.")
    values = np.atleast_2d(_on_host(paths))
    grid = np.arange(values.shape[-1]) if times is None else _on_host(times)
    if values.ndim != 2 or not values.size or np.iscomplexobj(values) or grid.shape != values.shape[1:]:
        raise ValueError(
            f"plot needs real paths of shape (m, n) and n times, got {values.shape} and {grid.shape}."
        )
    if not all(0 < share < 1 for share in bands):
        raise ValueError(f"plot: each of bands must be above 0 and below 1, got {bands!r}.")
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plot needs matplotlib. Run `pip install matplotlib`.") from None
        ax = pyplot.gca()
    has_fan = len(bands) > 0 and len(values) > 1
    (first,) = ax.plot(
        grid, np.median(values, 0) if has_fan else values[0], label=label, linewidth=2 if has_fan else 0.7
    )
    for share in bands if has_fan else ():
        low, high = np.quantile(values, [(1 - share) / 2, (1 + share) / 2], 0)
        ax.fill_between(grid, low, high, color=first.get_color(), alpha=0.18, linewidth=0)
    ax.plot(grid, values[int(not has_fan) : lines].T, color=first.get_color(), linewidth=0.7, alpha=0.6)
    return ax
