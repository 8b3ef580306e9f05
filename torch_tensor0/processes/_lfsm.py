"""Linear fractional stable motion."""

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.operators._convolution import convolve_rows
from torch_tensor0.engine.tracing._domain import Condition, correlation, finite, positive
from torch_tensor0.engine.tracing._family import Family, Outputs, skip_sites
from torch_tensor0.engine.tracing._laws import needs_finer_uniforms, stable
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._source import Grid, Walk
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.sources._power_law import power_differences
from torch_tensor0.ops._library import native
from torch_tensor0.processes._process import Process

# Before one horizon into the past, cells grow by this ratio. One more term stands for all that is older.
_FAR_CELLS, _GROWTH = 21, 1.25
_STABLE_SITES = 2


def _tables(n: int, *, alpha: Tensor, hurst: Tensor, t: Tensor) -> Tables:
    """Weights of the increments of X, which are far smaller than the sums that they are differences of."""
    steps, power = max(n - 1, 1), hurst - 1 / alpha
    means = power_differences(power + 1, 2 * (n - 1)) / -(power + 1).unsqueeze(-1)
    taps = torch.nn.functional.pad(means, (1, 0)).diff()
    # In units of the horizon: a far cell at distance u adds the change in (u + t)^power.
    alpha, hurst, power, t = (value.unsqueeze(-1) for value in (alpha, hurst, power, t))
    edges = _GROWTH ** counting(0, _FAR_CELLS + 1, t)
    ages = ((edges[1:] + edges[:-1]) / 2).unsqueeze(-1) + counting(0, n - 1, t) / steps
    exponent = power.unsqueeze(-1)
    far = (
        ages**exponent
        * (exponent * (1 / (steps * ages)).log1p()).expm1()
        * (edges.diff() ** (1 / alpha)).unsqueeze(-1)
    )
    tail = power / steps * edges[-1] ** (hurst - 1) * (alpha * (1 - hurst)) ** (-1 / alpha)
    older = torch.cat([far, tail.unsqueeze(-1).expand(*far.shape[:-2], 1, n - 1)], -2)
    return {"taps": taps * (t / steps) ** hurst, "older": older.flatten(-2) * t**hurst}


class _StableMemory(Grid):
    """Stable shocks of the last two horizons convolved with the kernel, and the weights of the older ones."""

    variations = ()
    ports = Port("stream", "near"), Port("curve", "far", _FAR_CELLS + 1)
    most_points = native.LONGEST_TRANSFORM // 2

    def tables(self, values: Values) -> Tables:
        return values.tabulate(_tables, (values.n,), "alpha", "hurst", "t")

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        inputs, steps = walk.inputs, walk.n - 1
        fine = draw._replace(dtype=torch.float64) if needs_finer_uniforms(walk.n, draw.dtype) else draw
        shocks = fine.independent(stable, {"alpha": inputs["alpha"], "beta": inputs["beta"]}, 2 * steps, 0)
        near = convolve_rows(shocks.to(draw.dtype), inputs["taps"].unsqueeze(-2), False, draw.budget)
        return {"near": near[..., steps:], "far": inputs["older"].unflatten(-1, (_FAR_CELLS + 1, steps))}

    def scratch(self, walk: Walk) -> int:
        return 10 * walk.n


class Lfsm(Process):
    r"""Linear fractional stable motion (Samorodnitsky and Taqqu 1994).

    .. math:: X_t = x_0 + c \int \left((t - u)_+^d - (-u)_+^d\right) dL_u, \quad d = H - 1/\alpha

    L is a stable Levy motion. The past is included, so increments are stationary. One horizon of it is on the
    grid, and the rest in growing cells. The :math:`\alpha`-th power of the scale falls short by about 0.1% at
    the horizon, and by a few percent over one step.
    """

    alpha: Value = parameter("The index of stability of L, above 1 and at most 2.")
    beta: Value = parameter("The skewness of L.", correlation)
    hurst: Value = parameter("The exponent H of self-similarity, above ``1 / alpha`` and below 1.")
    scale: Value = parameter("The factor c in front of the integral.", positive)
    n: int = grid_points()
    x0: Value | None = parameter("The value of X at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    _domain = (
        Condition(("alpha",), "must be above 1 and at most 2", lambda alpha: (alpha > 1) & (alpha <= 2)),
        Condition(
            ("hurst", "alpha"),
            "must have 1 / alpha < hurst < 1",
            lambda hurst, alpha: (hurst * alpha > 1) & (hurst < 1),
        ),
    )
    _sources = (_StableMemory(),)

    @staticmethod
    def _declare(
        family: Family, *, alpha: Expr, beta: Expr, near: Expr, far: list[Expr], **given: Expr
    ) -> Outputs:
        skip_sites(family, _STABLE_SITES)
        change = sum((weight * family.state(stable(family, alpha, beta)) for weight in far), near)
        return {"x": given["x0"] + given["scale"] * family.running_sum(change)}
