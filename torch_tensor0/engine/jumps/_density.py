"""Tells for each path whether a value has a density there, or rests on an atom.

A window counts the paths near a boundary as a sample of those that cross it. A path on an atom, such as a
value at its floor or a sum of no jumps, stays where it is among many others. It crosses nothing, however near
it lies, and counting it would give a bias as large as its mass over the width of the window.

A value has a density where a continuous draw reaches it along the branches that the path took. In doubt it is
taken to have one. Where most of that noise cancels, as between two prices with no noise in between, the
density is narrow. The flag then lies between 0 and 1, and a window narrows by that factor. It also narrows
where little noise reaches the value at all, as ``_scales`` explains.
"""

from collections.abc import Sequence
from functools import reduce

from torch_tensor0.engine.ir._arrays import total
from torch_tensor0.engine.ir._expr import Expr, is_constant, lift
from torch_tensor0.engine.ir._marks import unmarked
from torch_tensor0.engine.ir._opcodes import OPCODES
from torch_tensor0.engine.ir._program import Program
from torch_tensor0.engine.jumps._cancelling import Cancelling, driven_steps, is_drawn
from torch_tensor0.engine.jumps._dates import Dates
from torch_tensor0.engine.jumps._edges import random_values
from torch_tensor0.engine.jumps._origins import Origins
from torch_tensor0.engine.jumps._scales import Scales, has_jumps
from torch_tensor0.engine.jumps._trails import Trail, Trails, chosen, has_moved, start_of
from torch_tensor0.engine.tracing._functions import detached

# Noise that makes at least this share of the spread on a path leaves its window as it is.
_WIDE_SCALE = 0.5


class Densities:
    """Flags that say where values have a density, for the ``gaps`` of ``program`` in a run on ``dates``.

    Attributes:
        cancelling: The operations in which noise may cancel.
    """

    def __init__(self, program: Program, dates: Dates, gaps: Sequence[Expr]) -> None:
        self._program, random = program, random_values(program)
        self._flags = _Flags(program, random, len(program.initial))
        self._trails: list[Trails] = [self._flags]
        driven = driven_steps(program, random)
        in_general = _FlagsOfAnyInputs(program, random, len(program.initial))
        may_stall = not all(is_constant(in_general.of(step)[0], 1.0) for step in driven)
        self.cancelling = Cancelling(program, dates, random, driven, gaps, may_stall)
        self._may_cancel = self.cancelling.has_any
        if self._may_cancel:
            origins = Origins(program, random, self._flags.end_of_states)
            self._flags = _NarrowedFlags(origins, self.cancelling)
            self._trails = [self._flags, origins]
        self._scales = None
        if has_jumps(program):
            first_state = self._trails[-1].end_of_states
            self._scales = Scales(program, random, first_state, self.cancelling, driven)
            self._trails.append(self._scales)

    def states(self) -> list[dict[int, Expr]]:
        """The initial, updated and noted states of the program, followed by those that the flags need."""
        sections = (self._program.initial, self._program.updated, self._program.noted)
        return [
            {**section, **{n: value for own in self._trails for n, value in own.states(section).items()}}
            for section in sections
        ]

    def of(self, root: Expr) -> Expr:
        """Whether ``root`` has a density on this path: one flag, or one for each of its entries."""
        return self._flags.of(root)[0]

    def narrowing(self, gap: Expr, spread: Expr, most: float) -> Expr:
        """The share of its width, up to ``most``, that the window of a ``gap`` with this ``spread`` keeps."""
        bounds = [self.of(gap)] if self._may_cancel else []
        if self._scales is not None:
            bounds.append(detached(self._scales.of(gap)[0]) * (1 / (_WIDE_SCALE * spread)))
        share = lift(most)
        for bound in bounds:
            share = _chosen((bound > 0) & (bound < share), bound, share)
        return share


class _Flags(Trails):
    """Flags of 0 or 1, which take no account of noise that cancels."""

    length = 1

    def computed(self, value: Expr) -> Trail:
        if value.op == "result":
            return (_chosen(has_moved(value), lift(1.0), self.of(start_of(value))[0]),)
        if is_drawn(value):
            return (has_moved(value) if value.op == "load" else lift(1.0),)
        flags = [self.of(operand)[0] for operand in value.operands]
        if value.op in ("mul", "scale", "fma"):
            flags = [self.of_product(value, flags[:2]), *flags[2:]]
        elif OPCODES[value.op].crosses:
            flags = [flag if flag.size == 1 else total(flag) > 0 for flag in flags]
        return (reduce(_either, flags, lift(0.0)),)

    def of_product(self, value: Expr, flags: list[Expr]) -> Expr:
        """The flag of the product of the first two operands of ``value``, which have these ``flags``.

        A factor that is 0 leaves an atom, be it a flag or a count on this path, or a volatility on all.
        """
        either = _either(*flags)
        for factor, flag in zip(value.operands, flags, strict=False):
            if self.may_be_zero(factor, flag) and not is_constant(either, 0.0):
                either = _chosen(unmarked(factor) == 0, lift(0.0), either)
        return either

    def may_be_zero(self, factor: Expr, flag: Expr) -> bool:
        return not is_constant(flag, 1.0) and (factor.op != "constant" or is_constant(factor, 0.0))


class _FlagsOfAnyInputs(_Flags):
    """Flags for parameters and streams in general, of which none is 0."""

    def computed(self, value: Expr) -> Trail:
        return (lift(1.0),) if value.op == "load" else super().computed(value)

    def may_be_zero(self, factor: Expr, flag: Expr) -> bool:
        return factor in self.random and not is_constant(flag, 1.0)


class _NarrowedFlags(_Flags):
    """Flags that are multiplied, at each of the ``cancelling`` operations, by the share of noise left."""

    def __init__(self, origins: Origins, cancelling: Cancelling) -> None:
        super().__init__(origins.program, origins.random, len(origins.program.initial))
        self._origins, self._cancelling = origins, cancelling

    def computed(self, value: Expr) -> Trail:
        (flag,) = super().computed(value)
        if value.op == "div":
            flag = self._narrowed(value, flag, self.of(value.operands[0]))
        return (flag * self._origins.share_left(value) if value in self._cancelling else flag,)

    def of_product(self, value: Expr, flags: list[Expr]) -> Expr:
        return self._narrowed(value, super().of_product(value, flags), flags)

    def _narrowed(self, product: Expr, flag: Expr, of_factors: Sequence[Expr]) -> Expr:
        """The ``flag`` of a product. A factor in which noise cancels is small, and makes the product so."""
        if not self._cancelling.is_of_model(product):
            for own in of_factors:
                flag = flag if is_constant(own, 0.0) else _chosen(own > 0, flag.min(own), flag)
        return flag


def _either(first: Expr, second: Expr) -> Expr:
    if is_constant(first, 1.0) or is_constant(second, 0.0) or first is second:
        return first
    return second if is_constant(second, 1.0) or is_constant(first, 0.0) else first.max(second)


def _chosen(condition: Expr, first: Expr, second: Expr) -> Expr:
    return chosen(condition, (first,), (second,))[0]
