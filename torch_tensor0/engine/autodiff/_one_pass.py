"""Programs that give the outputs of a summed program and their first derivatives, from one run.

Each takes the inputs of the summed program. Its outputs are those of that program, and then one for each
input that is numbered in ``wrt``. They have no derivatives of their own.
"""

from dataclasses import replace
from functools import lru_cache, reduce
from itertools import accumulate

from torch_tensor0.engine.autodiff._adjoint import AdjointBuilder
from torch_tensor0.engine.autodiff._calculus import Activity
from torch_tensor0.engine.autodiff._carried import Carried, carried
from torch_tensor0.engine.autodiff._tangent import push_forward
from torch_tensor0.engine.ir._arrays import filled, part, positions, total
from torch_tensor0.engine.ir._compensation import compensated, uncompensated
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.engine.ir._program import Port, Program, assemble, parse, parse_recursion, with_first_rows

# The end of a Jacobian is repeated for each entry of the inputs.
_MOST_DIRECTIONS = 64


def _plain(text: str) -> Program:
    return parse_recursion(uncompensated(text) or text)


def _in_the_form_of(text: str, derived: str) -> str:
    """``derived``, with compensated sums if ``text`` has them."""
    return compensated(derived) if uncompensated(text) else derived


def _runs(program: Program, lengths: tuple[int, ...]) -> list[list[Expr]]:
    """What the first output observes, cut into runs of rows of these ``lengths``."""
    ends = list(accumulate(lengths))
    runs: list[list[Expr]] = [[] for _ in lengths]
    run = 0
    for row, value in with_first_rows(program.observed[0]):
        done = 0
        while done < value.size and run < len(runs):
            length = min(value.size - done, ends[run] - row - done)
            runs[run] += [part(value, done, length)] if length else []
            done += length
            run += row + done == ends[run]
    return runs


@lru_cache(maxsize=1024)
def with_gradient(text: str, wrt: tuple[int, ...], first: int, length: int) -> str:
    """The program for the gradient of the sum of ``length`` rows of the first output, from row ``first``."""
    program = _plain(text)
    end, finish = program.sums()
    _, values = _runs(program, (first, length))
    builder = AdjointBuilder(replace(program, observed=(tuple(values),)), wrt, first_sum=len(end))
    sections = builder.sections([(value, lift(1.0)) for value in values])
    sections["end"] = end + sections["end"]
    for name in ("step_back", "finish"):
        sections[name] = [
            e._replace(fields=(len(program.outputs) + e.fields[0], e.fields[1])) if e.op == "store" else e
            for e in sections.get(name, ())
        ]
    sections["finish"] += finish
    return _in_the_form_of(text, assemble(program.inputs, [*program.outputs, *builder.outputs], sections))


@lru_cache(maxsize=1024)
def with_cheap_gradient(text: str, wrt: tuple[int, ...]) -> str | None:
    """``with_gradient`` for a first output of one row, if that has a gradient which needs no way back."""
    program = _plain(text)
    try:
        is_cheap = program.outputs[0].rows == 1 and carried(program, Activity(program, wrt)) is not None
    except NotImplementedError:
        return None
    return with_gradient(text, wrt, 0, 1) if is_cheap else None


@lru_cache(maxsize=1024)
def is_moving(text: str, wrt: tuple[int, ...], row: int) -> bool:
    """Whether this ``row`` of the first output depends on the inputs numbered in ``wrt``."""
    program = _plain(text)
    active = Activity(program, wrt)
    return any(
        x in active for first, x in with_first_rows(program.observed[0]) if first <= row < first + x.size
    )


@lru_cache(maxsize=1024)
def with_jacobian(text: str, wrt: tuple[int, ...], lengths: tuple[int, ...], by_row: bool) -> str | None:
    """The program for the derivatives of the first output, or None if its paths cannot carry them.

    That output starts with runs of rows of these ``lengths``. Each run is added up, unless ``by_row``. The
    output for an input has, for each of its entries in turn, the derivative of each such sum or row.
    """
    program = _plain(text)
    inputs = [program.inputs[index] for index in wrt]
    if any(port.kind != "param" for port in inputs) or sum(port.rows for port in inputs) > _MOST_DIRECTIONS:
        return None
    count = sum(lengths) if by_row else len(lengths)
    states = carried(program, Activity(program, wrt), sweeps=count)
    if states is None:
        return None
    runs = _runs(program, lengths)
    if by_row:
        values = [value for run in runs for value in run]
    else:
        values = [reduce(Expr.__add__, map(total, run), lift(0.0)) for run in runs]
    observed = [
        tuple(slope for row in range(port.rows) for slope in _slopes_in(index, row, values, states))
        for index, port in zip(wrt, inputs, strict=True)
    ]
    outputs = [Port("param", f"d_{port.name}", port.rows * count) for port in inputs]
    derived = Program(
        program.inputs,
        (*program.outputs, *outputs),
        states.initial,
        states.updated,
        (*program.observed, *observed),
        states.noted,
    )
    return _in_the_form_of(text, derived.text)


@lru_cache(maxsize=1024)
def in_one_port(text: str) -> str:
    """``text`` with its outputs one after another in a single one, if they are all parameters.

    This is for speed: each output costs an allocation, and joining them costs a launch.
    """
    inputs, outputs, sections, _ = parse(text)
    if any(port.kind != "param" for port in outputs):
        return text
    *starts, rows = accumulate([port.rows for port in outputs], initial=0)
    finish = [
        e._replace(fields=(0, starts[e.fields[0]] + e.fields[1])) if e.op == "store" else e
        for e in sections["finish"]
    ]
    return assemble(inputs, [Port("param", "table", rows)], {**sections, "finish": finish})


def _slopes_in(index: int, row: int, values: list[Expr], states: Carried) -> list[Expr]:
    """The slopes of the ``values`` of an end in one entry of an input."""
    invariants = [invariant for own in states.slopes.values() for invariant in own]
    leaves = [value for value in operands_first([*values, *invariants]) if not value.operands]
    seeds = {
        leaf: lift(1.0) if leaf.size == 1 else positions(leaf.size) == row - leaf.fields[1]
        for leaf in leaves
        if leaf.op == "param" and leaf.fields[0] == index and 0 <= row - leaf.fields[1] < leaf.size
    }
    moves = push_forward(invariants, seeds)
    for leaf in leaves:
        own = states.slopes.get(leaf.fields[0], {}) if leaf.op == "get" else {}
        # An invariant of a branch that was not taken may move by NaN, and its slope is then 0.
        if terms := [node("scale", own[each], moves[each]) for each in own if each in moves]:
            seeds[leaf] = reduce(Expr.__add__, terms)
    found = push_forward(values, seeds)
    return [found.get(value, filled(0.0, value.size)) for value in values]
