"""The short cuts of small calls, and unusual arguments, against the same payoffs on stored paths."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import on_stored_paths
from torch.testing import assert_close

from torch_tensor0 import processes as p

M = 96


def leaf(device, value, dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, device=device, requires_grad=True)


def call(x):
    return (x[..., -1] - 1).relu()


def unusual(device):
    sigma, x0, strike = (leaf(device, value) for value in (0.3, 1.1, 0.9))
    narrow, on_host = leaf(device, 0.3, torch.float32), leaf("cpu", 0.9)
    row, curve, table = (leaf(device, x) for x in ([0.3], [0.1, 0.2, 0.3, 0.4], [[0.9, 1.0], [1.1, 1.2]]))
    doubled, (first, second) = 2 * sigma, leaf(device, [0.3, 1.1]).unbind()

    def gbm(sigma=sigma, x0=x0, mu=0.02):
        return p.Gbm(mu, sigma, 5, x0, dtype=torch.float64, device=device)

    return {
        "reordered": (gbm(), lambda x: (x[:, -1] - strike).relu(), [strike, x0, sigma]),
        "twice in wrt": (gbm(), call, [sigma, x0, sigma]),
        "twice in the model": (gbm(mu=sigma), call, [sigma, x0]),
        "in the model and in f": (gbm(), lambda x: (x[:, -1] - x0).relu(), [x0, sigma]),
        "no leaf": (gbm(doubled), call, [doubled, x0]),
        "a leaf and its result": (gbm(doubled), call, [doubled, sigma]),
        "parts of one tensor": (gbm(first, second), call, [second, first]),
        "two dtypes": (gbm(narrow), call, [narrow, x0]),
        "two devices": (gbm(), lambda x: (x[:, -1] - on_host).relu(), [on_host, x0]),
        "one member": (gbm(row), call, [row, x0]),
        "curve": (gbm(p.PerStep(curve)), call, [x0, curve]),
        "transposed": (gbm(), lambda x: (x[:, -1, None, None] - table.T).relu(), [table, x0]),
        "one entry": (gbm(), lambda x: x[:, -1:], [x0, sigma]),
        "no entry": (gbm(), lambda x: {"none": x[:, :0], "call": call(x)}, [x0, sigma]),
        "batch of dicts": (gbm(table), lambda x: {"two": x[..., 2:4], "call": call(x)}, [x0, table]),
        "narrow result": (gbm(), lambda x: call(x).float(), [x0]),
        "wide result": (p.Gbm(0.02, narrow, 5, 1.1, device=device), lambda x: call(x).double(), [narrow]),
    }


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("jacobian", [False, True])
@pytest.mark.parametrize("case", unusual("cpu"))
def test_unusual_arguments_give_the_greeks_of_stored_paths(device, case, jacobian):
    process, f, wrt = unusual(device)[case]
    (price, slopes), (stored_price, stored_slopes) = (
        process.greeks(each, M, wrt, key=1, jacobian=jacobian) for each in (f, on_stored_paths(f))
    )
    loose = {"rtol": 1e-4, "atol": 1e-6} if case in ("two dtypes", "narrow result", "wide result") else {}
    assert_close(price, stored_price, **loose)
    assert_close(process.expectation(f, M, key=1), stored_price, **loose)
    for found, expected in zip(slopes, stored_slopes, strict=True):
        pairs = (
            zip(found.values(), expected.values(), strict=True)
            if type(found) is dict
            else [(found, expected)]
        )
        for own, other in pairs:
            assert_close(own.mean, other.mean, **loose)
            assert own.stderr.shape == own.mean.shape


@pytest.mark.parametrize("m", [1, 2, 3, 17])
def test_a_few_paths(device, m):
    process, f, wrt = unusual(device)["reordered"]
    found, expected = (process.greeks(each, m, wrt, key=1) for each in (f, on_stored_paths(f)))
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("case", ["in the model and in f", "transposed", "no leaf"])
def test_inference_mode_changes_nothing(device, case):
    process, f, wrt = unusual(device)[case]
    with torch.inference_mode():
        found = [process.greeks(f, M, wrt, key=1) for _ in range(2)]
    assert_close(found, [process.greeks(f, M, wrt, key=1)] * 2)


def near_misses(device):
    """Payoffs that start alike, or that make the same calls on other values."""
    low, high, rate = (leaf(device, value) for value in (0.9, 1.2, 0.1))
    early, late = torch.tensor([1], device=device), torch.tensor([3], device=device)

    def hidden(x):
        last = x[:, -1] - 1
        with torch._C.DisableTorchFunction():
            last.mul_(2)
        return last.relu()

    def swallowing(x):
        last = x[:, -1]
        try:
            return (last - 1.05).relu()
        except BaseException:
            return last

    def without_gradient(x):
        with torch.no_grad():
            strike = 2 * low
        return x[:, -1] - strike

    def either(x, place):
        return [x[:, -1], x[:, -2]][place]

    return [
        call,
        hidden,
        lambda x: x[:, -1],
        swallowing,
        without_gradient,
        lambda x: (x[:, -1] - 1.1).relu(),
        lambda x: (x[:, -2] - 1).relu(),
        lambda x: either(x, 0),
        lambda x: either(x, 1),
        lambda x: (x[:, -1] - low) * low,
        lambda x: (x[:, -1] - low) * high,
        lambda x: (x[:, -1] - high) * low,
        lambda x: (x[:, -1] - high) * (-rate).exp(),
        lambda x: (x[:, -1] - high) * (-2 * rate).exp(),
        lambda x: x[:, early],
        lambda x: x[:, late],
        lambda x: x.max(-1).values / x.shape[-1],
        lambda x: x[:, -1] * (torch.ones((), device=device) * x.shape[-1]).item(),
    ]


def test_a_repeated_call_is_told_from_one_that_is_almost_the_same(device):
    process = unusual(device)["reordered"][0]
    payoffs = near_misses(device)
    expected = [process.expectation(on_stored_paths(f), M, key=1) for f in payoffs]

    def price(number):
        assert process.device_fallback(payoffs[number]) is None
        assert_close(process.expectation(payoffs[number], M, key=1), expected[number])

    numbers = list(range(len(payoffs)))
    for number in numbers + numbers[::-1]:
        price(number)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(price, numbers * 2))


def test_a_repeated_call_runs_f_but_none_of_its_operators(device):
    process, _, (strike, *_) = unusual(device)["reordered"]
    calls = []

    def f(x):
        calls.append(x.shape)
        return (x[:, -1] - strike).sigmoid()

    process.greeks(f, M, strike, key=1)
    calls.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        process.greeks(f, M, strike, key=1)
    assert len(calls) == 1
    assert "aten::sigmoid" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("sampler", ["independent", "sobol"])
def test_a_mean_has_the_dtype_of_its_payoff(device, sampler):
    def f(x):
        return {"wide": call(x).double(), "narrow": call(x), "whole": x[:, -1] > 1}

    process = p.Gbm(0.02, 0.3, 5, sampler=sampler, device=device)
    assert process.device_fallback(f) is None
    found, expected = (process.expectation(each, 256, key=1) for each in (f, on_stored_paths(f)))
    assert_close(found, expected, rtol=1e-4, atol=1e-6)
