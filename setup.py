"""Builds the native code with ninja.

There are three libraries: the kernels, which link neither torch nor Python; the operators, which use
LibTorch's stable ABI; and the pybind11 module. docs/building.md lists the settings.
"""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
KERNELS = "libtensor0_kernels.so"
OPERATORS = "libtensor0_ops.so"
TORCH_ABI = "0x020b000000000000"  # 2.11
OLDEST_NVCC = (12, 8)

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"]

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


def find_nvcc() -> str | None:
    wanted = os.environ.get("TENSOR0_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"TENSOR0_CUDA must be 0 or 1, got {wanted!r}.")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which("nvcc", path=f"{home}/bin")) or shutil.which("nvcc")
    if nvcc is None:
        if wanted == "1":
            raise SystemExit("TENSOR0_CUDA=1, but nvcc is neither on the path nor under CUDA_HOME.")
        return None
    release = re.search(r"release (\d+)\.(\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    if release is None or (int(release[1]), int(release[2])) < OLDEST_NVCC:
        raise SystemExit(f"{nvcc} is older than CUDA 12.8. Install a newer one, or set TENSOR0_CUDA=0.")
    return nvcc


def architecture_flags() -> list[str]:
    flags = []
    for entry in (os.environ.get("TORCH_CUDA_ARCH_LIST") or "8.0 9.0+PTX").replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST holds {entry!r}; write entries such as 8.0 or 9.0+PTX.")
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise SystemExit(f"Building needs {name}. Install it, or let pip isolate the build.")
    return Path(spec.origin).parent


def matching(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(SOURCES.glob(pattern))]


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def embedded_sources() -> str:
    constants = "".join(
        f'inline constexpr char {path.name.replace(".", "_")}[] = R"embedded({path.read_text()})embedded";\n'
        for path in matching(*EMBEDDED)
    )
    return f"#pragma once\nnamespace tensor0::embedded {{\n{constants}}}\n"


class NinjaFile:
    def __init__(self) -> None:
        self.lines = [
            "rule compile\n  command = $tool -MMD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = "
            "gcc",
            "  description = compile $out",
            "rule link\n  command = $tool -shared $in -o $out $libraries\n  description = link $out",
        ]

    def compile(self, command: list[str], sources: list[Path], suffix: str = "") -> list[str]:
        objects = [f"{source.relative_to(SOURCES)}{suffix}.o" for source in sources]
        for source, target in zip(sources, objects, strict=True):
            escaped = re.sub(r"([$ :])", r"$\1", str(source))
            self.lines.append(f"build {target}: compile {escaped}\n  tool = {self._shell(command)}")
        return objects

    def link(self, command: list[str], target: str, inputs: list[str], libraries: list[str]) -> None:
        self.lines.append(f"build {target}: link {' '.join(inputs)}")
        self.lines.append(f"  tool = {self._shell(command)}\n  libraries = {self._shell(libraries)}")

    @staticmethod
    def _shell(command: list[str]) -> str:
        return shlex.join(command).replace("$", "$$")


def describe_build(module: str) -> str:
    nvcc, torch = find_nvcc(), package_folder("torch")
    strict = os.environ.get("TENSOR0_WERROR") == "1"
    cxx = shlex.split(os.environ.get("CXX", "c++"))
    common = ["-std=c++20", "-O3", f"-I{SOURCES}", "-I.", *(["-DTENSOR0_WITH_CUDA"] if nvcc else [])]
    # Contraction would let the compiler round one formula differently in different places.
    host = ["-fPIC", "-Wall", "-Wextra", "-ffp-contract=off", "-fno-math-errno", *(["-Werror"] * strict)]
    compiler = [*cxx, *common, *host, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    linker = [*cxx, "-Wl,-rpath,$ORIGIN", *shlex.split(os.environ.get("LDFLAGS", ""))]
    ninja = NinjaFile()

    # Rendering and compiling kernels needs no nvcc, so every build has them.
    objects = ninja.compile(
        compiler, matching("core/**/*.cpp", "cpu/*.cpp", "cpu/stride/*.cpp", "cuda/*.cpp")
    )
    # On x86 GCC leaves long dependency chains one after another unless it is asked to interleave them.
    is_clang = "clang" in subprocess.check_output([*cxx, "--version"], text=True)
    simd = compiler if is_clang else [*compiler, "-fschedule-insns", "-fsched-pressure"]
    for name, flags in INSTRUCTION_SETS.items():
        objects += ninja.compile(
            [*simd, f"-DTENSOR0_ISA={name}", *flags], matching("cpu/simd/*.cpp"), f".{name}"
        )
    # The static CUDA runtime must stay private, or it would answer calls meant for torch's.
    libraries = [f"-soname={KERNELS}", "-Bsymbolic-functions", "--exclude-libs=ALL", "--no-undefined"]
    if nvcc:
        objects += ninja.compile(compiler, matching("cuda/stride/*.cpp"))
        device = [
            nvcc,
            *common,
            *architecture_flags(),
            "--fmad=false",
            "--expt-relaxed-constexpr",
            f"-Xcompiler={','.join(host)}",
        ]
        objects += ninja.compile([*device, *(["-Werror=all-warnings"] * strict)], matching("cuda/**/*.cu"))
        ninja.link(
            [nvcc, "-cudart=static"], KERNELS, objects, [f"-Xlinker={flag}" for flag in libraries] + ["-ldl"]
        )
    else:
        ninja.link(linker, KERNELS, objects, [f"-Wl,{flag}" for flag in libraries] + ["-ldl"])

    hidden = [*compiler, "-fvisibility=hidden"]
    stable = [*hidden, "-isystem", str(torch / "include"), f"-DTORCH_TARGET_VERSION={TORCH_ABI}"]
    objects = ninja.compile(
        stable, matching("bindings/torch_abi.cpp", "bindings/*_op*.cpp", "bindings/stride_arguments.cpp")
    )
    ninja.link(linker, OPERATORS, [*objects, KERNELS], [f"-L{torch / 'lib'}", "-ltorch_cpu", "-ldl"])

    headers = [package_folder("pybind11") / "include", sysconfig.get_paths()["include"]]
    python = [*hidden, "-O1", *(f"-isystem{folder}" for folder in headers)]
    ninja.link(linker, module, [*ninja.compile(python, matching("bindings/module*.cpp")), KERNELS], [])
    return "\n".join(ninja.lines) + "\n"


class NinjaBuild(build_ext):
    def run(self) -> None:
        import ninja

        module = Path(self.get_ext_fullpath(self.extensions[0].name))
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        write_if_changed(folder / "embedded_sources.h", embedded_sources())
        write_if_changed(folder / "build.ninja", describe_build(module.name))
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, "-C", str(folder), "-j", jobs], check=True)
        module.parent.mkdir(parents=True, exist_ok=True)
        for name in (KERNELS, OPERATORS, module.name):
            # A new file, because overwriting a library crashes any process that has it loaded.
            (module.parent / name).unlink(missing_ok=True)
            shutil.copy2(folder / name, module.parent / name)


setup(ext_modules=[Extension("torch_tensor0._native", sources=[])], cmdclass={"build_ext": NinjaBuild})
