"""Sde and Recursion, against exact solutions on the same noise and against the built-in models."""

import math
import pickle

import numpy as np
import pytest
import torch
from support.checks import assert_mean
from support.models import stepped

from torch_tensor0 import Expr, discrete
from torch_tensor0 import processes as p

SCHEMES = ["euler", "milstein", "heun", "srk2", "srk4"]


def order_of(errors):
    return np.polyfit(-np.log(list(errors)), np.log(list(errors.values())), 1)[0]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("noises", "calculus"), [(1, "ito"), (2, "ito"), (2, "stratonovich")])
def test_strong_orders(device, scheme, noises, calculus):
    """Two prices on two noises, whose columns commute. The exact solution is an exponential of W."""
    fine = torch.randn(2000, noises, 256, dtype=torch.float64).to(device)
    loadings = np.array([[0.6, 0.3], [-0.2, 0.7]])[:, :noises]
    growth = 0.1 - (calculus == "ito") * (loadings**2).sum(1) / 2
    exact = (fine.sum(-1) / 16 @ fine.new_tensor(loadings).T + fine.new_tensor(growth)).exp()
    errors = {}
    for steps in (16, 32, 64, 128, 256):
        sde = p.Sde(
            lambda t, x: [0.2 * t * own for own in x],
            lambda t, x: [[own * b for b in row] for own, row in zip(x, loadings, strict=True)],
            [1.0, 1.0],
            steps + 1,
            scheme=scheme,
            calculus=calculus,
            device=device,
            dtype="f64",
        )
        assert sde.device_ready()
        noise = fine.unflatten(-1, (steps, -1)).sum(-1) * (steps / 256) ** 0.5
        errors[steps] = (sde.sample_par(2000, at=[-1], noise=noise)[:, 0] - exact).abs().mean().item()
    # The drift commutes with the noise too, which lifts the four-stage rule from 1 to 2.
    assert order_of(errors) == pytest.approx({"euler": 0.5, "srk4": 2.0}.get(scheme, 1.0), abs=0.1)


def test_tamed_steps_converge_where_those_of_euler_explode(device):
    """dX = (X / 2 - X^3) dt + X dW has the solution X = exp(W) / sqrt(1 / x0^2 + 2 int exp(2 W))."""
    fine = torch.randn(500, 8192, dtype=torch.float64).to(device)
    w = fine.cumsum(-1) / 8192**0.5

    def error(scheme, x0, steps):
        sde = p.Sde(
            lambda t, x: x / 2 - x**3,
            lambda t, x: x,
            x0,
            steps + 1,
            scheme=scheme,
            device=device,
            dtype="f64",
        )
        noise = fine.unflatten(-1, (steps, -1)).sum(-1) * (steps / 8192) ** 0.5
        exact = w[:, -1].exp() / (x0**-2 + 2 * (2 * w).exp().mean(-1)).sqrt()
        return (sde.sample_par(500, at=[-1], noise=noise)[:, 0] - exact).abs().mean().item()

    assert order_of({steps: error("tamed", 1.0, steps) for steps in (128, 256, 512, 1024)}) == pytest.approx(
        0.5, abs=0.1
    )
    assert error("tamed", 15.0, 64) < 0.3
    assert not math.isfinite(error("euler", 15.0, 64))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_mean_is_itos_under_every_scheme(device, scheme):
    sde = p.Sde(
        lambda t, x, mu: mu * x,
        lambda t, x, mu: 0.5 * x,
        1.0,
        101,
        params={"mu": 0.1},
        scheme=scheme,
        device=device,
    )
    assert_mean(
        sde.sample_par(40_000, at=[-1], key=1)[:, 0], math.exp(0.1), 1e-3
    )  # Stratonovich's is 0.15 more.


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fractional_noise_is_integrated_pathwise(device, scheme):
    errors = {}
    for steps in (32, 128, 512):
        options = {"hurst": 0.75, "device": device, "dtype": "f64"}
        driver = p.Fbm(n=steps + 1, **options).sample_par(200, at=[-1], key=1)
        x = p.Sde(
            lambda t, x: 0.1 * x, lambda t, x: 0.5 * x, 1.0, steps + 1, scheme=scheme, **options
        ).sample_par(200, at=[-1], key=1)
        errors[steps] = (x - (0.1 + 0.5 * driver).exp()).abs().mean().item()
    assert order_of(errors) > (0.45 if scheme == "euler" else 0.95)  # Euler's is 2H - 1.


