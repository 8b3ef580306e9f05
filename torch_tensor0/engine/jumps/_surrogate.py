"""The program whose pathwise derivatives are those of the mean of another, jumps and all.

It has the same values as that other program. A derivative of it has edges again, so any order follows.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from torch_tensor0.engine.autodiff._calculus import following_inputs
from torch_tensor0.engine.ir._compensation import compensated, uncompensated
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.engine.ir._marks import COMPARISONS, has_mark
from torch_tensor0.engine.ir._program import Port, Program, parse_recursion
from torch_tensor0.engine.jumps._candidates import Watched, Window
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._edges import Edge, gates_under, random_values, sections_of
from torch_tensor0.engine.jumps._hints import hints_of
from torch_tensor0.engine.jumps._normal_form import in_normal_form
from torch_tensor0.engine.jumps._offers import Offers
from torch_tensor0.engine.jumps._schedules import Hinted, merged_across_dates, on_this_date
from torch_tensor0.engine.jumps._spreads import GAPS, pilot_of, windows_from
from torch_tensor0.engine.jumps._stakes import Stakes
from torch_tensor0.engine.jumps._twins import MARGINS_IN_A_TIE, Twinned, free_sites
from torch_tensor0.engine.tracing._functions import with_slopes_of

# The input of a program that holds the number of paths in the whole mean. Only with it do edges count.
PATHS = Port("param", "mean.paths")
# The width of a window, in spreads, is this over the fourth root of that number. The bias then falls as
# its square root, and the standard error only as its power 3/8.
_WIDTH = 3.0
# How far a gap may be off, relative to its sides. In float64 too, a level may have passed through float32.
_ROUNDING = 1e-6


class Surrogate(NamedTuple):
    text: str
    pilot: str | None  # A summed program with the same inputs. Its output is a last input of ``text``.


def may_jump(text: str) -> bool:
    """Whether any derivative of the program ``text`` may have a term from an edge."""
    return any(f";{mark} " in text for mark in ("edge", "kink", "chance"))


@lru_cache(maxsize=512)
def surrogate_of(
    text: str, wrt: tuple[int, ...], outputs: tuple[int, ...], points: Sequence[int]
) -> Surrogate | None:
    """The surrogate for the derivatives of these ``outputs`` in the inputs ``wrt``. None if it is ``text``.

    The run stores these ``points``. A program without an end has no result to compare yet. After its own
    outputs it gives those of the one twin and of the other, and then two rows: the first point at which they
    are twins, and a 0 whose derivative multiplies the difference of their results.
    """
    plain = uncompensated(text)
    program = parse_recursion(plain or text)
    if PATHS not in program.inputs:
        return None
    moving = following_inputs(program, wrt)
    if not _has_moving_marks(program, moving):
        return None
    normal = parse_recursion(in_normal_form(program, points, moving.__contains__).text)
    edges = _edges_of(normal, wrt)
    if not edges and not any(value.op == "discrete" for value in operands_first(program.roots())):
        return None
    surrogate, pilot = _with_twins(normal, edges, outputs, Dates(normal, points))
    in_form = compensated if plain else str
    return Surrogate(in_form(surrogate.text), None if pilot is None else pilot.text)


def _has_moving_marks(program: Program, moving: set[Expr]) -> bool:
    values = [value for roots in sections_of(program).values() for value in gates_under(roots)]
    for loop in [value for value in values if value.op == "loop"]:
        _refuse_edges_in(loop, moving)
    marked = [value for value in values if has_mark(value, "edge") or has_mark(value, "chance")]
    return any(not moving.isdisjoint(value.operands) for value in marked)


def _refuse_edges_in(loop: Expr, moving: set[Expr]) -> None:
    for value in operands_first(loop.fields[0].updated):
        if value.op == "loop":
            _refuse_edges_in(value, moving)
        elif value.op != "eq" and has_mark(value, "edge") and not moving.isdisjoint(value.operands):
            name = {"lt": "<", "le": "<="}.get(value.op, value.op)
            raise NotImplementedError(
                f"Cannot differentiate this mean: a `{name}` inside a loop of the step, such as the solver "
                "of an implicit scheme, moves with the parameters, and the jump that it makes would be "
                "missed. Take it out of the loop, or choose an explicit scheme."
            )


def _edges_of(program: Program, wrt: tuple[int, ...]) -> list[Edge]:
    """The edges that move with ``wrt``. A gap that is the same on all paths has no density, and no term."""
    moving, random = following_inputs(program, wrt), random_values(program)
    return [
        Edge(value, section, gates)
        for section, roots in sections_of(program).items()
        for value, gates in gates_under(roots).items()
        if value.op in COMPARISONS
        and (has_mark(value, "chance") or (has_mark(value, "edge") and value in random))
        and not moving.isdisjoint(value.operands)
    ]


def _blank_window(program: Program) -> Window:
    """A window with the share and the rounding that all edges have, before a pilot fills it in.

    If ``program`` has twins already, as for a second derivative, they must not take a gap that the new ones
    have closed for their own boundary. So the new ones keep a wider margin.
    """
    paths = PATHS.read(program.inputs.index(PATHS))
    share = (_WIDTH / paths.sqrt().sqrt()).min(1)
    depth = sum(port.name == GAPS for port in program.inputs)
    zero = lift(0.0)
    return Window(
        spread=zero, sign=zero, atom=zero, share=share, rounding=_ROUNDING * MARGINS_IN_A_TIE ** (2 * depth)
    )


def _with_twins(
    program: Program, edges: list[Edge], outputs: tuple[int, ...], dates: Dates
) -> tuple[Program, Program | None]:
    hints = hints_of(program, dates) if len(edges) > 1 else {}
    hinted = [
        Hinted(edge, {flag: side for flag, side in hints.get(edge.flag, {}).items() if flag is not edge.flag})
        for edge in edges
    ]
    program, hinted = merged_across_dates(program, hinted, dates)
    measured = [edge for edge, _ in hinted if not edge.is_chance]
    results = [value for port in outputs for value in program.observed[port]]
    stakes = Stakes(program, [edge for edge, _ in hinted], results, dates)
    pilot = pilot_of(program, measured, dates, stakes.terms) if measured else None
    blank = _blank_window(program)
    found = iter(windows_from(len(program.inputs), measured, blank))
    watched = [
        on_this_date(Watched(edge, blank if edge.is_chance else next(found), own, stake), dates)
        for (edge, own), stake in zip(hinted, stakes.read(len(program.inputs), pilot), strict=True)
    ]
    sites = free_sites(program)
    side = node("where", node("uniform", fields=(next(sites),)) < 0.5, 1.0, -1.0)
    twinned = Twinned(program, Offers(program, watched, dates, side), watched, sites)
    holding, failing, is_chosen, time, term = twinned.results
    values = [store.value for store in program.stores()]

    def grouped(rows: Sequence[Expr]) -> list[tuple[Expr, ...]]:
        remaining = iter(rows)
        return [tuple(islice(remaining, len(own))) for own in program.observed]

    if program.has_end:
        jumps = [is_chosen.where(term.gain * (a - b), 0.0) for a, b in zip(holding, failing, strict=True)]
        steered = [
            x if a is b else node("steer", x, term.push, with_slopes_of(jump, jump))
            for x, a, b, jump in zip(values, holding, failing, jumps, strict=True)
        ]
        ports = program.outputs
        observed = [
            new if port in outputs else old
            for port, (new, old) in enumerate(zip(grouped(steered), program.observed, strict=True))
        ]
    else:
        ports = (*program.outputs * 3, Port("path", "jump", 2))
        slope = is_chosen.where(term.gain, 0.0)
        jump = (time, node("steer", 0.0, term.push, with_slopes_of(slope, slope)))
        twins = [[node("detach", x) for x in own] for own in (holding, failing)]
        observed = [*program.observed, *grouped(twins[0]), *grouped(twins[1]), jump]
    inputs = (*program.inputs, *(pilot.outputs if pilot else ()))
    return Program(inputs, ports, twinned.initial, twinned.updated, tuple(observed), twinned.noted), pilot
