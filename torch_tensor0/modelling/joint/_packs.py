"""Many single numbers as a few inputs. A kernel with its derivatives has room for about 50."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch

from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.modelling._source import Source
from torch_tensor0.modelling._values import Values

# The name of each input, with the parameters that are its entries.
Packs: TypeAlias = tuple[tuple[str, tuple[str, ...]], ...]


class Packed(Source):
    """Gives a program the inputs ``packs`` in place of the parameters in them."""

    def __init__(self, packs: Packs) -> None:
        self.packs = packs
        self.ports = tuple([Port("param", pack, len(names)) for pack, names in packs])
        self.widths = {name: 0 for _, names in packs for name in names}

    def tables(self, values: Values) -> Tables:
        tables = {}
        for pack, names in self.packs:
            entries = [values.tensors[name].to(values.device, torch.float64) for name in names]
            tables[pack] = torch.stack(torch.broadcast_tensors(*entries), -1)
        return tables


def unpacked(packs: Packs, inputs: Mapping[str, Any], conditions: Sequence[Condition]) -> dict[str, Any]:
    """The ``inputs`` of a declaration with the parameters in ``packs``, which are NaN unless valid."""
    entries = {name: entry for pack, names in packs for name, entry in zip(names, inputs[pack], strict=True)}
    checks = [
        each.holds(*(entries[name] for name in each.names))
        for each in conditions
        if not each.is_whole and set(each.names) <= set(entries)
    ]
    if checks:
        valid = reduce(Expr.__and__, checks)
        entries = {name: node("guard", entry, valid) for name, entry in entries.items()}
    return {**inputs, **entries}
