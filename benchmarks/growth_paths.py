"""The jobs of the stochastic half, for benchmarks/growth.py."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import Job, Work
from benchmarks.wide import with_gradients
from catalogue.wide import wide_example
from torch_tensor0 import finance, sdeint
from torch_tensor0 import processes as p

N = 256
HESTON = (2.0, 0.04, 0.3, -0.7, 0.05, 100.0, 0.04, 1.0)
# Each number is given out once. A function that holds a new one has to be traced again.
UNSEEN = (1 + count / 1024 for count in itertools.count(1))


def leaf(value: Any, device: str) -> Tensor:
    return torch.as_tensor(value, device=device).clone().requires_grad_()


def heston(values: Any, n: int = N, **options: Any) -> p.Heston:
    return p.Heston(*values[:5], n, *values[5:], scheme="euler", **options)


def correlated(assets: int) -> Tensor:
    return 0.7 * torch.eye(assets) + 0.3


def sampling_jobs(m: int, device: str) -> dict[str, Job]:
    values = torch.tensor(HESTON, device=device)
    leaves = [leaf(value, device) for value in HESTON]
    on: dict[str, Any] = {"device": device}

    def last_point(model: p.Process, paths: int = m // 2) -> Work:
        return partial(model.sample_par, paths, at=[-1])

    def gradient(paths: int, n: int) -> Work:
        model = heston(leaves, n)
        return lambda: torch.autograd.grad((model.sample_par(paths, at=[-1]).s - 100).relu().mean(), leaves)

    def wide(name: str, width: int, paths: int) -> Work:
        return with_gradients(wide_example(name, width), 17, paths, device)

    def events(model: p.Process) -> Work:
        return partial(model.sample_par, m // 4)

    def shifts(parts: int) -> p.PerStep:
        return p.PerStep(1 + torch.arange(parts, device=device).cos())

    return {
        "Heston, stored: paths": lambda k: partial(heston(values).sample_par, k * m),
        "Heston, stored: steps": lambda k: partial(heston(values, k * N).sample_par, m),
        "Heston: parameter sets": lambda k: last_point(heston(values[:, None].expand(-1, 64 * k)), m // 64),
        "Price and gradients: paths": lambda k: gradient(k * m // 2, N),
        "Price and gradients: steps": lambda k: gradient(m // 2, k * N),
        "Sobol points: paths": lambda k: last_point(p.Gbm(0.0, 0.2, N, sampler="sobol", **on), k * m // 8),
        "Sobol points: steps": lambda k: last_point(p.Gbm(0.0, 0.2, k * N, sampler="sobol", **on), m // 8),
        "`Fbm`: steps": lambda k: last_point(p.Fbm(0.3, 800 * k + 1, **on), m // 8),
        "`RoughBergomi`: steps": lambda k: last_point(
            p.RoughBergomi(0.1, 1.0, 0.0, -0.7, 800 * k + 1, **on), m // 8
        ),
        "`RoughHeston`: steps": lambda k: last_point(
            p.RoughHeston(0.1, 0.04, 0.3, 0.4, 800 * k + 1, **on), m // 8
        ),
        "`MultiGbm` and gradients: assets (square)": lambda k: wide("MultiGbm-exact", 20 * k, m // 16),
        "`Lmm` and gradients: forwards (square)": lambda k: wide(
            "Lmm-tenor-predictor_corrector", 12 * k, m // 64
        ),
        "`ARp` and gradients: lags": lambda k: wide("ARp", 200 * k, m // 8),
        "`Hawkes`: horizon": lambda k: events(p.Hawkes(1.0, 0.5, 1.0, t_max=50 * k, **on)),
        "`Hawkes`, a changing rate: horizon": lambda k: events(
            p.Hawkes(shifts(24), 0.5, 1.0, t_max=10 * k, **on)
        ),
        "`Poisson`, a changing rate: pieces": lambda k: events(p.Poisson(shifts(500 * k), t_max=20.0, **on)),
        "`Poisson`, a function as rate: horizon": lambda k: events(
            p.Poisson(lambda t: 1 + t.sin(), t_max=10 * k, **on)
        ),
    }


def call(paths: Any) -> Tensor:
    return (paths.s[:, -1] - 100).relu()


def asian(paths: Any) -> Tensor:
    return (paths.s.mean(1) - 100).relu()


def down_and_out(x: Tensor) -> Tensor:
    return (x[:, -1] - 100).relu() * (x.amin(1) > 80)


def autocallable(x: Tensor) -> Tensor:
    """A coupon on each date until the worst asset is first above 105, and the loss if it never is."""
    worst = x[..., 1:].amin(1)
    is_alive = worst.cummax(1).values < 105
    return 0.01 * is_alive.sum(1) + is_alive[:, -1] * (worst[:, -1] / 100 - 1)


def greek_jobs(m: int, device: str) -> dict[str, Job]:
    leaves = [leaf(value, device) for value in HESTON]
    spot = leaves[5]

    def of_heston(payoff: Any, paths: int, n: int = N, **options: Any) -> Work:
        return partial(heston(leaves, n).greeks, payoff, paths, leaves, key=1, **options)

    def of_strikes(count: int) -> Work:
        strikes = torch.linspace(80, 120, count, device=device)
        return of_heston(lambda paths: (paths.s[:, -1:] - strikes).relu(), m, 9, jacobian=True)

    def of_named(count: int) -> Work:
        return of_heston(lambda q: {i: (q.s[:, -1] - 80 - i / 2).relu() for i in range(count)}, m, 9)

    def of_basket(payoff: Callable[[Tensor], Tensor], assets: int, dates: int, paths: int) -> Work:
        spots = leaf([100.0] * assets, device)
        model = p.MultiGbm(0.0, 0.2, correlated(assets).to(device), dates + 1, spots)
        return partial(model.greeks, payoff, paths, [spots], key=1)

    def of_curve(steps: int) -> Work:
        volatilities = leaf([0.2] * steps, device)
        model = p.Gbm(0.0, p.PerStep(volatilities), steps + 1, spot)
        return partial(model.greeks, lambda x: (x[:, -1] - 100).relu(), m, [volatilities], key=1)

    def gamma(paths: int, n: int) -> Work:
        return partial(heston(leaves, n).greeks, call, paths, [spot], order=2, key=1)

    return {
        "Asian Greeks: paths": lambda k: of_heston(asian, k * m // 2),
        "Asian Greeks: steps": lambda k: of_heston(asian, m // 2, k * N),
        "A Jacobian of calls: strikes": lambda k: of_strikes(50 * k),
        "Greeks of a dict: payoffs": lambda k: of_named(8 * k),
        "Vegas by step: steps": lambda k: of_curve(100 * k),
        "Barrier Greeks: dates": lambda k: partial(
            p.Gbm(0.0, 0.2, 50 * k + 1, spot).greeks, down_and_out, m, [spot], key=1
        ),
        "Autocallable Greeks: dates": lambda k: of_basket(autocallable, 3, 12 * k, m // 4),
        "Autocallable Greeks: assets (square)": lambda k: of_basket(autocallable, 3 * k, 12, m // 8),
        "Basket Greeks: assets (square)": lambda k: of_basket(
            lambda x: (x[..., -1].mean(1) - 100).relu(), 20 * k, 12, m // 8
        ),
        "Second order: paths": lambda k: gamma(k * 4 * m, 17),
        "Second order: steps": lambda k: gamma(4 * m, 16 * k + 1),
    }


def surface_quotes(strikes: int, expiries: int, device: str) -> tuple[finance.VolSurface, Tensor]:
    levels = torch.linspace(70, 140, strikes, dtype=torch.float64)
    quotes = leaf((0.2 * (levels / 100) ** -0.3).repeat(expiries, 1), device)
    return finance.VolSurface(levels.tolist(), torch.linspace(0.1, 1, expiries).tolist(), quotes), quotes


def hybrid(members: int, device: str, feed: float = 1.0) -> p.Joint:
    """Stocks that earn one short rate, each of which is correlated with it."""
    stocks = {f"stock{i}": p.Gbm(0.0, 0.2, 65, device=device) for i in range(members - 1)}
    return p.Joint(
        stocks | {"rates": p.HullWhite(0.01, 0.1, 0.01, 65, device=device)},
        correlations={(name, "rates"): 0.1 for name in stocks},
        feeds={f"{name}.mu": f"{feed} * rates" for name in stocks},
    )


def finance_jobs(m: int, device: str) -> dict[str, Job]:
    spot = leaf(100.0, device)
    values = torch.tensor(HESTON, device=device)

    def exercised(method: Callable[..., Any], paths: int, dates: int, **options: Any) -> Work:
        model = p.Gbm(0.05, 0.2, dates + 1, 100.0, device=device)
        return partial(method, model, lambda s: 100 - s, paths, discount=0.05, key=1, **options)

    def vegas(strikes: int, expiries: int, steps: int = 20) -> Work:
        surface, quotes = surface_quotes(strikes, expiries, device)
        model = p.LocalVol(surface, s0=100.0, n=steps + 1, device=device)
        return partial(model.greeks, lambda s: (s[:, -1] - 100).relu(), m // 4, [quotes], key=1)

    def leverage(particles: int, steps: int) -> Work:
        fit = partial(p.HestonSlv.from_surface, surface_quotes(8, 4, device)[0], *HESTON[:4], 0.0, 1.0)
        return torch.no_grad()(partial(fit, n=steps + 1, s0=100.0, particles=particles, device=device))

    def calibration_step(strikes: int, expiries: int) -> Work:
        """The implied volatilities of a table of options, and a gradient in the parameters."""
        leaves = [leaf(value, device) for value in HESTON]
        model = heston(leaves, 2)
        levels = torch.linspace(80, 120, strikes, device=device)
        times = torch.linspace(0.25, 2, expiries, device=device)[:, None]

        def step() -> object:
            prices = finance.vanilla(model, levels, times, forward=100.0)
            return torch.autograd.grad(
                finance.implied_volatility(prices, 100.0, levels, times).sum(), leaves[:4]
            )

        return step

    def on_curve(times: int) -> Work:
        pillars = torch.linspace(0.01, 1, times, device=device)
        discounts = leaf((-0.03 * pillars).exp(), device)
        model = p.HullWhite.from_curve(
            finance.DiscountCurve(pillars, discounts), 0.1, 0.01, times + 1, device=device
        )
        return partial(model.greeks, lambda paths: paths.discount[:, -1], m // 4, [discounts], key=1)

    def branches(outer: int, inner: int) -> Work:
        model = heston(values, 129)

        def nested() -> object:
            state = model.sample_state(outer, at=64, key=1).branch(inner, key=2)
            return model.sample_map(state.m, call, at=[-1], start=state)

        return nested

    def multilevel(k: int) -> Work:
        """The work grows as the inverse square of the target, times the square of its logarithm."""
        model = p.Gbm(0.05, 0.2, 5, spot, scheme="euler")
        target = 1.5 / math.sqrt(k * m)
        return partial(finance.multilevel, model, lambda x: (x[:, -1] - 100).relu(), target, key=1)

    return {
        "A Bermudan: paths": lambda k: exercised(finance.bermudan, k * m, 12),
        "A Bermudan: dates": lambda k: exercised(finance.bermudan, m // 2, 12 * k),
        "A Bermudan's dual bound: outer paths": lambda k: exercised(
            finance.bermudan_bounds, 2048, 6, outer=k * m // 1024, inner=256
        ),
        "Exposure: dates": lambda k: exercised(finance.exposure, m // 2, 12 * k),
        "Local volatility, every vega: strikes": lambda k: vegas(25 * k, 4),
        "Local volatility, every vega: expiries": lambda k: vegas(10, 25 * k),
        "Local volatility, every vega: steps": lambda k: vegas(10, 4, 20 * k),
        "Fitting a leverage: particles": lambda k: leverage(k * m // 2, 5),
        "Fitting a leverage: steps": lambda k: leverage(m // 4, 5 * k),
        "A step of calibration: strikes": lambda k: calibration_step(50 * k, 8),
        "A step of calibration: expiries": lambda k: calibration_step(50, 8 * k),
        "Greeks in a curve: pillars and steps": lambda k: on_curve(50 * k),
        "`Joint`: members": lambda k: partial(hybrid(2 * k, device).sample_par, m, at=[-1]),
        "States and branches: outer paths": lambda k: branches(k * m // 32, 128),
        "States and branches: branches": lambda k: branches(m // 32, 128 * k),
        "Multilevel: precision squared": multilevel,
    }


class NeuralSde(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, state: int, hidden: int, scale: float = 1.0) -> None:
        super().__init__()
        self.drift = nn.Sequential(nn.Linear(state, hidden), nn.Tanh(), nn.Linear(hidden, state))
        self.scale = scale

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.drift(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.scale * y.sigmoid()


def training_step(model: NeuralSde, paths: int, steps: int) -> object:
    weight = model.drift[0].weight
    start, times = weight.new_zeros(paths, weight.shape[1]), weight.new_tensor([0.0, 1.0])
    loss = sdeint(model, start, times, dt=1 / steps, key=1).square().mean()
    return torch.autograd.grad(loss, list(model.parameters()))


def sdeint_jobs(m: int, device: str) -> dict[str, Job]:
    def training(state: int = 4, hidden: int = 32, paths: int = m // 32, steps: int = 128) -> Work:
        return partial(training_step, NeuralSde(state, hidden).to(device), paths, steps)

    return {
        "Training by `sdeint`: steps": lambda k: training(steps=128 * k),
        "Training by `sdeint`: paths": lambda k: training(paths=k * m // 32),
        "Training by `sdeint`: hidden units": lambda k: training(hidden=32 * k),
        "Training by `sdeint`: components": lambda k: training(state=4 * k),
    }


def tracing_jobs() -> dict[str, Job]:
    """Each call traces a new program, derives its gradient, and runs both on a few paths of the CPU."""
    spot = leaf(1.0, "cpu")

    def formula(terms: int) -> object:
        scale = next(UNSEEN)
        model = p.Sde(lambda t, x: sum((scale * i * x).sin() for i in range(terms)), 0.2, spot, 5)
        return torch.autograd.grad(model.sample_par(32).sum(), spot)

    def payoff(dates: int) -> object:
        power = next(UNSEEN)
        model = p.Gbm(0.0, 0.2, dates + 1, spot)
        return model.greeks(lambda x: sum(x[:, i] ** power for i in range(1, dates + 1)), 32, [spot])

    def barrier(dates: int) -> object:
        power = next(UNSEEN)
        return p.Gbm(0.0, 0.2, dates + 1, spot).greeks(lambda x: down_and_out(100 * x**power), 32, [spot])

    def network(width: int) -> object:
        return training_step(NeuralSde(width, width, next(UNSEEN)), 32, 2)

    def joint(members: int) -> object:
        return hybrid(members, "cpu", next(UNSEEN)).sample_par(32, at=[-1])

    return {
        "Tracing a drift: terms": lambda k: partial(formula, 10 * k),
        "Tracing a payoff: dates in a loop": lambda k: partial(payoff, 6 * k),
        "Tracing a barrier: dates": lambda k: partial(barrier, 250 * k),
        "Tracing a network: width (square)": lambda k: partial(network, 32 * k),
        "Tracing a `Joint`: members": lambda k: partial(joint, 2 * k),
    }


def path_jobs(device: str) -> dict[str, Job]:
    m = 2**18 if device == "cuda" else 2**14
    groups = (sampling_jobs, greek_jobs, finance_jobs, sdeint_jobs)
    return {name: job for group in groups for name, job in group(m, device).items()} | tracing_jobs()
