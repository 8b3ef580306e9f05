"""Bounded loops inside a step.

A loop is one node. Its operands are the first values of its carries and then its arguments, and its field is
a body that reads nothing else. So code that walks a program need not know about cycles. The loop turns while
its first carry is above 0, and ``result`` nodes read the carries afterwards.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch_tensor0.engine.ir._expr import Expr, node, operands_first, rewrite
from torch_tensor0.engine.ir._opcodes import OPCODES

DRAWING = frozenset(op for op, opcode in OPCODES.items() if opcode.draws)


@dataclass(frozen=True, eq=False)
class Body:
    carried: tuple[Expr, ...]
    arguments: tuple[Expr, ...]
    updated: tuple[Expr, ...]

    @property
    def locals(self) -> tuple[Expr, ...]:
        """What stands for each operand of the loop."""
        return self.carried + self.arguments


def local() -> Expr:
    return node("local")


def make_loop(
    initial: Sequence[Expr],
    carried: Sequence[Expr],
    updated: Sequence[Expr],
    draws: Collection[Expr],
    bound: Mapping[Expr, Expr] | None = None,
) -> list[Expr]:
    """The final values of ``carried``, which are locals that start at ``initial`` and become ``updated``.

    Whatever follows neither them nor ``draws`` is computed before the loop, with ``bound`` filled in.
    """
    inside, stand_ins = {value: value for value in carried}, dict[Expr, Expr]()

    def seen_inside(value: Expr) -> Expr:
        if value in inside or value.op == "constant":
            return inside.get(value, value)
        return stand_ins.setdefault(value, local())

    for value in operands_first(updated):
        if value in draws or any(operand in inside for operand in value.operands):
            if value.size > 1 or OPCODES[value.op].crosses:
                raise ValueError(
                    "A loop inside a step works on scalars. Take the entries of its arrays first."
                )
            inside[value] = node(value.op, *map(seen_inside, value.operands), fields=value.fields)
    closed = tuple(map(seen_inside, updated))
    arguments = rewrite(list(stand_ins), bound.get) if bound else list(stand_ins)
    body = Body(tuple(carried), tuple(stand_ins.values()), closed)
    loop = node("loop", *initial, *arguments, fields=(body,))
    return [node("result", loop, fields=(position,)) for position in range(len(carried))]
