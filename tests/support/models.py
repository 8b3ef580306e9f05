"""One example of every model and scheme."""

from typing import NamedTuple

import pytest

from torch_tensor0.processes import Bm, Cir, Gbm, Heston, Ou


class Example(NamedTuple):
    model: type
    values: dict
    options: dict

    def build(self, n=19, **overrides):
        return self.model(n=n, **(self.values | self.options | overrides))

    def __str__(self):
        return "-".join([self.model.__name__, *(f"{name}={value}" for name, value in self.options.items())])

    @property
    def draws_gamma(self):
        return self.model in (Cir, Heston) and self.options.get("scheme") == "exact"


GBM = {"mu": 0.05, "sigma": 0.25, "x0": 2.0, "t": 1.5}
OU = {"theta": 1.5, "mu": 0.3, "sigma": 0.4, "x0": -0.2, "t": 1.5}
CIR = {"theta": 1.5, "mu": 0.2, "sigma": 0.3, "x0": 0.3, "t": 1.5}
HESTON = {"kappa": 2.0, "theta": 0.06, "sigma": 0.2, "rho": -0.6, "mu": 0.03, "s0": 1.5, "v0": 0.05, "t": 1.5}
SQUARE_ROOT_OPTIONS = [{"scheme": "qe"}, {"scheme": "euler"}, {"scheme": "exact"}, {"use_sym": True}]

EXAMPLES = [
    Example(Bm, {"t": 1.5}, {}),
    *(
        Example(model, values, {"scheme": s})
        for model, values in ((Gbm, GBM), (Ou, OU))
        for s in ("exact", "euler")
    ),
    *(
        Example(model, values, o)
        for model, values in ((Cir, CIR), (Heston, HESTON))
        for o in SQUARE_ROOT_OPTIONS
    ),
    Example(Heston, HESTON, {"scheme": "qe", "martingale_correction": False}),
    *(Example(Heston, HESTON, {"pow": "3/2", **options}) for options in SQUARE_ROOT_OPTIONS[1:]),
]

every_example = pytest.mark.parametrize("example", EXAMPLES, ids=str)
smooth_examples = pytest.mark.parametrize("example", [e for e in EXAMPLES if not e.draws_gamma], ids=str)


def heston(n=19, **overrides):
    return Heston(n=n, **(HESTON | {"scheme": "euler"} | overrides))
