"""The processes, market data, states and results in the fixtures of release 0.2.0."""

import copy

import torch
from torch import nn

from catalogue.table import EXAMPLES
from stored import process_content
from stored.process_content import COMMON, HESTON
from torch_tensor0 import finance
from torch_tensor0 import processes as p

TIMES, DISCOUNTS = [0.5, 1.0, 2.0], [0.985, 0.968, 0.93]
STRIKES, EXPIRIES, QUOTES = (
    [70, 85, 100, 120],
    [0.5, 1.0],
    [[0.31, 0.25, 0.2, 0.18], [0.28, 0.24, 0.21, 0.19]],
)
KEY, PATHS, POINT = 7, 4, 3  # Of the stored states.


def float64(values):
    return torch.tensor(values, dtype=torch.float64)


def a_curve(power=1.0):
    return finance.DiscountCurve(TIMES, float64(DISCOUNTS) ** power)


def a_surface(scale=1.0):
    return finance.VolSurface(STRIKES, EXPIRIES, scale * float64(QUOTES))


def a_hybrid(scale=1.0, **options):
    members = {
        "stock": p.Heston(2.0, 0.04, 0.3 * scale, -0.7, 0.0, 5, 100.0, dtype=torch.float64),
        "rates": p.HullWhite.from_curve(a_curve(scale), 0.1, 0.01, 5, dtype=torch.float64),
    }
    correlations, feeds = {("stock.s", "rates.r"): 0.3 / scale}, {"stock.mu": "rates - 0.02"}
    return p.Joint(members, correlations=correlations, feeds=feeds, **options)


def portfolio(scale):
    """The models that are new in this release, or that hold market data. All values follow ``scale``."""
    options, curve = {"dtype": torch.float64, "seed": int(scale)}, a_curve(scale)
    dividends = ([0.4], [1.5 * scale])
    return nn.ModuleDict(
        {
            "hybrid": a_hybrid(scale, **options),
            "local": p.LocalVol(a_surface(scale), s0=100.0, n=5, r=curve, **options),
            "cash": p.LocalVol(a_surface(scale), s0=100.0, n=5, dividends=dividends, **options),
            "short rate": p.HullWhite.from_curve(curve, 0.1 * scale, 0.01, 5, **options),
            "two factors": p.HullWhite2F.from_curve(curve, 0.5, 0.01, 0.02 * scale, -0.3, 0.1, 5, **options),
            "carry": p.Gbm(curve / finance.DiscountCurve([1.0], [0.99**scale]), 0.2, 5, **options),
            "forward variance": p.Bergomi(1.0, 0.0, -0.7, 5, xi0=[0.04 * scale] * 5, **options),
            "shifts": p.Poisson(p.PerStep([5.0, 0.0, 2.0 * scale]), t_max=1.0, max_events=20, **options),
            "fitted": p.Garch(0.1, [0.06], [0.9], 5, df=6.0 * scale, h0=4.0, return_variance=True, **options),
        }
    )


def smile(strike, t):
    return 0.25 * (strike / 50) ** -0.2


def worst_return(point):
    return (point.x / point.x0).amin()


class Field(nn.Module):
    """A drift that captures tensors, so that a file holds it and not its formula."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.arange(9.0, dtype=torch.float64).cos().view(3, 3))

    def forward(self, t, x):
        return (self.weights @ x).tanh()


def unusual():
    """Processes with each new kind of argument that the examples and the portfolio lack."""
    wide, entry = [0.1 * k for k in range(40)], nn.Parameter(float64(0.968))
    basket = {"worst": p.RunningMin(worst_return)}
    return {
        "array formula": p.Sde(lambda t, x: x.roll(1) - x.mean(), 0.1, wide, 5, **COMMON),
        "matrix parameter": p.Sde(
            lambda t, x, a: a @ x,
            0.1,
            [1.0, 2.0],
            5,
            params={"a": [[-1.0, 0.5], [0.0, -2.0]]},
            param_dims={"a": 2},
            **COMMON,
        ),
        "complex": p.Sde(
            lambda t, z: 1j * z, lambda t, z: 0.5j * z, 1 + 0j, 5, calculus="stratonovich", **COMMON
        ),
        "falling grid": p.Sde(lambda t, x: t * x, 0.2, 1.0, 3, times=[3.0, 2.0, 1.0], **COMMON),
        "captured weights": p.Sde(Field(), 0.1, [1.0, 0.0, -1.0], 5, **COMMON),
        "statistic of rows": p.MultiGbm(0.03, 0.2, torch.eye(3), 5, 1.0, statistics=basket, **COMMON),
        "followed entry": p.Gbm(finance.DiscountCurve(TIMES, [0.985, entry, 0.93]), 0.2, 5, **COMMON),
        "two surfaces": p.LocalVol(
            [a_surface(), smile], s0=[100.0, 50.0], rho=[[1.0, 0.6], [0.6, 1.0]], n=5, **COMMON
        ),
        "hybrid with a statistic": a_hybrid(statistics={"high": p.RunningMax("stock_s")}, **COMMON),
    }


def whole_processes(examples):
    """Each process with its next paths. There is one of every model, and one of each of ``examples``."""
    chosen = [*{example.model: example for example in EXAMPLES}.values(), *examples]
    processes = {str(example): example.build(5, **COMMON) for example in chosen}
    processes |= process_content.unusual() | dict(portfolio(1.0)) | unusual()
    del processes["batch"], processes["neural"], processes["network"]  # They are in float32.
    for process in processes.values():
        process.sample_par(1)  # So that each stream has moved on.
    with torch.no_grad():
        return {name: (each, copy.deepcopy(each).sample_par(2)) for name, each in processes.items()}


def resumable(device="cpu"):
    """Processes whose states hold more than their paths show: a negative variance, a statistic, lags."""
    options = {"dtype": torch.float64, "device": device}
    mean = {"mean": p.RunningMean("s")}
    return {
        "euler": p.Heston(1.5, 0.04, 1.0, -0.7, 0.0, 7, scheme="euler", statistics=mean, **options),
        "qe": p.Heston(*HESTON, 7, sampler="antithetic", **options),
        "lags": p.Garch(0.1, [0.06, 0.02], [0.9], 7, **options),
        "array": p.MultiGbm(0.03, 0.2, 0.7 * torch.eye(20) + 0.3, 7, 1.0, **options),
        "hybrid": a_hybrid(**options),
    }


def states():
    """For each of ``resumable``: a state, one that has branched, and the paths of those branches."""
    found = {}
    for name, process in resumable().items():
        state = process.sample_state(PATHS, at=POINT, key=KEY)
        branched = state.branch(2, key=1)
        found[name] = state, branched, process.sample_par(branched.m, start=branched)
    return found


def results():
    gbm, models = p.Gbm(0.06, 0.2, 3, 36.0, dtype=torch.float64), portfolio(1.0)
    return [
        *(models[name].sample(key=1) for name in ("short rate", "two factors", "fitted", "hybrid")),
        finance.bermudan_bounds(gbm, lambda s: 40 - s, 64, key=1, outer=4, inner=4),
        finance.exposure(gbm, lambda s: s - 36, 32, key=1),
        finance.fixed_levels(gbm, lambda s: s[:, -1], [64, 64, 64], key=1),
    ]
