"""Finds the packages whose headers the build includes, without importing them."""

import importlib.util
import re
import site
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

OLDEST_TORCH = (2, 11)
TORCH_REQUIREMENT = "torch>={}.{}".format(*OLDEST_TORCH)


@dataclass(frozen=True)
class Torch:
    folder: Path
    cuda_major: int | None  # None for a build without CUDA.


def installed_torch() -> Torch | None:
    """The first torch that is new enough, on the path or in the environment that is being installed into.

    pip hides that environment from an isolated build, which would then fetch gigabytes for a few headers.
    Only the stable ABI is used, so it makes no difference to the result which torch supplies them.
    """
    for entry in [*sys.path, site.getusersitepackages(), *site.getsitepackages()]:
        spec = PathFinder.find_spec("torch", [entry])
        if spec is None or spec.origin is None:
            continue
        folder = Path(spec.origin).parent
        versions = (folder / "version.py").read_text()
        release = re.search(r"^__version__\b.*= ['\"](\d+)\.(\d+)", versions, re.MULTILINE)
        cuda = re.search(r"^cuda\b.*= ['\"](\d+)", versions, re.MULTILINE)
        if release and (int(release[1]), int(release[2])) >= OLDEST_TORCH:
            return Torch(folder, int(cuda[1]) if cuda else None)
    return None


def find_torch() -> Torch:
    torch = installed_torch()
    if torch is None:
        raise SystemExit(f"Building needs {TORCH_REQUIREMENT}. Install it, or let pip isolate the build.")
    return torch


def pybind11_headers() -> Path:
    spec = importlib.util.find_spec("pybind11")
    if spec is None or spec.origin is None:
        raise SystemExit("Building needs pybind11. Install it, or let pip isolate the build.")
    return Path(spec.origin).with_name("include")
