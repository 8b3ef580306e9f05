"""A Volterra equation with the user's own coefficients."""

from typing import Any

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._domain import finite
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.engine.tracing._functions import detached
from torch_tensor0.modelling._arguments import grid_points, horizon, parameter
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling.dynamics._bounded_roots import bounded_diffusion
from torch_tensor0.modelling.sources._coefficients import Coefficient, coefficient_argument
from torch_tensor0.modelling.sources._kernels import Kernel
from torch_tensor0.modelling.sources._lift import Lift, kernel_argument
from torch_tensor0.processes._process import Process


class VolterraSde(Process):
    r"""A stochastic Volterra equation with the user's own coefficients, solved by the Markov lift.

    .. math:: X_t = x_0 + \int_0^t K(t - s) \left(f(s, X_s)\,ds + g(s, X_s)\,dW_s\right)

    The coefficients are taken at the start of each step. Under a rough kernel the strong order is near H.

    A function is traced once, so the numbers that it captures are fixed from then on. One that captures
    tensors, such as a network, is traced at each draw. One that cannot be traced is stepped in PyTorch on the
    same noise, and :meth:`device_fallback` says why. It then gets all paths as ``x``, and a ``t`` that
    broadcasts to them.
    """

    kernel: Kernel = kernel_argument("The kernel K, a ``Kernel`` such as ``RlKernel``.")
    drift: Coefficient = coefficient_argument("The drift f: a number, an Expr or a function of (t, x).")
    diffusion: Coefficient = coefficient_argument("The volatility g, in the same forms as the drift.")
    n: int = grid_points()
    x0: Value | None = parameter("The value at time 0.", finite, default=0.0)
    t: Value | None = horizon()

    @staticmethod
    def _declare(
        family: Family, kernel: str, drift: Formula, diffusion: Formula, *, x0: Expr, t: Expr, **inputs: Any
    ) -> Outputs:
        h, x = family.step_size(t), family.state(x0)
        f, g = (formula.at(family.time(t), [x])[0] for formula in (drift, diffusion))
        lift = Lift.of(kernel, inputs)
        if diffusion.instructions:
            # The slope of a drift that PyTorch calls is not known here, so it has no say in the layer.
            pull = f if drift.instructions else detached(f)
            g = bounded_diffusion(x, pull, g, h, lift.mean, lift.fading())
        family.advance(x, x0 + lift.gaussian(family, h, f, g))
        return {"x": x}
