"""The operator network, against dense matrices and torch's own derivatives of them."""

import io
from random import Random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tensor0 import stride
from torch_tensor0 import tensor as t0
from torch_tensor0.stride._matmul import parse_products, products_text
from torch_tensor0.stride._network import Add, Move, Network, Product, network_of
from torch_tensor0.stride._network_derivatives import pulled_back, with_factors

NETWORK = torch.ops.tensor0.network.default
SIZE = 13  # A 3 by 3 matrix and a 2 by 2 one.


def random_step(random, values):
    def value():
        return random.randrange(max(values - random.choice([2, 50]), 0), values)

    kind = random.choice(["copy", "accumulate", "product", "product", "add"])
    if kind == "add":
        return Add(value(), value())
    if kind == "product":
        (a, b), (c, d), (e, f) = (random.choice([(0, 9), (4, 0)]) for _ in range(3))
        blocks = [(3, 3, 3, a, c, e), (2, 2, 2, b, d, f)][: random.choice([1, 2, 2])]
        turns = random.random() < 0.5, random.random() < 0.5
        return Product(value(), value(), products_text([SIZE] * 3, turns, blocks, 2))
    records = [stride.Record((3, 3), (1, 3), 4, (3, 1), 0), stride.Record((3,), (1,), 3, (1,), 10)]
    if kind == "copy":
        return Move(value(), stride.Layout(records, SIZE, SIZE), None, True)
    records.append(stride.Record((2, 2), (2, 1), 0, (1, 0), 8))
    return Move(value(), stride.Layout(records, SIZE, SIZE), np.array([0.5, -1 / 3, 0.7]), False)


def random_network(seed, steps):
    random = Random(seed)
    results = [*random.sample(range(3, 2 + steps), 2), 2 + steps]
    return Network([SIZE] * 3, [random_step(random, 3 + place) for place in range(steps)], results)


def dense_move(step, array):
    matrix = np.zeros((SIZE, SIZE))
    for number, record in enumerate(step.layout.records):
        for index in np.ndindex(*record.shape):
            read, written = np.dot(index, record.src_strides), np.dot(index, record.dst_strides)
            share = 1 if step.coefficients is None else step.coefficients[number]
            matrix[record.src_offset + read, record.dst_offset + written] += share
    return array @ torch.tensor(matrix).to(array)


def dense_product(text, left, right):
    (_, turns, blocks), total = parse_products(text), 0
    for n, _, _, *offsets, at in blocks:
        a, b = (
            x[..., o : o + n * n].unflatten(-1, (n, n)) for x, o in zip((left, right), offsets, strict=True)
        )
        product = (a.mT if turns[0] else a) @ (b.mT if turns[1] else b)
        total = total + torch.nn.functional.pad(product.flatten(-2), (at, SIZE - at - n * n))
    return total


def both_ways(network):
    return (
        lambda *operands: torch.cat(NETWORK(operands, network.text), -1),
        lambda *operands: torch.cat(network.step_by_step(operands, dense_move, dense_product), -1),
    )


