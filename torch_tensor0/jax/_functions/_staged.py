"""A user's function after staging: as part of a recipe, and as the function that a torch process calls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.jax._functions._graph import Graph, evaluate


@dataclass(frozen=True)
class Staged:
    """A user's function for arguments of certain shapes, without the values of the arrays it captured."""

    graph: Graph
    arguments: Any  # The pytree structure of ``(args, keywords)``.
    shapes: tuple[tuple[int, ...], ...]

    def __repr__(self) -> str:
        return repr(self.graph)


class InTorch:
    """A staged function with tensors for the arrays that it captured, for the processes of torch to call.

    A function of single numbers also takes tensors of them, entry by entry.
    """

    def __init__(self, staged: Staged, *captured: Tensor) -> None:
        self.staged = staged
        self.captured = captured

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        staged = self.staged
        tensors = staged.arguments.flatten_up_to((args, keywords))
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError(
                f"A function in jax.numpy runs on tensors here, but got {args!r}. For a curve or a parameter "
                "that is one number, it must give one number for each time."
            )
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        if shapes == staged.shapes:
            return self._on_one_path(*tensors)
        if any(staged.shapes):
            raise ValueError(f"A function in jax.numpy was traced for {staged.shapes}, but got {shapes}.")
        shape = torch.broadcast_shapes(*shapes)
        flat = [tensor.expand(shape).reshape(-1) for tensor in tensors]
        return (torch.vmap(self._on_one_path)(*flat) if shape.numel() else flat[0]).reshape(shape)

    def _on_one_path(self, *tensors: Tensor) -> Tensor:
        return evaluate(self.staged.graph, [*tensors, *self.captured])[0]
