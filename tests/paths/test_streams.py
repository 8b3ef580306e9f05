"""A draw comes up once, unless it is recomputed: in workers, on ranks and in backward passes."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.checks import assert_mean, assert_same_bits, run_python
from torch import distributions as d
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from torch_tensor0 import processes as p

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


def gbm(seed, **common):
    return p.Gbm(0.0, 0.3, 3, seed=seed, dtype="f64", **common)


class Ends(Dataset):
    """Each item has a draw of a process from the parent, and one of a process that it seeds itself."""

    def __init__(self, seed=1):
        self.process = gbm(seed)
        self.draw = self.process.sample

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.draw()[-1].item(), gbm(index).sample()[-1].item()


def epochs(dataset, count, context="fork", workers=2, **options):
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(
        dataset, None, num_workers=workers, multiprocessing_context=context, generator=generator, **options
    )
    return tuple(zip(*(item for _ in range(count) for item in loader), strict=True))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_and_epochs_draw_afresh_and_reproducibly(is_persistent):
    dataset = Ends()
    inherited, own = epochs(dataset, 2, persistent_workers=is_persistent)
    assert len({*inherited, *(dataset[0][0] for _ in range(8))}) == 16
    assert own == tuple(gbm(index).sample()[-1].item() for index in range(4)) * 2
    assert epochs(Ends(), 2, persistent_workers=is_persistent)[0] == inherited
    assert set(epochs(Ends(seed=2), 1)[0]).isdisjoint(inherited)


def test_a_spawned_worker_draws_what_a_forked_one_does_and_leaves_the_parent_alone():
    dataset = Ends()
    assert epochs(dataset, 1, "spawn", 1) == epochs(Ends(), 1, "fork", 1)
    assert dataset.process.stream.tolist() == [1, 0]


def test_a_draw_that_was_compiled_in_the_parent_branches_too(device, fresh_compiler, monkeypatch):
    process, twin, parent = (gbm(1, device=device) for _ in range(3))
    draw = torch.compile(process.sample, fullgraph=True, backend="eager")
    assert_same_bits([draw(), twin.sample()], [parent.sample()] * 2)
    monkeypatch.setattr("torch.utils.data._utils.worker._worker_info", SimpleNamespace(seed=2**63 - 1))
    branch = [draw(), draw()]
    assert_same_bits(branch, [twin.sample(), twin.sample()])
    monkeypatch.undo()
    assert not torch.equal(branch[0], parent.sample())


RANKS = """
import os, torch
from torch_tensor0 import processes as p

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = int(os.fork() == 0)
torch.distributed.init_process_group("gloo", init_method="file://{store}", rank=rank, world_size=2)

def market(mu):
    return p.Gbm(mu, 0.2 + rank, 3, [1.0, torch.tensor(2.0 + rank)], seed=100 + rank)

alone = market(torch.nn.Parameter(torch.tensor(float(rank))))
nested = torch.nn.Sequential(market(torch.nn.Parameter(torch.tensor(float(rank)))))
nested.register_buffer("shared", torch.tensor(rank))
for module in (alone, nested):
    parallel, twin = torch.nn.parallel.DistributedDataParallel(module), market(torch.tensor(0.0))
    for _ in range(2):
        paths = parallel(4)
        paths.sum().backward()
        assert torch.equal(paths, twin(4))
assert nested.shared == 0
torch.distributed.barrier()
if rank:
    os._exit(0)
