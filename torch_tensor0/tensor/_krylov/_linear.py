"""Linear systems, by restarted GMRES, or by MINRES for a Hermitian operator.

Either one only proposes a correction. The residual is then computed afresh, and that alone ends the solve.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._krylov import _arnoldi
from torch_tensor0.tensor._krylov._arnoldi import ConvergenceError, Options, SolverInfo
from torch_tensor0.tensor._krylov._engine import Arrays, Basis, Engine, ImplicitProblem, Inverter, Operator
from torch_tensor0.tensor._krylov._vectors import normalised

_AIM = 0.5  # The share of the target that an estimate must reach, so that the true residual passes too.
# The solve for a derivative may be harder than the problem was, so it has at least these limits.
_DERIVATIVE_STEPS, _DERIVATIVE_CYCLES = 30, 200


class _Fit(NamedTuple):
    """The least-squares solution of a GMRES cycle so far."""

    coefficients: np.ndarray
    size: int
    stop: int  # It is 0 once the cycle has ended.


def _fitted(options: Options, fit: _Fit, table: np.ndarray, target: float) -> _Fit:
    if fit.stop == 0:  # Under vmap, other members go on.
        return fit
    matrix, size, _, is_invariant = _arnoldi.projection(
        options, _arnoldi.arnoldi_matrix(options, table, fit.stop), 0
    )
    first = np.eye(size + 1)[0]
    coefficients = np.linalg.lstsq(matrix, first, rcond=None)[0]
    error = float(np.linalg.norm(matrix @ coefficients - first))
    if is_invariant or error <= target or size == options.steps:
        return _Fit(coefficients, fit.stop, 0)
    return _Fit(coefficients, size, _arnoldi.next_stop(options, size, error, target))


def _gmres(engine: Engine, options: Options, apply: Operator, start: Array, target: Any) -> tuple[Array, Any]:
    """One cycle for the unit right side ``start``: its solution, and the count of applications."""
    blank = _Fit(options.zeros(options.steps + 1), 1, _arnoldi.first_stop(options))

    def advance(state: tuple[Basis, _Fit]) -> tuple[Basis, _Fit]:
        basis, fit = state
        basis = _arnoldi.extended(engine, options, apply, basis, 0, fit.size, fit.stop)
        return basis, engine.on_host(partial(_fitted, options), blank, fit, engine.table(basis), target)

    first = _arnoldi.begun(engine, options, start, apply(engine.backend.copy(start))), blank
    basis, fit = engine.loop(lambda state: state[1].stop > 0, advance, first)
    return engine.combined(fit.coefficients, basis), fit.size


class _Recurrence(NamedTuple):
    """The state of MINRES: Lanczos, and the QR factorisation of its tridiagonal matrix by rotations."""

    solution: Array
    vectors: tuple[Array, Array]  # Each pair has the older one first.
    directions: tuple[Array, Array]
    cosines: tuple[Any, Any]
    sines: tuple[Any, Any]
    beta: Any
    residual: Any  # Its modulus is the norm of the residual.
    steps: Any


def _minres(
    engine: Engine, options: Options, apply: Operator, start: Array, target: Any, most_steps: Any
) -> tuple[Array, Any]:
    """The solution for the unit right side ``start``, and the count of applications."""
    backend = engine.backend

    def step(state: _Recurrence) -> _Recurrence:
        previous, current = state.vectors
        (old_cosine, cosine), (old_sine, sine) = state.cosines, state.sines
        image = apply(backend.copy(current)) - state.beta * previous
        alpha = engine.scalar(backend.inner(current, image).real)
        image = image - alpha * current
        beta = engine.scalar(backend.unscaled_norm(image, 2))

        # The new column of the tridiagonal matrix, after the last two rotations and then its own.
        far = old_sine * state.beta
        near = cosine * old_cosine * state.beta + sine * alpha
        unrotated = cosine * alpha - sine * old_cosine * state.beta
        pivot = (unrotated * unrotated + beta * beta) ** 0.5
        pivot = pivot + (pivot == 0)
        new_cosine, new_sine = unrotated / pivot, beta / pivot

        direction = (current - near * state.directions[1] - far * state.directions[0]) / pivot
        return _Recurrence(
            solution=state.solution + (new_cosine * state.residual) * direction,
            vectors=(current, image / (beta + (beta == 0))),
            directions=(state.directions[1], direction),
            cosines=(cosine, new_cosine),
            sines=(sine, new_sine),
            beta=beta,
            residual=-new_sine * state.residual,
            steps=state.steps + 1,
        )

    def goes_on(state: _Recurrence) -> Any:
        has_steps = state.steps < most_steps
        return has_steps if options.tol == 0 else (abs(state.residual) > target) & has_steps

    zeros = backend.xp.zeros_like(start)
    zero = engine.scalar(zeros.real[:0].sum())
    one = zero + 1
    first = _Recurrence(zeros, (zeros, start), (zeros, zeros), (one, one), (zero, zero), zero, one, 0)
    last = engine.loop(goes_on, step, first)
    return last.solution, last.steps


class _Progress(NamedTuple):
    """The host's view of a solve whose right side has norm 1."""

    info: SolverInfo
    is_better: bool = True  # Whether the last correction lowered the residual.
    goes_on: bool = True


