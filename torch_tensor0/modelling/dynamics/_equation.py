"""The coefficients of a user's equation, and what a scheme does with them.

A vector is a list of parts. A narrow state is kept *apart*, as a scalar for each component, so that a kernel
skips the zeros that its functions give. Any other is one array, and the program does not grow with its size.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from torch_tensor0.engine.ir._arrays import Entries, every, filled, join, positions, product, spread, total
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._dependence import dependence_of
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.engine.tracing._functions import dot
from torch_tensor0.engine.tracing._tracer import MOST_APART
from torch_tensor0.modelling.dynamics._matrices import rows_of

Vector = Sequence[Expr]
# Functions that treat the components one by one keep up to this many apart.
_MOST_LISTED = 255
# Each derivative of the diffusion in a step takes instructions of its own.
_MOST_SLOPES = 255


def combined(*terms: tuple[Any, Vector]) -> list[Expr]:
    """The linear combination of vectors whose ``terms`` are pairs of a factor and a vector."""
    factors, vectors = zip(*terms, strict=True)
    return [dot(factors, column) for column in zip(*vectors, strict=True)]


def scalars_of(parts: Vector, size: int) -> list[Expr]:
    """The ``size`` entries that ``parts`` fill in turn, or that one scalar fills throughout."""
    entries = [entry for value in parts for entry in Entries(value)]
    return entries * (size // len(entries))


class Equation:
    """dX = a dt + b dW in a program. ``root`` mixes the ``noises`` components of W, unless it is None."""

    def __init__(
        self, drift: Formula, diffusion: Formula, params: Sequence[Expr], noises: int, root: Entries | None
    ) -> None:
        self.drift, self.diffusion, self.params = drift, diffusion, params
        self.noises, self.root = noises, root
        self.size = drift.state_entries
        formulas = (drift, diffusion)
        is_narrow = self.size <= (MOST_APART if all(each.is_one for each in formulas) else _MOST_LISTED)
        self.is_apart = is_narrow and all(
            each.instructions and not any(x.varies and x.size > 1 for x in each.values()) for each in formulas
        )

    def vector(self, parts: Sequence[Expr], size: int) -> list[Expr]:
        """The vector of ``size`` entries that ``parts`` fill in turn, or that one scalar fills throughout."""
        return scalars_of(parts, size) if self.is_apart else [join(parts)]

    def start(self, x0: Expr) -> list[Expr]:
        """The state at ``x0``. A complex ``x0`` has pairs, and the state has all real parts first."""
        if not self.drift.is_complex:
            return self.vector([x0], self.size)
        if self.is_apart:
            return [*Entries(x0)[::2], *Entries(x0)[1::2]]
        return [join([every(x0, first, 2, self.size // 2) for first in (0, 1)])]

    def a(self, t: Expr, x: Vector) -> list[Expr]:
        return self.vector(self.drift.at(t, x, self.params), self.size)

    def b(self, t: Expr, x: Vector) -> list[Expr]:
        return self.vector(self.diffusion.at(t, x, self.params), self.diffusion.entries)

    def norm(self, vector: Vector) -> Expr:
        if not self.drift.size and not self.drift.is_complex:
            return abs(vector[0])
        return (
            dot(vector, vector) if self.is_apart else total(spread(vector[0] * vector[0], self.size))
        ).sqrt()

    def mixed(self, shocks: Vector) -> Vector:
        """Independent ``shocks``, with the correlation of W."""
        if self.root is None:
            return shocks
        if not self.is_apart:
            return [product(self.root.array, shocks[0], self.noises)]
        return [dot(row[: i + 1], shocks[: i + 1]) for i, row in enumerate(rows_of(self.root, self.noises))]

    def applied(self, b: Vector, w: Vector) -> list[Expr]:
        """The product of a value ``b`` of the diffusion and a vector ``w`` of noise."""
        if self.diffusion.columns and self.is_apart:
            return [dot(row, w) for row in rows_of(b, self.noises)]
        if self.diffusion.columns:
            return [product(b[0], w[0], self.noises)]
        if self.drift.is_complex and (self.is_apart or w[0].size > 1):
            w = self.vector([*w, *w], self.size)
        return [entry * shock for entry, shock in zip(b, w, strict=True)]

    def spreads(self, b: Expr) -> Expr:
        """The length of each row of ``b``, which is a value of the diffusion as one array."""
        if not self.diffusion.columns:
            return abs(b)
        return product(b * b, filled(1.0, self.noises), self.noises).sqrt()

    def twice(self, t: Expr, x: Vector, b: Vector, w: Vector, v: Vector | None = None) -> list[Expr]:
        """The derivative of b v along b w. By default ``v`` is ``w``."""
        slopes = self.diffusion.slope_at(t, x, self.params, self.applied(b, w))
        return self.applied(self.vector(slopes, self.diffusion.entries), v or w)

    @cached_property
    def directions(self) -> list[Vector]:
        """Vectors w whose ``twice`` adds up to the mean of that for a noise of variance 1.

        The columns of the root would serve. But in diagonal noise, components that do not enter each other's
        diffusion can share one: so there is one direction in all, if each entry follows its own component.
        """
        count, diffusion = self.noises, self.diffusion
        if diffusion.instructions:
            lowest, highest = dependence = dependence_of(diffusion)
            if not dependence.on_the_state.any():
                return []
            own = np.arange(len(highest)) % self.noises
            reach = int(np.maximum(own - lowest, highest - own)[dependence.on_the_state].max())
            count = count if diffusion.columns or (reach and self.root is not None) else min(reach + 1, count)
            if count > _MOST_SLOPES:
                raise ValueError(
                    f"each step of this scheme needs {count} derivatives of diffusion, and a kernel takes "
                    f"{_MOST_SLOPES}. Use scheme='euler' for Ito's calculus, and 'heun' for Stratonovich's."
                )
        if self.root is not None and count == self.noises:
            columns = [every(self.root.array, first, count, count) for first in range(count)]
            return [
                self.root[first::count] if self.is_apart else [column] for first, column in enumerate(columns)
            ]
        if self.is_apart:
            return [[lift(float(i % count == first)) for i in range(self.noises)] for first in range(count)]
        places = positions(self.noises)
        return [[places - count * (places / count).floor() == first] for first in range(count)]
