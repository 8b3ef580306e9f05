"""The description of a device, from which every launch takes its geometry."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from torch_tensor0.ops._arguments import as_dtype, as_int_within
from torch_tensor0.ops._device import DeviceLike, native_hardware
from torch_tensor0.ops._errors import typed_errors
from torch_tensor0.ops._library import native


@dataclass(frozen=True, kw_only=True)
class HardwareProperties:
    """What a device reports about itself, from which :class:`Hardware` derives its answers.

    A plane is a warp, a cube a block and a unit a thread. ``None`` means unknown or unlimited.

    Attributes:
        name: The device's name in messages.
        backend: ``"cpu"``, ``"cuda"``, or the name of another kind of GPU.
        plane_size_min: The least width of a plane in units, or 0 if it is unknown.
        plane_size_max: The greatest width of a plane in units, or 0 if it is unknown.
        plane_ops: Whether the units of a plane can exchange values.
        max_units_per_cube: The most units that a cube can have.
        max_cube_dim_x: The most units along a cube's first axis.
        max_cube_dim_y: The most units along a cube's second axis.
        workers: The number of cores or multiprocessors.
        units_per_worker: The units that one worker can hold at once.
        max_shared_memory: The bytes of shared memory that a cube can have, the driver's part included.
        reserved_shared_memory: The bytes of a cube's shared memory that the driver keeps.
        load_bytes: The width of one load in bytes.
        max_vector_values: The width of the widest vector in values.
        transaction_bytes: The size of a memory transaction, or of a cache line.
        shared_f32_atomic_add: Whether float32 values can be added atomically in shared memory.
        bulk_tensor_copy: Whether the device can copy a whole tile to shared memory in one instruction.
        unit_async_copy: Whether a unit can copy to shared memory asynchronously.
        barrier_ops: Whether the device has the barriers that asynchronous copies wait on.
        accumulator_as_a: Whether a matrix accumulator can be the first operand of the next product.
    """

    name: str = "unnamed"
    backend: str = "cuda"
    plane_size_min: int = 0
    plane_size_max: int = 0
    plane_ops: bool = False
    max_units_per_cube: int = 256
    max_cube_dim_x: int | None = None
    max_cube_dim_y: int | None = None
    workers: int | None = None
    units_per_worker: int | None = None
    max_shared_memory: int = 0
    reserved_shared_memory: int = 0
    load_bytes: int = 16
    max_vector_values: int | None = None
    transaction_bytes: int = 32
    shared_f32_atomic_add: bool = False
    bulk_tensor_copy: bool = False
    unit_async_copy: bool = False
    barrier_ops: bool = False
    accumulator_as_a: bool = False


def _count(name: str, value: int) -> int:
    return as_int_within(f"Hardware: {name}", value, 0, 2**62)


@dataclass(frozen=True, init=False)
class Hardware:
    """An immutable description of a device, which answers how to shape a launch on it.

    A plane is a warp, a cube a block and a unit a thread. On a CPU a plane is one unit and a worker a core.
    Use :meth:`from_device` for a device that is present.

    Args:
        properties: A :class:`HardwareProperties`, or a dict of its fields. The device need not be present.

    Example:
        >>> from torch_tensor0 import Hardware
        >>> Hardware({"workers": 108, "units_per_worker": 2048}).cubes_to_fill(256)
        864
    """

    properties: HardwareProperties
    _native: native.Hardware = field(compare=False, repr=False)

    def __init__(self, properties: HardwareProperties | Mapping[str, Any]) -> None:
        if isinstance(properties, Mapping):
            known = [entry.name for entry in fields(HardwareProperties)]
            if unknown := [name for name in properties if name not in known]:
                raise ValueError(
                    f"Hardware: there is no property {unknown[0]!r}. They are {', '.join(known)}."
                )
            properties = HardwareProperties(**properties)
        if not isinstance(properties, HardwareProperties):
            raise TypeError(
                f"Hardware takes a HardwareProperties or a dict, got {properties!r}. "
                "For a device, use Hardware.from_device."
            )
        object.__setattr__(self, "_native", native.Hardware(asdict(properties)))
        object.__setattr__(self, "properties", properties)

    @classmethod
    def from_device(cls, device: DeviceLike) -> Self:
        """The description of a device that is present. A CPU has as many workers as torch has threads."""
        return cls(native_hardware(device).properties())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (asdict(self.properties),)

    def plane_dim(self) -> int:
        """The exact width of a plane. Raises :class:`Refusal` without plane operations or one known width."""
        with typed_errors():
            return self._native.plane_dim()

    def plane_size(self) -> int:
        """The exact width of a plane. Unlike :meth:`plane_dim`, it is 1 on a CPU and does not raise there."""
        with typed_errors():
            return self._native.plane_size()

    def dispatch_plane_size(self) -> int:
        """The largest width of a plane that the device reports, or 1 if it is unknown."""
        return self._native.dispatch_plane_size()

    def full_cube_planes(self) -> int:
        """How many planes of the largest width fill a cube. On a CPU, the number of cores."""
        return self._native.full_cube_planes()

    def cube_dim_1d(self, units: int) -> int:
        """The size of a flat cube of ``units``, clamped to the device."""
        return self._native.cube_dim_1d(_count("units", units))

    def strip_budget(self, plane_size: int) -> int:
        """The most planes of ``plane_size`` that a cube can stack."""
        return self._native.strip_budget(_count("plane_size", plane_size))

    def plane_count_per_cube(self, working_units: int, plane_dim: int) -> int:
        """The planes of width ``plane_dim`` that a cube should have for ``working_units``.

        The result is never 0. It is at most the cores on a CPU, and a power of two up to 8 on a GPU.
        """
        return self._native.plane_count_per_cube(
            _count("working_units", working_units), _count("plane_dim", plane_dim)
        )

    def workers(self) -> int | None:
        """The number of cores or multiprocessors, or None if it is unknown."""
        return self._native.workers()

    def units_to_fill(self) -> int | None:
        """The number of units that keep every worker busy, or None if the workers are unknown.

        A worker of a GPU counts as 2,048 units unless ``units_per_worker`` is given. A core counts as one.
        """
        return self._native.units_to_fill()

    def cubes_to_fill(self, units_per_cube: int) -> int | None:
        """The number of cubes of ``units_per_cube`` that keep every worker busy, or None if unknown."""
        return self._native.cubes_to_fill(_count("units_per_cube", units_per_cube))

    def shared_memory_budget(self) -> int:
        """The bytes of shared memory that a cube can use, after the driver's reserve."""
        return self._native.shared_memory_budget()

    def load_values(self, dtype: Any) -> int:
        """How many values of ``dtype`` one load holds."""
        return self._native.load_values(as_dtype(dtype).itemsize)

    def vector_ceiling(self, dtype: Any) -> int:
        """How many values of ``dtype`` fit both one load and the widest vector."""
        return self._native.vector_ceiling(as_dtype(dtype).itemsize)

    def transaction_bytes(self) -> int:
        """The bytes in a memory transaction, or in a cache line."""
        return self._native.transaction_bytes()

    def staggered_pitch(self, run: int, dtype: Any) -> int:
        """The least pitch of at least ``run`` values that is an odd number of transactions."""
        return self._native.staggered_pitch(_count("run", run), as_dtype(dtype).itemsize)

    def shared_f32_atomic_add(self) -> bool:
        """Whether the device can add float32 values atomically in shared memory."""
        return self._native.shared_f32_atomic_add()

    def bulk_tensor_copy(self) -> bool:
        """Whether the device has bulk tensor copies, and the barriers that they need."""
        return self._native.bulk_tensor_copy()

    def unit_async_copy(self) -> bool:
        """Whether a unit can copy asynchronously, and has the barriers that this needs."""
        return self._native.unit_async_copy()

    def barrier_ops(self) -> bool:
        """Whether the device has the barriers that asynchronous copies wait on."""
        return self._native.barrier_ops()

    @property
    def accumulator_as_a(self) -> bool:
        """Whether a matrix accumulator can feed the next product as its first operand."""
        return self._native.accumulator_as_a()
