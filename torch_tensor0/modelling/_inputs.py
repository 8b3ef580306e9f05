"""Makes the inputs of a model's program from the present values of its parameters."""

from functools import reduce

import torch
from torch import Tensor

from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._compiled import ProgramKey
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._hooks import conditions_of, sources_of
from torch_tensor0.modelling._parameters import PRECISIONS
from torch_tensor0.modelling._step_values import StepValues
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID, ORIGIN, REACHED, STEP, VALID, VALID_THROUGHOUT


def inputs_of(definition: Definition, values: Values, batch: torch.Size) -> Tables:
    """The parameters and tables as the operators take them, with the ``batch`` flattened to one axis."""
    steady = [source for source in definition.sources if not source.follows(definition.variant)]
    made = [source.tables(values) for source in steady]
    if definition.checked_whole:
        made.append(values.tabulate(_validity, (definition.key,), *definition.checked_whole))
    tables = {name: table for each in made for name, table in each.items()}
    if VALID in tables:
        tables[VALID] = reduce(torch.mul, [each[VALID] for each in made if VALID in each])
    if definition.variant.varying or definition.variant.is_uneven:
        tables.update(_varied_tables(definition, values))
    device, shapes = values.device, definition.shapes
    inputs = {}
    for name, value in {**values.tensors, **tables}.items():
        if value.device != device or value.dtype not in PRECISIONS:
            value = value.to(device, value.dtype if value.dtype in PRECISIONS else torch.float64)
        if name not in tables and name in shapes:
            value = value.flatten(-len(shapes[name]))
        own = value.shape[-1:] if name in tables or name in shapes else ()
        is_batched = value.dim() > len(own)
        inputs[name] = value.expand(*batch, *own).reshape(batch.numel(), *own) if is_batched else value
    return inputs


def _validity(key: ProgramKey, /, **values: Tensor) -> Tables:
    """Whether the conditions on whole arrays hold, which the kernel cannot check entry by entry."""
    options = dict(key.options)
    checks = [
        condition.holds(*[values[name].detach() for name in condition.names])
        for condition in conditions_of(key.model, options, sources_of(key.model, options))
        if condition.is_whole
        and not condition.is_tabulated
        and all(name in values for name in condition.names)
    ]
    return {VALID: torch.stack(torch.broadcast_tensors(*checks), -1).all(-1, keepdim=True)}


def _varied_tables(definition: Definition, values: Values) -> Tables:
    """The values for each step and path, and of an uneven grid, and whether they all meet the conditions."""
    variant = definition.variant
    exact = {name: value.to(values.device, torch.float64) for name, value in values.tensors.items()}
    tables = {name: exact[name].flatten(-len(definition.shapes[name])) for name in variant.per_path}
    checks = []
    if variant.is_uneven:
        grid = exact[GRID]
        tables |= {ORIGIN: grid[..., :1], STEP: grid.diff(), REACHED: grid[..., 1:].to(values.dtype)}
        tables["t"] = (grid[..., -1:] - grid[..., :1]).abs()
        checks.append(definition.grid.order.holds(grid))
    horizon = {"t": tables["t"].squeeze(-1)} if variant.is_uneven else {}
    steps = StepValues(values, definition.grid, exact | horizon)
    tables |= {name: table.flatten(-1 - len(steps.own_shape(name))) for name, table in steps.changing.items()}
    for source in definition.sources:
        if source.follows(variant):
            made = source.for_each_step(definition.n, steps.aligned(source.names))
            tables |= {port.name: made[port.name].flatten(-2) for port in source.ports}
            checks += [made[VALID].flatten(-2).all(-1)] if VALID in made else []
    for condition in definition.conditions:
        names = set(condition.names)
        if condition.is_tabulated or not names <= {*steps.exact, *steps.changing}:
            continue
        if names & set(variant.per_step):
            _refuse_mixed_variation(values, condition.names)
            arguments = steps.aligned(condition.names)
        elif names & set(variant.per_path) and not condition.is_whole:
            arguments = steps.aligned(condition.names)
            arguments |= {name: exact[name] for name in condition.names if name in variant.per_path}
        else:
            continue
        holds = condition.holds(*[arguments[name].detach() for name in condition.names])
        own = 0 if condition.is_whole else len(steps.own_shape(condition.names[0]))
        checks.append(holds.flatten(-1 - own).all(-1))
    valid = reduce(torch.logical_and, checks, values.like.new_ones((), dtype=torch.bool))
    return tables | {VALID_THROUGHOUT: valid.unsqueeze(-1).double()}


def _refuse_mixed_variation(values: Values, names: tuple[str, ...]) -> None:
    """Refuse a value by path among ``names``, one of which changes with time."""
    if set(names) & set(values.variant.per_path):
        raise ValueError(
            f"{values.owner}: {' and '.join(names)} are checked together, so they must vary in the same way."
        )
