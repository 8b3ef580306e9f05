"""The derivatives that ``greeks`` is asked for, and their estimates from replicates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._modes import transforms_active
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._estimates import (
    TORCH,
    Estimate,
)
from torch_tensor0.sampling._jacobians import jacobians
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling._replicates import estimate_from_replicates


class Derivatives(NamedTuple):
    """The derivatives that a call asks for. A payoff's list of them has the first, then the second."""

    wrt: list[Tensor]
    order: int
    is_jacobian: bool  # Each entry of a payoff has its own. Otherwise they are those of the entries' sum.

    def of(self, means: Sequence[Tensor]) -> list[list[Tensor]]:
        """The list for each of ``means``, from their graph."""
        if any(mean.is_complex() for mean in means):
            raise TypeError("greeks: f must be real. Return its two parts, as torch.view_as_real does.")
        results = [mean if self.is_jacobian or mean.dim() == 0 else mean.sum() for mean in means]
        blocks = jacobians(results, self.wrt, create_graph=self.order == 2)
        for place in range(len(self.wrt)):
            if all(row[place] is None for row in blocks):
                raise unreached_error(place)
        found = self._filled(results, blocks)
        if self.order == 2:
            slopes = [slope for row in found for slope in row]
            curvatures = iter(self._filled(slopes, jacobians(slopes, self.wrt)))
            found = [[*row, *[each for _ in self.wrt for each in next(curvatures)]] for row in found]
        return [[each.detach() for each in row] for row in found]

    def _filled(self, results: Sequence[Tensor], blocks: Any) -> list[list[Tensor]]:
        return [
            [
                tensor.new_zeros((*result.shape, *tensor.shape)) if block is None else block
                for tensor, block in zip(self.wrt, row, strict=True)
            ]
            for result, row in zip(results, blocks, strict=True)
        ]

    def arranged(self, question: Question, prices: list[Estimate], lists: list[list[Estimate]]) -> Any:
        """What a user gets for the ``prices`` of the payoffs and the ``lists`` of their derivatives."""
        count = len(self.wrt)
        named = [question.structured(column) for column in zip(*lists, strict=True)]
        first, *second = (tuple(named[start : start + count]) for start in range(0, len(named), count))
        price = question.structured(prices)
        return (price, first) if self.order == 1 else (price, first, tuple(second))


def unreached_error(place: int) -> ValueError:
    return ValueError(
        f"greeks: no gradient of f reaches wrt[{place}]. Pass the very tensor that the process or f was "
        "given, and do not detach or round the result."
    )


def derivatives_from(wrt: Any, order: Any, jacobian: Any) -> Derivatives:
    """The arguments of ``greeks``, checked."""
    if transforms_active():  # Their wrappers hide part of autograd's graph, whose terms would be left out.
        raise RuntimeError(
            "greeks cannot run inside a transform of torch.func. Transform expectation instead. In place of "
            "vmap, give the process a batch of parameters; in place of grad, pass order=2."
        )
    tensors = [wrt] if isinstance(wrt, Tensor) else list(wrt)
    if not tensors or not all(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors):
        raise ValueError(f"greeks: wrt must list tensors that require a gradient, got {wrt!r}.")
    order = as_int_within("greeks: order", order, 1, 2)
    if jacobian not in (True, False):
        raise TypeError(f"greeks: jacobian must be True or False, got {jacobian!r}.")
    if order == 2 and any(tensor.is_complex() for tensor in tensors):
        raise TypeError("greeks: order=2 needs real tensors in wrt. Build a complex one from its two parts.")
    return Derivatives(tensors, order, bool(jacobian))


class Estimator:
    """Makes estimates from replicates of these ``counts``, on which the controls have these ``means``."""

    def __init__(
        self, averaging: Averaging, means: Sequence[Tensor], counts: Sequence[int], batch: torch.Size
    ) -> None:
        self._counts, self._batch = counts, batch
        self._controls = averaging.controls(means, counts)
        self._pooled = averaging.controls(means, counts, is_pooled=True) if batch else self._controls

    def __call__(self, means: Tensor) -> Estimate:
        # Any control is valid for any Greek. One that has the batch's shape is likely to go by its members.
        has_members = means.shape[:-1][: len(self._batch)] == self._batch
        return estimate_from_replicates(
            TORCH, means, self._counts, self._controls if has_members else self._pooled
        )
