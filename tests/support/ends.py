"""Gives any program an end, and computes the same from its stored paths."""

from dataclasses import replace

import torch

from torch_tensor0.engine.ir._arrays import gather, join, part, positions
from torch_tensor0.engine.ir._expr import node
from torch_tensor0.engine.ir._program import Port, parse_recursion, state
from torch_tensor0.engine.tracing._family import trace


def _declare_variance(family, kappa, sigma, x0):
    h = family.step_size(1.0)
    v = family.state(0.3 * sigma)
    family.advance(v, v + kappa * h * (0.2 - v) + sigma * (h * (0.1 + v.max(0))).sqrt() * family.normal())
    return {"x": x0 * family.running_sum((h * (0.1 + v * v)).sqrt() * family.normal()).exp()}


# It is narrow enough to carry its slopes.
VARIANCE = trace(_declare_variance, [Port("param", name) for name in ("kappa", "sigma", "x0")])


def variance_inputs(device):
    return [torch.tensor(value, dtype=torch.float64, device=device) for value in (1.5, 0.4, 0.9)]


def with_an_end(text, strikes, kind):
    """`text` with one more input, of `strikes` entries, and the outputs that `end_in_torch` has for a path.

    If `kind` is "param", they are summed, and their squares are a second output.
    """
    program = parse_recursion(text)
    x, first = part(join(program.observed[0]), 0), len(program.initial)
    total, highest, second = (state(first + number) for number in range(3))
    port = Port("param", "strikes", strikes)
    levels = port.read(len(program.inputs))
    column = node("column")
    noted = [total + x * (column + 1), highest.max(x * part(levels, 0)), (column == 1).where(x, second)]
    picked = gather(join([x, second, total * 0.1]), positions(strikes) - 3 * (positions(strikes) / 3).floor())
    values = ((picked - levels).tanh(), highest + column * node("index"))
    squares = (tuple(value * value for value in values),) if kind == "param" else ()
    return replace(
        program,
        inputs=(*program.inputs, port),
        outputs=tuple(Port(kind, name, strikes + 1) for name in ("values", "squares")[: 1 + len(squares)]),
        initial=program.initial
        | {first + n: node("constant", fields=(c,)) for n, c in enumerate((0.0, -9.0, 0.0))},
        noted=dict(enumerate(noted, first)),
        observed=(values, *squares),
    ).text


def end_in_torch(x, levels, points):
    """The values of each path, from its first output `x` at two or more `points`."""
    total = (x * torch.arange(1, len(points) + 1, device=x.device)).sum(-1)
    picked = torch.stack([x[..., -1], x[..., 1], 0.1 * total], -1)[..., torch.arange(len(levels)) % 3]
    highest = (x * levels[0]).amax(-1, keepdim=True) + (len(points) - 1) * points[-1]
    return torch.cat([(picked - levels).tanh(), highest], -1)


def by_replicate(values, replicates):
    """The sums of the rows of `values`, of which row j is in replicate j % `replicates`."""
    return torch.stack([values[first::replicates].sum(0) for first in range(replicates)])
