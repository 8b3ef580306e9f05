"""A call from JAX leaves the host program as it was, and computes as torch does."""

import subprocess
import sys

import jax
import numpy as np
from support.checks import ROOT

from torch_tensor0.jax import stride

# Torch starts its workers once, so this needs a process in which a call from JAX is the first to want them.
FIRST_CALL = """
import sys
import jax
import torch

def state():
    settings = torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
    modes = torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled(), sys.float_info.min / 2
    return settings, modes, torch.get_rng_state().tolist()

torch.set_num_threads(2)
before = state()
from torch_tensor0.jax import processes

with jax.default_device(jax.devices("cpu")[0]):
    processes.Gbm(0.0, 0.2, 65).sample_par(20_000, key=1).block_until_ready()
    jax.grad(lambda sigma: processes.Gbm(0.0, sigma, 3).sample_par(8, key=1).sum())(0.2).block_until_ready()
assert state() == before
subnormals = torch.full((2**20,), 3, dtype=torch.int32).view(torch.float32)
assert (subnormals + subnormals).view(torch.int32).unique().tolist() == [6]
"""


def test_torch_and_its_workers_keep_their_settings():
    subprocess.run([sys.executable, "-c", FIRST_CALL], check=True, cwd=ROOT)


def test_our_kernels_see_subnormals_and_xla_gets_its_mode_back(place):
    layout = stride.Layout([stride.Record((2,), (1,), 0, (1,), 0)], 2, 2)
    subnormals = np.array([1, 3], np.float32) * np.float32(2.0**-140)

    def lowered(x):
        return x * 2.0**-100

    @jax.jit
    def ours_and_then_xlas(x):
        raised = stride.accumulate(x, layout, [2.0**100])
        return raised, lowered(raised)

    raised, after = ours_and_then_xlas(subnormals)
    assert raised.tolist() == [2.0**-40, 3 * 2.0**-40]
    assert after.tolist() == jax.jit(lowered)(raised).tolist()
