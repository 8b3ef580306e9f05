"""Black's and Bachelier's prices and their inverses, against mpmath."""

import itertools
import math

import numpy as np
import pytest
import torch

from torch_tensor0.finance import bachelier_price, black_price, implied_volatility

mp = pytest.importorskip("mpmath")
PRICES = {"black": black_price, "bachelier": bachelier_price}
each_model = pytest.mark.parametrize("model", PRICES)


def exact(model, forward, strike, t, volatility, kind="call"):
    forward, strike, sign = mp.mpf(forward), mp.mpf(strike), 1 if kind == "call" else -1
    deviation = mp.sqrt(t) * volatility
    if model == "bachelier":
        d = sign * (forward - strike) / deviation
        return deviation * (d * mp.ncdf(d) + mp.npdf(d))
    d = mp.log(forward / strike) / deviation + deviation / 2
    return sign * (forward * mp.ncdf(sign * d) - strike * mp.ncdf(sign * (d - deviation)))


def doubles(values, device="cpu"):
    return torch.tensor(values, dtype=torch.float64, device=device)


@each_model
@pytest.mark.parametrize(("kind", "side"), [("call", 1), ("put", -1)])
def test_the_wings_keep_their_digits(model, kind, side, device):
    deviations = [1e-12, 1e-6, 1e-3, 0.03, 0.0999, 0.1001, 0.4, 0.99, 1.01, 1.4, 3, 7]
    distances = [0, 1e-6, 0.03, 0.2, 0.4, 0.6, 0.8, 1, 1.5, 2, 3, 5, 10, 20, 30, 36.8]
    cases = [
        (100 * math.exp(side * a * s) if model == "black" else 100 + side * a * s, s)
        for s, a in itertools.product(deviations, distances)
    ]
    with mp.workdps(60):
        expected = doubles([float(exact(model, 100, strike, 1, s, kind)) for strike, s in cases], device)
    strikes, volatilities = doubles(cases, device).T
    strikes, volatilities, expected = (x[expected > 1e-307] for x in (strikes, volatilities, expected))
    assert expected.min() < 1e-300
    prices = PRICES[model](100, strikes, 1, volatilities, kind)
    torch.testing.assert_close(prices, expected, rtol=2e-12, atol=0)
    implied = implied_volatility(expected, 100, strikes, 1, kind, model=model)
    torch.testing.assert_close(implied, volatilities, rtol=3e-14, atol=0)


@each_model
def test_in_the_money_the_inverse_is_as_good_as_the_price(model):
    strikes, volatility = doubles([30.0, 50, 80, 99]), 0.2 if model == "black" else 12.0
    with mp.workdps(40):
        prices = doubles([float(exact(model, 100, strike, 1, volatility)) for strike in strikes.tolist()])
    torch.testing.assert_close(PRICES[model](100, strikes, 1, volatility), prices, rtol=1e-14, atol=0)
    vega = torch.func.jacrev(lambda v: PRICES[model](100, strikes, 1, v))(doubles(volatility))
    assert (
        (implied_volatility(prices, 100, strikes, 1, model=model) - volatility).abs() * vega
        < 100 * 4 * 2.0**-52
    ).all()


@each_model
@pytest.mark.parametrize("point", [(1, 1, 2, 0.3), (1, 1, 1, 0.01), (1, 3, 0.5, 0.2), (1.2, 1, 4, 1.5)])
def test_two_orders_of_derivatives_in_both_modes(model, point):
    def price(x):
        return PRICES[model](*x)

    def round_trip(x):
        return implied_volatility(price(x), *x[:3], model=model)

    with mp.workdps(40):
        units = np.eye(4, dtype=int)
        second = [
            [float(mp.diff(lambda *x: exact(model, *x), point, (a + b).tolist())) for a in units]
            for b in units
        ]
    x = doubles(point)
    for mode in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(
            mode(mode(price))(x), doubles(second), rtol=1e-9, atol=1e-13 * np.abs(second).max()
        )
        torch.testing.assert_close(mode(round_trip)(x), doubles([0, 0, 0, 1]), rtol=0, atol=1e-12)
        assert mode(mode(round_trip))(x).abs().max() < 1e-9


