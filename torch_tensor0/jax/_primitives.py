"""What our JAX primitives share: eager calls, types on a mesh, and the lowering of batched storages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from torch_tensor0.jax._callback import run_in_torch
from torch_tensor0.ops._caches import cached
from torch_tensor0.stride._primitives import common_batch

# XLA splits a custom call along its leading axes only if its target is registered. This changes nothing for
# other callbacks, which do not say that they have such axes.
for _platform in ("cpu", "gpu"):
    jax.ffi.register_ffi_target_as_batch_partitionable(f"xla_buffer_python_{_platform}_callback")


class _Program:
    """A primitive with its parameters, which is compiled for the operands of its first call.

    It keeps only the executable. A function under ``jit`` would keep its lowering too, at ten times the size.
    """

    nbytes = 2**18  # XLA does not say. This is about what the process gains for each.

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._executable: Any = None

    def run(self, *arrays: jax.Array) -> Any:
        if self._executable is None:
            with jax.disable_jit(False):  # JAX keeps a lowering while its function lives, so this is a copy.
                self._executable = jax.jit(partial(self._function)).lower(*arrays).compile()
        return self._executable(*arrays)


@cached
def _jax_programs(primitive: Primitive, params: tuple[tuple[str, Any], ...], setting: Any) -> _Program:
    return _Program(partial(primitive.bind, **dict(params)))


def _setting(arrays: Sequence[jax.Array]) -> tuple[Any, ...]:
    """What else an executable depends on: the types and places of its operands, and JAX's context."""
    types = [(aval.shape, aval.dtype, aval.weak_type) for aval in map(jax.typeof, arrays)]
    places = [(array.sharding, array.committed) if isinstance(array, jax.Array) else None for array in arrays]
    return *types, *places, jax.default_device.value, jax.enable_x64.value, jax.sharding.get_abstract_mesh()


def new_primitive(name: str, abstract: Callable[..., Any]) -> Primitive:
    """A primitive of ours. Outside ``jit`` it is compiled on its own, as JAX's primitives are."""
    primitive = Primitive(f"tensor0_{name}")

    def eagerly(*arrays: jax.Array, **params: Any) -> Any:
        return _jax_programs(primitive, tuple(params.items()), _setting(arrays)).run(*arrays)

    primitive.def_impl(eagerly)
    primitive.def_abstract_eval(abstract)
    return primitive


def bind(primitive: Primitive, *arrays: jax.Array, **params: Any) -> Any:
    """Applies ``primitive``. Inside ``shard_map``, its operands are first made to vary over equal axes."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    axes = frozenset().union(*varying)
    alike = [
        array if own == axes else jax.lax.pcast(array, tuple(axes - own), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]
    return primitive.bind(*alike, **params)


def retyped(aval: Any, shape: Sequence[int], spec: Sequence[Any] = (), **changes: Any) -> Any:
    """``aval`` with another shape. ``spec`` has the explicit mesh axes of the leading axes."""
    sharding = aval.sharding.update(spec=PartitionSpec(*spec, *[None] * (len(shape) - len(spec))))
    return aval.update(shape=tuple(shape), sharding=sharding, **changes)


def batched_result(name: str, storages: Sequence[Any], tail: Sequence[int]) -> Any:
    """The type of a result with the batch of ``storages``, and then the axes ``tail``."""
    specs = [(*storage.sharding.spec, *[None] * storage.ndim)[: storage.ndim] for storage in storages]
    if any(spec[-1] is not None for spec in specs):
        raise ValueError(
            f"{name}: a storage is sharded as {specs}, but its last axis must stay whole. "
            "Shard only batch axes."
        )
    spec = max((spec[:-1] for spec in specs), key=lambda spec: sum(axis is not None for axis in spec))
    is_weak = all(storage.weak_type for storage in storages)
    return retyped(storages[0], (*storages[0].shape[:-1], *tail), spec, weak_type=is_weak)


def as_cotangent_of(value: jax.Array, aval: Any) -> jax.Array:
    value = (value if jnp.issubdtype(aval.dtype, jnp.complexfloating) else value.real).astype(aval.dtype)
    return (
        value if jax.typeof(value).sharding.spec == aval.sharding.spec else jax.reshard(value, aval.sharding)
    )


def is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def total(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])


def multilinear_jvp(
    primitive: Primitive, primals: Any, tangents: Any, **params: Any
) -> tuple[jax.Array, jax.Array]:
    terms = [
        bind(primitive, *primals[:place], tangent, *primals[place + 1 :], **params)
        for place, tangent in enumerate(tangents)
        if not is_zero(tangent)
    ]
    return bind(primitive, *primals, **params), total(terms)


def matched(operation: str, *storages: jax.Array) -> Sequence[jax.Array]:
    """The storages, promoted to one dtype and broadcast to one batch shape."""
    if any(storage.ndim == 0 for storage in storages):
        raise ValueError(f"{operation}: a storage is 0-d, but it must be (*batch, size).")
    dtype = jnp.result_type(*storages)
    batches = [storage.shape[:-1] for storage in storages]
    # Torch's broadcasting imports SymPy on first use, which takes half a second.
    batch = batches[0] if len(set(batches)) == 1 else common_batch(operation, *batches)
    typed = [storage if storage.dtype == dtype else storage.astype(dtype) for storage in storages]
    return [x if x.shape[:-1] == batch else jnp.broadcast_to(x, (*batch, x.shape[-1])) for x in typed]


def _sharding_rule(batch: tuple[int, ...], operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """Shardy's text for operands and results that share the axes ``batch``, and nothing else."""
    sizes = list(batch)

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - len(batch))
        sizes.extend(aval.shape[len(batch) :])
        return f"[{', '.join(map(name, (*range(len(batch)), *own)))}]"

    mapping = f"({', '.join(map(factors, operands))})->({', '.join(map(factors, results))})"
    lengths = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<{mapping} {{{lengths}}}, custom>")


