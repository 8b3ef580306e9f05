"""Float32 on long grids: states keep their rounding errors, and so do the derivatives."""

import math

import pytest
import torch
from support.checks import assert_same_bits
from support.models import text_of

from torch_tensor0 import processes as p
from torch_tensor0.engine.ir._compensation import MOST_UNCOMPENSATED_STEPS, text_to_run

LONG = 2**17 + 1
RATE = 0.02
# A few last places. Plain sums over LONG points miss each of these cases by 1e-4 or more.
CLOSE = {"rel": 1e-6}


def recursion(step, n=LONG, start=100.0, **options):
    """The state that becomes ``step(x, c)``, where c is the rate times the length of a step."""

    def declare(family, t, rate):
        x = family.state(start)
        stepped = step(x, rate * family.step_size(t))
        updated, change = stepped if isinstance(stepped, tuple) else (stepped, None)
        family.advance(x, updated, change=change)
        return x

    return p.Recursion(declare, n, params={"rate": options.pop("rate", RATE)}, **options)


GROWING = {
    "sum": lambda x, c: x + c * x,
    "two terms": lambda x, c: (c * x * 3 + x) - 2 * c * x,
    "clamped": lambda x, c: (x + c * x).clamp(0, 1000),
    "reflected": lambda x, c: abs(x + c * x),
    "absorbed": lambda x, c: (x <= 0).where(0.0, (x + c * x).max(0)),
    "factor": lambda x, c: x * c.exp(),
    "factor and term": lambda x, c: x * (-c).exp() + 2 * c * x.sqrt() * x.sqrt(),
    "varying factor": lambda x, c: x * (c * (x > 0)).exp(),
    "one plus a rate": lambda x, c: (1 + c * (x > 0)) * x,
    "given change": lambda x, c: ((x.ln() + c).exp(), x * c.expm1()),
}


@pytest.mark.parametrize("step", GROWING.values(), ids=GROWING)
def test_slow_growth_and_its_derivatives_do_not_stall(device, step):
    def final(rate):
        return recursion(step, rate=rate, dtype="f32").sample(at=[-1], key=1)[0]

    rate, grown = torch.tensor(RATE, device=device), 100 * math.exp(RATE)
    gradient, value = torch.func.grad_and_value(final)(rate)
    slope = torch.func.jvp(final, (rate,), (torch.ones_like(rate),))[1]
    assert [value.item(), gradient.item(), slope.item()] == pytest.approx([grown] * 3, **CLOSE)


def test_second_derivatives_do_not_stall(device):
    def final(rate):
        sde = p.Sde(lambda t, x, rate: rate * x, 0.0, 100.0, LONG, params={"rate": rate})
        return sde.sample(at=[-1], key=1)[0]

    rate, first = torch.tensor(RATE, device=device), torch.func.grad(final)
    found = [torch.func.grad(first)(rate), torch.func.jvp(first, (rate,), (torch.ones_like(rate),))[1]]
    assert [x.item() for x in found] == pytest.approx([100 * math.exp(RATE) * (1 - 1 / LONG)] * 2, **CLOSE)


def test_the_gradient_of_a_whole_path_does_not_stall(device):
    x0 = torch.tensor(1.0, device=device, requires_grad=True)
    p.Ou(RATE, 0.0, 0.0, LONG, x0).sample(key=1).double().mean().backward()
    assert x0.grad.item() == pytest.approx(-math.expm1(-RATE) / RATE, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"sampler": "antithetic"}], ids=["plain", "antithetic"])
def test_statistics_are_those_of_the_path(device, options):
    statistics = {"mean": p.RunningMean(), "area": p.TimeIntegral(), "high": p.RunningMax()}
    paths = p.Ou(0.1, 100.0, 0.02, LONG, 101.0, statistics=statistics, device=device, **options).sample_par(2)
    x = paths.x.double()
    assert paths.mean[:, -1].tolist() == pytest.approx(x.mean(1).tolist(), **CLOSE)
    assert paths.area[:, -1].tolist() == pytest.approx(torch.trapezoid(x).div(LONG - 1).tolist(), **CLOSE)
    assert_same_bits(paths.high, paths.x.cummax(1).values)


