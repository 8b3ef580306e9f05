"""Drivers, cards and toolkits that the test machine does not have. Only the last tests need a GPU."""

import pytest
import torch
from support.array_programs import ArrayRecursion
from support.checks import run_python
from support.programs import LOOPS, PROBE

from torch_tensor0 import DeviceError
from torch_tensor0.engine.autodiff._adjoint import adjoint
from torch_tensor0.ops._errors import typed_errors
from torch_tensor0.ops._library import native, nvrtc_search

# What each release of NVRTC compiles for.
NVRTC_12_6 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
NVRTC_12_8 = [*NVRTC_12_6, 100, 101, 120]
NVRTC_13_0 = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]
# By architecture, the shared memory that a block can have.
SHARED_BYTES = {75: 64 << 10, 120: 99 << 10}
SOURCE = 'extern "C" __global__ void kernel(int* out) { *out = 1; }'


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOR0_CACHE_DIR", str(tmp_path))


@pytest.fixture
def older_nvrtc():
    yield native.limit_nvrtc_targets
    native.limit_nvrtc_targets(2**31 - 1)


@pytest.mark.parametrize(
    ("card", "known", "target"),
    [
        (75, NVRTC_13_0, "sm_75"),
        (87, NVRTC_12_8, "sm_87"),
        (121, NVRTC_12_8, "sm_120"),
        (103, NVRTC_12_8, "sm_100"),  # Code for sm_101 runs only on that chip.
        (110, NVRTC_12_8, "compute_100"),
        (120, NVRTC_12_6, "compute_90"),
        (130, NVRTC_13_0, "compute_121"),
        (70, NVRTC_13_0, None),
    ],
)
def test_nvrtc_gets_the_nearest_target_that_the_card_runs(card, known, target):
    assert native.nvrtc_target(card, known) == native.nvrtc_target(card, known[::-1]) == target


def test_the_cache_follows_the_target_and_not_the_card(older_nvrtc):
    machine_code, _ = native.compile_cuda(SOURCE, 90)
    assert native.compile_cuda(SOURCE, 99) == (machine_code, True)
    older_nvrtc(80)
    ptx, from_disk = native.compile_cuda(SOURCE, 90)
    assert not from_disk
    assert b".target sm_80" in ptx
    assert ptx.endswith(b"\0")
    assert native.compile_cuda(SOURCE, 120) == (ptx, True)
    assert native.compile_cuda(SOURCE, 86)[0].startswith(b"\x7fELF")


def test_a_card_that_is_older_than_nvrtc_knows_is_refused():
    with pytest.raises(DeviceError, match="sm_35: it knows only newer cards"), typed_errors():
        native.compile_cuda(SOURCE, 35)


@pytest.mark.parametrize(("torch_cuda", "majors"), [("12.8", [12]), ("13.0", [13, 12]), (None, [13, 12])])
def test_nvrtc_is_never_newer_than_torch(torch_cuda, majors):
    assert nvrtc_search(torch_cuda)[0] == majors


@pytest.mark.parametrize(("driver", "runtime"), [(12040, 12080), (13000, 12080), (13000, 13010)])
def test_a_driver_serves_every_runtime_up_to_its_major_release(driver, runtime):
    assert native.driver_problem(driver, runtime) is None


def test_a_driver_that_is_too_old_is_named_with_the_way_out():
    problem = native.driver_problem(12080, 13000)
    assert all(part in problem for part in ("supports CUDA 12.8", "built with CUDA 13.0", "580", "wheel"))
    problem = native.driver_problem(12000, 12080)
    assert problem.endswith("CUDA 12.1 (530 or later). Update the driver.")
    assert "no NVIDIA driver" in native.driver_problem(0, 12080)


def test_a_card_without_code_is_named_with_the_way_out():
    problem = native.unserved_card("Tesla T4", 75, [80, 90], "no kernel image")
    assert all(part in problem for part in ("Tesla T4", "built for 8.0 9.0", "TORCH_CUDA_ARCH_LIST=7.5"))
    assert "needs 7.5 or later" in native.unserved_card("Tesla P100", 60, [80], "no kernel image")


