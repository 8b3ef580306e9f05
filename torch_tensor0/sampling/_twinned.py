"""Stored paths with their twins, for the jumps inside a kernel when the payoff stays in PyTorch.

The twins leave a path on either side of one such jump. The difference of the payoff on them, times a 0 that
the kernel gives, has the first derivative that the path alone lacks. See ``engine.jumps``.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.engine.ir._program import Program, parse_recursion
from torch_tensor0.engine.jumps._surrogate import PATHS, surrogate_of
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.operators._jumps import Arguments, measured, paths_input
from torch_tensor0.modelling._compiled import compiled_for
from torch_tensor0.ops._arguments import constant
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._pytrees import tree_flatten, tree_leaves, tree_unflatten
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._model_jumps import marked_opcode, may_move
from torch_tensor0.sampling._points import Located, Selection
from torch_tensor0.sampling._question import Function
from torch_tensor0.sampling._sampler import Sampler, rearranged
from torch_tensor0.sampling.windows._generators import drawing_from_states, random_states
from torch_tensor0.sampling.windows._refusals import with_nan_slopes


class Twins(NamedTuple):
    """The results on the two twins of each path, and the 0 that multiplies the difference they make."""

    holding: Any
    failing: Any
    zero: Tensor


def can_have_twins(sampler: Sampler, columns: Selection) -> bool:
    """Whether one launch of the kernel gives these points."""
    definition = sampler.definition
    main = sampler.compiled.main
    if main is None or definition.grid.has_horizon or columns == [] or _has_edges_in_loops(main.text):
        return False
    return not definition.variant.per_path or (isinstance(columns, list) and 0 not in columns)


@constant_under_compile
def _has_edges_in_loops(text: str) -> bool:
    loops = [value for value in operands_first(_with_paths_input(text).roots()) if value.op == "loop"]
    return any(marked_opcode(loop, "edge") for loop in loops)


def drawn_with_twins(sampler: Sampler, draw: Draw, columns: Selection, paths: int) -> list[Any]:
    """The results, any log likelihood ratio, and the ``Twins``, for a mean over so many ``paths``."""
    stored = sorted(set(columns)) if isinstance(columns, list) else list(range(sampler.definition.n))
    *outputs, zero = _launched(sampler, draw, stored, paths)
    count = len(outputs) // 3
    versions = [outputs[start : start + count] for start in (0, count, 2 * count)]
    log_weights = [versions[0][-1][..., -1]] if draw.is_scored else []

    def result(own: list[Tensor]) -> Any:
        own = own[: count - len(log_weights)]
        if isinstance(columns, Located):
            return sampler.result([columns.picked(output) for output in own])
        return sampler.result(own if columns in (None, stored) else rearranged(own, stored, columns))

    own, holding, failing = [result(version) for version in versions]
    return [own, *log_weights, Twins(holding, failing, zero)]


def _launched(sampler: Sampler, draw: Draw, stored: list[int], paths: int) -> list[Tensor]:
    """The outputs of the paths, then those of each twin, and last a zero that carries the term."""
    key, walk, launched = sampler.prepared(draw, stored)
    model, points = compiled_for(key).main, walk.columns
    assert model is not None
    assert points is not None
    operands = [walk.inputs[name] for name in model.inputs]
    wrt = tuple([place for place, operand in enumerate(operands) if may_move(operand)])
    text, pilot = _constant_for(model.text, wrt, tuple(points))
    if text is None:  # Nothing that moves reaches a jump.
        own = launched.run(model.text, operands, walk.n, points)
        holding = failing = [output.detach() for output in own]
        zero = own[0].new_zeros((*own[0].shape[: min(len(sampler.batch), 1) + 1], 1))
    else:
        operands.append(paths_input(paths, draw.key.device))
        rest = Arguments(launched.m, launched.first_path, walk.n, points, launched.dtype, launched.budget)
        gaps = measured(pilot, launched.key, operands, rest)
        *outputs, jump = launched.run(text, operands + gaps, walk.n, points)
        count, zero = len(outputs) // 3, jump[..., 1, -1:]
        own = outputs[:count]
        # Before its final choice, a path's twins belong to choices that it has dropped.
        are_twins = jump[..., 0, -1:].detach() <= constant(points, jump.dtype, jump.device)
        holding, failing = [
            [_spliced(outputs[start + place], own[place], are_twins) for place in range(count)]
            for start in (count, 2 * count)
        ]
    if key.variant.sampler == "antithetic":
        own, holding, failing = [sampler.unpaired(pairs, draw) for pairs in (own, holding, failing)]
        zero = zero.repeat_interleave(2, -2).narrow(-2, draw.first_path % 2, draw.m)
    outputs = [output.to(draw.dtype) for output in (*own, *holding, *failing, zero.squeeze(-1))]
    return [output.unflatten(0, sampler.batch) for output in outputs] if len(sampler.batch) > 1 else outputs


def _spliced(twin: Tensor, own: Tensor, are_twins: Tensor) -> Tensor:
    return twin.where(are_twins if own.dim() == are_twins.dim() else are_twins.unsqueeze(-2), own).detach()


@constant_under_compile
def _constant_for(text: str, wrt: tuple[int, ...], points: tuple[int, ...]) -> Any:
    found = surrogate_of(_with_paths_input(text).text, wrt, (), points)
    return (None, None) if found is None else tuple(found)


@lru_cache(maxsize=512)
def _with_paths_input(text: str) -> Program:
    program = parse_recursion(text)
    return replace(program, inputs=(*program.inputs, PATHS))


def with_twin_terms(chunks: Chunks, f: Function) -> Chunks:
    """``chunks`` that give the results of ``f`` and last the ``Twins``, with the terms of those instead."""

    def draw(count: int, first: int) -> list[Any]:
        results, *others, twins = chunks.draw(count, first)
        holding, failing = [_answers(f, paths, twins.zero.device) for paths in (twins.holding, twins.failing)]
        parts, structure = tree_flatten(results)
        parts = [_with_term(part, holding[i], failing[i], twins.zero) for i, part in enumerate(parts)]
        return [tree_unflatten(parts, structure), *others]

    return chunks._replace(draw=draw)


def _answers(f: Function, paths: Any, device: torch.device) -> list[Tensor]:
    """``f(paths)``, which leaves the generators as they were, for the sake of the prices of later chunks."""
    with nullcontext() if torch.compiler.is_compiling() else drawing_from_states(random_states(device)):
        return [part.detach() for part in tree_leaves(f(paths))]


def _with_term(part: Tensor, holding: Tensor, failing: Tensor, zero: Tensor) -> Tensor:
    if not (part.is_floating_point() or part.is_complex()) or part.itemsize < 4:
        part = part.to(zero.dtype)
    change = holding.to(part.dtype) - failing.to(part.dtype)
    zero = zero.reshape(*zero.shape, *[1] * (part.dim() - zero.dim())).expand(part.shape)
    is_finite = change.isfinite()
    term = zero * change.where(is_finite, 0)
    # A twin without a finite result leaves the derivative NaN, and the price alone.
    is_lost = ~is_finite & part.isfinite()
    term = (term + with_nan_slopes(zero, is_lost)).to(part.dtype)
    return part - (term.detach() - term)  # To subtract 0 leaves even the sign of a zero alone.
