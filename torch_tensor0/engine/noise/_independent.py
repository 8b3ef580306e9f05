"""A model's draws as a tensor, from a program that draws at the same sites and does nothing else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import needs_compensation, text_to_run
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._nudges import nudged_text
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.operators._operator import paths
from torch_tensor0.engine.tracing._family import Family, Outputs, normals, skip_sites, trace
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._rules import call

# Long rows are padded to a multiple of this, since whole cache lines are the quickest to write.
_LINE_VALUES = 32


def normal(family: Family) -> Expr:
    return family.normal()


@dataclass(frozen=True)
class Normals:
    """The law of an array of normals, at neighbouring sites."""

    size: int

    def __call__(self, family: Family) -> Expr:
        return normals(family, self.size)


def uniform(family: Family) -> Expr:
    return family.uniform()


@lru_cache(maxsize=256)
def _traced(law: Callable[..., Expr], names: tuple[str, ...], site: int) -> str:
    def declare(family: Family, **parameters: Expr) -> Outputs:
        skip_sites(family, site)
        return {"draw": family.holding(law(family, **parameters))}

    return trace(declare, [Port("param", name) for name in names])


@constant_under_compile
def _program(law: Any, names: tuple[str, ...], site: int) -> str:
    return _traced(law, names, site)


def independent_draws(
    law: Callable[..., Expr],
    parameters: Mapping[str, Tensor],
    key: Tensor,
    m: int,
    first_path: int,
    n: int,
    site: int,
    dtype: torch.dtype,
    budget: int,
    nudge: int = 0,
) -> Tensor:
    """What ``law(family, **parameters)`` gives at each of ``n`` steps, drawing from ``site`` on."""
    points = n + 1 if n < 8 * _LINE_VALUES else (n // _LINE_VALUES + 1) * _LINE_VALUES
    inputs = list(parameters.values())
    text = text_to_run(_program(law, tuple(parameters), site), needs_compensation(n, dtype))
    text = nudged_text(text, nudge)
    (draws,) = call(paths, inputs, text, key, inputs, m, first_path, points, None, dtype, budget)
    return draws[..., 1 : n + 1]
