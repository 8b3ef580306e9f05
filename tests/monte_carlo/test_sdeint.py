"""sdeint, against a plain PyTorch loop on the same Brownian motion, and against closed forms."""

import math
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from torch_tensor0 import processes as p
from torch_tensor0 import sdeint, sdeint_fallback
from torch_tensor0.batched import _legs, _lowered
from torch_tensor0.engine.ir import _compensation

# The batch is as large as the state and the layers, so no size tells which axis has the paths.
B = D = 3
TS, DT = [0.25, 0.5, 1.0], 0.125


def equation(f, g=lambda t, y: 0.5 * y.cos(), noise_type="diagonal", sde_type="ito", **others):
    return SimpleNamespace(f=f, g=g, noise_type=noise_type, sde_type=sde_type, **others)


def leaf(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()


def motion(noises, device, paths=B):
    """A Brownian motion on the multiples of DT."""
    w = (DT**0.5 * torch.randn(9, paths, noises, dtype=torch.float64)).cumsum(0).to(device)
    return lambda start, end: w[round(float(end) / DT)] - w[round(float(start) / DT)]


def by_hand(sde, y, bm, method="euler"):
    """The states at TS, and the divergence between them if there is a prior drift."""

    def change(t, y, dw):
        g = sde.g(t, y)
        return sde.f(t, y) * DT + (g * dw if g.dim() == 2 else (g @ dw[..., None])[..., 0])

    states, divergences = [y], [y.new_zeros(len(y))]
    for t, later in pairwise(y.new_tensor(np.arange(2, 9) * DT)):
        dw = bm(t, later)
        if hasattr(sde, "h"):
            g = sde.g(t, y)
            g = g.diag_embed() if g.dim() == 2 else g
            u = torch.linalg.solve(g.mT @ g, g.mT @ (sde.f(t, y) - sde.h(t, y))[..., None])
            divergences.append(divergences[-1] + u.square().sum((1, 2)) * DT / 2)
        first = change(t, y, dw)
        if method == "milstein":  # For a diffusion whose entries each follow their own component.
            g = sde.g(t, y).reshape(y.shape)
            (slope,) = torch.autograd.grad(g.sum(), y, create_graph=True)
            first = first + g * slope * (dw**2 - DT * (sde.sde_type == "ito")) / 2
        elif method == "heun":
            first = (first + change(later, y + first, dw)) / 2
        elif method == "midpoint":
            first = change(t + DT / 2, y + first / 2, dw)
        y = y + first
        states.append(y)
    ys = torch.stack(states)[[0, 2, 6]]
    return (ys, torch.stack(divergences)[[0, 2, 6]].diff(dim=0)) if hasattr(sde, "h") else (ys,)


def check(sde, device, tensors=(), method="euler", noises=D, reason=None, paths=B):
    """Compare values and gradients with the loop's. ``reason`` is a part of why no kernel runs."""
    y0, bm = leaf(paths, D, device=device), motion(noises, device, paths)
    options = {"method": method, "dt": DT, "logqp": hasattr(sde, "h")}
    fallback = sdeint_fallback(sde, y0, TS, **options)
    assert fallback is None if reason is None else reason in fallback, fallback
    ours = sdeint(sde, y0, TS, bm, **options)

    def with_gradients(results):
        loss = sum(result.sin().sum() for result in results)
        return *results, *torch.autograd.grad(loss, [y0, *tensors], retain_graph=True)

    expected = with_gradients(by_hand(sde, y0, bm, method))
    torch.testing.assert_close(with_gradients(ours if options["logqp"] else [ours]), expected)


def network(inputs, outputs, device):
    return nn.Sequential(nn.Linear(inputs, B), nn.Tanh(), nn.Linear(B, outputs)).to(device, torch.float64)


DIFFUSIONS = {
    "diagonal": (D, lambda t, y: 2 + t * y.cos()),
    "scalar": (1, lambda t, y: (2 + y.cos()).view(B, D, 1)),
    "additive": (2, lambda t, y: (t * y.new_tensor([[1, 0], [2, 1], [0, 3]])).expand(B, D, 2)),
    "general": (2, lambda t, y: torch.stack([2 + y.cos(), y.roll(1, 1)], 2)),
}


@pytest.mark.parametrize(
    ("noise_type", "sde_type", "method"),
    [
        *[(noise_type, "ito", "euler") for noise_type in DIFFUSIONS],
        ("diagonal", "ito", "milstein"),
        ("scalar", "ito", "milstein"),
        ("diagonal", "stratonovich", "milstein"),
        ("general", "stratonovich", "heun"),
        ("additive", "stratonovich", "midpoint"),
    ],
)
def test_every_noise_type_and_method(device, noise_type, sde_type, method):
    net, (noises, g) = network(D + 1, D, device), DIFFUSIONS[noise_type]
    sde = equation(lambda t, y: net(torch.cat([y, t.expand(B, 1)], 1)), g, noise_type, sde_type)
    check(sde, device, list(net.parameters()), method, noises)
    drift, sde.f = sde.f, lambda t, y: drift(t, y) + 0 * float(t)
    check(sde, device, list(net.parameters()), method, noises, reason="reads the time")


@pytest.mark.parametrize("noise_type", DIFFUSIONS)
def test_logqp_is_the_integral_of_girsanovs_term(device, noise_type):
    rate, (noises, g) = leaf(D, device=device), DIFFUSIONS[noise_type]
    sde = equation(lambda t, y: rate * y, g, noise_type, h=lambda t, y: -y.sin())
    check(sde, device, [rate], noises=noises, reason="pinv" if noises == 2 else None)


def filled_in_place(t, y, c):
    out = torch.zeros(B, D, dtype=y.dtype, device=y.device)
    out[:, 0] = y[:, 1] * c[:, 0]
    out[:, 1:] += y[:, :2]
    return out


# Each takes a tensor c of shape (3, 3), which is a context, or is shared by the paths.
IN_THE_KERNEL = {
    "context": lambda t, y, c: c * y,
    "context, turned": lambda t, y, c: (c * y.T).T,
    "matrix": lambda t, y, c: y @ c,
    "matrix, turned": lambda t, y, c: (c @ y.T).T,
    "row and column": lambda t, y, c: c[0] * y + c[:, :1],
    "both ways": lambda t, y, c: c * y + y @ c.clone(),
    "prepared aside": lambda t, y, c: y @ torch.linalg.matrix_exp(c),
    "merged axes": lambda t, y, c: (y[:, :, None].repeat(1, 1, D) @ c).sum(1).tanh(),
    "matrix for each path": lambda t, y, c: (c.diag_embed() @ y[..., None]).squeeze(2),
    "split": lambda t, y, c: torch.cat(y.split([1, 2], 1)[::-1], 1) * y[:, [2, 0, 1]].softmax(1) * c[0, 0],
    "filled with the time": lambda t, y, c: (
        torch.full_like(y, fill_value=t) * c.masked_fill(c > 0, -math.inf).exp()
    ),
    "any function of time": lambda t, y, c: torch.linalg.matrix_exp(t * c)[0] * y + torch.lgamma(t) * c,
    "table by state": lambda t, y, c: c.flatten()[torch.bucketize(y, y.new_tensor([-1, 0, 1]))],
    "layer norm": lambda t, y, c: nn.functional.layer_norm(y, [D], c[0], c[1]),
    "filled in place": filled_in_place,
    "branch that holds": lambda t, y, c: c * y if t < 2 else y,
}
STEPPED = {
    "across the paths": lambda t, y, c: c * (y.mean(0) - y),
    "calls mm": lambda t, y, c: c @ y,
    "takes a view": lambda t, y, c: y.reshape(-1)[: B * D - 1].sum() * c,
    "pairs paths": lambda t, y, c: y.T * y + c,
    "reads the time": lambda t, y, c: c * y if t < 0.6 else math.sin(t) * y,
    "torch.where": lambda t, y, c: c * y if y.sum() > 0 else c,
    "detaches": lambda t, y, c: c * torch.no_grad()(torch.sin)(y),
    "as `if` or float(t)": lambda t, y, c: c * y * t.tolist(),
    "under vmap": lambda t, y, c: c.flatten()[c.flatten() > t - 9].mean() * y,
    "reads the time in Python": lambda t, y, c: c[(3 * t).long() :][0] * y,
    "from the time without gradients": lambda t, y, c: torch.no_grad()(torch.mul)(c, t) * y + c,
    "torch.func": lambda t, y, c: torch.func.jvp(torch.sin, (y,), (c,))[1],
    "other numbers for each path": lambda t, y, c: y.new_tensor([[1], [2], [3]]) * y + c,
}


@pytest.mark.parametrize("name", [*IN_THE_KERNEL, *STEPPED])
def test_a_function_means_what_it_means_on_the_batch(device, name):
    c, drift = leaf(B, D, device=device), (IN_THE_KERNEL | STEPPED)[name]
    check(equation(lambda t, y: drift(t, y, c)), device, [c], reason=None if name in IN_THE_KERNEL else name)


def test_one_path_and_none(device):
    c = leaf(1, D, device=device)
    check(equation(lambda t, y: c * y.mean(0).flip(0)), device, [c], paths=1)
    ys, logqp = sdeint(equation(lambda t, y: y, h=lambda t, y: -y), c[:0], TS, dt=DT, logqp=True)
    assert (ys.shape, logqp.shape) == ((3, 0, D), (2, 0))


@pytest.mark.parametrize("method", ["euler", "heun", "midpoint"])
def test_a_context_may_be_indexed_by_time(device, method):
    context, shared = leaf(4, B, D, device=device), leaf(D, 4, device=device)
    knots = context.new_tensor([0.3, 0.5, 0.8, 1.0])

    def drift(t, y):
        i = torch.searchsorted(knots, t, right=True)
        i = i.clamp(max=3) if method == "heun" else min(i, 3)
        return context[i] * y.sin() + (knots[i] - t) * context[i - 1, :, :1] + shared[..., i]

    sde = equation(drift, sde_type="ito" if method == "euler" else "stratonovich")
    check(sde, device, [context, shared], method)


@pytest.mark.parametrize(
    "row",
    [lambda knots, t: torch.searchsorted(knots, t, right=True), lambda knots, t: int((knots <= t).sum())],
)
def test_the_end_of_a_step_is_the_time_that_was_asked_for(device, row):
    """In float32, a time plus the length of a step may fall short of it."""
    ts = torch.linspace(0, 1.7, 31, dtype=torch.float64)
    knots, rates = ts.to(device, torch.float32), torch.arange(32.0, device=device)
    sde = equation(lambda t, y: rates[row(knots, t)] + 0 * y, lambda t, y: 0 * y)
    ys = sdeint(sde, torch.zeros(2, 1, device=device), ts, method="heun", dt=1)
    assert ys[-1, 0].item() == pytest.approx(1.7 * 16)


def test_each_call_reads_the_object_afresh_and_lowers_nothing(device):
    net = network(D, D, device)
    sde = equation(
        lambda t, y: sde.scale * net(y) + sde.context, scale=0.5, context=leaf(B, D, device=device)
    )
    check(sde, device, [sde.context, *net.parameters()])
    lowerings = _lowered.lowered_of.cache_info().misses
    torch.optim.SGD(net.parameters(), 1.0).step()
    net[0].weight.data.mul_(2)
    net[2], sde.context = nn.Linear(B, D).to(sde.context), leaf(B, D, device=device)
    check(sde, device, [sde.context, *net.parameters()])
    assert _lowered.lowered_of.cache_info().misses == lowerings
    net[1], sde.scale = nn.Sigmoid(), 0.7
    check(sde, device, [sde.context, *net.parameters()])


def test_the_noise_is_that_of_an_sde_on_either_route(device):
    y0 = torch.randn(5, 2, device=device)
    traced, stepped = equation(lambda t, y: t - y), equation(lambda t, y: float(t) - y)
    times = np.arange(2, 9) * DT
    expected = p.Sde(traced.f, traced.g, p.PerPath(y0), 7, times=times).sample_par(5, at_times=TS, key=4)
    for sde in (traced, stepped):
        with torch.inference_mode():
            torch.testing.assert_close(sdeint(sde, y0, TS, dt=DT, key=4), expected.transpose(0, 1))
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(sdeint(traced, y0, TS, dt=DT))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


@pytest.mark.parametrize("ts", [[0.0, 0.03, 0.7, 2.0], [2.0, 1.488, 0.0]])
def test_a_long_solve_has_the_exact_law_at_times_between_the_steps(device, ts):
    """dY = a dt + dW, over several legs, against a prior without drift."""
    sde = equation(lambda t, y: torch.full_like(y, 3), lambda t, y: torch.ones_like(y), h=lambda t, y: 0 * y)
    ys, logqp = sdeint(sde, torch.zeros(8000, 1, device=device), ts, dt=0.006, logqp=True, key=1)
    spans = torch.tensor(ts, device=device).diff()[:, None]
    normals = (ys[..., 0].diff(dim=0) - 3 * spans) / spans.abs().sqrt()
    assert normals.mean(1).abs().max() < 0.04
    assert (normals.cov() - torch.eye(len(spans), device=device)).abs().max() < 0.06
    torch.testing.assert_close(logqp, 4.5 * spans.abs().expand_as(logqp), rtol=1e-4, atol=0)


@pytest.mark.parametrize("sde_type", ["ito", "stratonovich"])
def test_milsteins_step_for_one_noise_is_the_exact_solution_to_second_order(device, sde_type):
    """dY = A Y dW, where the square of A is not symmetric, and its cube is 0."""
    a, y0, bm = leaf(D, D, device=device).triu(1), leaf(B, D, device=device), motion(1, device)
    sde = equation(lambda t, y: 0 * y, lambda t, y: (y @ a.T)[..., None], "scalar", sde_type)
    exponent = a * bm(0, 1)[..., None] - (sde_type == "ito") * a @ a / 2
    exact = (torch.linalg.matrix_exp(exponent) @ y0[..., None])[..., 0]
    torch.testing.assert_close(sdeint(sde, y0, [0, 1], bm, "milstein", DT)[-1], exact)


def test_many_small_steps_in_float32_are_not_lost(device, monkeypatch):
    monkeypatch.setattr(_compensation, "MOST_UNCOMPENSATED_STEPS", 8)
    monkeypatch.setattr(_legs, "LEG_STEPS", 4)
    weight = torch.eye(1, device=device)
    sde = equation(lambda t, y: 1e-6 + 0 * y @ weight, lambda t, y: 0 * y)
    ys = sdeint(sde, torch.ones(1, 1, device=device), [0, 1], dt=0.01)
    assert (ys.dtype, ys[-1].item()) == (torch.float32, pytest.approx(1 + 1e-6, abs=1e-7))


def test_a_slice_whose_end_follows_the_time_is_not_frozen(device):
    rows = torch.arange(4.0, device=device)
    drift, y0 = lambda t, y: rows[t.long() :][0] + 0 * y, torch.zeros(2, 1, device=device)
    assert sdeint(equation(drift, lambda t, y: 0 * y), y0, [0, 4], dt=1)[-1].tolist() == [[6], [6]]
    assert not p.Sde(drift, 0.0, 0.0, 5, 4.0, device=device).device_ready()


def test_milsteins_step_has_the_right_mean_where_diagonal_noise_is_coupled(device):
    sde = equation(lambda t, y: 0 * y, lambda t, y: 0.5 * y.sum(1, keepdim=True).expand_as(y))
    ys = sdeint(sde, torch.ones(40_000, 2, device=device), [0, 1], method="milstein", dt=DT, key=1)
    assert (ys[-1].mean(0) - 1).abs().max() < 0.03


@pytest.mark.parametrize("time", [lambda t: t, float])
def test_a_function_that_writes_into_its_argument_changes_no_state(device, time):
    y0 = torch.ones(2, 1, device=device)
    ours, usual = (equation(f) for f in (lambda t, y: y.mul_(time(t)), lambda t, y: y * t))
    torch.testing.assert_close(*(sdeint(sde, y0, TS, dt=DT, key=1) for sde in (ours, usual)))


def test_rounded_times_add_no_step():
    assert _legs.schedule_of(torch.linspace(0, 10, 1001), 0.01).steps == 1000
    assert _legs.schedule_of([0, 0.101, 0.102], 0.01).reached.tolist() == [0, 11, 12]


def test_a_path_that_blows_up_spoils_no_other(device):
    sde = equation(lambda t, y: y * y, lambda t, y: torch.zeros_like(y))
    ys = sdeint(sde, torch.tensor([[100.0], [-1.0]], device=device), [0, 1])
    assert ys[-1, :, 0].tolist() == [math.inf, pytest.approx(-0.5, abs=1e-3)]


@pytest.mark.parametrize("kind", ["kernel", "lookup", "stepper"])
def test_training_keeps_no_tensor_for_each_step(device, monkeypatch, kind):
    monkeypatch.setattr(_legs, "LEG_STEPS", 8)
    c, y0 = leaf(2, 50, 1, device=device), leaf(50, 1, device=device)
    rows = {"kernel": lambda t: 0, "lookup": lambda t: t.long(), "stepper": int}[kind]
    sde, saved = equation(lambda t, y: c[rows(t)] * y, lambda t, y: 0 * y), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        end = sdeint(sde, y0, [0, 0.5], dt=1 / 64)[-1]
    assert sum(saved.values()) < 16 * y0.nbytes
    exact = y0 * (1 + c[0] / 64) ** 32
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [y0, c]) for y in (end, exact)))


