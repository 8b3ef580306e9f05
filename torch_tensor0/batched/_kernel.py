"""The route on which one kernel takes all the steps of a leg."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_tensor0.batched._equation import Equation
from torch_tensor0.batched._inputs import STAGE_TIMES, Input
from torch_tensor0.batched._legs import Leg, Schedule
from torch_tensor0.batched._lowered import lowered_of
from torch_tensor0.batched._model import Model, Setting, model_of
from torch_tensor0.batched._timeline import Timeline
from torch_tensor0.engine.tracing._record import Untraceable
from torch_tensor0.ops._modes import outside_traces


class Kernel:
    """The models of the legs of ``equation``, from one call of its functions on a batch like ``y0``.

    Each solve makes that call, as a module may have other weights, another context or another mode by then.

    Attributes:
        noises: The components of the Brownian motion.
        saves_each_step: Whether PyTorch computes something for each step.

    Raises:
        Untraceable: If no kernel can do what the functions do. They may raise their own errors too.
    """

    fallback = None

    def __init__(self, equation: Equation, y0: Tensor, schedule: Schedule, setting: Setting) -> None:
        self._setting, self._like = setting, y0
        with outside_traces(), torch.inference_mode(False):
            t = torch.full((), schedule.times[0], dtype=y0.dtype, device=y0.device)
        self._timeline = timeline = Timeline(t, len(y0))
        y, same_y = (timeline.argument(1, tuple(y0.shape)) for _ in range(2))  # The drift may change its own.
        _, record = timeline.run(lambda: [equation.drift(t, y), equation.diffusion(t, same_y)])
        self._captured = dict(enumerate([tensor for group in timeline.captured for tensor in group]))
        timed = tuple(map(timeline.follows_time, self._captured.values()))
        lowered = lowered_of(record, timed, len(setting.stages))
        if isinstance(lowered, str):
            raise Untraceable(lowered)
        timeline.check(leg.times(setting.stages, y0) for leg in schedule.legs())
        self._lowered = lowered
        self.noises = lowered.diffusion.columns or lowered.diffusion.size
        self.saves_each_step = any(timed)
        steady = [each for each in lowered.inputs if not each.kind.by_step]
        self._steady = {each: self._packed(each, self._captured) for each in steady}
        self._model(1)  # The scheme may need more derivatives of the diffusion than a kernel takes.

    def model(self, leg: Leg) -> Model:
        inputs = {
            each.name: value.unsqueeze(-1).expand(-1, -1, leg.steps) if each.kind.by_path else value
            for each, value in self._steady.items()
        }
        return self._model(leg.steps).holding(attributes=inputs | self._by_step(leg))

    def _by_step(self, leg: Leg) -> dict[str, Tensor]:
        """The inputs that follow the time."""
        varying = [each for each in self._lowered.inputs if each.kind.by_step]
        if not varying:
            return {}
        times = leg.times(self._setting.stages, self._like)
        numbers = [number for each in varying for number in each.members]
        found = self._timeline.at(times, [self._captured[number] for number in numbers])
        staged = {number: x.unflatten(0, (-1, leg.steps)) for number, x in zip(numbers, found, strict=True)}
        inputs = {each.name: self._packed(each, staged) for each in varying}
        return inputs | {STAGE_TIMES: times.view(-1, leg.steps).to(self._setting.dtype)}

    def _packed(self, port: Input, tensors: Mapping[int, Tensor]) -> Tensor:
        members = [tensors[number].to(self._like.device) for number in port.members]
        return port.packed(members, len(self._like), self._setting.dtype)

    def _model(self, steps: int) -> Model:
        return model_of(self._lowered.drift, self._lowered.diffusion, self._setting, steps)
