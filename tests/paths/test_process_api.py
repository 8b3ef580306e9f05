"""What every process accepts, returns and refuses."""

import io
import math
import pickle

import numpy as np
import pytest
import torch
from support.checks import assert_same_bits, parts, run_python
from support.models import core_examples, heston

from torch_tensor0 import DeviceError, probe_device
from torch_tensor0.ops._library import native
from torch_tensor0.processes import Bm, Cir, Gbm, Heston, Ou


@core_examples
def test_shapes_and_initial_values(device, dtype, example):
    process = example.build(7, device=device, dtype=dtype)
    starts = [example.values[name] for name in ("x0", "s0", "v0") if name in example.values] or [0.0]
    for many, one, start in zip(parts(process.sample_par(3)), parts(process.sample()), starts, strict=True):
        assert (many.shape, one.shape, many.dtype, many.device.type) == ((3, 7), (7,), dtype, device)
        assert (many[:, 0] == start).all()
    assert [part.shape for part in parts(process.sample_par(0))] == [(0, 7)] * len(starts)
    only = parts(example.build(1, device=device, dtype=dtype).sample())
    assert [part.item() for part in only] == pytest.approx(starts)
    assert process.device_ready()
    assert process.device_fallback() is None


def test_nothing_to_sample_gives_empty_tensors_and_zero_gradients(device):
    sigma = torch.tensor(0.2, device=device, requires_grad=True)
    process = Gbm(0.0, sigma, 5)
    assert torch.autograd.grad(process.sample_par(0).sum(), sigma)[0] == 0
    assert process.sample_par(3, at=[]).shape == (3, 0)
    assert process.sample_map(0, lambda x: x[:, -1]).shape == (0,)
    assert Gbm([], sigma, 5).sample_par(3).shape == (0, 3, 5)


def test_parameters_come_in_any_form(device):
    expected = Ou(1.0, 2.0, 0.5, 5, device=device, dtype="f64").sample_par(3, key=1)
    forms = [
        1,
        np.float32(1),
        np.int64(1),
        np.array(1.0),
        torch.tensor(1),
        torch.tensor(1.0).half(),
        torch.nn.Parameter(torch.tensor(1.0)),
    ]
    for theta in forms:
        process = Ou(theta, 2, 0.5, np.int32(5), None, None, device=torch.device(device), dtype=np.float64)
        assert_same_bits(process.sample_par(3.0, key=np.uint8(1)), expected)
    for theta in (
        [3, 1],
        (3.0, torch.tensor(1.0)),
        np.array([1.0, 3.0])[::-1],
        torch.tensor([3.0, 0.0, 1.0])[::2],
    ):
        assert_same_bits(
            Ou(theta, 2, 0.5, 5, device=device, dtype="float64").sample_par(3, key=1)[1], expected
        )


@pytest.mark.parametrize("at", [4, -1, (4,), np.array([4]), torch.tensor([-1])], ids=str)
def test_at_comes_in_any_form(at):
    assert_same_bits(Bm(5).sample_par(3, at=at, key=1), Bm(5).sample_par(3, key=1)[:, 4:])


def test_dtype_and_device_default_to_those_of_the_tensors(device):
    assert Gbm(0.0, np.float64(0.2), 5).dtype == torch.get_default_dtype()
    process = Gbm(torch.tensor(0.0), torch.tensor(0.2, dtype=torch.float64, device=device), 5)
    assert (process.dtype, process.sample().device.type) == (torch.float64, device)
    with torch.device(device):
        assert Bm(5).sample().device.type == device


def test_a_moved_process_equals_one_built_there(device):
    moved = torch.nn.Sequential(heston(seed=3)).float().to(device, torch.float64)[0]
    assert_same_bits(moved.sample_par(4), heston(seed=3, device=device, dtype="f64").sample_par(4))
    file = io.BytesIO()
    torch.save(moved, file)
    file.seek(0)
    assert torch.load(file, map_location="cpu", weights_only=False).sample().s.device.type == "cpu"


def test_an_optimiser_trains_a_parameter(device):
    process = Gbm(torch.nn.Parameter(torch.tensor(0.0)), 0.2, 5, seed=1).to(device)
    optimiser = torch.optim.SGD(process.parameters(), lr=0.1)
    for _ in range(60):
        optimiser.zero_grad()
        (process.expectation(lambda x: x[:, -1], 4096).mean - 1.5).square().backward()
        optimiser.step()
    assert process.mu.item() == pytest.approx(math.log(1.5), abs=0.01)


def test_v0_defaults_to_theta_and_shares_its_gradient():
    theta = torch.nn.Parameter(torch.tensor(0.07))
    process = Heston(1.0, theta, 0.0, 0.0, 0.0, 5)
    assert len(list(process.parameters())) == 1
    torch.testing.assert_close(torch.autograd.grad(process.sample().v[-1], theta)[0], torch.tensor(1.0))


