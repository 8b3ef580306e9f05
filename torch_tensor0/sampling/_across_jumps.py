"""Chunks of a function in PyTorch, whose mean has the derivatives of the expectation. See ``windows``."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.ir._nudges import NUDGES
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._independent import uniform
from torch_tensor0.engine.tracing._record import tensors_among
from torch_tensor0.modelling._variant import JUMPS
from torch_tensor0.ops._calls import call_past_dynamo
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._pytrees import tree_flatten, tree_map, tree_unflatten
from torch_tensor0.ops._watching import is_traced
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._error_slopes import tripwire
from torch_tensor0.sampling._expectation import PATHS_PER_RUN
from torch_tensor0.sampling._model_jumps import Hidden
from torch_tensor0.sampling._payoffs import result_by_path
from torch_tensor0.sampling._sampler import Sampler
from torch_tensor0.sampling.windows._estimator import Chunk, with_jump_terms
from torch_tensor0.sampling.windows._generators import drawing_from_states, random_states
from torch_tensor0.sampling.windows._own_noise import OwnNoise
from torch_tensor0.sampling.windows._passes import TruePass, Unserved
from torch_tensor0.sampling.windows._pilot import Pilot, Widths, sample_size
from torch_tensor0.sampling.windows._refusals import resting_on
from torch_tensor0.sampling.windows._stepped import watching_steps
from torch_tensor0.sampling.windows._watcher import Watcher
from torch_tensor0.sampling.windows._widths import relative_width

# The flips draw from a key this far along the stream from that of the paths.
_KEY_OFFSET = 3 << 50
# What a compiled chunk misses can move a mean of so many chunks by a few of its standard errors at most.
_FEW_CHUNKS = 4

# The paths of a chunk, from their count, the first of them, and the number of a nudge.
Nudged = Callable[[int, int, int], Any]


class Mean(NamedTuple):
    """What the estimator of jumps must know of the whole mean, while it sees one chunk."""

    whole: Draw
    m: int  # The paths that it is expected to take, which set the widths.
    sampler: str
    order: int | None  # That of the derivatives, if it is known.
    is_stepped: bool  # The model calls functions of the user's in PyTorch.
    breaks_graphs: bool  # No compiled graph can hold a draw, so none could drop the nudged ones either.
    hidden: list[Hidden]
    movers: list[Tensor]  # For each of those, a sum of the inputs that move it.
    has_twins: bool = False  # Twins give the terms of jumps in the kernel.


def mean_of(sampler: Sampler, whole: Draw, m: int, order: int | None, hidden: list[Hidden]) -> Mean:
    definition = sampler.definition
    hidden = [each for each in hidden if each.inputs and each.order <= (order or 2)]
    movers = [resting_on(each.among(sampler.inputs)) for each in hidden]
    kind, is_stepped = definition.variant.sampler, bool(definition.untraced)
    has_torch_jumps = any([port.name == JUMPS for source in definition.sources for port in source.ports])
    breaks_graphs = is_stepped or kind == "sobol" or has_torch_jumps
    return Mean(whole, m, kind, order, is_stepped, breaks_graphs, hidden, movers)


def _note_hidden(true: TruePass, hidden: Sequence[Any], movers: list[Tensor], parts: list[Tensor]) -> None:
    for (order, opcode, place, part, _, needs_infinity), mover in zip(hidden, movers, strict=True):
        is_due = parts[0].isinf().any() if needs_infinity else None
        unserved = Unserved([mover], order, opcode, place, is_due)
        true.cannot_serve(unserved, None if part is None else parts[part])


def across_jumps(chunks: Chunks, quiet: Chunks, nudged: Nudged, mean: Mean) -> Chunks:
    """``chunks``, whose results carry the terms of their jumps and kinks. ``quiet`` reports no progress.

    ``nudged`` gives the same paths on nudged draws. It is called only where a term needs them.
    """
    chunks = chunks._replace(has_tripwire=mean.order is None)  # Only expectation has errors with slopes.
    if torch.compiler.is_dynamo_compiling() and not mean.breaks_graphs:
        return chunks._replace(f=None, draw=partial(_traced_chunk, chunks, nudged, mean))
    return _eager(chunks, quiet, nudged, mean)


def _seeds(whole: Draw, count: int, first: int) -> Tensor:
    key = whole.key + torch.arange(2, device=whole.key.device) * _KEY_OFFSET
    return Draw(key, count, first, torch.float64, whole.budget).independent(uniform, {}, 1, 0)[:, 0]


def _checked(chunks: Chunks, call: Callable[[], Any], paths: Any, count: int) -> Any:
    """``call()``, which gives ``f(paths)``, once it is known to have one result for each path."""
    f = chunks.f
    assert f is not None
    return result_by_path(
        lambda given: call() if given is paths else f(given), paths, chunks.axis, count, Tensor
    )


def _for_each_path(zero: Tensor, axis: int, count: int) -> Tensor:
    return zero.expand(*[1] * axis, count)


@never_compiled
def _eager(chunks: Chunks, quiet: Chunks, nudged: Nudged, mean: Mean) -> Chunks:
    f, whole, device = chunks.f, mean.whole, mean.whole.key.device
    assert f is not None

    def watching(watcher: Watcher) -> Any:
        return watching_steps(watcher) if mean.is_stepped else nullcontext()

    def drawn(source: Chunks, watcher: Watcher, first: int) -> list[Any]:
        with watching(watcher):
            return source.draw(watcher.count, first)

    def answers(watcher: Watcher, paths: Any) -> Any:
        return watcher.follow(partial(f, paths), tensors_among([paths]))

    def from_the_start(watcher: Watcher, done: int) -> Any:
        return answers(watcher, drawn(quiet, watcher, whole.first_path + done)[0])

    def under_a_nudge(first: int, watcher: Watcher, nudge: int) -> None:
        with drawing_from_states(random_states(device)):  # Later chunks must draw what they would without it.
            with watching(watcher):
                paths = nudged(watcher.count, first, nudge)
            answers(watcher, paths)

    relative = relative_width(mean.m, mean.sampler)
    pilot = Pilot(relative, chunks.axis, from_the_start, whole.m, chunks.size, device)

    looks_inside = True  # It slows each operator, so it ends with a chunk that shows nothing.

    @never_compiled
    def chunk(count: int, first: int) -> list[Any]:
        nonlocal looks_inside
        widths = Widths(relative, chunks.axis, pilot.size) if count == whole.m else pilot
        noise = OwnNoise(partial(under_a_nudge, first), count, mean.m, widths)
        states = random_states(device)
        true = TruePass(
            count,
            mean.order,
            noise.of_kink,
            looks_inside=looks_inside and not is_traced(),
            tries_operators=looks_inside,
        )
        paths, *others = drawn(chunks, true, first)
        steps_jump, calls = bool(true.sites), true.calls.copy()
        if mean.is_stepped and not steps_jump:
            states = random_states(device)
        parts, structure = tree_flatten(paths)
        true.keep(parts)
        _note_hidden(true, mean.hidden, mean.movers, parts)

        def repeat(watcher: Watcher) -> Any:
            with drawing_from_states(true.generators | states):
                if steps_jump:
                    return from_the_start(watcher, first - whole.first_path)
                watcher.calls.update(calls)
                return answers(watcher, tree_unflatten(true.paths, structure))

        results = _checked(chunks, partial(answers, true, paths), paths, count)
        looks_inside = true.has_unwatched_breaks
        seeds = partial(_seeds, whole, count, first)
        results, has_jumps = with_jump_terms(
            results, true, Chunk(chunks.axis, whole.dtype, widths, noise, seeds, repeat, mean.has_twins)
        )
        if chunks.has_tripwire:
            zero = tripwire(results) if has_jumps else whole.key.new_zeros((), dtype=torch.float32)
            others = [_for_each_path(zero, chunks.axis, count), *others]
        return [results, *others]

    return chunks._replace(f=None, draw=chunk)


def _traced_chunk(chunks: Chunks, nudged: Nudged, mean: Mean, count: int, first: int) -> list[Any]:
    """One chunk while Dynamo traces. It has no pilot, since a graph is for one size: it measures itself."""
    f, whole = chunks.f, mean.whole
    assert f is not None
    paths, *others = chunks.draw(count, first)
    parts, structure = tree_flatten(paths)

    def averageable(value: Any) -> Any:
        is_whole = isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
        return value.to(whole.dtype) if is_whole or getattr(value, "itemsize", 4) < 4 else value

    def answers(*args: Tensor) -> Any:
        # Each argument is used, so that the graph keeps it. The function may write to its copy of the paths.
        _, _, *copies = [arg.clone() for arg in args]
        results = tree_map(averageable, f(tree_unflatten(copies[: len(parts)], structure)))
        return args[0].new_zeros((), dtype=torch.float32), results

    hidden = tuple([tuple(each) for each in mean.hidden])
    options = {
        "axis": chunks.axis,
        "sampler": mean.sampler,
        "order": mean.order,
        "leaves": len(parts),
        "hidden": hidden,
        "has_twins": mean.has_twins,
        "has_many_chunks": mean.m > _FEW_CHUNKS * min(chunks.size, PATHS_PER_RUN),
    }
    m = torch.full((), mean.m, dtype=torch.float32, device=whole.key.device)
    # Dynamo cannot know whether they are needed. If no jump moves, the compiler drops them as dead code.
    nudged_parts = [part for nudge in NUDGES for part in tree_flatten(nudged(count, first, nudge))[0]]
    args = (_seeds(whole, count, first), m, *parts, *nudged_parts, *mean.movers)
    zero, results = call_past_dynamo(_watched, options, answers, *args)
    if chunks.has_tripwire:
        others = [_for_each_path(zero, chunks.axis, count), *others]  # Dynamo 2.11 unpacks into a tuple.
    return [_checked(chunks, lambda: results, paths, count), *others]


def _watched(
    graph: Callable[..., Any],
    axis: int,
    sampler: str,
    order: int | None,
    leaves: int,
    hidden: Sequence[Any],
    has_twins: bool,
    has_many_chunks: bool,
) -> Callable[..., Any]:
    """The ``graph`` of a traced chunk's answers, with the terms of its jumps and kinks.

    Its first result is no answer. It is a zero, which here becomes a ``tripwire``.
    """

    def run(*args: Any) -> Any:
        seeds, m, *others = tensors_among(args)
        given = iter(others)
        by_nudge = [list(islice(given, leaves)) for _ in (0, *NUDGES)]
        movers = list(islice(given, len(hidden)))
        paths, count = by_nudge[0], seeds.shape[0]

        def present_states() -> dict[torch.Generator, Tensor]:
            return {} if torch.compiler.is_compiling() else random_states(seeds.device)

        def under_a_nudge(watcher: Watcher, nudge: int) -> None:
            own = by_nudge[nudge]
            in_place_of = {id(path): other for path, other in zip(paths, own, strict=True)}
            with drawing_from_states(present_states()):
                watcher.follow(partial(graph, *[in_place_of.get(id(arg), arg) for arg in args]), own)

        widths = Widths(relative_width(m, sampler), axis, sample_size(count))
        noise = OwnNoise(under_a_nudge, count, m, widths)
        true = TruePass(count, order, noise.of_kink, looks_inside=False, tries_operators=True)
        _note_hidden(true, hidden, movers, paths)
        states = present_states()

        def repeat(watcher: Watcher) -> Any:
            with drawing_from_states(true.generators | states):
                return watcher.follow(partial(graph, *args), paths)[1:]

        zero, *results = true.follow(partial(graph, *args), paths)
        chunk = Chunk(axis, paths[0].dtype, widths, noise, lambda: seeds, repeat, has_twins)
        chunk = chunk._replace(is_isolated=True, is_one_of_many=has_many_chunks)
        results, has_jumps = with_jump_terms(results, true, chunk)
        return tripwire(results) if has_jumps else zero, *results

    return run
