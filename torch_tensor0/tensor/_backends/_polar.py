"""The polar form of a block. Its derivatives divide by sums of singular values, and never by their gaps."""

from functools import partial

from torch_tensor0.tensor._backends._backend import Array, Backend, Refusal
from torch_tensor0.tensor._backends._couplings import ROUNDING

_LOST_RANK = Refusal(
    "A derivative was taken through left_polar or right_polar of a block that lacks full rank, and it has "
    "none there. Drop the zero singular values first, with svd_trunc and trunc=trunctol(rtol=1e-6).",
    is_sure=False,
)


def _tangents(
    backend: Backend, change: Array, over_sums: Array, isometry: Array, positive: Array
) -> tuple[Array, Array]:
    inner = backend.adjoint(isometry) @ change
    turn = backend.sylvester(positive, inner - backend.adjoint(inner), over_sums)
    d_isometry, (rows, columns) = isometry @ turn, isometry.shape[-2:]
    if rows > columns:
        twice = 2 * backend.eye(columns, columns, positive) + backend.xp.zeros_like(positive)
        inverse = backend.sylvester(positive, twice, over_sums)
        d_isometry = d_isometry + (change - isometry @ inner) @ inverse
    return d_isometry, inner - turn @ positive


def _with_derivatives(backend: Backend, matrix: Array, u: Array, values: Array) -> Array:
    """The constant ``u``, for which ``matrix`` is ``u * values``, with the polar isometry's derivatives."""
    sums, columns = values[..., None] + values[..., None, :], u.shape[-1]
    over_sums = backend.reciprocal(sums, sums > float(backend.xp.finfo(values.dtype).tiny))
    positive = backend.eye(columns, columns, u) * values[..., None]
    return backend.implicit(partial(_tangents, backend), matrix, over_sums, u, positive)[0]


def polar_of_block(backend: Backend, matrix: Array, u: Array, values: Array, vh: Array) -> tuple[Array, ...]:
    """The isometry and the positive factor of a block that is not wide, from its SVD as constants."""

    def factors(matrix: Array, u: Array, values: Array, vh: Array) -> tuple[Array, ...]:
        if is_differentiated:
            u = _with_derivatives(backend, matrix @ backend.adjoint(vh), u, values)
        isometry = u @ vh
        half = backend.adjoint(isometry) @ matrix / 2
        return isometry, half + backend.adjoint(half)

    is_differentiated = backend.may_differentiate(matrix)
    if is_differentiated:
        is_refused = values[..., -1] <= ROUNDING * backend.eps(values) * values[..., 0]
        matrix = backend.refusing_derivative(matrix, is_refused, _LOST_RANK)
    return tuple(backend.in_full_precision(factors, matrix, u, values, vh))
