"""Compensated sums (Kahan 1965), as a rewriting of programs for long grids in float32.

Each step rounds a state by up to 6e-8 of its size. Where the increments are small and steady those errors
do not cancel, and below that size the state stalls. So a state that becomes itself plus an increment keeps
what rounding dropped, its *residue*, in a second state, and adds it to the next increment.

The ``origin`` of a program's text links its forms. ``increments;P`` says that P is the same program with
the steps that ``Family.advance`` was given as increments. ``compensated;P`` says that it is the rewriting
of P: its derivatives are those of P, rewritten in turn, so that their sums over steps are compensated too.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import torch

from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, with_operands
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import INCREMENTS, Effect, assemble, parse, sets, state
from torch_tensor0.ops._dynamo import constant_under_compile

# Up to this many steps a plain float32 sum is within 1.2e-4 of its size, even if all its errors add up.
MOST_UNCOMPENSATED_STEPS = 2048

_COMPENSATED = "compensated;"

# The values between a state and its next value, each with its operands among them, by position.
_Chain = dict[Expr, dict[int, Expr]]


def needs_compensation(n: int, dtype: torch.dtype) -> bool:
    """Whether plain sums in ``dtype`` could drift over a grid of ``n`` points."""
    return dtype == torch.float32 and n - 1 > MOST_UNCOMPENSATED_STEPS


def text_to_run(text: str, is_compensated: bool) -> str:
    """The plain or the compensated form of a traced program."""
    # Under torch.compile the flag may be symbolic, and a branch makes it a constant.
    return _constant_form(text, True) if is_compensated else _constant_form(text, False)


@constant_under_compile
def _constant_form(text: str, is_compensated: bool) -> str:
    return _form(text, is_compensated)


@lru_cache(maxsize=2048)
def _form(text: str, is_compensated: bool) -> str:
    plain, _, in_increments = text.partition(f";origin {INCREMENTS}")
    return compensated(in_increments or plain) if is_compensated else plain


def uncompensated(text: str) -> str | None:
    """The program of which ``text`` is the rewriting, or None if it is no such rewriting."""
    origin = parse(text).origin.lstrip()
    return origin.removeprefix(_COMPENSATED) if origin.startswith(_COMPENSATED) else None


def compensated(text: str, origin: str | None = None) -> str:
    """The program ``text`` with compensated sums. An adjoint needs an ``origin`` of its own."""
    inputs, outputs, sections, _ = parse(text)
    chains = {name: _chains(effects) for name, effects in sections.items()}
    summed = sorted({number for found in chains.values() for number in found})
    residue_states = {number: fresh for fresh, number in enumerate(summed, len(sections["start"]))}
    rewritten = {name: _rewritten(sections[name], chains[name], residue_states) for name in sections}
    return assemble(inputs, outputs, rewritten, origin or _COMPENSATED + text)


def _chains(effects: list[Effect]) -> dict[int, _Chain]:
    """The chain of each state that these effects change by an increment."""
    chains: dict[int, _Chain] = {}
    taken: set[Expr] = set()
    # A state that is never added to may still be multiplied by a factor near 1, which is an increment too.
    for with_factors in (False, True):
        for op, value, (number, *_) in effects:
            if op != "set" or number in chains:
                continue
            chain = _chain(number, value, with_factors, taken)
            if value in chain and any(OPCODES[link.op].rounds for link in chain):
                chains[number] = chain
                taken.update(chain)
    return chains


def _chain(number: int, updated: Expr, with_factors: bool, taken: set[Expr]) -> _Chain:
    chain: _Chain = {}
    for value in _sources_first(updated, with_factors):
        found = {position: source for position, source in _sources(value, with_factors) if source in chain}
        is_state = value.op == "get" and value.fields[0] == number
        if (found or is_state) and value not in taken:
            chain[value] = found
    return chain


def _sources(value: Expr, with_factors: bool) -> list[tuple[int, Expr]]:
    """The operands through which a state can pass, by position. A result of a loop has its first value."""
    if value.op == "result":
        return [(value.fields[0], value.operands[0].operands[value.fields[0]])]
    opcode = OPCODES[value.op]
    positions = opcode.factors + opcode.terms if with_factors else opcode.terms
    return [(position, value.operands[position]) for position in positions]


def _sources_first(root: Expr, with_factors: bool) -> Iterator[Expr]:
    """``operands_first``, but only through sources, or each state would walk the whole step."""
    seen: set[Expr] = set()
    stack = [(root, False)]
    while stack:
        value, is_expanded = stack.pop()
        if is_expanded:
            yield value
        elif value.varies and value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack.extend((source, False) for _, source in _sources(value, with_factors))


def _rewritten(
    effects: list[Effect], chains: Mapping[int, _Chain], residue_states: Mapping[int, int]
) -> list[Effect]:
    """``effects`` with compensated sums. Every reader sees those, so a statistic agrees with its state."""
    links = {value: sources for chain in chains.values() for value, sources in chain.items()}
    new: dict[Expr, Expr] = {}
    residues: dict[Expr, Expr] = {}
    for value in operands_first(effect.value for effect in effects):
        new[value] = with_operands(value, [new[operand] for operand in value.operands])
        if value in links and value.op == "get":
            residues[value] = state(residue_states[value.fields[0]], value.size)
        elif value in links:
            passed = {position: residues[source] for position, source in links[value].items()}
            new[value], residues[value] = _with_residue(new[value], passed)
    next_residues = {
        residue_states[number]: residues[value] if number in chains else lift(0.0)
        for op, value, (number, *_) in effects
        if op == "set" and number in residue_states
    }
    return [effect._replace(value=new[effect.value]) for effect in effects] + sets(next_residues)


def _with_residue(value: Expr, passed: Mapping[int, Expr]) -> tuple[Expr, Expr]:
    """What replaces ``value``, and its residue. ``passed`` has the residues of its operands by position."""
    op, operands = value.op, value.operands
    if op == "where":
        return value, operands[0].where(passed.get(1, 0.0), passed.get(2, 0.0))
    if op in ("max", "min"):
        return value, (value == operands[0]).where(passed.get(0, 0.0), passed.get(1, 0.0))
    if op == "abs":
        return value, (operands[0] < 0).where(-passed[0], passed[0])
    if op == "result":
        (position,) = passed
        return value, (value == operands[0].operands[position]).where(passed[position], 0.0)
    if not OPCODES[op].rounds:
        return value, passed[0]
    if op == "sub":
        return _sum(operands[0], passed[0] - operands[1])
    if op == "add" and len(passed) == 2:
        # The derivative of a choice is such a sum, of which either term may be the 0 of the branch not taken.
        left, right = operands
        is_left = abs(right) < abs(left)
        return _sum(is_left.where(left, right), is_left.where(right, left) + (passed[0] + passed[1]))
    position = max(passed)
    if op == "add":
        return _sum(operands[position], operands[1 - position] + passed[position])
    if position == 2:
        return _sum(operands[2], node("fma", *operands[:2], passed[2]))
    current, factor, addend = operands[position], operands[1 - position], sum(operands[2:], passed[position])
    increment = node("fma", current, _less_one(factor), addend)
    total, residue = _sum(current, increment)
    is_small = is_small_change(current, increment)
    return is_small.where(total, value), is_small.where(residue, 0.0)


def _sum(current: Expr, increment: Expr) -> tuple[Expr, Expr]:
    """The rounded sum of ``current`` and ``increment``, and what it lacks.

    The residue is exact if the increment is the smaller. If not, nothing stalls, and a residue of 0 keeps an
    infinite sum from turning into NaN.
    """
    total = node("add", current, increment)
    added = total - current
    return total, (abs(added) < abs(current)).where(increment - added, 0.0)


def is_small_change(current: Expr, change: Expr) -> Expr:
    """Whether ``current + change`` keeps the sign of ``current``, and loses no digits by cancelling."""
    return node("detach", 2 * abs(change)) < abs(current)


def _less_one(factor: Expr) -> Expr:
    """``factor - 1``, with the 1 taken off before the factor is rounded, wherever its form allows."""
    if factor.varies and factor.op == "exp":
        return factor.operands[0].expm1()
    terms: list[tuple[Expr, int]] = []
    while factor.varies and factor.op in ("add", "sub", "fma"):
        position = min(OPCODES[factor.op].terms, key=lambda i: factor.operands[i].varies)
        terms.append((factor, position))
        factor = factor.operands[position]
    less = factor - 1  # An invariant is computed in float64.
    for term, position in reversed(terms):
        less = node(term.op, *term.operands[:position], less, *term.operands[position + 1 :])
    return less
