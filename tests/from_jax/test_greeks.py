"""Payoffs that are staged for torch or stay in JAX, and their Greeks."""

from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import stats

from torch_tensor0 import processes as torch_processes
from torch_tensor0.jax import _callback, _estimates, processes
from torch_tensor0.ops._watching import watching


def in_jax(f):
    """``f``, with an operation that cannot be staged."""
    return lambda x, **params: f(jax.lax.reduce_precision(x, 11, 52), **params)


both_routes = pytest.mark.parametrize("route", [lambda f: f, in_jax], ids=["staged", "in_jax"])


def assert_near(estimate, exact):
    assert estimate.mean.shape == estimate.stderr.shape == np.shape(exact)
    assert (abs(estimate.mean - exact) <= 4.5 * estimate.stderr + 1e-12).all()
    assert estimate.stderr.max() < 0.05 * np.abs(exact).max()


steep_sine = jax.custom_jvp(lambda x: jnp.sin(x))
steep_sine.defjvps(lambda tangent, *_: 2 * tangent)


def book(x):
    weights = np.linspace(0, 1, x.shape[-1])
    alive = jax.lax.scan(lambda alive, s: (alive & (s > 0.8), None), x[..., 0] > 0, jnp.moveaxis(x, -1, 0))[0]
    return {
        "ladder": jnp.maximum(x[..., -1:] - jnp.array([0.9, 1.1]), 0),
        "asian": jax.nn.relu(x @ weights - 2),
        "barrier": jnp.where(x.min(-1) > 0.9, (x[..., -1] - 1.1) ** 2.0, 0),
        "alive": alive,
    }


@pytest.mark.parametrize("sigma", [0.2, [0.2, 0.3]], ids=["one", "batch"])
def test_a_staged_payoff_is_that_of_the_paths(place, x64, sigma):
    gbm = processes.Gbm(0.0, sigma, 5)
    assert gbm.device_fallback(book) is None
    found, values = gbm.expectation(book, 300, key=1), jax.jit(book)(gbm.sample_par(300, key=1))
    assert list(found) == ["ladder", "asian", "barrier", "alive"]
    for name, each in values.items():
        axis = np.ndim(sigma)
        expected = np.mean(np.array(each), axis), stats.sem(np.array(each, float), axis)
        np.testing.assert_allclose(found[name], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: x - x.mean(0), "reduce_sum along the axis of the paths"),
        (lambda x: x.cumsum(0), "cumsum along"),
        (lambda x: x[::-1], "rev along"),
        (lambda x: jnp.roll(x, 1, 0), "along the axis"),
        (lambda x: x.reshape(2, -1).T, "reshape along"),
        (lambda x: x * jax.random.normal(jax.random.key(0), x.shape), "along the axis"),
        (lambda x: x / len(x), "uses the number of paths"),
        (lambda x: x * np.arange(len(x))[:, None], "an entry for each path"),
        (lambda x: x * np.arange(10)[:, None], "cannot be traced"),
        (in_jax(jnp.sin), "applies reduce_precision"),
        (steep_sine, "custom_jvp"),
    ],
)
def test_a_payoff_that_cannot_be_staged_keeps_its_meaning(f, reason):
    gbm = processes.Gbm(0.0, 0.2, 2)
    assert reason in gbm.device_fallback(f)
    found, expected = jax.jit(lambda: (gbm.expectation(f, 10, key=1).mean, f(gbm.sample_par(10, key=1))))()
    np.testing.assert_allclose(found, np.mean(np.array(expected), 0), rtol=1e-5, atol=1e-6)


def test_a_new_strike_makes_no_new_function():
    def price(strike):
        return processes.Gbm(0.0, 0.2, 2).expectation(lambda x: jax.nn.relu(x[:, 1] - strike), 99, key=1).mean

    first = price(0.9)
    made = _estimates.expectation_function.cache_info().misses
    assert price(1.1) < first
    assert _estimates.expectation_function.cache_info().misses == made


@both_routes
def test_greeks_are_those_of_black_and_scholes(place, x64, route):
    strikes = np.array([90.0, 100.0, 110.0])

    def options(x, mu, strikes, notional):
        return {"calls": notional * jnp.exp(-mu) * jax.nn.relu(x - strikes), "forward": x[:, 0]}

    def run(spot):
        gbm = processes.Gbm(0.05, 0.2, 2, x0=spot, sampler="antithetic")
        params = {"mu": 0.05, "strikes": strikes, "notional": 2}
        common = {"key": 1, "at": [-1], "control": (lambda x: x[:, 0], spot * np.exp(0.05))}
        wrt = ["x0", "mu", "strikes", "t"]
        found = gbm.greeks(route(options), 20_002, wrt, params=params, jacobian=True, **common)
        return found, gbm.expectation(lambda x: options(x, **params), 20_002, **common)

    if route is in_jax:
        (prices, slopes), expected = jax.device_get(jax.jit(run)(105.0))
    else:
        both = jax.jit(jax.vmap(run))(np.array([100.0, 105.0]))
        (prices, slopes), expected = jax.tree.map(lambda x: np.array(x)[1], both)
    np.testing.assert_allclose(prices["calls"], expected["calls"], rtol=1e-8)
    d = (np.log(105 / strikes) + 0.05) / 0.2 + 0.1
    paid = 2 * np.exp(-0.05) * stats.norm.cdf(d - 0.2)
    exact = 2 * stats.norm.cdf(d), strikes * paid, np.diag(-paid)
    for found, value in zip(slopes, exact, strict=False):
        assert_near(found["calls"], value)
    assert_near(slopes[3]["forward"], 0.05 * 105 * np.exp(0.05))
    assert slopes[0]["forward"].stderr < 1e-12  # The control is a multiple of this derivative.


