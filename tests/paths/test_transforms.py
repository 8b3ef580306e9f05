"""The path operator under opcheck, torch.func, torch.compile, torch.export and CUDA graphs."""

import pytest
import torch
from support.checks import assert_same_bits, run_python
from support.closed_forms import tensors
from support.models import heston
from support.programs import PROBE, probe_inputs
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from catalogue.markets import HESTON
from torch_tensor0.engine.autodiff._adjoint import adjoint
from torch_tensor0.processes import Gbm, Heston

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def payoff(paths):
    return torch.nn.functional.softplus(paths.s[..., -1] - 1.5) + paths.v[..., 2]


def price(x, **options):
    return payoff(
        Heston(*x[:5], 6, *x[5:], scheme="euler", **options).sample_par(64, key=None if options else 3)
    ).mean()


@pytest.fixture
def x(device):
    return tensors(list(HESTON.values()), device=device)[0]


def differences(function, x, step=1e-6):
    return torch.stack(
        [(function(x + shift) - function(x - shift)) / (2 * step) for shift in step * torch.eye(len(x)).to(x)]
    )


@pytest.mark.parametrize("at", [None, [1, 2, 5]])
def test_opcheck_of_paths(device, dtype, at):
    inputs = probe_inputs(5, 7, device, dtype)
    inputs[0] = inputs[0].expand(3).clone()
    inputs = [tensor.requires_grad_(index != 2) for index, tensor in enumerate(inputs)]
    key = torch.tensor([1, 2], device=device)
    torch.library.opcheck(torch.ops.tensor0.paths.default, (PROBE, key, inputs, 5, 3, 7, at, dtype, 2**20))


def test_opcheck_of_an_adjoint_and_of_next_key(device):
    inputs = [*probe_inputs(5, 7, device, torch.float32), torch.randn(5, 2, 7, device=device)]
    key, text = torch.tensor([1, 2], device=device), adjoint(PROBE, (0, 1, 3, 4), (1,))
    torch.library.opcheck(
        torch.ops.tensor0.paths.default, (text, key, inputs, 5, 0, 7, None, torch.float32, 2**20)
    )
    torch.library.opcheck(torch.ops.tensor0.next_key.default, (key,))


def test_func_grad_jvp_and_hessian_match_differences(x):
    gradient, direction = differences(price, x), torch.randn_like(x)
    torch.testing.assert_close(torch.func.grad(price)(x), gradient)
    torch.testing.assert_close(torch.func.jvp(price, (x,), (direction,))[1], gradient @ direction)
    hessian = differences(torch.func.grad(price), x)
    torch.testing.assert_close(torch.func.hessian(price)(x), hessian, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(torch.func.jacrev(torch.func.grad(price))(x), hessian, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(price))(x), hessian, rtol=1e-5, atol=1e-6)


def test_vmap_over_parameters_keys_and_gradients(x):
    rows = torch.stack([x, 1.1 * x, 0.9 * x], 1)
    for function in (price, torch.func.grad(price)):
        torch.testing.assert_close(
            torch.vmap(function, 1)(rows), torch.stack([function(row) for row in rows.T])
        )

    def paths(sigma, key):
        return Gbm(x[:2], sigma, 5).sample_par(3, key=key)

    keys = torch.arange(4, device=x.device)
    expected = torch.stack([torch.stack([paths(sigma, key) for sigma in x[:3]]) for key in keys])
    assert_same_bits(torch.vmap(torch.vmap(paths, (0, None)), (None, 0))(x[:3], keys), expected)


def test_a_seeded_process_advances_under_func_grad(x):
    captured, twin = (Gbm(0.0, 0.2, 5, seed=7, device=x.device, dtype=x.dtype) for _ in range(2))
    for _ in range(2):
        torch.testing.assert_close(
            torch.func.grad(lambda scale: scale * captured.sample()[-1])(x[0]), twin.sample()[-1]
        )
    built_inside = torch.func.hessian(lambda x: price(x, seed=3))(x)
    torch.testing.assert_close(built_inside, torch.func.hessian(price)(x))


def test_functional_call_swaps_parameters(x):
    process = heston(sigma=torch.nn.Parameter(x[2]), seed=7)
    found = torch.func.grad(lambda values: payoff(torch.func.functional_call(process, values, (9,))).sum())(
        {"sigma": x[1]}
    )
    expected = torch.func.grad(lambda sigma: payoff(heston(sigma=sigma).sample_par(9, key=7)).sum())(x[1])
    torch.testing.assert_close(found["sigma"], expected)


def test_vmap_randomness_decides_whether_members_share_a_seeded_draw(device):
    process, twin = (Gbm(0.0, 0.2, 5, seed=7, device=device) for _ in range(2))
    ones = torch.ones(3, device=device)
    same = torch.vmap(lambda one: one * process.sample(), randomness="same")(ones)
    assert_same_bits(same, twin.sample().expand(3, -1))
    different = torch.vmap(lambda one: one * process.sample(), randomness="different")(ones)
    assert_same_bits(different, torch.stack([twin.sample() for _ in range(3)]))


def test_a_process_built_inside_a_compiled_loss_does_not_recompile_for_new_values(x):
    compiled = torch.compile(price, fullgraph=True)
    compiled(x.clone().requires_grad_()).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        for scale in (1.1, 0.9):
            moved = (scale * x).requires_grad_()
            value = compiled(moved)
            torch.testing.assert_close(
                (value, *torch.autograd.grad(value, moved)), (price(moved), torch.func.grad(price)(moved))
            )


