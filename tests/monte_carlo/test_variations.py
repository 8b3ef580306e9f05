"""Statistics, uneven grids, and parameters that vary, against the stored paths and closed forms."""

import math
import pickle

import numpy as np
import pytest
import torch
from support.checks import assert_mean, parts

from catalogue.table import DEFAULTS, example_of
from torch_tensor0 import processes as p

GRID = [0.0, 0.05, 0.3, 0.35, 1.0, 1.5]
COMMON = [p.Gbm, p.Ou, p.Cir, p.Vasicek, p.Heston, p.Sabr, p.Merton, p.Bates1996, p.HullWhite, p.Sde]


def tracked(level):
    return {
        "total": p.RunningSum(),
        "mean": p.RunningMean("s"),
        "high": p.RunningMax("v"),
        "low": p.RunningMin(lambda q: q.s / q.s0),
        "area": p.TimeIntegral("v"),
        "moves": p.Accumulator(
            lambda total, a, b: total + b.weight * (b.s - a.s) ** 2 * b.t,
            lambda q: q.v,
            params={"weight": level},
        ),
    }


@pytest.mark.parametrize("grid", [{"t": 1.5}, {"times": GRID}], ids=["even", "uneven"])
def test_statistics_and_their_gradients_are_those_of_the_stored_paths(device, grid):
    x = torch.tensor([0.04, 1.1, 0.7], dtype=torch.float64, device=device, requires_grad=True)
    heston = p.Heston(2.0, x[0], 0.3, -0.7, 0.05, 6, s0=x[1], statistics=tracked(x[2]), **grid)
    paths, times = heston.sample_par(50, key=1), heston.times
    s, v = p.Heston(2.0, x[0], 0.3, -0.7, 0.05, 6, s0=x[1], **grid).sample_par(50, key=1)
    expected = (
        s,
        v,
        s.cumsum(1),
        s.cumsum(1) / torch.arange(1, 7, device=device),
        v.cummax(1).values,
        (s / x[1]).cummin(1).values,
        torch.nn.functional.pad(torch.cumulative_trapezoid(v, times), (1, 0)),
        torch.cat([v[:, :1], x[2] * s.diff() ** 2 * times[1:]], 1).cumsum(1),
    )
    assert paths._fields == ("s", "v", *tracked(1))
    torch.testing.assert_close(tuple(paths), expected)
    torch.testing.assert_close(
        tuple(heston.sample_par(50, key=1, at=[-1])), tuple(part[:, -1:] for part in expected)
    )
    gradients = (
        torch.autograd.grad(sum(part.sin().sum() for part in found), x, retain_graph=True)
        for found in (paths, expected)
    )
    torch.testing.assert_close(*gradients)
    assert (
        pickle.loads(pickle.dumps(heston.to("cpu").requires_grad_(False).sample(key=1)._make(range(8)))).moves
        == 7
    )


def test_first_passage_is_a_time_or_infinity_and_refuses_a_derivative(device):
    sigma, levels = (
        torch.tensor(0.4, device=device, requires_grad=True),
        torch.tensor([[1.0], [1.2]], device=device),
    )
    statistics = {
        "up": p.FirstPassage(level=levels[:, 0]),
        "down": p.FirstPassage("x", level=0.9, direction="down"),
    }
    gbm = p.Gbm(0.0, sigma, 9, statistics=statistics)
    x, up, down = gbm.sample_par(200, key=1)
    for found, is_past in ((up, x >= levels[..., None]), (down, x <= 0.9)):
        assert torch.equal(found, gbm.times.where(is_past, math.inf).cummin(-1).values)
    assert torch.autograd.grad(x.sum(), sigma, retain_graph=True)[0].isfinite()
    with pytest.raises(NotImplementedError, match="respect to sigma"):
        up.clamp(max=1).sum().backward()


def test_an_exact_scheme_stays_exact_on_an_uneven_grid(device):
    times = torch.tensor(GRID, dtype=torch.float64)
    x = p.Ou(2.0, 0.0, 0.5, 6, x0=1.0, times=GRID, device=device, dtype="f64").sample_par(40_000, key=1)
    assert_mean(x, (-2 * times).exp(), 1e-12)
    assert_mean((x - (-2 * times.to(device)).exp()) ** 2, 0.25 * (1 - (-4 * times).exp()) / 4, 1e-12)
    rate = p.HullWhite(
        lambda t: 2 * t, 1e-9, 0.0, 6, x0=0.0, times=[GRID, np.array(GRID) * 2], device=device, dtype="f64"
    )
    torch.testing.assert_close(rate.sample(), rate.times**2)


