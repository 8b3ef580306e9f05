"""Going on from the state of a draw, and branching from it."""

import dataclasses
import io
import math
import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves

from catalogue.table import EXAMPLES, example_of
from catalogue.wide import wide_examples
from torch_tensor0 import processes as p
from torch_tensor0.processes._process import definition_of

F64 = torch.float64


def heston(n=13, **changes):
    given = {"s0": 100.0, "v0": 0.04, "kappa": 1.5, "theta": 0.04, "sigma": 1.0, "rho": -0.7, "mu": 0.0}
    return p.Heston(**{**given, "n": n, "scheme": "euler", **changes})


def assert_same(found, expected):
    torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), rtol=0, atol=0, equal_nan=True)


def assert_resumes(process, point=6, m=5, first_path=0):
    state = process.sample_state(m, at=point, key=1, first_path=first_path)
    whole = process.sample_par(m, at=list(range(point, process.n)), key=1, first_path=first_path)
    assert_same(process.sample_par(m, start=state), whole)
    return state


def has_no_state(process):
    definition = definition_of(process)
    ports = [port for source in definition.sources for port in source.ports]
    return definition.grid.counts_events or any(port.kind == "stream" for port in ports)


def check_example(example, device):
    process = example.build(11, device=device)
    if has_no_state(process):
        with pytest.raises(ValueError, match="cannot resume or branch"):
            process.sample_state(5, at=6)
        return
    state = assert_resumes(process)
    if example.refused:  # A likelihood ratio has further states, and must leave the others as they are.
        scored = definition_of(process).compiled(resumes=True, is_scored=True)
        assert scored.state_rows == state.values.shape[-1]


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_every_model_resumes_with_the_bits_of_one_run_or_refuses(example):
    check_example(example, "cpu")


@pytest.mark.parametrize("model", [p.Heston, p.Merton, p.Garch, p.Lmm, p.RegimeSwitchingDiffusion])
def test_some_models_resume_on_each_device(model, device):
    check_example(example_of(model), device)


@pytest.mark.parametrize("example", list(wide_examples(20))[::3], ids=str)
def test_wide_models_resume(example, device):
    check_example(example, device)


VARIED = {
    "float64": {"dtype": F64},
    "in time": {"mu": lambda t: 0.3 * t, "kappa": p.PerStep(torch.linspace(1, 3, 12).tolist())},
    "uneven": {"times": (torch.linspace(0, 1, 13) ** 2).tolist()},
    "by path": {"v0": p.PerPath(torch.linspace(0.01, 0.1, 9).tolist()), "mu": p.PerPath([0.1, 0.2, 0.3] * 3)},
    "batch": {"sigma": [[0.05], [0.1]], "rho": [-0.5, 0.0, 0.5]},
    "antithetic": {"sampler": "antithetic"},
    "sobol": {"sampler": "sobol"},
    "chunks": {"batch_budget": 64},
    "statistics": {"statistics": {"mean": p.RunningMean(), "hit": p.FirstPassage(level=102.0)}},
}


@pytest.mark.parametrize("name", VARIED)
def test_variants_resume(name, device):
    process = heston(device=device, **VARIED[name])
    for point in (1, 12):
        assert_resumes(process, point)
    state = assert_resumes(process, first_path=3)
    later = process.sample_state(3, at=9, start=state, first_path=1)
    assert_same(
        process.sample_par(3, at=[-1, 9], start=later), process.sample_par(3, at=[-1, 9], key=1, first_path=4)
    )


@pytest.mark.parametrize("name", [name for name in VARIED if name != "sobol"])
def test_branches_start_at_their_paths_and_do_not_depend_on_how_they_are_cut(name, device):
    process = heston(device=device, **{"sigma": 0.1} | VARIED[name])
    inner = process.sample_state(4, at=6, key=1, first_path=1).branch(3, key=2)
    paths = process.sample_par(12, start=inner)
    outer = process.sample_par(4, at=[6], key=1, first_path=1)
    assert_same([x[..., :1] for x in paths], [x.repeat_interleave(3, -2) for x in outer])
    assert paths.s[..., -1].unique().numel() == paths.s[..., -1].numel()
    later = process.sample_state(7, at=9, start=inner, first_path=5)
    assert_same(process.sample_par(7, start=later), [x[..., 5:, 3:] for x in paths])


