"""A configuration of a model, spelt out in the names of the process's own parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import distributions

from torch_tensor0 import processes


class Part(NamedTuple):
    """An argument that is an object, such as a kernel or a law: ``make`` of the values called ``names``."""

    label: str
    make: Callable[..., Any]
    names: tuple[str, ...] = ()


class Example(NamedTuple):
    model: type
    values: dict[str, Any]
    options: dict[str, Any]
    refused: str = ""  # The parameters that have no derivative.

    def build(self, n: int = 19, **overrides: Any) -> Any:
        given = self.values | self.options | overrides
        if not any(isinstance(value, torch.Tensor) for value in given.values()):
            given.setdefault("dtype", torch.get_default_dtype())
        for argument, part in list(given.items()):
            if isinstance(part, Part):
                given[argument] = part.make(*[given.pop(name) for name in part.names])
        if self.model is processes.Cir2F:
            common = {name: given[name] for name in ("device", "dtype") if name in given}
            given |= {label: given[label](n, **common) for label in "xy"}
        elif "t_max" not in given:
            given["n"] = n
        return self.model(**given)

    def __str__(self) -> str:
        shown = [value.label if isinstance(value, Part) else value for value in self.options.values()]
        words = [
            value if isinstance(value, str) else name for name, value in zip(self.options, shown, strict=True)
        ]
        return "-".join([self.model.__name__, *words, *["horizon"] * ("t_max" in self.values)])


def examples(
    model: type, values: dict[str, Any], *schemes: str, refused: str = "", **options: Any
) -> list[Example]:
    """One for each scheme, of which the first is the default. ``"reflected"`` stands for ``use_sym=True``."""
    choices = [{"use_sym": True} if scheme == "reflected" else {"scheme": scheme} for scheme in schemes]
    return [Example(model, values, options | choice, refused) for choice in choices or [{}]]


def law(argument: str, kind: type, **values: float) -> tuple[dict[str, float], dict[str, Part]]:
    """The values and the option that give ``argument`` a law that the kernel knows."""

    def make(*given: Any) -> Any:
        if kind.__module__.startswith("torch_tensor0"):
            return kind(**dict(zip(values, given, strict=True)))
        return kind(*[torch.as_tensor(value, dtype=torch.float64) for value in given], validate_args=False)

    named = {f"{argument}_{name}": value for name, value in values.items()}
    return named, {argument: Part(kind.__name__, make, tuple(named))}


def by_torch(law: distributions.Distribution) -> Part:
    return Part(type(law).__name__, lambda: law)
