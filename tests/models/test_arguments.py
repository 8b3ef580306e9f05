"""What people pass: values outside a domain, curves, laws and arrays."""

import math
import pickle

import numpy as np
import pytest
import torch
from support.checks import assert_mean, assert_same_bits, parts
from support.laws import assert_close
from support.models import every_model
from torch import distributions as d

from catalogue.markets import FORWARDS, TENOR, VOLATILITIES
from catalogue.table import example_of
from torch_tensor0 import Expr
from torch_tensor0 import processes as p

NOT_SEMIDEFINITE = [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]
# These mean the same wherever they appear.
ALWAYS_OUTSIDE = {"t": 0.0, "sigma": -0.1, "sigma1": -0.1, "s0": 0.0, "hurst": 1.0, "rho0": 1.5, "j": 0.0}
OUTSIDE = {
    p.Gbm: {"x0": 0.0},
    p.GbmIh: {"sigmas": -0.1},
    p.DisplacedDiffusion: {"beta": -2.0},
    p.MultiGbm: {"rho": NOT_SEMIDEFINITE, "x0": [1, 0, 1]},
    p.RegimeSwitchingDiffusion: {"q_matrix": np.ones((3, 3)), "vols": [0.1, -0.1, 0.1]},
    p.Cev: {"gamma": -0.1},
    p.FouqueOU2D: {"epsilon": 0.0},
    p.Cir: {"mu": -0.1, "x0": -0.1},
    p.SquaredBessel: {"delta": -0.1},
    p.RadialOU: {"kappa": -0.1},
    p.ThreeHalf: {"x0": 0.0},
    p.FellerRoot: {"theta3": 2.0},
    p.Ckls: {"theta1": -0.1, "theta4": -0.1},
    p.Jacobi: {"alpha": 3.0, "x0": 1.1},
    p.Kimura: {"x0": -0.1},
    p.Verhulst: {"k": 0.0},
    p.Logistic: {"a": -0.1},
    p.Pearson: {"c": -1.0, "a": -0.3},
    p.Hyperbolic2: {"beta": 2.0, "delta": 0.0},
    p.AitSahalia: {"x0": 0.0},
    p.Wishart: {"alpha": 0.9, "x0": [[1, 2], [2, 1]]},
    p.Heston: {"rho": 1.1, "v0": -0.1},
    p.Heston2D: {"rho": [0.9, 0.9, 0, -0.9, 0, 0]},
    p.HestonSlv: {"eta": 1.1},
    p.HestonHullWhite2F: {"rho": 2 * np.eye(4)},
    p.Sabr: {"beta": 1.1, "f0": -1.0},
    p.MultifactorSabr: {"knots": [1.1, 0.4]},
    p.TengSCP: {"mu": 1.0},
    p.BlackKarasinski: {"r0": 0.0},
    p.Cir2F: {"phi": math.inf},
    p.DuffieKan: {"gamma_": -1.0},
    p.Lmm: {"l0": [0.1, 0.0, 0.1], "corr": np.triu(np.ones((3, 3)))},
    p.WuZhangD: {"nu": -0.1},
    p.Merton: {"lambda_": -1.0, "distribution_scale": -0.1},
    p.Kou: {"distribution_eta1": 1.0, "distribution_p": 1.1},
    p.Hkde: {"eta1": 1.0, "p_up": -0.1},
    p.Bns: {"rho": 30.0},
    p.Svcgmy: {"alpha": 2.0},
    p.HawkesJD: {"alpha": 3.0},
    p.Vg: {"nu": 0.0},
    p.Cgmy: {"alpha": 0.0, "c": 0.0},
    p.AlphaStableSubordinator: {"alpha": 1.0},
    p.TemperedStableSubordinator: {"epsilon": 0.0},
    p.Poisson: {"lambda_": 0.0},
    p.CompoundPoisson: {"lambda_": 0.0},
    p.CustomJt: {"distribution_rate": 0.0},
    p.CompoundCustom: {"jump_times_distribution_concentration": 0.0},
    p.Hawkes: {"alpha": 2.0},
    p.MultivariateHawkes: {"alpha": [[0.6, 9.0], [0.9, 1.0]]},
    p.Wn: {"std_dev": 0.0},
    p.Mcgns: {"rho": NOT_SEMIDEFINITE},
    p.Arch: {"alpha": [0.1, -0.1]},
    p.Garch: {"beta": [0.5, 0.4]},
    p.GjrGarch: {"gamma_": [0.1, -0.1]},
    p.Agarch: {"omega": 0.0},
    p.Egarch: {"beta": [-0.9, 0.5]},
}


