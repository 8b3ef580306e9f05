"""The jumps and kinks behind each result of a jaxpr, and the inputs that move them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from torch_tensor0.jax._functions._calls import (
    BENT,
    CALLS,
    CUSTOM_CALLS,
    body_of,
    carry_range,
    is_smooth_by_design,
    name_of,
    opened,
    rule_as_a_whole,
)

JUMP, KINK = 1, 2
_STAIRS = ("floor", "ceil", "round", "sign")  # They have no slope between their jumps.
_JUMPING = (*_STAIRS, "rem", "atan2")
_BENDING = frozenset(
    """
    abs max min clamp reduce_max reduce_min cummax cummin sort top_k approx_top_k scatter-max scatter-min
    reduce_window_max reduce_window_min
    """.split()  # noqa: SIM905
)
# Their whole or boolean results change nothing that has a derivative.
_HARMLESS = ("is_finite", "lu")


class Break(NamedTuple):
    """A place where a value is not smooth."""

    order: int  # The first order of derivative that it matters to: JUMP or KINK.
    place: str
    movers: frozenset[int]


class Origin(NamedTuple):
    """What a value rests on."""

    movers: frozenset[int] = frozenset()  # The inputs in which it has a derivative.
    is_random: bool = False
    parts: frozenset[int] = frozenset()  # Those of the paths that it reads, counted from the end.
    breaks: frozenset[Break] = frozenset()


def joined(origins: Sequence[Origin]) -> Origin:
    return Origin(
        frozenset().union(*[each.movers for each in origins]),
        any(each.is_random for each in origins),
        frozenset().union(*[each.parts for each in origins]),
        frozenset().union(*[each.breaks for each in origins]),
    )


class Search(NamedTuple):
    """Follows origins through jaxprs for a chunk of so many ``paths``, within the function ``caller``."""

    paths: int
    caller: str = ""

    def through(self, closed: Any, operands: Sequence[Origin], consts: Sequence[Origin] = ()) -> list[Origin]:
        """The origins of the results of a jaxpr, from those of its ``operands`` and of any ``consts``."""
        jaxpr = opened(closed)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        known.update(zip(jaxpr.constvars, consts, strict=False))

        def read(atom: Any) -> Origin:
            origin = Origin() if isinstance(atom, Literal) else known.get(atom, Origin())
            # An array with an entry for each path may be noise of the user's own.
            is_by_path = self.paths > 1 and self.paths in getattr(atom.aval, "shape", ())
            return origin._replace(is_random=origin.is_random or is_by_path)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            for atom, origin in zip(equation.outvars, results, strict=True):
                known[atom] = origin if _is_inexact(atom) else origin._replace(movers=frozenset())
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, operands: list[Origin]) -> list[Origin]:
        name, params, whole = equation.primitive.name, equation.params, joined(operands)
        if name == "stop_gradient":
            return [Origin(is_random=whole.is_random)]
        if name in CALLS or name in CUSTOM_CALLS:
            return self._called(equation, operands)
        if name == "cond":
            cases = [self.through(branch, operands[1:]) for branch in params["branches"]]
            return [joined([operands[0], *each]) for each in zip(*cases, strict=True)]
        if name == "scan":
            first, last = carry_range(equation)
            consts, scanned = operands[:first], operands[last:]
            return _settled(
                lambda carry: self.through(params["jaxpr"], [*consts, *carry, *scanned]), operands[first:last]
            )
        if name == "while":
            return self._looped(params, operands)
        if name not in ("custom_linear_solve", "scatter"):
            for inner in jaxprs_in_params(params):
                whole = joined([whole, *self.through(inner, [whole] * len(opened(inner).invars))])
        orders = [_order_of(equation, place) for place in range(len(equation.outvars))]
        if any(orders) and is_smooth_by_design(equation):
            return [whole] * len(orders)
        results = [self._with_break(whole, order, name) for order in orders]
        is_flat = name in _STAIRS and orders == [JUMP]
        return [results[0]._replace(movers=frozenset())] if is_flat else results

    def _with_break(self, origin: Origin, order: int, name: str) -> Origin:
        if not (order and origin.movers and origin.is_random):
            return origin
        place = f"`{name}`" + (f" (inside {self.caller})" if self.caller else "")
        return origin._replace(breaks=origin.breaks | {Break(order, place, origin.movers)})

    def _called(self, call: Any, operands: list[Origin]) -> list[Origin]:
        name, whole = name_of(call), joined(operands)
        if is_smooth_by_design(call):
            return [whole] * len(call.outvars)
        if rule_as_a_whole(call) in BENT:
            return [self._with_break(whole, KINK, name)]
        results = self._replace(caller=self.caller or name).through(body_of(call), operands)
        if call.primitive.name in CALLS:
            return results
        # A rule states the first derivative, whatever the body does. That derivative may still jump.
        for place, (atom, result) in enumerate(zip(call.outvars, results, strict=True)):
            if _is_inexact(atom):
                own = {each._replace(order=KINK) for each in result.breaks - whole.breaks}
                results[place] = whole._replace(breaks=whole.breaks | own)
        return results

    def _looped(self, params: dict[str, Any], operands: list[Origin]) -> list[Origin]:
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def turn(carry: list[Origin]) -> list[Origin]:
            (test,) = self.through(params["cond_jaxpr"], [*operands[:first], *carry])
            results = self.through(params["body_jaxpr"], [*operands[first:last], *carry])
            return [joined([test, each]) for each in results]

        return _settled(turn, operands[last:])


def _settled(turn: Callable[[list[Origin]], list[Origin]], carry: list[Origin]) -> list[Origin]:
    """The origins of a loop's results after any number of turns. The ``carry`` comes first among them."""
    while True:
        results = turn(carry)
        grown = [joined(pair) for pair in zip(carry, results, strict=False)]
        if grown == carry:
            return [*carry, *results[len(carry) :]]
        carry = grown


def _order_of(equation: Any, place: int) -> int:
    """JUMP or KINK if the result of ``equation`` at this ``place`` has one in its operands, and else 0."""
    name, operands = equation.primitive.name, equation.invars
    if name in _HARMLESS or _tests_for_nan_or_infinity(equation):
        return 0
    if name == "sort" and (place or equation.params["num_keys"] > 1):
        return JUMP
    if not _is_inexact(equation.outvars[place]):
        return JUMP
    if name in ("abs", "sign") and jnp.issubdtype(operands[0].aval.dtype, jnp.complexfloating):
        return 0
    return JUMP if name in _JUMPING else KINK if name in _BENDING else 0


def _tests_for_nan_or_infinity(equation: Any) -> bool:
    if equation.primitive.name not in ("eq", "ne", "lt", "le", "gt", "ge"):
        return False
    left, right = equation.invars
    return left is right or any(isinstance(x, Literal) and np.isinf(x.val).all() for x in (left, right))


def _is_inexact(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))
