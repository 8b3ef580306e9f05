"""Functions of a spectrum: the diagonal factor of a factorisation, or its values."""

from typing import TypeVar

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap, SectorVector

Spectrum = TypeVar("Spectrum", DiagonalTensorMap, SectorVector)


def _as_spectrum(caller: str, spectrum: Spectrum) -> Spectrum:
    if not isinstance(spectrum, (DiagonalTensorMap, SectorVector)):
        raise TypeError(
            f"{caller} takes a DiagonalTensorMap or a SectorVector, got {spectrum!r}. "
            "Factorise a full map first, with svd_vals or eigh_full."
        )
    return spectrum


def log(spectrum: Spectrum) -> Spectrum:
    """The natural logarithm of each value of a :class:`DiagonalTensorMap` or a :class:`SectorVector`.

    That of 0 is minus infinity, and has no derivative. That of a negative value is NaN in a real dtype.
    """
    return _as_spectrum("log", spectrum).log()


def entropy(spectrum: DiagonalTensorMap | SectorVector) -> Array:
    """The entanglement entropy of a state with these singular values, in nats, as a 0-d array.

    ``spectrum`` holds singular values and not probabilities, and need not be normalised. A value ``s`` has
    the probability ``p = abs(s) ** 2 / norm ** 2``, and the entropy is the sum of ``-d * p * log(p)``, where
    ``d`` is the quantum dimension of its sector. A value of 0 adds nothing. If all are 0, the result is NaN.

    Example:
        >>> from torch_tensor0 import tensor as t0
        >>> half = t0.space(t0.SU2Irrep, {1: 1})
        >>> t0.entropy(t0.svd_vals(t0.identity(half)))  # A singlet has log(2).
        tensor(0.6931)
    """
    return _as_spectrum("entropy", spectrum).entropy()  # type: ignore[type-var]