def operands_of(device, dtype, *batch):
    generator = torch.Generator().manual_seed(1)
    return tuple(
        0.4 * torch.randn(*batch, SIZE, dtype=dtype, generator=generator).to(device) for _ in range(3)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
def test_values_that_share_scratch_and_batches_are_right(device, dtype):
    for seed in range(8):
        ours, dense = both_ways(random_network(seed, 90 if seed == 0 else 12))
        first, second, third = operands_of(device, dtype, 2, 3)
        for operands in (
            operands_of(device, dtype),
            (first[0, 0].expand(2, 3, -1), second[0, 0].expand(2, 3, -1), third),
            (first.mT.contiguous().mT, second[:1].expand(2, 3, -1), third.repeat(1, 1, 2)[..., :SIZE]),
            operands_of(device, dtype, 0),
        ):
            torch.testing.assert_close(ours(*operands), dense(*operands))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives_are_those_of_the_dense_steps(device, dtype):
    from torch.func import grad, jvp, vmap

    def derivatives(function, operands):
        def loss(*x):
            y = function(*x)
            return (y * y * y.conj() + y).real.sum()

        def slope(*x):
            return sum((g * g).real.sum() for g in grad(loss, (0, 2))(*x))

        leaves = [x.clone().requires_grad_(place != 1) for place, x in enumerate(operands)]
        first = torch.autograd.grad(loss(*leaves), leaves[::2], create_graph=True, materialize_grads=True)
        second = torch.autograd.grad(
            sum((g * g.conj()).real.sum() for g in first), leaves[::2], materialize_grads=True
        )
        return (
            first,
            second,
            grad(slope, (0, 1, 2))(*operands),
            jvp(grad(loss, (0, 1)), operands, operands[::-1])[1],
            jvp(
                lambda x: jvp(lambda y: function(x, y, x), (x,), operands[:1])[1], operands[2:], operands[1:2]
            ),
            vmap(grad(loss), (1, None, None))(torch.stack(operands, 1), *operands[1:]),
        )

    for seed in (1, 2, 5):
        ours, dense = (derivatives(f, operands_of(device, dtype)) for f in both_ways(random_network(seed, 9)))
        torch.testing.assert_close(ours, dense)


def test_large_values_are_right_in_two_blocks_of_scratch(device):
    ours, dense = both_ways(random_network(7, 10))
    operands = operands_of(device, torch.float32, 50_000)
    torch.testing.assert_close(ours(*operands), dense(*operands), rtol=1e-4, atol=1e-4)


def test_the_rules_pass_opcheck(device):
    operands = [x.requires_grad_() for x in operands_of(device, torch.float64, 2)]
    torch.library.opcheck(NETWORK, (operands, random_network(1, 6).text))


def test_a_text_reads_back_as_itself_and_an_alias_dies_with_its_network():
    network = random_network(3, 20)
    assert network_of(network.text).text == network.text
    alias = network.alias
    del network
    with pytest.raises(ValueError, match="names no network"):
        NETWORK(operands_of("cpu", torch.float64), alias)


def test_the_gradient_of_a_chain_takes_two_products_for_each_of_its_own():
    count, text = 300, products_text([4] * 3, (False, False), [(2, 2, 2, 0, 0, 0)])
    steps = [Product(count + place - 1 if place else 0, place + 1, text) for place in range(count - 1)]
    chain = with_factors(Network([4] * count, steps, [2 * count - 2]), (True,) * count)
    backward = pulled_back(chain, (True,) * count, (False,) * (count - 2) + (True,), True)
    assert len(backward.network.steps) == 2 * len(steps)


class Environment(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        bond, site = t0.space(t0.SU2Irrep, {0: 2, 1: 3, 2: 1}), t0.space(t0.SU2Irrep, {1: 1})
        self.state = t0.hom([bond, site], [bond])
        self.edge = t0.hom([bond], [bond])
        self.operands = [
            t0.random_normal(seed, space, dtype="float64", device=device).storage.data
            for seed, space in enumerate((self.edge, self.state))
        ]

    def forward(self, edge, state):
        maps = [t0.TensorMap(self.edge, edge), *[t0.TensorMap(self.state, state)] * 2]
        labels = [[2, 1], [1, 3, -2], [2, 3, -1]]
        return t0.ncon(maps, labels, conjugate=[False, False, True], output=((-2,), (-1,))).storage.data


def test_a_contraction_and_its_gradient_are_one_call_each(device):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            calls.extend([operator] * (operator.namespace == "tensor0"))
            return operator(*arguments, **keywords or {})

    module = Environment(device)
    with Recorder():
        module(*[x.requires_grad_() for x in module.operands]).sum().backward()
    assert calls == [NETWORK] * 2


def test_an_exported_contraction_is_reloaded_with_its_gradient(device):
    module, file = Environment(device), io.BytesIO()
    torch.export.save(torch.export.export(module, tuple(module.operands)), file)
    t0.clear_caches()
    reloaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    operands = [x.requires_grad_() for x in module.operands]
    found, expected = reloaded(*operands), module(*operands)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), operands) for y in (found, expected)))


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_captured_network_replays_on_new_values(device, is_warm):
    if torch.device(device).type != "cuda":
        pytest.skip("Only CUDA has graphs.")
    ours, dense = both_ways(random_network(40 + is_warm, 15))
    operands, graph = operands_of(device, torch.float64), torch.cuda.CUDAGraph()
    if is_warm:
        ours(*operands)
    with torch.cuda.graph(graph):
        found = ours(*operands)
    operands[0].mul_(2)
    graph.replay()
    torch.testing.assert_close(found, dense(*operands))
