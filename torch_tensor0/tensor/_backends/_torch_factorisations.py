"""Factorisations of packed ``torch.Tensor``s: the rules of the operator, and the derivative around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._library import LIBRARY
from torch_tensor0.ops._modes import forward_mode_on, is_differentiated, is_readable, unwrapped
from torch_tensor0.ops._rules import call
from torch_tensor0.tensor._backends._backend import Backend, Factorisation, Shapes, kept_by_block
from torch_tensor0.tensor._backends._couplings import BLURRED
from torch_tensor0.tensor._backends._eigenvectors import Solver, eig_of_block
from torch_tensor0.tensor._backends._torch_autocast import fresh
from torch_tensor0.tensor._backends._torch_refusal import refused
from torch_tensor0.tensor._backends._torch_rules import is_seen_to_be_zero

FACTORISE = torch.ops.tensor0._factorise.default
# Which of the operator's three results a method makes: the left factor, the values and the right factor.
_MADE = {"svd": (0, 1, 2), "svd_values": (1,), "eigh": (1, 0), "eigh_values": (1,), "qr": (0, 2)}


def factors(method: str, array: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
    """The packed factors of the blocks in ``array``, as ``Backend.factors`` gives them."""
    results = call(FACTORISE, (array,), array, [side for shape in shapes for side in shape], method)
    return tuple([results[place] for place in _MADE[method]])


def _fake(packed: Tensor, shapes: list[int], method: str) -> tuple[Tensor, ...]:
    blocks = list(zip(shapes[::2], shapes[1::2], strict=True))
    lengths = (
        sum(rows * min(rows, columns) for rows, columns in blocks),
        sum(min(block) for block in blocks),
        sum(columns * min(rows, columns) for rows, columns in blocks),
    )
    dtypes = packed.dtype, packed.dtype.to_real(), packed.dtype
    return tuple(
        packed.new_empty(*packed.shape[:-1], lengths[place] * (place in _MADE[method]), dtype=dtypes[place])
        for place in range(3)
    )


def _vmap(info: Any, in_dims: tuple[Any, ...], packed: Tensor, shapes: list[int], method: str) -> Any:
    return FACTORISE(packed.movedim(in_dims[0], 0), shapes, method), (0, 0, 0)


torch.library.register_fake(FACTORISE, _fake, lib=LIBRARY)
torch.library.register_vmap(FACTORISE, _vmap, lib=LIBRARY)


def _if_any(flags: Tensor, compute: Callable[[], Any], otherwise: Any) -> Any:
    return otherwise if is_readable(unwrapped(flags)) and not flags.any() else compute()


_SOLVER = Solver(torch.linalg.eig, torch.linalg.eigvals, partial(torch.take_along_dim, dim=-1), _if_any)


def eig_factors(backend: Backend, method: str, array: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
    """The packed eigenvalues, and perhaps vectors, of general blocks, each by torch's own solver."""
    blocks = [eig_of_block(backend, _SOLVER, method, matrix) for matrix in backend.unpacked(array, shapes)]
    return backend.packed_factors(blocks, array)


@dataclass(frozen=True)
class Job:
    """A factorisation of blocks with these shapes. As one object, it is a single leaf to ``torch.func``."""

    backend: Backend
    rule: Factorisation
    shapes: Shapes

    def tangents(self, change: Tensor, *factors: Tensor) -> tuple[Tensor, ...]:
        changes = self.backend.unpacked(change, self.shapes)
        blocks = zip(changes, self.rule.by_block(self.backend, factors, self.shapes), strict=True)
        tangents = [self.rule.tangents(self.backend, moved, *block) for moved, block in blocks]
        return self.backend.packed_factors(tangents, change)

    def pulled_back(self, like: tuple[Any, ...], *arrays: Tensor) -> tuple[Tensor, ...]:
        """The gradient of the packed matrices, from their factors and then the gradients of those."""
        factors, grads = arrays[: self.rule.count], arrays[self.rule.count :]
        shape, dtype, device = like
        zeros = torch.zeros(shape, dtype=dtype, device=device)
        return torch.func.vjp(lambda change: self.tangents(change, *factors), zeros)[1](grads)

    def _of_each_block(
        self, function: Callable[..., Any], kept: Tensor | None, *factors: Tensor
    ) -> list[Any]:
        backend, shapes = self.backend, self.shapes
        blocks = zip(
            kept_by_block(backend, kept, shapes), self.rule.by_block(backend, factors, shapes), strict=True
        )
        return [function(backend, flags, *block) for flags, block in blocks]

    def guarded(self, kept: Tensor | None, *factors: Tensor) -> Sequence[Tensor]:
        if not is_differentiated(factors):
            return factors
        return self.backend.packed_factors(self._of_each_block(self.rule.guarded, kept, *factors), factors[0])

    def blurred_members(self, kept: Tensor | None, *factors: Tensor) -> Tensor | None:
        """Which members of the batch keep a blurred pair in any block, or None if it is seen that none do."""
        if self.rule.is_blurred is None:
            return None
        flags = torch.stack(self._of_each_block(self.rule.is_blurred, kept, *factors)).any(0)
        return None if is_seen_to_be_zero(flags) else flags


class Factorised(torch.autograd.Function):
    """``apply(job, array, *known)`` is ``Backend.factorise``, for the rule and the shapes of the job."""

    generate_vmap_rule = True

    @staticmethod
    def forward(job: Job, array: Tensor, *known: Tensor) -> tuple[Tensor, ...]:
        return job.rule.factors(job.backend, array, job.shapes, *fresh(known[1:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.job, array, *known = inputs
        ctx.known_count = len(known)
        ctx.like = array.shape, array.dtype, array.device
        saved = known[0] if known else None, *output[: ctx.job.rule.count]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        job, saved = ctx.job, ctx.saved_tensors
        pulled_back = partial(job.pulled_back, ctx.like)
        (grad,) = job.backend.in_full_precision(pulled_back, *job.guarded(*saved), *grads)
        # The derivative of this gradient by ``grads`` is a tangent, as in torch.autograd.functional.jvp.
        if is_differentiated(grads) and (is_blurred := job.blurred_members(*saved)) is not None:
            grad = job.backend.refusing_derivative(grad[..., None], is_blurred, BLURRED)[..., 0]
        return None, grad, *[None] * ctx.known_count

    @staticmethod
    def jvp(ctx: Any, _: None, change: Tensor, *__: Tensor) -> tuple[Tensor, ...]:
        job, saved = ctx.job, ctx.saved_tensors
        with forward_mode_on():
            tangents = list(job.backend.in_full_precision(job.tangents, change, *job.guarded(*saved)))
            if (is_blurred := job.blurred_members(*saved)) is not None:
                for place in job.rule.vectors:
                    column = tangents[place][..., None]
                    tangents[place] = refused(column, is_blurred, BLURRED.message, may_raise=True)[..., 0]
            return fresh(tuple(tangents))
