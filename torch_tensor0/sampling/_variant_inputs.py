"""The inputs that a variant adds for one chunk: supplied or Sobol noise, and values by path and by step."""

import torch
from torch import Tensor

from torch_tensor0.engine.ir._rewrites import UNUSED
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._sobol import sobol_normals
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._compiled import Compiled
from torch_tensor0.modelling._source import Walk
from torch_tensor0.sampling._start import rows_of_paths


def variant_inputs(walk: Walk, draw: Draw, compiled: Compiled, descendants: int) -> Tables:
    """The inputs of ``walk``, completed for the paths of ``draw`` under the program ``compiled``.

    So many ``descendants`` of a path, which are neighbours, share its ``PerPath`` values.
    """
    values, variant = walk.values, walk.values.variant
    inputs = {**walk.inputs, UNUSED.name: values.like.new_zeros(())}
    if variant.is_uneven:
        inputs["t"] = inputs["t"].squeeze(-1)
    if draw.noise is not None:
        first = draw.first_path - draw.noise_start
        normals = draw.nudged_normals(draw.noise[first : first + draw.m])
        inputs["noise"] = _as_draws(normals, compiled.draws, draw.dtype)
    elif variant.sampler == "sobol":
        normals = draw.nudged_normals(sobol_normals(draw, len(compiled.draws), walk.n - 1))
        inputs["noise"] = _as_draws(normals, compiled.draws, draw.dtype)
    for name in variant.per_path:
        count, *own = values.shapes[name]
        if draw.first_path + draw.m > count * descendants:
            raise ValueError(
                f"{values.owner}: {name} has values for {count} paths, but path "
                f"{draw.first_path + draw.m - 1} is asked for."
            )
        rows = rows_of_paths(inputs[name].unflatten(-1, (count, -1)), draw.first_path, draw.m, descendants)
        inputs[name] = (rows.unsqueeze(-1) if own else rows).to(draw.dtype)
    for table in compiled.step_tables:
        read = inputs | {
            name: inputs[name].unflatten(-1, (inputs[name].shape[-1] // width, width)).mT
            for name, width in table.arrays
        }
        operands = [
            read[name] if name in table.differentiable else read[name].detach()
            for name in table.launch.inputs
        ]
        (found,) = Draw(draw.key, 1, 0, torch.float64, draw.budget).run(table.launch.text, operands, walk.n)
        inputs[table.name] = found[..., 0, :, 1:].to(draw.dtype)
    return inputs


def _as_draws(normals: Tensor, kinds: tuple[str, ...], dtype: torch.dtype) -> Tensor:
    """Rows of ``normals`` as draws of these ``kinds``. A uniform or an exponential keeps the quantile."""
    if all(kind == "normal" for kind in kinds):
        return normals.to(dtype)
    limits, rows = torch.finfo(dtype), []
    for kind, row in zip(kinds, normals.double().unbind(-2), strict=True):
        if kind == "uniform":
            row = torch.special.ndtr(row).clamp(limits.tiny, 1 - limits.eps / 2)
        elif kind != "normal":
            row = (-torch.special.log_ndtr(-row)).clamp(min=limits.tiny)
        rows.append(row.to(dtype))
    return torch.stack(rows, -2)
