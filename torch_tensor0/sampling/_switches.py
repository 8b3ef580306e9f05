"""The switch between the two laws of a QE step, which is a jump to a payoff that reads the variance.

The laws agree in two moments, so what the variance drives hardly feels the switch. A payoff that reads only
that, such as a price, runs without its term. See docs/gradients.md.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tensor0.engine.ir._marks import has_mark
from torch_tensor0.engine.ir._program import behind
from torch_tensor0.engine.ir._resumption import STATE
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.tracing._record import tensors_among
from torch_tensor0.modelling._compiled import ProgramKey, programs_for
from torch_tensor0.modelling._variant import Variant
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._pytrees import tree_leaves
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._model_jumps import Hidden, may_move, ports_that_move
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling.windows._generators import drawing_from_states, random_states

_TRIAL_PATHS = 2


def moving_switches(sampler: Sampler) -> list[Hidden]:
    """The switch behind each stored part that shows a variance, if a differentiated input moves it."""
    outputs, switched = sampler.compiled.outputs, sampler.compiled.switched
    if not switched:
        return []
    key = sampler.definition.key
    variant = Variant(statistics=key.variant.statistics, extras=key.variant.extras, marks_switches=True)
    ports = _constant_for(key.model, key.widths, key.options, tuple(variant))
    ports = (*ports, STATE) if key.variant.resumes else ports
    found = [Hidden(1, "qe", _place(outputs[part][0]), part - len(outputs), ports) for part in switched]
    return found if any([may_move(tensor) for tensor in found[0].among(sampler.inputs)]) else []


def _place(name: str) -> str:
    return (
        f", a scheme that switches between two laws, with a payoff that reads {name} and stays in PyTorch. "
        'Choose scheme="euler", or let the payoff run in the kernel, outside torch.compile '
        "(device_fallback(f) says what else keeps it out)"
    )


@constant_under_compile
def _constant_for(model: type, widths: Any, options: Any, variant: tuple[Any, ...]) -> tuple[str, ...]:
    return _ports(ProgramKey(model, widths, options, Variant(*variant)))


@lru_cache(maxsize=1024)
def _ports(key: ProgramKey) -> tuple[str, ...]:
    """The inputs that move an edge of the variance, which has none but its switch."""
    programs = programs_for(key)
    program, count = programs.main, len(programs.main.observed) - len(key.variant.statistics)
    variances = [value for part in programs.switched if part < count for value in program.observed[part]]
    edges = [value for value in behind(program, variances) if has_mark(value, "edge")]
    return ports_that_move(program, [side for edge in edges for side in edge.operands])


class _Reading(TorchFunctionMode):
    """Notes whether any of the tensors ``watched`` is used."""

    def __init__(self, watched: Sequence[Tensor]) -> None:
        super().__init__()
        self.watched, self.is_read = {id(tensor) for tensor in watched}, False

    def note(self, values: Sequence[Any]) -> None:
        self.is_read |= any(id(tensor) in self.watched for tensor in tensors_among(values))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note([*args, *(kwargs or {}).values()])
        return function(*args, **(kwargs or {}))


def reads_any(switches: list[Hidden], sampler: Sampler, chunks: Chunks, whole: Draw) -> bool:
    """Whether the function of ``chunks`` reads a part behind ``switches``, by a trial on two paths.

    A graph has no room for a trial. A result that rests on such a part all the same refuses its derivative.
    """
    if len(switches) == len(sampler.compiled.outputs):
        return True
    if torch.compiler.is_compiling():
        return False
    assert chunks.f is not None
    with torch.no_grad(), drawing_from_states(random_states(whole.key.device)):
        (paths,) = chunks.draw(min(whole.m, _TRIAL_PATHS), whole.first_path)
        parts = tree_leaves(paths)
        reading = _Reading([parts[each.part] for each in switches if each.part is not None])
        try:
            with reading:
                reading.note(tree_leaves(chunks.f(paths)))
        except Exception:  # It needs more paths, or else it fails again on the first chunk.
            return True
    return reading.is_read
