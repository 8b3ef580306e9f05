"""A rate of events that changes with time, and the exact arrivals at that rate.

Time is cut into pieces, on each of which the rate is a polynomial with a constant bound. Candidates arrive at
the bound, by a change of time, and are thinned to the rate (Lewis and Shedler 1979).
"""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._spectra import counting
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import may_check, nonnegative, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._functions import look_up, polynomial, search
from torch_tensor0.modelling._curve_reading import call_on_times, traced_if_possible
from torch_tensor0.modelling._draft import Composite, Draft, another_function
from torch_tensor0.modelling._source import Options, Source, Walk, nan_unless
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import PerStep
from torch_tensor0.modelling.sources._curve_integrals import Panels, smooth_panels
from torch_tensor0.modelling.sources._curves import at_every_step
from torch_tensor0.modelling.sources._events import event_sources
from torch_tensor0.ops._dynamo import constant_under_compile

CHANGING_RATE = (
    " With ``t_max`` it may change with time and touch 0: a function of time, or ``PerStep`` of its values "
    "on equal parts of ``[0, t_max]``."
)
_MOST_PIECES = 1 << 16
# A function's polynomials miss at most about 1e-8 events on a piece.
_PANELS = Panels(first=1 << 12, cuts=1 << 6, tolerance=1e-8)
_TERMS = 7
# A table has these rows, each with an entry for every edge. The coefficients rise from the constant term.
_EDGES, _CANDIDATES, _COEFFICIENTS = range(3)


class Pieces(NamedTuple):
    """The option for the rate ``name``, which is a polynomial of so many ``terms`` on each of its pieces."""

    name: str
    count: int  # type: ignore[assignment]
    terms: int

    @property
    def prefix(self) -> str:
        return f"{self.name.rstrip('_')}_"


def take_event_rate(draft: Draft, name: str) -> None:
    """Set the option ``pieces``, which is None unless the parameter ``name`` changes with time."""
    given, draft.options["pieces"] = draft.parameters[name], None
    if not (isinstance(given, (PerStep, Composite)) or callable(given)):
        return
    if draft.given["t_max"] is None:
        raise ValueError(
            f"{draft.owner}: {name} changes with time, so it needs a horizon. Give t_max in place of "
            f"n={draft.given['n']}."
        )
    del draft.parameters[name]
    pieces = Pieces(name, _PANELS.total, _TERMS)
    if callable(given):
        draft.keep(name, traced_if_possible(draft.owner, name, given), another_function)
    else:
        steps = Composite("steps", {"values": given.values}) if isinstance(given, PerStep) else given
        (held,) = draft.adopt(name, steps, pieces.prefix)
        pieces = Pieces(name, draft.length_of(held, most=_MOST_PIECES), 1)
        draft.set_shape((pieces.count,), held)
    draft.options["pieces"] = pieces


def sources_with_rate(options: Options) -> list[Source]:
    """The sources of a model of events that has called ``take_event_rate``."""
    return [*event_sources(options), *([_RateTable(options["pieces"])] if options["pieces"] else [])]


class _RateTable(Source):
    """The table of a rate, as a curve that repeats at every step, since a loop looks up only in curves."""

    def __init__(self, pieces: Pieces) -> None:
        self.pieces = pieces
        self.held = f"{pieces.prefix}values"
        rows = (_COEFFICIENTS + pieces.terms + 1) * (pieces.count + 1)
        self.ports = Port("curve", pieces.name, rows), Port("param", f"{pieces.prefix}start", 1)
        self.conditions = throughout(nonnegative(self.held))
        self.widths = {self.held: 0}

    def tables(self, values: Values) -> Tables:
        name = self.pieces.name
        if self.held in values.tensors:
            table = values.tabulate(_table_of_steps, (), self.held, "t_max")
        else:
            table = values.tabulate(
                _table_of_function, (values.owner, name, values.attributes[name]), "t_max"
            )
        return {name: table["rows"], f"{self.pieces.prefix}start": table["start"]}

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        return {self.pieces.name: at_every_step(walk.inputs[self.pieces.name], walk.n)}


def _table(edges: Tensor, coefficients: Tensor) -> Tables:
    """The table for polynomials over [-1, 1], which have a row for each term and a column for each piece."""
    bounds = coefficients.abs().sum(-2, keepdim=True)
    candidates = torch.nn.functional.pad((bounds.squeeze(-2) * edges.diff()).cumsum(-1), (1, 0))
    by_piece = torch.nn.functional.pad(torch.cat([coefficients, bounds], -2), (0, 1)).flatten(-2)
    batch = candidates.shape[:-1]
    rows = torch.cat([edges.expand(*batch, -1), candidates, by_piece.expand(*batch, -1)], -1)
    first = coefficients[..., 0]
    return {"rows": rows, "start": first[..., ::2].sum(-1, True) - first[..., 1::2].sum(-1, True)}


