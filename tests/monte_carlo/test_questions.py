"""Named payoffs, control variates, Jacobians and second derivatives, against closed forms and NumPy."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from support.cuda_graphs import graph_of

from torch_tensor0 import processes as p
from torch_tensor0.ops._watching import watching

SAMPLERS = ["independent", "antithetic", "sobol"]
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS)


def leaves(device, *values):
    return [torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True) for value in values]


def last(x):
    return x[..., -1]


def call(x):
    return (x[..., -1] - 100).relu()


def assert_near(estimate, exact):
    exact = torch.as_tensor(exact, dtype=torch.float64)
    assert estimate.mean.shape == estimate.stderr.shape == exact.shape
    assert ((estimate.mean.cpu() - exact).abs() <= 4.5 * estimate.stderr.cpu() + 1e-12).all()


def regression(y, controls, known, replicates):
    """The fit of the replicates' means at ``known`` and its standard error, by the normal equations."""
    groups = [slice(number, None, replicates) for number in range(replicates)]
    weights = np.array([len(y[group]) for group in groups])
    design = np.array([[1, *(controls[group].mean(0) - known)] for group in groups])
    means = np.array([y[group].mean() for group in groups])
    inverse = np.linalg.inv(design.T * weights @ design)
    fit = inverse @ (design.T * weights @ means)
    variance = weights @ (means - design @ fit) ** 2 / (replicates - len(fit))
    return fit[0], math.sqrt(variance * inverse[0, 0])


@pytest.mark.parametrize(
    ("sampler", "m", "replicates"),
    [("independent", 20, 20), ("independent", 20_001, 64), ("antithetic", 2_002, 32), ("sobol", 2_048, 32)],
)
def test_controls_are_a_regression_on_replicates(device, sampler, m, replicates):
    gbm = p.Gbm(0.0, [0.2, 0.4], 3, 100.0, sampler=sampler, dtype=torch.float64, device=device)
    squares = 1e4 * np.exp([0.04, 0.16])
    control = [(lambda x: x[..., 1:], 100), (lambda x: last(x) ** 2, squares)]
    found = gbm.expectation(call, m, key=1, first_path=96, control=control)
    for member, x in enumerate(gbm.sample_par(m, key=1, first_path=96).cpu()):
        table = torch.stack([call(x), x[:, 1], x[:, 2], x[:, 2] ** 2], -1).numpy()
        table = table.reshape(-1, 2, 4).mean(1) if sampler == "antithetic" else table
        expected = regression(table[:, 0], table[:, 1:], [100, 100, squares[member]], replicates)
        assert [part[member].item() for part in found] == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("m", [5_001, 100_000])
def test_a_redundant_control_changes_nothing(device, dtype, m):
    gbm = p.Gbm(0.0, 0.2, 3, 100.0, dtype=dtype, device=device)
    needed = (lambda x: x[:, 1:], [100, 100])
    redundant = [
        (lambda x: x[:, 0] / 3, 100 / 3),
        (lambda x: 0 * x[:, 0], 0),
        needed,
        (lambda x: 0.7 * x[:, 2] + 5, 75),
        (lambda x: x[:, 2] - x[:, 1], 0),
    ]
    found, expected = (gbm.expectation(call, m, key=1, control=each) for each in (redundant, needed))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


def test_a_control_leaves_the_gradient_and_meets_a_target(device):
    (spot,) = leaves(device, 100.0)
    gbm = p.Gbm(0.0, 0.2, 2, spot, batch_budget=1 << 16)
    plain, fitted = (gbm.expectation(call, 3001, key=1, control=each) for each in (None, (last, 100.0)))
    torch.testing.assert_close(*(torch.autograd.grad(each.mean, spot) for each in (plain, fitted)))
    gbm = p.Gbm(0.0, 0.2, 2, 100.0, device=device)
    found = gbm.expectation(
        lambda x: {"call": call(x), "all": x[:, 1:].sqrt()},
        2**40,
        key=1,
        control=(last, 100),
        target_stderr=0.02,
    )
    assert 0.01 < found["call"].stderr <= 0.02
    assert_near(found["call"], 7.965567)


