"""A mapping whose keys are the labels of sectors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch_tensor0.ops._arguments import as_int, frozen
from torch_tensor0.tensor._compiling import Portable, portable
from torch_tensor0.tensor._symmetry._sectors import Label


def _as_label(sector: Any) -> Label:
    given = frozen(sector)
    entries = given if isinstance(given, tuple) else (given,)
    return tuple([as_int("SectorDict: each entry of a sector", entry) for entry in entries])


@portable
class SectorDict(Mapping[Label, Any], Portable):
    """A read-only mapping from the label of a sector to any value, such as the diagonal of its block.

    ``items`` is a mapping or a sequence of pairs, whose order is kept. A bare integer stands for a label of
    one component.
    """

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
