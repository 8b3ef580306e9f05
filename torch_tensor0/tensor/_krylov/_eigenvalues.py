"""Eigenpairs by the Krylov-Schur method, which for a Hermitian operator is Lanczos with thick restarts.

One start vector reaches one vector of each eigenspace, and nothing outside an invariant subspace. So when
several values have converged, or the basis has broken down, the best vectors are *locked*, and a random
vector *probes* the rest of the space. The search ends once a probe finds nothing better.

A probe need not converge to show that. Its newest vector is p(A) times its first, where p has all the Ritz
values as roots, dropped ones too, and is divided by all the betas. That vector has norm 1. So an eigenvector
whose value is a *gap* from each root had a weight of at most prod(betas) / prod(gaps) in the first.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._krylov import _arnoldi
from torch_tensor0.tensor._krylov._arnoldi import ConvergenceError, Options, Projection, SolverInfo
from torch_tensor0.tensor._krylov._engine import Arrays, Basis, Engine, ImplicitProblem, Operator
from torch_tensor0.tensor._krylov._linear import inverter
from torch_tensor0.tensor._krylov._ritz import KEYS, ritz_pairs, schur_vectors, separated
from torch_tensor0.tensor._krylov._vectors import complex_dtype, on_complex_vectors

_DONE, _EXTEND, _RESTART, _PROBE = range(4)
# A probe ends early if a better eigenvector has at most this share of the weight that chance gave it.
_MISSED_WEIGHT = 1e-4


class _Search(NamedTuple):
    """What the host knows between two tests, and what it has decided."""

    head: np.ndarray  # The columns of H for the vectors that the last restart kept.
    dropped: np.ndarray  # For each vector of the basis, a bound on the residual that locking set to zero.
    weights: np.ndarray  # Of the vectors to keep at a restart.
    values: np.ndarray
    coefficients: np.ndarray  # Of the eigenvectors, once done.
    stop: int
    size: int = 1  # The steps made so far.
    action: int = _EXTEND
    kept: int = 0
    locked: int = 0
    log_weight: float = 0.0  # Of the bound above: the betas and the dropped values of a probe's past cycles.
    scale: float = 0.0
    info: SolverInfo = SolverInfo(False, 0.0, 1, 1)


class Report(NamedTuple):
    info: SolverInfo
    scale: Any


@dataclass
class Eigenproblem(ImplicitProblem):
    """The inputs are a unit vector and its image. The results are the values, and the vectors in rows."""

    options: Options
    howmany: int
    which: str

    def solve(self, engine: Engine, apply: Operator, inputs: Arrays) -> tuple[Arrays, Report]:
        options, backend = self.options, engine.backend
        start, image = inputs
        blank = self._blank_search()

        def advance(state: tuple[Basis, _Search]) -> tuple[Basis, _Search]:
            basis, search = state

            def probing(basis: Basis) -> Basis:
                random = engine.random(_arnoldi.SEED + search.info.cycles, start)
                return engine.appended(basis, search.kept - 1, random, False)

            basis = engine.when(search.action >= _RESTART, partial(engine.restarted, search.weights), basis)
            basis = engine.when(search.action == _PROBE, probing, basis)
            basis = _arnoldi.extended(engine, options, apply, basis, search.kept, search.size, search.stop)
            return basis, engine.on_host(self._judged, blank, search, engine.table(basis))

        first = _arnoldi.begun(engine, options, start, image), blank
        basis, search = engine.loop(lambda state: state[1].action != _DONE, advance, first)
        if options.hermitian or options.is_complex:
            vectors = engine.combined(search.coefficients, basis)
        else:
            real, imaginary = search.coefficients.real, search.coefficients.imag
            vectors = engine.combined(real, basis) + 1j * engine.combined(imaginary, basis)
        dtype = start.real.dtype if options.hermitian else complex_dtype(backend, start)
        return (engine.from_host(search.values, dtype, start), vectors), Report(search.info, search.scale)

    def _blank_search(self) -> _Search:
        options = self.options
        rows = options.steps + 1
        square = options.zeros(rows, rows)
        return _Search(
            head=square,
            dropped=np.zeros(rows),
            weights=square,
            values=np.zeros(self.howmany, float if options.hermitian else complex),
            coefficients=np.zeros((self.howmany, rows), square.dtype if options.hermitian else complex),
            stop=_arnoldi.first_stop(options, max(0, self.howmany - 2)),
        )

    def _judged(self, search: _Search, table: np.ndarray) -> _Search:
        """What to do after the steps up to ``search.stop``."""
        if search.action == _DONE:  # Under vmap, other members go on.
            return search
        options, howmany, locked = self.options, self.howmany, search.locked
        projection = self._projection(search, table)
        matrix, size, scale, is_invariant = projection
        values, vectors = ritz_pairs(matrix[:size], self.which, options.hermitian)
        wanted = vectors[:, :howmany]
        beta = 0.0 if is_invariant else abs(matrix[size, size - 1])
        residuals = beta * abs(wanted[-1])
        error, target = float(residuals.max()), options.tol * scale
        has_converged = size >= howmany and (is_invariant or error < target)

        if size == options.dimension:
            is_complete, is_news = True, False
        elif locked:
            is_complete, is_news, error, target = self._probe_outcome(search, projection, beta)
        else:
            is_complete, is_news = howmany == 1 and not is_invariant, True

        if locked:
            residuals = residuals + search.dropped[:size] @ abs(wanted)
        applications = search.info.applications + search.stop - search.size
        residual = float(residuals.max()) / (scale or 1)
        info = SolverInfo(has_converged and is_complete, residual, applications, search.info.cycles)
        if not info.converged:
            search = search._replace(info=info, scale=scale)
            following = self._continued(search, projection, has_converged and is_news, error, target)
            if following is not None:
                return following
            self._accept_best_so_far(info, size, has_converged)
        values = values[:howmany]
        if howmany > 1 and not options.hermitian:
            values, wanted = separated(matrix, values, wanted, max(options.tol, 32 * options.eps) * scale)
        return search._replace(action=_DONE, values=values, coefficients=wanted.T, info=info, scale=scale)

    def _projection(self, search: _Search, table: np.ndarray) -> Projection:
        options, kept, locked = self.options, search.kept, search.locked
        matrix = _arnoldi.arnoldi_matrix(options, table, search.stop)
        if kept:
            matrix[:, :kept] = search.head[: search.stop + 1, :kept]
        projection = _arnoldi.projection(options, matrix, kept, search.scale)
        if options.hermitian:
            active = projection.matrix[locked:-1, locked:]
            _arnoldi.require_hermitian(options, active, projection.scale)
        return projection

    def _gaps(self, matrix: np.ndarray, locked: int, values: np.ndarray) -> np.ndarray:
        """By how much each of a probe's ``values`` is worse than the last wanted one that is locked."""
        if locked < self.howmany:
            return np.full(len(values), -math.inf)
        known = ritz_pairs(matrix[:locked, :locked], self.which, self.options.hermitian)[0]
        return KEYS[self.which](values) - KEYS[self.which](known)[self.howmany - 1]

    def _log_weight(self, search: _Search, matrix: np.ndarray, gaps: np.ndarray) -> float:
        betas = matrix.diagonal(-1).real[search.kept :]
        logs = [np.log(np.maximum(factors, np.finfo(float).tiny)).sum() for factors in (betas, gaps)]
        return float(search.log_weight + logs[0] - logs[1])

    def _probe_outcome(
        self, search: _Search, projection: Projection, beta: float
    ) -> tuple[bool, bool, float, float]:
        """Whether a probe has ended, whether it found a better value, and its residual and target."""
        options, locked = self.options, search.locked
        matrix, size, scale, _ = projection
        values, vectors = ritz_pairs(matrix[locked:size, locked:], self.which, options.hermitian)
        error, target = beta * abs(vectors[-1, 0]), options.tol * scale
        gaps = self._gaps(matrix, locked, values)
        if gaps[0] < -max(target, 16 * options.eps * scale):
            return False, True, error, target
        least_weight = _MISSED_WEIGHT / options.dimension**0.5
        target = max(target, gaps[0] * least_weight)
        is_excluded = self._log_weight(search, matrix, gaps) <= math.log(least_weight)
        return bool(is_excluded or error <= target), False, error, target

    def _continued(
        self, search: _Search, projection: Projection, may_lock: bool, error: float, target: float
    ) -> _Search | None:
        """The search with its next steps, or None if no cycle is left for them."""
        options = self.options
        matrix, size, scale, is_invariant = projection
        has_cycle = search.info.cycles < options.maxiter
        if has_cycle and (may_lock or is_invariant):
            best = schur_vectors(matrix[:size], self.which, options.hermitian, min(size, self.howmany))
            # Schur vectors converge later than eigenvectors that are far from orthogonal.
            if is_invariant or abs(matrix[size] @ best).max() <= options.tol * scale:
                return self._restarted(search._replace(log_weight=0.0), matrix, best, _PROBE)
        if not (has_cycle or (size < options.steps and not is_invariant)):
            return None
        pace = max(1, math.log(scale / error)) / search.info.applications if error else math.inf
        if size < options.steps:
            stop = _arnoldi.next_stop(options, size, error, target, pace)
            return search._replace(action=_EXTEND, size=size, stop=stop)
        locked = search.locked
        room = size - locked
        spare = 1 if options.hermitian else 2  # For a new vector, and the rest of a conjugate pair.
        count = min(room - spare, (room + (0 if locked else self.howmany)) // 2)
        active = matrix[locked:size, locked:]
        best = schur_vectors(active, self.which, options.hermitian, count)
        if locked:
            dropped_values = ritz_pairs(active, self.which, options.hermitian)[0][best.shape[1] :]
            gaps = self._gaps(matrix, locked, dropped_values)
            search = search._replace(log_weight=self._log_weight(search, matrix, gaps))
        keep = options.zeros(size, locked + best.shape[1])
        keep[:locked, :locked] = np.eye(locked)
        keep[locked:, locked:] = best
        search = self._restarted(search, matrix, keep, _RESTART)
        return search._replace(stop=_arnoldi.next_stop(options, search.kept, error, target, pace))

    def _restarted(self, search: _Search, matrix: np.ndarray, keep: np.ndarray, action: int) -> _Search:
        """The search on the invariant subspace of H that the columns of ``keep`` span."""
        options = self.options
        size, kept = keep.shape
        head, weights = np.zeros_like(search.head), options.zeros(kept + 1, size + 1)
        head[:kept, :kept] = keep.conj().T @ matrix[:size] @ keep
        weights[:kept, :size] = keep.T
        coupling = matrix[size] @ keep
        dropped = np.zeros_like(search.dropped)
        dropped[:kept] = search.dropped[:size] @ abs(keep)
        if action == _PROBE:
            dropped[:kept] += abs(coupling)
        else:
            head[kept, :kept] = coupling
            weights[kept, size] = 1
        return search._replace(
            head=head,
            dropped=dropped,
            weights=weights,
            action=action,
            kept=kept,
            locked=kept if action == _PROBE else search.locked,
            size=kept,
            stop=_arnoldi.first_stop(options, kept),
            info=search.info._replace(cycles=search.info.cycles + 1),
        )

    def _accept_best_so_far(self, info: SolverInfo, size: int, has_converged: bool) -> None:
        if size < self.howmany:
            raise ConvergenceError(
                f"eigsolve found only {size} of {self.howmany} eigenvalues in {info.cycles} cycles, since x0 "
                "lies in a small invariant subspace. Raise maxiter."
            )
        if self.options.must_converge:
            detail = "The search for values that x0 does not reach has not ended. " if has_converged else ""
            raise _arnoldi.not_converged(self.options, info, detail)

    def check_derivative(self, report: Report) -> float:
        return _arnoldi.require_solution(self.options, report.info)

    def _on_eigenvectors(self, apply: Operator) -> Operator:
        return apply if self.options.hermitian or self.options.is_complex else on_complex_vectors(apply)

    def residual(self, engine: Engine, apply: Operator, inputs: Arrays, results: Arrays) -> Array:
        apply = self._on_eigenvectors(apply)
        return engine.backend.xp.stack([apply(engine.backend.copy(vector)) for vector in results[1]])

    def tangents(
        self, engine: Engine, apply: Operator, results: Arrays, report: Report, change: Array
    ) -> Arrays:
        apply = self._on_eigenvectors(apply)
        scale = engine.number(report.scale + (report.scale == 0), change)
        pairs = [
            self._pair_tangents(engine, apply, scale, results[0][index], results[1][index], change[index])
            for index in range(self.howmany)
        ]
        return tuple(engine.backend.xp.stack(parts) for parts in zip(*pairs, strict=True))

    def _pair_tangents(
        self, engine: Engine, apply: Operator, scale: Any, value: Array, vector: Array, change: Array
    ) -> tuple[Array, Array]:
        """The solution of ``(A - value) dv - vector dvalue = -change`` with dv orthogonal to ``vector``.

        The unknown is ``dv - vector dvalue / scale``, which makes the system square and regular.
        """
        options, inner = self.options, engine.backend.inner

        def across(other: Array) -> Array:
            return other - vector * inner(vector, other)

        def bordered(unknown: Array) -> Array:
            turn = across(unknown)
            image = (-value * turn + apply(turn)) / scale
            return (across(image) if options.hermitian else image) + vector * inner(vector, unknown)

        # As for eigh, values count as equal within eps^(2/3).
        invert = inverter(options, "The eigenvalue may be degenerate. ", options.eps ** (-2 / 3))
        if options.hermitian:  # The value needs no solve, and has a derivative where the vector has none.
            unknown = engine.inverse(invert, bordered, -across(change) / scale, may_go_unused=True)
            return inner(vector, change).real, across(unknown)
        unknown = engine.inverse(invert, bordered, -change / scale)
        return -scale * inner(vector, unknown), across(unknown)