def lowered_to_torch(code: Callable[..., Any], ctx: Any, *operands: Any, reused: int | None = None) -> Any:
    """Lowers to a callback in which ``code(*tensors)`` gives the one result."""
    call = partial(run_in_torch, lambda _, *tensors: [code(*tensors)], ctx.avals_out, reused=reused)
    return lowered_to_call(call, ctx, *operands)


def lowered_to_call(custom_call: Callable[..., Any], ctx: Any, *operands: Any) -> Any:
    """Lowers to ``custom_call(*arrays)``, which XLA may split along the batch.

    The first operand has the batch, and a coefficient may not.
    """
    results, batch = ctx.avals_out, ctx.avals_in[0].shape[:-1]
    if not any(result.size for result in results):
        zeros = mlir.lower_fun(
            lambda *_: [jnp.zeros(x.shape, x.dtype) for x in results], multiple_results=True
        )
        return zeros(ctx, *operands)
    is_split = bool(batch) and getattr(ctx.module_context.axis_context, "num_devices", None) != 1
    shapes = [
        jax.ShapeDtypeStruct((*batch, aval.shape[-1]) if is_split else aval.shape, aval.dtype)
        for aval in ctx.avals_in
    ]

    def call(*arrays: jax.Array) -> list[jax.Array]:
        arrays = tuple(
            jnp.broadcast_to(array, like.shape) for array, like in zip(arrays, shapes, strict=True)
        )
        return custom_call(*arrays)

    values = mlir.lower_fun(call, multiple_results=True)(ctx, *operands)
    if is_split:
        attributes = values[0].owner.attributes
        attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
            {"num_batch_dims": ir.StringAttr.get(str(len(batch)))}
        )
        attributes["sdy.sharding_rule"] = _sharding_rule(batch, shapes, results)
    return values


def register_batching(primitive: Primitive, storages: int | None) -> None:
    """Under vmap, the mapped axis is one more batch axis. Operands after ``storages`` are coefficients."""

    def rule(arrays: Sequence[jax.Array], dims: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
        (members,) = {array.shape[dim] for array, dim in zip(arrays, dims, strict=True) if dim is not None}
        fronted = [
            array[None] if dim is None else jnp.moveaxis(array, dim, 0)
            for array, dim in zip(arrays, dims, strict=True)
        ]
        batch, operands = (members, *fronted[0].shape[1:-1]), []
        for number, (array, dim) in enumerate(zip(fronted, dims, strict=True)):
            if storages is not None and number >= storages and array.ndim == 2:
                if dim is None:
                    operands.append(arrays[number])
                    continue
                array = jnp.expand_dims(array, range(1, len(batch)))
            operands.append(jnp.broadcast_to(array, (*batch, array.shape[-1])))
        found = bind(primitive, *operands, **params)
        return found, [0] * len(found) if primitive.multiple_results else 0

    batching.primitive_batchers[primitive] = rule
