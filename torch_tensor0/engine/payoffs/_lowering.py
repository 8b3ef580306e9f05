"""From the record of a payoff on a few paths of each member to its ending."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.engine.payoffs._ending import Ending
from torch_tensor0.engine.payoffs._graph import Graph
from torch_tensor0.engine.payoffs._inputs import Inputs
from torch_tensor0.engine.payoffs._reading import Reader
from torch_tensor0.engine.payoffs._states import States
from torch_tensor0.engine.tracing._axis_labels import places_of
from torch_tensor0.engine.tracing._indexing import MOVING
from torch_tensor0.engine.tracing._one_path import OnePath
from torch_tensor0.engine.tracing._record import (
    ARGUMENT,
    CAPTURED,
    Call,
    CombinesPaths,
    Place,
    Record,
    Untraceable,
)
from torch_tensor0.engine.tracing._rules import COPYING

# The entries of all the values that a payoff computes on a path. A kernel holds them at once.
_MOST_ENTRIES = 1 << 17


class Cut(NamedTuple):
    record: Record  # For one path of one member, without the calls that no result needs.
    pitches: list[dict[int, int]]  # For each axis of the batch, those of the storages that have it.


def cut_of(record: Record, batch: torch.Size, paths: int) -> Cut:
    """What ``record`` does on each path of each member.

    Raises:
        CombinesPaths: If it is shown to combine paths.
    """
    record = _needed(record)
    results = [result for result in record.results if isinstance(result, Place)]
    misfits = [result.shape for result in results if result.shape[: len(batch) + 1] != (*batch, paths)]
    if misfits or len(results) < len(record.results) or not results:
        OnePath(record._replace(results=()), paths, len(batch))
        raise Untraceable("It does not give a tensor with one result for each path.")
    if any(0 in result.shape for result in results):
        raise Untraceable("It gives a tensor without entries.")
    pitches, whole = [], record
    try:
        # A view can merge an axis only with later ones, so the first goes first.
        for axis, length in enumerate(batch):
            one_member = OnePath(record, length, axis, "member")
            record = one_member.record
            pitches.append(one_member.pitches)
    except Untraceable as error:
        try:
            OnePath(whole, paths, len(batch))
        except CombinesPaths:
            raise
        except Untraceable:
            pass
        raise Untraceable(str(error)) from None
    one_path = OnePath(record, paths, len(batch))
    if any(call.name == CAPTURED and call.result.storage in one_path.pitches for call in record.calls):
        raise Untraceable("It uses a tensor from outside that has an entry for each path.")
    return Cut(one_path.record, pitches)


def _needed(record: Record) -> Record:
    """``record`` with only its arguments, and the calls whose storages reach a result."""
    live = {result.storage for result in record.results if isinstance(result, Place)}
    calls = []
    for call in reversed(record.calls):
        if call.name == ARGUMENT or call.result.storage in live:
            calls.append(call)
            live.update(place.storage for place in places_of(call))
    return Record(tuple(calls[::-1]), record.results)


def ending_of(record: Record, inputs: Inputs, columns: Sequence[int], leading: int) -> Ending:
    """The ending for a cut ``record``, whose results start with so many ``leading`` axes of length 1."""
    _check_precision(record.calls)
    graph = Graph(record.calls, columns, inputs.read)
    results = [graph.cells_of(result) for result in record.results if isinstance(result, Place)]
    last = max(min(columns), *[int(graph.dates[cells].max()) for cells in results])
    states = States()
    values = Reader(graph, states, last).results(results)
    ending = states.ending(values, [cells.shape[leading:] for cells in results], inputs.ports, last)
    computed = operands_first([*ending.noted.values(), *ending.values])
    if sum(value.size for value in computed if value.varies) > _MOST_ENTRIES:
        raise Untraceable(f"It computes over {_MOST_ENTRIES} values on a path, too many for a kernel.")
    return ending


def _check_precision(calls: Sequence[Call]) -> None:
    """Refuse arithmetic in float64 on paths in float32, since a program has one precision."""
    if calls[0].result.dtype == torch.float64:
        return
    varying = set()
    for call in calls:
        places = places_of(call)
        if call.name != ARGUMENT and not any(place.storage in varying for place in places):
            continue
        varying.add(call.result.storage)
        # An operand without axes does not raise the precision.
        is_double = any(place.dtype == torch.float64 and place.shape for place in places)
        if is_double and call.name not in (*COPYING, *MOVING):
            raise Untraceable(
                f"It calls {call.name} in float64, and the kernel computes in float32, as the process does. "
                "Give its tensors the dtype of the paths."
            )
