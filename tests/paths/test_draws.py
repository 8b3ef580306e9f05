import numpy as np
import pytest
import torch
from scipy import stats
from support import noise
from support.checks import assert_mean, assert_paths_agree
from support.closed_forms import tensors
from support.programs import MIXTURE, draws, elementwise, kernel_gamma_slope, run

from torch_tensor0.ops._library import native

# The known answers of Random123 (Salmon, Moraes, Dror and Shaw): counter, key, output.
KNOWN_ANSWERS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]
FALSE_ALARM = 1e-6


@pytest.mark.parametrize("answer", KNOWN_ANSWERS)
@pytest.mark.parametrize("philox", [native.philox, noise.philox], ids=["native", "reference"])
def test_philox_known_answers(philox, answer):
    counter, key, output = ([int(word, 16) for word in words.split()] for words in answer)
    assert [int(word) for word in philox(counter, key)] == output


@pytest.mark.parametrize("first_path", [0, 2**32 - 50, 2**48 - 100])
def test_float64_uniforms_are_the_bits_of_the_reference_philox(device, first_path):
    seed = 0x1234_5678_9ABC_DEF0
    reference = noise.Noise(seed, 100, first_path)
    expected = np.stack([reference.uniform(0, step) for step in range(9)], 1)
    drawn = draws("uniform", 100, 9, device, torch.float64, seed=seed, first_path=first_path)
    assert np.array_equal(drawn.cpu().numpy(), expected)


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("uniform", None),
        ("normal", None),
        ("exponential", None),
        ("gamma", 0.3),
        ("gamma", 7.5),
        ("poisson", 2.5),
        ("poisson", 42.25),
    ],
)
def test_draws_follow_the_textbook_algorithms(device, dtype, name, argument):
    reference, arguments = noise.Noise(1, 500), [] if argument is None else [np.float64(argument)]
    expected = np.stack([getattr(reference, name)(0, step, *arguments) for step in range(6)], 1)
    assert_paths_agree(draws(name, 500, 6, device, dtype, argument), torch.from_numpy(expected), dtype)


@pytest.mark.parametrize(
    ("name", "law"), [("uniform", stats.uniform), ("normal", stats.norm), ("exponential", stats.expon)]
)
def test_block_draws_have_their_law_and_are_uncorrelated(device, dtype, name, law):
    x = draws(name, 2**16, 8, device, dtype).double().cpu()
    assert stats.kstest(x.flatten(), law.cdf).pvalue > FALSE_ALARM
    for power in (1, 2):
        columns = torch.cat([x[1:], x[:-1]], 1) ** power  # Each step of a path and of the path before it.
        assert (torch.corrcoef(columns.T) - torch.eye(16)).abs().max() < 5.5 / 2**8


@pytest.mark.parametrize("shape", [0.2, 0.999, 1.0, 3.7, 1e3, 1e7])
def test_gamma_has_its_law(device, dtype, shape):
    x = draws("gamma", 2**16, 4, device, dtype, shape).double().cpu().flatten()
    assert stats.kstest(x, stats.gamma(shape).cdf).pvalue > FALSE_ALARM


def test_gamma_of_a_tiny_shape_has_the_right_tail(device, dtype):
    x = draws("gamma", 2**17, 16, device, dtype, 1e-4).flatten()
    assert x.isfinite().all()
    for level in (1e-20, 1e-3, 0.3):
        assert_mean(x > level, stats.gamma.sf(level, 1e-4))


@pytest.mark.parametrize("mean", [1e-3, 0.7, 9.99, 10.0, 31.4, 800.0, 1e6, 1e10])
def test_poisson_has_its_law(device, dtype, mean):
    x = draws("poisson", 2**16, 8, device, dtype, mean).double().cpu().numpy().ravel()
    assert np.array_equal(x, np.floor(x))
    edges = np.unique(np.floor(mean + np.sqrt(mean) * np.linspace(-3.5, 3.5, 29)).clip(0))
    if mean > 2**24 and dtype == torch.float32:  # Counts round to a multiple of 1024; cut between those.
        edges = edges // 1024 * 1024 + 512
    shares = np.diff([0, *stats.poisson.cdf(edges, mean), 1])
    counts = np.bincount(np.searchsorted(edges, x), minlength=len(shares))
    assert stats.chisquare(counts, shares * len(x)).pvalue > FALSE_ALARM


