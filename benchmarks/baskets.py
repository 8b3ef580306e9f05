"""A call on a basket of correlated assets, with its gradient in every spot, volatility and correlation.

JAX runs at its default precision. On a GPU such as the H100 its float32 matrix products are then in TF32, on
the tensor cores, with factors rounded to 11 significant bits. Ours keep all 24 bits of float32.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.harness import Work, beside, duration, race, table
from benchmarks.path_peers import jax, jnp
from catalogue.wide import between, correlations
from torch_tensor0 import processes as p

STEPS, RATE, STRIKE = 52, 0.03, 1.0
# The scheme, and whether the call is on the mean over time.
CONTRACTS = {"European": ("exact", False), "European, Euler": ("euler", False), "Asian": ("exact", True)}


def market(assets: int) -> list[Any]:
    return [between(0.8, 1.2, assets), between(0.15, 0.35, assets), correlations(assets)]


def ours(assets: int, scheme: str, is_asian: bool, m: int, device: str) -> Work:
    leaves = [torch.tensor(values, device=device, requires_grad=True) for values in market(assets)]
    x0, sigma, rho = leaves
    statistics = {"average": p.RunningMean(lambda point: point.x.mean())} if is_asian else None
    model = p.MultiGbm(RATE, sigma, rho, STEPS + 1, x0, scheme=scheme, statistics=statistics)

    def work() -> tuple[torch.Tensor, ...]:
        paths = model.sample_par(m, at=[-1])
        price = ((paths.average if is_asian else paths.mean(1)) - STRIKE).relu().mean()
        return price.detach(), *torch.autograd.grad(price, leaves)

    return work


def jax_price(scheme: str, is_asian: bool, m: int, form: str) -> Callable[..., Any]:
    """A scan, whose ``form`` is "plain", "recomputed" on the way back, or "summed".

    The last adds up independent normals and correlates them once, which exact steps to one date allow.
    """
    h = 1 / STEPS

    def price(values: Any, key: Any) -> Any:
        x0, sigma, rho = values
        loadings = (h**0.5 * sigma[:, None] * jnp.linalg.cholesky(rho)).T
        drift, shape = (RATE - sigma**2 / 2) * h, (m, len(x0))

        def body(state: Any, key: Any) -> Any:
            (x, total), z = state, jax.random.normal(key, shape)
            if form == "summed":
                return (x + z, total), None
            x = x + x * (RATE * h + z @ loadings) if scheme == "euler" else x + drift + z @ loadings
            return (x, total + (x0 * jnp.exp(x)).mean(1) if is_asian else total), None

        start = jnp.broadcast_to(x0, shape) if scheme == "euler" else jnp.zeros(shape)
        step = jax.checkpoint(body) if form == "recomputed" else body
        x, total = jax.lax.scan(step, (start, jnp.full(m, x0.mean())), jax.random.split(key, STEPS))[0]
        x = STEPS * drift + x @ loadings if form == "summed" else x
        last = (x if scheme == "euler" else x0 * jnp.exp(x)).mean(1)
        return jnp.maximum((total / (STEPS + 1) if is_asian else last) - STRIKE, 0).mean()

    def with_gradients(values: Any, key: Any) -> Any:
        value, gradients = jax.value_and_grad(price)(values, key)
        return value, *gradients

    return with_gradients


def jax_forms(assets: int, scheme: str, is_asian: bool, m: int, device: str) -> dict[str, Work]:
    if jax is None:
        return {}
    place = jax.devices("gpu" if device == "cuda" else "cpu")[0]
    arguments = jax.device_put(([jnp.asarray(values) for values in market(assets)], jax.random.key(0)), place)
    forms = ("plain", "summed" if scheme == "exact" and not is_asian else "recomputed")
    return {form: partial(jax.jit(jax_price(scheme, is_asian, m, form)), *arguments) for form in forms}


def rows(m: int, device: str) -> Iterator[list[str]]:
    for name, contract in CONTRACTS.items():
        for assets in (30, 100):
            work, forms = ours(assets, *contract, m, device), jax_forms(assets, *contract, m, device)
            price, deltas, vegas, _ = work()
            for form in forms.values():  # The noise differs, so they agree only to a few standard errors.
                for found, expected in zip(form(), (price, deltas, vegas), strict=False):
                    assert abs(float(found.sum()) / float(expected.sum()) - 1) < 25 / m**0.5
            times = race({"ours": work, **forms}, device, rounds=3)
            best = min(forms, key=times.__getitem__, default="-")
            yield [
                name,
                str(assets),
                duration(times["ours"]),
                beside(times, "plain"),
                beside(times, best),
                best,
            ]


def run(device: str) -> None:
    m = 2**18 if device == "cuda" else 2**13
    header = ["Call", "Assets", "Ours", "A plain JAX `scan`", "The best JAX `scan`", "Its form"]
    table(f"A basket's price and gradients, {m} paths of {STEPS} steps, float32", header, rows(m, device))
