"""Jumps and kinks in code that has a derivative of its own: TorchScript, and ``autograd.Function``."""

import pytest
import torch
from scipy import stats
from support.models import on_stored_paths
from torch.func import grad
from torch.utils.checkpoint import checkpoint

from torch_tensor0 import processes as p

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


class Gated(torch.autograd.Function):
    """``x`` where it is above ``level``, with the derivative of each path."""

    @staticmethod
    def forward(x, level):
        return x * (x - level > 0)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, cotangent):
        x, level = ctx.saved_tensors
        return cotangent * (x > level), torch.zeros_like(level)


class Call(torch.autograd.Function):
    """It compares only to check its argument, and for the sake of its backward pass."""

    @staticmethod
    def forward(ctx, x):
        assert torch.compiler.is_compiling() or (x > 0).all()
        ctx.save_for_backward(x > 100)
        return (x - 100).clamp(min=0)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0]


def digital(x, level):
    return x > level


def lookback(x):
    return x.max(1)[0]


def leaf(value, device="cpu"):
    return torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True)


def mean_of(f, spot, m=4096, **options):
    return p.Gbm(0.0, 0.2, 3, spot, dtype="f64", **options).expectation(on_stored_paths(f), m, key=1).mean


@pytest.fixture(params=["function", "script", "checkpoint"])
def gate(request):
    if request.param == "checkpoint":
        return lambda x, level: checkpoint(
            lambda *given: given[0] * digital(*given), x, level, use_reentrant=True
        )
    return Gated.apply if request.param == "function" else torch.jit.script(digital)


@pytest.mark.parametrize("budget", [1 << 16, 1 << 28])
@pytest.mark.parametrize("moving", ["spot", "level"])
def test_a_hidden_jump_keeps_its_price_and_refuses_its_derivative(gate, moving, budget, device):
    spot, level = (leaf(100.0, device).requires_grad_(moving == name) for name in ("spot", "level"))
    mean = mean_of(lambda x: gate(x[:, -1], level), spot, batch_budget=budget)
    with torch.no_grad():
        assert mean == mean_of(lambda x: gate(x[:, -1], level), spot)
    with pytest.raises(NotImplementedError, match=r"`gt`, unless it is taken out"):
        mean.backward()


def test_it_is_refused_under_transforms_and_by_greeks():
    def mean(spot, level):
        return mean_of(lambda x: Gated.apply(x[:, -1], level), spot)

    spot, level = leaf(100.0), leaf(100.0).detach()
    for place in (0, 1):
        with pytest.raises(NotImplementedError, match="`gt`"):
            grad(mean, place)(spot.detach(), level)
    with pytest.raises(NotImplementedError, match="`gt`"):
        torch.compile(mean, backend="aot_eager", fullgraph=True)(spot, level).backward()
    with pytest.raises(NotImplementedError, match="`gt`"):
        p.Gbm(0.0, 0.2, 3, spot).greeks(lambda x: Gated.apply(x[:, -1], level), 256, [spot], key=1)


def test_a_comparison_that_the_value_does_not_read_is_no_jump(device):
    spot = leaf(100.0, device)
    (delta,) = torch.autograd.grad(mean_of(lambda x: Call.apply(x[:, -1]), spot, 1 << 15), spot)
    assert delta.item() == pytest.approx(stats.norm.cdf(0.1), abs=0.012)
    traced = torch.compile(lambda x: mean_of(lambda s: Call.apply(s[:, -1]), x, 1 << 15), backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(traced(spot), spot)[0], delta)
    scripted, plain = (mean_of(f, spot) for f in (torch.jit.script(lookback), lookback))
    (slope,) = torch.autograd.grad(scripted, spot, create_graph=True)
    torch.testing.assert_close(slope, torch.autograd.grad(plain, spot)[0])
    with pytest.raises(NotImplementedError, match=r"second derivative .* `max`"):
        slope.backward()


@pytest.mark.parametrize("budget", [1 << 19, 1 << 28])
def test_a_jump_beside_a_script_is_served(budget, device):
    """A script may hold noise of its own, so each path keeps its whole window, as it does after a draw."""
    scripted, spot = torch.jit.script(lookback), leaf(100.0, device)
    means = [
        mean_of(lambda x, f=f: f(x[:, 1:]) > 110, spot, 1 << 14, batch_budget=budget)
        for f in (scripted, lambda x: lookback(x) + 0 * torch.rand_like(x[:, 0]))
    ]
    torch.testing.assert_close(*[torch.autograd.grad(mean, spot) for mean in means])


def test_a_script_in_the_kernel_is_served():
    @torch.jit.script
    def scripted(x):
        return x > 100

    spot = leaf(100.0)
    _, (delta,) = p.Gbm(0.0, 0.2, 2, spot).greeks(lambda x: scripted(x[:, 1]), 256, [spot], key=1)
    assert delta.mean.item() == pytest.approx(stats.norm.pdf(0.1) / 20, rel=1e-4)


def test_a_mean_inside_a_function_of_the_users_is_served():
    def delta(spot):
        return torch.autograd.grad(mean_of(lambda x: x[:, -1] > 100, spot), spot)[0]

    class Delta(torch.autograd.Function):
        @staticmethod
        def forward(ctx, spot):
            with torch.enable_grad():
                return delta(spot)

    assert Delta.apply(leaf(100.0)) == delta(leaf(100.0))
