"""The derivative of a standard error is right, or refused."""

import math

import pytest
import torch
from scipy import stats
from support.models import on_stored_paths
from torch.func import grad, jacfwd

from torch_tensor0 import processes as p

M = 1 << 16


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def leaf(value, device="cpu"):
    return torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True)


def digital(x):
    return x[:, -1] > 110


def call(x):
    return (x[:, -1] - 110).relu()


def estimate(f, spot, m=4096, sampler="independent", budget=1 << 28, **options):
    gbm = p.Gbm(0.0, 0.2, 3, spot, dtype="f64", sampler=sampler, batch_budget=budget)
    return gbm.expectation(f, m, key=1, **options)


def digital_chance_and_delta():
    d = math.log(100 / 110) / 0.2 - 0.1
    return stats.norm.cdf(d), stats.norm.pdf(d) / 20


@pytest.mark.parametrize("sampler", ["independent", "antithetic"])
def test_sums_in_the_kernel_give_the_slope_of_a_digitals_error(sampler, device):
    chance, delta = digital_chance_and_delta()
    # The two paths of a pair never both pay, so a pair is a half with twice the chance.
    factor = 1 if sampler == "independent" else 2
    stderr = math.sqrt(chance * (1 - factor * chance) / M)
    spot = leaf(100.0, device)
    (slope,) = torch.autograd.grad(estimate(digital, spot, M, sampler).stderr, spot)
    assert slope.item() == pytest.approx((1 - 2 * factor * chance) * delta / (2 * M * stderr), rel=0.05)


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (digital, {"sampler": "sobol"}),
        (digital, {"target_stderr": 0.1}),
        (digital, {"control": (lambda x: x[:, -1], 100.0)}),
        (on_stored_paths(digital), {}),
        (on_stored_paths(digital), {"budget": 1 << 16}),
    ],
    ids=["sobol", "target", "control", "stored", "chunks"],
)
def test_elsewhere_that_slope_is_refused_and_the_mean_keeps_its_own(f, options, device):
    spot, delta = leaf(100.0, device), pytest.approx(digital_chance_and_delta()[1], rel=0.15)
    mean, stderr = estimate(f, spot, **options)
    assert torch.autograd.grad(mean + 0 * stderr, spot, retain_graph=True)[0].item() == delta
    with pytest.raises(NotImplementedError, match=r"stderr across a comparison.*square of the payoff"):
        stderr.backward()
    of_mean, of_stderr = jacfwd(lambda x: tuple(estimate(f, x, **options)))(spot.detach())
    assert of_mean.item() == delta
    assert of_stderr.isnan()


def test_a_cuda_graph_gives_nan_for_a_refused_slope(cuda):
    spot, key = leaf(100.0, cuda), torch.tensor([1, 0], device=cuda)

    def slopes(share):
        gbm = p.Gbm(0.0, 0.2, 3, spot)
        mean, stderr = gbm.expectation(digital, 4096, key=key, control=(lambda x: x[:, -1], 100.0))
        return torch.autograd.grad(mean + share * stderr, spot)[0]

    share, stream, graph = spot.new_zeros(()), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        delta = slopes(share)
    with torch.cuda.graph(graph, stream=stream):
        found = slopes(share)
    graph.replay()
    torch.testing.assert_close(found, delta)
    share.fill_(1.0)
    graph.replay()
    assert found.isnan()
    with pytest.raises(NotImplementedError, match="stderr across a comparison"):
        slopes(share)


def test_a_compiled_error_has_a_slope_unless_the_payoff_jumps(device):
    spot = leaf(100.0, device)
    mean, stderr = compiled(lambda x: tuple(estimate(digital, x)))(spot)
    (delta,) = torch.autograd.grad(mean, spot, retain_graph=True)
    assert delta.item() == pytest.approx(digital_chance_and_delta()[1], rel=0.15)
    with pytest.raises(NotImplementedError, match="stderr across a comparison"):
        stderr.backward()
    stderr = compiled(lambda x: estimate(call, x).stderr)(spot)
    torch.testing.assert_close(*[torch.autograd.grad(x, spot) for x in (stderr, estimate(call, spot).stderr)])


def test_a_kink_leaves_the_first_slope_of_an_error():
    def stderr(spot):
        return estimate(call, spot, sampler="sobol").stderr

    spot = leaf(100.0).detach()
    bumped = (stderr(spot + 1e-6) - stderr(spot - 1e-6)) / 2e-6
    assert grad(stderr)(spot).item() == pytest.approx(bumped.item(), rel=1e-4)
    with pytest.raises(NotImplementedError, match="second derivative of stderr across a kink"):
        grad(grad(stderr))(spot)


def test_a_jump_in_a_statistic_is_refused_too():
    spot = leaf(100.0)
    gbm = p.Gbm(0.0, 0.2, 5, spot, statistics={"hit": p.FirstPassage(level=90.0, direction="down")})
    stderr = gbm.expectation(on_stored_paths(lambda q: q.hit[:, -1].clamp(max=2)), 256, key=1).stderr
    with pytest.raises(NotImplementedError, match="stderr across"):
        stderr.backward()


def test_the_error_of_pairs_has_no_slope_in_a_rate():
    def stderr(sigma, rate):
        model = p.MjdLog(0.0, sigma=sigma, lambda_=rate, nu=-0.1, omega=0.1, n=3, sampler="antithetic")
        return model.expectation(lambda s: s[:, -1], 256, key=1).stderr

    with pytest.raises(NotImplementedError, match="stderr in a rate of events"):
        stderr(0.2, leaf(2.0)).backward()
    sigma = leaf(0.2)
    bumped = [stderr(sigma.detach() + bump, 2.0) for bump in (1e-6, -1e-6)]
    torch.testing.assert_close(
        torch.autograd.grad(stderr(sigma, 2.0), sigma)[0], (bumped[0] - bumped[1]) / 2e-6
    )


def test_an_error_has_a_slope_while_no_jump_moves():
    spot, notional = leaf(100.0), leaf(2.0)
    f = on_stored_paths(lambda x: notional * digital(x))
    stderr = estimate(f, spot.detach()).stderr
    torch.testing.assert_close(torch.autograd.grad(stderr, notional)[0], stderr.detach() / 2)
    with pytest.raises(NotImplementedError, match="stderr across a comparison"):
        torch.autograd.grad(estimate(f, spot).stderr, notional)


def test_a_compiled_payoff_without_jumps_has_no_refusal_to_wait_for():
    mean, _ = compiled(lambda x: tuple(estimate(call, x)))(leaf(100.0))
    with torch.profiler.profile() as profile:
        mean.backward()
    names = {event.name for event in profile.events()}
    assert "tensor0::paths" in names
    assert "tensor0::_refuse" not in names


def test_a_rate_of_zero_under_vmap_leaves_its_own_error_without_a_slope(device):
    def stderr(rate):
        model = p.MjdLog(0.0, sigma=0.2, lambda_=rate, nu=-0.1, omega=0.1, n=3, dtype="f64")
        return model.expectation(lambda s: s[:, -1], 256, key=1).stderr

    rates = torch.tensor([0.0, 2.0], dtype=torch.float64, device=device)
    at_zero, elsewhere = torch.func.vmap(jacfwd(stderr))(rates)
    assert at_zero.isnan()
    torch.testing.assert_close(elsewhere, grad(stderr)(rates[1]))
    with pytest.raises(NotImplementedError, match="a rate of 0"):
        torch.func.vmap(grad(stderr))(rates)
