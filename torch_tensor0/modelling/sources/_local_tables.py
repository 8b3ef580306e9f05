"""The tables that a local volatility model reads: its forwards, and its volatility by step and by node."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._curve_reading import call_on_times, grid_of
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._term_structure import structure_from
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import VALID
from torch_tensor0.modelling.sources._dupire import (
    NODES,
    local_volatilities,
    node_width,
    nodes,
    refuse_arbitrage,
    refuse_quoted_arbitrage,
)
from torch_tensor0.modelling.sources._forwards import Forward
from torch_tensor0.modelling.sources._market_arguments import IMPLIED, LOCAL, QUOTES
from torch_tensor0.modelling.sources._smiles import (
    QUOTE_PARTS,
    FunctionSmiles,
    QuotedSmiles,
    quoted_smiles,
    rises_from_zero,
)

# A gradient holds the table once for each replicate, so on a long grid neighbouring steps share a row.
_MOST_ROWS, _MOST_ENTRIES = 512, 1 << 21
_LAYOUT = ("assets", "surfaces", "rates", "points", "stride")


def steps_in_a_row(n: int, assets: int) -> int:
    """How many steps share each row of the table of volatilities."""
    return math.ceil(max(n - 1, 1) / min(_MOST_ROWS, _MOST_ENTRIES // (NODES * max(assets, 1))))


class Market:
    """A model's market data in float64. The last of the batch axes of each result runs over assets."""

    def __init__(self, layout: tuple[Any, ...], functions: tuple[Any, ...], given: Tables) -> None:
        self._assets, self._surfaces, self._rates, n, stride = layout
        self._functions, self._given = functions, given
        # Even a single point gets a step, since no table is empty.
        self.grid = grid_of(max(n, 2), given).unsqueeze(-2)
        self.starts = self.grid[..., :-1:stride]
        self.ends = torch.cat([self.grid[..., stride:-1:stride], self.grid[..., -1:]], -1)
        self.width = node_width(self.grid[..., -1:])

    def forward(self, group: slice) -> Forward:
        """The forward of a ``group`` of assets."""
        given = self._given
        spot = self._by_asset(given["s0"].unsqueeze(-1))[..., group, :]
        if "dividend_times" not in given:
            return Forward(spot, partial(self._growth, group))
        amounts = self._by_asset(given["dividend_amounts"])[..., group, :]
        return Forward(spot, partial(self._growth, group), (given["dividend_times"].unsqueeze(-2), amounts))

    def groups(self) -> Iterator[tuple[slice, tuple[tuple[str, str], ...]]]:
        """The assets whose tables are made together, with their surfaces. That saves launches on a GPU."""
        forms = [
            (kind, *[self._given[f"{name}_{part}"].shape for part in QUOTE_PARTS])
            for name, kind in self._surfaces
            if kind not in (IMPLIED, LOCAL)
        ]
        if len(self._surfaces) == 1 or forms == forms[:1] * len(self._surfaces) != []:
            yield slice(None), self._surfaces
        else:
            for index, surface in enumerate(self._surfaces):
                yield slice(index, index + 1), (surface,)

    def quotes(self, surfaces: tuple[tuple[str, str], ...]) -> list[Tensor]:
        """The strikes, times and volatilities of ``surfaces`` of one shape."""
        strikes, times, volatilities = (
            [self._given[f"{name}_{part}"] for name, _ in surfaces] for part in QUOTE_PARTS
        )
        rows = (
            torch.stack(strikes, -2).unsqueeze(-2) if surfaces[0][1] == QUOTES else torch.stack(strikes, -3)
        )
        return [rows, torch.stack(times, -2), torch.stack(volatilities, -3)]

    def smiles(
        self, forward: Forward, surfaces: tuple[tuple[str, str], ...]
    ) -> QuotedSmiles | FunctionSmiles:
        name, kind = surfaces[0]
        if kind == IMPLIED:
            return FunctionSmiles(forward, self._function(name))
        return quoted_smiles(forward, *self.quotes(surfaces))

    def volatilities(self, group: slice, surfaces: tuple[tuple[str, str], ...]) -> tuple[Tensor, Tensor]:
        """A group's local volatility by row and node, and whether its market data are sound."""
        forward, y, (name, kind) = self.forward(group), nodes(self.width), surfaces[0]
        if kind == LOCAL:
            middles = (self.starts + self.ends) / 2
            points = torch.broadcast_tensors(middles.unsqueeze(-1), forward.strikes(y.unsqueeze(-2), middles))
            table = self._function(name)(*points)
            return table, table.isfinite().flatten(-2).all(-1)
        steps = self.smiles(forward, surfaces).over(self.starts, self.ends, y)
        table, is_sound = local_volatilities(steps, self.ends - self.starts)
        if kind != IMPLIED:  # They may have been changed in place.
            strikes, times, volatilities = (each.detach() for each in self.quotes(surfaces))
            is_ordered = rises_from_zero(strikes).all(-1) & rises_from_zero(times)
            is_sound = is_sound & is_ordered & (volatilities.amin((-1, -2)) > 0)
        return table, is_sound

    def refuse_flaws(self, owner: str) -> None:
        """Raise an error that says where the market data contradict each other."""
        if not (self.forward(slice(None)).split(self.grid[..., :1])[0] > 0).all():
            raise ValueError(f"{owner}: the dividends are worth s0 or more today. Give them in units of s0.")
        for index, surface in enumerate(self._surfaces):
            group = slice(None) if len(self._surfaces) == 1 else slice(index, index + 1)
            forward, subject = self.forward(group), f"{owner}: {surface[0]}"
            if surface[1] == LOCAL:
                if not self.volatilities(group, (surface,))[1].all():
                    raise ValueError(f"{subject} is not finite at some prices. Bound it, as with clamp.")
                continue
            smiles = self.smiles(forward, (surface,))
            if isinstance(smiles, QuotedSmiles):
                refuse_quoted_arbitrage(subject, forward, smiles, self.quotes((surface,))[0])
            steps = smiles.over(self.starts, self.ends, nodes(self.width))
            refuse_arbitrage(subject, forward, steps, self.starts, self.ends)

    def _by_asset(self, rows: Tensor) -> Tensor:
        return rows if self._assets else rows.unsqueeze(-2)

    def _function(self, name: str) -> Any:
        return partial(call_on_times, name, self._functions[[own for own, _ in self._surfaces].index(name)])

    def _integral(self, which: tuple[str, tuple[int, ...]], t: Tensor) -> Tensor:
        name, powers = which
        if powers:
            return structure_from(self._given, powers, t.device, f"{name}_").with_axes(2).integral(t)
        rate = self._given[name].unsqueeze(-1)
        return (self._by_asset(rate) if name == "q" else rate.unsqueeze(-1)) * t

    def _growth(self, group: slice, t: Tensor) -> Tensor:
        rate, yields = self._rates[0], self._rates[1:]
        if len(yields) > 1:
            rows = t.expand(*t.shape[:-2], len(yields[group]), -1).split(1, -2)
            each = [self._integral(own, row) for own, row in zip(yields[group], rows, strict=True)]
            paid = torch.cat(torch.broadcast_tensors(*each), -2)
        else:
            paid = self._integral(yields[0], t)
            paid = paid if yields[0][1] else paid[..., group, :]
        return (self._integral(rate, t) - paid).exp()


