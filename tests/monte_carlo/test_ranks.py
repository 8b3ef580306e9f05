"""Several ranks on loopback, against one process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def torchrun(ranks, script, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        str(ROOT / script),
        *map(str, arguments),
    ]
    settings = {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr[-6000:]
    return run.stdout


@pytest.mark.parametrize("ranks", [2, 3])
def test_gloo_ranks_agree_with_one_process(ranks):
    assert torchrun(ranks, "tests/support/ranks.py", "cpu").count("agrees") == ranks


def test_nccl_ranks_agree_with_one_process(cuda):
    assert (
        torchrun(ranks := torch.cuda.device_count(), "tests/support/ranks.py", cuda).count("agrees") == ranks
    )
