"""An Sde whose fractional noise is multiplied by a function of the state converges, or is refused."""

import math

import pytest
import torch
from support.checks import assert_mean
from support.models import stepped

from torch_tensor0 import processes as p

REFUSAL = "hurst.* must give each noise that is multiplied"


both_ways = pytest.mark.parametrize("wrap", [lambda function: function, stepped], ids=["traced", "stepped"])


@both_ways
@pytest.mark.parametrize("hurst", [0.5, 0.55, 0.8])
def test_the_default_scheme_has_the_right_mean_from_one_half_on(device, wrap, hurst):
    sde = p.Sde(0.0, wrap(lambda t, x: 0.5 * x), 1.0, 33, hurst=hurst, device=device)
    # Ito's solution is a martingale, and the pathwise one is exp(W / 2).
    assert_mean(sde.sample_par(20_000, at=-1, key=1), 1.0 if hurst == 0.5 else math.exp(0.125))


@both_ways
@pytest.mark.parametrize(
    ("hurst", "scheme"), [(0.3, None), (0.49, "euler"), (0.2, "srk4"), (0.5, "milstein")]
)
def test_noise_that_is_too_rough_for_its_scheme_is_refused(device, wrap, hurst, scheme):
    with pytest.raises(ValueError, match=REFUSAL):
        p.Sde(0.0, wrap(lambda t, x: x.sqrt()), 1.0, 5, hurst=hurst, scheme=scheme, device=device)
    additive = p.Sde(lambda t, x: -x, wrap(lambda t, x: 1 + t + 0 * x), 1.0, 5, hurst=hurst, scheme=scheme)
    assert additive.to(device).sample().isfinite().all()


@both_ways
def test_each_noise_is_judged_by_its_own_column(device, wrap):
    def build(diffusion=lambda t, x: [0.5, 0.3 * x[0].exp() * x[1]], **options):
        return p.Sde(0.0, wrap(diffusion), [0.0, 1.0], 17, device=device, **options)

    assert_mean(build(hurst=[0.1, 0.5]).sample_par(20_000, at=-1, key=1)[:, 0, 1], 1.0)
    assert build(hurst=[0.1, 0.7], correlation=torch.eye(2)).sample().isfinite().all()
    assert build(lambda t, x: [[1.0, x[1]], [2.0, 0.0]], hurst=[0.1, 0.7]).sample().isfinite().all()
    for options in (
        {"hurst": [0.7, 0.1]},
        {"hurst": 0.3},
        {"hurst": [0.1, 0.7], "correlation": [[1, 0.5], [0.5, 1]]},
        {"hurst": [0.1, 0.7], "diffusion": lambda t, x: [[1.0, 0.0], [x[0], 2.0]]},
    ):
        with pytest.raises(ValueError, match=REFUSAL):
            build(**options)


@pytest.mark.parametrize("x0", [1.0, [1.0, 1.0]], ids=str)
def test_an_exponent_that_falls_unseen_gives_nan(device, x0):
    hurst = torch.tensor(0.7, device=device)
    sde = p.Sde(0.0, lambda t, x: x, x0, 5, hurst=hurst)
    assert sde.sample().isfinite().all()
    hurst.fill_(0.3)
    assert sde.sample()[-1].isnan().all()


def test_a_diffusion_that_comes_to_depend_on_the_state_is_refused_then(device):
    weight = torch.zeros((), device=device)
    sde = p.Sde(0.0, lambda t, x: 1 + weight * x, 1.0, 5, hurst=0.3, device=device)
    sde.sample()
    weight += 0.1
    with pytest.raises(ValueError, match=REFUSAL):
        sde.sample()


def test_an_equation_that_is_built_under_transforms_is_judged_alike(device):
    def end(sigma):
        return p.Sde(0.0, lambda t, x: sigma * x, 1.0, 5, hurst=0.7, device=device).sample(key=1)[-1]

    sigmas = torch.tensor([0.2, 0.4], device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(end(sigmas[0]) + end(sigmas[1]), sigmas)
    torch.testing.assert_close(torch.vmap(torch.func.grad(end))(sigmas), expected)


def test_a_stepped_function_may_be_replaced_by_one_of_its_shape(device):
    sde = p.Sde(stepped(lambda t, x: [0.0, 0.0]), 0.0, [1.0, 1.0], 3, device=device)
    sde.drift = lambda t, x: [1.0, 2.0]
    assert sde.sample()[-1].tolist() == [2, 3]
    with pytest.raises(AttributeError, match="drift cannot become"):
        sde.drift = lambda t, x: 1.0
