"""A user's function means what it means in PyTorch on one path, in the kernel and outside it."""

import math
import pickle
import random

import numpy as np
import pytest
import torch
from support.equations import assert_same_ends, euler_ends, normals
from support.models import stepped, text_of
from torch.nn import functional

from torch_tensor0 import Expr
from torch_tensor0 import processes as p
from torch_tensor0.processes._process import definition_of

POINTS = [-31.0, -6.0, -2.5, -1.5, -0.7, -0.49, -1e-9, 0.0, 1e-9, 0.3, 0.5, 0.9, 1.2, 2.5, 4.0, 27.0]
ELEMENTWISE = {
    **{
        name: getattr(torch, name)
        for name in ["sign", "ceil", "trunc", "frac", "round", "tan", "sinh", "cosh", "asinh", "acosh"]
    },
    **{
        name: getattr(torch, name)
        for name in ["asin", "acos", "atanh", "erf", "erfc", "exp2", "log2", "log10", "sigmoid", "relu"]
    },
    **{
        name: getattr(functional, name)
        for name in ["softplus", "silu", "gelu", "elu", "leaky_relu", "hardtanh", "mish", "logsigmoid"]
    },
    "celu and prelu": lambda x: functional.celu(x, 0.5) + functional.prelu(x, x.new_tensor([0.2])),
    "decimals": lambda x: x.round(decimals=1).addcdiv(x, 2 + x * x, value=3),
    "ndtr": torch.special.ndtr,
    "sharp softplus": lambda x: functional.softplus(x, 3.0, 5.0),
    "tanh gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "remainder": lambda x: x % -0.8,
    "fmod": lambda x: x.fmod(0.8),
    "floor division": lambda x: x.div(0.8, rounding_mode="floor") + x.div(0.8, rounding_mode="trunc"),
    "atan2": lambda x: torch.atan2(x, x * x - 1) + torch.atan2(x.cos(), x),
    "logaddexp": lambda x: torch.logaddexp(x, 1 - x),
    "logic": lambda x: (
        x * (((x > 0) & (x != 0.5)) | ~(x > -2)) + torch.logical_xor(x > 0, x > 1) + ((x > 0) + (x > 1))
    ),
    "not finite": lambda x: (
        x.masked_fill(x > 3, math.inf).masked_fill(x < -3, math.nan).nan_to_num(2.0, 5.0) + (1 / x).isinf()
    ),
    "heaviside": lambda x: x * torch.heaviside(x.floor().long(), torch.tensor(3, device=x.device)),
    "xlogy and threshold": lambda x: torch.xlogy(x, 2 + x * x) + functional.threshold(x, 0.5, 2.0),
    "bytes": lambda x: x * (x > 0).byte() + torch.where(x > 1, (x > 2).byte(), -1) + ((x > 1).byte() == 1),
    "sums of booleans": lambda x: x * torch.add(x > 1, x < 0, alpha=False) + torch.add(x > 1, x < 0, alpha=2),
    "casts": lambda x: x.long() + x.bool() * x,
    "mixing": lambda x: (
        torch.lerp(x, x * x, 0.3).addcmul(x, x, value=2).sub(x, alpha=3).masked_fill(x > 1, 7.0)
    ),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_function_has_the_values_and_slopes_of_torch(device, name):
    function = ELEMENTWISE[name]
    x = torch.tensor(POINTS, dtype=torch.float64, device=device, requires_grad=True)
    sde = p.Sde(lambda t, x, at: function(at), 0.0, 0.0, 2, params={"at": x})
    assert sde.device_ready(), sde.device_fallback()
    found, expected = sde.sample()[:, 1], function(x) + 0 * x
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-15, equal_nan=True)
    slopes = [torch.autograd.grad(values.sum(), x)[0][expected.isfinite()] for values in (found, expected)]
    torch.testing.assert_close(*slopes, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("size", [6, 300])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.abs() + x.norm(1) + (x - 1).norm(math.inf),
        lambda x: torch.max(x, 0 * x) + torch.min(x, 0 * x).expm1(),
        lambda x: x.relu() + x.clamp(0, 1) + functional.hardtanh(x) + functional.leaky_relu(x),
        lambda x: x * (x.max() + 2 * x.amin(0)),
        lambda x: x * (x.max(0).values + 2 * x.min(0).values),
        lambda x: x.cummax(0).values + x * x.cummin(0).indices + x[x.argmax()] + x[x.min(0).indices],
        lambda x: (
            (x[:6].sort(stable=True, descending=True).values.cumsum(0) * x[:6].argsort(stable=True)).sum() * x
        ),
    ],
)
def test_a_kink_has_the_slope_of_torch(device, function, size):
    x0 = torch.tensor([0.0, 1.0, 0.0] * (size // 3), dtype=torch.float64, device=device, requires_grad=True)
    sde = p.Sde(lambda t, x: function(x), 0.0, x0, 2)
    assert sde.device_ready(), sde.device_fallback()
    assert_same_ends(sde.sample()[1], x0 + function(x0), [x0])


def test_atan2_has_the_angles_of_torch_at_signed_zeros_and_infinities(device):
    ends = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan], device=device).double()
    y, x = torch.cartesian_prod(ends, ends).T
    sde = p.Sde(lambda t, z: torch.atan2(y * (1 + z), x * (1 + z)), 0.0, torch.zeros_like(x), 2)
    assert sde.device_ready(), sde.device_fallback()
    torch.testing.assert_close(sde.sample()[1], torch.atan2(y, x), equal_nan=True)


