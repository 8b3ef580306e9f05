"""Derivatives of the Krylov solvers in JAX, in both modes and of any order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from torch_tensor0.tensor._krylov._engine import (
    Arrays,
    Engine,
    ImplicitProblem,
    Operator,
    Problem,
    ReplayedProblem,
    State,
)

_BRANCHES = 16  # Of each level of a nested loop.


def _opened(apply: Operator, like: Array) -> tuple[Callable[..., Array], list[Array]]:
    """``apply`` as a function of the arrays that it captures and then of a vector, and those arrays."""
    traced = jax.make_jaxpr(lambda vector: apply(vector))(like)  # A new function, so that no cache serves it.
    jaxpr = traced.jaxpr
    return lambda captured, vector: jaxpr_as_fun(ClosedJaxpr(jaxpr, captured))(vector)[0], list(traced.consts)


def _pushed_forward(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The tangent of ``function(*primals)``, with no work for the arrays that do not move."""
    leaves, tree = jax.tree.flatten(primals)
    changes = jax.tree.leaves(tangents)
    moving = [place for place, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

    def of_moving(*arrays: Array) -> Any:
        moved = dict(zip(moving, arrays, strict=True))
        return function(
            *jax.tree.unflatten(tree, [moved.get(place, leaf) for place, leaf in enumerate(leaves)])
        )

    return jax.jvp(of_moving, [leaves[place] for place in moving], [changes[place] for place in moving])[1]


def _unmoved(array: Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


def solved(
    engine_for: Callable[..., Engine], staged: Engine, problem: Problem, apply: Operator, inputs: Arrays
) -> tuple[Arrays, Any]:
    """The results of ``problem`` with their derivatives, and its report.

    ``engine_for`` chooses an engine from arrays. Derivatives are always traced, and take the ``staged`` one.
    """
    opened, captured = _opened(apply, inputs[0])

    @jax.custom_jvp
    def solve(captured: list[Array], inputs: Arrays) -> tuple[Arrays, Any]:
        engine = engine_for(*captured, *inputs)
        return jax.tree.map(jnp.asarray, problem.solve(engine, partial(opened, captured), inputs))

    def with_tangents(primals: Any, tangents: Any) -> Any:
        results, report = solve(*primals)
        if isinstance(problem, ReplayedProblem):
            replay = problem.replay
            changes = _pushed_forward(
                lambda captured, inputs: replay(staged, partial(opened, captured), inputs), primals, tangents
            )
        else:
            assert isinstance(problem, ImplicitProblem)
            residual, check = problem.residual, problem.check_derivative
            change = _pushed_forward(
                lambda captured, inputs: residual(staged, partial(opened, captured), inputs, results),
                primals,
                tangents,
            )
            change = engine_for(*jax.tree.leaves(report)).checked(change, check, report)
            changes = problem.tangents(staged, partial(opened, primals[0]), results, report, change)
        return (results, report), (changes, jax.tree.map(_unmoved, report))

    solve.defjvp(with_tangents, symbolic_zeros=True)
    return solve(captured, inputs)


@custom_vmap
def _longest(times: Array) -> Array:
    """``times``, or under ``vmap`` the largest of them. A ``cond`` on a batch would take both branches."""
    return times


@_longest.def_vmap
def _longest_of_batch(size: int, is_batched: Any, times: Array) -> tuple[Array, bool]:
    return _longest(times.max()), False


def repeated(times: Array, most: int, step: Callable[[State], State], state: State) -> State:
    """``step``, at ``most`` so many ``times``, in a loop that reverse mode can pass through.

    Such a loop needs a fixed length. Nested ones skip most of it at once, and keep few states.
    """
    longest = _longest(times)

    def run(span: int, first: Array, state: Any) -> Any:
        if span <= 1:
            return jax.tree.map(partial(jnp.where, first < times), step(state), state)
        part = span // _BRANCHES

        @jax.checkpoint
        def branch(state: Any, first: Array) -> tuple[Any, None]:
            return lax.cond(first < longest, partial(run, part, first), lambda state: state, state), None

        return lax.scan(branch, state, first + part * jnp.arange(_BRANCHES))[0]

    return run(most, jnp.zeros((), int), state)
