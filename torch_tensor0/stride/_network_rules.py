"""The operator ``network``: how it is called, and its rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._fakes import register_fake_on_one_device
from torch_tensor0.ops._library import LIBRARY
from torch_tensor0.ops._modes import REAL_TYPES, forward_mode_on, is_unrecorded
from torch_tensor0.ops._rules import Derivatives, call, call_bare, register_derivatives
from torch_tensor0.stride._network import Network, network_of
from torch_tensor0.stride._network_derivatives import pulled_back, pushed_forward, with_factors
from torch_tensor0.stride._operators import NETWORK
from torch_tensor0.stride._shapes import storage_in_front


def run_network(network: Network, operands: list[Tensor]) -> list[Tensor]:
    """The results of ``network``. Autograd holds on to the network itself, so only a trace needs its text."""
    is_traced = not is_unrecorded(()) or any(type(operand) not in REAL_TYPES for operand in operands)
    results: list[Tensor] = call(NETWORK, operands, operands, network.text if is_traced else network.alias)
    return results


def run_for_result(network: Network, operands: list[Tensor]) -> Tensor:
    """The one result of ``network``. If a backward pass may follow, the factors that it needs are kept."""
    if is_unrecorded(operands):
        return call_bare(NETWORK, operands, network.alias)[0]
    if torch.is_grad_enabled() and not torch.compiler.is_exporting():
        network = with_factors(network, tuple([operand.requires_grad for operand in operands]))
    return run_network(network, operands)[-1]


def _conjugated(tensor: Tensor | None) -> Tensor | None:
    return tensor.conj().clone() if tensor is not None and tensor.is_complex() else tensor


@register_derivatives
class _Network(Derivatives):
    operator = NETWORK

    @staticmethod
    def flatten(*args: Any) -> Sequence[Any]:
        operands, text = args
        return text, *operands

    @staticmethod
    def unflatten(*flat: Any) -> Sequence[Any]:
        return list(flat[1:]), flat[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, text, *operands = inputs
        ctx.network = network_of(text)
        is_varied = tuple([operand.requires_grad for operand in operands])
        needed = set(pulled_back(ctx.network, is_varied, (True,) * len(output), True).arguments)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            *[x if place in needed else None for place, x in enumerate((*operands, *output))]
        )
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        has_cotangent = tuple([grad is not None for grad in grads])
        derivative = pulled_back(ctx.network, tuple(ctx.needs_input_grad[2:]), has_cotangent, True)
        # Conjugating the two ends is the same as conjugating every factor and coefficient between them.
        found = derivative.of([*ctx.saved_tensors, *map(_conjugated, grads)], run_network)
        return None, None, *map(_conjugated, found)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *changes: Tensor | None) -> tuple[Tensor, ...]:
        network, operands = ctx.network, ctx.saved_tensors
        is_varied = tuple([change is not None for change in changes])
        derivative = pushed_forward(network, is_varied, False, len(network.results))
        found = derivative.of([*operands, *[None] * len(network.results), *changes], run_network)
        like = next(change for change in changes if change is not None)
        with forward_mode_on():
            return tuple(
                like.new_zeros(*like.shape[:-1], size) if tangent is None else tangent
                for tangent, size in zip(found, network.result_sizes, strict=True)
            )


def _fake(operands: list[Tensor], text: str) -> list[Tensor]:
    network = network_of(text)
    shapes = [tuple(operand.shape) for operand in operands]
    if not shapes or shapes != [(*shapes[0][:-1], size) for size in network.sizes]:
        raise ValueError(
            f"network: the operands have shapes {shapes}, but they must have one batch, and then the lengths "
            f"{network.sizes}."
        )
    return [operands[0].new_empty(*shapes[0][:-1], size) for size in network.result_sizes]


def _vmap(info: Any, in_dims: tuple[Any, ...], operands: list[Tensor], text: str) -> tuple[Any, list[int]]:
    fronted = [storage_in_front(x, dim, info.batch_size) for x, dim in zip(operands, in_dims[0], strict=True)]
    results = NETWORK(fronted, text)
    return results, [0] * len(results)


register_fake_on_one_device(NETWORK, _fake)
torch.library.register_vmap(NETWORK, _vmap, lib=LIBRARY)
