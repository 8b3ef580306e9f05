"""Rules that choose which singular values or eigenvalues stay. They are all that reads values on the host."""

import math
import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._maps._block_vector import check_tolerances
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap
from torch_tensor0.tensor._maps._packed import backend_of, data_of
from torch_tensor0.tensor._maps._tensor_map import BlockMap
from torch_tensor0.tensor._planning._structure import segments_of
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, dim, labels_of
from torch_tensor0.tensor._symmetry._sectors import label_dim

Key = Callable[[Any], Any]


def require_readable(tensor: BlockMap) -> None:
    """Refuses a map whose values a rule cannot read."""
    if data_of(tensor).ndim > 1 or not backend_of(tensor).is_readable(data_of(tensor)):
        raise ValueError(
            "svd_trunc and eigh_trunc choose a bond from the values, so they cannot run under vmap, jit "
            "or export. Truncate each map outside, or pass trunc=None."
        )


@cached
def _costs(space: ElementarySpace) -> np.ndarray:
    dims = [label_dim(space.sector_spec, label) for label in labels_of(space)]
    return np.array(dims, np.int64).repeat([count for _, count in space.sectors])


class _Spectrum:
    """The moduli of a diagonal map on the host, with the quantum dimension of each as its cost.

    ``unseen`` is the norm of further, smaller values that have been dropped already.
    """

    def __init__(self, diagonal: DiagonalTensorMap, unseen: float) -> None:
        require_readable(diagonal)
        backend, values = backend_of(diagonal), data_of(diagonal)
        self.unseen = unseen
        self.space = diagonal.index_space
        self._backend, self._values = backend, values
        self.sizes = abs(backend.to_host(backend.detach(values)))
        self.largest = self.sizes.max(initial=0.0)
        if not math.isfinite(self.largest):
            raise ValueError(
                "svd_trunc or eigh_trunc found NaN or infinity in a spectrum. Check the steps that made it."
            )
        self.costs = _costs(self.space)

    def keys(self, by: Key) -> np.ndarray:
        if by is abs:
            return self.sizes
        keys = by(abs(self._backend.detach(self._values)))
        keys = self._backend.to_host(keys) if self._backend.is_array(keys) else np.asarray(keys, np.float64)
        if keys.shape != self.sizes.shape:
            raise ValueError(
                f"trunc: by must give one key for each value, shape {self.sizes.shape}, got {keys.shape}."
            )
        return keys

    def ranking(self, by: Key, is_descending: bool) -> np.ndarray:
        return (-self.keys(by) if is_descending else self.keys(by)).argsort(kind="stable")

    def threshold(self, atol: float, rtol: float) -> float:
        # Squares are taken relative to the largest value, so that none overflows.
        unit = self.largest or 1.0
        squares = (self.costs * (self.sizes / unit) ** 2).sum() + (self.unseen / unit) ** 2
        return max(atol, rtol * unit * squares**0.5)


class Truncation:
    """A truncation rule. ``a & b`` keeps what both keep, and ``a | b`` what either keeps."""

    def _kept(self, spectrum: _Spectrum) -> np.ndarray:
        """The places in the packed vector of the values that stay."""
        raise NotImplementedError

    def __and__(self, other: "Truncation") -> "Truncation":
        return Combined("&", self, other) if isinstance(other, Truncation) else NotImplemented

    def __or__(self, other: "Truncation") -> "Truncation":
        return Combined("|", self, other) if isinstance(other, Truncation) else NotImplemented


def kept_places(rule: Truncation, diagonal: DiagonalTensorMap, unseen: float = 0.0) -> np.ndarray:
    """The places in the packed array of ``diagonal`` of the values that ``rule`` keeps.

    They rise, unless the rule is a :class:`truncrank` with an order of its own. ``unseen`` is the norm of
    further, smaller values that have been dropped already.
    """
    places = rule._kept(_Spectrum(diagonal, unseen))
    return places if isinstance(rule, truncrank) and not _prefers_largest(rule) else np.sort(places)


def _prefers_largest(rule: Truncation) -> bool:
    is_by_size = getattr(rule, "by", abs) is abs and getattr(rule, "rev", True)
    return is_by_size and not getattr(rule, "keep_below", False)


def most_kept(rule: Truncation) -> float:
    """A bound on the dense dimension that ``rule`` keeps. Refuses a rule that may keep small values first."""
    if isinstance(rule, Combined):
        bounds = most_kept(rule.first), most_kept(rule.second)
        return min(bounds) if rule.symbol == "&" else sum(bounds)
    if not _prefers_largest(rule):
        raise ValueError(
            f"svd_trunc: alg='randomized' finds only the largest values, but trunc={rule!r} may keep others. "
            "Leave alg out."
        )
    if isinstance(rule, truncrank):
        return rule.howmany
    return dim(rule.space) if isinstance(rule, truncspace) else math.inf


