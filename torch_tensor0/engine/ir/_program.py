"""Programs, and their translation to and from the text that the operator takes (docs/programs.md)."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, chain, count, islice
from typing import Any, NamedTuple

from torch_tensor0.engine.ir._arrays import join, spread
from torch_tensor0.engine.ir._draws import from_its_block, is_strided
from torch_tensor0.engine.ir._expr import Expr, node, operands_first, rewrite, with_operands
from torch_tensor0.engine.ir._loop import DRAWING, Body, local, make_loop
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._unrolling import unrolled
from torch_tensor0.ops._library import native

SECTIONS = ("setup", "start", "observe", "step", "end", "observe_back", "step_back", "start_back", "finish")
_SUMS = ("sum", "sum_squares")
_BACKWARD = ("observe_back", "step_back", "start_back")
_TOO_LONG = f"This model has more than {native.MAX_INSTRUCTIONS} instructions. Use fewer terms or components."
# An origin that starts so is the program itself, with its steps in the form that suits a long grid.
INCREMENTS = "increments;"


class Port(NamedTuple):
    """A tensor that a program reads or writes. ``width`` is 0 if it has no component axis."""

    kind: str
    name: str
    width: int = 0

    @property
    def rows(self) -> int:
        return self.width or 1

    @property
    def is_per_path(self) -> bool:
        return self.kind in ("stream", "path", "payoff")

    @property
    def rank(self) -> int:
        """The number of axes, without those of a batch and of replicates."""
        return {"param": 0, "curve": 1, "stream": 2, "path": 2, "payoff": 1}[self.kind] + (self.width > 0)

    def read(self, index: int) -> Expr:
        """All components of this port, which is input ``index``."""
        return node("param" if self.kind == "param" else "load", fields=(index, 0), size=self.rows)


class Effect(NamedTuple):
    """An instruction that puts ``value`` somewhere: ``set``, ``save``, ``store`` or a sum."""

    op: str
    value: Expr
    fields: tuple[int, ...]


def state(number: int, size: int = 1) -> Expr:
    return node("get", fields=(number,), size=size)


def with_first_rows(values: Iterable[Expr]) -> list[tuple[int, Expr]]:
    """Each of ``values`` with the row at which it starts, if they lie one after another in a port."""
    values = list(values)
    return list(zip(accumulate((value.size for value in values), initial=0), values, strict=False))


@dataclass(frozen=True, eq=False)
class Program:
    """A recursion: states start at ``initial``, become ``updated`` at each step, and give ``observed``.

    A state has the size of its initial value. The values that an output observes fill its rows in turn.
    After each stored point the states also become ``noted``. If the outputs are not paths, the program
    *has an end*: it observes once, after the last stored point. If they are parameters it is also *summed*,
    and gives the sums of what its paths observe.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initial: Mapping[int, Expr]
    updated: Mapping[int, Expr]
    observed: tuple[tuple[Expr, ...], ...]
    noted: Mapping[int, Expr] = field(default_factory=dict)

    @property
    def has_end(self) -> bool:
        return any(port.kind != "path" for port in self.outputs)

    @property
    def is_summed(self) -> bool:
        return any(port.kind == "param" for port in self.outputs)

    def stores(self) -> list[Effect]:
        rows = (
            (port, row, value)
            for port, values in enumerate(self.observed)
            for row, value in with_first_rows(values)
        )
        return [Effect("store", value, (port, row)) for port, row, value in rows]

    def roots(self) -> list[Expr]:
        return [*self.state_roots(), *(store.value for store in self.stores())]

    def state_roots(self) -> list[Expr]:
        """Every value that a state is given."""
        return [*self.initial.values(), *self.updated.values(), *self.noted.values()]

    def sums(self) -> tuple[list[Effect], list[Effect]]:
        """The effects of ``end`` and of ``finish`` that give the outputs of a summed program."""
        # Executors add up a value and its squares together if the one follows the other.
        by_term: dict[Expr, list[tuple[str, Effect]]] = {}
        for store in self.stores():
            value = store.value
            is_square = value.op == "mul" and value.operands[0] is value.operands[1]
            term, op = (value.operands[0], "sum_squares") if is_square else (value, "sum")
            by_term.setdefault(term, []).append((op, store))
        end: list[Effect] = []
        finish: list[Effect] = []
        for term, stores in by_term.items():
            for op, store in stores:
                finish.append(store._replace(value=node("total", fields=(len(end),), size=term.size)))
                end.append(Effect(op, term, (len(end),)))
        return end, finish

    def mapped(self, change: Callable[[list[Expr]], Sequence[Expr]]) -> Program:
        """The program whose roots are what ``change`` makes of these."""
        new = iter(change(self.roots()))
        initial, updated, noted = (
            {number: next(new) for number in values} for values in (self.initial, self.updated, self.noted)
        )
        observed = tuple(tuple(islice(new, len(values))) for values in self.observed)
        return Program(self.inputs, self.outputs, initial, updated, observed, noted)

    def keeping(self, outputs: Sequence[int]) -> Program:
        observed = tuple(self.observed[index] for index in outputs)
        return replace(self, outputs=tuple(self.outputs[index] for index in outputs), observed=observed)

    def in_form(self, as_increments: bool) -> Program:
        """The program with one form chosen for each step that ``Family.advance`` was given in two."""
        values = operands_first([*self.initial.values(), *self.updated.values()])
        if not any(value.op == "forms" for value in values):
            return self
        chosen: dict[Expr, Expr] = {}
        for value in values:
            operands = [chosen[operand] for operand in value.operands]
            chosen[value] = operands[as_increments] if value.op == "forms" else with_operands(value, operands)
        return replace(
            self,
            initial={number: chosen[value] for number, value in self.initial.items()},
            updated={number: chosen[value] for number, value in self.updated.items()},
        )

    def with_small_arrays_unrolled(self) -> Program:
        """The program in scalars, if it is narrow. An end may keep arrays that the rest does not."""
        entries = unrolled(self.roots())
        keeps_end = entries is None and self.has_end
        if keeps_end:
            entries = unrolled(self.state_roots())
        if entries is None:
            return self
        places = ((number, entry) for number, value in self.initial.items() for entry in range(value.size))
        numbers = dict(zip(places, count()))
        scalars = iter(
            rewrite(list(chain(*entries)), lambda x: state(numbers[x.fields]) if x.op == "get" else None)
        )
        initial, updated, noted = (
            {numbers[n, entry]: next(scalars) for n, value in values.items() for entry in range(value.size)}
            for values in (self.initial, self.updated, self.noted)
        )
        if not keeps_end:
            observed = tuple(tuple(islice(scalars, port.rows)) for port in self.outputs)
            return Program(self.inputs, self.outputs, initial, updated, observed, noted)

        def joined(x: Expr) -> Expr | None:
            return join(state(numbers[x.fields[0], e]) for e in range(x.size)) if x.op == "get" else None

        ends = iter(rewrite([store.value for store in self.stores()], joined))
        observed = tuple(tuple(islice(ends, len(values))) for values in self.observed)
        return Program(self.inputs, self.outputs, initial, updated, observed, noted)

    def _without_strided_draws(self) -> Program:
        steps = rewrite(list(self.updated.values()), lambda x: from_its_block(x) if is_strided(x) else None)
        return replace(self, updated=dict(zip(self.updated, steps, strict=True)))

    @cached_property
    def text(self) -> str:
        plain = self.in_form(as_increments=False)
        origin = "" if plain is self else INCREMENTS + self.in_form(as_increments=True).text
        plain = plain.with_small_arrays_unrolled()._without_strided_draws()
        sections = {"start": sets(plain.initial), "observe": sets(plain.noted), "step": sets(plain.updated)}
        if self.is_summed:
            sections["end"], sections["finish"] = plain.sums()
        else:
            sections.setdefault("end" if self.has_end else "observe", []).extend(plain.stores())
        return assemble(self.inputs, self.outputs, sections, origin)


