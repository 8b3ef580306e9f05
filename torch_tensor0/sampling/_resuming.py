"""The calls that give the state of a draw, and those that go on from one."""

from typing import Any

import torch

from torch_tensor0.engine.ir._compensation import MOST_UNCOMPENSATED_STEPS, needs_compensation
from torch_tensor0.engine.ir._resumption import CLOCK, STATE
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.modelling._hooks import has_program
from torch_tensor0.modelling._retracing import with_present_formulas
from torch_tensor0.modelling._source import Walk
from torch_tensor0.modelling._values import Values
from torch_tensor0.modelling._variant import SAMPLERS
from torch_tensor0.ops._arguments import constant
from torch_tensor0.sampling._calls import Call
from torch_tensor0.sampling._model_jumps import hidden_in, may_move
from torch_tensor0.sampling._points import Located, Selection
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._start import Start
from torch_tensor0.sampling._state import State
from torch_tensor0.sampling.windows._refusals import refusal_saying


def check_resumable(definition: Definition) -> None:
    """Refuse a model whose draws have no state to go on from."""
    ports = [port for source in definition.sources for port in source.ports]
    if definition.grid.counts_events:
        reason = "its points are events, and not times that all paths share"
    elif not has_program(definition.model) or any([port.kind == "stream" for port in ports]):
        reason = "its noise has memory, or PyTorch draws it for the whole grid at once"
    else:
        return
    raise ValueError(
        f"{definition.model.__name__} cannot resume or branch, as {reason}. Draw whole paths, and choose "
        "points with at."
    )


def resumed_call(
    definition: Definition, values: Values, state: Any, m: int, first_path: int, columns: Selection
) -> Call:
    """The call for ``m`` of the paths of ``state``, from its ``first_path`` on."""
    check_resumable(definition)
    _check_fit(definition, values, state)
    if first_path + m > state.m:
        raise ValueError(
            f"{values.owner}: start has {state.m} paths, but path {first_path + m - 1} is asked for. For "
            "more paths from each, pass start.branch(count)."
        )
    points = list(range(state.point, definition.n)) if columns is None else _known(values, columns)
    if min(points, default=state.point) < state.point:
        raise ValueError(
            f"{values.owner}: start is at point {state.point}, so it cannot give point {min(points)}. Draw "
            "that without start, with the same key."
        )
    definition = _with_states(definition, values, resumes=True)
    sampler = Sampler(definition, values, _start_from(definition, values, state))
    return Call(sampler, m, state.first_path + first_path, points, lambda: state.key.to(values.device))


def states_of(definition: Definition, call: Call) -> list[State]:
    """The state of the paths of ``call`` at each of its points, for the process with this ``definition``."""
    start, values = call.sampler.start, call.sampler.values
    definition = _with_states(definition, values, resumes=start is not None, gives_state=True)
    points = _known(values, call.columns)
    if 0 in points:
        raise ValueError(
            f"{values.owner}: at point 0 no step has been taken, so there is nothing to resume. Ask for a "
            "later point, and draw from point 0 without start."
        )
    sampler = Sampler(definition, values, start)
    draw = sampler.draw(call.next_key().clone(), call.m, call.first_path)
    (found,) = sampler.run(draw._replace(dtype=_precision(values)), points)
    descendants, branched_at = (start.state.descendants, start.state.branched_at) if start else (1, None)
    model = _in_words(definition)
    return [
        State(own.contiguous(), point, draw.key, model, call.first_path, 1, descendants, branched_at)
        for point, own in zip(points, found.unbind(-1), strict=False)
    ]


