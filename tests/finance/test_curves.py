"""Discount curves by themselves, and as the rates of the catalogue's models."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn

from catalogue.table import EXAMPLES
from torch_tensor0 import processes as p
from torch_tensor0.finance import DiscountCurve

TIMES = [0.1, 0.35, 0.5, 1.3, 2.0]
# The forward rate jumps between -3% and 22%.
DISCOUNTS = [0.995, 0.96, 0.9643, 0.81, 0.8]
UNEVEN = [0.0, 0.05, 0.5, 0.51, 1.9, 2.5]
F64 = {"dtype": torch.float64}


def expected(t, times=TIMES, discounts=DISCOUNTS):
    """The discount factors by NumPy's interpolation, with a far point on the last line."""
    logs = np.log([1.0, *discounts])
    knots = np.array([0.0, *times])
    far = logs[-1] + 100 * (logs[-1] - logs[-2]) / (knots[-1] - knots[-2])
    t = t.cpu().numpy() if isinstance(t, torch.Tensor) else t
    return torch.as_tensor(np.exp(np.interp(t, [*knots, knots[-1] + 100], [*logs, far])))


def assert_close(actual, wanted, tolerance=1e-12):
    torch.testing.assert_close(actual.cpu(), wanted.cpu(), rtol=tolerance, atol=tolerance)


def reopened(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=isinstance(value, DiscountCurve))


@pytest.mark.parametrize("start", [0, 1])
def test_a_curve_is_quantlibs(start):
    ql = pytest.importorskip("QuantLib")
    today, days = ql.Date(2, 1, 2025), np.array([0, 30, 200, 365, 900])
    discounts = [1.0, 1.001, 0.97, 0.96, 0.85]
    theirs = ql.DiscountCurve([today + int(day) for day in days], discounts, ql.Actual365Fixed())
    theirs.enableExtrapolation()
    ours, t = DiscountCurve(days[start:] / 365, discounts[start:]), np.linspace(0, 4, 41)
    assert_close(ours.discount(t), torch.tensor([theirs.discount(each) for each in t], **F64))
    forwards = [theirs.forwardRate(each, each + 1e-3, ql.Continuous).rate() for each in t]
    assert_close(ours.forward(t), torch.tensor(forwards, **F64), 1e-9)


def test_shapes_and_dtypes(device):
    rows = torch.tensor([DISCOUNTS, np.square(DISCOUNTS).tolist()], device=device, **F64)
    t = torch.tensor([[0.0, 0.2, 3.0]], **F64)
    assert_close(DiscountCurve(TIMES, rows).discount(t), torch.stack([expected(t), expected(t) ** 2]))
    assert DiscountCurve(TIMES, rows[:1]).forward(1).shape == (1,)
    curve = DiscountCurve(TIMES, DISCOUNTS)
    assert curve.discount(t.to(device)).device == rows.device
    dtypes = [curve.discount(each).dtype for each in (1, [1, 2], np.ones(2), t.float(), t)]
    assert dtypes == [torch.float64, torch.get_default_dtype(), torch.float64, torch.float32, torch.float64]
    assert DiscountCurve(TIMES, rows).discount(np.ones(2, np.float32)).dtype == torch.float32
    assert curve.discount(torch.tensor(-1.0)).isnan()


