"""An SVD that survives a failure to converge. It is an operator, so that a compiled graph retries too."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._library import LIBRARY, define_in_python

_RETRIES = 3


def sturdy_svd(matrix: Tensor, values_only: bool, retries: int = _RETRIES) -> list[Tensor]:
    """The singular values of ``matrix`` alone, or U, the values and Vh."""
    try:
        return (
            [torch.linalg.svdvals(matrix)]
            if values_only
            else list(torch.linalg.svd(matrix, full_matrices=False))
        )
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        if not matrix.isfinite().all():
            raise ValueError("svd: a block holds NaN or infinity. Check the steps that made it.") from None
        if not retries:
            raise
    # The triangle of a QR has the same singular values. Its adjoint is nearer to diagonal, and so sets the
    # iteration another and easier problem.
    scale = matrix.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(matrix.dtype).tiny)
    q, r = torch.linalg.qr(matrix / scale)
    v, values, uh = sturdy_svd(r.mH, False, retries - 1)
    values = values * scale[..., 0]
    with torch.autocast(matrix.device.type, enabled=False):
        return [values] if values_only else [q @ uh.mH, values, v.mH.resolve_conj()]


def _kernel(matrix: Tensor, values_only: bool) -> list[Tensor]:
    return [factor.resolve_conj().contiguous() for factor in sturdy_svd(matrix, values_only)]


def _fake(matrix: Tensor, values_only: bool) -> list[Tensor]:
    *batch, rows, columns = matrix.shape
    rank = min(rows, columns)
    values = matrix.new_empty(*batch, rank, dtype=matrix.dtype.to_real())
    return (
        [values]
        if values_only
        else [matrix.new_empty(*batch, rows, rank), values, matrix.new_empty(*batch, rank, columns)]
    )


def _vmap(
    info: Any, in_dims: tuple[Any, ...], matrix: Tensor, values_only: bool
) -> tuple[list[Tensor], list[int]]:
    factors = SVD(matrix.movedim(in_dims[0], 0), values_only)
    return factors, [0] * len(factors)


SVD = define_in_python("_svd(Tensor matrix, bool values_only) -> Tensor[]", _kernel)
torch.library.register_fake(SVD, _fake, lib=LIBRARY)
torch.library.register_vmap(SVD, _vmap, lib=LIBRARY)
