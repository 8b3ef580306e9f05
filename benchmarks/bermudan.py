"""Early exercise beside QuantLib and JAX: ``python -m benchmarks.bermudan --device cpu|cuda [--large]``.

Every contender fits its policy on one set of paths, and values it on another of the same size.
"""

import argparse
import os
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import Work, beside, duration, optional, peak_bytes, race, table
from benchmarks.path_peers import jax, jnp, qe_step
from torch_tensor0 import finance
from torch_tensor0.processes import Gbm, Heston, Joint

PUT_PATHS, PUT_DATES = 100_000, 50
# kappa, theta, sigma, rho, s0 and v0 of each asset.
ASSET = 2.0, 0.04, 0.3, -0.5, 100.0, 0.04
RATE, DIVIDEND, CORRELATION, STRIKE = 0.05, 0.1, 0.3, 100.0


class Size(NamedTuple):
    assets: int
    paths: int
    dates: int
    budget: int  # The process's batch budget, with which the paths are drawn only once.


SIZES = {"cuda": Size(5, 25_000, 252, 16 << 30), "cpu": Size(5, 2_500, 252, 1 << 30)}
LARGE = Size(10, 100_000, 1260, 40 << 30)


def our_put(device: str) -> Work:
    process = Gbm(0.06, 0.2, PUT_DATES + 1, 36.0, dtype=torch.float64, device=device)
    dates = range(1, PUT_DATES + 1)
    return partial(finance.bermudan, process, lambda s: 40 - s, PUT_PATHS, at=dates, discount=0.06, key=1)


def quantlib_put(ql: Any) -> tuple[float, float]:
    """QuantLib keeps its default basis, a quadratic, which is cheaper than our quartic."""
    today, days = ql.Date(2, 1, 2025), ql.Actual365Fixed()
    ql.Settings.instance().evaluationDate = today
    process = ql.BlackScholesProcess(
        ql.QuoteHandle(ql.SimpleQuote(36.0)),
        ql.YieldTermStructureHandle(ql.FlatForward(today, 0.06, days)),
        ql.BlackVolTermStructureHandle(ql.BlackConstantVol(today, ql.NullCalendar(), 0.2, days)),
    )
    option = ql.VanillaOption(
        ql.PlainVanillaPayoff(ql.Option.Put, 40.0), ql.AmericanExercise(today, today + 365)
    )
    sizes = {"timeSteps": PUT_DATES, "requiredSamples": PUT_PATHS, "nCalibrationSamples": PUT_PATHS}
    option.setPricingEngine(ql.MCAmericanEngine(process, "pseudorandom", seed=1, **sizes))
    return option.NPV(), option.errorEstimate()


def put_table(device: str) -> None:
    ql = optional("QuantLib") if device == "cpu" else None
    contenders = {"ours": our_put(device)}
    if ql:
        contenders["QuantLib"] = partial(quantlib_put, ql)
    times = race(contenders, device, rounds=3)
    rows = [
        [
            name,
            "{:.4f} +- {:.4f}".format(*work()),
            duration(times[name]) if name == "ours" else beside(times, name),
        ]
        for name, work in contenders.items()
    ]
    table(
        f"A put on {PUT_DATES} dates, worth 4.4778: {PUT_PATHS:,} paths, float64", ["", "Price", "Time"], rows
    )


def best_price(paths: Any) -> Tensor:
    return torch.stack([asset.s for asset in paths]).amax(0) - STRIKE


def our_best_of(size: Size, device: str) -> dict[str, Work]:
    """Ours gives the price and then its gradients, of which the fifth is the delta of the first asset."""

    def leaf(value: Any) -> Tensor:
        return torch.as_tensor(value, dtype=torch.float64).to(device).requires_grad_()

    assets = [[leaf(value) for value in ASSET] for _ in range(size.assets)]
    rate = leaf(RATE)
    matrix = leaf(torch.eye(size.assets, dtype=torch.float64) * (1 - CORRELATION) + CORRELATION)
    drift = leaf(RATE - DIVIDEND)
    members = {
        f"asset{number}": Heston(kappa, theta, sigma, rho, drift, size.dates + 1, s0, v0, scheme="qe")
        for number, (kappa, theta, sigma, rho, s0, v0) in enumerate(assets)
    }
    process = Joint(members, {tuple(f"{name}.s" for name in members): matrix}, batch_budget=size.budget)
    wrt = [*[each for asset in assets for each in asset], matrix, drift, rate]
    dates = range(1, size.dates + 1)
    price = partial(finance.bermudan, process, best_price, size.paths, at=dates, discount=rate, key=1)

    def with_greeks() -> tuple[Tensor, ...]:
        mean = price().mean
        return mean.detach(), *torch.autograd.grad(mean, wrt)

    return {"ours": with_greeks, "price": torch.no_grad()(price), "errors": partial(price, wrt=wrt)}


def jax_paths(market: Any, key: Any, size: Size, recomputes: bool) -> tuple[Any, Any]:
    """Prices and variances of shape (dates, assets, paths), from noise that is drawn ahead of the scan."""
    (kappa, theta, sigma, rho, s0, v0), matrix, drift, _ = market
    own = jnp.sqrt(1 - rho**2)
    factor = jnp.linalg.cholesky((matrix - jnp.diag(rho[:, 0] ** 2)) / (own * own.T))
    keys, shape = jax.random.split(key, 3), (size.dates, size.assets, size.paths)
    normals = [jax.random.normal(each, shape) for each in keys[:2]]
    noise = normals[0], factor @ normals[1], jax.random.uniform(keys[2], shape)

    def step(state: Any, draws: Any) -> Any:
        state = qe_step(jnp, (kappa, theta, sigma, rho, drift), 1 / size.dates, state, *draws)
        return state, state

    start = jnp.zeros(shape[1:]), jnp.broadcast_to(v0, shape[1:])
    x, v = jax.lax.scan(jax.checkpoint(step) if recomputes else step, start, noise)[1]
    return s0 * jnp.exp(x), v


