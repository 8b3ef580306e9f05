"""Factorisations of one block, with derivatives that stay finite.

[Mixing] Where two values are equal to rounding, a change of the matrix that couples their vectors would turn
them infinitely fast. We leave the vectors still, and give that coupling to a further factor, the mixing: a
matrix of zeros, whose derivative is what the diagonal factor lacks. U @ S @ Vh and V @ f(D) @ V.adjoint()
then have their true first derivatives at any multiplicity.
"""

from torch_tensor0.tensor._backend import Array, Backend, Factorisation

# Rounding alone parts equal values by up to this many eps of the largest.
_ROUNDING = 16


def _gaps(backend: Backend, values: Array) -> tuple[Array, Array, Array]:
    """The reciprocal of values[j] - values[i], where those two are tied, and the size of rounding."""
    xp, eps, sizes = backend.xp, backend.eps(values), abs(backend.detach(values))
    noise = _ROUNDING * eps * backend.largest(values)[..., None, None]
    gaps = values[..., None, :] - values[..., None]
    is_apart = (
        abs(gaps) > noise + eps ** (2 / 3) * sizes[..., None] / 2 + eps ** (2 / 3) * sizes[..., None, :] / 2
    )
    return backend.reciprocal(gaps, is_apart), xp.triu(~is_apart, 1) | xp.tril(~is_apart, -1), noise


def _no_mixing(backend: Backend, vectors: Array) -> Array:
    return backend.xp.zeros_like(vectors[..., : vectors.shape[-1], :])


def _in_range(backend: Backend, matrix: Array, is_lower: bool = False) -> tuple[Array, Array | None]:
    """``matrix`` at a scale that every solver takes, and what it was divided by, if it was.

    With ``is_lower``, only the lower triangle counts.
    """
    if backend.scales_its_factorisations(matrix):
        return matrix, None
    entries = backend.xp.tril(matrix) if is_lower else matrix
    unit = backend.unit(backend.largest(backend.largest(entries)), 4)[..., None]
    return matrix / unit[..., None], unit


def singular_values(backend: Backend, matrix: Array) -> Array:
    scaled, unit = _in_range(backend, matrix)
    values = backend.svd(scaled, values_only=True)
    return values if unit is None else values * unit


def eigenvalues(backend: Backend, matrix: Array) -> Array:
    scaled, unit = _in_range(backend, matrix, is_lower=True)
    values = backend.eigh(scaled, values_only=True)
    return values if unit is None else values * unit


def _plain_svd(backend: Backend, matrix: Array) -> tuple[Array, ...]:
    scaled, unit = _in_range(backend, matrix)
    u, values, vh = backend.svd(scaled)
    return u, values if unit is None else values * unit, vh


def _svd(backend: Backend, matrix: Array) -> tuple[Array, ...]:
    u, values, vh = _plain_svd(backend, matrix)
    return u, values, vh, _no_mixing(backend, u)


def _svd_tangents(
    backend: Backend, change: Array, u: Array, values: Array, vh: Array, _: Array
) -> tuple[Array, ...]:
    xp, adjoint = backend.xp, backend.adjoint
    along_v = change @ adjoint(vh)
    inner = adjoint(u) @ along_v
    even, odd = (inner + adjoint(inner)) / 2, (inner - adjoint(inner)) / 2
    over_gaps, is_tied, noise = _gaps(backend, values)
    sums = values[..., None, :] + values[..., None]
    together, against = even * over_gaps, odd * backend.reciprocal(sums, sums > noise)
    d_u, d_vh = u @ (against + together), (against - together) @ vh
    over_values = backend.reciprocal(values, 2 * values > noise[..., 0])
    if u.shape[-2] > u.shape[-1]:
        d_u = d_u + (along_v - u @ inner) * over_values[..., None, :]
    if vh.shape[-1] > vh.shape[-2]:
        d_vh = d_vh + (adjoint(u) @ change - inner @ vh) * over_values[..., None]
    mixing = xp.where(is_tied, even, 0) + xp.where(sums > noise, 0, odd)
    return d_u, xp.linalg.diagonal(inner).real, d_vh, mixing


