"""Volatility surfaces, and the local volatility model that reprices them."""

import io
import math
import pickle

import numpy as np
import pytest
import torch

from torch_tensor0.finance import DiscountCurve, VolSurface, black_price, implied_volatility
from torch_tensor0.processes import HestonSlv, LocalVol, MultiGbm, PerStep

F64 = torch.float64
STRIKES = torch.tensor([40, 50, 60, 70, 80, 90, 100, 110, 120, 135, 150, 180], dtype=F64)
TIMES = torch.tensor([0.25, 0.5, 1.0, 2.0], dtype=F64)


def ssvi(strike, t, eta=0.6, rho=-0.5, drift=0.02):
    """The surface of Gatheral and Jacquier (2014), which has no arbitrage."""
    theta = 0.04 * t
    k = eta / (theta * (1 + theta)).sqrt() * ((strike / 100).log() - drift * t)
    return (0.02 * (1 + rho * k + ((k + rho) ** 2 + 1 - rho**2).sqrt())).sqrt()


def quotes(**shape):
    return ssvi(STRIKES, TIMES[:, None], **shape)


def repricing_errors(model, forwards, times, strikes, wanted, m=100_000):
    """The model's implied volatilities less ``wanted``, over what noise and the steps may account for."""
    forwards, strikes, times = forwards[:, None], strikes.expand(len(times), -1), times[:, None]
    signs, levels = (strikes - forwards).sign().to(model.device), strikes.to(model.device)
    price = model.expectation(
        lambda x: (signs * (getattr(x, "s", x)[..., None] - levels)).relu(),
        m,
        at_times=times[:, 0].tolist(),
        key=1,
    )
    calls = price.mean.cpu() + (forwards - strikes).relu()
    found = implied_volatility(calls, forwards, strikes, times)
    noise = implied_volatility(calls + price.stderr.cpu(), forwards, strikes, times) - found
    return (found - wanted) / (4 * noise + 5e-4)


def test_a_surface_passes_through_its_quotes_and_follows_the_one_they_came_from():
    surface = VolSurface(STRIKES, TIMES, quotes())
    torch.testing.assert_close(surface.volatility(STRIKES, TIMES[:, None]), quotes())
    strikes, t = torch.linspace(60, 140, 33, dtype=F64), torch.tensor([[0.5], [0.75], [1.5]], dtype=F64)
    found = surface.volatility(strikes, t, lambda t: 100 * (0.02 * t).exp())
    assert (found - ssvi(strikes, t)).abs().max() < 2e-3


def test_a_surface_has_two_continuous_derivatives_and_sane_wings():
    surface = VolSurface([80, 90, 100, 120], [1.0], torch.tensor([[0.3, 0.25, 0.2, 0.14]], dtype=F64))
    strikes = torch.tensor([80, 90, 100, 120], dtype=F64)[:, None] + torch.tensor([-1e-7, 1e-7])
    (slope,) = torch.autograd.grad(
        surface.volatility(strikes.requires_grad_(), 1.0).sum(), strikes, create_graph=True
    )
    for each in (slope, *torch.autograd.grad(slope.sum(), strikes)):
        torch.testing.assert_close(each[:, 0], each[:, 1], rtol=1e-5, atol=1e-9)
    low, high = surface.volatility([1.0, 1e6], 1.0)
    assert 0.3 < low < 1.2
    assert high == pytest.approx(0.14 / math.sqrt(2))
    torch.testing.assert_close(surface.volatility(90, [0.01, 5.0]), torch.full((2,), 0.25, dtype=F64))


def test_a_surface_takes_a_data_frame_a_batch_and_one_quote():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(quotes().numpy(), index=TIMES.tolist(), columns=STRIKES.tolist())
    surface = VolSurface(frame.columns, frame.index, frame)
    assert LocalVol(surface, s0=100, r=0.02, n=3).sample().dtype == torch.float32
    batch = VolSurface(STRIKES.expand(4, -1), TIMES, torch.stack([quotes(), quotes() + 0.01]))
    assert batch.volatility(np.array([95, 105, 7]), 0.7).shape == (2, 3)
    assert batch.volatility(95, 0.7)[0].item() == pytest.approx(surface.volatility(95, 0.7).item())
    assert VolSurface([100], [1], [[0.2]]).volatility(50, 3).item() == pytest.approx(0.2)


