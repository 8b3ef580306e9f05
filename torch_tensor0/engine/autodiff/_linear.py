"""The derivatives of the operations that cross the entries of arrays. Each is linear in every operand."""

from collections.abc import Mapping
from functools import reduce

from torch_tensor0.engine.ir._arrays import filled, gather, part, placed, product, scatter, spread, total
from torch_tensor0.engine.ir._expr import Expr, with_operands


def push_across(value: Expr, tangents: Mapping[Expr, Expr]) -> Expr:
    """The tangent of ``value``, from the ``tangents`` of those of its operands that have one."""
    first, *others = value.operands
    if value.op == "join":
        return with_operands(value, [tangents.get(x, filled(0.0, x.size)) for x in value.operands])
    terms = [with_operands(value, [tangents[first], *others])] if first in tangents else []
    if value.op == "product" and others[0] in tangents:
        terms.append(with_operands(value, [first, tangents[others[0]]]))
    return reduce(Expr.__add__, terms)


def pull_across(value: Expr, position: int, cotangent: Expr) -> Expr:
    """What the ``cotangent`` of a join, gather, scatter or product gives to its operand at ``position``."""
    left, right = value.operands
    if value.op == "join":
        return part(cotangent, position * left.size, value.operands[position].size)
    if value.op == "gather":
        return scatter(cotangent, right, left.size)
    if value.op == "scatter":
        return gather(cotangent, right)
    depth, turned = value.fields
    left_turned, right_turned = bool(turned & 1), bool(turned & 2)
    rows, columns = left.size // depth, right.size // depth
    if position == 0 and left_turned:
        return product(right, cotangent, columns, left_turned=right_turned, right_turned=True)
    if position == 0:
        return product(cotangent, right, columns, right_turned=not right_turned)
    if right_turned:
        return product(cotangent, left, rows, left_turned=True, right_turned=left_turned)
    return product(left, cotangent, rows, left_turned=not left_turned)


class Cotangent:
    """The cotangent of a value of ``size`` entries, as terms that are kept apart until the whole is needed.

    Crossing entries costs more than adding them, so it is done once for all terms, or once for all steps.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        # By their size. A scalar that served each entry of an array has a term as large as that array.
        self.terms: dict[int, Expr] = {}
        self.pieces: list[tuple[int, Expr]] = []  # From slices: a first entry, and the terms from there on.
        # Products and scatters, which an executor can add up over paths as such.
        self.crossed: list[Expr] = []

    def add(self, term: Expr, size: int) -> None:
        """Add ``term``, which comes from a value of ``size`` entries."""
        self.terms[size] = self.terms[size] + term if size in self.terms else term

    def add_crossed(self, term: Expr) -> None:
        if term.op in ("product", "scatter") and term.size > 1:
            self.crossed.append(term)
        else:
            self.add(term, term.size)

    def by_size(self) -> dict[int, Expr]:
        """All terms but the crossed ones, added up as far as their sizes agree."""
        terms = dict(self.terms)
        if self.pieces:
            whole = placed(self.pieces, self.size)
            terms[self.size] = terms[self.size] + whole if self.size in terms else whole
        return terms

    def whole(self) -> Expr:
        terms = [
            term if size == self.size else total(spread(term, size)) for size, term in self.by_size().items()
        ]
        return spread(reduce(Expr.__add__, [*terms, *self.crossed]), self.size)
