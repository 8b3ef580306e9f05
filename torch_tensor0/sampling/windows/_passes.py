"""The three ways in which a user's function is called: as it is, with flips, and only to note its gaps."""

from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from itertools import count as numbers_from
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._formula import UNSUITED
from torch_tensor0.engine.tracing._record import tensors_among
from torch_tensor0.ops._arguments import is_inexact
from torch_tensor0.ops._calls import BACKWARD, at_level, derivatives_of, outside_vmaps, transform_level
from torch_tensor0.ops._custom_operators import is_custom_operator
from torch_tensor0.ops._modes import holds_data, may_be_differentiated_later
from torch_tensor0.ops._pytrees import tree_leaves, tree_map
from torch_tensor0.ops._watching import in_custom_function, is_traced
from torch_tensor0.sampling.windows._curvature import WindowOf, curvature, with_later_curvature
from torch_tensor0.sampling.windows._custom_operators import breaks_in_body
from torch_tensor0.sampling.windows._flips import Decisions, Flips
from torch_tensor0.sampling.windows._gaps import Gap, GapKey, Placed, sided
from torch_tensor0.sampling.windows._guards import guarded
from torch_tensor0.sampling.windows._refusals import obstacle_in
from torch_tensor0.sampling.windows._unwatched import OUT_OF_REACH, Unwatched, in_unrecorded_forward
from torch_tensor0.sampling.windows._watcher import (
    IN_A_TRANSFORM,
    RANDOM_FUNCTIONS,
    Key,
    Site,
    Watcher,
)

_STOPS_A_RULE = (*UNSUITED, NotImplementedError)
_NOT_EXPORTED = ", in a program that was exported with examples that required no gradient. Export it again"


def _detached(values: Any) -> Any:
    return tree_map(lambda value: value.detach() if isinstance(value, Tensor) else value, values)


def _gaps_at(site: Site, result: Tensor, level: int) -> list[Gap]:
    """The gaps that ``site`` decides, as they are seen from outside any vmap within ``level``."""
    gaps = []

    def decide(
        gap: Tensor, outcome: Tensor, needs_atom: bool = False, is_coarse: Tensor | None = None
    ) -> Tensor:
        is_coarse = None if is_coarse is None else at_level(is_coarse, level)
        gaps.append(Gap(outside_vmaps(sided(gap, outcome), level)[0], needs_atom, is_coarse))
        return outcome

    args, keywords = _detached((site.args, site.keywords))
    site.rule(decide, result.detach(), *args, **keywords)
    return gaps


class Unserved(NamedTuple):
    """A derivative to refuse: the tensors that move a break, its order, its operation, and why."""

    moving: list[Tensor]
    order: int
    name: str
    problem: str
    is_due: Tensor | None = None  # Whether the values call for it. Without this, they always do.


class _Differentiable(Watcher):
    """A pass whose result is differentiated to ``order``, or to any order if that is None."""

    def __init__(self, count: int, order: int | None, kink_window: WindowOf) -> None:
        super().__init__(count)
        self.order, self.kink_window = order, kink_window
        self.unserved: dict[int, Unserved] = {}

    def cannot_serve(self, unserved: Unserved, tensor: Tensor | None) -> None:
        """Note a derivative to refuse, for the results that rest on ``tensor``, or for all without one."""
        if derivatives_of(unserved.moving) or may_be_differentiated_later():
            cause = self.new_cause()
            self.unserved[cause] = unserved
            if tensor is None:
                self.lasting |= cause
            else:
                self.mark(tensor, cause)

    def _note_unrecorded(self, site: Site, order: int, result: Tensor | None) -> None:
        """A break that does not move now has no term, which an exported program may come to need."""
        if may_be_differentiated_later() and (operands := list(filter(is_inexact, site.operands))):
            self.cannot_serve(Unserved(operands, order, site.key[0], _NOT_EXPORTED), result)

    def at_kink(self, site: Site, result: Tensor) -> Tensor:
        derivatives = set() if self.order == 1 or not result.numel() else derivatives_of(site.operands)
        if not derivatives:
            self._note_unrecorded(site, 2, None)
        if derivatives and (site.obstacle or transform_level() > self.level):
            self.cannot_serve(Unserved(site.operands, 2, site.key[0], site.obstacle or IN_A_TRANSFORM), None)
            return result
        may_repeat = BACKWARD in derivatives and holds_data(site.operands[0])
        if self.order is None and may_repeat and len(derivatives) == 1 and not transform_level():
            return with_later_curvature(site, self.kink_window, result)
        if len(derivatives) > 1 or (derivatives and self.order == 2) or may_repeat:
            return result + curvature(site, self.kink_window, result)
        return result


