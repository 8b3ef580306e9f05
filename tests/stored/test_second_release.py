"""Every later release must pass these, on the files of release 0.2.0 as they are."""

import gzip
import io
import json
import pickletools
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from stored import content, process_content, second_processes, second_programs, second_tensors
from stored.second_processes import DISCOUNTS, EXPIRIES, KEY, PATHS, POINT, QUOTES, STRIKES, TIMES, float64
from stored.test_first_release import BY_NAME, ROUNDING
from torch_tensor0 import tensor as t0

FOLDER = Path(__file__).with_name("v2")
PUBLIC_MODULES = {"torch_tensor0", *(f"torch_tensor0.{name}" for name in ("finance", "processes", "tensor"))}


def unpacked(name):
    return io.BytesIO(gzip.decompress((FOLDER / f"{name}.gz").read_bytes()))


@pytest.fixture(scope="module")
def saved():
    return torch.load(unpacked("values.pt"))


def assert_same(found, expected, name=""):
    assert_close(found, expected, **ROUNDING, check_device=False, msg=lambda text: f"{name}: {text}")


def test_a_whole_process_goes_on_with_its_paths(device):
    processes = torch.load(unpacked("objects.pt"), device, weights_only=False)["processes"]
    for name, (process, expected) in processes.items():
        # Torch draws such a law from other numbers on each device.
        if device == "cpu" or "does not know the law" not in str(process.device_fallback()):
            assert_same(process.sample_par(2), expected, name)


def test_a_whole_process_keeps_following_its_tensors():
    process, _ = torch.load(unpacked("objects.pt"), weights_only=False)["processes"]["followed entry"]
    (discount,) = process.parameters()
    last = process.sample(key=1)[-1]
    assert_close(torch.autograd.grad(last, discount)[0], -last / discount)  # The forward is 1 / discount.


def test_the_arguments_of_a_process_open_on_their_own():
    arguments = torch.load(unpacked("arguments.pt"), weights_only=False)
    assert list(map(repr, arguments)) == list(map(repr, process_content.arguments()))


@pytest.mark.parametrize("name", ["values.pt", "objects.pt"])
def test_the_files_name_only_public_modules(name):
    with zipfile.ZipFile(unpacked(name)) as archive:
        text = archive.read("archive/data.pkl")
    named = {argument for code, argument, _ in pickletools.genops(text) if code.name == "GLOBAL"}
    ours = [each.split() for each in named if each.startswith("torch_tensor0")]
    assert len(ours) > 10
    assert [each for each in ours if each[0] not in PUBLIC_MODULES or each[1].startswith("_")] == []


def test_a_state_dict_goes_on_with_its_parameters_and_its_stream(device, saved):
    (state, draws), models = saved["state_dict"], second_processes.portfolio(2.0).to(device)
    models.load_state_dict(state)
    assert_same(content.next_draws(models), draws)


def test_a_curve_gives_its_discounts(saved):
    (whole, state), other = saved["curve"], second_processes.a_curve(2.0)
    other.load_state_dict(state)
    times = np.linspace(0, 2, 9)
    expected = np.exp(np.interp(times, [0, *TIMES], np.log([1, *DISCOUNTS])))
    for curve in (whole, other):
        assert_same(curve.discount(times), float64(expected))


def test_a_surface_gives_its_quotes(saved):
    (whole, state), other = saved["surface"], second_processes.a_surface(2.0)
    other.load_state_dict(state)
    for surface in (whole, other):
        assert_same(surface.volatility(float64(STRIKES), float64(EXPIRIES)[:, None]), float64(QUOTES))


def test_a_state_goes_on_as_its_draw_would_have(device):
    states = torch.load(unpacked("values.pt"), device)["states"]
    for name, process in second_processes.resumable(device).items():
        state, branched, branches = states[name]
        whole = process.sample_par(PATHS, at=range(POINT, process.n), key=KEY)
        assert_same(process.sample_par(PATHS, start=state), whole, name)
        assert_same(process.sample_par(branched.m, start=branched), branches, name)


def test_results_open_whole(saved):
    for result, kind, fields, leaves in saved["results"]:
        assert (type(result).__name__, result._fields) == (kind, fields)
        assert_close(tree_leaves(result), leaves, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "leg"), second_tensors.LEGS.items(), ids=list(second_tensors.LEGS))
def test_a_map_means_what_it_did(saved, name, leg):
    a, values, state, meaning = saved["maps"][name]
    assert a.space == t0.hom([leg, leg.dual()], [leg])
    parameter = t0.TensorMapParameter(t0.zero_like(a))
    parameter.load_state_dict(state)
    assert_same([second_tensors.meaning(name, each) for each in (a, parameter)], [meaning] * 2)
    for sector, _ in leg.sectors:
        if a.block(sector).numel():
            assert_same(values.block(sector).diagonal(), torch.linalg.svdvals(a.block(sector)))


def test_a_users_spins_are_packed_as_ours_are(saved):
    a, *_, dense = saved["maps"]["own spins"]
    leg = t0.space(t0.SU2Irrep, {0: 1, 1: 1, 2: 1})
    assert_same(t0.to_dense(t0.TensorMap(t0.hom([leg, leg.dual()], [leg]), a.storage.data)), dense)


def test_rules_and_trees_open():
    objects = torch.load(unpacked("objects.pt"), weights_only=False)
    assert (objects["rules"], objects["trees"]) == (second_tensors.rules(), second_tensors.trees())
    for rule, kept in objects["rules"]:
        values = t0.eigh_trunc(second_tensors.a_hamiltonian(), trunc=rule)[0]
        assert values.storage.data.round().tolist() == kept


def test_the_texts_cover_each_new_form(saved):
    texts = "\n".join(each for _, args, *_ in saved["calls"] for each in args if isinstance(each, str))
    headers = ["tensor0-program 2", "tensor0-products 2", "tensor0-network 1", "tensor0-network 2"]
    assert [part for part in [*headers, ";product [", ";end;", ";step_back;"] if part not in texts] == []


def test_a_text_gives_what_it_gave(device, saved):
    for name, *call, expected in saved["calls"]:
        args, keywords = tree_map_only(torch.Tensor, lambda x: x.to(device), call)
        assert_same(getattr(torch.ops.tensor0, name)(*args, **keywords), expected, name)


def test_an_exported_program_gives_what_it_gave(saved):
    module = torch.export.load(unpacked("program.pt2")).module()
    assert_same(module(*second_programs.exported_inputs()), saved["exported"])


def test_a_seed_gives_the_paths_that_it_gave(device):
    expected = json.loads((FOLDER / "seeded.json").read_text())
    assert_same({name: content.seeded_sums(BY_NAME[name], device) for name in expected}, expected)
