"""The inputs of a program that are not parameters, and the grid that the program walks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID, Variant
from torch_tensor0.ops._arguments import constant
from torch_tensor0.ops._library import native

# What decides the program of a model, such as its scheme, by name.
Options: TypeAlias = Mapping[str, Any]


class Walk(NamedTuple):
    """One run of a model's program: over ``n`` points, of which ``columns`` are stored, or all if None."""

    values: Values
    inputs: Tables  # The parameters and tables, with the batch shape flattened to one axis.
    n: int
    columns: list[int] | None
    options: tuple[tuple[str, Any], ...] = ()  # Those that it changes.

    @property
    def stored_points(self) -> int:
        return self.n if self.columns is None else len(self.columns)


# It takes a walk for the paths of a draw, and gives the outputs of the program.
Walker: TypeAlias = Callable[[Walk, Draw], list[Tensor]]


class Source:
    """Makes inputs of a model's program with torch. It is built from options alone, and holds no tensor."""

    ports: tuple[Port, ...] = ()  # The inputs that it adds to the program.
    names: tuple[str, ...] = ()  # The parameters that its tables are made of, if it lists them.
    conditions: tuple[Condition, ...] = ()  # What it asks of the parameters.
    # The width of each parameter that it reads itself: 1 if a port takes its name, and 0 to leave it out.
    widths: Mapping[str, int] = {}
    most_points: int = native.MAX_GRID_POINTS
    fallback: str | None = None  # Why it is a part of the model that no kernel runs.
    has_lifted_kernel = False  # Its exponentials stand in for a kernel, so finer steps leave an error.
    grid_arrays: tuple[str, ...] = ()  # Its parameters that have a value for each step or point, or only one.

    def options_on_grid(self, n: int) -> Options:
        """The options that follow the number of points, as they would be for ``n``."""
        return {}

    def limits(self, n: int) -> tuple[Condition, ...]:
        """Conditions that depend on the number of points. They are checked only where values can be read."""
        return ()

    def tables(self, values: Values) -> Tables:
        """What a call computes once from the parameters. Each table has one axis after the batch axes.

        One named ``VALID`` says whether the conditions hold that are marked ``is_tabulated``.
        """
        return {}

    def for_each_step(self, n: int, parameters: Tables) -> Tables:
        """If it ``follows`` a variant, the tables for ``parameters`` whose last batch axis is the steps."""
        raise NotImplementedError

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        """The inputs for the paths of one chunk."""
        return {}

    def follows(self, variant: Variant) -> bool:
        """Whether its ports get a value for each step, as parameters that they follow have in ``variant``."""
        return False

    def scratch(self, walk: Walk) -> int:
        """The most values that one path holds at once in the streams and in their gradients."""
        return 0


class Table(Source):
    """The tables ``make(*settings, n, **parameters)`` for the parameters ``names``, which fill ``ports``."""

    def __init__(
        self,
        make: Callable[..., Tables],
        names: tuple[str, ...],
        *ports: Port,
        settings: tuple[Any, ...] = (),
        takes_n: bool = True,
    ) -> None:
        self.make = make
        self.names = names
        self.ports = ports
        self.settings = settings
        self.takes_n = takes_n

    def tables(self, values: Values) -> Tables:
        settings = (*self.settings, values.n) if self.takes_n else self.settings
        return values.tabulate(self.make, settings, *self.names)


class InstantTable(Table):
    """Tables that follow the values of the parameters at one time, as a Cholesky factor does.

    So those parameters may change with time, and the tables are then made for each step.
    """

    def follows(self, variant: Variant) -> bool:
        is_refused = set(self.names) & {*variant.per_path, *["t"] * variant.is_uneven}  # By ``tabulate``.
        return bool(set(self.names) & set(variant.per_step)) and not is_refused

    def for_each_step(self, n: int, parameters: Tables) -> Tables:
        """The tables for ``parameters`` whose last batch axis runs over the steps."""
        return self.make(*self.settings, *[n] * self.takes_n, **parameters)


class SplitSteps(NamedTuple):
    """The steps of a program that walks more points than the grid has."""

    times: Tensor  # Of all those points, in float64.
    parents: Tensor  # For each step, the step of the grid that it is a part of.


class Grid(Source):
    """What the points of a model's results are. By default they are ``n`` times over ``[0, t]``."""

    variations: tuple[str, ...] = ("PerStep", "PerPath", "times", "statistics", "sampler", "noise")
    counts_events = False  # Its points are events at random times.
    has_horizon = False  # Each path has as many events as fall before a horizon.
    # What the times of an uneven grid have to meet.
    order = Condition(
        (GRID,),
        "(the argument times) must start at 0 and rise",
        lambda grid: (grid[..., 0] == 0) & (grid.diff() > 0).all(-1) & grid.isfinite().all(-1),
        is_whole=True,
    )

    def times(self, values: Values) -> Tensor:
        """The times of the points. A series, which has no horizon, counts from 0."""
        if values.variant.is_uneven:
            return values.tensors[GRID].to(values.device, values.dtype)
        if "t" not in values.tensors:
            return torch.arange(values.n, dtype=values.dtype, device=values.device)
        return values.even_times(values.tensors["t"], 0, values.n - 1)

    def split_steps(self, values: Values) -> SplitSteps | None:
        """The steps that a program takes, unless they are those of the grid."""
        return None

    def needs_float64(self, n: int, dtype: torch.dtype) -> bool:
        """Whether steps in ``dtype`` would be too coarse on ``n`` points, even with compensated sums."""
        return False

    def single_walk(self, walk: Walk, draw: Draw) -> tuple[Walk, Draw]:
        """The one walk that gives the points that ``walk`` asks for, on a grid without a horizon."""
        return walk, draw

    def outputs(self, walk: Walk, draw: Draw, take: Walker) -> list[Tensor]:
        """The outputs at the points that ``walk`` asks for, from as many walks as this grid needs."""
        return take(*self.single_walk(walk, draw))

    def stored_points(self, walk: Walk, take: Walker) -> int:
        """About how many points ``outputs`` has for each path."""
        return walk.stored_points


def selected(outputs: list[Tensor], columns: list[int] | None) -> list[Tensor]:
    """Each output at the entries ``columns`` of its last axis, or whole for None."""
    if columns is None:
        return outputs
    order = constant(columns, torch.int64, outputs[0].device)
    return [output.index_select(-1, order) for output in outputs]


def nan_unless(valid: Tensor) -> Tensor:
    """A factor of 1 where ``valid`` and else NaN, which spreads to values and gradients alike."""
    return torch.where(valid, 1.0, torch.nan)
