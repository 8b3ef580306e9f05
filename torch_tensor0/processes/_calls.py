"""The calls of a process that work in chunks, on supplied noise, or over several ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.modelling._parameters import as_parameter
from torch_tensor0.ops._modes import is_differentiated, is_readable
from torch_tensor0.processes._points import Located, Selection
from torch_tensor0.sampling._chunks import Chunks
from torch_tensor0.sampling._estimates import MULTIPLES, Estimate, check_multiple
from torch_tensor0.sampling._expectation import BATCHES, Target, expectation_of, greeks_of, progress_bar
from torch_tensor0.sampling._host_output import draw_into
from torch_tensor0.sampling._ranks import Ranks
from torch_tensor0.sampling._slices import Pace, SlicedDraw

if TYPE_CHECKING:
    from torch_tensor0.processes._process import Process

# A chunk shares the budget with its gradient, with what f makes of it, and with the adjoint's scratch.
_BUDGET_SHARES = 4
# Path steps in a chunk, by device. A costlier program than the plainest runs each chunk in slices.
_MOST_STEPS = {"cpu": 1 << 28, "cuda": 1 << 35}
Function = Callable[[Any], Any]


def _begun(
    process: Process, m: int, first: int, key: Any, noise: Any, mesh: Any
) -> tuple[Draw, Ranks | None]:
    ranks = None if mesh is None else Ranks(mesh, process.device)
    if noise is not None:
        shape, noise = (m, *process.noise_shape), as_parameter(type(process).__name__, "noise", noise)
        if not isinstance(noise, Tensor) or noise.shape not in (shape, *[shape[::2]] * (shape[1] == 1)):
            raise ValueError(
                f"noise must have the shape (m, *noise_shape) = {shape}, got "
                f"{tuple(getattr(noise, 'shape', ()))}."
            )
        noise = noise.to(process.device).reshape(shape)
    draw = process._draw(key, m, first)._replace(noise=noise, noise_start=first)
    return draw if ranks is None else draw._replace(key=ranks.shared(draw.key)), ranks


def _require_fixed_width(process: Process, what: str) -> None:
    if has_open_width(process):
        raise ValueError(f"{type(process).__name__}: {what} needs results of a known width. Give max_events.")


def has_open_width(process: Process) -> bool:
    return hasattr(process, "t_max") and process.max_events is None


def can_be_scored(process: Process) -> bool:
    """Whether it has counts or choices whose chances the kernel knows."""
    return bool(process._variations) and process._outline(process._variant._replace(is_scored=True))[3]


def drawn(process: Process, inputs: Tables, batch: torch.Size, draw: Draw, columns: Selection) -> list[Any]:
    """The results and, if it is scored, each path's log likelihood ratio up to the latest stored point."""
    outputs = process._run(inputs, batch, draw, columns)
    if not draw.is_scored:
        return [process._results_of(outputs)]
    if isinstance(columns, Located):
        latest = outputs[-1].index_select(-1, columns.points.argmax(0, keepdim=True)).squeeze(-1)
    else:
        latest = outputs[-1][..., columns.index(max(columns)) if columns else -1]
    return [process._results_of(outputs[:-1]), latest]


def _with_values_in_front(process: Process, inputs: Tables, paths: Tensor) -> Tables:
    """The inputs under which the first paths have the ``PerPath`` values of these ``paths``."""
    moved = {}
    for name in process._variant.per_path:
        values = inputs[name].unflatten(-1, (process._shapes[name][0], -1))
        moved[name] = torch.cat([values.index_select(-2, paths), values[..., len(paths) :, :]], -2).flatten(
            -2
        )
    return {**inputs, **moved}


