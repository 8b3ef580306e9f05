"""Derivatives where the Feller condition is broken, or a path otherwise reaches the zero of a root."""

import math

import pytest
import torch
from support.checks import assert_mean
from support.closed_forms import cir_laplace, cir_moments, heston_call, tensors
from support.models import stepped

from catalogue.roots import ROOT_CASES, RootCase, call, heston
from torch_tensor0 import processes as p

SCHEMES = ("qe", "exact", "euler")


def slopes_of(payoffs, value, device):
    (x,) = tensors(value, device=device)
    return torch.func.jvp(payoffs, (x,), (torch.ones_like(x),))[1]


def exact_slope(closed_form, value):
    return torch.func.grad(closed_form)(*tensors(value)).item()


@pytest.mark.parametrize("case", ROOT_CASES.values(), ids=ROOT_CASES)
def test_a_derivative_has_the_mean_of_a_bump_and_at_most_three_times_its_spread(device, case):
    derivatives, differences = case.slopes(101, 2**14, device)
    assert derivatives.std() < 3 * differences.std()
    assert_mean(derivatives - differences, 0.0, 0.1 * differences.mean().abs().item())


@pytest.mark.parametrize(
    ("scheme", "n", "m"), [("qe", 33, 2**18), ("exact", 33, 2**17), ("euler", 253, 2**17)]
)
def test_hestons_derivative_in_sigma_is_that_of_the_closed_form(device, scheme, n, m):
    derivatives, _ = RootCase(heston, 1.0, call(100), scheme).slopes(n, m, device)
    kappa, theta, rho, mu, s0, t = tensors(1.5, 0.04, -0.7, 0.0, 100.0, 1.0)
    expected = exact_slope(lambda sigma: heston_call(100, kappa, theta, sigma, rho, mu, s0, theta, t), 1.0)
    assert derivatives.std() / m**0.5 < 0.05 * abs(expected)
    assert_mean(derivatives, expected, 0.05 * abs(expected))


@pytest.mark.parametrize("scheme", ["qe", "euler"])
@pytest.mark.parametrize(("n", "t"), [(2049, 1.0), (1261, 10.0)])
def test_the_spread_stays_bounded_on_fine_and_long_grids(device, scheme, n, t):
    case = RootCase(lambda sigma, **rest: heston(sigma, t=t, **rest), 1.0, call(100), scheme)
    derivatives, differences = case.slopes(n, 2**12, device)
    assert derivatives.std() < 3 * differences.std()


@pytest.mark.parametrize("scheme", ["qe", "exact"])
def test_a_layer_keeps_the_derivative_of_the_mean(device, scheme):
    def final(x0):
        return p.Cir(1.5, 0.04, 1.0, 129, x0, scheme=scheme).sample_par(2**15, at=[-1], key=1)

    expected = exact_slope(lambda x0: cir_moments(*tensors(1.5, 0.04, 1.0), x0, *tensors(1.0))[0], 0.01)
    assert_mean(slopes_of(final, 0.01, device), expected)


def test_the_exact_step_counts_absorption_in_its_derivatives(device):
    def discounts(x0):
        return (-8 * p.Cir(0.5, 0.0, 0.6, 4, x0).sample_par(2**16, at=[-1], key=1)).exp()

    expected = exact_slope(lambda x0: cir_laplace(8, *tensors(0.5, 0.0, 0.6), x0, *tensors(1.0)), 0.05)
    assert_mean(slopes_of(discounts, 0.05, device), expected)


@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_the_root_of_a_drawn_path_has_a_tame_derivative_too(device, scheme):
    case = RootCase(lambda x, **rest: p.Bessel(x, x0=0.3, **rest), 0.4, call(0.0), scheme)
    derivatives, differences = case.slopes(129, 2**14, device)
    assert derivatives.std() < 3 * differences.std()
    assert_mean(derivatives - differences, 0.0, 0.05 * differences.mean().item())


@pytest.mark.parametrize(
    "build",
    [
        lambda s: p.Cir(1.5, 0.04, s, 9, 0.002, scheme="euler"),
        lambda s: p.Ckls(0.06, -1.5, s, 0.5, 9, 0.002),
        lambda s: p.Cir(1.5, 0.04, s, 9, 0.002, scheme="qe"),
    ],
    ids=["euler", "Ckls", "qe"],
)
def test_where_feller_holds_the_derivatives_are_those_of_the_path(device, build):
    (sigma,) = tensors(0.34, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda s: build(s).sample_par(50, key=1), [sigma])
    assert torch.autograd.gradgradcheck(lambda s: build(s).sample_par(10, key=1), [sigma])


@pytest.mark.parametrize("scheme", ["qe", "euler"])
def test_a_layer_has_no_second_derivative_but_spoils_no_other(device, scheme):
    def moment(x):
        return heston(x[0], n=129, scheme=scheme).sample_par(200, at=[-1], key=1).s.mul(x[1]).square().mean()

    hessian = torch.func.hessian(moment)(*tensors([1.0, 1.0], device=device))
    assert hessian.isnan().tolist() == [[True, False], [False, False]]


