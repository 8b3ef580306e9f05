"""Derivatives of a mean from differences on common noise, where those of its paths would be biased.

Paths that come near the zero of a root have no derivative with a usable mean, so the schemes give them a tame
stand-in. A mean must do better. If a pilot finds such paths, it holds still the inputs that move them, and
takes its derivatives in those from means at shifted inputs. See docs/gradients.md.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._resumption import STATE
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.ops._modes import can_read, may_be_differentiated_later
from torch_tensor0.sampling._calls import chunk_room
from torch_tensor0.sampling._chain import Chain
from torch_tensor0.sampling._derivatives import Derivatives
from torch_tensor0.sampling._error_slopes import ERROR_WAY_OUT, with_tripwires
from torch_tensor0.sampling._estimates import Estimate
from torch_tensor0.sampling._fused import Fused
from torch_tensor0.sampling._jacobians import jacobians
from torch_tensor0.sampling._mixed_refusal import mixed_refusal
from torch_tensor0.sampling._model_jumps import may_move
from torch_tensor0.sampling._points import Selection
from torch_tensor0.sampling._question import Function
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._shifts import Direction, Pilot, Stencil, shifted
from torch_tensor0.sampling.windows._refusals import (
    refusal_saying,
    refused_if_used,
    resting_on,
    with_nan_slopes,
)

# The means of the payoffs on the paths of a sampler, with the batch shape in front.
MeansOf = Callable[[Sampler], Sequence[Tensor]]

# One path in so many is watched. What they miss is then too rare to matter beside the standard error.
_PATHS_PER_WATCHED = 16
_FEWEST_WATCHED = 256
# Each direction takes two means. In a graph, or at second order, it takes far more room or time.
_MOST_DIRECTIONS, _MOST_COSTLY_DIRECTIONS = 1024, 16
CAUSE = "Paths come near the zero of a root, as where the Feller condition is broken"
_NO_CURVATURE = (
    f"Cannot take this second derivative of an expectation. {CAUSE}, so the derivatives in the parameters "
    "that move what is under the root rest on differences. Use greeks with order=2, or detach those."
)
_NOT_EXPORTED = (
    f"Cannot take this derivative of an exported mean. {CAUSE}, so it needs a difference of means. Export "
    "again, with example inputs that require a gradient."
)
_NO_SLOPE = f"Cannot take the derivative of stderr in this parameter. {CAUSE}. {ERROR_WAY_OUT}"


def watched_paths(definition: Definition, m: int) -> int:
    """How many of the ``m`` paths of a mean are watched. If each has values of its own, all are."""
    variant = definition.variant
    return m if variant.per_path or variant.resumes else min(max(m // _PATHS_PER_WATCHED, _FEWEST_WATCHED), m)


def meet_approximations(sampler: Sampler, draw: Draw) -> Tensor:
    """For each path of ``draw``, 1 if its derivative is a stand-in at any step, and else 0."""
    with torch.no_grad():
        (has_met,) = sampler.detached().watching_approximations().run(draw, [sampler.definition.n - 1])
    return has_met.detach().squeeze(-1)


def _are_approximations_met(sampler: Sampler, whole: Draw, m: int) -> Tensor:
    """Whether any watched path of a mean over ``m`` has a stand-in. They are drawn within the budget."""
    watched, size = watched_paths(sampler.definition, m), max(chunk_room(sampler, whole, 1)[1], 1)
    is_met = whole.key.new_zeros((), dtype=torch.bool)
    for done in range(0, watched, size):
        if done and can_read(is_met) and is_met:
            break
        part = whole._replace(m=min(size, watched - done), first_path=whole.first_path + done)
        is_met = is_met | meet_approximations(sampler, part).any()
    return is_met


class Differences(NamedTuple):
    """The part of the derivatives of a mean that comes from differences."""

    held: Sampler  # Its means have the rest of the derivatives.
    directions: list[Direction]
    stencils: list[Stencil]
    is_due: Tensor  # It is true, unless it could not be read. If false, ``held`` has all the derivatives.
    moving: list[Tensor]  # All that is held.
    refusal: Tensor | None  # A zero that refuses the derivatives in what is held and has no direction.

    def terms(self, means_of: MeansOf, means: Sequence[Tensor], order: int = 1) -> list[Tensor]:
        """For each of the ``means`` of ``held``, zeros with the derivatives of this ``order`` that it lacks.

        At second order, ``means`` and the results of ``means_of`` must have derivatives themselves.
        """
        terms = [torch.zeros_like(mean.detach()) for mean in means]
        if self.refusal is not None:
            terms = [term + self.refusal.to(term.dtype) for term in terms]
        changes = [(each.coordinate - each.coordinate.detach()).nan_to_num() for each in self.directions]
        for change, direction, stencil in zip(changes, self.directions, self.stencils, strict=True):
            slopes = _slopes(means_of, self.held, direction, stencil, means)
            terms = self._plus(terms, change, slopes if order == 2 else [each.detach() for each in slopes])
        if order == 1:
            return terms
        for i, j in combinations_with_replacement(range(len(changes)), 2):
            with torch.no_grad():
                curvatures = self._curvatures(means_of, i, j)
            terms = self._plus(terms, changes[i] * changes[j] * (0.5 if i == j else 1), curvatures)
        return terms

    def in_estimates(self, estimates: list[Estimate], means_of: MeansOf, are_plain: bool) -> list[Estimate]:
        """The ``estimates`` of ``held`` with whole first derivatives, and no second ones in what is held.

        If they ``are_plain``, their means are those that ``means_of`` gives.
        """
        means = [estimate.mean for estimate in estimates]
        terms = self.terms(means_of, means if are_plain else means_of(self.held))
        zero = mixed_refusal(_NO_CURVATURE, self.moving, means, self.is_due)
        whole = [
            Estimate(mean - (-term - zero).to(mean.dtype), stderr)
            for (mean, stderr), term in zip(estimates, terms, strict=True)
        ]
        return with_tripwires(whole, [refused_if_used(resting_on(self.moving), 1, _NO_SLOPE, self.is_due)])

    def _curvatures(self, means_of: MeansOf, i: int, j: int) -> list[Tensor]:
        """The slopes along direction ``i`` of those along direction ``j``."""

        def slopes_in(place: int, function: MeansOf, sampler: Sampler) -> list[Tensor]:
            return _slopes(function, sampler, self.directions[place], self.stencils[place], function(sampler))

        return slopes_in(i, partial(slopes_in, j, means_of), self.held)

    def _plus(self, terms: list[Tensor], zero: Tensor, factors: Sequence[Tensor]) -> list[Tensor]:
        """``terms`` plus ``zero`` times each factor. One that is not finite makes only derivatives NaN."""
        sums = []
        for term, factor in zip(terms, factors, strict=True):
            own = _by_member(zero.to(term.device), self.held.batch, term).expand(term.shape)
            is_finite = factor.isfinite()
            product = own * factor.where(is_finite & self.is_due, 0)
            sums.append(term + (product + with_nan_slopes(own, ~is_finite & self.is_due)).to(term.dtype))
        return sums


def _slopes(
    means_of: MeansOf, sampler: Sampler, direction: Direction, stencil: Stencil, means: Sequence[Tensor]
) -> list[Tensor]:
    """The slope of each of the ``means`` of ``sampler`` along ``direction``."""
    near, far = [means_of(shifted(sampler, direction, shift)) for shift in stencil]
    of_near, of_far = stencil.weights()
    return [
        _by_member(of_near, sampler.batch, mean) * (at_near - mean)
        + _by_member(of_far, sampler.batch, mean) * (at_far - mean)
        for mean, at_near, at_far in zip(means, near, far, strict=True)
    ]


def _by_member(values: Tensor, batch: torch.Size, mean: Tensor) -> Tensor:
    """One value, or one for each member of the ``batch``, in a shape that broadcasts with ``mean``."""
    return values.reshape(*batch, *[1] * (mean.dim() - len(batch))) if values.dim() else values


def differences_for(
    sampler: Sampler,
    f: Function | Fused,
    whole: Draw,
    columns: Selection,
    m: int,
    derivatives: Derivatives | None = None,
) -> Differences | None:
    """The differences that the mean of ``f`` over about ``m`` paths of ``whole`` needs, if it may need any.

    ``derivatives`` are those that are wanted. By default, they are any that torch may take.
    """
    if not sampler.compiled.approximated or sampler.definition.n < 2 or not sampler.batch.numel():
        return None
    inputs = _without_numbers(sampler, _differentiated(_inputs_behind(sampler), derivatives))
    per_path = _differentiated(_streams_behind(sampler, whole, inputs), derivatives)
    unrecorded = _unrecorded(sampler, inputs)
    if not (inputs or per_path or unrecorded):
        return None
    is_due = _are_approximations_met(sampler, whole, m)
    is_known = can_read(is_due)
    if is_known and not is_due:
        return None
    held = sampler.with_inputs(
        sampler.inputs
        | {name: x.detach() if is_known else torch.where(is_due, x.detach(), x) for name, x in inputs.items()}
    )
    order = 1 if derivatives is None else derivatives.order
    most = _MOST_DIRECTIONS if is_known and order == 1 else _MOST_COSTLY_DIRECTIONS
    directions = _directions(sampler, inputs, derivatives, most)
    moving = [*inputs.values(), *per_path.values(), *unrecorded]
    if per_path or directions is None:
        message = _why_refused(sampler.values.owner, list(per_path), list(inputs), most)
        return Differences(held, [], [], is_due, moving, refusal_saying(message, moving, 1, is_due))
    stencils = []
    if directions:
        points = list(f.ending.points) if isinstance(f, Fused) else columns
        pilot = Pilot(sampler.detached(), whole, points, m, order)
        stencils = [pilot.stencil(each) for each in directions]
    refusal = refusal_saying(_NOT_EXPORTED, unrecorded, 1, is_due) if unrecorded else None
    return Differences(held, directions, stencils, is_due, moving, refusal)


def _unrecorded(sampler: Sampler, moving: Tables) -> list[Tensor]:
    """The inputs that ``torch.export`` takes to be still, though its program may be differentiated in any."""
    if not may_be_differentiated_later():
        return []
    inputs = _without_numbers(sampler, _inputs_behind(sampler))
    return [value for name, value in inputs.items() if name not in moving]


def approximated_tensors(sampler: Sampler, whole: Draw) -> list[Tensor]:
    """All the tensors of a draw whose derivatives may be stand-ins."""
    return [*_inputs_behind(sampler).values(), *_streams_behind(sampler, whole, {}).values()]


def _inputs_behind(sampler: Sampler) -> Tables:
    """The inputs whose derivatives may be stand-ins."""
    names = list(sampler.compiled.approximated)
    if any([name not in sampler.inputs for name in names]):
        names += _tables_of_streams(sampler)
    return {name: sampler.inputs[name] for name in names if name in sampler.inputs}


def _without_numbers(sampler: Sampler, inputs: Tables) -> Tables:
    """The ``inputs`` that were not given as numbers. Forward mode and graphs may take even those to move."""
    if all([value.requires_grad for value in inputs.values()]):  # A graph then needs no guard on the numbers.
        return inputs
    definition = sampler.definition
    tables = [port.name for source in definition.sources for port in source.ports]
    tables += ["t"] if definition.variant.is_uneven else []
    return {name: x for name, x in inputs.items() if name in tables or name not in sampler.values.numeric}


def _tables_of_streams(sampler: Sampler) -> list[str]:
    """The inputs that no program reads, and from which sources make noise, such as a spectrum."""
    main = sampler.compiled.main
    read = [*main.inputs, *sampler.values.tensors] if main else list(sampler.inputs)
    return [name for name in sampler.inputs if name not in read]


def _streams_behind(sampler: Sampler, whole: Draw, held: Tables) -> Tables:
    """The tensors for each path that such derivatives may come from, once ``held`` is still."""
    found = {"start": sampler.inputs[STATE]} if sampler.start else {}
    if whole.noise is not None:
        found["noise"] = whole.noise
    if names := [name for name in sampler.compiled.approximated if name not in sampler.inputs]:
        still = sampler.with_inputs(sampler.inputs | {name: x.detach() for name, x in held.items()})
        streams = still.streams_of(whole._replace(m=1))
        found |= {f"what makes its {name}": streams[name] for name in names if name in streams}
    return found


def _differentiated(tensors: Tables, derivatives: Derivatives | None) -> Tables:
    if derivatives is None:
        return {name: tensor for name, tensor in tensors.items() if may_move(tensor)}
    names = list(tensors)
    moving = Chain(list(tensors.values()), derivatives.wrt).moving
    return {names[place]: tensors[names[place]] for place in moving}


def _directions(
    sampler: Sampler, inputs: Tables, derivatives: Derivatives | None, most: int
) -> list[Direction] | None:
    """The entries of the ``inputs``, or of ``wrt`` if those are fewer. None if they are over ``most``."""
    rows = {name: _in_rows(sampler, name, value) for name, value in inputs.items()}
    entries = sum([own.shape[-1] for own in rows.values()])
    if derivatives is not None and entries > len(inputs):
        wrt = [x for x in dict.fromkeys(derivatives.wrt) if Chain(list(inputs.values()), [x]).moving]
        are_free = all([x.is_leaf and not x.is_complex() for x in wrt])  # None follows from another.
        if are_free and sum(map(Tensor.numel, wrt)) < min(entries, most + 1):
            return _along(inputs, wrt)
    if entries > most:
        return None
    directions = []
    for name, own in rows.items():
        units = torch.eye(own.shape[-1], dtype=own.dtype, device=own.device)
        is_scalar = own.dim() > inputs[name].dim()
        for entry in range(own.shape[-1]):
            directions.append(Direction(own[..., entry], {name: units[0, 0] if is_scalar else units[entry]}))
    return directions


def _in_rows(sampler: Sampler, name: str, value: Tensor) -> Tensor:
    """The input ``value`` with a last axis for the entries that one member of the batch has."""
    is_number = name in sampler.values.tensors and name not in sampler.definition.shapes
    has_members = is_number and len(sampler.batch) > 0 and value.shape == (sampler.batch.numel(),)
    return value.unsqueeze(-1) if has_members or value.dim() == 0 else value


def _along(inputs: Tables, wrt: list[Tensor]) -> list[Direction]:
    """A direction for each entry of the tensors ``wrt``."""
    blocks = jacobians(list(inputs.values()), wrt)
    directions = []
    for place, tensor in enumerate(wrt):
        slopes = {
            name: block.reshape(*value.shape, -1).to(value)
            for (name, value), row in zip(inputs.items(), blocks, strict=True)
            if (block := row[place]) is not None
        }
        for entry, coordinate in enumerate(tensor.flatten()):
            directions.append(Direction(coordinate, {name: own[..., entry] for name, own in slopes.items()}))
    return directions


def _why_refused(owner: str, per_path: list[str], inputs: list[str], most: int) -> str:
    start = f"{owner}: cannot take the derivative of this mean"
    by_path = "or take the approximate derivatives of single paths, from sample_map."
    if per_path:
        reason = f"{CAUSE}, so it needs a difference of means, which only parameters have."
        return f"{start} through {per_path[0]}. {reason} Detach it, {by_path}"
    return (
        f"{start} in {', '.join(inputs)}. {CAUSE}, so each entry needs a difference of means, and "
        f"they have over {most}. Pass fewer entries to greeks as wrt, {by_path}"
    )
