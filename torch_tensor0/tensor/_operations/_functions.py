"""The methods of maps, as functions. Each is described at its method."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._maps._block_vector import BlockMap, Legs, Permutation, as_map
from torch_tensor0.tensor._maps._tensor_map import TensorMap

Map = TypeVar("Map", bound=BlockMap)


def zero_like(tensor: Map) -> Map:
    return as_map("zero_like", tensor).zero_like()


def adjoint(tensor: Map) -> Map:
    return as_map("adjoint", tensor).adjoint()


def real(tensor: Map) -> Map:
    return as_map("real", tensor).real()


def imag(tensor: Map) -> Map:
    return as_map("imag", tensor).imag()


def complex(tensor: Map) -> Map:
    return as_map("complex", tensor).complex()


def inverse(tensor: Map) -> Map:
    return as_map("inverse", tensor).inverse()


def exp(tensor: Map) -> Map:
    return as_map("exp", tensor).exp()


def sqrt(tensor: Map) -> Map:
    return as_map("sqrt", tensor).sqrt()


def tr(tensor: BlockMap) -> Array:
    return as_map("tr", tensor).tr()


def scalar(tensor: BlockMap) -> Array:
    return as_map("scalar", tensor).scalar()


def to_dense(tensor: BlockMap) -> Array:
    return as_map("to_dense", tensor).to_dense()


def is_diagonal(tensor: BlockMap) -> Array:
    return as_map("is_diagonal", tensor).is_diagonal()


def diag(tensor: BlockMap) -> Any:
    return as_map("diag", tensor).diag()


def scale(tensor: Map, alpha: Any) -> Map:
    return as_map("scale", tensor).scale(alpha)


def norm(tensor: BlockMap, p: float = 2) -> Array:
    return as_map("norm", tensor).norm(p)


def normalize(tensor: Map, p: float = 2) -> Map:
    return as_map("normalize", tensor).normalize(p)


def pseudoinverse(tensor: Map, *, atol: float = 0.0, rtol: float | None = None) -> Map:
    return as_map("pseudoinverse", tensor).pseudoinverse(atol=atol, rtol=rtol)


def permute(tensor: BlockMap, p: Permutation) -> TensorMap:
    return as_map("permute", tensor).permute(p)


def braid(tensor: BlockMap, p: Permutation, levels: Iterable[int]) -> TensorMap:
    return as_map("braid", tensor).braid(p, levels)


def transpose(tensor: BlockMap, p: Permutation | None = None) -> TensorMap:
    return as_map("transpose", tensor).transpose(p)


def repartition(tensor: BlockMap, nout: int, nin: int | None = None) -> TensorMap:
    return as_map("repartition", tensor).repartition(nout, nin)


def twist(tensor: BlockMap, indices: Legs, inv: bool = False) -> TensorMap:
    return as_map("twist", tensor).twist(indices, inv)


def flip(tensor: BlockMap, indices: Legs, inv: bool = False) -> TensorMap:
    return as_map("flip", tensor).flip(indices, inv)


def insertleftunit(tensor: BlockMap, position: int | None = None, *, dual: bool = False) -> TensorMap:
    return as_map("insertleftunit", tensor).insertleftunit(position, dual=dual)


def insertrightunit(tensor: BlockMap, position: int | None = None, *, dual: bool = False) -> TensorMap:
    return as_map("insertrightunit", tensor).insertrightunit(position, dual=dual)


def removeunit(tensor: BlockMap, index: int) -> TensorMap:
    return as_map("removeunit", tensor).removeunit(index)


def add(t1: BlockMap, t2: BlockMap, alpha: Any = 1, beta: Any = 1) -> Any:
    return as_map("add", t1).add(t2, alpha, beta)


def inner(t1: BlockMap, t2: BlockMap) -> Array:
    return as_map("inner", t1).inner(t2)


dot = inner
