"""Vector and matrix parameters that change with time."""

import math
import pickle

import numpy as np
import pytest
import torch
from support.checks import assert_mean, assert_same_bits, parts
from support.models import text_of

from catalogue.table import example_of
from torch_tensor0 import finance
from torch_tensor0 import processes as p

SIGMAS = np.array([[0.1, 0.4], [0.3, 0.2], [0.5, 0.1]])
RHOS = [0.9, -0.8, 0.3]


def matrix(rho):
    return [[1.0, rho], [rho, 1.0]]


def by_hand(x0, mu, sigma, rho, steps, noise):
    """Exact steps of lognormal prices. The coefficients have an axis for the steps first."""
    shocks = torch.einsum("sij,mjs->msi", torch.linalg.cholesky(rho), noise)
    changes = (mu - sigma**2 / 2) * steps[:, None] + sigma * steps.sqrt()[:, None] * shocks
    return (x0 * changes.cumsum(1).exp()).mT


@pytest.mark.parametrize("assets", [2, 40])
def test_paths_and_gradients_are_those_of_steps_by_hand(device, assets):
    def drawn(*shape):
        return torch.rand(shape, dtype=torch.float64, generator=generator).to(device)

    generator = torch.Generator().manual_seed(1)
    mu, sigma, loadings, steps = given = [
        drawn(*shape).requires_grad_() for shape in ((3, assets), (3, assets), (3, assets, 1), (3,))
    ]
    rho = (loadings * loadings.mT).where(~torch.eye(assets, dtype=torch.bool, device=device), 1.0)
    times, noise = torch.nn.functional.pad(steps.cumsum(0), (1, 0)), drawn(50, assets, 3) - 0.5
    model = p.MultiGbm(p.PerStep(mu), p.PerStep(sigma), p.PerStep(rho), 4, 2.0, times=times)
    found, expected = model.sample_par(50, noise=noise)[..., 1:], by_hand(2.0, mu, sigma, rho, steps, noise)
    torch.testing.assert_close(found, expected)
    slopes = [torch.autograd.grad(x.sin().sum(), given, retain_graph=True) for x in (found, expected)]
    torch.testing.assert_close(*slopes)


def test_an_exchange_option_and_its_greeks_are_margrabes(device):
    sigma, rho = (
        torch.tensor(x, dtype=torch.float64, device=device).requires_grad_() for x in (SIGMAS, RHOS)
    )
    matrices = rho[:, None, None].where(~torch.eye(2, dtype=torch.bool, device=device), 1.0)
    model = p.MultiGbm(0.0, p.PerStep(sigma), p.PerStep(matrices), 4, 1.0)
    spread = (sigma.square().sum(1) - 2 * rho * sigma.prod(1)).mean().sqrt()
    exact = 2 * torch.special.ndtr(spread / 2) - 1
    price, slopes = model.greeks(
        lambda x: (x[:, 0, 0] - x[:, 1, 0]).relu(), 100_000, [sigma, rho], at=[-1], key=1
    )
    for found, expected in zip(
        (price, *slopes), (exact, *torch.autograd.grad(exact, [sigma, rho])), strict=True
    ):
        assert ((found.mean - expected).abs() < 5 * found.stderr).all()


def test_a_wide_program_does_not_grow():
    lengths = [
        text_of(p.MultiGbm(0.0, lambda t: 0.2 + t, p.PerStep(np.eye(k)[None]), 5, 1.0)).count(";")
        for k in (30, 90)
    ]
    assert lengths[0] == lengths[1]


@pytest.mark.parametrize(
    "rho",
    [
        lambda t: matrix(0.9 * torch.cos(t)),
        lambda t: matrix(0.9 * math.cos(t)),
        lambda t: np.array(matrix(0.9 * np.cos(float(t)))),
    ],
)
def test_a_function_is_read_in_the_middle_of_each_step(device, rho):
    middles = [matrix(0.9 * math.cos(t)) for t in (0.5, 1.5, 2.5)]
    found, expected = (
        p.MultiGbm(0.0, 0.2, each, 4, 1.0, 3.0, device=device, dtype="f64").sample_par(9, key=1)
        for each in (rho, p.PerStep(middles))
    )
    torch.testing.assert_close(found, expected)


