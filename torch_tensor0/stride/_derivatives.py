"""Derivatives of the stride operators, in terms of the same operators, so that every order works.

Each operator is linear in its storages and in its coefficients. A gradient for a storage is an Accumulate
over the transposed layout, and one for a coefficient is a Dot.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._caches import cached
from torch_tensor0.ops._errors import typed_errors
from torch_tensor0.ops._library import native
from torch_tensor0.ops._modes import forward_mode_on, is_real_tensor
from torch_tensor0.ops._rules import Derivatives, register_derivatives, register_in_place, sum_of_tangents
from torch_tensor0.stride._coefficients import as_tensor
from torch_tensor0.stride._operators import (
    ACCUMULATE,
    CHECK_ALIASING,
    COPY,
    DOT,
    REDUCE,
    UPDATE,
    UPDATE_IN_PLACE,
)

writable = cached(native.writable_layout)
transposed = cached(native.transposed_layout)
unreduced = cached(native.unreduced_layout)
selection = cached(native.selection_layout)


def save_factors(ctx: Any, layout: str, *pairs: tuple[Tensor | None, Tensor | None]) -> None:
    """Saves pairs of factors. For backward, a factor is kept only if the other has a gradient to get."""

    def kept(tensor: Tensor | None, other: Tensor | None) -> Tensor | None:
        return tensor if other is not None and other.requires_grad else None

    ctx.layout = layout
    ctx.like = [None if tensor is None else (tensor.shape, tensor.dtype) for pair in pairs for tensor in pair]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(tensor for a, b in pairs for tensor in (kept(a, b), kept(b, a))))
    ctx.save_for_forward(*(tensor for pair in pairs for tensor in pair))


def _conj(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.conj()


def _for_all_records(coefficient: Tensor | None, number: float, storage: Tensor) -> Tensor | None:
    if coefficient is not None:
        return coefficient.unsqueeze(-1)
    return None if number == 1 else as_tensor("a coefficient", number, storage)


def _coefficient_gradient(
    like: tuple[torch.Size, torch.dtype], factor: Tensor, grad: Tensor, layout: str, per_record: bool
) -> Tensor:
    """The gradient of a coefficient that multiplies ``factor``. With ``per_record`` it has a record axis."""
    shape, dtype = like
    precision = torch.promote_types(dtype, grad.dtype)
    has_records = per_record and len(shape) > 0
    members, per_record = shape[:-1] if has_records else shape, has_records and shape[-1] != 1
    sums: Tensor = DOT(factor.to(precision), grad.to(precision), layout, True, per_record)
    if members in ((), (1,)):
        sums = sums.sum_to_size(sums.shape[-1:] if per_record else ())
    return (sums if dtype.is_complex else sums.real).reshape(shape).to(dtype)


@register_derivatives
class _Copy(Derivatives):
    operator = COPY

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, src, ctx.layout, ctx.dtype = inputs
        ctx.src_dtype = src.dtype
        if not (output.is_floating_point() or output.is_complex()):
            ctx.mark_non_differentiable(output)
            ctx.dtype = "none"

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, back = (grad if ctx.src_dtype.is_complex else grad.real), transposed(ctx.layout)
        if not native.layout_objection(back, "copy"):
            return None, COPY(grad, back, ctx.src_dtype), None, None
        # Some elements were read more than once. Their sum is formed before anything is narrowed.
        narrow = min(grad.dtype.itemsize, ctx.src_dtype.itemsize) == 1
        precision = torch.float64 if narrow else torch.promote_types(grad.dtype, ctx.src_dtype)
        return None, ACCUMULATE(grad.to(precision), back).to(ctx.src_dtype), None, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *rest: None) -> Tensor | None:
        return None if ctx.dtype == "none" else COPY(tangent, ctx.layout, ctx.dtype)


class _Sum(Derivatives):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, src, layout, coefficients = inputs
        save_factors(ctx, layout, (src, coefficients))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        src, coefficients = ctx.saved_tensors
        _, for_src, _, for_coefficients = ctx.needs_input_grad
        return (
            None,
            ACCUMULATE(grad, transposed(ctx.layout), _conj(coefficients)) if for_src else None,
            None,
            _coefficient_gradient(ctx.like[1], src, grad, unreduced(ctx.layout), True)
            if for_coefficients
            else None,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, d_src: Tensor | None, __: None, d_coefficients: Tensor | None) -> Tensor:
        (src, coefficients), layout = ctx.saved_tensors, unreduced(ctx.layout)
        return sum_of_tangents(
            None if d_src is None else ACCUMULATE(d_src, layout, coefficients),
            None if d_coefficients is None else ACCUMULATE(src, layout, d_coefficients),
        )


@register_derivatives
class _Accumulate(_Sum):
    operator = ACCUMULATE


@register_derivatives
class _Reduce(_Sum):
    operator = REDUCE


@register_derivatives
class _Dot(Derivatives):
    operator = DOT

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, left, right, layout, ctx.conjugate_left, ctx.per_record = inputs
        save_factors(ctx, layout, (left, right))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        (left, right), weights = ctx.saved_tensors, grad if ctx.per_record else grad.unsqueeze(-1)
        left_grad = right_grad = None
        if ctx.needs_input_grad[1]:
            factor, scale = (right, weights.conj()) if ctx.conjugate_left else (right.conj(), weights)
            left_grad = ACCUMULATE(factor, transposed(ctx.layout), scale)
        if ctx.needs_input_grad[2]:
            right_grad = ACCUMULATE(
                left if ctx.conjugate_left else left.conj(), writable(ctx.layout), weights
            )
        return None, left_grad, right_grad, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, d_left: Tensor | None, d_right: Tensor | None, *rest: None) -> Tensor:
        (left, right), options = ctx.saved_tensors, (ctx.layout, ctx.conjugate_left, ctx.per_record)
        return sum_of_tangents(
            None if d_left is None else DOT(d_left, right, *options),
            None if d_right is None else DOT(left, d_right, *options),
        )


@register_derivatives
class _Update(Derivatives):
    operator = UPDATE

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, src, base, layout, alpha, beta, *ctx.numbers = inputs
        save_factors(ctx, layout, (src, alpha), (base, beta))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * 8
        if grad is None:
            return tuple(grads)
        src, alpha, base, beta = ctx.saved_tensors
        alpha_value, beta_value = ctx.numbers
        needed = ctx.needs_input_grad
        if needed[1]:
            grads[1] = ACCUMULATE(
                grad, transposed(ctx.layout), _for_all_records(_conj(alpha), alpha_value, grad)
            )
        if needed[2]:
            grads[2] = UPDATE(grad, grad, selection(ctx.layout), None, _conj(beta), 0.0, beta_value)
        if needed[4]:
            grads[4] = _coefficient_gradient(ctx.like[1], src, grad, ctx.layout, False)
        if needed[5]:
            grads[5] = _coefficient_gradient(ctx.like[3], base, grad, selection(ctx.layout), False)
        return tuple(grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        d_src, d_base, _, d_alpha, d_beta, _, _ = tangents  # type: ignore[assignment]
        src, alpha, base, beta = ctx.saved_tensors
        moved = None
        if d_src is not None or d_base is not None:
            storages = [
                torch.zeros_like(primal) if tangent is None else tangent
                for primal, tangent in ((src, d_src), (base, d_base))
            ]
            moved = UPDATE(*storages, ctx.layout, alpha, beta, *ctx.numbers)
        with forward_mode_on():
            d_alpha, d_beta = (None if d is None else d.unsqueeze(-1) for d in (d_alpha, d_beta))
        return sum_of_tangents(
            moved,
            None if d_alpha is None else ACCUMULATE(src, ctx.layout, d_alpha),
            None if d_beta is None else ACCUMULATE(base, selection(ctx.layout), d_beta),
        )


def _update_through_a_copy(
    src: Tensor, base: Tensor, layout: str, alpha: Tensor | None, beta: Tensor | None, *numbers: float
) -> None:
    if all(tensor is None or is_real_tensor(tensor) for tensor in (src, base, alpha, beta)):
        with typed_errors():
            CHECK_ALIASING(src, base, layout, alpha, beta)
    # The gradient of a coefficient needs the storage as it was before the write.
    before = [
        storage if factor is None else storage.clone() for storage, factor in ((src, alpha), (base, beta))
    ]
    base.copy_(UPDATE(*before, layout, alpha, beta, *numbers))


register_in_place(UPDATE_IN_PLACE, 1, _update_through_a_copy)
