"""Functions of matrices whose derivatives have closed forms, for the tensors of torch or JAX as ``t0``."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from torch_tensor0.tensor import Vect, hom, truncrank, truncspace

SIZE = 20
LEG = Vect(SIZE)
SQUARE = hom(LEG, LEG)
DECAYING = 10.0 ** -np.arange(SIZE)


def relative_error(found, expected):
    return float(abs(found - expected).max() / abs(expected).max())


def normal(seed, is_complex, shape=(SIZE, SIZE)):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return real + 1j * imaginary if is_complex else real


def unitary(seed, is_complex, size=SIZE):
    return np.linalg.qr(normal(seed, is_complex, (size, size)))[0]


def on_arrays(t0, function):
    def of_data(data):
        result = function(t0, t0.TensorMap(SQUARE, data)).storage.data
        return result if "complex" in str(data.dtype) else result.real

    return of_data


class Case(NamedTuple):
    """``function(t0, a)`` has the derivative of Daleckii and Krein, with these divided ``differences``."""

    function: Callable
    differences: Callable
    tolerance: float = 1e-5
    is_normal: bool = True
    is_blurred: bool = False  # Whether it keeps blurred values, so that it has no tangent.

    def arrays(self, is_complex):
        """A matrix with the decaying spectrum, a direction, and the tangent and gradient that it gives."""
        basis = unitary(0, is_complex) + (0 if self.is_normal else 0.1 * normal(1, is_complex))
        inverse, direction = np.linalg.inv(basis), normal(2, is_complex)
        if self.is_normal:
            direction = direction + direction.conj().T
        with np.errstate(invalid="ignore", divide="ignore"):
            weights = self.differences(DECAYING[:, None], DECAYING)
        tangent = basis @ (weights * (inverse @ direction @ basis)) @ inverse
        gradient = (basis @ (weights * (inverse @ direction.conj().T @ basis)) @ inverse).conj().T
        return [x.flatten() for x in (basis * DECAYING @ inverse, direction, tangent, gradient)]


def of_exp(x, y):
    return np.exp(y) * np.where(x == y, 1, np.expm1(x - y) / (x - y))


def above(cut, function, slope):
    """The divided differences of a function that is 0 below ``cut``."""

    def differences(x, y):
        rise = (x > cut) * function(x) - (y > cut) * function(y)
        return np.where(x == y, (x > cut) * slope(x), rise / (x - y))

    return differences


def hermitian(a):
    return (a + a.adjoint()) / 2


def fixed(rank):
    return truncspace(Vect(rank))


def by_eigh(function, rule=None):
    def of_map(t0, a):
        d, v = t0.eigh_trunc(hermitian(a), trunc=rule)
        return v @ function(d) @ v.adjoint()

    return of_map


def by_eig(function, rule=None):
    def of_map(t0, a):
        d, v = t0.eig_trunc(a, trunc=rule)
        return v @ function(d) @ v.inverse()

    return of_map


def gaussian_by_svd(rule=None):
    def of_map(t0, a):
        u, s, _, _ = t0.svd_trunc(hermitian(a), trunc=rule)
        return u @ (-s @ s).exp() @ u.adjoint()

    return of_map


def of_gaussian(x, y):
    return -(x + y) * of_exp(-x * x, -y * y)


def truncated_svd(rule):
    def of_map(t0, a):
        u, s, vh, _ = t0.svd_trunc(hermitian(a), trunc=rule)
        return u @ s.sqrt() @ s.sqrt() @ vh

    return of_map


def one_small_vector(t0, a):
    _, v = t0.eigh_full(hermitian(a))
    chosen = t0.DiagonalTensorMap(LEG, 1.0 * (np.arange(SIZE) == SIZE - 13))
    return v @ (chosen.to(a.device) if hasattr(a.storage.data, "is_cuda") else chosen) @ v.adjoint()


def linear(x):
    return x


# A value of 1e-12 is itself known only to 1e-4, which limits the cases that single it out.
CASES = {
    "exp by eigh": Case(by_eigh(lambda d: d.exp()), of_exp, is_blurred=True),
    "exp by eigh_trunc": Case(by_eigh(lambda d: d.exp(), fixed(SIZE)), of_exp, is_blurred=True),
    "exp by eig": Case(by_eig(lambda d: d.exp()), of_exp, 1e-4, is_normal=False, is_blurred=True),
    "exp by eig_trunc": Case(
        by_eig(lambda d: d.exp(), truncrank(SIZE)), of_exp, 1e-4, is_normal=False, is_blurred=True
    ),
    "square by eig": Case(by_eig(lambda d: d @ d), np.add, 1e-4, is_normal=False, is_blurred=True),
    "gaussian by svd": Case(gaussian_by_svd(), of_gaussian, is_blurred=True),
    "gaussian by svd_trunc": Case(gaussian_by_svd(truncrank(SIZE)), of_gaussian, is_blurred=True),
    "cut by eigh": Case(by_eigh(linear, fixed(13)), above(3e-13, linear, np.ones_like), 1e-3),
    "cut by svd": Case(truncated_svd(fixed(13)), above(3e-13, linear, np.ones_like), 1e-3),
    "blurred cut by eigh": Case(by_eigh(linear, fixed(14)), above(3e-14, linear, np.ones_like), 1e-2),
    "blurred cut by svd": Case(truncated_svd(truncrank(14)), above(3e-14, linear, np.ones_like), 1e-2),
    "pseudoinverse": Case(
        by_eigh(lambda d: d.pseudoinverse(rtol=3e-13)),
        above(3e-13, np.reciprocal, lambda x: -(x**-2)),
        1e-3,
        is_blurred=True,
    ),
    "root of a pseudoinverse": Case(
        by_eigh(lambda d: d.pseudoinverse(rtol=3e-13).sqrt()),
        above(3e-13, lambda x: x**-0.5, lambda x: -0.5 * x**-1.5),
        1e-3,
        is_blurred=True,
    ),
    "leading vector": Case(by_eigh(lambda d: d**0, fixed(1)), above(0.5, np.ones_like, np.zeros_like), 1e-12),
    "one small vector": Case(
        one_small_vector, above(0, lambda x: 1.0 * (x == DECAYING[12]), np.zeros_like), 1e-3, is_blurred=True
    ),
}


def along_a_line(function, reference, point, radius):
    """A real function of the distance from ``point``, and its Taylor coefficients by Cauchy's formula.

    ``reference(a, adjoint)`` is analytic in the two matrices.
    """
    direction, weights = (radius * normal(seed, True, point.shape) for seed in (3, 4))
    times = 0.1 * np.exp(2j * np.pi * np.arange(32) / 32)
    circle = [reference(point + t * direction, point.conj().T + t * direction.conj().T) for t in times]
    values = (np.array(circle) * weights).sum((1, 2))

    def make(t0, as_array):
        space = t0.hom(*map(t0.Vect, point.shape))
        start, step, factors = (as_array(x.flatten()) for x in (point, direction, weights))
        return (
            lambda t: (function(t0, t0.TensorMap(space, start + t * step)).storage.data * factors).real.sum(),
            lambda order: (values / times**order).mean().real,
        )

    return make


def root(a, _):
    return scipy.linalg.sqrtm(a)


def isometry(a, adjoint):
    return a @ np.linalg.inv(scipy.linalg.sqrtm(adjoint @ a))


BASIS = unitary(5, True, 3)
HIGH_ORDERS = {
    "polar": along_a_line(lambda t0, a: t0.left_polar(a)[0], isometry, BASIS[:, :2], 1),
    "root near 0": along_a_line(lambda _, a: a.sqrt(), root, BASIS * [1, 1e-4, 1e-4] @ BASIS.conj().T, 1e-4),
}
