"""Factorisations of packed blocks, with derivatives that stay finite.

[Mixing] Where two values are equal to rounding, a change of the matrix that couples their vectors would turn
them infinitely fast. We leave the vectors still, and give that coupling to a further factor, the mixing: a
matrix of zeros, whose derivative is what the diagonal factor lacks. U @ S @ Vh and V @ f(D) @ V.adjoint()
then have their true first derivatives at any multiplicity. In reverse mode, values that are only close may go
either way: see [Close values] in _couplings.py.

A container holds its mixing beside its packed array, laid out as a full map, and as a pytree it has a second
leaf for it. A full map adds the mixing to its own array, and so holds apart only an imaginary one that its
real dtype has no room for. A mixing is exact only to first order, so its second derivatives are refused.
"""

from collections.abc import Sequence

from torch_tensor0.tensor._backends._backend import Array, Backend, Factorisation, Refusal, Shapes
from torch_tensor0.tensor._backends._couplings import (
    ROUNDING,
    Pairs,
    close_gap,
    has_blurred_pair,
    is_values_alone,
    is_whole,
    turn_and_mixing,
)

_SECOND_DERIVATIVE = Refusal(
    "A second derivative was taken through an SVD or eigh where two values of a block are equal, or nearly, "
    "or a singular value is 0. Only first derivatives are available there. Take differences of gradients, or "
    "move the values apart.",
    is_sure=True,
)
_LOST_RANK = Refusal(
    "A derivative was taken through the isometry of an oblong block that lacks full rank, and it has none "
    "there. Drop the zero singular values, with svd_trunc or left_orth and trunc=trunctol(rtol=1e-6).",
    is_sure=False,
)


def _noise(backend: Backend, values: Array) -> Array:
    return ROUNDING * backend.eps(values) * backend.largest(values)[..., None]


def _vanishes(backend: Backend, values: Array, largest: Array) -> Array:
    """Which ``values`` are too small to divide by.

    One that is merely rounding is not: its vector turns fast, and their product has its true derivative.
    """
    floor = backend.eps(values) ** 1.5 * largest[..., None]
    return abs(values) <= floor + float(backend.xp.finfo(values.dtype).tiny)


def _has_gap_within(backend: Backend, values: Array, least_gap: Array) -> Array:
    """Whether two of the sorted ``values`` differ by at most ``least_gap``, plus eps^0.4 of their size.

    A second derivative errs by eps / gap^2, and so needs wider gaps than the first does.
    """
    values = backend.detach(values)
    upper, lower = values[..., 1:], values[..., :-1]
    relative_gap = backend.eps(values) ** 0.4 * (abs(upper) + abs(lower)) / 2
    return (abs(upper - lower) <= least_gap + relative_gap).any(-1)


def _svd_has_gap_within(backend: Backend, u: Array, values: Array, vh: Array, least_gap: Array) -> Array:
    """For singular values, a 0 is also near its own negative, unless the block is real and square."""
    has_gap = _has_gap_within(backend, values, least_gap)
    if u.shape[-2] == vh.shape[-1] and not backend.is_complex(u):
        return has_gap
    return has_gap | (values <= least_gap).any(-1)


def _close_gap(backend: Backend, values: Array) -> Array:
    return close_gap(backend, backend.largest(values))[..., None]


def eigh_needs_mixing(backend: Backend, values: Array, vectors: Array) -> Array:
    """Whether two eigenvalues of a block are tied or close."""
    return _has_gap_within(backend, values, _close_gap(backend, values))


def svd_needs_mixing(backend: Backend, u: Array, values: Array, vh: Array) -> Array:
    """Whether two singular values of a block are tied or close."""
    return _svd_has_gap_within(backend, u, values, vh, _close_gap(backend, values))


def _scale(backend: Backend, values: Array) -> Array:
    """The largest modulus of the ``values`` of a block, with two axes of length 1 in their place."""
    return backend.largest(values)[..., None, None]


def _differences(backend: Backend, values: Array, scale: Array) -> Pairs:
    """The pairs whose gap is values[j] - values[i]."""
    xp, gaps = backend.xp, values[..., None, :] - values[..., None]
    halves = close_gap(backend, abs(backend.detach(values))) / 2
    widths = abs(backend.detach(gaps))
    is_apart = widths > ROUNDING * backend.eps(scale) * scale + halves[..., None] + halves[..., None, :]
    is_close, is_equal = is_apart & (widths <= close_gap(backend, scale)), ~is_apart
    return Pairs(gaps, is_apart, is_close, xp.triu(is_equal, 1) | xp.tril(is_equal, -1))


def _sums(backend: Backend, values: Array, scale: Array) -> Pairs:
    """The pairs of a singular value and the negative of another."""
    sums = values[..., None, :] + values[..., None]
    is_apart = sums > ROUNDING * backend.eps(scale) * scale
    return Pairs(sums, is_apart, is_apart & (sums <= close_gap(backend, scale)), ~is_apart)


