"""What an adjoint saves on its way out, to read on its way back. All else is computed again."""

from collections.abc import Callable, Sequence

from torch_tensor0.engine.ir._expr import Expr, evaluated_operands, node, operands_first, rewrite
from torch_tensor0.engine.ir._opcodes import MARKS, OPCODES
from torch_tensor0.engine.ir._program import Effect, Program

# An entry of a product of this depth costs more to compute again than to write and read.
_LEAST_TAPED_DEPTH = 16
# Any other value is taped if that spares about this many machine instructions for each of its entries.
_LEAST_SPARED_COST = 70
_USUAL_TURNS = 4
_COSTS = {
    **dict.fromkeys(("div", "sqrt", "gather", "lookup", "exp"), 8),
    **dict.fromkeys(("expm1", "log", "log1p", "pow", "sin", "cos", "atan", "tanh"), 20),
    **dict.fromkeys(("uniform", "normal", "exponential"), 20),
}


def taped(
    program: Program, backward: list[Effect], results: Sequence[Expr]
) -> tuple[list[Effect], list[Effect]]:
    """The saves that the effects ``backward`` need from a section of ``program``, and those reading them.

    ``results`` are what the section computes on the way out in any case.
    """
    roots, forward = [effect.value for effect in backward], set(operands_first(program.roots()))

    def is_always_taped(value: Expr) -> bool:
        if value.op == "get":  # A state that never changes still has its value on the way back.
            return value.fields[0] in program.updated or value.fields[0] in program.noted
        if value.op == "product":
            return value.varies and value in forward and value.fields[0] >= _LEAST_TAPED_DEPTH
        return OPCODES[value.op].is_taped

    costly = _costly_to_repeat(roots, is_always_taped) & set(_evaluated(results, is_always_taped))

    def is_taped(value: Expr) -> bool:
        return value in costly or is_always_taped(value)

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


def cost_of(value: Expr) -> int:
    """About how many machine instructions ``value`` takes, apart from its operands."""
    return value.size * _COSTS.get(value.op, 0 if OPCODES[value.op].is_marker or value.op in MARKS else 1)


def work_for(roots: Sequence[Expr]) -> int:
    """About how many machine instructions a path takes to compute ``roots``."""
    values = _evaluated(roots, lambda value: value.op == "get")
    turns = [work_for(value.fields[0].updated) for value in values if value.op == "loop"]
    return sum(map(cost_of, values)) + _USUAL_TURNS * sum(turns)


def _evaluated(roots: Sequence[Expr], is_taped: Callable[[Expr], bool]) -> list[Expr]:
    """What each path computes for ``roots`` from the tape. A value comes before its operands."""
    reached, found = set(roots), []
    for value in reversed(operands_first(roots)):
        if value in reached and value.varies and not is_taped(value):
            found.append(value)
            reached.update(evaluated_operands(value))
    return found


def _costly_to_repeat(roots: Sequence[Expr], is_taped: Callable[[Expr], bool]) -> set[Expr]:
    """The values that stand between ``roots`` and much work, such as a search in a table.

    A value spares the work that ``roots`` reach through it alone, which is what it dominates.
    """
    order = _evaluated(roots, is_taped)
    place = {value: position for position, value in enumerate(order)}
    dominator = {place[root]: -1 for root in roots if root in place}
    for position, value in enumerate(order):
        for operand in (place[x] for x in evaluated_operands(value) if x in place):
            first, second = position, dominator.get(operand, position)
            while first != second:
                first, second = min(first, second), dominator[max(first, second)]
            dominator[operand] = first
    spared = dict.fromkeys([-1, *dominator], 0)
    for position, value in reversed(list(enumerate(order))):
        spared[position] += cost_of(value)
        spared[dominator[position]] += spared[position]
    return {value for value in order if spared[place[value]] >= _LEAST_SPARED_COST * value.size}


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
