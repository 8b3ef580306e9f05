"""Rules for ``DTensor``. It is slow to import, so they wait until one of our operators meets one."""

from collections.abc import Callable, Iterable
from typing import Any

from torch_tensor0.ops._locks import lasting_lock
from torch_tensor0.ops._private import private

_FEATURE = "DTensor"
_lock = lasting_lock()
# Each operator with its placements, and the position of its first argument that is not a tensor.
_waiting: list[tuple[Any, Callable[..., Any], int]] = []


def is_dtensor(value: Any) -> bool:
    return hasattr(value, "device_mesh")


def register_sharding(operator: Any, placements: Callable[..., Any], tensor_count: int) -> None:
    """``placements`` is a rule for torch's ``register_sharding``. ``tensor_count`` tensors come first."""
    _waiting.append((operator, placements, tensor_count))


def prepare_for_dtensors(arguments: Iterable[Any]) -> None:
    """Hand the waiting rules to torch, if one of ``arguments`` is a ``DTensor``."""
    if _waiting and any(map(is_dtensor, arguments)):
        with _lock:
            for rule in _waiting:
                _install(*rule)
            _waiting.clear()


def _install(operator: Any, placements: Callable[..., Any], tensor_count: int) -> None:
    private("torch.distributed.tensor.experimental.register_sharding", _FEATURE)(operator)(placements)
    # DTensor would remember a result's shape by the tensors and integers of a call, not by its strings.
    schema_info = private("torch.distributed.tensor._op_schema.RuntimeSchemaInfo", _FEATURE)
    set_schema_info = private(
        "torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator.op_to_schema_info.update",
        _FEATURE,
    )
    set_schema_info({operator: schema_info(tensor_count, needs_pytree=True)})