assert os.wait()[1] == 0
print("kept")
"""


def test_ranks_share_what_is_trained_and_keep_their_seeds_and_numbers(tmp_path):
    assert run_python(RANKS.format(store=tmp_path / "store"), CUDA_VISIBLE_DEVICES="") == "kept\n"


def test_data_parallel_refuses_to_copy_a_stream():
    gbm(None)._replicate_for_data_parallel()
    with pytest.raises(ValueError, match="every GPU would draw the same"):
        gbm(1)._replicate_for_data_parallel()


# Backward passes


@pytest.mark.parametrize(
    ("seed", "backend", "budget"),
    [(5, "aot_eager", 0.0), (None, "aot_eager", 0.0), (5, "inductor", 0.0)],
)
def test_a_memory_budget_does_not_change_the_draw(device, fresh_compiler, seed, backend, budget):
    a, x0 = (torch.tensor(2.0, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    price = gbm(seed, x0=x0)
    # Inductor is slow to compile the spectrum of fractional noise.
    noise = price if backend == "inductor" else p.Fgn(0.3, 3, seed=seed, device=device, dtype="f64")

    def loss(a):
        """Of degree 2 in each of a and x0, so both slopes at 2 equal its value."""
        return (a * price(64) * noise(64).detach()).square().sum()

    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(loss, backend=backend, fullgraph=True)
        values = [compiled(a), compiled(a)]
    assert values[0] != values[1]
    for value in values:
        torch.testing.assert_close(torch.autograd.grad(value, (a, x0)), (value, value))


class Drawing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, process):
        ctx.process = process
        return a * process.sample()

    @staticmethod
    def backward(ctx, grad):
        return (grad * ctx.process.sample()).sum(), None


def offloaded(a, process):
    with torch.autograd.graph.save_on_cpu():
        return a * process.sample()


def compiled(a, process):
    return torch.compile(lambda a: a * process.sample(), backend="aot_eager", fullgraph=True)(a)


@pytest.mark.parametrize("use", [offloaded, Drawing.apply, compiled])
def test_a_seeded_draw_leaves_the_generator_of_torch_alone(device, fresh_compiler, use):
    a, state = torch.ones((), device=device, requires_grad=True), torch.get_rng_state()
    path = use(a, gbm(1, device=device))
    path.sum().backward()
    assert_same_bits(path, gbm(1, device=device).sample())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_a_draw_under_other_hooks_or_refuses(device, reentrant):
    a, process = torch.ones((), device=device, requires_grad=True), gbm(1, device=device)

    def loss(a):
        with torch.no_grad():
            path = offloaded(1.0, process)
        return (a * path * offloaded(a, process)).sum()

    value = checkpoint(loss, a, use_reentrant=reentrant)
    value.backward()
    assert a.grad.item() == pytest.approx(2 * value.item())
    value = checkpoint(loss, a, use_reentrant=reentrant, preserve_rng_state=False)
    with pytest.raises(RuntimeError, match="not on record"):
        value.backward()


def test_reading_a_saved_tensor_of_a_checkpoint_replays_its_draw(device):
    a, process = torch.ones((), device=device, requires_grad=True), gbm(1, device=device)
    squares = checkpoint(lambda a: (a * process.sample()).square(), a, use_reentrant=False)
    assert_same_bits(squares.grad_fn._saved_self.square(), squares)
    assert process.stream.tolist() == [1, 1]


def test_a_seed_that_is_given_in_inference_mode_serves_outside_it(device):
    process = gbm(None, device=device)
    with torch.inference_mode():
        process.seed = 3
    assert_same_bits(process.sample(), process.sample(key=3))


# Laws that are functions


def sizes(law, device="cpu", m=600, **call):
    return p.CompoundPoisson(law, 1.0, 3, device=device, dtype="f64").sample_par(m, **call).sizes[:, 1:]


class NumpyNormal(d.Distribution):
    def sample(self, shape):
        return torch.from_numpy(np.random.normal(size=shape))


SAMPLERS = {
    "torch": torch.randn,
    "in place": lambda shape: torch.empty(shape).normal_(),
    "like": lambda shape: torch.randn_like(torch.empty(shape)),
    "integers": lambda shape: torch.randint(2, shape) * 2 - 1,
    "our process": lambda shape: p.Wn(shape[1]).sample_par(shape[0]),
    "NumPy": lambda shape: np.random.normal(size=shape),
    "Python": lambda shape: [[random.gauss()] * shape[1] for _ in range(shape[0])],
    "subclass": NumpyNormal(validate_args=False),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_key_fixes_a_law_and_no_global_generator_moves(device, name):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    law, before = SAMPLERS[name], states()
    whole = sizes(law, device, key=1)
    assert states() == before
    np.random.rand(), random.random(), torch.rand(1)
    assert_same_bits(sizes(law, device, 100, key=1, first_path=500), whole[500:])
    assert not torch.equal(sizes(law, device, key=2), whole)
    assert not torch.equal(whole[:88], whole[512:])
    assert_mean(whole.square(), 1.0, 1e-9)


@pytest.mark.parametrize(
    "law",
    [
        lambda shape, generator=np.random.default_rng(1): generator.normal(size=shape),  # noqa: B008
        lambda shape, generator=torch.Generator(): torch.randn(shape, generator=generator),  # noqa: B008
        lambda shape: np.random.default_rng(1).normal(size=shape),
    ],
    ids=["NumPy", "torch", "always the same"],
)
def test_a_law_with_its_own_generator_is_refused(law):
    with pytest.raises(ValueError, match="distribution draws from a generator of its own"):
        sizes(law, key=1)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo in torch 2.11 cannot resume from this break")
def test_a_compiled_call_draws_a_law_as_an_eager_one_does(device, fresh_compiler):
    process = p.LevyDiffusion(0.0, 0.1, SAMPLERS["NumPy"], 3.0, 3, device=device)
    found = torch.compile(lambda: process.sample(key=1), backend="eager")()
    assert_same_bits(found, process.sample(key=1))


def test_a_constant_function_is_a_law_and_a_masked_one_is_not():
    assert sizes(lambda shape: np.full(shape, 0.5)).eq(0.5).all()
    with pytest.raises(ValueError, match="masked or missing"):
        sizes(lambda shape: np.ma.log(np.random.normal(size=shape)))


def test_a_law_and_another_thread_do_not_disturb_each_other(device):
    others = []

    def interrupted(shape):
        thread = threading.Thread(target=lambda: others.append(torch.rand((), device=device).item()))
        thread.start()
        thread.join()
        return torch.randn(shape, device=device)

    found = sizes(interrupted, device, key=1)
    assert_same_bits(found, sizes(lambda shape: torch.randn(shape, device=device), device, key=1))
    torch.manual_seed(0)
    assert others == [torch.rand((), device=device).item() for _ in others]
