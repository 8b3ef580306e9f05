"""What the solvers share: their options and reports, and the Arnoldi relation ``A V = V H + beta v e'``."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._krylov._engine import Basis, Engine, Operator

_LONGEST_BASIS = 4096
_MOST_CYCLES = 500_000  # The count of applications then fits 32 bits.
_BREAKDOWN = 32  # A remainder of so many roundings of the operator is no new direction.
_BEST_GAIN = math.log(30)  # A step seldom divides an error by more.
SEED = 0x4B72796C  # Far from the seeds of users' start vectors, which a random vector must not repeat.


class ConvergenceError(RuntimeError):
    """A Krylov solver, or the solve for one of its derivatives, did not reach its tolerance."""


class SolverInfo(NamedTuple):
    """How a Krylov solver ended. The fields are Python numbers in torch, and 0-d arrays in JAX.

    Attributes:
        converged: Whether the tolerance was reached.
        residual: The relative error that was compared with ``tol``. For several eigenpairs, the largest.
        applications: How many times the operator was applied.
        cycles: How many cycles were run.
    """

    converged: Any
    residual: Any
    applications: Any
    cycles: Any


class Options(NamedTuple):
    """The checked keywords of a solver, and the limits of its dtype."""

    caller: str
    hermitian: bool
    tol: float
    steps: int  # Of a cycle: krylovdim, or the dimension if that is less.
    maxiter: int
    must_converge: bool
    dimension: int
    eps: float
    tiny: float
    is_complex: bool

    def zeros(self, *shape: int) -> np.ndarray:
        return np.zeros(shape, complex if self.is_complex else float)


def checked_options(
    caller: str,
    backend: Backend,
    vector: Array,
    *,
    tol: Any,
    krylovdim: Any,
    maxiter: Any,
    hermitian: bool,
    must_converge: bool,
) -> Options:
    limits = backend.xp.finfo(vector.dtype)
    eps = float(limits.eps)
    if tol is None:
        tol = eps ** (2 / 3)
    elif not (isinstance(tol, (float, numbers.Real)) and 0 <= float(tol) < math.inf):
        raise ValueError(f"{caller}: tol must be a finite number that is not negative, or None, got {tol!r}.")
    dimension = vector.shape[0]
    return Options(
        caller=caller,
        hermitian=bool(hermitian),
        tol=float(tol),
        steps=max(1, min(as_int_within(f"{caller}: krylovdim", krylovdim, 1, _LONGEST_BASIS), dimension)),
        maxiter=as_int_within(f"{caller}: maxiter", maxiter, 1, _MOST_CYCLES),
        must_converge=bool(must_converge),
        dimension=dimension,
        eps=eps,
        tiny=float(limits.tiny),
        is_complex=backend.is_complex(vector),
    )


def not_converged(options: Options, info: SolverInfo, detail: str = "") -> ConvergenceError:
    return ConvergenceError(
        f"{options.caller} did not converge in {info.cycles} cycles and {info.applications} applications: "
        f"the residual is {info.residual:.3g}, and tol is {options.tol:.3g}. {detail}Raise maxiter, "
        "krylovdim or tol, or pass must_converge=False for the best so far."
    )


def not_finite(options: Options) -> ValueError:
    zero = "x0 is zero, or " if options.caller == "eigsolve" else ""
    return ValueError(
        f"{options.caller}: {zero}the given vector or a result of function has NaN or infinity, or the "
        "operator is so large that its square overflows. Check the vector and the operator."
    )


def require_solution(options: Options, info: SolverInfo) -> float:
    if not (info.converged or info.residual <= options.eps**0.5):
        raise ConvergenceError(
            f"{options.caller}: a result that has not converged has no implicit derivative, and the residual "
            f"is {info.residual:.3g}. Raise maxiter or krylovdim, or detach the result."
        )
    return 1.0


def begun(engine: Engine, options: Options, start: Array, image: Array) -> Basis:
    """A basis after its first step, from a unit vector and its image."""
    return engine.appended(engine.new_basis(options.steps, start), 0, image, False)


def extended(
    engine: Engine, options: Options, apply: Operator, basis: Basis, kept: Any, start: Any, stop: Any
) -> Basis:
    """``basis`` after the steps from ``start`` to ``stop``, in a cycle that began at step ``kept``."""

    def step(index: Any, basis: Basis) -> Basis:
        is_local = options.hermitian and index > kept
        return engine.appended(basis, index, apply(engine.vector(basis, index)), is_local)

    return engine.count(start, stop, step, basis)


def first_stop(options: Options, kept: int = 0) -> int:
    """The step of a cycle's first test. One step from a null vector would not show the operator's scale."""
    return options.steps if options.tol == 0 else min(options.steps, kept + 2)


def next_stop(options: Options, size: int, error: float, target: float, pace: float = math.inf) -> int:
    """The first step at which ``error`` is likely to have fallen to ``target``, and so worth a test.

    ``pace`` is by how much the logarithm of the error has fallen in a step so far. It may yet double.
    """
    if not (target > 0 and error < math.inf):
        return options.steps
    needed = (math.log(error) - math.log(target)) / min(_BEST_GAIN, 2 * pace) if error > target else 1
    return min(options.steps, size + math.ceil(needed))


class Projection(NamedTuple):
    """The operator on the first ``size`` vectors of a basis."""

    matrix: np.ndarray  # H, with beta in a further row.
    size: int
    scale: float  # A lower bound on the norm of the operator.
    is_invariant: bool  # If so, later vectors of the basis are rounding noise.


def projection(options: Options, matrix: np.ndarray, kept: int, scale: float = 0.0) -> Projection:
    """The checked Arnoldi ``matrix``, cut at the first breakdown from step ``kept`` on."""
    largest = float(abs(matrix).max())
    if not largest < math.inf:
        raise not_finite(options)
    scale = max(scale, largest)
    if 0 < scale < options.tiny**0.5 / options.eps:
        raise ValueError(
            f"{options.caller}: the operator is of size {scale:.3g}, whose square underflows. Scale it."
        )
    noise = _BREAKDOWN * options.eps * scale
    size = matrix.shape[1]
    for step, beta in enumerate(matrix.diagonal(-1).real.tolist()[kept:], kept + 1):
        if beta <= noise:
            return Projection(matrix[: step + 1, :step], step, scale, True)
    return Projection(matrix, size, scale, size == options.dimension)


def arnoldi_matrix(options: Options, table: np.ndarray, stop: int) -> np.ndarray:
    """The first ``stop`` columns of H, in double precision."""
    return table[:stop, : stop + 1].T.astype(complex if options.is_complex else float)


def require_hermitian(options: Options, square: np.ndarray, scale: float, harmless: float = 0.0) -> None:
    """Refuses a projected operator whose asymmetry is more than rounding, and more than ``harmless``."""
    asymmetry = abs(square - square.T.conj()).max()
    if asymmetry > max(options.eps**0.5 * scale, harmless):
        raise ValueError(
            f"{options.caller}: hermitian=True, but <x, f(y)> and <f(x), y> differ by "
            f"{asymmetry / scale:.3g} of the operator's size. Check that function is linear and Hermitian, "
            "or pass hermitian=False."
        )
