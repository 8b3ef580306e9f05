"""Models as members of one process, which holds their parameters, options and sources under a prefix."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._draft import Composite, Draft, Replacer
from torch_tensor0.modelling._hooks import Hooks, conditions_of, has_program, sources_of
from torch_tensor0.modelling._source import Grid, Options, Source, Walk
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import GRID, VALID, Variant

# What all members have in common keeps its name.
_SHARED = ("t", GRID, VALID)
# A grid that overrides one of these has other points than the times of the steps.
_GRID_METHODS = ("times", "outputs")


class Member(NamedTuple):
    """A ``model`` whose names begin with ``label`` and an underscore."""

    label: str
    model: type[Hooks]
    fed: tuple[str, ...] = ()  # The parameters that follow other members.

    def outer(self, name: str) -> str:
        """The name that the whole process has for the member's ``name``."""
        return name if name in _SHARED else f"{self.label}_{name}"

    def own(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """The member's entries of ``named``, and the shared ones, by the names that its model has."""
        prefix = f"{self.label}_"
        return {
            name.removeprefix(prefix): value
            for name, value in named.items()
            if name.startswith(prefix) or name in _SHARED
        }

    def renamed(self, conditions: Any) -> tuple[Condition, ...]:
        return tuple([each._replace(names=tuple(map(self.outer, each.names))) for each in conditions])

    def own_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self.own({name: None for name in names}))

    def variant(self, whole: Variant) -> Variant:
        """The variant that the member would have as a process of its own."""
        per_step = self.own_names(whole.per_step) + self.fed
        return whole._replace(per_step=per_step, per_path=self.own_names(whole.per_path))

    def values(self, whole: Values) -> Values:
        """What the member would hold as a process of its own."""
        return whole._replace(
            owner=f"{whole.owner}: {self.label}",
            shapes=self.own(whole.shapes),
            variant=self.variant(whole.variant),
            settings=self.own(whole.settings),
            tensors=self.own(whole.tensors),
            numeric=self.own_names(whole.numeric),
            attributes=self.own(whole.attributes),
        )


def adopt_member(draft: Draft, member: Member, own: Draft) -> Composite:
    """Add the draft ``own`` of ``member`` to ``draft``, but for its grid, and give its stored form."""
    outer = member.outer

    def moved(value: Any) -> Any:
        if isinstance(value, Composite):
            return value._replace(parts={part: outer(name) for part, name in value.parts.items()})
        return value._replace(name=outer(value.name)) if isinstance(value, Formula) else value

    for target, entries in ((draft.options, own.options), (draft.settings, own.settings)):
        target.update({outer(name): moved(value) for name, value in entries.items() if name != "n"})
    draft.parameters.update({outer(name): value for name, value in own.parameters.items() if name != "t"})
    draft.shapes.update({outer(name): shape for name, shape in own.shapes.items()})
    draft.attributes.update({outer(name): value for name, value in own.attributes.items()})
    for name, replacer in own.replacers.items():
        draft.replacers[outer(name)] = partial(_replaced, member, name, replacer)
    draft.inspections += [partial(_inspected, member, inspection) for inspection in own.inspections]
    draft.unread += [outer(name) for name in own.unread]
    draft.limits += member.renamed(own.limits)
    keywords = [name for name in draft.given if name not in draft.model.__arguments__.positional]
    arguments = [name for name in own.given if name not in keywords]
    draft.fixed_names += [outer(name) for name in (*arguments, *own.fixed_names)]
    parts = {name: outer(name) for name in arguments if name != "n"}
    return Composite("member", parts, {"model": member.model, "n": own.n})


def stored_arguments(label: str, stored: Composite) -> dict[str, Any]:
    """The arguments of the member ``label``, from what ``adopt_member`` has given for it."""

    def own(value: Any) -> Any:
        return (
            value._replace(name=value.name.removeprefix(f"{label}_")) if isinstance(value, Formula) else value
        )

    arguments = {name: own(value) for name, value in stored.parts.items()}
    takes_n = "n" in stored.settings["model"].__arguments__.by_name
    return arguments | {"n": stored.settings["n"]} if takes_n else arguments


