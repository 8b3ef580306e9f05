"""Describes and builds the three native libraries.

They are the kernels, which link neither torch nor Python; the operators, which use LibTorch's stable ABI;
and the pybind11 module, which alone depends on the version of Python.
"""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from builder.architectures import architecture_flags, choose_targets
from builder.compiler import Compiler, find_compiler
from builder.cuda_toolkit import Nvcc, choose_nvcc
from builder.driver import find_driver
from builder.headers import OLDEST_TORCH, find_torch, pybind11_headers
from builder.ninja_file import NinjaFile
from builder.notices import tell

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
KERNELS = "libtensor0_kernels.so"
OPERATORS = "libtensor0_ops.so"
TORCH_ABI = "0x{:02x}{:02x}000000000000".format(*OLDEST_TORCH)

# The text of these goes into every generated CUDA kernel.
EMBEDDED = [
    "core/philox.h",
    "core/draws.h",
    "core/gamma_slope.h",
    "core/channel.h",
    "core/array_shapes.h",
    "core/fourier.h",
    "cuda/jit/*",
]


class Libraries:
    """Adds each library to ``ninja``. Without ``nvcc`` they have no CUDA kernels."""

    def __init__(self, cxx: Compiler, nvcc: Nvcc | None) -> None:
        self.ninja = NinjaFile(SOURCES)
        self._cxx = cxx
        self._nvcc = nvcc
        self._strict = os.environ.get("TENSOR0_WERROR") == "1"
        self._language = ["-std=c++20", "-O3", f"-I{SOURCES}", "-I."]
        if nvcc:
            self._language.append("-DTENSOR0_WITH_CUDA")
        # Contraction would let the compiler round one formula differently in different places.
        self._host = ["-fPIC", "-Wall", "-Wextra", "-ffp-contract=off", "-fno-math-errno"]
        self._host += ["-Werror"] * self._strict + cxx.compile_flags
        self._compile = [*cxx.command, *self._language, *self._host]
        self._link = [*cxx.command, *cxx.find_neighbours_flags(), "-pthread", *cxx.link_flags]

    def add_kernels(self, architectures: list[str]) -> None:
        cxx, ninja = self._cxx, self.ninja
        # Rendering and compiling kernels needs no nvcc, so every build has them.
        sources = _matching("core/**/*.cpp", "cpu/*.cpp", "cpu/stride/*.cpp", "cuda/*.cpp")
        objects = ninja.compile(self._compile, sources)
        for name, flags in cxx.instruction_sets().items():
            command = [*self._compile, *cxx.scheduling_flags(), f"-DTENSOR0_ISA={name}", *flags]
            objects += ninja.compile(command, _matching("cpu/simd/*.cpp"), f".{name}")

        link_flags = ["-pthread", *cxx.link_flags, *cxx.self_contained_flags(KERNELS)]
        if self._nvcc is None:
            ninja.link([*cxx.command, *link_flags], KERNELS, objects, ["-ldl"])
            return
        objects += ninja.compile(self._compile, _matching("cuda/stride/*.cpp"))
        device = [
            # Link-time optimisation would merge the device code of all files, which shares one label.
            *self._nvcc.command(cxx, [*self._host, "-fno-lto"]),
            *self._language,
            *architectures,
            "-Xfatbin=-compress-all",
            "--fmad=false",
            "--expt-relaxed-constexpr",
            *["-Werror=all-warnings"] * self._strict,
        ]
        objects += ninja.compile(device, _matching("cuda/**/*.cu"))
        link = [*self._nvcc.command(cxx, link_flags), "-cudart=static", "-Wno-deprecated-gpu-targets"]
        ninja.link(link, KERNELS, objects, ["-ldl"])

    def add_operators(self, torch: Path) -> None:
        stable_abi = ["-isystem", str(torch / "include"), f"-DTORCH_TARGET_VERSION={TORCH_ABI}"]
        sources = _matching("bindings/torch_abi.cpp", "bindings/*_op*.cpp", "bindings/stride_arguments.cpp")
        objects = self.ninja.compile([*self._compile, "-fvisibility=hidden", *stable_abi], sources)
        # Torch exports parts of the C++ library, and not the same ones in each release. So that comes first.
        libraries = ["-lstdc++", f"-L{torch / 'lib'}", "-ltorch_cpu", "-ldl"]
        self.ninja.link(self._link, OPERATORS, [*objects, KERNELS], libraries)

    def add_module(self, name: str) -> None:
        headers = [f"-isystem{folder}" for folder in (pybind11_headers(), sysconfig.get_paths()["include"])]
        command = [*self._compile, "-fvisibility=hidden", "-O1", *headers]
        objects = self.ninja.compile(command, _matching("bindings/module*.cpp"))
        self.ninja.link(self._link, name, [*objects, KERNELS], self._cxx.python_module_flags())


def describe(module: str) -> str:
    """The ninja file for this machine and the settings in the environment."""
    cxx, torch, driver = find_compiler(), find_torch(), find_driver()
    nvcc = choose_nvcc(driver, torch.cuda_major, tell)
    targets = []
    if nvcc:
        setting = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
        targets = choose_targets(setting, driver.cards if driver else (), nvcc.capabilities())
        tell(f"building with {nvcc} for {' '.join(map(str, targets))}.")
    libraries = Libraries(cxx, nvcc)
    libraries.add_kernels(architecture_flags(targets))
    libraries.add_operators(torch.folder)
    libraries.add_module(module)
    return libraries.ninja.text()


def build(folder: Path, module: str, targets: Sequence[str] = ()) -> None:
    """Build ``targets`` in ``folder``, or else every library. ``module`` is the Python module's file name."""
    import ninja

    folder.mkdir(parents=True, exist_ok=True)
    _write_if_changed(folder / "embedded_sources.h", _embedded_sources())
    _write_if_changed(folder / "build.ninja", describe(module))
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    subprocess.run([program, "-C", str(folder), "-j", jobs, *targets], check=True)


def _matching(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(SOURCES.glob(pattern))]


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def _embedded_sources() -> str:
    constants = "".join(
        f'inline constexpr char {path.name.replace(".", "_")}[] = R"embedded({path.read_text()})embedded";\n'
        for path in _matching(*EMBEDDED)
    )
    return f"#pragma once\nnamespace tensor0::embedded {{\n{constants}}}\n"
