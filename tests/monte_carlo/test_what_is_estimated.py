"""An estimate is of what was asked for, and its error can be believed."""

import math
import warnings

import pytest
import torch
from scipy import stats

from torch_tensor0 import processes as p


def leaf(value, device):
    return torch.tensor(value, device=device, requires_grad=True)


@pytest.mark.parametrize(("sampler", "m"), [("independent", 4001), ("sobol", 32 * 130)])
@pytest.mark.parametrize("order", ["sorted", "periodic"])
def test_greeks_cover_all_the_values_of_a_parameter(device, sampler, m, order):
    spots = torch.linspace(50, 150, m) if order == "sorted" else 50 + torch.arange(m) % 32 * 3.0
    sigma = leaf(0.2, device)
    gbm = p.Gbm(0.0, sigma, 2, x0=p.PerPath(spots), sampler=sampler)
    call = {"f": lambda x: (x[:, 0] - 100).relu(), "m": m, "at": [-1], "key": 1}
    price, (vega,) = gbm.greeks(wrt=[sigma], **call)
    torch.testing.assert_close(price, gbm.expectation(**call), rtol=0, atol=0)
    d = (spots / 100).log() / 0.2 + 0.1
    assert abs(vega.mean.item() - (spots * stats.norm.pdf(d)).mean()) < 4 * vega.stderr.item()
    ends = gbm.sample_par(m, at=[-1], key=2)[:, 0].detach().cpu()
    by_path = (ends > 100) * ends * ((ends / spots).log() / 0.2 - 0.1)
    assert 0.3 < vega.stderr.item() / (by_path.std().item() / m**0.5) < 1.4


@pytest.mark.parametrize("m", [5, 70])
def test_each_value_has_its_own_share_of_the_gradient(device, m):
    starts = torch.rand(2, 80, 3, dtype=torch.float64, device=device).requires_grad_()
    still = p.Sde(lambda t, x: [0, 0, 0], lambda t, x: [0, 0, 0], p.PerPath(starts), 2)
    _, (slope,) = still.greeks(lambda x: x[..., -1, :].square().sum(-1), m, starts, key=1)
    expected = 2 * starts.detach() / m
    expected[:, m:] = 0
    torch.testing.assert_close(slope.mean, expected)


def test_greeks_name_a_tensor_that_the_mean_does_not_follow():
    sigma, other = leaf(0.2, "cpu"), leaf(1.0, "cpu")
    with pytest.raises(ValueError, match=r"reaches wrt\[1\]"):
        p.Gbm(0.0, sigma, 2).greeks(torch.sin, 64, [sigma, other])
    with pytest.raises(ValueError, match=r"reaches wrt\[0\]"):
        p.Gbm(0.0, sigma, 2).greeks(lambda x: x.detach() > 1, 64, [sigma])


def test_a_target_does_not_stop_among_sorted_values_or_noise(device):
    m = 100_000
    spots = p.Gbm(0.0, 0.2, 2, x0=p.PerPath(torch.linspace(1, 3, m)), device=device)
    assert spots.expectation(lambda x: x[:, 1], m, key=1, target_stderr=0.01).mean.item() == pytest.approx(
        2, abs=0.01
    )
    noise = torch.special.ndtri((torch.arange(m) + 0.5) / m)[:, None]
    mean, _ = p.Bm(2, device=device).expectation(lambda x: x[:, 1], m, noise=noise, target_stderr=0.01)
    assert abs(mean) < 1e-4


@pytest.mark.parametrize("sampler", ["independent", "antithetic", "sobol"])
def test_a_target_waits_for_enough_rare_payouts(device, sampler):
    bm, chance = p.Bm(2, sampler=sampler, device=device), stats.norm.sf(4.0)

    def payoffs(x):
        """A common one, and a rare loss from a value whose mean rounds."""
        return torch.stack([x[:, 0].sin() ** 2, 0.1 - (x[:, 0] > 4.0).double()], -1)

    for key in range(3):
        with warnings.catch_warnings(action="error"):
            mean, stderr = bm.expectation(payoffs, 2**40, at=[-1], key=key, target_stderr=0.01)
        assert 0 < stderr[1] < chance / 2.5
        assert abs(0.1 - mean[1] - chance) < 4 * stderr[1]


def test_a_target_that_too_few_payouts_meet_is_reported(device):
    with pytest.warns(RuntimeWarning, match="a few of the 50000 paths") as caught:
        p.Bm(2, device=device).expectation(lambda x: x[:, 1] > 3.7, 50_000, key=1, target_stderr=0.01)
    assert caught[0].filename == __file__


