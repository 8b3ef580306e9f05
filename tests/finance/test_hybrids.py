"""Equity and exchange rates under stochastic short rates, against QuantLib and closed forms."""

import numpy as np
import pytest
import torch
from scipy import integrate

from tests.support.checks import assert_mean
from torch_tensor0 import processes as p
from torch_tensor0.finance import DiscountCurve

F64 = {"dtype": torch.float64}
YEARS, DOMESTIC, FOREIGN = [1, 2, 6], [0.97, 0.92, 0.75], [0.99, 0.985, 0.9]
T = 5.0
HESTON = {"kappa": 1.5, "theta": 0.04, "sigma": 0.5, "rho": -0.6, "v0": 0.06, "s0": 100.0, "t": T}


@pytest.fixture
def ql():
    library = pytest.importorskip("QuantLib")
    library.Settings.instance().evaluationDate = library.Date(2, 1, 2025)
    return library


def their_curve(ql, discounts):
    dates = [ql.Date(2, 1, 2025) + 365 * year for year in (0, *YEARS)]
    return ql.YieldTermStructureHandle(ql.DiscountCurve(dates, [1.0, *discounts], ql.Actual365Fixed()))


def their_call(ql, strike, engine):
    expiry = ql.EuropeanExercise(ql.Date(2, 1, 2025) + int(365 * T))
    option = ql.VanillaOption(ql.PlainVanillaPayoff(ql.Option.Call, strike), expiry)
    option.setPricingEngine(engine)
    return option.NPV()


def fitted(discounts, alpha, sigma, n):
    return p.HullWhite.from_curve(DiscountCurve(YEARS, discounts), alpha, sigma, n, T)


def assert_call(joint, strike, expected, m, bias=0.0):
    """The call on the first result of ``asset``, from the put, which has less noise, and parity."""

    def put(paths):
        return (paths.rates.discount * (strike - paths.asset[0]).relu())[:, -1]

    mean, stderr = joint.expectation(put, m, key=1)
    foreign, domestic = (DiscountCurve(YEARS, each).discount(T).item() for each in (FOREIGN, DOMESTIC))
    assert abs(mean.item() + 100 * foreign - strike * domestic - expected) < 4 * stderr.item() + bias


@pytest.mark.parametrize(("rho", "n"), [(0.6, 2), (-0.6, 6)])
def test_black_scholes_with_hull_white_is_exact_on_any_grid(ql, device, rho, n):
    volatility = ql.BlackConstantVol(ql.Date(2, 1, 2025), ql.NullCalendar(), 0.15, ql.Actual365Fixed())
    curves = [their_curve(ql, each) for each in (FOREIGN, DOMESTIC)]
    spot = ql.QuoteHandle(ql.SimpleQuote(100.0))
    process = ql.BlackScholesMertonProcess(spot, *curves, ql.BlackVolTermStructureHandle(volatility))
    engine = ql.AnalyticBSMHullWhiteEngine(rho, process, ql.HullWhite(curves[1], 0.2, 0.04))

    asset = p.GbmLog(r=0.0, r_f=DiscountCurve(YEARS, FOREIGN), sigma=0.15, n=n, s0=100.0, t=T)
    members = {"asset": asset, "rates": fitted(DOMESTIC, 0.2, 0.04, n)}
    joint = p.Joint(members, {("asset", "rates"): rho}, {"asset.r": "rates"}, device=device)
    assert_call(joint, 110.0, their_call(ql, 110.0, engine), 400_000)


@pytest.mark.parametrize(("rho", "scheme"), [(0.0, "exact"), (0.6, "qe"), (-0.6, "qe")])
def test_heston_with_hull_white(ql, device, rho, scheme):
    foreign, domestic = (their_curve(ql, each) for each in (FOREIGN, DOMESTIC))
    parameters = [HESTON[name] for name in ("v0", "kappa", "theta", "sigma", "rho")]
    model = ql.HestonModel(
        ql.HestonProcess(domestic, foreign, ql.QuoteHandle(ql.SimpleQuote(100.0)), *parameters)
    )
    expected = their_call(
        ql, 110.0, ql.AnalyticHestonHullWhiteEngine(model, ql.HullWhite(domestic, 0.2, 0.03))
    )
    if rho:  # The grid's error mostly cancels in the effect of the correlation, which is about 2.
        rate = ql.HullWhiteProcess(domestic, 0.2, 0.03)
        linked, apart = (
            their_call(
                ql, 110.0, ql.FdHestonHullWhiteVanillaEngine(model, rate, each, 20, 40, 16, 12, 0, False)
            )
            for each in (rho, 0.0)
        )
        expected += linked - apart

    asset = p.Heston(mu=DiscountCurve(YEARS, FOREIGN), n=41, scheme=scheme, **HESTON)
    members = {"asset": asset, "rates": fitted(DOMESTIC, 0.2, 0.03, 41)}
    joint = p.Joint(members, {("asset.s", "rates"): rho}, {"asset.mu": "rates - asset.mu"}, device=device)
    assert_call(joint, 110.0, expected, 100_000)