@every_sampler
@pytest.mark.parametrize("control", [None, (last, 100.0)])
@pytest.mark.parametrize("model", ["diffusion", "jumps"])
def test_greeks_have_the_price_and_the_paths_of_expectation(device, sampler, control, model):
    (spot,) = leaves(device, 100.0)
    options = {"n": 3, "x0": spot, "sampler": sampler, "batch_budget": 1 << 15}
    process = p.Gbm(0.0, 0.2, **options)
    if model == "jumps":
        process = p.Merton(0.0, 0.2, 1.0, 0.0, 1.0, **options)
    arguments = {"m": 32 * 37 if sampler == "sobol" else 1002, "key": 3, "first_path": 64}
    price, (delta,) = process.greeks(call, wrt=spot, control=control, **arguments)
    expected = process.expectation(call, control=control, **arguments)
    torch.testing.assert_close(price, expected)
    assert not price.mean.requires_grad
    if control is None and (model, sampler) != ("jumps", "sobol"):
        torch.testing.assert_close(delta.mean, torch.autograd.grad(expected.mean, spot)[0])


def test_greeks_take_noise_which_stays_with_its_values(device):
    (noise,) = leaves(device, np.linspace(-1, 1, 70)[:, None])
    process = p.Gbm(0.0, 0.2, 2, p.PerPath(torch.arange(1.0, 81, dtype=torch.float64)), device=device)
    _, (slope,) = process.greeks(last, 70, noise, noise=noise, first_path=5)
    ends = process.sample_par(70, noise=noise, first_path=5)[:, 1:]
    torch.testing.assert_close(slope.mean, 0.2 * ends / 70)


@pytest.mark.parametrize(("sampler", "m", "used"), [("antithetic", 5, 6), ("sobol", 50, 64)])
def test_greeks_complete_the_last_unit(sampler, m, used):
    (spot,) = leaves("cpu", 100.0)
    gbm = p.Gbm(0.0, 0.2, 2, spot, sampler=sampler)
    torch.testing.assert_close(gbm.greeks(last, m, spot, key=1)[0], gbm.expectation(last, used, key=1))


@every_sampler
def test_the_errors_of_greeks_cover_the_truth(sampler):
    spot, sigma = leaves("cpu", 100.0, 0.2)
    gbm = p.Gbm(0.0, sigma, 2, spot, sampler=sampler)
    exact = [200 * stats.norm.cdf(0.1) - 100, stats.norm.cdf(0.1), 100 * stats.norm.pdf(0.1)]
    for control in (None, (last, 100.0)):
        scores = []
        for key in range(40):
            price, slopes = gbm.greeks(call, 8192, [spot, sigma], key=key, control=control)
            found = zip((price, *slopes), exact, strict=True)
            scores.append([((mean - value) / stderr).item() for (mean, stderr), value in found])
        # Student's t with 30 degrees of freedom has 95% of its values within 2.04, and half within 0.68.
        sizes = np.abs(scores)
        assert ((sizes < 2.04).sum(0) >= 33).all()
        assert (abs((sizes < 0.68).sum(0) - 20) <= 9).all()


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_greeks_refuse_a_transform_that_would_hide_a_term(transform):
    (spot,) = leaves("cpu", 100.0)

    def delta(scale):
        return p.Gbm(scale * spot, 0.2, 2, spot).greeks(last, 64, spot, key=1)[1][0].mean

    with pytest.raises(RuntimeError, match="Transform expectation instead"):
        transform(delta)(torch.tensor([0.001, 0.002], dtype=torch.float64))


