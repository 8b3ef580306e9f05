"""Reverse mode: the program that replays another's paths and walks back along them."""

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

from torch_tensor0.engine.autodiff._calculus import Activity, partials, smooth_operands
from torch_tensor0.engine.autodiff._linear import Cotangent, pull_across
from torch_tensor0.engine.autodiff._tangent import push_through_loop
from torch_tensor0.engine.autodiff._tape import taped
from torch_tensor0.engine.ir._arrays import Entries, in_layers, placed
from torch_tensor0.engine.ir._compensation import compensated, uncompensated
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import (
    INCREMENTS,
    Effect,
    Program,
    assemble,
    parse,
    parse_recursion,
    sets,
    state,
    with_first_rows,
)

# A run of zeros in a gradient is stored as scalars up to this length, so that it alone makes no array.
_MOST_SCALAR_ZEROS = 256


class Origin(NamedTuple):
    """What an adjoint was derived from, which is all that its own derivatives need."""

    program: str
    wrt: tuple[int, ...]


@lru_cache(maxsize=1024)
def origin_of(text: str) -> Origin | None:
    _, outputs, _, origin = parse(text)
    if not origin or origin.lstrip().startswith(INCREMENTS) or uncompensated(text):
        return None
    numbers, _, program = origin.replace("\n", ";").partition(";")
    wrt = tuple(int(word) for word in numbers.split() if word.isdecimal())
    if len(wrt) != len(outputs) or any(index >= len(parse(program).inputs) for index in wrt):
        raise ValueError(
            f"program is malformed: its origin names the inputs {numbers[:80]!r}, which do not match it."
        )
    return Origin(program, wrt)


@lru_cache(maxsize=1024)
def adjoint(text: str, wrt: tuple[int, ...], used: tuple[int, ...]) -> str:
    """The program that gives the gradients of the inputs of ``text`` that are numbered in ``wrt``.

    It takes the inputs of ``text``, then a cotangent for each output numbered in ``used``.
    """
    plain = uncompensated(text)
    pruned = parse_recursion(plain or text).keeping(used).text
    builder, numbers = _AdjointBuilder(parse_recursion(pruned), wrt), " ".join(map(str, wrt))
    if plain is None:
        return builder.text(f"{numbers};{pruned}")
    return compensated(builder.text(""), origin=f"{numbers};{compensated(pruned)}")


def _loop_slopes(loop: Expr, active: Container[Expr]) -> list[tuple[Expr, dict[int, Expr]]]:
    """Each active operand with the slopes of the results in it. Forward mode finds them without a tape."""
    moving = [position for position, operand in enumerate(loop.operands) if operand in active]
    slopes = push_through_loop(loop, [{position: lift(1.0)} for position in moving])
    return [(loop.operands[position], found) for position, found in zip(moving, slopes, strict=True)]


def pull_back(
    seeds: Iterable[tuple[Expr, Expr]], active: Container[Expr], per_path: bool
) -> dict[Expr, Cotangent]:
    """Carry cotangents from ``seeds`` to the leaves. Along a path, an invariant counts as a leaf."""
    seeds = [(value, cotangent) for value, cotangent in seeds if value in active]
    cotangents: dict[Expr, Cotangent] = {}
    leaves: dict[Expr, Cotangent] = {}
    # The values whose cotangent may be the exact zero of a branch not taken, where slopes can be NaN.
    selected: set[Expr] = set()
    loops: dict[Expr, list[tuple[Expr, dict[int, Expr]]]] = {}

    def of(value: Expr) -> Cotangent:
        return cotangents.setdefault(value, Cotangent(value.size))

    for value, cotangent in seeds:
        of(value).add(cotangent, value.size)
    for value in reversed(operands_first(value for value, _ in seeds)):
        if value not in cotangents:
            continue
        if not value.operands or value.op == "lookup" or (per_path and not value.varies):
            leaves[value] = cotangents[value]
            continue
        cotangent = cotangents[value].whole()
        if value in selected or OPCODES[value.op].selects:
            selected.update(smooth_operands(value))
        if value.op == "result":
            (loop,), (position,) = value.operands, value.fields
            if loop not in loops:
                loops[loop] = _loop_slopes(loop, active)
            for operand, slopes in loops[loop]:
                if position in slopes:
                    of(operand).add(node("scale", cotangent, slopes[position]), 1)
                    selected.add(operand)
        elif value.op == "slice":
            of(value.operands[0]).pieces.append((value.fields[0], cotangent))
        elif OPCODES[value.op].crosses:
            for position, operand in enumerate(smooth_operands(value)):
                if operand in active:
                    of(operand).add_crossed(pull_across(value, position, cotangent))
        else:
            for operand, apply in partials(value, zero_wins=value in selected or not per_path):
                if operand in active:
                    of(operand).add(apply(cotangent), value.size)
    return leaves


