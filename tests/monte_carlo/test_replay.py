"""The gradient over many chunks is that of the function as it ran, against plain autograd on all paths."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from torch_tensor0 import processes as p

M = 200


def leaves(device, *values):
    return [torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True) for value in values]


def chunked(sigma, **options):
    """It draws 64 paths at a time."""
    return p.Gbm(0.0, sigma, 4, batch_budget=64 * 4 * 8 * 4, **options)


def in_chunks(sigma, f):
    return chunked(sigma).sample_map(M, f, key=1)


def by_hand(sigma, f):
    return torch.cat([f(part) for part in chunked(sigma).sample_par(M, key=1).split(64)])


def assert_as_by_hand(device, loss):
    """``loss(mapped, sigma, w)`` has the same first and second derivatives whichever way it maps paths."""
    found = []
    for mapped in (in_chunks, by_hand):
        torch.manual_seed(0)
        point = leaves(device, 0.3, 0.7)
        value = loss(mapped, *point)
        state = torch.get_rng_state()
        slopes = torch.autograd.grad(value, point, create_graph=True)
        second = torch.autograd.grad(sum(slopes), point, retain_graph=True, materialize_grads=True)
        found.append((value, slopes, second))
        assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(*found)


def rebound_variable(mapped, sigma, w):
    def f(x):
        return (w * x.mean(1) - strike).relu() ** 2

    strike = 0.5
    first = mapped(sigma, f)
    strike = 0.9
    return (first + mapped(sigma, f)).mean()


def tensors_changed_in_place(mapped, sigma, w):
    strike, floor, total = w.new_zeros(()), np.zeros(1), 0
    shared = torch.from_numpy(floor)

    def f(x):
        return (w * x[:, -1] - strike - shared[0]).square()

    for _ in range(2):
        total = total + mapped(sigma, f).mean()
        strike += 0.3
        floor += 0.1
    return total


def state_that_moves_with_each_chunk(mapped, sigma, w):
    calls, level, log = w.new_zeros(()), np.zeros(1), w.new_zeros(1 << 18)
    shared = torch.from_numpy(level)

    def f(x):
        calls.data.add_(1)
        level[0] += 0.1
        log[: len(x)] = x[:, 1].detach()
        return (w * x[:, -1] - calls - shared[0]).square()

    return mapped(sigma, f).mean() * calls.item()


def random_numbers(mapped, sigma, w):
    own, numpys = torch.Generator(w.device).manual_seed(1), np.random.default_rng(1)

    def f(x):
        shocks = torch.rand_like(x) + torch.randn(x.shape, generator=own, device=x.device)
        shocks = shocks + torch.as_tensor(numpys.normal(size=x.shape), device=x.device)
        return nn.functional.dropout(w * x + shocks).sin().sum(1)

    return mapped(sigma, f).mean()


def nested_draws(mapped, sigma, w):
    inner = p.Gbm(0.0, w, 4, seed=3, batch_budget=2048)
    return mapped(sigma, lambda x: (x * inner.sample_map(len(x), torch.sin)).sin()).mean()


def module_in_another_mode(mapped, sigma, w):
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()).to(w)
    value = mapped(sigma, lambda x: net(w * x)).square().mean()
    assert net[1].num_batches_tracked == 4
    net.eval()
    return value


def swapped_parameters(mapped, sigma, w):
    class Pricer(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones_like(w))

        def forward(self):
            return mapped(sigma, lambda x: (self.w * x).sin()).mean()

    return torch.func.functional_call(Pricer(), {"w": w}, ())


def views_and_writes(mapped, sigma, w):
    def f(x):
        y = torch.zeros_like(x)
        y[:, 1:] = w * x.diff()
        y.T[0].add_(x[:, 2]).tanh_()
        z = torch.complex(y, x).conj()
        return (z * z).real + z.imag * x

    return mapped(sigma, f).mean()


def memory_filled_behind_torchs_back(mapped, sigma, w):
    def fill(tensor, values):
        with torch._C._DisableTorchDispatch():  # As a kernel of the user's own does.
            tensor.copy_(values.detach())
        return tensor

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return fill(torch.zeros_like(x), x**3)

        @staticmethod
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0] * ctx.saved_tensors[0] * grad

    def f(x):
        on_host = torch.zeros(x.shape, dtype=x.dtype)
        on_host.numpy()[:] = 2.0
        return (w * Cube.apply(x) * fill(torch.empty_like(x), x > 1) * on_host.to(x.device)).sin()

    return mapped(sigma, f).mean()


def gradient_inside(mapped, sigma, w):
    def f(x):
        return torch.autograd.grad((w * x).sin().sum(), x, create_graph=True)[0] ** 2

    return mapped(sigma, f).mean()


@pytest.mark.parametrize(
    "loss",
    [
        rebound_variable,
        tensors_changed_in_place,
        state_that_moves_with_each_chunk,
        random_numbers,
        nested_draws,
        module_in_another_mode,
        swapped_parameters,
        views_and_writes,
        memory_filled_behind_torchs_back,
        gradient_inside,
    ],
)
def test_the_gradient_is_that_of_what_ran(device, loss):
    assert_as_by_hand(device, loss)


def test_a_recurrent_network_under_autocast(device):
    def slopes(mapped):
        torch.manual_seed(0)
        cell, (sigma,) = nn.GRUCell(4, 3, device=device), leaves(device, 0.3)
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            value = mapped(sigma, lambda x: cell(x.float())).float().square().sum()
        return torch.autograd.grad(value, [sigma, cell.weight_ih])

    torch.testing.assert_close(slopes(in_chunks), slopes(by_hand), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_step_before_backward_changes_nothing_and_the_function_is_not_called_again(device, is_fused):
    sigma, w = leaves(device, 0.3, 0.7)
    seen = []

    def f(x):
        seen.append(len(x))
        return (w * x[:, -1]).sin() if is_fused else (w * x[:, -1]).sinc()

    expected = torch.autograd.grad(by_hand(sigma, f).mean(), [sigma, w])
    seen.clear()
    mean = chunked(sigma).expectation(f, M, key=1).mean
    calls = list(seen)
    with torch.no_grad():
        sigma += 1
        w += 1
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(mean, [sigma, w], retain_graph=True), expected)
    assert seen == calls
    assert sum(seen) < 64 if is_fused else seen[-4:] == [64, 64, 64, 8]


def test_what_autograd_refuses_is_refused_in_chunks(device):
    (sigma,), table = leaves(device, 0.3), torch.ones(1 << 19, device=device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        in_chunks(sigma, lambda x: x.exp().mul_(2)).sum().backward()
    value = in_chunks(sigma, lambda x: (x + table[:4]).sin()).sum()
    table += 1
    with pytest.raises(RuntimeError, match=r"shape \(4,\) .* modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize("call", ["sample_par", "expectation"])
def test_a_stepped_coefficient_keeps_the_variables_that_it_read(device, call):
    def slope(budget):
        w, start = leaves(device, 0.7, 1.0)
        level = 1.0
        sde = p.Sde(lambda t, x: w * (level - x).sin(), 0.2, start, 4, batch_budget=budget)
        if call == "sample_par":
            value = sde.sample_par(M, key=1).square().mean()
        else:
            value = sde.expectation(torch.square, M, key=1).mean.mean()
        level = 5.0
        return torch.autograd.grad(value, [w, start])

    torch.testing.assert_close(slope(1 << 15), slope(1 << 30))


def test_forward_mode_over_reverse(device):
    def curvature(mapped):
        sigma, w = leaves(device, 0.3, 0.7)
        with forward_ad.dual_level():
            moving = forward_ad.make_dual(sigma, torch.ones_like(sigma))
            (slope,) = torch.autograd.grad(mapped(moving, lambda x: (w * x).sin()).mean(), w)
            return tuple(forward_ad.unpack_dual(slope))

    torch.testing.assert_close(curvature(in_chunks), curvature(by_hand))


def test_a_graph_holds_one_chunk_at_most(device):
    sigma, w = leaves(device, 0.3, 0.7)
    buffers = []

    def f(x):
        hidden = nn.functional.dropout(w * x).exp()
        buffers.extend(weakref.ref(tensor.untyped_storage()) for tensor in (x, hidden))
        return hidden.square().sum(1)

    gc.disable()  # A cycle would keep the chunks until the collector happens to run.
    try:
        value = in_chunks(sigma, f).sum()
        assert [buffer() for buffer in buffers] == [None] * 8
        value.backward()
    finally:
        gc.enable()


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_payoff_works_and_stays_compiled(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    payoff = torch.compile(lambda x, w: (w * x).sin(), backend=backend, fullgraph=True)
    assert_as_by_hand(device, lambda mapped, sigma, w: mapped(sigma, lambda x: payoff(x, w)).mean())
    assert graphs


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo in torch 2.11 cannot resume from this break")
def test_a_compiled_loss_whose_graph_breaks_keeps_its_variables():
    def loss(mapped):
        def f(x):
            torch._dynamo.graph_break()
            return (x - strike).square()

        strike = 0.5
        value = mapped(f).mean()
        strike = 0.9
        return value

    (sigma,) = leaves("cpu", 0.3)
    gbm = chunked(sigma)
    compiled = torch.compile(loss, backend="eager")
    torch.testing.assert_close(
        torch.autograd.grad(compiled(lambda f: gbm.sample_map(M, f, key=1)), sigma),
        torch.autograd.grad(loss(lambda f: by_hand(sigma, f)), sigma),
    )
