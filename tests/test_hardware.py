"""Launch geometry, for devices that are there and devices that are not."""

import copy
import dataclasses
import pickle
import re
import runpy

import pytest
import torch
from support.programs import PROBE

from torch_tensor0 import Hardware, HardwareProperties, Refusal, __version__
from torch_tensor0.ops._errors import typed_errors
from torch_tensor0.ops._library import native

CPU = HardwareProperties(
    backend="cpu",
    plane_size_min=1,
    plane_size_max=1,
    workers=12,
    max_units_per_cube=1024,
    load_bytes=32,
    transaction_bytes=64,
)
A100 = HardwareProperties(
    name="A100",
    plane_size_min=32,
    plane_size_max=32,
    plane_ops=True,
    max_units_per_cube=1024,
    max_cube_dim_x=1024,
    max_cube_dim_y=1024,
    workers=108,
    units_per_worker=2048,
    max_shared_memory=164 << 10,
    reserved_shared_memory=1 << 10,
    shared_f32_atomic_add=True,
    unit_async_copy=True,
    barrier_ops=True,
    accumulator_as_a=True,
)
H100 = dataclasses.replace(A100, name="H100", workers=132, max_shared_memory=228 << 10, bulk_tensor_copy=True)
RANGED = HardwareProperties(
    name="ranged",
    backend="hip",
    plane_size_min=32,
    plane_size_max=64,
    plane_ops=True,
    max_units_per_cube=1024,
)
PLANELESS = HardwareProperties(
    name="planeless",
    backend="webgpu",
    plane_size_min=8,
    plane_size_max=128,
    max_cube_dim_x=128,
    max_cube_dim_y=4,
    max_vector_values=4,
)
UNKNOWN = HardwareProperties(backend="other", plane_ops=True)
DEVICES = [CPU, A100, H100, RANGED, PLANELESS, UNKNOWN]


def test_a_cpu():
    cpu = Hardware(CPU)
    with pytest.raises(Refusal, match="no plane operations"):
        cpu.plane_dim()
    assert (cpu.plane_size(), cpu.dispatch_plane_size(), cpu.full_cube_planes()) == (1, 1, 12)
    assert [cpu.plane_count_per_cube(units, 1) for units in (0, 5, 10**9)] == [1, 5, 12]
    assert (cpu.workers(), cpu.units_to_fill(), cpu.cubes_to_fill(1), cpu.cubes_to_fill(5)) == (12, 12, 12, 3)
    assert (cpu.load_values(torch.float32), cpu.transaction_bytes(), cpu.shared_memory_budget()) == (8, 64, 0)
    assert not cpu.accumulator_as_a


@pytest.mark.parametrize(
    ("properties", "workers", "shared", "bulk"), [(A100, 108, 163 << 10, False), (H100, 132, 227 << 10, True)]
)
def test_an_a100_and_an_h100(properties, workers, shared, bulk):
    gpu = Hardware(properties)
    assert (
        gpu.plane_dim(),
        gpu.plane_size(),
        gpu.dispatch_plane_size(),
        gpu.full_cube_planes(),
        gpu.strip_budget(32),
    ) == (32,) * 5
    assert [gpu.cube_dim_1d(units) for units in (0, 100, 5000)] == [1, 100, 1024]
    assert [gpu.plane_count_per_cube(units, 32) for units in (0, 31, 64, 100, 128, 255, 10**9)] == [
        1,
        1,
        2,
        2,
        4,
        4,
        8,
    ]
    assert (gpu.workers(), gpu.units_to_fill(), gpu.cubes_to_fill(256), gpu.shared_memory_budget()) == (
        workers,
        2048 * workers,
        8 * workers,
        shared,
    )
    assert [gpu.vector_ceiling(dtype) for dtype in (torch.float16, "f32", torch.complex128)] == [8, 4, 1]
    assert (gpu.shared_f32_atomic_add(), gpu.unit_async_copy(), gpu.barrier_ops(), gpu.accumulator_as_a) == (
        True,
    ) * 4
    assert gpu.bulk_tensor_copy() == bulk


def test_a_device_with_planes_of_32_to_64():
    device = Hardware(RANGED)
    for question in (device.plane_dim, device.plane_size):
        with pytest.raises(Refusal, match="ranged reports planes of 32 to 64"):
            question()
    assert (device.dispatch_plane_size(), device.full_cube_planes(), device.strip_budget(64)) == (64, 16, 16)
    assert not device.accumulator_as_a


def test_a_device_with_planes_of_8_to_128_and_no_plane_operations():
    device = Hardware(PLANELESS)
    for question in (device.plane_dim, device.plane_size):
        with pytest.raises(Refusal, match="no plane operations"):
            question()
    assert (device.dispatch_plane_size(), device.full_cube_planes(), device.cube_dim_1d(999)) == (128, 2, 128)
    assert [device.strip_budget(size) for size in (8, 128, 512)] == [4, 2, 1]
    assert device.plane_count_per_cube(10**6, 128) == 2
    assert (device.load_values(torch.int8), device.vector_ceiling(torch.int8)) == (16, 4)


def test_a_device_of_unknown_width():
    device = Hardware(UNKNOWN)
    with pytest.raises(Refusal, match="does not report the width"):
        device.plane_size()
    assert (
        device.dispatch_plane_size(),
        device.workers(),
        device.units_to_fill(),
        device.cubes_to_fill(64),
    ) == (1, None, None, None)


