"""Joint as a process: its members, its drivers, its derivatives and what it refuses."""

import copy
import io
import itertools
import math
import re

import pytest
import torch
from torch import nn

from catalogue.table import DEFAULTS
from tests.support.checks import assert_mean
from tests.support.laws import assert_close
from tests.support.models import stepped
from torch_tensor0 import processes as p
from torch_tensor0.finance import DiscountCurve

F64 = {"dtype": torch.float64}
LINKED = {("stock.s", "rates.r"): 0.3}
FED = {"stock.mu": "rates"}


def heston(n=7, **changes):
    given = {"kappa": 2.0, "theta": 0.04, "sigma": 0.3, "rho": -0.6, "mu": 0.0, "s0": 100.0, **F64}
    return p.Heston(n=n, **given | changes)


def hull_white(n=7, **changes):
    return p.HullWhite(n=n, **{"theta": 0.01, "alpha": 0.3, "sigma": 0.05, "x0": 0.03, **F64} | changes)


def hybrid(correlations=LINKED, feeds=FED, *, stock=None, rates=None, **keywords):
    return p.Joint(
        {"stock": stock or heston(), "rates": rates or hull_white()}, correlations, feeds, **keywords
    )


def call(paths):
    return paths.rates.discount[..., -1] * (paths.stock.s[..., -1] - 100).relu()


def leaf(value, device="cpu"):
    return torch.tensor(value, device=device, requires_grad=True, **F64)


def correlations_of(*samples):
    return torch.corrcoef(torch.stack([sample.flatten() for sample in samples])).cpu()


def assert_same(found, expected):
    for own, other in zip(found, expected, strict=True):
        assert all(map(torch.equal, own, other))


def test_each_model_is_refused_or_keeps_its_paths_and_names_its_drivers():
    checked, refusals = 0, []
    for example in DEFAULTS:
        alone = example.build(2, **F64, **({"t": 1e-3} if "t" in example.values else {}))
        members = {"a": alone, "w": p.Bm(n=2, t=1e-3, **F64)}
        try:
            joint = p.Joint(members)
        except ValueError as error:
            refusals.append(str(error))
            continue
        expected = alone.sample_par(3, key=1)
        expected = expected if isinstance(expected, tuple) else (expected,)
        for found, wanted in zip(copy.deepcopy(joint).sample_par(3, key=1).a, expected, strict=True):
            assert_close(found, wanted)
        links = dict(zip(joint.drivers[:-1], itertools.cycle([0.25, -0.15, 0.1, 0.0]), strict=False))
        paths = p.Joint(members, {(name, "w"): link for name, link in links.items()}).sample_par(
            20_000, key=1
        )
        for driver, link in links.items():
            name, row = re.fullmatch(r"a\.(\w+)(?:\[(\d)\])?", driver).groups()
            driven = getattr(paths.a, name)[..., 1]
            if row and driven.dim() == 1:  # Another driver moves it too.
                continue
            driven = driven[:, int(row)] if row else driven
            gap = (driven - driven.median()).abs()
            has_no_jump = gap < 8 * gap.median()
            found = correlations_of(driven[has_no_jump], paths.w.x[has_no_jump, 1])[0, 1]
            assert abs(found - link) < 0.03, (str(example), driver)
            checked += 1
    assert checked > 80
    assert all(re.search("cannot be a member|the same grid", refusal) for refusal in refusals)


@pytest.mark.parametrize("scheme", ["qe", "euler"])
def test_a_correlation_is_that_of_the_drivers_and_each_member_keeps_its_own(device, scheme):
    members = {"a": heston(2, t=1e-3, scheme=scheme), "b": heston(2, t=1e-3, rho=0.4)}
    joint = p.Joint(members, {("a.s", "b.s"): 0.5, ("b.v", "a.v"): 0.3, ("a.s", "b.v"): -0.1}, device=device)
    a, b = joint.sample_par(60_000, at=[1], key=2)
    expected = [[1, -0.6, 0.5, -0.1], [-0.6, 1, 0, 0.3], [0.5, 0, 1, 0.4], [-0.1, 0.3, 0.4, 1]]
    assert (correlations_of(*a, *b) - torch.tensor(expected)).abs().max() < 0.015


