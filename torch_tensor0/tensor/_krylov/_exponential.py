"""The action of ``exp(t A)`` on a vector, in sub-steps that are as long as one Krylov basis allows."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_tensor0.tensor._backends._backend import Array
from torch_tensor0.tensor._krylov import _arnoldi
from torch_tensor0.tensor._krylov._arnoldi import ConvergenceError, Options, Projection, SolverInfo
from torch_tensor0.tensor._krylov._engine import Arrays, Basis, Engine, Operator, ReplayedProblem
from torch_tensor0.tensor._krylov._vectors import normalised

_SHORTEST_SHARE = 2.0**-22  # Of the whole time. Sums of its multiples are exact in 32 bits.
# A derivative comes from Taylor series over pieces with |t A| of 2. Their degrees reach the rounding of 32
# and 64 bits at 2.6, since the norm of A is estimated from below.
_PIECE_NORM, _DEGREES, _MOST_PIECES = 2.0, (16, 26), 4096
_NORM_STEPS = 16


def _small_exponential(matrix: np.ndarray) -> np.ndarray:
    """By a Taylor series and squaring, which unlike eigenvectors keep the digits of tiny entries."""
    squarings = max(0, math.frexp(4 * abs(matrix).sum(0).max())[1])
    shrunk = matrix / 2.0**squarings
    eye = np.eye(len(matrix))
    power = eye
    for degree in range(12, 0, -1):
        power = eye + shrunk @ power / degree
    for _ in range(squarings):
        power = power @ power
    return power


class _SubStep:
    """The exponential on one basis, for any share of the whole time."""

    def __init__(self, options: Options, projection: Projection, time: complex) -> None:
        matrix, size, _, is_invariant = projection
        square = matrix[:size]
        values = time * (np.linalg.eigvalsh(square) if options.hermitian else np.linalg.eigvals(square))
        # Without the growth of its strongest mode, an error is relative to the result and nothing overflows.
        self.growth = values.real.max() + (1j * values.imag.mean() if options.is_complex else 0)
        # The further row integrates what leaks out of the basis.
        self.generator = options.zeros(size + 1, size + 1)
        self.generator[:size, :size] = time * square - self.growth * np.eye(size)
        self.generator[size, size - 1] = 0 if is_invariant else time * matrix[size, size - 1]

    def over(self, share: float) -> tuple[np.ndarray, float]:
        """The coefficients of the result without its growth, and their relative error."""
        column = _small_exponential(share * self.generator)[:, 0]
        coefficients = column[:-1]
        # An oscillating leak may integrate to zero by chance, so its last rate counts too.
        last_rate = share * abs(self.generator[-1, -2] * coefficients[-1]) / len(coefficients)
        norm = float(np.linalg.norm(coefficients))
        return coefficients, float(
            max(abs(column[-1]), last_rate)
        ) / norm if 0 < norm < math.inf else math.inf


class _Evolution(NamedTuple):
    """What the host knows between two tests, and what it has decided."""

    coefficients: np.ndarray  # Of the unit vector that ends a sub-step.
    stop: int  # It is 0 once the sub-step has ended.
    size: int = 1
    remaining: float = 1.0  # The share of the time that is left.
    growth: float = 1.0  # Of the norm over the sub-step, as two equal factors, since one may leave the range.
    info: SolverInfo = SolverInfo(True, 0.0, 0, 0)


@dataclass
class Evolution(ReplayedProblem):
    """The inputs are the vector, the time, the vector's direction and norm, and the direction's image."""

    options: Options

    def solve(self, engine: Engine, apply: Operator, inputs: Arrays) -> tuple[Arrays, SolverInfo]:
        options = self.options
        _, time, start, norm, image = inputs
        blank = _Evolution(options.zeros(options.steps + 1), _arnoldi.first_stop(options))

        def advance(state: tuple[Basis, _Evolution]) -> tuple[Basis, _Evolution]:
            basis, known = state
            basis = _arnoldi.extended(engine, options, apply, basis, 0, known.size, known.stop)
            return basis, engine.on_host(self._judged, blank, known, engine.table(basis), time)

        def sub_step(start: Array, image: Array, norm: Array, known: _Evolution) -> tuple[Any, ...]:
            first = _arnoldi.begun(engine, options, start, image), known._replace(size=1, stop=blank.stop)
            basis, known = engine.loop(lambda state: state[1].stop > 0, advance, first)
            growth = engine.number(known.growth, norm)
            return engine.combined(known.coefficients, basis), norm * growth * growth, known

        def further(state: tuple[Any, ...]) -> tuple[Any, ...]:
            start, norm, known = state
            return sub_step(start, apply(engine.backend.copy(start)), norm, known)

        first = sub_step(start, image, norm, blank)
        direction, norm, known = engine.loop(lambda state: state[2].remaining > 0, further, first)
        return (direction * engine.checked(norm, self._in_range, norm),), known.info

    def _in_range(self, norm: float) -> float:
        if not math.isfinite(norm):
            raise OverflowError(
                "exponentiate: the result overflows its dtype. Subtract a multiple of the identity from the "
                "operator, or take shorter times and normalise between them."
            )
        return 1.0

    def _judged(self, known: _Evolution, table: np.ndarray, time: complex) -> _Evolution:
        """What to do after the steps up to ``known.stop``."""
        options, share = self.options, known.remaining
        if known.stop == 0 or share == 0:  # Under vmap, other members go on.
            return known._replace(stop=0)
        if not math.isfinite(abs(time)):
            raise ValueError(f"exponentiate: t must be finite, got {time}.")
        projection = _arnoldi.projection(options, _arnoldi.arnoldi_matrix(options, table, known.stop), 0)
        size = projection.size
        if options.hermitian and time:
            # An operator whose terms cancel is all rounding, which is not Hermitian but moves nothing.
            harmless = max(options.tol, 32 * options.eps) / abs(time)
            _arnoldi.require_hermitian(options, projection.matrix[:size], projection.scale, harmless)
        step = _SubStep(options, projection, time)
        coefficients, error = step.over(share)
        tol = max(options.tol, options.eps)
        if error > tol * share and size < options.steps and not projection.is_invariant:
            return known._replace(size=size, stop=_arnoldi.next_stop(options, size, error, tol * share))

        # The last cycle takes all the time that is left, whatever its error.
        cycles = known.info.cycles + 1
        while error > tol * share and cycles < options.maxiter and share > _SHORTEST_SHARE:
            shrinking = 0.9 * (tol * share / error) ** (1 / max(1, size - 1))
            share = _SHORTEST_SHARE * max(1, math.floor(share * max(shrinking, 0.1) / _SHORTEST_SHARE))
            coefficients, error = step.over(share)
        converged = bool(known.info.converged and error <= tol * share)
        info = SolverInfo(
            converged, known.info.residual + error, known.info.applications + known.stop, cycles
        )
        if (options.must_converge and not converged) or error == math.inf:
            raise _arnoldi.not_converged(options, info)
        norm = float(np.linalg.norm(coefficients))
        exponent = share * step.growth
        phase = np.exp(1j * exponent.imag) if options.is_complex else 1
        growth = math.exp(min((exponent.real + math.log(norm)) / 2, -math.log(options.tiny)))
        return _Evolution(coefficients * (phase / norm), 0, size, known.remaining - share, growth, info)

    def replay(self, engine: Engine, apply: Operator, inputs: Arrays) -> Arrays:
        # A change of the operator leads out of the vector's Krylov space, so the polynomial that gave the
        # result does not give its derivative. This one holds on the whole spectrum.
        vector, time = inputs[:2]
        pieces = self._pieces(engine, apply, vector, time)
        degree = _DEGREES[self.options.eps < 1e-10]
        length = time / pieces

        def piece(vector: Array) -> Array:
            def horner(state: tuple[Array, Any]) -> tuple[Array, Any]:
                total, order = state
                return vector + (length / order) * apply(engine.backend.copy(total)), order - 1

            return engine.backend.repeat(horner, (vector, degree), degree)[0]

        return (engine.repeat(pieces, _MOST_PIECES, piece, vector),)

    def _pieces(self, engine: Engine, apply: Operator, vector: Array, time: Array) -> Any:
        detach = engine.backend.detach
        options = self.options._replace(steps=max(1, min(_NORM_STEPS, self.options.dimension)))

        def still(vector: Array) -> Array:
            return detach(apply(vector))

        def counted(table: np.ndarray, time: complex) -> int:
            matrix = _arnoldi.arnoldi_matrix(options, table, options.steps)
            norm = abs(time) * np.linalg.norm(_arnoldi.projection(options, matrix, 0).matrix, 2)
            if norm > _PIECE_NORM * _MOST_PIECES:
                raise ConvergenceError(
                    f"exponentiate: t times the operator has the norm {norm:.3g}, and a derivative allows "
                    f"{_PIECE_NORM * _MOST_PIECES:.0f}. Split the time between several calls."
                )
            return max(1, math.ceil(norm / _PIECE_NORM))

        start = normalised(engine.backend, engine.random(_arnoldi.SEED, detach(vector)))[0]
        basis = _arnoldi.extended(
            engine, options, still, engine.new_basis(options.steps, start), 0, 0, options.steps
        )
        return engine.on_host(counted, 1, engine.table(basis), detach(time))
