"""The one table of examples, which the tests, the benchmarks and the model reference share."""

from catalogue.diffusions import DIFFUSIONS, SERIES
from catalogue.example import Example
from catalogue.jumps import EVENTS, JUMPS
from catalogue.markets import RATES, VOLATILITY
from catalogue.memory import MEMORY

GROUPS = {
    "Diffusions": DIFFUSIONS,
    "Volatility and correlation": VOLATILITY,
    "Interest rates": RATES,
    "Jumps and Levy processes": JUMPS,
    "Point processes and walks": EVENTS,
    "Noise and time series": SERIES,
    "Fractional, rough and Volterra processes": MEMORY,
}
EXAMPLES = [example for group in GROUPS.values() for example in group]


def example_of(model: type) -> Example:
    """The first of ``model``, which has its default scheme."""
    return next(example for example in EXAMPLES if example.model is model)


DEFAULTS = [example_of(model) for model in dict.fromkeys(example.model for example in EXAMPLES)]