def test_branches_keep_their_place_in_time_and_their_own_values(device):
    times = (torch.linspace(0, 1, 13) ** 2).tolist()
    for grid in ({}, {"times": times}):
        process = p.Sde(
            lambda t, x, a, b: a * t + b * x,
            lambda t, x, a, b: 0 * x,
            1.0,
            13,
            params={"a": p.PerPath([1.0, 2.0, 3.0]), "b": p.PerStep(times[1:])},
            statistics={"mean": p.RunningMean()},
            device=device,
            **grid,
        )
        inner = process.sample_state(3, at=5).branch(2)
        innermost = process.sample_state(6, at=7, start=inner).branch(2)
        expected = [x[:, 7:].repeat_interleave(4, 0) for x in process.sample_par(3)]
        assert_same(process.sample_par(12, start=innermost), expected)


def test_a_branch_keeps_its_place_among_the_dates_of_a_tenor(device):
    process = p.Lmm([0.0, 0.3, 1.15, 1.5], 0.04, 0.2, 8, t=1.4, device=device)
    inner = assert_resumes(process, 3).branch(1, key=2)
    forwards = tree_leaves(process.sample_par(5, start=inner))[0]
    assert (forwards[:, 1].diff() == 0).all()
    assert (forwards[:, 2].diff() != 0).tolist() == [[True, True, True, False]] * 5


@pytest.mark.parametrize("sampler", ["independent", "antithetic"])
def test_a_long_grid_resumes_with_its_residues(sampler, device):
    state = assert_resumes(heston(2500, sampler=sampler, device=device), 1201)
    assert state.values.shape[-1] > heston(device=device).sample_state(1, at=1).values.shape[-1]


def test_a_model_that_steps_in_float64_keeps_its_state_so(device):
    process = example_of(p.Vg).build(2**14 + 2, device=device, dtype=torch.float32)
    assert assert_resumes(process, 9000, m=2).values.dtype == F64


def test_functions_in_pytorch_resume(device):
    process = p.Sde(lambda t, x: torch.special.i0(x) * t, lambda t, x: 0.2, 0.1, 13, device=device)
    assert process.device_fallback()
    assert_resumes(process)


def test_a_traced_module_resumes_with_the_gradients_of_its_weights(device):
    class Drift(torch.nn.Linear):
        def forward(self, t, x):
            return super().forward(x).tanh()

    drift = Drift(2, 2, device=device, dtype=F64)
    process = p.Sde(drift, lambda t, x: 0.2 + 0 * x, [0.1, 0.2], 9, device=device, dtype=F64)
    later = process.sample_state(5, at=7, start=assert_resumes(process))
    means = [
        process.expectation(lambda x: x.flatten(1).sum(1), 5, at=[-1], **how).mean
        for how in ({"start": later}, {"key": 1})
    ]
    torch.testing.assert_close(*[torch.autograd.grad(mean, drift.weight) for mean in means])


def test_branching_at_every_step_keeps_the_law_of_full_truncation(device):
    process, m = heston(device=device), 20_000
    expected = process.expectation(lambda x: x.v[:, 0], 10 * m, at=[-1], key=1)
    state, reported = process.sample_state(m, at=1, key=2), process.sample_par(m, at=[1], key=2).v[:, 0]
    for point in range(2, 13):
        state = process.sample_state(m, at=point, start=state.branch(1, key=2))
        restarted = heston(2, t=1 / 12, v0=p.PerPath(reported), device=device)
        reported = restarted.sample_par(m, key=point + 1).v[:, 1]
    found = process.expectation(lambda x: x.v[:, 0], m, start=state)
    assert abs(found.mean - expected.mean) < 4 * found.stderr
    assert reported.mean() - expected.mean > 10 * found.stderr


