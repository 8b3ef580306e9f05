"""Jump processes at the edges of their domains, against their characteristic functions."""

import numpy as np
import pytest
import torch
from scipy import special
from support.checks import assert_mean, parts
from support.laws import assert_moments, assert_transform, final

from torch_tensor0 import processes as p

PATHS = 2**15
UP, DOWN = 2.0, 5.0


def cgmy_exponent(u, c, alpha, rates=(UP, DOWN)):
    """ln E exp(i u X) of the centred process at time 1."""

    def side(rate, z):
        return rate**alpha * (special.expm1(alpha * np.log1p(-z / rate)) + alpha * z / rate)

    return c * special.gamma(-alpha) * (side(rates[0], 1j * u) + side(rates[1], -1j * u))


def cgmy_variance(c, alpha):
    return c * special.gamma(2 - alpha) * (UP ** (alpha - 2) + DOWN ** (alpha - 2))


@pytest.mark.parametrize(
    ("alpha", "j"),
    [(1e-9, 40), (7e-5, 40), (0.01, 40), (0.04, 40), (0.15, 12), (0.01, 600), (1 + 1e-6, 40), (2 - 1e-9, 40)],
)
def test_cgmy_has_its_law_for_any_alpha(device, dtype, alpha, j):
    c = 0.5 * min(1, 2 - alpha)
    x = final(p.Cgmy(c, UP, DOWN, alpha, 2, j, device=device, dtype=dtype), PATHS)
    assert_moments(x, 0.0, cgmy_variance(c, alpha))
    for u in (1.0, 4.0):
        assert_transform(x, u, np.exp(cgmy_exponent(u, c, alpha)))


@pytest.mark.parametrize("alpha", [7e-5, 0.05, 0.15])
@pytest.mark.parametrize("j", [0.5, 3.0])
@pytest.mark.parametrize("model", [p.Cts, p.Rdts])
def test_a_few_terms_still_give_the_mean_and_the_variance(device, model, alpha, j):
    assert_moments(final(model(UP, DOWN, alpha, 2, j, t=0.1, device=device), 2**17), 0.0, 0.1)


def test_cgmy_with_hardly_any_tempering_is_stable(device):
    rates = (1e-12, 1e-12)
    x = final(p.Cgmy(0.5, *rates, 0.7, 2, 100, device=device), PATHS)
    assert_transform(x, 0.5, np.exp(cgmy_exponent(0.5, 0.5, 0.7, rates)))


@pytest.mark.parametrize("alpha", [1e-9, 7e-5, 0.04])
def test_the_slope_of_cgmy_in_a_small_alpha(device, alpha):
    def final_values(alpha):
        return p.Cgmy(0.5, UP, DOWN, alpha, 2, 40, dtype="f32").sample_par(PATHS, at=[-1], key=1)[:, 0]

    given = torch.tensor(alpha, dtype=torch.float64, device=device)
    x, slopes = torch.func.jvp(final_values, (given,), (torch.ones_like(given),))
    assert_mean(slopes, 0.0)
    assert slopes.std() < 1
    assert_mean(2 * x * slopes, (cgmy_variance(0.5, alpha + 1e-6) - cgmy_variance(0.5, alpha)) / 1e-6)
    gradient = torch.func.grad(lambda alpha: final_values(alpha).square().mean())(given)
    assert gradient.item() == pytest.approx((2 * x * slopes).mean().item(), abs=1e-4)


@pytest.mark.parametrize("alpha", [1e-9, 7e-5, 0.01])
def test_svcgmy_on_a_steady_clock_is_cts_for_a_small_alpha(device, dtype, alpha):
    process = p.Svcgmy(UP, DOWN, alpha, 1.0, 0.15, 0.0, 0.0, 2, 40, device=device, dtype=dtype)
    x = final(process, PATHS)[0]
    assert_moments(x, 0.0, 0.15)
    assert_transform(x, 4.0, np.exp(cgmy_exponent(4.0, 0.15 / cgmy_variance(1.0, alpha), alpha)))


def test_a_subordinator_with_a_tiny_cut_keeps_its_moments(device, dtype):
    process = p.TemperedStableSubordinator(0.02, 0.5, 2.0, 1e-50, 3, device=device, dtype=dtype)
    assert_moments(final(process, 2**13), *(0.5 * special.gamma(k - 0.02) * 2 ** (0.02 - k) for k in (1, 2)))


@pytest.mark.parametrize("law", [(1e-9, 0.4, 3.0), (1 - 1e-9, 0.4, 3.0), (0.5, 1e9, 3.0)])
def test_a_tempered_stable_law_of_too_many_pieces_is_refused(law):
    with pytest.raises(ValueError, match="pieces of one draw"):
        p.LevyDiffusion(0.0, 0.0, p.TemperedStable(*law), 1.0, 2)


@pytest.mark.parametrize("chance", [0.0, 1.0])
@pytest.mark.parametrize("derivative", [torch.func.jacrev, torch.func.jacfwd])
def test_a_certain_side_has_no_partial_derivative(device, chance, derivative):
    def mean(up, rate):
        law = p.DoubleExponential(up, rate, rate)
        return p.LevyDiffusion(0.0, 0.0, law, 2.0, 2).sample_par(PATHS, at=[-1], key=1).mean()

    given = torch.tensor(chance, device=device), torch.tensor(4.0, device=device)
    in_chance, in_rate = derivative(mean, (0, 1))(*given)
    assert in_chance.isnan()
    assert in_rate.item() == pytest.approx(-2 * (2 * chance - 1) / 16, rel=0.03)


@pytest.mark.parametrize(
    "make",
    [
        lambda **grid: p.Vg(-0.1, 0.2, 2.0, **grid),
        lambda **grid: p.BilateralGamma(0.5, 3.0, 0.4, 2.0, **grid, statistics={"high": p.RunningMax()}),
        lambda **grid: p.GammaSubordinator(0.5, 2.0, **grid, sampler="antithetic"),
        lambda **grid: p.AlphaStableSubordinator(0.6, 1.0, **grid, times=torch.arange(grid["n"]) / 2**16),
        lambda **grid: p.Lfsm(1.3, 0.5, 0.9, 1.0, **grid),
    ],
    ids=["Vg", "BilateralGamma", "GammaSubordinator", "AlphaStableSubordinator", "Lfsm"],
)
def test_the_large_jumps_of_a_long_grid_keep_their_digits(device, make):
    single, double = (
        parts(make(n=2**16 + 1, device=device, dtype=dtype).sample_par(6, key=1))[0]
        for dtype in ("f32", "f64")
    )
    assert single.dtype == torch.float32
    assert ((single - double).abs().amax(1) < 2e-5 * double.abs().amax(1)).all()
