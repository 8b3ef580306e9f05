"""Today's bonds are those of the forward curve that was given, whatever its steps and kinks."""

import math

import numpy as np
import pytest
import torch
from support.laws import assert_close

from torch_tensor0 import Expr
from torch_tensor0 import processes as p

PILLARS, LEVELS = np.array([0, 0.26, 1.1, 3.0, 7.7, 12.0]), np.array([0.01, 0.05, 0.02, 0.06, 0.03, 0.04])
MATURITIES = np.array([0.0, 0.26, 0.7, 3.0, 3.0 + 1e-7, 8.123, 10.0])


def kinked_integral(maturity):
    times = np.append(PILLARS[maturity > PILLARS], maturity)
    return np.trapezoid(np.interp(times, PILLARS, LEVELS), times)


def stairs(per_year):
    """A curve that climbs by equal steps, and its integral."""

    def integral(maturity):
        whole = math.floor(per_year * maturity)
        return 0.01 / per_year * whole * ((whole - 1) / 2 / per_year + maturity - whole / per_year)

    return lambda t: 0.01 / per_year * torch.floor(per_year * t), integral


CURVES = {
    "step": (0.02 + 0.03 * (Expr.t() > 3), lambda t: 0.02 * t + 0.03 * max(t - 3, 0)),
    "plain numbers": (
        lambda t: 0.02 if t < math.pi else 0.05,
        lambda t: 0.02 * t + 0.03 * max(t - math.pi, 0),
    ),
    "kinks": (lambda t: np.interp(t, PILLARS, LEVELS), kinked_integral),
    "monthly": stairs(12),
    "daily": stairs(365),
    "turn of a year": (
        0.5 * ((Expr.t() > 4.321) & (Expr.t() < 4.321 + 1 / 365)),
        lambda t: 0.5 / 365 * (t > 5),
    ),
    "undefined at 0": (lambda t: 0.01 * (1 + torch.log(t)), lambda t: 0.01 * t * math.log(t or 1)),
}


@pytest.mark.parametrize(("curve", "integral"), CURVES.values(), ids=CURVES)
def test_cheyette_and_hjm_start_at_the_bonds_of_a_function(device, curve, integral):
    common = {"t": 10.0, "device": device, "dtype": "f64"}
    cheyette, expected = (
        p.Cheyette(curve, 0.05, 0.01, 5, **common),
        np.exp([-integral(t) for t in MATURITIES]),
    )
    is_due = MATURITIES[1:, None] - 1e-6 <= MATURITIES[1:]  # Two of them differ only as rounding might.
    assert_close(cheyette.zero_bond(0.0, MATURITIES[1:], 0.0, 0.0).cpu(), torch.tensor(expected[1:]), 1e-8)
    assert_close(
        cheyette.zero_bond(MATURITIES[1:, None], MATURITIES[1:], 0.0, 0.0).cpu(),
        torch.tensor(expected[1:] / expected[1:, None] * is_due),
        1e-8,
    )
    _, bond, _ = p.Hjm(sigma=0.0, n=8, f0=curve, **common).sample()
    remaining = [integral(10.0) - integral(t) for t in np.linspace(0, 10, 8)]
    assert_close(-bond.log().cpu(), torch.tensor(remaining), 1e-8)


def test_an_array_is_integrated_exactly_and_is_flat_past_its_ends(device):
    curves, horizons = 0.1 * torch.rand(2, 201, dtype=torch.float64), [4.0, 9.0]
    process = p.Cheyette(curves, 0.05, 0.01, 201, horizons, device=device)
    found = process.zero_bond(0.11, MATURITIES[None, 1:], 0.0, 0.0).cpu()
    for bonds, curve, horizon in zip(found, curves, horizons, strict=True):
        grid = np.linspace(0, horizon, 201)
        for bond, maturity in zip(bonds, MATURITIES[1:], strict=True):
            times = [0.11, *grid[(grid > 0.11) & (grid < maturity)], maturity]
            assert bond.item() == pytest.approx(math.exp(-np.trapezoid(np.interp(times, grid, curve), times)))
    bond = p.Hjm(sigma=0.01, n=201, f0=curves[0], t=4.0, device=device).sample().p[0]
    assert bond.item() == pytest.approx(math.exp(-np.trapezoid(curves[0], dx=0.02)))
    flat = p.Cheyette(0.03, 0.05, 0.01, 1, device=device)
    assert flat.zero_bond(1.0, 5.0, 0.0, 0.0).item() == pytest.approx(math.exp(-0.12))


