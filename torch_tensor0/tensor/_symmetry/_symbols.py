"""The ruled part of a sector type: its components that are ``SectorRules``, checked and taken as one.

The part is known by the names of those components. Its labels are theirs one after another, and the copies
of a fusion are numbered with the last component running fastest.
"""

import itertools
import math
import numbers
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._symmetry._registry import rules_named
from torch_tensor0.tensor._symmetry._rules import Label, SectorRules

Names = tuple[str, ...]


def _by_component(names: Names, *labels: Label) -> Iterator[tuple[SectorRules, list[Label]]]:
    start = 0
    for rules in map(rules_named, names):
        end = start + len(rules.unit)
        yield rules, [label[start:end] for label in labels]
        start = end


def _call(rules: SectorRules, method: str, labels: list[Label]) -> str:
    return f"{type(rules).__name__}.{method}({', '.join(map(str, labels))})"


def _checked_label(rules: SectorRules, method: str, arguments: list[Label], given: Any) -> Label:
    if isinstance(given, tuple) and all(isinstance(entry, numbers.Integral) for entry in given):
        label = tuple(map(int, given))
        if len(label) == len(rules.unit) and rules.is_label(label):
            return label
    raise ValueError(
        f"{_call(rules, method, arguments)} gave {given!r} as a label. A label is a tuple of "
        f"{len(rules.unit)} integers that passes is_label."
    )


def _checked_array(
    rules: SectorRules, method: str, labels: list[Label], shape: tuple[int, ...]
) -> np.ndarray:
    given = getattr(rules, method)(*labels)
    array = np.asarray(given)
    is_number = array.ndim == 0 and math.prod(shape) == 1
    if (
        array.dtype.kind not in "iufc"
        or not (is_number or array.shape == shape)
        or not np.isfinite(array).all()
    ):
        raise ValueError(
            f"{_call(rules, method, labels)} must give finite numbers in the shape {shape}, got {given!r}."
        )
    return array.reshape(shape).astype(np.result_type(array, np.float64))


def ruled_unit(names: Names) -> Label:
    return tuple([entry for name in names for entry in rules_named(name).unit])


@cached
def ruled_dual(names: Names, a: Label) -> Label:
    entries: list[int] = []
    for rules, labels in _by_component(names, a):
        dual = _checked_label(rules, "dual", labels, rules.dual(*labels))
        if rules.dual(dual) != labels[0] or _count(rules, labels[0], dual, rules.unit) != 1:
            raise ValueError(
                f"{_call(rules, 'dual', labels)} gave {dual}. Two labels must be each other's duals, and "
                "fuse to the unit once."
            )
        entries += dual
    return tuple(entries)


@cached
def _component_channels(name: str, a: Label, b: Label) -> dict[Label, int]:
    rules = rules_named(name)
    channels: dict[Label, int] = {}
    for c, count in dict(rules.fuse(a, b)).items():
        if not isinstance(count, numbers.Integral) or count < 0:
            raise ValueError(
                f"{_call(rules, 'fuse', [a, b])} gave the multiplicity {count!r}. It must be a whole number."
            )
        if count:
            channels[_checked_label(rules, "fuse", [a, b], c)] = int(count)
    return dict(sorted(channels.items()))


def _count(rules: SectorRules, a: Label, b: Label, c: Label) -> int:
    return _component_channels(rules.name, a, b).get(c, 0)


@cached
def ruled_channels(names: Names, a: Label, b: Label) -> tuple[tuple[Label, int], ...]:
    """Each sector of a x b, with its multiplicity."""
    options = [
        _component_channels(rules.name, *labels).items() for rules, labels in _by_component(names, a, b)
    ]
    return tuple(
        (sum([c for c, _ in chosen], ()), math.prod([count for _, count in chosen]))
        for chosen in itertools.product(*options)
    )


def multiplicities(names: Names, a: Label, b: Label, c: Label) -> list[int]:
    """How often c occurs in a x b, for each component."""
    return [_count(rules, *labels) for rules, labels in _by_component(names, a, b, c)]


@cached
def ruled_dim(names: Names, a: Label) -> float:
    """The quantum dimension, as an int if every component gives one."""
    dims: list[Any] = []
    for rules, labels in _by_component(names, a):
        dim: Any = rules.dim(*labels)
        if not isinstance(dim, numbers.Real) or not 0 < float(dim) < math.inf:
            raise ValueError(f"{_call(rules, 'dim', labels)} must give a positive number, got {dim!r}.")
        is_whole = isinstance(dim, numbers.Integral) or (
            rules.braiding != "anyonic" and dim == math.floor(dim)
        )
        dims.append(math.floor(dim) if is_whole else float(dim))
    return math.prod(dims)


@cached
def ruled_f(names: Names, *labels: Label) -> np.ndarray:
    """The F symbol of six labels. It is empty if they do not fuse as it needs."""
    factors = []
    for rules, own in _by_component(names, *labels):
        a, b, c, d, e, f = own
        shape = tuple([_count(rules, *triad) for triad in ((a, b, e), (e, c, d), (b, c, f), (a, f, d))])
        factors.append(_checked_array(rules, "f_symbol", own, shape) if all(shape) else np.zeros(shape))
    return reduce(np.kron, factors)


@cached
def ruled_r(names: Names, *labels: Label) -> np.ndarray:
    """The R symbol of three labels that fuse."""
    factors = [
        _checked_array(rules, "r_symbol", own, (_count(rules, *own),) * 2)
        for rules, own in _by_component(names, *labels)
    ]
    return reduce(np.kron, factors)


@cached
def ruled_twist(names: Names, a: Label) -> complex:
    """The twist, which is exactly 1 or -1 unless a component is anyonic."""
    product: complex = 1
    for rules, labels in _by_component(names, a):
        if rules.braiding != "bosonic":
            twist = complex(_checked_array(rules, "twist", labels, ()))
            product *= twist if rules.braiding == "anyonic" else math.copysign(1, twist.real)
    return product


@cached
def ruled_indicator(names: Names, a: Label) -> complex:
    """The Frobenius-Schur phase: what a line of ``a`` gains when its zigzag is pulled straight."""
    unit = ruled_unit(names)
    share = complex(ruled_f(names, a, ruled_dual(names, a), a, a, unit, unit).sum())
    if not math.isclose(abs(share) * ruled_dim(names, a), 1, rel_tol=1e-6):
        raise ValueError(
            f"The rules of {' @ '.join(names)} give a = {a} the dimension {ruled_dim(names, a)}, but "
            f"f_symbol(a, dual(a), a, a, unit, unit) is {share}. Its modulus must be 1 / dim(a)."
        )
    return share / abs(share)


@cached
def vertex_tensor(name: str, a: Label, b: Label, c: Label) -> np.ndarray:
    """The checked ``fusion_tensor`` of one component."""
    rules = rules_named(name)
    dims = [round(ruled_dim((name,), label)) for label in (a, b, c)]
    return _checked_array(rules, "fusion_tensor", [a, b, c], (*dims, _count(rules, a, b, c)))
