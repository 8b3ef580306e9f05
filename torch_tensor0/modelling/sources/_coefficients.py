"""Arguments that are a user's functions of time and state."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._formula import Formula, scalar_formula
from torch_tensor0.modelling._arguments import Argument
from torch_tensor0.modelling._draft import Draft, Replacer, another_function

Coefficient: TypeAlias = Expr | float | Callable[[Any, Any], Any]


def coefficient_argument(meaning: str) -> Any:
    """An argument that is a number, an ``Expr`` or a function of ``(t, x)``. Its formula is an option."""
    return Argument(meaning, take=take_coefficient)


def take_coefficient(draft: Draft, name: str, value: Any) -> None:
    if not (callable(value) or isinstance(value, Expr)):
        try:
            value = lift(value)
        except TypeError:
            raise TypeError(
                f"{draft.owner}: {name} must be a number, an Expr or a function of (t, x), got {value!r}. "
                "For a tensor c, pass lambda t, x: c."
            ) from None
    formula = value if isinstance(value, Formula) else scalar_formula(name, value)
    hold_formula(draft, formula._replace(name=name), value)


def hold_formula(
    draft: Draft, formula: Formula, function: Any, replacer: Replacer = another_function
) -> None:
    """Make ``formula`` an option. If it has no instructions, the process holds ``function``, to call it."""
    draft.set_option(formula.name, formula)
    if formula.reason:
        draft.keep(formula.name, function, replacer)  # A module becomes a child, with its parameters.
