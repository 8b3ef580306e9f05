"""The one route from the values of a process to the operator that draws its paths."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine._stepper import step_in_torch
from torch_tensor0.engine.ir._compensation import needs_compensation, text_to_run
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.ir._resumption import STATE
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._ranks import nudged_by_rank
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.operators._operator import paths as paths_operator
from torch_tensor0.engine.tracing._in_paths import call_in_torch
from torch_tensor0.modelling._compiled import ProgramKey, compiled_for, programs_for
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._hooks import has_program, result_of
from torch_tensor0.modelling._inputs import inputs_of
from torch_tensor0.modelling._parameters import refuse_missing
from torch_tensor0.modelling._refinement import in_half_steps
from torch_tensor0.modelling._results import result_class
from torch_tensor0.modelling._retracing import with_present_formulas
from torch_tensor0.modelling._source import Walk, selected
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import COARSE
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._rules import call_bare
from torch_tensor0.sampling._chunks import room_in, within_budget
from torch_tensor0.sampling._points import Located, Selection
from torch_tensor0.sampling._start import Start, from_start
from torch_tensor0.sampling._variant_inputs import variant_inputs
from torch_tensor0.sampling.windows._stepped import call_in_step

# What making Sobol normals holds at once, in float32 copies of them.
_SOBOL_COPIES = 10


class Sampler:
    """A model's program with its inputs and sources. ``run`` draws paths, by these stages:

    1. ``_with_sampler`` pairs antithetic paths, or makes room for Sobol points.
    2. The model's ``Grid`` decides which walks of the program make up the draw.
    3. ``_take`` cuts a walk into chunks that fit the budget, and has the sources make each one's streams.
    4. ``_varied`` adds the inputs of the variant, and ``_launch`` calls the operator or steps in PyTorch.

    A sampler for which these have nothing to prepare ``is_direct``, and goes straight to the operator.
    """

    def __init__(
        self, definition: Definition, values: Values, start: Start | None = None, inputs: Tables | None = None
    ) -> None:
        self.batch = values.batch_shape
        if inputs is None:
            definition, captured = with_present_formulas(definition, values)
            inputs = inputs_of(definition, values, self.batch) | captured | (start.inputs if start else {})
        self.definition = definition
        self.values = values
        self.start = start
        self.inputs = inputs
        self.compiled = definition.compiled()
        self.is_direct = definition.is_direct and not values.is_wide and len(self.batch) < 2
        if self.is_direct:
            assert self.compiled.main
            self.text = self.compiled.main.text
            self.operands = [self.inputs[name] for name in self.compiled.main.inputs]

    def with_inputs(self, inputs: Tables) -> "Sampler":
        """The sampler of the same program on other ``inputs``."""
        return Sampler(self.definition, self.values, self.start, inputs)

    def detached(self) -> "Sampler":
        """The sampler on inputs without derivatives, which ``torch.no_grad`` leaves them in forward mode."""
        return self.with_inputs({name: value.detach() for name, value in self.inputs.items()})

    def for_nudge(self, nudge: int) -> "Sampler":
        """The sampler for a draw with this ``nudge``. It has no derivatives.

        ``PerPath`` values and a start have no draws to nudge, so they move among those of the other paths.
        """
        inputs = {name: value.detach() for name, value in self.inputs.items()}
        for name in self.definition.variant.per_path:
            count = self.definition.shapes[name][0]
            inputs[name] = nudged_by_rank(inputs[name].unflatten(-1, (count, -1)), nudge).flatten(-2)
        if self.start:
            inputs[STATE] = nudged_by_rank(inputs[STATE], nudge)
        return self.with_inputs(inputs)

    def watching_approximations(self) -> "Sampler":
        """The sampler whose one output tells whether a path's derivative has been a stand-in so far."""
        key = self.definition.key_for(watches_approximations=True)
        definition = self.definition._replace(variant=key.variant, key=key, is_direct=False)
        return Sampler(definition, self.values, self.start, self.inputs)

    def draw(self, key: Tensor, m: int, first_path: int = 0) -> Draw:
        """``m`` paths of ``key``, in the dtype and the budget of the process."""
        draw = Draw(key, m, first_path, self.values.like.dtype, self.values.budget)
        return draw._replace(may_compensate=False) if self.definition.variant.is_compensated else draw

    def run(self, draw: Draw, columns: Selection) -> list[Tensor]:
        """The outputs of the program at the points ``columns``, each with the batch shape in front."""
        if isinstance(columns, Located):
            return [columns.picked(output) for output in self.run(draw, None)]
        if self.is_direct and draw.noise is None and not draw.is_scored:
            return _run_text(self.text, self.operands, draw, self.definition.n, columns)
        outputs = self._with_sampler(self._walk(columns), draw)
        return [output.unflatten(0, self.batch) for output in outputs] if len(self.batch) > 1 else outputs

    def run_bare(self, key: Tensor, m: int, first_path: int, columns: list[int] | None) -> list[Tensor]:
        """``run`` at a fraction of its fixed cost, for a direct sampler whose operands are real tensors.

        Nothing may be compiling or differentiating, so the operator can be called below autograd.
        """
        stored = None if columns is None else _rising(columns)
        text, n, dtype, budget = self._bare_arguments
        outputs = call_bare(paths_operator, text, key, self.operands, m, first_path, n, stored, dtype, budget)
        return outputs if stored is columns else rearranged(outputs, stored, columns)

    @cached_property
    def _bare_arguments(self) -> tuple[str, int, torch.dtype, int]:
        n, dtype = self.definition.n, self.values.dtype
        return text_to_run(self.text, needs_compensation(n, dtype)), n, dtype, self.values.budget

    def result(self, outputs: list[Tensor]) -> Any:
        """What a user gets for ``outputs``: the model's result, followed by any statistics."""
        definition = self.definition
        count = len(outputs) - len(definition.variant.statistics)
        own = result_of(definition.model, outputs[:count], definition.options, self.compiled.outputs)
        if count == len(outputs) and own is not None:
            return own
        names = [name for name, _ in self.compiled.outputs]
        if own is None:
            return result_class(tuple(names))(*outputs)
        if isinstance(own, Tensor):
            return result_class((names[0] if count == 1 else "x", *names[count:]))(own, *outputs[count:])
        return result_class((*own._fields, *names[count:]))(*own, *outputs[count:])

    def path_values(self, columns: list[int] | None) -> int:
        """About how many values one path stores at these points."""
        return self.compiled.rows * self.definition.grid.stored_points(self._walk(columns), self._take)

    def has_streams(self, draw: Draw) -> bool:
        """Whether a launch for ``draw`` has inputs that are made for each of its paths."""
        variant = self.definition.variant
        if draw.noise is not None or variant.per_path or variant.resumes or variant.sampler == "sobol":
            return True
        return any([port.kind == "stream" for source in self.definition.sources for port in source.ports])

    def streams_of(self, draw: Draw) -> Tables:
        """The inputs that the model's sources make for the paths of ``draw``."""
        return self._streams(*self.definition.grid.single_walk(self._walk(None), draw))

    def scratch(self) -> int:
        """About how many values one path holds at once in the streams that are made for it."""
        walk = self._walk(None)
        return self._sobol_scratch(walk) + self._stream_scratch(walk)

    def paths_at_once(self, budget: int) -> int:
        """How many paths are sure to be stepped in PyTorch together, within ``budget``."""
        walk = self._walk(None)
        values = self.scratch() + self._stepping_scratch(walk.n) + 3 * self.compiled.rows * walk.n
        # Making Sobol points takes the budget first, and leaves a quarter.
        own = budget // 4 if self.definition.variant.sampler == "sobol" else budget
        return max(room_in(own, self.batch, self.values.dtype) // values, 1)

    def prepared(
        self, draw: Draw, points: list[int], marks_variances: bool = False
    ) -> tuple[ProgramKey, Walk, Draw]:
        """The program, the inputs and the draw of one launch that reaches ``points``, whatever the budget.

        An antithetic pair is one path of that draw. With ``PerPath`` values, it is right from point 1 on.
        """
        if self.definition.variant.sampler == "antithetic":
            draw = _in_pairs(draw)
        walk, draw = self.definition.grid.single_walk(self._walk(points), draw)
        if self.values.is_wide:
            walk, draw = _widened(walk), draw._replace(dtype=torch.float64)
        walk = walk._replace(inputs=walk.inputs | self._streams(walk, draw))
        key, walk = self._completed(walk, draw, marks_variances)
        return key, _held_steady(walk) if key.variant.per_path else walk, draw

    def _sobol_scratch(self, walk: Walk) -> int:
        return (
            _SOBOL_COPIES * len(self.compiled.draws) * walk.n * (self.definition.variant.sampler == "sobol")
        )

    def _stream_scratch(self, walk: Walk) -> int:
        scratch = sum([source.scratch(walk) for source in self.definition.sources])
        if self.start is None:
            return scratch
        # The gradient of a stream has a value for every step.
        steps = walk.n - self.start.first_step if self.start.state.values.requires_grad else 0
        return scratch + self.compiled.state_rows * (2 + steps)

    def _streams(self, walk: Walk, draw: Draw) -> Tables:
        streams: Tables = {}
        for source in self.definition.sources:
            streams.update(source.streams(walk, draw))
        return streams

    def _walk(self, columns: list[int] | None) -> Walk:
        return Walk(self.values, self.inputs, self.definition.n, columns)

    def _with_sampler(self, walk: Walk, draw: Draw) -> list[Tensor]:
        def outputs_of(part: Draw) -> list[Tensor]:
            return self.definition.grid.outputs(walk, part, self._take)

        kind = self.definition.variant.sampler
        if kind == "independent":
            return outputs_of(draw)
        if kind == "sobol":
            scratch = self._sobol_scratch(walk)
            return within_budget(outputs_of, draw, self.batch, scratch, self.path_values(walk.columns))
        return self.unpaired(outputs_of(_in_pairs(draw)), draw)

    def unpaired(self, pairs: list[Tensor], draw: Draw) -> list[Tensor]:
        """The outputs for the paths of ``draw``, from those for its antithetic ``pairs``."""
        singles = self.definition.compiled(sampler="independent", is_scored=draw.is_scored)
        outputs, skipped = [], draw.first_path % 2
        for output, (_, width) in zip(pairs, singles.outputs, strict=True):
            paths = output.unflatten(-2, (2, width or 1)).flatten(-4, -3).narrow(-3, skipped, draw.m)
            outputs.append((paths if width else paths.squeeze(-2)).contiguous())
        return outputs

    def _take(self, walk: Walk, draw: Draw) -> list[Tensor]:
        is_wide = self.values.is_wide
        stored = self.compiled.rows * walk.stored_points
        scratch = self._stream_scratch(walk)
        if self.definition.untraced:
            scratch += self._stepping_scratch(walk.n)
        if is_wide:
            scratch += 2 * stored
            walk = _widened(walk)

        def chunk(part: Draw) -> list[Tensor]:
            part = part._replace(dtype=torch.float64) if is_wide else part
            streams = self._streams(walk, part)
            if not has_program(self.definition.model):
                return list(streams.values())
            outputs = self._varied(walk._replace(inputs={**walk.inputs, **streams}), part)
            return [output.to(draw.dtype) for output in outputs] if is_wide else outputs

        return within_budget(chunk, draw, self.batch, scratch, stored) if scratch else chunk(draw)

    def _completed(self, walk: Walk, draw: Draw, marks_variances: bool = False) -> tuple[ProgramKey, Walk]:
        """The program that ``draw`` runs, and ``walk`` with the inputs of its variant."""
        key = self.definition.key
        has_other_options = any([self.definition.options[name] != value for name, value in walk.options])
        if has_other_options or draw.noise is not None or draw.is_scored or marks_variances:
            key = self.definition.key_for(
                walk.options,
                takes_noise=draw.noise is not None,
                is_scored=draw.is_scored,
                marks_variances=marks_variances,
            )
        if key.variant.coupling == COARSE:
            walk = in_half_steps(self.definition, walk)
        if not key.variant.is_default:
            descendants = self.start.state.descendants if self.start else 1
            walk = walk._replace(inputs=variant_inputs(walk, draw, compiled_for(key), descendants))
        if self.start:
            walk = from_start(walk, draw, self.start, compiled_for(key))
        return key, walk

    def _varied(self, walk: Walk, draw: Draw) -> list[Tensor]:
        key, walk = self._completed(walk, draw)
        if not key.variant.per_path:
            return self._launch(key, walk, draw)
        # The values for each path are streams, which the start cannot read. So point 0 has its own program.
        wanted = list(range(walk.n)) if walk.columns is None else walk.columns
        later = [point for point in wanted if point]
        if len(later) == len(wanted) and later:
            return self._launch(key, _held_steady(walk), draw)
        outputs = self._launch(key, walk._replace(n=2, columns=[1]), draw, is_first_point=True)
        if later:
            rest = self._launch(key, _held_steady(walk)._replace(columns=later), draw)
            outputs = [torch.cat(pieces, -1) for pieces in zip(outputs, rest, strict=True)]
        if wanted == [0, *later]:
            return outputs
        places = iter(range(1, len(later) + 1))
        return selected(outputs, [next(places) if point else 0 for point in wanted])

    def _launch(self, key: ProgramKey, walk: Walk, draw: Draw, is_first_point: bool = False) -> list[Tensor]:
        compiled = self.compiled if key is self.definition.key else compiled_for(key)
        launch = compiled.first_point if is_first_point else compiled.main
        if launch is not None:
            operands = [walk.inputs[name] for name in launch.inputs]
            return _run_text(launch.text, operands, draw, walk.n, walk.columns)
        return self._stepped(key, walk, draw, is_first_point)

    @never_compiled
    def _stepping_scratch(self, n: int) -> int:
        """The values that a path holds in the stepper: its noise, its points, its states and any Jacobian."""
        states = sum(value.size for value in programs_for(self.definition.key).main.initial.values())
        jacobians = sum(each.entries**2 for each in self.definition.untraced if each.is_solved)
        return (2 + 2 * self.compiled.rows) * n + 4 * states + 3 * jacobians

    @never_compiled
    def _stepped(self, key: ProgramKey, walk: Walk, draw: Draw, is_first_point: bool) -> list[Tensor]:
        programs = programs_for(key)
        program = programs.first_point if is_first_point and programs.first_point else programs.main
        operands = [walk.inputs[port.name] for port in program.inputs]
        return selected(step_in_torch(program, operands, draw, walk.n, self._call), walk.columns)

    def _call(self, name: str, task: str, operands: list[Tensor]) -> Tensor:
        """What the stepper gets for a program's call of the user's function ``name``."""
        function = self.values.attributes[name]

        def checked(*args: Any, **keywords: Any) -> Any:
            value = call_in_step(partial(function, *args, **keywords), operands[1], is_plain=not task)
            refuse_missing(self.values.owner, f"the value of {name}", value)
            return value

        is_function = callable(function) and not isinstance(function, Expr)
        formula = self.definition.options[name]
        return call_in_torch(formula, checked if is_function else function, task, operands)


def _in_pairs(draw: Draw) -> Draw:
    """The draw of the antithetic pairs that hold the paths of ``draw``."""
    first, skipped = divmod(draw.first_path, 2)
    return draw._replace(m=(skipped + draw.m + 1) // 2, first_path=first)


def _widened(walk: Walk) -> Walk:
    return walk._replace(inputs={name: value.double() for name, value in walk.inputs.items()})


def _run_text(
    text: str, operands: list[Tensor], draw: Draw, n: int, columns: list[int] | None
) -> list[Tensor]:
    stored = _rising(columns)
    outputs = draw.run(text, operands, n, stored)
    return outputs if stored is columns else rearranged(outputs, stored, columns)


def _rising(columns: list[int] | None) -> Any:
    """The points to ask of the operator, which takes at least one, in order and once each."""
    if columns is None or len(columns) == 1:
        return columns
    stored = sorted(set(columns)) or [0]
    return columns if stored == columns else stored


def rearranged(outputs: list[Tensor], stored: Any, columns: Any) -> list[Tensor]:
    """``outputs``, which hold the points ``stored``, at the points ``columns``."""
    position = {point: column for column, point in enumerate(stored)}
    return selected(outputs, [position[point] for point in columns])


def _held_steady(walk: Walk) -> Walk:
    """``walk`` with each path's own values repeated at every step."""
    own = {name: walk.inputs[name] for name in walk.values.variant.per_path}
    steady = {name: value.expand(*value.shape[:-1], walk.n - 1) for name, value in own.items()}
    return walk._replace(inputs=walk.inputs | steady)
