"""``expectation`` and ``greeks`` of a staged payoff, as one call of torch's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from torch_tensor0.engine.noise._sobol import REPLICATES
from torch_tensor0.engine.tracing._domain import unchecked_tensors
from torch_tensor0.jax._deferred import Example, Recipe, narrowed, process_on, shape_of
from torch_tensor0.jax._draws import Request
from torch_tensor0.jax._functions._payoffs import StagedPayoff
from torch_tensor0.jax._torch_function import CPU, Places, TorchFunction, tried
from torch_tensor0.ops._modes import transforms_active
from torch_tensor0.processes._process import definition_of

# A trial has this many paths. With many controls it needs as many replicates as the call itself.
_TRIAL_PATHS = 64
_TRIAL_PATHS_OF_MANY_CONTROLS = 1 << 17


class Task(NamedTuple):
    """All of a call but its arrays.

    Those are the leaves of the process, the values of the payoff, the values and the known mean of each
    control, and the words of the key.
    """

    recipe: Recipe
    leaves: int
    payoff: StagedPayoff
    controls: tuple[StagedPayoff, ...]
    request: Request
    is_wide: bool

    def for_trial(self) -> "Task":
        has_many = sum(control.entries for control in self.controls) > REPLICATES // 2
        most = _TRIAL_PATHS_OF_MANY_CONTROLS if has_many else _TRIAL_PATHS
        return self._replace(request=self.request._replace(m=min(self.request.m, most)))

    def in_torch(self, device: torch.device, tensors: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        """The process, and the arguments of its call. ``f`` names its payoffs by their numbers."""
        remaining = iter(tensors)
        process = process_on(self.recipe, device, list(islice(remaining, self.leaves)))
        payoff = partial(self.payoff, list(islice(remaining, self.payoff.values)))
        control = [
            (partial(_only_result, each, list(islice(remaining, each.values))), next(remaining))
            for each in self.controls
        ]
        return process, {
            "f": lambda paths: dict(enumerate(payoff(paths))),
            "m": self.request.m,
            "at": self.request.at,
            "at_times": self.request.at_times,
            "key": next(remaining).contiguous().view(torch.int64),
            "first_path": self.request.first_path,
            "control": control,
        }


def with_a_key(tensors: list[Tensor]) -> list[Tensor]:
    """The inputs of a trial, from stand-ins for the other arrays of a task."""
    return [*tensors, torch.zeros(4, dtype=torch.int32)]


def _only_result(function: StagedPayoff, values: Sequence[Tensor], paths: Any) -> Tensor:
    return function(values, paths)[0]


def _expectation(task: Task, device: torch.device, *tensors: Tensor) -> list[Tensor]:
    """The mean and the error of each payoff in turn."""
    with unchecked_tensors():
        process, arguments = task.in_torch(device, tensors)
        return narrowed(list(process.expectation(**arguments).values()), task.is_wide)


@dataclass(frozen=True)
class _Gradient:
    """Code for a real payoff's mean and error, and the gradient of that mean's sum in the tensors at ``wrt``.

    If payoffs are ``weighted``, the last tensors are their weights, and the payoff is their weighted sum.
    """

    task: Task
    wrt: Places
    weighted: Places
    takes_greeks: bool = False

    def __call__(self, device: torch.device, *tensors: Tensor) -> list[Tensor]:
        def total(*moving: Tensor) -> tuple[Tensor, Any]:
            process, arguments = self._in_torch(device, tensors, moving)
            estimate = process.expectation(**arguments)[0]
            return estimate.mean.sum(), tuple(estimate)

        point = [tensors[place] for place in self.wrt]
        with _differentiating():
            if transforms_active():
                gradients, estimate = torch.func.grad(total, tuple(range(len(point))), has_aux=True)(*point)
            elif self.takes_greeks:
                point = self._leaves_in(tensors)
                process, arguments = self._in_torch(device, tensors, point)
                prices, slopes = process.greeks(wrt=point, **arguments)
                estimate, gradients = prices[0], [slope[0].mean for slope in slopes]
            else:
                point = self._leaves_in(tensors)
                value, estimate = total(*point)
                estimate = [part.detach() for part in estimate]
                gradients = (
                    torch.autograd.grad(value, point, materialize_grads=True)
                    if value.requires_grad
                    else list(map(torch.zeros_like, point))
                )
        return _for_jax([*estimate, *gradients], self.task.is_wide)

    def suits_greeks(self, tensors: Sequence[Tensor]) -> bool:
        """Whether ``greeks`` gives this very gradient, and from one run of a kernel."""
        with _differentiating():
            process, arguments = self._in_torch(CPU, tensors, self._leaves_in(tensors))
            definition = definition_of(process)
            has_streams = any(port.kind == "stream" for each in definition.sources for port in each.ports)
            if (
                arguments["control"]
                or has_streams
                or definition.variant.per_path
                or definition.can_be_scored()
            ):
                return False
            if process.device_fallback(arguments["f"], at=arguments["at"], at_times=arguments["at_times"]):
                return False
        try:
            replace(self, takes_greeks=True)(CPU, *tensors)
        except ValueError:  # The payoff does not follow some tensor, whose gradient is 0.
            return False
        return True

    def _leaves_in(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[place].detach().requires_grad_() for place in self.wrt]

    def _in_torch(
        self, device: torch.device, tensors: Sequence[Tensor], moving: Sequence[Tensor]
    ) -> tuple[Any, dict[str, Any]]:
        moved = dict(zip(self.wrt, moving, strict=True))
        process, arguments = self.task.in_torch(device, [moved.get(*each) for each in enumerate(tensors)])
        if self.weighted:
            weights = dict(zip(self.weighted, tensors[-len(self.weighted) :], strict=True))
            f = partial(_weighted_sum, arguments["f"], weights, self.task.payoff.axis)
            arguments |= {"f": f, "control": None}
        return process, arguments


@contextmanager
def _differentiating() -> Iterator[None]:
    # The buffers are XLA's only during this call, and the offered ones belong to this thread.
    with unchecked_tensors(), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


def _for_jax(results: Any, is_wide: bool) -> list[Tensor]:
    """The tensors among real estimates and their gradients. JAX's gradient is the conjugate of torch's."""
    return [tensor.conj().resolve_conj() for tensor in narrowed(results, is_wide)]


def _weighted_sum(f: Callable[[Any], Any], weights: dict[int, Tensor], axis: int, paths: Any) -> Any:
    payoffs = f(paths)
    terms = [payoffs[number] * weight.unsqueeze(axis) for number, weight in weights.items()]
    sums = [term.flatten(axis + 1).sum(-1) if term.dim() > axis + 1 else term for term in terms]
    return {0: sum(sums[1:], sums[0])}


class _Expectation(TorchFunction):
    """A call of ``expectation``, whose means have their gradient from the pass that gives a value."""

    def __init__(self, task: Task, inputs: list[Tensor]) -> None:
        trial = tried(partial(_expectation, task.for_trial()), inputs)
        name = f"{task.recipe.function.__name__}.expectation"
        super().__init__(name, partial(_expectation, task), list(map(shape_of, trial.outputs)), trial)
        self.task = task
        self.is_real = not any(output.is_complex() for output in trial.outputs)
        if self.is_real and [output.size for output in self.outputs] == [1, 1]:
            self.with_first_change = self._with_change_of_the_mean

    def _with_change_of_the_mean(
        self, wrt: Places, arrays: Sequence[jax.Array], changes: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], jax.Array]:
        mean, stderr, *gradients = self._with_gradient(wrt, ())(*arrays)
        terms = [(gradient * change).real.sum() for gradient, change in zip(gradients, changes, strict=True)]
        return [mean, stderr], jnp.reshape(sum(terms[1:], terms[0]), mean.shape).astype(mean.dtype)

    def adjoint(self, wrt: Places, used: Places, outputs: Sequence[Any]) -> Callable[..., list[jax.Array]]:
        has_errors = any(place % 2 for place in used)
        if has_errors or not self.is_real:
            return super().adjoint(wrt, used, outputs)
        # Weighted by their cotangents, the payoffs are one, which needs no pass for its value first.
        function = self._with_gradient(wrt, tuple(place // 2 for place in used))
        return lambda *arrays: function(*arrays)[2:]

    def _with_gradient(self, wrt: Places, weighted: Places) -> TorchFunction:
        if (key := ("gradient", wrt, weighted)) not in self.derived:
            _, inputs, results = self.trial
            weights = [torch.zeros_like(results[2 * number]) for number in weighted]
            small = _Gradient(self.task.for_trial(), wrt, weighted)
            small = replace(small, takes_greeks=small.suits_greeks(inputs + weights))
            trial = tried(small, inputs + weights)
            code = replace(small, task=self.task)
            self.derived[key] = TorchFunction(
                f"grad({self})", code, list(map(shape_of, trial.outputs)), trial
            )
        return self.derived[key]


@lru_cache(maxsize=256)
def expectation_function(task: Task, example: Example) -> TorchFunction:
    """The function from the arrays of ``task`` to the mean and the error of each payoff in turn."""
    return _Expectation(task, with_a_key(example.take()))


class Wanted(NamedTuple):
    """The derivatives that ``greeks`` is asked for."""

    names: tuple[str, ...]
    places: tuple[Places, ...]  # For each name, the arrays of the task that it moves.
    order: int
    is_jacobian: bool


def _greeks(task: Task, wanted: Wanted, device: torch.device, *given: Tensor) -> list[Tensor]:
    """The mean and the error of each payoff, and then of each payoff's derivative in each name or pair."""
    if transforms_active():
        raise NotImplementedError("greeks has no derivatives. Use order=2, or differentiate expectation.")
    tensors, wrt = list(given), []
    with _differentiating():
        for first, *others in wanted.places:
            wrt.append(given[first].detach().requires_grad_())
            tensors[first] = wrt[-1]
            for place in others:
                tensors[place] = given[place] + (wrt[-1] - given[first])
        process, arguments = task.in_torch(device, tensors)
        try:
            found = process.greeks(wrt=wrt, order=wanted.order, jacobian=wanted.is_jacobian, **arguments)
        except ValueError as error:
            error.add_note(f"wrt is {list(wanted.names)}.")
            raise
    return _for_jax(found, task.is_wide)


@lru_cache(maxsize=256)
def greeks_function(task: Task, wanted: Wanted, example: Example) -> TorchFunction:
    """The function from the arrays of ``task`` to the leaves of what torch's ``greeks`` gives."""
    trial = tried(partial(_greeks, task.for_trial(), wanted), with_a_key(example.take()))
    name = f"{task.recipe.function.__name__}.greeks"
    return TorchFunction(name, partial(_greeks, task, wanted), list(map(shape_of, trial.outputs)), trial)