def test_surfaces_and_models_are_stored_with_a_version():
    surface, curve = VolSurface(STRIKES, TIMES, quotes()), DiscountCurve([1, 2], [0.99, 0.97])
    torch.save(surface, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file).volatility(95, 0.7) == surface.volatility(95, 0.7)
    with pytest.raises(ValueError, match="format version 2"):
        VolSurface.__new__(VolSurface).__setstate__(surface.__getstate__() | {"version": 2})
    market = {"s0": 100, "r": curve, "q": [0.01, curve], "dividends": ([0.4], [[0.1], [0.0]]), "n": 5}
    model = LocalVol([surface, lambda strike, t: 0.2 + 0.01 * t], rho=[[1, 0.5], [0.5, 1]], **market)
    assert torch.equal(pickle.loads(pickle.dumps(model)).sample_par(4, key=1), model.sample_par(4, key=1))


@pytest.mark.parametrize(
    ("place", "factor", "message"),
    [
        ((2, 6), 1.1, r"butterfly arbitrage at strike (99\.9\d|100\S*) and time 1:"),
        ((2, slice(None)), 0.65, r"calendar arbitrage at strike \S+ and time 1: .* than at time 0\.5"),
    ],
)
def test_arbitrage_is_refused_with_its_place(place, factor, message, device):
    volatilities = quotes().to(device)
    surface = VolSurface(STRIKES, TIMES, volatilities)
    surface.check(lambda t: 100 * (0.02 * t).exp())
    model = LocalVol(surface, s0=100, r=0.02, n=9, device=device)
    volatilities[place] *= factor
    assert model.sample_par(2)[:, -1].isnan().all()
    with pytest.raises(ValueError, match=message):
        surface.check(100)
    with pytest.raises(ValueError, match=f"surface1 has {message}"):
        LocalVol([ssvi, surface], s0=100, r=0.02, n=2, rho=np.eye(2), device=device)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"surface": None}, "one of surface and local_volatility"),
        ({"surface": 0.2}, "must be a VolSurface or a function"),
        ({"surface": ([90, 100], [1], [0.2, 0.2])}, "a row for each time"),
        ({"surface": ([100, 90], [1], [[0.2, 0.2]])}, "surface_strikes must be finite, above 0 and incr"),
        ({"surface": ([90, 100], [1], [[0.2, math.nan]])}, "surface_volatilities must be finite"),
        ({"surface": ([0.9, 1.1], [1], [[0.2, 0.2]])}, "in the units of the price"),
        ({"surface": [ssvi, ssvi]}, "rho must be a 2 x 2"),
        ({"surface": lambda strike, t: 0.3 - 0.25 * t}, "calendar arbitrage at strike .* time 0.5"),
        ({"surface": lambda strike, t: 0.2 - 0.01 * (strike - 100)}, "not a positive number near strike"),
        ({"surface": None, "local_volatility": lambda t, s: (s - 50).sqrt()}, "not finite"),
        ({"r": PerStep([0.01] * 4)}, "r must be a number or a DiscountCurve"),
        ({"dividends": 0.02}, r"\(times, amounts\)"),
        ({"dividends": ([0.5], [101])}, "worth s0 or more"),
        ({"surface": (STRIKES, TIMES, quotes()), "dividends": ([3], [45])}, "at strike 40 and time 0.25"),
    ],
)
def test_bad_market_data_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LocalVol(**{"surface": ssvi, "s0": 100, "n": 5} | arguments)