def test_curves_give_the_integrated_drift_and_variance(device):
    steps = torch.tensor([0.1, 0.5, 0.2, 0.4, 0.3], dtype=torch.float64, device=device)
    x = p.Gbm(lambda t: 0.2 * t, p.PerStep(steps), 6, times=GRID).sample_par(40_000, at=[-1], key=1)[:, 0]
    variance = (steps.cpu() ** 2 @ torch.tensor(GRID).diff().double()).item()
    assert_mean(
        torch.stack([x, (x.log() - 0.225 + variance / 2) ** 2], -1), torch.tensor([math.exp(0.225), variance])
    )


@pytest.mark.parametrize("scheme", ["euler", "qe"])
def test_gradients_reach_curves_grids_and_values_per_path(device, scheme):
    def paths(theta, times, s0, v0, sigma):
        grid = torch.nn.functional.pad(times, (1, 0))
        heston = p.Heston(
            2.0,
            p.PerStep(theta),
            sigma,
            -0.5,
            0.0,
            4,
            s0=p.PerPath(s0),
            v0=p.PerPath(v0),
            times=grid,
            scheme=scheme,
        )
        return tuple(heston.sample_par(2, key=1, first_path=1))

    given = [[[0.1, 0.2, 0.15], [0.2, 0.2, 0.3]], [0.1, 0.3, 0.4], [1.0, 2.0, 3.0], [0.1, 0.2, 0.3], 0.2]
    inputs = [torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True) for value in given]
    assert torch.autograd.gradcheck(paths, inputs, check_forward_ad=True, fast_mode=True)


def test_a_curve_does_not_cost_other_parameters_their_gradients():
    sigma = torch.tensor(0.2, requires_grad=True)
    flat, plain = (
        p.MjdLog(0.0, sigma=sigma, lambda_=rate, nu=-0.1, omega=0.2, n=5) for rate in (p.PerStep([3.0]), 3.0)
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(model.sample_par(99, key=1).sum(), sigma) for model in (flat, plain))
    )


def test_each_path_may_start_where_it_likes(device):
    starts = torch.rand(2, 9, 2, dtype=torch.float64, device=device)
    options = {
        "drift": lambda t, x: [x[1], -x[0]],
        "diffusion": lambda t, x: [0.1, x[0]],
        "n": 5,
        "statistics": {"top": p.RunningMax(lambda q: q.x[0])},
    }
    sde = p.Sde(x0=p.PerPath(starts), **options, batch_budget=1000)
    expected = [
        part.diagonal(0, 1, 2).movedim(-1, 1) for part in p.Sde(x0=starts, **options).sample_par(9, key=1)
    ]
    torch.testing.assert_close(list(sde.sample_map(9, lambda paths: paths, key=1)), expected)
    for at in ([0], [3, 1], [2, 0, 0, 4], [0, 2], []):
        torch.testing.assert_close(
            list(sde.sample_par(4, key=1, first_path=5, at=at)), [part[:, 5:, at] for part in expected]
        )
    assert torch.equal(
        p.Ou(1.0, 0.0, 1.0, 1, x0=p.PerPath(starts[0, :, 0])).sample_par(9)[:, 0], starts[0, :, 0]
    )


def variations(example):
    """Each changes nothing, and is named for the parameter that it is about."""
    numbers = {
        name: value
        for name, value in example.values.items()
        if isinstance(value, float) and name != "t" and not name.startswith("distribution")
    }
    if "t" in example.values:
        yield "times", {"t": 1.0, "times": np.linspace(0, example.values["t"], 5)}
    for name, value in numbers.items():
        yield f"{name} per step", {name: p.PerStep([value] * 4)}
    for name in list(numbers)[-1:]:
        yield f"{name} per path", {name: p.PerPath([numbers[name]] * 8)}


