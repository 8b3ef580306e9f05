"""Runs a costly program on a slice of the paths at a time, as Ctrl-C cannot interrupt an operator.

The cost is reckoned from the program, and never from a clock. Slices change no bit of a path, but their
gradients are added in turn, and a run must give the same gradient every time.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.engine.ir._loop import Body, local
from torch_tensor0.engine.ir._program import Port, Program, parse, parse_recursion, state
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.operators._batches import batch_size
from torch_tensor0.ops._modes import is_differentiated, is_readable, transforms_active

# About the nanoseconds that an instruction takes for one path, on one thread and in float32.
_COSTS = {
    **dict.fromkeys(("div", "sqrt", "load", "lookup"), 0.6),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "sin", "cos", "atan", "tanh"), 1.2),
    **dict.fromkeys(("pow", "uniform", "normal", "exponential"), 3.0),
    **dict.fromkeys(("gamma", "poisson", "gamma_slope"), 10.0),
    "result": 0.0,
    "gather": 1.0,
}
_ARITHMETIC = 0.15
_TERM_OF_A_PRODUCT = 0.04
_DOUBLE_PRECISION = 2.0
_ADJOINT = 3.5
_SLICE_NANOSECONDS = 1e9
# Joining slices copies every stored value, which is not worth it for a launch only this much too long.
_OVERRUN = 1.5
# A GPU counts as this many threads, and is idle with fewer than this many paths.
_GPU_THREADS, _GPU_PATHS = 256, 1 << 16
# The paths that keep the threads of a large CPU busy.
_CPU_PATHS = 1 << 14
# The paths that a thread of a CPU steps together.
_TILE = 128
# The turns of a loop in a step, unless each thread has so many tiles that it pays to count them on one.
_USUAL_TURNS, _TILES_TO_COUNT = 4.0, 8


class Pace:
    """Keeps the host at most two launches ahead of a GPU, so that Ctrl-C leaves little work in its queue."""

    def __init__(self, device: torch.device) -> None:
        self._cuda_stream = torch.cuda.current_stream(device)
        self._events: list[Any] = []

    def wait(self) -> None:
        self._events.append(self._cuda_stream.record_event())
        if len(self._events) > 2:
            self._events.pop(0).synchronize()


def _loops_under(roots: Sequence[Expr]) -> list[Expr]:
    return [value for value in operands_first(roots) if value.op == "loop"]


def _cost_of_an_entry(value: Expr) -> float:
    if value.op == "product":
        return float(_TERM_OF_A_PRODUCT * value.fields[0])
    return _COSTS.get(value.op, _ARITHMETIC)


def _cost(roots: Sequence[Expr], turns: float) -> float:
    """The cost of computing ``roots`` once, if each loop takes this many ``turns``."""
    own = sum(value.size * _cost_of_an_entry(value) for value in operands_first(roots) if value.varies)
    return own + turns * sum(_cost(loop.fields[0].updated, turns) for loop in _loops_under(roots))


def _counted_cost(roots: Sequence[Expr]) -> Expr:
    """The cost of computing ``roots`` once, as a value for which each loop adds up its own turns."""
    total = lift(_cost(roots, 0))
    for loop in _loops_under(roots):
        body, spent = loop.fields[0], local()
        place = len(body.carried)
        updated = (*body.updated, spent + _counted_cost(body.updated))
        operands = (*loop.operands[:place], lift(0.0), *loop.operands[place:])
        counting = node("loop", *operands, fields=(Body((*body.carried, spent), body.arguments, updated),))
        total = total + node("result", counting, fields=(place,))
    return total


@lru_cache(maxsize=1024)
def _step_cost(text: str) -> tuple[float, bool]:
    """The usual cost of a program's step, and whether it has loops."""
    roots = list(parse_recursion(text).updated.values())
    return _cost(roots, _USUAL_TURNS) + _ARITHMETIC, bool(_loops_under(roots))


@lru_cache(maxsize=1024)
def _point_costs(text: str) -> tuple[float, float]:
    """The cost of each point that a program stores, and that of its end."""
    program = parse_recursion(text)
    notes = _cost(list(program.noted.values()), _USUAL_TURNS)
    results = _cost([store.value for store in program.stores()], _USUAL_TURNS)
    return (notes, results) if program.has_end else (notes + results, 0.0)


def _cost_of_points(text: str, count: int) -> float:
    each, end = _point_costs(text)
    return each * count + end


