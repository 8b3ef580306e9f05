"""What an adjoint saves on its way out, to read on its way back. All else is computed again."""

from collections.abc import Callable, Sequence

from torch_tensor0.engine.ir._expr import Expr, node, operands_first, rewrite
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Effect, Program

# An entry of a product of this depth costs more to compute again than to write and read.
_LEAST_TAPED_DEPTH = 16


def taped(program: Program, backward: list[Effect]) -> tuple[list[Effect], list[Effect]]:
    """The saves that the effects ``backward`` need from a section of ``program``, and those reading them."""
    roots, forward = [effect.value for effect in backward], set(operands_first(program.roots()))

    def is_taped(value: Expr) -> bool:
        if value.op == "get":  # A state that never changes still has its value on the way back.
            return value.fields[0] in program.updated
        if value.op == "product":
            return value.varies and value in forward and value.fields[0] >= _LEAST_TAPED_DEPTH
        return OPCODES[value.op].is_taped

    def is_part_of_a_state(value: Expr) -> bool:
        return value.op == "slice" and value.operands[0].op == "get" and is_taped(value.operands[0])

    # A delay line is long, and only its end is read. So parts are saved, unless the whole is needed anyway.
    needed = set(_first_found(roots, lambda value: is_taped(value) or is_part_of_a_state(value)))
    saved = _first_found(
        roots, lambda x: is_taped(x) or (is_part_of_a_state(x) and x.operands[0] not in needed)
    )
    restores = {value: node("restore", fields=(slot,), size=value.size) for slot, value in enumerate(saved)}
    saves = [Effect("save", value, (slot,)) for slot, value in enumerate(saved)]
    values = rewrite(roots, restores.get)
    return saves, [effect._replace(value=value) for effect, value in zip(backward, values, strict=True)]


def _first_found(roots: Sequence[Expr], matches: Callable[[Expr], bool]) -> list[Expr]:
    """The values under ``roots`` that match, and that can be reached without passing another that does."""
    found, seen, stack = [], set(), list(reversed(roots))
    while stack:
        value = stack.pop()
        if value in seen:
            continue
        seen.add(value)
        if matches(value):
            found.append(value)
        else:
            stack.extend(reversed(value.operands))
    return found
