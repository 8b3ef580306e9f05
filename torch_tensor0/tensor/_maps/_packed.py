"""What all containers share: a static space, one packed array, and ways to move, save and flatten them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch

from torch_tensor0.ops._pytrees import GetAttrKey, register_pytree_node
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._compiling import Portable, is_dynamo_reading, operation, portable
from torch_tensor0.tensor._value import FORMAT_VERSION, Value, check_version, lazily_parsed, parsed


@portable
class VectorStorage(NamedTuple):
    """The ``storage`` of a map or a sector vector. Its one field, ``data``, is the packed array."""

    data: Array


class MixedStorage(VectorStorage):
    """The storage of a container with a mixing, which a new container of that space takes from ``owner``."""

    owner: Packed

    def __reduce__(self) -> tuple[Any, ...]:
        """A mixing is zero, so it is never saved."""
        return VectorStorage, (self.data,)


class Packed(Portable):
    """A space, and one flat array of all the values in it. Other modules use the functions below."""

    _backend: ClassVar[Backend] = TORCH
    _kind: ClassVar[str]  # Its key in Backend.classes. A subclass keeps that of its container class.
    _space_class: ClassVar[type[Value]]
    _length: Any  # The function that gives the length of the packed array of a space.
    __array_ufunc__ = None  # So that NumPy leaves `np.float64(2) * tensor` to us.

    _space: Any
    _data: Array  # One that comes out of vmap has batch axes in front.
    _mixing: Array | None = None  # See [Mixing] in _matrices.py.
    _is_unflattened = False

    def __init__(self, space: Any, storage: Any) -> None:
        is_mixed = isinstance(storage, MixedStorage)
        self._space, self._data = space, self._checked(space, storage.data if is_mixed else storage)
        if is_mixed and hasattr(storage, "owner") and storage.owner._space == space:
            self._mixing = storage.owner._mixing

    @classmethod
    @operation
    def _checked(cls, space: Any, storage: Any, may_have_batch: bool = False) -> Array:
        if not isinstance(space, cls._space_class):
            raise TypeError(f"{cls._kind}: the space must be a {cls._space_class.__name__}, got {space!r}.")
        size = cls._length(space)
        data = cls._backend.as_array(storage.data if isinstance(storage, VectorStorage) else storage)
        if tuple(data.shape[-1:] if may_have_batch else data.shape) != (size,):
            raise ValueError(
                f"{cls._kind}: storage has shape {tuple(data.shape)}, but {space!r} packs into ({size},). "
                "For a dense array, use from_dense."
            )
        return data

    @classmethod
    def _of(cls, space: Any, data: Array, mixing: Array | None = None) -> Self:
        packed = object.__new__(cls)
        packed._space, packed._data, packed._mixing = space, data, mixing
        return packed

    def _parts(self) -> tuple[Any, ...]:
        return self._space, self._data, self._mixing

    def _with(self, data: Array, mixing: Array | None = None) -> Self:
        return self._backend.classes[self._kind]._of(self._space, data, mixing)

    def _mapped(self, linear: Callable[[Array], Array]) -> Self:
        """This container with ``linear`` applied to its arrays. ``linear`` commutes with complex factors."""
        if self._mixing is None:
            return self._with(linear(self._data))
        return self._with(linear(self._data), linear(mixing_of(self)))

    def _converted(self, convert: Callable[[Array], Array]) -> Self:
        """This container in another dtype or place. A complex mixing stays complex, even beside real data."""
        data, mixing = convert(self._data), mixing_of(self)
        if mixing is None:
            return self._with(data)
        if self._backend.is_complex(mixing):
            return self._with(data, convert(mixing.real) + 1j * convert(mixing.imag))
        return self._with(data, convert(mixing))

    def _zeros(self, size: int, dtype: Any) -> Array:
        like = self._backend.as_array(self._data[..., :0].real, self.dtype if dtype is None else dtype)
        return self._backend.filled(size, 0.0, like)

    @property
    def storage(self) -> VectorStorage:
        """A :class:`VectorStorage`, whose ``data`` is the packed array itself and not a copy."""
        if self._mixing is None:
            return VectorStorage(self._data)
        storage = MixedStorage(self._data)
        storage.owner = self
        return storage

    @property
    def dtype(self) -> Any:
        """The dtype of the packed array."""
        return self._data.dtype

    @property
    def device(self) -> Any:
        """The device of the packed array."""
        return self._data.device

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes in front of the packed one, which a result of ``vmap`` has. Otherwise it is empty."""
        return self._data.shape[:-1]

    @property
    def requires_grad(self) -> bool:
        """Whether torch's autograd records operations on the packed array. In JAX it is false."""
        return self._backend is TORCH and self._data.requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Has autograd record operations on this map or vector, or stop doing so, and returns it.

        After a backward pass, ``storage.data.grad`` is the gradient of the packed array.
        """
        if self._backend is not TORCH:
            raise TypeError(
                f"requires_grad_: a {self._backend.name} array has no such flag. Pass the map to a function "
                "that grad or jax.grad has transformed."
            )
        self._data.requires_grad_(requires_grad)
        return self

    @operation
    def copy(self) -> Self:
        """An equal map or vector with a packed array of its own. Gradients flow through it."""
        return self._mapped(self._backend.copy)

    @operation
    def astype(self, dtype: Any) -> Self:
        """The map or vector in ``dtype``, which is float32, float64, complex64 or complex128."""
        return self._converted(lambda data: self._backend.as_array(data, dtype))

    @operation
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The map or vector on another device or in another dtype.

        It takes what ``torch.Tensor.to`` takes, and dtypes by name. It refuses to drop an imaginary part.
        """
        return self._converted(lambda data: self._backend.converted(data, *args, **kwargs))

    @operation
    def detach(self) -> Self:
        """A map or vector that shares this one's memory, and through which no gradient flows."""
        return self._mapped(self._backend.detach)

    def __repr__(self) -> str:
        data = self._data
        if not self._backend.is_array(data):
            return f"{self._kind}({self._space!r}, {data!r})"
        count = " x ".join(map(str, data.shape))
        place = f" on {data.device}" if hasattr(data, "device") else ""
        return f"{self._kind}({self._space!r}, <{count} values of {data.dtype}{place}>)"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "space": self._space.static_key, "data": self._data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(self._kind, state)
        self._space = parsed(self._space_class, state["space"])
        self._data = self._checked(self._space, state["data"], may_have_batch=True)


