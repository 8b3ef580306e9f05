"""Reads the variant of a model that a draft asks for, and the names that a user chooses for it."""

import keyword
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from torch_tensor0.modelling._arguments import Argument
from torch_tensor0.modelling._curve_reading import MIDDLES, curve_length, gives_arrays, traced_if_possible
from torch_tensor0.modelling._draft import Composite, Draft, another_function, refuse_process
from torch_tensor0.modelling._hooks import Hooks
from torch_tensor0.modelling._parameters import as_parameter, choose
from torch_tensor0.modelling._rates import has_discount_curve, take_rates
from torch_tensor0.modelling._statistics import Statistic, parameters_of, spec_of
from torch_tensor0.modelling._variant import (
    GRID,
    ORIGIN,
    REACHED,
    SAMPLERS,
    VALID,
    VALID_THROUGHOUT,
    PerPath,
    PerStep,
    Variant,
)
from torch_tensor0.ops._dynamo import constant_under_compile

_GRID_INPUTS = (GRID, ORIGIN, REACHED)
_INPUTS = (VALID, VALID_THROUGHOUT, *_GRID_INPUTS, "unused", "noise", "root", "increments", "amplitudes")
_ATTRIBUTES = ("x", "t", "n", "stream", "training", "family")


def check_name(owner: str, name: Any, taken: Collection[str]) -> None:
    """Refuse a name that cannot become an attribute and a word of a program's text."""
    is_word = isinstance(name, str) and name.isascii() and name.isidentifier()
    if not is_word or name[0] == "_" or keyword.iskeyword(name):
        raise ValueError(
            f"{owner}: {name!r} cannot be a name. Use letters, digits and underscores, a letter first."
        )
    if name in taken:
        raise ValueError(f"{owner}: the name {name!r} is taken. Choose another.")


@constant_under_compile
def reserved_names(model: type[Hooks]) -> tuple[str, ...]:
    members = [name for base in model.__mro__ for name in vars(base) if name[0] != "_"]
    return *members, *model.__arguments__.by_name, *_INPUTS, *_ATTRIBUTES


def params_argument(meaning: str) -> Any:
    """An argument that is a dict of parameters which the user has named, or None."""
    return Argument(meaning, None, _take_params)


def _take_params(draft: Draft, name: str, params: Any) -> None:
    if isinstance(params, Composite):
        params = params.parts
    if not isinstance(params or {}, Mapping):
        raise TypeError(f"{draft.owner}: {name} must be a dict from names to values, got {params!r}.")
    for own, value in (params or {}).items():
        check_name(draft.owner, own, reserved_names(draft.model))
        refuse_process(draft.owner, own, value)
    draft.adopt(name, Composite("params", params or {}))


def changes_with_time(value: Any) -> bool:
    """Whether a parameter that is given as ``value`` has a value for each step."""
    return isinstance(value, PerStep) or callable(value) or has_discount_curve(value)


def read_variant(draft: Draft) -> Variant:
    """The variant of ``draft``, whose parameters are left as values with their shapes."""
    statistics, extras = _take_statistics(draft)
    per_step, per_path = [], []
    for name, value in list(draft.parameters.items()):
        if isinstance(value, PerPath):
            _take_per_path(draft, name, value)
            per_path.append(name)
        elif changes_with_time(value):
            _take_per_step(draft, name, value)
            per_step.append(name)
    is_uneven = draft.given["times"] is not None
    if is_uneven:
        _take_times(draft)
    sampler = choose(draft.owner, "sampler", draft.given["sampler"], SAMPLERS)
    if per_path and sampler == "antithetic":
        raise ValueError(
            f"{draft.owner}: antithetic twins share their parameters, so {per_path[0]} cannot be PerPath."
        )
    return Variant(tuple(per_step), tuple(per_path), is_uneven, statistics, extras, sampler)


