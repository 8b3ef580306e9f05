"""What every process promises, for each row of the table."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from support.checks import as_real, assert_paths_agree, assert_same_bits, parts
from support.models import every_example, every_model, text_of

from catalogue.reference import schemes_of
from catalogue.table import DEFAULTS, EXAMPLES
from torch_tensor0 import processes as p
from torch_tensor0.processes._process import definition_of


def test_every_model_and_scheme_has_an_example():
    exported = [getattr(p, name) for name in p.__all__]
    generic = {p.Process, p.Recursion, p.Joint}
    assert {model for model in exported if issubclass(model, p.Process)} - generic == {
        e.model for e in EXAMPLES
    }
    for first in DEFAULTS:
        schemes = schemes_of(first)
        tried = {e.options.get("scheme") for e in EXAMPLES if e.model is first.model}
        if not set(schemes) <= tried:
            assert len({text_of(first.build(scheme=scheme)) for scheme in schemes}) == 1
        if "scheme" in first.options:
            assert repr(first.build(scheme=None)) == repr(first.build())


def has_horizon(example):
    return "t_max" in example.values


def with_room(example, n=19, **overrides):
    """Padded to one width, however many paths are drawn."""
    return example.build(n, **({"max_events": 99} if has_horizon(example) else {}), **overrides)


def unpadded(part):
    """Times past the horizon as 0. NaN stays."""
    return part.where(part != math.inf, 0) if part.is_floating_point() else part


def at_points(example, part, at):
    return part[:, at] if example.model is p.Wishart else part[..., at]


ROWS = {p.MultiGbm: 3, p.Mcgns: 3, p.Adg: 2, p.Lmm: 3, p.Bgm: 3, p.WuZhangD: 6, p.Fbs: 3}


def path_shapes(example, n, count):
    if has_horizon(example):
        return [(100,)] * (count - 1) + [()]
    if example.model is p.MultifactorHeston:
        return [(n,), (2, n)]
    return [
        (n, 2, 2)
        if example.model is p.Wishart
        else (ROWS[example.model], n)
        if example.model in ROWS
        else (n,)
    ] * count


@every_example
def test_shapes_and_the_shortest_grids(device, example):
    for n in (2, 7) if example.model in (p.Fbs, p.BrownianBridge) else (1, 2, 7):
        process = with_room(example, n, device=device)
        assert has_horizon(example) or process.times.shape == (n,)
        draws = [((3,), process.sample_par(3)), ((0,), process.sample_par(0))]
        for m, paths in draws + [((), process.sample())] * (example.model is not p.MultivariateHawkes):
            assert [part.shape for part in parts(paths)] == [
                (*m, *shape) for shape in path_shapes(example, n, len(parts(paths)))
            ]
            assert all(
                unpadded(part).isfinite().all() and part.device.type == device for part in parts(paths)
            )


@every_example
def test_paths_are_the_same_bits_however_they_are_asked_for(device, dtype, example):
    process = with_room(example, 45, device=device, dtype=dtype)
    whole = parts(process.sample_par(700, key=5))
    for part in whole:
        assert unpadded(part).isfinite().all()
        assert part.is_contiguous()
        assert part.real.dtype == dtype or part.dtype == torch.int64
    assert not torch.equal(whole[0], parts(process.sample_par(700, key=6))[0])
    for first, m in ((0, 1), (1, 130), (131, 569)):
        assert_same_bits(
            process.sample_par(m, key=5, first_path=first), [part[first : first + m] for part in whole]
        )
    for at in () if has_horizon(example) else ([-1], [30, 2, 2, -44], range(0, 45, 3)):
        assert_same_bits(
            process.sample_par(700, key=5, at=at), [at_points(example, part, list(at)) for part in whole]
        )
    torch.set_num_threads(3)
    chunked = with_room(
        example, 45, device=device, dtype=dtype, batch_budget=1 << 19 if process.device_ready() else 1 << 22
    )
    assert_same_bits(chunked.sample_map(700, lambda paths: paths, key=5), whole)
    assert_same_bits(chunked.sample_par(699, key=5, first_path=1), [part[1:] for part in whole])


@every_example
def test_cuda_agrees_with_the_cpu_path_by_path(cuda, dtype, example):
    on_cuda, on_cpu = (
        with_room(example, 45, device=device, dtype=dtype).sample_par(1000, key=3) for device in (cuda, "cpu")
    )
    for actual, expected in zip(parts(on_cuda), parts(on_cpu), strict=True):
        if "Beta" in str(example):  # It has no quantile function, so each device's own generator draws it.
            ends = [unpadded(part).double().reshape(1000, -1).sum(1).cpu() for part in (actual, expected)]
            assert stats.ks_2samp(*ends).pvalue > 1e-6
        else:
            assert_paths_agree(
                unpadded(actual).reshape(1000, -1), unpadded(expected).reshape(1000, -1), dtype
            )


def scaled(name, value, factor):
    """Still inside its domain."""
    array = np.array(value)
    return (
        np.where(np.eye(len(array)), 1, factor * array)
        if array.ndim == 2 and name in ("rho", "corr")
        else factor * array
    )


def as_batch(example, name, factors):
    """`factors` times a value, with the axes of its own last."""
    own = definition_of(example.build()).shapes.get(name, ())
    members = [
        np.broadcast_to(scaled(name, example.values[name], factor), own) for factor in np.ravel(factors)
    ]
    return np.reshape(members, (*np.shape(factors), *own))


@every_model
def test_batch_members_are_the_processes_on_their_own(device, example):
    names = [
        name for name in example.values if (example.model, name) != (p.Sde, "x0")
    ]  # That has components.
    for first, last in dict.fromkeys([(names[0], names[-1]), (names[len(names) // 2], names[0])]):
        batch = {first: as_batch(example, first, [[1], [0.9]]), last: as_batch(example, last, [1, 0.95, 1])}
        batch[last] = as_batch(example, last, [[1, 1, 1], [1, 0.95, 1]]) if first == last else batch[last]
        single = {
            first: scaled(first, example.values[first], 0.9),
            last: scaled(last, example.values[last], 0.95),
        }
        batched = example.build(**batch, device=device, dtype="f64", batch_budget=40_000)
        alone = example.build(**single, device=device, dtype="f64")
        for many, one in zip(
            parts(batched.sample_par(21, key=1)), parts(alone.sample_par(21, key=1)), strict=True
        ):
            assert many.shape == (2, 3, *one.shape)
            assert_paths_agree(many[1, 1], one, torch.float64)
    empty = example.build(**{names[0]: as_batch(example, names[0], [])}, device=device)
    assert len(parts(empty.sample_par(3))[0]) == 0


@every_example
def test_seeds_copies_and_state_dicts_continue_the_stream(example):
    process = example.build(seed=7)
    first = process.sample_par(3)
    assert_same_bits(example.build(seed=7).sample_par(3), first)
    loaded = example.build(**{name: scaled(name, value, 0.99) for name, value in example.values.items()})
    loaded.sample()
    loaded.load_state_dict(process.state_dict())
    copies = [copy.deepcopy(process), pickle.loads(pickle.dumps(process)), loaded]
    assert repr(loaded) == repr(process)
    expected = process.sample_par(3)
    assert not torch.equal(parts(expected)[0], parts(first)[0])
    for other in copies:
        assert_same_bits(other.sample_par(3), expected)
    assert_same_bits(process.double().sample(key=1), example.build(dtype="f64").sample(key=1))


@every_example
def test_each_parameter_refuses_nan_and_spreads_it_if_it_comes_later(device, example):
    for name, value in example.values.items():
        spoilt = np.array(value)
        spoilt.flat[-1] = math.nan
        with pytest.raises(ValueError, match=f"{name.split('_')[-1]}.* must .*nan"):
            example.build(**{name: spoilt})
        process = with_room(example, 5, device=device)
        getattr(process, name).copy_(torch.from_numpy(spoilt))
        for part in parts(process.sample_par(3)):
            assert (part == -1).all() if part.dtype == torch.int64 else as_real(part).isnan().all()


def route_of(example):
    """What decides the Python that a call runs. The declaration does not, as Dynamo never sees it."""
    definition = definition_of(example.build())
    sources = [
        (type(source), getattr(source, "make", None), bool(source.ports)) for source in definition.sources
    ]
    whole = [condition.requirement for condition in definition.conditions if condition.is_whole]
    result = example.model._result
    return *sources, *whole, bool(definition.shapes), isinstance(result, type) or result


@pytest.mark.parametrize("example", {route_of(example): example for example in DEFAULTS}.values(), ids=str)
def test_every_kind_of_model_compiles_into_one_graph(example, fresh_compiler):
    process, twin = (example.build(6, seed=3, dtype="f64") for _ in range(2))
    torch.testing.assert_close(
        torch.compile(lambda: process.sample_par(3), fullgraph=True, backend="eager")(), twin.sample_par(3)
    )