def test_times_repr_and_assignment():
    process = Gbm(0.05, 0.2, 3, t=[1.0, 3.0])
    assert process.times.tolist() == [[0, 0.5, 1], [0, 1.5, 3]]
    assert process.batch_shape == (2,)
    process.sigma = 0.5
    assert repr(process).startswith("Gbm(mu=0.05, sigma=0.5, x0=1, t=<2>, n=3, scheme='exact'")
    with pytest.raises(ValueError, match=r"sigma must be finite and at least 0, got -1\.0"):
        process.sigma = -1


def test_expectation_is_the_mean_and_standard_error(device):
    process = Gbm([0.0, 0.1], 0.2, 5, device=device, dtype="f64", batch_budget=2**14)
    values = process.sample_par(1000, key=1)[..., 3:]
    mean, stderr = process.expectation(lambda x: x[..., 3:], 1000, key=1)
    torch.testing.assert_close((mean, stderr), (values.mean(1), values.std(1) / 1000**0.5))
    share = process.expectation(lambda x: x[..., 0] > 1, 1000, at=[3], key=1).mean
    torch.testing.assert_close(share, (values[..., 0] > 1).double().mean(1))


def test_expectation_over_millions_of_paths(device):
    process, m = Bm(2, device=device, dtype="f64"), 2**22 + 12345
    values = process.sample_par(m, key=1, first_path=9)[:, 1].exp()
    found = process.expectation(lambda x: x[:, 1].exp(), m, key=1, first_path=9)
    torch.testing.assert_close(tuple(found), (values.mean(), values.std() / m**0.5), rtol=1e-9, atol=0)


def test_chunks_fit_the_budget_and_keep_the_gradient(device, monkeypatch):
    sigma, strike = (
        torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True) for value in (0.2, 1.0)
    )
    sizes = []

    def payoff(x):
        sizes.append(x.nbytes)
        return (x.mean(-1) - strike).relu()

    expected = torch.autograd.grad(
        payoff(Gbm(0.0, sigma, 50).sample_par(3000, key=4)).mean(), (sigma, strike)
    )
    sizes.clear()
    monkeypatch.setenv("TENSOR0_BATCH_BYTES", "200000")
    found = torch.autograd.grad(Gbm(0.0, sigma, 50, seed=4).expectation(payoff, 3000).mean, (sigma, strike))
    torch.testing.assert_close(found, expected)
    assert max(sizes) <= 200_000


BAD_CONSTRUCTIONS = [
    (lambda: Gbm(0.0, -0.2, 5), ValueError, r"Gbm: sigma must be finite and at least 0, got -0\.2"),
    (lambda: Gbm(math.nan, 0.2, 5), ValueError, "mu must be finite, got nan"),
    (lambda: Gbm(0.0, 0.2, 5, x0=0), ValueError, "x0 must be finite and above 0"),
    (lambda: Gbm(0.0, torch.tensor([[0.1, math.inf]]), 5), ValueError, r"sigma .* got inf at index \(0, 1\)"),
    (lambda: Gbm("0.1", 0.2, 5), TypeError, "mu must be a real number"),
    (lambda: Gbm(None, 0.2, 5), TypeError, "mu must be a real number"),
    (lambda: Gbm(1j, 0.2, 5), TypeError, "mu must be a real number"),
    (lambda: Gbm([0.0, 0.1], [0.1, 0.2, 0.3], 5), ValueError, r"mu \(2,\), sigma \(3,\) do not broadcast"),
    (
        lambda: Cir(1.0, -0.1, 0.2, 5),
        ValueError,
        r"theta and mu must not have opposite signs, got 1\.0 and -0\.1",
    ),
    (lambda: Cir(1.0, 0.1, 0.2, 5, use_sym=True, scheme="qe"), ValueError, "use_sym=True .* conflicts"),
    (lambda: heston(rho=1.01), ValueError, "rho must be between -1 and 1"),
    (lambda: heston(pow="cube"), ValueError, "pow must be one of 'sqrt', '3/2'"),
    (lambda: heston(pow="3/2", v0=0.0), ValueError, "v0 must be finite and above 0"),
    (
        lambda: heston(scheme="milstein"),
        ValueError,
        "scheme must be one of 'qe', 'euler', 'exact'; got 'milstein'",
    ),
    (lambda: Bm(0), ValueError, "n must be between 1 and .*, got 0"),
    (lambda: Bm(2**40), ValueError, "n must be between"),
    (lambda: Bm(2.5), TypeError, r"n must be an integer, got 2\.5"),
    (lambda: Bm(5, t=0), ValueError, "t must be finite and above 0"),
    (lambda: Bm(5, seed=2**64), ValueError, "seed must be between"),
    (lambda: Bm(5, dtype=torch.float16), ValueError, "dtype must be float32 or float64"),
    (lambda: Bm(5, dtype="quad"), ValueError, "dtype 'quad' is not a dtype"),
    (lambda: Bm(5).half(), ValueError, "dtype must be float32 or float64"),
    (lambda: Bm(5, batch_budget=0), ValueError, "batch_budget must be between 1"),
    (lambda: Bm(5, device="metal"), ValueError, "has no 'metal' backend"),
    (lambda: Bm(5, device="mps"), ValueError, "has no 'mps' backend"),
    (lambda: Bm(5, device="cuda:first"), ValueError, "has no valid index"),
]