@both_routes
def test_greeks_reach_into_arguments_and_have_likelihood_ratios(place, x64, route):
    law = processes.Exponential(2.0)
    levy = processes.LevyDiffusion(processes.PerStep([1.0, 1.0]), 0.0, law, 3.0, 3, x0=1.0)
    wrt = ["gamma_", "distribution.rate", "lambda_"]
    _, slopes = jax.jit(lambda: levy.greeks(route(lambda x: x[:, -1]), 20_000, wrt, key=1))()
    for found, exact in zip(slopes, ([0.5, 0.5], -0.75, 0.5), strict=True):
        assert_near(found, np.array(exact))


@both_routes
def test_second_derivatives_are_those_of_torch(place, x64, route):
    def book(softplus, x, k):
        return {"calls": softplus(x[:, 1:] - k), "square": k * x[:, -1] ** 2}

    point = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (0.2, [0.9])]
    options = {"key": 1, "order": 2, "jacobian": True}
    expected = torch_processes.Gbm(0.0, point[0], 3).greeks(
        lambda x: book(torch.nn.functional.softplus, x, point[1]), 64, point, **options
    )
    f = route(partial(book, jax.nn.softplus))
    found = jax.jit(
        lambda: processes.Gbm(0.0, 0.2, 3).greeks(f, 64, ["sigma", "k"], params={"k": [0.9]}, **options)
    )()
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    for pair in pairs[::2] if route is in_jax else pairs:  # There the errors come from other replicates.
        np.testing.assert_allclose(*pair, rtol=1e-9, atol=1e-14, strict=True)


@pytest.mark.parametrize("powers", [2.0, [2.0, 3.0]], ids=["one", "several"])
def test_derivatives_of_a_staged_payoff_are_those_of_its_paths(place, x64, powers):
    def estimate(point, is_staged):
        def f(x):
            return (point[1] * (x if np.ndim(powers) else x[:, 0])) ** np.array(powers)

        gbm = processes.Gbm(0.0, point[0], 3)
        if is_staged:
            mean, stderr = gbm.expectation(f, 50, key=1, at=[-1])
        else:
            values = f(gbm.sample_par(50, key=1, at=[-1]))
            mean, stderr = values.mean(0), values.std(0, ddof=1) / 50**0.5
        return jnp.square(mean).sum(), stderr.sum()

    def derivatives(point, is_staged):
        def mean(point):
            return estimate(point, is_staged)[0]

        return [
            jax.hessian(mean)(point),
            jax.grad(lambda point: estimate(point, is_staged)[1])(point),
            jax.jvp(lambda point: jnp.stack(estimate(point, is_staged)), [point], [point])[1],
            jax.grad(lambda points: jax.vmap(mean)(points).prod())(jnp.stack([point, 2 * point])),
        ]

    found, expected = (jax.jit(derivatives, static_argnums=1)(jnp.array([0.2, 0.9]), each) for each in (1, 0))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-8)


@pytest.fixture
def launches(monkeypatch):
    """The numbers of paths of the launches that XLA's callbacks make."""
    seen, prepared = [], _callback._with_subnormals

    def watcher(operator, args, keywords):
        if operator is torch.ops.tensor0.paths.default:
            seen.append(args[3])
        return operator(*args, **keywords)

    @contextmanager
    def watched():
        with prepared(), watching(watcher):
            yield

    monkeypatch.setattr(_callback, "_with_subnormals", watched)
    return seen


@pytest.mark.parametrize(
    ("case", "passes"), [("call", 1), ("basket", 1), ("ladder", 2), ("stored", 2), ("digital", 1)]
)
def test_a_gradient_takes_no_extra_forward_pass(place, launches, case, passes):
    def price(sigma, strike):
        process = processes.Heston(2.0, 0.04, sigma, -0.7, 0.0, 4, scheme="euler")
        f = {
            "call": lambda q: jax.nn.relu(q.s[:, -1] - strike),
            "basket": lambda x: jax.nn.relu(x[..., -1].mean(-1) - strike),
            "ladder": lambda q: jax.nn.relu(q.s[:, -1:] - strike * jnp.array([0.9, 1.1])),
            "stored": lambda q: jax.lax.stop_gradient(q.v[:, -1]) * q.s[:, -1] * strike,
            "digital": lambda q: q.s[:, -1] + (q.s[:, -1] > strike),
        }[case]
        if case == "basket":
            process = processes.MultiGbm(0.0, sigma, np.eye(20), 4, 1.0)
        return process.expectation(f, 999, key=1).mean.sum()

    jax.block_until_ready(jax.jit(jax.value_and_grad(price, (0, 1)))(0.3, 1.0))
    assert launches.count(999) == passes


def greeks(wrt="sigma", f=jnp.sin, sigma=0.2, **options):
    return processes.Gbm(0.0, sigma, 2).greeks(f, 8, wrt, key=0, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: greeks("vol"), "'vol' is not among"),
        (lambda: greeks([0]), "must list names"),
        (lambda: greeks("times"), "not given as numbers"),
        (lambda: greeks("n"), "n must be"),
        (lambda: greeks("k", lambda x, k: x, params={"k": 1}), r"reaches wrt\[0\]"),
        (lambda: greeks(f=lambda x, sigma: x, params={"sigma": [1, 2]}), "in params"),
        (lambda: jax.grad(lambda x: greeks(sigma=x)[0].mean.sum())(0.2), "no derivatives"),
    ],
)
def test_bad_greeks_are_refused_while_tracing(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        jax.make_jaxpr(call)()