def _judged(options: Options, progress: _Progress, norm: float, steps: int) -> _Progress:
    """The progress after a correction of ``steps`` applications, which left a residual of this ``norm``."""
    if not math.isfinite(norm):
        raise _arnoldi.not_finite(options)
    before = progress.info
    is_better = norm < before.residual
    residual = min(norm, before.residual)
    cycles = before.cycles + math.ceil(steps / options.steps)
    info = SolverInfo(residual <= options.tol, residual, before.applications + steps + 1, cycles)
    return _Progress(info, is_better, is_better and not info.converged and cycles < options.maxiter)


def _solution(
    engine: Engine, options: Options, apply: Operator, right_side: Array, guess: Array | None
) -> tuple[Array, _Progress]:
    backend = engine.backend
    unit, scale = normalised(backend, right_side)
    judged = partial(_judged, options)
    blank = _Progress(SolverInfo(False, math.inf, 0, 0))

    def corrected(state: tuple[Array, Array, _Progress]) -> tuple[Array, Array, _Progress]:
        solution, residual, progress = state
        start, norm = normalised(backend, residual)
        target = _AIM * options.tol / progress.info.residual
        if options.hermitian:
            most_steps = (options.maxiter - progress.info.cycles) * options.steps * progress.goes_on
            correction, steps = _minres(engine, options, apply, start, target, most_steps)
        else:
            correction, steps = _gmres(engine, options, apply, start, target)
        proposal = solution + norm * correction
        residual = unit - apply(backend.copy(proposal))
        progress = engine.on_host(judged, blank, progress, backend.vector_norm(residual, 2), steps)
        return engine.when(progress.is_better, lambda _: proposal, solution), residual, progress

    if guess is None:
        solution, residual = backend.xp.zeros_like(unit), unit
    else:
        solution = guess * (scale > 0) / (scale + (scale == 0))
        residual = unit - apply(backend.copy(solution))
    progress = engine.on_host(judged, blank, blank, backend.vector_norm(residual, 2), 0)
    solution, _, progress = engine.loop(
        lambda state: state[2].goes_on, corrected, (solution, residual, progress)
    )
    return solution * scale, progress


def inverter(options: Options, cause: str = "", most_gain: float = math.inf) -> Inverter:
    """The solver for the derivatives of a problem with these options.

    A system counts as singular if its solution is over ``most_gain`` times its right side. ``cause`` says why
    it may be.
    """
    options = options._replace(
        tol=min(max(options.tol, options.eps**0.9), options.eps ** (2 / 3)),
        steps=max(options.steps, min(_DERIVATIVE_STEPS, options.dimension)),
        maxiter=max(options.maxiter, _DERIVATIVE_CYCLES),
    )
    # Rounding keeps an ill-conditioned system from the tolerance, which is no reason to refuse it.
    accepted = options.eps**0.5 if options.eps < 1e-10 else options.eps**0.4

    def factor(may_go_unused: bool, residual: float, given: float, found: float) -> float:
        if residual <= accepted and not found > most_gain * given:
            return 1.0
        if may_go_unused:
            return math.nan
        raise ConvergenceError(
            f"{options.caller}: the linear system for a derivative is singular or did not converge, and "
            f"has the residual {residual:.3g}. {cause}Raise krylovdim or maxiter if it is regular."
        )

    def invert(engine: Engine, apply: Operator, right_side: Array, may_go_unused: bool) -> Array:
        own = options._replace(is_complex=engine.backend.is_complex(right_side))
        solution, progress = _solution(engine, own, apply, right_side, None)
        norms = [engine.backend.vector_norm(vector, 2) for vector in (right_side, solution)]
        return engine.checked(solution, partial(factor, may_go_unused), progress.info.residual, *norms)

    return invert


@dataclass
class LinearProblem(ImplicitProblem):
    """The inputs are the right side and, if there is one, a guess. The result is the solution."""

    options: Options

    def solve(self, engine: Engine, apply: Operator, inputs: Arrays) -> tuple[Arrays, SolverInfo]:
        guess = inputs[1] if len(inputs) > 1 else None
        solution, progress = _solution(engine, self.options, apply, inputs[0], guess)
        solution = engine.checked(solution, self._accepted, progress)
        return (solution,), progress.info._replace(applications=progress.info.applications + len(inputs) - 1)

    def _accepted(self, progress: _Progress) -> float:
        if self.options.must_converge and not progress.info.converged:
            doubt = "singular, not Hermitian," if self.options.hermitian else "singular,"
            stalled = f"It has stopped falling: the operator may be {doubt} or too ill-conditioned for tol. "
            raise _arnoldi.not_converged(self.options, progress.info, "" if progress.is_better else stalled)
        return 1.0

    def check_derivative(self, report: SolverInfo) -> float:
        return _arnoldi.require_solution(self.options, report)

    def residual(self, engine: Engine, apply: Operator, inputs: Arrays, results: Arrays) -> Array:
        return inputs[0] - apply(engine.backend.copy(results[0]))

    def tangents(
        self, engine: Engine, apply: Operator, results: Arrays, report: Any, change: Array
    ) -> Arrays:
        return (engine.inverse(inverter(self.options), apply, change),)