@pytest.mark.parametrize(
    ("build", "error", "message"), BAD_CONSTRUCTIONS, ids=[case[2] for case in BAD_CONSTRUCTIONS]
)
def test_bad_constructions_say_what_is_wrong(build, error, message):
    with pytest.raises(error, match=message):
        build()


BAD_CALLS = [
    (lambda p: p.sample_par(-1), ValueError, "m must be between 0 and .*, got -1"),
    (lambda p: p.sample_par(10**30), ValueError, "m must be between"),
    (lambda p: p.sample_par(2**47), torch.OutOfMemoryError, "use sample_map or expectation"),
    (
        lambda p: p.sample_par(2**41),
        torch.OutOfMemoryError,
        r"could not allocate .* shape \(2199023255552, 5\)",
    ),
    (lambda p: p.sample_par(math.nan), TypeError, "m must be an integer, got nan"),
    (lambda p: p.sample_par(2, first_path=-1), ValueError, "first_path must be between"),
    (lambda p: p.sample_par(2, first_path=2**48 - 1), ValueError, "first_path must be between"),
    (lambda p: p.sample_par(2, at=[5]), ValueError, "at holds 5, but the grid has 5 points"),
    (lambda p: p.sample_par(2, at=[0.5]), TypeError, "each entry of at must be an integer"),
    (lambda p: p.sample_par(2, key=torch.zeros(2)), ValueError, "key must be an int, or an integer tensor"),
    (lambda p: p.expectation(lambda x: x, 0), ValueError, "m must be between 1"),
    (lambda p: p.expectation(100, lambda x: x), TypeError, "takes the function first"),
    (lambda p: p.expectation(lambda x: x.mean(), 9), ValueError, r"from that path alone"),
    (lambda p: p.expectation(lambda x: (x, x), 9), TypeError, "must return one tensor"),
    (lambda p: p.sample_map(9, None), TypeError, "f must be a function"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[case[2] for case in BAD_CALLS])
def test_bad_calls_say_what_is_wrong(device, call, error, message):
    process = Bm(5, device=device)
    with pytest.raises(error, match=message):
        call(process)
    assert process.sample().isfinite().all()


@core_examples
def test_each_parameter_refuses_nan_and_spreads_it_if_it_comes_later(device, example):
    for name in example.values:
        with pytest.raises(ValueError, match=f"{name} must .* got nan"):
            example.build(**{name: torch.tensor(math.nan, device=device)})
        values = torch.full((2,), example.values[name], device=device)
        process = example.build(**{name: values})
        values[1] = math.nan
        for part in parts(process.sample_par(3)):
            assert part[0].isfinite().all()
            assert part[1].isnan().all()


@pytest.mark.parametrize("scheme", ["euler", "qe", "exact"])
def test_a_value_that_leaves_its_domain_unseen_gives_nan_paths_and_gradients(device, scheme):
    def call(x):
        return (heston(sigma=x[0], mu=x[1], scheme=scheme).sample_par(9, key=1).s - 1).clamp(min=0).mean()

    gradient, value = torch.func.grad_and_value(call)(torch.tensor([-0.2, 0.0], device=device))
    assert value.isnan()
    assert gradient.isnan().all()


def test_probe_device(device):
    found = probe_device(device)
    assert (found.backend, found.precisions) == (device, ("f32", "f64"))
    assert found.ordinal == (torch.cuda.current_device() if device == "cuda" else None)
    assert found.name == torch.cuda.get_device_name() if device == "cuda" else native.cpu_isa() in found.name


@pytest.mark.parametrize("use", [probe_device, lambda device: Bm(5, device=device)])
def test_a_missing_device_is_unavailable(use):
    with pytest.raises(DeviceError if native.WITH_CUDA else ValueError, match="cuda:99") as caught:
        use("cuda:99")
    if native.WITH_CUDA:
        assert pickle.loads(pickle.dumps(caught.value)).kind == "unavailable"


def test_bad_settings_are_named(monkeypatch):
    code = (
        "import torch_tensor0 as t\ntry: t.processes.Bm(3).sample()\nexcept ValueError as error: print(error)"
    )
    assert "TENSOR0_CPU_ISA is 'mmx', but this CPU runs only baseline" in run_python(
        code, TENSOR0_CPU_ISA="mmx"
    )
    monkeypatch.setenv("TENSOR0_BATCH_BYTES", "lots")
    with pytest.raises(ValueError, match="TENSOR0_BATCH_BYTES must be a positive number of bytes"):
        Bm(5)
