"""What ``expectation`` and ``greeks`` are asked to average. It takes torch's tensors or JAX's arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Function = Callable[[Any], Any]


class Question:
    """A user's payoffs and controls as one function of the paths, which gives a flat list of arrays.

    The payoffs come first, and then one array for each control. Only a call of ``f`` can tell how many
    payoffs there are, so ``payoff_count`` and ``structured`` serve once a list has been made.
    """

    def __init__(self, call: str, f: Function, control: Any, array: type) -> None:
        if not callable(f):
            raise TypeError(f"{call} takes the function first and then m, but f is {f!r}.")
        pairs = _control_pairs(call, control)
        self.call = call
        self.f = f
        self.controls: list[Function] = [g for g, _ in pairs]
        self.known_means: list[Any] = [known_mean for _, known_mean in pairs]
        self.array = array
        self.names: list[Any] | None = None  # None unless f gives a dict.
        self.payoff_count = 0

    def __call__(self, paths: Any) -> list[Any]:
        return self.flattened(self.answers(paths))

    def answers(self, paths: Any) -> tuple[Any, list[Any]]:
        """What ``f`` and each control give. It changes nothing here, so it may run in a checkpoint."""
        payoffs = self.f(paths)
        return dict(payoffs) if isinstance(payoffs, Mapping) else payoffs, [g(paths) for g in self.controls]

    def flattened(self, answers: tuple[Any, list[Any]]) -> list[Any]:
        """The arrays of ``answers`` as a list. The names of the payoffs are kept for ``structured``."""
        payoffs, controls = answers
        names = list(payoffs) if isinstance(payoffs, dict) else None
        values = [payoffs] if names is None else list(payoffs.values())
        if not values or not all([isinstance(value, self.array) for value in values]):
            found = ", ".join([type(value).__name__ for value in values]) or "an empty dict"
            raise TypeError(f"{self.call}: f must return one tensor or a dict of tensors, got {found}.")
        for value in controls:
            if not isinstance(value, self.array):
                raise TypeError(
                    f"{self.call}: a control must return one tensor, got {type(value).__name__}. "
                    "For several, pass a list of pairs."
                )
        if self.payoff_count and names != self.names:
            raise ValueError(
                f"{self.call}: f must give the same names for every chunk of paths, but gave {self.names} "
                f"and then {names}."
            )
        self.names = names
        self.payoff_count = len(values)
        return [*values, *controls]

    def unflattened(self, values: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The answers whose arrays are ``values``."""
        return self.structured(values[: self.payoff_count]), list(values[self.payoff_count :])

    def structured(self, results: Sequence[Any]) -> Any:
        """One result for each payoff, arranged as ``f`` arranges the payoffs."""
        return results[0] if self.names is None else dict(zip(self.names, results, strict=True))


def _control_pairs(call: str, control: Any) -> list[Any]:
    def is_pair(value: Any) -> bool:
        is_two = isinstance(value, (tuple, list)) and len(value) == 2
        return is_two and callable(value[0]) and not callable(value[1]) and value[1] is not None

    if control is None:
        return []
    if is_pair(control):
        return [control]
    if not isinstance(control, (tuple, list)) or not all([is_pair(pair) for pair in control]):
        raise TypeError(
            f"{call}: control must be a pair (g, known_mean) of a function of the paths and its exact mean, "
            f"or a list of such pairs; got {control!r}."
        )
    return list(control)
