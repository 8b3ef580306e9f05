"""A program's normals convolved with taps: ``torch.ops.tensor0.convolved_noise`` and its pullback."""

from torch import Tensor

from torch_tensor0.engine.noise._independent import independent_draws, normal
from torch_tensor0.engine.noise._linear_noise import register_linear_noise, sum_over_paths
from torch_tensor0.engine.operators._convolution import convolve_rows
from torch_tensor0.ops._library import define_in_python


def _noise(key: Tensor, taps: Tensor, m: int, first_path: int, n: int, site: int, budget: int) -> Tensor:
    if taps.dim() not in (1, 2) or taps.shape[-1] != n:
        raise ValueError(
            f"convolved_noise: taps has shape {tuple(taps.shape)}, but it must be ({n},), with at most one "
            "batch axis before that."
        )
    normals = independent_draws(normal, {}, key, m, first_path, n, site, taps.dtype, budget)
    return convolve_rows(normals, taps.unsqueeze(-2), False, budget)


def _pullback(key: Tensor, grad: Tensor, first_path: int, entries: int, site: int, budget: int) -> Tensor:
    if grad.dim() not in (2, 3) or grad.shape[-1] != entries:
        raise ValueError(
            f"convolved_pullback: grad has shape {tuple(grad.shape)}, but it must be (m, {entries}), with at "
            "most one batch axis before that."
        )

    def correlation(rows: Tensor, first: int) -> Tensor:
        normals = independent_draws(
            normal, {}, key, rows.shape[-2], first_path + first, entries, site, grad.dtype, budget
        )
        return convolve_rows(rows, normals, True, max(budget // 4, 1)).sum(-2)

    return sum_over_paths(key, grad, entries, 2, budget, correlation)


convolved_noise = define_in_python(
    "convolved_noise(Tensor key, Tensor taps, SymInt m, SymInt first_path, SymInt n, int site, int budget) "
    "-> Tensor",
    _noise,
)
register_linear_noise(convolved_noise, "convolved_pullback", _pullback)