def test_each_greek_has_its_own_weights(device):
    (spots,) = leaves(device, [100.0, 120.0])
    gbm = p.Gbm(0.0, 0.2, 2, spots)
    for jacobian in (False, True):
        # The derivative of a path is a multiple of the path, so the control leaves no error.
        _, (delta,) = gbm.greeks(last, 1000, spots, key=1, control=(last, spots), jacobian=jacobian)
        expected = torch.eye(2) if jacobian else torch.ones(2)
        torch.testing.assert_close(delta.mean, expected.to(spots))
        assert delta.stderr.max() < 1e-12


@pytest.mark.parametrize("count", [2, 200], ids=["rows", "columns"])
def test_a_jacobian_is_that_of_black_and_scholes(device, count):
    spot, sigma, notional = leaves(device, 100.0, 0.2, [2.0])
    strikes = torch.linspace(80, 120, count, dtype=torch.float64)

    def book(x):
        return {"calls": (x - strikes.to(device)).relu(), "forward": notional * x[:, 0], "up": x[:, 0] > 100}

    launches = []

    def watcher(operator, args, keywords):
        launches.append(operator is torch.ops.tensor0.paths.default)
        return operator(*args, **keywords)

    gbm, wrt = p.Gbm(0.0, sigma, 2, spot), [spot, sigma, notional]
    with watching(watcher):
        prices, (deltas, vegas, sizes) = gbm.greeks(book, 20_000, wrt, at=[-1], key=1, jacobian=True)
    assert sum(launches) <= 32 * 7
    d = (100 / strikes).log() / 0.2 + 0.1
    assert list(prices) == ["calls", "forward", "up"]
    assert_near(prices["up"], stats.norm.cdf(-0.1))
    assert_near(deltas["calls"], stats.norm.cdf(d))
    assert_near(vegas["calls"], 100 * stats.norm.pdf(d))
    assert_near(sizes["calls"], torch.zeros(count, 1))
    assert_near(sizes["forward"], [100.0])
    summed = gbm.greeks(book, 20_000, wrt, at=[-1], key=1)[1][1]
    torch.testing.assert_close(summed["calls"].mean, vegas["calls"].mean.sum())
    torch.testing.assert_close(summed["forward"], vegas["forward"])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize("case", ["no second derivatives", "likelihood ratio", "foreign", "memory"])
def test_columns_are_the_gradients_of_the_entries(device, case):
    (x,) = leaves(device, 0.3)
    process = {
        "no second derivatives": lambda: p.Cir(1.0, 0.04, x, 4, 0.04, scheme="exact"),
        "likelihood ratio": lambda: p.PoissonSubordinator(x, 4),
        "foreign": lambda: p.Gbm(0.0, x, 4),
        "memory": lambda: p.Fbm(x, 4),
    }[case]()

    def f(paths):
        return paths**2 + (Doubled.apply(paths) if case == "foreign" else 0)

    (found,) = process.greeks(f, 8, x, key=1, jacobian=True)[1]
    (entry,) = process.greeks(lambda paths: f(paths)[:, 3], 8, x, key=1)[1]
    torch.testing.assert_close([part[3] for part in found], list(entry))


@pytest.mark.parametrize("powers", [2.0, [0.5, 2.0], [-1.0, 0.5, 1.0, 2.0, 3.0]], ids=str)
def test_second_derivatives_are_those_of_the_moments(device, powers):
    powers = torch.tensor(powers, dtype=torch.float64)
    spot, rates = wrt = leaves(device, 1.5, [0.05, 0.2])

    def exact(spot, rates):
        return spot**powers * (powers * rates[0] + powers * (powers - 1) * rates[1] ** 2 / 2).exp()

    def f(x):
        return (x if powers.dim() else x[:, 0]) ** powers.to(device)

    gbm = p.Gbm(rates[0], rates[1], 2, spot, sampler="antithetic")
    _, first, second = gbm.greeks(f, 20_000, wrt, at=[-1], key=1, order=2, jacobian=True)
    point = [tensor.detach().cpu() for tensor in wrt]
    slopes = torch.func.jacrev(exact, (0, 1))
    for found, expected in zip(first, slopes(*point), strict=True):
        assert_near(found, expected)
    for row, expected_row in zip(second, torch.func.jacrev(slopes, (0, 1))(*point), strict=True):
        for found, expected in zip(row, expected_row, strict=True):
            assert_near(found, expected)
            assert found.stderr.max() < 0.05 * expected.abs().max()


