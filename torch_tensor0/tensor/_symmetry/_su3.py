"""The irreps of SU(3), with real Clebsch-Gordan coefficients in the Gelfand-Tsetlin basis.

The gauge below fixes what a packed array means, so it is part of the stored format.

- The states of (p, q) are the patterns with the rows (p + q, q, 0), (k, l) and (m), in descending order of
  (k + l, k, m). State 0 has the highest weight, and the lowering operators have no negative entry.
- The N copies of c in a x b are fixed by their highest states. Project the product states (i, j), in
  ascending order, on the span of those, and orthonormalise in turn, passing over what gives nothing new. So
  the first coefficient of each copy that is not zero is positive, and comes later than that of the copy
  before. This depends on the span alone, and not on the basis that LAPACK finds for it.
"""

import math
from typing import NamedTuple

import numpy as np

from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._symmetry._rules import Label, SectorRules

_MAX_DYNKIN_LABEL = 1000
_MAX_STATES = 512  # Of an irrep whose coefficients are needed.
# A weight with the Dynkin labels (x, y) is held as x * _RADIX + y, so that weights add as integers do.
_RADIX = 2**16
_SIMPLE_ROOTS = (2 * _RADIX - 1, 2 - _RADIX)
_NEGLIGIBLE = 1e-10  # Between rounding errors and the least pivot of the gauge.

_Pairs = tuple[np.ndarray, ...]  # Product states, as their states of the first and the second factor.


class _Irrep(NamedTuple):
    weights: np.ndarray  # Of each state.
    lowering: np.ndarray  # The matrix of each simple root.
    distinct_weights: np.ndarray  # In ascending order.
    # A row for each distinct weight, which lists its states and is padded with -1. A last row is all padding.
    states: np.ndarray

    def states_of(self, weights: np.ndarray) -> np.ndarray:
        """The padded row of states for each of ``weights``."""
        rows = np.searchsorted(self.distinct_weights[:-1], weights)
        return self.states[np.where(self.distinct_weights[rows] == weights, rows, -1)]


def _dim(a: Label) -> int:
    p, q = a
    return (p + 1) * (q + 1) * (p + q + 2) // 2


def _multiplicity(a: Label, b: Label, c: Label) -> int:
    """How often c occurs in a x b: the length of the range that the Littlewood-Richardson rule leaves."""
    firsts, seconds = (a[0], b[0], c[1]), (a[1], b[1], c[0])
    if (sum(firsts) - sum(seconds)) % 3:
        return 0
    left, right = (2 * sum(firsts) + sum(seconds)) // 3, (sum(firsts) + 2 * sum(seconds)) // 3
    lowest = max(sum(a), sum(b), sum(c), left - min(firsts), right - min(seconds))
    return max(0, min(left, right) - lowest + 1)


@cached
def _su3_irrep(a: Label) -> _Irrep:
    if _dim(a) > _MAX_STATES:
        raise ValueError(
            f"SU3Irrep: the irrep {a} has {_dim(a)} states, and only those of up to {_MAX_STATES} can be "
            "recoupled. Truncate the space, or fuse fewer legs."
        )
    top, middle = a[0] + a[1], a[1]
    patterns = [(k, n, m) for k in range(middle, top + 1) for n in range(middle + 1) for m in range(n, k + 1)]
    patterns.sort(key=lambda pattern: (pattern[0] + pattern[1], pattern[0], pattern[2]), reverse=True)
    place = {pattern: state for state, pattern in enumerate(patterns)}
    lowering = np.zeros((2, len(patterns), len(patterns)))
    for (k, n, m), state in place.items():
        if m > n:
            lowering[0, place[k, n, m - 1], state] = math.sqrt((k - m + 1) * (m - n))
        if (k - 1, n, m) in place:
            square = (top - k + 1) * (k - middle) * (k + 1) * (k - m) / ((k - n + 1) * (k - n))
            lowering[1, place[k - 1, n, m], state] = math.sqrt(square)
        if (k, n - 1, m) in place:
            square = (top - n + 2) * (middle - n + 1) * n * (m - n + 1) / ((k - n + 2) * (k - n + 1))
            lowering[1, place[k, n - 1, m], state] = math.sqrt(square)
    weights = np.array([(2 * m - k - n) * _RADIX + 2 * (k + n) - m - top - middle for k, n, m in patterns])
    distinct, counts = np.unique(weights, return_counts=True)
    states = np.full((len(distinct) + 1, counts.max()), -1)
    for row, weight in enumerate(distinct):
        states[row, : counts[row]] = np.flatnonzero(weights == weight)
    return _Irrep(weights, lowering, distinct, states)