def _with_first_times(kink_window: Callable[[GapKey, Tensor, bool], Placed]) -> WindowOf:
    """``kink_window``, which is also told whether it is asked for a key for the first time."""
    asked: set[GapKey] = set()

    def window_of(key: GapKey, gap: Tensor) -> Placed:
        is_new = key not in asked
        asked.add(key)
        return kink_window(key, gap, is_new)

    return window_of


class TruePass(_Differentiable):
    """The call that gives the value. It notes the jumps that move, and what a second call must repeat."""

    def __init__(
        self,
        count: int,
        order: int | None,
        kink_window: Callable[[GapKey, Tensor, bool], Placed],
        looks_inside: bool,
        tries_operators: bool,
    ) -> None:
        super().__init__(count, order, _with_first_times(kink_window))
        self.tries_operators = tries_operators  # Whether it looks into the bodies of custom operators.
        self.looks_inside = looks_inside  # Whether it looks for the breaks of ``Unwatched`` too.
        self.has_unwatched_breaks = False
        self._handed_over: list[Tensor] = []  # What an autograd.Function was given that may move.
        self._in_functions: list[Key] = []  # The jumps in the forward of one.
        self.sites: dict[Key, Site] = {}
        self.gaps: dict[Key, list[Gap]] = {}
        self.obstacles: dict[Key, str] = {}
        self.paths: list[Tensor] = []
        self.draws: dict[Key, Any] = {}  # The random results in a trace, which cannot rewind a generator.
        self._pending: dict[Key, Tensor] = {}
        self._has_copied_paths = False

    def keep(self, paths: list[Tensor]) -> None:
        """Hold these values as ``self.paths``, even if the function writes to them."""
        self.paths, self._has_copied_paths = paths, False

    def follow(self, function: Callable[[], Any], paths: list[Tensor], obstacle: str | None = None) -> Any:
        unwatched = Unwatched(self.count, lambda: self.is_in_call)
        self._handed_over, self._in_functions = [], []
        with unwatched.watching() if self.looks_inside else nullcontext():
            result = super().follow(function, paths, obstacle)
        results = [at_level(part, 0) for part in tensors_among(tree_leaves(result))]
        moving = list(filter(is_inexact, [*paths, *self._handed_over, *unwatched.moving]))
        for order, name in unwatched.breaks_behind(results).items():
            if order <= (self.order or 2):
                self.has_unwatched_breaks = True
                self.cannot_serve(Unserved(moving, order, name, OUT_OF_REACH), None)
        # A trace shows no operators to look at, but it has the calls in the forward of an autograd.Function.
        if self._in_functions and derivatives_of(moving):
            for key in self._in_functions:
                self.unserved[self.bits[key]] = Unserved(moving, 1, key[0], OUT_OF_REACH)
        return result

    def called(self, key: Key, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = function(*args, **keywords)
        if key[0] == "custom_function_call" or in_unrecorded_forward():
            self._handed_over += [x for x in tensors_among(args) if x.requires_grad or transform_level()]
        if self.order == 2 and in_custom_function():
            self._note_custom_function(tensors_among(args))
        if key[0] in RANDOM_FUNCTIONS and is_traced():
            self.draws[key] = tree_map(torch.clone, result)
        if self.tries_operators and is_custom_operator(function):
            self._note_custom_operator(function, args, keywords, result)
        return result

    def _note_custom_operator(
        self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any], result: Any
    ) -> None:
        """The derivative that an operator registers is that of each path, and lacks its body's breaks."""
        operands = tensors_among((*args, *keywords.values()))
        moving = [operand for operand in operands if derivatives_of([operand])]
        if not (moving and self.causes_of(operands)):
            return
        problem = f", unless it is taken out of the custom operator {operator}"
        try:
            found = breaks_in_body(operator, args, keywords, moving)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The price must still be given.
            problem = f", which may have one: a trial of it failed ({error!r})"
            found = [{1: str(operator)} for _ in tensors_among([result])]
        outside = [at_level(operand, self.level) for operand in moving]
        for tensor, breaks in zip([*tensors_among([result]), *operands], found, strict=False):
            for order, name in breaks.items():
                if order <= (self.order or 2):
                    self.has_unwatched_breaks = True
                    self.cannot_serve(Unserved(outside, order, name, problem), tensor if order == 1 else None)

    def _note_custom_function(self, operands: list[Tensor]) -> None:
        """The backward pass of an ``autograd.Function`` may hide a kink or leave the graph unseen."""
        moving = [operand for operand in operands if operand.requires_grad]
        if moving and self.causes_of(operands):
            cause = self.new_cause()
            self.unserved[cause] = Unserved(moving, 2, "autograd.Function", ", which may have one")
            self.lasting |= cause

    def at_jump(self, site: Site, result: Tensor) -> Tensor:
        if in_unrecorded_forward():
            self._in_functions.append(site.key)
        elif result.numel() and derivatives_of(site.operands):
            self.sites[site.key] = site
            if site.obstacle is None:
                self._pending[site.key] = result
                self.find_gaps([site.key] if transform_level() > self.level else [])
            else:
                self.obstacles[site.key] = site.obstacle
        else:
            self._note_unrecorded(site, 1, result)
        return result

    def before_write(self) -> None:
        self.find_gaps(self._pending)
        if not self._has_copied_paths:
            # The write may be made without gradients, and the copies must keep theirs.
            with torch.inference_mode(False), torch.enable_grad():
                self.paths, self._has_copied_paths = [part.clone() for part in self.paths], True

    def find_gaps(self, keys: Collection[Key]) -> None:
        """Run the rules of these sites. That waits, since many results are never used, as most indices."""
        for key in [key for key in keys if key in self._pending]:
            try:
                self.gaps[key] = _gaps_at(self.sites[key], self._pending.pop(key), self.level)
            except _STOPS_A_RULE as error:
                self.obstacles[key] = obstacle_in(error)


