"""Reads a variant of a model from its arguments, checks it, and makes its inputs."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_tensor0.engine.noise._sobol import check_dimension
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.modelling._compiled import (
    PLAIN,
    REACHED,
    RESERVED_INPUTS,
    STEP,
    VALID_THROUGHOUT,
    Variant,
)
from torch_tensor0.modelling._curve_reading import MIDDLES, curve_length, read_curve
from torch_tensor0.modelling._parameters import Shapes, as_parameter, choose
from torch_tensor0.modelling._statistics import Statistic
from torch_tensor0.modelling._varying import PerPath, PerStep
from torch_tensor0.ops._dynamo import constant_under_compile

if TYPE_CHECKING:
    from torch_tensor0.processes._model import Model

SAMPLERS = ("independent", "antithetic", "sobol")
GRID = "grid"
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


@constant_under_compile
def reserved_names(model: Any) -> tuple[str, ...]:
    own = [name for name in inspect.signature(model).parameters if name != "common"]
    return (
        *(name for name in dir(model) if name[0] != "_"),
        *own,
        *RESERVED_INPUTS,
        GRID,
        "x",
        "t",
        "n",
        "stream",
        "training",
        "batch_budget",
        "family",
    )


def named_parameters(model: Any, params: Any) -> dict[str, Any]:
    """Those that a user names."""
    if not isinstance(params or {}, Mapping):
        raise TypeError(f"{model.__name__}: params must be a dict from names to values, got {params!r}.")
    for name in params or {}:
        check_name(model.__name__, name, reserved_names(model))
    return dict(params or {})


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


def require_variations(model: Any, variant: Variant) -> None:
    asked = {
        "PerStep": variant.per_step,
        "PerPath": variant.per_path,
        "times": variant.is_uneven,
        "statistics": variant.statistics,
        "sampler": variant.sampler != PLAIN.sampler,
        "noise": variant.takes_noise,
    }
    for name in (name for name, is_asked in asked.items() if is_asked and name not in model._variations):
        what = "a parameter that changes with time" if name == "PerStep" else name
        raise ValueError(f"{model.__name__} is not a recursion on its grid, so it cannot take {what}.")
    if variant.takes_noise and variant.sampler != PLAIN.sampler:
        raise ValueError(f"{model.__name__}: noise takes the place of sampler={variant.sampler!r}. Drop one.")


def varied_checks(variant: Variant, checks: tuple[Condition, ...]) -> tuple[Condition, ...]:
    """Those that can be made on the arguments as they are given. ``varied_tables`` makes the others."""
    varying = (*variant.per_step, *variant.per_path)
    kept = [
        c
        for c in checks
        if not any(name in varying for name in c.names) or (len(c.names) == 1 and not c.is_whole)
    ]
    return (*kept, RISING_FROM_ZERO)


def check_outline(owner: str, variant: Variant, outline: Any, result: Any, n: int) -> None:
    """What only the traced model can tell: the names that it uses itself, and how much it draws."""
    outputs, _, draws, _ = outline
    names, own = [name for name, _ in outputs], len(outputs) - len(variant.statistics)
    for name in names[own:]:
        check_name(owner, name, (*names[:own], *getattr(result, "_fields", ())))
    if variant.sampler == "sobol":
        check_dimension(owner, len(draws), n - 1)


def varied_tables(process: Model, values: Tables) -> Tables:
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
