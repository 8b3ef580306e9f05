"""Refusing the second derivative of a payoff with a kink or a jump, whose share no single path shows."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from torch_tensor0.engine.ir._expr import operands_first
from torch_tensor0.modelling._compiled import programs_for
from torch_tensor0.modelling._definition import Definition
from torch_tensor0.ops._graphs import steps_behind
from torch_tensor0.ops._pytrees import tree_leaves
from torch_tensor0.ops._watching import in_custom_function, is_dense, watching
from torch_tensor0.sampling._question import Function

# Beside these, any operator with a whole or boolean result counts, such as a comparison or a sort.
_KINKED_OPERATORS = frozenset(
    """
    abs amax amin aminmax angle atan2 ceil celu clamp clamp_max clamp_min copysign dist elu floor floor_divide
    fmax fmin fmod frac grid_sampler_2d grid_sampler_3d hardshrink hardsigmoid hardswish hardtanh heaviside
    leaky_relu max maximum median min minimum nanmedian prelu_kernel relu remainder renorm round
    rrelu_with_noise scatter_reduce index_reduce sgn sign softshrink threshold trunc cdist_forward
    eq ne lt le gt ge
    """.split()  # noqa: SIM905
)
_KINKED_OPCODES = ("abs", "floor", "lt", "le", "eq", "max", "min")


def refusing_kinks(f: Function, wrt: Sequence[Tensor], definition: Definition) -> Function:
    """``f``, which raises an error if its result rests on a kink or a jump that moves with ``wrt``."""
    statistics = _kinked_statistics(definition)

    def checked(paths: Any) -> Any:
        watcher = _Watcher(wrt)
        for part in tree_leaves(paths):
            watcher.mark(part, watcher.cause_of(part))
        for name, kink in statistics.items():
            if watcher.cause_of(getattr(paths, name)) is not None:
                watcher.mark(getattr(paths, name), kink)
        with watching(watcher.run):
            result = f(paths)
        for part in tree_leaves(result):
            if isinstance(part, Tensor) and (cause := watcher.cause_of(part)):
                raise NotImplementedError(
                    f"greeks: order=2 needs a smooth payoff, but f rests on {cause} of values that move with "
                    "wrt. The second derivative of a path would miss a kink or a jump there. Smooth the "
                    "payoff, for instance by taking the last step in closed form."
                )
        return result

    return checked


class _Watcher:
    """Follows the buffers that move with ``wrt``, even past a ``detach``, and the first kink behind each."""

    def __init__(self, wrt: Sequence[Tensor]) -> None:
        self._wrt = wrt
        self._steps = {torch.autograd.graph.get_gradient_edge(tensor).node for tensor in wrt}
        self._causes: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()

    def cause_of(self, tensor: Tensor) -> str | None:
        """The kink behind ``tensor``. It is "" if the tensor moves smoothly, and None if it stays."""
        if is_dense(tensor) and tensor.untyped_storage() in self._causes:
            return self._causes[tensor.untyped_storage()]
        is_given = any(tensor is given for given in self._wrt)
        return "" if is_given or not self._steps.isdisjoint(steps_behind([tensor])) else None

    def mark(self, tensor: Tensor, cause: str | None) -> None:
        if cause is not None and is_dense(tensor):
            self._causes[tensor.untyped_storage()] = cause

    def run(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name = operator.__name__.partition(".")[0].strip("_")
        causes = [
            self.cause_of(given) for given in tree_leaves((args, keywords)) if isinstance(given, Tensor)
        ]
        result = operator(*args, **keywords)
        reads_values = not (name.endswith("_like") or name.startswith("new_"))
        if reads_values and any(cause is not None for cause in causes):
            parts = [part for part in tree_leaves(result) if isinstance(part, Tensor)]
            cause = next(filter(None, causes), "") or _kink_of(name, args, keywords, parts)
            for part in parts:
                self.mark(part, cause)
        return result


def _kink_of(name: str, args: tuple[Any, ...], keywords: dict[str, Any], results: list[Tensor]) -> str:
    """What to call the operator ``name`` if this use of it may have a kink or a jump, and "" otherwise."""
    is_kinked = (
        name in _KINKED_OPERATORS
        or not all(result.is_floating_point() or result.is_complex() for result in results)
        or keywords.get("rounding_mode") is not None
        or (name in ("norm", "linalg_vector_norm") and args[1:2] not in ((), (2,)))
    )
    if is_kinked:
        return f"`{name}`"
    # Its backward pass may leave the graph, and nothing would show it.
    return "an autograd.Function" if in_custom_function() else ""


def _kinked_statistics(definition: Definition) -> dict[str, str]:
    """The statistics that add a kink or a jump to the model's own steps, with what to call each."""
    specs = definition.variant.statistics
    if not specs:
        return {}
    program = programs_for(definition.key_for(sampler="independent", per_path=())).main
    # The states of the statistics come last.
    recursions = [[program.initial[number], program.updated[number]] for number in sorted(program.initial)]
    of_model = set(map(id, operands_first([root for roots in recursions[: -len(specs)] for root in roots])))
    return {
        spec.name: f"`{expr.op}` in the statistic {spec.name!r}"
        for spec, roots in zip(specs, recursions[-len(specs) :], strict=True)
        for expr in operands_first(roots)
        if expr.op in _KINKED_OPCODES and id(expr) not in of_model
    }
