"""Walks a variant of a model: on supplied or Sobol noise, in mirrored pairs, or with values for each path."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_tensor0.engine.ir._rewrites import UNUSED
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._sobol import sobol_normals
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._compiled import Variant
from torch_tensor0.sampling._chunks import within_budget

if TYPE_CHECKING:
    from torch_tensor0.processes._process import Process

# What making Sobol normals holds at once, in float32 copies of them.
_SOBOL_COPIES = 10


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