@pytest.mark.parametrize(
    "rate",
    [p.PerStep(torch.full((LONG - 1,), RATE)), p.PerPath(torch.full((2,), RATE))],
    ids=["PerStep", "PerPath"],
)
def test_a_given_change_serves_varying_parameters(device, rate):
    final = recursion(GROWING["given change"], rate=rate, device=device).sample_par(2, at=[-1])
    assert final.flatten().tolist() == pytest.approx([100 * math.exp(RATE)] * 2, **CLOSE)


def test_a_short_grid_runs_the_program_as_it_was_declared(device):
    steps = GROWING["given change"], lambda x, c: GROWING["given change"](x, c)[0]
    hinted, plain = (recursion(step, MOST_UNCOMPENSATED_STEPS + 1, device=device) for step in steps)
    assert text_to_run(text_of(hinted), False) == text_of(plain)
    assert_same_bits(hinted.sample(), plain.sample())


def test_a_large_change_leaves_the_step_as_it_was_given(device):
    path = recursion(lambda x, c: (1e-20 * x.sqrt(), 1e-20 * x.sqrt() - x), device=device).sample()
    assert path[1].item() == pytest.approx(1e-19, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "step", [lambda x, c: x + 1e35, lambda x, c: x * 1.25 - 1, lambda x, c: (x + 1e38).max(0) * 0.9 * 2]
)
def test_an_overflow_stays_infinite(device, step):
    assert recursion(step, 2**13, device=device).sample()[-1] == math.inf


def test_two_states_may_take_the_same_sum(device):
    def declare(family, t):
        x, y = family.state(1.0), family.state(0.0)
        family.advance_all([x, y], [((x + 1e-8) + 0 * y).max(y + 1e-9)] * 2)
        return {"x": x, "y": y}

    x, y = p.Recursion(declare, LONG, device=device).sample(at=[-1])
    assert x.item() == y.item() == pytest.approx(1 + 1e-8 * (LONG - 1), **CLOSE)


def test_bounds_and_order_are_kept(device):
    assert recursion(lambda x, c: (x + c).min(100.01), device=device).sample().max() == 100.01
    assert (p.AlphaStableSubordinator(0.3, 1.0, 2**12, device=device).sample_par(200).diff() >= 0).all()


def test_a_wait_runs_down_between_its_events(device):
    walk = p.JumpFOUCustom(0.5, 0.0, 0.0, 0.0, 0.9, 1.0, LONG, t=0.999, device=device)
    assert walk.sample().argmax().item() == math.ceil(0.9 / 0.999 * (LONG - 1))


def test_functions_that_are_stepped_in_pytorch_do_not_stall(device):
    rate, seen = torch.tensor(1e-4, device=device, requires_grad=True), set()

    def drift(t, x):
        seen.add(getattr(x, "dtype", None))
        return rate * x

    x0 = torch.tensor(100.0, device=device, requires_grad=True)
    final = p.Sde(drift, 0.0, x0, MOST_UNCOMPENSATED_STEPS + 2).sample()[-1]
    assert {final.dtype} == seen - {None} == {torch.float32}
    assert final.item() == pytest.approx(100 * math.exp(1e-4), **CLOSE)
    assert torch.autograd.grad(final, x0)[0].item() == pytest.approx(math.exp(1e-4), **CLOSE)


def test_a_compiled_call_is_compensated_too(device, fresh_compiler):
    def final(x0, n):
        return p.Gbm(RATE, 0.0, n, x0, scheme="euler").sample(at=[-1], key=1)[0]

    compiled = torch.compile(final, fullgraph=True, backend="aot_eager")
    for n in (9, 17, LONG):
        x0 = torch.tensor(100.0, device=device, requires_grad=True)
        compiled(x0, n).backward()
        assert x0.grad.item() == pytest.approx((1 + RATE / (n - 1)) ** (n - 1), **CLOSE)
