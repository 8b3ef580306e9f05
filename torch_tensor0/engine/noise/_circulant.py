"""Stationary noise by circulant embedding: ``torch.ops.tensor0.circulant_noise`` and its pullback."""

import torch
from torch import Tensor

from torch_tensor0.engine.noise._linear_noise import register_linear_noise, sum_over_paths
from torch_tensor0.ops._library import native

circulant_noise = torch.ops.tensor0.circulant_noise.default

# White noise, padded gradients, their spectra, their product and the library's workspace, each of N values.
_PULLBACK_BUFFERS = 8


def transform_length(at_least: int) -> int:
    """The shortest length of a transform, from ``at_least`` up."""
    length = native.SHORTEST_TRANSFORM
    while length < at_least:
        length *= 2
    return length


def amplitudes_of(covariance: Tensor) -> Tensor:
    """The spectrum's amplitudes, from lags 0 to N/2 of a circulant of size N with no negative eigenvalue."""
    if covariance.numel() == 0:
        return covariance
    eigenvalues = torch.fft.hfft(covariance, norm="forward")[..., : covariance.shape[-1]]
    return eigenvalues.clamp(min=1e-300).sqrt()


def _pullback(key: Tensor, grad: Tensor, first_path: int, entries: int, site: int, budget: int) -> Tensor:
    """A path is white noise filtered by the amplitudes, so their gradient is a cross spectrum."""
    length = 2 * (entries - 1)
    is_length = length <= native.LONGEST_TRANSFORM and length == transform_length(length)
    if grad.dim() not in (2, 3) or not is_length or grad.shape[-1] > length:
        raise ValueError(
            f"circulant_pullback: grad has shape {tuple(grad.shape)} and entries is {entries}. "
            "They must be (m, n) with at most one batch axis, and N/2 + 1 for a power of two N that is at "
            "least n and 64."
        )

    def cross_spectrum(rows: Tensor, first: int) -> Tensor:
        white = circulant_noise(
            key, grad.new_ones(entries), rows.shape[-2], first_path + first, length, site, max(budget // 4, 1)
        )
        spectra = [
            torch.view_as_real(torch.fft.rfft(signal, length, norm="ortho")) for signal in (rows, white)
        ]
        return (spectra[0] * spectra[1]).sum(-3).sum(-1)

    total = sum_over_paths(key, grad, entries, 2 * _PULLBACK_BUFFERS, budget, cross_spectrum)
    total[..., 1:-1] *= 2  # These amplitudes serve a negative frequency too.
    return total


register_linear_noise(circulant_noise, "circulant_pullback", _pullback)