class _AdjointBuilder:
    def __init__(self, program: Program, wrt: tuple[int, ...]) -> None:
        self.program, self.wrt = program, wrt
        self.active = Activity(program, wrt)
        self.state_count = len(program.initial)
        # New states: the cotangent of each active state, and running sums for each invariant, by their size.
        self.cotangent_states = {n: self._new_state(program.initial[n].size) for n in self.active.states}
        self.sum_states: dict[tuple[Expr, int], Expr] = {}
        self.sum_slots: dict[Expr, int] = {}

    def text(self, origin: str) -> str:
        program = self.program
        observe, observe_back = taped(program, self._observe_back())
        step, step_back = taped(program, self._step_back(), list(program.updated.values()))
        start_back = self._start_back()
        zeros = dict.fromkeys(range(len(program.initial), self.state_count), lift(0.0))
        sections = {
            "start": sets({**program.initial, **zeros}),
            "observe": observe,
            "step": step + sets(program.updated),
            "observe_back": observe_back,
            "step_back": step_back,
            "start_back": start_back,
            "finish": self._finish(),
        }
        cotangents = [port._replace(name=f"grad_{port.name}") for port in program.outputs]
        return assemble(
            [*program.inputs, *cotangents], [program.inputs[index] for index in self.wrt], sections, origin
        )

    def _new_state(self, size: int) -> Expr:
        self.state_count += 1
        return state(self.state_count - 1, size)

    def _sum(self, invariant: Expr, term: Expr) -> Effect:
        return Effect("sum", term, (self.sum_slots.setdefault(invariant, len(self.sum_slots)),))

    def _add_leaves(self, leaves: dict[Expr, Cotangent], values: dict[int, Expr]) -> list[Effect]:
        """Add the cotangents of states and invariants to ``values``, or else to the present states.

        A path does not keep the cotangent of a matrix or a table. That goes into the sum over paths at once.
        """
        sums = []

        def add(current: Expr, term: Expr) -> None:
            values[current.fields[0]] = values.get(current.fields[0], current) + term

        for leaf, cotangent in leaves.items():
            if leaf.op == "get":
                add(self.cotangent_states[leaf.fields[0]], cotangent.whole())
            elif not leaf.varies:
                sums += [self._sum(leaf, term) for term in cotangent.crossed]
                for size, term in cotangent.by_size().items():
                    if (leaf, size) not in self.sum_states:
                        self.sum_states[leaf, size] = self._new_state(size)
                    add(self.sum_states[leaf, size], term)
        return sets(values) + sums

    def _observe_back(self) -> list[Effect]:
        first = len(self.program.inputs)
        seeds = [
            (value, node("load", fields=(first + output, row), size=value.size))
            for _, value, (output, row) in self.program.stores()
        ]
        return self._add_leaves(pull_back(seeds, self.active, per_path=True), {})

    def _step_back(self) -> list[Effect]:
        updated = self.program.updated
        seeds = [(updated[old], new) for old, new in self.cotangent_states.items() if old in updated]
        leaves = pull_back(seeds, self.active, per_path=True)
        zeros = {new.fields[0]: lift(0.0) for _, new in seeds}
        return self._add_leaves(leaves, zeros) + self._gradient_stores(leaves, "load")

    def _start_back(self) -> list[Effect]:
        seeds = [(self.program.initial[old], new) for old, new in self.cotangent_states.items()]
        leaves = pull_back(seeds, self.active, per_path=True)
        for (invariant, size), running in self.sum_states.items():
            leaves.setdefault(invariant, Cotangent(invariant.size)).add(running, size)
        sums = []
        for invariant, cotangent in leaves.items():
            sums += [self._sum(invariant, term) for term in cotangent.crossed]
            cotangent.crossed = []
            if cotangent.by_size():
                sums.append(self._sum(invariant, cotangent.whole()))
        return sums

    def _finish(self) -> list[Effect]:
        totals = [(x, node("total", fields=(slot,), size=x.size)) for x, slot in self.sum_slots.items()]
        return self._gradient_stores(pull_back(totals, self.active, per_path=False), "param")

    def _gradient_stores(self, leaves: dict[Expr, Cotangent], op: str) -> list[Effect]:
        pieces: dict[int, list[tuple[int, Expr]]] = {index: [] for index in self.wrt}
        for leaf, cotangent in leaves.items():
            if leaf.op == op:
                pieces[leaf.fields[0]].append((leaf.fields[1], cotangent.whole()))
            elif leaf.op == "lookup":
                # Each row has a sum over paths of its own, so their order is fixed and needs no atomics.
                index, rows = leaf.fields[0], self.program.inputs[leaf.fields[0]].rows
                chosen, whole = leaf.operands[0].floor().clamp(0, rows - 1), cotangent.whole()
                pieces[index] += [(row, (chosen == row) * whole) for row in range(rows)]
        return [
            Effect("store", value, (output, row))
            for output, index in enumerate(self.wrt)
            if (self.program.inputs[index].kind == "param") == (op == "param")
            for row, value in with_first_rows(_filling(pieces[index], self.program.inputs[index].rows))
        ]


def _filling(pieces: list[tuple[int, Expr]], rows: int) -> list[Expr]:
    """Values that fill ``rows`` rows in turn with the sum of ``pieces``, which may overlap or leave gaps."""
    layer, *others = in_layers(pieces, rows)
    if others:
        return [placed(pieces, rows)]
    return [
        entry
        for value in layer
        for entry in (
            Entries(value) if value.op == "constant" and value.size <= _MOST_SCALAR_ZEROS else [value]
        )
    ]
