"""Derivatives against finite differences and against the derivatives of closed forms."""

import pytest
import torch
from support.checks import assert_mean, parts
from support.closed_forms import black_scholes_call, cir_laplace, cir_moments, heston_call, phi, tensors
from support.models import CORE, core_examples, smooth_core_examples
from support.programs import elementwise
from torch.autograd import gradcheck, gradgradcheck

from catalogue.diffusions import CIR, GBM, OU
from catalogue.markets import HESTON
from torch_tensor0.processes import Cir, Gbm, Heston, Ou

REPLICATES = 32


def as_function(example, m=3, n=6, **sampling):
    def paths(*values):
        process = example.build(n, **dict(zip(example.values, values, strict=True)))
        return parts(process.sample_par(m, key=2, **sampling))

    return paths


@smooth_core_examples
def test_gradgradcheck(device, example):
    # One vector, so that every parameter is differentiated by the same few programs.
    (x,) = tensors(list(example.values.values()), device=device, requires_grad=True)
    paths = as_function(example, m=2, n=4, at=[1, 3])
    assert gradgradcheck(lambda x: torch.cat(paths(*x)), [x], check_fwd_over_rev=True)


def test_gradcheck_on_the_exponential_branch_of_qe(device):
    # One step, since later ones next to 0 have slopes that are right in the mean and not path by path.
    (x,) = tensors([0.5, 0.04, 1.0, -0.9, 0.0, 1.0, 0.04, 2.0], device=device, requires_grad=True)
    assert gradcheck(
        lambda x: torch.cat(Heston(*x[:5], 2, *x[5:]).sample_par(40, key=1)), [x], check_forward_ad=True
    )


def test_gradcheck_of_batched_parameters(device):
    inputs = tensors([[0.5], [1.5]], [0.1, 0.2, 0.3], 0.4, device=device, requires_grad=True)
    assert gradcheck(lambda *values: Ou(*values, 4).sample_par(2, key=1), inputs, check_forward_ad=True)
    assert gradgradcheck(lambda *values: Ou(*values, 4).sample_par(2, key=1), inputs, check_fwd_over_rev=True)


def test_third_derivatives(device):
    (sigma,) = tensors(0.3, device=device)
    z = (Gbm(0.0, sigma, 2).sample(key=1)[-1].log() + sigma**2 / 2) / sigma
    grad = torch.func.grad
    found = grad(grad(grad(lambda s: Gbm(0.0, s, 2).sample(key=1)[-1])))(sigma)
    torch.testing.assert_close(found, grad(grad(grad(lambda s: torch.exp(s * z - s * s / 2))))(sigma))


def assert_gradient(estimate, closed_form, values, device, bias=0.0):
    """`estimate(key, **values)` is random; over several keys its gradients must average to the exact ones."""
    expected = torch.stack(
        torch.func.grad(closed_form, tuple(range(len(values))))(*tensors(*values.values()))
    )
    inputs = tensors(*values.values(), device=device, requires_grad=True)
    losses = (estimate(key, **dict(zip(values, inputs, strict=True))) for key in range(REPLICATES))
    samples = torch.stack([torch.stack(torch.autograd.grad(loss, inputs)) for loss in losses])
    assert_mean(samples, expected, bias * expected.abs())


def test_gbm_greeks_are_black_scholes(device, dtype):
    def price(key, **values):
        x = Gbm(n=5, **values, dtype=dtype).sample_par(2**14, key=key)[:, -1]
        return torch.exp(-values["mu"] * values["t"]) * (x - 2.1).relu().mean()

    assert_gradient(price, lambda *values: black_scholes_call(2.1, *values), GBM, device)


@pytest.mark.parametrize("theta", [1.5, 1e-3])
def test_ou_second_moment_has_the_closed_form_gradient(device, dtype, theta):
    def second_moment(theta, mu, sigma, x0, t):
        return (mu + (x0 - mu) * torch.exp(-theta * t)) ** 2 + sigma**2 * phi(2 * theta, t)

    def estimate(key, **values):
        return Ou(n=5, **values, dtype=dtype).sample_par(2**13, key=key)[:, -1].square().mean()

    assert_gradient(estimate, second_moment, OU | {"theta": theta}, device)


@pytest.mark.parametrize(
    "values", [CIR, CIR | {"sigma": 1.4}, CIR | {"x0": 0.0}, CIR | {"x0": 0.0, "sigma": 1.4}], ids=str
)
def test_exact_cir_gradients_are_unbiased_on_both_sides_of_one_degree_of_freedom(device, dtype, values):
    def estimate(key, **values):
        return torch.exp(-3 * Cir(n=4, **values, dtype=dtype).sample_par(2**13, key=key)[:, -1]).mean()

    assert_gradient(estimate, lambda *values: cir_laplace(3, *values), values, device)


