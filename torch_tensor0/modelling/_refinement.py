"""A process on a finer grid, which has each step of its own cut into equal parts."""

import torch
from torch import Tensor

from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._hooks import has_program, sources_of
from torch_tensor0.modelling._source import Grid, Walk
from torch_tensor0.modelling._statistics import RunningSum
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID, REACHED, STEP


def obstacle_to_coupling(definition: Definition) -> str | None:
    """Why the model of ``definition`` has no coupled finer grids, as the rest of a sentence about it."""
    variant, grid = definition.variant, definition.grid
    has_times = type(grid).times is Grid.times and ("t" in definition.names or variant.is_uneven)
    if not has_times or grid.variations != Grid.variations:
        return "has a grid that is part of the model, and so cannot be refined. Use expectation."
    has_streams = any(port.kind == "stream" for source in definition.sources for port in source.ports)
    if has_streams or not has_program(definition.model):
        return (
            "has noise with memory or laws that torch draws, which two grids cannot share. Use expectation, "
            "or a scheme and laws that the kernel draws step by step."
        )
    if any(source.has_lifted_kernel for source in definition.sources):
        return "approximates its kernel, with an error that finer steps do not show. Use expectation."
    if definition.n < 2:
        return "has one point, and so no step to refine. Give it an n of 2 or more."
    if variant.per_path:
        return f"has PerPath values of {variant.per_path[0]}, but the numbers of paths vary. Use a batch."
    if variant.sampler == "sobol":
        return "has Sobol points, whose error does not follow from a variance. Choose another sampler."
    for spec in variant.statistics:
        if spec.kind is RunningSum:
            return f"has the RunningSum {spec.name!r}, which has no limit on finer grids. Use TimeIntegral."
    return None


def most_points(definition: Definition) -> int:
    """The most points that a grid of this model may have."""
    return min(source.most_points for source in (definition.grid, *definition.sources))


def refined(
    definition: Definition, values: Values, parts: int, coupling: str | None
) -> tuple[Definition, Values]:
    """A process with each step cut into so many ``parts``, as this side of a pair of grids or on its own."""
    n = (definition.n - 1) * parts + 1
    curves = [name for source in definition.sources for name in source.grid_arrays]
    tensors, shapes = dict(values.tensors), dict(definition.shapes)
    for name in {GRID, *definition.variant.per_step, *curves} & tensors.keys() & shapes.keys():
        axis = -len(shapes[name])
        tensors[name] = _on_parts(tensors[name].movedim(axis, -1), definition.n, parts).movedim(-1, axis)
        shapes[name] = tuple(tensors[name].shape[axis:])
    changed = [option for source in definition.sources for option in source.options_on_grid(n).items()]
    key = definition.key_for(tuple(changed), coupling=coupling)
    options = dict(key.options)
    settings = {**definition.settings, "n": n}
    is_direct = definition.is_direct and coupling is None
    return (
        definition._replace(
            n=n,
            options=options,
            sources=sources_of(definition.model, options),
            variant=key.variant,
            shapes=shapes,
            key=key,
            settings=settings,
            is_direct=is_direct,
        ),
        values._replace(
            n=n,
            shapes=shapes,
            variant=key.variant,
            settings=settings,
            tensors=tensors,
            is_wide=definition.grid.needs_float64(n, values.dtype),
        ),
    )


def _on_parts(array: Tensor, n: int, parts: int) -> Tensor:
    """An ``array`` on the finer grid. A value for each step holds within it; those at points are joined."""
    if array.shape[-1] == 1:
        return array
    if array.shape[-1] != n:
        return array.repeat_interleave(parts, -1)
    array = array.double()
    shares = torch.arange(parts, dtype=array.dtype, device=array.device) / parts
    inner = array[..., :-1, None] + array.diff()[..., None] * shares
    return torch.cat([inner.flatten(-2), array[..., -1:]], -1)


def in_half_steps(definition: Definition, walk: Walk) -> Walk:
    """The walk that the coarse side of a pair takes for ``walk``: two steps for each, on the same curves."""
    variant = definition.variant
    curves = {
        port.name
        for source in definition.sources
        for port in source.ports
        if port.kind == "curve" or source.follows(variant)
    }
    curves |= {*variant.per_step, *((STEP, REACHED) if variant.is_uneven else ())}
    # The last axis has one value for each step, or the entries of an array for each.
    by_step = {name: walk.inputs[name].unflatten(-1, (walk.n - 1, -1)) for name in curves}
    doubled = {name: curve.repeat_interleave(2, -2).flatten(-2) for name, curve in by_step.items()}
    points = range(walk.n) if walk.columns is None else walk.columns
    return walk._replace(
        inputs={**walk.inputs, **doubled}, n=2 * walk.n - 1, columns=[2 * point for point in points]
    )