def test_a_negative_multiple_of_a_real_value_has_the_principal_root(device):
    sde = p.Sde(lambda t, z: (-4 * z).sqrt(), 0.0, [1 + 0j, 4 + 0j], 2, device=device)
    assert sde.sample()[1].tolist() == pytest.approx([1 + 2j, 4 + 4j])


def test_the_tails_keep_their_digits(device):
    x = torch.tensor([-40.0, -9.0, 5.0, 25.0], dtype=torch.float64, device=device)
    for function in (torch.erfc, torch.sigmoid, functional.softplus):
        sde = p.Sde(lambda t, x, at, f=function: f(at), 0.0, 0.0, 2, params={"at": x})
        torch.testing.assert_close(sde.sample()[:, 1], function(x), rtol=1e-12, atol=0)


def written_in_place(v):
    out = torch.zeros_like(v)
    out[0] = v[1]
    out[1:].add_(v[:-1]).mul_(0.5)
    return out


def assigned_by_index(v):
    out = v.clone()
    out[[2, 0]] = v[:2].sin()
    return out


def square(v):
    return v.reshape(-1, math.isqrt(len(v)))


def shuffled(v):
    return v[random.Random(0).choices(range(len(v)), k=len(v))]


def computed_index(v):
    return (len(v) * v.sin()).floor().clamp(max=len(v) - 1).long()


