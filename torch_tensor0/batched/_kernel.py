"""The route on which one kernel takes all the steps of a leg."""

import torch
from torch import Tensor

from torch_tensor0.batched._equation import Equation
from torch_tensor0.batched._inputs import STAGE_TIMES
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
        y = timeline.argument(1, tuple(y0.shape))
        _, record = timeline.run(lambda: [equation.drift(t, y), equation.diffusion(t, y)])
        self._captured = [tensor for group in timeline.captured for tensor in group]
        timed = tuple(map(timeline.follows_time, self._captured))
        lowered = lowered_of(record, timed, len(setting.stages))
        if isinstance(lowered, str):
            raise Untraceable(lowered)
        for leg in schedule.legs():
            timeline.check(leg.times(setting.stages, y0))
        self._lowered = lowered
        self.noises = lowered.diffusion.columns or lowered.diffusion.size
        self.saves_each_step = any(timed)
        self._model(1)  # The scheme may need more derivatives of the diffusion than a kernel takes.

    def model(self, leg: Leg) -> Model:
        tensors, inputs = dict(enumerate(self._captured)), {}
        if self.saves_each_step:
            times = leg.times(self._setting.stages, self._like)
            numbers = [number for number, tensor in tensors.items() if self._timeline.follows_time(tensor)]
            found = self._timeline.at(times, [tensors[number] for number in numbers])
            tensors |= {
                number: x.unflatten(0, (-1, leg.steps)) for number, x in zip(numbers, found, strict=True)
            }
            inputs[STAGE_TIMES] = times.view(-1, leg.steps).to(self._setting.dtype)
        for each in self._lowered.inputs:
            members = [tensors[number].to(self._like.device) for number in each.members]
            inputs[each.name] = each.packed(members, len(self._like), leg.steps, self._setting.dtype)
        return self._model(leg.steps).holding(attributes=inputs)

    def _model(self, steps: int) -> Model:
        return model_of(self._lowered.drift, self._lowered.diffusion, self._setting, steps)
