"""No launch of a long run is so long that Ctrl-C has to wait for it."""

import time

import pytest
import torch
from support.checks import assert_same_bits
from torch.distributions import Normal

from catalogue.table import example_of
from torch_tensor0 import processes as p
from torch_tensor0.ops._watching import watching
from torch_tensor0.sampling import _slices


def launches(work):
    """The processor time and the paths of each launch of a program."""
    found = []

    def watcher(operator, args, keywords):
        start = time.thread_time()
        result = operator(*args, **keywords)
        if operator is torch.ops.tensor0.paths.default:
            found.append((time.thread_time() - start, args[3]))
        return result

    with watching(watcher):
        work()
    return found


@pytest.mark.parametrize(
    ("build", "m"),
    [
        (lambda x: p.Cir(1.5, 0.04, x, 253), 12_000),
        (lambda x: p.Heston(1.5, 0.04, x, -0.7, 0.0, 253), 12_000),
        (lambda x: p.Bates1996(20_000.0, None, 0.06, 1.5, x, -0.7, Normal(0.0, 1e-3), 3, mu=0.0), 2048),
    ],
    ids=["exact", "qe", "long loops"],
)
def test_a_costly_run_is_cut_into_short_launches(monkeypatch, build, m):
    torch.set_num_threads(1)
    monkeypatch.setattr(_slices, "_SLICE_NANOSECONDS", 1e7)
    process = build(torch.tensor(0.3, requires_grad=True))
    times = [
        seconds
        for seconds, _ in launches(
            lambda: (
                process.expectation(lambda q: q[0] if isinstance(q, tuple) else q, m, at=[-1])
                .mean.sum()
                .backward()
            )
        )
    ]
    assert max(times) < sum(times) / 8


def test_a_fast_model_keeps_its_one_launch():
    torch.set_num_threads(1)
    found = launches(lambda: p.Gbm(0.0, 0.2, 253).expectation(torch.sin, 50_000, at=[-1]))
    assert [paths for _, paths in found] == [50_000]


@pytest.mark.parametrize("model", [p.Cir, p.Fou, p.Cgmy, p.Lmm, p.Hawkes], ids=lambda model: model.__name__)
def test_slices_change_no_bit_of_a_result_and_keep_the_gradient(monkeypatch, device, model):
    torch.set_num_threads(1)
    example = example_of(model)
    name = next(name for name in example.values if name not in example.refused.split())
    value = torch.tensor([example.values[name]] * 2, dtype=torch.float64, device=device, requires_grad=True)
    process = example.build(5, **{name: value})

    def paths_and_gradient():
        paths = process.sample_map(1100, lambda x: x, key=1, first_path=3)
        return paths, torch.autograd.grad(paths.sin().sum(), value)

    paths, gradient = paths_and_gradient()
    monkeypatch.setattr(_slices, "_SLICE_NANOSECONDS", 1)
    monkeypatch.setattr(_slices, "_GPU_PATHS", 1)
    assert len(launches(paths_and_gradient)) >= 18
    sliced = paths_and_gradient()
    assert_same_bits(sliced[0], paths)
    torch.testing.assert_close(sliced[1], gradient)
