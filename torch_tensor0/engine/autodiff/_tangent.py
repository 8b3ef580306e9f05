"""Forward mode: the program whose outputs are the directional derivatives of another's."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce

from torch_tensor0.engine.autodiff._calculus import Activity, choice_of, partials, smooth_operands
from torch_tensor0.engine.autodiff._linear import push_across
from torch_tensor0.engine.ir._arrays import filled, spread
from torch_tensor0.engine.ir._compensation import compensated, uncompensated
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.engine.ir._loop import DRAWING, Body, local, make_loop
from torch_tensor0.engine.ir._marks import sharpened
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program, parse_recursion, state

Tangents = dict[Expr, Expr]


def push_forward(roots: Iterable[Expr], seeds: Mapping[Expr, Expr]) -> Tangents:
    """The tangent of each value under ``roots`` that follows ``seeds``."""
    tangents, loops = dict(seeds), dict[Expr, dict[int, Expr]]()
    for value in operands_first(roots):
        if value.op == "loop":
            moved = {position: tangents[x] for position, x in enumerate(value.operands) if x in tangents}
            loops[value] = push_through_loop(value, [moved])[0] if moved else {}
        elif value.op == "result":
            if value.fields[0] in loops[value.operands[0]]:
                tangents[value] = loops[value.operands[0]][value.fields[0]]
        elif not any(operand in tangents for operand in smooth_operands(value)):
            continue
        elif OPCODES[value.op].selects:
            condition, *sides = choice_of(value)
            chosen = node("where", condition, *(tangents.get(side, 0.0) for side in sides))
            tangents[value] = spread(chosen, value.size)
        elif OPCODES[value.op].crosses:
            tangents[value] = push_across(value, tangents)
        else:
            terms = [apply(tangents[x]) for x, apply in partials(value, not value.varies) if x in tangents]
            tangents[value] = spread(reduce(Expr.__add__, terms), value.size)
    return tangents


def push_through_loop(loop: Expr, directions: Sequence[Mapping[int, Expr]]) -> list[dict[int, Expr]]:
    """The tangents of a loop's results, for each set of tangents of its operands. Both go by position.

    One wider loop makes the same draws and carries all the tangents along.
    """
    body: Body = loop.fields[0]
    count, bound = len(body.carried), dict(zip(body.locals, loop.operands, strict=True))
    initial, carried, updated = list(loop.operands[:count]), list(body.carried), list(body.updated)
    places = []
    for direction in directions:
        seeds = {body.locals[position]: local() for position in direction}
        bound |= {seeds[body.locals[position]]: tangent for position, tangent in direction.items()}
        while True:
            tangents = push_forward(body.updated, seeds)
            moved = [old for old, new in zip(body.carried, body.updated, strict=True) if new in tangents]
            if all(value in seeds for value in moved):
                break
            seeds = {value: local() for value in moved} | seeds
        twins = [position for position in range(count) if body.carried[position] in seeds]
        places.append({position: len(carried) + offset for offset, position in enumerate(twins)})
        initial += [direction.get(position, lift(0.0)) for position in twins]
        carried += [seeds[body.carried[position]] for position in twins]
        updated += [tangents.get(body.updated[position], lift(0.0)) for position in twins]
    draws = {value for value in operands_first(updated) if value.op in DRAWING}
    results = make_loop(initial, carried, updated, draws, bound)
    return [{position: results[place] for position, place in found.items()} for found in places]


@lru_cache(maxsize=1024)
def tangent(text: str, wrt: tuple[int, ...]) -> str:
    """The program that gives the directional derivatives of the outputs of ``text``.

    It takes the inputs of ``text``, then a direction for each input numbered in ``wrt``.
    """
    if plain := uncompensated(text):
        return compensated(tangent(plain, wrt))
    program = parse_recursion(text)
    active = Activity(program, wrt)
    directions = {index: len(program.inputs) + position for position, index in enumerate(wrt)}
    twins = {number: len(program.initial) + position for position, number in enumerate(active.states)}

    seeds: Tangents = {}
    for value in operands_first(program.roots()):
        if value.op == "get" and value in active:
            seeds[value] = state(twins[value.fields[0]], value.size)
        elif OPCODES[value.op].reads_input and value in active:
            index, *row = value.fields
            seeds[value] = node(value.op, *value.operands, fields=(directions[index], *row), size=value.size)
    tangents = push_forward(program.roots(), seeds)

    def of(value: Expr) -> Expr:
        return tangents.get(value, filled(0.0, value.size))

    def with_twins(values: dict[int, Expr]) -> dict[int, Expr]:
        return values | {twins[number]: of(value) for number, value in values.items() if number in twins}

    ports = tuple(program.inputs[index]._replace(name=f"d_{program.inputs[index].name}") for index in wrt)
    observed = tuple(tuple(map(of, values)) for values in program.observed)
    initial, updated = with_twins(dict(program.initial)), with_twins(dict(program.updated))
    noted = with_twins(dict(program.noted))
    derived = Program(program.inputs + ports, program.outputs, initial, updated, observed, noted)
    return derived.mapped(sharpened).text
