"""Feeds: parameters of the members of a joint process that follow the results of members."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first, rewrite
from torch_tensor0.engine.tracing._family import Family, rewrite_steps, rows_in, starts_of, stepped
from torch_tensor0.modelling._hooks import Hooks, rates_of

DISCOUNT = "discount"
_OPERATORS: dict[type, Callable[..., Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {"sqrt": Expr.sqrt, "exp": Expr.exp, "log": Expr.ln, "abs": Expr.abs}
_GRAMMAR = (
    "Use members, their results and parameters, numbers, + - * / **, sqrt, exp, log, abs and "
    "correlation(driver, driver), as in 'domestic - foreign' or 'rates.r + stock.mu'."
)


class Declared(NamedTuple):
    """A member whose declaration has run, with a stand-in for each parameter that is fed."""

    model: type[Hooks]
    parameters: Mapping[str, Any]  # As they were given.
    stand_ins: Mapping[str, Expr]
    results: dict[str, Any]


def is_drift(model: type[Hooks], name: str) -> bool:
    """Whether the parameter ``name`` is a rate of growth. One that a user named is known by that name."""
    return name in ("mu", "r", "r_f", "q", *rates_of(model))


class Feeds:
    """Puts formulas in the place of the stand-ins of ``members``, in steps of length ``h``.

    A drift takes the mean of a short rate over the step, and that rate gets a discount factor from the same
    mean. All else is read at the start of the step, as Ito's integral asks.
    """

    def __init__(
        self,
        family: Family,
        members: Mapping[str, Declared],
        h: Expr,
        correlation: Callable[[str, str], Expr],
    ) -> None:
        self._family = family
        self._members = members
        self._h = h
        self._correlation = correlation
        self._mean_rates: dict[str, Expr] = {}

    def connect(self, formulas: Mapping[str, str], guarded: Callable[[str, Expr], Expr]) -> None:
        """Feed each ``"member.parameter"`` its formula, as ``guarded`` gives it for that name."""
        waiting: dict[Expr, tuple[str, Expr]] = {}
        for target, formula in formulas.items():
            label, _, name = target.partition(".")
            member = self._members[label]
            self._require_only_in_steps(target, member, member.stand_ins[name])
            try:
                value = self._value(
                    ast.parse(formula.strip(), mode="eval").body, is_drift(member.model, name)
                )
            except (SyntaxError, ValueError) as error:
                reason = f"it is no formula. {_GRAMMAR}" if isinstance(error, SyntaxError) else error
                raise ValueError(f"feeds[{target!r}] is {formula!r}, but {reason}") from None
            waiting[member.stand_ins[name]] = target, guarded(target, value)
        self._refuse_cycles(waiting)
        # Feeds share large formulas, such as the mean of a rate, so each round takes them all at once.
        known = {stand_in: value for stand_in, (_, value) in waiting.items()}
        while any(x in known for x in operands_first(known.values())):
            known = dict(zip(known, rewrite(list(known.values()), known.get), strict=True))
        rewrite_steps(self._family, known)

    def _refuse_cycles(self, waiting: Mapping[Expr, tuple[str, Expr]]) -> None:
        """Refuse a parameter that follows itself, through the results that it moves at any later time."""

        def followed_by(fresh: list[Expr]) -> set[Expr]:
            seen: set[Expr] = set()
            while fresh:
                found = [x for x in operands_first(fresh) if x not in seen]
                seen.update(found)
                fresh = [waiting[x][1] for x in found if x in waiting]
                fresh += stepped(self._family, [x for x in found if x.op == "get"])
            return seen

        followed_by_any = followed_by([value for _, value in waiting.values()])
        for stand_in, (target, value) in waiting.items():
            if stand_in in followed_by_any and stand_in in (seen := followed_by([value])):
                names = " and ".join(name for x, (name, _) in waiting.items() if x in seen)
                raise ValueError(
                    f"feeds has a cycle: {target} follows a result that it moves itself (the feeds of "
                    f"{names}). Write equations that drive each other as one Sde."
                )

    def _require_only_in_steps(self, target: str, member: Declared, stand_in: Expr) -> None:
        shown = [lift(row) for result in member.results.values() for row in rows_in(result)]
        if stand_in in set(operands_first([*starts_of(self._family), *shown])):
            raise ValueError(
                f"{target} cannot be fed, as {member.model.__name__} also needs it at its start or in its "
                "results."
            )

    def _value(self, term: ast.expr, is_for_drift: bool) -> Expr:
        match term:
            case ast.Constant(value=int() | float() as number):
                return lift(number)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(left, is_for_drift), self._value(right, is_for_drift))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(operand, is_for_drift))
            case ast.Call(ast.Name(name), [operand], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](self._value(operand, is_for_drift))
            case ast.Call(ast.Name("correlation"), [first, second], []):
                return self._correlation(ast.unparse(first), ast.unparse(second))
            case ast.Name(label):
                return self._read(label, None, is_for_drift)
            case ast.Attribute(ast.Name(label), name):
                return self._read(label, name, is_for_drift)
        raise ValueError(f"it cannot hold {ast.unparse(term)}. {_GRAMMAR}")

    def _read(self, label: str, name: str | None, is_for_drift: bool) -> Expr:
        if label not in self._members:
            raise ValueError(f"the members are {', '.join(self._members)}, and not {label}.")
        member = self._members[label]
        results = [each for each in member.results if each != DISCOUNT]
        rate = "r" if "r" in results else results[0] if len(results) == 1 else None
        readable = {**member.parameters, **member.results}
        scalars = [each for each, value in readable.items() if isinstance(value, Expr) and value.size == 1]
        chosen = rate if name is None else name
        if chosen is None or chosen not in scalars:
            listed = ", ".join(f"{label}.{each}" for each in scalars)
            raise ValueError(f"{label}{'.' + name if name else ''} is no single value. These are: {listed}.")
        return self._mean_rate(label, chosen) if is_for_drift and chosen == rate else readable[chosen]

    def _mean_rate(self, label: str, name: str) -> Expr:
        """The mean over the step of a short rate, as its discount factor has it."""
        if label not in self._mean_rates:
            results = self._members[label].results
            if DISCOUNT in results:
                mean = self._fall_of(results[DISCOUNT]) / self._h
            else:
                (following,) = stepped(self._family, [results[name]])
                mean = 0.5 * (results[name] + following)
                results[DISCOUNT] = (-self._family.running_sum(mean * self._h)).exp()
            self._mean_rates[label] = mean
        return self._mean_rates[label]

    def _fall_of(self, discount: Expr) -> Expr:
        """What a step takes from the logarithm of ``discount``. Of a running sum, no digits are lost."""
        (following,) = stepped(self._family, [discount])
        if discount.op == "exp" and discount.operands[0].op == "neg":
            (integral,) = discount.operands[0].operands
            (moved,) = stepped(self._family, [integral])
            if moved.op == "add" and moved.operands[0] is integral:
                return moved.operands[1]
        return (discount / following).ln()


def new_stand_in() -> Expr:
    """What a declaration sees of a parameter that is fed."""
    return node("argument")
