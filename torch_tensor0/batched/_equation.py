"""Reads an SDE object of torchsde's protocol as a drift and a diffusion."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.modelling._parameters import choose

Function = Callable[[Tensor, Tensor], Tensor]
_METHOD_NAMES = {"drift": "f", "diffusion": "g", "prior_drift": "h", "drift_and_diffusion": "f_and_g"}
# A diagonal diffusion counts as at least this large where the difference of two drifts is divided by it.
_LEAST_DIFFUSION = 1e-7


class Equation(NamedTuple):
    """Two functions of a time and a batch of states. Each checks the shape of what it gives."""

    drift: Function
    diffusion: Function
    noise_type: str
    calculus: str


def equation_of(sde: Any, names: Mapping[str, str] | None, logqp: bool) -> Equation:
    """The equation of ``sde``. Under ``logqp`` a last component of its state sums the divergence."""
    noise_type = _declared(sde, "noise_type", ("diagonal", "scalar", "additive", "general"))
    calculus = _declared(sde, "sde_type", ("ito", "stratonovich"))
    if not isinstance(names or {}, Mapping) or not set(names or {}) <= set(_METHOD_NAMES):
        raise ValueError(
            f"sdeint: names must be a dict with keys among {list(_METHOD_NAMES)}, got {names!r}."
        )
    drift = _checked("drift", _method(sde, names or {}, "drift"), "diagonal")
    diffusion = _checked("diffusion", _method(sde, names or {}, "diffusion"), noise_type)
    equation = Equation(drift, diffusion, noise_type, calculus)
    if not logqp:
        return equation
    return _with_divergence(
        equation, _checked("prior drift", _method(sde, names or {}, "prior_drift"), "diagonal")
    )


def _declared(sde: Any, name: str, choices: tuple[str, ...]) -> str:
    if getattr(sde, name, None) is None:
        raise ValueError(
            f"sdeint: sde needs an attribute {name}, one of {choices}; {type(sde).__name__} has none."
        )
    return choose("sdeint", f"sde.{name}", getattr(sde, name), choices)


def _method(sde: Any, names: Mapping[str, str], role: str) -> Any:
    name = names.get(role, _METHOD_NAMES[role])
    pair = getattr(sde, names.get("drift_and_diffusion", "f_and_g"), None)
    may_be_paired = role != "prior_drift" and role not in names
    if may_be_paired and ("drift_and_diffusion" in names or not hasattr(sde, name)):
        name = names.get("drift_and_diffusion", name)
        if callable(pair):
            return lambda t, y: pair(t, y)[role == "diffusion"]
    if not callable(getattr(sde, name, None)):
        raise ValueError(
            f"sdeint: {type(sde).__name__} has no method {name}(t, y) for the {role.replace('_', ' ')}. "
            f"Define it, or name another with names={{{role!r}: ...}}."
        )
    return getattr(sde, name)


def _checked(role: str, function: Any, noise_type: str) -> Function:
    last = {"diagonal": "", "scalar": ", 1"}.get(noise_type, ", noises")

    def checked(t: Tensor, y: Tensor) -> Tensor:
        value = function(t, y)
        if not isinstance(value, Tensor):
            raise TypeError(f"sdeint: the {role} must give a tensor, got {value!r}.")
        has_rank = value.dim() == (3 if last else 2) and value.shape[:2] == y.shape
        if not has_rank or 0 in value.shape[2:] or (noise_type == "scalar" and value.shape[2] != 1):
            kind = f" for noise_type={noise_type!r}" if role == "diffusion" else ""
            raise ValueError(
                f"sdeint: the {role} must have the shape ({y.shape[0]}, {y.shape[1]}{last}){kind}, got "
                f"{tuple(value.shape)}."
            )
        if value.is_complex() or value.device != y.device:
            raise ValueError(
                f"sdeint: the {role} must be real and on {y.device}, as y0 is; "
                f"got {value.dtype} on {value.device}."
            )
        return value if value.dtype == y.dtype else value.to(y.dtype)

    return checked


def _with_divergence(equation: Equation, prior: Function) -> Equation:
    """``equation`` with a last component whose drift is |u|^2 / 2, where g u = f - h (Girsanov's theorem)."""

    def drift(t: Tensor, state: Tensor) -> Tensor:
        y = state[:, :-1].contiguous()
        f = equation.drift(t, y)
        u = _solved(equation.diffusion(t, y), f - prior(t, y))
        return torch.cat([f, (u * u).sum(1, keepdim=True) / 2], 1)

    def diffusion(t: Tensor, state: Tensor) -> Tensor:
        g = equation.diffusion(t, state[:, :-1].contiguous())
        return torch.cat([g, g.new_zeros(len(g), 1, *g.shape[2:])], 1)

    return equation._replace(drift=drift, diffusion=diffusion)


def _solved(g: Tensor, gap: Tensor) -> Tensor:
    """The least squares solution u of g u = ``gap``, up to the signs of its entries."""
    if g.dim() == 2:
        return gap / g.abs().clamp(min=_LEAST_DIFFUSION)
    if g.shape[2] > 1:
        return (torch.linalg.pinv(g) @ gap.unsqueeze(2)).squeeze(2)
    length = (g * g).sum(1)
    return (g * gap.unsqueeze(2)).sum(1) / torch.where(length > 0, length, 1.0)
