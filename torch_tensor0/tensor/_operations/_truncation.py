"""Rules that choose which singular values or eigenvalues stay. They are all that reads values on the host."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._maps._block_vector import check_tolerances
from torch_tensor0.tensor._planning._structure import segments_of
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, labels_of
from torch_tensor0.tensor._symmetry._sectors import label_dim

Key = Callable[[Any], Any]


class Spectrum:
    def __init__(self, backend: Backend, space: ElementarySpace, values: Array) -> None:
        if values.ndim > 1 or not backend.is_readable(values):
            raise ValueError(
                "A truncation chooses its bond from the values, so it cannot run under vmap, jit or export. "
                "Truncate each map outside, or pass trunc=None."
            )
        self.space, self._backend, self._moduli = space, backend, abs(backend.detach(values))
        self.sizes = backend.to_host(self._moduli)
        if not np.isfinite(self.sizes).all():
            raise ValueError(
                "The spectrum to truncate holds NaN or infinity. Check the steps that made the map."
            )
        dims = [label_dim(space.sector_spec, label) for label in labels_of(space)]
        self.costs = np.repeat(np.array(dims, np.int64), [count for _, count in space.sectors])
        # Squares are taken relative to the largest value, so that none overflows.
        self.unit = self.sizes.max(initial=0.0) or 1.0
        self.weights = self.costs * (self.sizes / self.unit) ** 2

    def keys(self, by: Key) -> np.ndarray:
        if by is abs:
            return self.sizes
        keys = by(self._moduli)
        keys = self._backend.to_host(keys) if self._backend.is_array(keys) else np.asarray(keys, np.float64)
        if keys.shape != self.sizes.shape:
            raise ValueError(
                f"by must give one key for each value, shape {self.sizes.shape}, got {keys.shape}."
            )
        return keys

    def ranking(self, by: Key, is_descending: bool) -> np.ndarray:
        return np.argsort(-self.keys(by) if is_descending else self.keys(by), kind="stable")

    def threshold(self, atol: float, rtol: float) -> float:
        return max(atol, rtol * self.unit * self.weights.sum() ** 0.5)


class Truncation:
    """``a & b`` keeps what both keep, and ``a | b`` what either keeps."""

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        """Their places in the packed vector."""
        raise NotImplementedError

    def __and__(self, other: "Truncation") -> "Truncation":
        return Combined("&", self, other) if isinstance(other, Truncation) else NotImplemented

    def __or__(self, other: "Truncation") -> "Truncation":
        return Combined("|", self, other) if isinstance(other, Truncation) else NotImplemented


@dataclass(frozen=True)
class Combined(Truncation):
    symbol: str
    first: Truncation
    second: Truncation

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        combine = np.intersect1d if self.symbol == "&" else np.union1d
        return combine(self.first._kept(spectrum), self.second._kept(spectrum))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the operator and the two rules, and so does not name this class."""
        return operator.and_ if self.symbol == "&" else operator.or_, (self.first, self.second)

    def __repr__(self) -> str:
        return f"({self.first!r} {self.symbol} {self.second!r})"


@dataclass(frozen=True)
class notrunc(Truncation):
    """Keeps every value."""

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        return np.arange(len(spectrum.sizes))


@dataclass(frozen=True)
class truncrank(Truncation):
    """From the largest down, keeps each value whose quantum dimension still fits in ``howmany``."""

    howmany: int
    _: KW_ONLY
    by: Key = abs
    rev: bool = True

    def __post_init__(self) -> None:
        as_int_within("truncrank: howmany", self.howmany, 0, 2**62)

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        ranking, room, kept = spectrum.ranking(self.by, self.rev), int(self.howmany), []
        for place, cost in zip(ranking.tolist(), spectrum.costs[ranking].tolist(), strict=True):
            if cost <= room:
                kept.append(place)
                room -= cost
        return np.array(kept, np.int64)


@dataclass(frozen=True, kw_only=True)
class trunctol(Truncation):
    """Keeps the values that are at least ``max(atol, rtol * norm)``, or with ``keep_below`` at most that."""

    atol: float = 0.0
    rtol: float = 0.0
    by: Key = abs
    keep_below: bool = False

    def __post_init__(self) -> None:
        check_tolerances("trunctol", self.atol, self.rtol)

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        keys, threshold = spectrum.keys(self.by), spectrum.threshold(self.atol, self.rtol)
        return np.flatnonzero(keys <= threshold if self.keep_below else keys >= threshold)


@dataclass(frozen=True, kw_only=True)
class truncerror(Truncation):
    """Drops the smallest values while the norm of all dropped is at most ``max(atol, rtol * norm)``."""

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        check_tolerances("truncerror", self.atol, self.rtol)

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        ranking = spectrum.ranking(abs, False)
        errors = np.hypot.accumulate(spectrum.sizes[ranking] * spectrum.costs[ranking] ** 0.5)
        return ranking[errors > spectrum.threshold(self.atol, self.rtol)]


@dataclass(frozen=True)
class truncspace(Truncation):
    """In each sector, keeps as many of the largest values as ``space`` has."""

    space: ElementarySpace
    _: KW_ONLY
    by: Key = abs
    rev: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.space, ElementarySpace) or self.space.is_dual:
            raise ValueError(f"truncspace takes one space that is not dual, got {self.space!r}. Use fuse.")

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        if self.space.sector_spec != spectrum.space.sector_spec:
            raise ValueError(
                f"truncspace: the space is {self.space!r}, but the map's symmetry is "
                f"{spectrum.space.sector_spec!r}."
            )
        ranking, counts, kept = (
            spectrum.ranking(self.by, self.rev),
            dict(self.space.sectors),
            [np.empty(0, np.int64)],
        )
        for label, segment in segments_of(spectrum.space).items():
            kept.append(
                ranking[(ranking >= segment.start) & (ranking < segment.stop)][: counts.get(label, 0)]
            )
        return np.concatenate(kept)