@pytest.mark.parametrize("shape", [{}, {"eta": 1.1, "rho": -0.8}], ids=["mild", "steep"])
@pytest.mark.parametrize("is_function", [False, True])
def test_the_model_reprices_its_surface(shape, is_function, device):
    strikes = 100 * (0.02 * TIMES[:, None] + 0.2 * TIMES[:, None].sqrt() * torch.arange(-16, 9) / 4).exp()
    volatilities = ssvi(strikes, TIMES[:, None], **shape)
    surface = (lambda k, t: ssvi(k, t, **shape)) if is_function else VolSurface(strikes, TIMES, volatilities)
    grid = np.concatenate([np.linspace(0, 0.5, 200, endpoint=False) ** 2, np.linspace(0.25, 2, 281)])
    model = LocalVol(surface, s0=100, r=0.03, q=0.01, n=len(grid), times=grid, device=device, dtype=F64)
    chosen = [6, 11, 15, 18, 20]
    forwards = 100 * (0.02 * TIMES).exp()
    assert (
        repricing_errors(model, forwards, TIMES, strikes[:, chosen], volatilities[:, chosen]).abs().max() < 1
    )


def test_the_model_reprices_with_cash_dividends_and_a_curve(device):
    curve = DiscountCurve([0.5, 2.0], torch.tensor([0.995, 0.92], dtype=F64))
    dates, amounts = torch.tensor([0.3, 1.0, 1.6, 2.5], dtype=F64), torch.tensor([3, 4, 3, 5], dtype=F64)
    paid = (amounts * curve.discount(dates) * (dates <= TIMES[:, None])).sum(1)
    forwards = (100 - paid) / curve.discount(TIMES)
    surface = VolSurface(STRIKES, TIMES, quotes(drift=0))
    model = LocalVol(surface, s0=100, r=curve, dividends=(dates, amounts), n=401, t=2, device=device)
    assert repricing_errors(model, forwards, TIMES, STRIKES[4:9], quotes(drift=0)[:, 4:9]).abs().max() < 1

    # Gauss-Hermite nodes in place of the noise give the mean of two long steps exactly.
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(20))
    coarse = LocalVol(surface, s0=100, r=curve, dividends=(dates, amounts), n=3, t=2, device=device)
    paths = coarse.sample_par(400, noise=torch.cartesian_prod(nodes, nodes)[:, None].to(device)).cpu()
    means = weights.outer(weights).flatten() / (2 * math.pi) @ paths
    torch.testing.assert_close(means, torch.cat([torch.tensor([100.0]), forwards[2:]]), rtol=1e-10, atol=0)


def local_volatilities(model, prices):
    """Those of the second step of three points, at about these prices, with the prices that were reached."""
    first = model.sample_par(2, noise=torch.tensor([[[1.0, 0]], [[-1.0, 0]]], dtype=F64))[:, 1].log()
    z = (prices.log() - first.mean()) / ((first[0] - first[1]) / 2)
    up, down = (
        model.sample_par(len(z), noise=torch.stack([z, torch.full_like(z, side)], 1)[:, None])[:, 2]
        for side in (1, -1)
    )
    return (up / down).log() / (2 * model.times.diff()[1].sqrt())


@pytest.mark.parametrize("t", [0.4, 1.3])
def test_the_local_volatility_is_quantlibs(t):
    ql = pytest.importorskip("QuantLib")
    today, days = ql.Date(1, 1, 2025), ql.Actual365Fixed()
    ql.Settings.instance().evaluationDate = today
    dates = [today + 73 * k for k in range(1, 11)]
    strikes, times = torch.arange(50, 170, 2.5, dtype=F64), torch.arange(1, 11, dtype=F64) / 5
    t += 0.07
    matrix = ql.Matrix(ssvi(strikes[:, None], times).tolist())
    theirs = ql.BlackVarianceSurface(today, ql.NullCalendar(), dates, strikes.tolist(), matrix, days)
    theirs.setInterpolation("bicubic")
    rate, dividend = (ql.YieldTermStructureHandle(ql.FlatForward(today, x, days)) for x in (0.03, 0.01))
    local = ql.LocalVolSurface(ql.BlackVolTermStructureHandle(theirs), rate, dividend, 100.0)
    prices = torch.tensor([70, 85, 100, 115, 130], dtype=F64)
    expected = torch.tensor([local.localVol(t, price, True) for price in prices.tolist()], dtype=F64)
    # Quotes are joined by straight lines in time, so they are given closely around t.
    close = torch.tensor([t - 0.01, t + 0.01], dtype=F64)
    for surface in (ssvi, VolSurface(strikes, close, ssvi(strikes, close[:, None]))):
        model = LocalVol(surface, s0=100, r=0.03, q=0.01, n=3, times=[0, t, t + 1e-4], dtype=F64)
        torch.testing.assert_close(local_volatilities(model, prices), expected, rtol=5e-3, atol=0)


