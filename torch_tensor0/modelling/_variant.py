"""The ways in which a process can differ from its model's default, and the arguments that ask for them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch_tensor0.modelling._parameters import Value
from torch_tensor0.modelling._statistics import StatisticSpec

SAMPLERS = ("independent", "antithetic", "sobol")
# The sides of a pair of coupled grids.
FINE, COARSE = "fine", "coarse"
# The parameter that holds the argument times.
GRID = "grid"
# Inputs that tell the kernel whether the conditions hold on whole arrays, and on values that vary.
VALID, VALID_THROUGHOUT = "valid", "valid_throughout"
# Inputs on an uneven grid: its first time, each step's change of time, and the time that it reaches.
ORIGIN, STEP, REACHED = "times_origin", "times", "times_reached"
# The one stream that is independent of the kernel's draws, and whose sign means something.
JUMPS = "jumps"
# An input whose name begins with this holds a user's data. Even as a stream, it is no noise.
CONTEXT = "context"


@dataclass(frozen=True)
class PerStep:
    """A parameter that changes with time. A function of time can be passed without this wrapper.

    Args:
        values: Its last axis has a value for each step, or for each grid point. For a vector or a matrix,
            that axis comes before the components.

    Example:
        >>> from torch_tensor0.processes import Gbm, PerStep
        >>> Gbm(0.05, PerStep([0.1, 0.2, 0.3]), n=4).sample_par(10).shape
        torch.Size([10, 4])
    """

    values: Value


@dataclass(frozen=True)
class PerPath:
    """A parameter, such as a starting value, that differs from path to path.

    It cannot restart a draw, whose state may differ from its results. ``Process.sample_state`` does that.

    Args:
        values: Path i reads entry i of its last axis. For a vector, that axis comes before the components.

    Example:
        >>> from torch_tensor0.processes import Gbm, PerPath
        >>> Gbm(0.05, 0.2, n=4, x0=PerPath([90.0, 110.0])).sample_par(2)[:, 0]
        tensor([ 90., 110.])
    """

    values: Value


class Variant(NamedTuple):
    """How the program of a process differs from the one that its model declares."""

    per_step: tuple[str, ...] = ()
    per_path: tuple[str, ...] = ()
    is_uneven: bool = False
    statistics: tuple[StatisticSpec, ...] = ()
    extras: tuple[str, ...] = ()  # The parameters of the statistics.
    sampler: str = "independent"
    takes_noise: bool = False
    is_scored: bool = False  # If it has discrete draws, a last output is their log likelihood ratio.
    marks_variances: bool = False  # The two laws of a QE step are marked, for ``jumps/_atoms.py``.
    resumes: bool = False  # It goes on from given states.
    gives_state: bool = False  # Its one output is its states.
    is_compensated: bool = False  # With either of those: its sums are, and their residues are states too.
    coupling: str | None = None  # FINE or COARSE, on one of a pair of grids that share their noise.
    watches_approximations: bool = False  # Its one output tells whether a derivative has been a stand-in.

    @property
    def varying(self) -> tuple[str, ...]:
        """The parameters that change with time or by path."""
        return self.per_step + self.per_path

    @property
    def is_default(self) -> bool:
        """Whether this variant leaves the declared program as it is."""
        is_rewritten = self.varying or self.is_uneven or self.statistics or self.takes_noise or self.is_scored
        is_walked_otherwise = self.resumes or self.gives_state or self.coupling or self.watches_approximations
        return not (is_rewritten or is_walked_otherwise) and self.sampler == "independent"
