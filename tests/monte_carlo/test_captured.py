"""Networks, tables and parameters with axes are inputs of the kernel, and have their gradients."""

import copy
import io
import logging
import pickle

import pytest
import torch
from support.equations import assert_same_ends, euler_ends, normals
from support.models import stepped, text_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tensor0 import processes as p
from torch_tensor0.processes._process import sampler_of

both_ways = pytest.mark.parametrize("wrap", [lambda function: function, stepped], ids=["traced", "stepped"])


class Network(nn.Module):
    def __init__(self, size, hidden, *shape):
        super().__init__()
        outputs = torch.Size(shape).numel()
        layers = nn.Linear(size + 1, hidden), nn.LayerNorm(hidden), nn.SiLU(), nn.Linear(hidden, outputs)
        self.layers, self.shape = nn.Sequential(*layers).double(), shape

    def forward(self, t, x):
        return self.layers(torch.cat([t[None], x.reshape(-1)])).reshape(self.shape)


@pytest.mark.parametrize(("shape", "columns"), [((), ()), ((1,), (3,)), ((3,), ()), ((20,), (3,))], ids=str)
@pytest.mark.parametrize("hidden", [3, 40])
def test_networks_run_in_the_kernel(device, shape, columns, hidden):
    x0 = normals(*shape, device=device).requires_grad_()
    drift, diffusion = (Network(x0.numel(), hidden, *shape, *more).to(device) for more in ((), columns))
    sde = p.Sde(drift, diffusion, x0, 4)
    assert sde.device_ready(), sde.device_fallback()
    noise = normals(3, *sde.noise_shape, device=device)
    expected = euler_ends(drift, diffusion, x0, noise)
    assert_same_ends(sde.sample_par(3, noise=noise)[:, -1], expected, [x0, *sde.parameters()])


def test_a_draw_reads_the_tensors_that_a_function_has_now(device):
    held = {"level": torch.tensor(1.0, device=device)}
    sde = p.Sde(lambda t, x: held["level"].exp().log(), 0.0, 0.0, 3, device=device)
    program = sampler_of(sde).compiled
    held["level"].fill_(2.0)
    assert sde.sample()[-1].item() == pytest.approx(2.0)
    held["level"] = torch.tensor(3.0, device=device)
    assert sde.sample()[-1].item() == pytest.approx(3.0)
    assert sampler_of(sde).compiled is program


def test_equal_networks_have_one_program():
    first, second = (p.Sde(Network(2, 30, 2), 0.1, [1.0, 2.0], 3) for _ in range(2))
    assert sampler_of(first).compiled is sampler_of(second).compiled
    assert len(text_of(p.Sde(Network(2, 3000, 2), 0.1, [1.0, 2.0], 3))) < 1.2 * len(text_of(first))


def test_a_network_that_turns_random_is_stepped_and_says_so():
    class Drift(nn.Dropout):
        def forward(self, t, x):
            return super().forward(scale * x)

    scale = torch.tensor(2.0)
    sde = p.Sde(Drift().eval(), 0.0, [1.0, 1.0], 2)
    assert sde.device_ready()
    assert sde.sample()[-1].tolist() == [3, 3]
    assert "bernoulli" in sde.train().device_fallback()
    assert sde.sample_par(50)[:, -1].unique().tolist() == [1, 5]


def test_what_follows_from_captured_tensors_alone_may_be_any_pytorch(device):
    raw, x0 = normals(3, 3, device=device).requires_grad_(), normals(3, device=device, seed=1)

    def drift(t, x):
        return (raw.matrix_exp() * raw.detach()) @ x.tanh() / 9

    def diffusion(t, x):
        return torch.linalg.cholesky(raw @ raw.T + 1)

    sde, noise = p.Sde(drift, diffusion, x0, 4), normals(2, 3, 3, device=device)
    assert sde.device_ready(), sde.device_fallback()
    assert_same_ends(sde.sample_par(2, noise=noise)[:, -1], euler_ends(drift, diffusion, x0, noise), [raw])


def test_a_write_into_a_captured_tensor_happens_at_every_step():
    calls = torch.zeros(())
    sde = p.Sde(lambda t, x: calls.add_(1).clone(), 0.0, 0.0, 4, t=3.0)
    assert "writes into" in sde.device_fallback()
    calls.zero_()
    assert sde.sample().tolist() == [0, 1, 3, 6]


@pytest.mark.parametrize("shape", [(), (3,), (30,)], ids=str)
def test_a_table_is_interpolated_in_time_and_state(device, shape):
    times, knots = (
        torch.linspace(*span, dtype=torch.float64, device=device) for span in ((0, 1, 5), (-2, 2, 50))
    )
    table, x0 = normals(5, 50, device=device).requires_grad_(), normals(*shape, device=device, seed=1)

    def drift(t, x):
        row = torch.bucketize(t, times, right=True) - 1
        left = (torch.searchsorted(knots, x.contiguous()) - 1).clamp(0, 48)
        return torch.lerp(table[row][left], table[row][left + 1], (x - knots[left]) * 49 / 4).tanh()

    def diffusion(t, x):
        return table[(4 * t).long() - 5, x.clamp(-1, 1).mul(20).long()] / 3

    sde = p.Sde(drift, diffusion, x0, 4)
    assert sde.device_ready(), sde.device_fallback()
    noise = normals(3, *sde.noise_shape, device=device)
    assert_same_ends(sde.sample_par(3, noise=noise)[:, -1], euler_ends(drift, diffusion, x0, noise), [table])