def chunks_of(
    process: Process,
    f: Function,
    whole: Draw,
    columns: Selection,
    *,
    may_score: bool = False,
    report: Callable[[int], Any] | None = None,
    values_of: Tensor | None = None,
) -> Chunks:
    """``values_of`` names the paths whose ``PerPath`` values these take, if not their own."""
    if not callable(f):
        raise TypeError(f"f must be a function of the paths, got {f!r}.")
    inputs, batch = process._inputs()
    if values_of is not None:
        inputs = _with_values_in_front(process, inputs, values_of)
    stored = None if isinstance(columns, Located) else columns
    is_scored = (
        may_score
        and stored != []
        and can_be_scored(process)
        and (torch.compiler.is_compiling() or is_differentiated(inputs.values()))
    )
    share = max(process.batch_budget // _BUDGET_SHARES, 1)
    path_bytes = batch.numel() * process._path_values(stored) * process.dtype.itemsize
    longest = _MOST_STEPS[process.device.type] // max(batch.numel() * process.n, 1)
    size = max(min(share // max(path_bytes, 1), longest), 1)
    pace = (
        Pace(process.device) if whole.m > longest and whole.key.is_cuda and is_readable(whole.key) else None
    )
    if not torch.compiler.is_compiling():
        whole = SlicedDraw(*whole)

    def draw(count: int, first: int) -> list[Any]:
        if pace:
            pace.wait()
        found = drawn(
            process,
            inputs,
            batch,
            whole._replace(m=count, first_path=first, budget=share, is_scored=is_scored),
            columns,
        )
        if report:
            report(count)
        return found

    return Chunks(f, draw, size, len(batch))


def sample_par(
    process: Process, m: int, first: int, columns: Selection, key: Any, noise: Any, out: Any, mesh: Any
) -> Any:
    if out is not None and mesh is not None:
        raise ValueError("sample_par takes out or mesh, but not both.")
    if out is not None or mesh is not None:
        _require_fixed_width(process, "out" if mesh is None else "mesh")
    whole, ranks = _begun(process, m, first, key, noise, mesh)
    if out is not None:
        chunks = chunks_of(process, lambda paths: paths, whole, columns)
        return draw_into(
            out, lambda *span: chunks.draw(*span)[0], m, first, chunks.size, chunks.axis, process.device
        )
    (inputs, batch), (count, before) = process._inputs(), ranks.share(m) if ranks else (m, 0)
    paths = process._results_of(
        process._run(inputs, batch, whole._replace(m=count, first_path=first + before), columns)
    )
    return ranks.distributed(paths, len(batch), m) if ranks else paths


def sample_map(
    process: Process, f: Function, m: int, first: int, columns: Selection, key: Any, noise: Any, mesh: Any
) -> Any:
    whole, ranks = _begun(process, m, first, key, noise, mesh)
    chunks, (count, before) = chunks_of(process, f, whole, columns), ranks.share(m) if ranks else (m, 0)
    (results,) = chunks.map(count, first + before, count)
    return ranks.distributed(results, chunks.axis, m) if ranks else results


def expectation(
    process: Process,
    f: Function,
    m: int,
    first: int,
    columns: Selection,
    key: Any,
    noise: Any,
    mesh: Any,
    stderr: float | None,
    progress: bool,
) -> Estimate:
    check_multiple("expectation", sampler := process._variant.sampler, m, first)
    if stderr is not None and (isinstance(stderr, str) or not stderr > 0):
        raise ValueError(f"expectation: target_stderr must be a number above 0, got {stderr!r}.")
    are_alike = noise is None and not process._variant.per_path
    target = None if stderr is None else Target(float(stderr), may_stop_early=are_alike)
    whole, ranks = _begun(process, m, first, key, noise, mesh)
    is_shown, share = progress and (ranks is None or ranks.rank == 0), m // (ranks.size if ranks else 1)
    with progress_bar(is_shown, share) as report:
        chunks = chunks_of(process, f, whole, columns, may_score=True, report=report)
        return expectation_of(chunks, sampler, process.dtype, m, first, target, ranks)


def greeks(
    process: Process,
    f: Function,
    m: int,
    wrt: Sequence[Tensor],
    columns: Selection,
    key: Any,
    mesh: Any,
    progress: bool,
) -> tuple[Estimate, tuple[Estimate, ...]]:
    tensors = [wrt] if isinstance(wrt, Tensor) else list(wrt)
    if not tensors or not all(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors):
        raise ValueError(f"greeks: wrt must list tensors that require a gradient, got {wrt!r}.")
    sampler, has_own_values = process._variant.sampler, bool(process._variant.per_path)
    if has_own_values:
        check_multiple("greeks", sampler, m, 0)
    whole, ranks = _begun(process, m, 0, key, None, mesh)
    # Each batch has a key of its own, far along the stream, as Sobol points of one key are not independent.
    offsets = torch.arange(2, device=whole.key.device) << 40
    multiple = MULTIPLES[sampler]

    def estimate(number: int, count: int, values_of: Tensor | None) -> Estimate:
        draw = whole._replace(key=whole.key + number * offsets, m=count)
        chunks = chunks_of(process, f, draw, columns, may_score=True, values_of=values_of)
        return expectation_of(chunks, sampler, process.dtype, count, 0, None, ranks)

    if has_own_values:
        with torch.no_grad():
            price = estimate(0, m, None)
        # The values may be sorted or periodic. Dealt at random, each batch's are a fair sample of them all.
        each, spare = divmod(m // multiple, BATCHES)
        counts = [(each + (number < spare)) * multiple for number in range(BATCHES if each else spare)]
        lots = Draw(whole.key + BATCHES * offsets, m, 0, torch.float64, whole.budget).normals(1)
        hands: Sequence[Tensor | None] = lots.flatten().argsort(stable=True).split(counts)
    else:
        counts = [-(-m // (BATCHES * multiple)) * multiple] * BATCHES
        hands = [None] * BATCHES

    with progress_bar(progress and (ranks is None or ranks.rank == 0), sum(counts)) as report:

        def batch(number: int) -> Tensor:
            mean = estimate(number, counts[number], hands[number]).mean
            if report:
                report(counts[number])
            return mean

        mean, *slopes = greeks_of(batch, counts, tensors)
    return price if has_own_values else mean, tuple(slopes)
