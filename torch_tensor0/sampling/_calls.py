"""The calls of a process that work in chunks, on supplied noise, or over several ranks."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.modelling._definition import has_open_width
from torch_tensor0.modelling._parameters import as_parameter
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._library import native
from torch_tensor0.ops._modes import (
    is_differentiated,
    is_readable,
    may_be_differentiated_later,
    may_take_derivatives,
)
from torch_tensor0.sampling._across_jumps import across_jumps, mean_of
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._estimates import TORCH
from torch_tensor0.sampling._event_counts import events_that_never_come, moving_counts
from torch_tensor0.sampling._fused import Fused, fused_question
from torch_tensor0.sampling._host_output import draw_into
from torch_tensor0.sampling._model_jumps import hidden_in, may_move
from torch_tensor0.sampling._points import Located, Selection
from torch_tensor0.sampling._question import Function, Question
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling._slices import Pace, SlicedDraw
from torch_tensor0.sampling._twinned import can_have_twins, drawn_with_twins, with_twin_terms
from torch_tensor0.sampling._zero_rates import (
    Rates,
    rates_of,
    without_curvature_at_zero,
    without_slopes_at_zero,
)

# A chunk shares the budget with its gradient, with what f makes of it, and with the adjoint's scratch.
_BUDGET_SHARES = 4
# The kernel stores a path and its two twins, and those are then spliced with it.
_COPIES_WITH_TWINS = 5
# Path steps in a chunk, by device. A costlier program than the simplest runs each chunk in slices.
_MOST_STEPS = {"cpu": 1 << 28, "cuda": 1 << 35}


class Call(NamedTuple):
    """The paths that a user has asked for."""

    sampler: Sampler
    m: int
    first_path: int
    columns: Selection
    next_key: Callable[[], Tensor]  # It may advance a stream, so it is called once all else has been checked.
    noise: Any = None
    mesh: Any = None

    def begin(self) -> tuple[Draw, Ranks | None]:
        """The draw of all the paths, and the ranks that share it."""
        values, noise = self.sampler.values, self.noise
        ranks = None if self.mesh is None else Ranks(self.mesh, values.device)
        if noise is not None:
            draws, steps = self.sampler.definition.noise_shape()
            shape = (self.m, draws, steps)
            noise = as_parameter(values.owner, "noise", noise)
            allowed = (shape, (self.m, steps)) if draws == 1 else (shape,)
            if not isinstance(noise, Tensor) or noise.shape not in allowed:
                raise ValueError(
                    f"noise must have the shape (m, *noise_shape) = {shape}, got "
                    f"{tuple(getattr(noise, 'shape', ()))}."
                )
            noise = noise.to(values.device).reshape(shape)
        key = self.next_key() if ranks is None else ranks.shared(self.next_key())
        draw = self.sampler.draw(key, self.m, self.first_path)
        return draw._replace(noise=noise, noise_start=self.first_path), ranks

    def function_for(self, question: Question) -> Function | Fused:
        """What answers ``question``: the kernel if it can, and else the user's functions on stored paths."""
        if torch.compiler.is_compiling():  # The compiler makes the kernels of those.
            return question.answers
        fused = fused_question(self.sampler, question, self.columns, self.m)
        return question.answers if isinstance(fused, str) else fused

    def averaging(self, question: Question) -> Averaging:
        """How the answers to ``question`` on these paths are averaged."""
        kind, dtype = self.sampler.definition.variant.sampler, self.sampler.values.dtype
        return Averaging(TORCH, question, kind, len(self.sampler.batch), dtype, self.m, self.first_path)


def path_range(m: Any, first_path: Any, fewest: int) -> tuple[int, int]:
    """``m`` and ``first_path`` as ints, once they are known to be in range."""
    count = as_int_within("the number of paths m", m, fewest, native.MAX_PATH_INDEX)
    return count, as_int_within("first_path", first_path, 0, native.MAX_PATH_INDEX - count)


def drawn(sampler: Sampler, draw: Draw, columns: Selection) -> list[Any]:
    """The results and, for a scored draw, each path's log likelihood ratio up to the latest stored point."""
    outputs = sampler.run(draw, columns)
    if not draw.is_scored:
        return [sampler.result(outputs)]
    if isinstance(columns, Located):
        latest = outputs[-1].index_select(-1, columns.points.argmax(0, keepdim=True)).squeeze(-1)
    else:
        latest = outputs[-1][..., columns.index(max(columns)) if columns else -1]
    return [sampler.result(outputs[:-1]), latest]


def needs_scores(sampler: Sampler) -> bool:
    """Whether a mean has to come with the likelihood ratios of its paths, for the sake of a derivative."""
    return sampler.definition.can_be_scored() and (
        torch.compiler.is_compiling() or is_differentiated(sampler.inputs.values())
    )