def require_variations(owner: str, variant: Variant, allowed: Collection[str]) -> None:
    """Refuse a variant that asks for more than the ``allowed`` variations of a model's grid."""
    has_sampler = variant.sampler != SAMPLERS[0]
    asked = {
        "PerStep": variant.per_step,
        "PerPath": variant.per_path,
        "times": variant.is_uneven,
        "statistics": variant.statistics,
        "sampler": has_sampler,
        "noise": variant.takes_noise,
    }
    for name, is_asked in asked.items():
        if is_asked and name not in allowed:
            what = "a parameter that changes with time" if name == "PerStep" else name
            raise ValueError(f"{owner} is not a recursion on its grid, so it cannot take {what}.")
    if variant.takes_noise and has_sampler:
        raise ValueError(f"{owner}: noise takes the place of sampler={variant.sampler!r}. Drop one.")


def _take_statistics(draft: Draft) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """The specs of the statistics, and the names of the parameters that they add."""
    statistics = draft.given["statistics"] or {}
    if not isinstance(statistics, Mapping) or not all(isinstance(s, Statistic) for s in statistics.values()):
        raise TypeError(
            f"{draft.owner}: statistics must be like {{'high': RunningMax()}}, got {statistics!r}."
        )
    specs, extras = [], []
    for name, statistic in statistics.items():
        check_name(draft.owner, name, ())
        specs.append(spec_of(name, statistic))
        for own, value in parameters_of(name, statistic).items():
            check_name(draft.owner, own, (*draft.parameters, *reserved_names(draft.model)))
            refuse_process(draft.owner, own, value)
            draft.parameters[own] = value
            extras.append(own)
    return tuple(specs), tuple(extras)


def _take_per_path(draft: Draft, name: str, given: PerPath) -> None:
    own, values = draft.shapes.get(name, ()), as_parameter(draft.owner, name, given.values)
    if not isinstance(values, Tensor) or values.dim() <= len(own):
        raise ValueError(
            f"{draft.owner}: PerPath of {name} needs an axis for the paths, got {given.values!r}."
        )
    draft.parameters[name] = given.values
    draft.shapes[name] = (values.shape[-1 - len(own)], *own)


def _take_per_step(draft: Draft, name: str, given: Any) -> None:
    if name == "t":
        raise ValueError(f"{draft.owner}: t cannot change with time. For uneven steps, give times.")
    own = draft.shapes.get(name, ())
    if isinstance(given, PerStep):
        draft.parameters[name] = given.values
        draft.shapes[name] = (_steps_in(draft, name, given, own), *own)
        return
    del draft.parameters[name]
    if own:  # As for every parameter that varies, the first axis is not its own.
        draft.shapes[name] = (1, *own)
    if has_discount_curve(given):
        take_rates(draft, name, given, own)
    elif own and gives_arrays(name, given, draft.device()):
        draft.keep(name, given, another_function)
    else:
        draft.keep(name, traced_if_possible(draft.owner, name, given), another_function)


def _steps_in(draft: Draft, name: str, given: PerStep, own: tuple[int, ...]) -> int:
    if not own:
        return curve_length(draft.owner, name, given.values, draft.n, MIDDLES)
    values = as_parameter(draft.owner, name, given.values)
    shape = tuple(values.shape) if isinstance(values, Tensor) else ()
    if shape[-1 - len(own) :] not in [(steps, *own) for steps in (1, draft.n - 1, draft.n)]:
        raise ValueError(
            f"{draft.owner}: PerStep of {name} has shape {shape}, but needs {(draft.n - 1, *own)} after any "
            "batch axes: an axis for the steps or the grid points, and then the components."
        )
    return shape[-1 - len(own)]


def _take_times(draft: Draft) -> None:
    horizon = draft.parameters.pop("t", None)
    if not (isinstance(horizon, (int, float)) and horizon == 1):
        raise ValueError(
            f"{draft.owner}: times takes the place of t, so it needs a model with a horizon t that is not "
            "given."
        )
    draft.parameters[GRID] = draft.given["times"]
    draft.shapes[GRID] = (draft.n,)
