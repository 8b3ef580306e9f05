"""The record of a call on a batch, as the formulas of an ``Sde`` and their inputs."""

import math
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from torch_tensor0.batched._inputs import STAGE_TIMES, Input, Kind
from torch_tensor0.engine.ir._arrays import part
from torch_tensor0.engine.tracing._formula import UNSUITED, Formula, instructions_of
from torch_tensor0.engine.tracing._one_path import OnePath
from torch_tensor0.engine.tracing._record import ARGUMENT, CAPTURED, GROUPS, Call, Place, Record, Untraceable
from torch_tensor0.engine.tracing._recording import MOST_ENTRIES
from torch_tensor0.engine.tracing._tracer import formula_of_record


class Lowered(NamedTuple):
    """Two formulas, whose parameters are the ``inputs``, and the ``STAGE_TIMES`` if they need those."""

    drift: Formula
    diffusion: Formula
    inputs: tuple[Input, ...]


@lru_cache(maxsize=256)
def lowered_of(record: Record, timed: tuple[bool, ...], stages: int) -> Lowered | str:
    """The formulas for the two results of ``record``, or else why it has none.

    ``timed`` says which captured tensors follow the time, for a scheme with so many ``stages``.
    """
    try:
        return _lowered(record, timed, stages)
    except UNSUITED as error:
        return str(error)


def _lowered(record: Record, timed: tuple[bool, ...], stages: int) -> Lowered:
    paths, size = record.calls[0].result.shape
    one_path = OnePath(record, paths)
    calls, results = one_path.record
    captured = sorted([call for call in calls if call.name == CAPTURED], key=lambda call: call.args)
    inputs = _inputs_of(captured, one_path.pitches, timed)
    if sum(each.width for each in inputs) > MOST_ENTRIES:
        raise Untraceable(f"A path reads over {MOST_ENTRIES} captured numbers, too many for a kernel.")
    members = [captured[number] for each in inputs for number in each.members]
    firsts = accumulate([math.prod(call.result.shape) for call in members], initial=1 + size)
    reads = {
        call: call._replace(name=ARGUMENT, args=(first,))
        for call, first in zip(members, firsts, strict=False)
    }
    calls = tuple(reads.get(call, call) for call in calls)
    formulas = []
    for name, result in zip(("drift", "diffusion"), results, strict=True):
        assert isinstance(result, Place)
        blank = Formula(name, size=size, columns=sum(result.shape[2:]), is_one=False)
        blank = _taking(blank, {each.name: each.width for each in inputs})
        formulas.append(formula_of_record(blank, Record(calls, (result,))))
    if stages > 1 and any(timed):
        formulas = [_in_two_stages(formula, inputs) for formula in formulas]
    return Lowered(formulas[0], formulas[1], inputs)


def _inputs_of(captured: list[Call], pitches: dict[int, int], timed: tuple[bool, ...]) -> tuple[Input, ...]:
    members: dict[Kind, list[tuple[int, int, int]]] = {}
    for number, (call, by_step) in enumerate(zip(captured, timed, strict=True)):
        pitch = pitches.get(call.result.storage, 0)
        kind = Kind(pitch > 0, by_step, GROUPS[call.args[0]] == "trained")
        members.setdefault(kind, []).append((number, pitch, math.prod(call.result.shape)))
    return tuple(Input(kind, *zip(*own, strict=True)) for kind, own in members.items())


def _taking(formula: Formula, widths: dict[str, int]) -> Formula:
    return formula._replace(parameters=tuple(widths), shapes=tuple((width,) for width in widths.values()))


def _in_two_stages(formula: Formula, inputs: tuple[Input, ...]) -> Formula:
    """``formula`` on inputs that have a half for each stage. It reads that of the nearer time."""
    widths = {each.name: each.width * (1 + each.kind.by_step) for each in inputs}
    staged = _taking(formula, widths | {STAGE_TIMES: 2})
    t, x, (*params, times) = staged.placeholders()
    is_first = abs(t - part(times, 0)) <= abs(t - part(times, 1))
    for number, each in enumerate(inputs):
        if each.kind.by_step:
            both, width = params[number], each.width
            params[number] = is_first.where(part(both, 0, width), part(both, width, width))
    return staged._replace(instructions=instructions_of(formula.at(t, [x], params)))
