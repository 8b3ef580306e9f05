"""A zero that refuses the second derivatives in some tensors, mixed ones included, and allows all others."""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._library import LIBRARY, define_in_python
from torch_tensor0.ops._modes import forward_mode_on, primal_of
from torch_tensor0.ops._rules import Derivatives, register_derivatives, sum_of_tangents
from torch_tensor0.sampling.windows._refusals import refusal_saying, resting_on

_refuse_mixed = define_in_python(
    "_refuse_mixed(Tensor held, Tensor others, Tensor is_due, str message) -> Tensor",
    lambda held, *_: torch.zeros_like(held),
)


def _mapped(info: Any, dims: Any, held: Tensor, others: Tensor, is_due: Tensor, message: str) -> Any:
    pair = [
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip((held, others), dims, strict=False)
    ]
    return _refuse_mixed(*pair, is_due.any(), message), 0


torch.library.register_fake("tensor0::_refuse_mixed", lambda held, *_: torch.empty_like(held), lib=LIBRARY)
torch.library.register_vmap("tensor0::_refuse_mixed", _mapped, lib=LIBRARY)


@register_derivatives
class _RefusedMixed(Derivatives):
    """The slope in ``held`` refuses any further derivative, and that in ``others`` only one in ``held``."""

    operator = _refuse_mixed

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, *tensors, ctx.message = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        factors = [cotangent if is_needed else None for is_needed in ctx.needs_input_grad[1:3]]
        return None, *_slopes_times(factors, ctx.message, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, _: None, of_held: Tensor | None, of_others: Tensor | None, *rest: None) -> Tensor:
        with forward_mode_on():
            held, others, is_due = ctx.saved_tensors
            terms = _slopes_times(
                [of_held, of_others], ctx.message, primal_of(held), primal_of(others), is_due
            )
        return sum_of_tangents(*terms)


def _slopes_times(
    factors: list[Tensor | None], message: str, held: Tensor, others: Tensor, is_due: Tensor
) -> list[Tensor | None]:
    """The slopes in ``held`` and in ``others``, each times its factor if it has one."""
    return [
        None if factor is None else refusal_saying(message, refused, 1, is_due) * factor
        for factor, refused in zip(factors, ([held, others], [held]), strict=True)
    ]


def mixed_refusal(message: str, held: list[Tensor], others: list[Tensor], is_due: Tensor) -> Tensor:
    """A zero that rests on ``held`` and ``others``.

    If ``is_due``, a second derivative that passes ``held`` at least once raises this ``message``.
    """
    zero: Tensor = _refuse_mixed(resting_on(held), resting_on(others), is_due, message)
    return zero
