"""The public Krylov solvers: their arguments and their results."""

import numbers
from collections.abc import Callable
from typing import Any

from torch_tensor0.ops._arguments import as_int
from torch_tensor0.tensor._backends._backend import Array, Backend
from torch_tensor0.tensor._compiling import breaks_graph
from torch_tensor0.tensor._krylov._arnoldi import Options, SolverInfo, checked_options
from torch_tensor0.tensor._krylov._eigenvalues import Eigenproblem
from torch_tensor0.tensor._krylov._engine import ENGINES, Operator
from torch_tensor0.tensor._krylov._exponential import Evolution
from torch_tensor0.tensor._krylov._linear import LinearProblem
from torch_tensor0.tensor._krylov._ritz import KEYS
from torch_tensor0.tensor._krylov._torch_engine import TORCH_ENGINE
from torch_tensor0.tensor._krylov._vectors import Coordinates, complex_dtype, normalised, on_complex_vectors

ENGINES.append(TORCH_ENGINE)


def _check_eigenproblem(options: Options, howmany: int, which: str) -> None:
    allowed = ("SR", "LR", "LM") if options.hermitian else tuple(KEYS)
    if which not in allowed:
        kind = " for a Hermitian operator" if options.hermitian else ""
        raise ValueError(f"eigsolve: which must be one of {', '.join(allowed)}{kind}, got {which!r}.")
    if not 1 <= howmany <= options.dimension:
        raise ValueError(
            f"eigsolve: howmany must be between 1 and the dimension of x0, {options.dimension}, "
            f"got {howmany}."
        )
    # A restart keeps the wanted vectors and one of a probe, with their conjugates, and adds a new one.
    spare = 0 if options.maxiter == 1 else 2 if options.hermitian else 4
    if options.steps < min(howmany + spare, options.dimension):
        raise ValueError(
            f"eigsolve: krylovdim must be at least {howmany + spare} for howmany={howmany}, "
            f"got {options.steps}."
        )


@breaks_graph("A Krylov solver stops when it has converged. Compile the function that it is given instead.")
def eigsolve(
    function: Callable[[Any], Any],
    x0: Any,
    howmany: int = 1,
    which: str = "SR",
    *,
    hermitian: bool = False,
    tol: float | None = None,
    krylovdim: int | None = None,
    maxiter: int = 200,
    must_converge: bool = True,
) -> tuple[Array, list[Any], SolverInfo]:
    """Extremal eigenvalues and eigenvectors of a linear function, by restarted Lanczos or Arnoldi.

    Values and vectors have implicit derivatives in all that ``function`` captures. docs/solvers.md is the
    manual.

    Args:
        function: The operator. It takes and gives a map or an array like ``x0``.
        x0: The start, which must overlap the wanted vectors: a guess, or a random map or array.
        howmany: How many eigenpairs. A degenerate value counts as often as it occurs.
        which: ``"SR"`` or ``"LR"`` for the smallest or largest real parts, ``"SI"`` or ``"LI"`` for the
            imaginary parts, or ``"LM"`` for the largest moduli.
        hermitian: Whether the operator is Hermitian. If not, the results are complex.
        tol: The norm of ``function(v) - value * v`` at which to stop, relative to the size of the operator.
            By default it is eps^(2/3).
        krylovdim: The most applications in a cycle, and vectors in the basis. By default it is 30, or three
            times ``howmany`` if that is more.
        maxiter: The most cycles.
        must_converge: Whether missing ``tol`` raises :class:`ConvergenceError`, or gives the best so far.

    Returns:
        An array of the values, best first, a list of the unit vectors, and a :class:`SolverInfo`.

    Example:
        >>> import torch
        >>> from torch_tensor0 import tensor as t0
        >>> levels = torch.arange(1.0, 51.0, dtype=torch.float64)
        >>> values, vectors, info = t0.eigsolve(lambda x: levels * x, 1 / levels, 2, hermitian=True)
        >>> values
        tensor([1.0000, 2.0000], dtype=torch.float64)
    """
    coordinates = Coordinates("eigsolve", "x0", x0)
    engine, backend = coordinates.engine, coordinates.backend
    howmany = as_int("eigsolve: howmany", howmany)
    vector = backend.detach(coordinates.vector)
    # A zero start gives NaN, which the first test of convergence reports without a read of its own.
    apply, start, image = coordinates.operator(function, vector / backend.vector_norm(vector, 2))
    if which in ("SI", "LI") and not backend.is_complex(start):  # A real basis would hold the conjugates too.
        apply, start, image = _as_complex(backend, apply, start, image)
    options = checked_options(
        "eigsolve",
        backend,
        start,
        hermitian=hermitian,
        tol=tol,
        krylovdim=max(30, 3 * howmany) if krylovdim is None else krylovdim,
        maxiter=maxiter,
        must_converge=must_converge,
    )
    _check_eigenproblem(options, howmany, which)
    problem = Eigenproblem(options, howmany, which)
    (values, vectors), report = engine.solved(problem, apply, (start, image), image)
    return values, [coordinates.restored(vectors[index]) for index in range(howmany)], report.info


def _as_complex(backend: Backend, apply: Operator, *arrays: Array) -> tuple[Any, ...]:
    """A real operator on complex vectors, and then ``arrays`` as such vectors."""
    return on_complex_vectors(apply), *(
        backend.cast(array, complex_dtype(backend, array)) for array in arrays
    )


