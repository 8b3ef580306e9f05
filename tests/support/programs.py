"""Runs declarations on the engine, and in plain PyTorch on the same noise."""

import numpy as np
import torch

from support.noise import Noise, gamma_slope
from torch_tensor0.engine.ir._expr import Expr, node
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.tracing._domain import positive
from torch_tensor0.engine.tracing._family import discrete, trace
from torch_tensor0.engine.tracing._functions import look_up
from torch_tensor0.engine.tracing._laws import poisson_gamma


def run(text, inputs, m, n, device, dtype=torch.float64, *, seed=1, first_path=0, at=None, budget=2**30):
    key = torch.tensor([seed, 0], device=device)
    return torch.ops.tensor0.paths(text, key, list(inputs), m, first_path, n, at, dtype, budget)


def draws(name, m, steps, device, dtype, argument=None, **options):
    """Shape (m, steps): the draw called `name` at each step."""

    def declare(family, **arguments):
        x = family.state(0.0)
        family.advance(x, getattr(family, name)(*arguments.values()))
        return {"x": x}

    inputs = [] if argument is None else [torch.as_tensor(argument, dtype=torch.float64, device=device)]
    text = trace(declare, [Port("param", "argument")] * len(inputs))
    return run(text, inputs, m, steps + 1, device, dtype, **options)[0][..., 1:]


def elementwise(function, *arguments):
    """`function` of Exprs, applied inside a kernel to vectors of one length."""

    def declare(family, **values):
        y = family.state(0.0)
        family.advance(y, function(*values.values()))
        return {"y": y}

    text = trace(declare, [Port("stream", f"x{i}") for i in range(len(arguments))])
    x = arguments[0]
    return run(text, [argument[:, None] for argument in arguments], len(x), 2, x.device, x.dtype)[0][:, 1]


PROBE_PORTS = (
    Port("param", "a"),
    Port("param", "w", 3),
    Port("param", "rate"),
    Port("curve", "curve", 2),
    Port("stream", "stream"),
)


def probe(family, a, w, rate, curve, stream):
    """A recursion that, with its derivatives, uses every opcode. It contracts, so rounding does not grow."""
    h = family.step_size(a)
    x, y = family.state(w[0] + a * family.uniform()), family.state(w[1])
    lag, fixed, count = family.state(0.5), family.state(w[2] * family.normal()), family.state(0.0)
    z, u, e = family.normal(), family.uniform(), family.exponential()
    g = family.gamma(0.5 + a * a + torch.abs(y))
    jumps = family.poisson(rate) + family.poisson(20 * rate)
    waves = (
        torch.sin(x + curve[0]) * torch.cos(a * u) + torch.atan(lag - stream) + torch.tanh(w[0] * z) * fixed
    )
    curves = torch.log1p(e * w[2]) - torch.log(1 + y * y) / torch.sqrt(1 + g) + torch.expm1(-u * a)
    edges = torch.where(z < 0, torch.minimum(x, y), torch.atan(a / z) * (u <= 0.5)) + torch.maximum(lag, -x)
    power = torch.pow(1.5 + torch.tanh(x), w[1] * curve[1])
    family.advance(x, 0.2 * waves + 0.1 * edges + h * family.index)
    family.advance(y, 0.2 * curves + 0.1 * power + 0.1 * torch.exp(-y * y) * torch.floor(3 * u))
    family.advance(lag, x)
    family.advance(count, count + (jumps == 30) + 0.01 * jumps)
    return {"first": x * a + family.index * w[2], "pair": [torch.tanh(y * fixed), lag + count]}


PROBE = trace(probe, PROBE_PORTS, positive("a", "rate"))


def probe_inputs(m, n, device, dtype):
    generator = torch.Generator().manual_seed(3)
    parameters = [torch.tensor(value, dtype=torch.float64) for value in (0.75, [0.25, -0.5, 0.625], 1.5)]
    fields = [torch.randn(shape, generator=generator).to(dtype) for shape in ((2, n - 1), (m, n - 1))]
    return [tensor.to(device) for tensor in parameters + fields]


def _declare_mixture(family, shape, mean):
    x = family.state(0.0)
    family.advance(x, poisson_gamma(family, shape, mean))
    return {"x": x}


MIXTURE = trace(_declare_mixture, [Port("param", "shape"), Port("param", "mean")])


