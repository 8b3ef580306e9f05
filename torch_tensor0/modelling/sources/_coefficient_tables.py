"""A coefficient of time and state that may be a table: bilinear between its knots, and flat outside them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import finite, rising, throughout
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.engine.tracing._functions import look_up, search
from torch_tensor0.modelling._draft import Composite, Draft
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID
from torch_tensor0.modelling.sources._coefficients import take_coefficient

MAX_KNOTS = 4096
# A gradient names the table a dozen times, and the entries of a program have a limit.
MAX_ENTRIES = 1 << 21


def take_coefficient_or_table(draft: Draft, name: str, value: Any) -> None:
    """Take a coefficient, whose option is its formula, or a table, whose option is None.

    A table ``(spots, times, values)`` brings the parameters ``{name}_spots`` and so on.
    """
    if isinstance(value, Formula) or not isinstance(value, tuple | list):
        take_coefficient(draft, name, value)
        return
    if not isinstance(value, Composite):
        if len(value) != 3:
            raise ValueError(
                f"{draft.owner}: {name} has {len(value)} parts. A table is (spots, times, values)."
            )
        value = Composite("table", dict(zip(("spots", "times", "values"), value, strict=True)))
    draft.adopt(name, value, f"{name}_")
    spots = draft.length_of(f"{name}_spots", most=MAX_KNOTS)
    times = draft.length_of(f"{name}_times", most=MAX_KNOTS)
    if times * spots > MAX_ENTRIES:
        raise ValueError(
            f"{draft.owner}: {name} has {times} x {spots} values, but a table holds at most "
            f"{MAX_ENTRIES}. Use fewer times or spots."
        )
    draft.shapes |= {f"{name}_spots": (spots,), f"{name}_times": (times,), f"{name}_values": (times, spots)}
    draft.options[name] = None


def table_sources(name: str, options: Options) -> list[Source]:
    """The sources of the coefficient ``name``: none, unless it is a table."""
    return [_PlacesInTime(name)] if options[name] is None else []


def from_table(name: str, inputs: Mapping[str, Any], x: Expr) -> Expr:
    """The table ``name`` at the state ``x`` and the start of the step."""
    spots, values, row, share = (inputs[f"{name}_{part}"] for part in ("spots", "values", "row", "share"))
    return _bilinear(spots, values, row, share, x)


class _PlacesInTime(Source):
    def __init__(self, name: str) -> None:
        self.name = name
        self.ports = Port("curve", f"{name}_row"), Port("curve", f"{name}_share")
        self.conditions = rising(f"{name}_spots", f"{name}_times") + throughout(
            finite(f"{name}_values"), axes=2
        )

    def tables(self, values: Values) -> Tables:
        timing = GRID if values.variant.is_uneven else "t"
        return values.tabulate(_places_in_time, (self.name, values.n), f"{self.name}_times", timing)


def _places_in_time(name: str, n: int, /, **given: Tensor) -> Tables:
    """For the start of each step, the table's row before it, and its share of the way to the next row."""
    if GRID in given:
        starts = given[GRID][..., :-1]
    else:
        starts = given["t"].unsqueeze(-1) * counting(0, n - 1, given["t"]) / max(n - 1, 1)
    knots = given[f"{name}_times"].unsqueeze(-2)
    position = ((starts.unsqueeze(-1) - knots[..., :-1]) / knots.diff()).clamp(0, 1).sum(-1)
    row = position.detach().nan_to_num().floor().clamp(max=max(knots.shape[-1] - 2, 0))
    return {f"{name}_row": row, f"{name}_share": position - row}


def _between(first: Expr, second: Expr, share: Expr) -> Expr:
    return first + share * (second - first)


def _bilinear(spots: Entries, values: Entries, row: Expr, share: Expr, x: Expr) -> Expr:
    """The value at ``x``, this ``share`` of the way from ``row`` of ``values`` to the next."""
    width = len(spots)

    def at_spot(column: Expr | float) -> Expr:
        place = row * width + column
        earlier = look_up(values, place)
        return earlier if len(values) == width else _between(earlier, look_up(values, place + width), share)

    if width == 1:
        return at_spot(0.0)
    left = search(spots, x, 1, width - 2)
    low, high = look_up(spots, left), look_up(spots, left + 1)
    return _between(at_spot(left), at_spot(left + 1), ((x - low) / (high - low)).clamp(0, 1))
