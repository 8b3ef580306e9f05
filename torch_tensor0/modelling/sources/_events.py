"""Processes that are indexed by event, up to a count or up to a horizon."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import (
    MOST_UNCOMPENSATED_STEPS,
    is_small_change,
    needs_compensation,
)
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import may_check, positive
from torch_tensor0.engine.tracing._family import Family, Outputs, discrete
from torch_tensor0.modelling._arguments import argument, grid_points, parameter
from torch_tensor0.modelling._draft import Draft
from torch_tensor0.modelling._source import Grid, Options, Source, Walk, Walker, nan_unless
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling.sources._horizon import (
    MAX_EVENTS,
    MAX_FLOAT32_EVENTS,
    extend_until_past,
    largest,
)
from torch_tensor0.modelling.sources._kernel_laws import LawSpec, law_of
from torch_tensor0.modelling.sources._law_arguments import POISSON, Laws, by_torch, pilot
from torch_tensor0.ops._arguments import as_int_within

# With a count, entries are events. With a horizon they are padded, after a scan has found how many there are.
_BY_COUNT, _PADDED, _SCAN = "count", "horizon", "scan"


class Event(NamedTuple):
    """The wait until the next event, and what comes with it."""

    wait: Expr
    size: Expr | None = None
    label: Expr | None = None


def _next_above(time: Expr, dtype: torch.dtype) -> Expr:
    """The next number of ``dtype``, for a time of at least 0. It is never subnormal."""
    limits = torch.finfo(dtype)
    return (time + limits.tiny) + time * (0.6 * limits.eps)


def _clock(family: Family, wait: Expr, dtype: torch.dtype) -> tuple[Expr, Expr]:
    """The time before and after a wait, which rises however short that is.

    The clock keeps what it is behind or ahead by (Kahan 1965), so it neither stalls nor drifts.
    """
    clock, owed = family.state(0.0), family.state(0.0)
    step = wait + owed
    time = (clock + step).max(_next_above(clock, dtype))
    family.advance_all([clock, owed], [time, (time < math.inf).where(step - (time - clock), 0.0)])
    return clock, time


def _long_sum(family: Family, size: Expr) -> Expr:
    """A running sum that keeps its rounding error, after first steps that are uncompensated bit for bit."""
    total, owed = family.state(0.0), family.state(0.0)
    step = size + owed
    updated = total + step
    # Only then is the error exact, so that the zeros of padding leave the sum as it is.
    is_kept = (family.index >= MOST_UNCOMPENSATED_STEPS) & is_small_change(total, updated - total)
    family.advance_all([total, owed], [updated, is_kept.where(step - (updated - total), 0.0)])
    return total


def next_renewal(family: Family, waits: LawSpec, sizes: LawSpec, inputs: Mapping[str, Any]) -> Event:
    """The next event of a process whose waits and sizes are all independent."""
    wait = inputs["wait"] if by_torch(waits) else law_of(waits, inputs).draw(family)
    if not sizes or (by_torch(sizes) and "size" not in inputs):
        return Event(wait)
    return Event(wait, inputs["size"] if by_torch(sizes) else law_of(sizes, inputs).draw(family))


class Entries(NamedTuple):
    """The option that says which entries a program of events gives."""

    mode: str
    dtype: torch.dtype = torch.float32  # Of the times, which must rise in it.
    is_long: bool = False  # There are so many that the sum of the sizes keeps its rounding error.


def event_outputs(family: Family, event: Event, entries: Entries, inputs: Mapping[str, Any]) -> Outputs:
    """Declare a program that takes a step for each ``event``."""
    clock, time = _clock(family, event.wait, entries.dtype)
    if entries.mode == _BY_COUNT:
        is_inside, times = lift(1.0), clock
    else:
        is_inside = discrete(time <= inputs["t_max"], time, inputs["t_max"])
        times = family.holding(is_inside.where(time, math.inf))
    if entries.mode == _SCAN:
        return {"count": family.running_sum(is_inside), "progress": clock / inputs["t_max"]}
    if event.size is not None:
        size = is_inside.where(event.size, 0.0)
        sums = _long_sum(family, size) if entries.is_long else family.running_sum(size)
        return {"times": times, "sums": sums, "sizes": family.holding(size)}
    if event.label is not None:
        label = family.state(-1.0)
        family.advance(label, is_inside.where(event.label, -1.0))
        return {"times": times, "labels": label}
    return {"times": times}


def event_count() -> Any:
    """The argument ``n`` of a model of events."""
    return grid_points("The number of entries, the origin among them. Give it or ``t_max``.", default=None)


def event_horizon() -> Any:
    """The argument ``t_max`` of a model of events."""
    return parameter("The time up to which each path has all its events.", positive, default=None)


def most_events() -> Any:
    """The argument ``max_events`` of a model of events."""
    return argument(
        "With ``t_max``: room for this many events, which gives results a fixed width.", default=None
    )


def prepare_events(draft: Draft) -> None:
    """Read the arguments ``n``, ``t_max`` and ``max_events``, which say where the events end."""
    n, t_max, max_events = draft.given["n"], draft.given["t_max"], draft.given["max_events"]
    if (n is None) == (t_max is None) or (n is not None and max_events is not None):
        raise ValueError(
            f"{draft.owner}: give n for a count of entries, or else t_max, perhaps with max_events; "
            f"got n={n!r}, t_max={t_max!r} and max_events={max_events!r}."
        )
    draft.options.setdefault("waits", POISSON)
    draft.options.setdefault("sizes", ())
    draft.options["entries"] = Entries(_PADDED if n is None else _BY_COUNT)
    draft.keep("max_events", _checked_most(draft.owner, max_events), _another_most if n is None else None)


def _checked_most(owner: str, value: Any) -> int | None:
    return None if value is None else as_int_within(f"{owner}: max_events", value, 0, MAX_EVENTS)


def _another_most(values: Values, name: str, value: Any) -> int | None:
    return _checked_most(values.owner, value)


def event_result(by_count: Any, by_horizon: Any) -> Callable[[list[Tensor], Options], Any]:
    """The ``_result`` hook for the named tuples ``by_count`` and ``by_horizon``. None gives the times."""

    def result(outputs: list[Tensor], options: Options) -> Any:
        kind = by_count if options["entries"].mode == _BY_COUNT else by_horizon
        if kind is None:
            return outputs[0]
        if "labels" in kind._fields:
            outputs = [outputs[0], outputs[1].nan_to_num(-1).long(), *outputs[2:]]
        return kind(*outputs)

    return result


def event_sources(options: Options) -> list[Source]:
    """The sources of a model whose program is that of ``event_outputs``."""
    return [_EventGrid(options["entries"].mode), _Renewals(options)]


class _Renewals(Laws):
    """Makes the streams ``wait`` and ``size`` for the laws that torch draws."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.mode = options["entries"].mode
        streams = {"wait": by_torch(self.waits), "size": by_torch(self.sizes) and self.mode != _SCAN}
        self.ports = tuple([Port("stream", name) for name, is_streamed in streams.items() if is_streamed])

    def scratch(self, walk: Walk) -> int:
        return 16 * walk.n if self.fallback else 0

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        streams = {}
        if by_torch(self.waits):
            streams["wait"] = self.draw_waits(walk.values, draw, walk.n - 1, self.mode != _BY_COUNT)
        if by_torch(self.sizes) and dict(walk.options)["entries"].mode != _SCAN:
            streams["size"] = self.draw_sizes(walk.values, draw, walk.n - 1)
        return {name: stream.to(draw.dtype) for name, stream in streams.items()}