def test_each_fractional_component_has_its_own_exponent_and_components_may_be_correlated(device):
    x = p.Sde(0.0, 1.0, [0.0, 0.0], 17, t=4.0, hurst=[0.2, 0.8], device=device).sample_par(20_000, key=1)
    assert x.shape == (20_000, 17, 2)
    assert_mean(
        torch.stack([x[:, -1, 0] ** 2 / 4**0.4, x[:, -1, 1] ** 2 / 4**1.6, 1 + x[:, -1].prod(-1)], -1), 1.0
    )
    for hurst in (None, 0.3):
        y = p.Sde(
            0.0, [1.0, 2.0], [0.0, 0.0], 9, hurst=hurst, correlation=[[1, -0.6], [-0.6, 1]], device=device
        ).sample_par(20_000, key=1)
        assert_mean(y[:, -1].prod(-1), -1.2)


def test_an_sde_is_the_built_in_model_that_it_spells_out(device):
    sigma, options = (
        torch.tensor([0.2, 0.4], dtype=torch.float64, device=device),
        {"scheme": "euler", "device": device},
    )
    own = p.Sde(
        lambda t, x, sigma: 0.1 * x, lambda t, x, sigma: sigma * x, 2.0, 9, params={"sigma": sigma}, **options
    )
    expected = p.Gbm(0.1, sigma, 9, x0=2.0, **options).sample_par(50, key=1)
    for twin in (
        own,
        pickle.loads(pickle.dumps(own)),
        p.Sde(0.1 * Expr.x(), lambda t, x, s: s * x, 2.0, 9, params={"s": sigma}, **options),
    ):
        torch.testing.assert_close(twin.sample_par(50, key=1), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "extras",
    [
        {"sampler": "antithetic", "times": [0, 0.1, 0.3, 0.4]},
        {"hurst": 0.7, "statistics": {"top": p.RunningMax(lambda q: q.x[1])}},
    ],
    ids=["brownian", "fractional"],
)
def test_stepping_in_pytorch_gives_the_kernels_paths_and_gradients(device, scheme, extras):
    def drift(t, x, k):
        return [k * (t - x[0]), torch.sin(x[0] * x[1])]

    def diffusion(t, x, k):
        return [[0.3, k * x[1], 0.0], [0.2 * x[0] * x[1], 0.1, torch.tanh(x[0])]]

    found = []
    for wrap in (lambda f: f, stepped):
        k = torch.tensor([0.5, 0.7], dtype=torch.float64, device=device, requires_grad=True)
        sde = p.Sde(
            drift,
            wrap(diffusion),
            [0.5, 1.0],
            4,
            params={"k": k},
            scheme=scheme,
            correlation=0.3 + 0.7 * np.eye(3),
            **extras,
        )
        paths = sde.sample_par(6, key=1)
        last = paths.top if "statistics" in extras else paths
        found.append((paths, torch.autograd.grad(last.square().sum(), k)))
        assert sde.device_ready() == (wrap is not stepped)
    torch.testing.assert_close(*found)


def test_a_neural_drift_is_a_child_and_trains(device):
    class Drift(torch.nn.Linear):
        def forward(self, t, x):
            return super().forward(x.movedim(0, -1)).movedim(-1, 0)

    sde = p.Sde(Drift(2, 2).to(device), 0.1, [1.0, -1.0], 9)
    assert sde.device_ready()
    optimiser, target = torch.optim.Adam(sde.parameters(), 0.1), torch.tensor([2.0, 0.5], device=device)
    for _ in range(80):
        optimiser.zero_grad()
        loss = (sde.sample_par(64, at=[-1]).mean((0, 1)) - target).square().sum()
        loss.backward()
        optimiser.step()
    assert loss < 0.01


