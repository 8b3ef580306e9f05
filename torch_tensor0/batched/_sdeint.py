"""The functions that take an SDE object of torchsde's protocol."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.batched._equation import equation_of
from torch_tensor0.batched._legs import Leg, schedule_of
from torch_tensor0.batched._solver import METHODS, Solver
from torch_tensor0.engine.operators._keys import key_from, random_key
from torch_tensor0.modelling._parameters import PRECISIONS, Value, choose, flag
from torch_tensor0.ops._device import resolve_device
from torch_tensor0.ops._dynamo import never_compiled

Motion = Callable[[Tensor, Tensor], Tensor]
# Keywords of torchsde that only steer adaptive steps, and so mean nothing here.
_IDLE = ("rtol", "atol", "dt_min")
# Keywords of torchsde that ask for what is not offered, unless they are false.
_REFUSED = {
    "adaptive": "Steps are fixed. Leave it out, and choose dt.",
    "options": "No method has options.",
    "extra": "No method has a state of its own.",
    "extra_solver_state": "No method has a state of its own.",
}


@never_compiled
def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Value,
    bm: Motion | None = None,
    method: str | None = None,
    dt: float | Tensor = 1e-3,
    *,
    logqp: bool = False,
    names: Mapping[str, str] | None = None,
    key: int | Tensor | None = None,
    **others: Any,
) -> Any:
    r"""Solve dY = f(t, Y) dt + g(t, Y) dW in fixed steps, for an SDE object as torchsde takes it.

    The steps run in one kernel if ``f`` and ``g`` can be traced, and else in PyTorch on the same noise;
    :func:`sdeint_fallback` tells which. Gradients reach ``y0`` and every tensor that the functions read.

    Args:
        sde: An object with the methods ``f(t, y)`` and ``g(t, y)``, or ``f_and_g(t, y)``, for a time without
            axes and states of shape ``(batch, d)``. Its ``sde_type`` is ``"ito"`` or ``"stratonovich"``. Its
            ``noise_type`` says what ``g`` gives: ``(batch, d)`` for ``"diagonal"``, ``(batch, d, 1)`` for
            ``"scalar"``, and ``(batch, d, k)`` for ``"general"``, or for ``"additive"`` if it ignores ``y``.
        y0: The states at ``ts[0]``, of shape ``(batch, d)``, in float32 or float64.
        ts: The times to return. They rise or fall throughout.
        bm: A Brownian motion of your own. ``bm(start, end)`` gives its increments, as ``(batch, k)``.
        method: ``"euler"``, ``"milstein"``, ``"heun"`` or ``"midpoint"``. Each solves either calculus. The
            default is ``"euler"`` for Ito's and ``"midpoint"`` for Stratonovich's.
        dt: The longest step. Each interval of ``ts`` is cut into equal steps, so nothing is interpolated.
        logqp: Also give each interval's integral of :math:`|u|^2 / 2`, where g u = f - h, for the prior drift
            ``sde.h(t, y)``. Its mean is the Kullback-Leibler divergence of the paths from the prior's.
        names: Other names for the methods, under the keys ``"drift"``, ``"diffusion"``, ``"prior_drift"`` and
            ``"drift_and_diffusion"``.
        key: An int or a key tensor that fixes the noise. By default torch's generator gives one.
        **others: torchsde's ``adaptive=True`` is refused. Its ``rtol``, ``atol`` and ``dt_min`` do nothing.

    Returns:
        The states, of shape ``(len(ts), batch, d)``. Under ``logqp``, a pair of those and the integrals, of
        shape ``(len(ts) - 1, batch)``.

    Example:
        >>> import torch
        >>> from torch_tensor0 import sdeint
        >>> class Reverting:
        ...     noise_type, sde_type = "diagonal", "ito"
        ...     def f(self, t, y): return -y
        ...     def g(self, t, y): return torch.full_like(y, 0.1)
        >>> ys = sdeint(Reverting(), torch.ones(1000, 2), [0.0, 0.5, 1.0], dt=0.01, key=1)
        >>> ys.shape, round(ys[-1].mean().item(), 2)  # exp(-1)
        (torch.Size([3, 1000, 2]), 0.37)
    """
    if bm is not None and (key is not None or not callable(bm)):
        raise ValueError(
            f"sdeint: bm must be a function of two times, and rules out key; got {bm!r} and key={key!r}."
        )
    solver = _solver(sde, y0, ts, method, dt, logqp, names, others)
    if bm is None:
        states = solver.states(random_key(y0.device) if key is None else key_from("key", key, y0.device))
    else:
        has_idle_noise = logqp and sde.noise_type == "diagonal"
        normals_of = partial(_normals, bm, y0, solver.route.noises, has_idle_noise)
        states = solver.states(key_from("key", 0, y0.device), normals_of)
    return (states[..., :-1].contiguous(), states[..., -1].diff(dim=0).abs()) if logqp else states


@never_compiled
def sdeint_fallback(
    sde: Any,
    y0: Tensor,
    ts: Value,
    bm: Motion | None = None,
    method: str | None = None,
    dt: float | Tensor = 1e-3,
    *,
    logqp: bool = False,
    names: Mapping[str, str] | None = None,
    key: int | Tensor | None = None,
    **others: Any,
) -> str | None:
    """Tell whether :func:`sdeint` would run in a kernel, and if not, why PyTorch would take the steps.

    It takes the arguments of :func:`sdeint`, and traces the functions of ``sde`` without solving anything.
    The noise, from ``bm`` or ``key``, does not affect the answer.

    Returns:
        None if a kernel would take the steps, and else the reason why not.

    Example:
        >>> import torch
        >>> from torch_tensor0 import sdeint_fallback
        >>> class Reverting:
        ...     noise_type, sde_type = "diagonal", "ito"
        ...     def f(self, t, y): return -y
        ...     def g(self, t, y): return torch.full_like(y, 0.1)
        >>> sdeint_fallback(Reverting(), torch.ones(10, 2), [0.0, 1.0], dt=0.1) is None
        True
    """
    return _solver(sde, y0, ts, method, dt, logqp, names, others).route.fallback


def _solver(
    sde: Any, y0: Any, ts: Any, method: Any, dt: Any, logqp: Any, names: Any, others: Mapping[str, Any]
) -> Solver:
    for name, value in others.items():
        if name not in (*_IDLE, *_REFUSED):
            raise TypeError(f"sdeint got an unexpected keyword argument {name!r}.")
        if name in _REFUSED and value:
            raise ValueError(f"sdeint: {name}={value!r} is not offered. {_REFUSED[name]}")
    if not isinstance(y0, Tensor) or y0.dim() != 2 or not y0.shape[1] or y0.dtype not in PRECISIONS:
        found = f"{y0.dtype} of shape {tuple(y0.shape)}" if isinstance(y0, Tensor) else repr(y0)
        raise ValueError(f"sdeint: y0 must be a float32 or float64 tensor of shape (batch, d), got {found}.")
    resolve_device(y0.device)
    equation = equation_of(sde, names, flag("sdeint", "logqp", logqp))
    if method is None:
        method = "euler" if equation.calculus == "ito" else "midpoint"
    start = torch.nn.functional.pad(y0, (0, 1)) if logqp else y0
    chosen = METHODS[choose("sdeint", "method", method, list(METHODS))]
    return Solver(equation, start, schedule_of(ts, dt), chosen)


def _normals(bm: Motion, y0: Tensor, noises: int, has_idle_noise: bool, leg: Leg) -> Tensor:
    """The increments of ``bm`` over the steps of ``leg``, scaled to unit variance, with the steps last.

    Under ``has_idle_noise`` the last component moves nothing, so ``bm`` may leave it out.
    """
    increments = torch.stack([bm(start, end) for start, end in pairwise(leg.grid)], -1).to(y0)
    shape = (len(y0), noises - has_idle_noise)
    if increments.shape[:-1] not in (shape, (len(y0), noises)):
        raise ValueError(
            f"sdeint: bm must give increments of shape {shape}, got {tuple(increments.shape[:-1])}."
        )
    normals = increments / leg.grid.diff().abs().sqrt().to(y0)
    return torch.nn.functional.pad(normals, (0, 0, 0, noises - normals.shape[1]))