def test_a_table_may_end_with_the_last_step(device):
    table = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device)
    sde = p.Sde(lambda t, x: table[(2 * t).long()[None]][0], 0.0, [0.0, 0.0], 3, device=device)
    assert sde.sample()[-1].tolist() == [2, 3]


def test_an_index_that_is_out_of_range_gives_nan(device):
    table = torch.tensor([1.0, 2.0, 3.0], device=device)
    sde = p.Sde(lambda t, x: table[x.long()], 0.0, p.PerPath([2.0, -3.0, 3.0, -4.0]), 2, device=device)
    assert sde.sample_par(4)[:, -1].nan_to_num(99.0).tolist() == [5, -2, 99, 99]


@both_ways
@pytest.mark.parametrize("size", [2, 20])
def test_a_parameter_may_be_a_matrix_with_a_batch_and_a_context_may_differ_by_path(device, wrap, size):
    a, context, x0 = (
        normals(*shape, device=device).requires_grad_() for shape in ((2, size, 3), (4, 3), (size,))
    )

    def drift(t, x, a, context, k):
        return (a @ context).sin() - k * x

    def diffusion(t, x, a, context, k):
        return a * x.cos()[:, None]

    params = {"a": a, "context": p.PerPath(context), "k": 0.5}
    sde = p.Sde(wrap(drift), diffusion, x0, 4, params=params, param_dims={"a": 2, "context": 1})
    assert sde.device_ready() == (wrap is not stepped)
    noise = normals(4, 3, 3, device=device)
    expected = [
        euler_ends(drift, diffusion, x0, noise, lambda i, a=own: {"a": a, "context": context[i], "k": 0.5})
        for own in a
    ]
    assert_same_ends(sde.sample_par(4, noise=noise)[:, :, -1], torch.stack(expected), [a, context, x0])


def test_a_process_with_a_matrix_or_a_network_is_stored_and_converted():
    with_matrix = p.Sde(
        lambda t, x, a: a @ x, 0.1, [1.0] * 20, 3, params={"a": normals(20, 20)}, param_dims={"a": 2}
    )
    with_network = p.Sde(Network(2, 30, 2), 0.1, [1.0, 2.0], 3)
    for sde in (with_matrix, with_network):
        expected, file = sde.sample_par(3, key=1), io.BytesIO(pickle.dumps(sde))
        for twin in (pickle.load(file), copy.deepcopy(sde)):
            assert twin.device_ready()
            assert torch.equal(twin.sample_par(3, key=1), expected)
    assert with_network.float().device_ready()


def test_weights_reach_the_kernel_through_transforms(device):
    network = Network(2, 30, 2).to(device)
    sde, reasons = p.Sde(network, 0.1, [1.0, 2.0], 4), []
    sde.register_forward_pre_hook(lambda process, args: reasons.append(process.device_fallback()))

    def loss(weights):
        return torch.func.functional_call(sde, weights, (5,), {"key": 1}).square().sum()

    weights = dict(sde.named_parameters())
    both = {name: torch.stack([value, 0.5 * value]).detach() for name, value in weights.items()}
    found = torch.vmap(torch.func.grad(loss))(both)
    expected = torch.autograd.grad(loss(weights), list(weights.values()))
    torch.testing.assert_close([value[0] for value in found.values()], list(expected))
    assert reasons == [None, None]


def test_gradients_in_chunks_reach_the_weights(device):
    network = Network(2, 30, 2).to(device)

    def gradients(budget):
        sde = p.Sde(network, 0.1, [1.0, 2.0], 9, batch_budget=budget)
        mean = sde.expectation(lambda x: x.square().sum((1, 2)), 500, key=1).mean
        return torch.autograd.grad(mean, list(network.parameters()))

    torch.testing.assert_close(gradients(100_000), gradients(None))


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"b": 1}, r"names from params \(a, k\)"),
        (["a"], "must be a dict"),
        ({"a": 3}, r"param_dims\['a'\].*shape \(2, 2\).*3"),
        ({"k": 1}, "cannot change with time"),
    ],
)
def test_bad_dims_are_refused(dims, message):
    with pytest.raises(ValueError, match=message):
        p.Sde(0.0, 1.0, 0.0, 3, params={"a": torch.eye(2), "k": lambda t: t}, param_dims=dims)


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.sde = p.Sde(Network(2, 30, 2), 0.1, [1.0, 2.0], 2)

    def forward(self, key):
        return self.sde.sample_par(3, key=key)


def test_a_network_follows_its_weights_when_it_is_compiled_or_exported():
    module, key = Sampling(), torch.tensor(1)
    exported = torch.export.export(module, (key,))
    for twin in (exported.module(), torch.compile(module, backend="eager")):
        for _ in range(2):
            found, expected = twin(key), module(key)
            torch.testing.assert_close(found, expected)
            with torch.no_grad():
                for weight in {*module.parameters(), *twin.parameters()}:
                    weight.mul_(0.5)


def test_fake_weights_reach_the_kernel_quietly(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    weights = normals(30, 2)

    def paths(weights):
        return p.Sde(lambda t, x: (weights @ x).tanh() @ weights, 0.1, [1.0, 2.0], 50, dtype="f64").sample(
            key=1
        )

    graph = make_fx(paths, tracing_mode="fake")(weights)
    assert len(graph.graph.nodes) < 100  # PyTorch would take thousands of operators for the steps.
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert torch.equal(graph(0.5 * weights), paths(0.5 * weights))
