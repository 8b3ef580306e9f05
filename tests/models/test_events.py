"""Point processes in both modes, and the random walk."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from support.checks import assert_mean, assert_same_bits, parts
from support.laws import (
    assert_close,
    assert_cumulants,
    assert_law,
    assert_moments,
    assert_transform,
    final,
    whole,
)
from torch import distributions as d

from catalogue.jumps import MULTIVARIATE
from torch_tensor0 import processes as p


def hawkes_count(mu, alpha, beta, t):
    k = beta - alpha
    return mu * beta * t / k + mu * alpha * math.expm1(-k * t) / k**2


def test_poisson_times_and_counts(device):
    assert_law(final(p.Poisson(2.0, 6, device=device)), stats.gamma(5, scale=0.5))
    assert_cumulants(whole(p.Poisson(2.0, t_max=20, device=device), 2**15).count, 40, 40, 40)


@pytest.mark.parametrize(
    "waits", [d.Exponential(2.0), d.Weibull(0.5, 0.4)], ids=["in the kernel", "by torch"]
)
def test_a_horizon_holds_the_same_events_as_a_count(device, dtype, waits):
    common = {"device": device, "dtype": dtype}
    times, sums, sizes, count = p.CompoundCustom(d.Normal(1.0, 2.0), waits, t_max=30.0, **common).sample_par(
        500, key=1
    )
    assert times.shape == (500, count.max() + 1)
    longer = p.CompoundCustom(d.Normal(1.0, 2.0), waits, times.shape[1] + 1, **common).sample_par(500, key=1)
    inside = longer.times <= 30
    assert torch.equal(count, inside.sum(1) - 1)
    assert torch.equal(times, longer.times.where(inside, math.inf)[:, :-1])
    assert torch.equal(sizes, longer.sizes.where(inside, 0)[:, :-1])
    assert torch.equal(sums[:, -1], longer.sums.gather(1, count[:, None])[:, 0])


def test_a_cap_on_events_is_an_error_and_never_a_silent_cut(device, fresh_compiler):
    roomy, tight = (p.Poisson(5.0, t_max=1.0, max_events=most, device=device) for most in (40, 5))
    times, count = roomy.sample_par(200, key=1)
    assert times.shape == (200, 41)
    with pytest.raises(ValueError, match="more than max_events=5"):
        tight.sample_par(200, key=1)
    unseen = torch.compile(lambda: tight.sample_par(200, key=1), fullgraph=True, backend="eager")()
    assert torch.equal(unseen.count, count.where(count <= 5, -1))
    assert torch.equal(unseen.times.isnan().all(1), count > 5)
    with pytest.raises(ValueError, match="may have at most 16777214"):
        p.Poisson(1e30, t_max=1.0, device=device).sample_par(100)


def test_a_horizon_in_chunks_and_batches(device):
    process = p.Poisson([1.0, 8.0], t_max=[[2.0], [3.0]], device=device, batch_budget=1 << 17)
    count = process.sample_par(2000, key=1).count
    assert_mean(count.flatten(0, 1).T, torch.tensor([2, 16, 3, 24]))
    assert_same_bits(process.sample_map(2000, lambda events: events.count, key=1), count)
    assert_close(
        process.expectation(lambda events: events.count, 2000, key=1).mean, count.float().mean(-1), 1e-5
    )


def test_a_float32_clock_does_not_drift(device):
    single, double = (final(p.Poisson(1.0, 2**17, device=device, dtype=dtype), 4) for dtype in ("f32", "f64"))
    assert (single - double).abs().max() < 2**-5  # Two last places; a plain sum is off by dozens.


@pytest.mark.parametrize(
    "make",
    [
        lambda **extent: p.Poisson(1.0, **extent),
        lambda **extent: p.Hawkes(0.5, 50.0, 100.0, **extent),
        lambda **extent: p.MultivariateHawkes([0.3, 0.3], [[0.1, 0.3]] * 2, [[1.0, 1.0]] * 2, **extent),
        lambda **extent: p.CompoundCustom(0.1, d.Gamma(0.02, 0.02), **extent),
        lambda **extent: p.CustomJt(d.Weibull(0.1, 0.3), **extent),
    ],
    ids=["Poisson", "Hawkes", "MultivariateHawkes", "gamma waits", "waits by torch"],
)
def test_times_rise_strictly_and_a_long_horizon_holds_the_events_of_a_count(device, dtype, make):
    events = make(t_max=6000.0, device=device, dtype=dtype).sample_par(8, key=1)
    longer = parts(make(n=events.times.shape[1] + 1, device=device, dtype=dtype).sample_par(8, key=1))[0]
    assert (longer.diff() > 0).all()
    assert torch.equal(events.count, (longer <= 6000).sum(1) - 1)
    assert torch.equal(events.times, longer.where(longer <= 6000, math.inf)[:, :-1])


def test_the_longest_run_in_float32_keeps_the_law_of_its_waits(device):
    times = p.Poisson(3.0, 2**17 + 1, device=device).sample(key=1).double().cpu()
    assert times.diff().min() > 0
    assert stats.kstest(times.diff(), stats.expon(scale=1 / 3).cdf).statistic < 0.008


@pytest.mark.parametrize(
    "extent", [{"n": 2**17 + 2}, {"t_max": 1.4e5}, {"t_max": 1.0, "max_events": 2**17 + 1}], ids=str
)
def test_more_events_than_float32_can_tell_apart_are_refused(device, extent):
    process = p.Poisson(1.0, **extent, device=device)
    with pytest.raises(ValueError, match=r"more than 131072 events.*dtype=torch.float64"):
        process.sample()
    times = parts(process.double().sample(key=1))[0]
    assert (times[times.isfinite()].diff() > 0).all()


def test_a_compiled_count_may_change(device, fresh_compiler):
    def total(n):
        return p.CompoundPoisson(0.1, 1.0, n, device=device).sample(key=1).sums[-1]

    compiled = torch.compile(total, fullgraph=True, backend="eager")
    for n in (5, 9, 5001):
        assert_same_bits(compiled(n), total(n))


def test_float32_sums_of_many_sizes_do_not_drift(device):
    events = p.CompoundPoisson(0.1, 1.0, t_max=1e5, device=device).sample_par(4, key=1)
    assert events.sums[:, -1].tolist() == pytest.approx((0.1 * events.count.double()).tolist(), rel=1e-6)
    short = p.CompoundPoisson(0.1, 1.0, 2000, device=device).sample_par(4, key=1)
    assert_same_bits(events.sums[:, :2000], short.sums)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_hawkes_has_its_one_sided_derivative_at_no_excitation(device, mode):
    mu, beta, events = 1.5, 2.0, 5

    def last(alpha):
        return p.Hawkes(mu, alpha, beta, events + 1).sample_par(2**16, at=[-1], key=1).mean()

    # To first order a wait is shorter by excess / (mu (mu + beta)), and a wait leaves q of the excess.
    q, zero = mu / (mu + beta), torch.zeros((), device=device)
    expected = -sum((1 - q**k) / (1 - q) for k in range(events)) / (mu * (mu + beta))
    derivative = torch.func.grad if mode == "reverse" else torch.func.jacfwd
    assert derivative(last)(zero).item() == pytest.approx(expected, rel=0.01)
    assert derivative(derivative(last))(zero).isnan()
    assert derivative(derivative(last))(zero + 0.5).isfinite()


def test_compound_poisson(device):
    sizes = d.Gamma(2.0, 4.0)
    times, sums, _ = final(p.CompoundPoisson(sizes, 3.0, 5, device=device))
    assert_moments(sums, 2.0, 0.5)
    assert_mean((times - 4 / 3) * (sums - 2), 0.0)
    assert_cumulants(
        whole(p.CompoundPoisson(sizes, 3.0, t_max=2, device=device)).sums[:, -1], 3.0, 6 * 6 / 16, 6 * 24 / 64
    )


def test_renewal_processes(device):
    waits, mean = d.Gamma(2.0, 3.0), 3 - (1 - math.exp(-12)) / 4
    assert_moments(final(p.CustomJt(waits, 4, device=device)), 2.0, 2 / 3)
    assert_mean(whole(p.CustomJt(waits, t_max=2, device=device)).count, mean)
    events = whole(p.CompoundCustom(d.Normal(0.5, 0.3), waits, t_max=2, device=device))
    assert_moments(events.sums[:, -1], 0.5 * mean, 0.09 * mean + 0.25 * events.count.var().item())
    assert_same_bits(
        p.CustomJt(d.Exponential(2.0), 9, device=device).sample(key=1),
        p.Poisson(2.0, 9, device=device).sample(key=1),
    )


def test_a_renewal_process_stops_at_its_horizon(device):
    times, sums, _, count = p.CompoundCustom(1.0, 0.3, t_max=1.0, device=device).sample()
    assert (times.tolist(), sums.tolist(), count) == (pytest.approx([0, 0.3, 0.6, 0.9]), [0, 1, 2, 3], 3)
    assert p.CustomJt(0.3, t_max=1.0, device=device).sample().times[-1].item() == pytest.approx(0.9)


def test_hawkes(device):
    assert_mean(
        whole(p.Hawkes(1.5, 1.2, 2.0, t_max=3, device=device), 2**15).count, hawkes_count(1.5, 1.2, 2.0, 3)
    )
    waits, excess, rescaled = (
        whole(p.Hawkes(1.5, 1.2, 2.0, 9, device=device, dtype="f64"), 2**13).diff(),
        0,
        [],
    )
    for wait in waits.T:
        rescaled.append(1.5 * wait - excess * torch.expm1(-2 * wait) / 2)
        excess = excess * torch.exp(-2 * wait) + 1.2
    assert_law(torch.cat(rescaled), stats.expon())
    assert_law(final(p.Hawkes(2.0, 0.0, 1.0, 6, device=device)), stats.gamma(5, scale=0.5))


def expected_counts(mu, alpha, beta, t):
    mu, alpha, beta = map(np.array, (mu, alpha, beta))

    def change(_, y):
        excess = y[len(mu) :].reshape(alpha.shape)
        intensity = mu + excess.sum(1)
        return [*intensity, *(alpha * intensity - beta * excess).ravel()]

    return integrate.solve_ivp(change, (0, t), np.zeros(mu.size + alpha.size), rtol=1e-9).y[: len(mu), -1]


THREE = {
    "mu": [1.0, 0.5, 0.2],
    "alpha": [[0.6, 0.0, 0.9], [0.2, 1.0, 0.1], [1.5, 0.3, 0.4]],
    "beta": [[2.0, 3.0, 5.0], [1.0, 4.0, 0.5], [6.0, 2.0, 1.5]],
}


@pytest.mark.parametrize(
    "values",
    [MULTIVARIATE, THREE, {"mu": [1.5], "alpha": [[1.2]], "beta": [[2.0]]}],
    ids=["two", "three", "one"],
)
def test_multivariate_hawkes_with_a_decay_for_each_pair(device, values):
    assert expected_counts(**MULTIVARIATE, t=3) == pytest.approx([4.925, 2.770], abs=1e-3)
    process, size = p.MultivariateHawkes(**values, t_max=3, device=device), len(values["mu"])
    times, labels, count = whole(process, 2**14)
    counts = (labels[..., None] == torch.arange(size)).sum(1)
    assert torch.equal(counts.sum(1), count.long())
    assert_mean(counts, torch.tensor(expected_counts(**values, t=3)))
    assert [own.tolist() for own in process.sample(key=1)] == [
        [0, *times[0][labels[0] == i].tolist()] for i in range(size)
    ]


@pytest.mark.parametrize(
    ("jumps", "transform"),
    [
        (("normal", 0.2, 0.5), np.exp(0.3j - 0.28125)),
        (("symmetric_stable", 1.3, 0.4), np.exp(-(0.6**1.3))),
        (("rademacher", -0.7), np.cos(1.05)),
    ],
    ids=lambda case: case[0] if isinstance(case, tuple) else "",
)
def test_a_walk_with_exponential_waits(device, jumps, transform):
    assert_transform(
        final(p.Ctrw("exp", 2.0, None, *jumps, n=4, x0=1.0, device=device)) - 1,
        1.5,
        np.exp(2 * (transform - 1)),
    )


@pytest.mark.parametrize("n", [2, 30])
@pytest.mark.parametrize(
    ("waits", "count"),
    [
        (("gamma", 2.0, 3.0), 3 - (1 - math.exp(-12)) / 4),
        (
            ("ig", 0.4, 0.3),
            sum(stats.invgauss(0.4 / (0.3 * k), scale=0.3 * k * k).cdf(2) for k in range(1, 99)),
        ),
        (("positive_stable", 0.5, 0.1), sum(special.erfc(k * math.sqrt(0.05) / 2) for k in range(1, 199))),
    ],
    ids=lambda case: case[0] if isinstance(case, tuple) else "",
)
def test_a_walk_counts_its_renewals(device, waits, count, n):
    assert_moments(
        final(p.Ctrw(*waits, "rademacher", 0.5, n=n, t=2, device=device), 2**15), 0.0, 0.25 * count
    )
