"""Points, payoffs and errors from JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from torch_tensor0.jax import processes


def test_a_time_or_a_mask_is_refused_even_after_the_equal_number():
    gbm = processes.Gbm(0.0, 0.2, 3)
    gbm.sample(0, at=[1])
    for at in ([1.0], jnp.ones(1), [True]):
        with pytest.raises(TypeError, match="at_times"):
            gbm.sample(0, at=at)


def test_every_call_takes_times(place):
    gbm = processes.Gbm(0.0, 0.2, 4, times=[0, 0.1, 0.25, 2], batch_budget=1024)
    calls = [
        gbm.sample,
        lambda **options: gbm.sample_par(5, **options),
        lambda **options: gbm.sample_map(50, jnp.sin, **options),
        lambda **options: gbm.expectation(jnp.sin, 50, **options),
    ]
    for call in calls:
        np.testing.assert_array_equal(call(key=1, at_times=jnp.array([2, 0.1])), call(key=1, at=[3, 1]))
    with pytest.raises(ValueError, match=r"nearest times are 0\.25 and 2"):
        gbm.sample(0, at_times=[1])
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda time: gbm.sample(0, at_times=[time]))(2.0)


def test_a_time_on_a_traced_grid(place):
    growth = jax.jit(lambda horizon: processes.Gbm(1.0, 0.0, 5, t=horizon).sample(0, at_times=[1])[0])
    np.testing.assert_allclose([growth(t) for t in (1.0, 2.0, 3.0)], [np.e, np.e, np.nan], rtol=1e-6)


def test_paths_that_are_paired_with_paths_are_refused_and_a_square_ladder_is_not():
    gbm = processes.Gbm(0.0, 0.2, 3)
    with pytest.raises(ValueError, match="pairs every path"):
        gbm.expectation(lambda x: x * x[:, 0], 9, key=1, at=[-1])
    assert gbm.expectation(lambda x: x - jnp.arange(9), 9, key=1, at=[-1]).mean.shape == (9,)


@pytest.mark.parametrize(
    ("f", "m"),
    [(lambda x: x.astype(jnp.bfloat16), 1000), (lambda x: 1e-25 * x, 1000), (lambda x: x + 100, 1 << 21)],
    ids=["narrow", "tiny", "many"],
)
def test_a_mean_and_its_error_have_full_precision(place, f, m):
    gbm = processes.Gbm(0.0, 0.2, 2)
    values = np.asarray(f(gbm.sample_par(m, key=1)), np.float64)
    mean, stderr = gbm.expectation(f, m, key=1)
    np.testing.assert_allclose(mean, values.mean(0), rtol=1e-6)
    np.testing.assert_allclose(stderr[1], values[:, 1].std(ddof=1) / m**0.5, rtol=1e-4)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_coefficient_keeps_the_variables_that_it_had_when_it_was_given(transform):
    def total(start):
        def scaled(x):
            return rate * x

        def drift(t, x):
            return scaled(x) + float(shift[0])

        ends, shift = [], np.zeros(1)
        for rate in (1.0, 2.0):  # noqa: B007
            shift += 10
            ends.append(processes.Sde(drift, 0.0, start, 2).sample(0)[1])
        return ends[0] + 100 * ends[1]

    value, slope = transform(jax.value_and_grad(total))(1.0)
    assert (value, slope) == (12 + 100 * 23, 2 + 100 * 3)
