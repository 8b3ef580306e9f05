"""Which fractional noises an equation multiplies by a function of its state, and what that asks of them.

An Euler step leaves out a term of the size of the squared increment. Over n steps those add up to about
n^(1 - 2H), so below H = 1/2 the paths collapse as the grid is refined, and just above it they converge
slowly. At 1/2 the sum is Ito's correction, and the schemes of higher order would solve another equation.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.tracing._dependence import dependence_of
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._formula import UNSUITED, Formula
from torch_tensor0.engine.tracing._in_paths import call_in_torch
from torch_tensor0.modelling._parameters import as_parameter, tensors_in
from torch_tensor0.modelling.dynamics._matrices import lower_root
from torch_tensor0.modelling.dynamics._sde_steps import EULER_LIKE
from torch_tensor0.ops._modes import is_real_tensor

# No round numbers, at which a factor such as 1 - k would hide the state.
_TRIAL_FRACTIONS, _TRIAL_PARAMETER = (0.013, 0.43, 0.97), 0.73
_TRIAL_STATES = 256
# A matrix product may round equal columns differently.
_ROUNDING = 1e-5


def multiplied_noises(diffusion: Formula, function: Any, horizon: Tensor) -> tuple[bool, ...]:
    """For each noise, whether its column of the diffusion depends on the state.

    A function without a formula is tried at times up to ``horizon``, with the device and dtype of that.
    """
    count = diffusion.columns or diffusion.size or 1
    try:
        if diffusion.instructions:
            entries = dependence_of(diffusion).on_the_state.tolist()
        else:
            entries = _tried(diffusion, function, horizon)
    except UNSUITED:  # It takes some states and not others.
        return (True,) * count
    return tuple(any(entries[column::count]) for column in range(count))


def _tried(formula: Formula, function: Any, horizon: Tensor) -> list[bool]:
    """Whether each entry differs between states of both signs and many sizes."""
    sizes = torch.logspace(-3, 3, _TRIAL_STATES // 2, dtype=horizon.dtype, device=horizon.device)
    both = torch.cat([sizes, -sizes])
    states = torch.stack([both.roll(7 * component) for component in range(formula.state_entries)])
    params = [horizon.new_full((math.prod(shape), 1), _TRIAL_PARAMETER) for shape in formula.parameter_shapes]
    spreads = []
    with torch.no_grad():
        for fraction in _TRIAL_FRACTIONS:
            operands = [(horizon * fraction).reshape(1, 1), states, *params]
            values = call_in_torch(formula, function, "", operands).expand(formula.entries, -1)
            first = values[:, :1]
            is_same = ((values - first).abs() <= _ROUNDING * first.abs()) | (values.isnan() & first.isnan())
            spreads.append(~is_same.all(1))
    varies = torch.stack(spreads).any(0)
    if is_real_tensor(varies):
        return varies.tolist()
    # Under vmap, an entry counts if it varies for any member.
    return [bool(torch.func.debug_unwrap(x).any()) for x in varies]


def is_brownian_where_multiplied(hurst: Any, multiplied: tuple[bool, ...]) -> bool:
    """Whether a multiplied noise is given the number 1/2. A tensor does not count, since it may move."""
    if tensors_in(hurst) or callable(hurst):
        return False
    exponents = np.asarray(as_parameter("Sde", "hurst", hurst))
    if len(multiplied) > 1 and exponents.shape[-1:] == (len(multiplied),):
        exponents = exponents[..., list(multiplied)]
    return bool((exponents == 0.5).any())


def convergence_conditions(
    scheme: str, is_correlated: bool, multiplied: tuple[bool, ...]
) -> tuple[Condition, ...]:
    if not any(multiplied):
        return ()

    def is_smooth(hurst: Any) -> Any:
        return hurst >= 0.5 if scheme in EULER_LIKE else hurst > 0.5

    def holds(hurst: Tensor, correlation: Tensor | None = None) -> Tensor:
        if correlation is None:
            reached = [torch.full_like(hurst[..., 0], flag, dtype=torch.bool) for flag in multiplied]
            return (is_smooth(hurst) | ~torch.stack(reached, -1)).all(-1)
        rows = lower_root(correlation).unbind(-2)
        mixed_in = torch.stack([row != 0 for row, flag in zip(rows, multiplied, strict=True) if flag]).any(0)
        return (is_smooth(hurst) | ~mixed_in).all(-1)

    requirement = (
        "must give each noise that is multiplied by a function of the state an exponent above 1/2, or 1/2 "
        "under scheme='euler' (change variables to make rougher noise additive, as Fgbm and Fcir do)"
    )
    if len(multiplied) == 1:
        return (Condition(("hurst",), requirement, is_smooth),)
    names = ("hurst", "correlation") if is_correlated else ("hurst",)
    return (Condition(names, requirement, holds, is_whole=True),)
