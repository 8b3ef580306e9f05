"""Rates of events that change with time, and Hawkes processes with a start, no baseline or inhibition."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from support.checks import assert_mean, assert_same_bits

from torch_tensor0 import processes as p

STEPS = [3.0, 0.0, 8.0, 1.0]
# Each rate up to time 2, and its integral.
RATES = {
    "cycle": (lambda t: 3 + 3 * torch.sin(9 * t), lambda t: 3 * t + (1 - np.cos(9 * t)) / 3),
    "spike": (lambda t: 1 + 5000 * ((t > 0.3) & (t < 0.301)), lambda t: t + 5000 * (t - 0.3).clip(0, 0.001)),
    "root": (lambda t: 3 * math.sqrt(t), lambda t: 2 * t**1.5),
    "steps": (p.PerStep(STEPS), lambda t: np.interp(t, np.linspace(0, 2, 5), [0, 1.5, 1.5, 5.5, 6])),
}


@pytest.mark.parametrize("name", RATES)
def test_poisson_events_are_uniform_in_rescaled_time(device, dtype, name):
    rate, integral = RATES[name]
    times, count = p.Poisson(rate, t_max=2.0, device=device, dtype=dtype).sample_par(5000, key=1)
    mean = integral(np.array(2.0)).item()
    assert_mean(torch.stack([count, (count - mean) ** 2], 1), mean)
    events = times[:, 1:][times[:, 1:].isfinite()].double().cpu().numpy()
    assert stats.kstest(integral(events) / mean, "uniform").pvalue > 1e-4


def rescaled_waits(times, mu, alpha, beta, start):
    """The integrals of the intensity between events, by quadrature."""
    times, found = times.double().cpu(), []
    shares = (torch.arange(400, dtype=torch.float64) + 0.5) / 400
    excess = torch.full_like(times[:, :1], start - mu(times[:1, :1]).item())
    for last, wait in zip(times.T[:-1, :, None], times.diff().T[:, :, None], strict=True):
        intensity = (mu(last + wait * shares) + excess * (-beta * wait * shares).exp()).relu()
        found.append((wait * intensity).mean(1))
        excess = excess * (-beta * wait).exp() + alpha
    return torch.cat(found)


@pytest.mark.parametrize(
    ("alpha", "beta", "start"),
    [(1.2, 2.0, 9.0), (1.2, 2.0, 0.0), (-1.0, 0.3, None), (-40.0, 5.0, None), (-2, 1, 6)],
)
@pytest.mark.parametrize("is_constant", [True, False])
def test_hawkes_waits_are_exponential_in_rescaled_time(device, dtype, alpha, beta, start, is_constant):
    def mu(t):
        return 2 + (0 if is_constant else 1.5) * torch.sin(3 * t)

    extent = {"mu": 2.0, "n": 5} if is_constant else {"mu": mu, "t_max": 20.0}
    hawkes = p.Hawkes(alpha=alpha, beta=beta, lambda0=start, device=device, dtype=dtype, **extent)
    paths = hawkes.sample_par(2000, key=2)
    times = paths if is_constant else paths.times[:, :5]
    waits = rescaled_waits(times, mu, alpha, beta, 2.0 if start is None else start)
    assert stats.kstest(waits, "expon").pvalue > 1e-4


def test_an_inhibited_wait_inverts_the_integral_to_rounding(device):
    plain, inhibited = (
        p.Hawkes(2.0, alpha, 0.7, 3, device=device, dtype="f64").sample_par(2000, key=1).diff()[:, 1]
        for alpha in (0.0, -2.0)
    )
    integral = 2 * inhibited + 2 * (-0.7 * inhibited).expm1() / 0.7
    torch.testing.assert_close(integral, 2 * plain, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize(("mu", "start"), [(0.0, 5.0), (1.0, 0.0), (lambda t: 2 * t, 3.0)])
def test_mean_counts_solve_their_equation(device, mu, start):
    baseline = mu if callable(mu) else lambda t: mu

    def slopes(t, y):
        intensity = baseline(t) + y[0]
        return [1.2 * intensity - 2 * y[0], intensity]

    expected = integrate.solve_ivp(slopes, (0, 3), [start - baseline(0), 0], rtol=1e-8).y[1, -1]
    assert_mean(
        p.Hawkes(mu, 1.2, 2.0, t_max=3.0, lambda0=start, device=device).sample_par(20_000, key=1).count,
        expected,
    )


def test_without_a_baseline_events_die_out_and_derivatives_are_nan(device):
    start = torch.tensor(1.0, device=device, requires_grad=True)
    times = p.Hawkes(0.0, -0.5, 2.0, 4, lambda0=start).sample_par(20_000, key=1)
    assert not times.isnan().any()
    assert_mean(times[:, 1].isinf(), math.exp(-0.5))
    assert torch.autograd.grad((-times).exp().mean(), start)[0].isnan()


@pytest.mark.parametrize(
    ("alpha", "start"), [(-3.0, None), (-1.5, None), (-0.5, 4.0), (0.0, 1.5), (0.8, 0.2)]
)
def test_derivatives_of_a_mean_time(device, alpha, start):
    def by_quadrature(x):
        """The mean time of the second event. Its first wait has the density that the survival gives."""
        mu, alpha, beta, *start = x
        s = (torch.arange(700, dtype=torch.float64) + 0.5) * 0.02

        def survival(excess):
            is_silent = excess < -mu
            silence, left = (-excess / mu).where(is_silent, 1.0).log() / beta, (-mu).where(is_silent, excess)
            return silence, (-mu * s + left * (-beta * s).expm1() / beta).exp()

        excess = (start[0] - mu if start else 0 * mu) * (-beta * s).exp()
        first = survival(start[0] - mu if start else 0 * mu)[1]
        silence, second = survival((excess + alpha)[:, None])
        waits = silence[:, 0] + second.sum(1) * 0.02
        return 0.02 * (first + first * (mu + excess) * waits).sum()

    x = torch.tensor([1.5, alpha, 2.0, *([] if start is None else [start])], dtype=torch.float64)
    given = [each.to(device).requires_grad_() for each in x.clone().unbind()]
    hawkes = p.Hawkes(*given[:3], 3, lambda0=given[3] if start else None)
    _, first, second = hawkes.greeks(lambda times: times[:, 0], 30_000, given, at=[-1], key=1, order=2)
    for found, expected in zip(first, torch.func.grad(by_quadrature)(x), strict=True):
        assert abs(found.mean - expected) < 5 * found.stderr + 1e-3
    if alpha != -1.5:  # There the intensity just touches 0, and the two sides have different curvatures.
        expected = torch.autograd.functional.hessian(by_quadrature, x)[1, 1]
        assert abs(second[1][1].mean - expected) < 5 * second[1][1].stderr + 1e-3


@pytest.mark.parametrize("alpha", [-1e-9, 0.0])
def test_the_derivative_in_alpha_is_continuous_at_zero(device, alpha):
    jump = torch.tensor(alpha, dtype=torch.float64, device=device, requires_grad=True)
    second_time = p.Hawkes(1.5, jump, 2.0, 3).sample_par(50_000, at=[-1], key=1).mean()
    assert torch.autograd.grad(second_time, jump)[0].item() == pytest.approx(-1 / (1.5 * 3.5), rel=0.02)


def test_rounding_in_a_rate_moves_events_by_no_more_than_rounding(device):
    first, second = (
        p.Poisson(rate, t_max=2.0, max_events=30, dtype=torch.float64, device=device).sample_par(200, key=1)
        for rate in (lambda t: 3 + 2 * torch.sin(2 * t), lambda t: 3 + 4 * torch.sin(t) * torch.cos(t))
    )
    torch.testing.assert_close(first, second, rtol=0, atol=1e-11)


def test_derivatives_in_a_changing_rate_are_refused(device):
    level = torch.tensor([2.0, 1.0], device=device, requires_grad=True)
    for rate in (p.PerStep(level), lambda t: level[0] * t):
        for model in (
            p.Poisson(rate, t_max=1.0, device=device),
            p.Hawkes(rate, 0.5, 1.0, t_max=1.0, device=device),
        ):
            with pytest.raises(NotImplementedError, match=r"respect to (mu|lambda_)"):
                model.expectation(lambda x: (-x.times).exp().sum(1), 100, key=1).mean.backward()


def test_batches_and_copies(device):
    poisson = p.Poisson(p.PerStep([STEPS, [1.0] * 4]), t_max=[[2.0], [1.0]], device=device)
    count = poisson.sample_par(5000, key=1).count
    assert_mean(count.movedim(-1, 0), torch.tensor([[6.0, 2.0], [3.0, 1.0]]))
    assert_same_bits(pickle.loads(pickle.dumps(poisson)).sample_par(5000, key=1).count, count)
    rising = p.Poisson(lambda t: 4 * t, t_max=[2.0, 1.0], device=device)
    assert_mean(rising.sample_par(5000, key=1).count.T, torch.tensor([8.0, 2.0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: p.Poisson(lambda t: t, 5), "Give t_max in place of n=5"),
        (lambda: p.Poisson(lambda t: 1 - t, t_max=2.0), "lambda_ must be finite and at least 0.* at time 1"),
        (lambda: p.Poisson(p.PerStep([1.0, -1.0]), t_max=2.0), "lambda_values must be finite and at least 0"),
        (lambda: p.Poisson(lambda t: (100 * t).floor(), t_max=2.0), "too rough.*PerStep"),
        (lambda: p.Hawkes(1.0, 0.5, 1.0, 5, lambda0=-1), "lambda0 must"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call().sample()
