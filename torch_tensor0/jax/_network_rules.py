"""A whole network as one primitive, since a call costs far more than a small step. So is each derivative."""

import ctypes
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad, mlir

from torch_tensor0.jax._callback import run_in_torch
from torch_tensor0.jax._matmul_rules import current_precision, needs_xla
from torch_tensor0.jax._primitives import (
    as_cotangent_of,
    batched_result,
    bind,
    is_zero,
    lowered_to_call,
    matched,
    new_primitive,
    register_batching,
)
from torch_tensor0.ops._library import OPERATORS_PATH
from torch_tensor0.stride._network import Network
from torch_tensor0.stride._network_derivatives import pulled_back, pushed_forward, with_factors
from torch_tensor0.stride._network_rules import run_network
from torch_tensor0.tensor._backends._backend import Backend

_CPU_TARGET = "tensor0_network"
jax.ffi.register_ffi_target(_CPU_TARGET, jax.ffi.pycapsule(ctypes.CDLL(OPERATORS_PATH).tensor0_xla_network))
jax.ffi.register_ffi_target_as_batch_partitionable(_CPU_TARGET)


def _types(*avals: Any, network: Network, **_: Any) -> list[Any]:
    # The operands are compared once, since a derivative has as many results as operands.
    batch = batched_result("a network", avals, (1,))
    return [batch.update(shape=(*batch.shape[:-1], size)) for size in network.result_sizes]


_network_p = new_primitive("network", _types)
_network_p.multiple_results = True


def _run(network: Network, arrays: Any, **settings: Any) -> list[jax.Array]:
    return bind(_network_p, *arrays, network=network, **settings)


def contract(backend: Backend, network: Network, arrays: list[jax.Array]) -> jax.Array:
    """Runs ``network`` as one primitive, if its arrays have one batch. XLA would copy a broadcast array."""
    if len({array.shape[:-1] for array in arrays}) > 1:
        return network.step_by_step(arrays, backend.move, backend.multiply)[0]
    return _run(network, matched("a network", *arrays), backend=backend, precision=current_precision())[0]


def _jvp(primals: Any, tangents: Any, *, network: Network, **settings: Any) -> Any:
    is_varied, count = tuple([not is_zero(tangent) for tangent in tangents]), len(network.results)
    extended = with_factors(network, is_varied)
    results = _run(extended, primals, **settings)
    derivative = pushed_forward(extended, is_varied, True, count)
    changes = derivative.of([*primals, *results, *tangents], partial(_run, **settings))
    return results[-count:], [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if change is None else change
        for result, change in zip(results[-count:], changes, strict=True)
    ]


def _transpose(cotangents: Any, *arrays: Any, network: Network, **settings: Any) -> list[Any]:
    is_varied = tuple([ad.is_undefined_primal(array) for array in arrays])
    derivative = pulled_back(network, is_varied, tuple([not is_zero(c) for c in cotangents]), False)
    found = derivative.of([*arrays, *[None] * len(cotangents), *cotangents], partial(_run, **settings))
    return [None if c is None else as_cotangent_of(c, x.aval) for c, x in zip(found, arrays, strict=True)]


def _step_by_step(*arrays: Any, backend: Backend, network: Network, precision: str | None) -> list[jax.Array]:
    with jax.default_matmul_precision(precision):
        return network.step_by_step(arrays, backend.move, backend.multiply)


def _lower(is_gpu: bool, ctx: Any, *operands: Any, **params: Any) -> Any:
    if needs_xla(is_gpu, ctx.avals_out[0].dtype, params["precision"]):
        return mlir.lower_fun(partial(_step_by_step, **params), multiple_results=True)(ctx, *operands)
    network, results = params["network"], [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in ctx.avals_out]
    call: Any = partial(jax.ffi.ffi_call(_CPU_TARGET, results), network=network.text)
    if is_gpu:
        call = partial(run_in_torch, lambda _, *tensors: run_network(network, list(tensors)), results)
    return lowered_to_call(call, ctx, *operands)


mlir.register_lowering(_network_p, partial(_lower, False))
mlir.register_lowering(_network_p, partial(_lower, True), platform="cuda")
ad.primitive_jvps[_network_p] = _jvp
ad.primitive_transposes[_network_p] = _transpose
register_batching(_network_p, None)
