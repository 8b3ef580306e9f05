"""Prices by the characteristic function, against published values, QuantLib, mixtures of Black and paths."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.distributions import AffineTransform, Exponential, LogNormal, Normal, TransformedDistribution

from torch_tensor0 import processes as ps
from torch_tensor0.finance import DiscountCurve, black_price, characteristic_function, vanilla

F64 = {"dtype": torch.float64}
HESTON = {"kappa": 1.5, "theta": 0.06, "sigma": 0.9, "rho": -0.7, "mu": 0.03, "v0": 0.03, "s0": 1.1}
BATES = {"lambda_": 0.8, "alpha": 0.09, "beta": 1.5, "sigma": 0.5, "rho": -0.6}
RELATIVE_JUMP = TransformedDistribution(LogNormal(-0.125, 0.25), AffineTransform(-1.0, 1.1))
MODELS = {
    ps.Gbm: {"mu": 0.05, "sigma": 0.3, "x0": 0.9},
    ps.GbmLog: {"r": 0.05, "r_f": 0.1, "sigma": 0.3},
    ps.Heston: HESTON,
    ps.HestonLog: {"b": 0.04, "kappa": 2.0, "theta": 0.05, "xi": 0.4, "rho": 0.3},
    ps.DoubleHeston: {"kappa1": 3.0, "theta1": 0.03, "sigma1": 0.6, "rho1": -0.8, "v1_0": 0.06, "mu": 0.02}
    | {"kappa2": 0.3, "theta2": 0.05, "sigma2": 0.2, "rho2": 0.2},
    ps.BatesSvj: BATES | {"nu": -0.15, "omega": 0.2, "mu": 0.04},
    ps.Bates1996: BATES | {"k": 0.1, "distribution": RELATIVE_JUMP, "r": 0.04, "r_f": 0.01, "v0": 0.02},
    ps.Hkde: {"mu": 0.03, "kappa": 2.0, "theta": 0.04, "sigma_v": 0.4, "rho": -0.5, "v0": 0.06}
    | {"lambda_": 2.0, "p_up": 0.3, "eta1": 9.0, "eta2": 5.0},
    ps.MjdLog: {"mu": 0.03, "sigma": 0.15, "lambda_": 2.0, "nu": -0.1, "omega": 0.15},
    ps.Merton: {
        "alpha": 0.05,
        "sigma": 0.2,
        "lambda_": 1.5,
        "theta": 0.02,
        "distribution": Normal(-0.1, 0.2),
    },
    ps.Kou: {"alpha": 0.05, "sigma": 0.1, "lambda_": 3.0, "theta": None, "x0": 0.1}
    | {"distribution": ps.DoubleExponential(0.3, 10.0, 5.0)},
    ps.LevyDiffusion: {"gamma_": 0.1, "sigma": 0.2, "lambda_": 1.5, "distribution": Normal(-0.1, 0.2)},
    ps.Vg: {"mu": -0.14, "sigma": 0.2, "nu": 0.4, "x0": 0.1},
    ps.Nig: {"theta": -0.14, "sigma": 0.2, "kappa": 0.4, "x0": 0.1},
    ps.Cgmy: {"c": 0.4, "lambda_plus": 9.0, "lambda_minus": 4.0, "alpha": 0.7, "j": 100.0},
}
GIVE_LOG_PRICES = (ps.Merton, ps.LevyDiffusion, ps.Vg, ps.Nig, ps.Cgmy)
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)


def doubles(values, device="cpu"):
    return torch.tensor(values, device=device, **F64)


def close(actual, expected, rtol, atol=0.0):
    expected = torch.as_tensor(expected, dtype=actual.dtype, device=actual.device)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


def time_value(process, strikes, t):
    """On a forward of 1."""
    calls, puts = (vanilla(process, strikes, t, kind, forward=1.0) for kind in ("call", "put"))
    return calls.minimum(puts)


def black_time_value(forward, strikes, variance):
    """The option that is out of the money on a forward of 1."""
    calls, puts = (black_price(forward, strikes, variance, 1.0, kind) for kind in ("call", "put"))
    return calls.where(strikes >= 1, puts)


# Andersen (2008), Broadie and Kaya (2006), QuantLib's tests, Kou (2002), and Fang and Oosterlee (2008).
@pytest.mark.parametrize(
    ("build", "rate", "t", "strikes", "expected"),
    [
        (
            lambda: ps.Heston(0.5, 0.04, 1, -0.9, 0, 2),
            0,
            10,
            [70, 100, 140],
            [35.8497697, 13.0846701, 0.2957744],
        ),
        (lambda: ps.Heston(2, 0.09, 1, -0.3, 0, 2), 0.05, 5, 100, 34.9997584),
        (
            lambda: ps.Merton(0, 0.25 * 0.75**0.5, 1, None, Normal(-(2**-7), 0.125), 2),
            0.08,
            0.5,
            100,
            8.954195,
        ),
        (lambda: ps.Kou(0, 0.16, 1, None, ps.DoubleExponential(0.4, 10, 5), 2), 0.05, 0.5, 98, 9.147317),
        (lambda: ps.Vg(-0.14, 0.12, 0.2, 2), 0.1, 1, 90, 19.099355),
    ],
)
def test_published_prices(build, rate, t, strikes, expected, device):
    discount = math.exp(-rate * t)
    close(discount * vanilla(build().to(device), strikes, t, forward=100 / discount), expected, 0, 5e-7)


@each_model
def test_prices_and_the_characteristic_function_are_those_of_the_paths(model, device):
    process = model(**MODELS[model], n=25, t=1.5, device=device, **F64)
    paths = process.sample_par(30_000, at=[8, 24], key=1)
    paths = paths[0] if isinstance(paths, tuple) else paths
    prices = (paths.exp() if issubclass(model, GIVE_LOG_PRICES) else paths).unsqueeze(-1)
    strikes, u, t = doubles([0.7, 1.0, 1.3], device), doubles([0.5, -2.0, 5.0], device), [[0.5], [1.5]]
    for samples, expected in (
        ((prices - strikes).relu(), vanilla(process, strikes, t)),
        ((strikes - prices).relu(), vanilla(process, strikes, t, "put")),
        ((1j * u * prices.log()).exp(), characteristic_function(process, u, t)),
    ):
        assert ((samples.mean(0) - expected).abs() < 4 * samples.std(0) / len(samples) ** 0.5).all()
    close(characteristic_function(process, -1j, t).real, vanilla(process, 0, t), 1e-12)


@pytest.mark.parametrize(
    "parameters",
    [
        (0.04, 0.5, 0.04, 1.0, -0.9),
        (0.01, 0.1, 0.2, 2.0, 0.8),
        (0.3, 15.0, 0.02, 3.0, -0.5),
        (0.04, 1, 0.09, 1e-3, 0.0),
    ],
)
def test_stressed_heston_against_quantlib(parameters):
    ql = pytest.importorskip("QuantLib")
    today = ql.Settings.instance().evaluationDate
    curve = ql.YieldTermStructureHandle(ql.FlatForward(today, 0.0, ql.Actual365Fixed()))
    model = ql.HestonModel(ql.HestonProcess(curve, curve, ql.makeQuoteHandle(1.0), *parameters))
    if parameters[3] > 0.01:
        engine = ql.AnalyticHestonEngine(model, 1e-12, 1_000_000)
    else:  # That engine does not converge.
        engine = ql.ExponentialFittingHestonEngine(model)

    def theirs(strike, days):
        option = ql.VanillaOption(
            ql.PlainVanillaPayoff(ql.Option.Call, strike), ql.EuropeanExercise(today + days)
        )
        option.setPricingEngine(engine)
        return option.NPV()

    strikes, days = [0.5, 0.95, 1.0, 1.1, 3.0], [2, 91, 1825, 18250]
    v0, *others = parameters
    ours = vanilla(ps.Heston(*others, 0.0, 2, v0=v0), strikes, np.array(days)[:, None] / 365)
    close(ours, [[theirs(strike, each) for strike in strikes] for each in days], 0, 1e-10)


@pytest.mark.parametrize(
    "process",
    [
        ps.Gbm(0.0, 0.25, 2),
        ps.Heston(2.0, 0.0625, 0.0, -0.7, 0.0, 2),
        ps.Heston(2.0, 0.0625, 1e-14, 1.0, 0.0, 2),
        ps.Heston(0.0, 0.0625, 0.0, 0.5, 0.0, 2),
    ],
)
def test_without_volatility_of_variance_the_wings_are_those_of_black(process, device):
    t = doubles([[1e-10], [1e-4], [1.0], [100.0]], device)
    strikes = (0.25 * t.sqrt() * doubles([-30, -8, -3, -0.1, 0, 1, 5, 12, 30], device)).exp()
    close(
        time_value(copy.deepcopy(process).to(device), strikes, t),
        black_time_value(1.0, strikes, 0.0625 * t),
        1e-8,
    )


@pytest.mark.parametrize(("strike", "t", "damping"), [(3.0, 0.1, 70), (0.01, 0.1, -24), (1e4, 2.0, 8)])
def test_the_wings_of_heston_against_a_damped_textbook_integral(strike, t, damping):
    kappa, theta, sigma, rho, v0 = (HESTON[name] for name in ("kappa", "theta", "sigma", "rho", "v0"))
    z = damping + 0.02j * (np.arange(100_000) + 0.5)
    b = kappa - rho * sigma * z
    d = np.sqrt(b * b - sigma**2 * z * (z - 1))
    g, decay = (b - d) / (b + d), np.exp(-d * t)
    of_level = kappa * theta * ((b - d) * t - 2 * np.log((1 - g * decay) / (1 - g)))
    exponent = (of_level + v0 * (b - d) * (1 - decay) / (1 - g * decay)) / sigma**2
    expected = 0.02 / np.pi * (np.exp(exponent) * strike ** (1 - z) / (z * (z - 1))).real.sum()
    assert expected < 1e-25
    close(time_value(ps.Heston(**HESTON, n=2), strike, t), expected, 1e-8)


@pytest.mark.parametrize(("sigma", "omega"), [(0.15, 0.1), (0.0, 0.1), (0.0, 0.02), (0.1, 0.0)])
def test_merton_against_its_series(sigma, omega):
    t, strikes = doubles([[1 / 365], [0.3], [20.0]]), doubles([0.2, 0.8, 1.0, 1.05, 3.0])
    counts = torch.arange(300, **F64).view(-1, 1, 1)
    weights = torch.distributions.Poisson(3 * t).log_prob(counts).exp()
    forwards = (counts * (omega**2 / 2 - 0.15) - 3 * t * math.expm1(omega**2 / 2 - 0.15)).exp()
    series = (weights * black_time_value(forwards, strikes, sigma**2 * t + omega**2 * counts)).sum(0)
    process = ps.MjdLog(0.0, sigma=sigma, lambda_=3.0, nu=-0.15, omega=omega, n=2)
    close(time_value(process, strikes, t), series, 1e-8, 1e-14)


@pytest.mark.parametrize("t", [1 / 365, 0.1, 5.0])
@pytest.mark.parametrize("model", [ps.Vg, ps.Nig])
def test_subordinated_models_against_a_mixture_over_their_clock(model, t):
    drift, sigma, nu, step = -0.14, 0.2, 0.5, 0.02
    clock = torch.arange(-70, 6, step, **F64).exp().unsqueeze(-1)
    if model is ps.Vg:
        log_density = torch.distributions.Gamma(doubles(t / nu), doubles(1 / nu)).log_prob(clock)
        growth = -t / nu * math.log1p(-nu * (drift + sigma**2 / 2))
    else:
        log_density = (t**2 / nu / (2 * math.pi * clock**3)).log() / 2 - (clock - t) ** 2 / (2 * nu * clock)
        growth = t / nu * (1 - math.sqrt(1 - 2 * nu * (drift + sigma**2 / 2)))
    # The density of variance gamma has a pole at the third strike.
    strikes = doubles([0.02, 0.9, math.exp(-growth), 1.0, 1.2, 20.0])
    prices = black_time_value((clock * (drift + sigma**2 / 2) - growth).exp(), strikes, sigma**2 * clock)
    at_rest = black_time_value(math.exp(-growth), strikes, 0.0)
    mixture = at_rest + step * (log_density.exp() * clock * (prices - at_rest)).sum(0)
    close(time_value(model(drift, sigma, nu, 2), strikes, t), mixture, 1e-8)


@pytest.mark.parametrize("alpha", [1e-9, 0.5, 1.0, 1.9])
def test_cgmy_against_the_integral_of_its_jumps(alpha):
    sizes = torch.arange(-300, 4, 0.02, **F64).exp()
    exponent = 0
    for w, rate in ((3j * sizes, 9.0), (-3j * sizes, 4.0)):
        centred = (w.expm1() - w).where(sizes > 1e-4, w * w * (1 / 2 + w / 6 + w * w / 24))
        exponent += 0.02 * (centred * (-rate * sizes).exp() * sizes**-alpha).sum()
    close(
        characteristic_function(ps.Cgmy(0.1, 9.0, 4.0, alpha, 2, 10), 3.0, 2.0), (0.2 * exponent).exp(), 1e-10
    )


@each_model
def test_every_derivative_matches_a_difference(model):
    names = [name for name, value in MODELS[model].items() if isinstance(value, float)]

    def prices(x):
        process = model(**MODELS[model] | dict(zip(names, x[2:], strict=True)), n=2)
        return vanilla(process, x[0] * doubles([0.8, 1.0, 30.0]), x[1]).log()

    x = doubles([1.05, 0.4, *[MODELS[model][name] for name in names]])
    differences = torch.stack(
        [prices(x + bump) - prices(x - bump) for bump in 1e-5 * torch.eye(len(x), **F64)]
    )
    close(torch.autograd.functional.jacobian(prices, x), differences.T / 2e-5, 1e-5, 1e-6)


@pytest.mark.parametrize("strike", [1.0, 4.0])
def test_second_derivatives_in_both_modes(strike, device):
    def ours(x):
        return vanilla(ps.Heston(0.0, 0.0, 0.0, 0.0, 0.0, 2, x[0], x[3] ** 2), x[1], x[2])

    x = doubles([1.0, strike, 0.5, 0.2], device)
    expected = torch.func.hessian(lambda x: black_price(*x))(x)
    close(torch.func.hessian(ours)(x), expected, 1e-8)
    close(torch.autograd.functional.hessian(ours, x), expected, 1e-8)


def test_at_expiry_and_at_a_strike_of_0_the_price_is_the_payoff():
    strikes = doubles([0.0, 0.5, 1.0, 2.0]).requires_grad_()
    for process, t in (
        (ps.Heston(**HESTON | {"s0": 1.0}, n=2), 0),
        (ps.Vg(-0.1, 0.2, 0.3, 2), 0),
        (ps.Gbm(0, 0, 2), 1),
    ):
        prices = vanilla(process, strikes, t)
        close(prices, [1, 0.5, 0, 0], 0, 1e-15 * t)
        close(torch.autograd.grad(prices.sum(), strikes)[0], [-1, -1, -0.5, 0], 0, 1e-12)


def test_the_batch_comes_first(device):
    sigmas, rhos = [0.3, 0.9], [-0.7, 0.0, 0.5]
    batch = ps.Heston(**HESTON | {"sigma": [[x] for x in sigmas], "rho": rhos}, n=2, device=device)
    strikes, t = np.array([0.9, 1.2, 9.0, 1.0]), [[2.0], [0.1], [2.0]]
    prices = vanilla(batch, strikes, t)
    assert prices.shape == characteristic_function(batch, strikes, t).shape == (2, 3, 3, 4)
    close(prices[1, 2, 1], vanilla(ps.Heston(**HESTON | {"rho": 0.5}, n=2), strikes, 0.1), 1e-8)
    assert vanilla(batch, [], 1).shape == (2, 3, 0)


@pytest.mark.parametrize(
    ("drift", "grid"),
    [
        (ps.PerStep([0.1, 0.3]), {"t": 2.0}),
        (ps.PerStep([0.1, 0.1, 0.3]), {"times": [0, 0.3, 1, 2]}),
        (lambda t: 0.1 + 0.2 * (t > 1).double(), {}),
        (DiscountCurve([1, 2], [math.exp(-0.1), math.exp(-0.4)]), {}),
    ],
)
def test_a_drift_that_changes_moves_only_the_forward(drift, grid, device):
    process = ps.Heston(**HESTON | {"mu": drift}, n=len(grid.get("times", "abc")), device=device, **grid)
    t, forward = [0.5, 1.0, 1.5, 2.0], 1.1 * np.exp([0.05, 0.1, 0.25, 0.4])
    close(vanilla(process, 1.2, t), vanilla(ps.Heston(**HESTON, n=2), 1.2, t, forward=forward), 1e-9)


def test_a_vanilla_is_a_control_for_an_asian(device):
    process = ps.Kou(**MODELS[ps.Kou] | {"sigma": [0.1, 0.3]}, n=13, device=device)

    def asian(x):
        return (x.exp().mean(-1) - 1).relu()

    control = (lambda x: (x[..., -1].exp() - 1).relu(), vanilla(process, 1.0, 1.0))
    plain = process.expectation(asian, 20_000, key=1)
    controlled = process.expectation(asian, 20_000, key=1, control=control)
    assert (controlled.stderr < 0.7 * plain.stderr).all()
    assert ((controlled.mean - plain.mean).abs() < 4 * plain.stderr).all()


@pytest.mark.parametrize("transform", ["vmap", "compile"])
def test_where_values_cannot_be_read(transform, device):
    process = ps.Vg(**MODELS[ps.Vg], n=2, device=device)

    def prices(t):
        return vanilla(process, 1.3, t)

    t = doubles([0.01, 2.0, -1.0], device)
    traced = (
        torch.func.vmap(prices)
        if transform == "vmap"
        else torch.compile(prices, fullgraph=True, backend="eager")
    )
    result = traced(t)
    close(result[:2], prices(t[:2]), 1e-8)
    assert result[2].isnan()


def moved_out_of_its_domain():
    process = ps.Heston(**HESTON | {"v0": torch.tensor([0.03, 0.03])}, n=2)
    process.v0[1] = -0.01
    return process


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ps.Bm(n=2), "process must be one of Gbm, .*got Bm"),
        (lambda: ps.Heston(**HESTON, n=2, pow="3/2"), "3/2"),
        (lambda: ps.Gbm(0.0, ps.PerStep([0.1, 0.2]), 3), "sigma changes with time"),
        (lambda: ps.Vg(lambda t: t, 0.2, 0.3, 3), "mu changes with time"),
        (lambda: ps.Gbm(0.0, 0.2, 3, ps.PerPath([1.0, 2.0])), "x0 is PerPath"),
        (lambda: ps.Gbm(ps.PerStep([0.1, 0.2]), 0.2, 3), "t must be within the grid"),
        (lambda: ps.Merton(0.0, 0.2, 1.0, None, Exponential(5.0), 2), "must be a Normal or"),
        (lambda: ps.Bates1996(**MODELS[ps.Bates1996] | {"distribution": Normal(0.0, 0.1)}, n=2), "lognormal"),
        (lambda: ps.Vg(1.0, 0.2, 2.0, 2), "finite mean"),
        (
            lambda: ps.MjdLog(0.0, sigma=0.0, lambda_=1.0, nu=-0.2, omega=0.0, n=2),
            "must settle.*strike = 0.9",
        ),
        (moved_out_of_its_domain, "v0 must be finite and at least 0"),
    ],
)
def test_what_cannot_be_priced_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vanilla(build(), 0.9, 2.0)


def test_the_forward_survives_a_variance_that_explodes_with_the_price():
    forwards = characteristic_function(ps.Heston(0.1, 0.2, 2.0, 0.9, 0.0, 2), -1j, [1, 20, 100])
    close(forwards, [1, 1, 1], 1e-12)


def test_a_moment_that_has_blown_up_is_refused():
    process = ps.Heston(0.5, 0.04, 1.0, 0.5, 0.0, 2)
    assert characteristic_function(process, [-3j], 0.5).real > 1
    with pytest.raises(ValueError, match=r"moment .* entry \[1\]"):
        characteristic_function(process, -3j, [0.5, 2.0])