@pytest.mark.parametrize("values", [CIR, CIR | {"sigma": 1.4}], ids=str)
def test_qe_cir_mean_has_the_closed_form_gradient(device, dtype, values):
    def estimate(key, **values):
        return Cir(n=6, **values, scheme="qe", dtype=dtype).sample_par(2**13, key=key)[:, -1].mean()

    assert_gradient(estimate, lambda *values: cir_moments(*values)[0], values, device)


@pytest.mark.parametrize(
    ("scheme", "sigma"), [("euler", 0.2), ("qe", 0.2), ("exact", 0.2), ("qe", 0.6), ("exact", 0.9)]
)
def test_heston_greeks_match_the_closed_form(device, dtype, scheme, sigma):
    def price(key, **values):
        s = Heston(n=65, **values, scheme=scheme, dtype=dtype).sample_par(2**12, at=[-1], key=key).s
        return torch.exp(-values["mu"] * values["t"]) * (s - 1.6).relu().mean()

    # The allowance is for the step: 64 of them, at a speed of 2.
    assert_gradient(
        price, lambda *values: heston_call(1.6, *values), HESTON | {"sigma": sigma}, device, bias=0.02
    )


@pytest.mark.parametrize("scheme", ["euler", "qe", "exact"])
def test_the_gradient_in_sigma_at_zero_is_the_limit_from_above(device, scheme):
    def put(key, sigma):
        s = Heston(n=33, **HESTON | {"sigma": sigma}, scheme=scheme).sample_par(2**13, at=[-1], key=key).s
        return (1.2 - s).relu().mean() * torch.exp(torch.tensor(-0.03 * 1.5))

    def nearly(sigma):
        values = tensors(*HESTON.values())
        return heston_call(1.2, *values[:2], sigma + 1e-3, *values[3:])

    assert_gradient(put, nearly, {"sigma": 0.0}, device, bias=0.05)


EDGES = [
    {"v0": 0.0},
    {"x0": 0.0},
    {"sigma": 0.0},
    {"rho": 1.0},
    {"rho": -1.0},
    {"sigma": 3.0},
    {"v0": 0.0, "sigma": 0.0, "rho": -1.0},
]


@pytest.mark.parametrize("example", [e for e in CORE if e.model in (Cir, Heston)], ids=str)
def test_gradients_at_the_edges_of_the_domain_are_finite_but_for_that_of_rho(device, dtype, example):
    for edge in EDGES:
        if not edge.keys() <= example.values.keys() or ("v0" in edge and "pow" in example.options):
            continue
        inputs = tuple(tensors(*(example.values | edge).values(), device=device, requires_grad=True))

        def total(*values, example=example):
            process = example.build(33, **dict(zip(example.values, values, strict=True)), dtype=dtype)
            return sum(part.mean() for part in parts(process.sample_par(500, key=1)))

        # No path shows how the mean moves as rho leaves an end.
        is_known = torch.tensor(
            [name != "rho" or "rho" not in edge for name in example.values], device=device
        )
        assert torch.equal(torch.stack(torch.autograd.grad(total(*inputs), inputs)).isfinite(), is_known), (
            edge
        )
        assert torch.func.jvp(total, inputs, tuple(is_known.double()))[1].isfinite(), edge


@core_examples
def test_forward_and_reverse_mode_agree(device, example):
    (x,) = tensors(list(example.values.values()), device=device)
    paths = as_function(example)
    torch.testing.assert_close(
        *(jacobian(lambda x: paths(*x))(x) for jacobian in (torch.func.jacfwd, torch.func.jacrev))
    )


def test_a_branch_not_taken_adds_no_nan(device):
    (x,) = tensors([-1.0, 0.0, 4.0], device=device, requires_grad=True)
    elementwise(lambda x: torch.where(x > 0, torch.log(x) * torch.sqrt(x), 3 * x), x).sum().backward()
    torch.testing.assert_close(x.grad, x.new_tensor([3.0, 3.0, 0.5 + torch.log(x[2]).item() / 4]))


def test_second_derivatives_through_a_gamma_draw_are_refused_by_name(device):
    (sigma,) = tensors(0.3, device=device)
    with pytest.raises(NotImplementedError, match=r"respect to sigma: .* scheme='euler'"):
        torch.func.hessian(lambda sigma: Cir(1.0, 0.2, sigma, 4, x0=0.1).sample(key=1).sum())(sigma)
