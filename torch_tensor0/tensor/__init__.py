"""Symmetric tensors on the stride primitives. docs/tensors.md is the manual."""

from torch_tensor0.tensor._hom import HomSpace, hom
from torch_tensor0.tensor._sectors import (
    FermionNumber,
    FermionParity,
    FermionParitySU2Irrep,
    FermionParityU1Irrep,
    FermionParityU1SU2Irrep,
    SectorType,
    SU2Irrep,
    Trivial,
    U1Irrep,
    U1SU2Irrep,
    Z2Irrep,
    Z3Irrep,
    Z4Irrep,
    ZNIrrep,
)
from torch_tensor0.tensor._spaces import (
    ComplexSpace,
    ElementarySpace,
    ProductSpace,
    Vect,
    dim,
    direct_sum,
    fuse,
    infimum,
    is_epimorphic,
    is_isomorphic,
    is_monomorphic,
    reduced_dim,
    sector_spec,
    space,
    supremum,
    unit_space,
    zero_space,
)
from torch_tensor0.tensor._structure import storage_dim
from torch_tensor0.tensor._tensor_map import TensorMap, VectorStorage
from torch_tensor0.tensor._trees import FusionTree

adjoint = TensorMap.adjoint
braid = TensorMap.braid
flip = TensorMap.flip
from_dense = TensorMap.from_dense
inner = TensorMap.inner
insertleftunit = TensorMap.insertleftunit
insertrightunit = TensorMap.insertrightunit
norm = TensorMap.norm
ones = TensorMap.ones
permute = TensorMap.permute
removeunit = TensorMap.removeunit
repartition = TensorMap.repartition
to_dense = TensorMap.to_dense
tr = TensorMap.tr
transpose = TensorMap.transpose
twist = TensorMap.twist
zeros = TensorMap.zeros

__all__ = [
    "ComplexSpace",
    "ElementarySpace",
    "FermionNumber",
    "FermionParity",
    "FermionParitySU2Irrep",
    "FermionParityU1Irrep",
    "FermionParityU1SU2Irrep",
    "FusionTree",
    "HomSpace",
    "ProductSpace",
    "SU2Irrep",
    "SectorType",
    "TensorMap",
    "Trivial",
    "U1Irrep",
    "U1SU2Irrep",
    "Vect",
    "VectorStorage",
    "Z2Irrep",
    "Z3Irrep",
    "Z4Irrep",
    "ZNIrrep",
    "adjoint",
    "braid",
    "dim",
    "direct_sum",
    "flip",
    "from_dense",
    "fuse",
    "hom",
    "infimum",
    "inner",
    "insertleftunit",
    "insertrightunit",
    "is_epimorphic",
    "is_isomorphic",
    "is_monomorphic",
    "norm",
    "ones",
    "permute",
    "reduced_dim",
    "removeunit",
    "repartition",
    "sector_spec",
    "space",
    "storage_dim",
    "supremum",
    "to_dense",
    "tr",
    "transpose",
    "twist",
    "unit_space",
    "zero_space",
    "zeros",
]
