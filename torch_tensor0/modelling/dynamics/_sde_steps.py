"""One step of a user's equation, by each of the schemes of an ``Sde``."""

from dataclasses import dataclass
from functools import partial

from torch_tensor0.engine.ir._arrays import filled, spread
from torch_tensor0.engine.ir._expr import Expr
from torch_tensor0.engine.tracing._family import Family
from torch_tensor0.engine.tracing._functions import with_slopes_of
from torch_tensor0.modelling.dynamics._bounded_roots import (
    EulerParts,
    with_bounded_array_roots,
    with_bounded_roots,
)
from torch_tensor0.modelling.dynamics._equation import Equation, Vector, combined, scalars_of
from torch_tensor0.modelling.dynamics._implicit import implicit_change

SCHEMES = ("euler", "tamed", "implicit", "milstein", "heun", "srk2", "srk4")
# The schemes that take the noise as Euler's does, and so solve Ito's equation unless they are corrected.
EULER_LIKE = ("euler", "tamed", "implicit")
# Milstein's scheme for Ito's equation in one derivative of b. It is the same for one noise, or where each
# entry of a diagonal b follows its own component. For any other its term has mean 0, and its order is 1/2.
UNCOUPLED_MILSTEIN = "uncoupled_milstein"


@dataclass(frozen=True, eq=False)
class Step:
    """The step of ``equation`` from the state ``x`` at the time ``now``, where W changes by ``dw``.

    On a grid that falls, ``h`` is negative. The noise and its corrections follow the length of a step.
    """

    family: Family
    equation: Equation
    scheme: str
    calculus: str | None  # None for a fractional equation, which is pathwise.
    x: Vector
    now: Expr
    h: Expr
    dw: Vector

    def change(self) -> list[Expr]:
        """How the state changes. Under Brownian noise, its slopes are bounded near the zero of a root."""
        if self.scheme == "implicit":
            return self._implicit()
        euler = self._frozen(self.now, self.x, "ito")
        if self.scheme == UNCOUPLED_MILSTEIN:
            return self._bounded(combined((1, euler), (0.5, self._uncoupled_term())), euler)
        return self._bounded(euler if self.scheme in EULER_LIKE else self._of_higher_order(), euler)

    def _uncoupled_term(self) -> list[Expr]:
        squares = [shock * shock - abs(self.h) for shock in self.dw]
        ones = [filled(1.0, shock.size) for shock in self.dw]
        return self.equation.twice(self.now, self.x, self.equation.b(self.now, self.x), squares, ones)

    def _of_higher_order(self) -> list[Expr]:
        def stage(share: float, change: Vector) -> list[Expr]:
            time = self.now + (self.h if share == 1 else self.h / 2)
            return self._frozen(time, combined((1, self.x), (share, change)), "stratonovich")

        first = self._frozen(self.now, self.x, "stratonovich")
        if self.scheme == "milstein":
            second_order = self.equation.twice(self.now, self.x, self.equation.b(self.now, self.x), self.dw)
            return combined((1, first), (0.5, second_order))
        if self.scheme == "heun":
            return combined((0.5, first), (0.5, stage(1, first)))
        second = stage(0.5, first)
        if self.scheme == "srk2":
            return second
        third = stage(0.5, second)
        return combined((1 / 6, first), (1 / 3, second), (1 / 3, third), (1 / 6, stage(1, third)))

    def _frozen(self, time: Expr, at: Vector, calculus: str) -> list[Expr]:
        """The change with the coefficients at one point, and with the drift of ``calculus``."""
        b = self.equation.b(time, at)
        return combined((self.h, self._drift(time, at, b, calculus)), (1, self.equation.applied(b, self.dw)))

    def _drift(self, time: Expr, at: Vector, b: Vector, calculus: str) -> list[Expr]:
        a = combined((1, self.equation.a(time, at)), *self._corrections(time, at, b, calculus))
        return combined((1 / (1 + abs(self.h) * self.equation.norm(a)), a)) if self.scheme == "tamed" else a

    def _corrections(self, time: Expr, at: Vector, b: Vector, calculus: str) -> list[tuple[Expr, Vector]]:
        """The terms by which the drift of ``calculus`` differs from the one that was given."""
        if self.calculus in (None, calculus):
            return []
        half = (self.h < 0).where(-1.0, 1.0) * (0.5 if calculus == "ito" else -0.5)
        return [(half, self.equation.twice(time, at, b, w)) for w in self.equation.directions]

    def _bounded(self, change: list[Expr], euler: list[Expr]) -> list[Expr]:
        equation, length = self.equation, abs(self.h)
        if self.calculus is None or not equation.diffusion.instructions:
            return change
        if equation.is_apart:
            return with_bounded_roots(self.x, change, length, euler)
        b = equation.b(self.now, self.x)
        drift, noise = self.h * self._drift(self.now, self.x, b, "ito")[0], equation.applied(b, self.dw)[0]
        parts = EulerParts(drift, noise, length.sqrt() * equation.spreads(b[0]), change is euler)
        return [with_bounded_array_roots(self.x[0], spread(change[0], equation.size), length, parts)]

    def _implicit(self) -> list[Expr]:
        """The change with the drift at the end of the step. The rest of Euler's step stays explicit."""
        equation, h, end = self.equation, self.h, self.now + self.h
        b = equation.b(self.now, self.x)
        corrections = [(h * half, term) for half, term in self._corrections(self.now, self.x, b, "ito")]
        explicit = combined((1, equation.applied(b, self.dw)), *corrections)
        drifted = combined((h, equation.a(self.now, self.x)))
        euler = combined((1, drifted), (1, explicit))
        explicit = [
            own if bounded is plain else with_slopes_of(own, bounded - drift)
            for own, plain, bounded, drift in zip(
                explicit, euler, self._bounded(euler, euler), drifted, strict=True
            )
        ]
        if not equation.drift.instructions:
            return [equation.drift.called("implicit", end, self.x, *equation.params, h, explicit[0])]

        scalars = partial(scalars_of, size=equation.size)
        x, noise = scalars(self.x), scalars(explicit)

        def residual(change: Vector) -> list[Expr]:
            a = scalars(equation.drift.at(end, combined((1, x), (1, change)), equation.params))
            return combined((1, change), (-1, noise), (-h, a))

        def slope(change: Vector, direction: Vector) -> list[Expr]:
            slopes = equation.drift.slope_at(end, combined((1, x), (1, change)), equation.params, direction)
            return combined((1, direction), (-h, scalars(slopes)))

        return equation.vector(implicit_change(self.family, x, residual, slope), equation.size)
