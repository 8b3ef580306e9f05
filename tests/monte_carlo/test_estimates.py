"""Samplers, Greeks and long runs, against closed forms."""

import math
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import linalg, stats
from support.checks import assert_mean, parts

from catalogue.table import DEFAULTS, example_of
from torch_tensor0 import plot
from torch_tensor0 import processes as p
from torch_tensor0.processes._process import definition_of

SAMPLERS = ["independent", "antithetic", "sobol"]


def geometric_asian(sampler, device):
    """A call on the geometric mean of 9 points, with its exact price."""
    gbm = p.Gbm(
        0.0,
        0.3,
        9,
        sampler=sampler,
        statistics={"log_mean": p.RunningMean(lambda q: q.x.ln())},
        device=device,
    )
    times = np.linspace(0, 1, 9)
    mean, spread = -0.045 * times.mean(), 0.3 * np.minimum.outer(times, times).mean() ** 0.5
    exact = math.exp(mean + spread**2 / 2) * stats.norm.cdf(mean / spread + spread) - stats.norm.cdf(
        mean / spread
    )
    return lambda m, **options: gbm.expectation(
        lambda q: (q.log_mean[:, 0].exp() - 1).relu(), m, at=[-1], **options
    ), exact


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_two_standard_errors_cover_the_truth_as_often_as_they_should(device, sampler):
    price, exact = geometric_asian(sampler, device)
    means, errors = torch.stack([torch.stack(price(2048, key=key)) for key in range(400)]).cpu().T
    # The share is 0.954, or 0.946 for the 32 Sobol replicates, and its own error is 0.011.
    assert 0.91 < ((means - exact).abs() < 2 * errors).float().mean() < 0.985
    assert errors.square().mean().sqrt().item() == pytest.approx(means.std().item(), rel=0.12)
    plain = geometric_asian("independent", device)[0](2048, key=0).stderr.item()
    assert errors.mean() < plain * {"independent": 1.1, "antithetic": 0.85, "sobol": 0.25}[sampler]


def test_sobol_normals_are_independent_and_stratify_the_end_of_a_path(device):
    x = p.Bm(12, sampler="sobol", device=device, dtype="f64").sample_par(32 * 256, key=1)
    steps = x.diff() * 11**0.5
    assert_mean((steps[:, :, None] * steps[:, None]).flatten(1), torch.eye(11).flatten())
    cells = (torch.special.ndtr(x[5::32, -1]) * 256).long()
    assert cells.sort().values.tolist() == list(range(256))


@pytest.mark.parametrize("sampler", SAMPLERS[1:])
@pytest.mark.parametrize(
    "model",
    [p.Heston, p.Merton, p.Cir, p.MultiGbm, p.Lmm, p.RegimeSwitchingDiffusion],
    ids=lambda m: m.__name__,
)
def test_a_sampler_keeps_the_law_and_each_path_its_place(device, sampler, model):
    example = example_of(model)
    process = example.build(6, sampler=sampler, device=device)
    whole, plain = (
        parts(each.sample_par(2**14, key=key))
        for key, each in enumerate((process, example.build(6, device=device)))
    )
    for found, expected in zip(whole, plain, strict=True):
        for half in (0, 1):
            assert (
                stats.ks_2samp(
                    *(
                        x[half::2, ..., -1].flatten(0, -1).cpu()[:: x[0, ..., 0].numel()]
                        for x in (found, expected)
                    )
                ).pvalue
                > 1e-5
            )
    small = example.build(6, sampler=sampler, device=device, batch_budget=1 << 14)
    for part, expected in zip(parts(small.sample_par(77, key=0, first_path=33, at=[4])), whole, strict=True):
        assert torch.equal(part, expected[33:110, ..., 4:5])


@pytest.mark.parametrize("example", DEFAULTS, ids=str)
def test_even_antithetic_paths_are_the_plain_ones(example):
    if not definition_of(example.build()).grid.variations:
        with pytest.raises(ValueError, match="cannot take sampler"):
            example.build(5, sampler="antithetic")
        return
    twins, plain = (
        parts(example.build(5, sampler=name, dtype="f64").sample_par(m, key=1))
        for name, m in (("antithetic", 8), (None, 4))
    )
    torch.testing.assert_close([part[::2] for part in twins], list(plain))
    assert all(part.isfinite().all() for part in twins)


def test_twins_mirror_noise_with_memory_too(device):
    x = p.Fbm(0.3, 9, sampler="antithetic", device=device).sample_par(6, key=1)
    assert torch.equal(x[::2], -x[1::2])
    _, v = p.RoughBergomi(
        0.1, 1.0, v0=0.04, r=0.0, rho=-0.9, n=9, sampler="antithetic", device=device, dtype="f64"
    ).sample_par(6, key=1)
    torch.testing.assert_close((v[::2] * v[1::2]).std(0), v.new_zeros(9))


