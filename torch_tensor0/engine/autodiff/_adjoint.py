"""Reverse mode: the program that replays another's paths, and gives the gradients of its inputs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from torch_tensor0.engine.autodiff._calculus import Activity
from torch_tensor0.engine.autodiff._carried import Carried, carried
from torch_tensor0.engine.autodiff._linear import Cotangent
from torch_tensor0.engine.autodiff._pull_back import PullBack
from torch_tensor0.engine.autodiff._tape import taped
from torch_tensor0.engine.ir._arrays import Entries, in_layers, placed
from torch_tensor0.engine.ir._compensation import compensated, uncompensated
from torch_tensor0.engine.ir._expr import Expr, lift, node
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

Seeds: TypeAlias = list[tuple[Expr, Expr]]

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
    program, numbers = parse_recursion(pruned), " ".join(map(str, wrt))
    ports = [port._replace(name=f"grad_{port.name}") for port in program.outputs]
    read, first = "param" if program.is_summed else "load", len(program.inputs)
    seeds = [
        (value, node(read, fields=(first + output, row), size=value.size))
        for _, value, (output, row) in program.stores()
    ]
    builder = AdjointBuilder(program, wrt)
    form = ([*program.inputs, *ports], builder.outputs, builder.sections(seeds))
    if plain is None:
        return assemble(*form, f"{numbers};{pruned}")
    return compensated(assemble(*form), origin=f"{numbers};{compensated(pruned)}")


class AdjointBuilder:
    """Writes the sections that give the gradients of the inputs of ``program`` that are numbered in ``wrt``.

    Where that costs less, a program with an end carries its slopes forwards, and has no way back. The sums of
    the gradients are numbered from ``first_sum`` on.
    """

    def __init__(self, program: Program, wrt: tuple[int, ...], first_sum: int = 0) -> None:
        self.program, self.wrt, self.first_sum = program, wrt, first_sum
        self.outputs = [program.inputs[index] for index in wrt]
        self.active = Activity(program, wrt)
        # Only the way back writes the gradient of an input that is read at each step.
        is_by_step = any(port.kind != "param" for port in self.outputs)
        self.carried = None if is_by_step else carried(program, self.active)
        self.pull_back = PullBack(self.active, per_path=True)
        self.state_count = len(program.initial)
        # New states: the cotangent of each active state, and running sums for each invariant, by their size.
        self.cotangent_states = {
            n: self._new_state(program.initial[n].size) for n in self.active.useful_states()
        }
        self.sum_states: dict[tuple[Expr, int], Expr] = {}
        self.sum_slots: dict[Expr, int] = {}

    def sections(self, seeds: Seeds) -> dict[str, list[Effect]]:
        """The sections for ``seeds``, which pair what the program observes with its cotangent."""
        sections = self._with_way_back(seeds) if self.carried is None else self._one_way(self.carried, seeds)
        return sections | {"finish": self._finish()}

    def _one_way(self, states: Carried, seeds: Seeds) -> dict[str, list[Effect]]:
        leaves = self.pull_back(seeds)
        for leaf in [leaf for leaf in leaves if leaf.varies]:
            cotangent = leaves.pop(leaf).whole()
            for invariant, slope in states.slopes[leaf.fields[0]].items():
                leaves.setdefault(invariant, Cotangent(1)).add(cotangent * slope, 1)
        return {
            "start": sets(states.initial),
            "observe": sets(states.noted),
            "step": sets(states.updated),
            "end": self._sums(leaves),
        }

    def _with_way_back(self, seeds: Seeds) -> dict[str, list[Effect]]:
        program = self.program
        end = self._end(seeds) if program.has_end else []
        at_points, _ = self._section_back(program.noted, [] if program.has_end else seeds)
        observe, observe_back = taped(program, at_points, list(program.noted.values()))
        at_steps, leaves = self._section_back(program.updated, [])
        at_steps += self._gradient_stores(leaves, "load")
        step, step_back = taped(program, at_steps, list(program.updated.values()))
        start_back = self._start_back()
        zeros = dict.fromkeys(range(len(program.initial), self.state_count), lift(0.0))
        return {
            "start": sets({**program.initial, **zeros}),
            "observe": observe + sets(program.noted),
            "step": step + sets(program.updated),
            "end": end,
            "observe_back": observe_back,
            "step_back": step_back,
            "start_back": start_back,
        }

    def _new_state(self, size: int) -> Expr:
        self.state_count += 1
        return state(self.state_count - 1, size)

    def _sum(self, invariant: Expr, term: Expr) -> Effect:
        slot = self.sum_slots.setdefault(invariant, self.first_sum + len(self.sum_slots))
        return Effect("sum", term, (slot,))

    def _sums(self, leaves: dict[Expr, Cotangent]) -> list[Effect]:
        """The effects that add the cotangents of invariants to their sums over paths."""
        sums = []
        for invariant, cotangent in leaves.items():
            sums += [self._sum(invariant, term) for term in cotangent.crossed]
            cotangent.crossed = []
            if cotangent.by_size():
                sums.append(self._sum(invariant, cotangent.whole()))
        return sums

    def _end(self, seeds: Seeds) -> list[Effect]:
        leaves = self.pull_back(seeds)
        states = [leaf for leaf in leaves if leaf.varies]
        values = {self.cotangent_states[x.fields[0]].fields[0]: leaves.pop(x).whole() for x in states}
        return self._sums(leaves) + sets(values)

    def _section_back(
        self, changed: Mapping[int, Expr], seeds: Seeds
    ) -> tuple[list[Effect], dict[Expr, Cotangent]]:
        """The effects that undo a section in which the states become ``changed``, and its leaves.

        A path does not keep the cotangent of a matrix or a table. That goes into the sum over paths at once.
        """
        own = [(changed[old], new) for old, new in self.cotangent_states.items() if old in changed]
        leaves = self.pull_back([*seeds, *own])
        values = {new.fields[0]: lift(0.0) for _, new in own}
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
        return sets(values) + sums, leaves

    def _start_back(self) -> list[Effect]:
        leaves = self.pull_back(
            (self.program.initial[old], new) for old, new in self.cotangent_states.items()
        )
        for (invariant, size), running in self.sum_states.items():
            leaves.setdefault(invariant, Cotangent(invariant.size)).add(running, size)
        return self._sums(leaves)

    def _finish(self) -> list[Effect]:
        totals = [(x, node("total", fields=(slot,), size=x.size)) for x, slot in self.sum_slots.items()]
        return self._gradient_stores(PullBack(self.active, per_path=False)(totals), "param")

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