def test_correlated_variances_keep_their_law_where_qe_takes_its_exponential_step(device):
    members = {name: heston(2, sigma=1.5, rho=0.0) for name in "ab"}
    a, b = p.Joint(members, {("a.v", "b.v"): 1.0}, device=device).sample_par(50_000, at=[1], key=1)
    assert 0.5 < (a.v == 0).double().mean() < 0.95
    assert_close(a.v, b.v)
    assert_mean(b.v[:, 0], 0.04)


def test_exact_steps_have_the_covariance_of_their_equations_on_any_grid(device):
    members = {"a": p.Ou(3.0, 0.0, 1.0, 2, x0=0.0), "b": p.Ou(1.0, 0.0, 1.0, 2, x0=0.0), "w": p.Bm(n=2)}
    pairs = {("a", "b"): 0.8, ("a", "w"): 0.5}
    a, b, w = p.Joint(members, pairs, device=device, **F64).sample_par(100_000, at=[1], key=1)
    assert_mean((a.x * b.x)[:, 0], 0.8 * (1 - math.exp(-4)) / 4)
    assert_mean((a.x * w.x)[:, 0], 0.5 * (1 - math.exp(-3)) / 3)
    assert_mean((b.x * w.x)[:, 0], 0.0)

    members["a"] = p.HullWhite2F(0.0, 2.0, 1.0, 3.0, -0.5, 1.0, 2)
    pairs = {("a.r", "w"): 0.2, ("a.u", "w"): 0.5}
    a, _, w = p.Joint(members, pairs, device=device, **F64).sample_par(100_000, at=[1], key=1)
    fast, slow = (1 - math.exp(-2)) / 2, 1 - math.exp(-1)
    assert_mean((a.r * w.x)[:, 0], 0.2 * fast + 0.5 * 3 * (slow - fast))
    assert_mean((a.u * w.x)[:, 0], 0.5 * 3 * slow)


def test_the_one_normal_of_a_diffusion_and_its_jumps_is_correlated_for_the_diffusion_alone(device):
    jumpy = p.MjdLog(mu=0.0, sigma=0.2, lambda_=2.0, nu=0.0, omega=0.5, n=2)
    a, w = p.Joint({"a": jumpy, "w": p.Bm(n=2)}, {("a", "w"): 0.7}, device=device).sample_par(50_000, key=1)
    assert_mean((a.s.log() * w.x)[:, 1], 0.7 * 0.2)


def test_correlations_may_change_with_time(device):
    matrices = p.PerStep([[[1.0, rho], [rho, 1.0]] for rho in (0.8, -0.5)])
    members = {"basket": p.MultiGbm(0.0, 0.2, matrices, 3, [1.0, 1.0]), "w": p.Bm(n=3)}
    joint = p.Joint(members, {("basket.x[1]", "w"): p.PerStep([0.5, -0.2])}, device=device)
    basket, w = joint.sample_par(30_000, key=1)
    for step, (rho, link) in enumerate([(0.8, 0.5), (-0.5, -0.2)]):
        found = correlations_of(*basket.x.log().diff()[..., step].T, w.x.diff()[:, step])
        assert (found - torch.tensor([[1, rho, 0], [rho, 1, link], [0, link, 1]])).abs().max() < 0.025


def test_members_are_independent_though_two_processes_with_one_seed_are_not():
    a, b = p.Joint({"a": p.Bm(n=2, seed=1), "b": p.Bm(n=2, seed=1)}).sample_par(20_000, at=[1])
    assert abs(correlations_of(a.x, b.x)[0, 1]) < 0.03
    assert torch.equal(a.x, p.Bm(n=2, seed=1).sample_par(20_000, at=[1]))