def test_supplied_noise_drives_the_paths_and_gets_a_gradient(device):
    noise = torch.randn(300, 1, 4, dtype=torch.float64, device=device, requires_grad=True)
    gbm = p.Gbm(0.1, 0.4, 5, device=device, dtype="f64", batch_budget=4000)
    expected = (0.02 + 0.2 * noise.sum((1, 2))).exp()
    mean, stderr = gbm.expectation(lambda x: x[:, -1], 300, noise=noise, first_path=7)
    torch.testing.assert_close((mean, stderr), (expected.mean(), expected.std() / 300**0.5))
    torch.testing.assert_close(*(torch.autograd.grad(value, noise) for value in (mean, expected.mean())))
    torch.testing.assert_close(gbm.sample_par(300, noise=noise[:, 0].detach().cpu().numpy())[:, -1], expected)
    assert p.Heston(2.0, 0.04, 0.3, -0.7, 0.0, 5, scheme="euler").noise_shape == (2, 4)


def merton_call(rate, horizon):
    """By the series over the number of jumps, for the model of the test below."""
    counts = torch.arange(60.0, dtype=torch.float64)
    variance = 0.04 * horizon + 0.09 * counts
    mean = -(0.02 + rate * math.expm1(-0.2 + 0.045)) * horizon - 0.2 * counts
    calls = (mean + variance / 2).exp() * torch.special.ndtr(
        mean / variance.sqrt() + variance.sqrt()
    ) - torch.special.ndtr(mean / variance.sqrt())
    return torch.distributions.Poisson(rate * horizon).log_prob(counts).exp() @ calls


def leaves(device, *values):
    return [torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True) for value in values]


def assert_within_errors(estimates, exact, largest):
    for (found, stderr), value in zip(estimates, exact, strict=True):
        assert ((found.cpu() - value).abs() <= 5 * stderr.cpu() + 1e-12).all()
        assert (stderr < largest).all()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_gradient_in_a_jump_rate_is_that_of_mertons_series(device, sampler):
    rate, horizon = leaves(device, 1.5, 0.8)
    model = p.MjdLog(0.0, sigma=0.2, lambda_=rate, nu=-0.2, omega=0.3, n=4, t=horizon, sampler=sampler)
    price, slopes = model.greeks(
        lambda s: (s[:, 1] - 1).relu(), 200_000, [rate, horizon], at=[1, -1, 0], key=1
    )
    exact = leaves("cpu", 1.5, 0.8)
    assert_within_errors(
        (price, *slopes),
        (merton_call(*exact).detach(), *torch.autograd.grad(merton_call(*exact), exact)),
        0.002,
    )


def test_likelihood_ratios_give_second_derivatives_work_forwards_and_reach_torchs_laws(device):
    def second_moment(rate):
        return p.PoissonSubordinator(rate, 3).expectation(lambda x: x[:, -1] ** 2, 400_000, key=1).mean

    (rate,) = leaves(device, 2.0)
    found = torch.func.jvp(
        torch.func.grad_and_value(second_moment), (rate.detach(),), (torch.ones_like(rate),)
    )[1]
    assert [value.item() for value in found] == pytest.approx([2, 5], abs=0.15)
    levy = p.LevyDiffusion(0.0, 0.0, torch.distributions.Uniform(0.0, 1.0), rate, 3)
    assert_within_errors(levy.greeks(lambda x: x[:, -1], 40_000, rate, key=1)[1], [0.5], 0.01)


def test_a_jump_rate_that_changes_with_time_has_a_gradient_at_each_step(device):
    (rates,) = leaves(device, [1.0, 3.0])
    counts = p.PoissonSubordinator(p.PerStep(rates), 3, times=[0, 0.25, 1])
    assert_within_errors(
        counts.greeks(lambda x: x[:, -1], 50_000, rates, key=1)[1], [torch.tensor([0.25, 0.75])], 0.02
    )


