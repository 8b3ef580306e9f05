"""Laws that the kernel does not know, drawn by torch as a function of the key, the path and the event."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from torch_tensor0.engine.ir._nudges import site_apart
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._independent import uniform
from torch_tensor0.modelling.sources._distributions import OwnDistribution, with_tensors
from torch_tensor0.modelling.sources._seeded_samplers import BLOCK, seeded_blocks
from torch_tensor0.ops._distributions import shallow_copy, up_to_date
from torch_tensor0.ops._modes import has_derivative, is_real_tensor, outside_transforms

# A law without a quantile function is drawn in blocks of paths and events, each under a seed of its own.
_BLOCK_PATHS, _BLOCK_EVENTS = BLOCK


def _mapped(value: Any, function: Callable[[str, Tensor], Tensor], name: str) -> Any:
    """A copy of a distribution with ``function`` of each tensor that it holds."""
    if isinstance(value, Tensor):
        return function(name, value)
    if isinstance(value, list):
        return [_mapped(item, function, name) for item in value]
    if not isinstance(value, Distribution | Transform):
        return value
    if isinstance(value, OwnDistribution):
        return with_tensors(value, lambda field, tensor: function(f"{name}.{field}", tensor))
    twin = shallow_copy(value)
    for field, item in list(vars(twin).items()):
        vars(twin)[field] = _mapped(item, function, name if field[0] == "_" else f"{name}.{field}")
    return twin


def moved_law(law: Any, device: torch.device) -> Any:
    """``law`` as its tensors are now, on ``device`` and in float64."""
    return _mapped(
        up_to_date(law), lambda _, x: x.to(device, torch.float64 if x.is_floating_point() else None), ""
    )


def has_mean(law: Any) -> bool:
    try:
        return isinstance(law, Distribution) and bool(law.mean.isfinite())
    except NotImplementedError:
        return False


def _tensors_of(law: Any, name: str) -> list[tuple[str, Tensor]]:
    found = []

    def note(field: str, tensor: Tensor) -> Tensor:
        found.append((field, tensor))
        return tensor

    _mapped(law, note, name)
    return found


def refuse_derivatives(law: Any, name: str, reason: str) -> None:
    if fields := [field for field, tensor in _tensors_of(law, name) if has_derivative(tensor)]:
        raise NotImplementedError(
            f"Cannot differentiate with respect to {', '.join(fields)}: {reason}. Detach it."
        )


def _has_quantiles(law: Any, like: Tensor) -> bool:
    if not isinstance(law, Distribution):
        return False
    try:
        return law.icdf(like.new_full((), 0.5, dtype=torch.float64)) is not None
    except NotImplementedError:
        return False


def torch_draws(law: Any, name: str, draw: Draw, count: int, site: int) -> Tensor:
    """The first ``count`` values of each path: ``(m, count)`` in float64. More or fewer paths change none."""
    if _has_quantiles(moved := moved_law(law, draw.key.device), draw.key):
        return moved.icdf(draw._replace(dtype=torch.float64).independent(uniform, {}, count, site))
    if draw.m == 0 or count == 0:
        return draw.key.new_zeros((draw.m, count), dtype=torch.float64)
    words = [int(word) % 2**64 for word in draw.key]
    site = site_apart(site, draw.nudge)  # What cannot be nudged is drawn anew.
    if not isinstance(law, Distribution):
        return _in_blocks(seeded_blocks(law, law, name, draw.key.device), words, draw, count, site)
    if not law.has_rsample:
        refuse_derivatives(law, name, f"{type(law).__name__} has no rsample")
    # Some of torch's samplers cannot run under torch.func, even when nothing of theirs is being transformed.
    is_constant = all(
        is_real_tensor(tensor) and not has_derivative(tensor) for _, tensor in _tensors_of(law, name)
    )
    with outside_transforms() if is_constant else contextlib.nullcontext():
        moved = moved_law(law, draw.key.device)
        sample = moved.rsample if law.has_rsample else moved.sample
        return _in_blocks(seeded_blocks(law, sample, name, draw.key.device), words, draw, count, site)


def _in_blocks(
    seeded: Callable[[int], Tensor], words: list[int], draw: Draw, count: int, site: int
) -> Tensor:
    def block(row: int, column: int) -> Tensor:
        seed = np.random.SeedSequence([*words, site, row, column]).generate_state(1, np.uint64)
        return seeded(int(seed[0]))[:, : count - column * _BLOCK_EVENTS]

    first, skipped = divmod(draw.first_path, _BLOCK_PATHS)
    rows = range(first, first + math.ceil((skipped + draw.m) / _BLOCK_PATHS))
    columns = range(math.ceil(count / _BLOCK_EVENTS))
    whole = torch.cat([torch.cat([block(row, column) for column in columns], 1) for row in rows])
    return whole[skipped : skipped + draw.m]


def torch_waits(law: Any, name: str, draw: Draw, count: int, site: int) -> Tensor:
    waits = torch_draws(law, name, draw, count, site)
    if not (waits > 0).all():
        raise ValueError(
            f"{name} must give waits above 0, but gave {waits.min().item()}. Choose a positive law."
        )
    return waits
