"""The principal square root of a block, with no branch on its values."""

from functools import partial

from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._backends._matrices import flattened

# About ten scaled steps will do, and more as an eigenvalue nears the negative axis. Their scales are not
# differentiated, so unscaled steps follow, which settle the derivatives too.
_SCALED_STEPS, _UNSCALED_STEPS = 21, 3


def root_and_slope(backend: Backend, values: Array) -> tuple[Array, Array]:
    """The square root of each entry, and its derivative, which at 0 is taken as 0."""
    xp = backend.xp
    roots = xp.where(values != 0, xp.sqrt(xp.where(values != 0, values, 1)), 0)
    return roots, backend.reciprocal(2 * roots, values != 0)


def _size(backend: Backend, matrix: Array) -> Array:
    return backend.largest(backend.largest(matrix))[..., None, None]


def _iterated(backend: Backend, matrix: Array, eye: Array) -> Array:
    """Denman and Beavers's iteration, in which ``root`` and ``inverse`` tend to the root and its inverse."""
    xp, scale = backend.xp, _size(backend, matrix)

    def step(is_scaled: bool, state: tuple[Array, Array]) -> tuple[Array, Array]:
        root, inverse = state
        over_root, over_inverse = backend.solve(root, eye), backend.solve(inverse, eye)
        sizes = [_size(backend, factor) for factor in (over_root, root, over_inverse, inverse)]
        balance = (sizes[0] / sizes[1] * sizes[2] / sizes[3]) ** 0.25 if is_scaled else 1
        return (balance * root + over_inverse / balance) / 2, (balance * inverse + over_root / balance) / 2

    near = backend.repeat(partial(step, True), (matrix / scale, eye + xp.zeros_like(matrix)), _SCALED_STEPS)
    root, _ = backend.repeat(partial(step, False), near, _UNSCALED_STEPS)
    residue = _size(backend, root @ root - matrix / scale)
    return xp.where(residue < backend.eps(matrix) ** (1 / 3), root, float("nan")) * xp.sqrt(scale)


def _root_tangent(backend: Backend, change: Array, over_sums: Array, root: Array) -> tuple[Array]:
    return (backend.sylvester(root, change, over_sums),)


def _spectral_root(backend: Backend, matrix: Array, roots: Array, vectors: Array) -> Array:
    """The root with the constant eigenvalues ``roots``. Its derivatives divide by their sums, not gaps."""
    inverse, rows = backend.adjoint(vectors), matrix.shape[-1]
    if not backend.may_differentiate(matrix):
        return (vectors * roots[..., None, :]) @ inverse
    sums, diagonal = roots[..., None] + roots[..., None, :], backend.eye(rows, rows, roots) * roots[..., None]
    over_sums = backend.reciprocal(sums, sums != 0)
    (root,) = backend.implicit(
        partial(_root_tangent, backend), inverse @ matrix @ vectors, over_sums, diagonal
    )
    return vectors @ root @ inverse


def square_root(backend: Backend, matrix: Array) -> Array:
    return backend.in_full_precision(lambda block: (_square_root(backend, block),), matrix)[0]


def _square_root(backend: Backend, matrix: Array) -> Array:
    """The root by iteration or, for a Hermitian matrix on which that could fail, from its eigenvalues.

    The iteration needs eigenvalues away from 0 and from the negative axis.
    """
    xp, adjoint = backend.xp, backend.adjoint
    eps, rows = backend.eps(matrix), matrix.shape[-1]
    even, odd = (matrix + adjoint(matrix)) / 2, (matrix - adjoint(matrix)) / 2
    eye = backend.eye(rows, rows, matrix)
    values, vectors = backend.factors("eigh", *flattened(backend.detach(even)))
    vectors = vectors.reshape(even.shape)
    largest = backend.largest(values)[..., None]
    noise = 4 * rows * eps * largest
    is_hermitian = _size(backend, odd) <= noise[..., None]
    is_spectral = is_hermitian & (values[..., :1] <= eps**0.25 * largest)[..., None]

    values = xp.where(abs(values) > noise, values, 0)
    roots, _ = root_and_slope(backend, backend.cast(xp.where(is_spectral[..., 0], values, 1), matrix.dtype))
    spectral = _spectral_root(backend, xp.where(is_spectral, matrix, eye), roots, vectors)
    iterated = _iterated(backend, xp.where(is_spectral, eye, matrix), eye)
    return xp.where(is_spectral, spectral, iterated)
