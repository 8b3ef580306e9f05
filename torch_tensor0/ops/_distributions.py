"""Reads the insides of torch's laws, to copy one or to bring it up to date.

Some keep what they computed from their arguments, which an optimiser does not move.
"""

import copy
from typing import Any

from torch import Tensor, distributions

from torch_tensor0.ops._history import operand_behind, write_count
from torch_tensor0.ops._modes import is_real_tensor

# These keep their arguments too, under the same names.
_ARGUMENTS = {
    distributions.FisherSnedecor: ("df1", "df2"),
    distributions.Gumbel: ("loc", "scale"),
    distributions.Kumaraswamy: ("concentration1", "concentration0"),
    distributions.StudentT: ("df", "loc", "scale"),
    distributions.VonMises: ("loc", "concentration"),
    distributions.Weibull: ("scale", "concentration"),
}
_INNER_LAWS = ("base_dist", "mixture_distribution", "component_distribution")


def degrees_of_freedom(law: distributions.Chi2) -> Tensor | None:
    """The trained tensor that ``law`` was given, if any. The law has only kept half of it."""
    return operand_behind(law.concentration, "Mul")


def _may_have_moved(tensor: Tensor) -> bool:
    """Whether ``tensor`` may have changed. Building a law again would take much of a small call."""
    return tensor.requires_grad or (
        is_real_tensor(tensor) and (tensor.is_inference() or write_count(tensor) > 0)
    )


def _arguments(law: Any) -> dict[str, Any]:
    """The arguments to build ``law`` again from; none if it is up to date, or they cannot be found."""
    if type(law) in _ARGUMENTS:
        kept = {name: getattr(law, name) for name in _ARGUMENTS[type(law)]}
        return kept if any(_may_have_moved(tensor) for tensor in kept.values()) else {}
    found: dict[str, Tensor | None] = {}
    if type(law) is distributions.Chi2:
        found = {"df": degrees_of_freedom(law)}
    elif type(law) is distributions.Categorical:
        steps = {"probs": "Div", "logits": "Sub"}  # Which normalise them.
        found = {
            name: operand_behind(vars(law)[name], steps[name]) for name in steps.keys() & vars(law).keys()
        }
    elif type(law) is distributions.Beta:
        return _arguments_of_beta(law)
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _arguments_of_beta(law: distributions.Beta) -> dict[str, Any]:
    pair, found = law._dirichlet.concentration, {}
    for place, name in enumerate(("concentration1", "concentration0")):
        given = operand_behind(pair, "Stack", place)
        if given is not None:
            found[name] = given
    return {"concentration1": pair[..., 0], "concentration0": pair[..., 1]} | found if found else {}


def shallow_copy(value: distributions.Distribution | distributions.Transform) -> Any:
    """A copy of a law or a transform, from whose fields no path leads back to itself."""
    twin = copy.copy(value)
    if isinstance(value, distributions.Transform):  # Only an inverse needs its link: to what it inverts.
        vars(twin)["_inv"] = vars(value)["_inv"] if type(value).__name__ == "_InverseTransform" else None
    return twin


def up_to_date(law: Any) -> Any:
    """``law`` as it would be if it were built now from the same tensors."""
    if not isinstance(law, distributions.Distribution):
        return law
    if arguments := _arguments(law):
        return type(law)(**arguments, validate_args=False)
    twin = copy.copy(law)
    fields = vars(twin)
    for name in _INNER_LAWS:
        for field in (name, f"_{name}"):
            if field in fields:
                fields[field] = up_to_date(fields[field])
    # A law that takes either one computes the other when it is first read, and keeps it.
    for name in ("probs", "logits"):
        if name in fields and "_param" in fields and fields[name] is not fields["_param"]:
            del fields[name]
    return twin
