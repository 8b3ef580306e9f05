"""Choosing grid points by number and by time."""

import numpy as np
import pytest
import torch
from support.checks import assert_same_bits

from catalogue.table import DEFAULTS
from torch_tensor0 import processes as p


@pytest.mark.parametrize(
    "at",
    [[1.0], 1.0, np.array([0.0, 2.0]), [np.float32(1)], torch.ones(1), [torch.tensor(1.0)], [0, 0.5]],
    ids=repr,
)
def test_a_time_is_not_taken_for_a_number(at):
    with pytest.raises(TypeError, match="use at_times"):
        p.Gbm(0.0, 0.2, 3).sample(at=at)


@pytest.mark.parametrize(
    "at",
    [True, [True, False, True], np.ones(3, bool), list(torch.ones(3) > 0), torch.ones(3, dtype=torch.uint8)],
    ids=repr,
)
def test_a_mask_is_not_taken_for_numbers(at):
    with pytest.raises(TypeError, match="mask"):
        p.Gbm(0.0, 0.2, 3).sample_par(2, at=at)


def test_times_give_the_values_at_those_times(device, dtype):
    growth = p.Gbm(1.0, 0.0, 253, t=3.0, device=device, dtype=dtype)
    times = [1.0, 3, 0.1 * 3 - 0.3, np.float32(1 / 12), 1.0]
    for given in (times, np.array(times), torch.tensor(times), tuple(times)):
        found = growth.sample(at_times=given).cpu().double()
        torch.testing.assert_close(found, torch.tensor(times).double().exp(), rtol=1e-5, atol=0)
    assert growth.sample(at_times=1.0).shape == (1,)
    assert growth.sample_par(2, at_times=[]).shape == (2, 0)


def test_every_call_takes_times(device):
    sigma = torch.tensor([0.2, 0.3], device=device, requires_grad=True)
    gbm = p.Gbm(0.0, sigma, 4, times=[0, 1e-3, 0.25, 2], batch_budget=1024)
    calls = [
        gbm.sample,
        lambda **options: gbm(5, **options),
        lambda **options: gbm.sample_map(50, torch.sin, **options),
        lambda **options: gbm.expectation(torch.sin, 50, **options),
        lambda **options: gbm.greeks(torch.sin, 64, sigma, **options),
        torch.no_grad()(lambda **options: gbm.sample_par(5, out=torch.empty(2, 5, 2), **options)),
    ]
    for call in calls:
        torch.testing.assert_close(call(at_times=[2, 1e-3], key=1), call(at=[3, 1], key=1), rtol=0, atol=0)


@pytest.mark.parametrize("example", DEFAULTS, ids=str)
def test_every_model_finds_its_own_times_or_has_no_grid(example):
    process = example.build(6)
    if hasattr(process, "max_events"):
        with pytest.raises(ValueError, match="events at random times"):
            process.sample_par(2, at_times=[1.0])
    else:
        found = process.sample_par(2, at_times=process.times[[4, 0]], key=1)
        assert_same_bits(found, process.sample_par(2, at=[4, 0], key=1))


def test_noise_is_found_by_the_ends_of_its_steps_and_a_batch_by_the_times_that_it_shares():
    fgn = p.Fgn(0.3, 4, t=2.0)
    assert_same_bits(fgn.sample(at_times=[0.5, 2], key=1), fgn.sample(key=1)[[0, 3]])
    batch = p.Bm(3, times=[[0, 0.5, 1], [0, 0.5, 2]])
    assert_same_bits(batch.sample(at_times=[0.5], key=1), batch.sample(key=1)[:, [1]])