@pytest.mark.parametrize("name", ["gamma", "poisson"])
def test_rejection_draws_end_on_any_argument(device, dtype, name):
    x = draws(name, 5, 2, device, dtype, [0.0, 1e30, -1.0, float("nan"), float("inf")])
    assert (x[0] == 0).all()
    torch.testing.assert_close(x[1], torch.full_like(x[1], 1e30))
    assert x[2:].isnan().all()


@pytest.mark.parametrize("mean", [10.0, 50.0])
def test_poisson_accepts_no_wild_candidate(device, mean):
    # The hat has heavy tails, so a slip in the acceptance test shows as a rare, huge count.
    assert draws("poisson", 2**17, 64, device, torch.float32, mean).max() < stats.poisson.isf(1e-14, mean)


def test_gamma_slope_matches_differences_of_the_distribution_function(device, dtype):
    shapes = np.array([0.05, 0.3, 1.0, 2.5, 11.0, 49.0, 50.0, 120.0, 3e3])[:, None]
    x = stats.gamma.ppf([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 0.9999, 1 - 1e-8], shapes).clip(1e-30)
    shapes, x = (torch.tensor(array.ravel(), dtype=dtype) for array in np.broadcast_arrays(shapes, x))
    slope = elementwise(kernel_gamma_slope, shapes.to(device), x.to(device)).cpu().numpy()
    expected = noise.gamma_slope(shapes.double().numpy(), x.double().numpy())
    np.testing.assert_allclose(slope, expected, rtol=1e-8 if dtype == torch.float64 else 1e-4)


@pytest.mark.parametrize("values", [(0.3, 0.8), (1.5, 40.0)])
def test_poisson_gamma_mixture_has_unbiased_gradients(device, values):
    def laplace(shape, mean):
        return (1 + u) ** -shape * torch.exp(-mean * u / (1 + u))

    u, keys = 1 / sum(values), range(32)
    expected = torch.stack(torch.func.grad(laplace, (0, 1))(*tensors(*values)))
    inputs = tensors(*values, device=device, requires_grad=True)
    losses = (
        torch.exp(-u * run(MIXTURE, inputs, 2**13, 2, device, seed=key)[0][:, 1]).mean() for key in keys
    )
    assert_mean(torch.stack([torch.stack(torch.autograd.grad(loss, inputs)) for loss in losses]), expected)


@pytest.mark.parametrize(
    ("name", "law", "levels"),
    [
        ("normal", stats.norm, (3.0, 4.0, 5.0, 5.5)),
        ("exponential", stats.expon, (5.0, 12.0, 17.0)),
        ("uniform", stats.uniform, (0.5, 1 - 2**-14)),
    ],
)
def test_a_billion_float32_draws_are_finite_with_the_right_tails(cuda, name, law, levels):
    lower = [-level for level in levels] if name == "normal" else [1e-3, 1e-6]
    chunks, m, steps = 10, 10**6, 100
    counts = torch.zeros(len(levels) + len(lower), dtype=torch.int64, device=cuda)
    for chunk in range(chunks):
        x = draws(name, m, steps, cuda, torch.float32, first_path=chunk * m)
        assert x.isfinite().all()
        assert name == "normal" or x.min() > 0
        assert name != "uniform" or x.max() < 1
        counts += torch.stack(
            [(x > level).sum() for level in levels] + [(x < level).sum() for level in lower]
        )
    expected = chunks * m * steps * np.array([*law.sf(levels), *law.cdf(lower)])
    # Uniforms near 1 are 2^-24 apart, which moves the share below a small exponential by up to that much.
    rounding = (
        0 if name == "normal" else chunks * m * steps * 2.0**-24 * (np.arange(len(expected)) >= len(levels))
    )
    assert (np.abs(counts.cpu().numpy() - expected) < 5 * np.sqrt(expected) + rounding).all()


def test_float32_normals_reach_past_six_sigma(device):
    # This path was found by search: the first word of its block is almost 0.
    first_path = 148597497
    expected = noise.Noise(1, 1, first_path)
    drawn = draws("normal", 1, 2, device, torch.float32, first_path=first_path)[0].cpu()
    assert drawn.abs().max() > 6
    # Float32 sees 31 bits of that word, so this far out it agrees with float64 to a few per cent.
    np.testing.assert_allclose(drawn, [expected.normal(0, step)[0] for step in (0, 1)], rtol=0.03)
