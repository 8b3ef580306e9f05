"""Takes a process's parameters as people pass them, and checks them where they can be read."""

import numbers
import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.tracing._domain import Condition, may_check
from torch_tensor0.ops._device import DeviceLike, default_device, resolve_device

Value: TypeAlias = float | Tensor | np.ndarray | Sequence[float]
# The last axes of each parameter that is an array. They run over its components, not over the batch.
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
PRECISIONS = (torch.float32, torch.float64)


@dataclass(frozen=True)
class Multiple:
    """A parameter that is ``factor`` times whatever ``tensor`` holds when it is read."""

    tensor: Tensor
    factor: float


@dataclass(frozen=True)
class Copied:
    """The ``value`` of another process's parameter, with the ``places`` in it of tensors that it follows.

    Each place is a tensor, the number of entries before it, and its factor.
    """

    value: Tensor
    places: tuple[tuple[Tensor, int, float], ...]


def tensors_in(value: Any) -> list[Tensor]:
    """The user's tensors in a parameter as it was given, which may be nested lists."""
    if isinstance(value, Copied):
        return [tensor for tensor, _, _ in value.places]
    if isinstance(value, Multiple):
        return [value.tensor]
    if isinstance(value, list | tuple):
        return [tensor for item in value if not isinstance(item, float) for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def has_missing(value: Any) -> bool:
    """Whether an entry is masked, or is pandas's NA. Converting it to an array would forget that."""
    if isinstance(value, list | tuple):
        return any(has_missing(item) for item in value if not isinstance(item, float))
    if isinstance(value, np.ma.MaskedArray):
        return bool(np.ma.is_masked(value))
    if type(value).__module__.startswith("pandas"):
        return bool(np.any(sys.modules["pandas"].isna(value)))
    return False


def refuse_missing(owner: str, name: str, value: Any) -> None:
    if not torch.compiler.is_compiling() and has_missing(value):
        raise ValueError(
            f"{owner}: {name} has masked or missing entries, in {reprlib.repr(value)}. Fill or drop them."
        )


def as_parameter(owner: str, name: str, value: Any) -> float | Tensor:
    """``value`` as a float if it is one number, as itself if a tensor, and else as a float64 tensor."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(f"{owner}: {name} must be real, got a tensor of {value.dtype}.")
        return value
    if isinstance(value, float):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Multiple):
        return value.tensor.double() * value.factor
    if isinstance(value, Copied):
        return value.value
    refuse_missing(owner, name, value)
    if isinstance(value, list | tuple) and tensors_in(value):
        # Going through NumPy would drop their gradients.
        device = tensors_in(value)[0].device
        items = [as_parameter(owner, name, item) for item in value]
        return torch.stack([torch.as_tensor(item, dtype=torch.float64, device=device) for item in items])
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if not torch.compiler.is_compiling() and array.dtype.kind not in "biuf":
        raise TypeError(
            f"{owner}: {name} must be a real number, or an array or tensor of them; got {value!r}."
        )
    return torch.from_numpy(array.astype(np.float64))


def as_tensor_beside(owner: str, name: str, value: Any, held: Tensor) -> Tensor:
    """``value`` as a tensor. Plain numbers get float64, and the device of ``held``.

    A payoff counts them as captured, like ``held``. So what follows from the two is left to PyTorch.
    """
    converted = as_parameter(owner, name, value)
    if not isinstance(converted, Tensor):
        return held.new_full((), converted, dtype=torch.float64)
    if tensors_in(value) or torch.compiler.is_compiling():
        return converted
    return held.new_tensor(np.asarray(value).tolist(), dtype=torch.float64)


def vector_length(owner: str, vectors: Mapping[str, Any], most: int, fewest: int = 1) -> int:
    """The length of the first of ``vectors`` that is not a single number, which would count as one."""
    for name, value in vectors.items():
        converted = as_parameter(owner, name, value)
        if isinstance(converted, Tensor) and converted.dim() > 0:
            if not fewest <= converted.shape[-1] <= most:
                raise ValueError(
                    f"{owner}: {name} has {converted.shape[-1]} entries on its last axis. "
                    f"Give at least {'one number' if fewest == 1 else fewest} and at most {most}."
                )
            return int(converted.shape[-1])
    return 1


def with_shape(owner: str, name: str, value: float | Tensor, shape: tuple[int, ...]) -> Tensor:
    """``value``, whose last axes must be ``shape``. A single number fills them."""
    if not isinstance(value, Tensor):
        return torch.full(shape, value, dtype=torch.float64, device="cpu")
    if value.dim() == 0:
        return value.expand(shape)
    if value.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{owner}: {name} has shape {tuple(value.shape)}, but the other arguments call for {shape}, "
            "after any batch axes."
        )
    return value


def batch_shape(owner: str, tensors: Mapping[str, Tensor], own: Shapes) -> torch.Size:
    """The shape to which ``tensors`` broadcast, without the axes that are their ``own``."""
    shapes = {
        name: tensor.shape[: tensor.dim() - len(own.get(name, ()))]
        for name, tensor in tensors.items()
        if tensor.dim() > len(own.get(name, ()))
    }
    if not shapes:
        return torch.Size()
    try:
        return torch.Size(torch.broadcast_shapes(*shapes.values()))
    except RuntimeError:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"{owner}: the shapes of {listed} do not broadcast to one batch shape.") from None


def check_domain(owner: str, domain: Sequence[Condition], values: Mapping[str, float | Tensor]) -> None:
    """Raise if a condition fails. One whose values cannot be read is left to the kernel, which gives NaN."""
    if torch.compiler.is_compiling():
        return
    readable: dict[str, Any] = {name: value for name, value in values.items() if isinstance(value, float)}
    tensors = {
        name: value for name, value in values.items() if isinstance(value, Tensor) and may_check(value)
    }
    readable |= _read(tensors)
    for condition in domain:
        if not all(name in readable for name in condition.names):
            continue
        arguments = [readable[name] for name in condition.names]
        if condition.is_whole:
            exact = [torch.tensor(argument, dtype=torch.float64, device="cpu") for argument in arguments]
            holds: Any = np.array(condition.holds(*exact).tolist())
        else:
            holds = condition.holds(*arguments)
        if holds is True or np.all(holds):
            continue
        position = np.unravel_index(np.argmin(holds), np.shape(holds))
        found = [
            reprlib.repr(np.asarray(argument).tolist())
            if condition.is_whole
            else str(np.broadcast_to(argument, np.shape(holds))[position])
            for argument in arguments
        ]
        where = f" at index {tuple(map(int, position))}" if position else ""
        raise ValueError(
            f"{owner}: {' and '.join(condition.names)} {condition.requirement}, got "
            f"{' and '.join(found)}{where}."
        )


def check_parameters(
    owner: str, values: Mapping[str, float | Tensor], shapes: Shapes, domain: Sequence[Condition]
) -> torch.Size:
    """Raise unless ``values`` broadcast and lie in their ``domain``, and give their batch shape."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    shape = batch_shape(owner, tensors, shapes)
    check_domain(owner, domain, values)
    return shape


def _read(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The values of ``tensors``. Single numbers on a device share one transfer, since each one waits."""
    with torch.no_grad():
        scalars = {name: tensor for name, tensor in tensors.items() if tensor.dim() == 0 and tensor.is_cuda}
        values: dict[str, Any] = {}
        if len({tensor.device for tensor in scalars.values()}) == 1:
            values = dict(zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True))
        for name in tensors.keys() - values.keys():
            listed, shape = tensors[name].tolist(), tensors[name].shape
            values[name] = np.array(listed, dtype=np.float64).reshape(shape) if shape else listed
    return values


def device_of(tensors: list[Tensor]) -> torch.device:
    for tensor in tensors:
        if tensor.device.type != "cpu":
            return tensor.device
    return torch.device("cpu") if tensors else torch.empty(0).device


def device_of_process(device: DeviceLike | None, tensors: list[Tensor]) -> torch.device:
    """Where a process samples, given its ``device`` argument and the ``tensors`` among its parameters."""
    if device is not None:
        return resolve_device(device)
    return resolve_device(device_of(tensors)) if tensors else default_device()


def dtype_of(tensors: list[Tensor]) -> torch.dtype:
    floating = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    if not floating:
        return torch.get_default_dtype()
    return max(floating, key=lambda dtype: dtype.itemsize)


def choose(owner: str, name: str, value: Any, choices: Sequence[str]) -> str:
    """``value`` if it is one of ``choices``; the first of them for None."""
    if value is None:
        return choices[0]
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{owner}: {name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def default(value: Any, fallback: Any) -> Any:
    return fallback if value is None else value


def flag(owner: str, name: str, value: Any) -> bool:
    if value not in (None, False, True):
        raise TypeError(f"{owner}: {name} must be True or False, got {value!r}.")
    return bool(value)
