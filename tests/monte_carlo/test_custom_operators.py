"""Jumps and kinks in the body of a custom operator, whose registered derivative is that of each path."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import Tensor

from torch_tensor0 import processes as p


def operator_of(name, body, slope):
    """An operator of a tensor ``x`` and a ``level``, with the derivative ``slope(x, level)`` in ``x``."""

    @torch.library.custom_op(f"payoffs::{name}", mutates_args=())
    def operator(x: Tensor, level: Tensor) -> Tensor:
        return body(x, level)

    operator.register_fake(lambda x, level: x.new_empty(x.shape))
    operator.register_autograd(
        lambda ctx, cotangent: (cotangent * slope(*ctx.saved_tensors), 0 * ctx.saved_tensors[1]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


def through_numpy(function, x):
    return torch.from_numpy(function(x.cpu().numpy())).to(x.device)


def checked_square(x, level):
    assert (x > level / 100).all()
    return x * x * (level > 0)


gated = operator_of("gated", lambda x, level: x * (x > level), torch.gt)
nested = operator_of("nested", lambda x, level: gated(x, level) + 0, torch.gt)
call = operator_of("call", lambda x, level: (x - level).relu(), torch.gt)
square = operator_of("square", checked_square, lambda x, _: 2 * x)
opaque = operator_of("opaque", lambda x, _: through_numpy(np.square, x), lambda x, _: 2 * x)
noisy = operator_of("noisy", lambda x, _: x + torch.rand_like(x), lambda x, _: 1)
torch.library.define("payoffs::composite", "(Tensor x, Tensor level) -> Tensor")
torch.library.impl("payoffs::composite", "CompositeImplicitAutograd", lambda x, level: x * (x > level))


def leaf(device="cpu"):
    return torch.tensor(100.0, dtype=torch.float64, device=device, requires_grad=True)


def mean_of(operator, spot, level=None, m=4096, **options):
    level = torch.full_like(spot, 100.0) if level is None else level
    process = p.Gbm(0.0, 0.2, 3, spot, dtype="f64", **options)
    # With `detach` the payoff stays in PyTorch, even if torch decomposes the operator.
    return process.expectation(lambda x: operator(x[:, -1], level) + 0 * x[:, 0].detach(), m, key=1).mean


@pytest.mark.parametrize("budget", [1 << 16, 1 << 28])
@pytest.mark.parametrize("operator", [gated, nested, torch.ops.payoffs.gated, torch.ops.payoffs.composite])
def test_a_jump_keeps_its_price_and_refuses_its_derivative(operator, budget, device):
    spot, level = leaf(device), leaf(device)
    for given in ((spot, level.detach()), (spot.detach(), level)):
        mean = mean_of(operator, *given, batch_budget=budget)
        with torch.no_grad():
            assert mean == mean_of(operator, *given, batch_budget=budget)
        with pytest.raises(NotImplementedError, match=r"`gt`, unless .* custom operator payoffs\."):
            mean.backward()


def test_a_jump_is_refused_by_greeks_in_a_drift_and_when_compiled():
    spot, level = leaf(), leaf().detach()
    with pytest.raises(NotImplementedError, match="`gt`"):
        p.Gbm(0.0, 0.2, 3, spot).greeks(lambda x: gated(x[:, -1], level), 256, [spot], key=1)
    with pytest.raises(NotImplementedError, match="`gt`"):
        p.Sde(lambda t, x: gated(x, level), lambda t, x: x, spot, 3).greeks(lambda x: x[:, -1], 256, [spot])
    with pytest.raises(NotImplementedError, match="`gt`"):
        torch.compile(mean_of, backend="aot_eager", fullgraph=True)(gated, spot).backward()


@pytest.mark.parametrize("budget", [1 << 16, 1 << 28])
@pytest.mark.parametrize("operator", [square, opaque])
def test_a_smooth_operator_has_the_derivative_that_it_registers(operator, budget, device):
    spot = leaf(device)
    (delta,) = torch.autograd.grad(mean_of(operator, spot, batch_budget=budget), spot, create_graph=True)
    assert delta.item() == pytest.approx(200 * math.exp(0.04), rel=0.02)
    assert torch.autograd.grad(delta, spot)[0].item() == pytest.approx(delta.item() / 100)


def test_a_compiled_operator_is_served_unless_its_trial_fails():
    spot, compiled = leaf(), torch.compile(mean_of, backend="aot_eager", fullgraph=True)
    slopes = [torch.autograd.grad(mean(opaque, spot), spot) for mean in (compiled, mean_of)]
    torch.testing.assert_close(*slopes)
    strict = operator_of("strict", lambda x, level: checked_square(x, level + 100), lambda x, _: 2 * x)
    with pytest.raises(NotImplementedError, match=r"`payoffs.strict.*a trial of it failed"):
        compiled(strict, spot).backward()


def test_a_kink_refuses_only_the_second_derivative(device):
    spot = leaf(device)
    (delta,) = torch.autograd.grad(mean_of(call, spot, m=1 << 15), spot, create_graph=True)
    assert delta.item() == pytest.approx(stats.norm.cdf(0.1), abs=0.012)
    with pytest.raises(NotImplementedError, match=r"second derivative .* `relu`"):
        delta.backward()


def test_a_trial_uses_up_no_random_numbers(device):
    def drawn(spot):
        torch.manual_seed(1)
        return mean_of(noisy, spot).detach(), torch.rand(1, device=device)

    torch.testing.assert_close(drawn(leaf(device)), drawn(leaf(device).detach()), rtol=0, atol=0)