def sets(values: Mapping[int, Expr]) -> list[Effect]:
    return [Effect("set", value, (number,)) for number, value in values.items()]


def behind(program: Program, roots: Iterable[Expr]) -> list[Expr]:
    """The values that ``roots`` rest on, at this step and at earlier ones."""
    wanted = list(roots)
    states: set[int] = set()
    while True:
        values = list(operands_first(wanted))
        new = {value.fields[0] for value in values if value.op == "get"} - states
        if not new:
            return values
        states |= new
        wanted += [
            own[number] for own in (program.initial, program.updated) for number in new if number in own
        ]


def check_length(roots: Iterable[Expr]) -> None:
    """Refuse values that no program can hold, before any pass copies them. Equal ones count once."""
    values = operands_first(roots)
    if len(values) <= native.MAX_INSTRUCTIONS:
        return
    numbers: dict[Expr, int] = {}
    lines: dict[tuple[Any, ...], int] = {}
    for value in values:
        line = (value.op, value.size, value.fields, *(numbers[operand] for operand in value.operands))
        numbers[value] = lines.setdefault(line, len(lines))
    if len(lines) > native.MAX_INSTRUCTIONS:
        raise ValueError(_TOO_LONG)


def _states_read(values: Iterable[Expr]) -> dict[int, int]:
    return {value.fields[0]: value.size for value in operands_first(values) if value.op == "get"}


