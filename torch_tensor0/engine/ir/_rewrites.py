"""Rewritings of a traced program, which give every model the same ways to vary."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import every, filled
from torch_tensor0.engine.ir._draws import sites_of
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, rewrite
from torch_tensor0.engine.ir._loop import DRAWING
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Port, Program, state, with_first_rows

# It holds the number of an input that is no longer read, and takes any scalar.
UNUSED = Port("param", "unused")


def _rewritten(values: Mapping[int, Expr], replacements: Mapping[Expr, Expr]) -> dict[int, Expr]:
    return dict(zip(values, rewrite(list(values.values()), replacements.get), strict=True))


def _rows(program: Program) -> list[Expr]:
    return [value for values in program.observed for value in values]


def _regrouped(program: Program, rows: Sequence[Expr]) -> tuple[tuple[Expr, ...], ...]:
    remaining = iter(rows)
    return tuple(tuple(next(remaining) for _ in values) for values in program.observed)


def _reads(roots: Sequence[Expr], inputs: Collection[int]) -> list[Expr]:
    return [value for value in operands_first(roots) if value.op == "param" and value.fields[0] in inputs]


def _as_load(read: Expr) -> Expr:
    return node("load", fields=read.fields, size=read.size)


def _loads(values: Sequence[Expr], number: int) -> dict[Expr, Expr]:
    """What reads each of ``values``, if they lie one after another in input ``number``."""
    return {x: node("load", fields=(number, row), size=x.size) for row, x in with_first_rows(values)}


def _zeros(values: Mapping[int, Expr]) -> dict[int, Expr]:
    return {number: filled(0.0, value.size) for number, value in values.items()}


def _numbers(program: Program, names: Collection[str]) -> list[int]:
    return [number for number, port in enumerate(program.inputs) if port.name in names]


def at_start(program: Program, values: Sequence[Expr]) -> list[Expr]:
    """What observed ``values`` are at point 0."""
    return rewrite(
        list(values),
        lambda v: program.initial[v.fields[0]] if v.op == "get" else lift(0.0) if v.op == "index" else None,
    )


def after_step(program: Program, values: Sequence[Expr]) -> list[Expr]:
    """What observed ``values`` are at the point that a step reaches."""
    return rewrite(
        list(values),
        lambda v: program.updated.get(v.fields[0]) if v.op == "get" else v + 1 if v.op == "index" else None,
    )


def replaceable_draws(program: Program) -> list[Expr]:
    """The normals, uniforms and exponentials of a step, by site, apart from those of loops and counts.

    An array is listed at each of its sites.
    """
    values = operands_first(program.updated.values())
    counts = {value.fields[0] for value in values if value.op == "poisson"}
    found = [value for value in values if OPCODES[value.op].is_replaceable and value.fields[0] not in counts]
    by_site = sorted(((site, draw) for draw in found for site in sites_of(draw)), key=lambda pair: pair[0])
    return [draw for _, draw in by_site]


def with_supplied_noise(program: Program) -> Program:
    """``program`` with the rows of a stream port ``noise`` in place of its replaceable draws."""
    draws, rows = replaceable_draws(program), defaultdict(list)
    for row, draw in enumerate(draws):
        rows[draw].append(row)
    port = Port("stream", "noise", len(draws))
    noise = port.read(len(program.inputs))
    loads = {
        draw: every(noise, own[0], own[1] - own[0] if own[1:] else 1, draw.size) for draw, own in rows.items()
    }
    loads = {draw: node("standard", load) if draw.op == "normal" else load for draw, load in loads.items()}
    return replace(program, inputs=(*program.inputs, port), updated=_rewritten(program.updated, loads))


def with_values_per_path(program: Program, names: Collection[str]) -> tuple[Program, Program]:
    """``program`` with the parameters ``names`` as stream ports that are the same at every step.

    Only a step can read such a port. So the first result is right from point 1 on, and what the second has at
    point 1 belongs at point 0.
    """
    numbers = _numbers(program, names)
    loads = {value: _as_load(value) for value in _reads(program.roots(), numbers)}
    waiting = {number: value for number, value in program.initial.items() if _reads([value], numbers)}
    if any(value.op in DRAWING for value in operands_first(waiting.values())):
        raise ValueError(f"{', '.join(names)} cannot differ by path, as it enters a random starting value.")
    starts, is_first = _rewritten(waiting, loads), node("index") == 0
    gets = [
        value for value in operands_first(program.roots()) if value.op == "get" and value.fields[0] in starts
    ]
    begun = loads | {get: is_first.where(starts[get.fields[0]], get) for get in gets}
    held = {read: len(program.initial) + place for place, read in enumerate(loads)}
    holding = {number: loads[read] for read, number in held.items()}
    rows = rewrite(_rows(program), lambda value: state(held[value], value.size) if value in held else None)

    inputs = tuple(port._replace(kind="stream") if port.name in names else port for port in program.inputs)
    initial = dict(program.initial) | _zeros(starts | holding)
    updated = starts | _rewritten(program.updated, begun) | holding
    first_rows = rewrite(rows, lambda value: lift(0.0) if value.op == "index" else None)
    needed = tuple(port if port.kind == "param" or port.name in names else UNUSED for port in inputs)
    return (
        Program(inputs, program.outputs, initial, updated, _regrouped(program, rows)),
        Program(needed, program.outputs, initial, starts | holding, _regrouped(program, first_rows)),
    )


def with_mirror_images(program: Program, odd_streams: Collection[str]) -> Program:
    """``program`` with a twin of each path on the opposite draws, whose rows follow its own in an output."""
    count, odd = len(program.initial), _numbers(program, odd_streams)

    def mirrored(value: Expr) -> Expr | None:
        if value.op == "get":
            return state(count + value.fields[0], value.size)
        if value.op == "normal" or (value.op == "load" and value.fields[0] in odd):
            return -value
        if value.op == "uniform":  # Rounding must not carry it to an end of its range.
            return (value == 1).where(2.0**-25, (1 - value == 1).where(1 - 2.0**-24, 1 - value))
        return None

    def doubled(values: Mapping[int, Expr]) -> dict[int, Expr]:
        twins = zip(values, rewrite(list(values.values()), mirrored), strict=True)
        return dict(values) | {count + number: twin for number, twin in twins}

    twins = _regrouped(program, rewrite(_rows(program), mirrored))
    return Program(
        program.inputs,
        tuple(port._replace(width=2 * port.rows) for port in program.outputs),
        doubled(program.initial),
        doubled(program.updated),
        tuple(own + twin for own, twin in zip(program.observed, twins, strict=True)),
    )


class StepTable(NamedTuple):
    """A program for one path, whose output from point 1 on is the curve ``name`` of another."""

    name: str
    program: Program
    sources: frozenset[str]  # The inputs that its values follow. It only checks the others.


def with_values_per_step(program: Program, names: Collection[str]) -> tuple[Program, list[StepTable]]:
    """``program`` with the parameters ``names`` as curves, and the tables that it then reads.

    What a step needs of them is still the same for all paths. So it is tabulated in float64, as it would be
    computed once in float64 if they were constant, and a flat curve changes no result.
    """
    numbers = set(_numbers(program, names))
    if fixed := _reads([*program.initial.values(), *_rows(program)], numbers):
        raise ValueError(
            f"{program.inputs[fixed[0].fields[0]].name} cannot change from step to step, as this model also "
            "needs it at its start or in its results. Give it one value."
        )
    values, follows = operands_first(program.updated.values()), dict[Expr, frozenset[int]]()
    for value in values:
        if value.varies or OPCODES[value.op].is_marker or not all(x in follows for x in value.operands):
            continue
        operands = value.operands[:1] if value.op == "guard" else value.operands
        follows[value] = frozenset(value.fields[:1] if value.op == "param" else ()).union(
            *map(follows.__getitem__, operands)
        )
    used = [
        *program.updated.values(),
        *(x for value in values if value not in follows for x in value.operands),
    ]
    # A derivative is refused by input, so a table must not mix what may be differentiated with what may not.
    is_delicate = any(OPCODES[value.op].may_refuse for value in values)
    groups = defaultdict(list)
    for value in dict.fromkeys(x for x in used if numbers & follows.get(x, frozenset())):
        groups[follows[value] if is_delicate else frozenset()].append(value)

    inputs = [UNUSED if number in numbers else port for number, port in enumerate(program.inputs)]
    read = tuple(
        port._replace(kind="curve") if number in numbers else port if port.kind == "param" else UNUSED
        for number, port in enumerate(program.inputs)
    )
    loads, tables = dict[Expr, Expr](), []
    for rows in groups.values():
        sources = [
            program.inputs[number].name
            for number in sorted(frozenset().union(*(follows[row] for row in rows)))
        ]
        width = sum(row.size for row in rows)
        loads |= _loads(rows, len(inputs))
        inputs.append(Port("curve", f"({','.join(sources)})", width))
        updated = _rewritten(dict(enumerate(rows)), {x: _as_load(x) for x in _reads(rows, numbers)})
        observed = tuple(state(number, row.size) for number, row in updated.items())
        table = Program(read, (Port("path", "table", width),), _zeros(updated), updated, (observed,))
        tables.append(StepTable(inputs[-1].name, table, frozenset(sources)))
    return replace(program, inputs=tuple(inputs), updated=_rewritten(program.updated, loads)), tables
