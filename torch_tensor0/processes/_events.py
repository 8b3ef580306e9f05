"""Processes that are indexed by event, up to a count or up to a horizon."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import MOST_PLAIN_STEPS, is_small_change, needs_compensation
from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, may_check, positive
from torch_tensor0.engine.tracing._family import Family, Outputs, discrete
from torch_tensor0.modelling._compiled import program_of
from torch_tensor0.modelling._parameters import Shapes, Value, default
from torch_tensor0.modelling.sources._horizon import (
    MAX_EVENTS,
    MAX_FLOAT32_EVENTS,
    extend_until_past,
    largest,
)
from torch_tensor0.modelling.sources._kernel_laws import LawSpec, law_of
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._law_arguments import POISSON, LawArgument, WithLaws, by_torch
from torch_tensor0.processes._pipeline import nan_unless
from torch_tensor0.processes._process import Common
from torch_tensor0.sampling._chunks import within_budget

# With a count, entries are events. With a horizon they are padded, after a scan has found how many there are.
_BY_COUNT, _PADDED, _SCAN = "count", "horizon", "scan"


class Events(NamedTuple):
    """Times from 0, padded with infinity, and the number of events after that origin."""

    times: Tensor
    count: Tensor  # type: ignore[assignment]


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
    """A running sum that starts as a plain one does, bit for bit, and then keeps its rounding error."""
    total, owed = family.state(0.0), family.state(0.0)
    step = size + owed
    updated = total + step
    # Only then is the error exact, so that the zeros of padding leave the sum as it is.
    is_kept = (family.index >= MOST_PLAIN_STEPS) & is_small_change(total, updated - total)
    family.advance_all([total, owed], [updated, is_kept.where(step - (updated - total), 0.0)])
    return total


class EventProcess(WithLaws):
    """A subclass declares one event. ``_results`` has the types of a count's and a horizon's results."""

    _variations: ClassVar[tuple[str, ...]] = ()
    _next_event: ClassVar[Callable[..., Event]]
    _results: ClassVar[tuple[Any, Any]] = (None, Events)

    def __init__(
        self,
        n: int | None,
        t_max: Value | None,
        max_events: int | None,
        parameters: dict[str, Any],
        common: Common,
        waits: LawArgument | None = None,
        sizes: LawArgument | None = None,
        shapes: Shapes | None = None,
    ) -> None:
        owner = type(self).__name__
        if (n is None) == (t_max is None) or (n is not None and max_events is not None):
            raise ValueError(
                f"{owner}: give n for a count of entries, or else t_max, perhaps with max_events; "
                f"got n={n!r}, t_max={t_max!r} and max_events={max_events!r}."
            )
        options = {"waits": waits.spec if waits else POISSON, "sizes": sizes.spec if sizes else ()}
        parameters = parameters | (waits.parameters if waits else {}) | (sizes.parameters if sizes else {})
        if t_max is not None:
            parameters["t_max"] = t_max
        super().__init__(
            default(n, 1),
            parameters,
            options | {"mode": _PADDED if n is None else _BY_COUNT},
            shapes,
            **common,
        )
        self.max_events = (
            None if max_events is None else as_int_within(f"{owner}: max_events", max_events, 0, MAX_EVENTS)
        )
        self._adopt(waits, sizes)

    @property
    def times(self) -> Tensor:
        """The numbers of the entries."""
        self._require_count("times")
        return super().times

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        return super()._conditions(*options) + positive("t_max")

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        streams = {"wait": by_torch(options[0]), "size": by_torch(options[1]) and options[2] != _SCAN}
        return tuple(Port("stream", name) for name, is_streamed in streams.items() if is_streamed)

    def _require_count(self, what: str) -> None:
        if self._options["mode"] != _BY_COUNT:
            raise ValueError(
                f"{type(self).__name__}: {what} needs a fixed number of entries. Give n instead of t_max."
            )

    def _most_events(self) -> int:
        return MAX_FLOAT32_EVENTS if self.dtype == torch.float32 else MAX_EVENTS

    def _require_distinct_times(self, events: int, name: str, value: int | Tensor) -> None:
        if self.dtype == torch.float32 and events > MAX_FLOAT32_EVENTS:
            shown = value.tolist() if isinstance(value, Tensor) else value
            raise ValueError(
                f"{type(self).__name__}: with {name}={shown} a path may have more than {MAX_FLOAT32_EVENTS} "
                "events, and float32 times are too coarse to hold their waits. Pass dtype=torch.float64."
            )

    def _columns(self, at: Any) -> list[int] | None:
        if at is not None:
            self._require_count(f"at={at!r}")
        return super()._columns(at)

    def _pack(self, outputs: list[Tensor]) -> Any:
        result = self._results[0 if self._options["mode"] == _BY_COUNT else 1]
        if result is not None and "labels" in result._fields:
            outputs = [outputs[0], outputs[1].nan_to_num(-1).long(), *outputs[2:]]
        return outputs[0] if result is None else result(*outputs)

    def _path_values(self, columns: list[int] | None) -> int:
        if self._options["mode"] == _BY_COUNT:
            return super()._path_values(columns)
        if self.max_events is not None:
            return self._program()[2] * (self.max_events + 1)
        return self._program()[2] * 2 * (largest(self._counts(*self._inputs(), self._pilot())) + 1)

    def _sample_within_budget(
        self, inputs: Tables, batch: torch.Size, draw: Draw, columns: list[int] | None
    ) -> list[Tensor]:
        if self._options["mode"] == _BY_COUNT:
            self._require_distinct_times(self.n - 1, "n", self.n)
            return self._entries(inputs, batch, draw, self.n, columns, _BY_COUNT)
        counts = self._counts(inputs, batch, draw)
        if self.max_events is None:
            return [*self._entries(inputs, batch, draw, largest(counts) + 1, None, _PADDED), counts]
        if may_check(counts) and largest(counts) > self.max_events:
            raise ValueError(
                f"{type(self).__name__}: a path has more than max_events={self.max_events} events. Raise it."
            )
        times, *rest = self._entries(inputs, batch, draw, self.max_events + 1, None, _PADDED)
        fits = counts <= self.max_events
        return [times * nan_unless(fits).to(times.dtype).unsqueeze(-1), *rest, counts.where(fits, -1)]

    def _counts(self, inputs: Tables, batch: torch.Size, draw: Draw) -> Tensor:
        fixed = {name: value.detach() for name, value in inputs.items()}

        def scan(events: int) -> tuple[Tensor, Tensor]:
            count, progress = self._entries(fixed, batch, draw, events + 1, [events], _SCAN)
            return count.squeeze(-1).nan_to_num(-1).long(), progress

        if self.max_events is not None:
            self._require_distinct_times(self.max_events, "max_events", self.max_events)
            return scan(self.max_events + 1)[0]
        counts = extend_until_past(scan, self._most_events() + 1)
        self._require_distinct_times(largest(counts), "t_max", inputs["t_max"])
        return counts

    def _entries(
        self, inputs: Tables, batch: torch.Size, draw: Draw, n: int, columns: list[int] | None, mode: str
    ) -> list[Tensor]:
        waits, sizes = self._options["waits"], self._options["sizes"]
        is_long = False  # A branch makes it a constant under torch.compile, where n may be symbolic.
        if sizes and mode != _SCAN and needs_compensation(n, self.dtype):
            is_long = True
        program = program_of(type(self), self._widths, (waits, sizes, mode, self.dtype, is_long))

        # A scan, a count and a horizon run for different lengths, and must find the same times.
        draw = draw._replace(may_compensate=False)

        def sample(part: Draw) -> list[Tensor]:
            streams = {}
            if "wait" in program[1]:
                streams["wait"] = self._torch_waits(part, n - 1, mode != _BY_COUNT).to(self.dtype)
            if "size" in program[1]:
                streams["size"] = self._torch_sizes(part, n - 1).to(self.dtype)
            return self._run_program(program, {**inputs, **streams}, part, n, columns)

        if not (by_torch(waits) or by_torch(sizes)):
            return sample(draw)
        return within_budget(
            sample, draw, batch, 16 * n, program[2] * (n if columns is None else len(columns))
        )

    @staticmethod
    def _next_renewal(family: Family, waits: LawSpec, sizes: LawSpec, inputs: Mapping[str, Any]) -> Event:
        wait = inputs["wait"] if by_torch(waits) else law_of(waits, inputs).draw(family)
        if not sizes or (by_torch(sizes) and "size" not in inputs):
            return Event(wait)
        return Event(wait, inputs["size"] if by_torch(sizes) else law_of(sizes, inputs).draw(family))

    @classmethod
    def _declare(
        cls,
        family: Family,
        waits: LawSpec,
        sizes: LawSpec,
        mode: str,
        dtype: torch.dtype = torch.float32,
        is_long: bool = False,
        **inputs: Any,
    ) -> Outputs:
        event = cls._next_event(family, waits, sizes, inputs)
        clock, time = _clock(family, event.wait, dtype)
        if mode == _BY_COUNT:
            is_inside, times = lift(1.0), clock
        else:
            is_inside = discrete(time <= inputs["t_max"], time, inputs["t_max"])
            times = family.holding(is_inside.where(time, math.inf))
        if mode == _SCAN:
            return {"count": family.running_sum(is_inside), "progress": clock / inputs["t_max"]}
        if event.size is not None:
            size = is_inside.where(event.size, 0.0)
            sums = _long_sum(family, size) if is_long else family.running_sum(size)
            return {"times": times, "sums": sums, "sizes": family.holding(size)}
        if event.label is not None:
            label = family.state(-1.0)
            family.advance(label, is_inside.where(event.label, -1.0))
            return {"times": times, "labels": label}
        return {"times": times}