@breaks_graph("A Krylov solver stops when it has converged. Compile the function that it is given instead.")
def linsolve(
    function: Callable[[Any], Any],
    b: Any,
    x0: Any = None,
    *,
    hermitian: bool = False,
    tol: float | None = None,
    krylovdim: int = 30,
    maxiter: int = 200,
    must_converge: bool = True,
) -> tuple[Any, SolverInfo]:
    """The ``x`` for which the linear ``function(x)`` is ``b``, by restarted GMRES or by MINRES.

    It has implicit derivatives in ``b`` and in all that ``function`` captures. docs/solvers.md is the manual.

    Args:
        function: The operator. It takes and gives a map or an array like ``b``.
        b: The right side, a map or an array of any shape.
        x0: A guess at the solution. By default it is zero.
        hermitian: Whether the operator is Hermitian, definite or not. MINRES then needs no basis.
        tol: The norm of ``b - function(x)`` at which to stop, relative to that of ``b``. By default it is
            eps^(2/3).
        krylovdim: The most steps in a cycle, and vectors in the basis of GMRES.
        maxiter: The most cycles.
        must_converge: Whether missing ``tol`` raises :class:`ConvergenceError`, or gives the best so far.

    Returns:
        The solution, and a :class:`SolverInfo`.

    Example:
        >>> import torch
        >>> from torch_tensor0 import tensor as t0
        >>> x, info = t0.linsolve(lambda x: 2 * x + x.roll(1), torch.tensor([5.0, 5.0, 8.0]))
        >>> x
        tensor([1.0000, 2.0000, 3.0000])
    """
    coordinates = Coordinates("linsolve", "b", b)
    engine, backend = coordinates.engine, coordinates.backend
    inputs = [coordinates.vector]
    if x0 is not None:
        inputs.append(backend.detach(coordinates.flattened("x0", x0)))
        inputs = list(backend.promoted(*inputs))
    apply, start, image = coordinates.operator(function, backend.detach(inputs[0]))
    options = checked_options(
        "linsolve",
        backend,
        start,
        hermitian=hermitian,
        tol=tol,
        krylovdim=krylovdim,
        maxiter=maxiter,
        must_converge=must_converge,
    )
    widened = tuple(backend.cast(vector, start.dtype) for vector in inputs)
    (solution,), info = engine.solved(LinearProblem(options), apply, widened, image)
    return coordinates.restored(solution), info


def _as_time(backend: Backend, t: Any, like: Array) -> Array:
    """``t`` as a 0-d array in the precision of ``like``. A number stays on the host."""
    if backend.is_array(t) and t.ndim == 0:
        is_complex = backend.is_complex(t)
    elif isinstance(t, numbers.Complex):
        is_complex = not isinstance(t, numbers.Real)
        t = complex(t) if is_complex else float(t)  # type: ignore[arg-type]
    else:
        raise TypeError(f"exponentiate: t must be a number or a 0-d {backend.name} array, got {t!r}.")
    return backend.as_array(t, complex_dtype(backend, like) if is_complex else like.real.dtype)


@breaks_graph("A Krylov solver stops when it has converged. Compile the function that it is given instead.")
def exponentiate(
    function: Callable[[Any], Any],
    t: Any,
    x: Any,
    *,
    hermitian: bool = False,
    tol: float | None = None,
    krylovdim: int = 30,
    maxiter: int = 200,
    must_converge: bool = True,
) -> tuple[Any, SolverInfo]:
    """The vector ``exp(t A) x`` for the linear function ``A``, by Lanczos or Arnoldi in adaptive sub-steps.

    It is differentiable in ``t``, in ``x`` and in all that ``function`` captures. docs/solvers.md is the
    manual.

    Args:
        function: The operator. It takes and gives a map or an array like ``x``.
        t: A real or complex number or 0-d array. A Hamiltonian evolves a state by ``-1j * time``.
        x: A map, or an array of any shape.
        hermitian: Whether the operator, without ``t``, is Hermitian.
        tol: The sum of the sub-steps' estimated relative errors. By default it is eps^(2/3).
        krylovdim: The most applications in a sub-step, and vectors in the basis.
        maxiter: The most sub-steps.
        must_converge: Whether missing ``tol`` raises :class:`ConvergenceError`. If not, the last sub-step
            takes all the time that is left.

    Returns:
        The vector, and a :class:`SolverInfo`.

    Example:
        >>> import torch
        >>> from torch_tensor0 import tensor as t0
        >>> turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        >>> y, info = t0.exponentiate(lambda x: turn @ x, torch.pi / 3, torch.tensor([1.0, 0.0]))
        >>> y
        tensor([0.5000, 0.8660])
    """
    coordinates = Coordinates("exponentiate", "x", x)
    engine, backend = coordinates.engine, coordinates.backend
    start, norm = normalised(backend, backend.detach(coordinates.vector))
    apply, start, image = coordinates.operator(function, start)
    time = _as_time(backend, t, start)
    engine.require_readable("exponentiate", time)
    if backend.is_complex(time) and not backend.is_complex(start):
        apply, start, image = _as_complex(backend, apply, start, image)
    options = checked_options(
        "exponentiate",
        backend,
        start,
        hermitian=hermitian,
        tol=tol,
        krylovdim=krylovdim,
        maxiter=maxiter,
        must_converge=must_converge,
    )
    vector, norm = backend.cast(coordinates.vector, start.dtype), backend.cast(norm, start.real.dtype)
    (result,), info = engine.solved(Evolution(options), apply, (vector, time, start, norm, image), image)
    return coordinates.restored(result), info
