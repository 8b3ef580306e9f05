"""Makes equal values the same object, for a pass that compares them before they become a text."""

from collections.abc import Iterable
from typing import Any

from torch_tensor0.engine.ir._expr import Expr, operands_first, with_operands


def instruction_of(value: Expr) -> tuple[Any, ...]:
    """What ``value`` does with its operands. Numbers count by their text, which tells 0 from -0."""
    return value.op, value.size, id(value.fields[0]) if value.op == "loop" else repr(value.fields)


class Sharing:
    """Rebuilds values with some of their parts ``replaced``. Those under ``roots`` are used again."""

    def __init__(self, roots: Iterable[Expr] = ()) -> None:
        self.replaced: dict[Expr, Expr] = {}
        self._made = {_key(value): value for value in operands_first(roots)}

    def __call__(self, root: Expr) -> Expr:
        if root not in self.replaced:
            for value in operands_first([root]):
                if value not in self.replaced:
                    new = with_operands(value, [self.replaced[operand] for operand in value.operands])
                    self.replaced[value] = self._made.setdefault(_key(new), new)
        return self.replaced[root]


def _key(value: Expr) -> tuple[Any, ...]:
    return *instruction_of(value), *map(id, value.operands)
