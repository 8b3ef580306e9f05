"""A Krylov basis of torch's vectors, in one array that is updated in place. See ``Engine``."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.ops._modes import transforms_active
from torch_tensor0.tensor._backends._torch_backend import TORCH

# Beyond these, NumPy's BLAS would start threads of its own beside torch's.
_LONGEST_SHORT_VECTOR, _MOST_REAL_ENTRIES, _MOST_COMPLEX_ENTRIES = 10_000, 400_000, 4_000


def _remove(rows: Tensor, vector: Tensor, overlaps: Tensor, remainder: Tensor) -> None:
    """One run of classical Gram-Schmidt. Autocast leaves products with ``out`` alone."""
    if vector.is_complex():  # Torch would copy all the rows to conjugate them.
        torch.mv(rows, vector.conj().resolve_conj(), out=overlaps).conj_physical_()
    else:
        torch.mv(rows, vector, out=overlaps)
    torch.addmv(vector, rows.t(), overlaps, alpha=-1, out=remainder)


class TensorBasis:
    """A basis on any device. Only ``table`` has to be read on the host."""

    def __init__(self, steps: int, start: Tensor) -> None:
        self.rows = start.new_empty((steps + 1, start.shape[0]))
        self.rows[0] = start
        self.runs = start.new_zeros((2, steps, steps + 1))  # The overlaps of each run of Gram-Schmidt.
        self.least_norm = torch.finfo(start.dtype).tiny ** 0.5  # Below it, the squares have underflowed.

    def vector(self, index: int) -> Tensor:
        return torch.select_copy(self.rows, 0, index)  # The user's function may keep it, or write to it.

    def append(self, last: int, vector: Tensor, is_local: bool) -> None:
        rows, runs, count = self.rows, self.runs, last + 1
        known, new = rows[:count], rows[count]
        if is_local:
            _remove(rows[last - 1 : count], vector, runs[0, last, last - 1 : count], new)
        else:
            _remove(known, vector, runs[0, last, :count], new)
        _remove(known, new, runs[1, last, :count], new)
        norm = TORCH.unscaled_norm(new, 2)
        runs[0, last, count] = norm
        new.div_(norm.clamp_min_(self.least_norm))

    def table(self) -> Tensor:
        return self.runs.sum(0)

    def combined(self, weights: np.ndarray) -> Tensor:
        rows = self.rows[: weights.shape[-1]]
        factors = torch.from_numpy(weights.copy()).to(rows.device, rows.dtype)
        if weights.ndim == 1:
            return torch.mv(rows.t(), factors, out=rows.new_empty(rows.shape[1]))
        return torch.mm(factors, rows, out=rows.new_empty((len(weights), rows.shape[1])))

    def restart(self, weights: np.ndarray) -> None:
        self.rows[: len(weights)] = self.combined(weights)
        self.runs.zero_()


class ShortBasis:
    """A basis of short vectors on the CPU. A step is then all overhead, and NumPy's is a fifth of torch's."""

    def __init__(self, steps: int, start: Tensor) -> None:
        first = start.numpy(force=True)
        self.rows = np.empty((steps + 1, len(first)), first.dtype)
        self.rows[0] = first
        self.overlaps = np.zeros((steps, steps + 1), first.dtype)

    def vector(self, index: int) -> Tensor:
        return torch.from_numpy(self.rows[index].copy())

    @np.errstate(all="ignore")  # The test of convergence reports NaN and infinity.
    def append(self, last: int, vector: Tensor, is_local: bool) -> None:
        rows, overlaps, count = self.rows, self.overlaps[last], last + 1
        first = last - 1 if is_local else 0
        near, known, new = rows[first:count], rows[:count], rows[count]
        image = vector.numpy(force=True)
        early = near.dot(image.conj()).conj()
        np.subtract(image, early.dot(near), new)
        late = known.dot(new.conj()).conj()
        new -= late.dot(known)
        late[first:] += early
        overlaps[:count] = late
        overlaps[count] = norm = math.sqrt(new.dot(new.conj()).real)
        new *= 1 / norm if norm else 0

    def table(self) -> np.ndarray:
        return self.overlaps

    def _combined(self, weights: np.ndarray) -> np.ndarray:
        return weights.astype(self.rows.dtype).dot(self.rows[: weights.shape[-1]])

    def combined(self, weights: np.ndarray) -> Tensor:
        if weights.ndim == 1 or len(weights) == 1:
            return torch.from_numpy(self._combined(weights))
        # A product of matrices is threaded much sooner than one with a vector.
        return torch.from_numpy(np.stack(list(map(self._combined, weights))))

    def restart(self, weights: np.ndarray) -> None:
        self.rows[: len(weights)] = self.combined(weights).numpy()


def new_basis(steps: int, start: Tensor) -> TensorBasis | ShortBasis:
    length = start.shape[0]
    most_entries = _MOST_COMPLEX_ENTRIES if start.is_complex() else _MOST_REAL_ENTRIES
    is_short = length <= _LONGEST_SHORT_VECTOR and length * (steps + 1) <= most_entries
    if is_short and start.is_cpu and not transforms_active():
        return ShortBasis(steps, start)
    return TensorBasis(steps, start)
