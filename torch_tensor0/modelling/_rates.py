"""Makes the tensors of a discount curve parameters of a process, and reads them back as a rate."""

from typing import Any, TypeAlias

from torch_tensor0.modelling._discount_curve import DiscountCurve, parts_of
from torch_tensor0.modelling._draft import Composite, Draft
from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._term_structure import (
    TermStructure,
    factor_conditions,
    part_names,
    structure_from,
)
from torch_tensor0.modelling._values import Values

Rate: TypeAlias = Value | DiscountCurve
_KIND = "DiscountCurve"


def is_discount_curve(value: Any) -> bool:
    """Whether ``value`` is a ``DiscountCurve``, or one that a process has taken apart."""
    return isinstance(value, DiscountCurve) or (isinstance(value, Composite) and value.kind == _KIND)


def refuse_discount_curve(draft: Draft, name: str, value: Any) -> None:
    """Refuse a discount curve for the argument ``name``, which is no rate."""
    if not is_discount_curve(value):
        return
    rates = [other for other, each in draft.model.__arguments__.by_name.items() if each.is_rate]
    remedy = f"Here it can be {' or '.join(rates)}." if rates else "Give it numbers or a function of time."
    if hasattr(draft.model, "from_curve"):
        remedy = f"To fit the model to it, use {draft.owner}.from_curve."
    raise TypeError(f"{draft.owner}: {name} is a DiscountCurve, which stands only for a rate. {remedy}")


def take_discount_curve(draft: Draft, name: str, curve: Any) -> None:
    """Hold the tensors of ``curve`` as the parameters ``name_times``, ``name_discounts`` and so on."""
    if isinstance(curve, DiscountCurve):
        parts, powers = parts_of(curve)
        curve = Composite(_KIND, parts, {"powers": powers})
    if taken := [f"{name}_{part}" for part in curve.parts if f"{name}_{part}" in draft.parameters]:
        raise ValueError(f"{draft.owner}: the curve {name} needs the name {taken[0]!r}. Choose another.")
    draft.unread += draft.adopt(name, curve, f"{name}_")
    for times, discounts in part_names(len(curve.settings["powers"]), f"{name}_"):
        draft.set_shape((draft.length_of(times, most=1 << 31),), times, discounts)
        draft.limits += factor_conditions(times, discounts)


def term_structure(values: Values, name: str) -> TermStructure | None:
    """What the argument ``name`` is now, if it was given as a discount curve."""
    curve = values.settings.get(name)
    if not isinstance(curve, Composite) or curve.kind != _KIND:
        return None
    return structure_from(values.tensors, curve.settings["powers"], values.device, f"{name}_")


def function_of_time(values: Values, name: str) -> Any:
    """The function or the term structure that the argument ``name`` is; None if it is an array."""
    structure = term_structure(values, name)
    return values.attributes.get(name) if structure is None else structure
