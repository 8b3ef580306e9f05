"""Solves an implicit step in PyTorch, by the method that ``modelling.dynamics._implicit`` gives a kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tensor0.ops._modes import is_readable

MOST_TURNS = 200
# The search ends when a correction is below this share of its component, plus that of the whole state. Both
# can be met in float32, and the corrections that follow square them.
OWN_TOLERANCE, COMMON_TOLERANCE = 1e-4, 1e-6
# Corrections of the detached solution, with a fixed Jacobian. Each makes one more order of derivatives exact.
POLISHES = 3


def implicit_change(drift: Callable[[Tensor], Tensor], x: Tensor, h: Tensor, noise: Tensor) -> Tensor:
    """The c at which c = h drift(x + c) + noise, or NaN on a path where none is found.

    Each tensor has the components on its first axis. A correction that raises the residual is halved.
    """
    identity = torch.eye(len(x), dtype=x.dtype, device=x.device)
    directions = identity.reshape(*identity.shape, *[1] * (x.dim() - 1)).expand(-1, *x.shape)

    def residual(change: Tensor) -> Tensor:
        return change - h * drift(x + change) - noise

    def jacobian(change: Tensor) -> Tensor:
        (rows,) = torch.vmap(torch.func.vjp(residual, change)[1])(directions)
        return rows.detach().movedim((0, 1), (-2, -1))

    def solved(matrix: Tensor, vector: Tensor) -> Tensor:
        return torch.linalg.solve_ex(matrix, vector.movedim(0, -1)[..., None]).result[..., 0].movedim(-1, 0)

    with torch.no_grad():
        best = correction = x.new_zeros(x.shape)
        least, is_found = x.new_full(x.shape[1:], torch.inf), x.new_zeros(x.shape[1:], dtype=torch.bool)
        for _ in range(MOST_TURNS):
            trial = best - correction
            left = residual(trial).detach()
            size = left.abs().sum(0)
            is_better = (size < least) & ~is_found
            best, least = trial.where(is_better, best), size.where(is_better, least)
            shorter = correction.where(is_found, correction / 2)
            correction = solved(jacobian(trial), left).where(is_better, shorter)
            reached = (x + best).detach().abs()
            bound = OWN_TOLERANCE * reached + COMMON_TOLERANCE * (reached + best.abs()).sum(0)
            is_found = is_found | (is_better & (correction.abs() <= bound).all(0))
            is_over = torch.func.debug_unwrap(is_found | ~correction.isfinite().all(0) | least.isinf())
            if is_readable(is_over) and is_over.all():
                break
        change = (best - correction).where(is_found, torch.nan)
        matrix = jacobian(change)
    for _ in range(POLISHES):
        change = change - solved(matrix, residual(change))
    return change
