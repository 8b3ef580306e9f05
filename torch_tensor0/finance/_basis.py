"""The functions of a path's state on which a value is regressed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The default basis has all monomials up to the highest degree that keeps within both of these.
_MOST_MONOMIALS = 20
_HIGHEST_DEGREE = 4
_PATHS_FOR_A_CENTRE = 1024


class Product(NamedTuple):
    """New features: some earlier ``features``, each times its own one of ``variables`` or all times one."""

    features: slice
    variables: slice

    @property
    def size(self) -> int:
        return max(part.stop - part.start for part in self)


class Basis(NamedTuple):
    """A constant, the variables, and then the ``products``. Tensors have the axes (dates, rows, paths)."""

    variables: int
    products: Sequence[Product] = ()

    @property
    def size(self) -> int:
        return 1 + self.variables + sum(product.size for product in self.products)

    def features(self, centred: Tensor, weights: Tensor | None = None) -> Tensor:
        """The features of the ``centred`` variables, each times the ``weights`` of shape (dates, paths)."""
        dates, _, paths = centred.shape
        features = centred.new_empty(dates, self.size, paths)
        features[:, 0] = 1.0 if weights is None else weights
        start = 1
        for product in (Product(slice(0, 1), slice(0, self.variables)), *self.products):
            made = features[:, start : start + product.size]
            torch.mul(features[:, product.features], centred[:, product.variables], out=made)
            start += product.size
        return features


def default_basis(states: int) -> Basis:
    """Polynomials in this many ``states`` and in the payoff, which is the last variable.

    Whatever the width, the payoff picks out the direction that matters most, such as the best of many assets.
    So it comes to the third power, and times each state.
    """
    products: list[Product] = []

    def add(features: slice, variables: slice) -> slice:
        start = Basis(states + 1, products).size
        products.append(Product(features, variables))
        return slice(start, start + products[-1].size)

    linear, payoff = slice(1, 1 + states), slice(states, states + 1)
    degrees = range(2, _HIGHEST_DEGREE + 1)
    full_degrees = [degree for degree in degrees if math.comb(states + degree, degree) - 1 <= _MOST_MONOMIALS]
    # For each state, where the monomials of the last degree begin that have no earlier state.
    starts, end = list(range(1, 1 + states)), 1 + states
    for _ in full_degrees:
        made = [add(slice(start, end), slice(state, state + 1)) for state, start in enumerate(starts)]
        starts, end = [part.start for part in made], made[-1].stop
    if not full_degrees:
        add(linear, slice(0, states))
    if states > 1:  # With one state, its own powers already follow the payoff.
        add(linear, payoff)
        square = add(slice(1 + states, 2 + states), payoff)
        add(square, payoff)
    return Basis(states + 1, products)


def centres_of(variables: Tensor) -> Tensor:
    """A typical value of each variable on each date, which keeps its powers apart. A constant's is exact."""
    first = variables[..., :1]
    return first + (variables[..., :_PATHS_FOR_A_CENTRE] - first).mean(-1, keepdim=True)
