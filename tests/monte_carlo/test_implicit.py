"""Drift-implicit steps: their order, their stability, and the equation that each one solves."""

import numpy as np
import pytest
import torch
from support.equations import assert_same_ends, normals
from support.models import stepped

from torch_tensor0 import processes as p

both_ways = pytest.mark.parametrize("wrap", [lambda function: function, stepped], ids=["traced", "stepped"])


def implicit(drift, diffusion, x0, n, **options):
    return p.Sde(drift, diffusion, x0, n, scheme="implicit", **options)


@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
def test_the_strong_order_is_one_half_under_a_cubic_drift(device, calculus):
    """dX = (X / 2 - X^3) dt + X dW has the solution X = exp(W) / sqrt(1 / x0^2 + 2 int exp(2 W))."""
    fine, growth = normals(500, 1, 8192, device=device), 0.5 * (calculus == "ito")
    w = fine[:, 0].cumsum(-1) / 8192**0.5

    def error(x0, steps):
        options = {"calculus": calculus, "device": device, "dtype": "f64"}
        sde = implicit(lambda t, x: growth * x - x**3, lambda t, x: x, x0, steps + 1, **options)
        assert sde.device_ready()
        noise = fine.unflatten(-1, (steps, -1)).sum(-1) * (steps / 8192) ** 0.5
        exact = w[:, -1].exp() / (x0**-2 + 2 * (2 * w).exp().mean(-1)).sqrt()
        return (sde.sample_par(500, at=[-1], noise=noise)[:, 0] - exact).abs().mean().item()

    steps = [128, 256, 512, 1024]
    slope = np.polyfit(np.log(steps), np.log([error(1.0, count) for count in steps]), 1)[0]
    assert -slope == pytest.approx(0.5, abs=0.1)
    assert error(1000.0, 64) < 0.1


@pytest.mark.parametrize(("size", "wrap"), [(3, lambda f: f), (3, stepped), (12, lambda f: f)])
def test_a_stiff_linear_step_is_a_linear_solve(device, size, wrap):
    a = 300 * (normals(size, size, device=device) - size * torch.eye(size, device=device))
    a[0, 0] = 4.0  # With h = 1/4 the first pivot is 0.
    x0, noise = normals(size, device=device, seed=1).requires_grad_(), normals(2, size, 4, device=device)
    params = {"params": {"a": a.requires_grad_()}, "param_dims": {"a": 2}}
    sde = implicit(wrap(lambda t, x, a: a @ x + t), 0.6, x0, 5, **params)
    assert sde.device_ready() == (size == 3 and wrap is not stepped)
    x = x0[:, None]
    for step, shocks in enumerate(noise.permute(2, 1, 0), 1):
        x = torch.linalg.solve(torch.eye(size, device=device) - a / 4, x + step / 16 + 0.3 * shocks)
    assert_same_ends(sde.sample_par(2, noise=noise)[:, -1], x.T, [x0, a])


@both_ways
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5)], ids=str)
def test_a_step_is_found_where_plain_newton_would_cycle(device, wrap, dtype, tolerance):
    starts = torch.tensor([-3000.0, -40.0, 0.0, 1e-9, 7.0], dtype=dtype, device=device)
    ends = implicit(wrap(lambda t, x: -100 * x.atan()), 0.0, p.PerPath(starts), 2).sample_par(5)[:, 1]
    torch.testing.assert_close(ends + 100 * ends.atan(), starts, rtol=tolerance, atol=0)


@both_ways
def test_a_step_without_a_solution_gives_nan(device, wrap):
    ends = implicit(wrap(lambda t, x: x * x), 0.0, p.PerPath([0.09, 1.0]), 2, device=device).sample_par(2)[
        :, 1
    ]
    assert ends[0].item() == pytest.approx(0.1)
    assert ends[1].isnan()


@both_ways
def test_the_derivatives_are_those_of_the_solution(device, wrap):
    def ends(k):
        def drift(t, x):
            return torch.stack([k * x[1] - x[0] ** 3, -k * x[0].sin()])

        return implicit(wrap(drift), lambda t, x: 0.3 * x, [1.0, 0.5], 3, device=device, dtype="f64").sample(
            key=1
        )[-1]

    k = torch.tensor(2.0, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(ends, [k], check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ends, [k])


def test_a_root_in_the_noise_has_a_bounded_slope(device):
    def slopes(scheme):
        def ends(sigma):
            functions = lambda t, x, s: 1.5 * (0.04 - x), lambda t, x, s: s * x.clamp(min=0).sqrt()
            return p.Sde(*functions, 0.04, 253, params={"s": sigma}, scheme=scheme).sample_par(
                2000, at=-1, key=1
            )

        one = torch.ones((), dtype=torch.float64, device=device)
        return torch.func.jvp(ends, (one,), (one,))[1]

    assert slopes("implicit").std() < 2 * slopes("euler").std()