def card(architecture):
    planes = {"plane_size_min": 32, "plane_size_max": 32, "plane_ops": True}
    return native.Hardware(
        planes | {"max_units_per_cube": 1024, "max_shared_memory": SHARED_BYTES[architecture]}
    )


def assert_compiles(source, architecture):
    code, _ = native.compile_cuda(source, architecture)
    assert b"tensor0_" in code


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_path_kernels_compile_for_the_oldest_and_the_newest_card(architecture):
    """Every opcode, loops and arrays. The compiler refuses more static shared memory than a card has."""
    arrays = ArrayRecursion(3, 40, 2).text()
    for text, double_precision in ((PROBE, False), (LOOPS, True), (adjoint(arrays, (1, 2, 3), (0,)), True)):
        assert_compiles(native.cuda_source(text, double_precision, 0, card(architecture)), architecture)


@pytest.mark.parametrize(("architecture", "kernels"), [(75, 2), (120, 1)])
def test_a_transform_that_fills_shared_memory_compiles_in_as_many_passes_as_it_needs(architecture, kernels):
    sources = native.fourier_sources(13, False, 0, 0, card(architecture))
    assert len(sources) == kernels
    for source in sources:
        assert_compiles(source, architecture)


AS_A_T4 = """
import torch
from torch_tensor0 import Hardware, processes as p
from torch_tensor0.ops._library import native

native.limit_nvrtc_targets(75)
native.limit_shared_memory(64 << 10)
assert Hardware.from_device("cuda").shared_memory_budget() == 64 << 10

def results(build, device, dtype):
    value = torch.tensor(0.3, dtype=dtype, device=device, requires_grad=True)
    paths = build(value).sample_par(70, key=1)
    paths = paths if isinstance(paths, torch.Tensor) else paths[0]
    (gradient,) = torch.autograd.grad(paths.square().mean(), value)
    return paths.detach().cpu(), gradient.cpu()

for build, dtype, tolerance in (
    (lambda value: p.Heston(2.0, 0.04, value, -0.7, 0.05, 40), torch.float64, 1e-7),
    (lambda value: p.Gbm(0.05, value, 300), torch.float32, 1e-3),
    (lambda value: p.Fgn(value, 4096), torch.float32, 1e-3),
    (lambda value: p.Fgn(value, 2048), torch.float64, 1e-7),
    (lambda value: p.RlFBm(value, 3000), torch.float64, 1e-7),
    (lambda value: p.MultiGbm([0.05] * 150, value.expand(150), MIXED, 9, [1.0] * 150), torch.float64, 1e-7),
):
    MIXED = (0.7 * torch.eye(150, dtype=torch.float64) + 0.3).tolist()
    on_gpu, on_cpu = (results(build, device, dtype) for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=tolerance, atol=tolerance)
"""


def test_kernels_that_are_planned_for_a_t4_and_loaded_as_ptx_agree_with_the_cpu(cuda, tmp_path):
    run_python(AS_A_T4)
    entries = [entry.read_bytes() for entry in tmp_path.glob("*.kernel")]
    assert len(entries) > 6
    is_later_card = torch.cuda.get_device_capability() >= (8, 0)
    assert all((b".target sm_75" if is_later_card else b"\x7fELF") in entry for entry in entries)


AFTER_A_FAULT = """
import contextlib, os, torch
from torch_tensor0.processes import Gbm

process, key = Gbm(0.05, 0.2, 100, device="cuda"), torch.tensor([1, 2], device="cuda")
process.sample_par(2, key=key)
with contextlib.suppress(RuntimeError):
    torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]
    torch.cuda.synchronize()
try:
    process.sample_par(1_000_000, key=key)
except RuntimeError as error:
    print(type(error).__name__, error, flush=True)
os._exit(0)
"""


def test_an_allocation_that_fails_after_a_fault_reports_the_fault(cuda):
    printed = run_python(AFTER_A_FAULT)
    assert "device-side assert" in printed
    assert not printed.startswith("OutOfMemoryError")
