"""The chain rule from the inputs of a program to a user's tensors, for many gradients at once."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from torch_tensor0.ops._graphs import steps_behind
from torch_tensor0.sampling._jacobians import jacobians

# A pass that is mapped over the rows of a Jacobian costs a few plain ones, if the rows are few too.
_COST_OF_A_MAPPED_PASS, _MOST_MAPPED_ROWS = 4, 64
# Tables of so many entries tend to have long graphs, and a pass for each gradient would be mostly launches.
_LARGE_TABLES = 1 << 12
_MOST_ENTRIES_AT_ONCE = 1 << 22


class Chain:
    """How the ``operands`` of a launch follow from the tensors ``wrt``.

    Attributes:
        moving: The numbers of the operands that follow from any.
        indirect_entries: The entries of those that are not themselves leaves among ``wrt``.
    """

    def __init__(self, operands: Sequence[Tensor], wrt: Sequence[Tensor]) -> None:
        self._operands, self._wrt = operands, wrt
        given = set(map(id, wrt))
        computed = {tensor.grad_fn for tensor in wrt} - {None}

        def is_behind(operand: Tensor) -> bool:
            steps = steps_behind([operand])
            return any(step in computed or id(getattr(step, "variable", step)) in given for step in steps)

        self._indirect = [i for i, x in enumerate(operands) if x.grad_fn is not None and is_behind(x)]
        direct = [i for i, x in enumerate(operands) if x.grad_fn is None and id(x) in given]
        self.moving = tuple(sorted(direct + self._indirect))
        self.indirect_entries = sum(operands[index].numel() for index in self._indirect)

    def places(self) -> list[int] | None:
        """The place among the ``moving`` operands of each tensor, if those are just the tensors ``wrt``."""
        places = {id(self._operands[index]): place for place, index in enumerate(self.moving)}
        is_one_to_one = len(places) == len(self.moving) == len(self._wrt)
        if self._indirect or not is_one_to_one or places.keys() != set(map(id, self._wrt)):
            return None
        return [places[id(tensor)] for tensor in self._wrt]

    def pulled_back(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """Each tensor's gradients, from those of the ``moving`` operands. None means that none reaches it.

        All have the shape ``(count, entries)``, and the results are in float64.
        """
        by_operand = dict(zip(self.moving, gradients, strict=True))
        indirect = [by_operand.pop(index) for index in self._indirect]
        found: list[Tensor | None] = self._through_autograd(indirect) if indirect else [None] * len(self._wrt)
        places = {id(tensor): place for place, tensor in enumerate(self._wrt)}
        for index, gradient in by_operand.items():
            place = places[id(self._operands[index])]
            earlier = found[place]
            found[place] = gradient if earlier is None else earlier + gradient
        return [found[places[id(tensor)]] for tensor in self._wrt]

    def _through_autograd(self, gradients: list[Tensor]) -> list[Tensor | None]:
        """Pull back the gradients together or in turn, or through the operands' Jacobian if that is small."""
        operands, wrt, count = (
            [self._operands[index] for index in self._indirect],
            self._wrt,
            len(gradients[0]),
        )
        entries, columns = self.indirect_entries, sum(map(Tensor.numel, wrt))
        has_few_rows = entries < count and entries <= _MOST_MAPPED_ROWS
        if has_few_rows and min(entries, columns) > _COST_OF_A_MAPPED_PASS and _can_be_mapped(operands):
            basis = torch.eye(entries, dtype=gradients[0].dtype, device=gradients[0].device)
            with suppress(RuntimeError):  # Some backward passes cannot be mapped.
                blocks = _in_one_pass(operands, wrt, basis.split([x.numel() for x in operands], 1), entries)
                joined = torch.cat(gradients, 1)
                return [None if block is None else joined @ block for block in blocks]
        if min(entries, columns) < count:
            return [_contracted(gradients, blocks) for blocks in zip(*jacobians(operands, wrt), strict=True)]
        if _LARGE_TABLES < entries <= _MOST_ENTRIES_AT_ONCE // 2 and _can_be_mapped(operands):
            with suppress(RuntimeError):  # Some backward passes cannot be mapped.
                return _in_one_pass(operands, wrt, gradients, _MOST_ENTRIES_AT_ONCE // entries)
        rows = [
            torch.autograd.grad(
                operands,
                wrt,
                [
                    gradient[row].view(x.shape).to(x.dtype)
                    for gradient, x in zip(gradients, operands, strict=True)
                ],
                retain_graph=True,
                allow_unused=True,
            )
            for row in range(count)
        ]
        return [
            None if parts[0] is None else torch.stack(parts).reshape(count, -1).to(gradients[0])
            for parts in zip(*rows, strict=True)
        ]


def _can_be_mapped(operands: Sequence[Tensor]) -> bool:
    """Whether no autograd.Function lies behind ``operands``. Its kernel might know nothing of vmap."""
    steps = steps_behind(operands)
    return not any(isinstance(step, torch.autograd.function.BackwardCFunction) for step in steps)


def _in_one_pass(
    operands: Sequence[Tensor], wrt: Sequence[Tensor], gradients: Sequence[Tensor], at_once: int
) -> list[Tensor | None]:
    def pulled_back(*rows: Tensor) -> dict[int, Tensor]:
        cotangents = [row.reshape(x.shape).to(x.dtype) for row, x in zip(rows, operands, strict=True)]
        found = torch.autograd.grad(operands, wrt, cotangents, retain_graph=True, allow_unused=True)
        return {place: each.flatten() for place, each in enumerate(found) if each is not None}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # It is no slower than in turn.
        found = torch.vmap(pulled_back, chunk_size=at_once)(*gradients)
    return [found[place].to(gradients[0]) if place in found else None for place in range(len(wrt))]


def _contracted(gradients: Sequence[Tensor], blocks: Sequence[Tensor | None]) -> Tensor | None:
    terms = [
        gradient @ block.reshape(gradient.shape[1], -1).to(gradient)
        for gradient, block in zip(gradients, blocks, strict=True)
        if block is not None
    ]
    return sum(terms[1:], terms[0]) if terms else None