def _tables(layout: tuple[Any, ...], *functions: Any, **given: Tensor) -> Tables:
    market = Market(layout, functions, given)
    scales, floors = market.forward(slice(None)).split(market.grid)
    tables, flags = zip(*[market.volatilities(*group) for group in market.groups()], strict=True)
    table = torch.cat(torch.broadcast_tensors(*tables), -3) if len(tables) > 1 else tables[0]
    is_valid = (scales > 0).flatten(-2).all(-1)
    for is_sound in flags:
        is_valid = is_valid & is_sound.all(-1)
    found = {"volatilities": table.flatten(-3), "width": market.width[..., 0], "scales": scales.flatten(-2)}
    if "dividend_times" in given:
        found["floors"] = floors.flatten(-2)
    return found | {VALID: is_valid.unsqueeze(-1)}


class LocalTables(Source):
    """Gives ``volatilities`` by asset, row and node, and ``scales`` and ``floors`` by asset and point."""

    def __init__(self, options: Options) -> None:
        self.layout = tuple([options[name] for name in _LAYOUT])
        assets, points = max(options["assets"], 1), max(options["points"], 2)
        rows = math.ceil((points - 1) / options["stride"])
        levels = ("scales", "floors") if options["has_dividends"] else ("scales",)
        self.ports = (
            Port("param", "volatilities", assets * rows * NODES),
            Port("param", "width", 1),
            *[Port("param", name, assets * points) for name in levels],
        )

    def options_on_grid(self, n: int) -> Options:
        return {"points": n, "stride": steps_in_a_row(n, self.layout[_LAYOUT.index("assets")])}

    def tables(self, values: Values) -> Tables:
        return values.tabulate(_tables, (self.layout, *self._functions(values)), *self._names(values))

    def market(self, values: Values) -> Market:
        given = {name: values.tensors[name].to(values.device, torch.float64) for name in self._names(values)}
        return Market(self.layout, self._functions(values), given)

    def _functions(self, values: Values) -> tuple[Any, ...]:
        return tuple([values.attributes.get(name) for name, _ in self.layout[1]])

    def _names(self, values: Values) -> list[str]:
        return [name for name in values.tensors if name != "rho" and name not in values.variant.extras]
