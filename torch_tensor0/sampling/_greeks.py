"""The derivatives of an expectation with their errors: from one run if possible, and else in batches."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.sampling._averaging import Averaging
from torch_tensor0.sampling._calls import Call
from torch_tensor0.sampling._derivatives import Derivatives, Estimator
from torch_tensor0.sampling._differences import differences_for
from torch_tensor0.sampling._estimates import (
    MULTIPLES,
    TORCH,
    Estimate,
    check_multiple,
)
from torch_tensor0.sampling._expectation import check_shares, progress_bar
from torch_tensor0.sampling._fused import Fused
from torch_tensor0.sampling._in_batches import derivatives_by_batch, greeks_in_batches
from torch_tensor0.sampling._one_run import ByReplicate, OneRun
from torch_tensor0.sampling._question import Question
from torch_tensor0.sampling._replicates import estimate_from_replicates
from torch_tensor0.sampling._sums import error_from_units, has_single_units, in_dtype

Shapes = list[tuple[int, ...]]


def greeks(call: Call, question: Question, derivatives: Derivatives, progress: bool) -> Any:
    """The result of ``Process.greeks``. Gradients must be enabled."""
    variant = call.sampler.definition.variant
    kind, per_path = variant.sampler, variant.per_path
    multiple = MULTIPLES[kind]
    if not (per_path or variant.resumes) and call.noise is None:
        call = call._replace(m=call.m + -call.m % multiple)
    check_multiple("greeks", kind, call.m, call.first_path)
    f = call.function_for(question)
    whole, ranks = call.begin()
    members = check_shares("greeks", call.m, multiple, ranks)
    with progress_bar(progress and (ranks is None or ranks.rank == 0), call.m // members) as report:
        if isinstance(f, Fused) and (run := _one_run(call, f, whole, derivatives)):
            return _from_one_run(call, f, derivatives, run(ranks, report))
        return greeks_in_batches(call, question, f, whole, derivatives, ranks, report)


def derivatives_by_replicate(call: Call, question: Question, derivatives: Derivatives) -> list[Tensor]:
    """For each payoff in turn, its first derivatives with a last axis of replicates.

    The paths must be independent or antithetic, and fill the replicates evenly.
    """
    f = call.function_for(question)
    whole, _ = call.begin()
    if not (isinstance(f, Fused) and (run := _one_run(call, f, whole, derivatives))):
        return derivatives_by_batch(call, question, f, whole, derivatives)
    found = run(None, None)
    array_shapes, slope_shapes = _shapes(call, f, derivatives, found)
    slopes = _blocks(found.table, array_shapes + array_shapes + slope_shapes)[2 * len(array_shapes) :]
    return [slopes[place] for place in found.places]


def _one_run(call: Call, fused: Fused, whole: Draw, derivatives: Derivatives) -> OneRun | None:
    is_real = not any([tensor.is_complex() for tensor in derivatives.wrt])
    if derivatives.order != 1 or not is_real or call.sampler.definition.variant.per_path:
        return None
    differences = differences_for(call.sampler, fused, whole, call.columns, whole.m, derivatives)
    run = OneRun(call.sampler, fused, whole, derivatives, differences)
    return run if run.is_possible else None


def _shapes(call: Call, fused: Fused, derivatives: Derivatives, found: ByReplicate) -> tuple[Shapes, Shapes]:
    """The shapes of the blocks in ``found``: those of the arrays, and those of the derivatives."""
    payoffs = fused.question.payoff_count
    array_shapes = [(*call.sampler.batch, *shape) for shape in fused.ending.shapes]
    leading = array_shapes[:payoffs] if derivatives.is_jacobian else [()] * payoffs
    wanted = [(*shape, *tensor.shape) for shape in leading for tensor in derivatives.wrt]
    return array_shapes, [shape for _, shape in sorted(zip(found.places, wanted, strict=True))]


def _from_one_run(call: Call, fused: Fused, derivatives: Derivatives, found: ByReplicate) -> Any:
    question, batch, wrt = fused.question, call.sampler.batch, derivatives.wrt
    averaging, payoffs = call.averaging(question), question.payoff_count
    array_shapes, slope_shapes = _shapes(call, fused, derivatives, found)
    dtypes = fused.dtypes(averaging.dtype)
    if question.controls:
        prices, slopes = _with_controls(found, array_shapes, slope_shapes, averaging, batch)
    else:
        dtype = reduce(torch.promote_types, {*dtypes, *[tensor.dtype for tensor in wrt]})
        prices, slopes = _all_at_once(found, array_shapes, slope_shapes, averaging, dtype)
    prices = list(map(in_dtype, prices, dtypes))
    slopes = [_like(slopes[place], tensor) for place, tensor in zip(found.places, wrt * payoffs, strict=True)]
    lists = [slopes[start : start + len(wrt)] for start in range(0, len(slopes), len(wrt))]
    return derivatives.arranged(question, prices, lists)


def _all_at_once(
    found: ByReplicate, price_shapes: Shapes, slope_shapes: Shapes, averaging: Averaging, dtype: torch.dtype
) -> tuple[list[Estimate], list[Estimate]]:
    """The estimates of the prices and of the slopes. It takes as many launches for any number of them."""
    mean, stderr = estimate_from_replicates(TORCH, found.table, found.counts)
    entries = sum(map(math.prod, price_shapes))
    sizes = [entries, entries, mean.shape[0] - 2 * entries]
    price, square, slope = mean.split_with_sizes(sizes)
    price_error, _, slope_error = stderr.split_with_sizes(sizes)
    if has_single_units(averaging, found.counts):
        price_error = error_from_units(price, square, sum(found.counts), price_error)
    shapes = price_shapes + slope_shapes
    parts = _blocks(torch.cat([price, slope, price_error, slope_error]).to(dtype), shapes + shapes)
    estimates = list(map(Estimate, parts[: len(shapes)], parts[len(shapes) :]))
    return estimates[: len(price_shapes)], estimates[len(price_shapes) :]


def _with_controls(
    found: ByReplicate, array_shapes: Shapes, slope_shapes: Shapes, averaging: Averaging, batch: torch.Size
) -> tuple[list[Estimate], list[Estimate]]:
    """The estimates of the prices and of the slopes, each corrected by the controls."""
    payoffs, arrays = averaging.question.payoff_count, len(array_shapes)
    blocks = _blocks(found.table, array_shapes + array_shapes + slope_shapes)
    estimator = Estimator(averaging, blocks[payoffs:arrays], found.counts, batch)
    return list(map(estimator, blocks[:payoffs])), list(map(estimator, blocks[2 * arrays :]))


def _blocks(rows: Tensor, shapes: Shapes) -> Sequence[Tensor]:
    """``rows`` cut along its first axis into blocks of these ``shapes``."""
    if not any(shapes):  # For speed: one call makes all the views.
        return rows.unbind()
    parts = rows.split_with_sizes([math.prod(shape) for shape in shapes])
    return [part.reshape((*shape, *rows.shape[1:])) for part, shape in zip(parts, shapes, strict=True)]


def _like(estimate: Estimate, tensor: Tensor) -> Estimate:
    """``estimate`` with the dtype and the device of ``tensor``."""
    mean, stderr = estimate
    if mean.dtype == tensor.dtype and mean.device == tensor.device:
        return estimate
    return Estimate(mean.to(tensor), stderr.to(tensor))
