"""The public surface of the models with memory."""

import math

import pytest
import torch
from support import models
from support.checks import parts, run_python

from catalogue.memory import MEMORY, diffusion, drift, volterra_sde
from catalogue.table import example_of
from torch_tensor0 import Expr
from torch_tensor0 import processes as p


@pytest.mark.parametrize("example", [e for e in MEMORY if "hurst" in e.values], ids=str)
def test_an_exponent_that_leaves_its_domain_spoils_its_own_member_alone(device, example):
    hurst = torch.full((2,), example.values["hurst"], device=device)
    process = example.build(hurst=hurst)
    hurst[1] = -1.0
    for part in parts(process.sample_par(3)):
        assert part[0].isfinite().all()
        assert part[1].isnan().all()


BAD_CONSTRUCTIONS = [
    (lambda: p.Fgn(1.0, 5), ValueError, r"Fgn: hurst must be above 0 and below 1, got 1\.0"),
    (lambda: p.Fbm(0.3, 2**29), ValueError, "n must be between 1 and 268435456"),
    (lambda: p.Fgn(0.3, 5, sede=1), TypeError, "has no argument 'sede'. Did you mean 'seed'"),
    (lambda: p.RlFBm(0.5, 5), ValueError, "hurst must be above 0 and below 1/2"),
    (lambda: p.RlFBm(0.1, 5, degree=2), ValueError, "degree must be between 3 and 4096, got 2"),
    (lambda: p.RlFBm(0.1, 5, degree=4, scheme="convolution"), ValueError, "Drop one"),
    (lambda: p.RoughBergomi(0.6, 1, 0, 0, 5), ValueError, "hurst must be above 0 and at most 1/2"),
    (lambda: p.RoughHeston(0.1, 0.04, 1, 0.3, 5, c2=2), ValueError, "c2 has no meaning in this model"),
    (lambda: p.FJacobi(0.3, 2, 1, 0.1, 5), ValueError, "alpha and beta must be in increasing order"),
    (lambda: p.Fgbm(0.3, 0, 1, 5, wick="yes"), TypeError, "wick must be True or False"),
    (lambda: p.Lfsm(1.5, 0, 0.6, 1, 5), ValueError, "must have 1 / alpha < hurst < 1"),
    (lambda: p.Fbs(0.3, 1, 5, 1), ValueError, "m must be between 2"),
    (lambda: p.Fbs(0.3, 10_000, 10_000, 1), ValueError, "too large"),
    (lambda: p.Volterra("gamma", 1, 5), ValueError, "kernel must be one of 'fbm'"),
    (lambda: p.Volterra("power_law", -0.5, 5), ValueError, "param must be finite and above -1/2"),
    (lambda: p.VolterraSde("fbm", 0, 1, 5), TypeError, "kernel must be an RlKernel"),
    (lambda: p.VolterraSde(p.RlKernel(0.1), "x", 1, 5), TypeError, "drift must be a number, an Expr or"),
    (lambda: p.RlKernel(0.1).nodes_and_weights(5, -1), ValueError, "t must be finite and above 0"),
    (lambda: p.GammaKernel(0.1, 0), ValueError, "GammaKernel: lambda_ must be finite and above 0"),
    (lambda: p.SumOfExponentials([1, 2], [1]), ValueError, "2 nodes and 1 weights"),
    (
        lambda: p.VolterraSquareRoot(p.SumOfExponentials([1, 2], [1, -1]), 1, 1, 1, 5),
        ValueError,
        r"weights must .* index \(1,\)",
    ),
    (lambda: p.GaussianPolynomialVolatility(p.RlKernel(0.1), [], 5), ValueError, "at least one number"),
]


