"""The program of a model, traced once for each set of options and each variant."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from torch_tensor0.engine.autodiff._calculus import ports_that_move
from torch_tensor0.engine.ir import _resumption, _rewrites
from torch_tensor0.engine.ir._approximations import approximated_values, watching_approximations
from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.ir._program import Port, Program, behind, parse
from torch_tensor0.engine.tracing._domain import positive
from torch_tensor0.engine.tracing._family import (
    Family,
    Outputs,
    counts_steps,
    log_weight_of,
    trace_program,
    use_uneven_grid,
    variance_states,
)
from torch_tensor0.engine.tracing._formula import Formula
from torch_tensor0.modelling._coupling import coupled
from torch_tensor0.modelling._hooks import conditions_of, declared, has_program, rates_of, sources_of
from torch_tensor0.modelling._source import Options
from torch_tensor0.modelling._statistics import with_statistics
from torch_tensor0.modelling._variant import (
    CONTEXT,
    JUMPS,
    ORIGIN,
    REACHED,
    STEP,
    VALID,
    VALID_THROUGHOUT,
    Variant,
)
from torch_tensor0.ops._dynamo import constant_under_compile

# Each parameter's name, with the number of its components if it is an array.
Widths: TypeAlias = tuple[tuple[str, int | None], ...]


class ProgramKey(NamedTuple):
    """All that decides a program. The values of the parameters and the length of the grid do not."""

    model: type
    widths: Widths
    options: tuple[tuple[str, Any], ...]
    variant: Variant


class Launch(NamedTuple):
    """A program as the operator takes it."""

    text: str
    inputs: tuple[str, ...]


class StepTable(NamedTuple):
    """An input with a value for each step, which a small program of its own computes."""

    name: str
    launch: Launch
    differentiable: tuple[str, ...]  # The inputs of that program that the table depends on.
    arrays: tuple[tuple[str, int], ...]  # Its inputs with a row of entries for each step, and their widths.


class Compiled(NamedTuple):
    """What a sampler needs to know of a model's program, in constants for ``torch.compile``."""

    outputs: tuple[tuple[str, int], ...]  # Each one's name, and its rows or 0.
    rows: int  # The values that a path stores at a point.
    main: Launch | None = None  # None if the model has no program, or one that PyTorch has to step.
    first_point: Launch | None = None  # Under PerPath, the program for point 0.
    step_tables: tuple[StepTable, ...] = ()
    draws: tuple[str, ...] = ()  # The kinds of the draws of a step that supplied noise can replace.
    is_scored: bool = False  # The last output is a log likelihood ratio.
    variances: tuple[int, ...] = ()  # The outputs that show a state which takes QE steps.
    approximated: tuple[str, ...] = ()  # The declared inputs whose derivatives may be stand-ins.
    # If it resumes: the paths that it steps as one, the rows of their states, and its other inputs by step.
    copies: int = 1
    state_rows: int = 0
    by_step: tuple[str, ...] = ()


class Programs(NamedTuple):
    """The programs behind a ``Compiled``, as expressions."""

    main: Program
    first_point: Program | None
    step_tables: list[_rewrites.StepTable]
    draws: tuple[str, ...]
    is_scored: bool
    variances: tuple[int, ...]
    approximated: tuple[str, ...]


def untraced_formulas(options: Options) -> tuple[Formula, ...]:
    """The options that stand for functions which the process holds, and a program can only call."""
    return tuple([each for each in options.values() if isinstance(each, Formula) and not each.instructions])


def compiled_for(key: ProgramKey) -> Compiled:
    # Dynamo reads a bare tuple by its value, but a named one by its identity, if at all.
    return _constant_for(key.model, key.widths, key.options, tuple(key.variant))


@constant_under_compile
def _constant_for(model: type, widths: Widths, options: Any, variant: tuple[Any, ...]) -> Compiled:
    return _compiled(ProgramKey(model, widths, options, Variant(*variant)))