def jax_features(s: Any, v: Any) -> Any:
    """Our default basis on one date, of shape (features, paths)."""
    states, payoff = jnp.concatenate([s - ASSET[4], v - ASSET[5]]), s.max(0, keepdims=True) - STRIKE
    powers = [payoff**power for power in range(4)]
    return jnp.concatenate([*powers, states, states**2, states * payoff])


def jax_policy(s: Any, v: Any, gains: Any, discounts: Any, is_batched: bool) -> Any:
    """The coefficients of each date. The Gram matrices are made for all dates at once, or in the scan."""

    def prepared(s: Any, v: Any, gains: Any, discount: Any) -> Any:
        features = jax_features(s, v) * (discount * (gains > 0))
        gram = features @ features.T
        scales = jax.lax.rsqrt(jnp.diag(gram) + 1e-300)
        factor = jnp.linalg.cholesky(gram * scales * scales[:, None] + 1e-10 * jnp.eye(len(gram)))
        root = jax.scipy.linalg.solve_triangular(factor, jnp.diag(scales), lower=True)
        return features, root.T @ root, gains

    def step(proceeds: Any, date: Any) -> Any:
        features, inverse, gains = date if is_batched else prepared(*date)
        fit = inverse @ (features @ proceeds)
        return jnp.where(gains > fit @ features, gains, proceeds), fit

    dates = s, v, gains, discounts
    dates = jax.vmap(prepared)(*dates) if is_batched else dates
    return jax.lax.scan(step, jnp.zeros(s.shape[-1]), dates, reverse=True)[1]


def jax_best_of(size: Size, device: str) -> tuple[dict[str, Work], dict[str, Work]]:
    """Two forms of the fit, and two of the valuation with its gradients."""

    def observed(market: Any, key: Any, recomputes: bool) -> Any:
        s, v = jax_paths(market, key, size, recomputes)
        discounts = jnp.exp(-market[-1] * jnp.arange(1, size.dates + 1) / size.dates)[:, None]
        return s, v, discounts * jnp.maximum(s.max(1) - STRIKE, 0), discounts

    def fit(market: Any, key: Any, is_batched: bool) -> Any:
        return jax_policy(*observed(market, key, False), is_batched)

    def price(market: Any, key: Any, fits: Any, recomputes: bool) -> Any:
        s, v, gains, discounts = observed(market, key, recomputes)
        waiting = jax.vmap(lambda fit, s, v: (fit[:, None] * jax_features(s, v)).sum(0))(fits, s, v)
        exercises = (gains > discounts * jnp.maximum(waiting, 0)).at[-1].set(True)
        return jnp.take_along_axis(gains, exercises.argmax(0)[None], 0).mean()

    assets = tuple(jnp.full((size.assets, 1), value) for value in ASSET)
    market = assets, jnp.eye(size.assets) * (1 - CORRELATION) + CORRELATION, RATE - DIVIDEND, RATE
    market, *keys = jax.device_put((market, jax.random.key(1), jax.random.key(2)), jax.devices(device)[0])
    fitting = {
        name: partial(jax.jit(partial(fit, is_batched=name == "batched")), market, keys[0])
        for name in ("batched", "in the scan")
    }
    arguments = market, keys[1], fitting["batched"]()
    valuing = {
        name: partial(
            jax.jit(jax.value_and_grad(partial(price, recomputes=name == "recomputed"))), *arguments
        )
        for name in ("recomputed", "stored")
    }
    return fitting, valuing


def best_of_row(size: Size, device: str, has_peer: bool) -> list[str]:
    contenders = our_best_of(size, device)
    errors = contenders.pop("errors")
    price, *greeks = contenders["ours"]()
    fitting, valuing = jax_best_of(size, device) if has_peer else ({}, {})
    times = race(contenders | fitting | valuing, device, rounds=3)
    theirs = "-"
    if has_peer:
        times["JAX"] = sum(min(times[name] for name in forms) for forms in (fitting, valuing))
        value, slopes = valuing["stored"]()
        theirs = f"{value:.2f}, {slopes[0][4][0, 0]:.3f}"
    return [
        f"{size.assets}, {size.paths:,}, {size.dates:,}",
        duration(times["ours"]),
        beside(times, "JAX"),
        duration(times["price"]),
        duration(race({"errors": errors}, device, rounds=1)["errors"]),
        f"{peak_bytes(contenders['ours'], device) / 2**30:.1f} GiB",
        f"{price:.2f}, {greeks[4]:.3f}",
        theirs,
    ]


def run(device: str, is_large: bool = False) -> None:
    put_table(device)
    if jax:
        with jax.enable_x64():
            rows = [best_of_row(SIZES[device], device, has_peer=True)]
    else:
        rows = [best_of_row(SIZES[device], device, has_peer=False)]
    if is_large:
        rows.append(best_of_row(LARGE, device, has_peer=False))
    times = ["Price and Greeks", "JAX", "Price alone", "With errors of the Greeks"]
    header = ["Assets, paths, dates", *times, "Memory", "Our price, delta", "JAX's"]
    table("A call on the best of correlated Heston assets, QE, float64", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--large", action="store_true", help="add 10 assets on 1,260 dates, in a budget of 40 GiB"
    )
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    run(options.device, options.large)


if __name__ == "__main__":
    main()
