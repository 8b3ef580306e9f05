"""What all containers share: a static space, one packed array, and ways to move, save and flatten them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch

from torch_tensor0.ops._arguments import as_int, frozen
from torch_tensor0.ops._pytrees import GetAttrKey, register_pytree_node
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._compiling import Portable, is_dynamo_reading, operation, portable
from torch_tensor0.tensor._symmetry._sectors import Label
from torch_tensor0.tensor._value import FORMAT_VERSION, Value, check_version, parsed


@portable
class VectorStorage(NamedTuple):
    """The packed array."""

    data: Array


class MixedStorage(VectorStorage):
    """The storage of a container with a mixing, which a new container of that space takes from ``owner``."""

    owner: Packed

    def __reduce__(self) -> tuple[Any, ...]:
        """A mixing is zero, so it is never saved."""
        return VectorStorage, (self.data,)


def _as_label(sector: Any) -> Label:
    given = frozen(sector)
    return tuple(
        [
            as_int("each entry of a sector", entry)
            for entry in (given if isinstance(given, tuple) else (given,))
        ]
    )


@portable
class SectorDict(Mapping[Label, Any], Portable):
    """A read-only mapping by label, in the order of its items. A bare integer stands for a label of one."""

    def __init__(self, items: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = ()) -> None:
        pairs = list(items.items() if isinstance(items, Mapping) else items)
        self._items = {_as_label(sector): value for sector, value in pairs}
        if len(self._items) < len(pairs):
            raise ValueError(
                f"SectorDict: a label occurs twice in {[sector for sector, _ in pairs]}. Give each once."
            )

    @classmethod
    def _of(cls, items: dict[Label, Any]) -> SectorDict:
        return cls(items)

    def _parts(self) -> tuple[Any, ...]:
        return (self._items,)

    def __getitem__(self, sector: Any) -> Any:
        return self._items[_as_label(sector)]

    def __iter__(self) -> Iterator[Label]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"SectorDict({self._items!r})"


class Packed(Portable):
    _backend: ClassVar[Backend] = TORCH
    _space_class: ClassVar[type[Value]]
    _length: Any  # Of the packed array of a space.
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
            raise TypeError(f"{cls._kind}: the space must be a {cls._space_class._kind}, got {space!r}.")
        size, data = (
            cls._length(space),
            cls._backend.as_array(storage.data if isinstance(storage, VectorStorage) else storage),
        )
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

    def _leaves(self) -> dict[str, Array]:
        """By attribute. Those that a transform put in come out again, since it may compare the two trees."""
        has_mixing = self._mixing is not None and (
            self._is_unflattened or is_dynamo_reading() or self._backend.wants_mixing(self._mixing)
        )
        return {"_data": self._data, "_mixing": self._mixing} if has_mixing else {"_data": self._data}

    @classmethod
    def _from_leaves(cls, space: Any, *leaves: Array) -> Self:
        packed = cls._of(space, *leaves)
        packed._is_unflattened = True
        return packed

    def _zero_mixing(self) -> Array | None:
        """The mixing, less any entry that an infinite slope or a function of the leaves has moved from 0."""
        if self._mixing is None:
            return None
        return self._backend.xp.where(self._mixing == 0, self._mixing, 0)

    def _make(self, kind: str, *parts: Any) -> Any:
        return self._backend.classes[kind]._of(*parts)

    def _with(self, data: Array, mixing: Array | None = None) -> Self:
        return self._make(self._kind, self._space, data, mixing)

    def _mapped(self, linear: Callable[[Array], Array]) -> Self:
        """``linear`` commutes with complex factors."""
        if self._mixing is None:
            return self._with(linear(self._data))
        return self._with(linear(self._data), linear(self._zero_mixing()))

    def _converted(self, convert: Callable[[Array], Array]) -> Self:
        """A real array may have a complex mixing, which stays complex."""
        data, mixing = convert(self._data), self._zero_mixing()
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
        if self._mixing is None:
            return VectorStorage(self._data)
        storage = MixedStorage(self._data)
        storage.owner = self
        return storage

    @property
    def dtype(self) -> Any:
        return self._data.dtype

    @property
    def device(self) -> Any:
        return self._data.device

    @operation
    def copy(self) -> Self:
        return self._mapped(self._backend.copy)

    @operation
    def astype(self, dtype: Any) -> Self:
        return self._converted(lambda data: self._backend.as_array(data, dtype))

    @operation
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """On another device or in another dtype.

        It takes what ``torch.Tensor.to`` takes, and dtypes by name.
        """
        return self._converted(lambda data: self._backend.converted(data, *args, **kwargs))

    @operation
    def detach(self) -> Self:
        return self._mapped(self._backend.detach)

    def __repr__(self) -> str:
        data = self._data
        if not self._backend.is_array(data):
            return f"{self._kind}({self._space!r}, {data!r})"
        count, place = (
            " x ".join(map(str, data.shape)),
            f" on {data.device}" if hasattr(data, "device") else "",
        )
        return f"{self._kind}({self._space!r}, <{count} values of {data.dtype}{place}>)"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "space": self._space.static_key, "data": self._data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(self._kind, state)
        self._space = parsed(self._space_class, state["space"])
        self._data = self._checked(self._space, state["data"], may_have_batch=True)


_Container = TypeVar("_Container", bound=type[Packed])


def container(cls: _Container) -> _Container:
    """Makes it a pytree, whose context is the text of its space, and lets ``torch.load`` open it."""
    TORCH.classes[cls.__name__] = portable(cls)
    torch.serialization.add_safe_globals([cls])
    register_pytree_node(
        cls,
        lambda packed: (list(packed._leaves().values()), packed._space.static_key),
        lambda leaves, text: cls._from_leaves(cls._space_class._of(text), *leaves),
        serialized_type_name=f"torch_tensor0.tensor.{cls.__name__}",
        flatten_with_keys_fn=lambda packed: (
            [(GetAttrKey(name), leaf) for name, leaf in packed._leaves().items()],
            packed._space.static_key,
        ),
    )
    return cls
