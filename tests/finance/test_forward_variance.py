"""The forward variance curves of Bergomi's models."""

import pickle

import pytest
import torch

from torch_tensor0 import finance
from torch_tensor0 import processes as p

MODELS = {
    "rough": lambda **given: p.RoughBergomi(0.1, 1.0, 0.0, -0.7, 5, **given),
    "exact": lambda **given: p.Bergomi(1.0, 0.0, -0.7, 5, kappa=2.0, **given),
    "euler": lambda **given: p.Bergomi(1.0, 0.0, -0.7, 5, kappa=2.0, scheme="euler", **given),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def humped(t):
    return 0.02 + 0.3 * t * (1 - t) + 0.01 * t


@every_model
def test_the_mean_variance_is_the_curve(model, device):
    xi0 = humped(torch.linspace(0, 1, 5, device=device)).requires_grad_()
    process = model(xi0=xi0)
    (mean, stderr), (slopes,) = process.greeks(lambda paths: paths.v, 50_000, [xi0], key=1)
    assert ((mean - xi0).abs() <= 4 * stderr + 1e-7).all()
    assert ((slopes.mean - 1).abs() <= 4 * slopes.stderr + 1e-5).all()
    of_function = pickle.loads(pickle.dumps(model(xi0=humped, device=device)))
    torch.testing.assert_close(of_function.sample_par(9, key=1), process.sample_par(9, key=1))


@every_model
def test_a_number_is_the_square_of_v0(model):
    torch.testing.assert_close(model(xi0=0.09).sample_par(9, key=1), model(v0=0.3).sample_par(9, key=1))
    with pytest.raises(ValueError, match=r"v0=0\.3 conflicts with xi0"):
        model(xi0=0.09, v0=0.3)
    with pytest.raises(ValueError, match="xi0 must be"):
        model(xi0=[0.1, 0.1, -0.1, 0.1, 0.1])


def test_the_published_smile_of_rough_bergomi(device):
    """McCrickerd and Pakkanen (2018) give these volatilities, which are Monte Carlo estimates too."""
    process = p.RoughBergomi(0.07, 1.9, 0.0, -0.9, 313, s0=1.0, t=0.25, xi0=0.235**2, device=device)
    strikes = torch.tensor([-0.1787, 0.0, 0.1041], device=device).exp()
    signs = torch.tensor([-1.0, -1.0, 1.0], device=device)
    mean, stderr = process.expectation(lambda q: (signs * (q.s - strikes)).relu(), 100_000, at=[-1], key=1)
    volatilities = torch.tensor([0.2961, 0.2061, 0.1576], device=device)
    published = finance.black_price(1.0, strikes, 0.25, volatilities) - (1 - strikes) * (signs < 0)
    assert ((mean - published).abs() < 4 * stderr).all()
