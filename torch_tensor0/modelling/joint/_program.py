"""The program of several members: their declarations, with their noise mixed and their feeds connected."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, node
from torch_tensor0.engine.tracing._domain import Condition, correlation
from torch_tensor0.engine.tracing._family import (
    Family,
    Outputs,
    rows_in,
    stepped,
    steps_first,
    tracking_drivers,
)
from torch_tensor0.modelling._hooks import conditions_of, declared, result_of, sources_of
from torch_tensor0.modelling._results import result_class
from torch_tensor0.modelling._source import Options
from torch_tensor0.modelling.dynamics._matrices import correlation_matrix
from torch_tensor0.modelling.joint._feeds import DISCOUNT, Declared, Feeds, new_stand_in
from torch_tensor0.modelling.joint._members import Member, conditions_of_members
from torch_tensor0.modelling.joint._mixing import Mixing
from torch_tensor0.modelling.joint._packs import unpacked

# With the option INSPECTED, the outputs are the drivers' names, or else the least pivot of their mixing.
INSPECTED, DRIVERS, PIVOT = "inspected", "drivers", "pivot"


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
    members, mixing = {}, Mixing()
    for member in options["members"]:
        with tracking_drivers(family) as driven:
            members[member.label] = _declared(family, member, options, inputs)
        mixing.add_member(member.label, driven, _moved(family, members[member.label].results))
    for group in options["correlations"]:
        mixing.add_correlations(group, inputs[group.parameter])
    least = mixing.mix(family)
    if is_inspected := options.get(INSPECTED) == PIVOT:
        so_far = family.state(1.0)
        family.advance(so_far, so_far.min(least))

    def guarded(target: str, value: Expr) -> Expr:
        label, _, name = target.partition(".")
        (member,) = (each for each in options["members"] if each.label == label)
        given = {**members[label].parameters, name: value}
        for condition in conditions_of(member.model, member.own(options), []):
            if name in condition.names and not condition.is_whole and set(condition.names) <= set(given):
                value = node("guard", value, condition.holds(*(given[each] for each in condition.names)))
        return value

    feeds = Feeds(family, members, family.step_size(inputs["t"]), mixing.correlation)
    feeds.connect(dict(options["feeds"]), guarded)
    if options.get(INSPECTED) == DRIVERS:
        return dict.fromkeys(mixing.names, 0.0)
    if is_inspected:
        return {PIVOT: so_far}
    return {f"{label}_{name}": value for label, own in members.items() for name, value in own.results.items()}


def _declared(family: Family, member: Member, options: Options, inputs: Mapping[str, Any]) -> Declared:
    parameters = member.own(inputs)
    tabulated = [name for source in sources_of(member.model, member.own(options)) for name in source.names]
    for name in member.fed:
        if name in tabulated:
            raise ValueError(
                f"{member.label}.{name} cannot be fed, as its scheme prepares all steps from it beforehand."
            )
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
    named.pop(DISCOUNT, None)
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
