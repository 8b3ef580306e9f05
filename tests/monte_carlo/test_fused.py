"""Payoffs in the kernel, against the same ones on stored paths."""

import math

import pytest
import torch
from support.closed_forms import black_scholes_call, tensors
from support.cuda_graphs import graph_of
from support.models import heston, on_stored_paths
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tensor0 import processes as p

M = 1024 + 64


class Launches(TorchDispatchMode):
    """The text and the largest output of each call of the operator."""

    def __init__(self):
        super().__init__()
        self.texts, self.sizes = [], []

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        result = operator(*args, **keywords or {})
        if operator is torch.ops.tensor0.paths.default:
            self.texts.append(args[0])
            self.sizes.append(max(output.numel() for output in result))
        return result


def leaves(device, *values):
    return tensors(*values, device=device, requires_grad=True)


def variations(device):
    sigma, x0, curve, sigmas = leaves(device, 0.3, 1.1, [0.1, 0.2, 0.3, 0.4], [[0.1], [0.3]])
    noise = torch.randn(M, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    spots = p.PerPath(torch.linspace(0.8, 1.2, M, dtype=torch.float64, device=device))
    return {
        "plain": lambda: (p.Gbm(0.02, sigma, 5, x0), [sigma, x0], {"first_path": 7}),
        "computed": lambda: (p.Gbm(sigma * x0, sigma.exp(), 5, x0), [sigma, x0], {}),
        "antithetic": lambda: (
            p.Gbm(0.02, sigma, 5, x0, sampler="antithetic"),
            [sigma, x0],
            {"first_path": 6},
        ),
        "sobol": lambda: (p.Gbm(0.02, sigma, 5, x0, sampler="sobol", batch_budget=1 << 16), [sigma, x0], {}),
        "noise": lambda: (p.Gbm(0.02, sigma, 5, x0), [sigma], {"noise": noise}),
        "curve": lambda: (p.Gbm(0.02, p.PerStep(curve), 5, x0), [curve, x0], {}),
        "uneven": lambda: (p.Gbm(0.02, sigma, 5, x0, times=[0, 0.1, 0.5, 0.6, 2]), [sigma], {}),
        "per path": lambda: (p.Gbm(0.02, sigma, 5, spots), [sigma], {"at": [1, 3, 4]}),
        "batch": lambda: (p.Gbm([0.0, 0.1, 0.2], sigmas, 5, x0), [sigmas, x0], {}),
        "memory": lambda: (p.Fou(0.3, 1.0, x0, sigma, 5, 1.0, batch_budget=1 << 16), [sigma, x0], {}),
        "hurst": lambda: (p.Fbm(sigma, 5), [sigma], {}),
        "control": lambda: (p.Gbm(0.0, sigma, 5, x0), [sigma], {"control": (lambda x: x[:, -1], 1.1)}),
    }


@pytest.mark.parametrize("jacobian", [False, True])
@pytest.mark.parametrize("case", variations("cpu"))
def test_greeks_are_those_of_stored_paths(device, case, jacobian):
    process, wrt, options = variations(device)[case]()
    (strikes,) = leaves(device, [0.9, 1.0, 1.2])

    def f(x):
        return {"asian": (x.mean(-1, keepdim=True) - strikes).relu(), "lookback": x[..., -1] - x.amin(-1)}

    assert process.device_fallback(f, at=options.get("at")) is None
    wrt = [*wrt, strikes]
    prices, slopes = process.greeks(f, M, wrt, key=2, jacobian=jacobian, **options)
    expected = process.expectation(on_stored_paths(f), M, key=2, **options)
    assert_close(prices, expected)
    assert_close(process.expectation(f, M, key=2, **options), expected)
    _, stored = process.greeks(on_stored_paths(f), M, wrt, key=2, jacobian=jacobian, **options)
    for found, wanted in zip(slopes, stored, strict=True):
        for name in prices:
            # The two deal the paths into replicates in different ways, and controls are fitted to those.
            slack = 2 * wanted[name].stderr if case == "control" else 1e-9
            assert found[name].mean.shape == wanted[name].mean.shape
            assert ((found[name].mean - wanted[name].mean).abs() <= slack + 1e-12).all()
            assert_close(found[name].stderr, wanted[name].stderr, rtol=0.7, atol=1e-9)


@pytest.mark.parametrize("scheme", ["euler", "qe"])
def test_a_price_and_its_greeks_take_one_launch_that_stores_no_path(device, scheme):
    names = ("kappa", "theta", "sigma", "rho", "s0", "v0")
    wrt = leaves(device, 2.0, 0.04, 0.3, -0.7, 1.0, 0.04)
    process = heston(65, scheme=scheme, **dict(zip(names, wrt, strict=True)))
    with Launches() as launches:
        for strike in (1.0, 1.1):
            process.greeks(lambda q, strike=strike: (q.s.mean(1) - strike).relu(), 4096, wrt, key=1)
        process.expectation(lambda q: (q.s.mean(1) - 0.9).relu(), 4096, key=1).mean.backward()
    # A small launch comes first, which watches a few paths for the zero of the variance.
    assert launches.sizes == [4096 // 16, 32 * (2 + len(wrt))] * 3
    assert len(set(launches.texts)) == 2
    assert "step_back" not in launches.texts[1]


def test_the_error_of_a_greek_is_that_of_its_paths(device):
    m, (spot,) = 1 << 16, leaves(device, 1.0)
    process = p.Gbm(0.0, 0.2, 2, spot)
    _, (delta,) = process.greeks(lambda x: (x[:, -1] - 1).relu(), m, [spot], key=1)
    ends = process.sample_par(m, key=1)[:, -1].detach()
    assert delta.stderr.item() == pytest.approx((ends * (ends > 1)).std().item() / math.sqrt(m), rel=0.15)


def test_a_rate_of_jumps_has_its_greeks_from_one_launch(device):
    rate, horizon = leaves(device, 3.0, 0.5)
    process = p.PoissonSubordinator(rate, 6, t=horizon)
    with Launches() as launches:
        _, slopes = process.greeks(lambda x: 50 + x[:, -1] ** 2, 1 << 15, [rate, horizon], key=1)
    assert len(launches.texts) == 1
    for slope, exact in zip(slopes, (2.0, 12.0), strict=True):  # The mean is 50 + u + u^2 at u = 1.5.
        assert abs(slope.mean - exact) < 4 * slope.stderr < 0.1 * exact


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("level", "size"), [(0.0, 1e-25), (0.0, 1e25), (1e3, 0.1), (0.3, 0.0), (1.0, 1e-11)])
def test_errors_survive_any_scale(device, dtype, level, size):
    process = p.Bm(2, device=device, dtype=dtype)
    mean, stderr = process.expectation(lambda x: level + size * x[:, -1], 4096, key=1)
    values = (level + size * process.sample_par(4096, key=1)[:, -1]).double()
    assert mean.item() == pytest.approx(values.mean().item(), rel=1e-5, abs=0)
    # What squares in float64 cannot resolve, the 32 replicates still show.
    tolerance = 0.4 if size == 1e-11 else 1e-3
    assert stderr.item() == pytest.approx((values - values[0]).std().item() / 64, rel=tolerance, abs=0)


def test_every_kind_of_derivative_passes_through(device):
    def estimate(f, point):
        sigma, strike = point
        found = p.Gbm(0.0, sigma, 4, 1.0).expectation(f(lambda x: (x.mean(1) - strike).sin()), 200, key=1)
        return found.mean + 3 * found.stderr

    def derivatives(f):
        def function(point):
            return estimate(f, point)

        (point,) = leaves(device, [0.3, 0.9])
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(point, point.detach()))).tangent
        return [
            torch.func.hessian(function)(point),
            torch.func.vmap(torch.func.grad(function))(torch.stack([point, 2 * point])),
            torch.autograd.functional.hessian(function, point),
            tangent,
        ]

    assert_close(derivatives(lambda f: f), derivatives(on_stored_paths))


