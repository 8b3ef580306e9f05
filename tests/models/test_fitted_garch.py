"""The GARCH family with Student-t shocks, a starting variance and weights that add up to 1."""

import math

import pytest
import torch
from scipy import stats
from support.checks import assert_mean, assert_same_bits

from torch_tensor0 import processes as p

ALPHA, BETA, TILT = [0.1, 0.05], [0.6, 0.25], [0.1, -0.02]
OMEGA, DF, H0 = 0.1, 5.0, 0.7


def unit_t(df):
    return stats.t(df, scale=math.sqrt(1 - 2 / df))


@pytest.mark.parametrize("df", [2.1, 5.0, 1e6])
def test_shocks_are_students_with_variance_one(device, dtype, df):
    garch = p.Garch(0.1, [0.1], [0.8], 3, df=df, return_variance=True, device=device, dtype=dtype)
    x, variance = garch.sample_par(50_000, key=1)
    for shocks in (x / variance.sqrt()).cpu().T:
        assert stats.kstest(shocks, unit_t(df).cdf).pvalue > 1e-4


# The news of lag k for an observation x and its shock z, and the mean of that at the variance H0.
NEWS = {
    p.Arch: (lambda k, x, z: ALPHA[k] * x**2, ALPHA[1] * H0),
    p.Garch: (lambda k, x, z: ALPHA[k] * x**2, ALPHA[1] * H0),
    p.GjrGarch: (lambda k, x, z: ALPHA[k] * x**2 + TILT[k] * x.clamp(max=0) ** 2, (0.05 - 0.01) * H0),
    p.Agarch: (lambda k, x, z: ALPHA[k] * (x - TILT[k]) ** 2, ALPHA[1] * (H0 + TILT[1] ** 2)),
    p.Egarch: (lambda k, x, z: ALPHA[k] * (z.abs() - unit_t(DF).expect(abs)) + TILT[k] * z, 0.0),
}


@pytest.mark.parametrize("model", NEWS)
def test_the_variance_follows_its_recursion_from_h0(device, model):
    weights = {p.Arch: [ALPHA], p.Garch: [ALPHA, BETA]}.get(model, [ALPHA, TILT, BETA])
    options = {"df": DF, "h0": H0, "device": device, "dtype": torch.float64}
    x, variance = model(OMEGA, *weights, 6, return_variance=True, **options).sample_par(20, key=1)
    assert_same_bits(model(OMEGA, *weights, 6, **options).sample_par(20, key=1), x)
    (news, mean_news), z = NEWS[model], x / variance.sqrt()
    h, beta = variance.log() if model is p.Egarch else variance, [0, 0] if model is p.Arch else BETA
    latest, earlier = (news(k, x, z) + beta[k] * h for k in range(2))
    earlier = torch.cat([mean_news + beta[1] * h[:, :1], earlier[:, :-2]], 1)
    torch.testing.assert_close(variance[:, 0], torch.full_like(x[:, 0], H0))
    torch.testing.assert_close(h[:, 1:], OMEGA + latest[:, :-1] + earlier)


@pytest.mark.parametrize("omega", [0.0, 0.1])
def test_the_mean_variance_of_igarch_grows_by_omega(device, omega):
    igarch = p.Garch(omega, [0.06], [0.94], 20, df=8.0, h0=2.0, return_variance=True, device=device)
    assert_mean(igarch.sample_par(40_000, at=[5, 19], key=2).variance, 2 + omega * torch.tensor([5, 19]))


def test_the_derivative_in_the_degrees_of_freedom(device):
    df = torch.tensor(DF, dtype=torch.float64, device=device, requires_grad=True)
    arch = p.Arch(1.0, [0.0], 2, df=df)
    _, (slope,) = arch.greeks(lambda x: x[:, 0].abs(), 200_000, [df], at=[-1], key=3)
    expected = (unit_t(DF + 0.01).expect(abs) - unit_t(DF - 0.01).expect(abs)) / 0.02
    assert abs(slope.mean - expected) < 5 * slope.stderr < expected / 5


def test_antithetic_shocks_are_opposite():
    x = p.Garch(0.1, [0.1], [0.8], 5, df=DF, sampler="antithetic", dtype="f64").sample_par(2, key=1)
    torch.testing.assert_close(x[0], -x[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: p.Garch(0.1, [0.06], [0.94], 5), "h0 gives a starting variance, as IGARCH needs"),
        (lambda: p.Garch(0.1, [0.7, 0.2], [0.1], 5), "IGARCH"),
        (lambda: p.GjrGarch(0.1, [0.05], [0.1], [0.9], 5), "IGARCH"),
        (lambda: p.Egarch(0.1, [0.1], [0.1], [1.0], 5), "unless h0"),
        (lambda: p.Arch(0.0, [0.1], 5), "omega must be above 0, unless h0"),
        (lambda: p.Arch(0.1, [0.1], 5, df=2), "df must be finite and above 2"),
        (lambda: p.Arch(0.1, [0.1], 5, h0=0), "h0 must"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