@pytest.mark.parametrize("f0", [0.03, [0.02, 0.03, 0.05], lambda t: 0.03 + t.sqrt()])
def test_a_bond_is_worth_one_at_maturity_and_nothing_after(device, f0):
    process = p.Cheyette(f0, 0.05, 0.01, 3, device=device)
    x = torch.tensor(0.02, device=device, requires_grad=True)
    times = torch.tensor([0.1, 0.2, 1e4], device=device)  # In float32, the first is a little after 0.1.
    bonds = process.zero_bond(times, 0.1, x, 1e-4)
    assert bonds.tolist() == pytest.approx([1, 0, 0])
    assert torch.autograd.grad(bonds[1:].sum(), x)[0] == 0


def log_bond(x, as_array=False):
    """From x[0] to x[1], on a line of slope x[2] that steps up by x[3] at 3."""

    def curve(t):
        return x[2] * t + x[3] * (t > 3)

    f0 = curve(torch.linspace(0, 10, 11).to(x)) if as_array else curve
    process = p.Cheyette(f0, 0.05, 0.01, 11, 10.0, device=x.device, dtype=x.dtype)
    return process.zero_bond(x[0], x[1], 0.0, 0.0).log()


def exact_log_bond(x, as_array=False):
    return -x[2] * (x[1] ** 2 - x[0] ** 2) / 2 - x[3] * (x[1] - (3.5 if as_array else 3))


@pytest.mark.parametrize("as_array", [False, True], ids=["function", "array"])
@pytest.mark.parametrize("start", [0.0, 1.3])
def test_a_bond_has_its_derivatives_in_its_dates_and_its_curve(device, as_array, start):
    x = torch.tensor([start, 8.0, 0.004, 0.03], dtype=torch.float64, device=device)
    for transform in (torch.func.grad, torch.func.hessian):
        assert_close(transform(log_bond)(x, as_array), transform(exact_log_bond)(x, as_array), 1e-8)


def test_a_step_is_found_where_values_cannot_be_read(device, fresh_compiler):
    x = torch.tensor([[0.0, 8.0, 0.004, 0.03], [1.0, 30.0, 0.0, 0.1]], dtype=torch.float64, device=device)
    assert_close(torch.vmap(log_bond)(x), torch.vmap(exact_log_bond)(x), 1e-8)
    curve, integral = CURVES["monthly"]
    process = p.Cheyette(curve, 0.05, 0.01, 5, device=device, dtype="f64")
    bond = torch.compile(lambda t: process.zero_bond(0.0, t, 0.0, 0.0), fullgraph=True, backend="eager")
    assert bond(x[1, 1]).item() == pytest.approx(math.exp(-integral(30.0)), rel=1e-8)


def test_what_cannot_be_integrated_is_not_priced(device):
    daily = p.Cheyette(CURVES["daily"][0], 0.05, 0.01, 5, device=device)
    maturities = torch.tensor([200.0], device=device)
    with pytest.raises(ValueError, match="f0 is too rough to integrate from 0 to 200"):
        daily.zero_bond(0.0, maturities, 0.0, 0.0)
    assert torch.vmap(lambda t: daily.zero_bond(0.0, t, 0.0, 0.0))(maturities).isnan().all()


def test_a_missing_maturity_spoils_no_other(device):
    curve, integral = CURVES["step"]
    process = p.Cheyette(curve, 0.05, 0.01, 5, device=device)
    bonds = process.zero_bond(0.0, torch.tensor([math.nan, 5.0]), 0.0, 0.0)
    assert bonds.tolist() == pytest.approx([math.nan, math.exp(-integral(5.0))], nan_ok=True)
    assert process.zero_bond(0.0, torch.empty(0), 0.0, 0.0).shape == (0,)


@pytest.mark.parametrize("kappa", [p.PerStep([0.1, 0.5]), p.PerPath([0.1, 0.5]), lambda t: 0.1 + t])
def test_bonds_refuse_a_kappa_that_varies(kappa):
    process = p.Cheyette(0.03, kappa, 0.01, 3)
    for method in (process.zero_bond, process.forward_rate):
        with pytest.raises(ValueError, match="kappa changes with time or by path"):
            method(0.0, 1.0, 0.01, 0.0)
    assert process.short_rate(0.5, 0.01).item() == pytest.approx(0.04)