class _EventGrid(Grid):
    """Points that are events: ``n`` of them, or as many as come before ``t_max``, with their count."""

    variations = ()
    counts_events = True

    def __init__(self, mode: str) -> None:
        self.has_horizon = mode != _BY_COUNT

    def times(self, values: Values) -> Tensor:
        if self.has_horizon:
            raise ValueError(
                f"{values.owner}: times needs a fixed number of entries. Give n instead of t_max."
            )
        return super().times(values)

    def stored_points(self, walk: Walk, take: Walker) -> int:
        if not self.has_horizon:
            return walk.stored_points
        most = walk.values.attributes["max_events"]
        return 2 * (largest(_counts(walk, pilot(walk.values), take)) + 1) if most is None else most + 1

    def single_walk(self, walk: Walk, draw: Draw) -> tuple[Walk, Draw]:
        _require_distinct_times(walk.values, walk.n - 1, "n", walk.n)
        return _in_mode(_BY_COUNT, walk, draw)

    def outputs(self, walk: Walk, draw: Draw, take: Walker) -> list[Tensor]:
        if not self.has_horizon:
            return super().outputs(walk, draw, take)
        counts, most = _counts(walk, draw, take), walk.values.attributes["max_events"]
        if most is None:
            return [*take(*_in_mode(_PADDED, walk._replace(n=largest(counts) + 1), draw)), counts]
        if may_check(counts) and largest(counts) > most:
            raise ValueError(f"{walk.values.owner}: a path has more than max_events={most} events. Raise it.")
        times, *rest = take(*_in_mode(_PADDED, walk._replace(n=most + 1), draw))
        fits = counts <= most
        return [times * nan_unless(fits).to(times.dtype).unsqueeze(-1), *rest, counts.where(fits, -1)]


def _in_mode(mode: str, walk: Walk, draw: Draw) -> tuple[Walk, Draw]:
    is_long = False  # A branch makes it a constant under torch.compile, where n may be symbolic.
    if mode != _SCAN and needs_compensation(walk.n, draw.dtype):
        is_long = True
    options = (("entries", Entries(mode, draw.dtype, is_long)),)
    # A scan, a count and a horizon run for different lengths, and must find the same times.
    return walk._replace(options=options), draw._replace(may_compensate=False)


def _counts(walk: Walk, draw: Draw, take: Walker) -> Tensor:
    """The number of each path's events before the horizon."""
    fixed = walk._replace(inputs={name: value.detach() for name, value in walk.inputs.items()})

    def scan(events: int) -> tuple[Tensor, Tensor]:
        count, progress = take(*_in_mode(_SCAN, fixed._replace(n=events + 1, columns=[events]), draw))
        return count.squeeze(-1).nan_to_num(-1).long(), progress

    most = walk.values.attributes["max_events"]
    if most is not None:
        _require_distinct_times(walk.values, most, "max_events", most)
        return scan(most + 1)[0]
    counts = extend_until_past(scan, (MAX_FLOAT32_EVENTS if draw.dtype == torch.float32 else MAX_EVENTS) + 1)
    _require_distinct_times(walk.values, largest(counts), "t_max", walk.inputs["t_max"])
    return counts


def _require_distinct_times(values: Values, events: int, name: str, value: int | Tensor) -> None:
    if values.dtype == torch.float32 and events > MAX_FLOAT32_EVENTS:
        shown = value.tolist() if isinstance(value, Tensor) else value
        raise ValueError(
            f"{values.owner}: with {name}={shown} a path may have more than {MAX_FLOAT32_EVENTS} events, and "
            "float32 times are too coarse to hold their waits. Pass dtype=torch.float64."
        )
