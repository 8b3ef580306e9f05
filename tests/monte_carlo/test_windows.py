"""Derivatives of means across the jumps and kinks of functions that stay in PyTorch."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from scipy import stats
from support.cuda_graphs import graph_of
from support.models import on_stored_paths, stepped
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, vmap
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from torch_tensor0 import processes as p

DATES = [1, 2, 3, 4]


def leaf(value, device="cpu"):
    return torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True)


def last(x):
    return x[..., -1]


def digital(x):
    return last(x) > 110


def digital_greeks(strike=110.0, spot=100.0):
    """The delta and the gamma of a digital on a year of a driftless Gbm with a volatility of 0.2."""
    d = np.log(spot / strike) / 0.2 - 0.1
    delta = stats.norm.pdf(d) / (0.2 * spot)
    return delta, -delta * (1 + d / 0.2) / spot


def mean_of(f, m, **options):
    def mean(spot):
        gbm = p.Gbm(0.0, 0.2, 5, spot, dtype="f64", **options)
        return gbm.expectation(on_stored_paths(f), m, at=DATES, key=1).mean

    return mean


def by_path(model, f, m, spot, key=1, order=1, device="cpu", at=None):
    """Each derivative in the spot up to ``order``, as a mean over the paths and its error."""
    spots = torch.full((m,), spot, dtype=torch.float64, device=device, requires_grad=True)
    total = m * model(p.PerPath(spots)).expectation(on_stored_paths(f), m, at=at, key=key).mean
    found = []
    for left in reversed(range(order)):
        (each,) = torch.autograd.grad(total, spots, create_graph=left > 0)
        found.append((each.mean().item(), each.std().item() / m**0.5))
        total = each.sum()
    return found


def year(spot):
    return p.Gbm(0.0, 0.2, 5, spot, dtype="f64")


@cache
def scored_paths():
    """Paths of ``year(100)`` with the likelihood ratios of delta and gamma, which need no smoothness."""
    x = p.Gbm(0.0, 0.2, 5, 100.0, dtype="f64", sampler="sobol").sample_par(1 << 17, at=DATES, key=5)
    z = ((x[:, 0] / 100).log() + 0.005) / 0.1
    return x, [z / 10, (z * z - 1) / 100 - z / 1000]


def check_against_likelihood_ratios(f, order, device):
    x, scores = scored_paths()
    values = f(x.clone()).double()
    found = by_path(year, f, 1 << 15, 100.0, order=order, device=device, at=DATES)
    (mean, error), terms = found[-1], (values - values.mean()) * scores[order - 1]
    assert abs(mean - terms.mean()) < 3.5 * math.hypot(error, terms.std() / len(terms) ** 0.5)
    assert error < 0.1 * abs(terms.mean())


def uneven(x):
    """Dates that cross each other at a rate which depends on the spot."""
    return x * x.new_tensor([1, 0.5, 1, 0.8]) + x.new_tensor([0, 50, 0, 20])


def assigned(x):
    out, is_up = torch.zeros_like(last(x)), last(x) > 105
    out[is_up] = x[is_up, 0] - 90
    return out


def in_place(x):
    x -= 100
    return (x / 10).floor_().sum(1)


def written_without_gradients(x):
    is_above = last(x) > 100
    with torch.no_grad():
        torch.zeros(3).add_(1)
    return is_above * last(x)


def autocallable(x):
    is_alive, total = torch.ones_like(last(x), dtype=torch.bool), 0
    for date in range(4):
        is_called = is_alive & (x[:, date] >= 105)
        total = total + 3 * is_called + 0.1 * (is_alive & (x[:, date] >= 95))
        is_alive = is_alive & ~is_called
    return total


def target_redemption(x):
    """Once the total has stopped, each later date decides on the very same boundary."""
    total = torch.zeros_like(last(x))
    for date in range(4):
        total = total + torch.where(total < 10, 2 * (x[:, date] - 100), 0)
    return total


JUMPS = {
    "boolean": digital,
    "both sides": lambda x: 2 * torch.gt(last(x), 110) + (last(x) <= 110) * x[:, 0] / 100,
    "three alike": lambda x: (last(x) > 120) & (last(x) >= 120) & ~(last(x) < 120),
    "three scales": lambda x: (last(x) > 120) & (last(x) / 120 > 1) & (last(x).log() > math.log(120)),
    "atom": lambda x: (last(x) - 110).relu() > 0,
    "lowest": lambda x: x.amin(1) > 90,
    "transposed": lambda x: (x.T > 90).all(0),
    "alive": lambda x: (x.cummin(1).values > 90).double().prod(1),
    "count": lambda x: (x > 100).float().sum(1) >= 3,
    "first date": lambda x: (x > 95).int().argmin(1) + 4 * (x > 95).all(1),
    "gather": lambda x: x.gather(1, (x > 105).int().argmax(1, keepdim=True))[:, 0],
    "indices": lambda x: uneven(x).max(1).indices == 1,
    "equal to the largest": lambda x: (uneven(x) == uneven(x).amax(1, keepdim=True))[:, 1],
    "argsort": lambda x: uneven(x).argsort(1)[:, 0] == 1,
    "sign": lambda x: (last(x) - 110).sign(),
    "heaviside": lambda x: torch.heaviside(last(x) - 110, x.new_tensor(0.5)),
    "round": lambda x: (last(x) / 50).round() + (x[:, 0] / 50).ceil(),
    "cast": lambda x: ((last(x) - 100) / 20).long(),
    "remainder": lambda x: last(x) % 100 + last(x) // 60,
    "bucketize": lambda x: torch.bucketize(last(x).contiguous(), x.new_tensor([80, 100, 130])) ** 2,
    "table": lambda x: x.new_tensor([0, 1, 4])[(3 * torch.special.ndtr(5 * (last(x) / 100).log())).long()],
    "masked_fill": lambda x: last(x).masked_fill(x[:, 1] < 95, 0),
    "infinite": lambda x: torch.where(x > 110, x.new_tensor(DATES), math.inf).amin(1).neg().exp(),
    "nan": lambda x: torch.where(digital(x), (last(x) - 80).log(), 0),
    "pole": lambda x: (last(x) - 100).clamp(min=0).sqrt() > 3,
    "dropout": lambda x: functional.dropout(x, 0.3).sum(1) > 420,
    "vmap": vmap(digital),
    **{
        f.__name__: f
        for f in (assigned, in_place, written_without_gradients, autocallable, target_redemption)
    },
}
KINKS = {
    "relu": lambda x: functional.relu(last(x) - 110, inplace=True),
    "squared": lambda x: (last(x) - 110).relu() ** 2,
    "where": lambda x: torch.where(digital(x), last(x) - 110, 0),
    "where and relu": lambda x: torch.where(digital(x), last(x) - 110, 0).relu(),
    "on a jump": lambda x: (last(x) - 110).relu() * digital(x),
    "never crossed": lambda x: (last(x) - 100).abs().relu(),
    "clamp": lambda x: -last(x).clamp(20, 100),
    "worst": lambda x: uneven(x).amin(1),
    "running": lambda x: last(uneven(x).cummax(1).values),
    "sort": lambda x: uneven(x).sort(1, descending=True).values[:, 0],
}


@pytest.mark.parametrize("name", JUMPS)
def test_the_delta_of_a_jump(device, name):
    check_against_likelihood_ratios(JUMPS[name], 1, device)


@pytest.mark.parametrize("name", KINKS)
def test_the_gamma_of_a_kink(device, name):
    check_against_likelihood_ratios(KINKS[name], 2, device)


def test_the_gamma_of_two_jumps_has_their_corner():
    """The payoff is 1 if two independent normals are above their levels. Only both at once move it twice."""
    levels = leaf([0.0, 0.0])
    mean = (
        p.Bm(3, t=2.0).expectation(on_stored_paths(lambda x: (x.diff() > levels).all(1)), 1 << 17, key=1).mean
    )
    (slopes,) = torch.autograd.grad(mean, levels, create_graph=True)
    assert torch.autograd.grad(slopes[0], levels)[0][1] == pytest.approx(1 / (2 * math.pi), rel=0.12)


def knock_out(x):
    return (last(x) - 100).relu() * (x.amin(1) > 95)


def knock_out_delta(spot):
    """On ten dates in a fifth of a year, by quadrature."""
    step = stats.norm((0.1 - 0.3**2 / 2) * 0.02, 0.3 * 0.02**0.5)
    cell = math.log(100 / 95) / 40
    y = math.log(95) + (np.arange(700) + 0.5) * cell
    moves = step.pdf(y - y[:, None]) * cell
    value = np.linalg.matrix_power(moves, 9) @ np.maximum(np.exp(y) - 100, 0)
    up, down = (step.pdf(y - math.log(spot + bump)) @ value * cell for bump in (0.01, -0.01))
    return (up - down) / 0.02


@pytest.mark.parametrize("spot", [None, 95.2], ids=["digital", "beside a barrier"])
def test_two_errors_cover_the_truth(spot):
    if spot is None:
        truth, call = digital_greeks()[0], (lambda s: p.Gbm(0.0, 0.2, 2, s), digital, 10_000, 100.0)
    else:
        truth, call = knock_out_delta(spot), (lambda s: p.Gbm(0.1, 0.3, 11, s, 0.2), knock_out, 10_000, spot)
    means, errors = np.array([by_path(*call, key=key)[0] for key in range(100)]).T
    assert (abs(means - truth) < 2 * errors).sum() >= 90
    assert abs(means.mean() - truth) < 0.5 * errors.mean() < 0.05 * truth


@pytest.mark.parametrize("sampler", ["independent", "antithetic", "sobol"])
def test_greeks_in_a_batch_of_spots_and_in_strikes_that_are_equal(device, sampler):
    spots, strikes = leaf([100.0, 100.0, 120.0], device), leaf([110.0, 110.0], device)
    f = on_stored_paths(lambda x: (x > strikes) * x.new_tensor([1, 2]))
    gbm = p.Gbm(0.0, 0.2, 2, spots, sampler=sampler)
    _, (in_spots, in_strikes) = gbm.greeks(f, 1 << 16, [spots, strikes], at=[-1], key=1)
    values = spots.detach().cpu().numpy()
    deltas = digital_greeks(spot=values)[0]
    for found, truth in ((in_spots, 3 * deltas), (in_strikes, -(deltas @ values) / 110 * np.array([1, 2]))):
        mean, error = (part.cpu().numpy() for part in found)
        assert (abs(mean - truth) < 3.5 * error).all()
        assert (error < 0.2 * abs(truth)).all()


def test_every_mode_gives_the_same_and_the_price_keeps_its_bits(device):
    mean, spot = mean_of(knock_out, 3000), leaf(100.0, device)
    with torch.no_grad():
        plain = mean(spot)
    for price in (mean(spot), mean_of(knock_out, 3000, batch_budget=1 << 17)(spot)):
        assert torch.equal(price, plain)
        (delta,) = torch.autograd.grad(price, spot, create_graph=True)
        (gamma,) = torch.autograd.grad(delta, spot)
        torch.testing.assert_close(grad(mean)(spot.detach()), delta)
        torch.testing.assert_close(hessian(mean)(spot.detach()), gamma)
    spot = spot.detach()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(mean(forward_ad.make_dual(spot, torch.ones_like(spot)))).tangent
    torch.testing.assert_close(tangent, delta)
    torch.testing.assert_close(jacfwd(jacfwd(mean))(spot), gamma)
    torch.testing.assert_close(vmap(grad(mean))(torch.stack([spot + 5, spot]))[1], delta)


def test_compiled_whole(device, fresh_compiler):
    def mean(spot, strike):
        def f(x):
            return last(x) * functional.dropout(torch.ones_like(last(x)), 0.5) > 2 * strike

        return p.Gbm(0.0, 0.2, 2, spot).expectation(f, 1 << 16, key=1).mean

    wrt = leaf(100.0, device), leaf(110.0, device)
    slopes = torch.autograd.grad(torch.compile(mean, fullgraph=True, backend="aot_eager")(*wrt), wrt)
    half = digital_greeks()[0] / 2
    assert [slope.item() for slope in slopes] == pytest.approx([half, -half / 1.1], rel=0.12)


def test_a_second_call_leaves_the_generators_alone():
    own = torch.Generator()

    def f(x):
        return last(x) > 100 + torch.rand(len(x)) + torch.rand(len(x), generator=own)

    def states_after(context):
        torch.manual_seed(1), own.manual_seed(2)
        with context:
            price = mean_of(f, 500, batch_budget=1 << 15)(leaf(100.0))
        return price.detach(), torch.get_rng_state(), own.get_state()

    assert all(map(torch.equal, states_after(torch.enable_grad()), states_after(torch.no_grad())))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: last(x).relu(),
        lambda x: last(x) * (last(x).detach() > 100),
        lambda x: x.max(1).values,
        lambda x: torch.distributions.Normal(100.0, x[:, 0]).cdf(last(x)),  # It checks its arguments.
        lambda x: checkpoint(torch.relu, last(x) - 100, use_reentrant=False),
    ],
    ids=["kink", "detached", "unused indices", "unused comparisons", "checkpoint"],
)
def test_without_a_jump_the_function_is_called_once_and_each_path_has_its_own_slope(f):
    counts, spot = [], leaf(100.0)
    price = mean_of(lambda x: (counts.append(len(x)), f(x))[1], 500)(spot)
    assert counts.count(500) == 1
    pathwise = f(year(spot).sample_par(500, at=DATES, key=1)).mean()
    torch.testing.assert_close(torch.autograd.grad(price, spot), torch.autograd.grad(pathwise, spot))


def test_a_comparison_in_a_drift_that_is_stepped(device):
    def model(x0):
        return p.Sde(stepped(lambda t, x: -x.sign()), 1.0, x0, 11, dtype="f64", device=device)

    up, down = (model(x0).expectation(last, 1 << 17, key=2).mean.item() for x0 in (0.4, 0.2))
    x0 = leaf(0.3, device)
    model(x0).expectation(last, 1 << 15, key=1).mean.backward()
    assert x0.grad.item() == pytest.approx((up - down) / 0.2, abs=0.03)
    assert torch.autograd.grad(model(x0).sample_map(8, last, key=1).mean(), x0)[0] == 1


def safe_root(x):
    return torch.where(digital(x), torch.where(digital(x), last(x) - 110, 1).sqrt() + 1, 0)


@pytest.mark.parametrize(
    ("f", "order", "message"),
    [
        (lambda x: x.mode(1).indices, 1, "`mode`"),
        (lambda x: (x.flatten() > 100).view(x.shape).sum(1), 1, "`gt`, whose result has no axis"),
        (lambda x: last(x).bfloat16() > 100, 1, "too coarse"),
        (lambda x: last(x).float().round(decimals=4), 1, "`round`, whose stairs are too fine"),
        (lambda x: checkpoint(digital, x, use_reentrant=False), 1, "inside a checkpoint"),
        (lambda x: last(x) > torch.from_numpy(np.random.default_rng().normal(100, 20, len(x))), 1, "again"),
        (safe_root, 1, "not finite"),
        (lambda x: x.quantile(0.3, 1), 2, "`quantile`"),
        (lambda x: (x - 100).norm(1, dim=1), 2, "`norm`"),
        (lambda x: (x - 100).relu().amax(1), 2, "`amax`, since an earlier kink"),
    ],
)
def test_what_has_no_method_is_refused_when_the_derivative_is_taken(f, order, message):
    mean, spot = mean_of(f, 500), leaf(100.0)
    value = mean(spot)
    if order == 2:
        (value,) = torch.autograd.grad(value, spot, create_graph=True)
    with pytest.raises(NotImplementedError, match=message):
        value.backward()
    if "checkpoint" in message and torch.__version__ < "2.13":
        return  # Torch itself refuses a checkpoint under jacfwd.
    with pytest.raises(NotImplementedError, match=message):
        (jacfwd(mean) if order == 1 else jacfwd(jacfwd(mean)))(spot.detach())


def test_a_refusal_spares_other_payoffs_and_other_tensors():
    spot, scale = leaf(100.0), leaf(2.0)
    f = on_stored_paths(lambda x: {"forward": last(x), "odd": scale * x.mode(1).indices})
    prices = year(spot).expectation(f, 100, key=1)
    assert torch.autograd.grad(prices["forward"].mean, spot, retain_graph=True)[0] > 0
    assert torch.autograd.grad(prices["odd"].mean, scale)[0] == prices["odd"].mean / 2


def test_a_jump_in_the_kernel_is_refused_only_for_the_stored_paths_that_rest_on_it():
    spot = leaf(100.0)
    statistics = {"hit": p.FirstPassage(level=95.0, direction="down"), "high": p.RunningMax()}
    gbm = p.Gbm(0.0, 0.2, 5, spot, statistics=statistics)

    def greeks(process, f, order=1):
        return process.greeks(on_stored_paths(f), 64, [spot], key=1, order=order)

    greeks(gbm, lambda q: last(q.high))
    with pytest.raises(NotImplementedError, match=r"second derivative .* statistic 'high'"):
        greeks(gbm, lambda q: last(q.high), order=2)
    with pytest.raises(NotImplementedError, match="statistic 'hit'"):
        greeks(gbm, lambda q: last(q.x) * last(q.hit).isinf(), order=2)
    with pytest.raises(NotImplementedError, match="the model's functions"):
        greeks(p.Sde(lambda t, x: torch.where(x > 100, -1.0, 1.0), 1.0, spot, 5), last, order=2)


IN_TWO_UNITS = {
    "ratio": lambda x: (last(x) > 105) * (last(x) / 100 > 1.05),
    "logarithm": lambda x: (last(x) > 105) * ~(last(x).log() <= math.log(105)),
    "a minimum and its term": lambda x: (x.amin(1) < 98) * (last(x) / 100 < 0.98),
}


@pytest.mark.parametrize("name", IN_TWO_UNITS)
def test_one_boundary_in_two_units_counts_once(device, name):
    """Each payoff is a digital, whose vega is small beside the change that a shifted boundary makes."""
    sigma, (strike, side) = leaf(0.2, device), (98, -1) if "minimum" in name else (105, 1)
    payoff = on_stored_paths(IN_TWO_UNITS[name])
    _, (vega,) = p.Gbm(0.0, sigma, 5, 100.0).greeks(payoff, 1 << 15, [sigma], key=1)
    d = math.log(100 / strike) / 0.2 - 0.1
    assert abs(vega.mean + side * stats.norm.pdf(d) * (d + 0.2) / 0.2) < 4 * vega.stderr < 0.06


@pytest.mark.parametrize("mode", ["vmap", "compile"])
def test_two_units_are_found_under_transforms(device, mode, fresh_compiler):
    def mean(sigma):
        payoff = IN_TWO_UNITS["ratio"]
        payoff = on_stored_paths(payoff) if mode == "vmap" else payoff
        return p.Gbm(0.0, sigma, 2, 100.0).expectation(payoff, 1 << 14, key=1).mean

    sigma = leaf(0.2, device)
    if mode == "vmap":
        vega = vmap(grad(mean))(sigma.detach().expand(2))[1]
    else:
        (vega,) = torch.autograd.grad(torch.compile(mean, backend="aot_eager", fullgraph=True)(sigma), sigma)
    d = math.log(100 / 105) / 0.2 - 0.1
    assert abs(vega + stats.norm.pdf(d) * (d + 0.2) / 0.2) < 0.04


def test_a_window_keeps_clear_of_a_narrow_cluster(device):
    """A step without variance moves the price up by its drift. The count does not depend on the spot."""
    spot = leaf(100.0, device)
    heston = p.Heston(2.0, 0.05, 0.3, -0.6, 0.02, 5, s0=spot, v0=0.04, scheme="euler")
    rises = on_stored_paths(lambda paths: (paths.s.diff() > 0).sum(1))
    _, (delta,) = heston.greeks(rises, 1 << 15, [spot], key=1)
    assert abs(delta.mean) < 4 * delta.stderr < 4e-4


def slope_in_a_shift(f, m, device, order=1, n=3):
    """The derivative at a shift of 0 of ``f(normals, shift)``, which has ``n - 1`` normals for each path."""
    shift = leaf(0.0, device)
    walk = p.Bm(n, t=n - 1.0, dtype="f64", device=device)
    found = walk.greeks(on_stored_paths(lambda x: f(x.diff(), shift)), m, [shift], key=2, order=order)
    return found[1][0] if order == 1 else found[2][0][0]


def with_cluster(z, share, centre, width=0.0):
    """The second half of the normals ``z``, of which the first half sends a ``share`` to a cluster."""
    chooser, normal = z.chunk(2, 1)
    return torch.where(chooser < stats.norm.ppf(share), centre + width * normal, normal)


@pytest.mark.parametrize(
    ("centre", "width", "order"),
    [(0.002, 0.0, 1), (0.03, 0.003, 1), (0.01, 0.0, 2)],
    ids=["an atom", "a cluster", "beside a kink"],
)
def test_a_cluster_that_is_too_rare_for_the_pilot_is_found(device, centre, width, order):
    def f(z, shift):
        gap = with_cluster(z, 0.004, centre, width) + shift
        return (gap > 0 if order == 1 else gap.relu()).sum(1)

    truth = 0.996 * stats.norm.pdf(0) + (0.004 * stats.norm.pdf(0, centre, width) if width else 0)
    found = slope_in_a_shift(f, 100_000, device, order)
    assert abs(found.mean - truth) < 3.5 * found.stderr < 0.3 * truth


def test_a_rare_atom_on_the_boundary_can_be_met(device):
    shift = leaf(0.0, device)
    is_capped = on_stored_paths(lambda x: (x[:, 1] + shift).clamp(max=2.7) == 2.7)
    walk = p.Bm(2, dtype="f64", device=device, batch_budget=1 << 23)
    walk.expectation(is_capped, 1 << 20, key=1).mean.backward()
    assert shift.grad.item() == pytest.approx(stats.norm.pdf(2.7), rel=0.3)


def tripled(y, level):
    """``y > level``, in a unit that is far from linear across a window."""
    return (3 * y).exp() > math.exp(3 * level)


@pytest.mark.parametrize("unit", [tripled, lambda y, level: y * y > level**2], ids=["exp", "square"])
def test_one_boundary_in_curved_units_in_a_tail_is_as_good_as_one_comparison(device, unit):
    def both(z, shift):
        return (z[:, 0] + shift > 2.75) & unit(z[:, 0] + shift, 2.75)

    found = slope_in_a_shift(both, 100_000, device, n=2)
    single = slope_in_a_shift(lambda z, shift: z[:, 0] + shift > 2.75, 100_000, device, n=2)
    assert abs(found.mean - stats.norm.pdf(2.75)) < 3 * found.stderr < 5 * single.stderr


def test_a_comparison_in_a_curved_unit_does_not_seem_to_move_away_from_its_partner(device):
    """No path meets both conditions, so only an error in their relative motion gives a slope."""

    def neither(z, shift):
        return (z[:, 0] + shift > 1) & ~tripled(z[:, 0] + shift, 1)

    assert abs(slope_in_a_shift(neither, 30_000, device, n=2).mean) < 0.01 * stats.norm.pdf(1)


def test_another_comparison_does_not_empty_a_window_in_a_heavy_tail(device):
    def f(z, shift):
        return (z[:, 0] + shift > 0) & tripled(z[:, 1] + shift, 2.5)

    found = slope_in_a_shift(f, 100_000, device)
    truth = stats.norm.pdf(2.5) / 2 + stats.norm.pdf(0) * stats.norm.sf(2.5)
    assert abs(found.mean - truth) < 3 * found.stderr < 0.5 * truth


def test_a_window_in_a_heavy_tail_holds_enough_paths(device):
    found = slope_in_a_shift(lambda z, shift: (z[:, 0] + shift).exp() > math.exp(3), 100_000, device, n=2)
    assert abs(found.mean - stats.norm.pdf(3)) < 3 * found.stderr < stats.norm.pdf(3)


RARE, NARROW = 0.0015, 0.002  # Too few paths for a count of the gaps to show them.
IS_RARE = float(stats.norm.ppf(RARE))
ACROSS = (1 - RARE + RARE / NARROW) * stats.norm.pdf(0)  # The cluster adds three quarters.


def mean_across_a_cluster(shift, m=20_000, is_kink=False, dtype="f64", key=2, **options):
    """Its slope at 0, or for a kink its curvature, is ``ACROSS``."""

    def f(x):
        gap = torch.where(x[:, 1] < IS_RARE, NARROW, 1.0) * x.diff()[:, 1] + shift
        return gap.relu() if is_kink else gap > 0

    walk = p.Bm(3, t=2.0, dtype=dtype, device=shift.device, **options)
    return walk.expectation(f if torch.compiler.is_compiling() else on_stored_paths(f), m, key=key).mean


@pytest.mark.parametrize(
    ("share", "width", "m", "order", "useful"),
    [(0.00115, 0.0046, 20_000, 1, 0.4), (0.004, 0.002, 200_000, 1, 0.3), (0.01, 0.02, 50_000, 2, 0.4)],
)
def test_a_rare_cluster_across_the_boundary_has_an_honest_error(device, share, width, m, order, useful):
    def f(z, shift):
        gap = with_cluster(z, share, 0.0, width) + shift
        return (gap > 0 if order == 1 else gap.relu()).sum(1)

    truth = (1 - share + share / width) * stats.norm.pdf(0)
    found = slope_in_a_shift(f, m, device, order)
    assert abs(found.mean - truth) < 3.5 * found.stderr < useful * truth


def test_the_paths_without_a_jump_are_such_a_cluster(device):
    shift, counts = leaf(0.0, device), np.arange(60)
    model = p.LevyDiffusion(0.0, 0.003, torch.distributions.Normal(0.0, 0.3), 6.0, 5, device=device)
    _, (found,) = model.greeks(on_stored_paths(lambda x: last(x) + shift > 0), 50_000, [shift], key=1)
    truth = stats.poisson.pmf(counts, 6) @ stats.norm.pdf(0, 0, np.sqrt(0.003**2 + 0.3**2 * counts))
    assert abs(found.mean - truth) < 3.5 * found.stderr < 0.3 * truth


@pytest.mark.parametrize(
    "options", [{"dtype": "f32"}, {"sampler": "antithetic"}, {"sampler": "sobol"}], ids=str
)
def test_a_cluster_is_found_on_any_kind_of_paths(device, options):
    shift = leaf(0.0, device)
    (slope,) = torch.autograd.grad(mean_across_a_cluster(shift, **options), shift)
    assert slope.item() == pytest.approx(ACROSS, rel=0.3)


def test_a_cluster_is_found_in_every_mode(device):
    class Mean(torch.nn.Module):
        def forward(self, shift):
            return mean_across_a_cluster(shift)

    shift = leaf(0.0, device)
    (slope,) = torch.autograd.grad(mean_across_a_cluster(shift), shift)
    assert slope.item() == pytest.approx(ACROSS, rel=0.3)
    forward = vmap(jacfwd(mean_across_a_cluster))(shift.detach().expand(2))
    assert forward[1].item() == pytest.approx(ACROSS, rel=0.3)
    exported = torch.export.export(Mean(), (shift,)).module()
    torch.testing.assert_close(torch.autograd.grad(exported(shift), shift)[0], slope)

    (slope,) = torch.autograd.grad(mean_across_a_cluster(shift, is_kink=True), shift, create_graph=True)
    (curvature,) = torch.autograd.grad(slope, shift)
    assert curvature.item() == pytest.approx(ACROSS, rel=0.3)


def test_a_cluster_is_found_in_a_cuda_graph(cuda):
    shift, key = leaf(0.0, cuda), torch.tensor([2, 0], device=cuda)

    def slope():
        return torch.autograd.grad(mean_across_a_cluster(shift, key=key), shift)[0]

    graph, found = graph_of(slope)
    graph.replay()
    assert found.item() == pytest.approx(ACROSS, rel=0.3)


def test_a_cluster_is_found_in_many_compiled_chunks(device, fresh_compiler):
    shift = leaf(0.0, device)
    compiled = torch.compile(mean_across_a_cluster, fullgraph=True, backend="eager")
    (slope,) = torch.autograd.grad(compiled(shift, batch_budget=4 * 24 * 4000), shift)  # Five chunks.
    assert slope.item() == pytest.approx(ACROSS, rel=0.3)


def test_a_compiled_chunk_sees_a_cap_that_few_paths_reach(device, fresh_compiler):
    """The paths on the cap are too few for a peak, and without them the window would hold half the term."""
    shift = leaf(0.0, device)

    def mean(key):
        walk = p.Bm(2, dtype="f64", device=device)
        return walk.expectation(lambda x: (x[:, 1] + shift).clamp(max=3) >= 3, 4000, key=key).mean

    compiled = torch.compile(mean, fullgraph=True, backend="eager")
    for key in range(80):
        compiled(torch.tensor([key, 0], device=device)).backward()
    assert shift.grad.item() / 80 == pytest.approx(stats.norm.pdf(3), rel=0.25)


def test_a_cap_that_most_compiled_chunks_miss_is_refused(device, fresh_compiler):
    shift = leaf(0.0, device)

    def mean():
        walk = p.Bm(2, dtype="f64", device=device, batch_budget=4 * 16 * 800)
        return walk.expectation(lambda x: (x[:, 1] + shift).clamp(max=3) >= 3, 4000, key=1).mean

    with pytest.raises(NotImplementedError, match="too few paths of a compiled chunk"):
        torch.compile(mean, fullgraph=True, backend="eager")().backward()


@pytest.mark.parametrize("order", [1, 2])
def test_values_that_float32_cannot_tell_apart_are_refused(device, order):
    def greek(dtype):
        spot = torch.tensor(100.0, dtype=dtype, device=device, requires_grad=True)
        f = on_stored_paths(lambda x: last(x) > 100 if order == 1 else (last(x) - 100).relu())
        found = p.Gbm(0.0, 3e-6, 2, spot).greeks(f, 20_000, [spot], order=order, key=1)
        return found[1][0] if order == 1 else found[2][0][0]

    found = greek(torch.float64)
    assert abs(found.mean - stats.norm.pdf(0) / 3e-4) < 4 * found.stderr < 0.25 * found.mean
    with pytest.raises(NotImplementedError, match="too close together"):
        greek(torch.float32)


def test_a_compiled_payoff_without_a_jump_draws_its_paths_once(fresh_compiler):
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep)
    torch.compile(mean_across_a_cluster, fullgraph=True, backend=backend)(leaf(0.0), 500, is_kink=True)
    assert sum(node.target is torch.ops.tensor0.paths.default for node in graphs[0].graph.nodes) == 1


class WithoutQuantiles(torch.distributions.Normal):
    def icdf(self, value):
        raise NotImplementedError


def test_the_few_paths_that_are_given_a_tiny_volatility_are_a_cluster(device):
    m, shift = 40_000, leaf(0.0, device)
    sigmas = torch.where(torch.arange(m, device=device) % 500 == 0, 0.005, 1.0).double()
    model = p.Ou(0.0, 0.0, p.PerPath(sigmas), 2, 0.0)
    _, (slope,) = model.greeks(on_stored_paths(lambda x: last(x) + shift > 0), m, [shift], key=1)
    truth = stats.norm.pdf(0) * (1 / sigmas).mean()
    assert abs(slope.mean - truth) < 3.5 * slope.stderr < 0.4 * truth


@pytest.mark.parametrize("source", ["PerPath", "start", "torch's law", "own draws", "captured", "rounding"])
def test_noise_that_no_nudge_reaches_is_not_taken_for_an_atom(device, source):
    """All the spread of each gap is from that source. It is standard normal, or nearly so."""
    m, shift, options, gap = 20_000, leaf(0.0, device), {}, last
    normals = p.Bm(2, device=device).sample_par(m, key=7)[:, 1]
    model, truth = p.Ou(0.0, 0.0, 0.0, 2, device=device), stats.norm.pdf(0)
    if source == "PerPath":
        model = p.Ou(0.0, 0.0, 0.0, 2, p.PerPath(normals.sort().values))
    elif source == "start":
        model = p.Ou(0.0, 0.0, p.PerStep([1.0, 0.0]), 3, t=2.0, device=device)
        options = {"start": model.sample_state(m, at=1, key=1)}
    elif source == "torch's law":
        model = p.LevyDiffusion(0.0, 0.0, WithoutQuantiles(0.0, 0.25), 16.0, 2, device=device)
    elif source == "own draws":
        gap = lambda x: last(x) + torch.randn(m, generator=torch.Generator().manual_seed(1)).to(device)  # noqa: E731
    elif source == "captured":
        gap = lambda x: last(x) + normals  # noqa: E731
    else:
        model, gap = p.Bm(2, device=device), lambda x: (last(x) + 30_000) - 30_000
    payoff = on_stored_paths(lambda x: gap(x) + shift > 0.001)
    model.expectation(payoff, m, **(options or {"key": 1})).mean.backward()
    assert shift.grad.item() == pytest.approx(truth, rel=0.1)
