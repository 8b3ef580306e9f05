"""Takes the market data of a local volatility model apart: surfaces, rates and dividends."""

from collections.abc import Callable
from typing import Any

from torch_tensor0.engine.tracing._domain import finite, nonnegative, positive
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._curve_reading import traced_if_possible
from torch_tensor0.modelling._draft import Composite, Draft, refuse_process
from torch_tensor0.modelling._rates import is_discount_curve, take_discount_curve
from torch_tensor0.modelling._variant import PerPath, PerStep
from torch_tensor0.modelling.sources._smiles import QUOTE_PARTS, quote_conditions, quote_shapes
from torch_tensor0.modelling.sources._vol_surface import VolSurface, quotes_of

# The kinds of a surface: quotes with one row of strikes or a row for each expiry, and two of functions.
QUOTES, QUOTES_BY_EXPIRY, IMPLIED, LOCAL = "quotes", "quotes by expiry", "implied", "local"
_LIST = "list"
_MOST_DIVIDENDS = 4096


def take_surfaces(draft: Draft, assets: int) -> tuple[tuple[str, str], ...]:
    """Take ``surface`` or ``local_volatility``. Give the name and the kind of each surface in it."""
    given = [name for name in ("surface", "local_volatility") if draft.given[name] is not None]
    if len(given) != 1:
        found = "both" if given else "neither"
        raise ValueError(f"{draft.owner}: give one of surface and local_volatility, but got {found}.")
    value = draft.given[given[0]]
    is_several = isinstance(value, list | tuple) and any([callable(x) or _are_quotes(x) for x in value])
    return _take_each(draft, given[0], assets, is_several, _take_surface)


def take_rates(draft: Draft, assets: int) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Take ``r`` and ``q``. Give the name of each rate, r first, with the powers of any curve."""
    yields = draft.given["q"]
    is_several = isinstance(yields, list | tuple) and any([callable(each) for each in yields])
    rate = ("r", _take_rate(draft, "r", draft.given["r"]))
    found = _take_each(draft, "q", assets, is_several, _take_rate)
    if assets and "q" in draft.parameters:
        draft.set_shape((assets,), "q")
    return rate, *found


def take_dividends(draft: Draft, assets: int) -> bool:
    """Take ``dividends``, and give whether there are any."""
    value = draft.given["dividends"]
    if value is None:
        return False
    if not isinstance(value, Composite):
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise TypeError(
                f"{draft.owner}: dividends must be (times, amounts), got {value!r}. For a yield, give q."
            )
        value = Composite("cash", {"times": value[0], "amounts": value[1]})
    draft.unread += draft.adopt("dividends", value, "dividend_")
    dates = draft.length_of("dividend_times", most=_MOST_DIVIDENDS)
    draft.set_shape((dates,), "dividend_times")
    draft.set_shape((assets, dates) if assets else (dates,), "dividend_amounts")
    draft.limits += (*positive("dividend_times"), *nonnegative("dividend_amounts"))
    return True


def _take_each(
    draft: Draft, name: str, assets: int, is_several: bool, take: Callable[[Draft, str, Any], Any]
) -> tuple[tuple[str, Any], ...]:
    """``take`` the argument ``name``, or each of its items as ``name0``, ``name1`` and so on."""
    value = draft.given[name]
    if isinstance(value, Composite) and value.kind == _LIST:
        value, is_several = list(value.parts.values()), True
    if not is_several:
        return ((name, take(draft, name, value)),)
    if len(value) != assets:
        raise ValueError(
            f"{draft.owner}: {name} is a list of {len(value)}, so rho must be a {len(value)} x {len(value)} "
            f"correlation matrix, but it is {f'{assets} x {assets}' if assets else None}."
        )
    names = [f"{name}{index}" for index in range(assets)]
    draft.settings[name] = Composite(_LIST, {own: own for own in names})
    return tuple([(own, take(draft, own, item)) for own, item in zip(names, value, strict=True)])


def _are_quotes(value: Any) -> bool:
    return isinstance(value, VolSurface | Composite) or (isinstance(value, tuple) and len(value) == 3)


def _take_surface(draft: Draft, name: str, value: Any) -> str:
    is_local = name.startswith("local")
    if isinstance(value, Formula) or (callable(value) and not isinstance(value, VolSurface)):
        refuse_process(draft.owner, name, value)
        draft.keep(name, traced_if_possible(draft.owner, name, value, 2))
        return LOCAL if is_local else IMPLIED
    if is_local or not _are_quotes(value):
        wanted = "a function of (t, s)" if is_local else "a VolSurface or a function of (strike, t)"
        raise TypeError(f"{draft.owner}: {name} must be {wanted}, or a list of such; got {value!r}.")
    if isinstance(value, VolSurface):
        value = Composite(QUOTES, quotes_of(value))
    elif not isinstance(value, Composite):
        value = Composite(QUOTES, dict(zip(QUOTE_PARTS, value, strict=True)))
    names, shapes = draft.adopt(name, value, f"{name}_"), quote_shapes(draft.owner, **value.parts)
    draft.unread += names
    draft.shapes |= dict(zip(names, shapes, strict=True))
    draft.limits += quote_conditions(*names)
    return QUOTES if len(shapes[0]) == 1 else QUOTES_BY_EXPIRY


def _take_rate(draft: Draft, name: str, value: Any) -> tuple[int, ...]:
    if is_discount_curve(value):
        take_discount_curve(draft, name, value)
        return tuple(draft.settings[name].settings["powers"])
    if callable(value) or isinstance(value, PerStep | PerPath):
        raise TypeError(
            f"{draft.owner}: {name} must be a number or a DiscountCurve, since it sets the forward of every "
            f"quote; got {value!r}. A rate that changes with time is DiscountCurve(times, discounts)."
        )
    draft.parameters[name] = 0.0 if value is None else value
    draft.unread.append(name)
    draft.limits += finite(name)
    return ()
