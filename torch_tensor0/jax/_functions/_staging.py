"""Makes a ``Graph`` of a jaxpr.

Calls are inlined, and loops unrolled. Only what depends on the function's arguments becomes a step. What
depends on numbers alone is computed now, and what depends on captured arrays is left to JAX, which so carries
their derivatives. The arrays that the steps then read are the graph's further inputs.
"""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.extend.core import Literal
from torch import Tensor

from torch_tensor0.jax._functions._calls import (
    CALLS,
    CUSTOM_CALLS,
    body_of,
    bound,
    carry_range,
    elementwise_rule,
    has_plain_derivative,
    is_in_a_shift,
    is_smooth_by_design,
    name_of,
    opened,
    rule_as_a_whole,
    search_side,
    stops_what_cancels,
)
from torch_tensor0.jax._functions._custom import Custom
from torch_tensor0.jax._functions._graph import Graph, Step, as_kind, constant_step
from torch_tensor0.jax._functions._indexing import (
    COMBINATIONS,
    gather_windows,
    scatter_windows,
    slice_windows,
)
from torch_tensor0.jax._functions._rules import RULES

_MOST_STEPS = 1 << 15
# A custom rule often calls its own function, so the rules of rules have to end somewhere.
_MOST_CUSTOM_ORDERS = 3
# Inside a smooth function, these only choose among its formulas.
_CHOOSING = ("lt", "le", "gt", "ge", "eq", "ne", "sign")
_KINDS = {
    "bool": "b",
    **dict.fromkeys(("int32", "int64"), "i"),
    **dict.fromkeys(("float32", "float64"), "f"),
    **dict.fromkeys(("complex64", "complex128"), "c"),
}


class Unsupported(TypeError):
    """A function does something to its arguments that has no rule. The message says what."""


class _Varying(NamedTuple):
    """A value that depends on the function's arguments."""

    step: int


# A tensor holds fixed numbers, and a JAX array is captured or computed from what is.
Value: TypeAlias = _Varying | Tensor | jax.Array


def graph_of(closed: Any, name: str) -> tuple[Graph, list[jax.Array]]:
    """The graph of a closed jaxpr, and the arrays that it takes after the arguments.

    Raises:
        Unsupported: If a result depends on an operation without a rule.
    """
    stager = _Stager(name)
    return stager.finished(stager.call(closed, stager.arguments(closed.in_avals)))


