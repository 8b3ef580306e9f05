"""Swaps a program for its surrogate before a derivative of its mean is taken."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._program import parse
from torch_tensor0.engine.jumps._surrogate import PATHS, surrogate_of
from torch_tensor0.ops._dynamo import constant_under_compile

_PILOT_PATHS = 256


class Arguments(NamedTuple):
    """The arguments of ``torch.ops.tensor0.paths`` that follow its inputs."""

    m: int
    first_path: int
    n: int
    at: Sequence[int] | None
    dtype: torch.dtype
    budget: int
    replicates: int | None = None


def paths_input(paths: int, device: torch.device) -> Tensor:
    """The input ``PATHS`` for a mean over so many ``paths``."""
    return torch.full((), paths, dtype=torch.float64, device=device)


def with_jumps(
    text: str,
    key: Tensor,
    inputs: Sequence[Tensor],
    rest: Arguments,
    wrt: tuple[int, ...],
    outputs: tuple[int, ...],
) -> tuple[str, list[Tensor]]:
    """The program and the inputs to differentiate for the means of these ``outputs`` of a call.

    The first inputs are the call's own. A program without edges comes back as it is.
    """
    program = parse(text)
    if PATHS not in program.inputs or program.outputs[0].kind == "path":
        return text, list(inputs)
    points = range(rest.n) if rest.at is None else tuple(rest.at)
    surrogate = surrogate_of(text, wrt, outputs, points)
    if surrogate is None:
        return text, list(inputs)
    return surrogate.text, [*inputs, *measured(surrogate.pilot, key, inputs, rest)]


@constant_under_compile
def _layout_of(text: str) -> tuple[tuple[bool, int], ...]:
    """For each input of a program, whether it is made for each path, and its rank."""
    return tuple((port.is_per_path, port.rank) for port in parse(text).inputs)


def measured(pilot: str | None, key: Tensor, inputs: Sequence[Tensor], rest: Arguments) -> list[Tensor]:
    """What the ``pilot`` of a call gives, if it has one. Without streams, all chunks have the same pilot."""
    if pilot is None:
        return []
    ports = _layout_of(pilot)
    has_streams = any([is_per_path for is_per_path, _ in ports])
    m, first_path = (min(rest.m, _PILOT_PATHS), rest.first_path) if has_streams else (_PILOT_PATHS, 0)
    given = []
    for tensor, (is_per_path, rank) in zip(inputs, ports, strict=True):
        if is_per_path:
            tensor = tensor.narrow(-rank, 0, m)
        elif rest.replicates is not None:
            tensor = tensor.select(-1 - rank, 0)
        given.append(tensor.detach())
    (gaps,) = torch.ops.tensor0.paths.default(
        pilot, key, given, m, first_path, rest.n, rest.at, rest.dtype, rest.budget
    )
    if rest.replicates is not None:
        gaps = gaps.unsqueeze(-2).expand(*gaps.shape[:-1], rest.replicates, -1)
    return [gaps]
