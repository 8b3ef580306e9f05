"""A user's function of maps or arrays, as an operator on flat vectors with the ordinary inner product."""

from collections.abc import Callable
from typing import Any

from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._krylov._engine import ENGINES, Engine, Operator
from torch_tensor0.tensor._maps._packed import backend_of, new_container
from torch_tensor0.tensor._maps._tensor_map import BlockMap, whole_of
from torch_tensor0.tensor._planning import _plans
from torch_tensor0.tensor._spaces._hom import require_same_space


def _engine_of(caller: str, name: str, value: Any) -> Engine:
    for engine in ENGINES:
        if engine.backend.is_array(value) or (
            isinstance(value, BlockMap) and backend_of(value) is engine.backend
        ):
            return engine
    raise TypeError(
        f"{caller}: {name} must be a TensorMap, a torch.Tensor or, with torch_tensor0.jax.tensor, a "
        f"jax.Array. Got {type(value).__name__}: convert it."
    )


class Coordinates:
    """Orthonormal coordinates for the maps or arrays that are like ``example``, whose own are ``vector``.

    A block of a map is multiplied by the root of its quantum dimension.
    """

    def __init__(self, caller: str, name: str, example: Any) -> None:
        self.caller, self.name = caller, name
        self.engine = _engine_of(caller, name, example)
        self.backend = backend = self.engine.backend
        self.space = example.space if isinstance(example, BlockMap) else None
        self.weights = None
        if self.space is None:
            example = backend.as_array(example)
            self.shape = example.shape
        else:
            data = whole_of(example)
            self.shape = data.shape[-1:]
            if (plan := _plans.weighting(self.space, 0.5)) is not None:
                self.weights = backend.move(plan, backend.filled(data.shape[-1], 1.0, data.real))
        self.vector = self.flattened(name, example)

    def flattened(self, name: str, value: Any) -> Array:
        if self.space is None:
            data = value
        elif isinstance(value, BlockMap):
            if value.space is not self.space:
                require_same_space(f"{self.caller}: {name}", self.space, value.space)
            data = whole_of(value)
        else:
            data = None
        if not self.backend.is_array(data):
            kind = "array" if self.space is None else "TensorMap"
            raise TypeError(
                f"{self.caller}: {name} must be a {self.backend.name} {kind}, as {self.name} is, got "
                f"{type(value).__name__}."
            )
        if data.shape != self.shape:
            raise ValueError(
                f"{self.caller}: {name} has shape {tuple(data.shape)}, but must have {tuple(self.shape)}."
            )
        if self.space is None:
            return data.reshape(-1)
        return data if self.weights is None else data * self.weights

    def restored(self, vector: Array) -> Any:
        if self.space is None:
            return vector.reshape(self.shape)
        data = vector if self.weights is None else vector / self.weights
        return new_container(self.backend, "TensorMap", self.space, data)

    def operator(self, function: Callable[[Any], Any], start: Array) -> tuple[Operator, Array, Array]:
        """``function`` on flat vectors, ``start`` in the dtype of its results, and the image of that."""
        if not callable(function):
            raise TypeError(
                f"{self.caller}: function must be callable, got {type(function).__name__}. For a matrix, "
                "pass lambda x: matrix @ x."
            )
        backend = self.backend

        def apply(vector: Array) -> Array:
            image = self.flattened("the result of function", function(self.restored(vector)))
            return image if image.dtype == vector.dtype else self._widened(image, vector)

        image = apply(backend.copy(start))
        self.engine.require_readable(self.caller, image)
        return apply, backend.promoted(start, image)[0], image

    def _widened(self, image: Array, vector: Array) -> Array:
        if self.backend.eps(image) > self.backend.eps(vector):
            raise TypeError(
                f"{self.caller}: function takes {vector.dtype} and gives {image.dtype}, which has fewer "
                f"digits. Convert {self.name} to that precision."
            )
        return self.backend.promoted(image, vector)[0]


def normalised(backend: Backend, vector: Array) -> tuple[Array, Array]:
    """The direction of ``vector`` and its norm. Zero stays zero."""
    norm = backend.vector_norm(vector, 2)
    return vector / (norm + (norm == 0)), norm


def complex_dtype(backend: Backend, array: Array) -> Any:
    return backend.xp.promote_types(array.dtype, backend.xp.complex64)


def on_complex_vectors(apply: Operator) -> Operator:
    """A real operator, extended. The user's function need not take complex vectors."""
    return lambda vector: apply(vector.real + 0) + 1j * apply(vector.imag + 0)