@pytest.mark.parametrize(
    ("build", "error", "message"), BAD_CONSTRUCTIONS, ids=[case[2] for case in BAD_CONSTRUCTIONS]
)
def test_bad_constructions_say_what_is_wrong(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_process_takes_over_the_parameters_of_its_kernel():
    hurst = torch.nn.Parameter(torch.tensor(0.2))
    process = p.GaussianPolynomialVolatility.quintic(
        p.RlKernel(hurst), 0.1, [1.0, 2.0], 0.0, torch.tensor(0.1), 5
    )
    assert list(process.parameters()) == [hurst]
    assert process.sample_par(3).shape == (2, 3, 5)


@pytest.mark.parametrize("kind", ["RlKernel", "ExponentialKernel"])
def test_a_coefficient_that_cannot_be_traced_is_stepped_on_the_same_noise(device, kind):
    example = volterra_sde(kind)
    example = example._replace(options=example.options | {"x0": [0.3, 0.5], "device": device, "dtype": "f64"})
    one = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    formula = diffusion(Expr.t(), Expr.x()).max(0.35)
    traced = example.build(diffusion=formula)
    stepped = example.build(
        drift=models.stepped(lambda t, x: one * drift(t, x)), diffusion=formula, batch_budget=10_000
    )
    assert traced.device_ready()
    assert "drift cannot be traced" in stepped.device_fallback()
    paths = stepped.sample_par(20, key=1, at=[-1, 3])
    torch.testing.assert_close(paths, traced.sample_par(20, key=1, at=[-1, 3]))
    moved = [
        example.build(drift=lambda t, x, c=c: c * drift(t, x), diffusion=formula)
        .sample_par(20, key=1, at=[-1, 3])
        .sum()
        for c in (1 + 1e-6, 1 - 1e-6)
    ]
    torch.testing.assert_close(torch.autograd.grad(paths.sum(), one)[0], (moved[0] - moved[1]) / 2e-6)


def test_a_coefficient_may_branch_on_the_time():
    kernel = p.RlKernel(0.2)
    stepped = p.VolterraSde(kernel, lambda t, x: math.sin(t) if t > 0.4 else 0, 1, 5)
    traced = p.VolterraSde(kernel, lambda t, x: torch.where(t > 0.4, torch.sin(t), 0), 1, 5)
    assert (stepped.device_ready(), traced.device_ready()) == (False, True)
    torch.testing.assert_close(stepped.sample_par(3, key=1), traced.sample_par(3, key=1))


@pytest.mark.parametrize("learnable", [False, True])
def test_an_absurd_number_of_paths_fails_at_once(device, learnable):
    process = p.Fbm(torch.tensor(0.3, device=device, requires_grad=learnable), 9, batch_budget=2**20)
    with pytest.raises(torch.OutOfMemoryError, match="Ask for fewer paths"):
        process.sample_par(2**44)


def test_a_network_as_drift_is_a_child_module_and_a_wrong_shape_is_named():
    class Drift(torch.nn.Linear):
        def forward(self, t, x):
            return super().forward(torch.stack([t.expand_as(x), x], -1)).squeeze(-1)

    process = p.VolterraSde(p.RlKernel(0.2), Drift(2, 1), 0.3, 5)
    process.sample_par(4).sum().backward()
    assert [parameter.grad.ne(0).all() for parameter in process.parameters()] == [True, True]
    with pytest.raises(ValueError, match=r"drift gave shape \(4, 2\) for x of shape \(4,\)"):
        p.VolterraSde(p.RlKernel(0.2), lambda t, x: torch.stack([x, x], -1), 0.3, 5).sample_par(4)


BUDGET = 16 << 20
# Keeping the noise of any of these would take 40 MB or more. The lift's grid is the longest for which the
# budget holds its floor, the tape of one tile.
JOBS = [(model, m, n) for model in ("RoughBergomi", "Fbm") for m, n in ((20_000, 500), (2000, 5000))]
JOBS.append(("RoughHeston", 10_000, 1000))


def value_and_gradient(model, m, n, device):
    example = example_of(getattr(p, model))
    hurst = torch.tensor(0.2, device=device, requires_grad=True)
    parts(example.build(n, hurst=hurst, batch_budget=BUDGET).sample_par(m, at=-1))[0].sum().backward()


@pytest.mark.parametrize(("model", "m", "n"), JOBS)
def test_device_scratch_stays_within_the_budget(cuda, model, m, n):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    value_and_gradient(model, m, n, cuda)
    assert torch.cuda.max_memory_allocated() - before <= BUDGET + 2 * 4 * m


def test_host_scratch_stays_within_the_budget():
    code = """
import re
from fractional.test_api import *
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
for model, _, _ in JOBS:
    value_and_gradient(model, 2, 50, "cpu")
torch.utils.checkpoint.checkpoint(torch.sin, torch.ones(1), use_reentrant=False)
before = peak()
for job in JOBS:
    value_and_gradient(*job, "cpu")
    print(peak() - before)
"""
    assert max(map(int, run_python(code, MALLOC_MMAP_THRESHOLD_="65536").split())) <= BUDGET + 2 * 4 * 20_000


@pytest.mark.parametrize("stepped", ["drift", "diffusion"])
def test_a_root_in_one_coefficient_beside_another_that_is_stepped(device, stepped):
    speed = torch.tensor(1.0, dtype=torch.float64, device=device, requires_grad=True)

    def root(t, x):
        return 0.1 * x.clamp(min=0).sqrt()

    def paths_and_slope(zero):
        coefficients = {"drift": root, "diffusion": root, stepped: lambda t, x: speed * (1.1 - x) + zero(x)}
        process = p.VolterraSde(
            p.RlKernel(0.2), **coefficients, n=9, x0=1.0, device=device, dtype=speed.dtype
        )
        x = process.sample_par(20, key=1)
        return process.device_fallback(), (x, *torch.autograd.grad(x.sum(), speed))

    reason, found = paths_and_slope(lambda x: 0 * torch.special.i0e(x))
    no_reason, expected = paths_and_slope(lambda x: 0)
    assert reason
    assert not no_reason
    torch.testing.assert_close(found, expected)
