"""Functions in jax.numpy as the coefficients of processes, against loops in JAX on the same noise."""

import math
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax.scipy import special

from torch_tensor0 import Expr
from torch_tensor0 import processes as torch_processes
from torch_tensor0.jax import processes

KEY, PATHS, POINTS = 5, 3, 4
STEP = 1 / (POINTS - 1)
START = np.array([0.3, -0.6, 1.1, 0.45])
KNOTS = np.linspace(-1, 1.5, 7)

# Each takes a vector of 4 and the captured arrays, and gives a vector of 4.
IN_THE_KERNEL = {
    "arithmetic": lambda x, c: c["k"] * x - x**3 / (2 + x * x) + c["b"],
    "indexing": lambda x, c: x[::-1] * x[2] + x[jnp.array([3, 1, 1, 0])],
    "stack": lambda x, c: jnp.stack([x[1], -x[0], c["k"], x[2] * x[3]]),
    "concatenate": lambda x, c: jnp.concatenate([x[1:], x[:1] * c["b"][0]]),
    "roll": lambda x, c: jnp.roll(x, 1) - x,
    "reductions": lambda x, c: x * x.mean() + x.max() - x.prod() + jnp.linalg.norm(x) - x.std(),
    "cumsum": lambda x, c: jnp.cumsum(x) - lax.cumprod(x, reverse=True),
    "softmax": lambda x, c: jax.nn.softmax(x) + jax.nn.log_softmax(x) * special.logsumexp(x),
    "products": lambda x, c: c["w"][:4] @ x + jnp.outer(x, c["b"]) @ x,
    "network": lambda x, c: jax.nn.relu(c["w"] @ x + 0.1) @ c["w"] + c["b"],
    "interp": lambda x, c: jnp.interp(x, KNOTS, c["table"]),
    "sign": lambda x, c: jnp.sign(x - 0.1) * c["k"] + x,
    "tan": lambda x, c: jnp.tan(jnp.sin(x)) + jnp.sinh(x / 2),
    "erf": lambda x, c: special.erf(x) - special.ndtr(c["k"] * x),
    "softplus": lambda x, c: jax.nn.softplus(x) - jax.nn.sigmoid(3 * x),
    "remainder": lambda x, c: jnp.remainder(x, c["k"]) + x % -0.37,
    "update": lambda x, c: x.at[0].set(c["k"]).at[np.array([1, 1, 9])].add(x[:3]),
    "jit": lambda x, c: jax.jit(lambda y: jnp.where(y > 0, y * c["k"], jnp.expm1(y)))(x),
    "grad": lambda x, c: jax.grad(lambda y: jnp.cos(jnp.diff(y) * c["k"]).sum())(x),
    "loop": lambda x, c: lax.fori_loop(0, 2, lambda i, y: jnp.sin(y + c["b"][i]), x),
    "cond": lambda x, c: lax.cond(x[0] > 0.2, lambda: c["k"] * x, lambda: -x),
}


@pytest.fixture
def in_the_kernel(monkeypatch):
    """A draw fails if it is stepped in PyTorch."""
    monkeypatch.delattr("torch_tensor0.sampling._sampler.step_in_torch")


def captures(seed=0):
    normal = np.random.default_rng(seed).normal
    return {"k": np.float64(0.7), "b": normal(size=4), "w": normal(size=(6, 4)) / 2, "table": normal(size=7)}


def increments(shape):
    """The Brownian increments that an Sde with noise of this shape draws, with the steps first."""
    motion = torch_processes.Sde(0.0, 1.0, np.zeros(shape).tolist(), POINTS, dtype="f64")
    return motion.sample_par(PATHS, key=KEY).diff(dim=1).numpy()


def ours(drift, diffusion, x0, **options):
    return processes.Sde(drift, diffusion, x0, POINTS, **options).sample_par(PATHS, key=KEY)[:, -1]