@pytest.mark.parametrize(
    ("process", "options", "message"),
    [
        (p.Bm(5, seed=1), {"at_times": [0.25, 0.6]}, r"0\.6, which is not on the grid.* 0\.5 and 0\.75"),
        (p.Bm(5, seed=1), {"at_times": [-1]}, r"0 and 0\.25"),
        (p.Bm(5, seed=1), {"at_times": [1.00001]}, r"0\.75 and 1\."),
        (p.Bm(5, seed=1), {"at_times": [np.nan]}, "nan, which is not on the grid"),
        (p.Bm(5, seed=1), {"at_times": [np.inf]}, "inf, which is not on the grid"),
        (p.Bm(5, seed=1), {"at_times": [True]}, "must be a number"),
        (p.Bm(5, seed=1), {"at_times": "1"}, "must be a number"),
        (p.Bm(5, seed=1), {"at_times": torch.ones(1, 1)}, "one axis"),
        (p.Bm(5, seed=1), {"at_times": torch.ones(1, requires_grad=True)}, "no derivative"),
        (p.Bm(5, seed=1), {"at_times": [1], "at": [1]}, "not both"),
        (p.Bm(10**6 + 1, seed=1, dtype="f64"), {"at_times": [1 - 4e-7]}, "not on the grid"),
        (p.Fgn(0.3, 4, seed=1), {"at_times": [0]}, r"0\.25 and 0\.5"),
        (p.Bm(5, t=[1.0, 2.0], seed=1), {"at_times": [1]}, "point 4 of one grid in the batch"),
        (p.Bm(5, t=[1.0, 2.0], seed=1), {"at_times": [0.25]}, r"0 and 0\.5"),
    ],
)
def test_bad_times_are_refused_before_the_stream_moves(process, options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        process.sample(**options)
    assert process.stream[1] == 0


def test_times_under_transforms(device):
    def mean(rate, horizon, **points):
        counts = p.PoissonSubordinator(rate, 5, t=horizon)
        return counts.expectation(lambda n: n[:, 0] * n[:, 1], 500, key=1, **points).mean

    rate, horizons = torch.tensor(2.0, device=device), torch.tensor([1.0, 2.0, 3.0], device=device)
    slope = torch.func.grad(mean)
    assert slope(rate, 1.0, at_times=[1, 0.5]) == slope(rate, 1.0, at=[4, 2])
    found = torch.vmap(lambda horizon: slope(rate, horizon, at_times=[1, 0.5]))(horizons)
    torch.testing.assert_close(found[0], slope(rate, 1.0, at=[4, 2]))
    torch.testing.assert_close(found[1], slope(rate, 2.0, at=[2, 1]))
    assert found[2].isnan()


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_call_follows_a_grid_that_changes(device):
    growth = p.Gbm(1.0, 0.0, 5, device=device)
    compiled = torch.compile(lambda: growth.sample(at_times=[1.0]), fullgraph=True, backend="aot_eager")
    for horizon, expected in ((1.0, np.e), (2.0, np.e), (3.0, np.nan)):
        growth.t = horizon
        assert compiled().item() == pytest.approx(expected, nan_ok=True)


def test_times_inside_a_cuda_graph(cuda):
    growth, graph = p.Gbm(1.0, 0.0, 5, t=2.0, seed=1, device=cuda), torch.cuda.CUDAGraph()
    growth.sample()
    growth.sample(at_times=[1.0])
    with torch.cuda.graph(graph):
        value = growth.sample(at_times=[1.0])
    graph.replay()
    assert value.item() == pytest.approx(np.e)


@pytest.mark.parametrize("grid", [{"t": 2.0}, {"times": [0.0, 0.5, 1.0, 1.2, 2.0]}], ids=["even", "uneven"])
def test_the_joint_rate_of_adg_takes_times_too(device, grid):
    adg = p.Adg(0.1, 0.8, [0.2, 0.1], lambda t: 0.01 * t, 0.3, 0.5, 5, 2, [0.1, -0.2], **grid, device=device)
    rows = adg.sample_par(3, at_times=[0.5, 2.0], key=1)
    shifts = rows.new_tensor([0.005, 0.02])
    torch.testing.assert_close(adg.short_rate(rows, at_times=[0.5, 2.0]), rows.sum(1) - shifts)
