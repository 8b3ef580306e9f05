"""An Sde with a complex state, against PyTorch's complex arithmetic and an exact solution."""

import pickle

import numpy as np
import pytest
import torch
from support.equations import assert_same_ends, euler_ends, normals
from support.models import stepped

from torch_tensor0 import processes as p

DRIFTS = {
    "arithmetic": lambda t, z: (
        (2 - 1j * z) * z.conj() / (3 + z * z * 0.1j) - z.add(t, alpha=2j) + 1 / (4 + z)
    ),
    "parts": lambda t, z: torch.complex(z.imag, z.conj().imag * z.real) + torch.polar(z.abs(), 2 * z.angle()),
    "functions": lambda t, z: (z.exp() + z.log() + z.sqrt() + z.sin() - z.cos() + z.sinh() * z.cosh()) / 9,
    "powers": lambda t, z: (z**3 + z**-1.5 + z ** (0.5j) + 2**z) / 9,
    "choices": lambda t, z: torch.where(z.real > 0, z, 0.5) + z.imag.to(z.dtype),
    "moves": lambda t, z: torch.cat([z[1:].flip(0), z[:1].real]) + z.roll(1).cumsum(0) / len(z) - z.mean(),
    "products": lambda t, z: (
        (z.outer(z.conj()) @ z + z * z.vdot(z.roll(1)) - z * (z @ z)) / (9 + z.norm() ** 2)
    ),
}


def complex_normals(*shape, device, seed=0):
    return torch.view_as_complex(0.5 * normals(*shape, 2, device=device, seed=seed)).requires_grad_()


@pytest.mark.parametrize("name", DRIFTS)
@pytest.mark.parametrize("size", [2, 20])
def test_complex_operators_run_in_the_kernel(device, name, size):
    def diffusion(t, z):
        return 0.2j * z

    z0, noise = complex_normals(size, device=device), normals(2, size, 2, device=device)
    sde = p.Sde(DRIFTS[name], diffusion, z0, 3)
    assert sde.device_ready(), sde.device_fallback()
    assert_same_ends(
        sde.sample_par(2, noise=noise)[:, -1], euler_ends(DRIFTS[name], diffusion, z0, noise), [z0]
    )


@pytest.mark.parametrize("wrap", [lambda function: function, stepped], ids=["traced", "stepped"])
@pytest.mark.parametrize("size", [2, 12])
def test_a_captured_hamiltonian_has_its_gradient(device, wrap, size):
    hamiltonian, z0 = complex_normals(size, size, device=device, seed=1), complex_normals(size, device=device)

    def drift(t, z):
        return -1j * (hamiltonian + hamiltonian.mH) @ z

    for diffusion in (lambda t, z: torch.stack([z, 1j * z.flip(0), z.abs()], 1) / 4, lambda t, z: 0.1 + 0.2j):
        sde = p.Sde(wrap(drift), diffusion, z0, 4)
        assert sde.device_ready() == (wrap is not stepped)
        noise = normals(2, *sde.noise_shape, device=device)
        expected = euler_ends(drift, diffusion, z0, noise)
        assert_same_ends(sde.sample_par(2, noise=noise)[:, -1], expected, [z0, hamiltonian])


@pytest.mark.parametrize(("scheme", "order"), [("euler", 0.5), ("implicit", 0.5), ("milstein", 1.0)])
@pytest.mark.parametrize("size", [0, 9])
def test_the_kubo_oscillator_converges_at_the_order_of_its_scheme(device, scheme, order, size):
    """dz = (i - 1/2) z dt + i z dW has the solution exp(i (t + W))."""
    if size and scheme == "implicit":
        size = 2
    fine, errors = normals(500, size or 1, 256, device=device), []
    exact = (1j * (1 + fine.sum(-1) / 16)).exp()
    for steps in (32, 256):
        z0 = [1 + 0j] * size or 1 + 0j
        options = {"scheme": scheme, "device": device, "dtype": "f64"}
        sde = p.Sde(lambda t, z: (1j - 0.5) * z, lambda t, z: 1j * z, z0, steps + 1, **options)
        noise = fine.unflatten(-1, (steps, -1)).sum(-1) * (steps / 256) ** 0.5
        errors.append(
            (sde.sample_par(500, at=[-1], noise=noise).reshape(500, -1) - exact).abs().mean().item()
        )
    assert np.log(errors[0] / errors[1]) / np.log(8) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(
    ("z0", "shape"),
    [
        (1j, (2, 3)),
        (np.complex64(1j), (2, 3)),
        ([1j, 0, 2.0], (2, 3, 3)),
        (np.full((4, 3), 1j), (4, 2, 3, 3)),
        (torch.tensor([1j, 2]).conj(), (2, 3, 2)),
        ([torch.tensor(1j), 1.0], (2, 3, 2)),
        (p.PerPath([1j, 2.0]), (2, 3)),
        (p.PerPath([[1j], [2.0]]), (2, 3, 1)),
    ],
    ids=str,
)
def test_a_complex_start_comes_in_any_form_and_is_stored(z0, shape):
    sde = p.Sde(lambda t, z: 1j, 0.0, z0, 3)
    paths = sde.sample_par(2)
    assert (paths.shape, paths.dtype) == (shape, torch.complex64)
    assert (paths.diff(dim=-1 if len(shape) == 2 else -2) == 0.5j).all()
    assert torch.equal(pickle.loads(pickle.dumps(sde)).sample_par(2), paths)
    assert torch.equal(sde.sample(), paths.select(int(len(shape) == 4), 0))


def test_an_operator_without_a_complex_rule_is_named():
    assert "tanh on a complex value" in p.Sde(lambda t, z: z.tanh(), 0.1, 1j, 3).device_fallback()


def test_a_complex_dtype_makes_a_real_start_complex():
    assert p.Sde(lambda t, z: 1j * z, 0.0, 2.0, 2, dtype=torch.complex128).sample().tolist() == [2, 2 + 2j]


def test_a_trained_start_is_followed_through_a_conversion():
    z0 = torch.nn.Parameter(torch.tensor([1j, 2]))
    sde, optimiser = p.Sde(0.0, 0.0, z0, 2).double(), torch.optim.SGD([z0], 0.25)
    for _ in range(2):
        optimiser.zero_grad()
        sde.sample()[-1].abs().sum().backward()
        optimiser.step()
    assert sde.sample()[-1].tolist() == [0.5j, 1.5]