def test_one_function_or_curve_serves_every_entry(device):
    curve = finance.DiscountCurve([0.5, 1.0], [0.98, 0.9])
    model = p.MultiGbm(curve, lambda t: 0.1 + 0.2 * t, matrix(0.5), 3, 1.0, device=device)
    assert_mean(model.sample_par(50_000, at=[1, 2], key=1), 1 / torch.tensor([0.98, 0.9]))


def test_gradients_reach_what_a_function_captures_and_the_horizon(device):
    def paths(level, t):
        model = p.MultiGbm(0.0, lambda t: level * (1 + t), lambda t: matrix(level[0] * t), 4, 1.0, t)
        return model.sample_par(3, key=1)

    given = [
        torch.tensor(x, dtype=torch.float64, device=device).requires_grad_() for x in ([0.2, 0.3], [1.0, 2.0])
    ]
    assert torch.autograd.gradcheck(paths, given, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (p.Heston2D, "rho"),
        (p.HestonHullWhite2F, "rho"),
        (p.MultifactorHeston, "sigma"),
        (p.RegimeSwitchingDiffusion, "vols"),
        (p.Adg, "sigma"),
        (p.Bgm, "lambda_"),
        (p.WuZhangD, "nu"),
        (p.Wishart, "a"),
    ],
)
def test_a_change_acts_from_its_own_step(device, model, name):
    example = example_of(model)
    value = np.array(example.values[name])
    other = np.eye(4) if model is p.HestonHullWhite2F else value / 2
    steady, changed = (
        parts(example.build(4, **{name: each}, device=device, dtype="f64").sample_par(9, key=1))[0]
        for each in (value, p.PerStep(np.stack([value, value, other])))
    )
    axis = 1 if model is p.Wishart else -1
    torch.testing.assert_close(changed.narrow(axis, 0, 3), steady.narrow(axis, 0, 3))
    assert not torch.allclose(changed.select(axis, 3), steady.select(axis, 3))


def test_batches_copies_and_compiled_calls(fresh_compiler):
    rho = p.PerStep([matrix(each) for each in RHOS])
    batch = p.MultiGbm(0.0, p.PerStep([SIGMAS, SIGMAS / 2]), rho, 4, 1.0)
    paths = batch.sample_par(9, key=1)
    torch.testing.assert_close(
        paths[1], p.MultiGbm(0.0, p.PerStep(SIGMAS / 2), rho, 4, 1.0).sample_par(9, key=1)
    )
    assert_same_bits(pickle.loads(pickle.dumps(batch)).sample_par(9, key=1), paths)
    model = p.MultiGbm(0.0, p.PerStep(SIGMAS), lambda t: matrix(t / 2), 4, 1.0)
    compiled = torch.compile(model.sample_par, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(9, key=1), model.sample_par(9, key=1))


def test_a_member_of_a_joint_process_keeps_its_correlations(device):
    assets = p.MultiGbm(0.0, p.PerStep(SIGMAS), p.PerStep([matrix(x) for x in RHOS]), 4, 1.0, device=device)
    joint = p.Joint({"assets": assets, "level": p.Ou(1.0, 0.0, 0.1, 4, device=device)})
    prices = joint.sample_par(50_000, at=[-1], key=1).assets.x[..., 0]
    assert_mean(prices.prod(1), math.exp((SIGMAS.prod(1) * RHOS).mean()))


def test_a_function_that_leaves_the_domain_gives_nan(device):
    for sigma, rho in ((0.2, lambda t: matrix(2 * t)), (lambda t: [0.2, 0.5 - t], matrix(0.5))):
        assert p.MultiGbm(0.0, sigma, rho, 4, 1.0, device=device).sample_par(3).isnan().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sigma": p.PerStep(SIGMAS.T)}, r"shape \(2, 3\), but needs \(3, 2\)"),
        ({"sigma": p.PerStep([0.1, 0.2, 0.3])}, r"needs \(3, 2\)"),
        ({"sigma": p.PerStep(-SIGMAS)}, "sigma must be"),
        ({"sigma": lambda t: [t, t, t]}, r"sigma gave shape \(3,\)"),
        ({"rho": p.PerStep([matrix(0.5), matrix(1.5), matrix(0.5)])}, r"correlation matrix.*index \(1,\)"),
        ({"x0": lambda t: [1.0, 2.0]}, "x0 cannot change"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        p.MultiGbm(**{"mu": 0.0, "sigma": 0.2, "rho": matrix(0.5), "n": 4, "x0": 1.0} | arguments).sample()
