"""An autocallable's bucketed vega under local volatility, beside JAX.

Both go from the quotes to the price and its 90 vegas, through the same splines and the same table. JAX has no
derivative at a jump, so its payoff has logistic ramps in place of comparisons.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import duration, optional, race, table
from torch_tensor0.modelling.sources._dupire import NODES, node_width, nodes
from tutorials import exotics as note
from tutorials.bucketed_vega import (
    CORRELATIONS,
    EXPIRIES,
    STEPS_A_QUARTER,
    STRIKES,
    YIELDS,
    basket,
    market_quotes,
)

jax, jnp = optional("jax"), optional("jax.numpy")
POWERS = {"cuda": 20, "cpu": 16}
KEYS = {"cuda": 16, "cpu": 8}
# The scales of JAX's ramps, where the spot is 100.
RAMPS = (0.25, 1.0)
# The steps that JAX unrolls, whether it computes each quarter again instead of storing it, and the paths
# that it takes at once. On a CPU, unrolling is several times slower.
FORMS = {
    "cpu": ((1, False, 2**8), (1, False, 2**10)),
    "cuda": ((1, False, 2**20), (STEPS_A_QUARTER, True, 2**20)),
}
STEPS = len(note.DATES) * STEPS_A_QUARTER
STEP = note.DATES[-1] / STEPS
WIDTH = node_width(torch.tensor(note.DATES[-1], dtype=torch.float64))


def jax_table() -> Callable[[Any], Any]:
    """The function from quotes to local volatilities. All that does not depend on the quotes is done now."""
    from scipy.interpolate import CubicSpline

    y, expiries = nodes(WIDTH).numpy(), np.array(EXPIRIES)
    knots = np.log(np.array(STRIKES) / 100) - np.outer(note.RATE - np.array(YIELDS), expiries)[..., None]
    inside = y.clip(knots[..., :1], knots[..., -1:])
    splines = np.zeros((3, *inside.shape, len(STRIKES)))
    for own in np.ndindex(knots.shape[:2]):
        spline = CubicSpline(knots[own], np.eye(len(STRIKES)), bc_type="natural")
        splines[:, *own] = [spline(inside[own], order) for order in range(3)]
    halves = np.arange(2 * STEPS + 1) * STEP / 2
    weights = np.stack([np.interp(halves, [0, *expiries], [0, *row]) for row in np.eye(len(expiries))], 1)
    middles, rates = weights[1::2], np.diff(weights[::2], axis=0) / STEP
    einsum = partial(jnp.einsum, precision="highest")

    def volatilities(quotes: Any) -> Any:
        w, slope, curvature = einsum("daenk,aek->daen", splines, quotes**2 * expiries[:, None])
        change = slope * (y - inside)
        bend = jnp.tanh(2 * jnp.minimum(change, 0) / w)
        outer = slope * (1 - bend**2)
        smiles = w + jnp.maximum(change, 0) + w * bend / 2, outer, curvature - 4 * slope * outer * bend / w
        w, slope, curvature = einsum("te,daen->dtan", middles, jnp.stack(smiles))
        density = (1 - y * slope / (2 * w)) ** 2 - slope**2 * (1 / (4 * w) + 1 / 16) + curvature / 2
        variance = einsum("te,aen->tan", rates, smiles[0]) / jnp.maximum(density, 0.01)
        return jnp.sqrt(jnp.maximum(variance, 1e-8))

    return volatilities


def smoothed_note(worst: Any, lowest: Any, above: Callable[[Any], Any]) -> Any:
    """The tutorial's note from the worst price on each date and on all, with ``above(x)`` for ``x >= 0``."""
    value, owed, alive = 0.0, 0.0, 1.0
    for level, date in zip(worst, note.DATES, strict=True):
        pays, called = above(level - note.COUPON_LEVEL), above(level - note.CALL_LEVEL)
        owed = owed + note.COUPON
        value = value + alive * math.exp(-note.RATE * date) * (owed * pays + 100 * called)
        owed, alive = owed * (1 - pays), alive * (1 - called)
    knocked_in = above(note.KNOCK_IN_LEVEL - lowest)
    return value + alive * math.exp(-note.RATE * note.DATES[-1]) * (100 + knocked_in * (worst[-1] - 100))


def our_smoothed_note(prices: Tensor) -> Tensor:
    worst = prices[..., 1:].amin(-2)
    return smoothed_note(worst.unbind(-1), worst.amin(-1), lambda x: (x / RAMPS[-1]).sigmoid())