def plain(drift, diffusion, x0, scheme="euler"):
    def step(x, given):
        t, dw = given
        b = jnp.asarray(diffusion(t, x))
        moved = x + STEP * jnp.asarray(drift(t, x)) + (b @ dw if b.ndim == 2 else b * dw)
        if scheme == "milstein":
            moved += 0.5 * b * jax.grad(diffusion, 1)(t, x) * (dw * dw - STEP)
        return moved, None

    noise = increments(jax.eval_shape(lambda: jnp.asarray(diffusion(0.0, x0))).shape[1:] or np.shape(x0))
    return jax.vmap(lambda dw: lax.scan(step, jnp.asarray(x0), (STEP * np.arange(POINTS - 1), dw))[0])(noise)


def assert_close(found, expected, rtol=1e-9):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=rtol, atol=rtol / 100), found, expected)


def assert_solved_alike(transform, solve, *args):
    """`solve(solver, *args)` gives the same under `transform`, whether we or a plain loop solve the Sde."""
    assert_close(*[jax.jit(transform(partial(solve, solver)))(*args) for solver in (ours, plain)])


@pytest.mark.parametrize("seed", range(3))
def test_random_functions_and_their_gradients(place, x64, in_the_kernel, seed):
    # Between them, the seeds use every piece.
    names = random.Random(0).sample(list(IN_THE_KERNEL), len(IN_THE_KERNEL))[seed::3]

    def composed(names, c, t, x):
        for name in names:
            x = jnp.tanh(IN_THE_KERNEL[name](x, c) / 2) + 0.3 * t
        return x

    def loss(solver, c, x0):
        ends = solver(partial(composed, names[::2], c), partial(composed, names[1::2], c), x0)
        return jnp.sin(ends).sum()

    assert_solved_alike(partial(jax.value_and_grad, argnums=(0, 1)), loss, captures(seed), START)


def test_a_wide_state_with_a_network_a_table_and_a_fixed_matrix(place, x64, in_the_kernel):
    normal, knots = np.random.default_rng(0).normal, np.linspace(-2, 2, 500)
    fixed = normal(size=(200, 200)) / 20

    def loss(solver, w, table, x0):
        def drift(t, x):
            spread = jnp.roll(x, 1).at[1:-1].add(jnp.diff(x, 2)) + fixed @ x + jnp.cumsum(jax.nn.softmax(x))
            return spread + jax.nn.softplus(w @ x) @ w

        return jnp.sin(solver(drift, lambda t, x: jnp.interp(x, knots, table), x0)).sum()

    given = normal(size=(32, 200)) / 20, np.sin(knots), normal(size=200)
    assert_solved_alike(partial(jax.value_and_grad, argnums=(0, 1, 2)), loss, *given)


@pytest.mark.parametrize(
    "transform",
    [jax.jacfwd, jax.hessian, lambda f: lambda k: jax.vmap(jax.value_and_grad(f))(jnp.stack([k, 2 * k]))],
    ids=["jvp", "hessian", "vmap"],
)
def test_transforms_reach_what_a_function_captures(place, x64, in_the_kernel, transform):
    def loss(solver, k):
        def diffusion(t, x):
            return [[k[0] * jnp.cos(x[1]), 0.1, t], [0.0, k[1], x[0] * k[0]]]

        return jnp.sin(solver(lambda t, x: -jnp.exp(k) * jnp.roll(x, 1), diffusion, START[:2])).sum()

    assert_solved_alike(transform, loss, np.array([0.4, -0.2]))


@jax.custom_jvp
def steep_sine(x):
    return jnp.sin(x)


steep_sine.defjvp(lambda point, change: (steep_sine(*point), (2 + steep_sine(*point)) * change[0]))


straight_through = jax.custom_jvp(jax.nn.relu)  # It has the name and the source of JAX's own.
straight_through.defjvps(lambda change, value, x: change)


def test_a_derivative_that_the_user_steers_is_followed(place, x64):
    def loss(solver, k):
        def drift(t, x):
            return straight_through(-k * x) - x * lax.stop_gradient(x)

        return solver(drift, lambda t, x: 0.3 * steep_sine(k * x), 0.5, scheme="milstein").sum()

    assert_solved_alike(lambda f: lambda k: (jax.value_and_grad(f)(k), jax.jacfwd(f)(k)), loss, 0.7)


