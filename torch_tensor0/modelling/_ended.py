"""The program of a model with a payoff at its end."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from torch_tensor0.engine.ir._arrays import join
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._program import Port, Program
from torch_tensor0.engine.jumps._infinities import with_unknown_slopes
from torch_tensor0.engine.jumps._surrogate import PATHS, may_jump
from torch_tensor0.engine.payoffs._ending import Ending
from torch_tensor0.modelling._compiled import ProgramKey, programs_for


class _Path(NamedTuple):
    """What one path gives, or one of an antithetic pair."""

    values: list[Expr]
    log_weight: Expr | None


@lru_cache(maxsize=1024)
def ended_text(key: ProgramKey, ending: Ending, is_summed: bool) -> str:
    """The program of ``key`` with ``ending``. It takes the inputs of the one, and then those of the other.

    If it has edges or kinks, its last input is ``PATHS``.

    For each path it gives the entries of all results, followed by any log likelihood ratio. An antithetic
    twin's follow those. If it ``is_summed``, it gives their sums and the sums of their squares instead. A
    pair then counts as its mean, and a likelihood ratio comes first, and multiplies the results.
    """
    programs = programs_for(key)
    model, copies = programs.main, 2 if key.variant.sampler == "antithetic" else 1
    initial, noted, paths = dict(model.initial), dict[int, Expr](), []
    for copy in range(copies):
        outputs = [join(own[copy * len(own) // copies :][: len(own) // copies]) for own in model.observed]
        log_weight = outputs.pop() if programs.is_scored else None
        attached = ending.attached(outputs, max(initial, default=-1) + 1, len(model.inputs))
        initial |= attached.initial
        noted |= attached.noted
        paths.append(_Path(attached.values, log_weight))
    observed = _summed(paths) if is_summed else {"payoff": _by_path(paths)}
    kind = "param" if is_summed else "payoff"
    ports = tuple(Port(kind, name, sum(x.size for x in values)) for name, values in observed.items())
    program = Program(
        (*model.inputs, *ending.ports), ports, initial, model.updated, (*observed.values(),), noted
    )
    program = with_unknown_slopes(program)
    return replace(program, inputs=(*program.inputs, PATHS)).text if may_jump(program.text) else program.text


def _by_path(paths: list[_Path]) -> tuple[Expr, ...]:
    return tuple(x for path in paths for x in (*path.values, path.log_weight) if x is not None)


def _summed(paths: list[_Path]) -> dict[str, tuple[Expr, ...]]:
    def weighted(path: _Path) -> list[Expr]:
        if path.log_weight is None:
            return path.values
        ratio = path.log_weight.exp()
        return [ratio, *(value * ratio for value in path.values)]

    first, *twin = map(weighted, paths)
    units = [0.5 * a + 0.5 * b for a, b in zip(first, *twin, strict=True)] if twin else first
    return {"sums": tuple(units), "squares": tuple(unit * unit for unit in units)}