def test_a_local_volatility_function_is_read_at_time_and_price():
    def local(t, s):
        return (0.2 + 0.1 * t) * (s / 100) ** -0.5

    model = LocalVol(local_volatility=local, s0=100, r=0.05, n=3, times=[0, 1, 1.001], dtype=F64)
    prices = torch.tensor([50, 90, 140], dtype=F64)
    torch.testing.assert_close(local_volatilities(model, prices), local(1, prices), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("assets", "n"), [(3, 7), (40, 7), (2, 1100)])
def test_flat_surfaces_give_correlated_lognormal_prices(assets, n, device):
    sigma, spots, q = (
        np.linspace(0.1, 0.4, assets),
        np.linspace(50, 150, assets),
        np.linspace(0, 0.03, assets),
    )
    surfaces = [VolSurface([90, 100, 110], [0.3, 0.8], np.full((2, 3), each)) for each in sigma]
    shared = {"rho": 0.4 + 0.6 * np.eye(assets), "n": n, "device": device, "dtype": F64}
    expected = MultiGbm(0.02 - q, sigma, x0=spots, **shared).sample_par(5, key=1)
    torch.testing.assert_close(LocalVol(surfaces, s0=spots, r=0.02, q=q, **shared).sample(key=1), expected[0])
    surfaces[1] = lambda strike, t: float(sigma[1])
    curves = [DiscountCurve([1], [math.exp(-each)]) for each in q]
    mixed = LocalVol(surfaces, s0=spots, r=0.02, q=curves, **shared)
    torch.testing.assert_close(mixed.sample_par(5, key=1), expected)


def test_the_vega_of_a_quoted_call_lies_in_its_own_bucket(device):
    volatilities = quotes()[:3, 2::2].to(device).requires_grad_()
    model = LocalVol(VolSurface(STRIKES[2::2], TIMES[:3], volatilities), s0=100, r=0.02, n=101, device=device)
    _, (vega,) = model.greeks(lambda s: (s[:, -1] - 100).relu(), 100_000, [volatilities], key=1)
    expected = torch.zeros(3, 5, dtype=F64)
    sigma = quotes()[2, 6].requires_grad_()
    (expected[2, 2],) = torch.autograd.grad(black_price(100 * math.exp(0.02), 100, 1, sigma), sigma)
    assert ((vega.mean.cpu() - expected).abs() < 4 * vega.stderr.cpu() + 0.01 * expected.max()).all()


@pytest.mark.parametrize("jumps", [False, True])
def test_bucketed_vega_is_that_of_bumps(jumps, device):
    def payoff(s):
        worst = s.amin(-2)
        if jumps:
            return torch.where(worst[..., 0] > 100, 1.0, 2.0 * (worst[..., 1] > 80))
        return (100 - worst.mean(-1)).relu()

    def model(volatilities):
        surface = VolSurface([70, 100, 130], [0.5, 1], volatilities)
        market = {"s0": 100, "dividends": ([0.3], [[2], [0]]), "rho": [[1, 0.5], [0.5, 1]]}
        return LocalVol([surface, ssvi], n=9, r=0.02, device=device, **market)

    leaf = torch.tensor([[0.3, 0.22, 0.2], [0.29, 0.23, 0.2]], dtype=F64, device=device, requires_grad=True)
    assert model(leaf).device_fallback(payoff, at=[4, 8]) is None
    _, (vega,) = model(leaf).greeks(payoff, 200_000, [leaf], at=[4, 8], key=1)
    steps = 0.01 * torch.eye(6, dtype=F64, device=device).view(2, 3, 2, 3)
    up, down = model(leaf.detach() + torch.stack([steps, -steps])).sample_map(
        200_000, payoff, at=[4, 8], key=2
    )
    spread, bumped = torch.std_mean((up - down) / 0.02, -1)
    error = (vega.stderr.square() + spread.square() / 200_000).sqrt()
    assert ((vega.mean - bumped).abs() < 4 * error).all()
    assert (bumped.abs() > 10 * error).sum() >= 2