def test_a_compiled_function_takes_other_processes_and_assignments_without_recompiling(device):
    def estimate(process):
        return process.expectation(payoff, 500, at=[0, 4, 2, -1]).mean

    compiled = torch.compile(estimate, fullgraph=True)
    compiled(heston(seed=1, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        process = heston(seed=2, device=device, kappa=0.7)
        process.sigma = 0.5
        torch.testing.assert_close(
            compiled(process), estimate(heston(seed=2, device=device, kappa=0.7, sigma=0.5))
        )


def test_numbers_and_a_seed_work_inside_a_compiled_function(device):
    def paths(sigma, m):
        return Gbm(0.05, sigma, 9, seed=4, device=device, dtype="f64").sample_par(m)

    compiled = torch.compile(paths, fullgraph=True)
    for sigma, m in ((0.2, 5), (0.3, 6), (0.4, 7)):
        assert_same_bits(compiled(sigma, m), paths(sigma, m))


@pytest.mark.parametrize("seed", [None, 7])
def test_two_draws_in_one_compiled_graph_differ(device, seed):
    process = Gbm(0.0, 0.2, 5, seed=seed, device=device)
    compiled = torch.compile(lambda: (process.sample_par(4), process.sample_par(4)), fullgraph=True)
    draws = [*compiled(), *compiled()]
    assert len({draw[0, -1].item() for draw in draws}) == 4
    if seed is not None:
        twin = Gbm(0.0, 0.2, 5, seed=seed, device=device)
        assert_same_bits(draws, [twin.sample_par(4) for _ in range(4)])


def test_derivative_transforms_inside_a_compiled_function(x):
    def derivatives(x):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(price(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
        return torch.func.grad(lambda x: price(x, seed=3))(x), dual

    gradient = torch.func.grad(price)(x)
    for backend in ("eager", "aot_eager"):
        torch.testing.assert_close(
            torch.compile(derivatives, fullgraph=True, backend=backend)(x), (gradient, gradient.sum())
        )


@pytest.mark.parametrize("outside", ["checkpoint", "compile"])
def test_checkpoint_and_compile_together_replay_a_seeded_draw(x, outside):
    if torch.cuda.is_available():
        torch.cuda.init()  # Compiling would do it inside the checkpoint, which torch refuses.
    process, twin = (Gbm(0.0, 0.2, 5, seed=7, device=x.device, dtype=x.dtype) for _ in range(2))

    def loss(scale):
        return (scale * process.sample()).sin().sum()

    def checkpointed(function):
        return lambda scale: checkpoint(function, scale, use_reentrant=False)

    compile_ = torch.compile(fullgraph=True, backend="aot_eager")
    wrapped = checkpointed(compile_(loss)) if outside == "checkpoint" else compile_(checkpointed(loss))
    for _ in range(2):
        scale, path = x[0].clone().requires_grad_(), twin.sample()
        torch.testing.assert_close(
            torch.autograd.grad(wrapped(scale), scale)[0], (path * (scale * path).cos()).sum()
        )


def test_a_compiled_expectation_over_several_chunks(x):
    def estimate(x):
        return (
            Gbm(x[4], x[2], 9, batch_budget=2**15)
            .expectation(lambda paths: paths[:, -1] ** 2, 300, key=1)
            .mean
        )

    moved = x.clone().requires_grad_()
    torch.compile(estimate, fullgraph=True, backend="aot_eager")(moved).backward()
    torch.testing.assert_close(moved.grad, torch.func.grad(estimate)(x))


def test_an_exported_program_runs_in_a_fresh_process(device, tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.process = heston(seed=7, device=device)

        def forward(self, strike):
            return (self.process.sample_par(100, at=[-1]).s - strike).relu().mean()

    file, strike, twin = tmp_path / "model.pt2", torch.tensor(1.4, device=device), Model()
    torch.export.save(torch.export.export(Model(), (strike,)), file)
    printed = run_python(
        f"import torch, torch_tensor0; model = torch.export.load({str(file)!r}).module()\n"
        f"for _ in range(2): print(model(torch.tensor(1.4, device={device!r})).item())"
    )
    assert [float(line) for line in printed.split()] == pytest.approx([twin(strike).item() for _ in range(2)])


@pytest.mark.parametrize("seed", [None, 7])
def test_a_replayed_cuda_graph_draws_afresh(cuda, seed):
    sigma = torch.tensor(0.3, device=cuda, requires_grad=True)

    def work(process):
        s = process.sample_par(1000, at=[9, 1, 2, -1]).s
        return s.detach(), torch.autograd.grad(s.sum(), sigma)[0]

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work(heston(sigma=sigma))
        process, twin = heston(sigma=sigma, seed=seed), heston(sigma=sigma, seed=seed)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            results = work(process)
            keyed = heston(sigma=sigma.detach()).sample(key=3)
        seen = set()
        for _ in range(3):
            graph.replay()
            seen.add(results[1].item())
            if seed is not None:
                assert_same_bits(results, work(twin))
        assert len(seen) == 3
        assert_same_bits(keyed, twin.sample(key=3))


def test_an_outer_jvp_sees_the_steps_of_an_inner_one():
    def price(x):
        return Gbm(x[0], x[1], 5).sample_par(4, key=1).sin().sum()

    x, forward, reverse = torch.tensor([0.2, 0.3], dtype=torch.float64), torch.func.jacfwd, torch.func.jacrev
    torch.testing.assert_close(forward(forward(reverse(price)))(x), reverse(reverse(reverse(price)))(x))
