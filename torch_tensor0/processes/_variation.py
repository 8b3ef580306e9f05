"""Runs a variant of a model: its arguments at construction, its inputs, and its walk."""

from __future__ import annotations

import keyword
from collections import namedtuple
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_tensor0.engine._domain import Condition
from torch_tensor0.engine._draw import Draw
from torch_tensor0.engine._sobol import sobol_normals
from torch_tensor0.engine._tables import Tables
from torch_tensor0.engine._variants import UNUSED
from torch_tensor0.processes._chunks import within_budget
from torch_tensor0.processes._curve_reading import MIDDLES, curve_length, read_curve
from torch_tensor0.processes._parameters import Shapes, as_parameter, choose
from torch_tensor0.processes._program_cache import REACHED, STEP, VALID_THROUGHOUT, Variant
from torch_tensor0.processes._statistics import Statistic
from torch_tensor0.processes._varying import PerPath, PerStep

if TYPE_CHECKING:
    from torch_tensor0.processes._process import Process

SAMPLERS = ("independent", "antithetic", "sobol")
GRID = "grid"
# What making Sobol normals holds at once, in float32 copies of them.
_SOBOL_COPIES = 10
RISING_FROM_ZERO = Condition(
    (GRID,),
    "(the argument times) must start at 0 and rise",
    lambda grid: (grid[..., 0] == 0) & (grid.diff() > 0).all(-1) & grid.isfinite().all(-1),
    is_whole=True,
)


def check_name(owner: str, name: Any, taken: Any) -> None:
    """It becomes an attribute, and a word of a program's text."""
    if (
        not (isinstance(name, str) and name.isascii() and name.isidentifier())
        or name[0] == "_"
        or keyword.iskeyword(name)
    ):
        raise ValueError(
            f"{owner}: {name!r} cannot be a name. Use letters, digits and underscores, a letter first."
        )
    if name in taken:
        raise ValueError(f"{owner}: the name {name!r} is taken. Choose another.")


def is_varying(value: Any) -> bool:
    return isinstance(value, (PerStep, PerPath)) or callable(value)


def vary(
    owner: str,
    n: int,
    parameters: dict[str, Any],
    shapes: dict[str, tuple[int, ...]],
    times: Any,
    statistics: Any,
    sampler: Any,
    reserved: Any,
) -> tuple[Variant, dict[str, Any]]:
    """The variant, and the parameters that are functions. It rewrites ``parameters`` and ``shapes``."""
    specs = []
    extras: dict[str, Any] = {}
    if not isinstance(statistics or {}, Mapping) or not all(
        isinstance(s, Statistic) for s in (statistics or {}).values()
    ):
        raise TypeError(f"{owner}: statistics must be like {{'high': RunningMax()}}, got {statistics!r}.")
    for name, statistic in (statistics or {}).items():
        check_name(owner, name, ())
        specs.append(statistic._spec(name))
        for own, value in statistic._parameters(name).items():
            check_name(owner, own, (*parameters, *extras, *reserved))
            extras[own] = value
    parameters |= extras

    per_step, per_path, functions = [], [], {}
    for name, value in list(parameters.items()):
        if isinstance(value, PerPath):
            own, values = shapes.get(name, ()), as_parameter(owner, name, value.values)
            if not isinstance(values, Tensor) or values.dim() <= len(own):
                raise ValueError(
                    f"{owner}: PerPath of {name} needs an axis for the paths, got {value.values!r}."
                )
            parameters[name], shapes[name] = value.values, (values.shape[-1 - len(own)], *own)
            per_path.append(name)
        elif is_varying(value):
            if name in shapes or name == "t":
                raise ValueError(
                    f"{owner}: {name} cannot change with time. Only a parameter that is one number can."
                )
            per_step.append(name)
            if isinstance(value, PerStep):
                parameters[name], shapes[name] = (
                    value.values,
                    (curve_length(owner, name, value.values, n, MIDDLES),),
                )
            else:
                functions[name] = parameters.pop(name)
    if times is not None:
        if not (isinstance(horizon := parameters.pop("t", None), (int, float)) and horizon == 1):
            raise ValueError(
                f"{owner}: times takes the place of t, so it needs a model with a horizon t that is not "
                "given."
            )
        parameters[GRID], shapes[GRID] = times, (n,)
    sampler = choose(owner, "sampler", sampler, SAMPLERS)
    if per_path and sampler == "antithetic":
        raise ValueError(
            f"{owner}: antithetic twins share their parameters, so {per_path[0]} cannot be PerPath."
        )
    return Variant(
        tuple(per_step), tuple(per_path), times is not None, tuple(specs), tuple(extras), sampler
    ), functions


