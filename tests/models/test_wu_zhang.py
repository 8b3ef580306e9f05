"""Forward rates whose variance breaks the Feller condition."""

import numpy as np
import pytest
import torch
from support.checks import assert_mean
from support.closed_forms import heston_characteristic, tensors
from support.laws import assert_transform, final

from torch_tensor0 import processes as p

TENOR, CORRELATION = [0.0, 1.0, 2.0, 3.0], [[1, 0.9, 0.8], [0.9, 1, 0.9], [0.8, 0.9, 1]]
# nu^2 is four times 2 alpha beta.
VALUES = {"alpha": 1.0, "beta": 0.5, "nu": 2.0, "lambda_": 0.3, "x0": 0.05, "v0": 0.8, "rho": -0.6}
FORMS = {"pairs": {"xn": 1}, "tenor": {"xn": 3, "tenor": TENOR, "corr": CORRELATION}}


def test_a_small_rate_with_a_tenor_has_the_law_of_heston_on_a_coarse_grid(device):
    """So small a rate has no drift. It stops at its reset, between two grid points."""
    process = p.WuZhangD(**VALUES | {"x0": 1e-6}, **FORMS["tenor"], n=11, t=3.0, device=device)
    expected = heston_characteristic(*tensors(3, 0.5, 0.09, 0.6, -0.6, 0.8 * 0.09, 2))
    rows = final(process)
    assert_transform((rows[:, 2] / 1e-6).log(), 3, expected)
    assert rows[:, 0].unique().tolist() == [pytest.approx(1e-6)]
    assert_mean(rows[:, 3:], 1 - 0.2 * np.exp(-1.5))


@pytest.mark.parametrize("scheme", ["qe", "euler"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_gradients_are_those_of_a_bump_with_about_its_spread(device, form, scheme):
    def caplets(**moved):
        process = p.WuZhangD(**VALUES | moved, **form, n=65, t=2.0, scheme=scheme, device=device, dtype="f32")
        return (process.sample_par(2**13, at=[-1], key=1)[:, form["xn"] - 1, 0] / 0.05 - 1).relu()

    for name in ("nu", "v0", "rho"):
        value = torch.tensor(VALUES[name], device=device)
        _, slopes = torch.func.jvp(lambda x, name=name: caplets(**{name: x}), (value,), (value,))
        bumped = (caplets(**{name: 1.05 * value}) - caplets(**{name: 0.95 * value})) / 0.1
        assert_mean(slopes - bumped, 0.0)
        assert slopes.std() < 3 * bumped.std()