def _table_of_steps(*, t_max: Tensor, **held: Tensor) -> Tables:
    (rates,) = held.values()
    count = rates.shape[-1]
    return _table(t_max.unsqueeze(-1) * (counting(0, count + 1, t_max) / count), rates.unsqueeze(-2))


def _table_of_function(owner: str, name: str, function: Any, *, t_max: Tensor) -> Tables:
    """One table for a whole batch, up to its last horizon."""
    end = torch.cat([t_max.detach().flatten().nan_to_num(0.0, 0.0), t_max.new_zeros(1)]).amax()
    rate = partial(call_on_times, name, function)
    edges, is_resolved = smooth_panels(rate, torch.zeros_like(end), end, _PANELS)
    if may_check(is_resolved) and not is_resolved:
        raise ValueError(
            f"{owner}: {name} is too rough to follow up to t_max={float(end):g}: it has a pole, more than "
            f"{_PANELS.cuts} steps and kinks, or over a thousand cycles. Give it as PerStep(values)."
        )
    nodes, *weights = _interpolation_rule()
    times = edges[:-1] + edges.diff() * edges.new_tensor(nodes).unsqueeze(-1)
    rates = rate(times)
    holds = (rates >= 0) & (rates < math.inf)
    if may_check(holds) and not holds.all():
        first = times.where(~holds, math.inf).flatten().argmin()
        raise ValueError(
            f"{owner}: {name} must be finite and at least 0, got {rates.flatten()[first].item():g} at time "
            f"{times.flatten()[first].item():g}."
        )
    return _table(edges, edges.new_tensor(weights) @ rates * nan_unless(is_resolved & holds.all()))


@constant_under_compile
def _interpolation_rule() -> tuple[tuple[float, ...], ...]:
    return _solved_rule()


@cache
def _solved_rule() -> tuple[tuple[float, ...], ...]:
    """Points in (0, 1), then the weights that give the coefficients of a polynomial from values there."""
    points = np.polynomial.chebyshev.chebpts1(_TERMS)
    weights = np.linalg.inv(np.polynomial.polynomial.polyvander(points, _TERMS - 1))
    return tuple(tuple(row.tolist()) for row in ((points + 1) / 2, *weights))


class ChangingRate:
    """The table of a rate, as a declaration reads it, with a state that holds the time of the last event."""

    def __init__(self, family: Family, pieces: Pieces, inputs: Mapping[str, Any]) -> None:
        self.family = family
        self.pieces = pieces
        self.table = inputs[pieces.name]
        self.start: Expr = inputs[f"{pieces.prefix}start"][0]  # The rate at time 0.
        self.now = family.state(0.0)

    def wait(self, inhibition: Callable[[Expr], Expr] | None = None) -> Expr:
        """The wait for the next arrival, which is infinite past the end of the table.

        ``inhibition(wait)`` is at most 0, and is added to the rate.
        """
        last = self._entry(_CANDIDATES, self.pieces.count)

        def candidate(_: Expr, reached: Expr, __: Expr) -> list[Expr]:
            reached = reached + self.family.exponential()
            piece, share = self._place(_CANDIDATES, reached)
            wait = (self._between(_EDGES, piece, share) - self.now).max(0)
            *terms, bound = (self._entry(_COEFFICIENTS + k, piece) for k in range(self.pieces.terms + 1))
            rate = polynomial(terms, 2 * share - 1) + (inhibition(wait) if inhibition else 0.0)
            is_rejected = self.family.uniform() * bound > rate
            return [(reached < last) & is_rejected, reached, (reached < last).where(wait, math.inf)]

        reached = self._between(_CANDIDATES, *self._place(_EDGES, self.now))
        return self.family.loop([1.0, reached, 0.0], candidate)[1]

    def finished(self, wait: Expr, outputs: Outputs) -> Outputs:
        """Move on by ``wait``. The ``outputs`` become NaN if it or the table is, and do not end early."""
        self.family.advance(self.now, self.now + wait)
        is_valid = (self.now >= 0) & (self.start == self.start)
        return {name: node("guard", value, is_valid) for name, value in outputs.items()}  # type: ignore[arg-type]

    def _entry(self, row: int, piece: Expr | int) -> Expr:
        return look_up(self.table, lift(piece) + row * (self.pieces.count + 1))

    def _between(self, row: int, piece: Expr, share: Expr) -> Expr:
        low = self._entry(row, piece)
        return low + share * (self._entry(row, piece + 1) - low)

    def _place(self, row: int, value: Expr) -> tuple[Expr, Expr]:
        """The piece in which a rising ``row`` reaches ``value``, and the share of it that lies before."""
        count = self.pieces.count
        piece = search(self.table, value, row * (count + 1) + 1, count - 1)
        low, high = self._entry(row, piece), self._entry(row, piece + 1)
        return piece, (value < high).where((value - low) / (high - low), 1.0)
