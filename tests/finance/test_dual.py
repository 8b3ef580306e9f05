"""The dual bound lies above the price for any policy, and close to it for a good one."""

import pytest
import torch

from finance.test_bermudan import assert_near, on_a_grid, put
from torch_tensor0 import finance
from torch_tensor0 import processes as p


def best_of(s):
    return s.amax(1) - 100


def put_bounds(device, m=50_000, **keywords):
    model = {name: keywords.pop(name) for name in ("batch_budget", "sampler") if name in keywords}
    process = p.Gbm(0.06, 0.2, 11, 36.0, device=device, dtype=torch.float64, **model)
    arguments = {"at": range(2, 11, 2), "discount": 0.06, "key": 1, "outer": 128, "inner": 512}
    return finance.bermudan_bounds(process, put, m, **arguments | keywords)


@pytest.mark.parametrize("sampler", ["independent", "antithetic"])
def test_a_good_policy_leaves_a_small_gap(device, sampler):
    lower, upper, gap = put_bounds(device, sampler=sampler)
    assert 0 <= gap.mean < 0.01
    assert upper.mean == lower.mean + gap.mean
    assert upper.stderr >= lower.stderr
    assert_near(upper, on_a_grid(36.0, dates=5))


def test_a_poor_policy_still_brackets_the_price(device):
    process = p.MultiGbm(-0.05, 0.2, torch.eye(2), 10, 100.0, t=3.0, device=device)
    poor = {"basis": lambda s: s[:, 0], "outer": 256, "inner": 128}
    lower, upper, _ = finance.bermudan_bounds(process, best_of, 50_000, discount=0.05, key=1, **poor)
    assert lower.mean + 5 * lower.stderr < 13.902 < upper.mean


def test_the_bounds_on_the_best_of_two_from_today_on(device):
    """Andersen and Broadie (2004) give 13.902."""
    process = p.MultiGbm(-0.05, 0.2, torch.eye(2), 10, 100.0, t=3.0, device=device)
    arguments = process, best_of, 50_000
    bounds = finance.bermudan_bounds(*arguments, discount=0.05, key=1, outer=64, inner=512)
    assert bounds.lower == finance.bermudan(*arguments, discount=0.05, key=1)
    assert 0 <= bounds.gap.mean < 0.15
    assert_near(bounds.upper, 13.902)


def test_branches_keep_the_past_of_their_path(device):
    """The payoff is fixed on the first date and then grows, so the holder waits and the gap is 0."""
    process = p.Heston(2.0, 0.04, 0.3, -0.7, 0.0, 5, device=device, dtype=torch.float64)
    growth = torch.arange(1.0, 5.0, device=device)
    bounds = finance.bermudan_bounds(
        process, lambda paths: paths.s[:, :1] * growth, 2000, at=range(1, 5), key=1, outer=64, inner=4
    )
    assert bounds.gap.mean == 0
    assert_near(bounds.upper, 4.0)


def test_the_budget_changes_no_bound(device):
    sizes = {"m": 2000, "outer": 32, "inner": 50}
    torch.testing.assert_close(put_bounds(device, batch_budget=200_000, **sizes), put_bounds(device, **sizes))


def test_what_cannot_branch_is_refused():
    with pytest.raises(ValueError, match="Fbm cannot resume or branch"):
        finance.bermudan_bounds(p.Fbm(0.3, 9), put, 100)
    with pytest.raises(ValueError, match="inner must be between"):
        put_bounds("cpu", inner=0)
