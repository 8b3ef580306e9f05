"""Tensors on the host serve a process on any device and in either dtype, and get their gradients."""

import pytest
import torch
from support.checks import parts
from torch import distributions as d

from catalogue.table import DEFAULTS, EXAMPLES
from torch_tensor0 import processes as p

F32, F64 = torch.float32, torch.float64
# A first example of each model, and every one with a law, a kernel or a horizon.
CHOSEN = [e for e in EXAMPLES if e in DEFAULTS or not set(e.options) <= {"scheme", "use_sym"}]
MIXED = pytest.mark.parametrize(("given", "wanted"), [(F32, F32), (F32, F64), (F64, F32)], ids=str)


def compare(build, values, trained, device, given, wanted):
    """``build`` on host tensors of the dtype ``given``, against the same values where the process runs."""
    results = []
    for place, precision in (("cpu", given), (device, F64)):
        tensors = {
            name: torch.tensor(value, dtype=given).to(place, precision).requires_grad_(name in trained)
            for name, value in values.items()
        }
        paths = parts(build(**tensors, device=device, dtype=wanted).sample_par(4, key=1))
        floats = [part for part in paths if part.is_floating_point() or part.is_complex()]
        assert {(part.device.type, part.real.dtype) for part in floats} == {(device, wanted)}
        loss, leaves = (
            sum(part.real.nan_to_num(posinf=0).sum() for part in floats),
            [tensors[n] for n in trained],
        )
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if leaves else ()
        assert all(gradient.device == leaf.device for gradient, leaf in zip(gradients, leaves, strict=True))
        results.append([result.cpu() for result in (*paths, *(gradient.to(given) for gradient in gradients))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("example", CHOSEN, ids=str)
@MIXED
def test_every_model_takes_host_tensors_on_a_gpu(cuda, example, given, wanted):
    check_example(example, cuda, given, wanted)


def check_example(example, device, given, wanted):
    trained = [name for name in example.values if name not in example.refused.split()]
    compare(lambda **options: example.build(4, **options), example.values, trained, device, given, wanted)


RISING, CURVE = [0.5, 1.0, 2.0], [0.1, 0.3, 0.2]
OTHER_FORMS = {
    "table": (
        lambda spots, times, values, **c: p.HestonSlv(
            2, 0.1, 0.2, -0.5, 0, 1, (spots, times, values), 3, **c
        ),
        {"spots": [0.5, 1.25, 2.0], "times": [0.1, 0.9], "values": [RISING, CURVE]},
    ),
    "curve": (lambda x, **c: p.HullWhite(x, 0.5, 0.1, 3, **c), {"x": CURVE}),
    "shift": (lambda x, **c: p.CirPlusPlus(1, 1, 0.1, x, 3, 1, scheme="euler", **c), {"x": CURVE}),
    "captured": (lambda x, **c: p.HullWhite(lambda t: x * t, 0.5, 0.1, 3, **c), {"x": 0.3}),
    "coefficient": (lambda x, **c: p.Cheyette(0.1, 0.5, lambda t, y: x + 0 * y, 3, **c), {"x": 0.3}),
    "surface": (lambda x, f0, **c: p.Hjm(sigma=x, n=3, f0=f0, **c), {"x": [CURVE] * 3, "f0": CURVE}),
    "per step": (lambda x, **c: p.Gbm(0.0, p.PerStep(x), 3, **c), {"x": CURVE}),
    "per path": (lambda x, **c: p.Gbm(0.0, 0.2, 3, p.PerPath(x), **c), {"x": [*RISING, 3.0]}),
    "times": (lambda x, **c: p.HullWhite(lambda t: t, 0.5, 0.1, 3, times=[0.0, x, 2.0], **c), {"x": 0.5}),
    "batch": (lambda x, t, **c: p.Fou(x, 1.0, 0.0, 0.3, 3, t=t, **c), {"x": CURVE, "t": RISING}),
    "statistic": (
        lambda x, **c: p.Bm(
            3, statistics={"a": p.Accumulator(lambda s, _, q: s + q.k, params={"k": x})}, **c
        ),
        {"x": 0.5},
    ),
    "sde": (
        lambda x, hurst, rho, **c: p.Sde(0.0, x, [0.0, 1.0], 3, hurst=hurst, correlation=rho, **c),
        {"x": [0.2, 0.3], "hurst": [0.3, 0.7], "rho": [[1.0, 0.5], [0.5, 1.0]]},
    ),
    "Chi2": (lambda x, **c: p.LevyDiffusion(0, 0.1, d.Chi2(x), 3, 3, **c), {"x": 2.5}),
    "Normal": (lambda x, **c: p.LevyDiffusion(0, 0.1, d.Normal(x, 0.5), 3, 3, **c), {"x": 2.5}),
    "quantiles": (lambda x, **c: p.CustomJt(d.Weibull(x, 2.0), 3, **c), {"x": 2.5}),
    "rsample": (lambda x, **c: p.LevyDiffusion(0, 0.1, d.StudentT(5.0, x), 3, 3, **c), {"x": 2.5}),
    "mean": (
        lambda x, **c: p.Bates1996(3, None, 0.1, 1, 0.1, 0, d.Uniform(0.0, x), 3, mu=0, **c),
        {"x": 0.5},
    ),
}


@pytest.mark.parametrize("name", OTHER_FORMS)
@MIXED
def test_tables_curves_and_laws_take_host_tensors(device, name, given, wanted):
    build, values = OTHER_FORMS[name]
    compare(build, values, list(values), device, given, wanted)


def test_the_methods_of_a_model_take_host_tensors(device):
    curve, kappa = torch.tensor(CURVE), torch.tensor(0.5)
    host, moved = (p.Cheyette(curve, kappa, 0.1, 3, t=2 * kappa, device=place) for place in ("cpu", device))
    assert moved.times.device.type == device
    bonds = [model.zero_bond(0.0, curve, curve, 0.0).cpu() for model in (host, moved)]
    torch.testing.assert_close(*bonds)
    noise = torch.randn(4, *moved.noise_shape, dtype=F64)
    paths = [model.sample_par(4, noise=noise, key=torch.tensor(1)).x.cpu() for model in (host, moved)]
    torch.testing.assert_close(*paths)
