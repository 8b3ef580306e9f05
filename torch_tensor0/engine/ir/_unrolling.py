"""Turns small arrays into their entries, which a kernel keeps in registers and drops if nothing reads."""

from collections.abc import Sequence
from functools import reduce

from torch_tensor0.engine.ir._arrays import Entries
from torch_tensor0.engine.ir._draws import sites_of
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._opcodes import OPCODES

# The most operations that the arrays of a path may turn into, and those that are computed once.
MOST_UNROLLED = 256
MOST_UNROLLED_INVARIANTS = 2048
# A long step is still unrolled if that makes it only so many times as long, as its arrays are then short.
_MOST_GROWTH = 4
# Arrays gain little without a matrix, so then this many entries of states are not counted. Scalars would stay
# faster for longer, but NVRTC would take more than a few seconds over their adjoint.
_MOST_FREE_STATES = 128


def unrolled(roots: Sequence[Expr]) -> list[list[Expr]] | None:
    """The entries of each of ``roots`` as scalars, or None if it has no arrays or they are better kept.

    State ``k`` of a result is ``get`` with the fields ``(k, entry)``, for the caller to number.
    """
    values = operands_first(roots)
    arrays = [value for value in values if value.size > 1 or OPCODES[value.op].crosses]
    if not arrays or _is_better_kept(arrays, roots):
        return None
    keeps_invariants = sum(_cost(value) for value in arrays if not value.varies) > MOST_UNROLLED_INVARIANTS
    entries: dict[Expr, Sequence[Expr]] = {}
    for value in values:
        if keeps_invariants and not value.varies:
            entries[value] = Entries(value)
        else:
            entries[value] = _entries(value, [entries[operand] for operand in value.operands])
    return [list(entries[root]) for root in roots]


def _is_better_kept(arrays: Sequence[Expr], roots: Sequence[Expr]) -> bool:
    """Whether unrolling ``arrays``, which lie under ``roots``, would make too long a program."""
    varying = [value for value in arrays if value.varies]
    states = sum(value.size for value in varying if value.op == "get")
    has_matrix = any(value.op == "product" and value.size > 1 for value in varying)
    most = MOST_UNROLLED + (0 if has_matrix else min(states, _MOST_FREE_STATES))
    copied = sum(root.size for root in roots if root.size > 1 and not root.varies)
    return max(sum(map(_cost, varying)), copied) > max(most, _MOST_GROWTH * len(varying))


def _is_table_read(value: Expr) -> bool:
    return value.op == "gather" and value.varies and not value.operands[0].varies


def _cost(value: Expr) -> int:
    """The number of scalar operations that ``value`` turns into."""
    if value.op in ("slice", "join"):
        return 0
    if value.op == "product":
        return int(value.size * value.fields[0])
    if value.op == "gather" and value.operands[1].op != "constants" and not _is_table_read(value):
        return value.size * value.operands[0].size
    return value.size * value.operands[0].size if value.op == "scatter" else value.size


def _entries(value: Expr, operands: list[Sequence[Expr]]) -> Sequence[Expr]:
    op, fields, each = value.op, value.fields, range(value.size)
    if op == "get":
        return [node("get", fields=(fields[0], entry)) for entry in each]
    if op == "slice":
        return operands[0][fields[0] : fields[0] + value.size]
    if op == "join":
        return [*operands[0], *operands[1]]
    if _is_table_read(value):
        return [node("gather", value.operands[0], index, size=1) for index in operands[1]]
    if op == "gather":
        return [_chosen(operands[0], index) for index in operands[1]]
    if op == "scatter":
        return _scattered(operands[0], operands[1], value.size)
    if op == "product":
        return _multiplied(operands[0], operands[1], *fields)
    if op == "discrete":
        deciding = reduce(Expr.__add__, operands[1])
        return [node(op, entry, deciding) for entry in operands[0]]
    if value.size == 1:
        return [with_operands(value, [operand[0] for operand in operands])]
    if OPCODES[op].draws:
        return [node(op, fields=(site,)) for site in sites_of(value)]
    if not operands:
        return list(Entries(value))
    return [_simplified(op, [operand[entry % len(operand)] for operand in operands]) for entry in each]


def _simplified(op: str, operands: list[Expr]) -> Expr:
    """One entry of ``op``. The masks and the zeros that pad an array cost nothing once they are known."""
    is_zero = [is_constant(operand, 0.0) for operand in operands]
    if op == "where" and operands[0].op == "constant":
        return operands[2 if is_zero[0] else 1]
    if op == "add" and any(is_zero):
        return operands[is_zero[0]]
    if op == "fma" and any(is_zero[:2]):
        return operands[2]
    return node(op, *operands)


def _chosen(table: Sequence[Expr], index: Expr) -> Expr:
    if index.op == "constant" and 0 <= index.fields[0] < len(table):
        return table[int(index.fields[0])]
    chosen = table[0]
    for position in range(1, len(table)):
        chosen = node("where", index >= position, table[position], chosen)
    return chosen


def _scattered(amounts: Sequence[Expr], indices: Sequence[Expr], size: int) -> list[Expr]:
    sums = [lift(0.0)] * size
    for amount, index in zip(amounts, indices, strict=True):
        target = node("where", index > 0, index.floor().min(size - 1), 0.0)
        sums = [old + node("where", target == position, amount, 0.0) for position, old in enumerate(sums)]
    return sums


def _multiplied(left: Sequence[Expr], right: Sequence[Expr], depth: int, turned: int) -> list[Expr]:
    left, right = list(left), list(right)
    height, width = len(left) // depth, len(right) // depth
    rows = [left[i::height] if turned & 1 else left[i * depth : (i + 1) * depth] for i in range(height)]
    columns = [right[j * depth : (j + 1) * depth] if turned & 2 else right[j::width] for j in range(width)]
    return [_dot(row, column) for row in rows for column in columns]


def _dot(row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
    pairs = zip(row, column, strict=True)
    return sum((a * b for a, b in pairs if not (is_constant(a, 0.0) or is_constant(b, 0.0))), lift(0.0))