@lru_cache(maxsize=256)
def _meter(text: str) -> str:
    """A program that takes the steps of ``text``, and whose result is their cost so far."""
    program = parse_recursion(text)
    number = max(program.initial) + 1
    initial = {**program.initial, number: lift(0.0)}
    updated = {**program.updated, number: state(number) + _counted_cost(list(program.updated.values()))}
    return Program(program.inputs, (Port("path", "cost"),), initial, updated, ((state(number),),)).text


def _split(text: str, inputs: list[Tensor], lengths: list[int]) -> list[list[Tensor]]:
    """The ``inputs`` of the program ``text`` for each run of paths, if those have these ``lengths``."""
    columns = [
        tensor.split(lengths, -port.rank) if port.kind == "stream" else [tensor] * len(lengths)
        for port, tensor in zip(parse(text).inputs, inputs, strict=True)
    ]
    return [[column[run] for column in columns] for run in range(len(lengths))]


def steady_slice(text: str, draw: Draw, members: int, at: list[int]) -> int | None:
    """The paths of a slice that is the same for any number of threads, and so may decide the order of a sum.

    It is None if the cost is uncertain, or so high that such a slice would leave many threads idle.
    """
    step_cost, has_loops = _step_cost(text)
    path_cost = (step_cost * (at[-1] + 1) + _cost_of_points(text, len(at))) * members
    path_cost *= _DOUBLE_PRECISION if draw.dtype == torch.float64 else 1
    threads, fewest = (_GPU_THREADS, _GPU_PATHS) if draw.key.is_cuda else (1, _CPU_PATHS)
    paths = 1 << max(int(_SLICE_NANOSECONDS * threads / path_cost).bit_length() - 1, 0)
    return None if has_loops or paths < min(draw.m, max(fewest // members, _TILE)) else paths


class SlicedDraw(Draw):
    """A draw none of whose launches takes much over a second, in the backward pass too."""

    __slots__ = ()

    def run(self, text: str, inputs: list[Tensor], n: int, at: list[int] | None = None) -> list[Tensor]:
        size = _TILE if self.m <= _TILE else self.paths_in_a_slice(text, inputs, n, at)
        if self.m <= _OVERRUN * size:
            return super().run(text, inputs, n, at)
        starts = range(0, self.m, size)
        lengths = [min(size, self.m - start) for start in starts]
        pace = Pace(self.key.device) if self.key.is_cuda and is_readable(self.key) else None
        slices = []
        for start, length, given in zip(starts, lengths, _split(text, inputs, lengths), strict=True):
            if pace:
                pace.wait()
            part = self._replace(m=length, first_path=self.first_path + start)
            slices.append(Draw.run(part, text, given, n, at))
        outputs = zip(parse(text).outputs, zip(*slices, strict=True), strict=True)
        return [torch.cat(parts, -port.rank) for port, parts in outputs]

    def paths_in_a_slice(
        self, text: str, inputs: list[Tensor], n: int, at: list[int] | None, may_count: bool = True
    ) -> int:
        """The paths of one launch. With ``may_count``, any streams among ``inputs`` must be this draw's."""
        threads = _GPU_THREADS if self.key.is_cuda else torch.get_num_threads()
        members = batch_size(inputs, [port.rank for port in parse(text).inputs]) or 1
        fewest = max((_GPU_PATHS if self.key.is_cuda else _TILE * threads) // members, _TILE)
        if self.m <= fewest:
            return fewest
        step_cost, has_loops = _step_cost(text)
        last = n - 1 if at is None else max(at)
        path_cost = step_cost * (last + 1)
        has_loops &= may_count
        if has_loops and self.key.is_cpu and self.m >= _TILES_TO_COUNT * fewest and not transforms_active():
            # A tile turns until its last path is done, so a few turns cost more than they count.
            path_cost = max(path_cost, self._counted_path_cost(text, inputs, n, last))
        path_cost += _cost_of_points(text, n if at is None else len(at))
        path_cost *= _DOUBLE_PRECISION if self.dtype == torch.float64 else 1
        most = _SLICE_NANOSECONDS * threads / (path_cost * members)
        if self.m > most / _ADJOINT and is_differentiated(inputs):
            most /= _ADJOINT
        return max(int(most) // fewest, 1) * fewest

    def _counted_path_cost(self, text: str, inputs: list[Tensor], n: int, last: int) -> float:
        """The cost of the costliest path in the first tile, or 0 if the paths are not numbers."""
        tile = _split(text, [tensor.detach() for tensor in inputs], [_TILE, self.m - _TILE])[0]
        (costs,) = Draw.run(self._replace(m=_TILE), _meter(text), tile, n, [last])
        return costs.nan_to_num(0.0, 0.0).max().item() if is_readable(costs) and costs.numel() else 0.0
