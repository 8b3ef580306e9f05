"""Models with many assets, forwards, factors, lags or knots run as arrays, and give what scalars give."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support.checks import parts
from support.models import text_of

from catalogue.markets import HESTON
from catalogue.wide import correlations, leverage_table, wide_example, wide_examples
from models.test_every_gradient import differences, differentiable, keeps_quantiles, moving
from torch_tensor0 import processes as p
from torch_tensor0.engine.autodiff._adjoint import adjoint
from torch_tensor0.engine.ir import _unrolling
from torch_tensor0.engine.ir._program import parse

WIDTH = 20
WIDE = list(wide_examples(WIDTH))
# Weighted sums of the paths that these models gave when each entry was a scalar of its own.
SEEDED = json.loads(Path(__file__).with_name("wide_paths.json").read_text())
every_wide_example = pytest.mark.parametrize("example", WIDE, ids=str)


def with_own_programs(example):
    """``example`` under a class of its own, as programs are cached by class."""
    return example._replace(model=type(example.model.__name__, (example.model,), {}))


@pytest.fixture
def no_unrolling():
    with patch.object(_unrolling, "_is_better_kept", return_value=True):
        yield


@every_wide_example
def test_a_seed_gives_the_paths_that_it_gave(device, example, no_unrolling):
    paths = with_own_programs(example).build(45, seed=2026, dtype="f64", device=device)(4)
    flat = [part.flatten().double().cpu() for part in parts(paths)]
    sums = [float(values @ torch.arange(len(values)).double().cos()) for values in flat]
    assert sums == pytest.approx(SEEDED[str(example)], rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("example", [e for e in WIDE if differentiable(e)], ids=str)
def test_gradients_are_those_of_differences(device, example, no_unrolling):
    paths, x = moving(with_own_programs(example), differentiable(example), device, m=5, n=25)

    def bounded(x):
        values = paths(x)
        return (values + torch.arange(values.shape[1], device=device)).sin().mean()

    direction = torch.rand_like(x)
    (gradient,) = torch.autograd.grad(bounded(x.requires_grad_()), x)
    torch.testing.assert_close(torch.func.jvp(bounded, (x,), (direction,))[1], gradient @ direction)
    if not keeps_quantiles(example):
        (slope,) = differences(lambda y: bounded(y * direction), x.new_zeros(1), 1e-6)
        torch.testing.assert_close(gradient @ direction, slope, rtol=1e-6, atol=1e-8)


def instructions(example):
    """Those of a step and its results, and of their adjoint."""
    text = text_of(example.build()).partition(";origin")[0]
    wrt = [place for place, port in enumerate(parse(text).inputs) if port.name in differentiable(example)]
    texts = [text, adjoint(text, tuple(wrt), (0,)).partition(";origin")[0]] if wrt else [text]
    return sum(each.count(";") for each in texts)


def test_programs_hardly_grow_with_the_width(no_unrolling):
    for narrow, wide in zip(wide_examples(20), wide_examples(60), strict=True):
        counts = [instructions(with_own_programs(example)) for example in (narrow, wide)]
        assert counts[1] < 1.5 * counts[0], str(narrow)


@pytest.mark.parametrize(
    ("name", "widest"),
    [("ARp", 128), ("VolterraSquareRoot-SumOfExponentials-implicit", 64), ("MultiGbm-exact", 12)],
)
def test_arrays_take_over_at_the_documented_width(name, widest):
    scalars, arrays = (text_of(wide_example(name, width).build()) for width in (widest, widest + 1))
    assert scalars.count(";") > 3 * arrays.count(";")


@pytest.mark.parametrize("name", ["MultiGbm-exact", "MultifactorHeston-qe", "Adg-xn"])
def test_supplied_noise_and_twins_reach_the_same_entries(name):
    def draws(example):
        twins = example.build(4, sampler="antithetic", dtype="f64").sample_par(4, key=1)
        process = example.build(4, dtype="f64")
        noise = torch.randn(3, *process.noise_shape, generator=torch.Generator().manual_seed(0))
        return twins, process.sample_par(3, noise=noise)

    example, found = wide_example(name, 3), []
    for is_kept in (False, True):
        with patch.object(_unrolling, "_is_better_kept", return_value=is_kept):
            found.append(draws(with_own_programs(example)))
    torch.testing.assert_close(*found)


def test_a_thousand_lags_follow_their_recursion(device):
    phi = torch.tensor(wide_example("ARp", 1024).values["phi"], dtype=torch.float64, device=device)
    x = p.ARp(phi.requires_grad_(), 0.1, 1100).sample_par(3, key=1)
    shocks = p.MAq([], 0.1, 1100, dtype="f64", device=device).sample_par(3, key=1)
    lags = torch.arange(1100, device=device)[:, None] - torch.arange(1100, device=device)
    filtering = torch.cat([phi.new_ones(1), -phi, phi.new_zeros(1100)])[lags.where(lags >= 0, -1)]
    expected = torch.linalg.solve_triangular(filtering, shocks.T, upper=False).T
    torch.testing.assert_close(x, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), phi) for each in (x, expected)))


def test_each_spot_volatility_and_correlation_of_a_basket_has_its_gradient(device):
    values = wide_example("MultiGbm-exact", 40).values
    leaves = [
        torch.tensor(values[name], dtype=torch.float64, device=device) for name in ("x0", "sigma", "rho")
    ]
    x0, sigma, rho = (leaf.requires_grad_() for leaf in leaves)
    z = torch.randn(70, 40, 6, dtype=torch.float64, device=device)
    found = p.MultiGbm(0.03, sigma, rho, 7, x0).sample_par(70, noise=z)[..., 1:]
    shocks = torch.linalg.cholesky((rho + rho.T) / 2) @ z * sigma[:, None] / 6**0.5
    expected = x0[:, None] * (((0.03 - sigma**2 / 2) / 6)[:, None] + shocks).cumsum(-1).exp()
    torch.testing.assert_close(found, expected)
    payoffs = [(each.mean((1, 2)) - 1).relu().mean() for each in (found, expected)]
    torch.testing.assert_close(*(torch.autograd.grad(payoff, leaves) for payoff in payoffs))


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (7, 1), (20, 100)])
def test_each_entry_of_a_leverage_table_has_its_gradient(device, shape):
    table = [torch.tensor(x, dtype=torch.float64, device=device) for x in leverage_table(*shape).values()]
    spots, times, values = table[0], table[1], table[2].requires_grad_()
    z = torch.randn(200, 2, 12, dtype=torch.float64, device=device)
    given = HESTON | {"rho": 0.0, "eta": 0.7, "n": 13, "scheme": "euler"}
    found = p.HestonSlv(**given, leverage=(spots, times, values)).sample_par(200, noise=z)

    def shares(knots, x):
        """The weight of each knot at each of ``x``."""
        rows = [np.interp(x, knots.cpu(), unit) for unit in np.eye(len(knots))]
        return torch.tensor(np.stack(rows, -1), device=device)

    h, s = HESTON["t"] / 12, found.s[:, 0].detach()
    for step in range(12):
        row, v = shares(times, step * h) @ values, found.v[:, step].detach()
        ramps = ((s[:, None] - spots[:-1]) / spots.diff()).clamp(0, 1)
        volatility = (row[0] + ramps @ row.diff()) * (v * h).sqrt()
        s = s * (HESTON["mu"] * h - volatility**2 / 2 + volatility * z[:, 1, step]).exp()
    torch.testing.assert_close(found.s[:, -1], s)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sin().sum(), values) for each in (found.s[:, -1], s))
    )


def test_too_large_a_leverage_table_is_refused():
    table = torch.arange(4096.0), torch.arange(513.0), torch.ones(513, 4096)
    with pytest.raises(ValueError, match="leverage has 513 x 4096 values, but a table holds at most"):
        p.HestonSlv(**HESTON, eta=0.7, leverage=table, n=5)


def test_a_rate_that_overflows_leaves_the_earlier_ones_alone(device):
    given = {"tenor": np.linspace(0, 5, 21), "sigma": 0.2, "n": 5, "corr": correlations(20), "device": device}
    usual, overflowing = (
        p.Lmm(l0=[0.03] * 19 + [last], **given).sample_par(9, key=1) for last in (0.03, 3e38)
    )
    assert overflowing[:, -1].isinf().any()
    torch.testing.assert_close(overflowing[:, :-1], usual[:, :-1])


OF_A_BASKET = {
    "mean": lambda point: point.x.mean(),
    "worst": lambda point: (point.x / point.x0).amin(),
    "doubled": lambda point: (2 * point.x)[-1] + (point.x + point.sigma)[1],
    "weighted": lambda point: point.x[:2] @ point.x.new_tensor([0.3, 0.7]) * point.t,
    "by entries": lambda point: sum(point.x[1:]) - point.x[0],
    "ties": lambda point: (point.x == point.x0).sum(),
}


@pytest.mark.parametrize("width", [3, 40])
def test_a_statistic_of_a_vector_means_what_it_means_in_pytorch(device, width):
    example = wide_example("MultiGbm-exact", width)
    leaves = {name: torch.tensor(example.values[name]).double().to(device) for name in ("x0", "sigma")}
    wrt = [leaf.requires_grad_() for leaf in leaves.values()]
    statistics = {f"sum{place}": p.RunningSum(of) for place, of in enumerate(OF_A_BASKET.values())}
    statistics["moves"] = p.Accumulator(lambda total, a, b: total + (b.x - a.x).square().sum())
    process = example.build(4, **leaves, statistics=statistics)
    x, *found = process.sample_par(3, key=1)

    def along(of, path):
        points = [SimpleNamespace(x=row, t=t, **leaves) for row, t in zip(path.T, process.times, strict=True)]
        return torch.stack([of(point) for point in points]).cumsum(0).double()

    expected = [torch.stack([along(of, path) for path in x]) for of in OF_A_BASKET.values()]
    expected.append(x.diff(prepend=x[..., :1]).square().sum(1).cumsum(-1))
    torch.testing.assert_close(found, expected)
    losses = [torch.stack(each).sin().sum() for each in (found, expected)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, wrt, retain_graph=True) for loss in losses))


def test_the_program_of_a_mean_over_assets_does_not_grow_with_them():
    examples = [wide_example("MultiGbm-exact", width) for width in (30, 100)]
    texts = [text_of(each.build(statistics={"a": p.RunningMean(OF_A_BASKET["mean"])})) for each in examples]
    assert texts[0].count(";") == texts[1].count(";")


CAPTURED = torch.ones(3)


@pytest.mark.parametrize(
    ("of", "message"),
    [
        ("x", "is of 3 rows"),
        (lambda point: point.x[1:], "is of 2 rows"),
        (lambda point: 2 * point.x, "is of 3 rows"),
        (lambda point: (point.x * CAPTURED).sum(), "statistic a cannot be traced.\nOn tensors: .*captured"),
        (lambda point: max(point.x), "statistic a cannot be traced.\nOn tensors: .*reads the value"),
    ],
)
def test_a_statistic_that_is_not_one_traced_value_is_refused(of, message):
    with pytest.raises(ValueError, match=message):
        wide_example("MultiGbm-exact", 3).build(statistics={"a": p.RunningSum(of)}).sample()


def test_a_statistic_of_a_vector_is_traced_inside_compile_and_vmap(fresh_compiler):
    rho, sigma = torch.tensor(correlations(3)), torch.tensor([0.1, 0.2, 0.3])

    def basket(sigma):
        statistics = {"a": p.RunningMean(lambda point: point.x @ torch.tensor([0.5, 0.3, 0.2]))}
        return p.MultiGbm(0.0, sigma, rho, 4, 1.0, statistics=statistics)

    def average(process):
        return process.sample_par(2, key=1).a

    expected = average(basket(sigma))
    compiled = torch.compile(average, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(basket(sigma)), expected)
    torch.testing.assert_close(torch.vmap(lambda x: average(basket(x)))(sigma[None])[0], expected)
