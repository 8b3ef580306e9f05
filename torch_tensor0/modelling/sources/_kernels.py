"""The kernels K of Volterra equations, and the sums of exponentials that stand in for them."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, below_half, finite, nonnegative, positive
from torch_tensor0.engine.tracing._in_torch import program_sqrt
from torch_tensor0.modelling._assignment import fixed_error
from torch_tensor0.modelling._draft import Composite
from torch_tensor0.modelling._parameters import (
    Shapes,
    Value,
    as_parameter,
    check_domain,
    check_parameters,
    default,
    vector_length,
    with_shape,
)
from torch_tensor0.ops._arguments import as_int_within

# Each node is a state of a program, which has a size limit. A grid of a billion points takes 31.
MAX_NODES = 4096
# Past this argument the incomplete gamma function is complete, and up to it this many terms sum it.
_COMPLETE, _GAMMA_TERMS = 40.0, 128


def mean_decay(z: Tensor) -> Tensor:
    """(1 - exp(-z)) / z, with its limit and its derivatives at 0."""
    is_small = z.abs() < 1e-3
    safe = z.where(~is_small, 1)
    return (1 - z / 2 * (1 - z / 3 * (1 - z / 4 * (1 - z / 5)))).where(is_small, -(-safe).expm1() / safe)


def node_count(owner: str, degree: Any, n: int) -> int:
    """The number of exponentials: ``degree`` once it is checked, or for None enough for ``n`` points."""
    if degree is None:
        return math.ceil(math.log(2000 * max(as_int_within(f"{owner}: n", n, 1, 2**62) - 1, 1))) + 2
    return as_int_within(f"{owner}: degree", degree, 3, MAX_NODES)


class Kernel(ABC):
    """The base of the kernels K of Volterra equations, such as :class:`RlKernel`.

    A process that is given a kernel takes over its parameters, under the same names.
    """

    _domain: ClassVar[tuple[Condition, ...]]

    def __init__(self, shapes: Shapes | None = None, **parameters: Any) -> None:
        owner, shapes = type(self).__name__, shapes or {}
        values = {name: as_parameter(owner, name, value) for name, value in parameters.items()}
        values |= {name: with_shape(owner, name, values[name], shape) for name, shape in shapes.items()}
        check_parameters(owner, values, shapes, self._domain)
        self._parameters = parameters

    def __call__(self, t: Value) -> Tensor:
        """K at the times ``t``, as a float64 tensor. The parameters broadcast against ``t``."""
        return self._at(**self._tensors(t=t))

    def nodes_and_weights(self, n: int, t: Value = 1.0) -> tuple[Tensor, Tensor]:
        """The exponentials that stand in for K on a grid of ``n`` points over ``[0, t]``.

        Returns:
            Two float64 tensors, such that K(s) is about ``(weights * exp(-nodes * s)).sum(-1)``.
        """
        values = self._tensors(t=t)
        check_domain("nodes_and_weights", positive("t"), values)
        horizon = values.pop("t")
        return self._exponentials(self._count(n), horizon, horizon / max(n - 1, 1), **values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "degree" or name in getattr(self, "_parameters", ()):
            raise fixed_error(type(self).__name__, name, value)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._parameters.items())
        return f"{type(self).__name__}({shown})"

    def _tensors(self, **others: Any) -> dict[str, Tensor]:
        owner, given = type(self).__name__, self._parameters | others
        values = {name: as_parameter(owner, name, value) for name, value in given.items()}
        devices = [each.device for each in values.values() if isinstance(each, Tensor) and not each.is_cpu]
        device = devices[0] if devices else None
        return {
            name: torch.as_tensor(value, dtype=torch.float64, device=device) for name, value in values.items()
        }

    @abstractmethod
    def _count(self, n: int) -> int:
        """The number of exponentials on a grid of ``n`` points."""

    # These take the parameters as keywords, in float64.
    _at: ClassVar[Any]
    _exponentials: ClassVar[Any]  # Of the count, the horizon and the step: nodes and weights.
    _first_cell: ClassVar[Any]  # Of the step: the integrals of K and of its square over it.


class RlKernel(Kernel):
    r"""The Riemann-Liouville kernel :math:`t^{H - 1/2} / \Gamma(H + 1/2)`.

    Args:
        hurst: The exponent H, above 0 and below 1/2. A smaller one gives rougher paths.
        degree: The number of exponentials that stand in for the kernel, at least 3. By default it grows with
            the logarithm of the grid's length, and their sum is within 2e-4 of K from a step to the horizon.

    Example:
        >>> from torch_tensor0.processes import RlKernel
        >>> kernel = RlKernel(hurst=0.1)
        >>> nodes, weights = kernel.nodes_and_weights(n=257)
        >>> round(kernel(0.5).item(), 3), round((weights * (-nodes * 0.5).exp()).sum().item(), 3)
        (0.886, 0.886)
    """

    _domain = below_half("hurst")

    def __init__(self, hurst: Value, degree: int | None = None) -> None:
        super().__init__(hurst=hurst)
        self._degree = None if degree is None else node_count("RlKernel", degree, 1)

    def _count(self, n: int) -> int:
        return node_count(type(self).__name__, self._degree, n)

    @staticmethod
    def _at(*, t: Tensor, hurst: Tensor) -> Tensor:
        return t ** (hurst - 0.5) * (-torch.lgamma(hurst + 0.5)).exp()

    @staticmethod
    def _exponentials(count: int, t: Tensor, step: Tensor, *, hurst: Tensor) -> tuple[Tensor, Tensor]:
        """The trapezoidal rule in ln x for K as a Laplace transform, and one node for all that lies below."""
        b = (0.5 - hurst).unsqueeze(-1)
        lowest = (0.01 / t).log().unsqueeze(-1)
        spacing = ((20 / step).log().unsqueeze(-1) - lowest) / (count - 2)
        logarithms = lowest + spacing * counting(0, count - 1, hurst)
        # cos(pi H) / pi is b times this. Written so, H = 1/2 leaves one node at 0 with weight 1.
        density = (-torch.lgamma(1 + b) - torch.lgamma(1 - b)).exp()
        weights = density * b * spacing * (b * logarithms).exp()
        last_node = lowest.exp() * (b * spacing).expm1() / ((b + 1) * spacing).expm1()
        last_weight = density * (b * lowest).exp() / mean_decay(-b * spacing)
        nodes = torch.cat([last_node, logarithms.exp().expand_as(weights)], -1)
        return nodes, torch.cat([last_weight, weights], -1)

    @staticmethod
    def _first_cell(step: Tensor, *, hurst: Tensor) -> tuple[Tensor, Tensor]:
        scale = (hurst * step.log() - torch.lgamma(hurst + 0.5)).exp()
        return scale * step.sqrt() / (hurst + 0.5), scale * scale / (2 * hurst)


def _damped_power_integral(a: Tensor, rate: Tensor, step: Tensor) -> Tensor:
    """The integral of s^(a - 1) exp(-rate s) from 0 to ``step``.

    Torch's incomplete gamma function has no derivative in ``a``.
    """
    x, a = (rate * step).clamp(max=_COMPLETE).unsqueeze(-1), a.unsqueeze(-1)
    k = counting(0, _GAMMA_TERMS, a)
    terms = (a + k) * x.log() - x + torch.lgamma(a) - torch.lgamma(a + k + 1) - a * rate.log().unsqueeze(-1)
    return terms.exp().sum(-1)


class GammaKernel(Kernel):
    r"""The damped power kernel :math:`e^{-\lambda t}\,t^{H - 1/2} / \Gamma(H + 1/2)`.

    Args:
        hurst: The exponent H, above 0 and below 1/2.
        lambda_: The rate of the damping, above 0.
        degree: The number of exponentials that stand in for the kernel, as in :class:`RlKernel`.
    """

    _domain = below_half("hurst") + positive("lambda_")

    def __init__(self, hurst: Value, lambda_: Value, degree: int | None = None) -> None:
        super().__init__(hurst=hurst, lambda_=lambda_)
        self._degree = None if degree is None else node_count("GammaKernel", degree, 1)

    def _count(self, n: int) -> int:
        return node_count("GammaKernel", self._degree, n)

    @staticmethod
    def _at(*, t: Tensor, hurst: Tensor, lambda_: Tensor) -> Tensor:
        return RlKernel._at(t=t, hurst=hurst) * (-lambda_ * t).exp()

    @staticmethod
    def _exponentials(
        count: int, t: Tensor, step: Tensor, *, hurst: Tensor, lambda_: Tensor
    ) -> tuple[Tensor, Tensor]:
        nodes, weights = RlKernel._exponentials(count, t, step, hurst=hurst)
        return nodes + lambda_.unsqueeze(-1), weights

    @staticmethod
    def _first_cell(step: Tensor, *, hurst: Tensor, lambda_: Tensor) -> tuple[Tensor, Tensor]:
        scale = (-torch.lgamma(hurst + 0.5)).exp()
        return (
            scale * _damped_power_integral(hurst + 0.5, lambda_, step),
            scale * scale * _damped_power_integral(2 * hurst, 2 * lambda_, step),
        )


class SumOfExponentials(Kernel):
    r"""The kernel :math:`\sum_l w_l e^{-x_l t}`.

    Args:
        nodes: The rates :math:`x_l \ge 0`, along the last axis. Any other axes are a batch.
        weights: The weights :math:`w_l`, of either sign, one for each node.
    """

    _domain = nonnegative("nodes") + finite("weights")

    def __init__(self, nodes: Value, weights: Value) -> None:
        count = vector_length("SumOfExponentials", {"nodes": nodes}, MAX_NODES)
        weight_count = vector_length("SumOfExponentials", {"weights": weights}, MAX_NODES)
        if count != weight_count:
            raise ValueError(
                f"SumOfExponentials: there are {count} nodes and {weight_count} weights. "
                "Give one weight for each node."
            )
        super().__init__({"nodes": (count,), "weights": (count,)}, nodes=nodes, weights=weights)
        self._degree = count

    def _count(self, n: int) -> int:
        return self._degree

    @staticmethod
    def _at(*, t: Tensor, nodes: Tensor, weights: Tensor) -> Tensor:
        return (weights * (-nodes * t.unsqueeze(-1)).exp()).sum(-1)

    @staticmethod
    def _exponentials(
        count: int, t: Tensor, step: Tensor, *, nodes: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return nodes, weights

    @staticmethod
    def _first_cell(step: Tensor, *, nodes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        z = nodes * step.unsqueeze(-1)
        pairs = weights.unsqueeze(-1) * weights.unsqueeze(-2) * mean_decay(z.unsqueeze(-1) + z.unsqueeze(-2))
        return step * (weights * mean_decay(z)).sum(-1), step * pairs.sum((-1, -2))


class ExponentialKernel(Kernel):
    r"""The kernel :math:`c\,e^{-\beta t}`, whose equations are ordinary diffusions.

    Args:
        beta: The rate of decay, above 0.
        c: The value at time 0.
    """

    _domain = positive("beta") + finite("c")

    def __init__(self, beta: Value, c: Value | None = 1.0) -> None:
        super().__init__(beta=beta, c=default(c, 1.0))

    def _count(self, n: int) -> int:
        return 1

    @staticmethod
    def _at(*, t: Tensor, beta: Tensor, c: Tensor) -> Tensor:
        return c * (-beta * t).exp()

    @staticmethod
    def _exponentials(
        count: int, t: Tensor, step: Tensor, *, beta: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor]:
        return beta.unsqueeze(-1), c.unsqueeze(-1)

    @staticmethod
    def _first_cell(step: Tensor, *, beta: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        return c * step * mean_decay(beta * step), c * c * step * mean_decay(2 * beta * step)


# A process records its kernel by these names, which stored processes hold.
KERNELS: dict[str, type[Kernel]] = {
    "rl": RlKernel,
    "gamma": GammaKernel,
    "sum": SumOfExponentials,
    "exponential": ExponentialKernel,
}


def kernel_parts(owner: str, kernel: Any, n: int) -> Composite:
    """The kind of ``kernel``, its parameters, and its ``degree`` on ``n`` points."""
    for name, kind in KERNELS.items():
        if type(kernel) is kind:
            return Composite(name, kernel._parameters, {"degree": kernel._count(n)})
    raise TypeError(
        f"{owner}: kernel must be an RlKernel, GammaKernel, ExponentialKernel or SumOfExponentials, got "
        f"{kernel!r}."
    )


def kernel_domain(kernel: str) -> tuple[Condition, ...]:
    """One condition for each parameter of this kind of kernel."""
    return KERNELS[kernel]._domain


def lift_tables(kernel: str, count: int, n: int, *, t: Tensor, **parameters: Tensor) -> Tables:
    """The terms of a step of the lift, as ``Lift`` names them."""
    step = t / max(n - 1, 1)
    nodes, weights = KERNELS[kernel]._exponentials(count, t, step, **parameters)
    integral, of_square = KERNELS[kernel]._first_cell(step, **parameters)
    z = nodes * step.unsqueeze(-1)
    residual = program_sqrt((of_square - integral * integral / step).clamp(min=0))
    return {
        "decays": (-z).expm1(),
        "gains": weights * (-z).exp() * mean_decay(z),
        "first_cell": torch.stack(torch.broadcast_tensors(integral, integral / step, residual), -1),
    }
