"""A question that runs in the kernel, at the end of the model's own program, so that no path is stored."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._compensation import needs_compensation, text_to_run
from torch_tensor0.engine.ir._program import Port, parse
from torch_tensor0.engine.jumps._surrogate import PATHS, surrogate_of
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.operators._jumps import Arguments, paths_input, with_jumps
from torch_tensor0.engine.operators._operator import paths as paths_operator
from torch_tensor0.engine.payoffs._ending import Ending
from torch_tensor0.engine.payoffs._tracing import traced_payoff
from torch_tensor0.modelling._compiled import compiled_for
from torch_tensor0.modelling._ended import ended_text
from torch_tensor0.modelling._hooks import has_program
from torch_tensor0.ops._library import native
from torch_tensor0.ops._rules import call
from torch_tensor0.sampling._points import Located, Selection
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling._replay import MOST_COPIED_BYTES
from torch_tensor0.sampling._sampler import Sampler

# A second derivative has each port of a program about this many times.
_PORT_COPIES = 4


class Launch(NamedTuple):
    """One call of the operator. For a summed program, the paths of its draw are units: paths, or pairs."""

    text: str
    operands: list[Tensor]
    draw: Draw
    n: int
    at: list[int]

    @property
    def ports(self) -> tuple[Port, ...]:
        return parse(self.text).inputs

    def for_part(self, part: Draw, unit: int) -> "Launch":
        """The launch for other paths, if it has no streams. It takes ``unit`` paths as one."""
        return self._replace(draw=self.draw._replace(m=part.m // unit, first_path=part.first_path // unit))

    def with_copies(self) -> "Launch":
        """If it is differentiated, the launch with copies of its small tensors, which may then change."""
        if not (torch.is_grad_enabled() and any([operand.requires_grad for operand in self.operands])):
            return self
        operands = [x.clone() if x.nbytes <= MOST_COPIED_BYTES else x for x in self.operands]
        return self._replace(operands=operands, draw=self.draw._replace(key=self.draw.key.clone()))

    def in_its_form(self) -> "Launch":
        """The launch with compensated sums, if its grid needs them."""
        is_long = self.draw.may_compensate and needs_compensation(self.n, self.draw.dtype)
        return self._replace(text=text_to_run(self.text, is_long))

    def with_jumps(self, wrt: tuple[int, ...]) -> "Launch":
        """The launch whose sums have the derivatives of their means in the operands ``wrt``."""
        key, m, first_path, dtype, budget, *_ = self.draw
        rest = Arguments(m, first_path, self.n, self.at, dtype, budget)
        text, operands = with_jumps(self.text, key, self.operands, rest, wrt, (0,))
        return self._replace(text=text, operands=operands)

    def surrogate(self, wrt: tuple[int, ...]) -> str:
        """The program to differentiate for a mean, which has the terms of its jumps."""
        found = surrogate_of(self.text, wrt, (0,), tuple(self.at))
        return self.text if found is None else found.text

    def replicated(self, replicates: int) -> list[Tensor]:
        """The operands, with an axis of ``replicates`` in each that is not made for each path."""

        def expanded(tensor: Tensor, port: Port) -> Tensor:
            if tensor.dim() == port.rank:
                return tensor.expand(replicates, *tensor.shape)
            return tensor.unsqueeze(1).expand(-1, replicates, *tensor.shape[1:])

        pairs = zip(self.operands, self.ports, strict=True)
        return [tensor if port.is_per_path else expanded(tensor, port) for tensor, port in pairs]

    def sums(self, text: str, operands: list[Tensor], replicates: int) -> list[Tensor]:
        """The outputs of ``text``, this program or a derivative of it, on ``replicated`` operands."""
        key, m, first_path, dtype, budget, *_ = self.draw
        return call(
            paths_operator,
            operands,
            text,
            key,
            operands,
            m,
            first_path,
            self.n,
            self.at,
            dtype,
            budget,
            replicates,
        )


class Fused(NamedTuple):
    """A traced ``question``, with the inputs that hold what it captured in this call."""

    question: Question
    ending: Ending
    inputs: list[Tensor]
    paths: int  # Of the whole mean, which decide how narrow a window can be.
    marks_variances: bool  # It reads a variance that takes QE steps.

    @property
    def sizes(self) -> list[int]:
        """The entries of each array of the question, for one path."""
        return [math.prod(shape) for shape in self.ending.shapes]

    def dtypes(self, of_paths: torch.dtype) -> list[torch.dtype]:
        """The dtype of each array's mean. Whole numbers are averaged in that ``of_paths``."""
        return [dtype if dtype.is_floating_point else of_paths for dtype in self.ending.dtypes]

    def launch(self, sampler: Sampler, draw: Draw, is_summed: bool) -> Launch:
        key, walk, draw = sampler.prepared(draw, list(self.ending.points), self.marks_variances)
        model = compiled_for(key).main
        assert model is not None
        assert walk.columns is not None
        operands = [walk.inputs[name] for name in model.inputs] + self.inputs
        text = ended_text(key, self.ending, is_summed)
        if parse(text).inputs[-1:] == (PATHS,):
            operands.append(paths_input(self.paths, draw.key.device))
        return Launch(text, operands, draw, walk.n, walk.columns)

    def by_path(self, sampler: Sampler, draw: Draw) -> list[Any]:
        """The answers on the paths of ``draw`` and, if that is scored, each one's log likelihood ratio."""
        text, operands, launched, n, at = self.launch(sampler, draw, is_summed=False).with_copies()
        (rows,) = launched.run(text, operands, n, at)
        if sampler.definition.variant.sampler == "antithetic":
            rows = rows.unflatten(-1, (2, -1)).flatten(-3, -2).narrow(-2, draw.first_path % 2, draw.m)
        leading = (*sampler.batch, draw.m)
        parts = rows.split([*self.sizes, *[1] * draw.is_scored], -1)
        arrays = zip(parts, self.ending.shapes, self.dtypes(draw.dtype), strict=False)
        values = [part.to(dtype).reshape(leading + shape) for part, shape, dtype in arrays]
        return [
            self.question.unflattened(values),
            *[parts[-1].to(draw.dtype).reshape(leading) for _ in range(draw.is_scored)],
        ]


