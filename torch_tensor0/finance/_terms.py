"""The terms of options as tensors, and checks that say which entry is wrong."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.modelling._parameters import as_parameter, tensors_in
from torch_tensor0.ops._modes import can_read


def is_call(owner: str, kind: str) -> bool:
    if not isinstance(kind, str) or kind not in ("call", "put"):
        raise ValueError(f"{owner}: kind must be 'call' or 'put', got {kind!r}.")
    return kind == "call"


def intrinsic_value(forward: Tensor, strike: Tensor, call: bool) -> Tensor:
    """The payoff at the forward. At the money its slopes are those of a call that is in the money."""
    is_in_the_money = forward >= strike if call else forward < strike
    return torch.where(is_in_the_money, forward - strike if call else strike - forward, 0.0)


def as_float64(owner: str, name: str, value: Any, device: torch.device) -> Tensor:
    """A number, a list, a NumPy or pandas array or a tensor, as a float64 tensor on ``device``."""
    if isinstance(value, Tensor) and value.device != device and (value.dim() or value.device.type != "cpu"):
        raise ValueError(f"{owner}: {name} is on {value.device}. Move it to {device}.")
    converted = as_parameter(owner, name, value)
    if isinstance(converted, Tensor):
        return converted.to(device, torch.float64)
    return torch.full((), converted, dtype=torch.float64, device=device)


def broadcast_terms(owner: str, **terms: Any) -> tuple[Sequence[Tensor], torch.dtype]:
    """The terms in float64, in one shape and on one device, and the dtype of a result."""
    tensors = tensors_in(list(terms.values()))
    devices = [tensor.device for tensor in tensors if tensor.device.type != "cpu"]
    device = devices[0] if devices else torch.device("cpu")
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    converted = {name: as_float64(owner, name, value, device) for name, value in terms.items()}
    return broadcast(owner, converted), reduce(torch.promote_types, dtypes) if dtypes else torch.float64


def broadcast(owner: str, terms: dict[str, Tensor]) -> Sequence[Tensor]:
    try:
        together: Sequence[Tensor] = torch.broadcast_tensors(*terms.values())
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(value.shape)}" for name, value in terms.items())
        raise ValueError(
            f"{owner}: these shapes do not broadcast: {shapes}. For a table, give one a last axis of 1."
        ) from None
    return together


def require(owner: str, holds: Tensor, rule: str, **shown: Tensor) -> Tensor:
    """Raise for the first entry where ``holds`` is false. If it cannot be read, return it as a mask."""
    if not can_read(holds) or holds.all():
        return holds
    failures = (~holds).nonzero()
    index = tuple(failures[0].tolist())
    values = ", ".join(f"{name} = {value.expand_as(holds)[index].item()!r}" for name, value in shown.items())
    place = f" at entry {list(index)} ({len(failures)} of {holds.numel()} fail)" if index else ""
    raise ValueError(f"{owner}: {rule}, but {values}{place}.")


def require_finite(owner: str, **terms: Tensor) -> Tensor:
    masks = [require(owner, x.isfinite(), f"{name} must be finite", **{name: x}) for name, x in terms.items()]
    return reduce(torch.logical_and, masks)


def require_not_negative(owner: str, **terms: Tensor) -> Tensor:
    masks = [
        require(owner, (x >= 0) & (x < torch.inf), f"{name} must be finite and at least 0", **{name: x})
        for name, x in terms.items()
    ]
    return reduce(torch.logical_and, masks)


def nan_unless(is_valid: Tensor, result: Tensor) -> Tensor:
    """``result``, with NaN for the value and the derivatives of each entry that is not valid."""
    return result * torch.where(is_valid, 1.0, torch.nan)
