"""The public class of discount curves. It lives below the models, which take it for a rate."""

import numbers
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.modelling._holder import copied
from torch_tensor0.modelling._market_data import MarketData, as_quoted
from torch_tensor0.modelling._parameters import (
    PRECISIONS,
    Value,
    as_tensor_beside,
    batch_shape,
    check_domain,
    device_of,
    dtype_of,
    tensors_in,
)
from torch_tensor0.modelling._term_structure import (
    TermStructure,
    factor_conditions,
    part_names,
    structure_from,
)

_OWNER = "DiscountCurve"


class DiscountCurve(MarketData):
    """Discount factors at given times, with a constant forward rate between them and after the last.

    Pass it to a model for a rate or a drift, and each step takes the curve's exact mean rate over that step.
    ``rates / dividends`` is the curve of the difference of two rates, and ``rates * spread`` that of their
    sum. A curve is an ``nn.Module``, and reads the tensors that it was given at each call.

    Args:
        times: Rising times, in the unit of the models' ``t``. Time 0 may be left out.
        discounts: The price of 1 paid at each time, on the last axis. Any axes before that are a batch.

    Example:
        >>> from torch_tensor0.finance import DiscountCurve
        >>> from torch_tensor0.processes import Gbm
        >>> curve = DiscountCurve([1.0, 2.0], [0.98, 0.94])
        >>> round(curve.discount(1.5).item(), 4), round(curve.forward(1.5).item(), 4)
        (0.9598, 0.0417)
        >>> Gbm(curve, 0.0, n=2, x0=94.0, t=2.0).sample()
        tensor([ 94., 100.])
    """

    times: Tensor
    discounts: Tensor

    def __init__(self, times: Value, discounts: Value) -> None:
        parts = {"times": times, "discounts": discounts}
        knots, values = [as_quoted(_OWNER, name, part) for name, part in parts.items()]
        if knots.dim() != 1 or not len(knots) or values.shape[-1:] != knots.shape:
            raise ValueError(
                f"{_OWNER}: times has shape {tuple(knots.shape)} and discounts {tuple(values.shape)}. Give a "
                "list of times, and a discount for each on the last axis."
            )
        check_domain(_OWNER, factor_conditions(*parts), {"times": knots, "discounts": values})
        given = tensors_in(discounts)
        self._hold_factors(parts, (1,), torch.empty(0, dtype=dtype_of(given), device=device_of(given)))

    def _hold_factors(self, parts: dict[str, Any], powers: tuple[int, ...], like: Tensor) -> None:
        self._hold(parts, like)
        self._powers = powers

    def _held(self) -> tuple[dict[str, Any], Tensor]:
        """The parts as arguments that follow the same tensors, and a tensor of its dtype and device."""
        return {name: copied(self, name) for name in self._names}, self._like

    @property
    def batch_shape(self) -> torch.Size:
        """The axes of the discounts before the last. They come first in every result."""
        tensors = {name: getattr(self, name) for name in self._names}
        return batch_shape(_OWNER, tensors, {name: (1,) for name in tensors})

    def discount(self, t: Value) -> Tensor:
        """The price of 1 paid at each of the times ``t``, with shape ``(*batch_shape, *t.shape)``.

        It has the dtype of ``t`` if that is a floating tensor, or a NumPy array in float32 or float64.
        Otherwise it has that of a process on this curve, but a single number is in float64, which promotes
        no paths.
        """
        structure, times = self._at(t)
        return self._rounded((-structure.integral(times)).exp(), t)

    def forward(self, t: Value) -> Tensor:
        """The instantaneous forward rate that holds from each of the times ``t`` on.

        It is continuously compounded. Its shape and dtype are those of :meth:`discount`.
        """
        structure, times = self._at(t)
        return self._rounded(structure(times), t)

    def _at(self, t: Value) -> tuple[TermStructure, Tensor]:
        """The structure that broadcasts against ``t``, and ``t`` as a tensor, on one device."""
        if not (tensors_in(t) or torch.compiler.is_compiling()) and _has_negative(t):
            raise ValueError(f"{_OWNER}: t must be at least 0, got {t!r}. Leave out what has been paid.")
        device = device_of([*tensors_in(t), self._like])
        times = as_tensor_beside(_OWNER, "t", t, self.discounts)
        times = times.to(device, times.dtype if times.dtype in PRECISIONS else torch.float64)
        tensors = {name: getattr(self, name) for name in self._names}
        return structure_from(tensors, self._powers, device).with_axes(times.dim()), times

    def _rounded(self, result: Tensor, t: Value) -> Tensor:
        if isinstance(t, Tensor) and t.is_floating_point():
            return result.to(t.dtype)
        if isinstance(t, np.ndarray) and t.dtype == np.float32:
            return result.float()
        is_exact = result.dim() == 0 or (isinstance(t, np.ndarray) and t.dtype == np.float64)
        return result if is_exact else result.to(self._like.dtype)

    def __mul__(self, other: "DiscountCurve") -> Self:
        """The curve whose rate is the sum of the two rates."""
        return self._combined(other, 1)

    def __truediv__(self, other: "DiscountCurve") -> Self:
        """The curve whose rate is this one's less the other's."""
        return self._combined(other, -1)

    def _combined(self, other: "DiscountCurve", power: int) -> Self:
        if not isinstance(other, DiscountCurve):
            raise TypeError(
                f"{_OWNER}: it combines only with another curve, got {other!r}. A constant rate q is "
                "DiscountCurve([1], [math.exp(-q)])."
            )
        powers = (*self._powers, *[power * each for each in other._powers])
        names = [name for pair in part_names(len(powers)) for name in pair]
        (ours, our_like), (theirs, their_like) = self._held(), other._held()
        likes = [our_like, their_like]
        curve = type(self).__new__(type(self))
        like = torch.empty(0, dtype=dtype_of(likes), device=device_of(likes))
        curve._hold_factors(dict(zip(names, [*ours.values(), *theirs.values()], strict=True)), powers, like)
        _ = curve.batch_shape  # It refuses batches that do not broadcast.
        return curve

    def extra_repr(self) -> str:
        """The shape of each factor's discounts, as ``repr`` shows it."""
        shapes = [getattr(self, name).shape for _, name in part_names(len(self._powers))]
        signs = ["", *[" * " if power > 0 else " / " for power in self._powers[1:]]]
        shown = [f"{sign}<{'x'.join(map(str, shape))}>" for sign, shape in zip(signs, shapes, strict=True)]
        return f"discounts={''.join(shown)}"


def _has_negative(t: Any) -> bool:
    """Whether plain numbers have one below 0. Reading a tensor would take a payoff from its kernel."""
    if isinstance(t, numbers.Real):
        return float(t) < 0
    array = np.asarray(t)
    return array.dtype.kind in "iuf" and bool((array < 0).any())


def parts_of(curve: DiscountCurve) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The times and discounts of each factor, as arguments that follow the same tensors, and its power."""
    return curve._held()[0], curve._powers


# Pickles name the public module, so that this one may move.
DiscountCurve.__module__ = "torch_tensor0.finance"
torch.serialization.add_safe_globals([DiscountCurve])