HESTON = {"kappa": 1.5, "theta": 0.06, "sigma": 0.8, "rho": -0.6, "eta": 1.0, "s0": 100.0, "v0": 0.03}


@pytest.mark.parametrize(("scheme", "eta"), [("euler", 1.0), ("qe", 0.3)])
def test_a_fitted_leverage_reprices_the_surface(scheme, eta, device):
    curve = DiscountCurve([0.5, 1.0], [0.995, 0.98])
    market = HESTON | {"mu": curve, "eta": eta, "n": 101, "device": device, "scheme": scheme}
    model = HestonSlv.from_surface(VolSurface(STRIKES, TIMES, quotes()), **market, dtype=F64)
    times = TIMES[1:3]
    wanted = 100 / curve.discount(times), times, STRIKES[3:9], quotes()[1:3, 3:9]
    assert repricing_errors(model, *wanted, m=50_000).abs().max() < 1
    assert repricing_errors(HestonSlv(**market, leverage=1.0), *wanted, m=50_000).abs().max() > 3
    assert torch.equal(pickle.loads(pickle.dumps(model)).sample(key=1).s, model.sample(key=1).s)


def test_a_fitted_leverage_has_the_gradients_of_a_new_fit(device):
    def price(x):
        surface = VolSurface([70, 100, 130], [1], x[None, :3])
        market = HESTON | {"s0": 100 * x[3], "sigma": x[4], "mu": x[5], "n": 7, "particles": 2000}
        model = HestonSlv.from_surface(surface, **market, times=[0, 0.1, 0.2, 0.3, 0.5, 0.7, 1])
        return (model.sample_par(500, at=[-1], key=1).s / 100 - 1).square().mean()

    x = torch.tensor([0.27, 0.22, 0.2, 1, 0.2, 0.02], dtype=F64, device=device, requires_grad=True)
    steps = 1e-7 * torch.eye(6, dtype=F64, device=device)
    bumped = torch.stack([price(x.detach() + step) - price(x.detach() - step) for step in steps]) / 2e-7
    torch.testing.assert_close(torch.autograd.grad(price(x), x)[0], bumped, rtol=1e-3, atol=1e-6)


def test_a_fit_refuses_a_batch_and_too_few_particles():
    with pytest.raises(ValueError, match="no batch"):
        HestonSlv.from_surface(ssvi, **HESTON | {"rho": [0, 0.5]}, mu=0.02, n=3)
    with pytest.raises(ValueError, match="particles"):
        HestonSlv.from_surface(ssvi, **HESTON, mu=0.02, n=3, particles=10)


def test_greeks_through_a_large_table_are_the_gradient_of_the_mean(device):
    volatilities, spot = quotes().to(device).requires_grad_(), torch.tensor(100.0, requires_grad=True)
    model = LocalVol(VolSurface(STRIKES, TIMES, volatilities), s0=spot, r=0.02, n=41, device=device)
    arguments = lambda s: (s.mean(1) - 100).relu(), 4096
    _, found = model.greeks(*arguments, [volatilities, spot], key=1)
    expected = torch.autograd.grad(model.expectation(*arguments, key=1).mean, [volatilities, spot])
    for greek, gradient in zip(found, expected, strict=True):
        torch.testing.assert_close(greek.mean.cpu().float(), gradient.cpu().float())
