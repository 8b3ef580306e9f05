"""Files of the first release that hold symmetric tensors, views, and whatever goes with them."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_flatten

from stored import tensor_content as content
from torch_tensor0 import tensor as t0

FOLDER = Path(__file__).with_name("v1")


def assert_is_the_network(found):
    expected = content.network()
    assert type(found[0]) is t0.TensorMapParameter
    assert t0.equal(found[0], expected[0])
    assert (found.trees, found.rule, found.records) == (expected.trees, expected.rule, expected.records)
    assert found.make_leg({1: 2}) == t0.space(t0.U1Irrep, {1: 2})
    torch.testing.assert_close(found.values.storage, expected.values.storage)
    torch.testing.assert_close((found.blocks, found.storage), (expected.blocks, expected.storage))
    assert torch.equal(found.view.materialize(), expected.view.materialize())


def test_a_whole_module_opens():
    saved = torch.load(FOLDER / "tensor_objects.pt", weights_only=False)
    assert_is_the_network(saved["network"])
    assert saved["method"] is t0.TensorMap.norm


def test_every_public_name_opens():
    saved, now = (
        torch.load(FOLDER / "tensor_objects.pt", weights_only=False)["names"],
        content.public_values(),
    )
    for name, value in saved.items():
        assert value == now[name] or name.endswith(("Vect", "grad")), name  # Those three are made anew.
    assert saved["torch_tensor0.tensor.Vect"](3) == t0.Vect(3)
    a = saved["torch_tensor0.tensor.ones"](t0.hom([content.LEG], [content.LEG]))
    assert t0.allclose(saved["torch_tensor0.tensor.grad"](lambda x: x.inner(x))(a), 2 * a, rtol=1e-6, atol=0)


def test_views_and_rules_open_under_weights_only():
    with torch.serialization.safe_globals([abs]):
        view, rule = torch.load(FOLDER / "view_and_rule.pt")
    assert torch.equal(view.materialize(), content.a_view().materialize())
    assert rule == content.a_rule()


def test_an_exported_program_takes_and_returns_containers():
    found = torch.export.load(FOLDER / "containers.pt2").module()(*content.containers())
    expected = content.OfContainers()(*content.containers())
    assert list(map(type, found)) == list(map(type, expected))
    assert (found[0].space, found[1].space) == (expected[0].space, expected[1].space)
    assert torch.equal(found[3].materialize(), expected[3].materialize())
    torch.testing.assert_close(tree_flatten(found)[0], tree_flatten(expected)[0])


def test_a_new_pickle_names_only_public_modules():
    tied = t0.TensorMapParameter(t0.identity(content.LEG))
    values = [
        content.network(),
        content.containers(),
        t0.svd_compact(tied)[1].storage,
        content.public_values(),
    ]
    text = pickle.dumps(values, protocol=2)
    named = {argument.split()[0] for code, argument, _ in pickletools.genops(text) if code.name == "GLOBAL"}
    assert {name for name in named if name.startswith("torch_tensor0")} == {
        "torch_tensor0.stride",
        "torch_tensor0.tensor",
    }
    assert_is_the_network(pickle.loads(text)[0])


@pytest.mark.parametrize("hermitian", [False, True])
def test_the_report_of_every_solver_opens_under_weights_only(tmp_path, hermitian):
    levels = torch.arange(1.0, 51.0, dtype=torch.float64)
    results = [
        t0.eigsolve(levels.mul, 1 / levels, 2, hermitian=hermitian),
        t0.linsolve(levels.mul, levels, hermitian=hermitian),
        t0.exponentiate(levels.mul, -1.0, levels, hermitian=hermitian),
    ]
    reports = [result[-1] for result in results]
    torch.save(reports, tmp_path / "reports.pt")
    assert torch.load(tmp_path / "reports.pt") == reports
