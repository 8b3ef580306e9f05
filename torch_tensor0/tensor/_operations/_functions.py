"""The methods of maps, as functions."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._maps._block_vector import as_map
from torch_tensor0.tensor._maps._leg_moves import Legs, Permutation
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap

Map = TypeVar("Map", bound=BlockMap)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _described_by_its_method(function: _Function) -> _Function:
    function.__doc__ = getattr(TensorMap, function.__name__).__doc__
    return function


@_described_by_its_method
def zero_like(tensor: Map) -> Map:
    return as_map("zero_like", tensor).zero_like()


@_described_by_its_method
def adjoint(tensor: Map) -> Map:
    return as_map("adjoint", tensor).adjoint()


@_described_by_its_method
def conj(tensor: BlockMap) -> TensorMap:
    return as_map("conj", tensor).conj()


@_described_by_its_method
def real(tensor: Map) -> Map:
    return as_map("real", tensor).real()


@_described_by_its_method
def imag(tensor: Map) -> Map:
    return as_map("imag", tensor).imag()


@_described_by_its_method
def complex(tensor: Map) -> Map:
    return as_map("complex", tensor).complex()


@_described_by_its_method
def inverse(tensor: Map) -> Map:
    return as_map("inverse", tensor).inverse()


@_described_by_its_method
def exp(tensor: Map) -> Map:
    return as_map("exp", tensor).exp()


@_described_by_its_method
def sqrt(tensor: Map) -> Map:
    return as_map("sqrt", tensor).sqrt()


@_described_by_its_method
def tr(tensor: BlockMap) -> Array:
    return as_map("tr", tensor).tr()


@_described_by_its_method
def scalar(tensor: BlockMap) -> Array:
    return as_map("scalar", tensor).scalar()


@_described_by_its_method
def to_dense(tensor: BlockMap) -> Array:
    return as_map("to_dense", tensor).to_dense()


@_described_by_its_method
def is_diagonal(tensor: BlockMap) -> Array:
    return as_map("is_diagonal", tensor).is_diagonal()


@_described_by_its_method
def diag(tensor: BlockMap) -> Any:
    return as_map("diag", tensor).diag()


@_described_by_its_method
def scale(tensor: Map, alpha: Any) -> Map:
    return as_map("scale", tensor).scale(alpha)


@_described_by_its_method
def norm(tensor: BlockMap, p: float = 2) -> Array:
    return as_map("norm", tensor).norm(p)


@_described_by_its_method
def normalize(tensor: Map, p: float = 2) -> Map:
    return as_map("normalize", tensor).normalize(p)


@_described_by_its_method
def pseudoinverse(tensor: Map, *, atol: float = 0.0, rtol: float | None = None) -> Map:
    return as_map("pseudoinverse", tensor).pseudoinverse(atol=atol, rtol=rtol)


@_described_by_its_method
def permute(tensor: BlockMap, p: Permutation) -> TensorMap:
    return as_map("permute", tensor).permute(p)


@_described_by_its_method
def braid(tensor: BlockMap, p: Permutation, levels: Iterable[int]) -> TensorMap:
    return as_map("braid", tensor).braid(p, levels)


@_described_by_its_method
def transpose(tensor: BlockMap, p: Permutation | None = None) -> TensorMap:
    return as_map("transpose", tensor).transpose(p)


@_described_by_its_method
def repartition(tensor: BlockMap, nout: int, nin: int | None = None) -> TensorMap:
    return as_map("repartition", tensor).repartition(nout, nin)


@_described_by_its_method
def twist(tensor: BlockMap, indices: Legs, inv: bool = False) -> TensorMap:
    return as_map("twist", tensor).twist(indices, inv)


@_described_by_its_method
def flip(tensor: BlockMap, indices: Legs, inv: bool = False) -> TensorMap:
    return as_map("flip", tensor).flip(indices, inv)


@_described_by_its_method
def insertleftunit(tensor: BlockMap, position: int | None = None, *, dual: bool = False) -> TensorMap:
    return as_map("insertleftunit", tensor).insertleftunit(position, dual=dual)


@_described_by_its_method
def insertrightunit(tensor: BlockMap, position: int | None = None, *, dual: bool = False) -> TensorMap:
    return as_map("insertrightunit", tensor).insertrightunit(position, dual=dual)


@_described_by_its_method
def removeunit(tensor: BlockMap, index: int) -> TensorMap:
    return as_map("removeunit", tensor).removeunit(index)


def add(t1: BlockMap, t2: BlockMap, alpha: Any = 1, beta: Any = 1) -> Any:
    """The map ``alpha * t1 + beta * t2``, for two maps of one space."""
    return as_map("add", t1).add(t2, alpha, beta)


def inner(t1: BlockMap, t2: BlockMap) -> Array:
    """The inner product ``vdot(dense(t1), dense(t2))`` of two maps of one space, as a 0-d array."""
    return as_map("inner", t1).inner(t2)


dot = inner