def _live_states(effects: list[Effect]) -> dict[int, int]:
    """The size of each state that can reach an output."""
    writes: dict[int, list[Expr]] = {}
    for effect in effects:
        if effect.op == "set":
            writes.setdefault(effect.fields[0], []).append(effect.value)
    live: dict[int, int] = {}
    found = _states_read(effect.value for effect in effects if effect.op != "set")
    while found:
        live |= found
        read = _states_read(value for number in found for value in writes.get(number, ()))
        found = {number: size for number, size in read.items() if number not in live}
    return live


def _in_runs(values: list[Expr]) -> list[Expr]:
    """``values``, still after their operands, in long runs of one size that an executor makes one loop of."""
    if all(value.size == 1 for value in values if value.varies):
        return values
    # A stage opens with what crosses entries, and goes on with its scalars and then its arrays by size.
    places: dict[Expr, tuple[int, int]] = {}
    for value in values:
        stage, reached = max((places[operand] for operand in value.operands), default=(0, 0))
        rank = value.size if value.varies and not OPCODES[value.op].crosses else 0
        places[value] = (stage + (rank < reached), rank)
    return sorted(values, key=places.__getitem__)


class _Listing:
    """The instructions of one section. Equal ones are merged, and invariant ones go to ``setup``."""

    def __init__(self, states: dict[int, int], setup: _Listing | None) -> None:
        self.states, self.setup = states, setup or self
        self.lines: list[tuple[str, tuple[_Place, ...], tuple[str, ...]]] = []
        self.known: dict[Any, _Place] = {}
        self.first = 0

    def extend(self, effects: list[Effect]) -> None:
        waiting, places = deque(effects), dict[Expr, _Place]()

        def append_next() -> None:
            op, value, fields = waiting.popleft()
            self._append(op, places[value], fields=self._rendered(op, fields))

        for value in _in_runs(operands_first(effect.value for effect in effects)):
            self._place(value, places, self.known)
            # A scalar is summed as soon as it is known, so that hundreds of them need few registers.
            while (
                waiting
                and waiting[0].op in _SUMS
                and waiting[0].value.size == 1
                and waiting[0].value in places
            ):
                append_next()
        while waiting:
            append_next()

    def _rendered(self, op: str, fields: tuple[Any, ...]) -> tuple[str, ...]:
        return tuple(map(repr, (self.states[fields[0]],) if op in ("get", "set") else fields))

    def _append(self, op: str, *operands: _Place, fields: tuple[str, ...] = ()) -> _Place:
        if len(self.lines) >= native.MAX_INSTRUCTIONS:
            raise ValueError(_TOO_LONG)
        self.lines.append((op, operands, fields))
        return self, len(self.lines) - 1

    def _merge(self, value: Expr, operands: tuple[_Place, ...], known: dict[Any, _Place]) -> _Place:
        op = value.op if value.size == 1 else f"{value.op} [{value.size}]"
        line = (op, operands, self._rendered(value.op, value.fields))
        if line not in known:
            known[line] = self._append(op, *operands, fields=line[2])
        return known[line]

    def _place(self, value: Expr, places: dict[Expr, _Place], known: dict[Any, _Place]) -> None:
        """Add ``value`` to ``places``, which has its operands."""
        operands = tuple(places[operand] for operand in value.operands)
        if value.op == "loop":
            places[value] = self._append_loop(value.fields[0], operands)
        elif value.op == "result":
            places[value] = (self, operands[0][1] + value.fields[0])
        elif not value.varies:
            places[value] = self.setup._merge(value, operands, self.setup.known)
        elif value.op != "local":
            places[value] = self._merge(value, operands, known)

    def _append_loop(self, body: Body, operands: tuple[_Place, ...]) -> _Place:
        """Append a loop, and give the place of its first carry. Its body merges with nothing outside."""
        carries = [self._append("carry", first) for first in operands[: len(body.carried)]]
        self._append("loop")
        places = dict(zip(body.locals, [*carries, *operands[len(carries) :]], strict=True))
        known: dict[Any, _Place] = {}
        for value in operands_first(body.updated):
            self._place(value, places, known)
        for value in body.updated:
            self._append("next", places[value])
        return carries[0]

    def render(self) -> Iterable[str]:
        for op, operands, fields in self.lines:
            yield " ".join([op, *(str(home.first + line) for home, line in operands), *fields])


_Place = tuple[_Listing, int]


