"""Solves an equation of a batch, one leg after another."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.batched._equation import Equation
from torch_tensor0.batched._kernel import Kernel
from torch_tensor0.batched._legs import Leg, Schedule
from torch_tensor0.batched._model import Setting
from torch_tensor0.batched._stepped import Stepped
from torch_tensor0.engine.ir._compensation import needs_compensation
from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.engine.tracing._record import Untraceable
from torch_tensor0.modelling.dynamics._sde_steps import UNCOUPLED_MILSTEIN
from torch_tensor0.ops._arguments import constant
from torch_tensor0.ops._heap import release_free_pages
from torch_tensor0.ops._modes import transforms_active
from torch_tensor0.sampling._replay import Recorder

# The keys of two legs are this far apart along a key's stream, where no seeded process will come.
_KEY_SPACING = 1 << 40


class Method(NamedTuple):
    """A method of torchsde, in the terms of ``Sde``."""

    scheme: str
    stages: tuple[float, ...]  # The fractions of a step at which it calls the functions.


METHODS = {
    "euler": Method("euler", (0.0,)),
    "milstein": Method("milstein", (0.0,)),
    "heun": Method("heun", (0.0, 1.0)),
    "midpoint": Method("srk2", (0.0, 0.5)),
}


class Solver:
    """One solve of ``equation`` from ``y0``.

    Attributes:
        route: What makes the model of each leg.
    """

    def __init__(self, equation: Equation, y0: Tensor, schedule: Schedule, method: Method) -> None:
        self._y0, self._schedule = y0, schedule
        self._setting = _setting_of(equation, y0, schedule, method)
        self.route = _route_of(equation, y0, schedule, self._setting)

    def states(self, key: Tensor, normals_of: Callable[[Leg], Tensor] | None = None) -> Tensor:
        """The states at the schedule's times, along the first axis. ``normals_of`` replaces the noise."""
        if not len(self._y0):
            return self._y0.repeat(len(self._schedule.times), 1, 1)
        # Autograd would keep what PyTorch computes for the steps of every leg. Replaying keeps one leg's.
        may_replay = self._schedule.has_many_legs and torch.is_grad_enabled() and not transforms_active()
        recorder = Recorder() if may_replay and self.route.saves_each_step else None

        def walk(leg: Leg, start: Tensor, key: Tensor, normals: Tensor | None) -> Tensor:
            return self.route.model(leg).walk(leg, start, key, normals)

        state, found = self._y0.to(self._setting.dtype), [self._y0.unsqueeze(0)]
        for number, leg in enumerate(self._schedule.legs()):
            key = key + constant([0, _KEY_SPACING], key.dtype, key.device) if number else key
            arguments = (leg, state, key, normals_of(leg) if normals_of else None)
            points = recorder(walk, *arguments) if recorder else walk(*arguments)
            if recorder and self.route.fallback and points.is_cpu and points.requires_grad:
                release_free_pages()
            state = points[-1]
            if leg.wanted:
                found.append(points[: len(leg.wanted)].to(self._y0.dtype))
        return torch.cat(found)


def _route_of(equation: Equation, y0: Tensor, schedule: Schedule, setting: Setting) -> Kernel | Stepped:
    try:
        return Kernel(equation, y0, schedule, setting)
    except UNSUITED as error:  # If a function itself is at fault, it fails again on real values.
        detail = str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
    reason = f"The equation cannot be traced, so it is stepped in PyTorch. {detail}"
    return Stepped(equation, y0, schedule, setting, reason)


def _setting_of(equation: Equation, y0: Tensor, schedule: Schedule, method: Method) -> Setting:
    scheme, calculus = method.scheme, equation.calculus
    if equation.noise_type == "additive":  # Every correction is 0, which the stepper could not see.
        scheme, calculus = ("euler", "ito") if len(method.stages) == 1 else (scheme, "stratonovich")
    if (scheme, calculus) == ("milstein", "ito") and equation.noise_type != "general":
        scheme = UNCOUPLED_MILSTEIN
    # A leg hands on its states alone, so compensated sums would lose their residues.
    dtype = torch.float64 if needs_compensation(schedule.steps + 1, y0.dtype) else y0.dtype
    return Setting(scheme, calculus, method.stages, tuple(y0.shape), y0.device, dtype)