def test_activations_have_the_slopes_of_jax_at_zero(place, x64, in_the_kernel):
    def loss(solver, b):
        def drift(t, x):
            names = ("relu", "relu6", "softplus", "sigmoid", "celu", "elu", "leaky_relu", "soft_sign")
            return sum(getattr(jax.nn, name)(x + b) / k for k, name in enumerate(names, 1))

        return solver(drift, lambda t, x: 0.1, 0.0).sum()

    assert_solved_alike(jax.grad, loss, 0.0)


def test_the_other_operations_mean_what_they_do_in_jax(place, x64):
    image = np.arange(12.0).reshape(3, 4) / 7

    def everything(x):
        matrix, index = image * x, (3 * x).astype(int)
        convolved = lax.conv_general_dilated(
            matrix.reshape(1, 2, 3, 2),
            image.reshape(6, 1, 2, 1),
            (2, 1),
            ((1, 2), (0, 1)),
            (2, 1),
            (2, 1),
            None,
            2,
        )
        return [
            jnp.sort(x) + x[x.argmax()] + x[x.argmin()],
            jnp.take(x, 2 * index, fill_value=2.0) + x[index + 2],
            x.at[index].add(x * x).at[index[0]].max(0.5),
            jnp.take_along_axis(matrix, np.array([[1], [3], [0]]), 1),
            lax.dynamic_update_slice(matrix, lax.dynamic_slice(matrix, index[:2], (2, 2)) ** 2, index[2:]),
            matrix.at[1:, np.array([2, 0])].multiply(3.0).T.reshape(2, 6, order="F"),
            lax.pad(matrix, x[0], ((1, -1, 1), (-1, 2, 0))),
            jnp.diag(x) + jnp.tile(x[:2], (4, 2)) + jnp.tril(jnp.outer(x, x)) + jnp.diagonal(matrix).sum(),
            jnp.einsum("bi,bj,j->jb", matrix, matrix[:, :2], x[:2]),
            jnp.concatenate(jnp.split(x, [1])[::-1]) + jnp.stack([*x][::-1]),
            lax.scan(lambda total, entry: (total / 2 + entry, total), 1.0, x, reverse=True)[1],
            lax.switch(index[2], [jnp.sin, jnp.cos, jnp.exp], x),
            jnp.select([x < 0, x < 1], [x, x * x], 3.0) + jnp.searchsorted(START[1:3], x, side="right"),
            jnp.round(x + 0.2) + lax.round(x + 0.2) + index // 2 + index % 3 + x**-2 + jnp.cbrt(x),
            jnp.linalg.cholesky(matrix @ matrix.T + jnp.eye(3)),
            jnp.convolve(x, np.array([1.0, -2.0, 0.5]), "same"),
            convolved,
            jax.grad(lambda y: jnp.logaddexp(y, 0.3).sum())(x) + jnp.log2(x + 1),
            jax.vmap(jnp.logaddexp, (0, 1))(matrix[:, :3], matrix[:, 1:]),
            jax.vmap(jnp.interp)(x[:3], image - 0.8, matrix),
            jax.hessian(lambda y: jnp.tanh(image @ y).sum())(x),
            special.xlogy(x - START[0], x + 2) + special.entr(x + 1) + jnp.linalg.det(matrix[:2, :2]),
            special.gammaln(x + 1) + special.log_ndtr(x) + jnp.exp(1j * x).imag + lax.cummax(x),
        ]

    def drift(t, x):
        return jnp.stack([part.ravel() @ np.cos(np.arange(part.size)) for part in everything(x[:4])])

    def by_a_step(x):
        return processes.Sde(drift, 0.0, x, 2).sample(0)[1] - x

    def with_slopes(f):
        return jax.jit(lambda x: jax.jvp(f, (x,), (jnp.cos(x),)))(np.resize(START, 23))

    assert_close(with_slopes(by_a_step), with_slopes(partial(drift, 0.0)))


