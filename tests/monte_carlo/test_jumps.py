"""Each way that a jump or a kink gets into a mean, on each kind of model, and under each transform."""

import math

import pytest
import torch
from scipy import stats
from torch.distributions import Normal, Uniform

from torch_tensor0 import processes as p

M = 1 << 15
STANDARD = Normal(torch.tensor(0.0, dtype=torch.float64), 1.0)


def leaf(value, device="cpu", dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, device=device, requires_grad=True)


def assert_covers(estimate, truth, error_of_truth=0.0):
    """The estimate agrees with the truth, and is sharp enough to tell it from a half of it."""
    error = math.hypot(estimate.stderr.item(), error_of_truth)
    assert abs(estimate.mean.item() - truth) <= 4 * error
    assert error < abs(truth) / 8


def assert_matches_differences(build, payoff, point, step, device, m=M, **options):
    """Compare the derivative at ``point`` with a central difference on common noise."""
    x = leaf(point, device)
    assert build(x).device_fallback(payoff, **options) is None
    _, (slope,) = build(x).greeks(payoff, m, [x], key=1, **options)
    with torch.no_grad():
        high, low = (build(x + s).sample_map(2 * m, payoff, key=2, **options) for s in (step, -step))
    differences = (high.double() - low.double()) / (2 * step)
    assert_covers(slope, differences.mean().item(), differences.std().item() / math.sqrt(2 * m))


def chance_above(s0, level=100.0, sigma=0.2):
    return STANDARD.cdf(((s0 / level).log() - sigma**2 / 2) / sigma)


def digital(x):
    return (x[:, -1] > 100).to(x.dtype)


def knock_out(x):
    return (x[:, -1] - 100).relu() * (x.amin(1) > 90)


ON_ONE_ASSET = {
    "any": lambda x: (x < 90).any(1).double(),
    "all": lambda x: (x > 90).all(1) * x[:, -1],
    "sign": lambda x: (x[:, -1] - 105).sign(),
    "floor": lambda x: (x[:, -1] / 25).floor(),
    "ceil": lambda x: (x[:, 3] / 25).ceil() ** 2,
    "round": lambda x: (x[:, -1] / 25).round(),
    "integers": lambda x: (x[:, -1] / 25).long().double(),
    "remainder": lambda x: x[:, -1] % 100,
    "heaviside": lambda x: torch.heaviside(x[:, -1] - 105, torch.ones_like(x[:, -1]) / 2),
    "a count": lambda x: ((x > 104).sum(1) >= 3).double(),
    "a count that is met": lambda x: ((x > 104).sum(1) == 0).double(),
    "one boundary twice": lambda x: (x[:, -1] > 105) * 1.0 + (x[:, -1] >= 105) * 2.0 - (x[:, -1] < 105) * 4.0,
    "a floor on a boundary": lambda x: (x[:, -1] / 35).floor() ** 3 * (x[:, -1] - 105 > 0),
    "a level that switches": lambda x: (
        (x[:, -1] > 90.1) * 1.0 + (x[:, -1] > torch.where(x[:, -1] > 90.1, 120.0, 90.1))
    ),
    "a tie on the boundary": lambda x: torch.where(x[:, -1] == 105, 9.0, (x[:, -1] > 105).double()),
    "a relu that is 0": lambda x: ((x[:, -1] - 105).relu() == 0).double(),
    "a corridor": lambda x: ((x - 104).abs().amax(1) < 20).double(),
    "an average": lambda x: (x.mean(1) > 103).double(),
    "a drawdown": lambda x: ((x.cummax(1).values - x).amax(1) > 15).double(),
    "a root behind its gate": lambda x: torch.where(x[:, -1] > 105, 9 + (x[:, -1] - 105).pow(1.5), 0.0),
}


@pytest.mark.parametrize("name", ON_ONE_ASSET)
def test_each_way_to_write_a_jump(name, device):
    assert_matches_differences(lambda s: p.Gbm(0.0, 0.2, 7, s), ON_ONE_ASSET[name], 100.0, 1.5, device)


ON_THREE_ASSETS = {
    "argmax": lambda x: x[..., -1].argmax(1).double(),
    "the index of min": lambda x: (x[..., -1].min(1).indices == 0).double(),
    "argsort": lambda x: x[..., -1].argsort(1)[:, 0].double(),
    "the best by equality": lambda x: (x[:, 0, -1] == x[..., -1].amax(1)).double(),
    "a worst-of barrier": lambda x: (x.amin((1, 2)) > 85).double(),
    "a basket": lambda x: (x[..., -1].mean(1) > 100).double(),
    "the best takes all": lambda x: x[..., -1].gather(1, x[..., 2].argmax(1, keepdim=True))[:, 0].log(),
}


