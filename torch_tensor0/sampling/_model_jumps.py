"""The jumps and kinks of a user's functions inside a kernel, which stored paths no longer show."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, operands_first
from torch_tensor0.engine.ir._marks import has_mark
from torch_tensor0.engine.ir._program import Program, behind
from torch_tensor0.modelling._compiled import ProgramKey, programs_for
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._hooks import has_program
from torch_tensor0.modelling._variant import Variant
from torch_tensor0.ops._calls import derivatives_of
from torch_tensor0.ops._dynamo import constant_under_compile
from torch_tensor0.ops._modes import may_take_derivatives

# The first order of derivative that each mark of a program matters to.
ORDERS = {"edge": 1, "kink": 2}
# What a user wrote for these opcodes.
_NAMES = {"discrete": "FirstPassage", "lt": "<` or `>", "le": "<=` or `>=", "eq": "=="}


class Hidden(NamedTuple):
    """A jump or a kink behind some of the stored paths."""

    order: int
    opcode: str
    place: str  # Where it is, as the end of a sentence.
    part: (
        int | None
    )  # The statistic that rests on it, counted from the end of the result. None for all parts.
    inputs: tuple[str, ...]  # The ports that move it.
    needs_infinity: bool = False  # It is there only if the first part of the paths has an infinite entry.

    def among(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        """The tensors among ``inputs`` that move this jump or kink."""
        return inputs_for(self.inputs, inputs)


def inputs_for(ports: tuple[str, ...], inputs: dict[str, Tensor]) -> list[Tensor]:
    """The ``inputs`` behind ``ports``. A port that is none of them is made from them, such as a stream."""
    names = ports if all([name in inputs for name in ports]) else list(inputs)
    return [inputs[name] for name in names]


def may_move(tensor: Tensor) -> bool:
    """Whether a derivative in ``tensor`` may be taken. Dynamo cannot tell which tensors have tangents."""
    if not torch.compiler.is_dynamo_compiling():
        return bool(derivatives_of([tensor]))
    with torch.no_grad():
        is_transformed = may_take_derivatives()
    return is_transformed or (tensor.requires_grad and torch.is_grad_enabled())


def hidden_in(definition: Definition) -> list[Hidden]:
    """For each order, one such place in the model's own steps, and one in each statistic."""
    if not has_program(definition.model):
        return []
    key = definition.key
    return [Hidden(*each) for each in _constant_for(key.model, key.widths, key.options, tuple(key.variant))]


@constant_under_compile
def _constant_for(model: type, widths: Any, options: Any, variant: tuple[Any, ...]) -> tuple[Any, ...]:
    return _hidden(ProgramKey(model, widths, options, Variant(*variant)._replace(sampler="independent")))


@lru_cache(maxsize=1024)
def _hidden(key: ProgramKey) -> tuple[Any, ...]:
    program, specs = programs_for(key).main, key.variant.statistics
    count = len(program.observed) - len(specs)
    groups: list[tuple[int | None, str, tuple[Expr, ...]]] = [
        (None, "the model's functions", sum(program.observed[:count], ()))
    ]
    for place, (spec, roots) in enumerate(zip(specs, program.observed[count:], strict=True)):
        groups.append((place - len(specs), f"the statistic {spec.name!r}", roots))
    found = []
    for part, where, roots in groups:
        values = behind(program, roots)
        for mark, order in ORDERS.items():
            marked = [(value, opcode) for value in values if (opcode := marked_opcode(value, mark))]
            if marked:
                ports = ports_among(program, behind(program, [value for value, _ in marked]))
                place_words = (
                    f" of {where}, with a payoff that stays in PyTorch (device_fallback(f) says why)"
                )
                found.append((order, marked[0][1], place_words, part, ports))
    return tuple(found)


def ports_among(program: Program, values: Iterable[Expr]) -> tuple[str, ...]:
    """The names of the inputs that these ``values`` read directly."""
    return tuple(sorted({program.inputs[x.fields[0]].name for x in values if x.op in ("param", "load")}))


def marked_opcode(value: Expr, mark: str) -> str | None:
    if value.op == "loop":
        body = operands_first(value.fields[0].updated)
        return next(filter(None, [marked_opcode(each, mark) for each in body]), None)
    return _NAMES.get(value.op, value.op) if has_mark(value, mark) else None
