"""Traces a payoff at each call, and lowers it once.

A payoff is written for a chunk of stored paths. Its record leaves out all numbers and captured tensors, so
that a new strike finds the same ending.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tensor0.engine.payoffs._ending import Ending
from torch_tensor0.engine.payoffs._inputs import Input, Inputs
from torch_tensor0.engine.payoffs._lowering import Cut, cut_of, ending_of
from torch_tensor0.engine.payoffs._recording import NUMBERS, Recorded
from torch_tensor0.engine.payoffs._repeating import recalled_or_recorded
from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.engine.tracing._record import CombinesPaths, Place, Record, Untraceable
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._modes import is_real_tensor, outside_traces

# The numbers of stand-in paths. Few payoffs hold such a number, or have another axis of such a length.
_COUNTS = (19, 23, 29, 31, 37, 41)
_MOST_STAND_IN_ENTRIES = 1 << 26
_MOST_REMEMBERED = 64
# A CUDA graph cannot hold a copy from the host, so there each number takes a launch.
_MOST_FILLED = 64
_DEPENDS_ON_COUNT = "It depends on the number of paths, or draws random numbers of its own."


class TracedPayoff(NamedTuple):
    ending: Ending  # The same object for equal records, whatever the captured values are.
    inputs: list[Tensor]  # For each of its ports: (width,) or (members, width).


@dataclass(frozen=True, eq=False)
class _Plan:
    """What is derived once from the record of a payoff, and kept for later calls."""

    ending: Ending
    inputs: list[Input]
    # The tensors for the ports of numbers, by port. Only numbers that a second record has confirmed get here.
    numbers: dict[Any, dict[int, Tensor]] = field(default_factory=dict)


@never_compiled
def traced_payoff(
    f: Callable[[list[Tensor]], Sequence[Tensor]],
    widths: Sequence[int],
    columns: Sequence[int],
    batch: torch.Size,
    like: Tensor,
) -> TracedPayoff | str:
    """The ending for ``f`` with its inputs, or else the reason why ``f`` stays in PyTorch.

    ``f`` takes a tensor for each of ``widths``, of shape ``(*batch, paths, width, len(columns))`` or without
    the axis of a width of 0, and with the dtype and the device of ``like``. ``columns`` are the grid points
    of the last axis. It gives tensors of shape ``(*batch, paths, ...)``.

    Raises:
        ValueError: If ``f`` is shown to combine paths.
    """
    columns = columns if isinstance(columns, range) else tuple(columns)

    def record(paths: int) -> Recorded:
        shapes = [(*batch, paths, *([width] if width else []), len(columns)) for width in widths]
        try:
            return recalled_or_recorded(f, shapes, like, paths, batch.numel())
        except Untraceable:
            raise
        except Exception as error:
            raise Untraceable(f"On {paths} paths it raises {type(error).__name__}: {error}") from None

    if not columns or not batch.numel():
        return "There are no points or no members to trace it on."
    lengths = {*batch, *widths, len(columns), len(columns) - 1}
    paths, other_paths = sorted(_COUNTS, key=lengths.__contains__)[:2]
    entries = batch.numel() * paths * sum([width or 1 for width in widths]) * len(columns)
    if entries > _MOST_STAND_IN_ENTRIES:
        return f"To trace it on a few paths of each member would take {entries} values, which is too many."
    try:
        call = record(paths)
        plan = _plan_of(call.record, columns, batch, paths)
        if isinstance(plan, CombinesPaths):
            _refuse_if_combining(record(other_paths), batch, plan, paths)
        if not isinstance(plan, _Plan):
            return str(plan)
        numbers = _numbers_of(plan, call, batch, like, lambda: _confirm(call, record(other_paths), batch))
    except Untraceable as error:
        return str(error)
    inputs = [
        numbers[port] if port in numbers else own.packed(call.captured[own.group], batch, like.device)
        for port, own in enumerate(plan.inputs)
    ]
    return TracedPayoff(plan.ending, inputs)


@lru_cache(maxsize=256)
def _cut_of(record: Record, batch: torch.Size, paths: int) -> Cut | Untraceable:
    try:
        return cut_of(record, batch, paths)
    except Untraceable as error:
        return type(error)(*error.args)  # Without the frames, which hold the payoff's tensors.


@lru_cache(maxsize=256)
def _plan_of(record: Record, columns: Sequence[int], batch: torch.Size, paths: int) -> _Plan | Untraceable:
    cut = _cut_of(record, batch, paths)
    if isinstance(cut, Untraceable):
        return cut
    inputs = Inputs(record, cut.record, cut.pitches)
    try:
        with outside_traces():
            ending = ending_of(cut.record, inputs, columns, len(batch) + 1)
    except RecursionError:
        return Untraceable("It is too long a chain of operators on whole paths.")
    except UNSUITED as error:  # A rule may lack an option of its operator.
        return Untraceable(str(error))
    dtypes = tuple([result.dtype for result in record.results if isinstance(result, Place)])
    return _Plan(replace(ending, dtypes=dtypes), inputs.inputs)


def _refuse_if_combining(other: Recorded, batch: torch.Size, finding: CombinesPaths, paths: int) -> None:
    """Raise for a ``finding`` that holds for another count too, and so is no coincidence of sizes."""
    if isinstance(_cut_of(other.record, batch, other.paths), CombinesPaths):
        raise ValueError(
            f"f must give each path's result from that path alone. {finding} (That was on {paths} paths, "
            f"which lie along axis {len(batch)}.) Its result would depend on how the paths are chunked. "
            "Check its axes, and take a mean or a fit over paths first, on paths of their own."
        )


def _confirm(call: Recorded, other: Recorded, batch: torch.Size) -> None:
    """Refuse ``call`` unless the ``other``, on another number of paths, did the same on each."""
    cut, other_cut = _cut_of(call.record, batch, call.paths), _cut_of(other.record, batch, other.paths)
    is_same = isinstance(cut, Cut) and isinstance(other_cut, Cut) and cut.record == other_cut.record
    if not is_same or call.numbers != other.numbers or repr(call.aside) != repr(other.aside):
        raise Untraceable(_DEPENDS_ON_COUNT)


def _numbers_of(
    plan: _Plan, call: Recorded, batch: torch.Size, like: Tensor, confirm: Callable[[], None]
) -> dict[int, Tensor]:
    """The inputs that hold the numbers of ``call``, by port. They are kept for the next call."""
    is_capturing = like.is_cuda and torch.cuda.is_current_stream_capturing()
    is_kept = is_real_tensor(like) and not is_capturing
    stream = torch.cuda.current_stream(like.device).cuda_stream if is_kept and like.is_cuda else 0
    key = (call.numbers, call.aside, like.device, stream)
    if is_kept and (found := plan.numbers.get(key)) is not None:
        return found
    confirm()
    with outside_traces(), torch.inference_mode(False):
        numbers, host = torch.from_numpy(np.frombuffer(call.numbers).copy()), torch.device("cpu")
        own = {port: each for port, each in enumerate(plan.inputs) if each.group == NUMBERS}
        found = {port: each.packed(numbers, batch, host) for port, each in own.items()}
        if is_capturing:
            return {port: _filled(values, like.device) for port, values in found.items()}
        if is_kept:
            found = {port: values.to(like.device) for port, values in found.items()}
            if len(plan.numbers) >= _MOST_REMEMBERED:
                plan.numbers.clear()
            plan.numbers[key] = found
            return found
        lists = {port: values.tolist() for port, values in found.items()}
    return {port: torch.tensor(x, dtype=torch.float64, device=like.device) for port, x in lists.items()}


def _filled(values: Tensor, device: torch.device) -> Tensor:
    if values.numel() > _MOST_FILLED:
        raise Untraceable(f"It has over {_MOST_FILLED} numbers, too many to capture in a CUDA graph.")
    entries = [torch.full((), x, dtype=values.dtype, device=device) for x in values.flatten().tolist()]
    return torch.stack(entries).reshape(values.shape)
