"""The cache of compiled kernels: damaged, read-only and shared. NVRTC needs no GPU."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from support.checks import run_python

from torch_tensor0.ops import DeviceError
from torch_tensor0.ops._errors import reraise_typed
from torch_tensor0.ops._library import native, nvrtc_search

SOURCE = 'extern "C" __global__ void kernel(int* out) { *out = 1; }'
# The module alone, since importing torch would take longer than the rest.
PREAMBLE = f"""
import importlib.util, os
spec = importlib.util.spec_from_file_location("_native", {native.__file__!r})
spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
native.set_nvrtc_search(*{nvrtc_search(torch.version.cuda)!r})
source = {SOURCE!r}
native.compile_cuda(source, 80)
"""


@pytest.fixture
def cache(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TENSOR0_CACHE_DIR", folder)
        yield Path(folder)


def test_the_cache_is_keyed_by_source_and_target(cache):
    code, from_disk = native.compile_cuda(SOURCE, 90)
    assert not from_disk
    assert native.compile_cuda(SOURCE, 90) == (code, True)
    assert not native.compile_cuda(SOURCE, 80)[1]
    assert not native.compile_cuda(SOURCE.replace("1", "2"), 90)[1]
    assert [entry.suffix for entry in cache.iterdir()] == [".kernel"] * 3


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-9] + b"X" + b[-8:], lambda b: b"X" + b[1:]]
)
def test_a_damaged_entry_is_compiled_again_and_replaced(cache, damage):
    code, _ = native.compile_cuda(SOURCE, 90)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert native.compile_cuda(SOURCE, 90) == (code, False)
    assert native.compile_cuda(SOURCE, 90) == (code, True)


def test_a_cache_that_cannot_be_written_only_costs_time(cache, monkeypatch):
    (cache / "file").write_text("where the folder should be, which stops even root")
    monkeypatch.setenv("TENSOR0_CACHE_DIR", str(cache / "file"))
    assert [native.compile_cuda(SOURCE, 90)[1] for _ in range(2)] == [False, False]


def test_a_failed_compilation_is_a_device_error():
    with pytest.raises(RuntimeError) as raw:
        native.compile_cuda(SOURCE, 1)
    with pytest.raises(DeviceError, match="could not compile") as typed:
        reraise_typed(raw.value)
    assert typed.value.kind == "compile"


def test_parameter_values_and_sizes_share_one_kernel(cuda, cache):
    code = """
from torch_tensor0.processes import Gbm
for sigma, n, at in ((0.1, 5, None), (0.2, 77, [3, 4, 50])):
    print(Gbm(0.0, sigma, n, device="cuda").sample_par(n, at=at, key=1).sum().item())
"""
    compiled = run_python(code)
    (entry,) = cache.iterdir()
    written = entry.stat().st_mtime_ns
    assert run_python(code) == compiled
    assert entry.stat().st_mtime_ns == written


def test_processes_that_compile_the_same_kernels_at_once_leave_whole_entries(cache):
    sources = [SOURCE.replace("1", str(number)) for number in range(2, 8)]
    code = (
        f"{PREAMBLE}\nprint(flush=True); input()\nprint([native.compile_cuda(s, 90)[0] for s in {sources}])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    printed = [child.communicate()[0].strip() for child in children]
    codes, from_disk = zip(*[native.compile_cuda(source, 90) for source in sources], strict=True)
    assert all(from_disk)
    assert printed == [str(list(codes))] * 2
    assert [entry.suffix for entry in cache.iterdir()] == [".kernel"] * 7


def test_a_read_only_cache_is_read_and_not_written(cache):
    native.compile_cuda(SOURCE, 80)
    cache.chmod(0o555)
    # Permissions do not bind root, so it goes on as the conventional unprivileged user.
    step_down = "os.setuid(65534)" if os.geteuid() == 0 else ""
    code = (
        f"{PREAMBLE}\n{step_down}\nprint([native.compile_cuda(source, target)[1] for target in (80, 90, 90)])"
    )
    assert run_python(code).strip() == "[True, False, False]"
    assert len(list(cache.iterdir())) == 1


def test_paths_come_right_from_a_cache_of_damaged_kernels(cuda, cache):
    code = (
        "from torch_tensor0.processes import Gbm; print(Gbm(0, 1, 5, device='cuda').sample(key=1).tolist())"
    )
    expected = run_python(code)
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-2000] + bytes(2000))
    assert run_python(code) == expected
