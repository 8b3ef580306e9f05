"""Bounds for each path how far its own noise spreads a value, in a model with jumps.

The paths without a jump form a cluster as wide as the diffusion alone, which may be far narrower than the
spread of all paths. A window must be a share of that cluster on those paths.
"""

import math

from torch_tensor0.engine.autodiff._calculus import partials
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift, node, operands_first
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.jumps._cancelling import Cancelling
from torch_tensor0.engine.jumps._trails import SMOOTH, Trail, Trails, chosen, has_moved, start_of


def has_jumps(program: Program) -> bool:
    """Whether the steps of ``program`` count events, or repeat work for each."""
    return any(value.op in ("poisson", "loop") for value in operands_first(program.updated.values()))


class Scales(Trails):
    """The standard deviation that normal draws give each value. With other noise in it, that is infinite.

    A state that only steers the step of another, as a variance does, adds little and is not followed.
    """

    length = 1

    def __init__(
        self, program: Program, random: set[Expr], first_state: int, cancelling: Cancelling, driven: set[Expr]
    ) -> None:
        super().__init__(program, random, first_state)
        self._is_of_model = cancelling.is_of_model
        steps = {number: value for number, value in program.updated.items() if value in driven}
        self._steering = {
            value.fields[0]
            for number, step in steps.items()
            for value in operands_first([step])
            if value.op == "get" and value.fields[0] != number and value.fields[0] in steps
        }
        self._steering_steps = set(operands_first(steps[number] for number in self._steering))

    def is_followed(self, value: Expr) -> bool:
        steers = value.fields[0] in self._steering if value.op == "get" else value in self._steering_steps
        return not steers and super().is_followed(value)

    def computed(self, value: Expr) -> Trail:
        if value.op == "normal":
            return (lift(1.0),)
        if value.op == "result":
            return chosen(has_moved(value), (lift(math.inf),), self.of(start_of(value)))
        if value.op == "load":
            return (node("where", has_moved(value), math.inf, 0.0),)
        if value.op not in SMOOTH:
            return (lift(math.inf),)
        terms = []
        for operand, slope_through in partials(value, zero_wins=False):
            (scale,) = self.of(operand)
            if not is_constant(scale, 0.0):
                slope = slope_through(lift(1.0))
                terms.append(scale if is_constant(slope, 1.0) else _times(abs(slope), scale))
        if len(terms) < 2:
            return (terms[0] if terms else lift(0.0),)
        # A step adds new noise to old. Elsewhere the terms may move together, as those of an average do.
        if self._is_of_model(value):
            return (sum((term * term for term in terms), lift(0.0)).sqrt(),)
        return (sum(terms, lift(0.0)),)


def _times(slope: Expr, scale: Expr) -> Expr:
    """The product, which is 0 if either factor is, even if the other is infinite."""
    return node("where", scale == 0, 0.0, node("scale", slope, scale))
