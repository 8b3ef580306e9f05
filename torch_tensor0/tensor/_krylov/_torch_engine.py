"""The Krylov solvers' engine for ``torch.Tensor``: loops in Python, and a basis that is updated in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.ops._modes import (
    can_read,
    is_differentiated,
    outside_transforms,
    transforms_active,
    unwrapped,
)
from torch_tensor0.ops._watching import is_making_fx_graph
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._krylov import _torch_derivatives
from torch_tensor0.tensor._krylov._engine import Arrays, Basis, Engine, Inverter, Operator, Problem, State
from torch_tensor0.tensor._krylov._torch_basis import new_basis


def _read(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 0:
        return value.item()
    if transforms_active():
        with outside_transforms():
            return unwrapped(value).numpy(force=True)
    return unwrapped(value).numpy(force=True)


class _TorchEngine(Engine):
    backend = TORCH

    def require_readable(self, caller: str, array: Tensor) -> None:
        if not can_read(array) or is_making_fx_graph():
            raise NotImplementedError(
                f"{caller} reads values to decide its steps, so in torch it cannot run under vmap, in an "
                "exported, traced or CUDA graph, or on the meta device. Call it outside them."
            )

    def on_host(self, function: Callable[..., State], like: State, *arguments: Any) -> State:
        return function(*map(_read, arguments))

    def from_host(self, values: np.ndarray, dtype: torch.dtype, like: Tensor) -> Tensor:
        return torch.from_numpy(values.copy()).to(like.device, dtype)

    def scalar(self, array: Tensor) -> Any:
        return array.item() if array.is_cpu else array

    def random(self, seed: int, like: Tensor) -> Tensor:
        generator = np.random.default_rng(seed)  # Under the vmap of a Jacobian, torch refuses to draw.
        return self.from_host(generator.standard_normal(len(like)), like.dtype, like)

    def new_basis(self, steps: int, start: Tensor) -> Basis:
        return new_basis(steps, start)

    def vector(self, basis: Basis, index: int) -> Tensor:
        return basis.vector(index)

    def appended(self, basis: Basis, last: int, vector: Tensor, is_local: bool) -> Basis:
        basis.append(last, vector, is_local)
        return basis

    def table(self, basis: Basis) -> Any:
        return basis.table()

    def combined(self, weights: np.ndarray, basis: Basis) -> Tensor:
        return basis.combined(weights)

    def restarted(self, weights: np.ndarray, basis: Basis) -> Basis:
        basis.restart(weights)
        return basis

    def solved(self, problem: Problem, apply: Operator, inputs: Arrays, image: Tensor) -> tuple[Arrays, Any]:
        if is_differentiated((image, *inputs)):
            return _torch_derivatives.solved(self, problem, apply, inputs)
        return problem.solve(self, apply, inputs)

    def inverse(
        self, invert: Inverter, apply: Operator, change: Tensor, may_go_unused: bool = False
    ) -> Tensor:
        return _torch_derivatives.inverse(self, invert, apply, change, may_go_unused)


TORCH_ENGINE = _TorchEngine()