def own_shapes(variant: Variant, shapes: Shapes) -> Shapes:
    """Those that the model's declaration sees."""
    fixed = {
        name: shape for name, shape in shapes.items() if name not in (*variant.per_step, *variant.per_path)
    }
    return fixed | {name: shapes[name][1:] for name in variant.per_path if shapes[name][1:]}


def varied_tables(process: Process, values: Tables) -> Tables:
    """What replaces or joins the parameters, each with one last axis after the batch."""
    variant = process._variant
    tables: Tables = {}
    exact = {name: value.to(process.device, torch.float64) for name, value in values.items()}
    timing = {name: exact[name] for name in ("t", GRID) if name in exact} or {
        "t": process._like.new_full((), process.n - 1.0).double()
    }
    for name in variant.per_step:
        given = {name: exact[name]} if name in exact else {}
        tables |= read_curve(
            name, MIDDLES, process.n, None if given else getattr(process, name), **timing, **given
        )
    checks = []
    if variant.is_uneven:
        tables |= {
            STEP: exact[GRID].diff(),
            REACHED: exact[GRID][..., 1:].to(process.dtype),
            "t": exact[GRID][..., -1:],
        }
        checks.append(RISING_FROM_ZERO.holds(exact[GRID]))
    tables |= {name: exact[name].flatten(-len(process._shapes[name])) for name in variant.per_path}
    for condition in process._conditions(*process._options.values()):
        if not condition.is_whole and set(condition.names) <= {*exact, *tables}:
            if set(condition.names) & set(variant.per_step) and set(condition.names) & set(variant.per_path):
                raise ValueError(
                    f"{' and '.join(condition.names)} are checked together, so they must vary in the same "
                    "way."
                )
            if set(condition.names) & {*variant.per_step, *variant.per_path}:
                arguments = [
                    tables[name] if name in tables else exact[name].unsqueeze(-1) for name in condition.names
                ]
                checks.append(condition.holds(*[argument.detach() for argument in arguments]).all(-1))
    valid = reduce(torch.logical_and, checks, process._like.new_ones((), dtype=torch.bool))
    return tables | {VALID_THROUGHOUT: valid.unsqueeze(-1).double()}


def _as_draws(normals: Tensor, kinds: tuple[str, ...], dtype: torch.dtype) -> Tensor:
    """A row that stands for a uniform or an exponential keeps its quantile."""
    if all(kind == "normal" for kind in kinds):
        return normals.to(dtype)
    limits, rows = torch.finfo(dtype), []
    for kind, row in zip(kinds, normals.double().unbind(-2), strict=True):
        if kind != "normal":
            row = (
                torch.special.ndtr(row).clamp(max=1 - limits.eps / 2)
                if kind == "uniform"
                else -torch.special.log_ndtr(-row)
            )
            row = row.clamp(min=limits.tiny)
        rows.append(row.to(dtype))
    return torch.stack(rows, -2)