def _product_lowering(first: _Irrep, second: _Irrep, root: int, lower: _Pairs, upper: _Pairs) -> np.ndarray:
    """The matrix of a lowering operator from the product states ``upper`` to those in ``lower``."""
    i, j = lower[0][:, None], lower[1][:, None]
    on_first = first.lowering[root][i, upper[0]] * (j == upper[1])
    return on_first + second.lowering[root][j, upper[1]] * (i == upper[0])


def _in_gauge(basis: np.ndarray) -> np.ndarray:
    """The orthonormal columns in echelon form, with positive pivots, that span what those of ``basis`` do."""
    columns = []
    while basis.shape[1]:
        pivot = np.argmax(np.linalg.norm(basis, axis=1) > _NEGLIGIBLE)
        rotation, lengths = np.linalg.qr(basis[pivot, :, None], mode="complete")
        basis = basis @ rotation
        basis[:pivot] = 0
        columns.append(basis[:, 0] * np.sign(lengths[0, 0]))
        basis = basis[:, 1:]
    return np.stack(columns, axis=1)


@cached
def _su3_vertex(a: Label, b: Label, c: Label) -> np.ndarray:
    """The Clebsch-Gordan coefficients that conserve the weight.

    The axes are a state of a, a state of b, a place among the states of c with the weight of those two
    together, and a copy of c.
    """
    first, second, fused = _su3_irrep(a), _su3_irrep(b), _su3_irrep(c)
    copies = _multiplicity(a, b, c)
    totals = first.weights[:, None] + second.weights
    table = np.zeros((*totals.shape, fused.states.shape[1], copies))

    # The highest states are those that no raising operator, the transpose of a lowering one, leaves alive.
    highest = fused.weights[0]
    pairs = np.nonzero(totals == highest)
    raising = [
        _product_lowering(first, second, root, pairs, np.nonzero(totals == highest + step)).T
        for root, step in enumerate(_SIMPLE_ROOTS)
    ]
    kernel = np.linalg.eigh(sum(matrix.T @ matrix for matrix in raising))[1][:, :copies]
    table[:, :, 0][pairs] = _in_gauge(kernel)

    # The vertex commutes with lowering, which gives each weight from the two above it. In the order of
    # states, those come first.
    found = {highest: (pairs, np.array([0]))}
    for weight in fused.weights:
        if weight in found:
            continue
        pairs, states = np.nonzero(totals == weight), np.flatnonzero(fused.weights == weight)
        steps = []
        for root, step in enumerate(_SIMPLE_ROOTS):
            if weight + step in found:
                upper_pairs, upper_states = found[weight + step]
                lowering = _product_lowering(first, second, root, pairs, upper_pairs)
                upper = table[:, :, : len(upper_states)][upper_pairs]
                steps.append((lowering, upper, fused.lowering[root][states[:, None], upper_states]))
        table[:, :, : len(states)][pairs] = _lowered(steps)
        found[weight] = pairs, states
    return table


