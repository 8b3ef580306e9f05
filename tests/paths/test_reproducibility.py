"""Seeds, keys, and the promise that a path's bits depend on nothing else."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checks import assert_same_bits
from support.models import heston
from torch.utils.checkpoint import checkpoint

from torch_tensor0.processes import Gbm


@pytest.mark.parametrize("n", [65, 95, 97, 127, 130, 253])
def test_rows_of_any_length_hold_the_right_points(device, dtype, n):
    process = heston(n, sigma=[0.2, 0.3], device=device, dtype=dtype)
    pieces = [process.sample_par(77, key=1, at=range(first, min(first + 16, n))) for first in range(0, n, 16)]
    whole = [torch.cat(part, -1) for part in zip(*pieces, strict=True)]
    assert_same_bits(process.sample_par(77, key=1), whole)
    assert_same_bits(process.sample_par(77, key=1, at=range(2, n)), [part[..., 2:] for part in whole])


def test_the_budget_changes_no_bit_of_an_expectation(device, dtype):
    def estimate(budget):
        process = heston(device=device, dtype=dtype, batch_budget=budget)
        return process.expectation(lambda paths: paths.s[:, -1] * paths.v[:, 3], 5000, key=1)

    assert_same_bits(estimate(50_000), estimate(2**30))


def test_batch_members_are_the_processes_on_their_own(device):
    sigma, s0 = torch.tensor([[0.1], [0.4]], device=device), [1.0, 2.0, 3.0]
    batched = heston(sigma=sigma, s0=s0).sample_par(200, key=1)
    assert batched.s.shape == (2, 3, 200, 19)
    for i in range(2):
        for j in range(3):
            assert_same_bits(
                heston(sigma=sigma[i, 0], s0=s0[j]).sample_par(200, key=1), [part[i, j] for part in batched]
            )


def test_equal_seeds_give_equal_streams_and_each_call_advances(device):
    first, second, other = (Gbm(0.0, 0.2, 9, seed=seed, device=device) for seed in (7, 7, 8))
    before = torch.get_rng_state()
    draws = [first.sample() for _ in range(3)]
    assert_same_bits([second.sample() for _ in range(3)], draws)
    assert len({draw[-1].item() for draw in [*draws, other.sample()]}) == 4
    assert torch.equal(torch.get_rng_state(), before)


def test_a_key_fixes_the_draw_and_advances_nothing(device):
    process = Gbm(0.0, 0.2, 9, seed=7, device=device)
    keys = [
        7,
        torch.tensor(7),
        torch.tensor([7], dtype=torch.int32),
        torch.tensor([7, 0]),
        torch.tensor([7, 1]),
    ]
    *firsts, second = (process.sample(key=key) for key in keys)
    assert_same_bits(firsts, [process.sample()] * 4)
    assert_same_bits(second, process.sample())
    assert_same_bits(process.sample(key=2**64 - 1), process.sample(key=-1))


def test_without_a_seed_torch_manual_seed_decides(device):
    process = Gbm(0.0, 0.2, 9, device=device)
    torch.manual_seed(3)
    first, second = process.sample(), process.sample()
    torch.manual_seed(3)
    assert_same_bits(process.sample(), first)
    assert not torch.equal(first, second)


def test_a_call_with_nothing_to_prepare_follows_every_change_of_its_model(device):
    process = Gbm(0.05, 0.2, 5, device=device)
    wide = torch.tensor([0.1, 0.3], device=device)
    for change in (
        lambda: None,
        lambda: process.sigma.fill_(0.4),
        lambda: setattr(process, "mu", 0.3),
        lambda: process.double(),
        lambda: process.sigma.requires_grad_(),
        lambda: setattr(process.mu, "data", wide),
        lambda: setattr(process, "sigma", wide),
    ):
        change()
        torch.manual_seed(3)
        short = process.sample()
        torch.manual_seed(3)
        assert torch.equal(short, process.sample(at=range(5)))
        assert short.requires_grad == process.sigma.requires_grad


def test_threads_never_share_a_draw(device):
    process = Gbm(0.0, 0.2, 9, seed=7, device=device, dtype="f64")
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: process.sample()[-1].item(), range(200)))) == 200


@pytest.mark.parametrize("seed", [None, 99])
def test_the_state_dict_carries_parameters_and_position(device, seed):
    source = heston(seed=7, device=device, kappa=torch.nn.Parameter(torch.tensor(3.0, device=device)))
    source.sample()
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    target = heston(seed=seed, device=device, kappa=torch.tensor(1.0, device=device), sigma=0.9)
    target.load_state_dict(torch.load(file, map_location="cpu"))
    assert_same_bits(target.sample_par(5), source.sample_par(5))


def test_a_state_dict_from_a_later_format_is_refused():
    state = heston().state_dict()
    state._metadata[""]["version"] += 1
    with pytest.raises(ValueError, match="format version 2"):
        heston().load_state_dict(state)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda process: pickle.loads(pickle.dumps(process))])
def test_a_copy_continues_the_stream_on_its_own(device, clone):
    process = heston(seed=7, device=device)
    process.sample()
    twin = clone(process)
    assert_same_bits(twin.sample_par(5), process.sample_par(5))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("randomness", ["seed", "generator", "key"])
def test_checkpoint_gives_the_same_gradient(device, reentrant, randomness):
    def gradient(wrap):
        torch.manual_seed(1)
        sigma = torch.nn.Parameter(torch.tensor(0.3, device=device))
        process = heston(sigma=sigma, seed=7 if randomness == "seed" else None)
        key = 5 if randomness == "key" else None

        def loss(weight):
            return (
                weight
                * (process.sample_par(50, key=key).s * process.sample_par(50, key=key).v).square().sum()
            )

        weight = torch.ones((), device=device, requires_grad=True)
        total = wrap(loss, weight) + wrap(loss, 2 * weight)
        total.backward()
        return total, sigma.grad, process.sample(key=key).s

    checkpointed = gradient(lambda loss, weight: checkpoint(loss, weight, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, gradient(lambda loss, weight: loss(weight)))


def test_checkpointed_draws_that_cannot_be_told_apart_raise():
    process = heston(sigma=torch.nn.Parameter(torch.tensor(0.3)), seed=7)
    total = 0
    for _ in range(2):
        torch.manual_seed(12345)
        total = total + checkpoint(lambda: process.sample().s.square().sum(), use_reentrant=False)
    with pytest.raises(RuntimeError, match="Pass key="):
        total.backward()