def test_derivatives_are_those_of_bumps_on_every_route(device):
    def built(link, of_variance, rho, sigma, s0):
        pairs = {("stock.s", "rates"): link, ("stock.v", "rates"): of_variance}
        return hybrid(pairs, stock=heston(rho=rho, s0=s0), rates=hull_white(sigma=sigma), device=device)

    def smooth(paths):
        return paths.rates.discount[..., -1] * paths.stock.s[..., -1].sqrt() * paths.rates.r[..., 3].exp()

    values = [0.3, -0.2, -0.6, 0.05, 100.0]
    wrt = [leaf(value, device) for value in values]
    joint = built(*wrt)
    assert joint.device_fallback(smooth) is None
    _, greeks = joint.greeks(smooth, 200, wrt, key=1)
    stored = torch.autograd.grad(smooth(joint.sample_par(200, key=1)).mean(), wrt)
    for place, value in enumerate(values):
        batch = [*values[:place], [value + 1e-6, value - 1e-6], *values[place + 1 :]]
        up, down = built(*batch).expectation(smooth, 200, key=1).mean
        assert_close(greeks[place].mean, (up - down) / 2e-6, 1e-6)
        assert_close(stored[place], greeks[place].mean)


def test_many_members_share_inputs_and_stay_in_the_kernel(device):
    spots, matrix = leaf([100.0] * 8, device), leaf((0.3 + 0.7 * torch.eye(8)).tolist(), device)
    members = {f"a{i}": heston(3, s0=spots[i], scheme="euler", device=device) for i in range(8)}
    joint = p.Joint(members, {tuple(f"{name}.s" for name in members): matrix})

    def best(paths):
        return torch.stack([each.s[:, -1] for each in paths]).logsumexp(0)

    assert joint.device_fallback(best) is None
    _, greeks = joint.greeks(best, 100, [spots, matrix], key=1)
    stored = torch.autograd.grad(best(joint.sample_par(100, key=1)).mean(), [spots, matrix])
    for found, expected in zip(greeks, stored, strict=True):
        assert_close(found.mean, expected)
    first, *_, last = joint.sample_par(20_000, at=[1], key=1)
    assert abs(correlations_of(first.s.log(), last.s.log())[0, 1] - 0.3) < 0.03
    with torch.no_grad():
        spots[0] = -1.0
    assert joint.sample(key=1).a0.s.isnan().all()


def test_it_follows_an_optimiser_and_is_stored(device):
    link, sigma = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.tensor(0.05))
    stock = heston(mu=DiscountCurve([1.0], [1.02]), kappa=p.PerStep([1.0, 2.0, 3.0] * 2), seed=4)
    rates = hull_white(sigma=sigma, theta=lambda t: 0.01 * t)
    joint = hybrid({("stock.s", "rates"): link}, {"stock.mu": "rates + stock.mu"}, stock=stock, rates=rates)
    joint.to(device)
    assert set(joint.parameters()) == {link, sigma}
    before = joint.sample_par(4, key=1)
    joint.expectation(call, 100).mean.backward()
    torch.optim.SGD(joint.parameters(), 1e-3).step()
    after = joint.sample_par(4, key=1)
    assert not torch.equal(before.rates.r, after.rates.r)

    file = io.BytesIO()
    torch.save((joint, after), file)
    file.seek(0)
    reopened, paths = torch.load(file, weights_only=False)
    assert_same(paths, after)
    assert_same(reopened.sample_par(4), joint.sample_par(4))
    reopened.correlation_0 = nn.Parameter(torch.tensor(-0.5, device=device))
    reopened.load_state_dict(joint.state_dict())
    assert_same(reopened.sample_par(4), joint.sample_par(4))
    assert joint.float().sample().rates.discount.dtype == torch.float32