def chunk_room(sampler: Sampler, whole: Draw, path_values: int) -> tuple[int, int]:
    """The budget of a chunk of ``whole``, and how many paths of ``path_values`` each fit in that."""
    share = max(whole.budget // _BUDGET_SHARES, 1)
    return share, share // max(sampler.batch.numel() * path_values * sampler.values.dtype.itemsize, 1)


def chunks_of(
    sampler: Sampler,
    f: Function | Fused,
    whole: Draw,
    columns: Selection,
    *,
    may_score: bool = False,
    report: Callable[[int], Any] | None = None,
    twins_for: int | None = None,
) -> Chunks:
    """``f`` of the paths of ``whole``, in chunks that fit its budget. ``report`` gets each one's count.

    With ``twins_for``, the number of paths in a mean, each chunk ends in its ``Twins``.
    """
    if not (callable(f) or isinstance(f, Fused)):
        raise TypeError(f"f must be a function of the paths, got {f!r}.")
    values, members = sampler.values, sampler.batch.numel()
    stored = None if isinstance(columns, Located) else columns
    is_scored = may_score and stored != [] and needs_scores(sampler)
    path_values = sum(f.sizes) + sampler.scratch() if isinstance(f, Fused) else sampler.path_values(stored)
    if twins_for is not None:
        path_values = _COPIES_WITH_TWINS * path_values + sampler.scratch()
    share, size = chunk_room(sampler, whole, path_values)
    longest = _MOST_STEPS[values.device.type] // max(members * values.n, 1)
    size = max(min(size, longest), 1)
    is_paced = whole.m > longest and whole.key.is_cuda and is_readable(whole.key)
    pace = Pace(values.device) if is_paced else None
    if not torch.compiler.is_compiling():
        whole = SlicedDraw(*whole)

    def draw(count: int, first: int) -> list[Any]:
        if pace:
            pace.wait()
        part = whole._replace(m=count, first_path=first, budget=share, is_scored=is_scored)
        if isinstance(f, Fused):
            found = f.by_path(sampler, part)
        elif twins_for is None:
            found = drawn(sampler, part, columns)
        else:
            found = drawn_with_twins(sampler, part, columns, twins_for)
        if report:
            report(count)
        return found

    return Chunks(None if isinstance(f, Fused) else f, draw, size, len(sampler.batch))


def chunks_for_mean(
    sampler: Sampler,
    f: Function | Fused,
    whole: Draw,
    columns: Selection,
    m: int,
    order: int | None,
    report: Callable[[int], Any] | None,
) -> Chunks:
    """``chunks_of`` for a mean over about ``m`` paths, with all that its derivatives of ``order`` need."""
    is_scored = columns != [] and needs_scores(sampler)
    if isinstance(f, Fused) or not (may_take_derivatives() or may_be_differentiated_later()):
        chunks = chunks_of(sampler, f, whole, columns, may_score=True, report=report)
        return without_curvature_at_zero(chunks, sampler) if is_scored and order != 1 else chunks
    hidden = hidden_in(sampler.definition)
    rates = rates_of(sampler) if is_scored else Rates([], [], False)
    has_jumps = any([may_move(x) for each in hidden if each.order == 1 for x in each.among(sampler.inputs)])
    needs_twins = has_jumps or len(rates.zero) > 0 or rates.needs_twins
    has_twins = needs_twins and order != 2 and can_have_twins(sampler, columns)
    twins_for = m if has_twins else None
    chunks = chunks_of(sampler, f, whole, columns, may_score=True, report=report, twins_for=twins_for)
    quiet = chunks_of(sampler, f, whole, columns, may_score=True, twins_for=twins_for) if report else chunks

    for_nudge = sampler.for_nudge if torch.compiler.is_compiling() else cache(sampler.for_nudge)

    def nudged(count: int, first: int, nudge: int) -> Any:
        budget = chunk_room(sampler, whole, 1)[0]
        part = whole._replace(m=count, first_path=first, budget=budget, nudge=nudge)
        part = part if torch.compiler.is_compiling() else SlicedDraw(*part)
        return drawn(for_nudge(nudge), part, columns)[0]

    if has_twins:  # They give first derivatives only.
        unserved = [each._replace(order=2) for each in hidden] + rates.hidden(sampler)
        mean = mean_of(sampler, whole, m, order, unserved)._replace(has_twins=has_jumps)
        return with_twin_terms(across_jumps(chunks, quiet, nudged, mean), f)
    if sampler.definition.untraced:
        # The steps must see a whole chunk, so it is no more than they take at once.
        chunks = chunks._replace(
            size=min(chunks.size, sampler.paths_at_once(chunk_room(sampler, whole, 1)[0]))
        )
    unserved = hidden + moving_counts(sampler) + events_that_never_come(sampler)
    chunks = across_jumps(chunks, quiet, nudged, mean_of(sampler, whole, m, order, unserved))
    return without_slopes_at_zero(chunks, sampler, rates)


def sample_par(call: Call, out: Any) -> Any:
    """The paths of ``call``: in the tensors ``out`` on the host, over a mesh, or on supplied noise."""
    sampler = call.sampler
    if out is not None and call.mesh is not None:
        raise ValueError("sample_par takes out or mesh, but not both.")
    if (out is not None or call.mesh is not None) and has_open_width(sampler.definition, sampler.values):
        what = "out" if call.mesh is None else "mesh"
        raise ValueError(f"{sampler.values.owner}: {what} needs results of a known width. Give max_events.")
    whole, ranks = call.begin()
    if out is not None:
        chunks = chunks_of(sampler, lambda paths: paths, whole, call.columns)
        return draw_into(out, chunks, whole)
    count, before = ranks.share(call.m) if ranks else (call.m, 0)
    (paths,) = drawn(sampler, whole._replace(m=count, first_path=call.first_path + before), call.columns)
    return ranks.distributed(paths, len(sampler.batch), call.m) if ranks else paths


def sample_map(call: Call, f: Function) -> Any:
    whole, ranks = call.begin()
    chunks = chunks_of(call.sampler, f, whole, call.columns)
    count, before = ranks.share(call.m) if ranks else (call.m, 0)
    (results,) = chunks.map(count, call.first_path + before, count)
    return ranks.distributed(results, chunks.axis, call.m) if ranks else results