def _eigh_is_blurred(backend: Backend, kept: Array | None, values: Array, _: Array) -> Array:
    scale = _scale(backend, values)
    return has_blurred_pair(backend, _differences(backend, backend.detach(values), scale), scale, kept)


def _svd_is_blurred(backend: Backend, kept: Array | None, u: Array, values: Array, _: Array) -> Array:
    xp, scale = backend.xp, _scale(backend, values)
    sums = _sums(backend, backend.detach(values), scale)
    if not backend.is_complex(u):  # Only a change of phase couples a value with its own negative.
        sums = sums._replace(is_close=xp.triu(sums.is_close, 1))
    return _eigh_is_blurred(backend, kept, values, u) | has_blurred_pair(backend, sums, scale, kept)


def _svd_tangents(backend: Backend, change: Array, u: Array, values: Array, vh: Array) -> tuple[Array, ...]:
    xp, adjoint = backend.xp, backend.adjoint
    along_v = change @ adjoint(vh)
    inner = adjoint(u) @ along_v
    even, odd = (inner + adjoint(inner)) / 2, (inner - adjoint(inner)) / 2
    scale = _scale(backend, values)
    differences, sums = _differences(backend, values, scale), _sums(backend, values, scale)
    together, even_mixing = turn_and_mixing(backend, even, differences, 1)
    against, odd_mixing = turn_and_mixing(backend, odd, sums, -1)
    d_u, d_vh = u @ (against + together), (against - together) @ vh
    if u.shape[-2] != vh.shape[-1]:
        over_values = backend.reciprocal(values, ~_vanishes(backend, values, scale[..., 0, 0]))
        if u.shape[-2] > vh.shape[-1]:
            d_u = d_u + (along_v - u @ inner) * over_values[..., None, :]
        else:
            d_vh = d_vh + (adjoint(u) @ change - inner @ vh) * over_values[..., None]
    return d_u, xp.linalg.diagonal(inner).real, d_vh, even_mixing + odd_mixing


def _least_gap(backend: Backend, values: Array, kept: Array | None) -> Array:
    """The gap up to which two values of a block allow no second derivative, however small they are."""
    wide = backend.eps(values) ** 0.4 * backend.largest(values)[..., None]
    gap = wide * is_whole(kept) + _close_gap(backend, values) * is_values_alone(kept)
    return backend.xp.maximum(gap, _noise(backend, values))


def _svd_guarded(
    backend: Backend, kept: Array | None, u: Array, values: Array, vh: Array
) -> tuple[Array, ...]:
    is_refused = _svd_has_gap_within(backend, u, values, vh, _noise(backend, values))
    is_refused = is_refused | _has_gap_within(backend, values, _least_gap(backend, values, kept))
    is_refused = is_refused | _svd_is_blurred(backend, kept, u, values, vh)
    return backend.refusing_derivative(u, is_refused, _SECOND_DERIVATIVE), values, vh


def _eigh_tangents(backend: Backend, change: Array, values: Array, vectors: Array) -> tuple[Array, ...]:
    xp, adjoint = backend.xp, backend.adjoint
    half = adjoint(vectors) @ (xp.tril(change) + xp.tril(change, -1)) @ vectors / 2
    inner = half + adjoint(half)
    differences = _differences(backend, values, _scale(backend, values))
    turn, mixing = turn_and_mixing(backend, inner, differences, 1)
    return xp.linalg.diagonal(inner).real, vectors @ turn, mixing


def _eigh_guarded(backend: Backend, kept: Array | None, values: Array, vectors: Array) -> tuple[Array, ...]:
    is_refused = _has_gap_within(backend, values, _least_gap(backend, values, kept))
    is_refused = is_refused | _eigh_is_blurred(backend, kept, values, vectors)
    return values, backend.refusing_derivative(vectors, is_refused, _SECOND_DERIVATIVE)


def _has_no_pivot(backend: Backend, r: Array) -> Array:
    """Which rows of R cannot be divided by: they vanish, or their pivot is lost in their own rounding."""
    pivots, row_sizes = abs(backend.xp.linalg.diagonal(r)), backend.largest(r)
    is_lost = pivots <= ROUNDING * backend.eps(r) * row_sizes
    return is_lost | _vanishes(backend, pivots, backend.largest(row_sizes))


