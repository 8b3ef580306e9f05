"""A long layout goes to an eager operator under a short alias, which nothing may keep."""

import copy
import gc
import pickle
from random import Random

import pytest
import torch
from support.layouts import block_matrix
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tensor0 import stride
from torch_tensor0.stride._layout import operator_text

RECORDS, SIZE = block_matrix(Random(0), 20, 20, largest=3)


def long_layout():
    layout = stride.Layout(RECORDS, SIZE, SIZE)
    assert operator_text(layout, ()) != layout.descriptor
    return layout


def test_an_alias_does_what_its_text_does_until_its_layout_is_gone(device):
    layout, x = long_layout(), torch.randn(SIZE, device=device)
    alias, expected = operator_text(layout, ()), torch.ops.tensor0.copy(x, layout.descriptor)
    assert torch.equal(torch.ops.tensor0.copy(x, alias), expected)
    twins = copy.deepcopy(layout), pickle.loads(pickle.dumps(layout))
    del layout
    gc.collect()
    with pytest.raises(ValueError, match="names no Layout"):
        torch.ops.tensor0.copy(x, alias)
    assert all(torch.equal(stride.copy(x, twin), expected) for twin in twins)


def pulled_back(function, x):
    pull = torch.func.vjp(function, x)[1]
    return lambda x: pull(x)[0]


def exported(function, x):
    module = torch.nn.Module()
    module.forward = function
    return torch.export.export(module, (x,)).module()


@pytest.mark.parametrize(
    "record",
    [
        lambda function, x: make_fx(function)(x),
        pulled_back,
        exported,
    ],
    ids=["make_fx", "vjp", "export"],
)
def test_a_recorded_call_outlives_its_layout(record):
    layouts, x = [long_layout()], torch.randn(SIZE)
    replay = record(lambda x: stride.copy(x, layouts[0]), x)
    expected = replay(x)
    layouts[0] = long_layout()
    gc.collect()
    assert torch.equal(replay(x), expected)
