"""Least squares on each date of a trade, from the last to the first. Nothing here waits for the device.

All that does not depend on the target is made for a block of dates at once. The paths are held with the dates
first, as many dates as the batch budget allows, and are drawn again for earlier ones.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.finance._basis import Basis, centres_of
from torch_tensor0.finance._trade import Observed, Trade

# It is added to a Gram matrix with a unit diagonal. It lies well above the rounding of that, and so leaves
# out what is collinear, and well below what a sample can resolve.
_RIDGE = 1e-10
# A CPU is fastest on pieces that stay in its cache.
_CPU_PIECE_BYTES = 1 << 22
_BYTES = 8


def piece_length(trade: Trade, values_each: int) -> int:
    """How many paths or dates to work on at once, if each takes this many float64 values."""
    room = trade.sampler.values.budget // 8
    if trade.process.device.type == "cpu":
        room = min(room, _CPU_PIECE_BYTES)
    return max(room // (_BYTES * values_each), 1)


def observed_in_chunks(trade: Trade, key: Tensor) -> Iterator[Observed]:
    """The ``m`` paths of ``key``, one chunk after another."""
    chunk = paths_in_a_chunk(trade)
    for done in range(0, trade.m, chunk):
        yield trade.observe(trade.draw(key, min(chunk, trade.m - done), done))


def paths_in_a_chunk(trade: Trade) -> int:
    """How many paths to draw at once. What the payoff makes of them is taken to be as large again."""
    return piece_length(trade, 2 * trade.sampler.path_values(trade.points))


def _room(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """An empty float64 tensor. NumPy asks for huge pages, without which faults are a fifth of a small fit."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape))
    return torch.empty(shape, dtype=torch.float64, device=device)


class Block(NamedTuple):
    """All the paths on some consecutive ``dates``. Tensors have the dates first and the paths last."""

    dates: slice
    # One for all blocks, which fill in their dates. Small tensors of each would fragment the heap.
    fit: "Fit"
    centred: Tensor  # The variables, less any centres.
    amounts: Tensor
    discounts: Tensor


def blocks_backward(trade: Trade, key: Tensor) -> Iterator[Block]:
    """The paths of ``key`` in blocks, the latest first. A block is valid until the next is asked for."""
    chunks = observed_in_chunks(trade, key)
    first = next(chunks)
    basis, m = trade.basis_for(first), trade.m
    common_discounts = None if callable(trade.discount) else trade.discount.detach().T
    states = basis.variables - (trade.features is None)  # The default basis has the payoff last.
    rows = states + 1 + (common_discounts is None)
    span = min(max(trade.sampler.values.budget * 5 // 8 // (_BYTES * rows * m), 1), trade.dates)
    held = _room((span, rows, m), trade.process.device)
    fit = Fit(basis, held.new_empty(trade.dates, states, 1), held.new_empty(trade.dates, 1, basis.size))
    length = piece_length(trade, basis.size * m)

    def hold(observed: Observed, dates: slice, done: int) -> int:
        """Write the paths after the first ``done``, and count them in."""
        variables, end = list(observed.variables), done + len(observed.amounts)
        if trade.features is not None:
            variables.append(observed.amounts[:, None])
        if common_discounts is None:
            variables.append(observed.discounts[:, None])
        out = held[: dates.stop - dates.start, :, done:end]
        observed._replace(variables=variables).write_variables(out, dates)
        return end

    done = hold(first, slice(trade.dates - span, trade.dates), 0)
    del first
    for end in range(trade.dates, 0, -span):
        start = max(end - span, 0)
        while done < m:
            done = hold(next(chunks), slice(start, end), done)
        chunks, done = observed_in_chunks(trade, key), 0
        for stop in range(end, start, -length):
            dates = slice(max(stop - length, start), stop)
            part = held[dates.start - start : stop - start]
            fit.centres[dates] = centres_of(part[:, :states])
            part[:, :states].sub_(fit.centres[dates])
            discounts = part[:, -1] if common_discounts is None else common_discounts[dates]
            yield Block(dates, fit, part[:, : basis.variables], part[:, states], discounts)


def inverse_grams(features: Tensor) -> Tensor:
    """For each date, the matrix that takes ``features @ target`` to the coefficients of least squares."""
    gram = features @ features.mT
    norms = gram.diagonal(dim1=-2, dim2=-1).sqrt()
    scales = norms.reciprocal().masked_fill(norms == 0, 0.0)
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky_ex(gram * scales[:, None] * scales[..., None] + _RIDGE * identity).L
    root: Tensor = torch.linalg.solve_triangular(factor, torch.diag_embed(scales), upper=False)
    return root.mT @ root


def fitted(features: Tensor, targets: Tensor) -> Tensor:
    """The least-squares fit of ``targets``, of shape (dates, paths), as coefficients (dates, 1, features)."""
    return targets[:, None] @ features.mT @ inverse_grams(features)


class Fit(NamedTuple):
    """A function of the state on each date."""

    basis: Basis
    centres: Tensor  # (dates, variables, 1), without the payoff of the default basis.
    coefficients: Tensor  # (dates, 1, features)

    def in_pieces(self, trade: Trade, observed: Observed) -> Iterator[tuple[Tensor, Tensor]]:
        """The function's values and the payoff's, of shape (dates, paths), on pieces of the paths in turn."""
        length = piece_length(trade, trade.dates * self.basis.size)
        for done in range(0, max(len(observed.amounts), 1), length):
            piece = observed.part(slice(done, done + length))
            variables = self.centres.new_empty(trade.dates, self.basis.variables, len(piece.amounts))
            piece.write_variables(variables)[:, : self.centres.shape[1]].sub_(self.centres)
            amounts = variables[:, -1] if trade.features is None else piece.amounts.detach().T
            yield (self.coefficients @ self.basis.features(variables))[:, 0], amounts

    def soundness(self) -> Tensor:
        """A factor for results: 1, or NaN if the paths of the fit had a value that is not finite."""
        return self.centres.new_ones(()).masked_fill(self.coefficients.isnan().any(), torch.nan)