def assemble(
    inputs: Sequence[Port], outputs: Sequence[Port], sections: Mapping[str, list[Effect]], origin: str = ""
) -> str:
    """The text of a program with these effects. Whatever cannot reach an output is left out.

    A scalar that sets an array state goes into each of its entries.
    """
    sizes = _live_states([effect for effects in sections.values() for effect in effects])
    states = {old: new for new, old in enumerate(sorted(sizes))}
    setup = _Listing(states, None)
    listings = {"setup": setup}
    for name in SECTIONS[1:]:
        listings[name] = _Listing(states, setup)
        listings[name].extend(
            [
                Effect(op, spread(value, sizes[fields[0]]) if op == "set" else value, fields)
                for op, value, fields in sections.get(name, ())
                if op != "set" or fields[0] in states
            ]
        )
    lines = [f"tensor0-program {native.PROGRAM_VERSION}"]
    lines += [f"input {port.kind} {port.name} {port.width}" for port in inputs]
    lines += [f"output {port.kind} {port.name} {port.width}" for port in outputs]
    lines.append(f"states {len(states)}")
    first = 0
    for name, listing in listings.items():
        listing.first = first
        first += len(listing.lines)
        if listing.lines:
            lines += [name, *listing.render()]
    return ";".join([*lines, f"origin {origin}"] if origin else lines)


class Parsed(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sections: dict[str, list[Effect]]
    origin: str


def _close_loop(values: list[Expr], number: int, initial: list[Expr], updated: list[Expr]) -> None:
    """Make the loop at ``number``, and replace its carries among ``values`` by its results."""
    carries = slice(number - len(initial), number)
    draws = {value for value in values[number + 1 :] if value.op in DRAWING}
    values[carries] = results = make_loop(initial, values[carries], updated, draws)
    values[number] = results[0].operands[0]


@lru_cache(maxsize=1024)
def parse(text: str) -> Parsed:
    """Read and validate any program, an adjoint too. Equal instructions come back as one node."""
    inputs, outputs, instructions, origin = native.parse_program(text)
    values: list[Expr] = []
    sections: dict[str, list[Effect]] = {name: [] for name in SECTIONS}
    # For each open loop: the number of its `loop`, where its carries start, and where they go next.
    loops: list[tuple[int, list[Expr], list[Expr]]] = []
    initial: list[Expr] = []
    for section, op, numbers, fields, size in instructions:
        operands = [values[number] for number in numbers]
        values.append(local() if op == "carry" else node(op, *operands, fields=fields, size=size))
        if OPCODES[op].is_effect:
            sections[section].append(Effect(op, operands[0], fields))
        elif op == "carry":
            initial.append(operands[0])
        elif op == "loop":
            loops.append((len(values) - 1, initial, []))
            initial = []
        elif op == "next":
            loops[-1][2].append(operands[0])
            if len(loops[-1][2]) == len(loops[-1][1]):
                _close_loop(values, *loops.pop())
    return Parsed(
        tuple(Port(*port) for port in inputs), tuple(Port(*port) for port in outputs), sections, origin
    )


def parse_recursion(text: str) -> Program:
    """Read a program that only runs forwards."""
    inputs, outputs, sections, _ = parse(text)
    if any(sections[name] for name in _BACKWARD):
        raise ValueError("program has backward sections but no origin, so it cannot be differentiated.")
    initial, updated, noted = (
        {e.fields[0]: e.value for e in sections[name] if e.op == "set"}
        for name in ("start", "step", "observe")
    )
    if len({port.kind for port in outputs}) > 1:
        raise ValueError(
            "program has outputs of several kinds but no origin, so it cannot be differentiated."
        )
    stores = _summed_values(sections) + [e for e in sections["observe"] + sections["end"] if e.op == "store"]
    stores.sort(key=lambda effect: effect.fields)
    observed = tuple(tuple(e.value for e in stores if e.fields[0] == index) for index in range(len(outputs)))
    return Program(inputs, outputs, initial, updated, observed, noted)


def _summed_values(sections: Mapping[str, list[Effect]]) -> list[Effect]:
    """The stores of ``finish``, each with what a path adds to its total."""
    sums = [effect for effect in sections["end"] if effect.op in _SUMS]
    terms = {slot: value if op == "sum" else node("mul", value, value) for op, value, (slot,) in sums}
    if len(terms) < len(sums) or any(e.value.op != "total" for e in sections["finish"]):
        raise ValueError(
            "program has no origin, and its outputs are not plain sums over paths, so it cannot be "
            "differentiated."
        )
    return [store._replace(value=terms[store.value.fields[0]]) for store in sections["finish"]]
