"""A whole network as one primitive, since a call costs far more than a small step.

Its derivatives are those of its steps, which are primitives themselves.
"""

from functools import partial
from typing import Any

import jax
from jax.interpreters import ad, mlir

from torch_tensor0.jax._matmul_rules import current_precision, needs_xla
from torch_tensor0.jax._primitives import (
    batched_result,
    bind,
    is_zero,
    lowered_to_torch,
    matched,
    new_primitive,
    register_batching,
)
from torch_tensor0.stride._network import Network
from torch_tensor0.stride._network_rules import run_network
from torch_tensor0.tensor._backends._backend import Backend


def _type(*avals: Any, network: Network, **_: Any) -> Any:
    return batched_result("a network", avals, network.result_sizes)


_network_p = new_primitive("network", _type)


def contract(backend: Backend, network: Network, arrays: list[jax.Array]) -> jax.Array:
    """Runs ``network`` as one primitive, if its arrays have one batch. XLA would copy a broadcast array."""
    if len({array.shape[:-1] for array in arrays}) > 1:
        return network.step_by_step(arrays, backend.move, backend.multiply)[0]
    arrays = list(matched("a network", *arrays))
    return bind(_network_p, *arrays, backend=backend, network=network, precision=current_precision())


def _step_by_step(*arrays: Any, backend: Backend, network: Network, precision: str | None) -> jax.Array:
    with jax.default_matmul_precision(precision):
        return network.step_by_step(arrays, backend.move, backend.multiply)[0]


def _in_some(arrays: Any, places: list[int], params: dict[str, Any], *values: jax.Array) -> jax.Array:
    replaced = dict(zip(places, values, strict=True))
    return _step_by_step(*[replaced.get(place, array) for place, array in enumerate(arrays)], **params)


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    places = [place for place, tangent in enumerate(tangents) if not is_zero(tangent)]
    return jax.jvp(
        partial(_in_some, primals, places, params),
        [primals[i] for i in places],
        [tangents[i] for i in places],
    )


def _transpose(cotangent: Any, *arrays: Any, **params: Any) -> list[Any]:
    found: list[Any] = [None] * len(arrays)
    if not is_zero(cotangent):
        (place,) = (place for place, array in enumerate(arrays) if ad.is_undefined_primal(array))
        (found[place],) = jax.linear_transpose(
            partial(_in_some, arrays, [place], params), arrays[place].aval
        )(cotangent)
    return found


def _lower(is_gpu: bool, ctx: Any, *operands: Any, **params: Any) -> Any:
    if needs_xla(is_gpu, ctx.avals_out[0].dtype, params["precision"]):
        return mlir.lower_fun(partial(_step_by_step, **params), multiple_results=False)(ctx, *operands)
    return lowered_to_torch(lambda *tensors: run_network(params["network"], list(tensors))[0], ctx, *operands)


mlir.register_lowering(_network_p, partial(_lower, False))
mlir.register_lowering(_network_p, partial(_lower, True), platform="cuda")
ad.primitive_jvps[_network_p] = _jvp
ad.primitive_transposes[_network_p] = _transpose
register_batching(_network_p, None)