class FlippedPass(_Differentiable):
    """The call in which the decisions that have ``windows`` are those of ``flips``."""

    def __init__(
        self, first: TruePass, kink_window: WindowOf, windows: dict[GapKey, Placed], flips: Flips
    ) -> None:
        super().__init__(first.count, first.order, kink_window)
        self.gaps: dict[GapKey, Tensor] = {}
        self._draws, self._windows, self._flips = first.draws, windows, flips
        self._expected = iter(windows)

    def called(self, key: Key, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name = key[0]
        if self.obstacle() is None:
            args = guarded(name, args, lambda index: bool(self.jumps_behind(index)))
        result = function(*args, **keywords)
        if key not in self._draws:
            return result
        if self.jumps_behind(args) and not name.endswith("_like"):
            raise NotImplementedError(f", since a compiled `{name}` after it cannot be repeated")
        repeated = tree_map(torch.clone, self._draws[key])
        return result.copy_(repeated) if args and result is args[0] else repeated

    def at_jump(self, site: Site, result: Tensor) -> Tensor:
        if (site.key, 0) not in self._windows:
            return result
        numbers = numbers_from()

        def decide(gap: Tensor, outcome: Tensor, **_: Any) -> Tensor:
            key = (site.key, next(numbers))
            placed = self._windows[key]
            gap, inside_vmaps = outside_vmaps(gap, self.level)
            outcome = outside_vmaps(outcome, self.level)[0]
            if key != next(self._expected, None) or not placed.fits(gap, self.count):
                raise NotImplementedError(OTHER_CALLS)
            self.gaps[key] = gap
            flipped = self._flips.next(decisions_of(gap, outcome, placed))
            assert placed.axis is not None
            return inside_vmaps(
                outcome ^ flipped.reshape(-1, *placed.window.above.shape).movedim(0, placed.axis)
            )

        return site.rule(decide, result, *site.args, **site.keywords)


OTHER_CALLS = ", since the function takes another course when that goes the other way"


def by_path(values: Tensor, placed: Placed) -> Tensor:
    """``values`` in the shape of a gap, as a table with a row for each path."""
    assert placed.axis is not None
    return values.movedim(placed.axis, 0).reshape(-1, placed.window.above.numel())


def decisions_of(gap: Tensor, outcome: Tensor, placed: Placed) -> Decisions:
    above, below = placed.window.above.flatten(), placed.window.below.flatten()
    size = gap * (2 * ((gap > 0) | (outcome & (gap == 0))) - 1)  # Unlike abs, it has a slope at 0.
    size, is_above = (by_path(part, placed) for part in (size, outcome))
    return Decisions(size, above.where(is_above, below), (above != below).expand(size.shape), is_above)


class SamplingPass(Watcher):
    """The call that notes the gaps of the jumps at ``keys``, or without keys those of all kinks.

    If it ``is_nudged``, it leaves out the gaps with noise that no nudge reaches.
    """

    def __init__(self, count: int, keys: Collection[Key] | None, is_nudged: bool = False) -> None:
        super().__init__(count)
        self.gaps: dict[GapKey, Tensor] = {}
        self._keys, self._is_nudged = keys, is_nudged

    def _may_note(self, site: Site) -> bool:
        return not (self._is_nudged and site.has_other_noise)

    def at_jump(self, site: Site, result: Tensor) -> Tensor:
        if self._keys is not None and site.key in self._keys and self._may_note(site):
            self.gaps |= {
                (site.key, number): gap.values
                for number, gap in enumerate(_gaps_at(site, result, self.level))
            }
        return result

    def at_kink(self, site: Site, result: Tensor) -> Tensor:
        numbers = numbers_from()

        def bend(gap: Tensor) -> Tensor:
            self.gaps[site.key, next(numbers)] = sided(gap, gap > 0)
            return torch.zeros_like(gap)

        if self._keys is None and transform_level() == self.level and self._may_note(site):
            with suppress(*_STOPS_A_RULE):
                site.rule(bend, *site.args, **site.keywords)
        return result
