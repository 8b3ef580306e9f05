"""Programs, and their translation to and from the text that the operator takes (docs/programs.md)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from torch_tensor0.engine._expr import Expr, node, operands_first
from torch_tensor0.ops._library import native

SECTIONS = ("setup", "start", "observe", "step", "observe_back", "step_back", "start_back", "finish")


class Port(NamedTuple):
    """A tensor that a program reads or writes. ``width`` is 0 if it has no component axis."""

    kind: str
    name: str
    width: int = 0

    @property
    def rows(self) -> int:
        return self.width or 1

    @property
    def rank(self) -> int:
        """The number of axes, without a batch axis."""
        return {"param": 0, "curve": 1, "stream": 2, "path": 2}[self.kind] + (self.width > 0)

    def read(self, index: int, row: int) -> Expr:
        """Component ``row`` of this port, which is input ``index``."""
        return node("param" if self.kind == "param" else "load", fields=(index, row))


class Effect(NamedTuple):
    """An instruction that puts ``value`` somewhere: ``set``, ``save``, ``sum`` or ``store``."""

    op: str
    value: Expr
    fields: tuple[int, ...]


def state(number: int) -> Expr:
    return node("get", fields=(number,))


@dataclass(frozen=True, eq=False)
class Program:
    """A recursion: states start at ``initial``, become ``updated`` at each step, and give ``observed``."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initial: Mapping[int, Expr]
    updated: Mapping[int, Expr]
    observed: tuple[tuple[Expr, ...], ...]

    def stores(self) -> list[Effect]:
        rows = (
            (port, row, value)
            for port, values in enumerate(self.observed)
            for row, value in enumerate(values)
        )
        return [Effect("store", value, (port, row)) for port, row, value in rows]

    def roots(self) -> list[Expr]:
        return [*self.initial.values(), *self.updated.values(), *(store.value for store in self.stores())]

    def keeping(self, outputs: Sequence[int]) -> Program:
        observed = tuple(self.observed[index] for index in outputs)
        return replace(self, outputs=tuple(self.outputs[index] for index in outputs), observed=observed)

    @cached_property
    def text(self) -> str:
        sections = {"start": sets(self.initial), "observe": self.stores(), "step": sets(self.updated)}
        return assemble(self.inputs, self.outputs, sections)


def sets(values: Mapping[int, Expr]) -> list[Effect]:
    return [Effect("set", value, (number,)) for number, value in values.items()]


def _states_read(values: Iterable[Expr]) -> set[int]:
    return {value._fields[0] for value in operands_first(values) if value._op == "get"}


def _live_states(effects: list[Effect]) -> dict[int, int]:
    """New numbers for the states that can reach an output."""
    writes: dict[int, list[Expr]] = {}
    for effect in effects:
        if effect.op == "set":
            writes.setdefault(effect.fields[0], []).append(effect.value)
    live: set[int] = set()
    found = _states_read(effect.value for effect in effects if effect.op != "set")
    while found:
        live |= found
        found = _states_read(value for number in found for value in writes.get(number, ())) - live
    return {old: new for new, old in enumerate(sorted(live))}


class _Listing:
    """The instructions of one section. Equal ones are merged, and invariant ones go to ``setup``."""

    def __init__(self, states: dict[int, int], setup: _Listing | None) -> None:
        self.states, self.setup = states, setup or self
        self.lines: list[tuple[str, tuple[tuple[_Listing, int], ...], tuple[str, ...]]] = []
        self.known: dict[Any, int] = {}
        self.first = 0

    def add(
        self, op: str, operands: Iterable[tuple[_Listing, int]], fields: tuple[Any, ...]
    ) -> tuple[_Listing, int]:
        if op in ("get", "set"):
            fields = (self.states[fields[0]],)
        line = (op, tuple(operands), tuple(map(repr, fields)))
        if line not in self.known:
            self.known[line] = len(self.lines)
            self.lines.append(line)
        return self, self.known[line]

    def extend(self, effects: list[Effect]) -> None:
        places: dict[Expr, tuple[_Listing, int]] = {}
        for value in operands_first(effect.value for effect in effects):
            home = self if value._varies else self.setup
            places[value] = home.add(
                value._op, (places[operand] for operand in value._operands), value._fields
            )
        for effect in effects:
            self.add(effect.op, [places[effect.value]], effect.fields)

    def render(self) -> Iterable[str]:
        for op, operands, fields in self.lines:
            yield " ".join([op, *(str(home.first + line) for home, line in operands), *fields])


def assemble(
    inputs: Sequence[Port], outputs: Sequence[Port], sections: Mapping[str, list[Effect]], origin: str = ""
) -> str:
    """The text of a program with these effects. Whatever cannot reach an output is left out."""
    states = _live_states([effect for effects in sections.values() for effect in effects])
    setup = _Listing(states, None)
    listings = {"setup": setup}
    for name in SECTIONS[1:]:
        listings[name] = _Listing(states, setup)
        listings[name].extend([e for e in sections.get(name, ()) if e.op != "set" or e.fields[0] in states])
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


@lru_cache(maxsize=1024)
def parse(text: str) -> Parsed:
    """Read and validate any program, an adjoint too. Equal instructions come back as one node."""
    inputs, outputs, instructions, origin = native.parse_program(text)
    values: list[Expr] = []
    sections: dict[str, list[Effect]] = {name: [] for name in SECTIONS}
    for section, op, operands, fields in instructions:
        values.append(node(op, *(values[number] for number in operands), fields=fields))
        if op in ("set", "save", "sum", "store"):
            sections[section].append(Effect(op, values[operands[0]], fields))
    return Parsed(
        tuple(Port(*port) for port in inputs), tuple(Port(*port) for port in outputs), sections, origin
    )


def parse_recursion(text: str) -> Program:
    """Read a program that only runs forwards."""
    inputs, outputs, sections, _ = parse(text)
    if any(sections[name] for name in SECTIONS[4:]):
        raise ValueError("program has backward sections but no origin, so it cannot be differentiated.")
    initial, updated = (
        {e.fields[0]: e.value for e in sections[name] if e.op == "set"} for name in ("start", "step")
    )
    stored = {effect.fields: effect.value for effect in sections["observe"] if effect.op == "store"}
    observed = tuple(
        tuple(stored[index, row] for row in range(port.rows)) for index, port in enumerate(outputs)
    )
    return Program(inputs, outputs, initial, updated, observed)