@pytest.mark.parametrize(
    ("properties", "kind"),
    [(CPU, "no_plane_ops"), (RANGED, "plane_size_range"), (UNKNOWN, "unknown_plane_size")],
)
def test_a_refusal_has_a_kind(properties, kind):
    with pytest.raises(Refusal, match=f"^{properties.name} ") as refused:
        Hardware(properties).plane_dim()
    assert pickle.loads(pickle.dumps(refused.value)).kind == kind


def test_a_worker_has_a_default_number_of_units():
    device = Hardware({"workers": 10})
    assert (device.units_to_fill(), device.cubes_to_fill(256)) == (20480, 80)
    assert Hardware({"workers": 10, "units_per_worker": 1024}).units_to_fill() == 10240


def test_accumulator_as_a_follows_the_description_and_not_the_backend():
    assert Hardware({"backend": "hip", "accumulator_as_a": True}).accumulator_as_a
    assert not Hardware({"backend": "cuda"}).accumulator_as_a


@pytest.mark.parametrize(("reserved", "budget"), [(0, 32768), (1024, 31744), (40000, 0)])
def test_reserved_shared_memory(reserved, budget):
    assert (
        Hardware({"max_shared_memory": 32768, "reserved_shared_memory": reserved}).shared_memory_budget()
        == budget
    )


def test_the_copies_need_barriers():
    device = Hardware(dataclasses.replace(H100, barrier_ops=False))
    assert (device.bulk_tensor_copy(), device.unit_async_copy()) == (False, False)


@pytest.mark.parametrize("properties", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.complex128])
def test_a_staggered_pitch_is_the_least_odd_number_of_transactions(properties, dtype):
    device = Hardware(properties)
    for run in range(200):
        pitch = next(
            p
            for p in range(run, 999)
            if p * dtype.itemsize % (2 * device.transaction_bytes()) == device.transaction_bytes()
        )
        assert device.staggered_pitch(run, dtype) == pitch


def test_hardware_is_an_immutable_value():
    device = Hardware(H100)
    assert {
        device,
        copy.deepcopy(device),
        pickle.loads(pickle.dumps(device)),
        Hardware(dataclasses.asdict(H100)),
    } == {device}
    assert device != Hardware(A100)
    with pytest.raises(AttributeError):
        device.properties = A100


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: Hardware({"cores": 4}), ValueError, "no property 'cores'"),
        (lambda: Hardware({"workers": 0}), ValueError, "workers must be between 1"),
        (lambda: Hardware({"workers": "many"}), TypeError, "workers cannot be 'many'"),
        (
            lambda: Hardware({"plane_size_min": 64, "plane_size_max": 32}),
            ValueError,
            "plane_size_max must be between 64",
        ),
        (lambda: Hardware("cuda:0"), TypeError, "from_device"),
        (lambda: Hardware(H100).cubes_to_fill(0), ValueError, "units_per_cube must be between 1"),
        (lambda: Hardware(H100).cube_dim_1d(-1), ValueError, "units must be between 0"),
    ],
)
def test_bad_descriptions_and_questions(use, error, message):
    with pytest.raises(error, match=message):
        use()


def test_the_host_follows_torchs_threads():
    torch.set_num_threads(3)
    assert Hardware.from_device("cpu").workers() == 3


def test_a_real_gpu_matches_what_torch_reports(cuda):
    device, reported = Hardware.from_device("cuda:0"), torch.cuda.get_device_properties(0)
    assert (device.plane_dim(), device.workers()) == (reported.warp_size, reported.multi_processor_count)
    assert device.units_to_fill() == reported.multi_processor_count * reported.max_threads_per_multi_processor
    assert device.shared_memory_budget() == reported.shared_memory_per_block_optin
    assert device.accumulator_as_a


def test_path_kernels_take_their_geometry_from_the_device():
    def source(properties):
        return native.cuda_source(PROBE, False, False, Hardware(properties)._native)

    for changes, planes, window in (
        ({}, 2, 32),
        ({"max_units_per_cube": 32}, 1, 32),
        ({"max_shared_memory": 20 << 10}, 2, 16),
    ):
        expected = f"kMaxPlanes = {planes}, kPorts = 7, kTiles = 4, kWindow = {window},"
        assert expected in source(dataclasses.replace(H100, **changes))
    assert "kWindow = 0" in source(dataclasses.replace(H100, max_shared_memory=2048))
    with pytest.raises(Refusal), typed_errors():
        source(RANGED)


def test_a_transform_takes_more_passes_where_a_cube_is_smaller():
    def passes(**changes):
        return len(
            native.fourier_sources(13, False, 0, 0, Hardware(dataclasses.replace(H100, **changes))._native)
        )

    assert (passes(), passes(max_shared_memory=48 << 10), passes(max_units_per_cube=32)) == (1, 2, 3)
    with pytest.raises(Refusal, match="too little shared memory") as refused, typed_errors():
        passes(max_shared_memory=2048)
    assert refused.value.kind == "shared_memory"


def test_the_package_run_as_a_program_describes_the_installation(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TENSOR0_CACHE_DIR", str(tmp_path))
    runpy.run_module("torch_tensor0", run_name="__main__")
    report = dict(re.split(r"  +", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert report["torch-tensor0"].startswith(f"{__version__}, built with")
    assert report["torch"] == torch.__version__
    assert re.search(r"\((\w+)\)", report["cpu"])[1] in report["instruction sets"].split(", ")
    assert ("not available" in report["cuda:0"] or "without" in report["torch-tensor0"]) or (
        report["cuda:0"] == torch.cuda.get_device_name(0)
    )
    assert report["kernel cache"] == str(tmp_path)
