"""The route on which PyTorch takes the steps, and calls the functions on the whole batch as they are."""

from functools import lru_cache

import torch
from torch import Tensor

from torch_tensor0.batched._equation import Equation, Function
from torch_tensor0.batched._legs import Leg
from torch_tensor0.batched._model import Model, Setting, model_of
from torch_tensor0.engine.tracing._formula import Formula

# The batch must not be cut into chunks, as a function may know its size or work across it.
_WHOLE_BATCH = 1 << 60


class Stepped:
    """The models of the legs of ``equation``, which starts from ``y0`` at ``t0``.

    Attributes:
        fallback: Why no kernel takes the steps.
        noises: The components of the Brownian motion.
    """

    saves_each_step = True

    def __init__(self, equation: Equation, t0: Tensor, y0: Tensor, setting: Setting, fallback: str) -> None:
        self.fallback = fallback
        self._setting = setting
        self._functions = {
            "drift": _on_paths_last(equation.drift, y0.dtype),
            "diffusion": _on_paths_last(equation.diffusion, y0.dtype),
        }
        g = equation.diffusion(t0, y0.clone())
        self.noises = g.shape[-1]
        self._columns = self.noises if g.dim() == 3 else 0

    def model(self, leg: Leg) -> Model:
        model = _calling_model(self._columns, self._setting, leg.steps)
        return model.holding(attributes=self._functions, budget=_WHOLE_BATCH)


def _on_paths_last(function: Function, dtype: torch.dtype) -> Function:
    """``function`` as the stepper calls it, with the time repeated for each path and the paths last."""
    return lambda t, x: function(t.flatten()[0].to(dtype), x.T.to(dtype).contiguous()).movedim(0, -1)


@lru_cache(maxsize=1024)
def _calling_model(columns: int, setting: Setting, steps: int) -> Model:
    drift = Formula("drift", reason="It takes the whole batch.", size=setting.shape[1], is_one=False)
    return model_of(drift, drift._replace(name="diffusion", columns=columns), {}, setting, steps)
