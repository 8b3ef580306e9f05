"""Covariances, nodes and weights, checked without sampling; and the cache that keeps them."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate
from support.checks import assert_same_bits
from support.models import inputs_of
from support.rough_forms import fgn_covariance, rl_variance

from torch_tensor0.engine.noise import _tables
from torch_tensor0.engine.noise._spectra import surface_period
from torch_tensor0.modelling.sources import _fractional
from torch_tensor0.modelling.sources._kernels import kernel_parts
from torch_tensor0.processes import (
    ExponentialKernel,
    Fbs,
    Fgn,
    GammaKernel,
    RlFBm,
    RlKernel,
    SumOfExponentials,
)


def covariance_of(amplitudes):
    """That of the paths, which test_operators.py shows to be the transform of amplitudes times noise."""
    return np.fft.hfft(amplitudes.double().cpu().numpy() ** 2)


@pytest.mark.parametrize(
    ("hurst", "n"), [(0.05, 8), (0.5, 8), (0.95, 8), (0.99, 1024), (0.3, 1025), (0.8, 1009), (0.02, 67)]
)
def test_fgn_has_the_exact_covariance(device, dtype, hurst, n):
    found = covariance_of(inputs_of(Fgn(hurst, n, 2.5, device=device, dtype=dtype))["amplitudes"])[:n]
    error = found / (2.5 / n) ** (2 * hurst) - fgn_covariance(hurst, range(n))
    assert np.abs(error).max() < 16 * torch.finfo(dtype).eps


@pytest.mark.parametrize("hurst", [0.1, 0.7, 0.95])
def test_float32_keeps_the_covariance_at_long_lags(device, hurst):
    n, lags = 50_021, [10_001, 23_456, 50_020]
    found = covariance_of(inputs_of(Fgn(hurst, n, n, device=device, dtype="f32"))["amplitudes"])[lags]
    # Rounding each amplitude moves a covariance by about 1e-7 of the variance over the root of their number.
    np.testing.assert_allclose(found, fgn_covariance(hurst, lags), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("hurst", [0.02, 0.3, 0.75, 0.9, 0.99])
def test_the_surface_has_the_exact_variogram(device, hurst):
    m, n, r = 13, 22, 3.0
    tables = {
        name: table.cpu()
        for name, table in inputs_of(Fbs(hurst, m, n, r, device=device, dtype="f64")).items()
    }
    covariance = covariance_of(tables["amplitudes"])
    i, j = np.meshgrid(np.arange(m), np.arange(1 - n, n), indexing="ij")
    plane = tables["down"].numpy()[i] ** 2 + tables["across"].numpy()[abs(j)] ** 2
    found = 2 * (covariance[0] - covariance[i * surface_period(n) + j]) + plane
    np.testing.assert_allclose(found, 2 * (r * np.hypot(i / (m - 1), j / (n - 1))) ** (2 * hurst), atol=1e-12)


@pytest.mark.parametrize("n", [65, 257, 4097])
@pytest.mark.parametrize("hurst", [0.02, 0.1, 0.3, 0.49])
def test_the_exponentials_follow_the_kernel(hurst, n):
    t = torch.logspace(math.log10(2 / (n - 1)), math.log10(2), 500, dtype=torch.float64)
    exact = t ** (hurst - 0.5) / math.gamma(hurst + 0.5)
    for kernel, expected in ((RlKernel(hurst), exact), (GammaKernel(hurst, 1.5), exact * (-1.5 * t).exp())):
        torch.testing.assert_close(kernel(t), expected)
        torch.testing.assert_close(
            SumOfExponentials(*kernel.nodes_and_weights(n, 2))(t), expected, rtol=2e-4, atol=0
        )


@pytest.mark.parametrize(
    "kernel",
    [
        RlKernel(0.1),
        GammaKernel(0.1, 2.0),
        GammaKernel(0.3, 900.0),
        ExponentialKernel(3.0, 2.0),
        SumOfExponentials([0, 50], [1, -0.4]),
    ],
    ids=repr,
)
def test_the_first_cell_matches_quadrature(kernel):
    values = {
        name: torch.tensor(value, dtype=torch.float64)
        for name, value in kernel_parts("", kernel, 9).parts.items()
    }
    for power, found in enumerate(kernel._first_cell(torch.tensor(0.1, dtype=torch.float64), **values), 1):
        # Time as u^10 takes the singularity away.
        expected = integrate.quad(
            lambda u, power=power: 10 * u**9 * kernel(u**10).item() ** power, 0, 0.1**0.1, epsrel=1e-11
        )
        assert found.item() == pytest.approx(expected[0], rel=1e-9)


@pytest.mark.parametrize("hurst", [0.02, 0.1, 0.45])
def test_the_lift_keeps_the_variance_at_every_point(device, hurst):
    n = 257
    tables = {
        name: table.cpu() for name, table in inputs_of(RlFBm(hurst, n, device=device, dtype="f64")).items()
    }
    _, mean, residual = tables["first_cell"]
    older = (tables["gains"] * (1 + tables["decays"]) ** torch.arange(n - 2).unsqueeze(-1)).sum(-1)
    variances = residual**2 + torch.cat([mean[None], older]).square().cumsum(0) / (n - 1)
    torch.testing.assert_close(
        variances, rl_variance(hurst, torch.arange(1, n) / (n - 1)).double(), rtol=1e-3, atol=0
    )


@pytest.fixture
def plans(monkeypatch):
    made, make = [], _fractional.fgn_amplitudes
    monkeypatch.setattr(_tables, "_cache", _tables._Cache())
    monkeypatch.setattr(_fractional, "fgn_amplitudes", lambda *args: made.append(args[-1]) or make(*args))
    return made


def test_alternating_between_sizes_plans_each_once(device, plans):
    for n in (100, 300) * 3:
        Fgn(0.3, n, device=device).sample()
    assert plans == [100, 300]


def test_the_cache_is_bounded_in_entries_and_in_bytes(plans, monkeypatch):
    for n in [*range(1, 66), 65, 2, 1]:
        Fgn(0.3, n).sample()
    assert plans[65:] == [1]
    monkeypatch.setattr(_tables, "_MAX_BYTES", 6000)
    for n in (1000, 1001, 1000, 5000, 5000):
        Fgn(0.3, n).sample()
    assert plans[66:] == [1000, 1001, 1000, 5000, 5000]


def test_a_changed_exponent_is_never_served_old_tables(device):
    expected = Fgn(0.75, 9, device=device).sample(key=1)
    hurst = torch.tensor(0.25, device=device)
    changes = [
        (hurst, lambda process: hurst.data.fill_(0.75)),
        (0.25, lambda process: process.hurst.fill_(0.75)),
        (0.25, lambda process: setattr(process, "hurst", 0.75)),
        (0.25, lambda process: process.load_state_dict(Fgn(0.75, 9).state_dict())),
    ]
    for start, change in changes:
        process = Fgn(start, 9, device=device)
        process.sample()
        change(process)
        assert_same_bits(process.sample(key=1), expected)


def test_tables_made_in_inference_mode_serve_a_gradient_later(device):
    with torch.inference_mode():
        RlFBm(0.123, 9, device=device).sample()
    hurst = torch.tensor(0.123, dtype=torch.float64, device=device, requires_grad=True)
    with torch.no_grad():
        RlFBm(hurst, 9).sample()
    assert torch.autograd.grad(RlFBm(hurst, 9).sample()[-1], hurst)[0] != 0
