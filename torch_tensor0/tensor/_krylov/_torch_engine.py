"""The Krylov solvers' engine for ``torch.Tensor``: loops in Python, and a basis that is updated in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.ops._modes import (
    is_differentiated,
    is_readable,
    outside_transforms,
    transforms_active,
    unwrapped,
)
from torch_tensor0.ops._watching import is_making_fx_graph
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._krylov import _torch_derivatives
from torch_tensor0.tensor._krylov._engine import Arrays, Engine, Inverter, Operator, Problem, State


class _Basis(NamedTuple):
    rows: Tensor
    table: Tensor  # The coefficients of the first run of Gram-Schmidt, and then those of the second.
    least_norm: float  # Below it, a norm has lost its squares to underflow.


def _read(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 0:
        return value.item()
    if transforms_active():
        with outside_transforms():
            return unwrapped(value).numpy(force=True)
    return unwrapped(value).numpy(force=True)


def _remove(rows: Tensor, vector: Tensor, overlaps: Tensor, remainder: Tensor) -> None:
    """One run of classical Gram-Schmidt. Autocast leaves products with ``out`` alone."""
    if vector.is_complex():  # Torch would copy all the rows to conjugate them.
        torch.mv(rows, vector.conj().resolve_conj(), out=overlaps).conj_physical_()
    else:
        torch.mv(rows, vector, out=overlaps)
    torch.addmv(vector, rows.t(), overlaps, alpha=-1, out=remainder)


class _TorchEngine(Engine):
    backend = TORCH

    def require_readable(self, caller: str, array: Tensor) -> None:
        if not is_readable(unwrapped(array)) or is_making_fx_graph():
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

    def new_basis(self, steps: int, start: Tensor) -> _Basis:
        rows = start.new_empty((steps + 1, start.shape[0]))
        rows[0] = start
        return _Basis(rows, start.new_zeros((2, steps, steps + 1)), torch.finfo(start.dtype).tiny ** 0.5)

    def vector(self, basis: _Basis, index: int) -> Tensor:
        return torch.select_copy(basis.rows, 0, index)  # The user's function may keep it, or write to it.

    def appended(self, basis: _Basis, last: int, vector: Tensor, is_local: bool) -> _Basis:
        rows, table, least_norm = basis
        count = last + 1
        known, new = rows[:count], rows[count]
        if is_local:
            _remove(rows[last - 1 : count], vector, table[0, last, last - 1 : count], new)
        else:
            _remove(known, vector, table[0, last, :count], new)
        _remove(known, new, table[1, last, :count], new)
        norm = TORCH.unscaled_norm(new, 2)
        table[0, last, count] = norm
        new.div_(norm.clamp_min_(least_norm))
        return basis

    def table(self, basis: _Basis) -> Tensor:
        return basis.table.sum(0)

    def combined(self, weights: np.ndarray, basis: _Basis) -> Tensor:
        rows = basis.rows[: weights.shape[-1]]
        factors = self.from_host(weights, rows.dtype, rows)
        if weights.ndim == 1:
            return torch.mv(rows.t(), factors, out=rows.new_empty(rows.shape[1]))
        return torch.mm(factors, rows, out=rows.new_empty((len(weights), rows.shape[1])))

    def restarted(self, weights: np.ndarray, basis: _Basis) -> _Basis:
        basis.rows[: len(weights)] = self.combined(weights, basis)
        basis.table.zero_()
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
