"""Selections from the table of examples."""

import pytest

from catalogue.markets import HESTON
from catalogue.table import DEFAULTS, EXAMPLES
from support.checks import parts
from torch_tensor0.processes import Bm, Cir, Gbm, Heston, Ou
from torch_tensor0.processes._process import sampler_of

# Between them these use each step of a square-root state, so the costlier tests stop at them.
CORE = [example for example in EXAMPLES if example.model in (Bm, Gbm, Ou, Cir, Heston)]

every_example = pytest.mark.parametrize("example", EXAMPLES, ids=str)
every_model = pytest.mark.parametrize("example", DEFAULTS, ids=str)
core_examples = pytest.mark.parametrize("example", CORE, ids=str)
smooth_core_examples = pytest.mark.parametrize(
    "example",
    [e for e in CORE if e.model not in (Cir, Heston) or e.options.get("scheme") != "exact"],
    ids=str,
)


def heston(n=19, **overrides):
    return Heston(n=n, **(HESTON | {"scheme": "euler"} | overrides))


def text_of(process):
    """The text of the program that samples ``process``."""
    return sampler_of(process).compiled.main.text


def inputs_of(process):
    """The parameters and tables of ``process``, as its program takes them."""
    return sampler_of(process).inputs


def stepped(function):
    """The same function of time and state, which a `detach` keeps out of the kernel."""

    def untraceable(t, *args, **params):
        t.detach()
        return function(t, *args, **params)

    return untraceable


def on_stored_paths(f):
    """The same payoff, which an operator that no kernel has keeps in PyTorch."""

    def untraceable(paths):
        parts(paths)[0].sinc()
        return f(paths)

    return untraceable