@every_model
def test_a_value_outside_the_domain_is_refused_or_gives_nan(example):
    outside = {name: value for name, value in ALWAYS_OUTSIDE.items() if name in example.values} | OUTSIDE.get(
        example.model, {}
    )
    assert outside
    for name, value in outside.items():
        with pytest.raises(ValueError, match=rf"{name.split('distribution_')[-1]}\b.* must .*, got"):
            example.build(**{name: value})
        process = example.build(5)
        getattr(process, name).copy_(torch.as_tensor(value))
        assert parts(process.sample_par(2))[0].isnan().all()


def lmm(**changes):
    return p.Lmm(**{"tenor": TENOR, "l0": FORWARDS, "sigma": VOLATILITIES, "n": 5} | changes)


LAPLACE, CIR = d.Laplace(0.0, 1.0), p.Cir(1, 1, 1, 5)
BAD_CALLS = [
    (lambda: p.GbmLog(r=0.05, sigma=0.2, n=5), ValueError, "Give mu, b, or both r and r_f"),
    (
        lambda: p.MultiGbm([0, 0, 0], 0.2, np.eye(2), 5, 1),
        ValueError,
        r"mu has shape \(3,\), but .* call for \(2,\)",
    ),
    (lambda: p.Mcgns(np.eye(300), 5), ValueError, "rho has 300 entries .* at most 255"),
    (
        lambda: p.RegimeSwitchingDiffusion(0, np.zeros((2, 2)), 0.1, 2, 5),
        ValueError,
        "initial_state must be between 0 and 1",
    ),
    (lambda: p.HullWhite([0.1, 0.2], 1, 0.1, 5), ValueError, "theta has 2 values .* one for each step"),
    (lambda: p.HullWhite(Expr.x(), 1, 0.1, 5), ValueError, "theta depends on time alone"),
    (
        lambda: p.HullWhite(lambda t: [1.0, float(t)], 1, 0.1, 5).sample(),
        ValueError,
        "one number for each time",
    ),
    (lambda: p.HoLee(0.1, 5), ValueError, "Give a forward curve or a drift"),
    (lambda: p.HoLee(0.1, 5, 0.03, r0=0.1), ValueError, "conflicts with f_T"),
    (lambda: p.Hjm(0.1, sigma=0.1, n=5), ValueError, "b, p, q, v, alpha are missing"),
    (lambda: p.Hjm(n=5), TypeError, "needs sigma and n"),
    (lambda: p.Cir2F(CIR, p.Ou(1, 1, 1, 5), 0), TypeError, "y must be a Cir process"),
    (lambda: p.Cir2F(CIR, p.Cir(1, 1, 1, 6), 0), ValueError, "the same grid"),
    (lambda: p.Cir2F(CIR, p.Cir(1, 1, 1, 5, t=2), 0), ValueError, "must be the same horizon"),
    (lambda: example_of(p.DuffieKan).build(scheme="exact"), ValueError, "must be 0 under scheme='exact'"),
    (lambda: lmm(tenor=[0, 1, 1, 2]), ValueError, "increasing dates"),
    (lambda: lmm(t=3), ValueError, r"at most tenor\[-1\] = 2\.0"),
    (lambda: lmm(t=torch.ones((), requires_grad=True)), NotImplementedError, "with respect to t:"),
    (
        lambda: lmm(tenor=torch.tensor(TENOR, requires_grad=True)),
        NotImplementedError,
        "with respect to tenor:",
    ),
    (lambda: p.Bgm(0.2, 0.03, 2, 5, tenor=TENOR), ValueError, "tenor has 4 dates, but 2 rates need 3"),
    (
        lambda: p.WuZhangD([1, 2, 1], 1, 1, 0.2, 0.03, 1, 3, 5, tenor=TENOR),
        ValueError,
        "alpha must be the same in every row",
    ),
    (
        lambda: p.WuZhangD(1, 1, 1, 0.2, 0.03, 1, 3, 5, rho=-0.7, tenor=TENOR),
        ValueError,
        "rho must make a correlation matrix",
    ),
    (
        lambda: p.HestonSlv(1, 1, 1, 0, 0, 1, ([2, 1], [0], [[1, 1]]), 5),
        ValueError,
        "leverage_spots must be finite and increasing",
    ),
    (lambda: p.BatesSvj(1, 0, 0.1, 0.1, 0, 0.1, 0, 5, mu=0), ValueError, "for v0 to default to alpha / beta"),
    (lambda: p.Merton(0, 0.2, 1, None, LAPLACE, 5), ValueError, "Pass theta"),
    (lambda: p.Merton(0, 0.2, 1, 0, "normal", 5), TypeError, "distribution must be a distribution"),
    (lambda: p.Merton(0, 0.2, 1, 0, lambda: 0.1, 5), TypeError, "must take a shape"),
    (lambda: p.Merton(0, 0.2, 9, 0, lambda shape: 0.1, 5).sample(), ValueError, "Return that shape"),
    (lambda: p.Merton(0, 0.2, 1, 0, d.Laplace(torch.zeros(2), 1), 5), ValueError, "must give single numbers"),
    (lambda: p.Kou(0, 0.2, 1, 0, d.Normal(0, 1), 5), TypeError, "must be a DoubleExponential"),
    (
        lambda: p.Kou(0, 0.2, 1e9, 0, p.DoubleExponential(0.5, 2, 2), 5),
        ValueError,
        "at most 1048576 events in a step",
    ),
    (lambda: p.Bates1996(1, None, 0.1, 1, 0.1, 0, d.Cauchy(0, 1), 5, mu=0), ValueError, "Pass k"),
    (
        lambda: p.Bates1996(1, None, 0.1, 1, 0.1, 0, p.Stable(0.9), 5, mu=0),
        ValueError,
        "alpha must be above 1",
    ),
    (lambda: p.TemperedStableSubordinator(0.9, 1, 1, 1e-12, 5), ValueError, "events in a step"),
    (
        lambda: p.InverseAlphaStableSubordinator(0.5, 1, 5, u_max=1e-9),
        ValueError,
        "u_max .* events in a step",
    ),
    (lambda: p.Poisson(1.0), ValueError, "give n for a count of entries, or else t_max"),
    (lambda: p.Poisson(1.0, 5, 1.0), ValueError, "give n for a count of entries, or else t_max"),
    (lambda: p.Poisson(1.0, t_max=1).sample(at=-1), ValueError, "at=-1 needs a fixed number of entries"),
    (lambda: p.CustomJt(d.Normal(1, 1), 5), ValueError, "must give waits above 0"),
    (lambda: p.CustomJt(LAPLACE, 50).sample(), ValueError, "must give waits above 0"),
    (lambda: p.CustomJt(0.0, 5), ValueError, "must be finite and above 0"),
    (lambda: p.Ctrw("exp", 1.0, jump_law="rademacher"), ValueError, "jump_p1 must be finite and not 0"),
    (lambda: p.Ctrw("exp", 1.0, 2.0), ValueError, "has one parameter"),
    (lambda: p.Ctrw("gamma", 1.0, 1e30), ValueError, "events in a step"),
    (lambda: p.Stable(2.5), ValueError, "Stable: alpha must be above 0 and at most 2"),
    (lambda: p.Sarima([], [], [0.1], [], 0, 1, 10**6, 1, 5), ValueError, "s must be between 1 and 2048"),
    (lambda: p.BrownianBridge(1, 1), ValueError, "n must be between 2"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[case[2] for case in BAD_CALLS])
def test_bad_calls_say_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.tensor([0.5]))

    def forward(self, t):
        return torch.nn.functional.linear(t.unsqueeze(-1), self.slope[None]).squeeze(-1) + 0.25