@each_model
@pytest.mark.parametrize(("t", "volatility"), [(0.0, 0.2), (4.0, 0.0), (0.0, 0.0)])
def test_without_variance_the_price_is_the_payoff(model, t, volatility):
    inputs = [doubles([x] * 4).requires_grad_() for x in (1.0, t, volatility)]
    price = PRICES[model](inputs[0], [0, 0.5, 1, 2], *inputs[1:])
    delta, theta, vega = torch.autograd.grad(price.sum(), inputs)
    assert price.tolist() == [1, 0.5, 0, 0]
    assert delta.tolist() == [1, 1, 0.5, 0]
    assert theta.tolist() == [0] * 4
    assert vega.tolist() == pytest.approx([0, 0, math.sqrt(t / 2 / math.pi), 0])
    assert implied_volatility(price[1:], 1, [0.5, 1, 2], 1, model=model).tolist() == [0] * 3


def test_a_huge_volatility_gives_the_upper_bound():
    assert black_price(2, 3, 1, [100, 1e6]).tolist() == [2, 2]
    assert black_price(0, [0, 3], 1, 0.2, "put").tolist() == [0, 3]


def test_arguments_of_any_type_broadcast(device):
    table = black_price(100, np.array([110, 100, 90])[::-1], [[1], [2]], np.float32(0.25))
    assert (table.shape, table.dtype) == ((2, 3), torch.float64)
    single = black_price(torch.tensor(100.0, device=device), range(90, 111, 10), [[1], [2]], 0.25)
    torch.testing.assert_close(single, table.to(device, torch.float32), rtol=0, atol=0)
    rounded = black_price(torch.tensor(100.0), 0.1, 1, 0.01)
    assert implied_volatility(rounded - 1e-5, 100, 0.1, 1) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: implied_volatility([12, 9], 100, 90, 1),
            r"intrinsic value, but price = 9.0, .* entry \[1\]",
        ),
        (lambda: implied_volatility(-1e-20, 100, 110, 1), "intrinsic value"),
        (lambda: implied_volatility([[5, 95]], 100, 90, 1, "put"), r"below the strike.* entry \[0, 1\]"),
        (lambda: implied_volatility(5, 100, 100, 0), "t must be above 0"),
        (lambda: implied_volatility(math.nan, 100, 100, 1), "price must be finite"),
        (lambda: implied_volatility(1, -1, 1, 1), "bachelier"),
        (lambda: implied_volatility(1, 1, 1, 1, model="normal"), "model must be"),
        (lambda: black_price(1, 1, 1, -0.2), "volatility = -0.2"),
        (lambda: torch.func.grad(lambda t: black_price(1, 1, t, 0.2))(doubles(-1.0)), "t = -1.0"),
        (lambda: black_price(1, [1, 2], [1, 2, 3], 0.2), r"strike \(2,\), t \(3,\)"),
        (lambda: bachelier_price(1, 1, 1, 0.2, "Call"), "kind must be"),
        (lambda: black_price(np.ma.masked_less([1, -1], 0), 1, 1, 0.2), "forward has masked"),
        (lambda: black_price("1", 1, 1, 0.2), "forward must be a real number"),
    ],
)
def test_bad_terms_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "transform",
    [torch.func.vmap, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")],
    ids=["vmap", "compile"],
)
def test_a_bad_price_that_cannot_be_read_gives_nan(transform, device):
    def repriced(price):
        return black_price(100, 90, 2, implied_volatility(price, 100, 90, 2))

    prices = doubles([12, 9, 101], device).requires_grad_()
    result = transform(repriced)(prices)
    torch.testing.assert_close(result, doubles([12, math.nan, math.nan], device), equal_nan=True)
    assert torch.autograd.grad(result[0], prices)[0][0].item() == pytest.approx(1)
