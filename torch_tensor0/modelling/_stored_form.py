"""The arguments of a process as a file holds them: in tensors, public classes and Python's own types."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._draft import Composite
from torch_tensor0.modelling._statistics import Accumulator, FirstPassage, statistics_from
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID, PerPath, PerStep, Variant

# Version 1 was the attributes of a process as they were, and had no number.
STORED_VERSION = 2
# By version, what turns a model's state into that of the next version. torch_tensor0._migration fills it.
UPGRADES: dict[int, Callable[[Any, dict[str, Any]], dict[str, Any]]] = {}
# No parameter can have this name, so a dict with it as a key is one of ours.
_TAG = "stored as"


def upgraded(model: type, state: dict[str, Any]) -> dict[str, Any]:
    """The stored ``state`` of a process of ``model``, in the present version."""
    version = 1 if "_buffers" in state else state["version"]
    if version > STORED_VERSION:
        raise ValueError(
            f"This {model.__name__} was stored in format version {version}, but this release reads up to "
            f"{STORED_VERSION}. Upgrade torch-tensor0."
        )
    for earlier in range(version, STORED_VERSION):
        state = UPGRADES[earlier](model, state)
    return state


def present_arguments(
    definition: Definition, values: Values, held: Callable[[str], Any] | None = None
) -> dict[str, Any]:
    """The arguments that give ``definition``, with the present ``values`` of the parameters.

    ``held`` gives another argument for the parameter with a name, such as one that keeps its history.
    """

    def present(name: str) -> Any:
        if name in values.tensors and held is not None:
            return as_varying(name, held(name), definition.variant)
        if name in values.tensors:
            tensor = values.tensors[name]
            return as_varying(name, tensor if tensor.is_leaf else tensor.detach(), definition.variant)
        if isinstance(definition.options.get(name), Formula):
            return definition.options[name]
        value = values.attributes.get(name, definition.settings.get(name))
        if isinstance(value, Composite):
            return value._replace(parts={part: present(own) for part, own in value.parts.items()})
        return value

    arguments = {name: present(name) for name in definition.model.__arguments__.by_name}
    return arguments | variant_arguments(definition.variant, present)


def as_varying(name: str, value: Any, variant: Variant) -> Any:
    """The tensor ``value`` as the argument that makes the parameter ``name`` vary as in ``variant``."""
    if name in variant.per_step:
        return PerStep(value)
    return PerPath(value) if name in variant.per_path else value


def variant_arguments(variant: Variant, parameter: Callable[[str], Any]) -> dict[str, Any]:
    """The shared keywords that ask for ``variant``. ``parameter`` gives the argument for a name."""
    return {
        "times": parameter(GRID) if variant.is_uneven else None,
        "statistics": statistics_from(variant.statistics, {name: parameter(name) for name in variant.extras}),
        "sampler": variant.sampler,
    }


def stored(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """``arguments`` without our private classes."""
    return {name: _stored(value) for name, value in arguments.items()}


def _stored(value: Any) -> Any:
    if isinstance(value, Composite):
        return {_TAG: value.kind, "parts": stored(value.parts), "settings": dict(value.settings)}
    if isinstance(value, Formula):
        return {_TAG: "formula", "fields": value._asdict()}
    if isinstance(value, FirstPassage):
        return replace(value, level=_stored(value.level))
    if isinstance(value, Accumulator):
        return Accumulator(value.update, value.initial, params=stored(value.params or {}))
    return stored(value) if isinstance(value, dict) else value


def restored(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of ``stored``: the ``arguments`` with our private classes back in place."""
    return {name: _restored(value) for name, value in arguments.items()}


def _restored(value: Any) -> Any:
    if isinstance(value, FirstPassage):
        return replace(value, level=_restored(value.level))
    if isinstance(value, Accumulator):
        return Accumulator(value.update, value.initial, params=restored(value.params or {}))
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return restored(value)
    if value[_TAG] == "formula":
        return Formula(**value["fields"])
    return Composite(value[_TAG], restored(value["parts"]), value["settings"])