def _lowered(steps: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> np.ndarray:
    """The coefficients X of a weight, with axes for the product state, the fused state and the copy.

    Each step (L, U, l) has the coefficients U of a weight above, and the operators that lower it in the
    product and in the fused irrep. X l = L U alone would fix X, but multiplies the rounding errors that lie
    in larger irreps at every step. Solving it together with L' X = U l', by least squares, lets none grow.
    """
    in_product = np.hstack([lowering for lowering, _, _ in steps])
    in_fused = np.hstack([lowering for _, _, lowering in steps])
    target = 2 * sum(lowering @ np.tensordot(product, upper, 1) for product, upper, lowering in steps)
    shifts, rotation = np.linalg.eigh(in_fused @ in_fused.T)
    gram, rotated = in_product @ in_product.T, rotation.T @ target
    for state, shift in enumerate(shifts):
        rotated[:, state] = np.linalg.solve(gram + shift * np.eye(len(gram)), rotated[:, state])
    return rotation @ rotated


def _highest_states(a: Label, b: Label, c: Label) -> np.ndarray:
    """The highest state of each copy of c in a x b, with axes for the states of a and b and for the copy."""
    totals = _su3_irrep(a).weights[:, None] + _su3_irrep(b).weights
    return _su3_vertex(a, b, c)[:, :, 0] * (totals == _su3_irrep(c).weights[0])[:, :, None]


@cached
def _su3_f_symbol(a: Label, b: Label, c: Label, d: Label, e: Label, f: Label) -> np.ndarray:
    """The overlap of the two trees on the highest state of d, which by Schur's lemma is that on any state."""
    first, second, third = _su3_irrep(a), _su3_irrep(b), _su3_irrep(c)
    thirds = third.states_of(_su3_irrep(d).weights[0] - first.weights[:, None] - second.weights)
    i, j, _ = np.nonzero(thirds >= 0)
    k = thirds[thirds >= 0]
    # Padding among the inner states meets coefficients of zero.
    inner = _su3_irrep(e).states_of(first.weights[i] + second.weights[j])
    left = _su3_vertex(a, b, e)[i, j].swapaxes(1, 2) @ _su3_vertex(e, c, d)[inner, k[:, None], 0]
    inner = _su3_irrep(f).states_of(second.weights[j] + third.weights[k])
    right = _su3_vertex(b, c, f)[j, k].swapaxes(1, 2) @ _su3_vertex(a, f, d)[i[:, None], inner, 0]
    return _cleaned(np.tensordot(left, right, (0, 0)))


@cached
def _su3_r_symbol(a: Label, b: Label, c: Label) -> np.ndarray:
    return _cleaned(np.einsum("ijm,jin->mn", _highest_states(a, b, c), _highest_states(b, a, c)))


def _cleaned(symbol: np.ndarray) -> np.ndarray:
    """``symbol`` for the cache: read-only, and exact where it is 0, 1 or -1, so that plans can skip work."""
    whole = np.round(symbol)
    symbol = np.where(abs(symbol - whole) < 1e-14, whole, symbol)
    symbol.flags.writeable = False
    return symbol


class SU3(SectorRules):
    """The irreps of SU(3) by their Dynkin labels: (1, 0) is the fundamental one and (1, 1) the adjoint."""

    name = "SU3Irrep"
    unit = (0, 0)

    def is_label(self, a: Label) -> bool:
        return all(0 <= entry <= _MAX_DYNKIN_LABEL for entry in a)

    def dual(self, a: Label) -> Label:
        return a[::-1]

    def fuse(self, a: Label, b: Label) -> dict[Label, int]:
        # Each c is the highest weight of one factor plus a weight of the other, so take the smaller's.
        small, large = sorted((a, b), key=sum)
        reach = sum(small)
        firsts, seconds = (range(max(0, entry - reach), entry + reach + 1) for entry in large)
        return {(p, q): count for p in firsts for q in seconds if (count := _multiplicity(a, b, (p, q)))}

    def dim(self, a: Label) -> int:
        return _dim(a)

    def f_symbol(self, a: Label, b: Label, c: Label, d: Label, e: Label, f: Label) -> np.ndarray:
        return _su3_f_symbol(a, b, c, d, e, f)

    def r_symbol(self, a: Label, b: Label, c: Label) -> np.ndarray:
        return _su3_r_symbol(a, b, c)

    def twist(self, a: Label) -> float:
        return 1.0

    def fusion_tensor(self, a: Label, b: Label, c: Label) -> np.ndarray:
        table = _su3_vertex(a, b, c)
        states = _su3_irrep(c).states_of(_su3_irrep(a).weights[:, None] + _su3_irrep(b).weights)
        i, j, place = np.nonzero(states >= 0)
        tensor = np.zeros((_dim(a), _dim(b), _dim(c), table.shape[-1]))
        tensor[i, j, states[i, j, place]] = table[i, j, place]
        return tensor
