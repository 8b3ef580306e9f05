"""The Hull-White rates that reprice a curve, against closed forms and QuantLib."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, linalg

from torch_tensor0 import processes as p
from torch_tensor0.finance import DiscountCurve

DAYS = np.array([0, 73, 365, 438, 1095, 3650])
# The forward rate jumps between -5% and 10%.
DISCOUNTS = [1.0, 0.99, 0.96, 0.97, 0.81, 0.7]
CURVE = DiscountCurve(DAYS / 365, DISCOUNTS)
F64 = {"dtype": torch.float64}
GRIDS = [{"n": 2, "t": 12.0}, {"n": 7, "t": 3.6}, {"n": 5, "times": [0, 1e-4, 1, 2.9, 11]}]
# Each has theta, sigma1, sigma2, rho and b. Without sigma2 it has one factor.
MODELS = [
    (0.3, 0.03, None, 0.0, 0.0),
    (0.0, 0.02, None, 0.0, 0.0),
    (40.0, 0.5, None, 0.0, 0.0),
    (0.8, 0.03, 0.02, -0.6, 0.1),
    (0.4, 0.03, 0.02, 1.0, 0.4),
    (-0.05, 0.0, 0.01, 0.3, 5.0),
]


def fitted(model, curve=CURVE, **keywords):
    if model[2] is None:
        return p.HullWhite.from_curve(curve, *model[:2], **keywords)
    return p.HullWhite2F.from_curve(curve, *model, **keywords)


def bond(process, t, maturity, paths, point):
    return process.zero_bond(t, maturity, *[state[..., point] for state in paths[:-1]])


def covariance(model, t):
    """That of r, u and the integral of r at time t, by quadrature."""
    theta, sigma1, sigma2, rho, b = (each or 0.0 for each in model)
    drift = np.array([[-theta, 1, 0], [0, -b, 0], [1, 0, 0]])
    root = np.array([[sigma1, 0], [sigma2 * rho, sigma2 * math.sqrt(1 - rho**2)], [0, 0]])

    def integrand(s):
        loadings = linalg.expm(s * drift) @ root
        return loadings @ loadings.T

    return torch.as_tensor(integrate.quad_vec(integrand, 0, t, epsrel=1e-11)[0])


@pytest.mark.parametrize("grid", GRIDS, ids=["one step", "even", "uneven"])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_the_law_is_exact_on_any_grid(model, grid, device):
    """The rate and the logarithms of prices are affine in the noise, so unit shocks give their whole law."""
    process = fitted(model, **grid, device=device, **F64)
    count, end = math.prod(process.noise_shape), process.times[-1].item()
    shocks = torch.eye(count + 1, count, device=device, **F64).view(-1, *process.noise_shape)
    paths = process.sample_par(count + 1, noise=shocks)

    def mean_of_lognormal(prices):
        logs = prices.log().cpu()
        return (logs[-1] + (logs - logs[-1]).square().sum(0) / 2).exp()

    torch.testing.assert_close(mean_of_lognormal(paths.discount), CURVE.discount(process.times).cpu())
    bonds = paths.discount * bond(process, process.times, 15.0, paths, slice(None))
    torch.testing.assert_close(mean_of_lognormal(bonds), CURVE.discount(np.full(grid["n"], 15.0)))
    ends = torch.stack([paths.r, getattr(paths, "u", 0 * paths.r), -paths.discount.log()])[..., -1].cpu()
    loadings = ends - ends[:, -1:]
    torch.testing.assert_close(loadings @ loadings.T, covariance(model, end), rtol=1e-8, atol=1e-13)


def quantlib_curve(ql):
    today = ql.Date(2, 1, 2025)
    dates = [today + int(day) for day in DAYS]
    return ql.YieldTermStructureHandle(ql.DiscountCurve(dates, DISCOUNTS, ql.Actual365Fixed()))


def test_bonds_are_quantlibs():
    ql = pytest.importorskip("QuantLib")
    theirs, ours = ql.HullWhite(quantlib_curve(ql), 0.3, 0.03), fitted(MODELS[0], n=2, **F64)
    for arguments in (0.5, 0.7, 0.02), (1.1, 9.0, -0.03), (4.0, 4.0, 0.1):
        assert ours.zero_bond(*arguments).item() == pytest.approx(theirs.discountBond(*arguments), rel=1e-9)
    assert ours.zero_bond(2.0, 1.0, 0.03) == 0


@pytest.mark.parametrize("model", [MODELS[0], MODELS[3]], ids=str)
def test_a_bond_option_is_quantlibs(model, device):
    ql = pytest.importorskip("QuantLib")
    theta, sigma1, sigma2, rho, b = model
    if sigma2 is None:
        theirs = ql.HullWhite(quantlib_curve(ql), theta, sigma1)
    else:  # The same model as a sum of two factors (Brigo and Mercurio 2006).
        eta = sigma2 / (theta - b)
        sigma = math.sqrt(sigma1**2 + eta**2 - 2 * rho * sigma1 * eta)
        theirs = ql.G2(quantlib_curve(ql), theta, sigma, b, eta, (rho * sigma1 - eta) / sigma)
    process = fitted(model, n=3, t=3.0, device=device)

    def call(paths):
        return paths.discount[:, -1] * (bond(process, 3.0, 8.0, paths, -1) - 0.9).relu()

    assert process.device_fallback(call) is None
    mean, stderr = process.expectation(call, 200_000, key=1)
    assert abs(mean - theirs.discountBondOption(ql.Option.Call, 0.9, 3.0, 8.0)) < 4 * stderr < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_grid_point_on_a_knot_has_one_forward_rate(dtype, device):
    knots = np.arange(1, 31) / 10
    curve = DiscountCurve(knots, np.exp(-np.cumsum(np.resize([0.0, 0.02], 30))))
    process = p.HullWhite.from_curve(curve, 0.1, 0.0, 31, t=3.0, dtype=dtype, device=device)
    r, discount = process.sample()
    for times in process.times, np.arange(31) * 0.1:
        prices = discount * process.zero_bond(times, 4.0, r)
        torch.testing.assert_close(prices.cpu(), curve.discount(4.0).to(dtype).expand(31))


@pytest.mark.parametrize("model", [MODELS[0], MODELS[3]], ids=str)
def test_the_greeks_of_a_bond_are_those_of_the_curve(model, device):
    discounts = torch.tensor(DISCOUNTS, device=device, requires_grad=True)
    speed = torch.tensor(model[0], device=device, requires_grad=True)
    process = fitted((speed, *model[1:]), DiscountCurve(DAYS / 365, discounts), n=3, t=2.0)

    times = process.times

    def held(paths):
        return (paths.discount * bond(process, times, 3.0, paths, slice(None))).mean(1)

    assert process.device_fallback(held) is None
    _, (rho, in_speed) = process.greeks(held, 20_000, [discounts, speed], key=1)
    assert ((rho.mean.cpu() - torch.eye(6)[4]).abs() <= 4 * rho.stderr.cpu() + 1e-5).all()
    assert abs(in_speed.mean) < 4 * in_speed.stderr < 2e-3


def test_a_payoff_reads_its_dates_at_each_call():
    process = fitted(MODELS[0], n=3, t=2.0)
    paths, dates = process.sample_par(100, key=1), [3.0, 4.0]

    def listed(paths):
        return (
            process.zero_bond(2.0, dates, paths.r[:, -1:]) * CURVE.discount(dates) * CURVE.discount(dates[1])
        )

    def made_within(paths):
        return process.zero_bond(2.0, torch.tensor(dates), paths.r[:, -1:])

    for dates[1] in (4.0, 4.0, 4.0, 6.0):
        for payoff in listed, made_within:
            assert process.device_fallback(payoff) is None
            torch.testing.assert_close(process.expectation(payoff, 100, key=1).mean, payoff(paths).mean(0))


def test_a_batch_of_curves_and_of_speeds():
    discounts = np.array([DISCOUNTS, np.square(DISCOUNTS)])
    batch = fitted(([[0.1], [0.5], [0.9]], *MODELS[3][1:]), DiscountCurve(DAYS / 365, discounts), n=3, **F64)
    single = fitted((0.9, *MODELS[3][1:]), DiscountCurve(DAYS / 365, discounts[1]), n=3, **F64)
    found = [bond(each, 1.0, 4.0, each.sample_par(5, key=1), -1) for each in (batch, single)]
    torch.testing.assert_close(found[0][2, 1], found[1])


def test_two_fitted_rates_in_a_joint_process_have_their_exact_covariance():
    """Two factors that one Brownian motion drives, beside a copy of them, on one long step."""
    model, rho = (0.4, 0.0, 0.02, 0.0, 0.1), 0.7
    members = {"a": fitted(model, n=2, t=5.0, **F64), "b": fitted(model, n=2, t=5.0, **F64)}
    members |= {label: fitted(MODELS[0], n=2, t=5.0, **F64) for label in "cd"}
    joint = p.Joint(members, {("a.u", "b.u"): rho, ("c.r", "d.r"): rho})
    count = joint.noise_shape[0]
    paths = joint.sample_par(count + 1, at=[-1], noise=torch.eye(count + 1, count, **F64).unsqueeze(-1))
    logs = torch.cat([each.discount.log() for each in paths], 1)
    found = (logs - logs[-1]).T @ (logs - logs[-1])
    assert found[0, 1].item() == pytest.approx(rho * covariance(model, 5.0)[2, 2].item(), rel=1e-6)
    assert found[2, 3].item() == pytest.approx(rho * covariance(MODELS[0], 5.0)[2, 2].item(), rel=1e-6)


def test_a_stock_that_grows_at_the_rate_has_mertons_price(device):
    members = {"stock": p.Gbm(0.0, 0.2, 3, t=6.0), "rates": fitted(MODELS[1], n=3, t=6.0)}
    joint = p.Joint(members, {("stock", "rates"): 0.5}, {"stock.mu": "rates"}, device=device)
    mean, stderr = joint.expectation(
        lambda paths: paths.rates.discount * (1.3 - paths.stock.x).relu(), 200_000, at=[-1], key=1
    )
    deviation = math.sqrt(0.2**2 * 6 + 0.5 * 0.2 * 0.02 * 6**2 + 0.02**2 * 6**3 / 3)
    strike = 1.3 * CURVE.discount(6.0)
    d = strike.log() / deviation + deviation / 2
    assert (
        abs(mean.cpu() - strike * torch.special.ndtr(d) + torch.special.ndtr(d - deviation))
        < 4 * stderr.cpu()
    )


def test_bad_input():
    with pytest.raises(TypeError, match=r"curve must be a finance\.DiscountCurve, got 0\.03"):
        p.HullWhite.from_curve(0.03, 0.1, 0.01, 3)
    with pytest.raises(ValueError, match="sigma cannot change with time"):
        p.HullWhite.from_curve(CURVE, 0.1, lambda t: 0.01 * t, 3)
