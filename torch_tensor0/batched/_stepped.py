"""The route on which PyTorch takes the steps, and calls the functions on the whole batch as they are."""

from functools import partial

import torch
from torch import Tensor

from torch_tensor0.batched._equation import Equation, Function
from torch_tensor0.batched._legs import Leg, Schedule
from torch_tensor0.batched._model import Model, Setting, model_of
from torch_tensor0.engine.tracing._formula import Formula

# The batch must not be cut into chunks, as a function may know its size or work across it.
_WHOLE_BATCH = 1 << 60


class Stepped:
    """The models of the legs of ``equation``, for a batch like ``y0``.

    Attributes:
        fallback: Why no kernel takes the steps.
        noises: The components of the Brownian motion.
    """

    saves_each_step = True

    def __init__(
        self, equation: Equation, y0: Tensor, schedule: Schedule, setting: Setting, fallback: str
    ) -> None:
        self.fallback = fallback
        self._equation, self._like, self._setting = equation, y0, setting
        g = equation.diffusion(y0.new_full((), schedule.times[0]), y0.clone())
        self.noises = g.shape[-1]
        drift = Formula("drift", reason="It takes the whole batch.", size=y0.shape[1], is_one=False)
        self._formulas = drift, drift._replace(name="diffusion", columns=sum(g.shape[2:]))

    def model(self, leg: Leg) -> Model:
        times = leg.times(self._setting.stages, self._like)
        functions = {
            "drift": partial(self._called, self._equation.drift, times),
            "diffusion": partial(self._called, self._equation.diffusion, times),
        }
        model = model_of(*self._formulas, self._setting, leg.steps)
        return model.holding(attributes=functions, budget=_WHOLE_BATCH)

    def _called(self, function: Function, times: Tensor, t: Tensor, x: Tensor) -> Tensor:
        """``function`` as the stepper calls it, with the paths last, at one of the ``times``."""
        t = t.flatten()[0].to(times.dtype, copy=True)
        if len(self._setting.stages) > 1:  # A rounded sum may miss a time at which a context changes.
            t = times.take((times - t).abs().argmin())
        y = x.T.to(times.dtype, copy=True, memory_format=torch.contiguous_format)
        return function(t, y).movedim(0, -1)
