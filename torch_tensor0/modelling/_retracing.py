"""Traces a process's functions again for each draw, if they capture tensors.

The tensors that a network reads may have been replaced since the last draw, or be computed from others. So
the process holds the function, and only a draw knows its formula and the inputs of that.
"""

import torch

from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._tracer import captured_inputs, traced
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._values import Values
from torch_tensor0.ops._dynamo import never_compiled


def with_present_formulas(definition: Definition, values: Values) -> tuple[Definition, Tables]:
    """``definition`` with the formulas that its functions have now, and the inputs that they capture.

    If one cannot be traced now, all are stepped in PyTorch.
    """
    is_traced_again = [formula.reason is None for formula in definition.untraced]
    return _traced_again(definition, values) if is_traced_again and all(is_traced_again) else (definition, {})


@never_compiled
def _traced_again(definition: Definition, values: Values) -> tuple[Definition, Tables]:
    if torch.compiler.is_compiling():  # Only torch.export gets here, and it records the stepper instead.
        return definition, {}
    held = definition.untraced
    formulas = {}
    inputs: Tables = {}
    for old in held:
        trace = traced(values.owner, old, values.attributes[old.name], values.like)
        new = trace.formula
        if not new.reason and new.columns != old.columns:
            new = old._replace(reason=f"{old.name} has changed its shape since the process was built.")
        if new.reason:
            return definition._replace(untraced=(new, *held)), {}
        formulas[old.name] = new._replace(is_per_path=False)
        inputs |= captured_inputs(trace, values.device)
    key = definition.key_for(tuple(formulas.items()))
    return definition._replace(options=dict(key.options), key=key, untraced=()), inputs
