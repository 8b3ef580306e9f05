"""Processes on JAX, against the torch classes and against a scan in jax.numpy."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from models.test_every_gradient import differentiable, direction
from models.test_every_model import has_horizon

from catalogue.example import Part
from catalogue.table import DEFAULTS, EXAMPLES
from torch_tensor0 import processes as torch_processes
from torch_tensor0.jax import processes

KEY = 7


def built(library, example, moved, **common):
    """The example in `library`, whose classes have the same names."""
    given = example.values | example.options | moved | common
    for argument, part in list(given.items()):
        if isinstance(part, Part):
            values = [given.pop(name) for name in part.names]
            if part.label == "Cir":
                given[argument] = library.Cir(
                    *values[:3], 5, **dict(zip(("x0", "t"), values[3:], strict=False)), **common
                )
            elif library is processes and part.names and part.label not in ("table", "k", "quotes", "cash"):
                name = "ShiftedLogNormal" if part.label == "shifted_lognormal" else part.label
                given[argument] = getattr(library, name)(*values)
            else:
                given[argument] = part.make(*values)
    size = (
        {"max_events": 40}
        if has_horizon(example)
        else {}
        if example.model is torch_processes.Cir2F
        else {"n": 5}
    )
    return getattr(library, example.model.__name__)(**given, **size)


def by_torch(example):
    return any(isinstance(part, Part) and part.label == "Beta" for part in example.options.values())


def test_every_class_is_here_with_its_signature():
    assert set(torch_processes.__all__) <= set(processes.__all__)
    assert inspect.signature(processes.Heston) == inspect.signature(torch_processes.Heston)


OTHERS = [next(filter(kind, EXAMPLES)) for kind in (has_horizon, by_torch)]


@pytest.mark.parametrize("example", dict.fromkeys(map(str, DEFAULTS + OTHERS)))
def test_every_process_under_jit_vmap_and_both_modes(place, device, x64, example):
    example = next(candidate for candidate in EXAMPLES if str(candidate) == example)
    names = differentiable(example)

    def paths(library, array, shifts, key, **common):
        moved = {
            name: array(example.values[name]) + shifts[i] * array(direction(name, example.values[name]))
            for i, name in enumerate(names)
        }
        return jax.tree.leaves(built(library, example, moved, **common).sample_par(6, key=key, first_path=2))

    def score(xp, outputs):
        return sum(
            xp.sin((xp.where(xp.isfinite(x), x, 0) * (1 + 2j)).real).sum()
            for x in outputs
            if "int" not in str(x.dtype)
        )

    @jax.jit
    def everything(shifts, keys):
        def loss(x):
            return score(jnp, paths(processes, np.array, x, keys[0]))

        mapped = jax.vmap(partial(paths, processes, np.array))(jnp.stack([shifts, shifts + 1e-3]), keys)
        return mapped, jax.grad(loss)(shifts), jax.jvp(loss, (shifts,), (jnp.ones_like(shifts),))[1]

    mapped, gradient, slope = everything(
        jnp.zeros(len(names)), jax.vmap(jax.random.key)(jnp.array([KEY, KEY + 1]))
    )
    array = partial(torch.tensor, dtype=torch.float64, device=device)
    shifts = array([0.0] * len(names)).requires_grad_()
    members = [
        paths(torch_processes, array, x, KEY + i, device=device, dtype="f64")
        for i, x in enumerate((shifts, shifts + 1e-3))
    ]
    for found, *expected in zip(mapped, *members, strict=True):
        assert found.devices() == {place}
        np.testing.assert_allclose(
            found, torch.stack(expected).detach().cpu().numpy(), rtol=1e-9, atol=1e-12, strict=True
        )
    wanted = torch.autograd.grad(score(torch, members[0]), shifts)[0].cpu().numpy() if names else np.zeros(0)
    np.testing.assert_allclose(
        np.append(gradient, slope), np.append(wanted, wanted.sum()), rtol=1e-8, atol=1e-10
    )


def test_transforms_agree_with_a_scan_on_the_same_noise(place, x64):
    key = jax.random.key(3)
    steps = jnp.diff(processes.Bm(9).sample_par(5, key=key))

    def ours(x):
        return processes.Gbm(x[0], x[1], 9, x0=x[2], scheme="euler").sample_par(5, key=key, at=[-1])[:, 0]

    def plain(x):
        return jax.lax.scan(lambda s, dw: (s * (1 + x[0] / 8 + x[1] * dw), None), jnp.full(5, x[2]), steps.T)[
            0
        ]

    def loss(f):
        return lambda x: jnp.sin(f(x)).sum()

    def transposed_twice(f):
        return lambda x: jax.linear_transpose(lambda y: jax.vjp(f, x)[1](y)[0], jnp.ones(5))(x)[0]

    def scanned(f):
        return jax.grad(
            lambda x: jax.lax.scan(lambda c, s: (c + jax.checkpoint(loss(f))(x * s), None), 0.0, x)[0]
        )

    x = jnp.array([0.1, 0.3, 1.5])
    for transform in (
        lambda f: f,
        jax.jacfwd,
        jax.jacrev,
        lambda f: jax.hessian(loss(f)),
        lambda f: jax.jacrev(jax.jacrev(f)),
        transposed_twice,
        scanned,
    ):
        np.testing.assert_allclose(transform(ours)(x), transform(plain)(x), rtol=1e-10, atol=1e-13)


def test_keys_dtypes_and_pytrees(place):
    heston = processes.Heston(
        2.0, jnp.array([0.04, 0.09]), 0.3, -0.7, np.float64(0.0), 9, s0=jnp.asarray(100.0)
    )
    paths = jax.jit(lambda process, key: process.sample(key))(heston, jax.random.key(KEY))
    assert (paths.s.shape, paths.v.dtype, heston.batch_shape, heston.n) == ((2, 9), jnp.float32, (2,), 9)
    for key in (KEY, jax.random.PRNGKey(KEY)):
        np.testing.assert_array_equal(heston.sample_par(3, key=key).s[:, 0], paths.s)
    draws = [
        heston.sample(key).s[0, -1].item()
        for key in (*jax.random.split(jax.random.key(0)), jax.random.key(0, impl="rbg"))
    ]
    assert len(set(draws)) == 3
    gradient = jax.grad(lambda process: process.sample(KEY, at=-1).s.sum())(heston)
    np.testing.assert_allclose(jax.tree.leaves(gradient)[1], paths.s[:, -1].sum() / 100, rtol=1e-5)
    np.testing.assert_allclose(heston.times, np.linspace(0, 1, 9))
    assert (heston.sample_par(0, key=0).s.shape, heston.kappa, heston.device_ready()) == ((2, 0, 9), 2, True)
    with jax.enable_x64(True):
        dtypes = [
            processes.Gbm(0.0, sigma, 3).sample(0).dtype
            for sigma in (0.2, jnp.asarray(0.2), jnp.float32(0.2))
        ]
    assert dtypes == [jnp.float64, jnp.float64, jnp.float32]
    np.testing.assert_allclose(
        jax.grad(lambda rate: processes.ExponentialKernel(rate)(2.0))(1.0), -2 * np.exp(-2), rtol=1e-6
    )


@pytest.mark.parametrize("budget", [1 << 30, 1 << 16])
def test_an_expectation_and_its_gradient_do_not_depend_on_chunks(place, x64, budget):
    def price(s0, library=processes, **common):
        model = library.Gbm(0.0, [0.2, 0.4], 9, x0=s0, batch_budget=budget, **common)
        mean, stderr = model.expectation(lambda s: abs(s[..., 0] - 1), 3000, key=KEY, at=[-1], first_path=5)
        return mean[0] + stderr[1]

    expected = torch.func.grad_and_value(price)(torch.tensor(1.0, dtype=torch.float64), torch_processes)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(price))(1.0)[::-1], expected, rtol=1e-10)


def test_statistics_samplers_curves_and_likelihood_ratios_are_those_of_torch(place, x64):
    def estimate(sigma, rate, library):
        model = library.MjdLog(
            0.0,
            sigma=library.PerStep(sigma),
            lambda_=rate,
            nu=-0.1,
            omega=0.1,
            n=4,
            times=[0, 1, 3, 4],
            sampler="antithetic",
            statistics={"top": library.RunningMax()},
        )
        return model.expectation(lambda paths: paths.top[:, 0], 500, key=KEY, at=[-1])

    def price(x, library=processes):
        """The error of antithetic pairs has a slope in the volatility, but none in the rate."""
        return estimate(x[:3], x[3], library).mean + estimate(x[:3], 0.7, library).stderr

    x = np.array([0.1, 0.2, 0.3, 0.7])
    np.testing.assert_allclose(
        jax.jit(jax.grad(price))(x), torch.func.grad(price)(torch.tensor(x), torch_processes), rtol=1e-9
    )


def test_a_horizon_needs_max_events_only_when_it_is_traced(place):
    poisson = processes.Poisson(3.0, t_max=2.0)
    times, count = poisson.sample_par(50, key=jax.random.key(1))
    assert (times.shape, count.dtype, times.devices()) == ((50, count.max() + 1), jnp.int32, {place})
    with pytest.raises(ValueError, match="Give max_events"):
        jax.jit(poisson.sample)(jax.random.key(1))
    short = jax.jit(lambda key: processes.Poisson(3.0, t_max=2.0, max_events=6).sample_par(50, key=key))(
        jax.random.key(1)
    )
    np.testing.assert_array_equal(short.count, np.where(count <= 6, count, -1))


@pytest.mark.parametrize("read", [lambda count: count, jax.lax.population_count])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_the_rate_behind_a_count_has_no_derivative(read, derivative):
    def mean(k):
        poisson = processes.Poisson(k, t_max=1.0, max_events=30)
        return poisson.expectation(lambda events: read(events.count) * k, 64, key=1).mean

    with pytest.raises(NotImplementedError, match="decides a count"):
        derivative(mean)(2.0)


def test_a_traced_value_out_of_its_domain_gives_nan(place):
    assert jnp.isnan(jax.jit(lambda sigma: processes.Gbm(0.0, sigma, 3).sample(0))(-1.0)[-1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: processes.Gbm(x, -1.0, 3), "sigma"),
        (lambda x: processes.Gbm(x, 0.2, x.astype(int)), "fixes a shape"),
        (lambda x: processes.Gbm(x * jnp.ones(2), jnp.ones(3), 3), "do not broadcast"),
        (lambda x: processes.Gbm(x, 0.2, 3, seed=1), "Pass key="),
        (lambda x: processes.Gbm(x, torch.ones(()), 3), "to_jax"),
        (lambda x: processes.Gbm(x, 0.2, 3).sample(x), "one JAX key"),
        (lambda x: processes.Gbm(x, 0.2, 3).sample(0, at=[3]), "grid has 3 points"),
        (lambda x: processes.Gbm(x, 0.2, 3).sample_par(-1, key=0), "number of paths"),
        (lambda x: processes.Gbm(x, 0.2, 3).expectation(jnp.sum, 4, key=0), "keep the 4 paths"),
        (jax.grad(lambda x: processes.PoissonSubordinator(x, 3).sample(0).sum()), "lambda_"),
    ],
)
def test_errors_surface_while_tracing(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        jax.make_jaxpr(call)(1.0)


def test_columns_of_pandas_are_taken_as_their_numbers():
    pandas = pytest.importorskip("pandas")

    def paths(mu):
        return processes.Gbm(mu, 0.2, 3).sample_par(2, key=KEY)

    for dtype in ("float64", "Float64", object):
        np.testing.assert_array_equal(paths(pandas.Series([0.1, 0.2], dtype=dtype)), paths([0.1, 0.2]))
    with pytest.raises(ValueError, match="missing"):
        paths(pandas.Series([0.1, None], dtype="Float64"))
