"""``python -m torch_tensor0`` prints what a report of a problem should say."""

import platform
from importlib import metadata

import torch

import torch_tensor0
from torch_tensor0.ops import DeviceError, probe_device
from torch_tensor0.ops._errors import typed_errors
from torch_tensor0.ops._library import native


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _device(name: str) -> str:
    try:
        return probe_device(name).name
    except (DeviceError, ValueError) as error:
        return str(error)


def _nvrtc() -> str:
    try:
        with typed_errors():
            return native.nvrtc_version()
    except DeviceError as error:
        return str(error)


def _report() -> dict[str, str]:
    gpus = [f"cuda:{index}" for index in range(max(torch.cuda.device_count(), 1))]
    build = f"with CUDA {native.CUDA_RUNTIME}" if native.WITH_CUDA else "without CUDA"
    return {
        "torch-tensor0": f"{torch_tensor0.__version__}, built {build}",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "numpy": _installed("numpy"),
        "jax": _installed("jax"),
        "instruction sets": ", ".join(native.available_cpu_isas()),
        "cpu": f"{_device('cpu')}, {torch.get_num_threads()} threads",
        **{name: _device(name) for name in gpus},
        "nvrtc": _nvrtc(),
        "kernel cache": native.kernel_cache_folder() or "none; set TENSOR0_CACHE_DIR",
    }


if __name__ == "__main__":
    for label, value in _report().items():
        print(f"{label:<18}{value}")