def jax_greeks(m: int, unroll: int, recomputes: bool, chunk: int) -> Callable[..., Any]:
    volatilities, root = jax_table(), np.linalg.cholesky(CORRELATIONS).tolist()
    forwards = 100 * np.exp(np.outer(note.DATES, note.RATE - np.array(YIELDS)))

    def step(y: Any, given: Any) -> tuple[Any, None]:
        row, key = given
        normals = jax.random.normal(key, (3, chunk))
        z = jnp.stack([sum(root[i][j] * normals[j] for j in range(i + 1)) for i in range(3)])
        place = jnp.clip(
            y / (jnp.abs(y) + WIDTH.item()) * ((NODES - 1) / 1.9) + (NODES - 1) / 2, 0, NODES - 1
        )
        left = jnp.minimum(place.astype(int), NODES - 2)
        entry = left + NODES * jnp.arange(3)[:, None]
        low, high = (row.at[each].get(mode="promise_in_bounds") for each in (entry, entry + 1))
        deviation = low + (place - left) * (high - low)
        return y + deviation * (z - deviation / 2), None

    def quarter(y: Any, given: Any) -> tuple[Any, Any]:
        rows, keys, forward = given
        y, _ = jax.lax.scan(step, y, (rows, keys), unroll=unroll)
        return y, (forward[:, None] * jnp.exp(y)).min(0)

    def price(table: Any, key: Any, ramp: Any) -> Any:
        shape = (len(note.DATES), STEPS_A_QUARTER)
        rows = (table * math.sqrt(STEP)).reshape(*shape, -1)
        given = rows, jax.random.split(key, shape), jnp.asarray(forwards)
        _, worst = jax.lax.scan(
            jax.checkpoint(quarter) if recomputes else quarter, jnp.zeros((3, chunk)), given
        )
        return smoothed_note(worst, worst.min(0), lambda x: jax.nn.sigmoid(x / ramp)).mean()

    def greeks(quotes: Any, key: Any, ramp: Any) -> tuple[Any, Any]:
        table, pull_back = jax.vjp(volatilities, quotes)
        keys = jax.random.split(key, m // chunk)
        prices, slopes = jax.lax.map(lambda own: jax.value_and_grad(price)(table, own, ramp), keys)
        return prices.mean(), *pull_back(slopes.mean(0))

    return jax.jit(greeks)


def summary(draws: list[tuple[Any, Any]]) -> tuple[list[str], Tensor, float]:
    """Cells for the price and the total vega, the mean vegas, and the mean square of one call's errors."""
    prices, vegas = (
        torch.tensor([each.tolist() for each in part]).double() for part in zip(*draws, strict=True)
    )
    totals = vegas.sum((1, 2, 3))
    cells = [f"{x.mean():.2f} +- {x.std() / math.sqrt(len(x)):.2f}" for x in (prices, totals)]
    return cells, vegas.mean(0), vegas.var(0).mean().item()


def run(device: str) -> None:
    m, keys = 2 ** POWERS[device], range(KEYS[device])
    quotes = market_quotes(device).requires_grad_()
    model, points = basket(quotes), list(range(0, STEPS + 1, STEPS_A_QUARTER))

    def ours(payoff: Callable[[Tensor], Tensor], key: int = 0) -> tuple[Tensor, Tensor]:
        price, (vegas,) = model.greeks(payoff, m, [quotes], at=points, key=key)
        return price.mean, vegas.mean

    payoffs = {"Ours": note.autocallable, f"Ours, ramps of {RAMPS[-1]:g}": our_smoothed_note}
    assert not any(model.device_fallback(payoff, at=points) for payoff in payoffs.values())
    ways: dict[str, Any] = {name: partial(ours, payoff) for name, payoff in payoffs.items()}
    timed = dict(ways)
    if jax is not None:
        held = jax.device_put(np.array(quotes.tolist()), jax.devices("gpu" if device == "cuda" else "cpu")[0])

        def theirs(form: Callable[..., Any], ramp: float, key: int = 0) -> Any:
            return form(held, jax.random.key(key), ramp)

        forms = {str(form): partial(theirs, jax_greeks(m, *form)) for form in FORMS[device]}
        first = race({name: partial(form, RAMPS[0]) for name, form in forms.items()}, device, rounds=1)
        best = forms[min(first, key=first.__getitem__)]
        ways |= {f"JAX, ramps of {ramp:g}": partial(best, ramp) for ramp in RAMPS}
        timed["JAX"] = partial(best, RAMPS[0])
    times = race(timed, device, rounds=3)

    found = {name: summary([way(key) for key in keys]) for name, way in ways.items()}
    _, exact, exact_noise = found["Ours"]
    rows = []
    for name, (cells, vegas, noise) in found.items():
        seconds = times[name if name in payoffs else "JAX"]
        ratio = seconds / times["Ours"]
        figures = math.sqrt(noise), (vegas - exact).square().mean().sqrt(), ratio, ratio * noise / exact_noise
        rows.append([name, duration(seconds), *cells, *[f"{figure:.2f}" for figure in figures]])
    header = ["", "Time", "Price", "Total vega", "Noise", "Distance", "Time over ours", "At equal noise"]
    table(f"The autocallable under local volatility, 2^{POWERS[device]} paths", header, rows)
