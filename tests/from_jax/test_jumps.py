"""Derivatives of a mean across jumps and kinks: right where torch runs the payoff, and else refused."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from scipy import stats

from torch_tensor0.engine.operators import _jumps
from torch_tensor0.jax import processes

M = 1 << 14
SIGMA = 0.2


def gbm(spot=1.0, n=2, **keywords):
    return processes.Gbm(0.0, SIGMA, n, spot, **keywords)


def exact(f):
    """The delta and the gamma at a spot of 1 of ``f`` of the last point, by quadrature of their scores."""
    z = np.linspace(-7, 7, 200_001)
    values = (
        np.asarray(jax.jit(f)(np.exp(SIGMA * z - SIGMA**2 / 2)), float) * stats.norm.pdf(z) * (z[1] - z[0])
    )
    return values @ z / SIGMA, values @ ((z * z - 1) / SIGMA**2 - z / SIGMA)


def assert_near(estimate, truth, share=0.1):
    assert abs(estimate.mean - truth) <= 4 * estimate.stderr + 1e-3
    assert estimate.stderr < share * abs(truth)


def at_the_end(f, route=lambda x: x):
    return lambda x: f(route(x)[:, -1])


def in_jax(x):
    return lax.reduce_precision(x, 11, 52)


def in_torch(x):
    return x + 0 * lax.stop_gradient(x)


def beside(x, level):
    return jnp.stack([x, jnp.full_like(x, level)], 1)


JUMPS = {
    "where": lambda x: jnp.where(x > 1, x, 0),
    "sign": lambda x: jnp.sign(x - 1),
    "round": lambda x: jnp.round(x + 0.4),
    "floor_divide": lambda x: x // 1,
    "index": lambda x: jnp.array([0.0, 1.0, 5.0, 6.0])[(2 * x).astype(int)],
    "argmax": lambda x: beside(x, 1.1).argmax(1),
    "all": lambda x: (beside(x, 2.0) > 1).all(1),
    "searchsorted": lambda x: jnp.searchsorted(np.array([0.9, 1.2]), x),
    "slope of a kink": jax.vmap(jax.grad(lambda x: jax.nn.leaky_relu(x - 1))),
}
KINKS = {
    "maximum": lambda x: jnp.maximum(x - 1, 0),
    "clip": lambda x: jnp.clip(x, 1, 1.5),
    "abs": lambda x: abs(x - 1.1),
    "min": lambda x: beside(x, 1.0).min(1),
    "sort": lambda x: jnp.sort(beside(x, 1.0))[:, 1],
    "activations": lambda x: jax.nn.leaky_relu(x - 1, 0.3) + jax.nn.elu(x - 0.9, 0.2) + jax.nn.relu6(x - 1.1),
}


def smooth(x):
    return (
        special.ndtr(4 * x - 3) + jax.nn.logsumexp(beside(x, 1.0), 1) + jax.nn.softmax(beside(x, 1.0))[:, 0]
    )


@pytest.fixture
def twins(monkeypatch):
    """For each derivative of a program, whether it had to replay paths."""
    seen, surrogate_of = [], _jumps.surrogate_of

    def watched(*args):
        seen.append((found := surrogate_of(*args)) is not None)
        return found

    monkeypatch.setattr(_jumps, "surrogate_of", watched)
    return seen


@pytest.mark.parametrize("name", JUMPS)
def test_the_delta_of_a_jump(place, name):
    f = at_the_end(JUMPS[name])
    assert gbm().device_fallback(f) is None
    assert_near(gbm().greeks(f, M, "x0", key=1)[1][0], exact(JUMPS[name])[0])


@pytest.mark.parametrize("name", KINKS)
def test_a_kink_has_a_gamma_and_costs_a_delta_nothing(place, twins, name):
    f = at_the_end(KINKS[name])
    gbm().greeks(f, 64, "x0", key=1)
    assert not any(twins)
    _, (delta,), ((gamma,),) = gbm().greeks(f, M, "x0", key=1, order=2)
    assert any(twins)
    for pair in zip((delta, gamma), exact(KINKS[name]), strict=True):
        assert_near(*pair)


def test_the_branches_of_a_smooth_function_are_no_jumps(place, twins):
    jax.eval_shape(jax.grad(partial(slope, gbm, at_the_end(smooth, in_jax))), 1.0)
    _, (delta,), ((gamma,),) = gbm().greeks(at_the_end(smooth), M, "x0", key=1, order=2)
    assert not any(twins)
    for pair in zip((delta, gamma), exact(smooth), strict=True):
        assert_near(*pair)


def test_every_transformation_sees_a_barrier_move(place):
    def price(level):
        return gbm().expectation(lambda x: x[:, -1] > level, M, key=1).mean

    delta, gamma = exact(lambda x: x > 1)
    slopes = [
        jax.grad(price)(1.0),
        jax.jit(jax.jacfwd(price))(1.0),
        jax.grad(lambda levels: jax.vmap(price)(levels)[1])(jnp.array([2.0, 1.0]))[1],
    ]
    np.testing.assert_allclose(slopes, -delta, rtol=0.02)
    np.testing.assert_allclose(jax.hessian(price)(1.0), gamma + 2 * delta, rtol=0.1)


def test_a_knock_out_on_fifty_dates(place):
    """The case of Broadie, Glasserman and Kou (1997), by quadrature."""

    def calls(q):
        call = np.exp(-0.02) * jax.nn.relu(q.x[:, -1] - 100)
        return {"dates": call * (q.x.min(1) > 95), "statistic": call * jnp.isinf(q.hit[:, -1])}

    statistics = {"hit": processes.FirstPassage(level=95.0, direction="down")}
    process = processes.Gbm(0.1, 0.3, 51, 100.0, 0.2, statistics=statistics)
    for delta in process.greeks(calls, M, "x0", key=1)[1][0].values():
        assert_near(delta, 0.797814, 0.05)


def test_a_jump_in_a_payoff_that_stays_in_pytorch(place):
    f = at_the_end(JUMPS["where"], in_torch)
    assert "stays in PyTorch" in gbm().device_fallback(f)
    prices = jax.vmap(lambda spot: gbm(spot).expectation(f, M, key=1).mean)
    np.testing.assert_allclose(jax.jacfwd(prices)(jnp.ones(1)), exact(JUMPS["where"])[0], rtol=0.1)


def switching(x0, route=lambda x: x):
    """Two steps of a unit of time, of which the second has a drift of 1 above 0."""
    return processes.Sde(lambda t, x: jnp.where(route(x) > 0, t, 0), 1.0, x0, 3, 2.0)


def with_jumps_at(rate):
    return processes.LevyDiffusion(0.0, 0.1, processes.Normal(1.0, 0.1), rate, 3)


def with_days(spot):
    return gbm(
        spot, 3, statistics={"days": processes.Accumulator(lambda days, _, after: days + (after.x > 1))}
    )


def slope(model, f, point=1.0, m=8):
    return jax.grad(lambda x: model(x).expectation(f, m, key=1).mean)(point)


def test_jumps_inside_the_model(place):
    assert slope(switching, lambda x: x[:, -1], 0.0, M) == pytest.approx(1 + stats.norm.pdf(0), rel=0.02)
    assert slope(with_jumps_at, lambda x: x[:, -1], 0.0, M) == pytest.approx(1, rel=0.03)


def looped(x):
    return lax.scan(lambda pair, _: ((x, pair[1] + (pair[0] > 1)), None), (0 * x, 0 * x), length=2)[0][1]


@pytest.mark.parametrize(
    ("model", "f", "message"),
    [
        (gbm, at_the_end(JUMPS["where"], in_jax), "jump in `gt`: f stays in JAX, since it applies reduce_p"),
        (gbm, at_the_end(JUMPS["index"], in_jax), "`convert_element_type`"),
        (gbm, at_the_end(JUMPS["round"], in_jax), "`round`"),
        (gbm, at_the_end(JUMPS["slope of a kink"], in_jax), "`ge`"),
        (gbm, at_the_end(looped, in_jax), "`gt`"),
        (gbm, at_the_end(lambda x: lax.while_loop(lambda y: y.max() < 2, lambda y: 2 * y, x)), "`lt`"),
        (gbm, at_the_end(lambda x: x * bool(x[0] > 1)), "cannot be traced"),
        (switching, at_the_end(jnp.sin, in_jax), "of the model's functions"),
        (lambda x: switching(x, in_torch), at_the_end(jnp.sin, in_jax), "`gt` of the model's functions"),
        (with_days, lambda q: in_jax(q.days)[:, -1], "of the statistic 'days'"),
        (lambda x: with_jumps_at(x - 1), at_the_end(jnp.sin, in_jax), "rate of jumps at 0"),
    ],
)
def test_a_jump_that_stays_in_jax_is_refused(model, f, message):
    with pytest.raises(NotImplementedError, match=message):
        slope(model, f)


def test_each_mode_refuses_and_gives_the_price():
    def price(level, notional=1.0):
        return gbm().expectation(lambda x: notional * (in_jax(x)[:, -1] > level), 8, key=1).mean

    expected = (gbm().sample_par(8, key=1)[:, -1] > 1).mean()
    assert jax.jit(jax.value_and_grad(price, 1))(1.0, 1.0) == (expected, expected)
    for refused in (
        jax.jacfwd(price),
        jax.grad(jax.jit(price)),
        lambda level: jax.jit(jax.vmap(jax.jacfwd(price)))(jnp.full(2, level)),
        jax.grad(lambda level: jax.grad(price, 1)(level, 1.0)),
        lambda _: gbm().greeks(at_the_end(JUMPS["sign"], in_jax), 8, "x0", key=1),
    ):
        with pytest.raises(NotImplementedError, match="across the jump"):
            refused(1.0)
    rate = jax.jit(lambda x: slope(with_jumps_at, at_the_end(jnp.sin, in_jax), x))
    assert np.isnan(rate(0.0))
    assert np.isfinite(rate(1.0))


def test_jumps_that_do_not_move_a_mean_are_let_through():
    def network(q, scale=1.0):
        x = in_jax(q.x)[:, -1]
        kinked = sum(f(x) for f in KINKS.values()) + jax.nn.relu(x - 1) + jax.nn.softplus(x)
        return jnp.where(scale > 0, kinked, 0) * (lax.stop_gradient(x) > 0.9) * ~jnp.isnan(x)

    def book(spot):
        return with_days(spot).expectation(lambda q: {"used": network(q, spot), "other": q.days}, 8, key=1)

    found = jax.jit(jax.grad(lambda spot: book(spot)["used"].mean))(1.0)
    expected = jax.jit(jax.grad(lambda spot: network(with_days(spot).sample_par(8, key=1)).mean()))(1.0)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(NotImplementedError, match="second derivative of a mean across the kink"):
        jax.grad(lambda x: slope(gbm, at_the_end(jax.nn.relu, in_jax), x))(1.0)


def test_a_comparison_of_counts_has_its_likelihood_ratio():
    counts, f = partial(processes.PoissonSubordinator, n=2), at_the_end(lambda x: x > 0, in_jax)
    assert jax.jit(partial(slope, counts, f, m=M))(1.0) == pytest.approx(np.exp(-1), rel=0.05)


def test_the_error_of_a_jump_in_replicates_has_no_slope():
    def estimate(spot):
        return gbm(spot, sampler="sobol").expectation(lambda x: x[:, -1] > 1.0, 1024, key=1)

    delta = stats.norm.pdf(SIGMA / 2) / SIGMA
    assert jax.grad(lambda spot: estimate(spot).mean)(1.0) == pytest.approx(delta, rel=0.01)
    of_mean, of_stderr = jax.jacfwd(estimate)(1.0)
    assert of_mean == pytest.approx(delta, rel=0.01)
    assert jnp.isnan(of_stderr)
    with pytest.raises(Exception, match="stderr across a comparison"):
        jax.grad(lambda spot: estimate(spot).stderr)(1.0).block_until_ready()


def test_the_error_of_pairs_that_stay_in_jax_has_no_slope_in_a_rate():
    def estimate(sigma, rate):
        model = processes.MjdLog(
            0.0, sigma=sigma, lambda_=rate, nu=-0.1, omega=0.1, n=3, sampler="antithetic"
        )
        return model.expectation(lambda s: in_jax(s)[:, -1], 256, key=1)

    assert jax.grad(lambda sigma: estimate(sigma, 2.0).stderr)(0.2) > 0
    of_mean, of_stderr = jax.jacfwd(estimate, 1)(0.2, 2.0)
    assert of_mean == pytest.approx(jax.grad(lambda rate: estimate(0.2, rate).mean)(2.0).item(), rel=1e-4)
    assert jnp.isnan(of_stderr)
    with pytest.raises(NotImplementedError, match="stderr in a rate of events"):
        jax.grad(lambda rate: estimate(0.2, rate).stderr)(2.0)


def test_a_variance_that_reaches_zero_is_served_in_the_kernel_and_refused_in_jax():
    def mean_root(sigma, route=lambda x: x):
        cir = processes.Cir(1.5, 0.04, sigma, 3, x0=0.04, t=0.5, scheme="qe")
        return cir.expectation(lambda x: jnp.sqrt(route(x)[:, -1]), 16 * M, key=1).mean

    assert jax.grad(mean_root)(0.5) == pytest.approx(-0.1523, rel=0.04)  # By quadrature.
    with pytest.raises(NotImplementedError, match=r"Feller condition is broken.*stays in JAX"):
        jax.grad(mean_root)(0.5, in_jax)
    compiled = jax.jit(jax.grad(partial(mean_root, route=in_jax)))
    assert jnp.isnan(compiled(0.5))
    assert float(compiled(0.3)) == pytest.approx(float(jax.grad(mean_root)(0.3)), rel=1e-3)


def test_events_that_never_come_are_refused():
    def count(alpha, mu):
        hawkes = processes.Hawkes(mu, alpha, 2.0, 4, lambda0=3.0)
        return hawkes.expectation(lambda t: jnp.isfinite(in_jax(t)).sum(1) * alpha, 64, key=1).mean

    assert jax.grad(count)(1.0, 0.5) == 4
    assert 1 < count(1.0, 0.0) < 4
    with pytest.raises(NotImplementedError, match="`times` of Hawkes, since some events never come"):
        jax.grad(count)(1.0, 0.0)
    assert jnp.isnan(jax.jit(jax.grad(count, 1))(1.0, 0.0))


def test_events_that_never_come_leave_no_slope_in_the_kernel():
    def count(alpha):
        hawkes = processes.Hawkes(0.0, alpha, 2.0, 4, lambda0=3.0)
        return hawkes.expectation(lambda t: jnp.isfinite(t).sum(1) * 1.0, 64, key=1).mean

    assert jnp.isnan(jax.grad(count)(1.0))
