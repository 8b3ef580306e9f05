"""Refuses the derivatives of a payoff that stays in JAX, where those of its paths are not the mean's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from torch_tensor0.jax._arguments import is_traced
from torch_tensor0.jax._deferred import stand_ins
from torch_tensor0.jax._draws import Model
from torch_tensor0.jax._functions._breaks import JUMP, KINK, Break, Origin, Search, joined
from torch_tensor0.jax._model_breaks import Motion, motion_of
from torch_tensor0.jax._refusals import Verdict, refusal
from torch_tensor0.jax._torch_function import Places
from torch_tensor0.sampling._error_slopes import NO_SLOPE_ACROSS_COUNTS
from torch_tensor0.sampling._estimates import Estimate

# The mover that stands for the paths. Any other is the place of a captured array.
_PATHS = -1
_SUBJECTS = {
    JUMP: "derivative of a mean across the jump",
    KINK: "second derivative of a mean across the kink",
}


class Guard:
    """The payoff ``f`` on the paths of ``model``, read as it is called. It stays in JAX for ``reason``."""

    def __init__(self, f: Callable[[Any], Any], model: Model, reason: str) -> None:
        self._f, self._model, self._reason = f, model, reason
        self._axis = len(model.on_cpu().batch_shape)
        self._arrays = list(model.leaves)  # Then come the traced arrays that f captures.
        self._origins: list[list[Origin]] = []  # For each call, that of each payoff.
        self._is_opaque = False

    def __call__(self, paths: Any) -> Any:
        def listed(given: Any) -> list[Any]:
            found = self._f(given)
            return list(found.values()) if isinstance(found, Mapping) else [found]

        values, parts = self._f(paths), jax.tree.leaves(paths)
        try:
            closed = jax.make_jaxpr(listed)(paths)
        except Exception:  # Any library may raise its own kind when it gets a tracer.
            self._is_opaque = True
            return values
        given = [Origin(frozenset([_PATHS]), True, frozenset([part])) for part in range(-len(parts), 0)]
        captured = list(map(self._captured, closed.consts))
        self._origins.append(Search(parts[0].shape[self._axis]).through(closed, given, captured))
        return values

    def _captured(self, array: Any) -> Origin:
        if not (is_traced(array) and jnp.issubdtype(array.dtype, jnp.inexact)):
            return Origin()
        self._arrays.append(array)
        return Origin(frozenset([len(self._arrays) - 1]))

    def guarded(self, payoffs: list[jax.Array], is_finite: jax.Array | None) -> list[jax.Array]:
        """The inexact values of the ``payoffs`` for all paths, with the same bits and with their refusals.

        For a fixed number of events, ``is_finite`` says for each path whether all of them come.
        """
        recipe, leaves = self._model
        motion = cache(partial(motion_of, recipe, stand_ins(leaves)))
        results = []
        for place, values in enumerate(payoffs):
            arrays, origins = self._arrays, [own[place] for own in self._origins]
            if self._is_opaque:
                unseen = Break(JUMP, "code that cannot be traced", frozenset([_PATHS, len(arrays)]))
                arrays, origins = [*arrays, values], [Origin(breaks=frozenset([unseen]))]
            finite = () if is_finite is None else (len(arrays),)
            arrays = arrays if is_finite is None else [*arrays, is_finite.astype(values.dtype)]
            for order in (JUMP, KINK) if any(map(is_traced, arrays)) else ():
                judge = _Judge(order, joined(origins), len(leaves), finite, motion, self._reason)
                # As a factor, it is part of every derivative of the values, so mixed ones are refused too.
                values = values * (1 + refusal(arrays, order, judge)).astype(values.dtype)
            results.append(values)
        return results


def with_guarded_errors(estimates: list[Estimate], model: Model) -> list[Estimate]:
    """``estimates`` from pairs or replicates, whose errors have no derivative through a likelihood ratio."""
    recipe, leaves = model
    examples = stand_ins(leaves)

    def judge(moving: Places) -> Verdict | None:
        moves_scores = motion_of(recipe, examples, moving).moves_scores
        return Verdict(NO_SLOPE_ACROSS_COUNTS, is_incidental=True) if moves_scores else None

    zero: Any = refusal(leaves, JUMP, judge)
    return [Estimate(mean, stderr - zero.astype(stderr.dtype)) for mean, stderr in estimates]


@dataclass(frozen=True, eq=False)
class _Judge:
    """Says why a payoff with this ``origin`` has no derivative of this ``order``, if it has none."""

    order: int
    origin: Origin
    leaves: int  # How many of the arrays are the model's. They come first.
    finite: Places  # The array that is 0 for a path whose events do not all come, if there is one.
    motion: Callable[[Places], Motion]
    reason: str

    def __call__(self, moving: Places) -> Verdict | None:
        of_model = tuple(place for place in moving if place < self.leaves)
        motion = self.motion(of_model) if of_model else Motion(False, [], ())
        movers = {*moving, *[_PATHS] * motion.moves_paths}
        for each in sorted(self.origin.breaks, key=lambda each: each.place):
            if each.order == self.order and not movers.isdisjoint(each.movers):
                return Verdict(
                    f"{self._subject(each.place)} Write f so that it runs in the kernel, or smooth that "
                    "step. To leave its share out on purpose, apply stop_gradient to its arguments."
                )
        for order, place, part in motion.breaks:
            if order == self.order and (part is None or part in self.origin.parts):
                return Verdict(f"{self._subject(place)} Write f so that it runs in the kernel.")
        if self.order == JUMP and motion.endless and self.finite:
            return Verdict(f"Cannot take the {_SUBJECTS[JUMP]} in {motion.endless}.", zeros=self.finite)
        if self.order == JUMP and motion.rates:
            return Verdict(
                "Cannot take the derivative in a rate of jumps at 0: f stays in JAX, since it "
                f"{self.reason}. Write f so that it runs in the kernel, or start from a rate above 0.",
                movers=motion.rates,
                zeros=motion.rates,
            )
        return None

    def _subject(self, place: str) -> str:
        return f"Cannot take the {_SUBJECTS[self.order]} in {place}: f stays in JAX, since it {self.reason}."

    def __repr__(self) -> str:
        return f"<judge of order {self.order}>"
