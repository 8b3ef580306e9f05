"""A Volterra equation with the user's own coefficients."""

from typing import Any, Unpack

import torch
from torch import Tensor

from torch_tensor0.engine._coefficient import Coefficient, Formula, evaluate, expression_of, formula_of
from torch_tensor0.engine._domain import finite, positive
from torch_tensor0.engine._draw import Draw
from torch_tensor0.engine._expr import Expr
from torch_tensor0.engine._family import Family, Outputs
from torch_tensor0.engine._tables import Tables
from torch_tensor0.processes._kernels import Kernel
from torch_tensor0.processes._lift import Lift, Lifted, kernel_parts
from torch_tensor0.processes._parameters import Value, default
from torch_tensor0.processes._pipeline import Pipeline
from torch_tensor0.processes._process import Common


class VolterraSde(Lifted, Pipeline):
    r"""A stochastic Volterra equation on ``n`` points over ``[0, t]``, by the Markov lift.

    .. math:: X_t = x_0 + \int_0^t K(t - s) \left(f(s, X_s)\,ds + g(s, X_s)\,dW_s\right)

    ``drift`` and ``diffusion`` are numbers, :class:`Expr` values or functions of ``(t, x)``, taken at the
    start of each step. Under a rough kernel the strong order is near H.

    A function is traced once, so the numbers that it captures are fixed from then on. One that cannot be
    traced, such as a network or one that captures a tensor, is stepped in PyTorch on the same noise, and
    :meth:`device_fallback` says why. It then gets all paths as ``x``, and a ``t`` that broadcasts to them.
    """

    _domain = finite("x0") + positive("t")

    def __init__(
        self,
        kernel: Kernel,
        drift: Coefficient,
        diffusion: Coefficient,
        n: int,
        x0: Value | None = 0.0,
        t: Value | None = 1.0,
        **common: Unpack[Common],
    ) -> None:
        parameters, options = kernel_parts("VolterraSde", kernel, n)
        given = {"drift": drift, "diffusion": diffusion}
        formulas = {name: formula_of("VolterraSde", name, value) for name, value in given.items()}
        options |= {name: () if isinstance(formula, str) else formula for name, formula in formulas.items()}
        super().__init__(n, parameters | {"x0": default(x0, 0.0), "t": default(t, 1.0)}, options, **common)
        self._reason = (
            " ".join([formula for formula in formulas.values() if isinstance(formula, str)]) or None
        )
        for name, formula in formulas.items():
            if isinstance(formula, str):
                setattr(self, name, given[name])  # A module becomes a child, with its parameters.

    def device_fallback(self) -> str | None:
        return self._reason

    def _scratch_values(self, columns: list[int] | None) -> int:
        return 0 if self._reason is None else 3 * self.n + 2 * self._options["degree"]

    def _sample(self, inputs: Tables, draw: Draw, columns: list[int] | None) -> list[Tensor]:
        if self._reason is None:
            return super()._sample(inputs, draw, columns)
        terms = {name: inputs[name].unsqueeze(-1).unbind(-2) for name in ("decays", "gains", "first_cell")}
        lift = Lift.of(self._options["kernel"], terms)
        h = (inputs["t"].unsqueeze(-1) if inputs["t"].dim() else inputs["t"]) / max(self.n - 1, 1)
        x0 = (inputs["x0"] * self._guard(inputs)).to(self.dtype).unsqueeze(-1)
        brownian, hidden = (draw.normals(self.n - 1, site).unbind(-1) for site in (0, 1))
        path, memories = [x0.expand(*x0.shape[:-1], draw.m)], [torch.zeros_like(x0)] * len(lift.decays)
        for index in range(self.n - 1):
            time = (h * index).to(self.dtype)
            f, g = (self._coefficient(name, time, path[-1]) for name in ("drift", "diffusion"))
            change = f * h.to(self.dtype) + g * (h.sqrt().to(self.dtype) * brownian[index])
            value, memories = lift.step(memories, change, g * hidden[index])
            path.append(x0 + value)
        return self._select([torch.stack(path, -1)], columns)

    def _coefficient(self, name: str, t: Tensor, x: Tensor) -> Tensor:
        if self._options[name]:
            return evaluate(self._options[name], t, x)
        value = torch.as_tensor(getattr(self, name)(t, x), dtype=x.dtype, device=x.device)
        if value.dim() > x.dim() or any(
            size not in (1, own) for size, own in zip(value.shape[::-1], x.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"VolterraSde: {name} gave shape {tuple(value.shape)} for x of shape {tuple(x.shape)}. "
                "Return one value for each entry of x."
            )
        return value

    @staticmethod
    def _declare(
        family: Family,
        kernel: str,
        degree: int,
        drift: Formula,
        diffusion: Formula,
        *,
        x0: Expr,
        t: Expr,
        **inputs: Any,
    ) -> Outputs:
        h, x = family.step_size(t), family.state(x0)
        f, g = (expression_of(formula)(family.index * h, x) for formula in (drift, diffusion))
        family.advance(x, x0 + Lift.of(kernel, inputs).gaussian(family, h, f, g))
        return {"x": x}
