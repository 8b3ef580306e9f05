"""Makes the tensors of a discount curve parameters of a process, and reads them back as a rate."""

from collections.abc import Sequence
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
Rates: TypeAlias = Rate | Sequence[DiscountCurve]
_KIND = "DiscountCurve"


def is_discount_curve(value: Any) -> bool:
    """Whether ``value`` is a ``DiscountCurve``, or one that a process has taken apart."""
    return isinstance(value, DiscountCurve) or (isinstance(value, Composite) and value.kind == _KIND)


def has_discount_curve(value: Any) -> bool:
    """Whether ``value`` is a discount curve, or a list with one among its entries."""
    is_list = isinstance(value, list | tuple)
    return is_discount_curve(value) or (is_list and any([isinstance(each, DiscountCurve) for each in value]))


def refuse_discount_curve(draft: Draft, name: str, value: Any) -> None:
    """Refuse a discount curve for the argument ``name``, which is no rate."""
    if not has_discount_curve(value):
        return
    rates = [other for other, each in draft.model.__arguments__.by_name.items() if each.is_rate]
    remedy = f"Here it can be {' or '.join(rates)}." if rates else "Give it numbers or a function of time."
    if "params" in draft.given:
        remedy = "Put it in params."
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


def take_rates(draft: Draft, name: str, given: Any, shape: tuple[int, ...]) -> None:
    """Take one curve for all of a parameter of this ``shape``, or a list with one for each component.

    A list is held as the factors of all its curves in turn, and ``ends`` says where those of each curve end.
    """
    if is_discount_curve(given):
        take_discount_curve(draft, name, given)
        return
    if shape != (len(given),):
        takes = f"has {shape[0]} components" if len(shape) == 1 else "takes one, which may be a batch"
        raise ValueError(f"{draft.owner}: {name} lists {len(given)} curves, but {takes}.")
    held: list[Any] = []
    powers: list[int] = []
    ends = []
    for each in given:
        if not isinstance(each, DiscountCurve):
            raise TypeError(
                f"{draft.owner}: {name} has {each!r} among its curves. A constant rate r is "
                "DiscountCurve([1], [math.exp(-r)])."
            )
        parts, own_powers = parts_of(each)
        held += parts.values()
        powers += own_powers
        ends.append(len(powers))
    names = [part for pair in part_names(len(powers)) for part in pair]
    settings = {"powers": tuple(powers), "ends": tuple(ends)}
    take_discount_curve(draft, name, Composite(_KIND, dict(zip(names, held, strict=True)), settings))


def listed_structures(values: Values, name: str) -> list[TermStructure]:
    """What each component of the argument ``name`` is now, if it was given as a list of discount curves."""
    whole = term_structure(values, name)
    ends = () if whole is None else values.settings[name].settings.get("ends", ())
    factors = () if whole is None else whole.factors
    return [TermStructure(factors[start:end]) for start, end in zip((0, *ends), ends, strict=False)]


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
