"""The laws of ``torch.distributions`` that the kernels draw, built from unrounded numbers.

The process that takes one checks its parameters.
"""

from typing import Any

import torch

from torch_tensor0.modelling._parameters import as_parameter

_laws: Any = torch.distributions


def _tensors(owner: str, **given: Any) -> list[torch.Tensor]:
    values = [
        torch.as_tensor(as_parameter(owner, name, value), dtype=torch.float64)
        for name, value in given.items()
    ]
    place = next((value.device for value in values if not value.is_cpu), None)
    return [value.to(place, non_blocking=True) for value in values]


def Normal(loc: Any, scale: Any) -> Any:
    """The normal law with mean ``loc`` and standard deviation ``scale``, for a process's jumps."""
    return _laws.Normal(*_tensors("Normal", loc=loc, scale=scale), False)


def LogNormal(loc: Any, scale: Any) -> Any:
    """The law of ``exp(Y)``, for a normal Y with mean ``loc`` and standard deviation ``scale``."""
    return _laws.LogNormal(*_tensors("LogNormal", loc=loc, scale=scale), False)


def ShiftedLogNormal(loc: Any, scale: Any, shift: Any, factor: Any = 1.0) -> Any:
    """The law of ``shift + factor * exp(Y)``, for a normal Y with mean ``loc`` and deviation ``scale``."""
    values = _tensors("ShiftedLogNormal", loc=loc, scale=scale, shift=shift, factor=factor)
    return _laws.TransformedDistribution(LogNormal(*values[:2]), _laws.AffineTransform(*values[2:]), False)


def Exponential(rate: Any) -> Any:
    """The exponential law with mean ``1 / rate``."""
    return _laws.Exponential(*_tensors("Exponential", rate=rate), False)


def Gamma(concentration: Any, rate: Any) -> Any:
    """The gamma law with shape ``concentration`` and mean ``concentration / rate``."""
    return _laws.Gamma(*_tensors("Gamma", concentration=concentration, rate=rate), False)


def Chi2(df: Any) -> Any:
    """The chi-squared law with ``df`` degrees of freedom."""
    return _laws.Chi2(*_tensors("Chi2", df=df), False)


TORCH_LAWS = (Chi2, Exponential, Gamma, LogNormal, Normal, ShiftedLogNormal)
