"""Discount curves on JAX arrays."""

import operator
from collections.abc import Callable
from typing import Any, Self

import jax

from torch_tensor0.jax._deferred import Deferred, evaluated, recipe_of
from torch_tensor0.modelling._discount_curve import DiscountCurve


class DeferredCurve(Deferred):
    """The base of ``DiscountCurve`` on JAX arrays."""

    def forward(self, t: Any) -> jax.Array:
        """The instantaneous forward rate that holds from each of the times ``t`` on."""
        return evaluated(DiscountCurve.forward, self, t)

    def __mul__(self, other: Self) -> Self:
        return self._combined(operator.mul, other)

    def __truediv__(self, other: Self) -> Self:
        return self._combined(operator.truediv, other)

    def _combined(self, operation: Callable[..., Any], other: Self) -> Self:
        recipe, leaves = recipe_of(operation, (self, other), {})
        curve = object.__new__(type(self))
        curve.__dict__.update(_recipe=recipe, _leaves=leaves)
        _ = curve.batch_shape  # This builds it, and so checks it.
        return curve