def test_curves_and_coefficients_capture_too(place, x64):
    def prices(xp, library, k, **common):
        def curve(t):
            return k[0] * xp.exp(-k[1] * t)

        def coefficient(t, x):
            return k[0] * xp.tanh(1 + k[1] * x * t)

        models = [
            library.Gbm(curve, curve, POINTS, **common),
            library.Cheyette(curve, 0.5, coefficient, POINTS, **common),
            library.HestonSlv(2.0, 0.04, 0.3, -0.7, 0.0, 1.0, coefficient, POINTS, **common),
            library.Hjm(sigma=coefficient, n=POINTS, f0=curve, **common),
        ]
        paths = jax.tree.leaves([model.sample_par(PATHS, key=KEY) for model in models])
        return sum(xp.sin(path).sum() for path in paths) + models[1].zero_bond(0.5, 2.0, 0.01, 0.0)

    k = np.array([0.2, 0.9])
    expected = torch.func.grad_and_value(partial(prices, torch, torch_processes, dtype="f64"))(
        torch.tensor(k)
    )
    assert_close(jax.jit(jax.value_and_grad(partial(prices, jnp, processes)))(k), expected[::-1])


def test_named_parameters_and_a_float32_process(place):
    def end(k, level):
        sde = processes.Sde(lambda t, x, k: k * (level - x), 0.0, 1.0, POINTS, params={"k": k})
        return sde.sample(0)[-1]

    found = jax.value_and_grad(end, (0, 1))(2.0, 3.0)
    assert found[0].dtype == jnp.float32
    assert_close(found, (3 - 2 / 27, (2 / 9, 1 - 1 / 27)), rtol=1e-5)


def test_a_complex_state_has_the_gradient_of_jax(place):
    def stepped(z):
        return processes.Sde(lambda t, x: -1j * z[0] * jnp.roll(x, 1), 0.0, z, 2).sample(0)[1, 0].imag

    z = jnp.array([1 + 2j, 0.5 - 1j])
    assert_close(
        *[jax.jit(jax.grad(f))(z) for f in (stepped, lambda z: (z[0] - 1j * z[0] * z[1]).imag)], 1e-5
    )


def test_equal_functions_are_compiled_once_whatever_arrays_they_capture(place):
    traces = []

    @jax.jit
    def end(process):
        traces.append(process)
        return process.sample(0)[-1]

    def decay(rate):
        return processes.Sde(lambda t, x: -rate * jnp.asarray(x), 0.0, 1.0, 2)

    assert [float(end(decay(jnp.asarray(rate)))) for rate in (0.25, 0.5)] == [0.75, 0.5]
    assert len(traces) == 1
    assert [float(end(decay(rate))) for rate in (0.25, 0.5, 0.25)] == [0.75, 0.5, 0.75]
    assert len(traces) == 3


@pytest.mark.parametrize(
    "function", [lambda t: torch.cos(t), lambda t: np.cos(t), lambda t: math.cos(t), Expr.t().cos()]
)
def test_a_function_for_another_library_still_runs(function):
    assert_close(*[processes.Gbm(mu, 0.2, 3).sample(0) for mu in (function, jnp.cos)], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_a_function_written_for_the_paths_last_keeps_that_meaning(place):
    column = np.array([[0.1], [0.5]])

    def paths(diffusion):
        return processes.Sde(0.0, diffusion, jnp.array([1.0, 2.0]), 3).sample_par(5, key=KEY)

    by_component = paths(lambda t, x: jnp.stack([-0.1 * x[0], -0.5 * x[1]]))
    if place.platform == "cpu":
        assert_close(paths(lambda t, x: -x * column), by_component, rtol=1e-6)
    else:  # It is given tensors, and those on a GPU do not mix with NumPy's arrays.
        with pytest.raises((TypeError, jax.errors.JaxRuntimeError), match="cuda"):
            np.asarray(paths(lambda t, x: -x * column))


def test_components_that_tie_share_the_slope_of_their_maximum():
    def end(x0):
        sde = processes.Sde(lambda t, x: jnp.max(x) + jnp.minimum(x, 1.0), 0.0, x0, 2)
        return sde.sample(KEY)[-1, 0]

    assert_close(jax.grad(end)(jnp.ones(4)), np.array([1.75, 0.25, 0.25, 0.25]), rtol=1e-6)


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -1, 1),))


