"""A Volterra equation with the user's own coefficients."""

from typing import Any, Unpack

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._coefficient import Coefficient, Formula, expression_of
from torch_tensor0.engine.tracing._domain import finite, positive
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.modelling._parameters import Value, default
from torch_tensor0.modelling.dynamics._bounded_roots import bounded_diffusion
from torch_tensor0.modelling.sources._kernels import Kernel
from torch_tensor0.processes._coefficients import Coefficients, WithCoefficients
from torch_tensor0.processes._lift import Lift, Lifted, kernel_parts
from torch_tensor0.processes._process import Common


class VolterraSde(Lifted, WithCoefficients):
    r"""A stochastic Volterra equation on ``n`` points over ``[0, t]``, by the Markov lift.

    .. math:: X_t = x_0 + \int_0^t K(t - s) \left(f(s, X_s)\,ds + g(s, X_s)\,dW_s\right)

    ``drift`` and ``diffusion`` are numbers, :class:`Expr` values or functions of ``(t, x)``, taken at the
    start of each step. Under a rough kernel the strong order is near H.

    A function is traced once, so the numbers that it captures are fixed from then on. One that cannot be
    traced, such as a network or one that captures a tensor, is stepped in PyTorch on the same noise, and
    :meth:`device_fallback` says why. It then gets all paths as ``x``, and a ``t`` that broadcasts to them.
    """

    _domain = finite("x0") + positive("t")

    def __init__(
        self,
        kernel: Kernel,
        drift: Coefficient,
        diffusion: Coefficient,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters, options = kernel_parts("VolterraSde", kernel, n)
        given = Coefficients("VolterraSde", drift=drift, diffusion=diffusion)
        parameters = parameters | {"x0": default(x0, 0.0), "t": default(t, 1.0)}
        super().__init__(n, parameters, options | given.options, kernel._shapes, **common)
        self._adopt(given)

    @staticmethod
    def _declare(
        family: Family,
        kernel: str,
        degree: int,
        drift: Formula | str,
        diffusion: Formula | str,
        *,
        x0: Expr,
        t: Expr,
        **inputs: Any,
    ) -> Outputs:
        h, x = family.step_size(t), family.state(x0)
        f, g = (expression_of(formula)(family.time(t), x) for formula in (drift, diffusion))
        lift = Lift.of(kernel, inputs)
        g = bounded_diffusion(x, f, g, h, lift.mean, lift.fading())
        family.advance(x, x0 + lift.gaussian(family, h, f, g))
        return {"x": x}