def test_pandas_columns():
    pandas = pytest.importorskip("pandas")
    series = pandas.Series(DISCOUNTS, index=TIMES)
    assert_close(DiscountCurve(series.index, series).double().discount(series.index), expected(TIMES))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DiscountCurve([1, 2], [0.9]), r"times has shape \(2,\) and discounts \(1,\)"),
        (lambda: DiscountCurve([2, 1], [0.9, 0.8]), "times must be at least 0 and rise"),
        (lambda: DiscountCurve([0], [1]), "to a finite time above 0"),
        (lambda: DiscountCurve([1, 2], [0.9, 0.0]), "discounts must be"),
        (lambda: DiscountCurve([0, 1], [0.03, 0.04]), "time 0 a discount of 1"),
        (lambda: DiscountCurve([1], [0.9]).discount([-1, 1]), "t must be at least 0"),
        (lambda: DiscountCurve([1], [0.9]) / 0.02, "only with another curve"),
        (lambda: p.Gbm(0.0, DiscountCurve([1], [0.9]), 3), "sigma is a DiscountCurve.*can be mu"),
        (lambda: p.Vasicek(1.0, DiscountCurve([1], [0.9]), 0.1, 3), "mu is a DiscountCurve"),
        (lambda: p.HullWhite(DiscountCurve([1], [0.9]), 0.1, 0.1, 3), "use HullWhite.from_curve"),
        (lambda: p.Sde(DiscountCurve([1], [0.9]), 0.1, 1.0, 3), "drift is a DiscountCurve.*params"),
        (lambda: p.Cheyette(0.0, 0.1, DiscountCurve([1], [0.9]), 3), "sigma is a DiscountCurve.*can be f0"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("grid", [{"n": 4, "t": 2.4}, {"n": 6, "times": UNEVEN}])
def test_a_price_grows_to_its_forward_on_any_grid(grid, device):
    rates, dividends = DiscountCurve(TIMES, DISCOUNTS), DiscountCurve([0, 0.7, 1], [1, 0.97, 0.969])
    common = {"sigma": 0.0, "device": device, **grid, **F64}
    for process in p.Gbm(rates / dividends, **common), p.GbmLog(r=rates, r_f=dividends, **common):
        forwards = expected(process.times, [0.7, 1], [0.97, 0.969]) / expected(process.times)
        assert_close(process.sample(), forwards)
        assert_close(reopened(process).sample(), forwards)
    assert_close((rates * dividends / rates).discount(np.ones(1)), torch.tensor([0.969], **F64))


def test_each_asset_has_a_curve_of_its_own(device):
    rates, dividends = DiscountCurve(TIMES, DISCOUNTS), DiscountCurve([1], [[0.9], [0.8]])
    process = p.MultiGbm(
        [rates / dividends, rates], 0.0, np.eye(2), 6, 1.0, times=UNEVEN, device=device, **F64
    )
    for each in process, reopened(process):
        prices = each.sample().cpu() * expected(UNEVEN)
        assert_close(prices[1, 0], 0.8 ** torch.tensor(UNEVEN, **F64))
        assert_close(prices[:, 1], torch.ones(2, 6, **F64))
    with pytest.raises(ValueError, match="mu lists 3 curves, but has 2 components"):
        p.MultiGbm([rates] * 3, 0.2, np.eye(2), 6, 1.0)
    with pytest.raises(ValueError, match="mu lists 2 curves, but takes one"):
        p.Gbm([rates] * 2, 0.2, 6)


def rates_of(example):
    arguments = example.model.__arguments__.by_name
    return [name for name in example.values if name in arguments and arguments[name].is_rate]


WITH_RATES = {example.model: example for example in reversed(EXAMPLES) if rates_of(example)}


@pytest.mark.parametrize("example", WITH_RATES.values(), ids=str)
def test_a_flat_curve_is_its_rate_in_every_model(example, device):
    rates = dict(zip(rates_of(example), (0.07, 0.02), strict=False))
    curves = {name: DiscountCurve([0.3], [math.exp(-0.3 * rate)]) for name, rate in rates.items()}
    flat, curved = (example.build(5, device=device, **given, **F64) for given in (rates, curves))
    torch.testing.assert_close(curved.sample_par(4, key=1), flat.sample_par(4, key=1), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda r: p.Heston(2.0, 0.04, 0.5, -0.7, r, 5, t=1.7, **F64),
        lambda r: p.RoughBergomi(0.1, 1.9, r, -0.9, 5, v0=0.2, t=1.7, **F64),
        lambda r: p.RlBlackScholes(0.2, 1.0, r, 0.3, 5, t=1.7, **F64),
        lambda r: p.Fgbm(0.7, r, 0.3, 5, t=1.7, **F64),
    ],
)
def test_a_curve_scales_each_path_by_its_growth(make):
    curved, flat = make(DiscountCurve(TIMES, DISCOUNTS)).sample_par(3, key=1), make(0.0).sample_par(3, key=1)
    curved, flat = getattr(curved, "s", curved), getattr(flat, "s", flat)
    assert_close(curved * expected(np.linspace(0, 1.7, 5)), flat)


def test_models_of_forward_rates_start_from_its_bonds():
    curve, maturities = DiscountCurve(TIMES, DISCOUNTS), np.array([0.2, 1.0, 7.0])
    assert_close(p.Cheyette(curve, 0.1, 0.01, 3, **F64).zero_bond(0, maturities, 0, 0), expected(maturities))
    assert_close(p.Hjm(sigma=0.01, n=4, f0=curve, t=1.7, **F64).sample().p[0], expected(1.7))
    rates = p.HoLee(0.0, 5, curve, t=2.0, **F64)
    assert_close(rates.sample(), curve.forward(rates.times))


