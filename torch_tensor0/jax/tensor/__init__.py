"""Symmetric tensors on ``jax.Array``: the names of ``torch_tensor0.tensor``, on the same plans."""

from typing import Any

import jax

from torch_tensor0 import tensor as _torch_names
from torch_tensor0.jax._backend import JAX
from torch_tensor0.jax._krylov_engine import JAX_ENGINE
from torch_tensor0.jax.tensor import factorizations, structure  # noqa: F401
from torch_tensor0.tensor import *  # noqa: F403  (every function takes its backend from its arguments)
from torch_tensor0.tensor._krylov._engine import ENGINES
from torch_tensor0.tensor._maps._packed import MixedStorage, from_leaves, leaves_of, space_of
from torch_tensor0.tensor._operations import _direct_sums
from torch_tensor0.tensor._operations._gradients import gradient_functions

__all__ = [name for name in _torch_names.__all__ if name != "TensorMapParameter"]
del TensorMapParameter  # noqa: F821


class TensorMap(_torch_names.TensorMap):  # type: ignore[no-redef]
    __doc__, _backend = _torch_names.TensorMap.__doc__, JAX


class DiagonalTensorMap(_torch_names.DiagonalTensorMap):  # type: ignore[no-redef]
    __doc__, _backend = _torch_names.DiagonalTensorMap.__doc__, JAX


class SectorVector(_torch_names.SectorVector):  # type: ignore[no-redef]
    __doc__, _backend = _torch_names.SectorVector.__doc__, JAX


def _register(cls: Any) -> None:
    JAX.classes[cls.__name__] = cls
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda packed: (
            [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in leaves_of(packed).items()],
            space_of(packed),
        ),
        lambda space, leaves: from_leaves(cls, space, leaves),
        lambda packed: (list(leaves_of(packed).values()), space_of(packed)),
    )


for _cls in (TensorMap, DiagonalTensorMap, SectorVector):
    _register(_cls)
jax.tree_util.register_pytree_node(
    MixedStorage, lambda storage: ([storage.owner], None), lambda _, owners: owners[0].storage
)
_mapping: Any = _torch_names.SectorDict
jax.tree_util.register_pytree_node(
    _mapping,
    lambda mapping: (list(mapping.values()), tuple(mapping)),
    lambda labels, values: _mapping(zip(labels, values, strict=True)),
)

ENGINES.append(JAX_ENGINE)


def injections(*spaces: Any, dtype: Any = None, device: Any = None) -> tuple[Any, ...]:  # type: ignore[no-redef]
    return _direct_sums.injections_in(JAX, spaces, dtype, device)


injections.__doc__ = _direct_sums.injections.__doc__
diagm, from_blocks, from_dense = TensorMap.diagm, TensorMap.from_blocks, TensorMap.from_dense
identity, isometry, isomorphism = TensorMap.identity, TensorMap.isometry, TensorMap.isomorphism
random_isometry, random_normal = TensorMap.random_isometry, TensorMap.random_normal
ones, unitary, zeros = TensorMap.ones, TensorMap.unitary, TensorMap.zeros
grad, value_and_grad = gradient_functions(JAX)
grad.__module__ = value_and_grad.__module__ = __name__
