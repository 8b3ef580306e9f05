"""The laws of jumps that torch lacks. They draw with the formulas that the kernel uses."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.modelling._assignment import fixed_error
from torch_tensor0.modelling._draft import Composite
from torch_tensor0.modelling._parameters import (
    Value,
    as_parameter,
    check_parameters,
    default,
    device_of,
    dtype_of,
    tensors_in,
)
from torch_tensor0.modelling.sources._kernel_laws import LawSpec, law_conditions, law_of


@dataclass(frozen=True)
class _OneDraw:
    spec: LawSpec

    def __call__(self, family: Family, **inputs: Expr) -> Expr:
        return law_of(self.spec, inputs).draw(family)


class OwnDistribution(Distribution):
    """A law that torch lacks, whose parameters are attributes that read as tensors.

    A process takes the parameters as they were given, unrounded.
    """

    has_rsample = True

    def __init__(self, kind: str, **given: Value) -> None:
        self._spec = (kind, *given)
        super().__init__(self._take(given), validate_args=False)

    def _take(self, given: dict[str, Value]) -> torch.Size:
        """Check and keep all the parameters, and give their batch shape."""
        owner = type(self).__name__
        values = {name: as_parameter(owner, name, value) for name, value in given.items()}
        shape = check_parameters(owner, values, {}, law_conditions(self._spec))
        tensors = tensors_in(list(given.values()))
        self._given = given
        self._device = device_of(tensors)
        self._dtype = dtype_of(tensors)
        return shape

    def __getattr__(self, name: str) -> Any:
        """Convert a parameter when it is read, since an optimiser would not move a copy."""
        if name.startswith("_") or name not in self._given:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        value = as_parameter(type(self).__name__, name, self._given[name])
        return torch.as_tensor(value, dtype=self._dtype, device=self._device)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name in self._given:
            self._batch_shape = self._take(self._given | {name: value})
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 1 held a converted copy of each parameter too, which would hide the parameter itself.
        vars(self).update({name: value for name, value in state.items() if name not in state["_given"]})

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._given.items())
        return f"{type(self).__name__}({shown})"

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        """The parameters by name, for torch. Their domains are checked whenever they are set."""
        return {name: constraints.real for name in self._given}

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draws of shape ``(*sample_shape, *batch_shape)``, with a key from torch's generator."""
        values = {name: getattr(self, name).expand(self.batch_shape).reshape(-1) for name in self._given}
        shape = (*sample_shape, *self.batch_shape)
        # A key for each member, as members of a batch would otherwise share their noise.
        keys = torch.randint(2**62, (self.batch_shape.numel(), 2), device=self._device)
        draw = Draw(keys, math.prod(sample_shape), 0, self._dtype, 1 << 30)
        return draw.independent(_OneDraw(self._spec), values, 1, 0).squeeze(-1).mT.reshape(shape)


class DoubleExponential(OwnDistribution):
    """The law of Kou's (2002) jumps: exponential upwards, or exponential downwards.

    Args:
        p: The probability that a jump is upwards.
        eta1: The rate of upward jumps, whose mean size is ``1 / eta1``.
        eta2: The rate of downward jumps, whose mean size is ``1 / eta2``.

    Example:
        >>> from torch_tensor0.processes import DoubleExponential
        >>> law = DoubleExponential(p=0.5, eta1=2.0, eta2=4.0)
        >>> law.mean, law.sample((100,)).shape
        (tensor(0.1250), torch.Size([100]))
    """

    p: Tensor
    eta1: Tensor
    eta2: Tensor

    def __init__(self, p: Value, eta1: Value, eta2: Value) -> None:
        super().__init__("double_exponential", p=p, eta1=eta1, eta2=eta2)

    @property
    def mean(self) -> Tensor:
        """The mean, ``p / eta1 - (1 - p) / eta2``."""
        return self.p / self.eta1 - (1 - self.p) / self.eta2

    @property
    def variance(self) -> Tensor:
        """The variance of one jump."""
        return 2 * self.p / self.eta1**2 + 2 * (1 - self.p) / self.eta2**2 - self.mean**2

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density at ``value``. 0 counts as upwards."""
        rate = self.eta1.where(value >= 0, self.eta2)
        return (self.p.where(value >= 0, 1 - self.p) * rate).log() - rate * value.abs()


class Rademacher(OwnDistribution):
    """The law of a jump of plus or minus ``size``, with equal chances."""

    size: Tensor

    def __init__(self, size: Value | None = 1.0) -> None:
        super().__init__("rademacher", size=default(size, 1.0))

    @property
    def mean(self) -> Tensor:
        """The mean, which is 0."""
        return torch.zeros_like(self.size)

    @property
    def variance(self) -> Tensor:
        """The variance, ``size ** 2``."""
        return self.size**2


class Stable(OwnDistribution):
    r"""The law of ``scale`` times a standard stable variate.

    That variate has the characteristic function :math:`\exp(-|u|^\alpha (1 - i \beta \tan(\pi \alpha / 2)\,
    \mathrm{sign}\,u))`, with :math:`-(2 / \pi) \ln |u|` for the tangent at :math:`\alpha = 1`.

    Args:
        alpha: The index, above 0 and at most 2. At 2 the standard variate is normal with variance 2.
        beta: The skewness, from -1 to 1.
        scale: A factor above 0.
    """

    def __init__(self, alpha: Value, beta: Value | None = 0.0, scale: Value | None = 1.0) -> None:
        if beta is None or (isinstance(beta, int | float) and beta == 0):
            super().__init__("symmetric_stable", alpha=alpha, scale=default(scale, 1.0))
        else:
            super().__init__("stable", alpha=alpha, scale=default(scale, 1.0), beta=beta)

    def __getattr__(self, name: str) -> Any:
        if name == "beta" and name not in self._given:
            return torch.zeros((), dtype=self._dtype, device=self._device)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "beta" and name not in self._given:
            raise fixed_error("Stable", name, value)
        super().__setattr__(name, value)


class TemperedStable(OwnDistribution):
    r"""The positive law with Levy density :math:`c\,e^{-\mu x} x^{-1-\alpha}`.

    It is drawn exactly, by rejection, so it has no derivatives in its parameters.

    Args:
        alpha: The index, above 0 and below 1.
        c: The intensity of the jumps, above 0.
        mu: The rate at which large jumps are tempered, above 0.
    """

    has_rsample = False
    alpha: Tensor
    c: Tensor
    mu: Tensor

    def __init__(self, alpha: Value, c: Value, mu: Value) -> None:
        super().__init__("tempered_stable", alpha=alpha, c=c, mu=mu)

    @property
    def mean(self) -> Tensor:
        """The mean, ``c * Gamma(1 - alpha) * mu ** (alpha - 1)``."""
        return self.c * (1 - self.alpha).lgamma().exp() * self.mu ** (self.alpha - 1)

    @property
    def variance(self) -> Tensor:
        """The variance, ``mean * (1 - alpha) / mu``."""
        return self.mean * (1 - self.alpha) / self.mu


def parts_of(law: OwnDistribution) -> Composite:
    """The kind of ``law`` in a kernel, and its parameters as they were given."""
    return Composite(law._spec[0], dict(law._given))


def with_tensors(law: OwnDistribution, function: Callable[[str, Tensor], Tensor]) -> OwnDistribution:
    """A copy of ``law`` with ``function`` of each parameter's name and tensor in its place."""
    twin = copy.copy(law)
    tensors = {name: function(name, getattr(law, name)) for name in law._given}
    like, *_ = tensors.values()
    twin._given = dict(tensors)
    twin._device = like.device
    twin._dtype = like.dtype
    return twin
