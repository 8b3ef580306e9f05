"""Every later release must pass these, on the files as they are. docs/compatibility.md has the promises."""

import json
from functools import reduce
from pathlib import Path

import pytest
import torch
from support.checks import ROOT

import torch_tensor0
from catalogue.table import EXAMPLES
from stored import content
from torch_tensor0 import tensor as t0

FOLDER = Path(__file__).with_name("v1")
BY_NAME = {str(example): example for example in EXAMPLES}
# Another instruction set, device or torch may round otherwise. Other noise would change the first digit.
ROUNDING = {"rtol": 1e-9, "atol": 1e-9}
# The paths of the examples whose first scheme, or first default, gave wrong numbers.
MENDED = json.loads(Path(__file__).with_name("mended.json").read_text())
EARLIER_DEFAULTS = {
    "Heston-exact": {"martingale_correction": False},
    "HestonSlv-table": {"scheme": "euler"},
    "Bates1996-TemperedStable": {"scheme": "euler"},
    "WuZhangD-xn-tenor-t": {"scheme": "euler"},
}
each_release = pytest.mark.parametrize("release", ["v1", "v2"])


def table(name, release="v1"):
    return json.loads((FOLDER.with_name(release) / f"{name}.json").read_text())


@pytest.fixture
def saved():
    return torch.load(FOLDER / "values.pt")


def test_a_state_dict_goes_on_with_its_parameters_and_its_stream(device, saved):
    (state, draws), models = saved["state_dict"], content.portfolio(2.0).to(device)
    models.load_state_dict(state)
    torch.testing.assert_close(content.next_draws(models), draws, **ROUNDING, check_device=False)


@each_release
def test_every_model_keeps_the_names_in_its_state_dict(release):
    for name, keys in table("states", release).items():
        assert set(BY_NAME[name].build().state_dict()) == set(keys), name


def test_saved_tensors_mean_what_they_did(saved):
    kinds = {"map": t0.TensorMap, "diagonal": t0.DiagonalTensorMap, "parameter": t0.TensorMapParameter}
    for name, kind in kinds.items():
        assert type(saved[name][0]) is kind
        torch.testing.assert_close(t0.to_dense(saved[name][0]), saved[name][1], **ROUNDING)
    parameter = t0.TensorMapParameter(t0.zeros(content.SPACE, dtype="complex128"))
    state, dense = saved["parameter's state_dict"]
    parameter.load_state_dict(state)
    torch.testing.assert_close(t0.to_dense(parameter), dense, **ROUNDING)
    vector, values = saved["sector vector"]
    torch.testing.assert_close(vector.storage.data, values, **ROUNDING)


def test_saved_spaces_layouts_and_results_open_whole(saved):
    assert saved["values"] == [t0.FermionParityU1SU2Irrep, content.LEG, content.SPACE, content.LAYOUT]
    for result, fields in saved["results"]:
        torch.testing.assert_close(result._asdict(), fields, rtol=0, atol=0)


def test_an_exported_program_gives_what_it_gave():
    module, known = torch.export.load(FOLDER / "program.pt2").module(), torch.load(FOLDER / "program.pt")
    for expected in known["calls"]:
        torch.testing.assert_close(module(*known["inputs"]), expected, **ROUNDING)


@pytest.mark.parametrize("share", range(8))
def test_a_seed_gives_the_paths_that_it_gave(device, share):
    expected = dict(list((table("seeded") | MENDED).items())[share::8])
    found = {name: content.seeded_sums(BY_NAME[name], device) for name in expected}
    torch.testing.assert_close(found, expected, **ROUNDING)


@pytest.mark.parametrize(("name", "options"), EARLIER_DEFAULTS.items())
def test_an_earlier_default_gives_its_paths_when_it_is_named(name, options):
    example = BY_NAME[name]
    found = content.seeded_sums(example._replace(options=example.options | options))
    torch.testing.assert_close(found, table("seeded")[name], **ROUNDING)


def test_the_changelog_names_each_model_whose_paths_were_mended():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [name for name in MENDED if f"`{BY_NAME[name].model.__name__}`" not in changelog] == []


@each_release
def test_every_call_that_worked_still_binds(release):
    names_of_release = table("names", release)
    names_of_release.pop("processes.Process", None)  # Only a subclass with private hooks could call it.
    for name, (by_place, by_name) in names_of_release.items():
        places, names = content.parameters_of(reduce(getattr, name.split("."), torch_tensor0))
        pairs = zip(by_place, places, strict=False)
        assert len(places) >= len(by_place), name
        assert all(new in (old, f"{old}=") for old, new in pairs), name
        assert all({old, f"{old}="} & {*places, *names} for old in by_name), name
        assert all(new.endswith("=") or new in by_place + by_name for new in places + names), name


@each_release
def test_every_operator_keeps_its_schema(release):
    now = content.schemas()
    for name, schema in table("schemas", release).items():
        assert now[name].is_backward_compatible_with(torch._C.parse_schema(schema)), name