def _plain_eigh(backend: Backend, matrix: Array) -> tuple[Array, ...]:
    scaled, unit = _in_range(backend, matrix, is_lower=True)
    values, vectors = backend.eigh(scaled)
    return values if unit is None else values * unit, vectors


def _eigh(backend: Backend, matrix: Array) -> tuple[Array, ...]:
    values, vectors = _plain_eigh(backend, matrix)
    return values, vectors, _no_mixing(backend, vectors)


def _eigh_tangents(
    backend: Backend, change: Array, values: Array, vectors: Array, _: Array
) -> tuple[Array, ...]:
    xp, adjoint = backend.xp, backend.adjoint
    half = adjoint(vectors) @ (xp.tril(change) + xp.tril(change, -1)) @ vectors / 2
    inner, (over_gaps, is_tied, _) = half + adjoint(half), _gaps(backend, values)
    return xp.linalg.diagonal(inner).real, vectors @ (inner * over_gaps), xp.where(is_tied, inner, 0)


def _qr(backend: Backend, matrix: Array) -> tuple[Array, ...]:
    """Householder reflections leave a real diagonal, so only signs need mending."""
    xp = backend.xp
    scaled, unit = _in_range(backend, matrix)
    q, r = xp.linalg.qr(scaled)
    r = r if unit is None else r * unit[..., None]
    is_negative = xp.linalg.diagonal(r).real < 0
    return xp.where(is_negative[..., None, :], -q, q), xp.where(is_negative[..., None], -r, r)


def _qr_tangents(backend: Backend, change: Array, q: Array, r: Array) -> tuple[Array, ...]:
    xp, adjoint, rank = backend.xp, backend.adjoint, q.shape[-1]
    # A pivot that is lost in rounding would turn Q infinitely fast, so we divide by the matrix's scale
    # instead.
    scale = backend.largest(backend.largest(r))[..., None, None]
    is_lost = abs(xp.linalg.diagonal(r))[..., None] <= _ROUNDING * backend.eps(r) * scale
    pivots = backend.eye(rank, rank, r) * xp.where(is_lost, xp.where(scale > 0, scale, 1), 0)
    divided = backend.divide_by_upper(change[..., :rank], r[..., :rank] + pivots)
    inner = adjoint(q) @ divided
    half = (xp.tril(inner) + xp.tril(inner, -1)) / 2
    turn = half - adjoint(half)
    return divided + q @ (turn - inner), adjoint(q) @ change - turn @ r


SVD = Factorisation(_svd, _svd_tangents)
EIGH = Factorisation(_eigh, _eigh_tangents)
QR = Factorisation(_qr, _qr_tangents)


def svd_blocks(backend: Backend, matrices: list[Array]) -> list[tuple[Array, ...]]:
    """U, the values, Vh and the mixing of each. The mixing is None where nothing is differentiated."""
    if matrices and backend.may_differentiate(matrices[0]):
        return backend.factorise(SVD, matrices)
    return [(*_plain_svd(backend, matrix), None) for matrix in matrices]


def eigh_blocks(backend: Backend, matrices: list[Array]) -> list[tuple[Array, ...]]:
    """The values, the vectors and the mixing of each."""
    if matrices and backend.may_differentiate(matrices[0]):
        return backend.factorise(EIGH, matrices)
    return [(*_plain_eigh(backend, matrix), None) for matrix in matrices]


def qr_blocks(backend: Backend, matrices: list[Array]) -> list[tuple[Array, ...]]:
    if matrices and backend.may_differentiate(matrices[0]):
        return backend.factorise(QR, matrices)
    return [_qr(backend, matrix) for matrix in matrices]


def completed(backend: Backend, isometry: Array) -> Array:
    """A unitary whose first columns are ``isometry``. The others follow it as little as they must."""
    rows, columns = isometry.shape[-2:]
    if rows == columns:
        return isometry
    rest = backend.xp.linalg.qr(backend.detach(isometry), mode="complete")[0][..., columns:]
    if backend.may_differentiate(isometry):
        outside = backend.in_full_precision(lambda q, x: (x - q @ (backend.adjoint(q) @ x),), isometry, rest)
        ((rest, _),) = qr_blocks(backend, list(outside))
    else:
        rest = _qr(backend, rest)[0]
    return backend.xp.concatenate([isometry, rest], -1)
