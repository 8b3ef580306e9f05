"""Derivatives of the Krylov solvers in torch.

Nobody lists the tensors that a user's function captures. So the function is applied once more, to the
solution, and autograd follows that application. A *change* is a tensor of zeros that has the derivative of
such a result. Linear maps of changes, added to the solution, give it its own derivative.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tensor0.ops._batches import for_each_member
from torch_tensor0.ops._calls import transform_level
from torch_tensor0.ops._modes import forward_mode_on, primal_of, transforms_active
from torch_tensor0.tensor._krylov._engine import (
    Arrays,
    Engine,
    ImplicitProblem,
    Inverter,
    Operator,
    Problem,
    ReplayedProblem,
)


def _refuse_second_order(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "In torch, eigsolve and linsolve have first derivatives only. For higher ones, use JAX, or a dense "
        "factorisation."
    )


class _LastDerivative(torch.autograd.Function):
    """``apply(derivative, *sources)`` is ``derivative``, which cannot be differentiated in its sources."""

    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse_second_order)  # type: ignore[assignment]

    @staticmethod
    def forward(derivative: Tensor, *sources: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass


class _Change(torch.autograd.Function):
    """``apply(array, linear, adjoint)`` is zero, with the derivative of ``linear(array)``."""

    @staticmethod
    def forward(array: Tensor, linear: Callable[..., Tensor], adjoint: Callable[..., Tensor]) -> Tensor:
        return torch.zeros_like(array)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        array, ctx.linear, ctx.adjoint = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(array)
        ctx.save_for_forward(array)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        return _LastDerivative.apply(ctx.adjoint(grad.detach()), grad, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, change: Tensor, *_: None) -> Tensor:
        tangent = for_each_member(ctx.linear, change)
        with forward_mode_on():
            return _LastDerivative.apply(tangent, change, primal_of(ctx.saved_tensors[0]))

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> NoReturn:
        """Torch asks for this under the vmap of a Jacobian, where only the derivatives have a batch."""
        raise NotImplementedError("In torch, eigsolve and linsolve cannot run under vmap.")


def _without_derivative(apply: Operator) -> Operator:
    def still(vector: Tensor) -> Tensor:
        with torch.no_grad():
            return apply(vector).detach()

    return still


def _adjoint_of(apply: Operator, like: Tensor) -> Operator:
    """The adjoint, from a graph that is recorded now. By the backward pass, a closure may have changed."""
    point = torch.zeros_like(like)
    if transforms_active():
        pull_back = torch.func.vjp(lambda vector: apply(vector.clone()), point)[1]
        return lambda vector: pull_back(vector, create_graph=False)[0].detach()
    with torch.enable_grad():
        image = apply(point.requires_grad_().clone())
    return lambda vector: torch.autograd.grad(image, point, vector, retain_graph=True)[0].detach()


def inverse(engine: Engine, invert: Inverter, apply: Operator, change: Tensor, may_go_unused: bool) -> Tensor:
    adjoint = _adjoint_of(apply, change.detach()) if torch.is_grad_enabled() else None
    level = transform_level()

    def linear(tangent: Tensor) -> Tensor:
        if transform_level() < level:  # An outer transform asks, which cannot see what apply captures.
            _refuse_second_order()
        return invert(engine, _without_derivative(apply), tangent, may_go_unused)

    def pulled_back(grad: Tensor) -> Tensor:
        assert adjoint is not None
        return for_each_member(lambda member: invert(engine, adjoint, member, False), grad)

    return _Change.apply(change, linear, pulled_back)


def solved(engine: Engine, problem: Problem, apply: Operator, inputs: Arrays) -> tuple[Arrays, Any]:
    """The results of ``problem`` with their derivatives, and its report."""
    results, report = problem.solve(
        engine, _without_derivative(apply), tuple(array.detach() for array in inputs)
    )
    if isinstance(problem, ReplayedProblem):
        changes = tuple(array - array.detach() for array in problem.replay(engine, apply, inputs))
    else:
        assert isinstance(problem, ImplicitProblem)

        def checked(derivative: Tensor) -> Tensor:
            problem.check_derivative(report)
            return derivative

        change = _Change.apply(problem.residual(engine, apply, inputs, results), checked, checked)
        changes = problem.tangents(engine, apply, results, report, change)
    return tuple(result + change for result, change in zip(results, changes, strict=True)), report
