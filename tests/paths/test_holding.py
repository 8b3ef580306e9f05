"""A process holds what it was given: through optimisers, moves, loading and assignment."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from support.checks import assert_same_bits, parts
from torch import distributions as d
from torch import nn

from catalogue.table import DEFAULTS
from torch_tensor0 import Expr
from torch_tensor0 import processes as p

F64 = torch.float64


def leaf(value, **options):
    return torch.tensor(value, requires_grad=True, **options)


def draw(process, m=6):
    return parts(process.sample_par(m, key=1))


def total(process):
    return sum(part.square().sum() for part in draw(process) if part.is_floating_point())


def levy(law, **common):
    return p.LevyDiffusion(0.0, 0.1, law, 3.0, 3, **common)


# Each takes a vector of two values.
FOLLOWERS = {
    "view": lambda w, **c: p.Gbm(0.0, w[0], 3, **c),
    "list": lambda w, **c: p.Gbm(0.0, [0.1, w[0], 0.2], 3, **c),
    "nested": lambda w, **c: p.MultiGbm(0.0, [w, (0.3, w[1]), np.ones(2)], np.eye(2), 3, 1.0, **c),
    "matrix": lambda w, **c: p.Mcgns([[1.0, w[0]], [w[0], 1.0]], 3, **c),
    "per step": lambda w, **c: p.Gbm(0.0, p.PerStep([w[1], 0.2]), 3, **c),
    "per path": lambda w, **c: p.Gbm(0.0, 0.2, 3, p.PerPath([w[0], *[1.0] * 5]), **c),
    "times": lambda w, **c: p.Bm(3, times=[0.0, w[0], 2.0], **c),
    "curve": lambda w, **c: p.HullWhite([w[0], 0.1, w[1]], 0.5, 0.1, 3, **c),
    "table": lambda w, **c: p.HestonSlv(1, 0.1, 0.1, 0, 0, 1, ([0.5, 2], [0.0], [[w[0], w[1]]]), 3, **c),
    "kernel": lambda w, **c: p.VolterraSde(p.SumOfExponentials([w[0], 3.0], [1.0, w[1]]), 0.1, 0.2, 4, **c),
    "factors": lambda w, **c: p.Cir2F(
        p.Cir(1, 1, 0.1, 3, [w[0], 1.0], scheme="euler"), p.Cir(1, 1, 0.1, 3), 0.0, **c
    ),
    "sde": lambda w, **c: p.Sde(0.1, 0.2, [w[0], 1.0], 3, **c),
    "our law": lambda w, **c: levy(p.DoubleExponential([w[0], 0.5], 3.0, 4.0), **c),
    "Chi2": lambda w, **c: levy(d.Chi2(w), **c),
    "Chi2 of an entry": lambda w, **c: levy(d.Chi2(w[-1]), **c),
    "Chi2 of a slice": lambda w, **c: levy(d.Chi2(w[-1:]), **c),
    "Beta": lambda w, **c: levy(d.Beta(*w), **c),
    "Weibull": lambda w, **c: levy(d.Weibull(w[0], w[1]), **c),
    "StudentT": lambda w, **c: levy(d.StudentT(w[1], 0.0, w[0]), **c),
    "FisherSnedecor": lambda w, **c: levy(d.FisherSnedecor(w[0], 9.0), **c),
    "Gumbel": lambda w, **c: levy(d.Gumbel(w[0], w[1]), **c),
    "Kumaraswamy": lambda w, **c: levy(d.Kumaraswamy(w[0], w[1]), **c),
    "inner law": lambda w, **c: levy(d.TransformedDistribution(d.Chi2(w[0]), d.TanhTransform()), **c),
    "our inner law": lambda w, **c: levy(
        d.TransformedDistribution(p.DoubleExponential(w[0], 3.0, 4.0), d.TanhTransform()), **c
    ),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_a_moved_process_follows_an_optimiser(device, name):
    w = leaf([0.4, 0.7])
    process = FOLLOWERS[name](w).to(device, F64)
    for _ in range(2):
        with torch.no_grad():
            w += 0.125
        expected = total(FOLLOWERS[name](w, device=device, dtype=F64))
        found = total(process)
        torch.testing.assert_close(found, expected)
        (gradient,) = torch.autograd.grad(found, w)
        torch.testing.assert_close(gradient, torch.autograd.grad(expected, w)[0])
        assert gradient.abs().sum() > 0


def test_a_mixture_follows_its_weights(device):
    logits = leaf([30.0, 0.0])
    sizes = d.MixtureSameFamily(d.Categorical(logits=logits), d.Normal(torch.tensor([1.0, 5.0]), 1e-3))
    process = p.CompoundPoisson(sizes, 1.0, 3, device=device)
    with torch.no_grad():
        logits.neg_()
        assert process.sample().sizes[1:].tolist() == pytest.approx([5, 5], abs=0.01)


def test_a_tensor_without_a_gradient_is_followed_through_a_change_of_dtype():
    start = torch.tensor(2)
    process = p.Gbm(0.0, 0.0, 2, start).double().float()
    start += 1
    assert process.sample().tolist() == [3, 3]


def test_a_parametrization_is_followed(device):
    process = p.Gbm(0.0, 0.0, 2, nn.Parameter(torch.tensor(2.0, device=device)))
    nn.utils.parametrize.register_parametrization(process, "x0", nn.Softplus())
    with torch.no_grad():
        process.sample()
        next(process.parameters()).fill_(30)
        assert process.sample()[0] == 30


class Owner(nn.Module):
    """Its process has the parameter in a list, and a view of another."""

    def __init__(self):
        super().__init__()
        self.start, self.rates = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor([9.0, 0.0]))
        self.process = p.Gbm(self.rates[1], 0.0, 2, [1.0, self.start])

    def forward(self):
        return self.process.sample(key=1)[1, -1]


def test_a_module_that_is_converted_keeps_training_its_process(device):
    owner = Owner().to(device, F64)
    with torch.no_grad():
        owner.start += 1
        owner.rates += 1
    owner().backward()
    assert [owner.start.grad.item(), owner.rates.grad[1].item()] == pytest.approx([np.e, 3 * np.e])
    assert set(owner.process.state_dict()) == {"mu", "sigma", "x0", "t"}
    assert owner.process.state_dict()["x0"].tolist() == owner.process.x0.tolist() == [1, 3]


@pytest.mark.usefixtures("fresh_compiler")
def test_a_list_is_followed_by_functional_call_compile_export_and_copies(device):
    owner = Owner()
    owner.process.mu = 0.0
    owner.to(device)
    five = torch.tensor(5.0, device=device)
    assert torch.func.functional_call(owner, {"start": five}, ()) == 5
    assert torch.func.functional_call(owner, {"process.x0": five.repeat(2)}, ()) == 5
    twins = [copy.deepcopy(owner), pickle.loads(pickle.dumps(owner))]
    twins.append(torch.export.export(copy.deepcopy(owner), ()).module())
    for module in (torch.compile(owner, fullgraph=True, backend="aot_eager"), *twins):
        assert module() == 2
        with torch.no_grad():
            next(module.parameters()).add_(1)
        assert module() == 3


# Loading


def forms_of_one_value():
    """Ways to give two parameters the same memory, or too little precision."""
    yield from ([tensor] * 2 for tensor in (torch.tensor(0.5), leaf(0.5), nn.Parameter(torch.tensor(0.5))))
    yield [torch.tensor(1), nn.Parameter(torch.tensor(1), requires_grad=False)]
    yield [(w := leaf([0.5, 0.5]))[0], w[0]]
    yield [(w := leaf(0.5)) * 1, w]
    yield [np.array(0.5)] * 2


@pytest.mark.parametrize("index", range(7))
def test_loading_gives_every_parameter_its_own_value(device, index):
    theta, v0 = list(forms_of_one_value())[index]
    process = p.Heston(2.0, theta, 0.3, -0.7, 0.0, 5, v0=v0, device=device, dtype=F64)
    source = p.Heston(2.0, 0.25, 0.3, -0.7, 0.0, 5, v0=0.125, device=device, dtype=F64)
    for _ in range(2):
        process.load_state_dict(source.state_dict())
        assert_same_bits(draw(process), draw(source))
        source.v0 = 0.375


def test_loading_fills_what_is_trained_and_no_other_tensor_of_the_user():
    theta, array, sigma = nn.Parameter(torch.tensor(0.5)), np.array(1.0, np.float32), leaf(0.25)

    def build(theta, s0, sigma, v0=None):
        return p.RlHeston(0.2, s0, v0, 1.0, theta, [sigma, 0.5], 0.0, 0.0, 3)

    process = build(theta, torch.from_numpy(array), sigma)
    process.load_state_dict(build(0.25, 0.1, 0.125).state_dict())
    assert process.v0 is process.theta is theta
    assert [theta.item(), sigma.item(), array, process.s0.item()] == [0.25, 0.125, 1, 0.1]
    state = build(0.75, 0.1, 0.375, v0=0.1).state_dict()
    state["sigma"][1] = 0.7
    process.load_state_dict(state)
    assert [theta.item(), process.v0.item(), *process.sigma.tolist()] == [0.75, 0.1, 0.375, 0.7]
    assert torch.autograd.grad(process.sigma.sum(), sigma)[0] == 1


@pytest.mark.parametrize("one", [np.array(0.2), torch.tensor(0.2).expand(2), leaf(0.2).expand(2)], ids=str)
def test_loading_spreads_out_a_single_value(one):
    process, source = (p.MultiGbm(0.0, sigma, np.eye(2), 3, 1.0, dtype=F64) for sigma in (one, [0.1, 0.3]))
    process.load_state_dict(source.state_dict())
    assert_same_bits(draw(process), draw(source))


def test_a_state_dict_that_does_not_fit_leaves_the_tensors_in_place():
    w = leaf([0.2, 0.3])
    process = p.Gbm(0.0, w, 3)
    with pytest.raises(RuntimeError, match="size mismatch for sigma"):
        process.load_state_dict(p.Gbm(0.0, 0.5, 3).state_dict())
    assert process.sigma is w
    assert w.tolist() == pytest.approx([0.2, 0.3])


def test_assigned_state_does_not_share_a_stream():
    source, process = p.Gbm(0.0, 0.2, 3, seed=1), p.Gbm(0.0, leaf(0.3), 3)
    process.load_state_dict(source.state_dict(), assign=True)
    assert_same_bits(process.sample(), source.sample())


# Assignment


@pytest.mark.parametrize("example", DEFAULTS, ids=str)
def test_no_argument_of_a_model_can_be_assigned_in_vain(example):
    process = example.build(5)
    names = {*inspect.signature(example.model).parameters, "n"}
    for name in names - {*process.state_dict(), "seed", "batch_budget", "max_events"}:
        with pytest.raises(AttributeError, match=f"{name} cannot become 7"):
            setattr(process, name, 7)


def test_assignments_that_take_effect(device):
    def same(process, twin):
        assert_same_bits(parts(process.sample_par(4, key=1)), parts(twin.sample_par(4, key=1)))

    gbm, w = p.Gbm(0.0, 0.2, 3, device=device), leaf(0.25)
    gbm.sample()
    gbm.seed = 5
    assert_same_bits(gbm.sample(), gbm.sample(key=5))
    gbm.seed, gbm.sigma, gbm.label = None, [w, 0.5], "anything else"
    with torch.no_grad():
        w += 0.5
    assert gbm.stream is None
    same(gbm, p.Gbm(0.0, [0.75, 0.5], 3, device=device))
    gbm.sigma = 0.1
    same(gbm, p.Gbm(0.0, 0.1, 3, device=device))

    rates = p.HullWhite(lambda t: 0.1 * t, 0.5, 0.1, 3, device=device)
    rates.sample()
    rates.theta = lambda t: 0.25 + 0 * t
    same(rates, p.HullWhite(0.25, 0.5, 0.1, 3, device=device))

    jumps = levy(d.Laplace(0.0, 0.1), device=device)
    jumps.distribution = d.Cauchy(1.0, 0.1)
    same(jumps, levy(d.Cauchy(1.0, 0.1), device=device))

    law = p.DoubleExponential(0.3, 3.0, 4.0)
    law.p = 0.9
    same(levy(law, device=device), levy(p.DoubleExponential(0.9, 3.0, 4.0), device=device))

    events = p.Poisson(1.0, t_max=1.0, max_events=20, device=device)
    events.max_events = 30
    assert events.sample().times.shape == (31,)


REFUSED_ASSIGNMENTS = [
    (lambda: levy(d.Normal(0.0, 1.0)), "distribution", d.Laplace(0.0, 1.0), AttributeError),
    (lambda: levy(d.Laplace(0.0, 1.0)), "distribution_loc", 1.0, AttributeError),
    (lambda: levy(d.Laplace(0.0, 1.0)), "distribution", d.Laplace(torch.zeros(2), 1.0), ValueError),
    (lambda: levy(p.Stable(1.5)), "distribution_beta", 0.5, AttributeError),
    (lambda: p.Stable(1.5), "beta", 0.5, AttributeError),
    (lambda: p.Rademacher(), "size", 0.0, ValueError),
    (lambda: p.RlKernel(0.2), "hurst", 0.3, AttributeError),
    (lambda: p.Sde(0.0, 1.0, 0.0, 3), "drift", lambda t, x: x, AttributeError),
    (lambda: p.Sde(0.0, 1.0, 0.0, 3, params={"k": lambda t: t}), "k", 1.0, AttributeError),
    (lambda: p.GbmIh(0.0, 0.2, 3), "sigmas", lambda t: t, AttributeError),
    (lambda: p.Cheyette(0.1, 0.1, 0.1, 3), "sigma", lambda t, x: t, AttributeError),
    (lambda: p.HullWhite(lambda t: t, 0.5, 0.1, 3), "theta", Expr.x(), AttributeError),
    (lambda: p.Poisson(1.0, 3), "max_events", 9, AttributeError),
    (lambda: p.Poisson(1.0, t_max=1.0), "max_events", -1, ValueError),
    (lambda: p.Bm(3), "batch_budget", 0, ValueError),
    (lambda: p.Gbm([0.0, 0.1], 0.2, 3), "sigma", [0.1, 0.2, 0.3], ValueError),
]


@pytest.mark.parametrize(("build", "name", "value", "error"), REFUSED_ASSIGNMENTS)
def test_assignments_that_are_refused(build, name, value, error):
    target = build()
    with pytest.raises(error, match=name):
        setattr(target, name, value)


def test_a_subclass_keeps_what_it_likes():
    class Market(p.Gbm):
        def __init__(self, scheme, scale):
            super().__init__(0.0, 0.2, 3, scheme=scheme)
            self.scheme, self.scale = scheme, scale

    market = Market("euler", 1.0)
    market.scale = 2.0
    with pytest.raises(AttributeError, match="scheme cannot become 'exact'"):
        market.scheme = "exact"


@pytest.mark.parametrize("names", ["mu r", "b r_f", "mu b", "mu r r_f", "r"])
def test_a_drift_is_given_in_one_way(names):
    drift = dict.fromkeys(names.split(), 0.1)
    with pytest.raises(ValueError, match="Give mu, b, or both r and r_f"):
        p.GbmLog(**drift, sigma=0.2, n=2)
    with pytest.raises(ValueError, match="Give mu, b, or both r and r_f"):
        p.BatesSvj(1.0, 0.0, 0.1, 0.1, 1.0, 0.1, 0.0, 2, **drift)


def test_no_other_argument_is_dropped():
    with pytest.raises(ValueError, match=r"theta=0\.1 conflicts"):
        p.HoLee(0.1, 3, f_T=0.03, theta=0.1)
    pair = p.Cir2F(p.Cir(1, 1, 0.1, 3), p.Cir(1, 1, 0.1, 3, seed=4), 0.0)
    assert_same_bits(pair.sample(), pair.sample(key=4))


# Missing values

MASKED = np.ma.array([0.1, 0.2], mask=[False, True])
WITH_MASKS = {
    "array": lambda x: p.Gbm(0.0, x, 3),
    "rows": lambda x: p.Gbm(0.0, [x, x], 3),
    "entries": lambda x: p.Gbm(0.0, list(x), 3),
    "beside a tensor": lambda x: p.Gbm(0.0, [torch.ones(2), x], 3),
    "per step": lambda x: p.Gbm(0.0, p.PerStep(x), 3),
    "per path": lambda x: p.Gbm(0.0, p.PerPath(x), 3),
    "curve": lambda x: p.HullWhite(x, 0.5, 0.1, 3),
    "function": lambda x: p.HullWhite(lambda t: x[np.asarray(t > 0.4, dtype=int)], 0.5, 0.1, 3).sample(),
    "law": lambda x: p.Rademacher(x),
    "kernel": lambda x: p.RlKernel(x),
    "assignment": lambda x: setattr(p.Gbm(0.0, 0.2, 3), "sigma", x),
    "noise": lambda x: p.Bm(3).sample_par(1, noise=x[None]),
}


@pytest.mark.parametrize("name", WITH_MASKS)
def test_a_masked_entry_is_refused(name):
    WITH_MASKS[name](np.ma.array(MASKED.data, mask=False))
    with pytest.raises(ValueError, match="masked or missing"):
        WITH_MASKS[name](MASKED)


def test_a_missing_entry_of_pandas_is_refused():
    pandas = pytest.importorskip("pandas")
    for value in (pandas.Series([0.1, None], dtype="Float64"), [0.1, pandas.NA], pandas.NA):
        with pytest.raises(ValueError, match="masked or missing"):
            p.Gbm(0.0, value, 3)
    with pytest.raises(ValueError, match="noise has masked or missing"):
        p.Bm(3).sample_par(1, noise=[pandas.Series([0.1, None], dtype="Float64")])
    assert p.Gbm(0.0, pandas.Series([0.1, 0.2], dtype="Float64"), 3).batch_shape == (2,)


def test_a_tensor_that_gains_a_batch_axis_in_place_gives_a_batch(device):
    sigma = torch.tensor(0.2, device=device)
    gbm = p.Gbm(0.05, sigma, 5)
    assert gbm.sample().shape == (5,)
    sigma.data = torch.full((3,), 0.2, device=device)
    assert gbm.sample().shape == (3, 5)


@pytest.mark.parametrize("at", [[-1], [3, 0, 3], [], [0, 4]])
def test_a_kept_sampler_serves_any_points_without_preparing_again(device, at, monkeypatch):
    heston = p.Heston(2.0, 0.04, 0.3, -0.7, 0.05, 5, device=device)
    whole = heston.sample_par(3, key=1)
    monkeypatch.delattr("torch_tensor0.sampling._sampler.inputs_of")
    assert_same_bits(parts(heston.sample_par(3, at=at, key=1)), [part[:, at] for part in whole])
