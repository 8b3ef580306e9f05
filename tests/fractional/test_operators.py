"""Circulant noise and convolution, against NumPy and under every transform."""

import numpy as np
import pytest
import torch
from scipy import signal
from support.checks import assert_same_bits
from support.noise import Noise
from support.noise import circulant_noise as reference_noise
from torch.autograd import gradcheck, gradgradcheck

import torch_tensor0  # noqa: F401

OPS = torch.ops.tensor0
noise, pullback, convolve = OPS.circulant_noise.default, OPS.circulant_pullback.default, OPS.convolve.default
convolved_noise, convolved_pullback = OPS.convolved_noise.default, OPS.convolved_pullback.default
BUDGET = 1 << 30
# On CUDA these are several transforms in a cube, one in a cube, two passes and three.
LOG_LENGTHS = [6, 7, 9, 11, 12, 13, 15, 19]


def assert_near(actual, expected):
    """Rounding is relative to the size of the whole transform."""
    tolerance = 1e-13 if actual.dtype == torch.float64 else 5e-6
    assert np.abs(actual.cpu().numpy() - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("log_length", LOG_LENGTHS)
def test_noise_is_the_transform_of_the_documented_normals(device, dtype, log_length):
    half, first = 2 ** (log_length - 1), 2**40 + 3
    amplitudes, key = torch.rand(2, half + 1, dtype=dtype), torch.tensor([9, 0], device=device)
    found = noise(key, amplitudes.to(device), 4, first, half + 3, 5, BUDGET)
    assert_near(found[1], reference_noise(9, amplitudes[1].double().numpy(), 4, first, half + 3, 5))
    assert_same_bits(noise(key, amplitudes.to(device), 2, first + 1, half, 5, 1), found[:, 1:3, :half])
    assert_same_bits(noise(key, amplitudes[0].to(device), 1, first + 2, 1, 5, BUDGET), found[0, 2:3, :1])


@pytest.mark.parametrize("n", [1, 2, 64, 311, 4096, 5003, 20_000, 300_000])
def test_convolution_and_its_adjoint(device, dtype, n):
    x, weights = torch.randn(2, 3, n + 1, dtype=dtype)[..., 1:], torch.randn(2, 3, n, dtype=dtype)
    for taps in (weights, weights[:, :1], weights[:1, :1]):
        for adjoint, order in ((False, slice(None)), (True, slice(None, None, -1))):
            expected = signal.fftconvolve(x.double().numpy()[..., order], taps.double().numpy(), axes=-1)
            found = convolve(x.to(device), taps.to(device), adjoint, BUDGET)
            assert_near(found, expected[..., :n][..., order])
        assert_same_bits(convolve(x[1:].to(device), taps[-1:].to(device), True, 1), found[1:])


def test_many_rows_have_the_bits_of_few(device):
    x, weights = torch.randn(3, 50_001, 70, device=device), torch.randn(3, 1, 140, device=device)[..., ::2]
    whole = convolve(x, weights, False, BUDGET)
    assert_same_bits(convolve(x[:, -3:], weights.contiguous(), False, BUDGET), whole[:, -3:])
    assert_same_bits(convolve(x[:, :3], weights, False, BUDGET), whole[:, :3])


def test_convolved_noise_is_made_of_the_normals_that_a_program_draws(device, dtype):
    taps, steps = torch.rand(300, dtype=dtype), range(300)
    normals = np.stack([Noise(9, 3, 5).normal(2, step) for step in steps], -1)
    found = convolved_noise(torch.tensor([9, 0], device=device), taps.to(device), 3, 5, 300, 2, BUDGET)
    assert_near(found, signal.fftconvolve(normals, taps[None].double().numpy())[:, :300])


def operator_cases(device):
    def leaf(*shape):
        return torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True)

    key = torch.tensor([1, 2], device=device)
    keys = torch.stack([key, key + 1])
    return [
        (noise, (key, leaf(2, 33), 3, 1, 5, 0, BUDGET)),
        (noise, (keys, leaf(33), 2, 0, 4, 1, BUDGET)),
        (pullback, (keys, leaf(3, 4), 1, 33, 0, 10_000)),
        (convolved_noise, (keys, leaf(4), 3, 1, 4, 0, BUDGET)),
        (convolved_pullback, (key, leaf(2, 3, 4), 1, 4, 0, 200)),
        (convolve, (leaf(1, 2, 5), leaf(2, 1, 5), False, BUDGET)),
        (convolve, (leaf(2, 2, 4), leaf(1, 2, 4), True, BUDGET)),
    ]