def test_other_modes_of_differentiation(device):
    y0, rate = leaf(2, 1, device=device), leaf(1, device=device)

    def solve(rate):
        return sdeint(equation(lambda t, y: rate * y), y0, [0, 1], dt=0.5, key=1).sum()

    assert torch.autograd.gradcheck(solve, rate, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(solve, rate)
    torch.testing.assert_close(torch.func.grad(solve)(rate), torch.autograd.grad(solve(rate), rate)[0])


def test_methods_may_have_other_names():
    y0, usual = torch.ones(2, 1), equation(lambda t, y: -y, h=lambda t, y: y)
    expected = sdeint(usual, y0, TS, dt=DT, key=1, logqp=True, adaptive=False, rtol=1e-3)
    other = equation(usual.h, None, a=usual.f, b=usual.g, both=lambda t, y: (-y, usual.g(t, y)))
    for names in ({"drift": "a", "diffusion": "b"}, {"drift_and_diffusion": "both"}):
        found = sdeint(other, y0, TS, dt=DT, key=1, logqp=True, names=names | {"prior_drift": "f"})
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"adaptive": True}, "adaptive=True is not offered"),
        ({"extra": True}, "extra=True is not offered"),
        ({"method": "srk"}, "method must be one of .* got 'srk'"),
        ({"dt": 0}, "dt must be a finite number above 0"),
        ({"dt": 1e-12}, "the limit is 2\\^30"),
        ({"ts": [0, 1, 1]}, "either rise or fall"),
        ({"ts": 1.0}, "ts must be a vector"),
        ({"ts": torch.ones(1, requires_grad=True)}, "ts cannot have a derivative"),
        ({"y0": torch.ones(3)}, r"y0 must be .* shape \(3,\)"),
        ({"y0": torch.ones(1, 40_000)}, "^sdeint: .* 40000 entries"),
        ({"logqp": True}, "no method h"),
        ({"names": {"drift": "a"}}, "no method a"),
        ({"names": {"f": "a"}}, "names must be a dict with keys"),
        ({"bm": motion(1, "cpu")}, r"increments of shape \(3, 3\), got \(3, 1\)"),
        ({"bm": motion(D, "cpu"), "key": 1}, "rules out key"),
        ({"sde": object()}, "needs an attribute noise_type"),
        ({"sde": equation(lambda t, y: y, sde_type="Ito")}, "sde_type must be one of"),
        ({"sde": equation(lambda t, y: y[0])}, r"drift must have the shape \(3, 3\), got \(3,\)"),
        (
            {"sde": equation(lambda t, y: y, noise_type="scalar")},
            r"diffusion must have the shape \(3, 3, 1\)",
        ),
    ],
)
def test_refusals(arguments, message):
    usual = {"sde": equation(lambda t, y: y), "y0": torch.ones(B, D), "ts": TS, "dt": DT}
    with pytest.raises(ValueError, match=message):
        sdeint(**usual | arguments)
