"""Models with a root in their noise, at parameters that often take a path to its zero."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0 import processes as p

# The schemes that are not chosen by their name.
_CHOICES: dict[str, dict[str, Any]] = {"reflected": {"use_sym": True}, "lift": {}}


class RootCase(NamedTuple):
    """``build(x, n=..., ...)`` is a process with the volatility ``x``. ``payoff`` reads its last point."""

    build: Callable[..., p.Process]
    volatility: float
    payoff: Callable[[Any], Tensor]
    scheme: str

    def slopes(self, n: int, m: int, device: str) -> tuple[Tensor, Tensor]:
        """Each path's derivative of the payoff in the volatility, and its difference over 5% each way."""
        choice = _CHOICES.get(self.scheme, {"scheme": self.scheme})

        def payoffs(volatility: Tensor) -> Tensor:
            return self.payoff(self.build(volatility, n=n, **choice).sample_par(m, at=[-1], key=1))

        x = torch.tensor(self.volatility, device=device)
        derivatives = torch.func.jvp(payoffs, (x,), (torch.ones_like(x),))[1]
        differences = (payoffs(1.05 * x) - payoffs(0.95 * x)) / (0.1 * x)
        return derivatives.double(), differences.double()


def call(strike: float) -> Callable[[Any], Tensor]:
    """On the first value of the first result."""
    return lambda paths: ((paths[0] if isinstance(paths, tuple) else paths).flatten(1)[:, 0] - strike).relu()


def exchange(paths: Any) -> Tensor:
    return 100 * (paths.x1.exp() - paths.x2.exp())[:, 0].relu()


def heston(sigma: Any, **rest: Any) -> p.Heston:
    return p.Heston(1.5, 0.04, sigma, -0.7, 0.0, s0=100.0, **rest)


def skew(t: Any, s: Any) -> Any:
    return 1 - 0.3 * torch.tanh(s / 100 - 1)


def wishart(scale: Tensor, **rest: Any) -> p.Wishart:
    loading = scale * torch.tensor([[1.0, 0.3], [0.15, 0.7]], device=scale.device)
    return p.Wishart(1.1, [[-0.8, 0.2], [-0.1, -0.5]], loading, [[0.05, 0.01], [0.01, 0.03]], **rest)


def reverting(t: Any, x: Any, sigma: Any) -> Any:
    return 1.5 * (0.04 - x.clamp(min=0))


def root(t: Any, x: Any, sigma: Any = 1.0) -> Any:
    return sigma * x.clamp(min=0).sqrt()


_HYBRID = [[1, -0.7, 0.3, 0], [-0.7, 1, 0, 0], [0.3, 0, 1, -0.4], [0, 0, -0.4, 1]]
_TWO_ASSETS = [0.5, -0.7, -0.4, -0.4, -0.7, 0.6]
_ALL, _QE = ("qe", "exact", "euler", "reflected"), ("qe", "euler")

ROOT_CASES: dict[str, RootCase] = {}


def _add(name: str, build: Callable[..., p.Process], volatility: float, payoff: Any, *schemes: str) -> None:
    for scheme in schemes or ["euler"]:
        ROOT_CASES[f"{name}, {scheme}"] = RootCase(build, volatility, payoff, scheme)


_add("Heston", heston, 1.0, call(100), *_ALL)
_add("Heston2D", lambda x, **k: p.Heston2D(0, 0.04, 0, 0.04, 1.5, x, _TWO_ASSETS, **k), 1.0, exchange, *_QE)
_add(
    "HestonSlv",
    lambda x, **k: p.HestonSlv(1.5, 0.04, x, -0.7, 0.0, 1.0, skew, s0=100.0, **k),
    1.0,
    call(100),
    *_QE,
)
_add(
    "HestonHullWhite2F",
    lambda x, **k: p.HestonHullWhite2F(1.5, 0.04, x, 0, 0.5, 0.02, 0.01, 0.2, _HYBRID, s0=100, v0=0.04, **k),
    1.0,
    call(100),
    *_QE,
)
_add(
    "HestonStochCorr",
    lambda x, **k: p.HestonStochCorr(0, 100, 0.04, 1.5, 0.04, x, -0.6, 1, -0.7, 0.5, 0.4, **k),
    1.0,
    call(100),
    *_QE,
)
_add(
    "RlHeston",
    lambda x, **k: p.RlHeston(0.3, 100, 0.04, 1.5, 0.04, x, -0.7, 0, **k),
    0.6,
    call(100),
    "implicit",
    "euler",
)
_add("Cir", lambda x, **k: p.Cir(1.5, 0.04, x, x0=0.04, **k), 1.0, call(0.04), *_ALL)
_add("Cir that 0 absorbs", lambda x, **k: p.Cir(0.5, 0, x, x0=0.1, **k), 0.6, call(0.1), *_ALL[:3])
_add("Ckls, power 1/4", lambda x, **k: p.Ckls(0.06, -1.5, x, 0.25, x0=0.04, **k), 0.45, call(0.04))
_add("Ckls, power 0.6", lambda x, **k: p.Ckls(0.06, -1.5, x, 0.6, x0=0.04, **k), 1.4, call(0.04))
_add("Jacobi", lambda x, **k: p.Jacobi(0.2, 1, x, x0=0.3, **k), 1.5, call(0.3), "euler", "beta")
_add("VanEmmerich", lambda x, **k: p.VanEmmerich(1, 0.5, x, 0.3, **k), 1.5, call(0.3), "euler", "beta")
_add("Pearson", lambda x, **k: p.Pearson(1, 0.2, -x, x, 0, x0=0.3, **k), 1.1, call(0.3))
_add("Kimura", lambda x, **k: p.Kimura(0.5, x, x0=0.3, **k), 1.0, call(0.3))
_add("FellerLogistic", lambda x, **k: p.FellerLogistic(0.8, 1.5, x, x0=0.5, **k), 1.5, call(1.5))
_add("AitSahalia", lambda x, **k: p.AitSahalia(0, 0.06, -1.5, 0, 0, x, 0, 1, x0=0.04, **k), 1.0, call(0.04))
_add(
    "DuffieKan",
    lambda x, **k: p.DuffieKan(1, 0, 0, -0.4, -1.5, 0, 0.06, x, 0.1, -0.5, 0.02, 0.15, r0=0.04, **k),
    1.0,
    call(0.04),
)
_add("Wishart", wishart, 0.3, call(0.05), "exact", "euler")
_add("Fcir", lambda x, **k: p.Fcir(0.6, 1.5, 0.04, x, x0=0.04, **k), 1.0, call(0.04), "implicit", "euler")
_add(
    "VolterraSde",
    lambda x, **k: p.VolterraSde(
        p.ExponentialKernel(0.5, x), lambda t, v: 0.06 - 1.5 * v, root, x0=0.04, **k
    ),
    1.0,
    call(0.04),
    "lift",
)
_add("Sde", lambda x, **k: p.Sde(reverting, root, 0.04, params={"sigma": x}, **k), 1.0, call(0.04))
