"""Rules that choose which singular values or eigenvalues stay."""

import math
import numbers
import operator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeGuard

import numpy as np

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._maps._block_vector import check_tolerances
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap
from torch_tensor0.tensor._maps._packed import backend_of, data_of
from torch_tensor0.tensor._operations._spectrum import Key, Spectrum, keys_by
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace, dim


class Truncation:
    """A truncation rule. ``a & b`` keeps what both keep, and ``a | b`` what either keeps."""

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        """The places in the packed vector of the values that stay."""
        raise NotImplementedError

    def __and__(self, other: "Truncation") -> "Truncation":
        return Combined("&", self, other) if isinstance(other, Truncation) else NotImplemented

    def __or__(self, other: "Truncation") -> "Truncation":
        return Combined("|", self, other) if isinstance(other, Truncation) else NotImplemented


def truncates(trunc: Any, caller: str) -> TypeGuard[Truncation]:
    """Whether the argument ``trunc`` is a rule that may drop a value."""
    if not (trunc is None or isinstance(trunc, Truncation)):
        raise TypeError(f"{caller}: trunc must be a rule such as truncrank(32), or None, got {trunc!r}.")
    return not (trunc is None or isinstance(trunc, notrunc))


def kept_places(rule: Truncation, diagonal: DiagonalTensorMap, unseen: float = 0.0) -> np.ndarray:
    """The places in the packed array of ``diagonal`` of the values that ``rule`` keeps.

    They rise, unless the rule is a :class:`truncrank` with an order of its own. ``unseen`` is the norm of
    further, smaller values that have been dropped already.
    """
    places = rule._kept(Spectrum(diagonal, unseen))
    return places if isinstance(rule, truncrank) and not prefers_largest(rule) else np.sort(places)


def fixed_bond(rule: Truncation) -> ElementarySpace | None:
    """The space that says how many values ``rule`` keeps in each sector, or None if the values do."""
    if isinstance(rule, trunclowest) and isinstance(rule.howmany, ElementarySpace):
        return rule.howmany
    return rule.space if isinstance(rule, truncspace) else None


def ranking_keys(rule: Truncation, diagonal: DiagonalTensorMap) -> Array:
    """A key for each value, on its device. A rule with a fixed bond keeps those with the lowest keys."""
    backend = backend_of(diagonal)
    values = backend.detach(data_of(diagonal))
    if not isinstance(rule, truncspace):
        return values.real
    keys = abs(values) if rule.by is abs else _keys_of_members(backend, rule.by, abs(values))
    return keys * (-1 if rule.rev else 1)  # Unlike a negation, this takes truth values too.


def _keys_of_members(backend: Backend, by: Key, moduli: Array) -> Array:
    """``by`` sees one member of a batch at a time, as it would under ``vmap``."""
    if moduli.ndim > 1:
        members = [_keys_of_members(backend, by, member) for member in moduli]
        return backend.xp.stack(members) if members else moduli
    keys = keys_by(backend, by, moduli)
    return keys if backend.is_array(keys) else backend.as_array(keys, moduli.dtype, moduli.device)


def prefers_largest(rule: Truncation) -> bool:
    """Whether a rule that is not made of others keeps larger moduli before smaller ones."""
    if isinstance(rule, (truncrank, truncspace)):
        return rule.by is abs and rule.rev
    if isinstance(rule, trunctol):
        return rule.by is abs and not rule.keep_below
    return isinstance(rule, (truncerror, notrunc))


