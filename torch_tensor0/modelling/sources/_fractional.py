"""Increments of fractional Brownian motion, as streams that drive a recursion."""

import torch
from torch import Tensor

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import fgn_amplitudes
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._source import Source, Walk, nan_unless
from torch_tensor0.modelling._values import Values
from torch_tensor0.ops._library import native


def fgn_table(increments: int, *, hurst: Tensor, t: Tensor) -> Tables:
    """The spectrum of this many ``increments`` over ``[0, t]``."""
    guard = nan_unless((hurst > 0) & (hurst < 1) & (t > 0) & (t < torch.inf))
    return {"amplitudes": fgn_amplitudes(hurst, t / max(increments, 1), increments) * guard.unsqueeze(-1)}


class FractionalNoise(Source):
    """Makes a stream of independent increments for each of ``names``, from ``hurst`` and ``t``."""

    most_points = native.LONGEST_TRANSFORM // 2

    def __init__(self, *names: str) -> None:
        self.ports = tuple([Port("stream", name) for name in names])

    def tables(self, values: Values) -> Tables:
        return values.tabulate(fgn_table, (values.n - 1,), "hurst", "t")

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        amplitudes = walk.inputs["amplitudes"]
        return {
            port.name: draw.stationary(amplitudes, walk.n - 1, site) for site, port in enumerate(self.ports)
        }

    def scratch(self, walk: Walk) -> int:
        return (1 + walk.values.needs_gradients()) * len(self.ports) * walk.n
