"""Symmetric tensors on the stride primitives. docs/tensors.md is the manual."""

from types import FunctionType

from torch_tensor0.ops._caches import cache_info, clear_caches, set_cache_limit
from torch_tensor0.tensor._backends import _torch_backend
from torch_tensor0.tensor._krylov._arnoldi import ConvergenceError, SolverInfo
from torch_tensor0.tensor._krylov._solvers import eigsolve, exponentiate, linsolve
from torch_tensor0.tensor._maps._diagonal import DiagonalTensorMap, SectorVector
from torch_tensor0.tensor._maps._packed import VectorStorage
from torch_tensor0.tensor._maps._parameter import TensorMapParameter
from torch_tensor0.tensor._maps._sector_dict import SectorDict
from torch_tensor0.tensor._maps._tensor_map import TensorMap
from torch_tensor0.tensor._operations import _gradients
from torch_tensor0.tensor._operations._algebra import (
    allclose,
    equal,
    is_hermitian,
    is_isometric,
    is_positive_definite,
    is_unitary,
    left_solve,
    right_solve,
)
from torch_tensor0.tensor._operations._contractions import (
    contract,
    idx,
    ncon,
    tensor_product,
    tensorcontract,
    tensortrace,
)
from torch_tensor0.tensor._operations._direct_sums import catcodomain, catdomain, injections
from torch_tensor0.tensor._operations._eig import eig_full, eig_trunc, eig_vals
from torch_tensor0.tensor._operations._factorisations import (
    cond,
    eigh_full,
    eigh_trunc,
    eigh_vals,
    left_orth,
    lq_compact,
    qr_compact,
    rank,
    right_orth,
    svd_compact,
    svd_full,
    svd_trunc,
    svd_vals,
)
from torch_tensor0.tensor._operations._functions import (
    add,
    adjoint,
    braid,
    complex,
    diag,
    dot,
    exp,
    flip,
    imag,
    inner,
    insertleftunit,
    insertrightunit,
    inverse,
    is_diagonal,
    norm,
    normalize,
    permute,
    pseudoinverse,
    real,
    removeunit,
    repartition,
    scalar,
    scale,
    sqrt,
    to_dense,
    tr,
    transpose,
    twist,
    zero_like,
)
from torch_tensor0.tensor._operations._null_spaces import left_null, right_null
from torch_tensor0.tensor._operations._polar import left_polar, right_polar
from torch_tensor0.tensor._operations._spectra import entropy, log
from torch_tensor0.tensor._operations._truncation import (
    notrunc,
    truncerror,
    trunclowest,
    truncmultiplets,
    truncrank,
    truncspace,
    trunctol,
)
from torch_tensor0.tensor._planning._structure import storage_dim
from torch_tensor0.tensor._planning._trees import FusionTree
from torch_tensor0.tensor._spaces._hom import HomSpace, hom
from torch_tensor0.tensor._spaces._vector_spaces import (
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
from torch_tensor0.tensor._symmetry._checking import check_sectors
from torch_tensor0.tensor._symmetry._rules import SectorRules
from torch_tensor0.tensor._symmetry._sectors import (
    FermionNumber,
    FermionParity,
    FermionParitySU2Irrep,
    FermionParityU1Irrep,
    FermionParityU1SU2Irrep,
    FibonacciAnyon,
    IsingAnyon,
    SectorType,
    SU2Irrep,
    SU3Irrep,
    Trivial,
    U1Irrep,
    U1SU2Irrep,
    Z2Irrep,
    Z3Irrep,
    Z4Irrep,
    ZNIrrep,
)

diagm = TensorMap.diagm
from_blocks = TensorMap.from_blocks
from_dense = TensorMap.from_dense
identity = TensorMap.identity
isometry = TensorMap.isometry
isomorphism = TensorMap.isomorphism
ones = TensorMap.ones
random_isometry = TensorMap.random_isometry
random_normal = TensorMap.random_normal
unitary = TensorMap.unitary
zeros = TensorMap.zeros
grad, value_and_grad = _gradients.gradient_functions(_torch_backend.TORCH)

__all__ = [
    "ComplexSpace",
    "ConvergenceError",
    "DiagonalTensorMap",
    "ElementarySpace",
    "FermionNumber",
    "FermionParity",
    "FermionParitySU2Irrep",
    "FermionParityU1Irrep",
    "FermionParityU1SU2Irrep",
    "FibonacciAnyon",
    "FusionTree",
    "HomSpace",
    "IsingAnyon",
    "ProductSpace",
    "SU2Irrep",
    "SU3Irrep",
    "SectorDict",
    "SectorRules",
    "SectorType",
    "SectorVector",
    "SolverInfo",
    "TensorMap",
    "TensorMapParameter",
    "Trivial",
    "U1Irrep",
    "U1SU2Irrep",
    "Vect",
    "VectorStorage",
    "Z2Irrep",
    "Z3Irrep",
    "Z4Irrep",
    "ZNIrrep",
    "add",
    "adjoint",
    "allclose",
    "braid",
    "cache_info",
    "catcodomain",
    "catdomain",
    "check_sectors",
    "clear_caches",
    "complex",
    "cond",
    "contract",
    "diag",
    "diagm",
    "dim",
    "direct_sum",
    "dot",
    "eig_full",
    "eig_trunc",
    "eig_vals",
    "eigh_full",
    "eigh_trunc",
    "eigh_vals",
    "eigsolve",
    "entropy",
    "equal",
    "exp",
    "exponentiate",
    "flip",
    "from_blocks",
    "from_dense",
    "fuse",
    "grad",
    "hom",
    "identity",
    "idx",
    "imag",
    "infimum",
    "injections",
    "inner",
    "insertleftunit",
    "insertrightunit",
    "inverse",
    "is_diagonal",
    "is_epimorphic",
    "is_hermitian",
    "is_isometric",
    "is_isomorphic",
    "is_monomorphic",
    "is_positive_definite",
    "is_unitary",
    "isometry",
    "isomorphism",
    "left_null",
    "left_orth",
    "left_polar",
    "left_solve",
    "linsolve",
    "log",
    "lq_compact",
    "ncon",
    "norm",
    "normalize",
    "notrunc",
    "ones",
    "permute",
    "pseudoinverse",
    "qr_compact",
    "random_isometry",
    "random_normal",
    "rank",
    "real",
    "reduced_dim",
    "removeunit",
    "repartition",
    "right_null",
    "right_orth",
    "right_polar",
    "right_solve",
    "scalar",
    "scale",
    "sector_spec",
    "set_cache_limit",
    "space",
    "sqrt",
    "storage_dim",
    "supremum",
    "svd_compact",
    "svd_full",
    "svd_trunc",
    "svd_vals",
    "tensor_product",
    "tensorcontract",
    "tensortrace",
    "to_dense",
    "tr",
    "transpose",
    "truncerror",
    "trunclowest",
    "truncmultiplets",
    "truncrank",
    "truncspace",
    "trunctol",
    "twist",
    "unit_space",
    "unitary",
    "value_and_grad",
    "zero_like",
    "zero_space",
    "zeros",
]

# Pickles name this module, so that the private ones may move.
for _name in __all__:
    if isinstance(globals()[_name], (type, FunctionType)):
        globals()[_name].__module__ = __name__
