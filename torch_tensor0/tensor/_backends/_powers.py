"""Powers, logarithms and entropies of the values of a spectrum, some of which may be 0."""

from typing import Any

from torch_tensor0.tensor._backends._backend import Array, Backend, Refusal

Pair = tuple[Array, Array]
_INFINITE_SLOPE = Refusal(
    "A derivative was taken through log, or a power below 1, of a spectrum that has a value of 0, where the "
    "slope is infinite. Drop the zeros with trunc=trunctol(rtol=1e-6), or use entropy, which allows them.",
    is_sure=False,
)


def _refusing_slopes(backend: Backend, values: Array, is_steep: Array) -> Array:
    if not backend.may_differentiate(values):
        return values
    return backend.refusing_derivative(values[..., None, None], is_steep, _INFINITE_SLOPE)[..., 0, 0]


def power_and_slope(backend: Backend, values: Array, exponent: Any) -> tuple[Array, Array]:
    """Each entry to the real ``exponent``, and its derivative, which is refused where it is infinite."""
    is_steep = (values == 0) & (exponent < 1)
    slopes = exponent * backend.xp.where(is_steep, 1, values) ** (exponent - 1)
    return _refusing_slopes(backend, values, is_steep & (exponent != 0)) ** exponent, slopes


def log_and_slope(backend: Backend, values: Array) -> tuple[Array, Array]:
    """The logarithm of each entry, and its derivative, which is refused at 0."""
    logarithms = backend.xp.log(_refusing_slopes(backend, values, values == 0))
    return logarithms, backend.reciprocal(values, values != 0)


def divided_differences(backend: Backend, values: Pair, results: Pair, slopes: Pair) -> Array:
    """``(f(x) - f(y)) / (x - y)`` for pairs of ``values``, from the ``results`` and ``slopes`` of f at them.

    Where the difference would cancel, it is the mean of the two slopes.
    """
    xp, rise, run = backend.xp, results[0] - results[1], values[0] - values[1]
    is_resolved = abs(rise) > backend.eps(rise) ** 0.4 * xp.maximum(abs(results[0]), abs(results[1]))
    is_resolved = is_resolved & (run != 0)
    return xp.where(is_resolved, rise / xp.where(is_resolved, run, 1), slopes[0] / 2 + slopes[1] / 2)


def entropy_terms(backend: Backend, amplitudes: Array) -> Array:
    """``-p log p`` for the squared modulus ``p`` of each entry."""
    xp, is_zero = backend.xp, amplitudes == 0
    moduli = abs(xp.where(is_zero, 1, amplitudes))
    # At 0 a term and its slope vanish and its curvature is infinite, just as for this power.
    at_zero = xp.where(is_zero, amplitudes.real, 1) ** 1.5
    return xp.where(is_zero, at_zero, -2 * moduli * (moduli * xp.log(moduli)))