def assert_flat_variations_change_nothing(example, device):
    expected, done = None, set()
    for label, overrides in variations(example):
        try:
            found = example.build(5, **overrides, device=device, dtype="f64").sample_par(8, key=1)
        except (ValueError, TypeError):
            continue
        expected = expected or parts(example.build(5, device=device, dtype="f64").sample_par(8, key=1))
        torch.testing.assert_close(
            parts(found), expected, rtol=1e-9, atol=1e-11, msg=lambda text, label=label: f"{label}: {text}"
        )
        done.add(label)
    return done


@pytest.mark.parametrize("example", [e for e in DEFAULTS if e.model not in COMMON], ids=str)
def test_a_flat_variation_gives_the_plain_paths_or_is_refused(example):
    assert assert_flat_variations_change_nothing(example, "cpu") <= set(dict(variations(example)))


@pytest.mark.parametrize("model", COMMON, ids=lambda model: model.__name__)
def test_the_common_models_take_every_variation(device, model):
    refused = set(dict(variations(example_of(model)))) - assert_flat_variations_change_nothing(
        example_of(model), device
    )
    starts = (
        "x0",
        "s0",
        "v0",
        "f0",
        "alpha0",
        *("alpha", "beta") * (model is p.Bates1996),
    )  # Its v0 is their ratio.
    assert refused <= {f"{name} per step" for name in starts}


def test_a_flat_curve_gives_the_same_bits_in_float32(device):
    flat, plain = (
        p.Heston(kappa, 0.04, 0.3, -0.7, 0.0, 50, device=device) for kappa in (p.PerStep([2.0] * 50), 2.0)
    )
    assert torch.equal(flat.sample_par(100, key=1).s, plain.sample_par(100, key=1).s)


def test_variations_compile_and_spread_nan(device, fresh_compiler):
    def paths(x):
        statistics = {"mean": p.RunningMean()}
        return (
            p.Gbm(0.1, p.PerStep(x), 4, x0=p.PerPath(x), times=[0, 1, 3, 4], statistics=statistics)
            .sample_par(3, key=1)
            .mean
        )

    def twins(x):
        return p.Gbm(0.1, x, 4, sampler="antithetic").expectation(lambda paths: paths[..., -1], 4, key=1).mean

    x = torch.tensor([0.2, 0.3, 0.1], device=device)
    for function in (paths, twins):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x), function(x))
        assert compiled(-x).isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: p.Gbm(0.0, 0.2, 3, times=[0, 2, 1]), "start at 0 and rise"),
        (lambda: p.Gbm(0.0, 0.2, 3, times=[0, 1]), r"call for \(3,\)"),
        (lambda: p.Gbm(0.0, 0.2, 3, t=2.0, times=[0, 1, 2]), "place of t"),
        (lambda: p.Fbm(0.3, 3, times=[0, 1, 3]), "even steps"),
        (lambda: p.Gbm(0.0, p.PerStep([0.1] * 5), 3), "one for each step"),
        (lambda: p.Gbm(0.0, p.PerStep([0.1, -1]), 3), "sigma must"),
        (lambda: p.Gbm(0.0, 0.2, 3, x0=lambda t: t), "x0 cannot change"),
        (lambda: p.Fou(lambda t: 0.3, 1.0, 0.0, 1.0, 3).sample(), "one hurst"),
        (lambda: p.Gbm(0.0, 0.2, 3, x0=p.PerPath([1, 2])).sample_par(3), "values for 2 paths"),
        (lambda: p.Gbm(0.0, 0.2, 3, statistics={"top": p.RunningMax("s")}), "results are x"),
        (lambda: p.Gbm(0.0, 0.2, 3, statistics={"x": p.RunningMax()}), "is taken"),
        (lambda: p.Gbm(0.0, 0.2, 3, statistics=[p.RunningMax()]), "must be like"),
        (lambda: p.Poisson(1.0, 3, statistics={"top": p.RunningMax()}), "cannot take statistics"),
        (lambda: p.Gbm(0.0, 0.2, 3, sampler="halton"), "sampler must be one of"),
    ],
)
def test_bad_variations_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("rate", [p.PerStep([1.0, 2.0]), lambda t: 1 + t, p.PerPath([1.0, 2.0, 3.0])])
def test_a_varying_rate_is_refused_if_torch_draws_the_sizes(rate):
    with pytest.raises(ValueError, match="cannot change with time or by path"):
        p.LevyDiffusion(0.0, 0.1, torch.distributions.Weibull(1.0, 2.0), rate, 3).sample_par(3)
