"""Arguments that are a user's functions of time and state."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift
from torch_tensor0.engine.tracing._formula import UNSUITED, Formula
from torch_tensor0.engine.tracing._in_paths import MixesPaths, tried_formula
from torch_tensor0.engine.tracing._tracer import to_trace_again, traced
from torch_tensor0.modelling._arguments import Argument
from torch_tensor0.modelling._draft import Draft, Replacer, another_function
from torch_tensor0.modelling._parameters import device_of_process, dtype_of, tensors_in
from torch_tensor0.modelling._rates import refuse_discount_curve
from torch_tensor0.modelling._variant import PerPath, PerStep
from torch_tensor0.ops._arguments import as_dtype
from torch_tensor0.ops._dynamo import never_compiled

Coefficient: TypeAlias = Expr | float | Callable[[Any, Any], Any]


def coefficient_argument(meaning: str) -> Any:
    """An argument that is a number, an ``Expr`` or a function of ``(t, x)``. Its formula is an option."""
    return Argument(meaning, take=take_coefficient)


def take_coefficient(draft: Draft, name: str, value: Any) -> None:
    refuse_discount_curve(draft, name, value)
    if not (callable(value) or isinstance(value, Expr)):
        try:
            value = lift(value)
        except TypeError:
            raise TypeError(
                f"{draft.owner}: {name} must be a number, an Expr or a function of (t, x), got {value!r}. "
                "For a tensor c, pass lambda t, x: c."
            ) from None
    if isinstance(value, Formula):
        formula = value._replace(name=name)
    else:
        formula = _formula_of(draft.owner, name, value, trial_value(draft, value))
    hold_formula(draft, formula, value)


@never_compiled
def _formula_of(owner: str, name: str, function: Any, one: Tensor) -> Formula:
    formula, captured, _ = traced(owner, Formula(name), function, one)
    if captured is not None:
        return to_trace_again(owner, formula, function, one)
    try:
        return tried_formula(owner, formula, function, one) if formula.reason else formula
    except MixesPaths:
        raise
    except UNSUITED:  # It may need the process's own dtype or paths, so the first draw has to tell.
        return formula


def trial_value(draft: Draft, *functions: Any) -> Tensor:
    """A 1 on which to try ``functions``: like the weights of a network among them, or else like the paths."""
    networks = [function for function in functions if isinstance(function, torch.nn.Module)]
    weights: list[Tensor] = [weight for network in networks for weight in network.parameters()]
    parameters = [
        value.values if isinstance(value, (PerPath, PerStep)) else value
        for value in draft.parameters.values()
    ]
    tensors = weights[:1] or tensors_in(parameters)
    device, dtype = draft.given["device"], draft.given["dtype"]
    return torch.ones(
        (),
        dtype=dtype_of(tensors) if dtype is None else as_dtype(dtype),
        device=device_of_process(device, tensors),
    )


def hold_formula(
    draft: Draft, formula: Formula, function: Any, replacer: Replacer = another_function
) -> None:
    """Make ``formula`` an option. If it has no instructions, the process holds ``function``, to call it."""
    draft.set_option(formula.name, formula)
    if not formula.instructions:
        draft.keep(formula.name, function, replacer)  # A module becomes a child, with its parameters.
