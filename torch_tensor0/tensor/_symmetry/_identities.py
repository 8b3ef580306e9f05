"""The identities that the data of a symmetry must satisfy, each as a function of its outer labels."""

import itertools
import numbers
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from torch_tensor0.tensor._symmetry._rules import Label, SectorRules


class _Data:
    """What some rules give, in checked shapes. It asks them afresh, and never reads the caches of plans."""

    def __init__(self, rules: SectorRules, atol: float) -> None:
        self.rules, self.unit, self.atol = rules, rules.unit, atol
        self.fuse, self.f, self.r = cache(self._fuse), cache(self._f), cache(self._r)
        self.vertex = cache(self._vertex)

    def require(self, holds: bool, identity: str, fault: str, **labels: Label) -> None:
        if not holds:
            place = ", ".join(f"{name} = {label}" for name, label in labels.items())
            raise ValueError(f"check_sectors: {self.rules.name} fails {identity} at {place}: {fault}.")

    def require_equal(self, left: Any, right: Any, identity: str, sides: str, **labels: Label) -> None:
        error = np.abs(left - right).max()
        self.require(error <= self.atol, identity, f"{sides} differ by {error:.3g}", **labels)

    def label(self, given: Any, method: str, **labels: Label) -> Label:
        is_label = (
            isinstance(given, tuple)
            and len(given) == len(self.unit)
            and all(isinstance(entry, numbers.Integral) for entry in given)
            and self.rules.is_label(given)
        )
        fault = f"{method} gave {given!r}, which is not a tuple of integers that passes is_label"
        self.require(is_label, "the form of labels", fault, **labels)
        return tuple(map(int, given))

    def array(self, method: str, shape: tuple[int, ...], **labels: Label) -> np.ndarray:
        """What ``method`` gives for ``labels``. It is not asked for an array without entries."""
        if 0 in shape:
            return np.zeros(shape)
        given = np.asarray(getattr(self.rules, method)(*labels.values()))
        fits = given.shape == shape or (given.ndim == 0 and set(shape) == {1})
        fault = (
            f"it must give numbers in the shape {shape}, but gave {given.dtype} in the shape {given.shape}"
        )
        self.require(fits and given.dtype.kind in "iufc", f"the shape of {method}", fault, **labels)
        return given.reshape(shape)

    def dual(self, a: Label) -> Label:
        return self.label(self.rules.dual(a), "dual", a=a)

    def dim(self, a: Label) -> float:
        dim: Any = self.rules.dim(a)
        is_positive = isinstance(dim, numbers.Real) and float(dim) > 0
        self.require(is_positive, "the rule of dimensions", f"dim gave {dim!r}", a=a)
        return float(dim)

    def twist(self, a: Label) -> complex:
        return complex(self.array("twist", (1,), a=a)[0])

    def count(self, a: Label, b: Label, c: Label) -> int:
        return self.fuse(a, b).get(c, 0)

    def between(self, a: Label, b: Label, c: Label, d: Label) -> list[Label]:
        """The inner lines e of the trees (a b -> e) c -> d."""
        return [e for e in self.fuse(a, b) if d in self.fuse(e, c)]

    def outcomes(self, a: Label, b: Label, c: Label) -> list[Label]:
        return sorted({d for e in self.fuse(a, b) for d in self.fuse(e, c)})

    def _fuse(self, a: Label, b: Label) -> dict[Label, int]:
        given = self.rules.fuse(a, b)
        are_counts = hasattr(given, "items") and all(
            isinstance(count, numbers.Integral) and count >= 0 for count in given.values()
        )
        fault = f"it must map labels to whole multiplicities, but gave {given!r}"
        self.require(are_counts, "the shape of fuse", fault, a=a, b=b)
        return {self.label(c, "fuse", a=a, b=b): int(count) for c, count in given.items() if count}

    def _f(self, a: Label, b: Label, c: Label, d: Label, e: Label, f: Label) -> np.ndarray:
        shape = self.count(a, b, e), self.count(e, c, d), self.count(b, c, f), self.count(a, f, d)
        return self.array("f_symbol", shape, a=a, b=b, c=c, d=d, e=e, f=f)

    def _r(self, a: Label, b: Label, c: Label) -> np.ndarray:
        return self.array("r_symbol", (self.count(a, b, c),) * 2, a=a, b=b, c=c)

    def _vertex(self, a: Label, b: Label, c: Label) -> np.ndarray:
        shape = (*(round(self.dim(label)) for label in (a, b, c)), self.count(a, b, c))
        return self.array("fusion_tensor", shape, a=a, b=b, c=c)