@pytest.mark.parametrize(
    "read",
    [lambda w: w, float, lambda w: w.item(), lambda w: 2.0 if w > 1.5 else 1.0, lambda w: math.sqrt(w * w)],
)
def test_a_captured_tensor_is_never_frozen(read):
    w = torch.tensor(1.0)
    for process in (
        p.Sde(lambda t, x: read(w), 0.0, 0.0, 3),
        p.VolterraSde(p.ExponentialKernel(1e-9), lambda t, x: read(w), 0.0, 3),
    ):
        assert process.device_ready() if read(w) is w else "captured" in process.device_fallback()
        assert process.sample(key=1)[-1] == pytest.approx(w.item())
        w.fill_(3 - w)
        assert process.sample(key=1)[-1] == pytest.approx(w.item())
    with pytest.raises((TypeError, ValueError), match="parameter of the process"):
        p.Recursion(lambda family, t: family.running_sum(read(w)), 3)


def test_a_branch_on_the_state_is_reported():
    with pytest.raises(RuntimeError, match="ambiguous") as caught:
        p.Sde(lambda t, x: 1.0 if x > 0 else -1.0, 1.0, 0.0, 3)
    assert "torch.where" in caught.value.__notes__[-1]
    assert p.Sde(lambda t, x: torch.where(x > 0, 1.0, -1.0), 1.0, 0.0, 3).device_ready()


def shot_noise(family, t, rate, size):
    h, x = family.step_size(t), family.state(0.0)
    count = family.poisson(rate * h)
    (jumps,) = family.sums(count, lambda: [size * family.exponential()])
    family.advance(x, 0.5 * x + jumps)
    return {"x": x, "both": [family.running_sum(count), discrete(x > 1, x)]}


def test_a_recursion_with_jumps_has_its_moments_and_their_gradients(device):
    rate, size = (torch.tensor(value, device=device, requires_grad=True) for value in (6.0, 0.5))
    model = p.Recursion(
        lambda *args, **params: shot_noise(*args, **params)["x"], 4, params={"rate": rate, "size": size}
    )
    mean, slopes = model.greeks(lambda x: x[:, 0], 100_000, [rate, size], at=[-1], key=1)
    for (found, stderr), exact in zip((mean, *slopes), (1.75, 1.75 / 6, 3.5), strict=True):
        assert abs(found - exact) < 5 * stderr < 0.05 * exact
    x, both = p.Recursion(shot_noise, 4, params={"rate": 6.0, "size": 0.5}, device=device).sample_par(
        10_000, key=1
    )
    assert torch.equal(both[:, 1], (x > 1).float())
    assert_mean(both[:, 0, -1], 6.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: p.Sde(0.0, 1.0, 0.0, 3, hurst=0.7, calculus="stratonovich"), "the equation is pathwise"),
        (lambda: p.Sde(lambda t, x: [x[0]], 1.0, [0.0, 0.0], 3), "drift gave 1 entries"),
        (lambda: p.Sde(0.0, lambda t, x: [[1.0], [1.0, 2.0]], [0.0, 0.0], 3), "diffusion gave 2 entries"),
        (lambda: p.Sde(lambda t, x: x[:, None], 1.0, [0.0, 0.0], 3), "the paths go last"),
        (lambda: p.Sde(0.0, 1.0, 0.0, 3, params={"n": 1.0}), "is taken"),
        (lambda: p.Sde(0.0, 1.0, 0.0, 3, params={"a;b": 1.0}), "cannot be a name"),
        (lambda: p.Sde(0.0, 1.0, 0.0, 3, params=[1.0]), "must be a dict"),
        (lambda: p.Sde(0.0, 1.0, [0.0, 0.0], 3, correlation=[[1, 2], [2, 1]]), "correlation matrix"),
        (lambda: p.Sde(0.0, 1.0, 0.0, 3, hurst=1.0), "hurst must"),
        (lambda: p.Recursion(lambda family, t: {"a b": t}, 3), "cannot be a name"),
        (lambda: p.Recursion(lambda family, t: family.normal(), 3), "holding"),
        (lambda: p.Recursion(lambda family, t: family.advance(t, 1.0), 3), "each state once"),
    ],
)
def test_bad_models_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
