"""The cases of tensor0-cases.json, which were computed with Tensor0 0.2.0."""

import pytest
import torch
from support.tensor_cases import CASES, check_case

from torch_tensor0 import tensor as t0


def test_all_cases_are_here():
    assert len(CASES) == 151


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reference_case(device, case):
    def to_numpy(array):
        assert array.device.type == device
        return array.cpu().numpy()

    check_case(t0, case, lambda values: torch.from_numpy(values).to(device), to_numpy)
