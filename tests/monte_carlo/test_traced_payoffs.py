"""A payoff as states and an end: its ending in a kernel, against the payoff on stored paths."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from torch_tensor0.engine.ir._arrays import filled
from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.engine.ir._program import Port, Program, state
from torch_tensor0.engine.payoffs._tracing import traced_payoff

ONE = torch.ones((), dtype=torch.float64)
PATHS, LONG = 6, 141  # More points than a kernel keeps one by one.
_DRAWS = torch.Generator().manual_seed(0)


def uniform(*shape):
    return 0.5 + torch.rand(shape, generator=_DRAWS, dtype=torch.float64)


def walks(*shape, dtype=torch.float64):
    steps = torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return (0.3 / math.sqrt(shape[-1]) * steps.cumsum(-1)).exp().to(dtype).requires_grad_()


def run(traced, grid, batch=()):
    """The results of an ending, in a program that replays the paths ``grid`` from its second point on."""
    ending, inputs = traced
    paths, points = grid.shape[len(batch)], grid.shape[-1]
    stream = grid.reshape(*[math.prod(batch)][: len(batch)], paths, -1, points)
    port = Port("stream", "x", stream.shape[-2])
    initial, noted, values = ending.attached([state(0, port.rows)], 1, 1)
    outputs = tuple(Port("payoff", f"f{number}", value.size) for number, value in enumerate(values))
    observed = tuple((value,) for value in values)
    initial[0] = filled(1.0, port.rows)
    text = Program((port, *ending.ports), outputs, initial, {0: port.read(0)}, observed, noted).text
    key, stored = torch.tensor([0, 0], device=grid.device), [point + 1 for point in ending.points]
    inputs = [stream, *[tensor.to(grid.device) for tensor in inputs]]
    results = torch.ops.tensor0.paths(text, key, inputs, paths, 0, points + 1, stored, grid.dtype, 1 << 30)
    return [x.reshape(*batch, paths, *shape) for x, shape in zip(results, ending.shapes, strict=True)]


def trace(f, columns=range(LONG), width=0, batch=(), like=ONE):
    return traced_payoff(lambda outputs: [f(outputs[0])], [width], columns, torch.Size(batch), like)


def check(f, columns=range(LONG), width=0, batch=(), wrt=()):
    """The ending of ``f``, once its values and its gradients have matched those of ``f``."""
    traced = trace(f, columns, width, batch)
    assert not isinstance(traced, str), traced
    grid = walks(*batch, PATHS, *[width][:width], max(columns) + 1)
    x = grid[..., list(columns)]
    (found,), expected = run(traced, grid, batch), f(x.clone())
    torch.testing.assert_close(found, expected.double(), rtol=1e-11, atol=1e-12)
    if expected.requires_grad:
        seed = uniform(*found.shape)
        slopes = [
            torch.autograd.grad((y * seed).sum(), (grid, *wrt), retain_graph=True, materialize_grads=True)
            for y in (found, expected)
        ]
        torch.testing.assert_close(*slopes, rtol=1e-9, atol=1e-11)
    return traced.ending


def instructions(ending):
    values = operands_first([*ending.noted.values(), *ending.values])
    return len(values) + sum(len(value.fields) for value in values)


def times(x):
    return torch.linspace(0, 1, x.shape[-1], dtype=x.dtype)


def returns(x):
    return x.log().diff()


def hedged(x):
    features = torch.stack([x[:, :-1], times(x)[:-1].expand(len(x), -1)], -1)
    return (NETWORK(features).squeeze(-1) * x.diff()).sum(1)


def autocall(x):
    alive, paid = torch.ones(len(x), dtype=torch.bool), torch.zeros_like(x[:, 0])
    for date in range(10, x.shape[1], 10):
        is_called = alive & (x[:, date] > 1.1)
        paid += is_called * x[:, date] * math.exp(-0.001 * date)
        alive = alive & ~is_called
    return torch.where(alive, x[:, -1].clamp(max=1), paid)


def written_into(x):
    x[:, 0] = 1.0
    x[:, 1:] *= 2
    x[x > 2.2] = 0.5
    x[:, [3, 9]] = x[:, [2, 1]]
    return x.sum(1)


STRIKES, WEIGHTS, TABLE = uniform(25).requires_grad_(), uniform(3).requires_grad_(), uniform(5).sort().values
DATES = torch.arange(10, 90, 10)
with torch.random.fork_rng():
    torch.manual_seed(0)
    NETWORK = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()


def aminmax(x):
    """The oldest torch has no derivative of ``aminmax`` to compare with."""
    return x.aminmax(dim=1) if torch.__version__ >= "2.13" else (x.amin(1), x.amax(1))


ALONG_TIME = {
    "asian": lambda x: (x.mean(1) - 1).relu(),
    "geometric": lambda x: x[:, 1:].log().mean(-1).exp(),
    "lookback": lambda x: x[:, -1] - x.amin(1),
    "range": lambda x: x.max(1).values - x.min(dim=1)[0],
    "knock-out": lambda x: (x[:, -1] - 1).clamp(min=0) * (x > 0.85).all(1),
    "touch": lambda x: (x > 1.2).any(1),
    "any number": lambda x: (x - 1.2).relu().any(1),
    "accrual": lambda x: ((x > 0.9) & (x < 1.1)).sum(1),
    "variance swap": lambda x: returns(x).square().sum(1),
    "cliquet": lambda x: (x[:, 1:] / x[:, :-1] - 1).clamp(-0.01, 0.02).sum(1),
    "product": lambda x: (1 + 0.5 * returns(x)).prod(1),
    "lag of 5": lambda x: (x[:, 5:] - x[:, :-5]).abs().mean(1),
    "strided": lambda x: (x[:, 7::7] / x[:, :-7:7]).amax(1) + x[:, 3:100:2].sum(1) + x.mean(1),
    "uneven": lambda x: x[:, [1, 2, 4, 8, 16, 32]].mul(TABLE[[0, 1, 2, 3, 4, 0]]).sum(1) + x.amax(1),
    "discounted": lambda x: (x * (-WEIGHTS[0] * times(x)).exp()).sum(1),
    "weights": lambda x: x @ times(x),
    "many weights": lambda x: x @ times(x)[:, None].pow(WEIGHTS + 1),
    "trapezoid": lambda x: torch.trapezoid(x, dx=0.1) + torch.trapezoid(x, times(x) ** 2),
    "normalised": lambda x: (x / x[..., :1]).amax(1) + (x / x[:, 5:6]).mean(1),
    "moments": lambda x: torch.stack([x.var(1), returns(x).std(1, correction=0), x.norm(dim=1)], 1),
    "soft maximum": lambda x: (20 * x).masked_fill(times(x) < 0.1, -math.inf).logsumexp(1),
    "drawdown": lambda x: (1 - x / x.cummax(1).values).amax(1),
    "scans": lambda x: (x.cummin(1)[0] * x.cumsum(1) + (x**0.01).cumprod(1)).mean(1),
    "points of a scan": lambda x: x.cumsum(1)[:, [5, 60, -1]],
    "padded scan": lambda x: (F.pad(returns(x), (1, 0), value=0.3).cumsum(1) * x).sum(1),
    "joined": lambda x: (torch.cat([torch.ones_like(x[:, :1]), x[:, :-1]], 1) * x).amax(1),
    "strikes": lambda x: (x[:, :, None] - STRIKES).relu().mean(1),
    "first passage": lambda x: times(x).exp()[(x > 1.1).double().argmax(1)] + x.min(1).indices,
    "stopped": lambda x: (x * ((x > 1.1).cumsum(1) == 1)).sum(1),
    "count of bytes": lambda x: (x > 1).byte().sum(1) + x[:, -1] * (x > 1.1).to(torch.int8).amax(1),
    "at first passage": lambda x: x.gather(1, (x > 1.1).int().argmax(1, keepdim=True)),
    "at the lowest": lambda x: (x * times(x))[torch.arange(len(x)), x.min(1).indices],
    "first difference": lambda x: x.diff(prepend=x[:, :1]).abs().sum(1),
    "second half": lambda x: x[:, times(x) > 0.5].mean(1),
    "float32 weights": lambda x: (x * 0.9 ** torch.arange(LONG)).sum(1) + torch.where(x[:, 5] > 1, 0.1, 0.2),
    "extremes": lambda x: torch.stack([*aminmax(x), torch.count_nonzero(x.floor(), 1)], 1),
    "window": lambda x: x.unfold(1, 4, 1).mean(-1).amax(1),
    "table": lambda x: TABLE[torch.bucketize(x, TABLE[:-1])].mul(x).sum(1),
    "reversed": lambda x: (x.flip(1) * times(x)).sum(1),
    "hedged": hedged,
    "written into": written_into,
}
BASKETS = {
    "asian": lambda x: ((WEIGHTS[:, None] * x).sum(1).mean(1) - 3).relu(),
    "matmul": lambda x: (WEIGHTS @ x).amax(1) + (x.transpose(1, 2) @ WEIGHTS).amin(1),
    "einsum": lambda x: torch.einsum("pat,a->pt", x, WEIGHTS).std(1),
    "worst of": lambda x: (x / x[..., :1]).amin(1)[:, 1:].amin(1),
    "both axes": lambda x: x.amax((1, 2)) + x.mean((-1, -2)),
    "each": lambda x: x.mean(2) * x[:, :, 7],
    "covariance": lambda x: returns(x) @ returns(x).mT,
    "second best": lambda x: x.sort(1).values[:, 1].mean(1) + x.softmax(1)[:, 0].sum(1),
    "on dates": lambda x: x.mean(1)[:, DATES],
}
AT_POINTS = {
    "call": lambda x: (x[:, -1] - 1.05).relu(),
    "list": lambda x: x[:, [7, 3, 7]] + x[:, [2, 2, 2]],
    "loop": autocall,
    "long loop": lambda x: sum((x[:, i + 1] / x[:, i]).sin() for i in range(40)),
    "months": lambda x: x[:, 1:].reshape(len(x), 7, 20).mean(2),
    "centred": lambda x: (x - x.mean(1, keepdim=True))[:, 3],
    "network": lambda x: NETWORK(x[:, [20, -1]]),
    "best date": lambda x: x[:, :9].gather(1, x[:, 1:10].argmax(1, keepdim=True)),
    "by row": lambda x: x[:, :9][torch.arange(len(x)), (x[:, :9] > 1.02).int().argmax(1)],
    "other indices": lambda x: x[:, np.array([4, 2])] * x[:, range(2)] + x.index_select(1, DATES[:2]),
    "sorted": lambda x: torch.cat([*x[:, :5].sort(1, True), *x[:, :6].topk(2), x[:, :7].cummax(1)[1]], 1),
    "median": lambda x: x[:, :6].median(1).values + x[:, :6].kthvalue(2).values,
    "not finite": lambda x: (1 / (x[:, 4] > 1).double()).nan_to_num(posinf=3.0) * x[:, 5].isfinite(),
    "blank": lambda x: torch.empty_like(x[:, :2]).copy_(x[:, 3:5]),
    "gaps": lambda x: torch.fmax(x[:, 4].where(x[:, 3] > 1, math.nan), x[:, 5]).fmin(x[:, 6]),
    "constant": lambda x: x.new_full((len(x), 2), 3.0),
    "unused mean": lambda x: (x.mean(), x[:, 2])[1],
}


@pytest.mark.parametrize("name", ALONG_TIME)
def test_work_along_time(name):
    check(ALONG_TIME[name], wrt=(STRIKES, WEIGHTS, *NETWORK.parameters()))


@pytest.mark.parametrize("name", BASKETS)
def test_baskets(name):
    check(BASKETS[name], width=3, wrt=(WEIGHTS,))


@pytest.mark.parametrize("name", AT_POINTS)
def test_single_points(name):
    check(AT_POINTS[name], wrt=tuple(NETWORK.parameters()))


@pytest.mark.parametrize("name", ["asian", "cliquet", "discounted", "drawdown", "normalised", "trapezoid"])
def test_the_ending_does_not_grow_with_the_grid(name):
    short, long = (trace(ALONG_TIME[name], range(n)).ending for n in (300, 2000))
    assert instructions(short) == instructions(long)


@pytest.mark.parametrize(("f", "op"), [(lambda x: x.mean(1), "add"), (lambda x: x.amin(1), "min")])
def test_a_plain_reduction_is_one_instruction_at_each_point(f, op):
    (noted,) = trace(f).ending.noted.values()
    assert [value.op for value in operands_first([noted]) if value.op != "kink"] == ["get", "output", op]


def test_only_the_points_that_are_read_are_stored():
    last = trace(lambda x: x.exp()[:, -1]).ending
    assert (last.points, last.noted) == ((LONG - 1,), {})
    assert trace(lambda x: x[:, 2:9:3].sum(1) + x[:, 4]).ending.points == (2, 4, 5, 8)


@pytest.mark.parametrize(
    "f", [lambda x: (x[:, DATES, None] - STRIKES).relu(), lambda x: (x[..., None] - STRIKES).relu()[:, DATES]]
)
def test_options_on_dates_keep_one_value_for_each(f):
    ending = check(f, wrt=(STRIKES,))
    assert ending.points == tuple(DATES.tolist())
    assert [value.size for value in ending.initial.values()] == [1] * 7


@pytest.mark.parametrize("columns", [[9, 2, 5], [3, 3, 8, 1, 8]])
@pytest.mark.parametrize(
    "f", [lambda x: x, lambda x: x.mean(1), lambda x: x.cumsum(1), lambda x: x.diff().relu().sum(1)]
)
def test_columns_in_any_order(f, columns):
    check(f, columns)


@pytest.mark.parametrize("batch", [(4,), (2, 3), (1, 2), (19,)])
def test_each_member_has_its_own_strike(batch):
    own, last = uniform(*batch, 1).requires_grad_(), uniform(batch[-1], 1, 1).requires_grad_()
    listed = own.tolist()

    def f(x):
        return (WEIGHTS @ x * last).mean(-1) * own + x[..., 0, -1] * x.new_tensor(listed) + 2

    check(f, range(9), 3, batch, wrt=(own, last, WEIGHTS))


def test_a_new_strike_finds_the_same_ending():
    def payoff(k):
        return lambda x: (
            torch.where(x[:, -1] > k, k, x[:, 2]).clamp(max=k)
            + torch.full_like(x[:, 0], k)
            + (x[:, :2] * torch.tensor([k, 2.5], dtype=x.dtype)).sum(1)
        )

    assert len({check(payoff(k)) for k in (1, 0, 1.1, np.float64(0.9), np.float32(1.25), 1)}) == 1
    assert trace(payoff(1.1)).inputs[0] is trace(payoff(1.1)).inputs[0]


def test_tensors_with_a_gradient_have_their_own_port():
    inputs = trace(lambda x: x[:, :3] * WEIGHTS + TABLE[:3] + 2).inputs
    assert [(x.requires_grad, len(x)) for x in inputs] == [(True, 3), (False, 3), (False, 1)]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[:, -1] - x[:, -1].mean(),
        lambda x: x.sum(),
        lambda x: x.cumsum(0),
        lambda x: x[:, -1].sort().values,
        lambda x: x / x.amax(0),
        lambda x: x @ (x.T @ x),
        lambda x: x[:, -1] * x[:, -1:],
    ],
)
def test_combining_paths_is_refused(f):
    with pytest.raises(ValueError, match="from that path alone"):
        trace(f, range(5))


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: x[:, -1] / len(x), "number of paths"),
        (lambda x: x[:, -1] * (WEIGHTS[0] / len(x)), "number of paths"),
        (lambda x: x[:, -1] + random.random(), "random numbers"),
        (lambda x: x[:, -1] + torch.rand(()), "rand"),
        (lambda x: x[:, -1] - STRIKES[:19], "an entry for each path"),
        (lambda x: x[:, -1].detach(), "detaches"),
        (lambda x: x[:, -1].erfinv(), "erfinv"),
        (lambda x: (x > 1).sum(1).byte(), "wrap round"),
        (lambda x: (x[:, -1] > 1).any(dim=()), "along no axis"),
        (lambda x: x.flip(0), "flip across the paths"),
        (lambda x: x[:, -1] * 1j, "complex"),
        (lambda x: x.median(1).values, "median"),
        (lambda x: x, "141 points"),
        (lambda x: sum(x[:, i] for i in range(LONG)), "one by one"),
        (lambda x: x @ x.new_ones(LONG, 100), "mm with 14100 weights"),
        (lambda x: x @ x.new_ones(LONG, 20), "along time with 2820 weights"),
        (lambda x: x[:, LONG], "IndexError"),
        (lambda x: x[:, -1] if x[0, 0] > 0 else x[:, 0], "reads the value"),
    ],
)
def test_what_stays_in_pytorch_has_a_reason(f, reason):
    trace(lambda x: x[:, -1] / 7)  # An equal record with other numbers proves nothing.
    assert reason in trace(f)


def test_combining_members_has_a_reason():
    assert "across the members" in trace(lambda x: x[..., -1] - x[..., -1].mean(0), batch=(3,))


@pytest.mark.parametrize("points", [19, 20, 23, 253])
def test_no_length_is_mistaken_for_the_paths(points):
    check(lambda x: (x.diff() * times(x)[1:].exp()).sum(1) + x @ times(x).sin(), range(points))


def test_no_precision_is_lost():
    single = ONE.float()
    assert "float64" in trace(lambda x: x.double().mean(1), like=single)
    assert "float64" in trace(lambda x: x[:, :5] > TABLE, like=single)
    assert not isinstance(trace(lambda x: (x[:, -1] > ONE).double(), like=single), str)
    with torch.autocast("cpu"):
        assert "bfloat16" in trace(lambda x: x @ x.new_ones(LONG, 2), like=single)


def test_float32_keeps_a_small_variance_and_a_long_sum():
    x = 1000 + walks(PATHS, LONG, dtype=torch.float32).detach()
    (found,) = run(trace(lambda x: x.var(1), like=ONE.float()), x)
    torch.testing.assert_close(found, x.double().var(1).float(), rtol=2e-6, atol=0)
    x = torch.full((1, 2100), 0.1)
    (found,) = run(trace(lambda x: x.sum(1), range(2100), like=ONE.float()), x)
    torch.testing.assert_close(found, x.double().sum(1).float(), rtol=2e-7, atol=0)


def test_transforms_reach_captured_tensors():
    x = walks(PATHS, 5).detach()

    def plain(k):
        return (x.mean(1) * k.exp() - k).square().sum()

    def fused(k):
        return run(trace(lambda x: (x.mean(1) * k.exp() - k).square(), range(5)), x)[0].sum()

    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.hessian):
        torch.testing.assert_close(*[torch.vmap(transform(f))(TABLE) for f in (fused, plain)])
    with torch.inference_mode():
        torch.testing.assert_close(fused(TABLE[0] + 1), plain(TABLE[0] + 1))


def test_a_term_that_is_not_yet_defined_leaves_the_slopes_finite():
    check(lambda x: (x[:, 1:] / (x[:, :-1] - 1).abs().sqrt() + (x[:, :-1] - 1).abs().log()).sum(1), range(9))


def test_indices_literals_and_captured_tensors_on_the_device(device):
    dates, strikes = DATES.to(device), STRIKES.detach().to(device)

    def f(x):
        discounts = torch.linspace(1, 0.9, LONG, dtype=x.dtype, device=x.device)
        drawdown = ((x.cummax(1).values - x) * discounts).amax(1)
        options = (x[:, dates, None] - strikes).relu().sum(1)
        return options * (drawdown + x[:, [3, 9]].std(1) + x[:, 2::5].mean(1) - 0.5)[:, None]

    x = walks(PATHS, LONG).to(device)
    (found,) = run(trace(f, like=ONE.to(device)), x)
    torch.testing.assert_close(found, f(x))
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (found, f(x))])


def test_a_cuda_graph_holds_its_own_numbers(cuda):
    like, graph = ONE.to(cuda), torch.cuda.CUDAGraph()
    trace(lambda x: 2 * x[:, -1] - 1.5, like=like)
    with torch.cuda.graph(graph):
        (numbers,) = trace(lambda x: 2 * x[:, -1] - 1.5, like=like).inputs
    numbers.zero_()
    graph.replay()
    assert numbers.tolist() == [2, 1.5]