@dataclass(frozen=True)
class Combined(Truncation):
    symbol: str
    first: Truncation
    second: Truncation

    def _kept(self, spectrum: _Spectrum) -> np.ndarray:
        combine = np.intersect1d if self.symbol == "&" else np.union1d
        return combine(self.first._kept(spectrum), self.second._kept(spectrum))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the operator and the two rules, and so does not name this class."""
        return operator.and_ if self.symbol == "&" else operator.or_, (self.first, self.second)

    def __repr__(self) -> str:
        return f"({self.first!r} {self.symbol} {self.second!r})"


@dataclass(frozen=True)
class notrunc(Truncation):
    """The rule for :func:`svd_trunc` and :func:`eigh_trunc` that keeps every value."""

    def _kept(self, spectrum: _Spectrum) -> np.ndarray:
        return np.arange(len(spectrum.sizes))


@dataclass(frozen=True)
class truncrank(Truncation):
    """The rule for :func:`svd_trunc` that keeps the largest values of all sectors, up to a dimension.

    Args:
        howmany: The most that the dense dimension of the new leg may be. From the largest down, a value is
            kept if its quantum dimension still fits.
        by: A function from the array of all moduli to the keys by which they are ranked.
        rev: Whether the largest keys come first.
    """

    howmany: int
    _: KW_ONLY
    by: Key = abs
    rev: bool = True

    def __post_init__(self) -> None:
        as_int_within("truncrank: howmany", self.howmany, 0, 2**62)

    def _kept(self, spectrum: _Spectrum) -> np.ndarray:
        ranking = spectrum.ranking(self.by, self.rev)
        room, kept = int(self.howmany), [ranking[:0]]
        # Each round takes the longest run that fits, and then passes over all that no longer would.
        while room and len(ranking := ranking[spectrum.costs[ranking] <= room]):
            totals = spectrum.costs[ranking].cumsum()
            count = totals.searchsorted(room, "right")
            kept.append(ranking[:count])
            ranking, room = ranking[count:], room - int(totals[count - 1])
        return np.concatenate(kept)


@dataclass(frozen=True, kw_only=True)
class trunctol(Truncation):
    """The rule for :func:`svd_trunc` that keeps the values of at least ``max(atol, rtol * norm)``.

    ``norm`` is that of the whole map. ``by`` maps the array of all moduli to what is compared with that
    bound. With ``keep_below``, the values of at most the bound are kept instead.
    """

    atol: float = 0.0
    rtol: float = 0.0
    by: Key = abs
    keep_below: bool = False

    def __post_init__(self) -> None:
        check_tolerances("trunctol", self.atol, self.rtol)

    def _kept(self, spectrum: _Spectrum) -> np.ndarray:
        keys, threshold = spectrum.keys(self.by), spectrum.threshold(self.atol, self.rtol)
        return np.flatnonzero(keys <= threshold if self.keep_below else keys >= threshold)


@dataclass(frozen=True, kw_only=True)
class truncerror(Truncation):
    """The rule for :func:`svd_trunc` that drops the smallest values, as far as an error allows.

    The norm of all that is dropped is at most ``max(atol, rtol * norm)``, where ``norm`` is the whole map's.
    """

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        check_tolerances("truncerror", self.atol, self.rtol)

    def _kept(self, spectrum: _Spectrum) -> np.ndarray:
        ranking = spectrum.ranking(abs, False)
        dropped = np.hypot.accumulate(spectrum.sizes[ranking] * spectrum.costs[ranking] ** 0.5)
        errors = np.hypot(dropped, spectrum.unseen)
        return ranking[errors > spectrum.threshold(self.atol, self.rtol)]


@dataclass(frozen=True)
class truncspace(Truncation):
    """The rule for :func:`svd_trunc` that keeps, in each sector, as many values as ``space`` has.

    ``space`` is one leg that is not dual. The largest values are kept, unless ``by`` and ``rev`` rank them
    otherwise, as in :class:`truncrank`.
    """

    space: ElementarySpace
    _: KW_ONLY
    by: Key = abs
    rev: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.space, ElementarySpace) or self.space.is_dual:
            raise ValueError(f"truncspace takes one space that is not dual, got {self.space!r}. Use fuse.")

    def _kept(self, spectrum: _Spectrum) -> np.ndarray:
        if self.space.sector_spec != spectrum.space.sector_spec:
            raise ValueError(
                f"truncspace: the space is {self.space!r}, but the map's symmetry is "
                f"{spectrum.space.sector_spec!r}."
            )
        ranking = spectrum.ranking(self.by, self.rev)
        counts = dict(self.space.sectors)
        kept = [np.empty(0, np.int64)]
        for label, segment in segments_of(spectrum.space).items():
            in_sector = ranking[(ranking >= segment.start) & (ranking < segment.stop)]
            kept.append(in_sector[: counts.get(label, 0)])
        return np.concatenate(kept)