@lru_cache(maxsize=1024)
def _compiled(key: ProgramKey) -> Compiled:
    options = dict(key.options)
    if not has_program(key.model):
        ports = [port for source in sources_of(key.model, options) for port in source.ports]
        return Compiled(tuple((port.name, port.width) for port in ports), sum(port.rows for port in ports))
    programs = programs_for(key)
    is_stepped = bool(untraced_formulas(options))
    *inputs, state = programs.main.inputs if key.variant.resumes else [Port("stream", _resumption.STATE)]
    return Compiled(
        outputs=tuple((port.name, port.width) for port in programs.main.outputs),
        rows=sum(port.rows for port in programs.main.outputs),
        main=None if is_stepped else _launch(programs.main),
        first_point=None if is_stepped or programs.first_point is None else _launch(programs.first_point),
        step_tables=tuple(_step_table(table) for table in programs.step_tables),
        draws=programs.draws,
        is_scored=programs.is_scored,
        variances=programs.variances,
        approximated=programs.approximated,
        copies=_copies(key.variant),
        state_rows=state.width,
        by_step=tuple(port.name for port in inputs if port.kind != "param"),
    )


def _copies(variant: Variant) -> int:
    return 2 if variant.sampler == "antithetic" else 1


def _step_table(table: _rewrites.StepTable) -> StepTable:
    arrays = [(port.name, port.width) for port in table.program.inputs if port.kind == "curve" and port.width]
    return StepTable(table.name, _launch(table.program), tuple(sorted(table.sources)), tuple(arrays))


def _launch(program: Program) -> Launch:
    parse(program.text)
    return Launch(program.text, tuple(port.name for port in program.inputs))


@lru_cache(maxsize=1024)
def programs_for(key: ProgramKey) -> Programs:
    try:
        return _rewritten(*_declared(key), key.variant._replace(per_step=_inputs_per_step(key)))
    except ValueError as error:
        raise ValueError(f"{key.model.__name__}: {error}") from None


def _inputs_per_step(key: ProgramKey) -> tuple[str, ...]:
    """The parameters that change with time, and the tables that follow them."""
    sources = [each for each in sources_of(key.model, dict(key.options)) if each.follows(key.variant)]
    return *key.variant.per_step, *[port.name for source in sources for port in source.ports]


def _declared(key: ProgramKey) -> tuple[Program, bool, tuple[int, ...]]:
    """The declared program with its statistics, and its ``is_scored`` and ``variances``. See ``Compiled``."""
    options, variant = dict(key.options), key.variant
    sources = sources_of(key.model, options)
    ports = {name: Port("param", name, width or 0) for name, width in key.widths if width != 0}
    empty: dict[str, Any] = {name: [] for name, width in key.widths if width == 0}
    steady = {*ports, *empty} - set(variant.varying)
    domain = [each for each in conditions_of(key.model, options, sources) if set(each.names) <= steady]
    checked = [each for each in domain if not each.is_whole and set(each.names) <= set(ports)]
    ports |= {port.name: port for source in sources for port in source.ports}
    flags = [VALID] if any(each.is_whole for each in domain) else []
    if variant.varying or variant.is_uneven:
        flags.append(VALID_THROUGHOUT)
    ports |= {name: Port("param", name, 1) for name in flags}
    if variant.is_uneven:
        ports |= {
            ORIGIN: Port("param", ORIGIN, 1),
            STEP: Port("param", STEP),
            REACHED: Port("curve", REACHED),
        }
    capturing = {name: each for name, each in options.items() if isinstance(each, Formula) and each.ports}
    captured = {port.name: port for formula in capturing.values() for port in formula.ports}
    ports |= captured
    options |= {name: formula.reading_inputs(list(ports)) for name, formula in capturing.items()}
    # A rate only scales the price, so even a model with memory can take one for each step.
    rates = rates_of(key.model)
    found: list[Any] = []

    def declare(family: Family, **inputs: Any) -> Outputs:
        if variant.is_uneven:
            use_uneven_grid(family, inputs.pop(ORIGIN)[0], inputs.pop(STEP), inputs.pop(REACHED), inputs["t"])
        inputs = {name: value for name, value in inputs.items() if name not in captured}
        extras = {name: inputs.pop(name) for name in (*flags, *variant.extras)}
        results = declared(key.model, family, options, empty | inputs)
        if counts_steps(family) and (set(variant.per_step) - rates or variant.is_uneven):
            raise ValueError(
                "its steps depend on the whole grid, so it needs even steps and constant parameters."
            )
        time = family.time(inputs["t"]) if "t" in inputs else node("index")
        parameters = {name: value for name, value in (inputs | extras).items() if ports[name].kind == "param"}
        found.extend([time, parameters, log_weight_of(family), variance_states(family)])
        return results

    program = trace_program(
        declare,
        list(ports.values()),
        [*checked, *positive(*flags)],
        is_scored=variant.is_scored,
        marks_variances=variant.marks_variances,
    )
    time, parameters, log_weight, states = found
    variances = _outputs_showing(states, program, variant, time, parameters) if states else ()
    if variant.statistics:
        program = with_statistics(program, variant.statistics, time, parameters)
    if isinstance(log_weight, Expr):
        outputs = (*program.outputs, Port("path", "log_weight"))
        program = replace(program, outputs=outputs, observed=(*program.observed, (log_weight,)))
    return program, log_weight is not None, variances