def refuse_missed_jumps(call: Call) -> None:
    """Have a mean refuse the derivatives through its state that would miss a jump on the way there."""
    sampler = call.sampler
    if sampler.start is None or not may_move(given := sampler.start.state.values):
        return
    if given.requires_grad and given.is_leaf:  # No steps lie behind it.
        return
    causes = [(each.order, f"`{each.opcode}`") for each in hidden_in(sampler.definition)]
    if sampler.definition.untraced:
        causes.append((1, "function that runs in PyTorch"))
    if not causes:
        return
    order, cause = min(causes)
    message = (
        f"{sampler.values.owner}: cannot take a derivative of order {order} of this mean through start, "
        f"since it would miss any jump from a {cause} in the steps before. Take the mean without start, "
        "or draw the state under torch.no_grad()."
    )
    rows = sampler.inputs[STATE]
    sampler.inputs[STATE] = rows + refusal_saying(message, [rows], order).to(rows.dtype)


def _precision(values: Values) -> torch.dtype:
    return torch.float64 if values.is_wide else values.dtype


def _in_words(definition: Definition) -> str:
    """What two processes must share for one to go on from a state of the other."""
    variant = definition.variant
    words = [f"n={definition.n}"]
    words += [f"{name}={value!r}" for name, value in definition.options.items() if isinstance(value, str)]
    words += [f"{spec.name}={spec.kind.__name__}" for spec in variant.statistics]
    words += [f"{name}=PerPath" for name in variant.per_path]
    if variant.sampler != SAMPLERS[0]:
        words.append(f"sampler={variant.sampler!r}")
    return f"{definition.model.__name__}({', '.join(words)})"


def _known(values: Values, columns: Selection) -> list[int]:
    if isinstance(columns, Located):
        raise ValueError(
            f"{values.owner}: the points of at_times are known only on the device here, and a state needs "
            "their numbers. Use at."
        )
    assert columns is not None
    return columns


def _with_states(definition: Definition, values: Values, **changes: Any) -> Definition:
    """``definition`` with these ``changes`` of its variant, and with the compensation that its grid needs."""
    is_compensated = needs_compensation(definition.n, _precision(values))
    if is_compensated and definition.untraced and with_present_formulas(definition, values)[0].untraced:
        raise ValueError(
            f"{values.owner} is stepped in PyTorch, which past {MOST_UNCOMPENSATED_STEPS} steps has its "
            "states in float64. To resume or branch, pass dtype=torch.float64."
        )
    key = definition.key_for(is_compensated=is_compensated, **changes)
    return definition._replace(variant=key.variant, key=key, is_direct=False)


def _check_fit(definition: Definition, values: Values, state: Any) -> None:
    owner = values.owner
    if not isinstance(state, State):
        raise TypeError(
            f"{owner}: start must be a State, as sample_state gives; got a {type(state).__name__}."
        )
    if state.model != (model := _in_words(definition)):
        raise ValueError(
            f"{owner}: start is a state of {state.model}, but this is {model}. Resume with a process like "
            "the one that gave it."
        )
    if state.values.dtype != _precision(values):
        raise ValueError(
            f"{owner}: start is in {state.values.dtype}, but this process steps in {_precision(values)}. "
            "Draw the state in the dtype that is to go on."
        )
    if state.values.shape[:-2] not in ((), values.batch_shape):
        raise ValueError(
            f"{owner}: start has the batch shape {tuple(state.values.shape[:-2])}, but this process has "
            f"{tuple(values.batch_shape)}. A state needs the same one, or none."
        )


def _start_from(definition: Definition, values: Values, state: State) -> Start:
    # A grid may take further steps between its points.
    points = [state.point, state.branched_at or 0]
    draw = Draw(state.key, 0, 0, values.dtype, values.budget)
    walk, _ = definition.grid.single_walk(Walk(values, {}, definition.n, points), draw)
    assert walk.columns is not None
    step, branching = walk.columns
    # A branch has noise of its own, so its counter starts just before it and no earlier step costs anything.
    first_step = max(branching - 1, 0)
    clock = constant([first_step, step - first_step, walk.n - 1], torch.float64, values.device)
    rows = state.values.to(values.device)
    return Start(
        state, {STATE: rows.flatten(0, -3) if rows.dim() > 3 else rows, CLOCK.name: clock}, first_step
    )