def _replaced(member: Member, name: str, replacer: Replacer, values: Values, _: str, value: Any) -> Any:
    return replacer(member.values(values), name, value)


def _inspected(member: Member, inspection: Callable[..., None], definition: Any, values: Values) -> None:
    inspection(definition, member.values(values))


def why_no_member(own: Draft) -> str | None:
    """Why the model of ``own`` cannot share a program with others; None if it can."""
    sources = sources_of(own.model, own.options)
    grids = [type(source) for source in sources if isinstance(source, Grid)]
    has_other_points = any(
        [getattr(grid, name) is not getattr(Grid, name) for grid in grids for name in _GRID_METHODS]
    )
    if not has_program(own.model) or has_other_points or "t" not in own.parameters:
        return "it does not step over a grid of times from 0 to t"
    if any([port.kind == "stream" for source in sources for port in source.ports]):
        return "part of its noise is made outside the kernel, as for a long memory or a law that torch draws"
    return None


class _OfMember(Source):
    """A ``source`` of a ``member``, under the names of the whole process."""

    def __init__(self, member: Member, source: Source) -> None:
        self.member = member
        self.source = source
        self.ports = tuple([port._replace(name=member.outer(port.name)) for port in source.ports])
        self.names = tuple([member.outer(name) for name in source.names])
        self.conditions = member.renamed(source.conditions)
        self.widths = {member.outer(name): width for name, width in source.widths.items()}
        self.most_points = source.most_points
        self.fallback = source.fallback
        self.has_lifted_kernel = source.has_lifted_kernel
        self.grid_arrays = tuple([member.outer(name) for name in source.grid_arrays])

    def options_on_grid(self, n: int) -> Options:
        return {self.member.outer(name): value for name, value in self.source.options_on_grid(n).items()}

    def limits(self, n: int) -> tuple[Condition, ...]:
        return self.member.renamed(self.source.limits(n))

    def tables(self, values: Values) -> Tables:
        return self._outer(self.source.tables(self.member.values(values)))

    def follows(self, variant: Variant) -> bool:
        return self.source.follows(self.member.variant(variant))

    def for_each_step(self, n: int, parameters: Tables) -> Tables:
        return self._outer(self.source.for_each_step(n, self.member.own(parameters)))

    def streams(self, walk: Walk, draw: Draw) -> Tables:
        return self._outer(self.source.streams(self._own(walk), draw))

    def scratch(self, walk: Walk) -> int:
        return self.source.scratch(self._own(walk))

    def _own(self, walk: Walk) -> Walk:
        return walk._replace(values=self.member.values(walk.values), inputs=self.member.own(walk.inputs))

    def _outer(self, tables: Tables) -> Tables:
        return {self.member.outer(name): table for name, table in tables.items()}


class _SharedGrid(Grid):
    """The grid of members that have these ``grids`` of their own."""

    def __init__(self, grids: list[Grid]) -> None:
        self.grids = grids
        self.variations = tuple(
            [name for name in Grid.variations if all([name in grid.variations for grid in grids])]
        )

    def needs_float64(self, n: int, dtype: torch.dtype) -> bool:
        return any([grid.needs_float64(n, dtype) for grid in self.grids])


def sources_of_members(options: Options) -> list[Source]:
    """The sources of ``options["members"]``."""
    found = [(each, source) for each in options["members"] for source in _own_sources(each, options)]
    grid = _SharedGrid([source for _, source in found if isinstance(source, Grid)])
    return [grid, *[_OfMember(member, source) for member, source in found]]


def conditions_of_members(options: Options) -> tuple[Condition, ...]:
    """The conditions of ``options["members"]``, but for those that their sources bring."""
    members: tuple[Member, ...] = options["members"]
    own = [member.renamed(conditions_of(member.model, member.own(options), [])) for member in members]
    return tuple([condition for conditions in own for condition in conditions])


def _own_sources(member: Member, options: Options) -> list[Source]:
    return sources_of(member.model, member.own(options))
