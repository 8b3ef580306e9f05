"""The mean of a count or a label moves with parameters that autograd cannot follow into an integer."""

import pytest
import torch
from torch import distributions as d

from torch_tensor0 import processes as p


def count(events):
    return events.count


def labelled(k):
    return p.MultivariateHawkes(
        k * k.new_ones(2).cumsum(0), [[0.2, 0.0], [0.0, 0.2]], [[1.0] * 2] * 2, 3, device=k.device
    )


CASES = {
    "rate": (lambda k: p.Poisson(k, t_max=1.0), count),
    "finite times": (lambda k: p.Poisson(2.0, t_max=k), lambda events: events.times.isfinite().sum(1)),
    "width": (lambda k: p.Poisson(k, t_max=1.0), lambda e: torch.full_like(e.count, e.times.shape[1])),
    "function of time": (lambda k: p.Poisson(lambda t: k * t, t_max=1.0, device=k.device), count),
    "excitation": (lambda k: p.Hawkes(1.0, k, 3.0, t_max=1.0), count),
    "law of waits": (lambda k: p.CustomJt(d.Gamma(k, 3.0), t_max=1.0), count),
    "sampler of waits": (
        lambda k: p.CustomJt(
            lambda s: k * (0.1 + torch.rand(s, device=k.device)), t_max=1.0, device=k.device
        ),
        count,
    ),
    "labels": (labelled, lambda events: events.labels[:, 1]),
    "stored labels": (labelled, lambda e: e.labels.new_tensor(e.labels[:, 1].tolist())),
}


@pytest.mark.parametrize("name", CASES)
def test_a_parameter_that_moves_a_count_is_refused(device, name):
    make, read = CASES[name]
    k = torch.tensor(2.0, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="decides a count"):
        make(k).greeks(lambda events: read(events) * k, 64, [k], key=1)


@pytest.mark.parametrize("mode", ["backward", "grad", "jvp", "compile"])
def test_the_price_is_given_and_each_mode_refuses(device, mode, fresh_compiler):
    def mean(k):
        events = p.Poisson(k, t_max=1.0, max_events=30)
        return events.expectation(lambda events: events.count * k, 64, key=1).mean

    k = torch.tensor(2.0, device=device, requires_grad=True)
    assert torch.equal(mean(k), mean(k.detach()))
    derivative = {
        "backward": lambda: mean(k).backward(),
        "grad": lambda: torch.func.grad(mean)(k.detach()),
        "jvp": lambda: torch.func.jvp(mean, (k.detach(),), (torch.ones_like(k),)),
        "compile": lambda: torch.compile(mean, backend="aot_eager")(k).backward(),
    }[mode]
    with pytest.raises(NotImplementedError, match="lambda_: it decides a count"):
        derivative()


def test_a_parameter_of_the_sizes_keeps_its_derivative(device):
    k = torch.tensor(2.0, device=device, requires_grad=True)
    process = p.CompoundPoisson(d.Normal(k, 1.0), 3.0, t_max=1.0)
    _, (slope,) = process.greeks(lambda events: events.sums[:, -1] + events.count * k, 4000, [k], key=1)
    assert abs(slope.mean - 6) < 4 * slope.stderr < 0.4


@pytest.mark.parametrize("mode", ["backward", "compile"])
def test_events_that_never_come_are_refused_whatever_the_payoff_reads(device, mode, fresh_compiler):
    def mean(mu):
        def payoff(times):
            is_finite = times.isfinite()
            if mode == "backward":  # Reading the values keeps the payoff in PyTorch.
                is_finite = is_finite.new_tensor(is_finite.tolist())
            return is_finite.sum(1) * (1 + mu)

        return p.Hawkes(mu, 1.0, 2.0, 4, lambda0=3.0).expectation(payoff, 64, key=1).mean

    run = torch.compile(mean, backend="aot_eager") if mode == "compile" else mean
    positive, zero = (torch.tensor(mu, device=device, requires_grad=True) for mu in (0.5, 0.0))
    assert torch.autograd.grad(run(positive), positive)[0] == 4
    price = run(zero)
    assert 1 < price < 4
    with pytest.raises(NotImplementedError, match="`times` of Hawkes, since some events never come"):
        price.backward()


def test_a_test_for_infinity_in_the_kernel_has_no_slope_if_events_may_never_come(device):
    def slope(mu):
        alpha = torch.tensor(1.0, device=device, requires_grad=True)
        hawkes = p.Hawkes(mu, alpha, 2.0, 4, lambda0=3.0)
        return hawkes.greeks(lambda times: times[:, -1].isinf() + alpha, 64, [alpha], key=1)[1][0].mean

    assert slope(0.5) == 1
    assert slope(0.0).isnan()
