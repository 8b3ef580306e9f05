"""Several models as one process, with correlated drivers and with results that feed parameters."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.operators._keys import key_from
from torch_tensor0.engine.tracing._domain import may_check
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._arguments import Argument, argument
from torch_tensor0.modelling._compiled import programs_for
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._draft import Composite, Draft
from torch_tensor0.modelling._holder import copied
from torch_tensor0.modelling._hooks import draft_of
from torch_tensor0.modelling._parameters import as_parameter, default, tensors_in
from torch_tensor0.modelling._source import Options, Source
from torch_tensor0.modelling._stored_form import present_arguments
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import SAMPLERS, PerPath
from torch_tensor0.modelling._variant_reading import changes_with_time, check_name, reserved_names
from torch_tensor0.modelling.joint._members import (
    Member,
    adopt_member,
    sources_of_members,
    stored_arguments,
    why_no_member,
)
from torch_tensor0.modelling.joint._mixing import SINGULAR_PIVOT, Correlated
from torch_tensor0.modelling.joint._packs import Packed, Packs
from torch_tensor0.modelling.joint._program import (
    DRIVERS,
    INSPECTED,
    PIVOT,
    declare_joint,
    joint_conditions,
    joint_result,
)
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.processes._process import Process, definition_of, values_of
from torch_tensor0.sampling._sampler import Sampler

_CORRELATION, _PACK = "correlation", "pack"
# With more parameters than this, those of one name share an input.
_MOST_INPUTS = 24


def _take_members(draft: Draft, name: str, members: Any) -> None:
    if isinstance(members, Composite):
        members = members.parts
    if not isinstance(members, Mapping) or not members:
        raise TypeError(
            f"{draft.owner}: members must be a dict from names to processes, such as "
            f"{{'stock': Gbm(...), 'rates': HullWhite(...)}}; got {members!r}."
        )
    for label in members:
        check_name(draft.owner, label, (*reserved_names(draft.model), _CORRELATION, _PACK))
        if longer := [other for other in members if isinstance(other, str) and other.startswith(f"{label}_")]:
            raise ValueError(
                f"{draft.owner}: the name {longer[0]!r} could be a parameter of {label!r}. Choose another."
            )
    _take_defaults(draft, {label: each for label, each in members.items() if isinstance(each, Process)})
    drafts = {label: _draft_of_member(draft, label, each) for label, each in members.items()}
    _take_grid(draft, drafts)
    draft.options[name] = tuple([Member(label, own.model) for label, own in drafts.items()])
    for member in draft.options[name]:
        draft.settings[f"{member.label}."] = adopt_member(draft, member, drafts[member.label])
    draft.settings[name] = Composite("members", {label: f"{label}." for label in members})
    draft.is_traced_now = True


def _take_defaults(draft: Draft, processes: Mapping[str, Process]) -> None:
    """Take the device and the dtype that the members share, and the first seed among them."""
    for keyword in ("device", "dtype"):
        found = {label: getattr(process, keyword) for label, process in processes.items()}
        if draft.given[keyword] is None and len(set(found.values())) > 1:
            listed = ", ".join([f"{label} has {value}" for label, value in found.items()])
            raise ValueError(f"{draft.owner}: the members differ in {keyword}: {listed}. Pass {keyword}=.")
        for value in found.values():
            draft.given[keyword] = default(draft.given[keyword], value)
    for process in processes.values():
        draft.given["seed"] = default(draft.given["seed"], process.stream)


def _draft_of_member(draft: Draft, label: str, member: Any) -> Draft:
    held: Mapping[str, Any] = {}
    if isinstance(member, Composite):
        model, arguments = member.settings["model"], stored_arguments(label, member)
    elif isinstance(member, Process):
        definition = definition_of(member)
        if definition.variant.statistics or definition.variant.sampler != SAMPLERS[0]:
            raise ValueError(f"{draft.owner}: {label} has statistics or a sampler. Give those to the Joint.")
        model, held = definition.model, values_of(member).attributes
        arguments = present_arguments(definition, values_of(member), partial(copied, member))
    else:
        raise TypeError(f"{draft.owner}: the member {label} must be a process, got {member!r}.")
    shared = {keyword: draft.given[keyword] for keyword in ("device", "dtype")}
    shared["times"] = default(arguments.get("times"), draft.given["times"])
    own = draft_of(model, (), arguments | shared)
    # For a function that was not traced, the arguments have only a stand-in.
    own.attributes |= {name: value for name, value in held.items() if name in own.attributes}
    reason = "it is a Joint itself, so list its members" if issubclass(model, Joint) else why_no_member(own)
    if reason:
        raise ValueError(f"{draft.owner}: {label}, a {model.__name__}, cannot be a member: {reason}.")
    return own


def _take_grid(draft: Draft, drafts: Mapping[str, Draft]) -> None:
    """Take the one grid of all the members. A tensor among their horizons or times serves them all."""
    counts = {label: own.n for label, own in drafts.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join([f"{label} has n={n}" for label, n in counts.items()])
        raise ValueError(f"{draft.owner}: {listed}. Give the members the same grid.")
    draft.n = max(counts.values())
    horizons = {label: own.parameters["t"] for label, own in drafts.items()}
    times = {label: own.given["times"] for label, own in drafts.items() if own.given["times"] is not None}
    if not times:
        draft.parameters["t"] = _common(draft, "t", horizons)
        return
    if len(times) < len(drafts):
        raise ValueError(f"{draft.owner}: only {', '.join(times)} has times. Give the members the same grid.")
    own_times = {} if draft.given["times"] is None else {"the Joint": draft.given["times"]}
    draft.given["times"] = _common(draft, "times", own_times | times)
    draft.parameters["t"] = 1.0


def _common(draft: Draft, name: str, given: Mapping[str, Any]) -> Any:
    """The first of the equal values ``given`` that holds a tensor, or else the first."""
    chosen = next(iter([label for label, value in given.items() if tensors_in(value)] or given))
    if torch.compiler.is_compiling():
        return given[chosen]
    converted = {label: as_parameter(draft.owner, name, value) for label, value in given.items()}
    tensors = {
        label: x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64, device="cpu")
        for label, x in converted.items()
    }
    if all(map(may_check, tensors.values())):
        values = {label: tensor.detach().to("cpu", torch.float64) for label, tensor in tensors.items()}
        for label, value in values.items():
            may_broadcast = value.dim() == 0 or value.shape == values[chosen].shape
            if not (may_broadcast and torch.allclose(value, values[chosen], rtol=1e-6, atol=0)):
                raise ValueError(
                    f"{draft.owner}: {chosen} has {name}={values[chosen].tolist()}, but {label} has "
                    f"{name}={value.tolist()}. Give the members the same grid."
                )
    return given[chosen]


def _take_correlations(draft: Draft, name: str, given: Any) -> None:
    if isinstance(given, Composite):
        entries = list(zip(given.settings["drivers"], given.parts.values(), strict=True))
    elif given is None or isinstance(given, Mapping):
        entries = list((given or {}).items())
    else:
        raise TypeError(
            f"{draft.owner}: {name} must be a dict such as {{('stock.s', 'rates.r'): 0.3}}, got {given!r}."
        )
    groups = []
    for number, (drivers, value) in enumerate(entries):
        if not (isinstance(drivers, tuple) and len(drivers) > 1 and all([type(x) is str for x in drivers])):
            raise TypeError(
                f"{draft.owner}: a key of {name} must name two drivers or more, as ('stock.s', 'rates.r') "
                f"does; got {drivers!r}."
            )
        own = f"{_CORRELATION}_{number}"
        draft.parameters[own] = value
        is_matrix = len(drivers) > 2 or _is_two_by_two(draft.owner, own, value)
        if is_matrix:
            draft.set_shape((len(drivers), len(drivers)), own)
        groups.append(Correlated(own, drivers, is_matrix))
    draft.options[name] = tuple(groups)
    parts = {group.parameter: group.parameter for group in groups}
    draft.settings[name] = Composite(name, parts, {"drivers": tuple([group.drivers for group in groups])})


def _is_two_by_two(owner: str, name: str, value: Any) -> bool:
    if isinstance(value, PerPath) or changes_with_time(value):
        return False
    converted = as_parameter(owner, name, value)
    return isinstance(converted, Tensor) and converted.shape[-2:] == (2, 2)


def _take_feeds(draft: Draft, name: str, given: Any) -> None:
    feeds = {} if given is None else given
    if not isinstance(feeds, Mapping) or not all([type(x) is str for pair in feeds.items() for x in pair]):
        raise TypeError(
            f"{draft.owner}: {name} must hold strings, as {{'stock.mu': 'rates'}} does; got {given!r}."
        )
    members: tuple[Member, ...] = draft.options["members"]
    known = [
        f"{member.label}.{own}"
        for member in members
        for own in member.own(draft.parameters | draft.attributes)
        if own != "t"
    ]
    for target in feeds:
        if target not in known:
            raise ValueError(
                f"{draft.owner}: {name} names {target!r}, but the parameters are {', '.join(known)}."
            )
    targets = [target.partition(".") for target in feeds]
    draft.options["members"] = tuple(
        [
            each._replace(fed=tuple([own for label, _, own in targets if label == each.label]))
            for each in members
        ]
    )
    draft.options[name] = tuple(feeds.items())
    draft.settings[name] = dict(feeds)


def _packs(draft: Draft) -> Packs:
    """The single numbers by their own names, as a derivative is refused for a whole input at a time."""
    of_sources = [name for source in sources_of_members(draft.options) for name in source.widths]
    by_name: dict[str, list[str]] = {}
    for name, value in draft.parameters.items():
        is_varying = isinstance(value, PerPath) or changes_with_time(value)
        if not (is_varying or name in ("t", *draft.shapes, *of_sources)):
            prefixes = [f"{each.label}_" for each in draft.options["members"]]
            own = [name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix)]
            by_name.setdefault(own[0] if own else _CORRELATION, []).append(name)
    return tuple([(f"{_PACK}_{own}", tuple(names)) for own, names in by_name.items()])


class Joint(Process):
    """Several models on one grid, with correlated Brownian motions and with results that feed parameters.

    The members run as one program, and each keeps its scheme and its own correlations. The process takes over
    their parameters as ``stock_kappa``, ``rates_sigma`` and so on, and holds the values of ``correlations``
    as ``correlation_0``, ``correlation_1`` and so on. Its grid, device and dtype are those of the members,
    and its seed defaults to the first of theirs.

    A driver has the name of the result whose equation it is in, such as ``"stock.s"`` and ``"stock.v"``. Two
    drivers of different members are independent unless they are listed.

    A feed is a formula in members, their results and parameters, and numbers, which takes the place of a
    parameter. A short rate enters a drift by its mean over each step, and gains the result ``discount``, with
    which the asset is a martingale.

    Returns:
        ``sample_par(m)`` gives a named tuple with an entry for each member, which is a named tuple of that
        member's results.

    Example:
        >>> from torch_tensor0.processes import Heston, HullWhite, Joint
        >>> stock = Heston(kappa=2.0, theta=0.04, sigma=0.3, rho=-0.7, mu=0.0, n=13, s0=100.0)
        >>> rates = HullWhite(theta=0.003, alpha=0.1, sigma=0.01, n=13, x0=0.03)
        >>> members = {"stock": stock, "rates": rates}
        >>> hybrid = Joint(members, correlations={("stock.s", "rates.r"): 0.3}, feeds={"stock.mu": "rates"})
        >>> paths = hybrid.sample_par(50_000, at=[-1], key=1)
        >>> round((paths.stock.s * paths.rates.discount).mean().item())
        100
    """

    members: Mapping[str, Process] = argument(
        "The processes by name. They must have the same grid.", take_process=_take_members
    )
    correlations: Mapping[tuple[str, ...], Any] | None = Argument(  # type: ignore[assignment]
        "A dict from pairs of drivers to their correlations, or from several drivers to their matrix.",
        None,
        _take_correlations,
    )
    feeds: Mapping[str, str] | None = Argument(  # type: ignore[assignment]
        'A dict from parameters to formulas, such as ``{"fx.mu": "domestic - foreign"}``.', None, _take_feeds
    )

    _domain = staticmethod(joint_conditions)

    @staticmethod
    def _sources(options: Options) -> list[Source]:
        return [*sources_of_members(options), Packed(options["packs"])]

    @staticmethod
    def _prepare(draft: Draft) -> None:
        draft.options["packs"] = _packs(draft) if len(draft.parameters) > _MOST_INPUTS else ()
        statistics = draft.given["statistics"]
        for name in statistics if isinstance(statistics, Mapping) else ():
            check_name(draft.owner, name, [member.label for member in draft.options["members"]])
        if draft.options["correlations"]:
            draft.inspections.append(_refuse_impossible_correlations)

    _declare = staticmethod(declare_joint)
    _result = staticmethod(joint_result)

    @property
    def drivers(self) -> tuple[str, ...]:
        """The names of the Brownian motions that ``correlations`` can list."""
        return _drivers_of(definition_of(self))


def _refuse_impossible_correlations(definition: Definition, values: Values) -> None:
    if torch.compiler.is_compiling() or not all(map(may_check, (values.like, *values.tensors.values()))):
        return
    if not _can_be_mixed(definition, values):
        groups: tuple[Correlated, ...] = definition.options["correlations"]
        listed = "; ".join([f"{each.parameter} of {', '.join(each.drivers)}" for each in groups])
        raise ValueError(
            f"{values.owner}: the correlations ({listed}) and those within the members make a matrix that is "
            "not positive semidefinite. Drivers of different members that are not listed have correlation 0, "
            f"so list more pairs or lower the values. The drivers are: {', '.join(_drivers_of(definition))}."
        )


def _drivers_of(definition: Definition) -> tuple[str, ...]:
    return tuple([port.name for port in programs_for(_inspecting(definition, DRIVERS).key).main.outputs])


def _inspecting(definition: Definition, what: str) -> Definition:
    """``definition`` with the program that shows ``what`` in place of its results."""
    key = definition.key_for(((INSPECTED, what),), statistics=(), sampler=SAMPLERS[0])
    return definition._replace(key=key, options=dict(key.options), variant=key.variant)


@never_compiled
def _can_be_mixed(definition: Definition, values: Values) -> bool:
    """Whether the matrix of all drivers is semidefinite. Only the program knows it, so one path is drawn."""
    inspecting = _inspecting(definition, PIVOT)
    # The CPU compiles no kernel for it. But a function may capture tensors of the process's device.
    holds_functions = any([not isinstance(each, Formula) for each in values.attributes.values()])
    like = values.like if holds_functions else torch.empty(0, dtype=torch.float64, device="cpu")
    paths = min([values.shapes[name][0] for name in definition.variant.per_path], default=1)
    with torch.no_grad():
        tensors = {name: tensor.detach().to(like.device) for name, tensor in values.tensors.items()}
        sampler = Sampler(inspecting, values._replace(tensors=tensors, like=like, variant=inspecting.variant))
        (least,) = sampler.run(sampler.draw(key_from("key", 0, like.device), paths), [definition.n - 1])
    return bool((least >= -SINGULAR_PIVOT).all())