def fused_question(sampler: Sampler, question: Question, columns: Selection, paths: int = 1) -> Fused | str:
    """``question`` about the points ``columns`` as the kernel runs it, or else why PyTorch has to."""
    definition = sampler.definition
    if not has_program(definition.model):
        return f"{sampler.values.owner} is no recursion, so its paths are stored."
    if definition.untraced:
        return "The process is stepped in PyTorch."
    if definition.grid.has_horizon:
        return "Events up to a horizon are counted first, and then stored."
    if isinstance(columns, Located):
        return "The points of at_times are known only on the device. Use at."
    widths = [width for _, width in sampler.compiled.outputs]
    if definition.variant.sampler == "antithetic":
        widths = [width for _, width in definition.compiled(sampler="independent").outputs]
    points = range(definition.n) if columns is None else columns
    traced = traced_payoff(
        lambda outputs: question(sampler.result(outputs)), widths, points, sampler.batch, sampler.values.like
    )
    if isinstance(traced, str):
        return f"f stays in PyTorch. {traced}"
    if definition.variant.per_path and traced.ending.points[0] == 0:
        return "f reads point 0, which a process with PerPath values draws apart from the others."
    assert sampler.compiled.main is not None
    if _PORT_COPIES * (len(sampler.compiled.main.inputs) + len(traced.inputs)) > native.MAX_PORTS:
        return "The process and f have too many inputs for one kernel."
    return Fused(question, *traced, paths, not traced.ending.outputs.isdisjoint(sampler.compiled.variances))