def test_a_constant_ends_a_run_that_has_no_practical_limit(device):
    with pytest.warns(RuntimeWarning, match="did not vary in 16777216 paths"):
        mean, stderr = p.Gbm(0.0, 0.2, 2, 0.1, device=device).expectation(
            lambda x: x[:, 0], 2**40, at=[0], target_stderr=0.01
        )
    assert mean.item() == pytest.approx(0.1)
    assert stderr < 1e-9


@pytest.mark.parametrize("budget", [1 << 30, 1 << 10])
@pytest.mark.parametrize("sigma", [0.2, [0.2, 0.3]])
def test_paths_that_are_paired_with_paths_are_refused(device, budget, sigma):
    gbm = p.Gbm(0.0, sigma, 3, device=device, batch_budget=budget)
    for f in (lambda x: x * x.mT, lambda x: x.reshape(*x.shape[:-2], -1, 1) - x.mT - 0 * x.max()):
        with pytest.raises(ValueError, match="from that path alone"):
            gbm.expectation(f, 100, at=[-1])
        with pytest.raises(ValueError, match="pairs every path with every other"):
            gbm.sample_map(100, f, at=[-1])


def test_a_mean_over_the_paths_is_refused_though_it_has_their_number():
    with pytest.raises(ValueError, match="from that path alone"):
        p.Bm(50).expectation(lambda x: x.mean(0), 50)
    with pytest.raises(ValueError, match="must keep the paths"):
        p.Bm(50).expectation(lambda x: x.sinc().mean(0), 50)


@pytest.mark.parametrize("m", [1, 2, 7])
def test_an_axis_may_happen_to_have_the_length_of_the_paths(device, m):
    strikes, bm, seen = torch.linspace(0, 1, m, device=device), p.Bm(m, device=device), []

    def ladder(x):
        seen.append(len(x))
        return (x[:, -1:] - strikes).relu()

    paths = bm.sample_par(m, key=1)
    for f in (ladder, lambda x: x.reshape(len(x), -1), lambda x: x * strikes[:, None]):
        assert torch.equal(bm.sample_map(m, f, key=1), f(paths))
    assert sum(seen) == 2 * m


def test_chunks_whose_results_differ_in_form_are_not_forced_together():
    bm = p.Bm(4, batch_budget=64 * 8)
    for f in (lambda x: x[:, : 1 + len(x) // 8], lambda x: x.long() if len(x) == 8 else x):
        with pytest.raises(ValueError, match="same shape and dtype in every chunk"):
            bm.sample_map(11, f)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16, torch.int16])
def test_a_narrow_payoff_has_a_mean_of_full_precision(device, narrow):
    gbm = p.Gbm(0.0, 0.2, 2, 3000.0, device=device)
    values = gbm.sample_par(20_000, key=1)[:, 1].to(narrow).double()
    mean, stderr = gbm.expectation(lambda x: x[:, 1].to(narrow), 20_000, key=1)
    assert (mean.item(), stderr.item()) == pytest.approx(
        (values.mean().item(), values.std().item() / 20_000**0.5), rel=1e-5
    )


@pytest.mark.parametrize("sampler", ["independent", "sobol"])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_an_error_has_the_range_of_its_dtype(device, sampler, scale):
    sigma = leaf(0.2, device)
    gbm = p.Gbm(0.0, sigma, 2, sampler=sampler)

    def errors(factor):
        def f(x):
            return factor * (x[:, 1] - 1).relu()

        (price, (vega,)), whole = gbm.greeks(f, 1024, sigma, key=1), gbm.expectation(f, 1024, key=1)
        return [estimate.stderr.item() / factor for estimate in (price, vega, whole)]

    assert errors(scale) == pytest.approx(errors(1.0), rel=1e-3)


@pytest.mark.parametrize("m", [1, 8])
def test_an_error_of_zero_or_nan_does_not_spoil_the_gradient_of_the_mean(device, m):
    """A compiled backward pass gives the error a gradient of zeros."""
    start = leaf(2.0, device)
    mean, stderr = p.Gbm(0.0, 0.2, 2, start).expectation(lambda x: x[:, 0], m)
    assert math.isnan(stderr.item()) if m == 1 else stderr == 0
    (slope,) = torch.autograd.grad(mean + 0 * stderr, start)
    assert slope == 1


def test_the_gradient_of_an_error_in_a_jump_rate(device):
    rate = leaf(3.0, device)
    counts = p.PoissonSubordinator(rate, 2)
    stderr = counts.expectation(lambda n: n[:, 1], 200_000, key=1).stderr
    # It is proportional to the root of the rate.
    assert torch.autograd.grad(stderr, rate)[0].item() == pytest.approx(stderr.item() / 6, rel=0.06)