def walk_variant(
    process: Process, variant: Variant, inputs: Tables, draw: Draw, n: int, columns: list[int] | None
) -> list[Tensor]:
    _, tables, kinds, _ = process._outline(variant)
    inputs, paths = (
        {**inputs, UNUSED.name: process._like.new_zeros(())},
        slice(draw.first_path, draw.first_path + draw.m),
    )
    if variant.is_uneven:
        inputs["t"] = inputs["t"].squeeze(-1)
    if draw.noise is not None:
        inputs["noise"] = _as_draws(
            draw.noise[paths.start - draw.noise_start : paths.stop - draw.noise_start], kinds, draw.dtype
        )
    elif variant.sampler == "sobol":
        inputs["noise"] = _as_draws(sobol_normals(draw, len(kinds), n - 1), kinds, draw.dtype)
    for name in variant.per_path:
        count, *own = process._shapes[name]
        if paths.stop > count:
            raise ValueError(
                f"{type(process).__name__}: {name} has values for {count} paths, but path {paths.stop - 1} "
                "is asked for."
            )
        values = inputs[name].unflatten(-1, (count, -1) if own else (count,))
        inputs[name] = values.narrow(-1 - bool(own), paths.start, draw.m).to(draw.dtype).unsqueeze(-1)
    for name, text, names, sources in tables:
        given = [inputs[source] if source in sources else inputs[source].detach() for source in names]
        (table,) = Draw(draw.key, 1, 0, torch.float64, draw.budget).run(text, given, n)
        inputs[name] = table[..., 0, :, 1:].to(draw.dtype)
    if not variant.per_path:
        return process._execute(variant, False, inputs, draw, n, columns)

    wanted = list(range(n)) if columns is None else columns
    later, parts = [point for point in wanted if point], []
    if len(later) < len(wanted) or not later:
        parts.append(process._execute(variant, True, inputs, draw, 2, [1]))
    if later:
        steady = {name: inputs[name].expand(*inputs[name].shape[:-1], n - 1) for name in variant.per_path}
        parts.append(process._execute(variant, False, inputs | steady, draw, n, later))
    outputs = [torch.cat(pieces, -1) for pieces in zip(*parts, strict=True)] if len(parts) > 1 else parts[0]
    if wanted == [0] * (len(parts) > 1 or not later) + later:
        return outputs
    places = iter(range(len(parts) - 1, len(wanted) + 1))
    return process._select(outputs, [next(places) if point else 0 for point in wanted])


def sample_with_sampler(
    process: Process, inputs: Tables, batch: torch.Size, draw: Draw, columns: list[int] | None
) -> list[Tensor]:
    def sample(part: Draw) -> list[Tensor]:
        return process._sample_within_budget(inputs, batch, part, columns)

    variant = process._variant._replace(is_scored=draw.is_scored)
    if variant.sampler == "sobol":
        scratch = _SOBOL_COPIES * len(process._outline(variant)[2]) * process.n
        return within_budget(sample, draw, batch, scratch, process._path_values(columns))
    first, skipped = divmod(draw.first_path, 2)
    pairs = sample(draw._replace(m=(skipped + draw.m + 1) // 2, first_path=first))
    outputs = []
    for output, (_, width) in zip(
        pairs, process._outline(variant._replace(sampler="independent"))[0], strict=True
    ):
        paths = output.unflatten(-2, (2, width or 1)).flatten(-4, -3).narrow(-3, skipped, draw.m)
        outputs.append((paths if width else paths.squeeze(-2)).contiguous())
    return outputs


@lru_cache(maxsize=256)
def _result_class(fields: tuple[str, ...]) -> Any:
    make: Any = namedtuple
    result = make("Paths", fields)
    result.__reduce__ = lambda self: (_rebuilt_result, (fields, tuple(self)))
    return result


def _rebuilt_result(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _result_class(fields)(*values)


def result_class(fields: tuple[str, ...]) -> Any:
    # Dynamo can make a named tuple's class, but not look one up.
    return namedtuple("Paths", fields) if torch.compiler.is_dynamo_compiling() else _result_class(fields)