def backend_of(container: Packed) -> Backend:
    return container._backend


def kind_of(container: Packed) -> str:
    """The name of its class, which is the same for every backend."""
    return container._kind


def is_alike(container: Packed, other: Packed) -> bool:
    """Whether ``other`` has the kind, the backend and the space of ``container``, and no mixing."""
    return (
        other._kind == container._kind
        and other._backend is container._backend
        and other._mixing is None
        and (other._space is container._space or other._space == container._space)
    )


def raw_mixing_of(container: Packed) -> Array | None:
    """The mixing as it is held."""
    return container._mixing


def space_of(container: Packed) -> Any:
    """The space that orders the packed array: a ``HomSpace``, or the one leg of a diagonal or a vector."""
    return container._space


def data_of(container: Packed) -> Array:
    """The packed array, without the mixing."""
    return container._data


def mixing_of(container: Packed) -> Array | None:
    """The mixing, less any entry that an infinite slope or a function of the leaves has moved from 0."""
    if container._mixing is None:
        return None
    return container._backend.xp.where(container._mixing == 0, container._mixing, 0)


def new_container(backend: Backend, kind: str, space: Any, data: Array, mixing: Array | None = None) -> Any:
    """An instance of the backend's class called ``kind``. Nothing is checked."""
    return backend.classes[kind]._of(space, data, mixing)


def with_arrays(container: Packed, backend: Backend, data: Array, mixing: Array | None = None) -> Any:
    """A container of the same kind and space, which holds these arrays of ``backend``."""
    return backend.classes[container._kind]._of(container._space, data, mixing)


def leaves_of(container: Packed) -> dict[str, Array]:
    """The leaves of a container as a pytree, by attribute. Exported programs hold those names.

    A mixing that a transform put in comes out again, since the transform may compare the two trees.
    """
    data, mixing = container._data, container._mixing
    has_mixing = mixing is not None and (
        container._is_unflattened or is_dynamo_reading() or container._backend.wants_mixing(mixing)
    )
    return {"_data": data, "_mixing": mixing} if has_mixing else {"_data": data}


def from_leaves(cls: type[Packed], space: Any, leaves: Iterable[Array]) -> Packed:
    container = cls._of(space, *leaves)
    container._is_unflattened = True
    return container


_Class = TypeVar("_Class", bound=type[Packed])


def container_class(cls: _Class) -> _Class:
    """Makes ``cls`` a pytree, whose context is the text of its space, and lets ``torch.load`` open it."""
    TORCH.classes[cls.__name__] = portable(cls)
    torch.serialization.add_safe_globals([cls])
    register_pytree_node(
        cls,
        lambda packed: (list(leaves_of(packed).values()), packed._space.static_key),
        lambda leaves, text: from_leaves(cls, lazily_parsed(cls._space_class, text), leaves),
        serialized_type_name=f"torch_tensor0.tensor.{cls.__name__}",
        flatten_with_keys_fn=lambda packed: (
            [(GetAttrKey(name), leaf) for name, leaf in leaves_of(packed).items()],
            packed._space.static_key,
        ),
    )
    return cls
