"""The cases of tensor0-cases.json, which were computed with Tensor0 0.2.0, for the operations that exist."""

import json
from pathlib import Path

import pytest
import torch

from torch_tensor0 import tensor as t0

FILE = json.loads((Path(__file__).parent / "tensor0-cases.json").read_text())
CASES = [case for case in FILE["cases"] if case["op"] in (*t0.__all__, "fusiontrees")]


def tuples(value):
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def array(given, device):
    values = torch.tensor(given["re"], dtype=torch.float64)
    values = (
        torch.complex(values, torch.tensor(given["im"], dtype=torch.float64)) if "im" in given else values
    )
    return values.reshape(given["shape"]).to(device)


def space_of(family, given):
    sides = [
        [t0.space(family, dict(tuples(leg["sectors"])), dual=leg["dual"]) for leg in given[side]]
        for side in ("codomain", "domain")
    ]
    return t0.hom(*sides, sector_type=family)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reference_case(device, case):
    family, (expected,) = getattr(t0, case["family"]), case["expect"]
    spaces = [space_of(family, given) for given in case["inputs"]]
    if case["op"] == "fusiontrees":
        pairs = t0.zeros(spaces[0], device=device).fusiontrees
        assert tuple(
            tuple((tree.uncoupled, tree.innerlines, tree.coupled) for tree in pair) for pair in pairs
        ) == tuples(expected["trees"])
        return
    if case["op"] == "from_dense":
        found = t0.from_dense(spaces[0], array(case["inputs"][0]["dense"], device))
    else:
        tensors = [
            t0.TensorMap(space, array(given["data"], device))
            for space, given in zip(spaces, case["inputs"], strict=True)
        ]
        arguments = {
            name: float(value) if value == "inf" else tuples(value) for name, value in case["args"].items()
        }
        found = getattr(t0, case["op"])(*tensors, **arguments)
    if "codomain" in expected:
        assert found.space == space_of(family, expected)
        found = found.storage.data
    values = array(expected["data"], device)
    torch.testing.assert_close(
        found, values, rtol=0, atol=FILE["tolerance"] * max(1, values.abs().max().item())
    )