@pytest.mark.parametrize("scheme", ["grid", "exact"])
def test_the_gradient_in_regime_rates_is_that_of_the_matrix_exponential(device, scheme):
    def exact(rates, horizon):
        """E ln S: the variance spent in each regime, by a sum on the grid or by an integral."""
        generator = np.array([[-rates[0], rates[0]], [rates[1], -rates[1]]])
        times = np.arange(4) / 4 if scheme == "grid" else (np.arange(400) + 0.5) / 400
        return (
            -horizon
            / 2
            * np.mean([linalg.expm(generator * horizon * time)[0] @ [0.01, 1.0] for time in times])
        )

    rates, horizon = leaves(device, [2.0, 1.0], 1.5)
    generator = torch.stack([rates[0] * rates.new_tensor([-1, 1]), rates[1] * rates.new_tensor([1, -1])])
    model = p.RegimeSwitchingDiffusion(0.0, generator, [0.1, 1.0], 0, 5, t=horizon, scheme=scheme)
    _, slopes = model.greeks(lambda q: q.s[:, 0].log(), 300_000, [rates, horizon], at=[-1], key=1)
    point = np.array([2.0, 1.0, 1.5])
    differences = [
        (exact((point + step)[:2], (point + step)[2]) - exact(point[:2], point[2])) / 1e-6
        for step in 1e-6 * np.eye(3)
    ]
    assert_within_errors(slopes, (torch.tensor(differences[:2]), differences[2]), 0.004)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_run_stops_at_its_target_error_or_says_that_it_did_not(device, sampler, capsys):
    (price, exact), target = geometric_asian(sampler, device), 3e-5 if sampler == "sobol" else 2e-4
    mean, stderr = price(2**30, key=1, target_stderr=target, progress=True)
    assert target / 3 < stderr <= target
    assert abs(mean - exact) < 5 * stderr
    assert "path/s" in capsys.readouterr().err
    with pytest.warns(RuntimeWarning, match="Raise m"):
        assert price(2**15, key=1, target_stderr=1e-9).mean.item() == pytest.approx(
            price(2**15, key=1).mean.item(), rel=1e-5
        )


def test_ctrl_c_stops_a_run_that_would_take_hours(device):
    heston = p.Heston(2.0, 0.04, 0.3, -0.7, 0.0, 20_000, scheme="euler", device=device)
    heston.sample(at=[-1])
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        start = time.perf_counter()
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            heston.expectation(lambda paths: paths.s, 2**40, at=[-1])
        heston.sample(at=[-1]).s.item()
        assert time.perf_counter() - start < 30  # A single run of 2^22 paths would take minutes on a CPU.
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_paths_go_to_the_host_a_chunk_at_a_time(device, is_pinned):
    for sigma, batch in ((0.3, ()), ([0.3, 0.5], (2,))):
        heston = p.Heston(2.0, 0.04, sigma, -0.7, 0.0, 64, device=device, batch_budget=1 << 22)
        out = [torch.empty(*batch, 20_001, 64, pin_memory=is_pinned and device == "cuda") for _ in range(2)]
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        found = heston.sample_par(20_001, key=1, first_path=3, out=out)
        assert device == "cpu" or torch.cuda.max_memory_allocated() - held <= 1 << 22
        assert found.v is out[1]
        assert all(
            map(torch.equal, found, (part.cpu() for part in heston.sample_par(20_001, key=1, first_path=3)))
        )


def test_plot_draws_lines_over_the_quantiles(device):
    paths = p.Bm(5, device=device).sample_par(1000, key=1)
    axes = plot(paths, torch.arange(5) / 4, lines=3, bands=[0.8], ax=Figure().subplots())
    assert [len(axes.lines), len(axes.collections)] == [4, 1]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        paths[:, -1].quantile(0.9).item(), rel=1e-5
    )
    assert len(plot(paths[0], ax=Figure().subplots()).lines) == 1


GBM = p.Gbm(0.0, 0.2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GBM.sample_par(2, noise=torch.zeros(2, 3)), r"\(2, 1, 2\)"),
        (lambda: p.Fbm(0.3, 3).sample_par(2, noise=torch.zeros(2, 2)), "none can stand in"),
        (lambda: p.Bm(3, sampler="sobol").sample_par(2, noise=torch.zeros(2, 2)), "Drop one"),
        (lambda: p.Bm(30_000, sampler="sobol"), "21201 dimensions"),
        (lambda: p.Bm(3, sampler="antithetic").expectation(torch.sin, 5), "multiples of 2"),
        (lambda: GBM.expectation(torch.sin, 5, target_stderr=0), "above 0"),
        (lambda: GBM.greeks(torch.sin, 5, [1.0]), "require a gradient"),
        (lambda: GBM.sample_par(2, out=torch.empty(2, 4)), r"\(2, 3\)"),
        (
            lambda: p.Gbm(torch.zeros((), requires_grad=True), 0.2, 3).sample_par(2, out=torch.empty(2, 3)),
            "no_grad",
        ),
        (lambda: GBM.sample_par(2, mesh=2), "DeviceMesh"),
        (lambda: plot(p.Heston(2.0, 0.04, 0.3, -0.7, 0.0, 3).sample()), "Choose one"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
