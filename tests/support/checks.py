"""Assertions that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]


def assert_mean(samples, expected, bias=0.0):
    """Within five standard errors, which a right answer misses under once in a million, plus `bias`."""
    samples = samples.detach().double().cpu()
    error, allowed = (samples.mean(0) - expected).abs(), 5 * samples.std(0) / len(samples) ** 0.5 + bias
    assert (error <= allowed).all(), f"mean {samples.mean(0)}, expected {expected}, allowed {allowed}"


def assert_paths_agree(actual, expected, dtype):
    """Path by path, up to rounding. In float32 a few paths round to the other side of a branch."""
    actual, expected = (as_real(tensor).detach().double().cpu().flatten(1) for tensor in (actual, expected))
    assert actual.isfinite().all()
    errors = ((actual - expected).abs() / (1 + expected.abs())).amax(1)
    worst = errors.max() if dtype == torch.float64 else errors.quantile(0.99)
    assert worst < (1e-10 if dtype == torch.float64 else 3e-5)


def as_real(tensor):
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def parts(paths):
    return tuple(paths) if isinstance(paths, tuple | list) else (paths,)


def assert_same_bits(actual, expected):
    for left, right in zip(parts(actual), parts(expected), strict=True):
        assert left.dtype == right.dtype
        assert left.shape == right.shape
        assert torch.equal(as_bytes(left), as_bytes(right))


def as_bytes(tensor):
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().flatten()
    return (
        flat.clone(memory_format=torch.contiguous_format).view(torch.uint8) if len(flat) else torch.empty(0)
    )


def run_python(code, **environment):
    """What `code` prints in a fresh interpreter."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    settings = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, f"The interpreter ended with status {done.returncode}.\n{done.stderr}"
    return done.stdout