def test_a_long_grid_keeps_its_digits(device):
    spot, drift = (torch.tensor(x, device=device, requires_grad=True) for x in (1.0, 0.05))
    _, (delta, rho) = p.Gbm(drift, 0.0, 2**16 + 1, spot).greeks(lambda x: x.mean(1), 32, [spot, drift], key=1)
    growth = (0.05 * torch.linspace(0, 1, 2**16 + 1, dtype=torch.float64)).exp()
    assert delta.mean.item() == pytest.approx(growth.mean().item(), rel=1e-6)
    assert rho.mean.item() == pytest.approx((growth * growth.log() / 0.05).mean().item(), rel=1e-6)


def test_many_launches_make_one_estimate(device):
    m, (sigma,) = (1 << 26) + 5 if device == "cuda" else (1 << 19) + 5, leaves(device, 0.2)
    process = p.Gbm(0.0, sigma, 513, 1.0)
    with Launches() as launches:
        price, (vega,) = process.greeks(lambda x: (x[:, -1] - 1).relu(), m, [sigma], key=1)
    exact = black_scholes_call(1.0, 0.0, sigma.cpu(), torch.tensor(1.0), torch.tensor(1.0))
    assert len(launches.texts) > 1
    assert abs(price.mean.item() - exact.item()) < 4 * price.stderr
    assert abs(vega.mean - torch.autograd.grad(exact, sigma)[0]) < 4 * vega.stderr


def test_a_cuda_graph_replays_greeks_with_new_values(cuda):
    spot, strike = leaves(cuda, 1.0, 1.0)
    process, key = p.Gbm(0.0, 0.2, 9, spot), torch.tensor([1, 0], device=cuda)

    def greeks():
        return process.greeks(lambda x: 2 * (x.mean(1) - strike).relu(), 5000, [spot, strike], key=key)

    graph, captured = graph_of(greeks)
    with torch.no_grad():
        spot += 0.1
        strike -= 0.05
    key += 1
    graph.replay()
    assert_close(captured, greeks())


def test_a_cuda_graph_takes_differences_once_the_feller_condition_breaks(cuda):
    spot, sigma = wrt = leaves(cuda, 1.0, 0.2)
    process, key = p.Heston(1.5, 0.04, sigma, -0.7, 0.0, 9, spot), torch.tensor([1, 0], device=cuda)

    def greeks():
        return process.greeks(lambda q: (q.s[:, -1] - 1).relu(), 5000, wrt, key=key)

    graph, captured = graph_of(greeks)
    for value in (0.25, 1.0):
        with torch.no_grad():
            sigma.fill_(value)
        graph.replay()
        assert_close(captured, greeks())


@pytest.mark.parametrize(
    ("process", "f", "reason"),
    [
        (lambda: p.Gbm(0.0, 0.2, 5), lambda x: x.sinc(), "sinc"),
        (lambda: p.Fgn(0.3, 5), lambda x: x, "no recursion"),
        (lambda: p.Gbm(0.0, 0.2, 5, p.PerPath([1.0])), lambda x: x.sum(1), "point 0"),
    ],
)
def test_a_payoff_that_stays_in_pytorch_says_why(process, f, reason):
    assert reason in process().device_fallback(f)
