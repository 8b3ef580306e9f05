"""Chooses an nvcc whose code will run here, and passes it the host compiler."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from builder.compiler import Compiler
from builder.driver import Driver

OLDEST_NVCC = (12, 8)
USUAL_HOME = "/usr/local/cuda"
# A program needs a driver of its toolkit's major release. These are the first such drivers.
FIRST_DRIVER = {12: 525, 13: 580}


@dataclass(frozen=True)
class Nvcc:
    path: str
    release: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.path} (CUDA {self.release[0]}.{self.release[1]})"

    def capabilities(self) -> list[tuple[int, int]]:
        """The compute capabilities that it can compile for."""
        listed = subprocess.check_output([self.path, "--list-gpu-code"], text=True)
        return sorted({divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", listed)})

    def command(self, host: Compiler, host_flags: list[str]) -> list[str]:
        """The start of a command line on which nvcc runs ``host`` with ``host_flags``."""
        # NVCC_CCBIN is nvcc's own setting, for a host compiler that is too new for it.
        program = os.environ.get("NVCC_CCBIN") or host.program
        # nvcc splits the value at commas, and hands the pieces to a shell.
        quoted = [re.sub(r"([\\,\"])", r"\\\1", shlex.quote(flag)) for flag in [*host.options, *host_flags]]
        return [*host.launcher, self.path, "-ccbin", program, *(f"-Xcompiler={flag}" for flag in quoted)]


def choose_nvcc(driver: Driver | None, torch_cuda: int | None, tell: Callable[[str], None]) -> Nvcc | None:
    """The nvcc to build with, or None for a build without CUDA.

    ``torch_cuda`` is the major CUDA release of the installed torch. ``tell`` is given each notice.
    """
    wanted = os.environ.get("TENSOR0_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"TENSOR0_CUDA must be 0 or 1, got {wanted!r}.")
    if wanted == "0":
        tell("building without CUDA, because TENSOR0_CUDA=0.")
        return None

    # With no driver to ask, torch's release is the best guide to the machine that the build is meant for.
    newest_major = driver.cuda[0] if driver else torch_cuda
    too_new = []
    for path in _candidates():
        nvcc = _identify(path)
        if nvcc is None:
            tell(f"passing over {path}, because `nvcc --version` gives no release.")
        elif nvcc.release < OLDEST_NVCC:
            tell(f"passing over {nvcc}, because the kernels need CUDA 12.8 or later.")
        elif newest_major is not None and nvcc.release[0] > newest_major:
            too_new.append(nvcc)
        else:
            for passed_over in too_new:
                tell(f"using {nvcc}, because {_mismatch(passed_over, driver, torch_cuda)}.")
            return nvcc

    if too_new:
        problem = (
            f"{_mismatch(too_new[0], driver, torch_cuda)}. Set CUDA_HOME to an older toolkit "
            "(12.8 or later), install a wheel, or update the driver."
        )
        if driver and wanted != "1":
            raise SystemExit(
                f"{problem} Or set TENSOR0_CUDA=0 to build for the CPU alone, or TENSOR0_CUDA=1 to build "
                "for another machine."
            )
        tell(f"this build may not run on your GPU: {problem}")
        return too_new[0]

    missing = f"no nvcc 12.8 or later is under CUDA_HOME or CUDA_PATH, on the PATH, or in {USUAL_HOME}"
    if wanted == "1":
        raise SystemExit(f"TENSOR0_CUDA=1, but {missing}. Set CUDA_HOME to such a toolkit.")
    tell(f"building without CUDA, because {missing}. To use a GPU, set CUDA_HOME or install a wheel.")
    return None


def _candidates() -> list[str]:
    """Each nvcc in the places where torch looks, in torch's order."""
    homes = [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    folders = [*(f"{home}/bin" for home in homes), *os.get_exec_path(), f"{USUAL_HOME}/bin"]
    by_file: dict[str, str] = {}
    for folder in folders:
        if path := shutil.which("nvcc", path=folder):
            by_file.setdefault(os.path.realpath(path), os.path.abspath(path))
    return list(by_file.values())


def _identify(path: str) -> Nvcc | None:
    try:
        version = subprocess.check_output([path, "--version"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    release = re.search(r"release (\d+)\.(\d+)", version)
    return Nvcc(path, (int(release[1]), int(release[2]))) if release else None


def _mismatch(nvcc: Nvcc, driver: Driver | None, torch_cuda: int | None) -> str:
    major = nvcc.release[0]
    needed = f"driver {FIRST_DRIVER[major]} or later" if major in FIRST_DRIVER else f"a CUDA {major} driver"
    if driver:
        found = f"this machine's driver stops at CUDA {driver.cuda[0]}.{driver.cuda[1]}"
    else:
        found = f"the installed torch is built for CUDA {torch_cuda}, which runs on older ones"
    return f"code from {nvcc} needs {needed}, and {found}"
