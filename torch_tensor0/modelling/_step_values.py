"""Reads the parameters that change with time at each step, whether they are numbers, vectors or matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._curve_reading import MIDDLES, gives_arrays, read_arrays, read_curve
from torch_tensor0.modelling._rates import function_of_time, listed_structures
from torch_tensor0.modelling._source import Grid
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID


class StepValues:
    """The parameters of one call in float64, each with an axis for the steps before the axes of its own."""

    def __init__(self, values: Values, grid: Grid, exact: Tables) -> None:
        self.values = values
        self.exact = exact
        self.split = grid.split_steps(values)
        self.changing = {name: self._read(name) for name in values.variant.per_step}

    def own_shape(self, name: str) -> tuple[int, ...]:
        """The shape of the parameter ``name`` in one step."""
        shape = self.values.shapes.get(name, ())
        return shape[1:] if name in self.values.variant.varying else shape

    def aligned(self, names: Sequence[str]) -> Tables:
        """The parameters, so that the steps are the last axis of a batch. Steady ones have one."""
        return {
            name: self.changing[name]
            if name in self.changing
            else self.exact[name].unsqueeze(-1 - len(self.own_shape(name)))
            for name in names
        }

    def _read(self, name: str) -> Tensor:
        values, own = self.values, self.own_shape(name)
        function = function_of_time(values, name)
        if function is None:
            given = self.exact[name].flatten(-len(own)).mT if own else self.exact[name]
            table = read_curve(name, MIDDLES, values.n, None, **{name: given})[name]
            table = table if self.split is None else table.index_select(-1, self.split.parents)
            return table.mT.unflatten(-1, own) if own else table
        n, timing = self._timing()
        if own and (structures := listed_structures(values, name)):
            tables = [read_curve(name, MIDDLES, n, each, **timing)[name] for each in structures]
            return torch.stack(torch.broadcast_tensors(*tables), -1)
        if own and gives_arrays(name, function, values.device):
            return read_arrays(f"{values.owner}: {name}", own, n, function, timing)
        table = read_curve(name, MIDDLES, n, function, **timing)[name]
        return table.reshape(*table.shape, *[1] * len(own)).expand(*table.shape, *own)

    def _timing(self) -> tuple[int, Tables]:
        """The number of points that a program walks, and their times or their horizon."""
        if self.split is not None:
            return len(self.split.times), {GRID: self.split.times}
        n, timing = self.values.n, {name: self.exact[name] for name in (GRID, "t") if name in self.exact}
        return n, timing or {"t": self.values.like.new_full((), n - 1.0).double()}
