"""What a process holds at the moment of a call, as its sources read it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.noise._tables import Tables, tables_of
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._parameters import Shapes, batch_shape
from torch_tensor0.modelling._variant import Variant


class Values(NamedTuple):
    """The present parameters of a process, with all that is needed to compute tables from them."""

    owner: str  # The name of the class, for errors.
    n: int
    shapes: Shapes
    variant: Variant
    settings: Mapping[str, Any]  # The arguments that cannot change.
    tensors: Tables  # The parameters. One with axes of its own has them, even if it was given as a number.
    numeric: tuple[str, ...]  # The parameters that were given as numbers, which nothing else can change.
    attributes: Mapping[str, Any]  # Whatever else each call looks up, such as functions and laws.
    like: Tensor  # Empty, with the device and dtype of the paths.
    is_wide: bool  # The steps are taken in float64, whatever the dtype of the paths.
    budget: int

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def batch_shape(self) -> torch.Size:
        return batch_shape(self.owner, self.tensors, self.shapes)

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors.values())

    def tabulate(self, make: Callable[..., Tables], settings: tuple[Any, ...], *names: str) -> Tables:
        """``make(*settings, **parameters)`` for the parameters ``names``, in float64 and from a cache."""
        for name in names:
            is_grid = name == "t" and self.variant.is_uneven
            if is_grid or name in self.variant.varying:
                remedy = "Leave out times." if is_grid else "Give it one value."
                raise ValueError(f"{self.owner}: this scheme prepares its steps for one {name}. {remedy}")
        # A function that is not a formula may give other values next time.
        is_pure = all(isinstance(setting, Formula) or not callable(setting) for setting in settings)
        parameters = {name: self.tensors[name] for name in names}
        like = self.like.double() if self.is_wide else self.like
        return tables_of(make, settings, parameters, self.numeric, like, is_pure)

    def even_times(self, horizon: Tensor, first: int, last: int) -> Tensor:
        """The points ``first`` to ``last`` of a grid of ``last`` even steps over ``horizon``."""
        fractions = torch.arange(first, last + 1, dtype=torch.float64, device=self.device) / max(last, 1)
        return (horizon.to(self.device).unsqueeze(-1) * fractions).to(self.dtype)