def _outputs_showing(
    states: set[int], program: Program, variant: Variant, time: Expr, parameters: dict[str, Any]
) -> tuple[int, ...]:
    """The outputs and statistics that read these ``states``, and not merely a state that they drive."""
    at_rest = with_statistics(replace(program, updated={}), variant.statistics, time, parameters)

    def shows(values: tuple[Expr, ...]) -> bool:
        return any(x.op == "get" and x.fields[0] in states for x in behind(at_rest, values))

    return tuple(place for place, values in enumerate(at_rest.observed) if shows(values))


def _rewritten(program: Program, is_scored: bool, variances: tuple[int, ...], variant: Variant) -> Programs:
    approximated = ports_that_move(program, approximated_values(program))
    streams = [port.name for port in program.inputs if port.kind == "stream"]
    streams = [name for name in streams if not name.startswith(CONTEXT)]
    shocks = [name for name in streams if name != JUMPS]
    draws = tuple(draw.op for draw in _rewrites.replaceable_draws(program))
    first_point: Program | None = None
    step_tables: list[_rewrites.StepTable] = []
    if variant.is_uneven and streams:
        raise ValueError("its noise is made for even steps. Leave out times.")
    if variant.coupling:
        program = coupled(program, variant.coupling)
    if variant.takes_noise or variant.sampler == "sobol":
        if shocks or not draws:
            raise ValueError(
                "its noise is not made of independent draws in each step, so none can stand in for them."
            )
        program = _rewrites.with_supplied_noise(program)
    if variant.per_path:
        program, first_point = _rewrites.with_values_per_path(program, variant.per_path)
    if variant.sampler == "antithetic":
        program = _rewrites.with_mirror_images(program, shocks)
    if per_step := (*variant.per_step, STEP) if variant.is_uneven else variant.per_step:
        program, step_tables = _rewrites.with_values_per_step(program, per_step)
        if first_point:
            unread = tuple(_rewrites.UNUSED if port.name in per_step else port for port in first_point.inputs)
            first_point = replace(first_point, inputs=unread)
    if variant.resumes or variant.gives_state:
        program = _with_states(program, is_scored, variant)
    if variant.watches_approximations:
        program = watching_approximations(program, _copies(variant))
    return Programs(program, first_point, step_tables, draws, is_scored, variances, approximated)


def _with_states(program: Program, is_scored: bool, variant: Variant) -> Program:
    """``program`` as it goes on from its states, or gives them, or both."""
    program = _resumption.in_final_form(program, variant.is_compensated)
    states = _resumption.carried_states(program, _copies(variant), is_scored)
    if not states:
        raise ValueError(
            "its results rest on no state, so there is nothing to resume. Choose points with at."
        )
    if variant.resumes:
        program = _resumption.resumed(program, states)
    return _resumption.giving(program, states) if variant.gives_state else program
