"""The polar form of a block. Its derivatives divide by sums of singular values, and never by their gaps."""

from torch_tensor0.tensor._backends._backend import Array, Backend, Refusal
from torch_tensor0.tensor._backends._matrices import ROUNDING

_EXACT_ORDERS = 4
_LOST_RANK = Refusal(
    "A derivative was taken through left_polar or right_polar of a block that lacks full rank, and it has "
    "none there. Drop the zero singular values first, with svd_trunc and trunc=trunctol(rtol=1e-6).",
    is_sure=False,
)


def _with_derivatives(backend: Backend, matrix: Array, u: Array, values: Array) -> Array:
    """``u``, a constant for which ``matrix`` is ``u * values``, with the derivatives of its polar isometry.

    Newton's steps towards an isometry that spans ``matrix``, and leaves a Hermitian rest, add zero to it.
    Each makes one more order of derivatives exact.
    """
    adjoint, sums = backend.adjoint, values[..., None] + values[..., None, :]
    tiny = float(backend.xp.finfo(values.dtype).tiny)
    over_sums = backend.reciprocal(sums, sums > tiny)
    over_values = backend.reciprocal(values, values > tiny)[..., None, :]
    for order in range(_EXACT_ORDERS):
        rest = adjoint(u) @ matrix
        step = u @ ((rest - adjoint(rest)) * over_sums)
        if u.shape[-2] > u.shape[-1]:
            step = step + (matrix - u @ rest) * over_values
        u = u + (step - backend.detach(step))
        if order < _EXACT_ORDERS - 1:  # A step leaves the isometries only by its square.
            excess = u @ (adjoint(u) @ u) - u
            u = u - (excess - backend.detach(excess)) / 2
    return u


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
