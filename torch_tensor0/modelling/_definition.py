"""All that is fixed about a process once it is built."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch_tensor0.engine.noise._sobol import check_dimension
from torch_tensor0.engine.tracing._domain import Condition
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._compiled import Compiled, ProgramKey, compiled_for, untraced_formulas
from torch_tensor0.modelling._draft import Draft, Replacer
from torch_tensor0.modelling._hooks import Hooks, conditions_of, result_class_of, sources_of
from torch_tensor0.modelling._parameters import Shapes
from torch_tensor0.modelling._source import Grid, Options, Source
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import Variant
from torch_tensor0.modelling._variant_reading import check_name, read_variant, require_variations
from torch_tensor0.ops._arguments import as_int_within

_EVEN_GRID = Grid()


class Definition(NamedTuple):
    """A model with its options, its variant and its sources, but without the values of its parameters."""

    model: type[Hooks]
    n: int
    options: Options
    variant: Variant
    names: tuple[str, ...]  # Of the parameters.
    shapes: Shapes
    sources: list[Source]
    grid: Grid  # One of the sources, unless it is the default.
    conditions: tuple[Condition, ...]
    checks: tuple[Condition, ...]  # What is checked of the parameters as they are given.
    checked_whole: tuple[str, ...]  # The parameters with conditions that no kernel or source checks.
    key: ProgramKey
    untraced: tuple[Formula, ...]  # If there are any, PyTorch steps the program.
    settings: Mapping[str, Any]  # The arguments that are neither parameters nor attributes.
    attributes: tuple[str, ...]
    replacers: Mapping[str, Replacer]
    fixed_names: tuple[str, ...]
    inspections: tuple[Callable[[Any, Values], None], ...]
    is_direct: bool  # One launch on the parameters and tables makes a draw.

    def key_for(self, options: tuple[tuple[str, Any], ...] = (), **changes: Any) -> ProgramKey:
        """The key of the program with these ``options`` changed, and these fields of the variant."""
        key = self.key._replace(variant=self.variant._replace(**changes))
        return key._replace(options=tuple({**self.options, **dict(options)}.items())) if options else key

    def compiled(self, **changes: Any) -> Compiled:
        """The program, with these fields of the variant changed."""
        return compiled_for(self.key_for(**changes) if changes else self.key)

    def noise_shape(self) -> tuple[int, int]:
        """The draws of a step that supplied noise replaces, and the number of steps."""
        require_variations(self.model.__name__, self.variant._replace(takes_noise=True), self.grid.variations)
        return len(self.compiled(takes_noise=True).draws), self.n - 1

    def can_be_scored(self) -> bool:
        """Whether the model has counts or choices whose chances the kernel knows."""
        return bool(self.grid.variations) and self.compiled(is_scored=True).is_scored

    def fallback(self) -> str | None:
        """Why part of the process runs in PyTorch; None if no part does."""
        reasons = [formula.reason for formula in self.untraced] + [source.fallback for source in self.sources]
        return " ".join(dict.fromkeys([reason for reason in reasons if reason])) or None


def definition_from(draft: Draft) -> Definition:
    """Finish ``draft``. Afterwards its parameters and attributes are those that the process has to hold."""
    model, options = draft.model, draft.options
    declared = [name for name in draft.parameters if name not in draft.unread]
    variant = read_variant(draft)
    sources = sources_of(model, options)
    grids = [source for source in sources if isinstance(source, Grid)]
    grid = grids[0] if grids else _EVEN_GRID
    require_variations(draft.owner, variant, grid.variations)
    for source in sources:
        as_int_within(f"{draft.owner}: n", draft.n, 1, source.most_points)

    conditions = conditions_of(model, options, sources)
    checks = [*conditions, *draft.limits, *[limit for source in sources for limit in source.limits(draft.n)]]
    if variant.varying:  # Conditions between values that vary are checked at each call, on their tables.
        checks = [
            each
            for each in checks
            if not set(each.names) & set(variant.varying)
            or (len(each.names) == 1 and (each.names[0] in variant.per_step or not each.is_whole))
        ]
    asked = [each.names for each in conditions if each.is_whole and not each.is_tabulated]
    whole = [names for names in asked if set(names) <= set(draft.parameters) - set(variant.per_step)]
    widths = {name: _width(name, draft.shapes, variant) for name in (*declared, *variant.extras)}
    for source in sources:
        widths |= {name: width for name, width in source.widths.items() if name in widths}
    untraced = untraced_formulas(options)
    # A table has one axis of its own, so a curve with rows is made for each chunk, as a stream is.
    ports = [port for source in sources for port in source.ports]
    has_streams = any([port.kind == "stream" or (port.kind == "curve" and port.width > 0) for port in ports])
    held = (*draft.parameters, *draft.attributes)
    return Definition(
        model=model,
        n=draft.n,
        options=options,
        variant=variant,
        names=tuple(draft.parameters),
        shapes=draft.shapes,
        sources=sources,
        grid=grid,
        conditions=conditions,
        checks=(*checks, grid.order),
        checked_whole=tuple([name for name in draft.parameters if any([name in names for names in whole])]),
        key=ProgramKey(model, tuple(widths.items()), tuple(options.items()), variant),
        untraced=untraced,
        settings={name: value for name, value in draft.settings.items() if name not in held},
        attributes=tuple(draft.attributes),
        replacers=draft.replacers,
        fixed_names=(*draft.fixed_names, *variant.per_step),
        inspections=tuple(draft.inspections),
        is_direct=variant.is_default and not (untraced or has_streams or grid.ports or grid.counts_events),
    )


def has_open_width(definition: Definition, values: Values) -> bool:
    """Whether only a draw can tell how many points the results have."""
    return definition.grid.has_horizon and values.attributes["max_events"] is None


def check_program(definition: Definition) -> None:
    """Check what only the traced model can tell: the names that it uses itself, and how much it draws."""
    owner, variant, compiled = definition.model.__name__, definition.variant, definition.compiled()
    names = [name for name, _ in compiled.outputs]
    own = len(names) - len(variant.statistics)
    for name in names[own:]:
        check_name(owner, name, (*names[:own], *getattr(result_class_of(definition.model), "_fields", ())))
    if variant.sampler == "sobol":
        check_dimension(owner, len(compiled.draws), definition.n - 1)


def _width(name: str, shapes: Shapes, variant: Variant) -> int | None:
    """The components that the declaration sees of a parameter: its axis for steps or paths does not count."""
    shape = shapes.get(name, ())
    own = shape[1:] if name in variant.varying else shape
    return math.prod(own) if own else None
