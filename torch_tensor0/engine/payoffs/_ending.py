"""What a payoff adds to the program of a model: states that follow the path, and the values at its end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from torch_tensor0.engine.ir._expr import Expr, node, operands_first, rewrite
from torch_tensor0.engine.ir._program import Port, state


class Attached(NamedTuple):
    """An ending in one program. A noted value reads the states as they were before its point."""

    initial: dict[int, Expr]  # The first value of each new state, which is the same on all paths.
    noted: dict[int, Expr]  # The values that the states take at each stored point, all at once.
    values: list[Expr]  # Each result, flat. It reads the states and the outputs after the last point.


@dataclass(frozen=True, eq=False)
class Ending:
    """A payoff for one path and one member. Its own states and inputs are numbered from 0."""

    points: tuple[int, ...]  # The grid points that it reads, rising. The opcode ``column`` counts them.
    ports: tuple[Port, ...]
    shapes: tuple[tuple[int, ...], ...]  # Of each result.
    initial: Mapping[int, Expr]
    noted: Mapping[int, Expr]
    values: Sequence[Expr]
    dtypes: tuple[torch.dtype, ...] = ()  # Of each result, as the payoff gives it on stored paths.

    @cached_property
    def outputs(self) -> frozenset[int]:
        """The outputs of the model that this payoff reads."""
        values = operands_first([*self.noted.values(), *self.values])
        return frozenset(value.fields[0] for value in values if value.op == "output")

    def attached(self, outputs: Sequence[Expr], first_state: int, first_input: int) -> Attached:
        """The ending in a program with these ``outputs``, and with so many states and inputs before it."""

        def placed(leaf: Expr) -> Expr | None:
            if leaf.op == "output":
                return outputs[leaf.fields[0]]
            if leaf.op == "get":
                return state(first_state + leaf.fields[0], leaf.size)
            if leaf.op == "param":
                return node("param", fields=(first_input + leaf.fields[0], leaf.fields[1]), size=leaf.size)
            return None

        found = iter(rewrite([*self.initial.values(), *self.noted.values(), *self.values], placed))
        initial = {first_state + number: next(found) for number in self.initial}
        noted = {first_state + number: next(found) for number in self.noted}
        return Attached(initial, noted, list(found))


def output(number: int, rows: int) -> Expr:
    """What stands for an output of the model at the present point, until the ending is attached."""
    return node("output", fields=(number,), size=rows)