@pytest.mark.parametrize("name", ON_THREE_ASSETS)
def test_jumps_between_assets(name, device):
    def build(s):
        rho = torch.full((3, 3), 0.4).fill_diagonal_(1.0)
        return p.MultiGbm(
            [0.1, 0.0, 0.0], [0.2, 0.3, 0.25], rho, 5, torch.stack([s, 0 * s + 100, 0 * s + 98])
        )

    assert_matches_differences(build, ON_THREE_ASSETS[name], 100.0, 1.5, device)


MODELS = {
    "Heston, euler": lambda s: p.Heston(2.0, 0.04, 0.9, -0.7, 0.0, 9, s, 0.04, scheme="euler"),
    "Heston, qe": lambda s: p.Heston(2.0, 0.04, 0.9, -0.7, 0.0, 9, s, 0.04, scheme="qe"),
    "rough": lambda s: p.RoughBergomi(hurst=0.1, nu=1.5, v0=0.04, s0=s, r=0.0, rho=-0.7, n=9),
    "Merton": lambda s: p.LevyDiffusion(0.0, 15.0, Normal(-3.0, 8.0), 3.0, 9, s),
    "pure jumps": lambda s: p.Vg(0.0, 20.0, 0.1, 9, s),
    "antithetic": lambda s: p.Gbm(0.0, 0.2, 9, s, sampler="antithetic"),
    "sobol": lambda s: p.Gbm(0.0, 0.2, 9, s, sampler="sobol"),
    "Cir": lambda s: p.Cir(1.0, 100.0, 2.0, 9, s),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_barrier_on_each_kind_of_model(name, device):
    def payoff(paths):
        x = getattr(paths, "s", paths)
        return knock_out(x) + 5 * (x[:, -1] > 102)

    assert_matches_differences(MODELS[name], payoff, 100.0, 1.5, device)


STATISTICS = {
    "the time of a passage": (p.FirstPassage(level=110.0), lambda q: (-q.z[:, 0]).exp()),
    "a running minimum": (p.RunningMin(), lambda q: (q.z[:, 0] > 90).double()),
    "a running mean": (p.RunningMean(), lambda q: (q.z[:, 0] > 102).double()),
    "an accumulator": (p.Accumulator(lambda z, _, after: z + (after.x > 104)), lambda q: q.z[:, 0] ** 2),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_jump_in_or_on_a_statistic(name, device):
    statistic, payoff = STATISTICS[name]

    def build(s):
        return p.Gbm(0.0, 0.2, 13, s, statistics={"z": statistic})

    assert_matches_differences(build, payoff, 100.0, 1.5, device, at=[-1])


@pytest.mark.parametrize("payoff", [lambda x: x[:, 0] > 0, lambda x: x[:, 0] == 0], ids=["above", "on"])
def test_paths_that_pile_up_on_the_boundary(payoff, device):
    def floored(family, t, drift):
        x = family.state(0.5)
        family.advance(x, (x + drift + family.normal()).max(0.0))
        return x

    def build(drift):
        return p.Recursion(floored, 5, params={"drift": drift})

    assert_matches_differences(build, payoff, 0.1, 0.05, device, at=[-1])


def test_a_switch_in_a_drift_and_in_a_volatility(device):
    def build(x0):
        return p.Sde(lambda t, x: -x.sign(), lambda t, x: torch.where(x > 0.5, 0.4, 1.0), x0, 11)

    assert_matches_differences(build, lambda x: x[:, 0], 0.3, 0.05, device, 4 * M, at=[-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("order", ["r", "f", "rr", "fr", "rf", "ff"])
def test_each_transform_of_a_digital(order, dtype, device):
    def mean(s0):
        return p.Gbm(0.0, 0.2, 3, s0).expectation(digital, 4 * M, key=1).mean

    exact = chance_above
    for letter in order:
        transform = {"r": torch.func.jacrev, "f": torch.func.jacfwd}[letter]
        mean, exact = transform(mean), transform(exact)
    spots = torch.tensor([85.0, 115.0], dtype=dtype, device=device)
    found, expected = torch.func.vmap(mean)(spots), torch.func.vmap(exact)(spots.cpu().double())
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0.05, atol=0)


def test_a_digital_after_one_step_has_exact_greeks(device):
    s0, level = leaf(100.0, device), leaf(103.0, device)
    _, slopes = p.Gbm(0.0, 0.2, 2, s0).greeks(lambda x: (x[:, 1] > level).double(), 64, [s0, level], key=1)
    expected = torch.autograd.grad(chance_above(s0.cpu(), level.cpu()), [s0, level])
    torch.testing.assert_close([slope.mean for slope in slopes], list(expected), rtol=1e-12, atol=0)


KINKS = {
    "relu": lambda x: (x - 100).relu(),
    "clamp": lambda x: (x - 100).clamp(min=0),
    "maximum": lambda x: torch.maximum(x, torch.full_like(x, 100)),
    "abs": lambda x: (x - 100).abs() / 2,
    "where": lambda x: torch.where(x > 100, x - 100, 0.0),
    "a product": lambda x: (x > 100) * (x - 100),
    "amax": lambda x: torch.stack([x, 0 * x + 100, 0 * x + 100]).amax(0),
    "sort": lambda x: torch.stack([x, 0 * x + 100], 1).sort(1).values[:, 1],
}


@pytest.mark.parametrize("name", KINKS)
def test_the_gamma_of_each_way_to_write_a_call(name, device):
    s0 = leaf(100.0, device)
    _, _, ((gamma,),) = p.Gbm(0.0, 0.2, 3, s0).greeks(
        lambda x: KINKS[name](x[:, -1]), M, [s0], key=1, order=2
    )
    assert_covers(gamma, math.exp(-0.005) / math.sqrt(2 * math.pi) / 20)


def test_each_entry_and_member_has_its_own_jumps(device):
    s0, strikes = leaf([90.0, 110.0], device), torch.tensor([95.0, 100.0, 105.0], device=device)
    _, (slopes,) = p.Gbm(0.0, 0.2, 3, s0).greeks(
        lambda x: (x[..., -1:] > strikes).double(), M, [s0], key=1, jacobian=True
    )
    expected = torch.func.jacrev(lambda s: chance_above(s[:, None], strikes.cpu()))(s0.detach().cpu())
    torch.testing.assert_close(slopes.mean.cpu(), expected, rtol=0.06, atol=0)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_the_derivative_in_a_rate_of_jumps(rate, device):
    """The mean of exp(x) is exp(sigma^2 / 2 + rate (E exp(jump) - 1))."""
    x = leaf(rate, device)
    levy = p.LevyDiffusion(0.0, 0.1, Normal(0.5, 0.1), x, 5)
    _, (slope,) = levy.greeks(lambda paths: paths[:, -1].exp(), M, [x], key=1)
    growth = math.expm1(0.505)
    assert_covers(slope, growth * math.exp(0.005 + rate * growth))


def test_a_price_keeps_its_bits(device):
    s0 = leaf(100.0, device)
    plain = p.Gbm(0.0, 0.2, 13, s0.detach()).expectation(knock_out, 4096, key=1).mean
    assert p.Gbm(0.0, 0.2, 13, s0).expectation(knock_out, 4096, key=1).mean == plain


def test_sample_par_gives_the_derivative_of_each_path(device):
    s0 = leaf(100.0, device)
    x = p.Gbm(0.0, 0.2, 13, s0).sample_par(256, key=1)
    (slope,) = torch.autograd.grad(knock_out(x).sum(), s0)
    torch.testing.assert_close(slope, (x[:, -1] / s0 * (knock_out(x) > 0)).sum())


@pytest.mark.parametrize(
    "payoff",
    [
        lambda x: x[:, -1] >= x.amax(1),
        lambda x: torch.where(x[:, 6] > 100, x[:, -1], 0.0) > 0,
        lambda x: (x[:, 4] > 95) & ((x[:, 6:] - 110).relu().sum(1) > 0),
        lambda x: (x[:, 4] > 95) & ((x[:, 6:] - 110).relu().sum(1) > 1e-6),
    ],
    ids=["a new high", "anything paid", "on an atom", "next to an atom"],
)
def test_a_later_gap_that_rests_at_zero_is_not_on_the_boundary_of_an_earlier_one(payoff, device):
    assert_matches_differences(lambda sigma: p.Gbm(0.0, sigma, 13, 100.0), payoff, 0.2, 0.03, device, 4 * M)


def cliquet(x):
    return (x[:, 1:] / x[:, :-1] - 1).clamp(0, 0.05).sum(1)


@pytest.mark.parametrize("level", [0.1, 0.099999994], ids=["exactly", "up to rounding"])
def test_an_atom_on_the_boundary_may_have_paths_on_both_sides(level, device):
    assert_matches_differences(
        lambda sigma: p.Gbm(0.0, sigma, 5, 100.0), lambda x: cliquet(x) >= level, 0.2, 0.01, device, 4 * M
    )


@pytest.mark.parametrize(
    "payoff",
    [
        lambda x: cliquet(x) * x[:, 0] > 9.8,
        lambda x: torch.where(x[:, 2] < 90, x[:, 0], x[:, -1]) > 101,
        lambda x: (x[:, 2] >= 90) * (x[:, -1] - x[:, 0]) + x[:, 0] > 101,
    ],
    ids=["capped terms", "a choice", "a factor of 0"],
)
def test_an_atom_that_moves_inside_a_window_crosses_nothing(payoff, device):
    assert_matches_differences(lambda s0: p.Gbm(0.0, 0.2, 5, s0), payoff, 100.0, 0.4, device, 4 * M)


def test_a_kink_on_an_atom_shares_its_boundary_with_the_kinks_behind_it(device):
    def payoff(x):
        return ((x[:, 2] - 100).relu() - (x[:, 1] - 100).relu()).relu()

    s0 = leaf(100.0, device)
    _, _, ((gamma,),) = p.Gbm(0.0, 0.2, 3, s0).greeks(payoff, 8 * M, [s0], order=2, key=1)
    with torch.no_grad():
        low, middle, high = (p.Gbm(0.0, 0.2, 3, s0 + s).sample_map(16 * M, payoff, key=2) for s in (-2, 0, 2))
    differences = (low - 2 * middle + high) / 4
    assert_covers(gamma, differences.mean().item(), differences.std().item() / math.sqrt(16 * M))


def stalling(s0, mu=0.02, scheme="euler", **options):
    """A price whose variance is often 0, so that a step moves it by its drift alone."""
    sigma = 0.3 if scheme == "euler" else 1.0
    return p.Heston(2.0, 0.05, sigma, -0.6, mu, 5, s0=s0, v0=0.04, scheme=scheme, **options)


@pytest.mark.parametrize("scheme", ["euler", "qe"])
def test_prices_with_no_noise_between_them_do_not_cross(scheme, device):
    def payoff(paths):
        return paths.s.diff().sign().sum(1) * paths.s[:, -1]

    assert_matches_differences(lambda s0: stalling(s0, scheme=scheme), payoff, 100.0, 1.0, device)


def test_a_return_that_is_its_drift_alone_does_not_cross(device):
    def payoff(paths):
        return (paths.s[:, 1:] / paths.s[:, :-1] > 1).sum(1).double()

    assert_matches_differences(lambda mu: stalling(100.0, mu), payoff, 0.02, 0.01, device)


def test_a_level_inside_a_narrow_cluster_is_crossed_by_it(device):
    def payoff(paths):
        return (paths.s.diff() > 0.5).sum(1).double()

    assert_matches_differences(lambda mu: stalling(100.0, mu), payoff, 0.02, 0.0003, device, 4 * M)


RISES = {
    "comparison": lambda before, after: after > before,
    "ratio": lambda before, after: after / before > 1,
    "negative weight": lambda before, after: -1.0 * before + after > 0,
    "powers": lambda before, after: after * before**-1.5 * before**0.5 > 1,
}


@pytest.mark.parametrize("name", RISES)
def test_noise_cancels_in_a_statistic_however_it_is_written(name, device):
    rises = p.Accumulator(lambda total, before, after: total + RISES[name](before.s, after.s))
    assert_matches_differences(
        lambda mu: stalling(100.0, mu, statistics={"rises": rises}),
        lambda paths: paths.rises[:, -1],
        0.02,
        0.01,
        device,
    )


def test_noise_cancels_in_a_step(device):
    def declare(family, t, mu):
        h, price, rises = family.step_size(t), family.state(100.0), family.state(0.0)
        is_open = family.uniform() < 0.8
        new = price * (mu * h + is_open * 0.1 * family.normal()).exp()
        family.advance_all([price, rises], [new, rises + (new - price > 0)])
        return rises

    assert_matches_differences(
        lambda mu: p.Recursion(declare, 5, params={"mu": mu}), lambda x: x[:, -1], 0.02, 0.01, device
    )


def test_noise_cancels_in_a_sum_with_weights(device):
    weights = torch.tensor([0, 0, -1, 1, 0], dtype=torch.float64, device=device)
    assert_matches_differences(
        lambda mu: stalling(100.0, mu), lambda paths: (paths.s @ weights > 0).double(), 0.02, 0.01, device
    )


def test_a_window_narrows_beside_a_peak_of_tiny_jumps(device):
    """Each step has a gamma law with a shape of 1/6, so that nearly half of them are below the level."""
    level = leaf(0.002, device)
    process = p.GammaSubordinator(2.0, 3.0, 13, dtype="f64", device=device)
    _, (slope,) = process.greeks(lambda x: (x.diff() > level).sum(1), M, [level], key=1)
    assert_covers(slope, -12 * stats.gamma.pdf(0.002, 1 / 6, scale=1 / 3))


def test_faint_steps_between_two_prices_are_solved_for(device):
    """Most steps of a variance gamma process are tiny. Given its gamma time, a step is normal."""
    level = leaf(-0.0005, device)
    process = p.Vg(-0.1, 0.2, 0.2, 13, dtype="f64", device=device)
    _, (slope,) = process.greeks(lambda x: (x.diff() > level).sum(1), M, [level], key=1)
    times = stats.gamma.ppf((torch.arange(20_000) + 0.5).numpy() / 20_000, 5 / 12, scale=0.2)
    assert_covers(slope, -12 * stats.norm.pdf(-0.0005, -0.1 * times, 0.2 * times**0.5).mean())


@pytest.mark.parametrize(
    ("sigma", "sizes"),
    [(0.0, "normal"), (0.0, "in a loop"), (0.0, "from torch"), (0.001, "normal"), (0.001, "in a loop")],
)
def test_the_paths_without_a_jump_do_not_cross_a_level_beside_them(sigma, sizes, device):
    """They end at the drift of 0.05, give or take ``sigma``."""
    laws = {
        "normal": Normal(0.0, 0.1),
        "in a loop": p.DoubleExponential(0.4, 10.0, 10.0),
        "from torch": Uniform(-0.2, 0.2),
    }

    def chance(drift):
        process = p.Merton(drift, sigma, 2.0, 0.0, laws[sizes], 5)
        return process.expectation(lambda x: x[:, -1] > 0.06, 2 * M, key=1).mean

    drift = leaf(0.05, device)
    with torch.no_grad():
        difference = (chance(drift + 0.004) - chance(drift - 0.004)).item() / 0.008
    assert torch.autograd.grad(chance(drift), drift)[0].item() == pytest.approx(difference, rel=0.12)


@pytest.mark.parametrize("shift", [0.0, 5.0])
def test_a_boundary_next_to_the_end_of_a_range(shift, device):
    """One path in 700 ends below this level, which is a hundredth of their spread from 0."""
    level, scale = leaf(shift + 3e-4, device), 0.09 * -math.expm1(-0.75) / 6
    cir = p.Cir(1.5, 0.04, leaf(0.3, device).detach(), 2, 0.04, 0.5)
    _, (slope,) = cir.greeks(lambda x: shift + x[:, -1] < level, 64 * M, [level], key=1)
    assert_covers(slope, stats.ncx2.pdf(3e-4 / scale, 0.24 / 0.09, 0.04 * math.exp(-0.75) / scale) / scale)


def test_an_exported_digital_has_its_delta_or_refuses(device):
    class Price(torch.nn.Module):
        def forward(self, spot):
            return p.Gbm(0.0, 0.2, 2, spot).expectation(lambda x: x[:, -1] * digital(x), M, key=1).mean

    spot = leaf(100.0, device)
    (delta,) = torch.autograd.grad(torch.export.export(Price(), (spot,)).module()(spot), spot)
    assert delta.item() == pytest.approx(stats.norm.cdf(0.1) + stats.norm.pdf(0.1) / 0.2, rel=0.1)
    for is_recording in (True, False):
        with torch.set_grad_enabled(is_recording):
            exported = torch.export.export(Price(), (spot.detach(),)).module()
        torch.testing.assert_close(exported(spot), Price()(spot))
        with pytest.raises(NotImplementedError, match="Export it again"):
            exported(spot).backward()


def test_greeks_run_as_they_are_inside_a_compiled_function(device):
    def delta(spot):
        return 2 * p.Gbm(0.0, 0.2, 2, spot).greeks(digital, 256, [spot], key=1)[1][0].mean

    spot = leaf(100.0, device)
    assert torch.compile(delta, backend="eager")(spot) == delta(spot)