@pytest.mark.parametrize("sampler", ["antithetic", "sobol"])
def test_samplers_statistics_and_uneven_grids(device, sampler):
    times = [0.0, 0.1, 0.2, 1.0, 1.1, 2.5, 3.0]
    high = {"high": p.RunningMax("stock_s")}
    joint = hybrid(times=times, sampler=sampler, statistics=high, device=device)
    paths = joint.sample_par(2**13, key=1)
    assert_close(paths.high, paths.stock.s.cummax(-1).values)
    assert_mean((paths.stock.s * paths.rates.discount)[:, -1], 100.0)
    assert_close(joint.expectation(call, 2**13, key=1).mean, call(paths).mean())
    own = hybrid(stock=heston(times=times), rates=hull_white(times=times), sampler=sampler, device=device)
    assert_close(copy.deepcopy(own).sample_par(2**13, key=1).stock.s, paths.stock.s)


def test_chunks_and_functions_of_the_paths(device):
    joint = hybrid(stock=heston(s0=p.PerPath(torch.linspace(90, 110, 300))), batch_budget=4096, device=device)
    paths = joint.sample_par(300, key=1)
    assert_close(paths.stock.s[:, 0].cpu(), torch.linspace(90, 110, 300).double())
    assert_close(joint.sample_map(300, call, key=1), call(paths))
    assert_same(joint.sample_map(300, lambda chunk: chunk, key=1), paths)


def test_a_member_that_captures_tensors(device):
    scale = leaf(0.2, device)
    own = p.Sde(
        lambda t, x, mu: mu * x,
        lambda t, x, mu: scale * x,
        100.0,
        7,
        params={"mu": 0.0},
        device=device,
        **F64,
    )
    euler = p.Gbm(0.0, scale, 7, 100.0, scheme="euler")
    found, expected = (
        hybrid({("stock", "rates"): 0.5}, stock=stock, device=device).sample_par(9, key=1).stock.x
        for stock in (own, euler)
    )
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sum(), scale)[0] for x in (found, expected)))


def test_beside_a_member_that_is_stepped_only_normals_are_drawn(device):
    def beside(drift, other):
        return p.Joint({"own": p.Sde(drift, 0.1, 1.0, 7, **F64), "other": other}, device=device)

    def drift(t, x):
        return -x

    in_torch, traced = (beside(each, heston(scheme="euler")) for each in (stepped(drift), drift))
    assert in_torch.device_fallback()
    assert not traced.device_fallback()
    assert_close(in_torch.sample_par(9, key=1).other.s, traced.sample_par(9, key=1).other.s)
    for other in (heston(), p.Cir(2.0, 0.04, 0.5, 7, **F64), p.Nig(0.0, 0.2, 0.3, 7, **F64)):
        with pytest.raises(ValueError, match=r"another part of it needs: (exponential|gamma|uniform)"):
            beside(stepped(drift), other).sample_par(9, key=1)


def test_a_volatility_that_is_fed_is_read_at_the_start_of_the_step(device):
    members = {"stock": p.Gbm(0.0, 0.0, 4), "vol": p.Gbm(0.0, 0.8, 4, x0=0.2)}
    joint = p.Joint(members, {("stock", "vol"): -0.9}, {"stock.sigma": "vol"}, device=device, **F64)
    paths = joint.sample_par(50_000, key=1)
    assert paths.vol._fields == ("x",)
    assert_mean(paths.stock.x[:, -1], 1.0)
    assert p.Joint(members, feeds={"stock.sigma": "-vol"}, device=device).sample().stock.x[-1].isnan()


