"""An Sde whose state is one array, against the same equation written component by component."""

import pytest
import torch
from support.equations import assert_same_ends, euler_ends, normals
from support.models import stepped, text_of

from torch_tensor0 import processes as p

SIZE = 18
DIFFUSIONS = {
    "own": lambda t, x, k: k * x.sin(),
    "one": lambda t, x, k: k * x[3].cos(),
    "neighbours": lambda t, x, k: k * torch.cat([x[1:] * x[:-1], x[-1:]]).tanh(),
    "matrix": lambda t, x, k: torch.stack([k * x.sin(), x.flip(0).cos()], 1),
}


def drift(t, x, k):
    return k * x.roll(1) - x * x * x + t


def by_component(function):
    """The same function, for a state whose components a kernel then keeps apart."""
    return lambda t, x, k: [function(t, x, k, i) for i in range(SIZE)]


LISTED = {
    "drift": by_component(lambda t, x, k, i: k * x[i - 1] - x[i] * x[i] * x[i] + t),
    "own": by_component(lambda t, x, k, i: k * x[i].sin()),
    "one": by_component(lambda t, x, k, i: k * x[3].cos()),
    "neighbours": by_component(lambda t, x, k, i: k * (x[i] * x[i + 1] if i + 1 < SIZE else x[i]).tanh()),
    "matrix": by_component(lambda t, x, k, i: [k * x[i].sin(), x[-1 - i].cos()]),
}


def milstein_change(diffusion, x, k, dw, covariance):
    """One step of length 1 without a drift, from the Jacobian that autograd gives."""

    def matrix(x):
        b = diffusion(0.0, x, k)
        return b if b.dim() == 2 else b.expand(SIZE).diag()

    b, slopes = matrix(x), torch.func.jacrev(matrix)(x)
    return b @ dw + torch.einsum("ijl,lk,jk->i", slopes, b, dw.outer(dw) - covariance) / 2


@pytest.mark.parametrize("name", DIFFUSIONS)
@pytest.mark.parametrize("rho", [0.0, 0.4])
def test_a_milstein_step_has_every_term(device, name, rho):
    x0, k = normals(SIZE, device=device).requires_grad_(), normals(device=device).requires_grad_()
    noises = 2 if name == "matrix" else SIZE
    correlation = rho + (1 - rho) * torch.eye(noises, dtype=torch.float64, device=device)
    options = {"params": {"k": k}, "scheme": "milstein", "correlation": correlation if rho else None}
    noise = normals(1, noises, 1, device=device, seed=1)
    dw = torch.linalg.cholesky(correlation) @ noise.flatten()
    expected = x0 + milstein_change(DIFFUSIONS[name], x0, k, dw, correlation)
    for diffusion in (DIFFUSIONS[name], stepped(DIFFUSIONS[name])):
        found = p.Sde(0.0, diffusion, x0, 2, **options).sample_par(1, noise=noise)[0, -1]
        assert_same_ends(found, expected, [x0, k])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("own", {"scheme": "srk4", "sampler": "antithetic"}),
        ("own", {"scheme": "srk2", "hurst": 0.7, "correlation": 0.2 + 0.8 * torch.eye(SIZE)}),
        ("one", {"scheme": "tamed", "statistics": {"top": p.RunningMax(lambda q: q.x[1])}}),
        ("neighbours", {"calculus": "stratonovich", "times": [1.0, 0.9, 0.7, 0.6]}),
        ("matrix", {"scheme": "heun", "sampler": "sobol"}),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("scheme"),
)
def test_an_array_has_the_seeded_paths_of_its_components(device, name, options):
    x0 = (0.5 * normals(SIZE, device=device)).requires_grad_()
    k = torch.tensor([0.3, 0.5], dtype=torch.float64, device=device, requires_grad=True)
    whole, apart = (
        p.Sde(*functions, x0, 4, params={"k": k}, **options)
        for functions in ((drift, DIFFUSIONS[name]), (LISTED["drift"], LISTED[name]))
    )
    found, expected = (sde.sample_par(4, key=1) for sde in (whole, apart))
    pick = (lambda paths: paths.top) if "statistics" in options else (lambda paths: paths)
    assert_same_ends(pick(found), pick(expected), [x0, k])


@pytest.mark.parametrize("scheme", ["euler", "milstein"])
def test_the_roots_of_an_array_have_the_bounded_slopes_of_scalars(device, scheme):
    def slopes(x0, noise):
        sigma = torch.tensor(1.0, dtype=torch.float64, device=device, requires_grad=True)
        functions = lambda t, x, s: 1.5 * (0.04 - x), lambda t, x, s: s * x.clamp(min=0).sqrt()
        ends = p.Sde(*functions, x0, 65, params={"s": sigma}, scheme=scheme).sample_par(
            len(noise), noise=noise
        )
        return torch.autograd.grad(ends[:, -1].square().sum(), sigma)[0]

    noise = normals(10, 300, 64, device=device)
    torch.testing.assert_close(slopes([0.04] * 300, noise), slopes(0.04, noise.reshape(-1, 1, 64)))


def image_drift(t, x):
    image = x.reshape(-1, round(len(x) ** 0.5))
    spread = image.roll(1, 0) + image.roll(1, 1) + image.T - 3 * image
    return (spread + image.softmax(1) - image.mean(0)).flatten() + x.cumsum(0) / len(x)


def test_the_text_hardly_grows_with_the_width(device):
    lengths = []
    for size in (784, 4096):
        x0 = normals(size, device=device).requires_grad_()
        sde, noise = p.Sde(image_drift, lambda t, x: x.cos(), x0, 3), normals(2, size, 2, device=device)
        expected = euler_ends(image_drift, lambda t, x: x.cos(), x0, noise)
        assert_same_ends(sde.sample_par(2, noise=noise)[:, -1], expected, [x0])
        lengths.append(text_of(p.Sde(image_drift, lambda t, x: x.cos(), x0, 3, scheme="milstein")).count(";"))
    assert lengths[1] < 1.1 * lengths[0] < 250


def test_a_scheme_that_needs_a_slope_for_each_of_many_components_is_refused():
    with pytest.raises(ValueError, match=r"784 derivatives of diffusion.*scheme='euler'"):
        p.Sde(0.0, lambda t, x: x.softmax(0), torch.zeros(784), 3, scheme="milstein").sample()


def test_additive_noise_may_be_rough_beside_multiplied_noise():
    def build(hurst):
        return p.Sde(0.0, lambda t, x: torch.cat([x[:20], torch.ones(20)]), [1.0] * 40, 3, hurst=hurst)

    assert build([0.7] * 20 + [0.2] * 20).sample().isfinite().all()
    with pytest.raises(ValueError, match="must give each noise that is multiplied"):
        build([0.2] * 20 + [0.7] * 20)