def test_an_exchange_rate_between_two_short_rates(ql, device):
    matrix = np.array([[1, 0.4, -0.5], [0.4, 1, 0.3], [-0.5, 0.3, 1]])

    def forward_variance(s):
        loadings = [0.12, 0.03 * -np.expm1(-0.2 * (T - s)) / 0.2, -0.04 * -np.expm1(-0.5 * (T - s)) / 0.5]
        return loadings @ matrix @ loadings

    foreign, domestic = (their_curve(ql, each).discount(T) for each in (FOREIGN, DOMESTIC))
    deviation = integrate.quad(forward_variance, 0, T)[0] ** 0.5
    expected = ql.blackFormula(ql.Option.Call, 110.0, 100 * foreign / domestic, deviation, domestic)

    members = {
        "asset": p.Gbm(0.0, 0.12, 2, 100.0, T),
        "rates": fitted(DOMESTIC, 0.2, 0.03, 2),
        "abroad": fitted(FOREIGN, 0.5, 0.04, 2),
    }
    quanto = "-correlation(asset, abroad) * asset.sigma * abroad.sigma"
    feeds = {"asset.mu": "rates - abroad", "abroad.drift": quanto}
    joint = p.Joint(members, {tuple(members): matrix}, feeds, device=device)
    assert_call(joint, 110.0, expected, 1_000_000)


def test_a_foreign_rate_with_two_factors_reprices_its_curve_at_home(device):
    abroad = p.HullWhite2F.from_curve(DiscountCurve(YEARS, FOREIGN), 0.5, 0.03, 0.02, -0.3, 0.5, 2, T)
    feeds = {
        "fx.mu": "-abroad",
        "abroad.drift": "-correlation(fx, abroad.r) * fx.sigma * abroad.sigma1",
        "abroad.u_drift": "-correlation(fx, abroad.u) * fx.sigma * abroad.sigma2",
    }
    pairs = {("fx", "abroad.r"): 0.4, ("fx", "abroad.u"): 0.6}
    joint = p.Joint({"fx": p.Gbm(0.0, 0.15, 2, t=T), "abroad": abroad}, pairs, feeds, device=device)
    assert_mean(joint.sample_par(400_000, at=[1], key=1).fx.x, DiscountCurve(YEARS, FOREIGN).discount(T))


@pytest.mark.parametrize(
    "rates", [p.Vasicek(0.5, 0.05, 0.08, 3, t=T), p.Cir(0.5, 0.1, 0.4, 3, 0.1, T, scheme="qe")]
)
def test_the_discounted_price_is_a_martingale_on_a_coarse_grid(device, rates):
    members = {"asset": p.Heston(mu=0.0, n=3, **HESTON), "rates": rates}
    joint = p.Joint(members, {("asset.s", "rates"): 0.7}, {"asset.mu": "rates"}, device=device)
    paths = joint.sample_par(200_000, key=1)
    assert_mean((paths.asset.s * paths.rates.discount)[:, 1:], 100.0)
    trapezoid = torch.cumulative_trapezoid(paths.rates.x, dx=T / 2)
    torch.testing.assert_close(paths.rates.discount[:, 1:], (-trapezoid).exp())


def test_a_quanto_drift_may_follow_the_variance_of_its_own_asset(device):
    members = {"stock": p.Heston(mu=0.0, n=41, **HESTON), "fx": p.Gbm(0.0, 0.2, 41, t=T)}
    feeds = {"stock.mu": "-correlation(stock.s, fx) * fx.sigma * sqrt(stock.v)"}
    joint = p.Joint(members, {("stock.s", "fx"): 0.5}, feeds, device=device)
    paths = joint.sample_par(50_000, at=[-1], key=1)
    assert_mean(paths.stock.s * paths.fx.x, 100.0)
