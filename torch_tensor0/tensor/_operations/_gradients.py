"""Riesz gradients: the g for which a change dt of a map changes the function by Re inner(g, dt)."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_tensor0.ops._arguments import as_int
from torch_tensor0.tensor._backends._backend import Backend
from torch_tensor0.tensor._compiling import operation
from torch_tensor0.tensor._maps._block_map import BlockMap

Function = Callable[..., Any]


@operation
def _riesz(packed: BlockMap) -> BlockMap:
    backend, mixing = packed._backend, packed._mixing
    still = None if mixing is None else backend.xp.zeros_like(mixing)  # It keeps the leaves of the argument.
    return packed._with(backend.steepest_ascent(packed._weighted(-1)), still)


def _refuse(packed: BlockMap) -> None:
    raise ValueError("The Riesz gradient in a map needs a real function. Leave out holomorphic=True.")


class Gradients:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def value_and_grad(
        self,
        fun: Function,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        holomorphic: bool = False,
        allow_int: bool = False,
        reduce_axes: Sequence[Any] = (),
    ) -> Function:
        """A function that gives the result of ``fun``, and its gradient in the arguments ``argnums``.

        Those may be maps, arrays, or nested lists and dicts of them. A map gets its Riesz gradient, and an
        array its plain one. With ``has_aux``, ``fun`` returns its value and something else.
        """
        if reduce_axes:
            raise ValueError(
                f"reduce_axes must be empty, got {reduce_axes!r}. Sum over them inside the function."
            )
        numbers = (
            tuple([as_int("argnums", n) for n in argnums])
            if isinstance(argnums, Sequence)
            else as_int("argnums", argnums)
        )
        backend, chosen = self._backend, numbers if isinstance(numbers, tuple) else (numbers,)
        plain = backend.value_and_grad(fun, numbers, has_aux, holomorphic, allow_int)

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            if not all(-len(args) <= number < len(args) for number in chosen):
                raise ValueError(
                    f"argnums is {argnums}, but the function was given {len(args)} positional arguments."
                )
            if holomorphic:
                backend.map_containers(_refuse, [args[number] for number in chosen], BlockMap)
            result, gradients = plain(*args, **kwargs)
            return result, backend.map_containers(_riesz, gradients, BlockMap)

        return evaluate

    def grad(
        self,
        fun: Function,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        holomorphic: bool = False,
        allow_int: bool = False,
        reduce_axes: Sequence[Any] = (),
    ) -> Function:
        """Like :func:`value_and_grad`, without the value."""
        both = self.value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes)

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            result, gradients = both(*args, **kwargs)
            return (gradients, result[1]) if has_aux else gradients

        return evaluate