def test_branches_are_independent_of_the_noise_before_them_even_with_its_key(device):
    process, m = p.Gbm(0.0, 1.0, 9, device=device), 20_000
    steps = [process.sample_par(m, key=1).log().diff()]
    for state in process.sample_state(m, at=[1, 4], key=1):
        steps.append(process.sample_par(m, start=state.branch(1, key=1)).log().diff())
    correlations = torch.cat(steps, 1).T.corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 4.5 / math.sqrt(m)


def test_a_nested_call_has_the_black_scholes_value_on_each_path(device):
    process = p.Gbm(0.0, 0.4, 9, device=device, dtype=F64)
    inner = process.sample_state(10, at_times=0.75, key=1).branch(10_000, key=2)
    payoffs = process.sample_map(inner.m, lambda x: (x[:, 0] - 0.8).relu(), at=[-1], start=inner).view(10, -1)
    spot = process.sample_par(10, at=[6], key=1)[:, 0]
    d = (spot / 0.8).log() / 0.2 + 0.1
    expected = spot * torch.special.ndtr(d) - 0.8 * torch.special.ndtr(d - 0.2)
    assert ((payoffs.mean(1) - expected).abs() < 4 * payoffs.std(1) / 100).all()


@pytest.mark.parametrize("changes", [{}, {"sampler": "antithetic"}, {"batch_budget": 4096}], ids=str)
def test_gradients_through_the_state_are_those_of_one_run(changes, device):
    wrt = [torch.tensor(x, dtype=F64, device=device, requires_grad=True) for x in (0.04, 0.2, [1.0] * 12)]
    process = heston(v0=wrt[0], sigma=wrt[1], kappa=p.PerStep(wrt[2]), **changes)

    def payoff(x):
        return (x.s.mean(1) - 100).relu()

    price, expected = process.greeks(payoff, 64, wrt, at=[5, 9, 12], key=1)
    state = process.sample_state(64, at=5, key=1)
    found, slopes = process.greeks(payoff, 64, wrt, at=[5, 9, 12], start=state)
    torch.testing.assert_close(
        [found.mean, *[x.mean for x in slopes]], [price.mean, *[x.mean for x in expected]]
    )
    mean = process.expectation(payoff, 64, at=[5, 9, 12], start=state).mean
    torch.testing.assert_close(list(torch.autograd.grad(mean, wrt)), [x.mean for x in expected])