@pytest.mark.parametrize(
    ("diffusion", "message"),
    [
        (lambda k, x: lax.while_loop(lambda y: y < 1, jnp.exp, x), "Sde: diffusion applies while"),
        (lambda k, x: jnp.fft.fft(jnp.stack([x, k])).real[0], "Sde: diffusion applies fft"),
        (lambda k, x: jnp.copysign(k, x), "Sde: diffusion applies .*inside copysign"),
        (lambda k, x: x.astype(jnp.float16), "Sde: diffusion computes in float16"),
        (lambda k, x: jax.debug.print("{}", x) or x, "Sde: diffusion calls debug_.*side effect"),
        (lambda k, x: k if x > 0 else 0.0, "Sde: JAX cannot trace diffusion. TracerBoolConversionError"),
        (lambda k, x: k * jnp.ones(2), "JAX cannot trace diffusion.*shape \\(2,\\)"),
        (lambda k, x: x - jnp.mean(x), "Sde: diffusion means what it means on one path"),
        (lambda k, x: clipped_gradient(k * x), "differentiate diffusion: it calls clipped_gradient"),
    ],
)
def test_an_error_names_the_function_and_the_operation(diffusion, message):
    def end(k):
        return processes.Sde(0.0, lambda t, x: diffusion(k, x), 1.0, 3).sample(0)[-1]

    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        jax.eval_shape(jax.grad(end), 1.0)


def test_an_error_names_a_vector_function_or_a_statistic():
    with pytest.raises(TypeError, match=r"drift.*shape \(3,\), for a state of 2 components"):
        processes.Sde(lambda t, x: jnp.ones(3) * x[0], 0.1, [1.0, 2.0], 3)
    with pytest.raises(ValueError, match=r"Gbm: statistics\['mean'\] uses JAX"):
        processes.Gbm(0.0, 0.2, 3, statistics={"mean": processes.RunningMean(lambda at: jnp.exp(at.x))})


def test_a_function_of_time_may_give_a_vector_or_a_matrix(place, x64):
    def variance(sigma, rho):
        assets = processes.MultiGbm([0.0, 0.0], sigma, rho, 3, [1.0, 2.0])
        return assets.sample_par(PATHS, key=KEY).var()

    def by_functions(level):
        return variance(lambda t: level * (1 + t), lambda t: jnp.array([[1.0, t], [t, 1.0]]))

    def by_steps(level):
        matrices = processes.PerStep(np.array([[[1.0, t], [t, 1.0]] for t in (0.25, 0.75)]))
        return variance(processes.PerStep(jnp.outer(jnp.array([1.25, 1.75]), level)), matrices)

    level = jnp.array([0.2, 0.3])
    np.testing.assert_allclose(jax.grad(by_functions)(level), jax.grad(by_steps)(level))


def test_the_log_of_the_normal_distribution_is_right_far_into_its_tail(place, x64, in_the_kernel):
    def step(x0):
        return processes.Sde(lambda t, x: special.log_ndtr(x) - x, 0.0, x0, 2).sample(KEY)[-1]

    points = np.array([-300.0, -10.1, -9.9, -1.0, 0.0, 3.0, 50.0])
    logs = torch.special.log_ndtr(torch.from_numpy(points)).numpy()
    slopes = np.exp(-(points**2) / 2 - logs) / np.sqrt(2 * np.pi)
    np.testing.assert_allclose(step(jnp.asarray(points)), logs, rtol=1e-12, atol=1e-14)
    found = jax.grad(lambda x0: step(x0).sum())(jnp.asarray(points))
    np.testing.assert_allclose(found, slopes, rtol=1e-9, atol=1e-14)
