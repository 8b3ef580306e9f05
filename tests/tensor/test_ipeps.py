"""The iPEPS tutorial, and the benchmark of its step."""

import re
import sys

import pytest
import torch

from benchmarks import ctmrg
from tutorials import ipeps


def test_the_ipeps_reaches_the_published_energy(device, tmp_path, monkeypatch, capsys, fresh_compiler):
    plot = tmp_path / "ipeps.png"
    monkeypatch.setattr(sys, "argv", ["ipeps", "--device", device, "--backend", "eager", "--plot", str(plot)])
    ipeps.main()
    energy = float(re.findall(r"energy (\S+)", capsys.readouterr().out)[0])
    assert energy == pytest.approx(-0.66023109, abs=1e-7)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_step_of_the_ctmrg_has_the_value_and_the_slope_of_a_dense_one(device):
    size = ctmrg.Size(2, 6)
    _, gradient = ctmrg.in_torch(size, device, is_compiled=False)
    torch.testing.assert_close(ctmrg.summary(size, *gradient()), ctmrg.dense_summary(size, device))
