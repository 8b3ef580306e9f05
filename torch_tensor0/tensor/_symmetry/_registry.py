"""Finds the rules of a component by its name, which is all that the text of a sector type holds."""

import inspect
import numbers
import re
import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import numpy as np

from torch_tensor0.ops._caches import clear_caches
from torch_tensor0.tensor._symmetry._rules import SectorRules

BUILT_IN_NAME = re.compile(r"U1Irrep|SU2Irrep|FermionParity|Z([1-9]\d*)Irrep")
_BRAIDINGS = ("bosonic", "fermionic", "anyonic")
# The rules of each name, with the settings that they had at first.
_REGISTERED: dict[str, tuple[SectorRules, dict[str, str]]] = {}
# The classes that stated a name when its rules were chosen. Any other that states it was defined later.
_CONSIDERED: WeakSet[type] = WeakSet()


def _origin(cls: type) -> str:
    """What stays the same when a notebook defines a class again."""
    return f"{cls.__module__}.{cls.__qualname__}"


def _settings(rules: SectorRules) -> dict[str, str]:
    plain = (numbers.Number, str, tuple, np.ndarray)
    return {key: repr(value) for key, value in vars(rules).items() if isinstance(value, plain)}


def _descendants(cls: Any) -> Iterator[type[SectorRules]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def _stating(name: str) -> list[type[SectorRules]]:
    return [cls for cls in _descendants(SectorRules) if vars(cls).get("name") == name]


def check_attributes(caller: str, rules: SectorRules) -> None:
    subject, name = f"{caller}: {type(rules).__name__}", getattr(rules, "name", None)
    if not isinstance(name, str) or not name or BUILT_IN_NAME.fullmatch(name):
        raise ValueError(f"{subject}.name must be a string that no built-in component has, got {name!r}.")
    unit: Any = rules.unit
    if not (isinstance(unit, tuple) and unit and all(type(entry) is int for entry in unit)):
        raise TypeError(f"{subject}.unit must be a tuple of one or more integers, got {unit!r}.")
    if rules.braiding not in _BRAIDINGS:
        raise ValueError(f"{subject}.braiding must be one of {_BRAIDINGS}, got {rules.braiding!r}.")


def _forget_plans() -> None:
    """Compiled functions hold plans too, and know them only by the texts of their spaces."""
    clear_caches()
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()
    if "jax" in sys.modules:
        sys.modules["jax"].clear_caches()


def register(given: SectorRules | type[SectorRules]) -> str:
    """Makes the rules known by their name, and gives it. A redefined class replaces the old one."""
    rules = given() if isinstance(given, type) else given
    check_attributes("SectorType", rules)
    entry = rules, _settings(rules)
    known, settings = _REGISTERED.setdefault(rules.name, entry)
    if type(known) is type(rules):
        if known is not rules and settings != entry[1]:
            raise ValueError(
                f"SectorType: two instances of {type(rules).__name__} have the name {rules.name!r}, but the "
                f"settings {settings} and {entry[1]}. Give each a name of its own."
            )
    elif _origin(type(known)) == _origin(type(rules)):
        _REGISTERED[rules.name] = entry
        _forget_plans()
    else:
        raise _rivalry(rules.name, [_origin(type(known)), _origin(type(rules))])
    _CONSIDERED.update(_stating(rules.name))
    return rules.name


def _rivalry(name: str, origins: list[str]) -> ValueError:
    return ValueError(f"SectorType: {' and '.join(origins)} claim the name {name!r}. Give each its own.")


def _claims(name: str) -> dict[str, type[SectorRules]]:
    """The latest definition of each new class that states ``name``, and can be made without arguments."""
    classes = {_origin(cls): cls for cls in _stating(name) if cls not in _CONSIDERED}
    return {origin: cls for origin, cls in classes.items() if _needs_no_arguments(cls)}


def renew(name: str) -> None:
    """Has ``name`` mean the latest definition of its class, if that has been defined again."""
    if name in _REGISTERED and (latest := _claims(name).get(_origin(type(rules_named(name))))):
        register(latest)


def rules_named(name: str) -> SectorRules:
    """The rules that are in use under ``name``, or else those of the one class that states it."""
    if name not in _REGISTERED:
        claims = _claims(name)
        if len(claims) > 1:
            raise _rivalry(name, list(claims))
        if not claims:
            raise ValueError(
                f"SectorType has no component {name!r}. Use U1Irrep, SU2Irrep, FermionParity or ZNIrrep(n), "
                "or first import the SectorRules of that name. If they take arguments, pass an instance to "
                "SectorType."
            )
        register(*claims.values())
    return _REGISTERED[name][0]


def _needs_no_arguments(cls: type) -> bool:
    try:
        inspect.signature(cls).bind()
    except TypeError:
        return False
    return True
