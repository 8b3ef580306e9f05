"""Reverse mode: the program that replays another's paths and walks back along them."""

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

from torch_tensor0.engine.autodiff._calculus import Activity, partials
from torch_tensor0.engine.autodiff._tangent import push_through_loop
from torch_tensor0.engine.ir._compensation import compensated, uncompensated
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, rewrite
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
)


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
) -> dict[Expr, Expr]:
    """Carry cotangents from ``seeds`` to the leaves. Along a path, an invariant counts as a leaf."""
    seeds = [(value, cotangent) for value, cotangent in seeds if value in active]
    cotangents: dict[Expr, Expr] = {}
    leaves: dict[Expr, Expr] = {}
    # The values whose cotangent may be the exact zero of a branch not taken, where slopes can be NaN.
    selected: set[Expr] = set()
    loops: dict[Expr, list[tuple[Expr, dict[int, Expr]]]] = {}

    def contribute(value: Expr, term: Expr) -> None:
        cotangents[value] = cotangents[value] + term if value in cotangents else term

    for value, cotangent in seeds:
        contribute(value, cotangent)
    for value in reversed(operands_first(value for value, _ in seeds)):
        if value not in cotangents:
            continue
        if not value.operands or value.op == "lookup" or (per_path and not value.varies):
            leaves[value] = cotangents[value]
            continue
        if value.op == "result":
            (loop,), (position,) = value.operands, value.fields
            if loop not in loops:
                loops[loop] = _loop_slopes(loop, active)
            for operand, slopes in loops[loop]:
                if position in slopes:
                    contribute(operand, node("scale", cotangents[value], slopes[position]))
                    selected.add(operand)
            continue
        for operand, apply in partials(value, zero_wins=value in selected or not per_path):
            if operand in active:
                contribute(operand, apply(cotangents[value]))
                if value in selected or OPCODES[value.op].selects:
                    selected.add(operand)
    return leaves


class _AdjointBuilder:
    def __init__(self, program: Program, wrt: tuple[int, ...]) -> None:
        self.program, self.wrt = program, wrt
        self.active = Activity(program, wrt)
        self.state_count = len(program.initial)
        # New states: the cotangent of each active state, and a running sum for each invariant.
        self.cotangent_states = {number: self._new_state() for number in self.active.states}
        self.sum_states: dict[Expr, int] = {}

    def text(self, origin: str) -> str:
        program = self.program
        observe, observe_back = self._taped(self._observe_back())
        step, step_back = self._taped(self._step_back())
        start_back, finish = self._start_back_and_finish()
        zeros = dict.fromkeys(range(len(program.initial), self.state_count), lift(0.0))
        sections = {
            "start": sets({**program.initial, **zeros}),
            "observe": observe,
            "step": step + sets(program.updated),
            "observe_back": observe_back,
            "step_back": step_back,
            "start_back": start_back,
            "finish": finish,
        }
        cotangents = [port._replace(name=f"grad_{port.name}") for port in program.outputs]
        return assemble(
            [*program.inputs, *cotangents], [program.inputs[index] for index in self.wrt], sections, origin
        )

    def _new_state(self) -> int:
        self.state_count += 1
        return self.state_count - 1

    def _add_leaves(self, leaves: dict[Expr, Expr], values: dict[int, Expr]) -> list[Effect]:
        """Add the cotangents of states and invariants to ``values``, or else to the present states."""
        for leaf, cotangent in leaves.items():
            if leaf.op == "get":
                number = self.cotangent_states[leaf.fields[0]]
            elif leaf.op in ("load", "lookup"):
                continue
            else:
                if leaf not in self.sum_states:
                    self.sum_states[leaf] = self._new_state()
                number = self.sum_states[leaf]
            values[number] = values.get(number, state(number)) + cotangent
        return sets(values)

    def _observe_back(self) -> list[Effect]:
        first = len(self.program.inputs)
        seeds = [
            (e.value, node("load", fields=(first + e.fields[0], e.fields[1]))) for e in self.program.stores()
        ]
        return self._add_leaves(pull_back(seeds, self.active, per_path=True), {})

    def _step_back(self) -> list[Effect]:
        changed = {
            new: self.program.updated[old]
            for old, new in self.cotangent_states.items()
            if old in self.program.updated
        }
        leaves = pull_back(
            [(value, state(number)) for number, value in changed.items()], self.active, per_path=True
        )
        return self._add_leaves(leaves, dict.fromkeys(changed, lift(0.0))) + self._gradient_stores(
            leaves, "load"
        )

    def _start_back_and_finish(self) -> tuple[list[Effect], list[Effect]]:
        seeds = [(self.program.initial[old], state(new)) for old, new in self.cotangent_states.items()]
        summed = pull_back(seeds, self.active, per_path=True)
        for invariant, number in self.sum_states.items():
            summed[invariant] = summed.get(invariant, lift(0.0)) + state(number)
        sums = [Effect("sum", value, (slot,)) for slot, value in enumerate(summed.values())]
        totals = [(invariant, node("total", fields=(slot,))) for slot, invariant in enumerate(summed)]
        return sums, self._gradient_stores(pull_back(totals, self.active, per_path=False), "param")

    def _gradient_stores(self, leaves: dict[Expr, Expr], op: str) -> list[Effect]:
        found: dict[tuple[int, ...], Expr] = {}
        for leaf, cotangent in leaves.items():
            if leaf.op == op:
                found[leaf.fields] = found.get(leaf.fields, lift(0.0)) + cotangent
            elif leaf.op == "lookup":
                # Each row has a sum over paths of its own, so their order is fixed and needs no atomics.
                index, rows = leaf.fields[0], self.program.inputs[leaf.fields[0]].rows
                chosen = leaf.operands[0].floor().clamp(0, rows - 1)
                for row in range(rows):
                    found[index, row] = found.get((index, row), lift(0.0)) + (chosen == row) * cotangent
        return [
            Effect("store", found.get((index, row), lift(0.0)), (output, row))
            for output, index in enumerate(self.wrt)
            if (self.program.inputs[index].kind == "param") == (op == "param")
            for row in range(self.program.inputs[index].rows)
        ]

    def _taped(self, backward: list[Effect]) -> tuple[list[Effect], list[Effect]]:
        """The saves that ``backward`` needs on the way out, and ``backward`` reading them."""
        slots: dict[Expr, int] = {}

        def restore(value: Expr) -> Expr | None:
            # A state that never changes still has its value on the way back.
            is_fixed_state = value.op == "get" and value.fields[0] not in self.program.updated
            if is_fixed_state or not OPCODES[value.op].is_taped:
                return None
            return node("restore", fields=(slots.setdefault(value, len(slots)),))

        values = rewrite([effect.value for effect in backward], restore)
        # A state that only feeds a taped draw was given a slot too, but nothing reads it.
        read = [value.fields[0] for value in operands_first(values) if value.op == "restore"]
        packed = {slot: node("restore", fields=(position,)) for position, slot in enumerate(read)}
        values = rewrite(values, lambda value: packed[value.fields[0]] if value.op == "restore" else None)
        saved = list(slots)
        saves = [Effect("save", saved[slot], (position,)) for position, slot in enumerate(read)]
        return saves, [effect._replace(value=value) for effect, value in zip(backward, values, strict=True)]
