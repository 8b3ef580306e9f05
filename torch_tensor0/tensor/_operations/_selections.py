"""The two ways to take what a truncation keeps out of the packed factors of a map."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from torch_tensor0.tensor._backends._backend import Array, Backend, Shapes
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap
from torch_tensor0.tensor._maps._packed import data_of, mixing_of, new_container
from torch_tensor0.tensor._planning._cuts import bond_within, cut_of, factor_spaces
from torch_tensor0.tensor._planning._structure import shapes_of, structure_of
from torch_tensor0.tensor._spaces._hom import HomSpace
from torch_tensor0.tensor._spaces._vector_spaces import ElementarySpace

Places = slice | Array  # Within one block. An array has the batch axes of the map in front.


class Selection(ABC):
    """Some of the values of a map, and their vectors. The abstract methods take and give packed arrays.

    Attributes:
        bond: The new leg.
        left_space, right_space: The spaces of the factors on it.
    """

    backend: Backend
    bond: ElementarySpace
    left_space: HomSpace
    right_space: HomSpace

    @abstractmethod
    def columns(self, left: Array) -> Array:
        """The kept columns of the left factor."""

    @abstractmethod
    def rows(self, right: Array) -> Array:
        """The kept rows of the right factor."""

    @abstractmethod
    def kept(self, values: Array) -> Array:
        """The kept values, in the order of the new leg."""

    @abstractmethod
    def dropped(self, values: Array) -> Array:
        """The values that are not kept, in any order."""

    @abstractmethod
    def flags(self, values: Array) -> Array:
        """An array like the real ``values``, with 1 for each that is kept and 0 for the rest."""

    @abstractmethod
    def mixing(self, mixing: Array) -> Array:
        """The kept rows and columns of a matrix on the old leg."""

    def diagonal(self, whole: DiagonalTensorMap) -> DiagonalTensorMap:
        """The diagonal factor on the new leg, with its mixing."""
        mixing = mixing_of(whole)
        if mixing is not None:
            mixing = self.mixing(mixing)
        return new_container(self.backend, "DiagonalTensorMap", self.bond, self.kept(data_of(whole)), mixing)


class KnownPlaces(Selection):
    """The ``places`` in the packed values that a rule chose on the host. Each factor is cut by one plan."""

    def __init__(self, backend: Backend, space: HomSpace, places: np.ndarray) -> None:
        cut = cut_of(space, places)
        self.backend, self._cut = backend, cut
        self.bond, self.left_space, self.right_space = cut.bond, cut.left_space, cut.right_space

    def columns(self, left: Array) -> Array:
        return self.backend.move(self._cut.left, left)

    def rows(self, right: Array) -> Array:
        return self.backend.move(self._cut.right, right)

    def kept(self, values: Array) -> Array:
        return values[self._cut.kept]

    def dropped(self, values: Array) -> Array:
        return values[self._cut.dropped]

    def flags(self, values: Array) -> Array:
        choices = np.zeros(len(values), np.int64)
        choices[self._cut.kept] = 1
        zero_and_one = self.backend.filled(2, 1.0, values).cumsum(-1) - 1
        return zero_and_one[choices]

    def mixing(self, mixing: Array) -> Array:
        return self.backend.move(self._cut.mixing(), mixing)


class FixedBond(Selection):
    """In each sector, as many values as ``wanted`` has. The host never learns which they are.

    Those with the lowest ``keys`` stay, in their old order. Without keys, the first of each sector stay.
    """

    def __init__(
        self, backend: Backend, space: HomSpace, wanted: ElementarySpace, keys: Array | None
    ) -> None:
        self.backend, self.bond = backend, bond_within(space, wanted)
        self.left_space, self.right_space = factor_spaces(space, self.bond)
        self._shapes = shapes_of(space)
        self._ranks = [min(shape) for shape in self._shapes]
        self._kept: list[Places] = []
        self._dropped: list[Places] = []
        counts, start = dict(self.bond.sectors), 0
        for label, rank in zip(structure_of(space).blocks, self._ranks, strict=True):
            count = counts.get(label, 0)
            if keys is None or count in (0, rank):
                self._kept.append(slice(0, count))
                self._dropped.append(slice(count, rank))
            else:
                ranking = backend.xp.argsort(keys[..., start : start + rank], stable=True)
                chosen = ranking[..., :count]
                self._kept.append(self._taken(chosen, backend.xp.argsort(chosen)))
                self._dropped.append(ranking[..., count:])
            start += rank

    def _taken(self, block: Array, places: Places) -> Array:
        """The entries of a vector, or the columns of a matrix, at ``places``."""
        if isinstance(places, slice) or places.ndim == 1:
            return block[..., places]
        xp, batch = self.backend.xp, places.shape[:-1]
        places = places.reshape(-1, places.shape[-1])
        members = xp.ones_like(places).cumsum(0) - 1
        last_first = xp.moveaxis(block.reshape(len(places), *block.shape[len(batch) :]), -1, 1)
        taken = xp.moveaxis(last_first[members, places], 1, -1)
        return taken.reshape(*batch, *taken.shape[1:])

    def _taken_rows(self, block: Array, places: Places) -> Array:
        return self._taken(block.mT, places).mT

    def _by_block(
        self, take: Callable[[Array, Places], Array], array: Array, shapes: Shapes, places: list[Places]
    ) -> Array:
        if not shapes:
            return array
        return self.backend.packed(map(take, self.backend.unpacked(array, shapes), places), array)

    def columns(self, left: Array) -> Array:
        shapes = [(rows, min(rows, columns)) for rows, columns in self._shapes]
        return self._by_block(self._taken, left, shapes, self._kept)

    def rows(self, right: Array) -> Array:
        shapes = [(min(rows, columns), columns) for rows, columns in self._shapes]
        return self._by_block(self._taken_rows, right, shapes, self._kept)

    def kept(self, values: Array) -> Array:
        return self._by_block(self._taken, values, [(rank,) for rank in self._ranks], self._kept)

    def dropped(self, values: Array) -> Array:
        return self._by_block(self._taken, values, [(rank,) for rank in self._ranks], self._dropped)

    def flags(self, values: Array) -> Array:
        def is_kept(block: Array, places: Places) -> Array:
            all_places = self.backend.xp.ones_like(block).cumsum(-1) - 1
            if isinstance(places, slice):
                return all_places < places.stop
            return (all_places[..., None] == places[..., None, :]).any(-1)

        flags = self._by_block(is_kept, values, [(rank,) for rank in self._ranks], self._kept)
        return self.backend.cast(flags, values.dtype)

    def mixing(self, mixing: Array) -> Array:
        def both_sides(block: Array, places: Places) -> Array:
            return self._taken(self._taken_rows(block, places), places)

        return self._by_block(both_sides, mixing, [(rank, rank) for rank in self._ranks], self._kept)
