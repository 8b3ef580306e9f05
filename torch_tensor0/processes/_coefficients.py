"""Processes that take a user's functions of time and state."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine._stepper import step_in_torch
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._coefficient import Coefficient, formula_of
from torch_tensor0.modelling._compiled import Programs, Variant, traced
from torch_tensor0.modelling._parameters import refuse_missing
from torch_tensor0.processes._pipeline import Pipeline


class Coefficients:
    """``options`` holds the formula of each function, or just its name if it cannot be traced."""

    def __init__(self, owner: str, **given: Coefficient) -> None:
        formulas = {name: formula_of(owner, name, value) for name, value in given.items()}
        reasons = {name: formula for name, formula in formulas.items() if isinstance(formula, str)}
        self.options: dict[str, Any] = formulas | {name: name for name in reasons}
        self.untraced = {name: given[name] for name in reasons}
        self.reason = " ".join(reasons.values()) or None


class WithCoefficients(Pipeline):
    """If one of them cannot be traced, the same declaration is stepped in PyTorch on the same noise."""

    _reason: str | None = None
    _untraced: tuple[str, ...] = ()

    def device_fallback(self) -> str | None:
        return self._reason

    def _adopt(self, given: Coefficients) -> None:
        self._reason, self._untraced = given.reason, tuple(given.untraced)
        for name, function in given.untraced.items():
            setattr(self, name, function)  # A module becomes a child, with its parameters.

    def _stepped(self) -> Program:
        return self._traced(self._variant).main

    def _traced(self, variant: Variant) -> Programs:
        model: Any = type(self)
        return traced(model, self._widths, tuple(self._options.values()), variant)

    def _scratch_values(self, columns: list[int] | None) -> int:
        if not self._untraced:
            return 0
        return (2 + 2 * len(self._stepped().stores())) * self.n + 4 * len(self._stepped().initial)

    def _path_values(self, columns: list[int] | None) -> int:
        if not self._untraced:
            return super()._path_values(columns)
        return len(self._stepped().stores()) * (self.n if columns is None else len(columns))

    def _execute(
        self, variant: Variant, is_first: bool, inputs: Tables, draw: Draw, n: int, columns: list[int] | None
    ) -> list[Tensor]:
        if not self._untraced:
            return super()._execute(variant, is_first, inputs, draw, n, columns)
        programs = self._traced(variant)
        program = programs.first_point if is_first and programs.first_point else programs.main
        ordered = [inputs[port.name] for port in program.inputs]
        return self._select(step_in_torch(program, ordered, draw, n, self._call), columns)

    def _call(self, name: str, *operands: Tensor) -> Any:
        t, x = operands
        result = getattr(self, name)(t, x)
        refuse_missing(type(self).__name__, f"the value of {name}", result)
        value = torch.as_tensor(result, dtype=x.dtype, device=x.device)
        if value.dim() > x.dim() or any(
            size not in (1, own) for size, own in zip(value.shape[::-1], x.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"{type(self).__name__}: {name} gave shape {tuple(value.shape)} for x of shape "
                f"{tuple(x.shape)}. Return one value for each entry of x."
            )
        return value