class _Stager:
    def __init__(self, name: str, order: int = 0) -> None:
        self.name = name
        self.order = order  # How many custom rules this is inside.
        self.steps: dict[Step, int] = {}  # Equal steps are one.
        self.captured: dict[int, jax.Array] = {}  # By identity.
        self.callers: list[str] = []  # The functions that are being inlined, from the outermost on.
        self.smooth_callers = 0  # How many of them are smooth by design.

    def arguments(self, avals: Sequence[Any]) -> list[Value]:
        steps = [Step("input", _kind(aval), (), (("place", place),)) for place, aval in enumerate(avals)]
        return [self._add(step) for step in steps]

    def call(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        """The results of a jaxpr, closed or not."""
        jaxpr, consts = opened(closed), getattr(closed, "consts", ())
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(_held, consts), *operands), strict=True))

        def read(atom: Any) -> Value:
            return _held(atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def finished(self, results: Sequence[Value], first_place: int = 0) -> tuple[Graph, list[jax.Array]]:
        """The graph of the steps that ``results`` need, and the arrays that it takes after its arguments."""
        last = [self._number(result) for result in results]
        steps, needed = list(self.steps), set(last)
        for number in reversed(range(len(steps))):
            needed.update(steps[number].operands if number in needed else ())
        first_place = first_place or sum(step.rule == "input" for step in steps)
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        kept: list[Step] = []
        arrays: list[jax.Array] = []
        for step in (steps[old] for old in numbers):
            if step.rule == "refused":
                raise Unsupported(dict(step.params)["reason"])
            if step.rule == "captured":
                array = self.captured[dict(step.params)["identity"]]
                step = Step("input", step.kind, (), (("place", first_place + len(arrays)),))
                arrays.append(array)
            kept.append(step._replace(operands=tuple(numbers[old] for old in step.operands)))
        return Graph(tuple(kept), tuple(numbers[old] for old in last)), arrays

    def _add(self, step: Step) -> _Varying:
        if len(self.steps) > _MOST_STEPS:
            raise Unsupported(f"has more than {_MOST_STEPS:,} operations, once its loops are unrolled")
        return _Varying(self.steps.setdefault(step, len(self.steps)))

    def _number(self, value: Value) -> int:
        """The number of the step that gives ``value``."""
        if isinstance(value, Tensor):
            value = self._add(constant_step(value))
        elif not isinstance(value, _Varying):
            self.captured[id(value)] = value
            kind = "i" if jnp.issubdtype(value.dtype, jnp.integer) else _kind(value)
            value = self._add(Step("captured", kind, (), (("identity", id(value)),)))
        return value.step

    def _step(self, rule: str, kind: str, *operands: Value, **params: Any) -> Value:
        if all(isinstance(operand, Tensor) for operand in operands):
            return as_kind(RULES[rule](*operands, **params), kind, torch.float64)
        return self._add(Step(rule, kind, tuple(map(self._number, operands)), tuple(sorted(params.items()))))

    def _equation(self, equation: Any, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if equation.effects and not (name in CALLS or name in CUSTOM_CALLS or name in ("scan", "cond")):
            raise Unsupported(f"calls {name}, which has a side effect")
        varies = any(isinstance(operand, _Varying) for operand in operands)
        is_fixed = all(isinstance(operand, Tensor) for operand in operands)
        odd = [str(atom.aval.dtype) for atom in equation.outvars if not _kind(atom.aval)]
        results = None
        if (varies or is_fixed or equation.effects) and not odd:
            results = self._by_rule(equation, operands)
        if results is not None:
            return results
        if not varies:
            return [_held(array) for array in _in_jax(equation, operands)]
        # It is an error only if a result needs it.
        reason = (
            f"computes in {odd[0]}" if odd else f"applies {name} to a value that depends on its arguments"
        )
        reason += f" (inside {self.callers[0]})" if self.callers else ""
        return [self._add(Step("refused", "f", (), (("reason", reason),)))] * len(equation.outvars)

    def _by_rule(self, equation: Any, operands: list[Value]) -> list[Value] | None:
        name, params = equation.primitive.name, equation.params
        kinds = [_kind(atom.aval) for atom in equation.outvars]
        if name in CALLS or name in CUSTOM_CALLS:
            return self._called(equation, operands)
        if name == "scan":
            return self._unrolled(equation, operands)
        if name == "cond":
            which, *rest = operands
            if isinstance(which, Tensor):
                return self.call(params["branches"][int(which)], rest)
            cases = zip(*[self.call(branch, rest) for branch in params["branches"]], strict=True)
            return [
                self._step("select_n", kind, which, *each) for kind, each in zip(kinds, cases, strict=True)
            ]
        if name == "platform_index" and None in params["platforms"]:  # Its branches mean the same.
            return [torch.tensor(params["platforms"].index(None), device="cpu")]
        if name == "optimization_barrier" or (name == "stop_gradient" and stops_what_cancels(equation)):
            return operands
        if name in ("gather", "dynamic_slice", "dynamic_update_slice", *COMBINATIONS):
            return self._indexed(equation, operands)
        if name in ("split", "unstack", "sort"):
            return self._with_several_results(equation, operands)
        if name not in RULES or len(kinds) != 1:
            return None
        if name == "abs" and _kind(equation.invars[0].aval) == "f" and self._is_smooth(equation):
            return [self._step("abs_at_a_seam", "f", *operands)]
        is_shift = name in ("reduce_max", "max") and is_in_a_shift(equation)
        if is_shift or (name in _CHOOSING and self._is_smooth(equation)):
            operands = [
                self._at_a_seam(x, atom.aval) for x, atom in zip(operands, equation.invars, strict=True)
            ]
        wanted = {key: _frozen(params[key]) for key in _keywords_of(name) if key in params}
        return [self._step(name, kinds[0], *operands, **wanted)]

    def _is_smooth(self, equation: Any) -> bool:
        return bool(self.smooth_callers) or is_smooth_by_design(equation)

    def _at_a_seam(self, value: Value, aval: Any) -> Value:
        return self._step("seam", "f", value) if _kind(aval) == "f" else value

    def _called(self, equation: Any, operands: list[Value]) -> list[Value]:
        if rule := elementwise_rule(equation) or rule_as_a_whole(equation):
            return [self._step(rule, "f", *operands)]
        if side := search_side(equation):
            return [
                self._step("searchsorted", "i", *operands, side=side, shape=equation.outvars[0].aval.shape)
            ]
        varies = any(isinstance(operand, _Varying) for operand in operands)
        if varies and not has_plain_derivative(equation):
            return self._with_own_derivative(equation, operands)
        is_smooth = is_smooth_by_design(equation)
        self.callers.append(name_of(equation))
        self.smooth_callers += is_smooth
        results = self.call(body_of(equation), operands)
        self.smooth_callers -= is_smooth
        self.callers.pop()
        return results

    def _with_own_derivative(self, equation: Any, operands: list[Value]) -> list[Value]:
        """The results of a ``custom_jvp`` or ``custom_vjp``, whose rule the derivatives follow."""
        avals = [atom.aval for atom in equation.invars]
        kinds = [_kind(atom.aval) for atom in equation.outvars]
        moving = tuple(
            place
            for place, operand in enumerate(operands)
            if _kind(avals[place]) in ("f", "c") and not isinstance(operand, Tensor)
        )
        inner = _Stager(self.name, _MOST_CUSTOM_ORDERS)  # The rules of what it calls are never used.
        value, captured = inner.finished(inner.call(body_of(equation), inner.arguments(avals)))
        tangent, reason = None, ""
        if equation.primitive.name == "custom_vjp_call":
            reason = "which has a custom_vjp. Give it a custom_jvp"
        elif self.order == _MOST_CUSTOM_ORDERS:
            reason = f"whose custom_jvp is followed only to order {_MOST_CUSTOM_ORDERS}"
        elif not set(kinds) <= {"f", "c"}:
            reason = "which has a custom_jvp and a result that is not a float"
        else:
            try:
                tangent, of_rule = self._tangent(equation, moving, len(captured))
                captured += of_rule
            except Unsupported as error:
                reason = f"whose custom_jvp {error}"
        refusal = f"Cannot differentiate {self.name}: it calls {name_of(equation)}, {reason}."
        function = Custom(value, tangent, moving, refusal)
        numbers = tuple(map(self._number, (*operands, *captured)))
        call = self._add(Step("custom", "f", numbers, (("function", function),)))
        return [
            self._add(Step("result", kind, (call.step,), (("place", i),))) for i, kind in enumerate(kinds)
        ]

    def _tangent(self, equation: Any, moving: tuple[int, ...], skipped: int) -> tuple[Graph, list[jax.Array]]:
        """A custom rule, which takes the operands, ``skipped`` inputs, its own arrays and the changes."""

        def changes(point: list[jax.Array], directions: list[jax.Array]) -> Any:
            def function(*moved: jax.Array) -> list[jax.Array]:
                replaced = dict(zip(moving, moved, strict=True))
                return _in_jax(equation, [replaced.get(place, x) for place, x in enumerate(point)])

            return jax.jvp(function, [point[place] for place in moving], directions)[1]

        avals = [atom.aval for atom in equation.invars]
        closed = jax.make_jaxpr(changes)(avals, [avals[place] for place in moving])
        inner = _Stager(self.name, self.order + 1)
        # Counted from the end, the changes need not know how many arrays come before them.
        last = [
            Step("input", _kind(avals[i]), (), (("place", k),)) for k, i in enumerate(moving, -len(moving))
        ]
        results = inner.call(closed, [*inner.arguments(avals), *map(inner._add, last)])
        return inner.finished(results, len(avals) + skipped)

    def _unrolled(self, equation: Any, operands: list[Value]) -> list[Value] | None:
        params = equation.params
        if not 0 < params["length"] <= _MOST_STEPS:
            return None
        first, last = carry_range(equation)
        consts, carry, scanned = operands[:first], operands[first:last], operands[last:]
        kinds = [_kind(atom.aval) for atom in equation.invars[last:]]
        rows = {}
        for turn in range(params["length"])[:: -1 if params["reverse"] else 1]:
            parts = [
                x[turn] if not isinstance(x, _Varying) else self._step("part", kind, x, axis=0, number=turn)
                for x, kind in zip(scanned, kinds, strict=True)
            ]
            results = self.call(params["jaxpr"], [*consts, *carry, *parts])
            carry, rows[turn] = results[: len(carry)], results[len(carry) :]
        columns = zip(*[rows[turn] for turn in sorted(rows)], strict=True)
        pairs = zip(equation.outvars[len(carry) :], columns, strict=True)
        return carry + [self._step("stack", _kind(atom.aval), *column, axis=0) for atom, column in pairs]

    def _indexed(self, equation: Any, operands: list[Value]) -> list[Value] | None:
        name, params = equation.primitive.name, equation.params
        shape, kind = equation.invars[0].aval.shape, _kind(equation.outvars[0].aval)
        numbers, mode = params.get("dimension_numbers"), params.get("mode")
        updates, is_filled = None, False
        if name == "gather":
            x, indices = operands
            is_filled = mode == lax.GatherScatterMode.FILL_OR_DROP
            windows = gather_windows(shape, numbers, _frozen(params["slice_sizes"]), not is_filled)
        elif name in COMBINATIONS:
            if name == "scatter" and params["update_jaxpr"] is not None and params["update_jaxpr"].eqns:
                return None  # It is x.at[i].apply(f).
            x, indices, updates = operands
            is_clipped = mode == lax.GatherScatterMode.CLIP
            windows = scatter_windows(shape, numbers, equation.invars[2].aval.shape, is_clipped)
        else:
            x, *starts = operands
            sizes = equation.outvars[0].aval.shape
            if name == "dynamic_update_slice":
                updates, sizes = starts.pop(0), equation.invars[1].aval.shape
            if not starts:
                return [x if updates is None else updates]
            indices, windows = self._step("stack", "i", *starts, axis=0), slice_windows(shape, sizes)
        places = self._step("positions", "i", indices, windows=windows)
        if updates is None:
            if not is_filled or (isinstance(places, Tensor) and bool((places >= 0).all())):
                return [self._step("take", kind, x, places)]
            found = self._step("take", kind, x, self._step("max", "i", places, _held(0)))
            is_inside = self._step("ge", "b", places, _held(0))
            return [self._step("select_n", kind, is_inside, _held(params["fill_value"]), found)]
        how = name if name in COMBINATIONS else "scatter"
        if isinstance(places, Tensor):
            return [self._step("put_at", kind, x, updates, places=tuple(places.flatten().tolist()), how=how)]
        return [self._step("put", kind, x, updates, places, how=how)]

    def _with_several_results(self, equation: Any, operands: list[Value]) -> list[Value] | None:
        name, params = equation.primitive.name, equation.params
        kinds = [_kind(atom.aval) for atom in equation.outvars]
        if name == "sort":
            if params["num_keys"] != 1 or "c" in kinds:
                return None
            keys, axis = operands[0], params["dimension"]
            order = self._step("argsort", "i", keys, axis=axis)
            pairs = zip(kinds[1:], operands[1:], strict=True)
            # The keys only bend where two of them cross, while their order jumps.
            others = [self._step("take_along", kind, x, order, axis=axis) for kind, x in pairs]
            return [self._step("sorted", kinds[0], keys, axis=axis), *others]
        if name == "unstack":
            return [
                self._step("part", kinds[0], *operands, axis=params["axis"], number=i)
                for i in range(len(kinds))
            ]
        sizes = [int(size) for size in params["sizes"]]
        return [
            self._step("range", kinds[0], *operands, axis=params["axis"], first=sum(sizes[:i]), size=size)
            for i, size in enumerate(sizes)
        ]


def _kind(aval: Any) -> str:
    """The kind of the dtype of ``aval``, or "" for one whose arithmetic a kernel does not have."""
    return _KINDS.get(str(aval.dtype), "")


def _held(value: Any) -> Value:
    """A number or an array as a value. As among a process's arguments, JAX's floats are never fixed."""
    if isinstance(value, jax.Array):
        is_whole = jnp.issubdtype(value.dtype, jnp.integer) or value.dtype == bool
        if isinstance(value, jax.core.Tracer) or not is_whole:
            return value
    # NumPy would round a Python float to the width that JAX has noted on it.
    array = np.asarray(float(value) if isinstance(value, float) else value)
    wide = {"b": bool, "i": np.int64, "u": np.int64, "c": np.complex128}.get(array.dtype.kind, np.float64)
    return torch.from_numpy(np.array(array, wide))


def _in_jax(equation: Any, operands: Sequence[Any]) -> list[jax.Array]:
    """The results of ``equation``, computed or traced by JAX."""
    arrays = [
        operand.numpy().astype(atom.aval.dtype) if isinstance(operand, Tensor) else operand
        for operand, atom in zip(operands, equation.invars, strict=True)
    ]
    return bound(equation, arrays)


@cache
def _keywords_of(name: str) -> tuple[str, ...]:
    """The parameters of the primitive ``name`` that its rule takes."""
    if not inspect.isfunction(RULES[name]):
        return ()
    parameters = inspect.signature(RULES[name]).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)


def _frozen(param: Any) -> Any:
    if isinstance(param, (list, tuple)):
        return tuple(map(_frozen, param))
    return int(param) if isinstance(param, np.integer) else param