def _check_dimension(name: str, value: Any) -> None:
    """The dimension of a space of anyons is no integer, and so a limit on it need not be one."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        if not 0 <= float(value) <= 2**62:
            raise ValueError(f"{name} must be a number from 0 to 2^62, got {value!r}.")
    else:
        as_int_within(name, value, 0, 2**62)


def _check_leg(caller: str, value: Any) -> None:
    if not isinstance(value, ElementarySpace) or value.is_dual:
        raise ValueError(f"{caller} takes one space that is not dual, got {value!r}. Use fuse.")


def most_kept(rule: Truncation) -> float:
    """A bound on the dense dimension that ``rule`` keeps. Refuses a rule that may keep small values first."""
    if isinstance(rule, Combined):
        bounds = most_kept(rule.first), most_kept(rule.second)
        return min(bounds) if rule.symbol == "&" else sum(bounds)
    if isinstance(rule, truncmultiplets):
        raise ValueError(
            f"svd_trunc: alg='randomized' is too inexact to tell which values are equal, as trunc={rule!r} "
            "must. Leave alg out."
        )
    if not prefers_largest(rule):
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
    """The rule for :func:`svd_trunc` and :func:`eigh_trunc` that keeps every value."""

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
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

    howmany: float
    _: KW_ONLY
    by: Key = abs
    rev: bool = True

    def __post_init__(self) -> None:
        _check_dimension("truncrank: howmany", self.howmany)

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        return spectrum.within_dimension(spectrum.ranking(self.by, self.rev), self.howmany)


@dataclass(frozen=True, kw_only=True)
class trunctol(Truncation):
    """The rule for :func:`svd_trunc` that keeps the values of at least ``max(atol, rtol * norm)``.

    Args:
        atol: The absolute bound.
        rtol: The bound relative to ``norm``, the norm of the whole map.
        by: A function from the array of all moduli to what is compared with the bound.
        keep_below: Whether to keep the values of at most the bound instead.
    """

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
    """The rule for :func:`svd_trunc` that drops the smallest values, as far as an error allows.

    The norm of all that is dropped is at most ``max(atol, rtol * norm)``, where ``norm`` is the whole map's.
    """

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        check_tolerances("truncerror", self.atol, self.rtol)

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        ranking = spectrum.ranking(abs, False)
        dropped = np.hypot.accumulate(spectrum.sizes[ranking] * spectrum.costs[ranking] ** 0.5)
        errors = np.hypot(dropped, spectrum.unseen)
        return ranking[errors > spectrum.threshold(self.atol, self.rtol)]


@dataclass(frozen=True)
class truncspace(Truncation):
    """The rule for :func:`svd_trunc` that keeps, in each sector, as many values as ``space`` has.

    ``space`` is one leg that is not dual. The largest values are kept, unless ``by`` and ``rev`` rank them
    otherwise, as in :class:`truncrank`. The new leg does not depend on the values, so this rule alone runs
    under ``torch.compile``, ``torch.export``, ``vmap`` and ``jax.jit``.
    """

    space: ElementarySpace
    _: KW_ONLY
    by: Key = abs
    rev: bool = True

    def __post_init__(self) -> None:
        _check_leg("truncspace", self.space)

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        return spectrum.within_space(spectrum.ranking(self.by, self.rev), self.space)


@dataclass(frozen=True)
class trunclowest(Truncation):
    """The rule for :func:`eigh_trunc` that keeps the lowest eigenvalues, or those of lowest real part.

    Args:
        howmany: A limit on the dense dimension of the new leg, which all sectors share as in
            :class:`truncrank`. Or a space with the number for each sector, which compiles as
            :class:`truncspace` does.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> v = t0.space(t0.Z2Irrep, {0: 2, 1: 2})
        >>> h = t0.diagm(v, v, {0: [-3.0, 5.0], 1: [1.0, 2.0]})
        >>> t0.eigh_trunc(h, trunc=t0.trunclowest(2))[0].storage.data
        tensor([-3.,  1.])
    """

    howmany: float | ElementarySpace

    def __post_init__(self) -> None:
        if isinstance(self.howmany, ElementarySpace):
            _check_leg("trunclowest", self.howmany)
        else:
            _check_dimension("trunclowest: howmany, if not one space,", self.howmany)

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        ranking = spectrum.real_parts.argsort(kind="stable")
        if isinstance(self.howmany, ElementarySpace):
            return spectrum.within_space(ranking, self.howmany)
        return spectrum.within_dimension(ranking, self.howmany)


@dataclass(frozen=True)
class truncmultiplets(Truncation):
    """The rule that cuts where another does, but never between equal values, in one sector or in several.

    Each rule keeps its promise. :class:`truncrank`, :class:`truncspace` and :class:`trunclowest` drop all of
    a multiplet that they would split, and :class:`trunctol` and :class:`truncerror` keep all of it.

    Args:
        rule: Any rule. Moduli are compared, except under :class:`trunclowest`, where real parts are.
        atol, rtol: Neighbouring values are equal if they differ by at most ``max(atol, rtol * size)``, plus
            16 eps of the largest value. ``size`` is the larger of their moduli. By default ``rtol`` is
            eps^(2/3).
        grow: Whether to keep every multiplet that would be split, even beyond a limit on the new leg.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> v = t0.space(t0.U1Irrep, {0: 1, 1: 1, -1: 1})
        >>> a = t0.diagm(v, v, {0: [2.0], 1: [1.0], -1: [1.0]})
        >>> t0.svd_trunc(a, trunc=t0.truncmultiplets(t0.truncrank(2)))[1].storage.data
        tensor([2.])
    """

    rule: Truncation
    _: KW_ONLY
    atol: float = 0.0
    rtol: float | None = None
    grow: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Truncation):
            raise TypeError(f"truncmultiplets: rule must be a rule such as truncrank(32), got {self.rule!r}.")
        check_tolerances("truncmultiplets", self.atol, 0.0 if self.rtol is None else self.rtol)

    def _kept(self, spectrum: Spectrum) -> np.ndarray:
        rule = self.rule
        if isinstance(rule, Combined):
            first, second = replace(self, rule=rule.first), replace(self, rule=rule.second)
            return Combined(rule.symbol, first, second)._kept(spectrum)
        places = rule._kept(spectrum)
        while isinstance(rule, truncmultiplets):
            rule = rule.rule
        levels = spectrum.real_parts if isinstance(rule, trunclowest) else spectrum.sizes
        multiplets = spectrum.multiplets(levels, self.atol, self.rtol)
        if self.grow or isinstance(rule, (trunctol, truncerror)):
            return np.flatnonzero(np.isin(multiplets, multiplets[places]))
        return np.flatnonzero(~np.isin(multiplets, np.delete(multiplets, places)))
