"""Each stored format has a version, and one from a later release is refused with the way out."""

import copy
import pickle
import pickletools

import pytest
import torch

import torch_tensor0
from stored import content, second_processes, second_tensors
from torch_tensor0 import Hardware, finance, probe_device, stride
from torch_tensor0 import processes as p
from torch_tensor0 import tensor as t0

LEG = second_tensors.LEGS["Fibonacci"]
MODULES = {
    "process": lambda: p.Gbm(0.0, 0.2, 5),
    "joint process": second_processes.a_hybrid,
    "curve": second_processes.a_curve,
    "surface": second_processes.a_surface,
}
VALUES = MODULES | {
    "state": lambda: p.Gbm(0.0, 0.2, 5).sample_state(2, at=1),
    "sector type": lambda: LEG.sector_spec,
    "space": lambda: LEG,
    "map": lambda: t0.identity(LEG),
    "sector vector": lambda: t0.svd_vals(t0.identity(LEG)),
    "parameter": lambda: t0.TensorMapParameter(t0.identity(LEG)),
}
X, OPS = torch.zeros(1), torch.ops.tensor0
TEXTS = {
    "tensor0-program 3": lambda text: OPS.paths(
        text, torch.tensor([1, 0]), [], 1, 0, 2, None, X.dtype, 1 << 20
    ),
    "tensor0-products 3": lambda text: OPS.block_matmul(X, X, text),
    "tensor0-network 3": lambda text: OPS.network([X], text),
    "tensor0-layout 2": lambda text: OPS.copy(X, text),
}


def refused(version):
    return pytest.raises(ValueError, match=rf"format version {version}, but this release reads.*Upgrade")


@pytest.mark.parametrize("name", VALUES)
def test_a_later_pickle_is_refused(name):
    value = VALUES[name]()
    state = value.__getstate__()
    later = state["version"] + 1
    with refused(later):
        copy.copy(value).__setstate__(state | {"version": later})


@pytest.mark.parametrize("name", MODULES)
def test_a_later_state_dict_is_refused(name):
    module = MODULES[name]()
    state = module.state_dict()
    state._metadata[""]["version"] += 1
    with refused(2):
        module.load_state_dict(state)


def test_a_later_state_dict_of_a_map_is_refused():
    parameter = VALUES["parameter"]()
    state = parameter.state_dict()
    state["_extra_state"]["version"] += 1
    with refused(2):
        parameter.load_state_dict(state)


@pytest.mark.parametrize("header", TEXTS)
def test_a_later_text_is_refused(header):
    with refused(header.split()[1]):
        TEXTS[header](header)


def test_a_later_pickle_of_a_layout_is_refused():
    later = content.LAYOUT.__getstate__().replace("tensor0-layout 1", "tensor0-layout 2")
    with refused(2):
        object.__new__(stride.Layout).__setstate__(later)


def test_a_new_pickle_of_other_values_names_only_public_modules():
    values = [getattr(finance, name) for name in finance.__all__]
    values += [torch_tensor0.sdeint, probe_device("cpu"), Hardware.from_device("cpu")]
    text = pickle.dumps(values, protocol=2)
    named = {argument.split()[0] for code, argument, _ in pickletools.genops(text) if code.name == "GLOBAL"}
    assert {name for name in named if name.startswith("torch_t")} == {
        "torch_tensor0",
        "torch_tensor0.finance",
    }
    assert pickle.loads(text) == values