@pytest.mark.parametrize("case", range(7))
def test_opcheck_and_derivatives_of_two_orders(device, case, fresh_compiler):
    operator, args = operator_cases(device)[case]
    torch.library.opcheck(operator, args)
    assert gradcheck(operator, args, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(operator, args, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("case", range(7))
def test_vmap_over_either_tensor(device, case):
    operator, args = operator_cases(device)[case]
    for index in (0, 1):

        def call(tensor, index=index):
            return operator(*args[:index], tensor, *args[index + 1 :])

        rows = [args[index].detach() * scale for scale in (1, 2, 3)]
        torch.testing.assert_close(
            torch.vmap(call, -1)(torch.stack(rows, -1)), torch.stack([call(row) for row in rows])
        )


BAD_CALLS = [
    (lambda k, a: noise(k, a[:32], 1, 0, 1, 0, 1), r"amplitudes has shape \(32,\)"),
    (lambda k, a: noise(k, a[:9], 1, 0, 1, 0, 1), "power of two N from 64"),
    (lambda k, a: noise(k, a[0], 1, 0, 1, 0, 1), r"amplitudes has shape \(\)"),
    (lambda k, a: noise(k, a[:1].expand(2**62 + 1), 1, 0, 1, 0, 1), "power of two N from 64"),
    (lambda k, a: noise(k, a[None, None], 1, 0, 1, 0, 1), "at most one batch axis"),
    (lambda k, a: noise(k.expand(2, 2), a.expand(3, -1), 1, 0, 1, 0, 1), "key has a batch of 2"),
    (lambda k, a: noise(k, a.half(), 1, 0, 1, 0, 1), "amplitudes must be torch.float32 or"),
    (lambda k, a: noise(k.int(), a, 1, 0, 1, 0, 1), "key must be torch.int64"),
    (lambda k, a: noise(k, a, -1, 0, 1, 0, 1), "m must be between"),
    (lambda k, a: noise(k, a, 2, 2**48 - 1, 1, 0, 1), "first_path must be between"),
    (lambda k, a: noise(k, a, 1, 0, 65, 0, 1), "n must be between 0 and N = 64, got 65"),
    (lambda k, a: noise(k, a, 1, 0, 1, 2**16, 1), "site must be between"),
    (lambda k, a: noise(k, a, 1, 0, 1, 0, 0), "budget must be at least 1"),
    (lambda k, a: pullback(k, a.expand(2, -1).reshape(1, -1), 0, 33, 0, 1), "at least n and 64"),
    (lambda k, a: pullback(k, a[None], 0, 100, 0, 1), "power of two"),
    (lambda k, a: convolved_noise(k, a, 1, 0, 5, 0, 1), r"taps has shape \(33,\), but it must be \(5,\)"),
    (lambda k, a: convolved_noise(k, a, 1, 0, 33, -1, 1), "a draw site"),
    (lambda k, a: convolved_pullback(k, a, 0, 33, 0, 1), r"grad has shape \(33,\)"),
    (lambda k, a: convolve(a, a, False, 1), r"x has shape \(33,\)"),
    (lambda k, a: convolve(a[None, None], a[None, None, :1], False, 1), "with the same n"),
    (lambda k, a: convolve(a.expand(2, 1, -1), a.expand(3, 1, -1), False, 1), "the other axes broadcast"),
    (lambda k, a: convolve(*[a[:1].expand(1, 1, 2**30)] * 2, False, 1), "of at most 536870912"),
    (lambda k, a: convolve(a[None, None], a[None, None].double(), False, 1), "weights is torch.float64"),
]


def test_bad_calls_say_what_is_wrong(device):
    for call, message in BAD_CALLS:
        with pytest.raises(ValueError, match=message):
            call(torch.tensor([1, 2], device=device), torch.ones(33, device=device))


def test_a_tensor_without_its_data_is_refused(device):
    key, amplitudes = torch.tensor([1, 2], device=device), torch.ones(33, device=device)
    rows = amplitudes[None, None]
    amplitudes.untyped_storage().resize_(8)
    for call in (lambda: noise(key, amplitudes, 1, 0, 1, 0, 1), lambda: convolve(rows, rows, False, 1)):
        with pytest.raises(ValueError, match="storage holds only 8 bytes"):
            call()
