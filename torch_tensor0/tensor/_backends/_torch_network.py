"""Runs plans on ``torch.Tensor``: moves of legs, block products and whole networks."""

from functools import reduce

import torch
from torch import Tensor

from torch_tensor0 import stride
from torch_tensor0.ops._arguments import constant
from torch_tensor0.ops._dtensor import is_dtensor
from torch_tensor0.ops._modes import REAL_TYPES, outside_traces
from torch_tensor0.ops._rules import call
from torch_tensor0.stride._coefficients import as_tensor, number_dtype
from torch_tensor0.stride._layout import operator_text
from torch_tensor0.stride._network import Move, Network
from torch_tensor0.stride._network_rules import run_for_result
from torch_tensor0.stride._operators import ACCUMULATE, BLOCK_MATMUL, COPY
from torch_tensor0.stride._primitives import common_batch, matched
from torch_tensor0.tensor._planning._plans import Plan

# A captured CUDA graph reads these for as long as it lives, and nothing tells us when that ends.
_CAPTURED: dict[int, Tensor] = {}


def _coefficients(plan: Plan, like: Tensor) -> Tensor:
    """The plan's coefficients in the precision of ``like``. They reach a device once per CUDA stream."""
    assert plan.coefficients is not None
    dtype, device, copies = number_dtype(like.dtype, plan.is_complex), like.device, plan.on_devices
    if type(like) not in REAL_TYPES or torch.compiler.is_compiling():
        with outside_traces():
            real = torch.tensor(plan.coefficients, dtype=dtype, device=device)
        return as_tensor("coefficients", torch.ops.aten.lift_fresh_copy(real), like)
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        # A capture starts from an idle device, so any stream's copy is complete.
        for key, copy in copies.items():
            if key[:2] == (dtype, device):
                return _CAPTURED.setdefault(id(copy), copy)
        return constant(plan.coefficients.tolist(), dtype, device)
    key = dtype, device, like.is_cuda and torch.cuda.current_stream(device).cuda_stream
    if key not in copies:
        with outside_traces(), torch.inference_mode(False):
            copies[key] = torch.tensor(plan.coefficients, dtype=dtype, device="cpu").to(
                device, non_blocking=True
            )
    return copies[key]


def move(plan: Plan | None, array: Tensor) -> Tensor:
    if plan is None:
        return array
    if plan.is_complex:
        array = array.to(torch.promote_types(array.dtype, torch.complex64))
    text = operator_text(plan.layout, (array,))
    if plan.is_copy:
        return call(COPY, (array,), array, text)
    coefficients = None if plan.coefficients is None else _coefficients(plan, array)
    return call(ACCUMULATE, (array,), array, text, coefficients)


def multiply(products: str, left: Tensor, right: Tensor) -> Tensor:
    pair = matched("@", left, right)
    return call(BLOCK_MATMUL, pair, *pair, products)


def _alike(arrays: list[Tensor]) -> list[Tensor]:
    """The arrays with one dtype and one batch. A network computes only once what all members share."""
    dtype = reduce(torch.promote_types, [array.dtype for array in arrays])
    batch = common_batch("a network", *[array.shape[:-1] for array in arrays])
    return [array.to(dtype).expand(*batch, -1) for array in arrays]


def _move_alone(step: Move, array: Tensor) -> Tensor:
    if step.is_copy:
        return stride.copy(array, step.layout)
    return stride.accumulate(
        array, step.layout, None if step.coefficients is None else step.coefficients.tolist()
    )


def contract(network: Network, arrays: list[Tensor]) -> Tensor:
    dtype = arrays[0].dtype
    for array in arrays:
        if array.dtype is not dtype or array.ndim != 1 or type(array) not in REAL_TYPES:
            if any(map(is_dtensor, arrays)):  # Torch's sharding rules cannot describe lists of results.
                return network.step_by_step(arrays, _move_alone, multiply)[0]
            arrays = _alike(arrays)
            break
    return run_for_result(network, arrays)
