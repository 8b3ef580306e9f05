"""Normals from scrambled Sobol points, ordered by a Brownian bridge.

Path i is point i // REPLICATES of replicate i % REPLICATES. Each replicate has its own scrambling by torch,
and a digital shift from the key, which makes the replicates independent and each of their points uniform.
A draw with a ``replicate_span`` has the same points, sorted by replicate. It must lie within one of them.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._independent import uniform
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._modes import outside_traces

REPLICATES = 32
_BITS = 30
# The last site, which no model reaches.
_SHIFT_SITE = 2**16 - 1
# A CPU makes this many normals at a time, so that the passes over them stay in cache.
_HOST_BLOCK = 1 << 19


@lru_cache(maxsize=8)
def _directions(dimension: int, device: torch.device) -> Tensor:
    """The scrambled direction numbers, of shape (bit, replicate, dimension)."""
    with outside_traces(), torch.inference_mode(False), torch.device("cpu"):
        numbers = [SobolEngine(dimension, scramble=True, seed=seed).sobolstate for seed in range(REPLICATES)]
        return torch.stack(numbers).permute(2, 0, 1).to(device, torch.int32).contiguous()


@lru_cache(maxsize=32)
def _bridge(steps: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    """The levels of a bridge: the points filled in, their two neighbours, the later's weight, the spread."""
    levels, spans = list[tuple[Tensor, ...]](), [(0, steps)]
    with outside_traces(), torch.inference_mode(False):
        while spans := [(left, right) for left, right in spans if right - left > 1]:
            left, right = torch.tensor(spans, device=device).T
            middle = (left + right) // 2
            share = (middle - left).double() / (right - left)
            spread = (share * (right - middle)).sqrt()
            levels.append((middle, left, right, share.view(-1, 1, 1), spread.view(-1, 1, 1)))
            spans = [half for a, b in spans for half in ((a, (a + b) // 2), ((a + b) // 2, b))]
    return levels


def _points(directions: Tensor, first: int, count: int) -> Tensor:
    """Sobol points as (point, replicate, dimension): the exclusive or of the directions of their bits."""
    low_bits = max(count.bit_length() - 2, 0)
    low = torch.zeros_like(directions[:1])
    for direction in directions[:low_bits]:
        low = torch.cat([low, low ^ direction])
    blocks = []
    for block in range(first >> low_bits, ((first + count - 1) >> low_bits) + 1):
        high, start = torch.zeros_like(directions[0]), block << low_bits
        for bit in range(low_bits, start.bit_length()):
            high = high ^ directions[bit] if start >> bit & 1 else high
        blocks.append(low[max(first - start, 0) : first + count - start] ^ high)
    return torch.cat(blocks)


def check_dimension(owner: str, rows: int, steps: int) -> None:
    if rows * steps > SobolEngine.MAXDIM:
        raise ValueError(
            f"{owner}: {rows} draws in each of {steps} steps need more than the {SobolEngine.MAXDIM} "
            "dimensions of torch's Sobol points. Lower n."
        )


@never_compiled
def sobol_normals(draw: Draw, rows: int, steps: int) -> Tensor:
    """Quasi-random normals of shape (m, rows, steps) in float64. Each row's sum takes an early dimension."""
    device, end = draw.key.device, draw.first_path + draw.m
    if end > REPLICATES << _BITS:
        raise ValueError(
            f"Sobol points serve the first {REPLICATES << _BITS} paths, but {end} are asked for."
        )
    if not (draw.m and steps):
        return draw.key.new_zeros((draw.m, rows, steps), dtype=torch.float64)
    uniforms = Draw(draw.key, REPLICATES, 0, torch.float64, draw.budget).independent(
        uniform, {}, rows * steps, _SHIFT_SITE
    )
    shifts = (uniforms * 2**_BITS).int().clamp(max=2**_BITS - 1)
    directions, first_path = _directions(rows * steps, device), draw.first_path
    if draw.replicate_span is not None:
        origin, length = draw.replicate_span
        replicate, place = divmod(first_path - origin, length)
        directions, shifts = directions[:, replicate : replicate + 1], shifts[replicate : replicate + 1]
        first_path = origin // REPLICATES + place
    size = max(_HOST_BLOCK // (rows * steps), 4 * REPLICATES) if device.type == "cpu" else draw.m
    normals = shifts.new_empty((draw.m, rows, steps), dtype=torch.float64)
    for start in range(0, draw.m, size):
        (first, skipped), count = divmod(first_path + start, len(shifts)), min(size, draw.m - start)
        points = _points(directions, first, -(-(skipped + count) // len(shifts)))
        shifted = (points ^ shifts).flatten(0, 1)[skipped : skipped + count]
        increments = _increments(shifted.T.contiguous().view(steps, rows, count))
        normals[start : start + count] = increments.permute(2, 1, 0)
    return normals


def _increments(points: Tensor) -> Tensor:
    """The increments of a Brownian bridge along the first axis, whose levels take ``points`` in order."""
    normals, steps = torch.special.ndtri((points.double() + 0.5).mul_(2.0**-_BITS)), len(points)
    walk, used = normals.new_zeros((steps + 1, *points.shape[1:])), 1
    walk[-1] = normals[0] * steps**0.5
    for middle, left, right, share, spread in _bridge(steps, points.device):
        fresh, used = normals[used : used + len(middle)], used + len(middle)
        walk[middle] = walk[left].mul_(1 - share).add_(walk[right].mul_(share)).add_(spread * fresh)
    return walk.diff(dim=0)