def _units_and_duals(data: _Data, a: Label) -> None:
    unit = data.unit
    is_neutral = data.fuse(a, unit) == data.fuse(unit, a) == {a: 1}
    data.require(is_neutral, "the rule of the unit", "a x unit and unit x a must be a alone", a=a)
    data.require(data.dual(data.dual(a)) == a, "the rule of duals", "the dual of its dual must be a", a=a)


def _fusion(data: _Data, a: Label, b: Label) -> None:
    is_dual = data.count(a, b, data.unit) == (b == data.dual(a))
    fault = "a x b must hold the unit once if b is the dual of a, and otherwise not"
    data.require(is_dual, "the rule of duals", fault, a=a, b=b)
    commutes = data.fuse(a, b) == data.fuse(b, a)
    data.require(commutes, "the commutativity of fusion", "a x b and b x a differ", a=a, b=b)
    total = sum(count * data.dim(c) for c, count in data.fuse(a, b).items())
    sides = "1 and the ratio of the dimension of a x b to dim(a) dim(b)"
    data.require_equal(total / (data.dim(a) * data.dim(b)), 1, "the rule of dimensions", sides, a=a, b=b)


def _associativity(data: _Data, a: Label, b: Label, c: Label) -> None:
    for d in sorted({*data.outcomes(a, b, c), *data.outcomes(b, c, a)}):
        left = sum(count * data.count(e, c, d) for e, count in data.fuse(a, b).items())
        right = sum(count * data.count(a, f, d) for f, count in data.fuse(b, c).items())
        fault = f"d occurs {left} times in (a x b) x c and {right} times in a x (b x c)"
        data.require(left == right, "the associativity of fusion", fault, a=a, b=b, c=c, d=d)


def _unitary_f(data: _Data, a: Label, b: Label, c: Label) -> None:
    for d in data.outcomes(a, b, c):
        rows = [
            [data.f(a, b, c, d, e, f) for f in data.between(b, c, a, d)] for e in data.between(a, b, c, d)
        ]
        matrix = np.block([[part.reshape(part.shape[0] * part.shape[1], -1) for part in row] for row in rows])
        one, labels = np.eye(len(matrix)), {"a": a, "b": b, "c": c, "d": d}
        data.require_equal(matrix @ matrix.conj().T, one, "the unitarity of F", "F F' and 1", **labels)
        if data.unit in (a, b, c):
            data.require_equal(matrix, one, "the rule of the unit", "F and 1", **labels)


def _unitary_r(data: _Data, a: Label, b: Label) -> None:
    for c, count in data.fuse(a, b).items():
        r, one = data.r(a, b, c), np.eye(count)
        data.require_equal(r @ r.conj().T, one, "the unitarity of R", "R R' and 1", a=a, b=b, c=c)
        if data.unit in (a, b):
            data.require_equal(r, one, "the rule of the unit", "R and 1", a=a, b=b, c=c)


def _pentagon(data: _Data, a: Label, b: Label, c: Label, d: Label) -> None:
    """From (((a b)f c)g d)e to (a (b (c d)h)i)e, in two moves and in three."""
    if data.unit in (a, b, c, d):
        return  # It follows from the rule of the unit.
    trees = [(f, g, e) for f in data.fuse(a, b) for g in data.fuse(f, c) for e in data.fuse(g, d)]
    for (f, g, e), h in itertools.product(trees, data.fuse(c, d)):
        for i in data.between(b, h, a, e):
            short = np.einsum("lmnt,ktrs->klmnrs", data.f(f, c, d, e, g, h), data.f(a, b, h, e, f, i))
            long = sum(
                np.einsum(
                    "klxy,ymts,xtnr->klmnrs",
                    data.f(a, b, c, g, f, j),
                    data.f(a, j, d, e, g, i),
                    data.f(b, c, d, i, j, h),
                )
                for j in data.between(b, c, d, i)
            )
            data.require_equal(short, long, "the pentagon", "its two sides", a=a, b=b, c=c, d=d, e=e)


def _hexagons(data: _Data, a: Label, b: Label, c: Label) -> None:
    """Passing c over a and then b is passing it over what they fuse to. Likewise under."""

    def under(x: Label, y: Label, z: Label) -> np.ndarray:
        return data.r(y, x, z).conj().T

    for identity, r in (("the hexagon", data.r), ("the inverse hexagon", under)):
        for d in data.outcomes(c, a, b):
            for e, f in itertools.product(data.between(c, a, b, d), data.between(c, b, a, d)):
                in_turn = np.einsum("kx,xlyn,ym->klmn", r(c, a, e), data.f(a, c, b, d, e, f), r(c, b, f))
                together = sum(
                    np.einsum(
                        "klxy,yz,xzmn->klmn", data.f(c, a, b, d, e, g), r(c, g, d), data.f(a, b, c, d, g, f)
                    )
                    for g in data.between(a, b, c, d)
                )
                data.require_equal(in_turn, together, identity, "its two sides", a=a, b=b, c=c, d=d)


