"""Grids of an Sde that start anywhere and run either way, against exact solutions on the same noise."""

import math

import pytest
import torch

from torch_tensor0 import processes as p


@pytest.mark.parametrize("scheme", ["euler", "tamed", "milstein", "srk2"])
@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
def test_a_grid_may_start_anywhere_and_fall(device, scheme, calculus):
    """dX = t X dt + X dW / 2, whose correction for Ito's integral has one sign in both directions."""
    ends = torch.tensor([[-0.5, 1.0], [1.0, -0.5], [-1.0, -2.0]], dtype=torch.float64, device=device)
    first, last = ends.unsqueeze(-1).unbind(1)
    times = first + (last - first) * torch.linspace(0, 1, 1001, dtype=torch.float64, device=device) ** 1.2
    noise = torch.randn(50, 1, 1000, dtype=torch.float64).to(device)
    sde = p.Sde(
        lambda t, x: t * x, lambda t, x: x / 2, 1.0, 1001, times=times, scheme=scheme, calculus=calculus
    )
    w = times.diff().abs().sqrt() @ noise[:, 0].T
    exact = (last**2 - first**2) / 2 + w / 2 - (calculus == "ito") * (last - first).abs() / 8
    assert (sde.sample_par(50, at=[-1], noise=noise)[..., 0].log() - exact).abs().mean(-1).max() < 0.02


def test_times_and_statistics_follow_a_grid_that_falls(device):
    statistics = {"hit": p.FirstPassage(level=0.45), "area": p.TimeIntegral(lambda point: point.t)}
    times = torch.linspace(0.7, -1.3, 21, device=device)
    sde = p.Sde(-1.0, 0.0, p.PerPath([0.0, 1.0]), 21, times=times, statistics=statistics)
    x, hit, area = sde.sample_par(2, at_times=[0.1, 0.7, -1.3, 0.0])
    assert x[0].tolist() == pytest.approx([0.6, 0.0, 2.0, 0.7])
    assert hit.flatten().tolist() == pytest.approx([0.2, math.inf, 0.2, 0.2, *[0.7] * 4])
    assert area[0].tolist() == pytest.approx([-0.24, 0.0, 0.6, -0.245], abs=1e-6)
    with pytest.raises(ValueError, match=r"nearest times are 0\.7 and 0\.6"):
        sde.sample(at_times=0.65)


@pytest.mark.parametrize("direction", [1, -1])
def test_every_time_has_a_derivative(device, direction):
    def paths(times):
        sde = p.Sde(lambda t, x: t * x, lambda t, x: t + x, 1.0, 3, times=times, scheme="milstein")
        return sde.sample_par(2, key=1)

    times = direction * torch.tensor([-0.3, 0.2, 0.9], dtype=torch.float64, device=device)
    assert torch.autograd.gradcheck(paths, times.requires_grad_())


@pytest.mark.parametrize("times", [[1, 2, 1], [1, 1, 0], [0, -1, -math.inf]])
def test_a_grid_that_turns_or_stands_still_is_refused(times):
    with pytest.raises(ValueError, match="either rise or fall"):
        p.Sde(0.0, 1.0, 0.0, 3, times=times)