@pytest.mark.parametrize("scheme", ["qe", "euler"])
def test_a_leverage_that_is_stepped_in_torch_has_the_slopes_of_the_kernel(device, scheme):
    def gradients(leverage):
        sigma, eta = tensors(1.0, 1.0, device=device, requires_grad=True)
        process = p.HestonSlv(1.5, 0.04, sigma, -0.7, 0.0, eta, leverage, 65, scheme=scheme)
        loss = process.sample_par(200, at=[-1], key=1).s.square().mean()
        return process.device_ready(), (loss, *torch.autograd.grad(loss, [sigma, eta]))

    (slope,) = tensors(0.3, device=device)
    is_traced, expected = gradients(lambda t, s: 1 - 0.3 * torch.tanh(s - 1))
    is_traced_too, found = gradients(stepped(lambda t, s: 1 - slope * torch.tanh(s - 1)))
    assert (is_traced, is_traced_too) == (True, False)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("scheme", "root"),
    [
        ("milstein", lambda x: x.clamp(min=0).sqrt()),
        ("heun", lambda x: 0.1 * x + torch.sqrt(input=x.abs())),
        ("srk4", lambda x: x.relu() ** 0.7),
        ("implicit", lambda x: x.clamp(min=0).sqrt_()),
        ("milstein", lambda x: torch.pow(x.relu(), exponent=0.6 + 0 * x)),
        ("milstein", lambda x: torch.hypot(x.relu(), x.relu())),
        ("milstein", lambda x: 0.1 * (9 * x).clamp(-1, 1).acos()),
    ],
)
def test_a_scheme_that_is_stepped_in_torch_passes_the_zero_of_a_root_as_the_kernel_does(device, scheme, root):
    def paths(wrapped):
        drift, diffusion = wrapped(lambda t, x: 0.02 - x + 0.1 * root(x)), lambda t, x: root(x)
        sde = p.Sde(drift, diffusion, 0.0, 7, scheme=scheme, device=device, dtype="f64")
        return sde.device_ready(), sde.sample_par(30, key=1)

    (is_traced, expected), (is_traced_too, found) = paths(lambda function: function), paths(stepped)
    assert (is_traced, is_traced_too) == (True, False)
    torch.testing.assert_close(found, expected)


def test_a_derivative_that_no_path_shows_is_nan(device):
    mu, sigma = tensors(0.0, 0.6, device=device, requires_grad=True)
    p.Cir(0.5, mu, sigma, 4, 0.05).sample_par(100, key=1).sum().backward()
    assert (mu.grad.isnan(), sigma.grad.isnan()) == (True, False)
    for entry, is_singular in ((1.0, True), (0.999, False)):
        rho, sigma = tensors([[1, entry], [entry, 1]], [0.2, 0.3], device=device, requires_grad=True)
        p.MultiGbm(0.0, sigma, rho, 3, 1.0).sample_par(100, key=1).sum().backward()
        assert (rho.grad.isnan().any(), sigma.grad.isnan().any()) == (is_singular, False)


def test_euler_steps_under_rough_noise_are_refused():
    with pytest.raises(ValueError, match=r"Fcir: hurst must be at least 1/2 .*scheme='implicit'.*got 0\.3"):
        p.Fcir(0.3, 1.5, 0.04, 0.2, 9, scheme="euler")


@pytest.mark.parametrize("scheme", ["milstein", "srk2", "srk4"])
def test_no_scheme_of_an_sde_lets_a_derivative_explode(device, scheme):
    derivatives, differences = ROOT_CASES["Sde, euler"]._replace(scheme=scheme).slopes(101, 2**12, device)
    assert derivatives.std() < 3 * differences.std()


def test_a_heston_model_written_as_an_sde_has_its_derivative(device):
    def noise(t, x, sigma):
        root = x[1].clamp(min=0).sqrt()
        return [root, sigma * root]

    def drift(t, x, sigma):
        return [-x[1].clamp(min=0) / 2, 1.5 * (0.04 - x[1].clamp(min=0))]

    def calls(sigma):
        sde = p.Sde(drift, noise, [0, 0.04], 129, params={"sigma": sigma}, correlation=[[1, -0.7], [-0.7, 1]])
        return 100 * (sde.sample_par(2**16, at=[-1], key=1)[:, 0, 0].exp() - 1).relu()

    derivatives = slopes_of(calls, 1.0, device)
    assert derivatives.std() < 90
    assert_mean(derivatives, -2.19)  # By the Fourier integral.


def test_a_local_volatility_of_cheyette_with_a_root_has_a_usable_derivative(device):
    def build(kappa, **rest):
        return p.Cheyette(0.03, kappa, lambda t, x: (x + 0.03).clamp(min=0).sqrt() * 0.9, **rest)

    derivatives, differences = RootCase(build, 1.5, call(0.0), "euler").slopes(253, 2**14, device)
    assert derivatives.std() < 3 * differences.std()
    assert_mean(derivatives - differences, 0.0, 0.1 * differences.mean().abs().item())


def test_a_qe_step_near_zero_has_the_second_derivatives_of_its_variance(device):
    def moments(sigma, x0):
        process = p.Cir(theta=1.0, mu=0.04, sigma=sigma, x0=x0, n=2, t=0.1, scheme="qe")
        return process.sample_par(400_000, key=1, at=[-1]).square().mean()

    def closed_form(sigma, x0):
        decay = math.exp(-0.1)
        mean = 0.04 + (x0 - 0.04) * decay
        return mean**2 + sigma**2 * (1 - decay) * (x0 * decay + 0.02 * (1 - decay))

    point = tuple(tensors(0.6, 0.035, device=device))
    actual, expected = (torch.autograd.functional.hessian(f, point) for f in (moments, closed_form))
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)
