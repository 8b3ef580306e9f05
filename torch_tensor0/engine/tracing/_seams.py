"""An operator which says that a comparison only joins two formulas of one smooth function."""

import torch
from torch import Tensor

from torch_tensor0.ops._library import LIBRARY, define_in_python

SEAM = "_seam"
_operator = define_in_python(f"{SEAM}(Tensor x) -> Tensor", lambda x: x.detach().clone())
LIBRARY.impl(SEAM, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(_operator, lambda x: torch.empty_like(x), lib=LIBRARY)
torch.library.register_vmap(_operator, lambda _, in_dims, x: (_operator(x), in_dims[0]), lib=LIBRARY)


def seam(x: Tensor) -> Tensor:
    """``x`` without its derivatives. Unlike ``detach``, it lets a function stay in the kernel."""
    fixed: Tensor = _operator(x)
    return fixed