def test_compiled_and_in_jax(fresh_compiler):
    joint = hybrid()
    compiled = torch.compile(lambda: call(joint.sample_par(5, key=7)), backend="aot_eager", fullgraph=True)
    assert_close(compiled(), call(joint.sample_par(5, key=7)))

    jax = pytest.importorskip("jax")
    from torch_tensor0.jax import processes as q

    def price(link, library, key):
        members = {"stock": library.Gbm(0.0, 0.2, 4), "rates": library.HullWhite(0.01, 0.3, 0.05, 4)}
        joint = library.Joint(members, {("stock", "rates"): link}, FED)
        paths = joint.sample_par(50, key=key)
        mean = joint.expectation(lambda each: each.stock.x[:, -1], 50, key=key).mean
        return (paths.stock.x * paths.rates.r).mean() + mean

    link = torch.tensor(0.3, requires_grad=True)
    (expected,) = torch.autograd.grad(price(link, p, 7), link)
    found = jax.jit(jax.grad(lambda link: price(link, q, jax.random.key(7))))(0.3)
    assert float(found) == pytest.approx(expected.item(), rel=1e-3)


def test_impossible_correlations_are_refused_or_give_nan(device):
    with pytest.raises(ValueError, match=r"not positive semidefinite.*stock\.s, stock\.v, rates\.r"):
        hybrid({("stock.s", "rates"): [0.5, 0.81]}, device=device)  # With rho, the most is 0.8.
    link = leaf(0.8, device)
    joint = hybrid({("stock.s", "rates"): link}, device=device)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        joint.stock_rho = -0.7
    assert joint.sample().rates.r.isfinite().all()
    with torch.no_grad():
        link += 0.01
    assert joint.sample().rates.r[-1].isnan()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: hybrid({("stock.v", "rates"): 0.1}, stock=heston(scheme="exact")),
            r"no driver 'stock.v'. The drivers are: stock.s, rates.r\.",
        ),
        (lambda: hybrid({("stock", "rates"): 0.1}), "no driver 'stock'"),
        (lambda: hybrid({("stock.s", "stock.v"): 0.1}), "drivers of one member"),
        (lambda: hybrid(LINKED | {("rates", "stock.s"): 0.1}), "twice"),
        (lambda: hybrid({("stock.s", "rates"): 1.5}), "between -1 and 1"),
        (lambda: hybrid({"stock.s": 0.1}), "two drivers or more"),
        (lambda: hybrid(feeds={"stock.drift": "rates"}), "the parameters are stock.kappa"),
        (lambda: hybrid(feeds={"stock.mu": "bonds"}), "the members are stock, rates, and not bonds"),
        (lambda: hybrid(feeds={"stock.mu": "rates.x"}), "rates.x is no single value"),
        (lambda: hybrid(feeds={"stock.mu": "rates +"}), "no formula"),
        (lambda: hybrid(feeds={"stock.mu": "rates[0]"}), "cannot hold"),
        (lambda: hybrid(feeds={"stock.mu": len}), "must hold strings"),
        (lambda: hybrid(feeds={"stock.s0": "rates"}), "needs it at its start"),
        (lambda: hybrid(feeds=FED | {"rates.theta": "log(stock.s)"}), "cycle"),
        (
            lambda: hybrid({}, {"rates.b": "stock.v"}, rates=p.HullWhite2F(0, 1, 1, 1, 0, 1, 7, **F64)),
            "prepares all steps from it",
        ),
        (lambda: hybrid(statistics={"stock": p.RunningMax()}), "is taken"),
        (lambda: hybrid(rates=hull_white(8)), "the same grid"),
        (lambda: hybrid(rates=hull_white(t=2.0)), "the same grid"),
        (lambda: hybrid(rates=hull_white(dtype=torch.float32)), "differ in dtype"),
        (lambda: hybrid(stock=heston(sampler="sobol")), "Give those to the Joint"),
        (lambda: p.Joint({"a": p.Fbm(0.3, 7)}), "cannot be a member"),
        (lambda: p.Joint({"a": hybrid()}), "list its members"),
        (lambda: p.Joint({"a": heston(), "a_b": heston()}), "could be a parameter"),
        (lambda: p.Joint([heston()]), "must be a dict"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
