"""Comparisons, tests of maps, and linear systems.

A test gives a 0-d array, so it reads nothing on the host.
"""

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import BlockMap, as_map, check_tolerances
from torch_tensor0.tensor._maps._tensor_map import TensorMap
from torch_tensor0.tensor._operations._factorisations import eigh_vals
from torch_tensor0.tensor._spaces._hom import require_same_legs, require_square


def _false(tensor: BlockMap) -> Array:
    return (tensor._data[..., :0] == 0).any(-1)


@operation
def equal(t1: BlockMap, t2: BlockMap) -> Array:
    """Whether spaces, dtypes and values are the same."""
    if as_map("equal", t1).space != as_map("equal", t2, t1).space or t1.dtype != t2.dtype:
        return _false(t1)
    return (t1.to_tensor_map()._data == t2.to_tensor_map()._data).all(-1)


@operation
def allclose(t1: BlockMap, t2: BlockMap, *, rtol: float, atol: float) -> Array:
    """Whether the spaces are the same, and each packed entry is within ``atol + rtol * abs(that of t2)``."""
    check_tolerances("allclose", atol, rtol)
    if as_map("allclose", t1).space != as_map("allclose", t2, t1).space:
        return _false(t1)
    first, second = t1.to_tensor_map()._data, t2.to_tensor_map()._data
    gaps = abs(first - second)
    return ((first == second) | ((gaps <= atol + rtol * abs(second)) & t1._backend.xp.isfinite(gaps))).all(-1)


@operation
def is_hermitian(tensor: BlockMap, *, atol: float = 0.0, rtol: float = 0.0) -> Array:
    require_square("is_hermitian", as_map("is_hermitian", tensor).space)
    return allclose(tensor, tensor.to_tensor_map().adjoint(), rtol=rtol, atol=atol)


@operation
def is_isometric(tensor: BlockMap, *, side: str = "left", atol: float = 0.0, rtol: float = 0.0) -> Array:
    """Whether ``tensor.adjoint() @ tensor`` is the identity, or on the ``"right"`` the other product."""
    if side not in ("left", "right"):
        raise ValueError(f"is_isometric: side must be 'left' or 'right', got {side!r}.")
    full = as_map("is_isometric", tensor).to_tensor_map()
    product = full.adjoint() @ full if side == "left" else full @ full.adjoint()
    return allclose(product, full._eye(product.space, full._data), rtol=rtol, atol=atol)


@operation
def is_unitary(tensor: BlockMap, *, atol: float = 0.0, rtol: float = 0.0) -> Array:
    left, right = (is_isometric(tensor, side=side, atol=atol, rtol=rtol) for side in ("left", "right"))
    return left & right


@operation
def is_positive_definite(tensor: BlockMap, *, atol: float = 0.0, rtol: float = 0.0) -> Array:
    """Whether it is Hermitian, and every eigenvalue is above ``max(atol, rtol * largest)``."""
    require_square("is_positive_definite", as_map("is_positive_definite", tensor).space)
    values = eigh_vals(tensor.detach())._data
    cut = tensor._cut("is_positive_definite", atol, rtol, tensor._backend.largest(values))
    return is_hermitian(tensor, atol=atol, rtol=rtol) & (values > cut).all(-1)


@operation
def left_solve(operator: BlockMap, rhs: BlockMap) -> TensorMap:
    """The x for which ``operator @ x`` is ``rhs``."""
    first, second = (as_map("left_solve", tensor).codomain for tensor in (operator, rhs))
    require_same_legs("left_solve", first, second, ("the codomain of operator", "the codomain of rhs"))
    return operator.to_tensor_map()._solve("left_solve", rhs)


@operation
def right_solve(lhs: BlockMap, operator: BlockMap) -> TensorMap:
    """The x for which ``x @ operator`` is ``lhs``."""
    first, second = (as_map("right_solve", tensor).domain for tensor in (lhs, operator))
    require_same_legs("right_solve", first, second, ("the domain of lhs", "the domain of operator"))
    return operator.to_tensor_map().adjoint()._solve("right_solve", lhs.to_tensor_map().adjoint()).adjoint()
