"""``expectation`` and ``greeks`` from JAX. A payoff goes to torch if it can be staged, and else stays."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from torch_tensor0.engine.tracing._domain import unchecked_tensors
from torch_tensor0.jax._approximated_paths import without_approximations
from torch_tensor0.jax._arguments import as_jax_array, is_traced
from torch_tensor0.jax._deferred import (
    Example,
    stand_ins,
)
from torch_tensor0.jax._draws import Model, Request
from torch_tensor0.jax._estimates import Task, Wanted, expectation_function, greeks_function, with_a_key
from torch_tensor0.jax._functions._payoffs import staged_payoff
from torch_tensor0.jax._functions._staging import Unsupported
from torch_tensor0.jax._greeks import greeks_in_jax
from torch_tensor0.jax._guard import Guard, with_guarded_errors
from torch_tensor0.jax._named_arguments import takes, with_named_leaves
from torch_tensor0.jax._torch_function import CPU, Places
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.processes._process import definition_of
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._estimates import Arrays, Estimate, check_multiple
from torch_tensor0.sampling._question import Question

_JAX = Arrays(
    jnp,
    detach=jax.lax.stop_gradient,
    moveaxis=jnp.moveaxis,
    cast=jnp.astype,
    converted=lambda values, like: jnp.asarray(values, like.dtype),
    is_inexact=lambda values: jnp.issubdtype(values.dtype, jnp.inexact),
)


class Call(NamedTuple):
    """The question that a user has asked, and the paths that it is about."""

    model: Model
    question: Question
    request: Request
    words: jax.Array  # Those of the key.

    def averaging(self) -> Averaging:
        process, span = self.model.on_cpu(), (self.request.m, self.request.first_path)
        sampler = definition_of(process).variant.sampler
        check_multiple(self.question.call, sampler, *span)
        return Averaging(_JAX, self.question, sampler, len(process.batch_shape), self.model.dtype, *span)

    def staged(self, moving: Mapping[str, jax.Array]) -> tuple[Task, list[Any]]:
        """The task for torch, and its arrays but for the key. ``f`` takes ``moving`` by name.

        Raises:
            Unsupported: If the question has to stay in JAX.
        """
        model, question, request, _ = self
        if (found := model.one_path(request)) is None:
            raise Unsupported("gets paths of a width that only a draw can tell")
        path, axis = found

        def payoffs(paths: Any, *values: jax.Array) -> list[jax.Array]:
            found = question.f(paths, **dict(zip(moving, values, strict=True)))
            return question.flattened((dict(found) if isinstance(found, Mapping) else found, []))

        payoff, values = staged_payoff(payoffs, path, axis, model.dtype, list(moving.values()))
        arrays, controls = [*model.leaves, *values], []
        for g, known_mean in zip(question.controls, question.known_means, strict=True):
            try:
                control, values = staged_payoff(partial(_listed, g), path, axis, model.dtype, [])
            except Unsupported as error:
                raise Unsupported(f"has a control that {error}") from None
            controls.append(control)
            arrays += [*values, jax.lax.stop_gradient(_inexact("known_mean", known_mean, model.dtype))]
        task = Task(model.recipe, len(model.leaves), payoff, tuple(controls), request, jax.enable_x64.value)
        return task, arrays

    def values_in_jax(
        self, moving: Mapping[str, jax.Array], averaging: Averaging, reason: str
    ) -> tuple[list[jax.Array], Any]:
        """The arrays of the question for all the paths, and their log likelihood ratios or None.

        ``reason`` says why the question stays in JAX.
        """
        model, question, request, words = self
        is_scored = any(map(is_traced, model.leaves)) and definition_of(model.on_cpu()).can_be_scored()
        has_points = () not in (request.at, request.at_times)
        asked = copy.copy(question)
        asked.f = guard = Guard(partial(question.f, **moving), model, reason)
        scored = request._replace(is_scored=is_scored and has_points)
        grid = definition_of(model.on_cpu()).grid

        def with_finiteness(paths: Any) -> tuple[Any, jax.Array | None]:
            times = jax.tree.leaves(paths)[0]
            is_counted = grid.counts_events and not grid.has_horizon
            return asked.answers(paths), jnp.isfinite(times).all(-1) if is_counted else None

        (answers, is_finite), *weights = model.mapped(with_finiteness, scored, words)
        values, count = list(map(averaging.averageable, question.flattened(answers))), question.payoff_count
        # A control needs no guard, since a mean has the derivatives of the plain one.
        payoffs = without_approximations(
            guard.guarded(values[:count], is_finite), model, request, words, reason
        )
        return [*payoffs, *values[count:]], weights[0] if weights else None


def fallback(call: Call, of_process: str | None) -> str | None:
    """Why the question of ``call``, or its process for the reason ``of_process``, is not in a kernel."""
    try:
        task, arrays = call.staged({})
    except Unsupported as error:
        return " ".join(filter(None, [of_process, f"f stays in JAX, since it {error}."]))
    with unchecked_tensors():
        process, arguments = task.in_torch(CPU, with_a_key(stand_ins(arrays)))
        return process.device_fallback(arguments["f"], at=arguments["at"], at_times=arguments["at_times"])


def expectation(call: Call) -> Any:
    averaging = call.averaging()
    try:
        task, arrays = call.staged({})
    except Unsupported as error:
        values, log_weights = call.values_in_jax({}, averaging, str(error))
        estimates = averaging.estimates([averaging.run(values, log_weights, call.request.first_path)])
        if log_weights is not None and not averaging.has_independent_paths:
            estimates = with_guarded_errors(estimates, call.model)
        return call.question.structured(estimates)
    found = expectation_function(task, Example.of(arrays))(*arrays, call.words)
    return call.question.structured([Estimate(*pair) for pair in _in_groups(found, 2)])


def greeks(call: Call, wrt: Any, params: Mapping[str, Any], order: Any, jacobian: Any) -> Any:
    question, averaging = call.question, call.averaging()
    order = as_int_within("greeks: order", order, 1, 2)
    if jacobian not in (True, False):
        raise TypeError(f"greeks: jacobian must be True or False, got {jacobian!r}.")
    names = tuple(wrt) if isinstance(wrt, (list, tuple)) else (wrt,)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise TypeError(f"greeks: wrt must list names, once each, such as ['sigma']; got {wrt!r}.")
    moving = {name: _inexact(name, params[name], call.model.dtype) for name in names if name in params}
    question.f = partial(question.f, **{name: value for name, value in params.items() if name not in moving})
    model, places = _located(call.model, names, moving)
    call, wanted = call._replace(model=model), Wanted(names, places, order, bool(jacobian))
    try:
        task, arrays = call.staged(moving)
    except Unsupported as error:
        estimates = _greeks_of_unstaged(call, averaging, moving, wanted, str(error))
    else:
        found = greeks_function(task, wanted, Example.of(arrays))(*arrays, call.words)
        estimates = [Estimate(*pair) for pair in _in_groups(found, 2)]
    price, *slopes = map(question.structured, _in_groups(estimates, question.payoff_count))
    first, *second = _in_groups(slopes, len(names))
    return (price, first) if order == 1 else (price, first, tuple(second))


def _located(
    model: Model, names: Sequence[str], moving: Mapping[str, jax.Array]
) -> tuple[Model, tuple[Places, ...]]:
    """``model`` with leaves for ``names``, and each name's places among the leaves and then ``moving``."""
    own = [name for name in names if name not in moving or takes(model.recipe, name)]
    recipe, leaves, in_process = with_named_leaves(model.recipe, model.leaves, own, model.dtype)
    in_payoff = {name: place for place, name in enumerate(moving, len(leaves))}
    for name in in_process.keys() & in_payoff.keys():
        if (shape := leaves[in_process[name]].shape) != moving[name].shape:
            raise ValueError(
                f"greeks: {name} has the shape {shape} in the process, and {moving[name].shape} in params."
            )
    places = [tuple(each[name] for each in (in_process, in_payoff) if name in each) for name in names]
    return Model(recipe, leaves), tuple(places)


