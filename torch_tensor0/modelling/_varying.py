"""Arguments that differ from step to step, or from path to path."""

from dataclasses import dataclass

from torch_tensor0.modelling._parameters import Value


@dataclass(frozen=True)
class PerStep:
    """A parameter that changes with time: its last axis has a value for each step, or for each grid point."""

    values: Value


@dataclass(frozen=True)
class PerPath:
    """A parameter, such as a starting value, whose last axis has a value for each path.

    Path i reads entry i. For a vector, that axis comes before the components.
    """

    values: Value
