"""All that the Krylov solvers ask of an array library.

A solver is a loop over flat vectors, whose decisions are made by NumPy functions of a small matrix. An engine
runs that loop in Python, or stages it with those functions as callbacks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from torch_tensor0.tensor._backends._backend import Array, Backend

Operator = Callable[[Array], Array]
Arrays = tuple[Array, ...]
# Orthonormal vectors in the rows of one array, and a table whose row j expands the image of vector j in them.
Basis = Any
# It takes an engine, an operator and a right side, and whether a failure gives NaN in place of an error.
Inverter = Callable[["Engine", Operator, Array, bool], Array]
State = TypeVar("State")


class Problem(ABC):
    """What to solve for. Its methods get every array as an argument, so that JAX may trace them again."""

    @abstractmethod
    def solve(self, engine: "Engine", apply: Operator, inputs: Arrays) -> tuple[Arrays, Any]:
        """The results and a report, which has no derivative. Nothing here is differentiated."""


class ImplicitProblem(Problem):
    """A problem whose results are differentiated through the equations that they satisfy."""

    @abstractmethod
    def check_derivative(self, report: Any) -> float:
        """Raises, on the host, if the results are too far from a solution to have its derivative.

        Otherwise it gives 1, for ``Engine.checked``.
        """

    @abstractmethod
    def residual(self, engine: "Engine", apply: Operator, inputs: Arrays, results: Arrays) -> Array:
        """The side of the equations that depends on the operator and the inputs."""

    @abstractmethod
    def tangents(
        self, engine: "Engine", apply: Operator, results: Arrays, report: Any, change: Array
    ) -> Arrays:
        """The changes of the results, which are linear in the ``change`` of the residual."""


class ReplayedProblem(Problem):
    """A problem whose results are differentiated by computing them again from differentiable steps."""

    @abstractmethod
    def replay(self, engine: "Engine", apply: Operator, inputs: Arrays) -> Arrays: ...


class Engine(ABC):
    """An array library's loops, bases and derivatives. The loops here run in Python."""

    backend: Backend

    def loop(self, goes_on: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
        while goes_on(state):
            state = step(state)
        return state

    def count(self, start: Any, stop: Any, step: Callable[[Any, State], State], state: State) -> State:
        for index in range(start, stop):
            state = step(index, state)
        return state

    def when(self, condition: Any, step: Callable[[State], State], state: State) -> State:
        return step(state) if condition else state

    def repeat(self, times: Any, most: int, step: Callable[[State], State], state: State) -> State:
        """``step``, at ``most`` so many ``times``. Unlike the other loops, it can be differentiated."""
        return self.count(0, times, lambda _, state: step(state), state)

    @abstractmethod
    def require_readable(self, caller: str, array: Array) -> None:
        """Raises if no decision could be made from the values of ``array``."""

    @abstractmethod
    def on_host(self, function: Callable[..., State], like: State, *arguments: Any) -> State:
        """``function`` of the arguments as NumPy arrays and numbers.

        The result has the fields of ``like``. Its arrays may be smaller, and then count as padded with zeros.
        """

    def number(self, value: Any, like: Array) -> Any:
        """A real number from ``on_host``, as a factor that does not widen ``like``."""
        return value

    def checked(self, array: Array, factor: Callable[..., float], *arguments: Any) -> Array:
        """``array`` times ``factor(*arguments)``, which runs on the host and gives 1 if all is well.

        The product keeps a compiler from dropping a check that raises.
        """
        return array * self.number(self.on_host(factor, 1.0, *arguments), array)

    @abstractmethod
    def from_host(self, values: Any, dtype: Any, like: Array) -> Array:
        """A result of ``on_host`` as an array on the device of ``like``."""

    @abstractmethod
    def scalar(self, array: Array) -> Any:
        """A 0-d array in the form in which arithmetic is cheapest, without waiting for a device."""

    @abstractmethod
    def random(self, seed: Any, like: Array) -> Array:
        """A normal vector that leaves the user's generators alone."""

    @abstractmethod
    def new_basis(self, steps: int, start: Array) -> Basis:
        """A basis of one unit vector, with room for ``steps`` more."""

    @abstractmethod
    def vector(self, basis: Basis, index: Any) -> Array: ...

    @abstractmethod
    def appended(self, basis: Basis, last: Any, vector: Array, is_local: Any) -> Basis:
        """``basis`` with ``vector`` made orthonormal to those up to ``last``, and put after them.

        Gram-Schmidt runs twice. If ``is_local``, the first run takes only the last two vectors, as Lanczos
        does. A vector of which nothing is left stays zero.
        """

    @abstractmethod
    def table(self, basis: Basis) -> Array: ...

    @abstractmethod
    def combined(self, weights: Any, basis: Basis) -> Array:
        """The sums of the vectors of ``basis`` that a vector or matrix from the host asks for."""

    @abstractmethod
    def restarted(self, weights: Any, basis: Basis) -> Basis:
        """``basis`` with its first vectors replaced by ``combined(weights, basis)``."""

    @abstractmethod
    def solved(self, problem: Problem, apply: Operator, inputs: Arrays, image: Array) -> tuple[Arrays, Any]:
        """``problem.solve``, with derivatives in the inputs and in all that ``apply`` captures.

        ``image`` came from ``apply``, and so shows whether that captures anything differentiated.
        """

    @abstractmethod
    def inverse(self, invert: Inverter, apply: Operator, change: Array, may_go_unused: bool = False) -> Array:
        """The inverse of ``apply`` on a ``change``, for ``ImplicitProblem.tangents``."""


ENGINES: list[Engine] = []
