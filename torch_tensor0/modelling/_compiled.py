"""The programs of a model, traced once for each set of options and each variant."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from torch_tensor0.engine.ir import _rewrites
from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.ir._program import Port, Program, parse
from torch_tensor0.engine.tracing._domain import positive
from torch_tensor0.engine.tracing._family import (
    Family,
    Outputs,
    counts_steps,
    log_weight_of,
    trace_program,
    use_uneven_grid,
)
from torch_tensor0.modelling._statistics import Spec, with_statistics
from torch_tensor0.ops._dynamo import constant_under_compile

# Each parameter's name, with the number of its components if it is an array.
Widths: TypeAlias = tuple[tuple[str, int | None], ...]
# A program's text, the names of its inputs, and the number of values that it stores at a point.
Summary: TypeAlias = tuple[str, tuple[str, ...], int]
# Inputs that tell the kernel whether the conditions hold on whole arrays, and on values that vary.
VALID, VALID_THROUGHOUT = "valid", "valid_throughout"
# On an uneven grid: each step's length, and the time that it reaches.
STEP, REACHED = "times", "times_reached"
RESERVED_INPUTS = (
    VALID,
    VALID_THROUGHOUT,
    STEP,
    REACHED,
    "unused",
    "noise",
    "root",
    "increments",
    "amplitudes",
)
# Unlike the other streams, it is independent of the kernel's draws, and its sign means something.
_JUMPS = "jumps"


class Variant(NamedTuple):
    """How a process differs from its plain model."""

    per_step: tuple[str, ...] = ()
    per_path: tuple[str, ...] = ()
    is_uneven: bool = False
    statistics: tuple[Spec, ...] = ()
    extras: tuple[str, ...] = ()  # The parameters of the statistics.
    sampler: str = "independent"
    takes_noise: bool = False
    is_scored: bool = (
        False  # Its last output is the logarithm of a likelihood ratio, if it has discrete draws.
    )


PLAIN = Variant()


class Programs(NamedTuple):
    main: Program
    first_point: Program | None
    tables: list[_rewrites.StepTable]
    draws: tuple[str, ...]  # The kinds of the plain draws of a step.
    is_scored: bool


def _declared(model: Any, widths: Widths, options: tuple[Any, ...], variant: Variant) -> tuple[Program, bool]:
    ports = {name: Port("param", name, width or 0) for name, width in widths if width != 0}
    empty: dict[str, Any] = {name: [] for name, width in widths if width == 0}
    varying = {*variant.per_step, *variant.per_path}
    domain = [c for c in model._conditions(*options) if set(c.names) <= {*ports, *empty} - varying]
    checked = [c for c in domain if not c.is_whole and set(c.names) <= set(ports)]
    ports |= {port.name: port for port in model._ports(*options)}
    flags = [VALID] * any(c.is_whole for c in domain) + [VALID_THROUGHOUT] * (
        bool(varying) or variant.is_uneven
    )
    ports |= {name: Port("param", name, 1) for name in flags}
    if variant.is_uneven:
        ports |= {STEP: Port("param", STEP), REACHED: Port("curve", REACHED)}
    traced: list[Any] = []

    def declare(family: Family, **inputs: Any) -> Outputs:
        if variant.is_uneven:
            use_uneven_grid(family, inputs.pop(STEP), inputs.pop(REACHED), inputs["t"])
        extras = {name: inputs.pop(name) for name in (*flags, *variant.extras)}
        results = model._declare(family, *options, **empty, **inputs)
        if counts_steps(family) and (variant.per_step or variant.is_uneven):
            raise ValueError(
                "its steps depend on the whole grid, so it needs even steps and constant parameters."
            )
        time = family.time(inputs["t"]) if "t" in inputs else node("index")
        parameters = {name: value for name, value in (inputs | extras).items() if ports[name].kind == "param"}
        traced.extend([time, parameters, log_weight_of(family)])
        return results

    program = trace_program(
        declare, list(ports.values()), [*checked, *positive(*flags)], is_scored=variant.is_scored
    )
    time, parameters, log_weight = traced
    if variant.statistics:
        program = with_statistics(program, variant.statistics, time, parameters)
    if isinstance(log_weight, Expr):
        program = replace(
            program,
            outputs=(*program.outputs, Port("path", "log_weight")),
            observed=(*program.observed, (log_weight,)),
        )
    return program, log_weight is not None


@lru_cache(maxsize=1024)
def traced(model: Any, widths: Widths, options: tuple[Any, ...], variant: Variant = PLAIN) -> Programs:
    variant = Variant(*variant)
    try:
        program, is_scored = _declared(model, widths, options, variant)
        streams = [port.name for port in program.inputs if port.kind == "stream" and port.name != _JUMPS]
        draws, first_point, tables = (
            tuple(draw.op for draw in _rewrites.replaceable_draws(program)),
            None,
            list[Any](),
        )
        if variant.is_uneven and any(port.kind == "stream" for port in program.inputs):
            raise ValueError("its noise is made for even steps. Leave out times.")
        if variant.takes_noise or variant.sampler == "sobol":
            if streams or not draws:
                raise ValueError(
                    "its noise is not made of independent draws in each step, so none can stand in for them."
                )
            program = _rewrites.with_supplied_noise(program)
        if variant.per_path:
            program, first_point = _rewrites.with_values_per_path(program, variant.per_path)
        if variant.sampler == "antithetic":
            program = _rewrites.with_mirror_images(program, streams)
        if per_step := (*variant.per_step, *[STEP] * variant.is_uneven):
            program, tables = _rewrites.with_values_per_step(program, per_step)
            if first_point:
                unread = tuple(
                    _rewrites.UNUSED if port.name in per_step else port for port in first_point.inputs
                )
                first_point = replace(first_point, inputs=unread)
    except ValueError as error:
        raise ValueError(f"{model.__name__}: {error}") from None
    return Programs(program, first_point, tables, draws, is_scored)


def summary_of(program: Program) -> Summary:
    parse(program.text)
    return program.text, tuple(port.name for port in program.inputs), len(program.stores())


@lru_cache(maxsize=1024)
def _summary(model: Any, widths: Widths, options: tuple[Any, ...], variant: Any, is_first: bool) -> Summary:
    programs = traced(model, widths, options, variant)
    return summary_of(programs.first_point if is_first and programs.first_point else programs.main)


@constant_under_compile
def program_of(
    model: Any, widths: Widths, options: tuple[Any, ...], variant: Any = PLAIN, is_first: bool = False
) -> Summary:
    return _summary(model, widths, options, variant, is_first)


@lru_cache(maxsize=1024)
def _outline(model: Any, widths: Widths, options: tuple[Any, ...], variant: Any) -> Any:
    programs = traced(model, widths, options, variant)
    tables = tuple(
        (table.name, *summary_of(table.program)[:2], tuple(sorted(table.sources)))
        for table in programs.tables
    )
    return (
        tuple((port.name, port.width) for port in programs.main.outputs),
        tables,
        programs.draws,
        programs.is_scored,
    )


@constant_under_compile
def outline_of(model: Any, widths: Widths, options: tuple[Any, ...], variant: Any) -> Any:
    """In plain values: the outputs with widths, the tables, the plain draws, and whether it is scored."""
    return _outline(model, widths, options, variant)
