"""All that the tensors ask of an array library."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from torch_tensor0.stride._network import Network
from torch_tensor0.tensor._planning._plans import Plan

Array = Any
Shapes = Sequence[tuple[int, ...]]  # Of the blocks of a packed array, in their order.


@dataclass(frozen=True)
class Refusal:
    """Why a derivative is refused. It is NaN wherever the error cannot be raised.

    ``is_sure`` says that every result would be wrong. If not, the array may yet go unused, which only torch's
    backward pass knows, and so only that raises. Nor is it then worth waiting for a GPU.
    """

    message: str
    is_sure: bool


@dataclass(frozen=True)
class Factorisation:
    """A ``method`` of ``Backend.factors``, and the derivative of its factors.

    The three functions take the factors of one block, without the mixing. ``kept`` is None, or for a
    truncation has 1 for each value that stays and 0 for the rest.

    Attributes:
        axes: A word for each factor, with a letter for each axis: r for the block's rows, c for its columns
            and k for the shorter of those. A last factor "kk" is a mixing. See [Mixing] in _matrices.py.
        tangents: ``tangents(backend, change, *factors)`` gives those of the factors and of the mixing. It is
            linear in ``change``, so reverse mode is its transpose.
        guarded: Before the derivative is differentiated in turn, the factors pass through
            ``guarded(backend, kept, *factors)``, which may refuse that.
        is_blurred: ``is_blurred(backend, kept, *factors)`` says whether forward mode is refused for the
            vectors. See [Close values] in _couplings.py.
    """

    method: str
    axes: tuple[str, ...]
    tangents: Callable[..., tuple[Array, ...]]
    guarded: Callable[..., tuple[Array, ...]] = lambda backend, kept, *factors: factors
    is_blurred: Callable[..., Array] | None = None

    @property
    def count(self) -> int:
        """How many factors there are, besides the mixing."""
        return len(self.axes) - (self.axes[-1] == "kk")

    @property
    def vectors(self) -> list[int]:
        """The places among the factors of those that hold vectors."""
        return [place for place, axes in enumerate(self.axes) if axes in ("rk", "kc")]

    def factors(self, backend: "Backend", array: Array, shapes: Shapes, *found: Array) -> tuple[Array, ...]:
        """The packed factors of ``array``, unless already ``found``, and a mixing of zeros if it has one."""
        factors = found or backend.factors(self.method, array, shapes)
        if self.axes[-1] != "kk":
            return factors
        vectors = factors[self.axes.index("rk")]
        return *factors, backend.xp.zeros_like(vectors[..., : sum(min(shape) ** 2 for shape in shapes)])

    def by_block(
        self, backend: "Backend", factors: Sequence[Array], shapes: Shapes
    ) -> list[tuple[Array, ...]]:
        """The factors of each block, from the packed ones or the first few of them. None stays so."""
        sides = [{"r": rows, "c": columns, "k": min(rows, columns)} for rows, columns in shapes]
        unpacked = [
            [None] * len(shapes)
            if factor is None
            else backend.unpacked(factor, [tuple(side[axis] for axis in axes) for side in sides])
            for factor, axes in zip(factors, self.axes, strict=False)
        ]
        return list(zip(*unpacked, strict=True))


def kept_by_block(backend: "Backend", kept: Array | None, shapes: Shapes) -> Sequence[Array | None]:
    """The ``kept`` of a :class:`Factorisation` for each block, from the packed one."""
    return [None] * len(shapes) if kept is None else backend.split(kept, [min(shape) for shape in shapes])


def is_one(factor: Any) -> bool:
    """Whether ``factor`` is the integer 1, by which nothing need be multiplied."""
    return type(factor) is int and factor == 1


@lru_cache(maxsize=32)
def _safe_range(xp: Any, dtype: Any, p: float) -> tuple[float, float]:
    least = float(xp.finfo(dtype).tiny) ** (0.5 / max(p, 2))
    return least, 1 / least


class Backend(ABC):
    """An array library.

    Arrays are ``(*batch, size)`` or ``(*batch, rows, columns)``, and have NumPy's operators and slices.
    """

    name: str
    xp: Any  # A module with the functions that torch and jax.numpy spell alike.
    symbolic_numbers: tuple[type, ...] = ()  # What stands for a Python number while tracing.

    def __init__(self) -> None:
        self.classes: dict[str, Any] = {}  # The containers of its arrays, by kind.

    @abstractmethod
    def is_array(self, value: Any) -> bool: ...

    @abstractmethod
    def is_complex(self, array: Array) -> bool: ...

    @abstractmethod
    def as_array(self, values: Any, dtype: Any = None, device: Any = None) -> Array:
        """``values`` as an array in one of the four dtypes of a map. Integers take the default one."""

    @abstractmethod
    def converted(self, array: Array, *args: Any, **kwargs: Any) -> Array:
        """``array`` as the method ``to`` of a map converts it, given these arguments."""

    @abstractmethod
    def is_readable(self, array: Array) -> bool:
        """Whether ``to_host`` can be called: ``array`` is being neither traced, captured nor mapped."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def cast(self, array: Array, dtype: Any) -> Array: ...

    @abstractmethod
    def conj(self, array: Array) -> Array: ...

    @abstractmethod
    def filled(self, size: int, value: float, like: Array) -> Array:
        """A vector with the dtype and the device of ``like``."""

    @abstractmethod
    def normal(self, key: Any, size: int, dtype: Any, device: Any) -> Array: ...

    @abstractmethod
    def copy(self, array: Array) -> Array: ...

    @abstractmethod
    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]: ...

    @abstractmethod
    def move(self, plan: Plan | None, array: Array) -> Array: ...

    @abstractmethod
    def multiply(self, products: str, left: Array, right: Array) -> Array:
        """The block products that the text ``products`` lists. Dtypes promote and batches broadcast."""

    @abstractmethod
    def inner(self, left: Array, right: Array, weighting: Plan | None = None) -> Array:
        """The sum of ``conj(left) * right`` along the last axis, with the terms scaled by ``weighting``."""

    @abstractmethod
    def combination(self, left: Array, alpha: Any, right: Array, beta: Any) -> Array:
        """``alpha * left + beta * right``, for factors that are numbers or arrays."""

    @abstractmethod
    def unscaled_norm(self, array: Array, p: float) -> Array:
        """The p-norm along the last axis, whose powers may overflow or underflow. Its gradient at 0 is 0."""

    @abstractmethod
    def norm_if_in_range(self, array: Array, p: float, weighting: Plan | None = None) -> Array | None:
        """The unscaled norm, if it is free to look at, and is seen to need no scaling. Otherwise None.

        ``weighting`` scales the squares, and so is only for ``p=2``.
        """

    @abstractmethod
    def in_full_precision(
        self, function: Callable[..., tuple[Array, ...]], *arrays: Array
    ) -> Sequence[Array]:
        """``function(*arrays)``, whose products neither autocast nor JAX's default precision narrows."""

    @abstractmethod
    def factors(self, method: str, array: Array, shapes: Shapes) -> tuple[Array, ...]:
        """The packed factors of one or more blocks, whose entries may be of any size. It has no derivative.

        ``"svd"`` gives the compact U, the values and Vh. ``"eigh"`` gives the values and the vectors, from
        the lower triangles. ``"svd_values"`` and ``"eigh_values"`` give only values. ``"qr"`` gives Q, and
        an R whose diagonal is real and not negative. ``"eig"`` gives the complex values and vectors of
        ``eig_full``, and ``"eig_values"`` only the values.
        """

    @abstractmethod
    def solve(self, matrix: Array, right_side: Array) -> Array:
        """The x for which ``matrix @ x`` is ``right_side``. A singular matrix gives infinities or NaN."""

    @abstractmethod
    def divide_by_upper(self, matrix: Array, upper: Array) -> Array:
        """``matrix`` times the inverse of a triangular one."""

    @abstractmethod
    def matrix_exp(self, matrix: Array) -> Array: ...

    @abstractmethod
    def detach(self, array: Array) -> Array: ...

    @abstractmethod
    def may_differentiate(self, array: Array) -> bool: ...

    @abstractmethod
    def refusing_derivative(self, matrix: Array, is_refused: Array, refusal: Refusal) -> Array:
        """``matrix``, with no derivative for the members of the batch where ``is_refused``."""

    @abstractmethod
    def correcting_gradient(
        self, correction: Callable[..., Any], coupling: Array, turn: Array, mixing: Array, *pairs: Array
    ) -> tuple[Array, Array]:
        """``turn`` and ``mixing`` as they are. See [Close values] in _couplings.py.

        In reverse mode, ``correction(gradient of turn, gradient of mixing, *pairs)`` gives the gradients of
        ``coupling`` and ``turn``. ``pairs`` are the gaps, and which of them are close.
        If none is close, it may be skipped.
        """

    @abstractmethod
    def sylvester(self, matrix: Array, right_side: Array, over_sums: Array) -> Array:
        """The x for which ``matrix @ x + x @ matrix`` is ``right_side``, with derivatives of every order.

        The value of ``matrix`` is diagonal, though its changes need not be. ``over_sums`` is a constant with
        the reciprocal of the sum of each two of its values.
        """

    @abstractmethod
    def implicit(
        self, tangents: Callable[..., tuple[Array, ...]], matrix: Array, constant: Array, *solutions: Array
    ) -> tuple[Array, ...]:
        """The constants ``solutions`` as functions of ``matrix``, with derivatives of every order.

        The first is ``tangents(change of matrix, constant, *solutions)``, which is linear in the change.
        """

    @abstractmethod
    def wants_mixing(self, array: Array) -> bool:
        """Whether a diagonal factor of ``array`` needs a mixing. See [Mixing] in _matrices.py."""

    @abstractmethod
    def may_omit_mixing(self, values: Array) -> bool:
        """Whether a mixing may be left out after all, if these ``values`` are read and are all apart."""

    @abstractmethod
    def factorise(
        self, rule: Factorisation, array: Array, shapes: Shapes, *known: Array
    ) -> tuple[Array, ...]:
        """The packed factors of one or more blocks, with the rule's derivative.

        ``known`` may hold the packed ``kept`` of the rule, and after it the factors that were found for
        ``array`` to choose it, as constants.
        """

    @abstractmethod
    def value_and_grad(
        self, function: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool, allow_int: bool
    ) -> Callable[..., Any]:
        """What ``jax.value_and_grad`` returns, but with gradients in this library's own convention."""

    @abstractmethod
    def steepest_ascent(self, gradient: Array) -> Array:
        """A gradient in this library's convention, as d/d(real part) + i d/d(imaginary part)."""

    @abstractmethod
    def map_containers(self, function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
        """``tree`` with ``function`` applied to each instance of ``kind`` in it."""

    @abstractmethod
    def contract(self, network: Network, operands: list[Array]) -> Array:
        """The packed result of ``network``, from the packed array of each operand."""

    def __repr__(self) -> str:
        return self.name

    def check_conversion(self, array: Array, dtype: Any, is_held: bool, is_complex: bool) -> None:
        if not is_held:
            raise ValueError(
                f"A TensorMap holds float32, float64, complex64 or complex128, not {dtype}. Convert it."
            )
        if self.is_complex(array) and not is_complex:
            raise ValueError(
                f"A TensorMap of {array.dtype} would lose its imaginary part as {dtype}. Use real()."
            )

    def repeat(self, step: Callable[[Any], Any], state: Any, times: int) -> Any:
        for _ in range(times):
            state = step(state)
        return state

    def promoted(self, left: Array, right: Array) -> tuple[Array, Array]:
        if left.dtype == right.dtype:
            return left, right
        dtype = self.xp.promote_types(left.dtype, right.dtype)
        return self.cast(left, dtype), self.cast(right, dtype)

    def unpacked(self, array: Array, shapes: Shapes) -> list[Array]:
        """The blocks of a packed array. They come from one split, whose gradient is one concatenation."""
        runs = self.split(array, [math.prod(shape) for shape in shapes]) if shapes else []
        return [run.reshape((*array.shape[:-1], *shape)) for run, shape in zip(runs, shapes, strict=True)]

    def packed(self, blocks: Iterable[Array], like: Array) -> Array:
        """One or more blocks back to back. They have the batch of the packed array ``like``."""
        batch = like.shape[:-1]
        runs = [block.reshape((*batch, math.prod(block.shape[len(batch) :]))) for block in blocks]
        return runs[0] if len(runs) == 1 else self.xp.concatenate(runs, -1)

    def packed_factors(self, blocks: Sequence[tuple[Array, ...]], like: Array) -> tuple[Array, ...]:
        """Each factor packed, from the factors of each block."""
        return tuple([self.packed(factor, like) for factor in zip(*blocks, strict=True)])

    def adjoint(self, matrix: Array) -> Array:
        return matrix.mT.conj()

    def eye(self, rows: int, columns: int, like: Array) -> Array:
        ones = self.xp.broadcast_to(self.filled(1, 1.0, like), (rows, columns))
        return self.xp.tril(self.xp.triu(ones))

    def diagonal_matrix(self, diagonal: Array, rows: int, columns: int) -> Array:
        padded = self.xp.concatenate([diagonal, self.filled(columns - len(diagonal), 0.0, diagonal)], -1)
        return self.xp.where(self.eye(rows, columns, diagonal) != 0, padded, 0)

    def eps(self, array: Array) -> float:
        return float(self.xp.finfo(array.dtype).eps)

    def largest(self, array: Array) -> Array:
        """The largest modulus along the last axis, or 0 if it is empty."""
        return self.unscaled_norm(self.detach(array), math.inf)

    def safe_range(self, array: Array, p: float) -> tuple[float, float]:
        """The sizes whose squares and p-th powers use at most half of the dtype's range of exponents."""
        return _safe_range(self.xp, array.dtype, p)

    def unit(self, largest: Array, p: float) -> Array:
        """The divisor that brings ``largest`` into the safe range. It is exactly 1 for one that is in it."""
        limits = self.xp.finfo(largest.dtype)
        size = self.xp.clip(largest, float(limits.tiny), 1 / float(limits.tiny))
        return size / self.xp.clip(size, *self.safe_range(largest, p))

    def vector_norm(self, array: Array, p: float) -> Array:
        """The p-norm along the last axis, over the whole range of the dtype. Its gradient at 0 is 0."""
        if p == math.inf:
            return self.unscaled_norm(array, p)
        if (norm := self.norm_if_in_range(array, p)) is not None:
            return norm
        unit = self.unit(self.largest(array), p)
        return self.unscaled_norm(array / unit[..., None], p) * unit

    def root_of_powers(self, array: Array, p: float) -> Array:
        """The unscaled norm for a finite ``p``, by an ordinary sum."""
        xp = self.xp
        if p == 2:
            total = self.inner(array, array).real
        else:
            total = xp.where(array == 0, 0, abs(xp.where(array == 0, 1, array)) ** p).sum(-1)
        return xp.where(total == 0, 0, xp.where(total == 0, 1, total) ** (1 / p))

    def quotient(self, numerator: Any, divisor: Array) -> Array:
        """``numerator / divisor``. Its derivative forms no square of the divisor, which could leave range."""
        if not self.may_differentiate(divisor):
            return numerator / divisor
        # XLA would turn a quotient of quotients into one of products.
        factor = 1 / self.unit(abs(self.detach(divisor)), 4)
        return (numerator * factor) / (divisor * factor)

    def divide(self, array: Array, divisor: Any) -> Array:
        """A packed array over a number, or over an array of its own scale such as its norm."""
        return array / divisor

    def reciprocal(self, array: Array, is_kept: Array) -> Array:
        """``1 / array`` where ``is_kept``, and elsewhere 0 with a finite derivative."""
        return self.xp.where(is_kept, 1 / self.xp.where(is_kept, array, 1), 0)