def _qr_tangents(backend: Backend, change: Array, q: Array, r: Array) -> tuple[Array, ...]:
    xp, adjoint, rank = backend.xp, backend.adjoint, q.shape[-1]
    scale = backend.largest(backend.largest(r))[..., None]

    def over_r(matrix: Array, is_lost: Array) -> Array:
        pivots = xp.where(is_lost, xp.where(scale > 0, scale, 1), 0)
        return backend.divide_by_upper(matrix, r[..., :rank] + backend.eye(rank, rank, r) * pivots[..., None])

    # Within the span of Q, R makes up for any turn. So for a pivot that is lost in rounding, which would turn
    # Q infinitely fast, we divide by the matrix's scale instead.
    along_q = adjoint(q) @ change
    inner = over_r(along_q[..., :rank], abs(xp.linalg.diagonal(r)) <= ROUNDING * backend.eps(r) * scale)
    half = (xp.tril(inner) + xp.tril(inner, -1)) / 2
    turn = half - adjoint(half)
    d_q = q @ turn
    if q.shape[-2] > rank:
        d_q = d_q + over_r(change - q @ along_q, _has_no_pivot(backend, r))
    return d_q, along_q - turn @ r


SVD = Factorisation("svd", ("rk", "k", "kc", "kk"), _svd_tangents, _svd_guarded, _svd_is_blurred)
EIGH = Factorisation("eigh", ("k", "rk", "kk"), _eigh_tangents, _eigh_guarded, _eigh_is_blurred)
QR = Factorisation("qr", ("rk", "kc"), _qr_tangents)


def mixed_factors(
    backend: Backend, rule: Factorisation, array: Array, shapes: Shapes, *known: Array
) -> tuple[Array, ...]:
    """The packed factors, as by ``Backend.factorise``. The last is the mixing, or None if none is wanted."""
    if not shapes:
        return *[array.real if axes == "k" else array for axes in rule.axes[:-1]], None
    if backend.wants_mixing(array):
        return backend.factorise(rule, array, shapes, *known)
    return *backend.factors(rule.method, array, shapes), None


def turning_factors(backend: Backend, rule: Factorisation, array: Array, shapes: Shapes) -> tuple[Array, ...]:
    """``mixed_factors`` that keep their tangents at blurred values, for a caller that returns no vectors."""
    none_kept = backend.filled(sum(min(shape) for shape in shapes), 0.0, array.real)
    return mixed_factors(backend, rule, array, shapes, none_kept)


def spectrum(backend: Backend, rule: Factorisation, array: Array, shapes: Shapes) -> Array:
    """The packed values of ``SVD`` or ``EIGH``. The vectors are found only if a derivative needs them."""
    if shapes and not backend.may_differentiate(array):
        return backend.factors(f"{rule.method}_values", array, shapes)[0]
    return turning_factors(backend, rule, array, shapes)[rule.axes.index("k")]


def guarded_isometries(
    backend: Backend, kept: Sequence[tuple[Array, Array, Array]], all_values: Sequence[Array]
) -> tuple[Array, Array]:
    """The packed U and Vh from what is ``kept`` of each block's, with no derivative where one would be wrong.

    A change can leave the span of an oblong block's vectors, and a value of 0 cannot make up for that.
    """
    guarded = []
    for (u, values, vh), full in zip(kept, all_values, strict=True):
        is_refused = _vanishes(backend, values, backend.largest(full)).any(-1)
        if u.shape[-2] > vh.shape[-1]:
            u = backend.refusing_derivative(u, is_refused, _LOST_RANK)
        elif u.shape[-2] < vh.shape[-1]:
            vh = backend.refusing_derivative(vh, is_refused, _LOST_RANK)
        guarded.append((u, vh))
    u, vh = backend.packed_factors(guarded, all_values[0])
    return u, vh


def qr_factors(backend: Backend, array: Array, shapes: Shapes) -> tuple[Array, ...]:
    """The packed Q and R. A tall block that lacks a pivot has no derivative through Q."""
    if not shapes:
        return array, array
    if not backend.may_differentiate(array):
        return backend.factors("qr", array, shapes)
    factors, isometries = backend.factorise(QR, array, shapes), []
    for q, r in QR.by_block(backend, factors, shapes):
        if q.shape[-2] > q.shape[-1]:
            q = backend.refusing_derivative(q, _has_no_pivot(backend, r).any(-1), _LOST_RANK)
        isometries.append(q)
    return backend.packed(isometries, array), factors[1]


def flattened(matrix: Array) -> tuple[Array, Shapes]:
    """One matrix as a packed array, and its shapes."""
    *batch, rows, columns = matrix.shape
    return matrix.reshape((*batch, rows * columns)), ((rows, columns),)


def completed(backend: Backend, isometry: Array) -> Array:
    """A unitary whose first columns are ``isometry``. The others follow it as little as they must."""
    rows, columns = isometry.shape[-2:]
    if rows == columns:
        return isometry
    rest = backend.xp.linalg.qr(backend.detach(isometry), mode="complete")[0][..., columns:]
    if backend.may_differentiate(isometry):
        (rest,) = backend.in_full_precision(lambda q, x: (x - q @ (backend.adjoint(q) @ x),), isometry, rest)
    orthonormal, _ = qr_factors(backend, *flattened(rest))
    return backend.xp.concatenate([isometry, orthonormal.reshape(rest.shape)], -1)
