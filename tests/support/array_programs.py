"""Seeded random recursions over arrays, each as a program and as a plain PyTorch loop on the same noise."""

import random
from types import SimpleNamespace

import numpy as np
import torch

from support.noise import Noise
from torch_tensor0.engine.ir import _arrays
from torch_tensor0.engine.ir._expr import node
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._family import normals, trace


def _product(left, right, depth, *, left_turned=False, right_turned=False):
    left = left.unflatten(-1, (depth, -1)).mT if left_turned else left.unflatten(-1, (-1, depth))
    right = right.unflatten(-1, (-1, depth)).mT if right_turned else right.unflatten(-1, (depth, -1))
    return (left @ right).flatten(-2)


def _rows(*values):
    """Tensors of shape (1 or paths, size), all with as many rows as any has."""
    return [value.expand(max(len(other) for other in values), -1) for value in values]


def _gather(table, index):
    table, index = _rows(table, index)
    return table.gather(-1, index.floor().clamp(0, table.shape[-1] - 1).long())


def _scatter(amounts, index, size):
    amounts, index = _rows(amounts, index)
    return amounts.new_zeros(len(index), size).scatter_add(
        -1, index.floor().clamp(0, size - 1).long(), amounts
    )


IN_TORCH = SimpleNamespace(
    size=lambda value: value.shape[-1],
    where=torch.where,
    maximum=torch.maximum,
    positions=lambda size: torch.arange(size, dtype=torch.float64)[None],
    part=lambda value, first, size=1: value[:, first : first + size],
    join=lambda values: torch.cat(_rows(*values), -1),
    take=lambda value, indices: value[:, indices],
    gather=_gather,
    scatter=_scatter,
    product=_product,
    total=lambda value: value.sum(-1, keepdim=True),
    largest=lambda value: value.amax(-1, keepdim=True),
    running_sum=lambda value: value.cumsum(-1),
)
IN_A_PROGRAM = SimpleNamespace(
    **vars(_arrays),
    size=lambda value: value.size,
    where=lambda *operands: node("where", *operands),
    maximum=lambda left, right: left.max(right),
    largest=lambda value: _arrays.folded(value, lambda left, right: left.max(right)),
    running_sum=lambda value: _arrays.scanned(value, lambda left, right: left + right),
)


class ArrayRecursion:
    """The recursion numbered `seed`, on a state of `width` entries. Each value stays of order 1."""

    def __init__(self, seed, width, operations=8):
        self.seed, self.width, self.operations = seed, width, operations
        self.ports = (
            Port("param", "gain"),
            Port("param", "vector", width),
            Port("param", "matrix", width * width),
            Port("param", "table", 37),
            Port("curve", "curve", width),
            Port("stream", "stream", width),
        )

    def inputs(self, m, n, device="cpu", dtype=torch.float64):
        generator, width = torch.Generator().manual_seed(self.seed), self.width
        shapes = [(), (width,), (width * width,), (37,), (width, n - 1), (m, width, n - 1)]
        values = [torch.randn(shape, generator=generator) for shape in shapes]
        return [value.to(device, torch.float64 if k < 4 else dtype) for k, value in enumerate(values)]

    def _operation(self, xp, choose, a, b, scalar, given):
        """One random operation on the arrays `a` and `b`, which gives another of their size."""
        width, cut, shrink = self.width, choose.randrange(1, self.width), self.width**-0.5
        turns = {"left_turned": choose.random() < 0.5, "right_turned": choose.random() < 0.5}
        order = choose.choices(range(width), k=width)
        rows = min(3, width)

        def two_products():
            thin = xp.part(given.matrix, 0, rows * width)
            square = xp.product(thin, xp.join([a, b]), width, **turns).tanh()
            return xp.part(xp.product(square, thin, rows, **turns), cut, width)

        return choose.choice(
            [
                lambda: a * b.cos() + scalar,
                lambda: xp.where(a < 0.3 * b, a * given.gain, b.sin()),
                lambda: xp.maximum(a, 0.7 * b + 0.01) * (xp.positions(width) / width),
                lambda: xp.join([xp.part(a, cut, width - cut), xp.part(b, 0, cut)]),
                lambda: xp.join([xp.part(b, cut) * scalar, xp.part(a, 0, width - 1)]) + a,
                lambda: xp.take(a, order),
                lambda: xp.gather(a, width * (0.5 + 0.7 * given.noise.tanh())),
                lambda: xp.gather(given.table, 18 + 9 * given.noise) * a,
                lambda: xp.gather(given.table, 18 + 9 * xp.part(given.noise, cut)) * a,
                lambda: xp.scatter(a, width * (0.5 + 0.4 * given.noise), width),
                lambda: xp.product(given.matrix, a, width, **turns) * shrink,
                lambda: xp.product(a, given.matrix.tanh(), width, **turns) * shrink,
                lambda: xp.product(xp.product(a, b, 1).sin(), given.vector, width, **turns) * shrink,
                two_products,
                lambda: a * xp.product(given.vector, b, width) * shrink,
                lambda: a - xp.total(b) / width,
                lambda: (a - xp.largest(a + xp.positions(width) / 64)).exp(),
                lambda: xp.running_sum(a) * shrink,
            ]
        )()

    def _start(self, xp, given):
        return xp.product(given.matrix, given.vector, self.width).tanh() + given.first_noise, given.gain

    def _step(self, xp, x, level, given):
        choose = random.Random(self.seed)
        values = [x, given.noise, given.vector, given.curve, given.stream]
        for _ in range(self.operations):
            a, b = choose.choice([x, *values[-2:]]), choose.choice(values)
            values.append(self._operation(xp, choose, a, b, level, given).tanh())
        mean = sum(values[5:]) / self.operations
        return 0.5 * x + mean + 0.1 * given.noise, 0.5 * level + xp.part(mean, 1) * given.gain

    def _observe(self, xp, x, level, given):
        return xp.join([x * level, level]), xp.product(given.vector, x, self.width)

    def text(self):
        def declare(family, gain, **wide):
            given = SimpleNamespace(gain=gain, **{name: entries.array for name, entries in wide.items()})
            given.first_noise, given.noise = normals(family, self.width), normals(family, self.width)
            states = [family.state(value) for value in self._start(IN_A_PROGRAM, given)]
            family.advance_all(states, self._step(IN_A_PROGRAM, *states, given))
            return dict(zip(("x", "basket"), self._observe(IN_A_PROGRAM, *states, given), strict=True))

        return trace(declare, self.ports)

    def in_torch(self, gain, vector, matrix, table, curve, stream):
        noise, width = Noise(1, len(stream)), self.width

        def drawn(first, step):
            sites = np.arange(first, first + width)[:, None]
            return torch.from_numpy(noise.normal(sites, step)).T

        given = SimpleNamespace(
            gain=gain.reshape(1, 1), vector=vector[None], matrix=matrix[None], table=table[None]
        )
        given.first_noise = drawn(0, 0)
        states = self._start(IN_TORCH, given)
        points = [self._observe(IN_TORCH, *states, given)]
        for step in range(stream.shape[-1]):
            given.noise, given.curve, given.stream = (
                drawn(width, step),
                curve[None, :, step],
                stream[..., step],
            )
            states = self._step(IN_TORCH, *states, given)
            points.append(self._observe(IN_TORCH, *states, given))
        x, basket = (torch.stack(values, -1) for values in zip(*points, strict=True))
        return x, basket[:, 0]
