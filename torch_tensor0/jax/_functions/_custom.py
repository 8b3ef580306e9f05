"""A function with a ``custom_jvp`` or a ``custom_vjp``, as one that torch differentiates by the same rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.jax._functions._graph import Graph, evaluate
from torch_tensor0.ops._modes import forward_mode_on
from torch_tensor0.tensor._backends._torch_autocast import saved_primals


@dataclass(frozen=True)
class Custom:
    """A function with a derivative of its own. Both graphs take all its operands first."""

    value: Graph
    tangent: Graph | None  # It goes on to take a change of each operand in ``moving``.
    moving: tuple[int, ...]
    refusal: str  # Why it has no tangent.
    mapped_axes: int = 0  # The leading axes that ``vmap`` has given every operand.

    def __call__(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return _WithRule.apply(self, *operands)

    def values(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return self._mapped(self.value, operands)

    def changes(self, operands: Sequence[Tensor], directions: Sequence[Tensor]) -> list[Tensor]:
        if self.tangent is None:
            raise NotImplementedError(self.refusal)
        return self._mapped(self.tangent, [*operands, *directions])

    def _mapped(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        function: Any = partial(evaluate, graph)
        for _ in range(self.mapped_axes):
            function = torch.vmap(function)
        return function(list(inputs))


class _WithRule(torch.autograd.Function):
    @staticmethod
    def forward(function: Custom, *operands: Tensor) -> tuple[Tensor, ...]:
        # The result may be an operand itself, which torch would take for a view of it.
        return tuple(result.clone() for result in function.values(operands))

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Custom, *operands: Tensor) -> tuple[Any, int]:
        mapped = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(operands, in_dims[1:], strict=True)
        ]
        return _WithRule.apply(replace(function, mapped_axes=function.mapped_axes + 1), *mapped), 0

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def jvp(ctx: Any, _: None, *directions: Tensor) -> tuple[Tensor, ...]:
        with forward_mode_on():
            moves = [directions[place] for place in ctx.function.moving]
            return tuple(change.clone() for change in ctx.function.changes(saved_primals(ctx), moves))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        function, operands = ctx.function, ctx.saved_tensors
        zeros = [torch.zeros_like(operands[place]) for place in function.moving]
        pull_back = torch.func.vjp(lambda *directions: function.changes(operands, directions), *zeros)[1]
        gradients = dict(zip(function.moving, pull_back(list(cotangents)), strict=True))
        return None, *[gradients.get(place) for place in range(len(operands))]
