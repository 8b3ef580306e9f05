"""The derivatives of a payoff on a variance count the switch between the two laws of its QE step."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from support.checks import parts
from support.models import on_stored_paths

from catalogue.table import EXAMPLES
from torch_tensor0 import processes as p

M = 1 << 18
KAPPA, THETA, SIGMA, STEP = 1.5, 0.04, 0.5, 0.25
LOW = 3e-4  # A level that a window on the variance itself could not tell from the atom.


def leaf(value, device="cpu", dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, device=device, requires_grad=True)


def heston(sigma, **options):
    return p.Heston(KAPPA, THETA, sigma, -0.7, 0.0, 3, s0=1.0, v0=THETA, t=2 * STEP, **options)


def cir(sigma, **options):
    return p.Cir(KAPPA, THETA, sigma, 3, x0=THETA, t=2 * STEP, scheme="qe", **options)


def wide(sigma, factors=12, scheme="qe"):
    """So many copies of the variance of ``heston`` that they are stepped as an array."""
    each = torch.ones(factors, dtype=sigma.dtype, device=sigma.device)
    vectors = [value * each for value in (THETA, KAPPA, THETA, sigma, -0.7)]
    return p.MultifactorHeston(*vectors, 0.0, 3, t=2 * STEP, scheme=scheme)


def root(x):
    """The square root, with a slope of 0 at 0 in PyTorch too."""
    return x.clamp(min=1e-30).sqrt()


def andersens_terms(v, sigma):
    """The mean, psi, and a and b of the law a (b + Z)^2, as Andersen (2008) writes them."""
    decay = math.exp(-KAPPA * STEP)
    mean = THETA + (v - THETA) * decay
    psi = sigma**2 * (1 - decay) / KAPPA * (v * decay + THETA * (1 - decay) / 2) / mean**2
    inverse = 2 / np.minimum(psi, 1.5)
    square = inverse - 1 + np.sqrt(inverse * (inverse - 1))
    return mean, psi, mean / (1 + square), np.sqrt(square)


@cache
def after_two_steps(sigma, low=LOW):
    """By quadrature over the first step, which is quadratic, and in closed form over the second."""
    z = np.linspace(-7, 7, 400_001)
    _, _, a, b = andersens_terms(THETA, sigma)
    mean, psi, a, b = andersens_terms(a * (b + z) ** 2, sigma)
    weights, share = stats.norm.pdf(z) * (z[1] - z[0]), 2 / (psi + 1)
    quadratic = np.sqrt(a) * (b * (2 * stats.norm.cdf(b) - 1) + 2 * stats.norm.pdf(b))
    roots = np.where(psi > 1.5, np.sqrt(math.pi * share * mean) / 2, quadratic)

    def chance_below(level):
        reach = np.sqrt(level / a)
        inside = stats.norm.cdf(reach - b) - stats.norm.cdf(-reach - b)
        return np.where(psi > 1.5, 1 - share * np.exp(-level * share / mean), inside)

    zero = weights @ chance_below(0)
    return {"root": weights @ roots, "zero": zero, "both": zero**2, "low": weights @ chance_below(low)}


def truth(name, bump=0.004):
    return (after_two_steps(SIGMA + bump)[name] - after_two_steps(SIGMA - bump)[name]) / (2 * bump)


def assert_covers(estimate, expected, share=0.025):
    assert abs(estimate.mean.item() - expected) < 4 * estimate.stderr.item() < 4 * share * abs(expected)


@pytest.mark.parametrize("route", [lambda f: f, on_stored_paths], ids=["kernel", "stored"])
@pytest.mark.parametrize("model", [cir, heston])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_root_of_a_variance(model, route, dtype, device):
    sigma, f = leaf(SIGMA, device, dtype), route(lambda q: root(getattr(q, "v", q)[:, -1]))
    _, (slope,) = model(sigma).greeks(f, M, [sigma], key=1)
    assert_covers(slope, truth("root"))
    mean = model(sigma).expectation(f, M, key=1).mean
    assert torch.autograd.grad(mean, sigma)[0].item() == pytest.approx(
        truth("root"), abs=4 * slope.stderr.item()
    )
    assert mean == model(sigma.detach()).expectation(f, M, key=1).mean


def test_the_chance_that_a_variance_is_zero(device):
    sigma = leaf(SIGMA, device)
    _, (slope,) = heston(sigma).greeks(lambda q: q.v[:, -1] == 0, 8 * M, [sigma], key=1)
    assert_covers(slope, truth("zero"), share=0.012)
    _, (slope,) = heston(sigma).greeks(on_stored_paths(lambda q: q.v[:, -1] <= 0), M, [sigma], key=1)
    assert_covers(slope, truth("zero"))


@pytest.mark.parametrize(
    ("name", "f", "share"),
    [
        ("zero", lambda v: v[:, 3, -1] <= 0, 0.03),
        ("zero", lambda v: (v[..., -1] == 0).to(v.dtype).mean(1), 0.01),
        ("zero", lambda v: (v.amin(2).sqrt() < 1e-5).to(v.dtype).mean(1), 0.05),
        ("both", lambda v: (v[:, ::2, -1] + v[:, 1::2, -1] <= 0).to(v.dtype).mean(1), 0.025),
        ("low", lambda v: (v[..., -1] < LOW).to(v.dtype).mean(1), 0.035),
    ],
    ids=["one", "all", "ever", "sums", "low"],
)
def test_the_atom_of_a_wide_model(name, f, share, device):
    sigma = leaf(SIGMA, device, torch.float32)
    price, (slope,) = wide(sigma).greeks(lambda q: f(q.v), M, [sigma], key=1)
    assert_covers(slope, truth(name), share)
    assert price.mean == wide(sigma.detach()).expectation(lambda q: f(q.v), M, key=1).mean


def test_the_atom_of_a_wide_model_in_forward_mode(device):
    def chance(sigma):
        return (
            wide(sigma).expectation(lambda q: (q.v[..., -1] <= 0).to(sigma.dtype).mean(1), M // 2, key=1).mean
        )

    sigma = leaf(SIGMA, device, torch.float32)
    _, slope = torch.func.jvp(chance, (sigma.detach(),), (torch.ones_like(sigma),))
    assert slope.item() == pytest.approx(truth("zero"), rel=0.04)


def test_the_atom_on_a_long_grid(device):
    sigma = leaf(SIGMA, device, torch.float32)
    process = p.Cir(KAPPA, THETA, sigma, 2101, x0=THETA, t=2100 * STEP, scheme="qe")
    _, (slope,) = process.greeks(lambda x: x[:, 2] <= 0, 4 * M, [sigma], key=1)
    assert_covers(slope, truth("zero"), share=0.012)


def test_two_variances_that_tie_on_their_atoms(device):
    def process(sigma):
        return p.Cir(KAPPA, THETA, sigma, 4, x0=THETA, t=2 * STEP, scheme="qe")

    def rises(v):
        return v[:, -1] > v[:, -2]

    sigma = leaf(SIGMA, device, torch.float32)
    _, (slope,) = process(sigma).greeks(rises, 4 * M, [sigma], key=1)
    up, down = (process(sigma.detach() + x).expectation(rises, 8 * M, key=2).mean for x in (0.02, -0.02))
    assert_covers(slope, (up - down).item() / 0.04, share=0.06)


def test_a_level_just_above_the_atom_of_euler(device):
    """After one step the variance is a normal that is cut off at 0."""
    sigma = leaf(1.0, device, torch.float32)
    _, (slope,) = wide(sigma, 64, "euler").greeks(
        lambda q: (q.v[..., 1] < 1e-8).to(q.v.dtype).mean(1), M // 4, [sigma], key=1
    )
    deviations = math.sqrt(THETA / STEP)
    assert_covers(slope, deviations * stats.norm.pdf(deviations))


def test_a_window_on_a_variance_keeps_clear_of_zero(device):
    """A level moves no variance, and at a sigma of 0.4 no step switches, so neither takes differences."""
    level, sigma = leaf(LOW, device), leaf(0.4, device)
    _, (slope,) = cir(leaf(SIGMA, device).detach()).greeks(lambda x: x[:, -1] < level, 4 * M, [level], key=1)
    up, down = (after_two_steps(SIGMA, factor * LOW)["low"] for factor in (1.01, 0.99))
    assert_covers(slope, (up - down) / (0.02 * LOW), share=0.05)
    _, (slope,) = cir(sigma).greeks(lambda x: x[:, -1] <= 0, M, [sigma], key=1)
    assert slope.mean == 0


def test_the_second_derivative(device):
    sigma = leaf(SIGMA, device)
    _, _, ((curvature,),) = cir(sigma).greeks(lambda x: x[:, -1] ** 2, M, [sigma], order=2, key=1)
    assert_covers(curvature, THETA * -math.expm1(-4 * KAPPA * STEP) / KAPPA, share=0.25)


@pytest.mark.parametrize("sampler", ["antithetic", "sobol"])
def test_a_statistic_of_the_variance(sampler, device):
    sigma = leaf(SIGMA, device)
    last = p.Accumulator(lambda total, before, after: after.v.sqrt())
    _, (slope,) = heston(sigma, sampler=sampler, statistics={"last": last}).greeks(
        lambda q: q.last[:, -1], M, [sigma], key=1
    )
    assert_covers(slope, truth("root"))


@pytest.mark.parametrize("model", [p.Cir, p.Heston, p.MultifactorHeston, p.HestonHullWhite2F])
def test_the_marks_change_no_path(model, device):
    example = next(each for each in EXAMPLES if each.model is model and each.options["scheme"] == "qe")
    sigma = leaf(example.values["sigma"], device, torch.float32)

    def means(sigma):
        process = example.build(9, sigma=4 * sigma)
        return process.expectation(lambda q: {str(i): x for i, x in enumerate(parts(q))}, 4096, key=1)

    torch.testing.assert_close(means(sigma), means(sigma.detach()), rtol=0, atol=0)
