"""The values of a factorisation on the host, as the rules whose bond depends on them read them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._backends._couplings import ROUNDING
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap
from torch_tensor0.tensor._maps._packed import backend_of, data_of
from torch_tensor0.tensor._maps._tensor_map import BlockMap
from torch_tensor0.tensor._planning._cuts import require_same_symmetry
from torch_tensor0.tensor._planning._structure import segments_of
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, labels_of
from torch_tensor0.tensor._symmetry._sectors import label_dim

Key = Callable[[Any], Any]
# Irrational dimensions whose sum is just the room may exceed it by rounding.
_SLACK = 1e-11


def require_readable(tensor: BlockMap) -> None:
    """Refuses a map whose values a rule cannot read."""
    if data_of(tensor).ndim > 1 or not backend_of(tensor).is_readable(data_of(tensor)):
        raise ValueError(
            "trunc: this rule chooses a bond from the values, so it cannot run under vmap, jit or export. "
            "Fix the bond with truncspace(space) alone, or truncate each map outside."
        )


def keys_by(backend: Backend, by: Key, moduli: Array) -> Array | np.ndarray:
    """What a rule's function ``by`` makes of the vector of all moduli."""
    keys = by(moduli)
    if not backend.is_array(keys):
        keys = np.asarray(keys, np.float64)
    if keys.shape != moduli.shape:
        raise ValueError(
            f"trunc: by must give one key for each value, shape {tuple(moduli.shape)}, "
            f"got {tuple(keys.shape)}."
        )
    return keys


@cached
def _costs(space: ElementarySpace) -> np.ndarray:
    dims = [label_dim(space.sector_spec, label) for label in labels_of(space)]
    return np.array(dims, np.float64).repeat([count for _, count in space.sectors])


class Spectrum:
    """The values of a real or complex diagonal map. A place is an index of its packed array.

    Attributes:
        sizes, real_parts: The modulus and the real part of each value.
        costs: The quantum dimension of each.
        unseen: The norm of further, smaller values that have been dropped already.
    """

    def __init__(self, diagonal: DiagonalTensorMap, unseen: float) -> None:
        require_readable(diagonal)
        backend = backend_of(diagonal)
        values = backend.detach(data_of(diagonal))
        self._backend, self._values, self._space = backend, values, diagonal.index_space
        if backend.is_complex(values):
            self.real_parts, self.sizes = backend.to_host(values.real), backend.to_host(abs(values))
        else:
            self.real_parts = backend.to_host(values)
            self.sizes = abs(self.real_parts)
        self._largest = self.sizes.max(initial=0.0)
        if not math.isfinite(self._largest):
            raise ValueError("trunc: a spectrum holds NaN or infinity. Check the steps that made it.")
        self.costs, self.unseen = _costs(self._space), unseen

    def keys(self, by: Key) -> np.ndarray:
        if by is abs:
            return self.sizes
        keys = keys_by(self._backend, by, abs(self._values))
        return keys if isinstance(keys, np.ndarray) else self._backend.to_host(keys)

    def ranking(self, by: Key, is_descending: bool) -> np.ndarray:
        return (-self.keys(by) if is_descending else self.keys(by)).argsort(kind="stable")

    def threshold(self, atol: float, rtol: float) -> float:
        # Squares are taken relative to the largest value, so that none overflows.
        unit = self._largest or 1.0
        squares = (self.costs * (self.sizes / unit) ** 2).sum() + (self.unseen / unit) ** 2
        return max(atol, rtol * unit * squares**0.5)

    def within_dimension(self, ranking: np.ndarray, dimension: float) -> np.ndarray:
        """Each place of ``ranking`` in turn whose quantum dimension still fits in ``dimension``."""
        room, kept = float(dimension) * (1 + _SLACK), [ranking[:0]]
        # Each round takes the longest run that fits, and then passes over all that no longer would.
        while room >= 1 and len(ranking := ranking[self.costs[ranking] <= room]):
            totals = self.costs[ranking].cumsum()
            count = totals.searchsorted(room, "right")
            kept.append(ranking[:count])
            ranking, room = ranking[count:], room - totals[count - 1]
        return np.concatenate(kept)

    def within_space(self, ranking: np.ndarray, wanted: ElementarySpace) -> np.ndarray:
        """The first places of ``ranking`` in each sector, as many as ``wanted`` has."""
        require_same_symmetry(wanted, self._space)
        counts, kept = dict(wanted.sectors), [ranking[:0]]
        for label, segment in segments_of(self._space).items():
            in_sector = ranking[(ranking >= segment.start) & (ranking < segment.stop)]
            kept.append(in_sector[: counts.get(label, 0)])
        return np.concatenate(kept)

    def multiplets(self, levels: np.ndarray, atol: float, rtol: float | None) -> np.ndarray:
        """A number for each place, which neighbours among the sorted ``levels`` share if they are equal."""
        eps, order = self._backend.eps(self._values), levels.argsort()
        sizes = np.maximum(self.sizes[order[1:]], self.sizes[order[:-1]])
        allowed = np.maximum(atol, (eps ** (2 / 3) if rtol is None else rtol) * sizes)
        is_apart = np.diff(levels[order]) > allowed + ROUNDING * eps * self._largest
        numbers = np.zeros(len(levels), np.int64)
        numbers[order[1:]] = is_apart.cumsum()
        return numbers
