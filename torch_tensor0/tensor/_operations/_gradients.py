"""Riesz gradients: the g for which a change dt of a map changes the function by Re inner(g, dt)."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_tensor0.ops._arguments import as_int
from torch_tensor0.tensor._backends._backend import Backend
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_vector import weighted
from torch_tensor0.tensor._maps._packed import backend_of, mixing_of, with_arrays
from torch_tensor0.tensor._maps._tensor_map import BlockMap

Function = Callable[..., Any]


@operation
def _riesz(packed: BlockMap) -> BlockMap:
    backend, mixing = backend_of(packed), mixing_of(packed)
    still = None if mixing is None else backend.xp.zeros_like(mixing)  # It keeps the leaves of the argument.
    return with_arrays(packed, backend, backend.steepest_ascent(weighted(packed, -1)), still)


def _refuse(packed: BlockMap) -> None:
    raise ValueError("grad: the Riesz gradient in a map needs a real function. Leave out holomorphic=True.")


def gradient_functions(backend: Backend) -> tuple[Callable[..., Function], Callable[..., Function]]:
    """The public ``grad`` and ``value_and_grad`` of one array library."""

    def value_and_grad(
        fun: Function,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        holomorphic: bool = False,
        allow_int: bool = False,
        reduce_axes: Sequence[Any] = (),
    ) -> Function:
        """A function that evaluates ``fun``, and returns ``(result, gradient)``.

        A map gets its Riesz gradient, and an array its ordinary one. The arguments are those of :func:`grad`.
        With ``has_aux``, the result is the pair ``(value, aux)`` that ``fun`` returns.
        """
        if reduce_axes:
            raise ValueError(
                f"grad: reduce_axes must be empty, got {reduce_axes!r}. Sum over them inside the function."
            )
        listed = argnums if isinstance(argnums, Sequence) else [argnums]
        chosen = tuple([as_int("grad: argnums", number) for number in listed])
        places = chosen if isinstance(argnums, Sequence) else chosen[0]
        of_packed_arrays = backend.value_and_grad(fun, places, has_aux, holomorphic, allow_int)

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            if not all(-len(args) <= number < len(args) for number in chosen):
                raise ValueError(
                    f"grad: argnums is {argnums}, but the function was given {len(args)} positional "
                    "arguments."
                )
            if holomorphic:
                backend.map_containers(_refuse, [args[number] for number in chosen], BlockMap)
            result, gradients = of_packed_arrays(*args, **kwargs)
            return result, backend.map_containers(_riesz, gradients, BlockMap)

        return evaluate

    def grad(
        fun: Function,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        holomorphic: bool = False,
        allow_int: bool = False,
        reduce_axes: Sequence[Any] = (),
    ) -> Function:
        """A function that takes the arguments of ``fun``, and returns its gradient.

        A map ``t`` gets its Riesz gradient: the map ``g`` for which a change ``dt`` changes the value by
        ``inner(g, dt).real``. An array gets its ordinary gradient.

        Args:
            fun: A function with a real 0-d result.
            argnums: The place of the argument to differentiate in, or several places for a tuple of
                gradients. Such an argument is a map, an array, or nested lists and dicts of them.
            has_aux: Whether ``fun`` returns ``(value, aux)``. The result is then ``(gradient, aux)``.
            holomorphic: Whether ``fun`` is a holomorphic function of complex arrays. Maps are then refused.
            allow_int: Whether an integer argument is accepted. Its gradient is zero.
            reduce_axes: Must be empty. It completes the signature of ``jax.grad``.

        Example:
            >>> from torch_tensor0 import tensor as t0
            >>> v = t0.space(t0.SU2Irrep, {0: 2, 1: 1})
            >>> a = t0.random_normal(0, t0.hom([v], [v]), dtype="float64")
            >>> gradient = t0.grad(lambda x: x.norm() ** 2)(a)
            >>> bool(t0.allclose(gradient, 2 * a, rtol=1e-12, atol=0))
            True
        """
        both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes)

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            result, gradients = both(*args, **kwargs)
            return (gradients, result[1]) if has_aux else gradients

        return evaluate

    # Pickle finds a function by this name.
    grad.__qualname__, value_and_grad.__qualname__ = "grad", "value_and_grad"
    return grad, value_and_grad
