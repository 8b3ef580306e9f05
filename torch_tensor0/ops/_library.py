"""Loads the native libraries, which registers ``torch.ops.tensor0``."""

import sys
from pathlib import Path

import torch

try:
    import torch_tensor0._native as native
except ImportError as error:
    raise ImportError(
        "torch_tensor0's native code is missing or was built for another Python. Run `pip install .` and "
        "import it from outside the source folder, or run `make build` to build it in place."
    ) from error

__all__ = ["LIBRARY", "native"]

torch.ops.load_library(str(Path(native.__file__).with_name("libtensor0_ops.so")))
native.set_nvrtc_folders(
    [f"{entry}/nvidia/{wheel}/lib" for entry in sys.path if entry for wheel in ("cu13", "cuda_nvrtc")]
)

LIBRARY = torch.library.Library("tensor0", "FRAGMENT")
