"""Comparisons, tests of maps, and linear systems.

A test gives a 0-d array, so it reads nothing on the host.
"""

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import as_map, check_tolerances, cutoff
from torch_tensor0.tensor._maps._packed import backend_of, data_of
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap, eye_map, solution
from torch_tensor0.tensor._operations._factorisations import eigh_vals
from torch_tensor0.tensor._spaces._hom import require_same_legs, require_square


def _false(tensor: BlockMap) -> Array:
    return (data_of(tensor)[..., :0] == 0).any(-1)


@operation
def equal(t1: BlockMap, t2: BlockMap) -> Array:
    """Whether two maps have the same space, dtype and values, as a 0-d array."""
    if as_map("equal", t1).space != as_map("equal", t2, t1).space or t1.dtype != t2.dtype:
        return _false(t1)
    return (data_of(t1.to_tensor_map()) == data_of(t2.to_tensor_map())).all(-1)


@operation
def allclose(t1: BlockMap, t2: BlockMap, *, rtol: float, atol: float) -> Array:
    """Whether two maps have the same space and nearly the same values, as a 0-d array.

    Each packed entry ``x`` of ``t1`` must be within ``atol + rtol * abs(y)`` of the entry ``y`` of ``t2``.
    """
    check_tolerances("allclose", atol, rtol)
    if as_map("allclose", t1).space != as_map("allclose", t2, t1).space:
        return _false(t1)
    first, second = data_of(t1.to_tensor_map()), data_of(t2.to_tensor_map())
    gaps = abs(first - second)
    is_near = (gaps <= atol + rtol * abs(second)) & backend_of(t1).xp.isfinite(gaps)
    return ((first == second) | is_near).all(-1)


@operation
def is_hermitian(tensor: BlockMap, *, atol: float = 0.0, rtol: float = 0.0) -> Array:
    """Whether a map from a space to itself is :func:`allclose` to its adjoint, as a 0-d array."""
    require_square("is_hermitian", as_map("is_hermitian", tensor).space)
    return allclose(tensor, tensor.to_tensor_map().adjoint(), rtol=rtol, atol=atol)


@operation
def is_isometric(tensor: BlockMap, *, side: str = "left", atol: float = 0.0, rtol: float = 0.0) -> Array:
    """Whether ``tensor.adjoint() @ tensor`` is :func:`allclose` to the identity, as a 0-d array.

    With ``side="right"``, the product is ``tensor @ tensor.adjoint()``.
    """
    if side not in ("left", "right"):
        raise ValueError(f"is_isometric: side must be 'left' or 'right', got {side!r}.")
    full = as_map("is_isometric", tensor).to_tensor_map()
    product = full.adjoint() @ full if side == "left" else full @ full.adjoint()
    return allclose(product, eye_map(backend_of(full), product.space, data_of(full)), rtol=rtol, atol=atol)


@operation
def is_unitary(tensor: BlockMap, *, atol: float = 0.0, rtol: float = 0.0) -> Array:
    """Whether both products of a map and its adjoint are :func:`allclose` to identities, as a 0-d array."""
    left, right = (is_isometric(tensor, side=side, atol=atol, rtol=rtol) for side in ("left", "right"))
    return left & right


@operation
def is_positive_definite(tensor: BlockMap, *, atol: float = 0.0, rtol: float = 0.0) -> Array:
    """Whether a map is Hermitian with every eigenvalue above ``max(atol, rtol * largest)``.

    The tolerances also go to :func:`is_hermitian`. The result is a 0-d array.
    """
    require_square("is_positive_definite", as_map("is_positive_definite", tensor).space)
    values = data_of(eigh_vals(tensor.detach()))
    cut = cutoff("is_positive_definite", tensor, atol, rtol, backend_of(tensor).largest(values))
    return is_hermitian(tensor, atol=atol, rtol=rtol) & (values > cut).all(-1)


@operation
def left_solve(operator: BlockMap, rhs: BlockMap) -> TensorMap:
    """The map ``x`` for which ``operator @ x`` is ``rhs``. A singular block gives infinities or NaN."""
    first, second = (as_map("left_solve", tensor).codomain for tensor in (operator, rhs))
    require_same_legs("left_solve", first, second, ("the codomain of operator", "the codomain of rhs"))
    return solution("left_solve", operator.to_tensor_map(), rhs)


@operation
def right_solve(lhs: BlockMap, operator: BlockMap) -> TensorMap:
    """The map ``x`` for which ``x @ operator`` is ``lhs``. A singular block gives infinities or NaN."""
    first, second = (as_map("right_solve", tensor).domain for tensor in (lhs, operator))
    require_same_legs("right_solve", first, second, ("the domain of lhs", "the domain of operator"))
    return solution(
        "right_solve", operator.to_tensor_map().adjoint(), lhs.to_tensor_map().adjoint()
    ).adjoint()