SIZE = 4
# Each takes a vector whose length is an even square, and gives another of order 1.
UNARY = [
    torch.neg,
    torch.tanh,
    written_in_place,
    assigned_by_index,
    shuffled,
    lambda v: 2 * v,
    lambda v: v.roll(1),
    lambda v: v.flip(0),
    lambda v: v.cumsum(0) / len(v),
    lambda v: v.cos().cumprod(-1) + v.logcumsumexp(0) / 5,
    lambda v: v.softmax(-1),
    lambda v: v.log_softmax(0) / 5,
    lambda v: v - v.mean(),
    lambda v: v / (1 + v.norm()),
    lambda v: v / (1 + v.norm(1)) + v.std() - v.var(correction=0),
    lambda v: v + v.logsumexp(0) / 5 - v.amax(-1, keepdim=True) + v.min() - v.max(0).values,
    lambda v: torch.cat([v[2:], v[:2].diff(), v[:1]]),
    lambda v: torch.stack([v[3], -v[0], v[:4].prod().atan(), v.mean()]).repeat(len(v) // 4),
    lambda v: torch.stack([v[1::2], v[::2]], -1).flatten() * torch.linspace(0, 1, len(v)).to(v),
    lambda v: functional.pad(v[1:-1], (1, 1), value=0.4) + functional.pad(v[None, 2:], (1, 1), "reflect")[0],
    lambda v: square(v).T.reshape(-1),
    lambda v: square(v).roll((1, -1), (0, 1)).flip(1).flatten(),
    lambda v: (square(v).mean(0) + square(v).amin(1)[:, None]).flatten(),
    lambda v: (square(v).softmax(0) + square(v).cumsum(1) / 5).flatten(),
    lambda v: (square(v) @ square(v).cos().T).tanh().flatten(),
    lambda v: torch.einsum("ij,ij->i", square(v), square(v).sin()).tanh().repeat_interleave(len(square(v))),
    lambda v: functional.layer_norm(square(v), square(v).shape[1:], eps=0.1).flatten(),
    lambda v: torch.eye(len(v), dtype=v.dtype, device=v.device).roll(1, 0) @ v,
    lambda v: functional.linear(square(v), square(v).cos().tril(), square(v)[0]).tanh().flatten(),
    lambda v: (square(v) @ torch.diag(square(v)[0].sin()).triu()).flatten(),
    lambda v: v.where(v > 0.1, -0.3 * v) * (v > -50).all() * (v < 50).any(),
    lambda v: v[computed_index(v)] + v.index_select(0, computed_index(v).abs() // 2),
    lambda v: square(v).gather(0, square(computed_index(v) % len(square(v)))).flatten(),
    lambda v: (square(v) + square(v)[:, computed_index(v)[0] % 2]).flatten(),
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    lambda a, b: a * (a @ b / len(a)).tanh(),
    lambda a, b: torch.maximum(a, b + 0.1),
]


def random_function(generator, depth):
    if not depth:
        return generator.choice([lambda t, x, k: x, lambda t, x, k: k * x + t])
    first, second = random_function(generator, depth - 1), random_function(generator, depth // 2)
    if generator.random() < 0.7:
        unary = generator.choice(UNARY)
        return lambda t, x, k: unary(first(t, x, k)).atan()
    binary = generator.choice(BINARY)
    return lambda t, x, k: binary(first(t, x, k), second(t, x, k))


def assert_solves(drift, diffusion, device, is_traced, size=SIZE):
    x0 = normals(size, device=device, seed=1).requires_grad_()
    k = torch.tensor(0.7, dtype=torch.float64, device=device, requires_grad=True)
    noise = normals(2, size, 3, device=device)
    sde = p.Sde(drift, diffusion, x0, 4, params={"k": k})
    assert sde.device_ready() == is_traced, sde.device_fallback()
    expected = euler_ends(drift, diffusion, x0, noise, lambda path: {"k": k})
    assert_same_ends(sde.sample_par(2, noise=noise)[:, -1], expected, (x0, k))


@pytest.mark.parametrize("number", range(len(UNARY)))
@pytest.mark.parametrize("size", [SIZE, 324])
def test_each_vector_operation_runs_in_the_kernel(device, number, size):
    assert_solves(lambda t, x, k: UNARY[number](k * x), lambda t, x, k: 0.2, device, True, size)


@pytest.mark.parametrize("seed", range(12))
def test_random_functions_agree_with_a_loop_in_the_kernel_and_outside_it(device, seed):
    generator, size = random.Random(seed), (SIZE, 16, 36, 100)[seed % 4]
    drift, diffusion = random_function(generator, 4), random_function(generator, 2)
    weights = normals(size, device=device)
    assert_solves(lambda t, x, k: weights * drift(t, x, k), diffusion, device, True, size)
    assert_solves(stepped(drift), diffusion, device, False, size)


def test_an_assignment_under_a_mask_runs_in_the_kernel(device):
    def drift(t, x, k):
        out = k * square(x)
        out[out < -0.2] = -0.3
        out[out[:, 0] > 0] = k
        return out.flatten()

    assert_solves(drift, lambda t, x, k: 0.2, device, True, 36)


def test_a_stepped_norm_is_over_the_components_though_a_comparison_hides_it(device):
    drift = stepped(lambda t, x, k: k * x * (x.norm(dim=-1, keepdim=True) < 2))
    assert_solves(drift, lambda t, x, k: 0.2, device, is_traced=False)


class Doubled(torch.autograd.Function):
    """The identity, with twice its derivative."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def without_a_gradient(x):
    with torch.no_grad():
        return 2 * x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.detach(), "detaches"),
        (lambda x: x * x.data, "detaches"),
        (lambda x: x * without_a_gradient(x), "detaches"),
        (Doubled.apply, "derivative of its own"),
        (lambda x: x.repeat(9).sort(0).values[: len(x)], "sorts"),
        (lambda x: x.exp().lgamma(), "lgamma"),
        (lambda x: x * x.median(0).indices, "second result"),
        (lambda x: x.half().double().round(), "float16"),
        (lambda x: x * (1.5 * (x > 0)).cumsum(0, dtype=torch.int64), "dtype=torch.int64"),
        (lambda x: x * (x > 0).sum(0, dtype=torch.bool), "dtype=torch.bool"),
        (lambda x: x * x.long().masked_fill(x > 0, 1.5), "puts 1.5"),
        (lambda x: x * (x > 0).masked_fill(x < 1, 2), "puts 2"),
        (lambda x: x * ((x > 0).byte() - 2) / 255, "sub in torch.uint8"),
        (lambda x: x * ((x > 0).byte() > -1), "gt in torch.uint8"),
        (lambda x: x * (300 * (x > 0)).to(torch.int8) / 44, "in torch.int8"),
        (lambda x: x * (x > 1).any(dim=()), "any along no axis"),
        (lambda x: x * (x > 1).all(dim=(), keepdim=True), "all along no axis"),
    ],
)
def test_what_no_kernel_can_do_keeps_its_meaning_in_pytorch(device, function, reason):
    fallback = p.Sde(lambda t, x: function(x), 0.1, [1.0] * SIZE, 3, device=device).device_fallback()
    assert fallback.startswith("drift cannot be traced")
    assert reason in fallback
    assert_solves(lambda t, x, k: k * function(x), lambda t, x, k: 0.2, device, is_traced=False)


@pytest.mark.parametrize(
    "drift",
    [
        lambda t, x: x if x[0] > 0 else -x,
        lambda t, x: x * x[0].item(),
        lambda t, x: torch.tensor([x[1], x[0]]),
        lambda t, x: x * max(x.tolist()),
    ],
)
def test_a_value_of_the_trial_is_never_frozen_into_a_program(drift):
    with pytest.raises((RuntimeError, TypeError, ValueError), match="drift cannot be traced"):
        p.Sde(drift, 0.1, [1.0, 2.0], 3)


def test_a_function_that_swallows_the_refusal_is_not_traced():
    def drift(t, x):
        try:
            return float(x) * x
        except ValueError:
            return -x

    assert not p.Sde(drift, 0.1, 1.0, 3).device_ready()


def test_functions_written_for_expressions_still_run_in_the_kernel(device):
    def end(drift, x0):
        sde = p.Sde(drift, 0.0, x0, 2, device=device)
        assert sde.device_ready()
        return sde.sample()[-1].tolist()

    assert end(lambda t, x: (x > 1).where(x.ln(), 5.0), 2.0) == pytest.approx(2 + math.log(2))
    assert end(lambda t, x: np.exp(x.max(0).powf(2)), -1.0) == pytest.approx(0.0)
    assert end(lambda t, x: x.ln().where(x > 1, 5.0), 2.0) == pytest.approx(2 + math.log(2))
    assert end(lambda t, x: 2 * Expr.x() + t, 1.0) == pytest.approx(3.0)
    assert end(lambda t, x: [(2 * x)[1].ln(), x[0].max(0)], [-1.0, 0.5]) == pytest.approx([-1.0, 0.5])


def test_a_function_for_paths_on_the_last_axis_keeps_that_meaning(device):
    def drift(t, x):
        return x - (x.new_tensor([0.25, 0.75])[:, None] * x).sum(0)

    def diffusion(t, x):
        return x.new_tensor([0.0, 0.0])[:, None] * x

    assert p.Sde(drift, 0.0, [4.0, 8.0], 2, device=device).sample()[-1].tolist() == [1.0, 9.0]
    assert p.Sde(0.0, diffusion, [4.0, 8.0], 2, device=device).noise_shape == (2, 1)
    assert definition_of(p.Sde(0.0, diffusion, [4.0, 8.0], 2)).options["diffusion"].columns == 0


@pytest.mark.parametrize("scheme", ["euler", "milstein"])
def test_a_network_and_a_matrix_act_on_the_components_in_a_batch_too(device, scheme):
    layer = torch.nn.Linear(2, 2, device=device, dtype=torch.float64)
    matrix = torch.tensor([[0.1, -0.2], [0.3, 0.1]], dtype=torch.float64, device=device)
    starts = torch.tensor([[3.0, 3.0], [1.0, 0.0]], dtype=torch.float64, device=device)
    (a, b), (c, d) = layer.weight.tolist()
    e, f = layer.bias.tolist()

    def build(drift, diffusion):
        return p.Sde(drift, diffusion, starts, 4, scheme=scheme, params={"k": [0.5, 2.0]})

    captured = build(lambda t, x, k: k * layer(x), lambda t, x, k: k * (matrix @ x))
    by_hand = build(
        lambda t, x, k: [k * (a * x[0] + b * x[1] + e), k * (c * x[0] + d * x[1] + f)],
        lambda t, x, k: [k * (0.1 * x[0] - 0.2 * x[1]), k * (0.3 * x[0] + 0.1 * x[1])],
    )
    torch.testing.assert_close(captured.sample_par(2, key=1), by_hand.sample_par(2, key=1))


class OfOnePath(torch.nn.Linear):
    def forward(self, t, x):
        return super().forward(torch.stack([t, x]))


def test_a_stored_process_knows_how_to_call_its_function():
    sde = p.Sde(OfOnePath(2, 1), 0.3 + 0.1 * Expr.x().tanh(), 1.0, 4)
    assert torch.equal(pickle.loads(pickle.dumps(sde)).sample_par(3, key=1), sde.sample_par(3, key=1))


@pytest.mark.parametrize("scale", [1.0, torch.tensor(1.0)], ids=["traceable", "captured"])
def test_a_reduction_over_the_paths_is_refused(scale):
    def pull(t, x):
        return scale * (x.mean() - x)

    for build in (
        lambda: p.Sde(pull, 1.0, 0.0, 5),
        lambda: p.VolterraSde(p.RlKernel(0.3), pull, 1.0, 5),
        lambda: p.HestonSlv(2.0, 0.04, 0.3, -0.7, 0.0, 0.8, pull, 5),
    ):
        with pytest.raises(ValueError, match=r"(drift|leverage) .*depend on how many are drawn"):
            build()


def test_a_drift_may_be_the_gradient_of_a_potential():
    def drift(t, x):
        y = x.detach().requires_grad_()
        return -torch.autograd.grad(y.square().sum(), y)[0]

    assert p.Sde(drift, 0.0, [1.0, 2.0], 2).sample()[-1].tolist() == [-1, -2]


def test_a_tensor_from_numpy_is_known_numbers():
    sde = p.Sde(lambda t, x: torch.from_numpy(np.arange(2.0)).float() * x, 0.0, [1.0, 2.0], 2)
    assert sde.device_ready()
    assert sde.sample()[-1].tolist() == [1, 4]


def test_a_function_that_returns_nothing_is_named():
    with pytest.raises(TypeError, match="diffusion gave None"):
        p.Sde(0.0, lambda t, x: None, [1.0, 2.0], 3)


def test_a_complex_value_is_refused():
    with pytest.raises(TypeError, match="drift gave a complex value"):
        p.Sde(lambda t, x: -1j * x, 0.0, 1.0, 5)


def test_a_curve_means_what_it_means_at_one_time(device):
    def middle(t):
        return np.mean([np.interp(t, [0, 1], [0, 0.1]), np.interp(t, [0, 1], [0, 0.3])])

    levels = torch.tensor([0.1, 0.3], dtype=torch.float64, device=device)
    for curve in (middle, lambda t: torch.stack([levels[0] * t, levels[1] * t]).mean()):
        found = p.Gbm(curve, 0.0, 11, device=device).sample()[5]
        assert found.item() == pytest.approx(math.exp(0.025), rel=1e-6)
    stepwise = p.Gbm(
        lambda t: (0.02 * torch.ones_like(t)).where(t < 0.5, 0.06), 0.0, 11, device=device, dtype="f64"
    )
    assert stepwise.sample()[-1].item() == pytest.approx(math.exp(0.04), rel=1e-14)


def test_equal_functions_have_one_program():
    def build(speed):
        return p.Sde(lambda t, x: speed * (x.roll(1) - x), 0.1, [1.0] * 3, 5)

    assert definition_of(build(0.5)).compiled() is definition_of(build(0.5)).compiled()
    assert text_of(build(0.5)) != text_of(build(0.6))


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_a_numpy_column_is_read_with_the_paths_last():
    column = np.array([[0.1], [0.5]])

    def paths(diffusion):
        return p.Sde(0.0, diffusion, [1.0, 2.0], 3).sample_par(5, key=1)

    by_component = paths(lambda t, x: [-0.1 * x[0], -0.5 * x[1]])
    torch.testing.assert_close(paths(lambda t, x: -x * column), by_component)


def test_a_numpy_column_is_not_taken_for_a_matrix_on_a_gpu(cuda):
    column = np.array([[0.1], [0.5]])
    with pytest.raises(TypeError, match="cuda"):
        p.Sde(0.0, lambda t, x: -x * column, [1.0, 2.0], 3, device=cuda).sample_par(5)
