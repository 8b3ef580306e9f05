"""Executors skip the branches that no path takes, and no result shows it."""

import numpy as np
import pytest
import torch
from support.branches import DRAWS, branching, in_numpy, showing
from support.models import heston, text_of
from support.programs import run

from paths.test_generated_kernels import GPU
from torch_tensor0.engine.ir._expr import node
from torch_tensor0.engine.ir._program import state
from torch_tensor0.ops._library import native

M, N = 300, 14


def assert_matches_numpy(program, device, dtype):
    for parameters in ([0.75, -1.5], [-0.25, 2.0]):
        inputs = torch.tensor(parameters, dtype=torch.float64, device=device)
        (draws,) = run(showing(DRAWS).text, inputs, M, N, device, dtype)
        (x,) = run(program.text, inputs, M, N, device, dtype)
        np.testing.assert_array_equal(x.cpu(), in_numpy(program, parameters, draws.cpu().numpy()))


def test_random_branches_give_the_bits_of_plain_evaluation(device, dtype):
    for seed in range(60 if device == "cpu" else 4):
        assert_matches_numpy(branching(seed), device, dtype)


def test_a_long_run_of_skipped_regions(device):
    total = state(0)
    for point in range(400 if device == "cpu" else 40):
        total = (node("index") == point % 20).where(node("sub", abs(total), DRAWS[1]), total)
    assert_matches_numpy(showing([total, *map(state, range(1, 6))]), device, torch.float64)


@pytest.mark.parametrize("sigma", [0.3, 1.0])
def test_a_path_does_not_depend_on_the_branches_of_its_neighbours(device, dtype, sigma):
    process = heston(65, scheme="qe", sigma=sigma, device=device, dtype=dtype)
    assert torch.equal(process.sample_par(3, key=1).s, process.sample_par(500, key=1).s[:3])


def test_the_exponential_of_a_qe_step_is_drawn_inside_its_branch():
    model = native.cuda_source(text_of(heston(scheme="qe")), False, 0, GPU).partition("struct Model")[2]
    assert model.index("void step(") < model.index("__any_sync") < model.index("exponentials(")
