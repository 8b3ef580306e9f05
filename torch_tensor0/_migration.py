"""Lets pickle and ``torch.load`` find what files of the first release name by a private path.

Files that are written now name only public modules, so these tables do not grow when code moves.
"""

import sys
from types import ModuleType
from typing import Any

import torch

from torch_tensor0 import stride, tensor
from torch_tensor0.tensor._backends._torch_backend import TORCH
from torch_tensor0.tensor._operations._gradients import gradient_functions
from torch_tensor0.tensor._operations._truncation import Combined


class _Gradients:
    """The object whose methods ``grad`` and ``value_and_grad`` were. It held their backend."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.grad, self.value_and_grad = gradient_functions(state["_backend"])


def _from(owner: ModuleType, names: str) -> dict[str, Any]:
    """What the public module ``owner`` has under these names, which are separated by spaces."""
    return {name: getattr(owner, name) for name in names.split()}


# Each old module, as a path inside the package, with the names that it held and what they are now.
_OLD_MODULES: dict[str, dict[str, Any]] = {
    "stride._primitives": _from(stride, "accumulate copy dot dotc dotu reduce update update_"),
    "stride._view": _from(stride, "StridedView"),
    "tensor._algebra": _from(
        tensor,
        "allclose equal is_hermitian is_isometric is_positive_definite is_unitary left_solve right_solve",
    ),
    "tensor._block_map": {"BlockMap": tensor.TensorMap},  # Named by an unbound method, as TensorMap.norm.
    "tensor._contractions": _from(tensor, "contract idx ncon tensor_product tensorcontract tensortrace"),
    "tensor._factorisations": _from(
        tensor,
        "cond eigh_full eigh_trunc eigh_vals left_orth lq_compact qr_compact rank right_orth svd_compact "
        "svd_full svd_trunc svd_vals",
    ),
    "tensor._functions": _from(
        tensor,
        "add adjoint braid complex diag exp flip imag inner insertleftunit insertrightunit inverse "
        "is_diagonal norm normalize permute pseudoinverse real removeunit repartition scalar scale sqrt "
        "to_dense tr transpose twist zero_like",
    ),
    "tensor._gradients": {"Gradients": _Gradients},
    "tensor._hom": _from(tensor, "hom"),
    "tensor._sectors": _from(tensor, "ZNIrrep"),
    "tensor._spaces": {"_Vect": type(tensor.Vect)}
    | _from(
        tensor,
        "ComplexSpace dim direct_sum fuse infimum is_epimorphic is_isomorphic is_monomorphic reduced_dim "
        "sector_spec space supremum unit_space zero_space",
    ),
    "tensor._structure": _from(tensor, "storage_dim"),
    "tensor._torch_backend": {"_Torch": type(TORCH)},
    "tensor._truncation": {"_Combined": Combined}
    | _from(tensor, "notrunc truncerror truncrank truncspace trunctol"),
}
# The old modules whose classes open under ``weights_only``. A user who allows such a class names it by its
# present path, which an old file does not use.
_SAFE_MODULES = ("stride._view", "tensor._truncation")

for _path, _names in _OLD_MODULES.items():
    _module_name = f"torch_tensor0.{_path}"
    vars(sys.modules.setdefault(_module_name, ModuleType(_module_name))).update(_names)
    if _path in _SAFE_MODULES:
        torch.serialization.add_safe_globals(
            [(cls, f"{_module_name}.{name}") for name, cls in _names.items()]
        )