def test_a_second_derivative_has_its_likelihood_ratio(device):
    (rate,) = leaves(device, 2.0)
    counts = p.PoissonSubordinator(rate, 2)
    _, (slope,), ((curvature,),) = counts.greeks(lambda n: last(n) ** 2, 100_000, rate, key=1, order=2)
    assert_near(slope, 5.0)
    assert_near(curvature, 2.0)
    assert curvature.stderr < 0.1


def test_the_gamma_through_a_custom_function_is_refused():
    (sigma,) = leaves("cpu", 0.2)
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        p.Gbm(0.0, sigma, 3).greeks(Doubled.apply, 64, sigma, order=2)


def test_a_kink_that_stays_or_goes_unused_is_no_obstacle():
    sigma, scale = leaves("cpu", 0.2, 2.0)
    gbm = p.Gbm(0.0, sigma, 3, statistics={"high": p.RunningMax(), "average": p.RunningMean()})
    _, _, ((found,),) = gbm.greeks(lambda q: scale**2 * (q.high[:, 0] > 0), 4, scale, order=2)
    assert found.mean == 2
    normal = torch.distributions.Normal(0.0, 1.0)  # It compares its argument with itself.
    gbm.greeks(
        lambda q: normal.cdf(q.average) * scale.abs(), 4, sigma, order=2, control=(lambda q: q.high[:, 1], 1)
    )


def test_names_and_controls_compile_whole_and_in_chunks(device, fresh_compiler):
    def prices(spot):
        gbm = p.Gbm(0.0, 0.2, 2, spot, batch_budget=1 << 14)
        control = (lambda x: x[:, 1:], [100.0])
        return gbm.expectation(lambda x: {"call": call(x), "all": x}, 500, key=1, control=control)

    (spot,) = leaves(device, 100.0)
    found = [each(spot) for each in (prices, torch.compile(prices, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(sum(each["call"]), spot) for each in found))
    torch.testing.assert_close(torch.vmap(prices)(spot[None])["call"].mean[0], found[0]["call"].mean)


def test_a_cuda_graph_holds_greeks_with_controls(cuda):
    (spot,) = leaves(cuda, 100.0)
    key = torch.tensor([1, 2], device=cuda)

    def run():
        gbm = p.Gbm(0.0, 0.2, 4, spot)
        control = (lambda x: x[:, 2:], [100, 100])
        return gbm.greeks(
            lambda x: {"all": x**2}, 1001, spot, key=key, control=control, jacobian=True, order=2
        )

    graph, found = graph_of(run)
    key += 1
    graph.replay()
    torch.testing.assert_close(found, run())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"control": last}, "must be a pair"),
        ({"control": (last, None)}, "must be a pair"),
        ({"control": (last, [1, 2])}, r"shape \(2,\), which does not broadcast"),
        ({"control": (lambda x: {"a": x}, 1)}, "must return one tensor"),
        ({"control": (lambda x: x * 1j, 1)}, "must be real"),
        ({"control": (lambda x: x, 1)}, "17 entries.*at most 16"),
        ({"f": lambda x: {}}, "an empty dict"),
        ({"f": lambda x: {"a": {"b": x}}}, "a dict of tensors, got dict"),
        ({"f": lambda x: {len(x): x}}, "the same names"),
        ({"f": lambda x: x * 1j}, "must be real"),
        ({"order": 3}, "order"),
        ({"jacobian": "rows"}, "True or False"),
    ],
)
def test_bad_questions_are_refused(options, message):
    (sigma,) = leaves("cpu", 0.2)
    with pytest.raises((TypeError, ValueError), match=message):
        p.Gbm(0.0, sigma, 17).greeks(**{"f": last, "m": 100, "wrt": sigma, **options})
