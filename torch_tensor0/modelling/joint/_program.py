"""The program of several members: their declarations, with their noise mixed and their feeds connected."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._domain import Condition, correlation
from torch_tensor0.engine.tracing._family import Family, Outputs, driven_normals, stepped, steps_first
from torch_tensor0.modelling._hooks import conditions_of, declared, result_of
from torch_tensor0.modelling._results import result_class
from torch_tensor0.modelling._source import Options
from torch_tensor0.modelling.dynamics._drivers import correlate, driver_names
from torch_tensor0.modelling.dynamics._matrices import correlation_matrix
from torch_tensor0.modelling.joint._feeds import Declared, Feeds, new_stand_in, rows_in
from torch_tensor0.modelling.joint._members import Member, conditions_of_members
from torch_tensor0.modelling.joint._packs import unpacked


class Correlated(NamedTuple):
    """The ``parameter`` that holds the correlation of two ``drivers``, or the matrix of two or more."""

    parameter: str
    drivers: tuple[str, ...]
    is_matrix: bool


class _Drivers:
    """The Brownian motions of the members by name, and the correlations that are listed for them."""

    def __init__(self) -> None:
        self.motions: dict[str, Expr] = {}
        self.correlations: dict[tuple[str, str], Expr] = {}

    def add(self, group: Correlated, value: Any) -> None:
        size = len(group.drivers)
        for i, j in combinations(range(size), 2):
            pair = self._pair(group.drivers[i], group.drivers[j])
            if pair in self.correlations:
                raise ValueError(f"correlations lists {' and '.join(pair)} twice. Drop one.")
            entry = 0.5 * (value[i * size + j] + value[j * size + i]) if group.is_matrix else value
            self.correlations[pair] = entry

    def correlation(self, first: str, second: str) -> Expr:
        return self.correlations.get(self._pair(first, second), lift(0.0))

    def _pair(self, *names: str) -> tuple[str, str]:
        first, second = sorted(map(self._full_name, names))
        if first.partition(".")[0] == second.partition(".")[0]:
            raise ValueError(
                f"{first} and {second} are drivers of one member, whose own parameters correlate them. "
                "Name drivers of different members."
            )
        return first, second

    def _full_name(self, name: str) -> str:
        """``name``, or the only driver of the member that has it."""
        found = [full for full in self.motions if name in (full, full.partition(".")[0])]
        if len(found) != 1:
            raise ValueError(
                f"there is no driver {name!r}. The drivers are: {', '.join(self.motions) or 'none'}. A "
                'scheme that draws no Brownian increment, such as "exact" for a square root, has none: '
                'choose "qe" or "euler".'
            )
        return found[0]


def joint_conditions(options: Options) -> tuple[Condition, ...]:
    """The conditions on the members, and on each correlation by itself."""
    own = [
        (correlation_matrix if group.is_matrix else correlation)(group.parameter)[0]
        for group in options["correlations"]
    ]
    return (*conditions_of_members(options), *[each._replace(is_tabulated=False) for each in own])


def declare_joint(family: Family, options: Options, **inputs: Any) -> Outputs:
    """Declare the ``members`` of ``options``, with their ``correlations`` and ``feeds``."""
    inputs = unpacked(options["packs"], inputs, joint_conditions(options))
    members, drivers = {}, _Drivers()
    for member in options["members"]:
        earlier = len(driven_normals(family))
        members[member.label] = _declared(family, member, options, inputs)
        names = driver_names(driven_normals(family)[earlier:], _moved(family, members[member.label].results))
        drivers.motions |= {f"{member.label}.{name}": motion for name, motion in names.items()}

    for group in options["correlations"]:
        drivers.add(group, inputs[group.parameter])
    motions = drivers.motions
    pairs = {(motions[a], motions[b]): rho for (a, b), rho in drivers.correlations.items()}
    correlate(family, driven_normals(family), pairs)

    def guarded(target: str, value: Expr) -> Expr:
        label, _, name = target.partition(".")
        (member,) = (each for each in options["members"] if each.label == label)
        given = {**members[label].parameters, name: value}
        for condition in conditions_of(member.model, member.own(options), []):
            if name in condition.names and not condition.is_whole and set(condition.names) <= set(given):
                value = node("guard", value, condition.holds(*(given[each] for each in condition.names)))
        return value

    feeds = Feeds(family, members, family.step_size(inputs["t"]), drivers.correlation)
    feeds.connect(dict(options["feeds"]), guarded)
    return {f"{label}_{name}": value for label, own in members.items() for name, value in own.results.items()}


def _declared(family: Family, member: Member, options: Options, inputs: Mapping[str, Any]) -> Declared:
    parameters = member.own(inputs)
    for name in member.fed:
        if not isinstance(parameters.get(name), Expr) or f"{name}_start" in parameters:
            raise ValueError(f"{member.label}.{name} cannot be fed, as it is not one number in each step.")
    stand_ins = {name: new_stand_in() for name in member.fed}
    results = declared(member.model, family, member.own(options), parameters | stand_ins)
    if steps_first(family):
        raise ValueError(f"{member.label} cannot be a member, as it takes a step before its first point.")
    return Declared(member.model, parameters, stand_ins, dict(results))


def _moved(family: Family, results: Mapping[str, Any]) -> dict[str, Expr]:
    """Each of ``results`` after a step, row by row."""
    named = {
        name if len(rows) == 1 else f"{name}[{number}]": lift(row)
        for name, rows in zip(results, map(rows_in, results.values()), strict=True)
        for number, row in enumerate(rows)
    }
    return dict(zip(named, stepped(family, list(named.values())), strict=True))


def joint_result(outputs: list[Tensor], options: Options) -> Any:
    """The named tuple of each member's named tuple."""
    named = {name: output for (name, _), output in zip(options["outputs"], outputs, strict=False)}
    results = {each.label: _member_result(each, each.own(named), options) for each in options["members"]}
    return result_class(tuple(results))(*results.values())


def _member_result(member: Member, outputs: dict[str, Tensor], options: Options) -> Any:
    if len(outputs) == 1:  # The model may lay out its one result, as a matrix for example.
        ((name, output),) = outputs.items()
        outputs = {name: result_of(member.model, [output], member.own(options), ((name, 0),))}
    return result_class(tuple(outputs))(*outputs.values())
