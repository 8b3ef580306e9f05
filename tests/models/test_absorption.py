"""Prices that zero absorbs: their options and derivatives, against closed forms and a solved PDE."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy import interpolate, sparse, stats
from scipy.sparse.linalg import splu
from support.checks import assert_mean
from support.laws import final

from torch_tensor0 import processes as p

# Zero absorbs about half of these paths.
SABR = {"alpha": 0.6, "beta": 0.3, "rho": -0.5, "f0": 0.02, "v0": 0.04, "t": 10.0}
CEV = {"mu": 0.02, "sigma": 0.0148, "gamma": 0.1, "x0": 0.02, "t": 10.0}
STRIKES = np.array([0.01, 0.02, 0.04])


def cev_puts(mu, sigma, gamma, x0, t):
    """Undiscounted, by the non-central chi-square law (Schroder 1989)."""
    power, forward = 2 * (1 - gamma), x0 * np.exp(mu * t)
    scale = power * sigma**2 * np.expm1(power * mu * t) / (4 * mu)
    x, y = forward**power / scale, STRIKES**power / scale
    return STRIKES * stats.ncx2.sf(x, 2 / power, y) - forward * stats.ncx2.cdf(y, 2 + 2 / power, x)


def differences(points):
    """The matrices of the first and second derivative on uneven points, with no rows for the two ends."""
    below, above = np.diff(points)[:-1], np.diff(points)[1:]
    width = below + above

    def matrix(lower, upper):
        rows = sparse.diags([lower, -lower - upper, upper], [0, 1, 2], (len(width), len(points)))
        return sparse.eye(len(points), len(width), k=-1) @ rows

    return matrix(-above / (below * width), below / (above * width)), matrix(
        2 / (below * width), 2 / (above * width)
    )


@cache
def sabr_puts(alpha, beta, rho, f0, v0, t, points=160, steps=40):
    """By finite differences in the forward and the log volatility, with second-order backward steps."""
    f, y = 0.005 * np.sinh(np.linspace(0, 9, points)), np.sinh(np.linspace(-2.8, 2.2, points // 4))
    (df, dff), (dy, dyy) = differences(f), differences(y)
    local = sparse.diags(np.outer(f**beta, v0 * np.exp(y)).ravel())
    generator = (
        local @ local @ sparse.kron(dff, sparse.eye(len(y))) / 2
        + rho * alpha * local @ sparse.kron(df, dy)
        + alpha**2 / 2 * sparse.kron(sparse.eye(len(f)), dyy - dy)
    ) * (t / steps)
    identity = sparse.eye(generator.shape[0])
    earlier = np.maximum(STRIKES - f[:, None], 0).repeat(len(y), 0)
    values = splu((identity - generator).tocsc()).solve(earlier)
    step = splu((3 * identity - 2 * generator).tocsc())
    for _ in range(steps - 1):
        earlier, values = values, step.solve(4 * values - earlier)
    surfaces = values.T.reshape(-1, len(f), len(y))
    return np.array([interpolate.RectBivariateSpline(f, y, surface)(f0, 0).item() for surface in surfaces])


def slope(price, values, name):
    step = 0.01 * values[name]
    up, down = (price(**values | {name: values[name] + move}) for move in (step, -step))
    return (up - down) / (2 * step)


def puts(paths):
    prices = paths[0] if isinstance(paths, tuple) else paths
    return (prices.new_tensor(STRIKES) - prices).relu()


def slopes_by_path(model, values, m, **options):
    """The terms whose means are the derivatives of `expectation` of the middle put, by parameter."""
    leaves = {
        name: torch.full((m,), value, requires_grad=True) for name, value in values.items() if name != "t"
    }
    process = model(**values | {name: p.PerPath(leaf) for name, leaf in leaves.items()}, **options)
    process.expectation(puts, m, at=[-1], key=1).mean[1].backward()
    return {name: m * leaf.grad for name, leaf in leaves.items()}


@pytest.mark.parametrize("scheme", ["lognormal", "euler"])
def test_sabr_prices_are_those_of_its_pde(device, dtype, scheme):
    f = final(p.Sabr(**SABR, n=121, scheme=scheme, device=device, dtype=dtype), 2**15).f
    assert f.min() == 0
    assert_mean(puts(f[:, None]), torch.tensor(sabr_puts(**SABR)), 4e-5)
    assert_mean((f - 0.02).relu(), sabr_puts(**SABR)[1], 4e-5)


@pytest.mark.parametrize(
    ("model", "values", "price", "scheme"),
    [
        (p.Sabr, SABR, sabr_puts, "lognormal"),
        (p.Sabr, SABR, sabr_puts, "euler"),
        (p.Cev, CEV, cev_puts, "exact"),
        (p.Cev, CEV, cev_puts, "euler"),
    ],
    ids=["Sabr-lognormal", "Sabr-euler", "Cev-exact", "Cev-euler"],
)
def test_every_derivative_counts_absorption_with_the_spread_of_a_bump(device, model, values, price, scheme):
    m, options = 2**14, {"n": 121, "scheme": scheme, "device": device}
    terms = slopes_by_path(model, values, m, **options)
    for name, found in terms.items():
        expected = slope(price, values, name)[1]
        assert_mean(found, expected, 0.02 * abs(expected))
        up, down = (
            puts(model(**values | {name: values[name] * factor}, **options).sample_par(m, at=[-1], key=1))
            for factor in (1.05, 0.95)
        )
        assert found.std() < 3 * ((up - down)[:, 1] / (0.1 * values[name])).std().cpu()
    t = torch.tensor(values["t"], requires_grad=True)
    _, (theta,) = model(**values | {"t": t}, **options).greeks(
        lambda q: puts(q)[:, 1], m, [t], at=[-1], key=1
    )
    expected = slope(price, values, "t")[1]
    assert abs(theta.mean - expected) < 5 * theta.stderr < 0.5 * expected


@pytest.mark.parametrize("scheme", ["exact", "euler"])
def test_a_fine_grid_does_not_widen_the_spread(device, scheme):
    coarse, fine = (
        slopes_by_path(p.Cev, CEV, 2**12, n=n, scheme=scheme, device=device)["x0"] for n in (41, 1001)
    )
    assert_mean(fine, slope(cev_puts, CEV, "x0")[1])
    assert fine.std() < 1.3 * coarse.std()


ABSORBING = {
    "Sabr": lambda f0, **common: p.Sabr(0.3, 0.1, -0.5, 3, f0, 0.5, **common),
    "Sabr-euler": lambda f0, **common: p.Sabr(0.3, 0.1, -0.5, 3, f0, 0.5, scheme="euler", **common),
    "MultifactorSabr": lambda f0, **common: p.MultifactorSabr(
        [0.5], [0, 0.5], -0.5, 0.3, 3, f0, 0.5, **common
    ),
    "Cev-euler": lambda f0, **common: p.Cev(0.0, 0.5, 0.0, 3, f0, scheme="euler", **common),
}


@pytest.mark.parametrize("make", ABSORBING.values(), ids=ABSORBING)
def test_first_and_second_derivatives_of_paths_leave_out_no_jump_and_no_kink(device, make):
    def prices(f0):
        paths = make(f0).sample_par(2**17, at=[-1], key=1)
        return (paths[0] if isinstance(paths, tuple) else paths)[:, 0]

    def derivative(function):
        return lambda f0: torch.func.jvp(function, (f0,), (torch.ones_like(f0),))[1]

    # The mean is f0, although many paths are absorbed.
    f0 = torch.tensor(0.4, dtype=torch.float64, device=device)
    assert (prices(f0) == 0).double().mean() > 0.05
    assert_mean(derivative(prices)(f0), 1.0)
    assert_mean(derivative(derivative(prices))(f0), 0.0)


def test_the_gamma_of_an_expectation_counts_absorption(device):
    def value(x0):
        """Of a smooth payoff, under a Brownian motion that is stopped at 0, by the method of images."""
        y = np.linspace(0, 10, 4001)
        return np.trapezoid(np.expm1(-2 * y) * (stats.norm.pdf(y - x0) - stats.norm.pdf(y + x0)), y)

    x0 = torch.full((2**15,), 0.7, dtype=torch.float64, requires_grad=True)
    process = p.Cev(0.0, 1.0, 0.0, 101, p.PerPath(x0), scheme="euler", device=device)
    mean = process.expectation(lambda x: (-2 * x[:, 0]).expm1(), len(x0), at=[-1], key=1).mean
    (deltas,) = torch.autograd.grad(len(x0) * mean, x0, create_graph=True)
    (gammas,) = torch.autograd.grad(deltas.sum(), x0)
    assert_mean(deltas, (value(0.71) - value(0.69)) / 0.02)
    expected = (value(0.71) - 2 * value(0.7) + value(0.69)) / 1e-4
    assert_mean(gammas, expected)
    assert 5 * gammas.std() / len(x0) ** 0.5 < expected


@pytest.mark.parametrize("scheme", ["lognormal", "euler"])
@pytest.mark.parametrize("beta", [0.0, 0.02, 0.5, 0.98, 1.0])
def test_float32_paths_that_collapse_have_finite_derivatives(device, scheme, beta):
    values = torch.tensor([1.5, beta, -0.5, 1.0, 3.0], device=device, requires_grad=True)
    process = p.Sabr(*values[:3], 65, *values[3:], 10.0, scheme=scheme)
    for mean in (
        process.sample_par(2**11, at=[-1], key=1).f.tanh().mean(),
        process.expectation(lambda q: q.f[:, 0].tanh(), 2**11, at=[-1], key=1).mean,
    ):
        assert torch.autograd.grad(mean, values, retain_graph=True)[0].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {"times": 10 * np.linspace(0, 1, 61) ** 1.5, "t": None},
        {"alpha": p.PerStep([0.0] * 60)},
        {"sampler": "antithetic"},
        {"sampler": "sobol"},
    ],
    ids=["uneven", "PerStep", "antithetic", "sobol"],
)
def test_the_delta_holds_under_every_variation_and_before_the_horizon(device, options):
    f0 = torch.tensor(0.02, requires_grad=True)
    values = {"alpha": 0.0, "beta": 0.1, "rho": 0.5, "f0": f0, "v0": 0.0148, "t": 10.0}
    sabr = p.Sabr(n=61, **values | options, device=device)
    (delta,) = torch.autograd.grad(sabr.expectation(puts, 2**14, at=[40], key=1).mean[1], f0)
    expected = slope(cev_puts, CEV | {"mu": 1e-9, "t": sabr.times[40].item()}, "x0")[1]
    assert delta.item() == pytest.approx(expected, abs=0.025)


def test_a_beta_of_zero_has_its_one_sided_derivative_where_zero_is_out_of_reach(device):
    def paths(beta):
        return p.Sabr(0.3, beta, -0.5, 9, 5.0, 0.1, device=device, dtype="f64").sample_par(99, key=1).f

    zero = torch.zeros((), dtype=torch.float64, device=device)
    _, slopes = torch.func.jvp(paths, (zero,), (zero + 1,))
    torch.testing.assert_close(slopes, (paths(1e-7) - paths(0.0)) / 1e-7, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("n", [2, 6])
@pytest.mark.parametrize("changes", [{}, {"sigma": 0.8, "gamma": 0.85}], ids=["low", "high"])
def test_the_exact_step_has_exact_derivatives_on_the_coarsest_grids(device, n, changes):
    for name, found in slopes_by_path(p.Cev, CEV | changes, 2**15, n=n, device=device).items():
        assert_mean(found, slope(cev_puts, CEV | changes, name)[1])


@pytest.mark.parametrize("name", ["x0", "sigma", "mu", "t"])
def test_the_exact_step_refuses_second_derivatives(name):
    leaf = torch.tensor(CEV[name], requires_grad=True)
    process = p.Cev(**CEV | {name: leaf}, n=5)
    for mean in (process.sample_par(9).sin().mean(), process.expectation(torch.sin, 9, at=[-1]).mean.sum()):
        (first,) = torch.autograd.grad(mean, leaf, create_graph=True)
        with pytest.raises(NotImplementedError, match=f"respect to {name}"):
            torch.autograd.grad(first, leaf)
