"""Makes a ``Formula`` of a user's function of time, state and parameters.

The function means what it means in PyTorch on one path. It is recorded as that. One that is written with the
methods of ``Expr`` is called on expressions instead, and any other is left for PyTorch to call.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._arrays import array_of
from torch_tensor0.engine.tracing._formula import (
    UNSUITED,
    Formula,
    entries_of,
    instructions_of,
    shaped,
    value_of,
)
from torch_tensor0.engine.tracing._in_paths import (
    MixesPaths,
    differs_on_one_path,
    on_paths_last,
    tried_formula,
)
from torch_tensor0.engine.tracing._recording import (
    CAPTURED,
    Detaches,
    Recording,
    ReducesOneValue,
    Untraceable,
)
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._pytrees import tree_leaves


class refusing_tensors(TorchFunctionMode):
    """The mode for calling a function on expressions. Reading a tensor there would freeze its value."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            raise Untraceable(CAPTURED)
        return function(*args, **(kwargs or {}))


@never_compiled
def formulas_of(
    owner: str, functions: Mapping[str, Any], one: Tensor, size: int = 0, parameters: tuple[str, ...] = ()
) -> list[Formula]:
    """The formulas of functions of a state with ``size`` components. Either all have instructions or none.

    The functions are called on tensors with the device and the dtype of ``one``.
    """
    blanks = [Formula(name, size=size, parameters=parameters) for name in functions]
    formulas = [traced_formula(owner, blank, functions[blank.name], one) for blank in blanks]
    reasons = [formula.reason for formula in formulas if formula.reason]
    if not reasons:
        return formulas
    try:
        return [
            tried_formula(owner, blank._replace(reason=reasons[0]), functions[blank.name], one)
            for blank in blanks
        ]
    except UNSUITED as error:
        error.add_note(
            f"{owner}: {reasons[0]}\nThere it gets all paths at once, so use torch.where and not `if`."
        )
        raise


def traced_formula(owner: str, blank: Formula, function: Any, one: Tensor) -> Formula:
    """``blank`` with the instructions of ``function``, or else with the reason why it has none.

    Raises:
        MixesPaths: If it reduces a value without components, which can only be meant to span the paths.
    """
    try:
        return (
            _recorded(owner, blank, function, one)
            if callable(function) and not isinstance(function, Expr)
            else _on_expressions(owner, blank, function)
        )
    except UNSUITED as error:
        failure = error
    if not isinstance(failure, Detaches):
        with suppress(*UNSUITED):
            return _on_expressions(owner, blank, function)
    if isinstance(failure, ReducesOneValue):
        raise MixesPaths(
            f"{owner}: {blank.name} means what it means on one path. {failure} Over the other paths, each "
            "would depend on how many are drawn together. Make particles that interact the components of x."
        )
    detail = failure if isinstance(failure, Untraceable) else f"{type(failure).__name__}: {failure}"
    return blank._replace(reason=f"{blank.name} cannot be traced, so it is stepped in PyTorch. {detail}")


def _recorded(owner: str, blank: Formula, function: Any, one: Tensor) -> Formula:
    recording, (t, x, params) = Recording(one), blank.placeholders()
    time = recording.argument([t], ())
    state = recording.argument(x, (blank.size,) if blank.size else ())
    others = [recording.argument([parameter], ()) for parameter in params]
    value = recording.result_of(lambda: value_of(blank, function, time, state, others))
    if not blank.size and isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    formula = _with_value(owner, blank, value)
    if blank.size and recording.has_matrix and _means_otherwise_on_paths(owner, formula, function, one):
        raise Untraceable("It is written for a state with the paths on its last axis.")
    return formula


def _means_otherwise_on_paths(owner: str, formula: Formula, function: Any, one: Tensor) -> bool:
    """Whether ``function`` also works on many paths at once, but otherwise, as ``w[:, None] * x`` does."""
    try:
        many = on_paths_last(owner, formula, function, one)
    except UNSUITED:
        return False
    return many is not None and (many != formula or differs_on_one_path(formula, function, one))


def _on_expressions(owner: str, blank: Formula, function: Any) -> Formula:
    t, x, params = blank.placeholders()
    with refusing_tensors():
        value = value_of(blank, function, t, array_of(x, [blank.size]) if blank.size else x[0], params)
        return _with_value(owner, blank, value)


def _with_value(owner: str, blank: Formula, value: Any) -> Formula:
    formula = shaped(owner, blank, value)
    t, x, _ = blank.placeholders()
    entries = entries_of(formula, value)
    if not blank.size:  # A function may give Expr.t() and Expr.x() in place of its arguments.
        entries = [entry(t, x[0]) if isinstance(entry, Expr) else entry for entry in entries]
    return formula._replace(instructions=instructions_of(entries))
