"""Loads the native libraries, which registers ``torch.ops.tensor0``."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

try:
    import torch_tensor0._native as native
except ImportError as error:
    raise ImportError(
        "torch_tensor0's native code is missing or was built for another Python. Run `pip install .` and "
        "import it from outside the source folder, or run `make build` to build it in place."
    ) from error

__all__ = ["LIBRARY", "OPERATORS_PATH", "define_in_python", "native", "nvrtc_search"]

OPERATORS_PATH = str(Path(native.__file__).with_name("libtensor0_ops.so"))
torch.ops.load_library(OPERATORS_PATH)
LIBRARY = torch.library.Library("tensor0", "FRAGMENT")


def nvrtc_search(torch_cuda: str | None) -> tuple[list[int], list[str]]:
    """The major releases of NVRTC that suit a torch for this CUDA release, best first, and where they lie.

    The driver is known to serve torch's own release, and so the earlier ones, but perhaps no later one.
    """
    newest = int((torch_cuda or "13").partition(".")[0])
    majors = list(range(newest, 11, -1))
    wheels = [*[f"cu{major}" for major in majors], "cuda_nvrtc"]
    folders = [f"{entry}/nvidia/{wheel}/lib" for entry in sys.path if entry for wheel in wheels]
    return majors, [*folders, f"{sys.prefix}/lib"]


native.set_nvrtc_search(*nvrtc_search(torch.version.cuda))


def define_in_python(schema: str, implementation: Callable[..., Any]) -> Any:
    """Define the operator ``schema``, whose ``implementation`` is made of other operators."""
    name = LIBRARY.define(schema)

    def kernel(*args: Any) -> Any:
        for place, value in enumerate(args):
            if isinstance(value, torch.Tensor):
                _require_data(name, place, value)
        return implementation(*args)

    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.tensor0, name).default


def _require_data(operator: str, place: int, tensor: torch.Tensor) -> None:
    """Torch's own kernels crash on a tensor whose storage has been freed. Making a view checks the bounds."""
    try:
        tensor.as_strided(tensor.shape, tensor.stride())
    except RuntimeError:
        raise ValueError(
            f"{operator}: argument {place} has shape {tuple(tensor.shape)}, but no dense storage of that "
            "size. Pass a strided tensor that has its data."
        ) from None