def test_derivatives_through_a_branch_match_differences(device):
    def nested(sigma, mu):
        process = p.Gbm(p.PerStep(mu), sigma, 5)
        return process.sample_par(6, start=process.sample_state(2, at=2, key=1).branch(3, key=2))

    given = [
        torch.tensor(x, dtype=F64, device=device, requires_grad=True) for x in (0.3, [0.1, 0.2, 0.3, 0.4])
    ]
    assert torch.autograd.gradcheck(nested, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(nested, given)


@pytest.mark.parametrize("point", [4, 8])
def test_a_digital_has_its_vega_through_a_branch(point, device):
    sigma = torch.tensor(0.4, dtype=F64, device=device, requires_grad=True)
    process = p.Gbm(0.0, sigma, 9)
    inner = process.sample_state(40_000, at=4, key=1).branch(1, key=2)
    _, (vega,) = process.greeks(lambda x: (x[:, 0] > 1.3).double(), inner.m, [sigma], at=[point], start=inner)
    spread = sigma * math.sqrt(point / 8)
    (expected,) = torch.autograd.grad(torch.special.ndtr(-math.log(1.3) / spread - spread / 2), sigma)
    assert abs(vega.mean - expected) < 4 * vega.stderr < 0.25 * expected


def test_a_rate_of_jumps_has_a_derivative_after_a_fixed_state_and_none_through_one(device):
    rate = torch.tensor(2.0, dtype=F64, device=device, requires_grad=True)
    process = p.Recursion(
        lambda family, t, rate: family.running_sum(family.poisson(rate)), 9, params={"rate": rate}
    )
    state = process.sample_state(1, at=5, key=1).branch(20_000, key=2)
    with pytest.raises(NotImplementedError, match="rate"):
        process.greeks(lambda x: x[:, -1], state.m, [rate], start=state)
    fixed = dataclasses.replace(state, values=state.values.detach())
    _, (slope,) = process.greeks(lambda x: x[:, -1], state.m, [rate], start=fixed)
    assert abs(slope.mean - 3) < 4 * slope.stderr < 0.3


def test_a_mean_refuses_to_miss_a_jump_before_its_state(device):
    level = torch.tensor(0.3, device=device, requires_grad=True)
    jumping = p.Sde(lambda t, x, a: (x > a) * 1.0, lambda t, x, a: 1.0, 0.0, 9, params={"a": level})
    bending = p.Sde(lambda t, x, a: (x - a).relu(), lambda t, x, a: 1.0, 0.0, 9, params={"a": level})
    stepped = p.Sde(lambda t, x, a: torch.special.i0(a * x), lambda t, x, a: 1.0, 0.0, 9, params={"a": level})

    def last(x):
        return tree_leaves(x)[-1][:, -1]

    for process, order in [(jumping, 1), (stepped, 1), (bending, 2)]:
        with pytest.raises(NotImplementedError, match=f"order {order} of this mean through start"):
            process.greeks(last, 64, [level], start=process.sample_state(64, at=4, key=1), order=order)
    bending.greeks(last, 64, [level], start=bending.sample_state(64, at=4, key=1))


def test_greeks_on_sobol_points_need_a_branch(device):
    sigma = torch.tensor(0.2, device=device, requires_grad=True)
    process = p.Gbm(0.0, sigma, 9, sampler="sobol")
    state = process.sample_state(2048, at=4, key=1)
    with pytest.raises(ValueError, match="Sobol"):
        process.greeks(lambda x: x[:, -1] ** 2, 2048, [sigma], start=state)
    _, (slope,) = process.greeks(lambda x: x[:, -1] ** 2, 2048, [sigma], start=state.branch(1, key=2))
    assert abs(slope.mean - 0.4 * math.exp(0.04)) < 4 * slope.stderr < 0.2


def test_a_state_is_stored_with_a_version(device):
    process = heston(device=device)
    state = process.sample_state(3, at=4, key=1).branch(2, key=2)
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    for loaded in (pickle.loads(pickle.dumps(state)), torch.load(file, map_location="cpu")):
        assert_same(process.sample_par(6, start=loaded), process.sample_par(6, start=state))
    with pytest.raises(ValueError, match="format version 2"):
        state.__setstate__({"version": 2})


def test_a_nested_draw_compiles(device):
    process = heston(device=device)

    def nested():
        return process.sample_par(6, start=process.sample_state(3, at=4, key=1).branch(2, key=2)).s

    assert_same(torch.compile(nested, backend="aot_eager", fullgraph=True)(), nested())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda state: heston().sample_par(5, start=state), "start has 4 paths"),
        (lambda state: heston().sample_par(4, start=state, at=[5]), "cannot give point 5"),
        (lambda state: heston().sample_par(4, start=state, key=1), "its own key"),
        (lambda state: heston(14).sample_par(4, start=state), "n=13.*n=14"),
        (lambda state: heston(scheme="qe").sample_par(4, start=state), "euler.*qe"),
        (lambda state: heston(dtype=F64).sample_par(4, start=state), "steps in torch.float64"),
        (lambda state: heston().sample_par(4, start=state.values), "must be a State"),
        (lambda state: heston().sample_state(4, at=0), "at point 0"),
        (lambda state: heston().sample_state(4), "needs the points"),
        (lambda state: p.Recursion(lambda family, t: family.time(t), 5).sample_state(4, at=2), "no state"),
        (lambda state: state.branch(0), "count"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(heston().sample_state(4, at=6))
