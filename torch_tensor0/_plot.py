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
    """Draw the first few of ``paths`` over a fan chart of them all. It needs matplotlib.

    Args:
        paths: A tensor or array of shape ``(m, n)``, or one path of shape ``(n,)``.
        times: The ``n`` positions on the horizontal axis. The default counts from 0.
        lines: How many paths to draw. Pass 0 for the fan alone.
        bands: For each share, the fan shades the central range that holds that share of the paths, around
            their median. Pass ``()`` for paths alone.
        ax: The matplotlib axes to draw on. The default is the current ones.
        label: The entry in a legend.

    Returns:
        The axes.

    Example:
        >>> from matplotlib.figure import Figure
        >>> from torch_tensor0 import plot
        >>> from torch_tensor0.processes import Gbm
        >>> axes = plot(Gbm(0.05, 0.2, 50, seed=1).sample_par(100), lines=3, ax=Figure().add_subplot())
        >>> len(axes.lines)  # The median, and three paths.
        4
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