def test_a_parameter_of_an_sde():
    params = {"r": DiscountCurve(TIMES, DISCOUNTS)}
    integral = p.Sde(lambda t, x, r: r, lambda t, x, r: 0.0, n=4, x0=0.0, t=2.4, params=params, **F64)
    assert_close(copy.deepcopy(integral).sample(), -expected(integral.times).log())


def test_a_batch_of_curves_and_of_horizons():
    curve = DiscountCurve(TIMES, np.array([[DISCOUNTS], [np.square(DISCOUNTS)]]))
    ends = p.Gbm(curve, 0.0, 3, t=[0.4, 1.0, 3.0], **F64).sample()[..., -1]
    assert_close(1 / ends, torch.stack([expected([0.4, 1.0, 3.0]) ** power for power in (1, 2)]))


def test_a_process_follows_an_optimiser_and_its_state_dict(device):
    discounts = nn.Parameter(torch.tensor([1.0, 0.9, 0.8], device=device, **F64))
    dividends = DiscountCurve([1], [0.99])
    process = p.Gbm(DiscountCurve([0, 1, 2], discounts) / dividends, 0.0, 3, t=2.0)
    assert [id(each) for each in process.parameters()] == [id(discounts)]
    optimiser = torch.optim.SGD(process.parameters(), 0.01)
    for _ in range(2):
        optimiser.zero_grad()
        process.sample().sum().backward()
        optimiser.step()
    assert discounts[0] == 1
    assert discounts[1] > 0.92
    assert_close(process.sample(), 0.99 ** torch.arange(3.0, **F64) / discounts.cpu())
    rates = DiscountCurve([0, 1, 3], [1, 1, 1])
    other = p.Gbm(rates / DiscountCurve([2], [1]), 0.0, 3, t=2.0, **F64)
    other.load_state_dict(process.state_dict())
    assert_close(other.sample(), process.sample())
    assert rates.discount(1) == 1


def test_a_curve_is_stored_with_a_version():
    curve = DiscountCurve(TIMES, DISCOUNTS) / DiscountCurve([1, 2], [torch.tensor(0.5), 0.25])
    assert reopened(curve).discount(0.7) == curve.discount(0.7)
    assert_close(curve.discount(0.7), expected(0.7) * 2**0.7)
    other = DiscountCurve(range(1, 6), np.ones(5)) / DiscountCurve([1, 3], [1, 1])
    other.load_state_dict(curve.state_dict())
    assert other.discount(0.7) == curve.discount(0.7)
    with pytest.raises(ValueError, match="format version 2"):
        other.__setstate__(curve.__getstate__() | {"version": 2})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bucketed_rho_in_the_kernel(dtype, device):
    discounts = torch.tensor(DISCOUNTS, dtype=dtype, device=device, requires_grad=True)
    curve = DiscountCurve(TIMES, discounts)
    process = p.Gbm(curve, 0.2, 4, t=1.5)

    def call(x):
        return (x[:, -1] - 1.2).relu() * curve.discount(1.5)

    payoffs = [
        call,
        lambda x: (x * curve.discount(process.times)).sum(1),
        lambda x: x[:, 1:] @ curve.discount([0.5, 1.0, 1.5]),
        lambda x: curve.discount(x[:, -1]),
    ]
    assert [process.device_fallback(payoff) for payoff in payoffs] == [None] * 4
    _, (rho,) = process.greeks(call, 50_000, [discounts], key=1)
    exact = discounts.detach().cpu().double().requires_grad_()
    strike = 1.2 * exact[3] ** (5 / 7) * exact[4] ** (2 / 7)
    d = -strike.log() / math.sqrt(0.06) + math.sqrt(0.06) / 2
    (torch.special.ndtr(d) - strike * torch.special.ndtr(d - math.sqrt(0.06))).backward()
    assert ((rho.mean.cpu() - exact.grad).abs() <= 4 * rho.stderr.cpu() + 1e-6).all()
    assert rho.stderr.max() < 0.01


def test_a_payment_that_never_comes_has_no_slope():
    discounts = torch.tensor([0.9, 0.8], requires_grad=True)
    DiscountCurve([1, 2], discounts).discount(torch.tensor([1.0, math.inf])).sum().backward()
    torch.testing.assert_close(discounts.grad, torch.tensor([1.0, 0.0]))


def test_a_process_on_a_curve_compiles():
    discounts = torch.tensor(DISCOUNTS, **F64)
    process = p.Gbm(DiscountCurve(TIMES, discounts), 0.2, 4)
    compiled = torch.compile(lambda: process.sample_par(3, key=1), backend="aot_eager", fullgraph=True)
    assert_close(compiled(), process.sample_par(3, key=1))