def _greeks_of_unstaged(
    call: Call, averaging: Averaging, moving: Mapping[str, jax.Array], wanted: Wanted, reason: str
) -> list[Estimate]:
    recipe, leaves = call.model
    arrays = [*leaves, *moving.values()]

    def values_at(*shifts: jax.Array) -> tuple[list[jax.Array], Any]:
        moved = list(arrays)
        for places, shift in zip(wanted.places, shifts, strict=True):
            for place in places:
                moved[place] = moved[place] + shift
        named = dict(zip(moving, moved[len(leaves) :], strict=True))
        return call._replace(model=Model(recipe, moved[: len(leaves)])).values_in_jax(
            named, averaging, reason
        )

    zeros = [jnp.zeros_like(arrays[places[0]]) for places in wanted.places]
    return greeks_in_jax(values_at, zeros, averaging, wanted.is_jacobian, wanted.order)


def _inexact(name: str, value: Any, dtype: np.dtype) -> jax.Array:
    array = as_jax_array(name, value)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(dtype)


def _listed(control: Callable[[Any], Any], paths: Any) -> list[jax.Array]:
    if not isinstance(values := control(paths), jax.Array):
        raise TypeError(f"A control must return one array, got {type(values).__name__}.")
    return [values]


def _in_groups(items: Sequence[Any], size: int) -> list[tuple[Any, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]