@pytest.mark.parametrize("n", [2, 9])
def test_every_form_of_a_curve_gives_the_same_paths(device, n):
    def both(curve):
        common = {"n": n, "t": 2.0, "device": device, "dtype": "f64"}
        return [
            p.HullWhite(curve, 1, 0.1, **common).sample(key=1),
            p.CirPlusPlus(1, 1, 0.1, curve, **common).sample(key=1),
        ]

    grid = np.linspace(0.25, 1.25, n)
    forms = [
        0.25 + 0.5 * Expr.t(),
        lambda t: 0.25 + math.fabs(t) / 2,
        lambda t: np.interp(t, [0, 2], [0.25, 1.25]),
        torch.tensor(grid),
        grid.tolist(),
        Line().to(device),
    ]
    for form in forms:
        assert_close(both(form), both(lambda t: 0.25 + t / 2))
    assert_close(both(0.3), both(lambda t: 0.3))
    per_step = p.HullWhite((grid[1:] + grid[:-1]) / 2, 1, 0.1, n, t=2.0, device=device, dtype="f64")
    assert_close(per_step.sample(key=1), both(grid)[0])


def test_a_curve_keeps_its_gradients_and_its_parameters(device):
    line, grid = Line(), torch.linspace(0, 1, 9, device=device, requires_grad=True)
    process = p.HullWhite(line, 0.0, 0.1, 9).to(device)
    assert list(process.parameters()) == [line.slope]
    process.sample()[-1].backward()
    assert line.slope.grad.item() == pytest.approx(0.5)
    p.HullWhite(grid, 0.0, 0.1, 9).sample()[-1].backward()
    assert grid.grad.tolist() == pytest.approx([1 / 16, *[1 / 8] * 7, 1 / 16])
    with pytest.raises(NotImplementedError, match="respect to t: theta only takes plain numbers"):
        p.HullWhite(math.sin, 0.0, 0.1, 2, t=grid[-1]).sample()