def _declare_loops(family, a, rate, table):
    """Nested loops with every kind of draw, carries that trade places, and a table inside and outside."""
    x = family.state(a * family.sums(family.poisson(rate), lambda: [family.uniform()])[0])

    def turn(left, first, second):
        (inner,) = family.sums((4 * family.uniform()).floor(), lambda: [(first * family.normal() + a).sin()])
        return [left - 1, second, 0.5 * first + 0.1 * inner * x + a * family.exponential()]

    first, second = family.loop([discrete(family.poisson(rate), rate), x, a], turn)
    family.advance(x, (first - second).tanh() * look_up(table, 7 * family.uniform() - 1))
    return {"x": x}


LOOPS = trace(_declare_loops, [Port("param", "a"), Port("param", "rate"), Port("curve", "table", 5)])


def loop_inputs(n, device, dtype):
    table = torch.randn(5, n - 1, generator=torch.Generator().manual_seed(3))
    return [
        torch.tensor(0.75, dtype=torch.float64, device=device),
        torch.tensor(2.5, device=device),
        table.to(device, dtype),
    ]


def loops_in_torch(a, rate, table, m):
    """Every path takes every turn, and keeps what it had if it has finished."""

    def draw(noise, name, site, index, *arguments):
        return torch.from_numpy(getattr(noise, name)(site, index, *arguments))

    noise, mean = Noise(1, m), np.float64(rate)
    count, start = draw(noise, "poisson", 0, 0, mean), noise.in_loop(0)
    points = [a * sum((turn < count) * draw(start, "uniform", 1, turn) for turn in range(int(count.max())))]
    for step in range(table.shape[1]):
        x, count, outer = points[-1], draw(noise, "poisson", 2, step, mean), noise.in_loop(step)
        first, second = x, a.expand(m)
        for turn in range(int(count.max())):
            terms, nested = (4 * draw(outer, "uniform", 3, turn)).floor(), outer.in_loop(turn, is_nested=True)
            inner = sum((k < terms) * (first * draw(nested, "normal", 4, k) + a).sin() for k in range(4))
            moved = 0.5 * first + 0.1 * inner * x + a * draw(outer, "exponential", 5, turn)
            first, second = second.where(turn < count, first), moved.where(turn < count, second)
        row = (7 * draw(noise, "uniform", 6, step) - 1).clamp(0, 4).long()
        points.append((first - second).tanh() * table[row, step])
    return torch.stack(points, -1)


def kernel_gamma_slope(shape: Expr, x: Expr) -> Expr:
    return node("gamma_slope", shape, x)


class TorchFamily:
    """One pass of a declaration over tensors: at grid point `index`, from `states`."""

    def __init__(self, noise, steps, index, states):
        self.noise, self.steps, self.index = noise, steps, index
        self.starting, self.states = states is None, states or []
        self.updated, self.declared, self.site = list(self.states), 0, -1

    def step_size(self, horizon):
        return horizon / self.steps

    def state(self, initial):
        if self.starting:
            self.states.append(initial + torch.zeros(len(self.noise.paths), dtype=torch.float64))
            self.updated.append(self.states[-1])
        self.declared += 1
        return self.states[self.declared - 1]

    def advance(self, state, value):
        self.updated[next(i for i, other in enumerate(self.states) if other is state)] = value

    def _draw(self, name, *arguments):
        self.site += 1
        arrays = [np.asarray(argument.detach()) for argument in arguments]
        return torch.from_numpy(getattr(self.noise, name)(self.site, self.index, *arrays))

    def uniform(self):
        return self._draw("uniform")

    def normal(self):
        return self._draw("normal")

    def exponential(self):
        return self._draw("exponential")

    def poisson(self, mean):
        return self._draw("poisson", mean)

    def gamma(self, shape):
        value = self._draw("gamma", shape)
        return value + torch.from_numpy(gamma_slope(shape.detach().numpy(), value.numpy())) * (
            shape - shape.detach()
        )


def probe_in_torch(a, w, rate, curve, stream, seed=1, first_path=0):
    m, steps = stream.shape
    noise, states, firsts, pairs = Noise(seed, m, first_path), None, [], []
    for index in range(steps + 1):
        family, step = TorchFamily(noise, steps, index, states), min(index, steps - 1)
        outputs = probe(family, a, w, rate, curve[:, step], stream[:, step])
        firsts.append(outputs["first"])
        pairs.append(torch.stack(outputs["pair"], 1))
        states = family.updated
    return torch.stack(firsts, -1), torch.stack(pairs, -1)
