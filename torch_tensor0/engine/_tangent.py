"""Forward mode: the program whose outputs are the directional derivatives of another's."""

from functools import lru_cache, reduce

from torch_tensor0.engine._calculus import Activity, partials
from torch_tensor0.engine._expr import Expr, lift, operands_first
from torch_tensor0.engine._program import Program, parse_recursion, state


@lru_cache(maxsize=1024)
def tangent(text: str, wrt: tuple[int, ...]) -> str:
    """Its inputs are those of ``text``, then a direction for each input numbered in ``wrt``."""
    program = parse_recursion(text)
    active = Activity(program, wrt)
    directions = {index: len(program.inputs) + position for position, index in enumerate(wrt)}
    twins = {number: len(program.initial) + position for position, number in enumerate(active.states)}

    tangents: dict[Expr, Expr] = {}
    for value in operands_first(program.roots()):
        if value not in active:
            tangents[value] = lift(0.0)
        elif value._op == "get":
            tangents[value] = state(twins[value._fields[0]])
        elif value._op in ("param", "load"):
            index, row = value._fields
            tangents[value] = program.inputs[index].read(directions[index], row)
        else:
            terms = [apply(tangents[x]) for x, apply in partials(value, not value._varies) if x in active]
            tangents[value] = reduce(Expr.__add__, terms)

    def with_twins(values: dict[int, Expr]) -> dict[int, Expr]:
        return values | {
            twins[number]: tangents[value] for number, value in values.items() if number in twins
        }

    ports = tuple(program.inputs[index]._replace(name=f"d_{program.inputs[index].name}") for index in wrt)
    observed = tuple(tuple(tangents[value] for value in values) for values in program.observed)
    initial, updated = with_twins(dict(program.initial)), with_twins(dict(program.updated))
    return Program(program.inputs + ports, program.outputs, initial, updated, observed).text