def _loops(data: _Data, a: Label) -> None:
    """A zigzag gives the dimension, and a loop gives the twist."""
    zigzag = abs(data.f(a, data.dual(a), a, a, data.unit, data.unit))
    sides = "1 / dim(a) and the modulus of F(a, dual(a), a, a, unit, unit)"
    data.require_equal(zigzag, 1 / data.dim(a), "the rule of dimensions", sides, a=a)
    loop = sum(data.dim(c) * np.trace(data.r(a, a, c)) for c in data.fuse(a, a)) / data.dim(a)
    sides = "twist(a) and the trace of R(a, a) over dim(a)"
    data.require_equal(data.twist(a), loop, "the rule of twists", sides, a=a)


def _twists_and_braiding(data: _Data, a: Label, b: Label) -> None:
    braiding = data.rules.braiding
    for c, count in data.fuse(a, b).items():
        twice, one = data.r(a, b, c) @ data.r(b, a, c), np.eye(count)
        twisted = twice * data.twist(a) * data.twist(b)
        sides = "R(a, b, c) R(b, a, c) twist(a) twist(b) and twist(c)"
        data.require_equal(twisted, data.twist(c) * one, "the rule of twists", sides, a=a, b=b, c=c)
        if braiding != "anyonic":
            data.require_equal(twice, one, f"{braiding} braiding", "over and under", a=a, b=b, c=c)
        if braiding == "bosonic":
            data.require_equal(data.twist(c), 1, "bosonic braiding", "twist(c) and 1", a=a, b=b, c=c)


def _dense_vertices(data: _Data, a: Label, b: Label) -> None:
    columns = [data.vertex(a, b, c).reshape(round(data.dim(a) * data.dim(b)), -1) for c in data.fuse(a, b)]
    matrix = np.hstack(columns)
    one = np.eye(len(matrix))
    data.require_equal(
        matrix @ matrix.conj().T, one, "the unitarity of fusion_tensor", "X X' and 1", a=a, b=b
    )
    if data.unit in (a, b):
        data.require_equal(matrix, one, "the rule of the unit", "fusion_tensor and 1", a=a, b=b)


def _dense_r(data: _Data, a: Label, b: Label) -> None:
    sign = -1 if data.twist(a).real < 0 and data.twist(b).real < 0 else 1  # Two fermions cross.
    for c in data.fuse(a, b):
        crossed = data.vertex(b, a, c).swapaxes(0, 1) @ data.r(a, b, c).T
        identity = "the agreement of fusion_tensor with R"
        data.require_equal(sign * data.vertex(a, b, c), crossed, identity, "the trees", a=a, b=b, c=c)


def _dense_f(data: _Data, a: Label, b: Label, c: Label) -> None:
    for d in data.outcomes(a, b, c):
        rights = {
            f: np.einsum("jkyr,iyls->ijklrs", data.vertex(b, c, f), data.vertex(a, f, d), optimize=True)
            for f in data.between(b, c, a, d)
        }
        for e in data.between(a, b, c, d):
            left = np.einsum("ijxm,xkln->ijklmn", data.vertex(a, b, e), data.vertex(e, c, d), optimize=True)
            moved = sum(
                np.tensordot(tree, data.f(a, b, c, d, e, f), ((4, 5), (2, 3))) for f, tree in rights.items()
            )
            identity = "the agreement of fusion_tensor with F"
            data.require_equal(left, moved, identity, "the trees", a=a, b=b, c=c, d=d, e=e)


# Each with the number of labels that it takes. A check relies on those before it.
_Checks = list[tuple[Callable[..., None], int]]
_CHECKS: _Checks = [
    (_units_and_duals, 1),
    (_fusion, 2),
    (_associativity, 3),
    (_unitary_f, 3),
    (_unitary_r, 2),
    (_pentagon, 4),
    (_hexagons, 3),
    (_loops, 1),
    (_twists_and_braiding, 2),
]
_DENSE_CHECKS: _Checks = [(_dense_vertices, 2), (_dense_f, 3), (_dense_r, 2)]


def check_identities(rules: SectorRules, labels: list[Label], atol: float) -> None:
    """Raises ``ValueError`` at the first identity that fails on ``labels``, their duals and the unit."""
    data, unit = _Data(rules, atol), rules.unit
    data.label(unit, "unit", unit=unit)
    labels = list(dict.fromkeys([unit, *labels, *map(data.dual, labels)]))
    has_dense_form = rules.braiding != "anyonic" and rules.fusion_tensor(unit, unit, unit) is not None
    for check, count in _CHECKS + (_DENSE_CHECKS if has_dense_form else []):
        for chosen in itertools.product(labels, repeat=count):
            check(data, *chosen)