def test_traced_functions_pickle_and_one_that_captures_a_tensor_has_its_gradient(device):
    one = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    traced, capturing = (
        p.Cheyette(
            lambda t: 0.03 + t,
            [0.0, 0.5],
            lambda t, x, c=c: c * (0.1 + x.tanh() / 50),
            9,
            device=device,
            dtype="f64",
        )
        for c in (1.0, one)
    )
    assert (traced.device_ready(), capturing.device_ready()) == (True, True)
    x, y = pickle.loads(pickle.dumps(traced)).sample_par(7, key=1)
    assert_close(tuple(capturing.sample_par(7, key=1)), (x, y))
    assert torch.autograd.grad(capturing.sample_par(7, key=1).y.sum(), one)[0] > 0
    alone = p.Cheyette(lambda t: 0.03 + t, 0.5, 0.1, 9, device=device, dtype="f64")
    assert_close(traced.zero_bond(traced.times, 2.0, x, y)[1], alone.zero_bond(alone.times, 2.0, x[1], y[1]))


@pytest.mark.parametrize(
    "law", [lambda x: d.Laplace(x, 0.1), lambda x: d.StudentT(5.0, x, 0.1)], ids=["quantiles", "rsample"]
)
def test_a_law_that_torch_draws_has_gradients_and_leaves_the_generator_alone(device, law):
    loc, state = torch.tensor(0.2, requires_grad=True), torch.get_rng_state()
    process = p.LevyDiffusion(0, 0.1, law(loc), 3.0, 5, device=device)
    assert "torch draws it" in process.device_fallback()
    slopes = [
        torch.autograd.grad(process.sample_par(200, key=key, at=-1).mean(), loc)[0] for key in range(16)
    ]
    assert_mean(torch.stack(slopes), 3.0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_law_without_a_pathwise_derivative_is_refused_by_name():
    x = torch.tensor(0.5, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"distribution\.rate: Poisson has no rsample"):
        p.LevyDiffusion(0, 0.1, d.Poisson(x), 3.0, 5).sample()
    with pytest.raises(NotImplementedError, match=r"distribution\.scale.*: it decides a count"):
        p.CustomJt(d.Weibull(x, 1.0), t_max=1).sample()


def test_our_distributions_are_torch_distributions():
    law = p.DoubleExponential([0.3, 0.3], 2.0, 4.0)
    draws = law.sample((2**15,))
    assert_mean(draws, law.mean)
    assert_mean((draws - law.mean) ** 2, law.variance)
    assert_mean((draws - law.mean).prod(1), 0.0)
    x = torch.linspace(-9, 9, 36_001)[:, None]
    assert_close(law.log_prob(x).exp().sum(0) / 2000, torch.ones(2), 1e-3)
    assert p.Stable(1.5).sample().shape == ()


LOSSES = {
    "MultiGbm": lambda x: p.MultiGbm(0.0, x, [[1, 0.5], [0.5, 1]], 5, 1.0).sample_par(3, key=1).sum(),
    "Kou": lambda x: (
        p.Kou(0.0, x[0], 3.0, None, p.DoubleExponential(x[1], 5.0, 4.0), 5).sample_par(3, key=1).sum()
    ),
    "Garch": lambda x: p.Garch(0.1, x[:1], x[1:], 5).sample_par(3, key=1).sum(),
    "HullWhite": lambda x: p.HullWhite(lambda t: x[0] * t, x[1], 0.1, 5).sample_par(3, key=1).sum(),
    "Lmm": lambda x: p.Lmm([0.3, 0.8, 1.0], 0.03, x, 5).sample_par(3, key=1).sum(),
    "Cgmy": lambda x: p.Cgmy(x[0], 2.0, 5.0, x[1], 5, 9).sample_par(3, key=1).sum(),
    "Wishart": lambda x: (
        p.Wishart(2.5, -torch.diag(x), torch.diag(x), torch.diag(x), 3).sample_par(3, key=1).sum()
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_model_built_inside_a_loss_maps_and_compiles(device, name, fresh_compiler):
    rows, loss = torch.tensor([[0.2, 0.4], [0.3, 0.1]], dtype=torch.float64, device=device), LOSSES[name]
    expected = torch.stack([torch.func.grad(loss)(row) for row in rows])
    assert_close(torch.vmap(torch.func.grad(loss))(rows), expected)
    x = rows[0].clone().requires_grad_()
    assert_close(
        torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(x), x)[0], expected[0]
    )


def test_an_array_follows_its_parameter_and_a_single_one_fills_it():
    sigma = torch.nn.Parameter(torch.tensor(0.25))
    process = p.MultiGbm(0.0, sigma, np.eye(2), 5, 1.0)
    process.x0 = [2.0, 3.0]
    assert_same_bits(
        process.sample(key=1), p.MultiGbm([0, 0], [0.25, 0.25], np.eye(2), 5, [2, 3]).sample(key=1)
    )
    process.sample().sum().backward()
    assert sigma.grad.shape == ()
    with pytest.raises(ValueError, match="x0 has shape"):
        process.x0 = [1.0, 2.0, 3.0]
