"""The same schemes, written by hand for JAX and for PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.harness import optional

jax = optional("jax")
jnp = optional("jax.numpy")

STRIKE = 100.0


def euler_step(xp: Any, p: Any, h: Any, state: Any, z1: Any, z2: Any, _: Any = None) -> tuple[Any, Any]:
    """Full truncation. The inner `where` keeps the gradient of the root finite at 0."""
    (kappa, theta, sigma, rho, mu), (x, hidden) = p[:5], state
    positive = hidden > 0
    v, root = (
        xp.where(positive, hidden, 0.0),
        xp.where(positive, xp.sqrt(xp.where(positive, hidden, 1.0)), 0.0),
    )
    x = x + (mu * h - 0.5 * h * v) + root * (rho * h**0.5 * z1 + ((1 - rho * rho) * h) ** 0.5 * z2)
    return x, hidden + kappa * h * (theta - v) + sigma * h**0.5 * root * z1


def qe_step(xp: Any, p: Any, h: Any, state: Any, z1: Any, z2: Any, u: Any) -> tuple[Any, Any]:
    """Andersen's step with the martingale correction."""
    (kappa, theta, sigma, rho, mu), (x, v) = p[:5], state
    decay = xp.exp(-kappa * h)
    f = (1 - decay) / kappa
    mean = v * decay + kappa * theta * f
    psi = sigma**2 * f * (v * decay + kappa * theta * f / 2) / mean**2
    inverse = 2 / xp.minimum(psi, 1.5)
    b2 = inverse - 1 + xp.sqrt(inverse * (inverse - 1))
    g, share = mean / (1 + b2), 2 / (xp.maximum(psi, 1.5) + 1)
    rate = share / mean
    updated = xp.where(psi <= 1.5, g * (xp.sqrt(b2) + z1) ** 2, xp.maximum(xp.log(share / (1 - u)), 0) / rate)
    k2, k3 = h / 2 * (kappa * rho / sigma - 0.5) + rho / sigma, h * (1 - rho**2) / 2
    a = k2 + k3 / 2
    log_moment = xp.where(
        psi <= 1.5,
        a * b2 * g / (1 - 2 * a * g) - xp.log(1 - 2 * a * g) / 2,
        xp.log(1 - share + rate * share / (rate - a)),
    )
    return x + mu * h - log_moment - k3 * v / 2 + k2 * updated + xp.sqrt(k3 * (v + updated)) * z2, updated


def jax_heston(scheme: str, m: int, n: int, unroll: int, predrawn: bool, store: bool) -> Callable[..., Any]:
    """A scan over time. Stored paths come back as (n - 1, m), which spares JAX a transpose."""
    step = qe_step if scheme == "qe" else euler_step

    def draw(key: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Any, ...]:
        keys = jax.random.split(key, 3)
        uniform = jax.random.uniform(keys[2], shape, dtype) if scheme == "qe" else None
        return jax.random.normal(keys[0], shape, dtype), jax.random.normal(keys[1], shape, dtype), uniform

    def paths(p: Any, key: Any) -> Any:
        def body(state: Any, noise: Any) -> Any:
            x, v = step(jnp, p, p[7] / (n - 1), state, *(noise if predrawn else draw(noise, (m,), p.dtype)))
            return (x, v), (p[5] * jnp.exp(x), jnp.maximum(v, 0)) if store else None

        noise = draw(key, (n - 1, m), p.dtype) if predrawn else jax.random.split(key, n - 1)
        (x, _), stored = jax.lax.scan(body, (jnp.zeros(m, p.dtype), jnp.full(m, p[6])), noise, unroll=unroll)
        return stored if store else jnp.exp(-p[4] * p[7]) * jnp.maximum(p[5] * jnp.exp(x) - STRIKE, 0).mean()

    return paths


def jax_gbm(m: int, n: int, scan: bool) -> Callable[..., Any]:
    def paths(p: Any, key: Any) -> Any:
        h = p[3] / (n - 1)

        def increments(key: Any, shape: tuple[int, ...]) -> Any:
            return (p[0] - p[1] ** 2 / 2) * h + p[1] * jnp.sqrt(h) * jax.random.normal(key, shape, p.dtype)

        def body(x: Any, key: Any) -> Any:
            x = x + increments(key, (m,))
            return x, p[2] * jnp.exp(x)

        if scan:
            return jax.lax.scan(body, jnp.zeros(m, p.dtype), jax.random.split(key, n - 1), unroll=5)[1]
        return p[2] * jnp.exp(jnp.cumsum(increments(key, (m, n - 1)), 1))

    return paths


def jitted(function: Callable[..., Any], values: list[float], device: str, dtype: str) -> Callable[[], Any]:
    place = jax.devices("gpu" if device == "cuda" else "cpu")[0]
    with jax.enable_x64(dtype == "f64"):
        arguments = jax.device_put((jnp.asarray(values), jax.random.key(0)), place)
        compiled = jax.jit(function).lower(*arguments).compile()

    def run() -> Any:
        with jax.enable_x64(dtype == "f64"):
            return compiled(*arguments)

    return run


def torch_price(p: torch.Tensor, m: int, n: int) -> torch.Tensor:
    values = p.unbind()
    step = partial(euler_step, torch, values, values[7] / (n - 1))
    state = (p.new_zeros(m), values[6].expand(m))
    for _ in range(n - 1):
        state = step(state, *torch.randn(2, m, device=p.device))
    return torch.exp(-values[4] * values[7]) * (values[5] * state[0].exp() - STRIKE).relu().mean()
