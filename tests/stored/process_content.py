"""What ``v1/processes.pt.gz`` holds. ``python -m stored.process_content FILE`` wrote it, at f7637c0."""

import copy
import gzip
import io
import sys

import torch
from torch import distributions, nn

from catalogue.table import EXAMPLES
from torch_tensor0 import Expr
from torch_tensor0 import processes as p

COMMON = {"dtype": torch.float64, "seed": 3}
HESTON = (2.0, 0.04, 0.3, -0.7, 0.05)


def bumped(t, x=None):
    """A curve or a coefficient that cannot be traced, as it uses a tensor."""
    return torch.tensor(0.2, dtype=torch.float64) + 0.05 * (t if x is None else x).sin()


def uniform_sizes(shape):
    return torch.rand(shape) - 0.5


def walk(family, t, scale):
    x = family.running_sum(scale * family.step_size(t).sqrt() * family.normal())
    return {"x": x, "pair": [x, 2 * x]}


def squared_moves(total, before, after):
    return total + after.weight * (after.s - before.s) ** 2


def log_price(point):
    return point.s.ln()


class Drift(nn.Module):
    def __init__(self):
        super().__init__()
        self.speed = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def forward(self, t, x):
        return -self.speed * x


class Network(nn.Module):
    """Shares a parameter with one process, and is itself the drift of another."""

    def __init__(self):
        super().__init__()
        self.sigma = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
        self.prices = p.Gbm(0.05, self.sigma, 5, seed=1)
        self.latent = p.Sde(self.drift, 0.2, 1.0, 5, **COMMON)

    def drift(self, t, x):
        return -self.sigma * x

    def sample_par(self, m):
        return self.prices(m) + self.latent(m)


class Priced(p.Heston):
    """A user's subclass, with a constructor and members of its own."""

    def __init__(self, strike):
        super().__init__(*HESTON, 5, **COMMON)
        self.strike = strike
        self.head = nn.Linear(1, 1)


def unusual():
    """Processes with every kind of argument that the examples lack."""
    statistics = {
        "high": p.RunningMax(),
        "mean": p.RunningMean(log_price),
        "hit": p.FirstPassage("s", level=1.02, direction="up"),
        "moves": p.Accumulator(squared_moves, 0.5, params={"weight": 2.0}),
    }
    times = [0.0, 0.1, 0.4, 0.5, 2.0]
    factors = [p.Cir(1.0, 0.04, 0.1, 5, 0.03, scheme=scheme) for scheme in ("qe", "exact")]
    return {
        "statistics": p.Heston(*HESTON, 5, statistics=statistics, **COMMON),
        "varying": p.Gbm(
            lambda t: 0.1 * t, p.PerStep([0.1, 0.2, 0.3, 0.4]), 5, p.PerPath([1.0, 2.0]), **COMMON
        ),
        "untraced curve": p.HullWhite(bumped, 0.5, 0.01, 5, **COMMON),
        "untraced parameter": p.Gbm(0.0, bumped, 5, **COMMON),
        "uneven": p.HullWhite(lambda t: 0.03 * t, 0.5, 0.01, 5, times=times, **COMMON),
        "batch": p.Gbm([[0.0], [0.1]], torch.tensor([0.1, 0.2, 0.3]), 5, sampler="antithetic", seed=3),
        "sobol": p.Bm(5, sampler="sobol", **COMMON),
        "filled": p.MultiGbm(torch.tensor(0.0), 0.2, torch.eye(2), 5, 1.0, **COMMON),
        "system": p.Sde(
            lambda t, x, speed, level: [speed * (level - x[0]), x[0]],
            lambda t, x, speed, level: [[0.1, 0.0], [0.1 * x[0], 0.2]],
            [1.0, 0.0],
            5,
            params={"speed": lambda t: 1 + t, "level": 0.5},
            correlation=[[1.0, 0.3], [0.3, 1.0]],
            scheme="milstein",
            **COMMON,
        ),
        "fractional": p.Sde(lambda t, x: -x, 0.3, 1.0, 5, hurst=0.3, **COMMON),
        "neural": p.Sde(Drift(), bumped, 1.0, 5, scheme="srk2", seed=3),
        "recursion": p.Recursion(
            walk, 5, params={"scale": 0.3}, statistics={"high": p.RunningMax()}, **COMMON
        ),
        "untraced coefficient": p.VolterraSde(
            p.GammaKernel(0.2, 1.0, 5), Expr.x() * -0.5, bumped, 5, **COMMON
        ),
        "untraced leverage": p.HestonSlv(*HESTON, 0.8, bumped, 5, scheme="euler", **COMMON),
        "function as law": p.Merton(0.05, 0.2, 3.0, 0.0, uniform_sizes, 5, **COMMON),
        "own law inside": p.CompoundPoisson(
            distributions.TransformedDistribution(
                p.Rademacher(torch.tensor(1.0, dtype=torch.float64)), [distributions.ExpTransform()], False
            ),
            2.0,
            5,
            **COMMON,
        ),
        "bounded events": p.Hawkes(1.0, 0.5, 2.0, t_max=2.0, max_events=40, **COMMON),
        "factors": p.Cir2F(*factors, lambda t: 0.01 * t, **COMMON),
        "subclass": Priced(1.1),
        "network": Network(),
    }


def arguments():
    """Objects that users pass to a process, and may have stored on their own."""
    return [
        p.RlKernel(0.1, 7),
        p.DoubleExponential(0.4, 10.0, 5.0),
        p.RunningMin("v"),
        p.PerStep([0.1, 0.2]),
        Expr.x().exp(),
    ]


def write(file):
    processes = {str(example): example.build(5, **COMMON) for example in EXAMPLES} | unusual()
    for process in processes.values():
        process.sample_par(1)  # So that each stream has moved on.
    with torch.no_grad():
        paths = {name: copy.deepcopy(process).sample_par(2) for name, process in processes.items()}
    content = io.BytesIO()
    torch.save({"processes": processes, "paths": paths, "arguments": arguments()}, content)
    with gzip.open(file, "wb") as packed:
        packed.write(content.getvalue())


if __name__ == "__main__":
    from stored import process_content  # Files must name this module, and not __main__.

    process_content.write(sys.argv[1])
