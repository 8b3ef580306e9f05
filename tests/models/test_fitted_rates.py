"""The displaced market model, and Cheyette's model with a table."""

import numpy as np
import pytest
import torch
from scipy import interpolate, stats
from support.checks import assert_mean

from torch_tensor0 import processes as p

TENOR = [0.0, 1.0, 2.0, 3.5, 4.0]
FORWARDS = [-0.01, -0.005, 0.01, -0.02]
CORRELATION = [[0.8 ** abs(i - j) for j in range(4)] for i in range(4)]


def assert_prices_bonds_and_caplets(lmm, shifts, variances):
    """Against today's curve, and Black's formula for shifted rates with these variances at their resets."""
    accruals, forwards = np.diff(TENOR), np.array(FORWARDS)
    bonds = 1 / np.cumprod(1 + accruals * forwards)
    paths = lmm.sample_par(100_000, at=[lmm.n // 2, -1], key=1).cpu()
    deflated = 1 / (1 + torch.tensor(accruals)[:, None] * paths).cumprod(1)
    assert_mean(deflated, torch.tensor(bonds)[:, None], 2e-5)
    shifted, strikes, spreads = (forwards + shifts)[1:], np.array(shifts)[1:], np.sqrt(variances)[1:]
    d = np.log(shifted / strikes) / spreads + spreads / 2
    black = shifted * stats.norm.cdf(d) - strikes * stats.norm.cdf(d - spreads)
    assert_mean((deflated * paths.relu())[:, 1:, -1], torch.tensor(bonds[1:] * black), 2e-5)


@pytest.mark.parametrize("scheme", ["predictor_corrector", "log_euler"])
def test_a_displaced_market_model_prices_bonds_and_caplets(device, scheme):
    shifts, options = [0.03, 0.2, 0.3, 0.1], {"scheme": scheme, "device": device, "dtype": "f64"}
    lmm = p.Lmm(TENOR, FORWARDS, 0.3, 22, corr=CORRELATION, displacement=shifts, **options)
    assert lmm.sample()[:, 0].tolist() == FORWARDS
    assert_prices_bonds_and_caplets(lmm, shifts, 0.09 * np.array(TENOR[:-1]))


def test_volatilities_and_correlations_that_change_keep_bonds_and_caplets(device):
    def sigma(t):  # It steps at the resets, all of which lie between grid points.
        return [0.1, 0.4 if t < 1 else 0.0, 0.2 if t < 1 else 0.4, 0.1 if t < 2 else 0.4]

    def corr(t):
        return t.new_tensor(CORRELATION) ** (1 + t)

    lmm = p.Lmm(TENOR, FORWARDS, sigma, 22, corr=corr, displacement=0.2, device=device, dtype="f64")
    assert_prices_bonds_and_caplets(lmm, [0.2] * 4, np.array([0.0, 0.16, 0.2, 0.26]))


def test_both_parts_of_a_split_step_take_its_value(device):
    steps = torch.tensor([[0.1] * 4, [0.3] * 4, [0.2] * 4], dtype=torch.float64, device=device)
    given, function = (
        p.Lmm(TENOR, FORWARDS, sigma, 4, displacement=0.1, device=device, dtype="f64").sample_par(9, key=1)
        for sigma in (p.PerStep(steps), lambda t: steps[int(t * 3 / 4)])
    )
    torch.testing.assert_close(given, function)


@pytest.mark.parametrize(
    ("displacement", "message"),
    [
        (None, "unless there is a displacement"),
        (0.02, "sum above 0"),
        (0.7, "below 1 over the rate's period"),
    ],
)
def test_bad_displacements(displacement, message):
    with pytest.raises(ValueError, match=message):
        p.Lmm(TENOR, FORWARDS, 0.2, 5, displacement=displacement)


@pytest.mark.parametrize("grid", [{"t": 2.0}, {"times": [0.0, 0.1, 0.5, 0.7, 1.6, 2.0]}])
def test_the_table_of_cheyette_is_bilinear_and_flat_outside(device, grid):
    spots, times = [-0.01, 0.0, 0.004, 0.02], [0.2, 0.6, 1.5]
    values = np.random.default_rng(1).uniform(0.01, 0.03, (3, 4))
    model = p.Cheyette(
        0.02, 0.3, (spots, times, values), 6, scheme="euler", device=device, dtype="f64", **grid
    )
    x, y = (part.cpu().numpy() for part in model.sample_par(200, key=1))
    t = model.times.cpu().numpy()
    places = np.broadcast_arrays(t[:-1].clip(0.2, 1.5), x[:, :-1].clip(-0.01, 0.02))
    sigma = interpolate.RegularGridInterpolator((times, spots), values)(tuple(places))
    np.testing.assert_allclose(np.diff(y), np.diff(t) * (sigma**2 - 0.6 * y[:, :-1]), atol=1e-15)
