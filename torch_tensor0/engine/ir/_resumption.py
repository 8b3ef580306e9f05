"""Rewritings by which a program gives its whole state, and goes on from such a state.

Only a step can read a value for each path. So a resumed run begins with *idle* steps, each of which sets the
states to the rows of the stream ``STATE``. One is enough. More of them bring the random counter, which holds
the number of the step, to where an unbroken run would have it.
"""

from dataclasses import replace

from torch_tensor0.engine.ir._arrays import filled
from torch_tensor0.engine.ir._compensation import text_to_run
from torch_tensor0.engine.ir._expr import Expr, node, operands_first, with_operands
from torch_tensor0.engine.ir._program import Port, Program, behind, parse_recursion, state, with_first_rows

STATE = "start.state"
# Its rows: the step of the whole grid that the run takes first, the idle steps, and the whole grid's steps.
CLOCK = Port("param", "start.clock", 3)


def in_final_form(program: Program, is_compensated: bool) -> Program:
    """``program`` as a kernel runs it, so that the residues of any compensated sums are among its states."""
    if is_compensated:
        return parse_recursion(text_to_run(program.text, True))
    return program.in_form(as_increments=False)


def carried_states(program: Program, copies: int, is_scored: bool) -> list[Expr]:
    """The states that the results rest on, for each of the ``copies`` of a path in turn.

    A likelihood ratio, which is the last output of a program that ``is_scored``, is no result.
    """
    results = program.observed[:-1] if is_scored else program.observed
    states = []
    for copy in range(copies):
        rows = [x for own in results for x in own[copy * len(own) // copies :][: len(own) // copies]]
        numbers = {value.fields[0] for value in behind(program, rows) if value.op == "get"}
        states += [state(number, program.initial[number].size) for number in sorted(numbers)]
    return states


def giving(program: Program, states: list[Expr]) -> Program:
    """``program`` with these ``states`` as its one output."""
    port = Port("path", "state", sum(value.size for value in states))
    return replace(program, outputs=(port,), observed=(tuple(states),))


def resumed(program: Program, states: list[Expr]) -> Program:
    """``program`` with the inputs ``CLOCK`` and ``STATE``, whose rows hold these ``states``.

    Any other state, such as a likelihood ratio, is 0 after the idle steps.
    """
    count = len(program.inputs)
    first_step, idle_steps, steps = (node("param", fields=(count, row)) for row in range(CLOCK.width))
    is_idle = node("index") < idle_steps
    on_the_grid = {"index": node("index") + first_step, "steps": steps}

    new: dict[Expr, Expr] = {}
    for value in operands_first(program.roots()):
        operands = [new[operand] for operand in value.operands]
        if value.op == "loop":  # No executor skips a loop, but it takes no turn if its first carry is 0.
            operands[0] = node("where", is_idle, 0.0, operands[0])
        new[value] = on_the_grid[value.op] if value.op in on_the_grid else with_operands(value, operands)
    moved = program.mapped(lambda roots: [new[root] for root in roots])

    loads = {
        x.fields[0]: node("load", fields=(count + 1, row), size=x.size) for row, x in with_first_rows(states)
    }
    updated = {}
    for number, first in moved.initial.items():
        stepped = moved.updated.get(number, state(number, first.size))
        updated[number] = node("where", is_idle, loads.get(number, filled(0.0, first.size)), stepped)
    return replace(
        moved,
        inputs=(*program.inputs, CLOCK, Port("stream", STATE, sum(value.size for value in states))),
        # The first idle step may call a user's function, which expects states that a path can have.
        initial={number: node("detach", first) for number, first in moved.initial.items()},
        updated=updated,
    )
